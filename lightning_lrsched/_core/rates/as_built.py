"""The values that an optimizer was built with, before a scheduler's constructor wrote its own."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from numbers import Real
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR, ReduceLROnPlateau

from lightning_lrsched._core.rates.keys import MOMENTUM, RATE, Group
from lightning_lrsched._core.rates.loan import Loan
from lightning_lrsched._core.rates.owner import Rates
from lightning_lrsched._core.rates.schedulers import cycle_momentum, with_nested


class AsBuilt:
    """Most schedulers keep the rate that they found under `initial_lr`. For the others it has to be noted in time."""

    def __init__(self) -> None:
        self._noted: WeakKeyDictionary[Optimizer, list[tuple[float | None, float | None]]] = WeakKeyDictionary()

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Note the rate and momentum of each group that any optimizer is given. torch has no hook for that."""
        add = Optimizer.add_param_group

        @wraps(add)
        def add_and_note(optimizer: Optimizer, param_group: Group) -> None:
            add(optimizer, param_group)
            group = optimizer.param_groups[-1]
            self._noted.setdefault(optimizer, []).append((_float(RATE.held(group)), _float(MOMENTUM.held(group))))

        Optimizer.add_param_group = add_and_note  # type: ignore[method-assign,assignment]
        try:
            yield
        finally:
            if Optimizer.add_param_group is add_and_note:  # or else a fit in another thread has wrapped it since
                Optimizer.add_param_group = add  # type: ignore[method-assign]

    def put_back_momentum(self, rates: Rates, schedulers: Sequence[Any]) -> None:
        """Where one of the schedulers cycles it."""
        if cycle_momentum(schedulers):
            for group, (_, momentum) in zip(_groups(rates), self._noted.get(rates.optimizer, ()), strict=False):
                if momentum is not None:
                    MOMENTUM.put(group, momentum)

    def put_back_rates(self, rates: Rates, schedulers: Sequence[Any], is_restored: bool) -> bool:
        """False if they are lost, so that the schedulers' peak stands in."""
        groups, nested = _groups(rates), with_nested(schedulers)
        is_marked = "initial_lr" in groups[0]
        if rates.is_scheduled and not is_marked:  # an earlier fit has set these very schedulers aside
            return True
        cyclic = [scheduler for scheduler in nested if isinstance(scheduler, (OneCycleLR, CyclicLR))]
        noted = [] if is_restored else [rate for rate, _ in self._noted.get(rates.optimizer, ())]
        are_recorded = not cyclic and (is_marked or all(isinstance(each, ReduceLROnPlateau) for each in nested))
        values: Sequence[float | Tensor | None]
        if are_recorded:
            values = _first_rates(rates, schedulers[-1], may_be_set_by_hand=not is_restored)
        elif noted:
            values = noted
        elif cyclic and isinstance(cyclic[0], CyclicLR):  # it keeps its peaks in itself, and not in the groups
            values = cyclic[0].max_lrs
        else:
            values = rates.bases()
        for group, rate in zip(groups, values, strict=False):
            if rate is not None:
                RATE.put(group, float(rate))
        Loan(rates, 0).clear()
        return are_recorded or bool(noted)


def _groups(rates: Rates) -> list[Group]:
    return rates.optimizer.param_groups


def _float(value: Any) -> float | None:
    return float(value) if isinstance(value, (Real, Tensor)) else None


def _first_rates(rates: Rates, scheduler: Any, may_be_set_by_hand: bool) -> list[float]:
    """A rate that is not the scheduler's last was set by the user, on an optimizer that the module keeps."""
    has_run = may_be_set_by_hand and getattr(scheduler, "last_epoch", 0) > 0 and hasattr(scheduler, "get_last_lr")
    if has_run and rates.differs(map(float, scheduler.get_last_lr())):
        return rates.read(RATE)
    return [float(group["initial_lr" if "initial_lr" in group else "lr"]) for group in _groups(rates)]
