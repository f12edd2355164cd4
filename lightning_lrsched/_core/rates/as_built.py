"""The values that an optimizer was built with, before a scheduler's constructor wrote its own."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR

from lightning_lrsched._core.rates.keys import MOMENTUM, RATE
from lightning_lrsched._core.rates.owner import Rates
from lightning_lrsched._core.rates.schedulers import with_nested

# Other schedulers keep the rate under `initial_lr`. These two overwrite it, and the momentum, and keep neither.
_FORGETFUL = (OneCycleLR, CyclicLR)
_OVERWRITTEN: WeakKeyDictionary[Optimizer, tuple[list[float], list[float]]] = WeakKeyDictionary()


@contextmanager
def noting_what_is_overwritten() -> Iterator[None]:
    """Have the forgetful schedulers note the values that they find. torch has no hook for that."""
    constructors: dict[Any, Any] = {kind: kind.__init__ for kind in _FORGETFUL}
    for kind, constructor in constructors.items():
        kind.__init__ = _noting(constructor)
    try:
        yield
    finally:
        for kind, constructor in constructors.items():
            kind.__init__ = getattr(constructor, "__wrapped__", constructor)  # fits may overlap, in threads


def _noting(constructor: Callable[..., None]) -> Callable[..., None]:
    @wraps(constructor)
    def note_and_build(self: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        if isinstance(optimizer, Optimizer) and not _is_noted(optimizer):
            _OVERWRITTEN[optimizer] = _first_rates(Rates(optimizer)), Rates(optimizer).read(MOMENTUM)
        constructor(self, optimizer, *args, **kwargs)

    return constructor if hasattr(constructor, "__wrapped__") else note_and_build


def _is_noted(optimizer: Optimizer) -> bool:
    """By an earlier phase of the same schedule. A fit removes `initial_lr`."""
    return optimizer in _OVERWRITTEN and "initial_lr" in optimizer.param_groups[0]


def _first_rates(rates: Rates) -> list[float]:
    return [float(group.get("initial_lr", group["lr"])) for group in rates.optimizer.param_groups]


def undo_schedulers(rates: Rates, schedulers: Iterable[Any]) -> bool:
    """Put back the values from before the schedulers were built. False if they are lost, and their peaks stand in."""
    forgetful = [scheduler for scheduler in with_nested(schedulers) if isinstance(scheduler, _FORGETFUL)]
    noted = _OVERWRITTEN.get(rates.optimizer) if forgetful else None
    is_lost = bool(forgetful) and noted is None and not rates.is_scheduled
    if is_lost:
        noted = getattr(forgetful[0], "max_lrs", rates.bases()), []
    values, momenta = noted or (_first_rates(rates), [])
    for group, rate in zip(rates.optimizer.param_groups, values, strict=False):
        RATE.put(group, float(rate))
    for group, momentum in zip(rates.optimizer.param_groups, momenta, strict=False):
        MOMENTUM.put(group, momentum)
    return not is_lost
