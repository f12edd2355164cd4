"""Look into the schedulers of torch and of other libraries, and step them on our param groups."""

import inspect
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_lrsched._optim.groups import LR, RAW, SCHEDULER_KEYS, Group, get_defaults

_LR_NAME = re.compile(r"(.*_)?(lrs?|learning_rates?)|eta_min|lr_(min|max|start|end)|base_values|warmup_lr_init")
# Words that make a name a count or a factor, as in `steps_per_lr` and `scale_lr`.
_COUNT_WORDS = {"per", "n", "num", "count", "step", "steps", "epoch", "epochs", "iters", "every", "patience"}
_FACTOR_WORDS = {"factor", "ratio", "mult", "multiplier", "scale", "gamma", "decay", "power", "relative", "rel"}
_NOT_AN_LR = _COUNT_WORDS | _FACTOR_WORDS


class OwnScheduler(LRScheduler):
    """The base class of the scheduler that `make_scheduler` returns, by which the callbacks recognize it."""

    def _on_rescale(self) -> None:
        """Called after its `base_lrs` have been rescaled."""

    def _on_replace(self) -> None:
        """Called when `replace_scheduler=True` takes it out of the fit."""


def lr_attributes(schedulers: Iterable[Any]) -> Iterator[tuple[Any, str]]:
    """Yield (scheduler, name) for each attribute that holds learning rates."""
    for scheduler in flatten_schedulers(schedulers):
        for name, value in vars(scheduler).items():
            # timm keeps its warmup's increments of the rate as a list under `warmup_steps`.
            is_timms = name == "warmup_steps" and isinstance(value, list)
            is_a_count = type(value) is int and value > 1 and value not in getattr(scheduler, "base_lrs", ())
            if is_timms or (_LR_NAME.fullmatch(name) and _NOT_AN_LR.isdisjoint(name.split("_")) and not is_a_count):
                yield scheduler, name


def is_from_deepspeed(scheduler: Any) -> bool:
    """DeepSpeed's schedulers are no `LRScheduler`, and their state holds their position but none of their rates."""
    return type(scheduler).__module__.startswith("deepspeed.")


def required_step_argument(scheduler: Any) -> str | None:
    """Return the name of the first argument that the scheduler's `step` cannot do without."""
    parameters = inspect.signature(scheduler.step).parameters.values()
    return next((p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD), None)


def any_cycles_momentum(schedulers: Iterable[Any]) -> bool:
    return any(getattr(scheduler, "cycle_momentum", False) for scheduler in flatten_schedulers(schedulers))


def flatten_schedulers(schedulers: Iterable[Any]) -> list[Any]:
    """Return the schedulers and all that they hold, such as the phases of a `SequentialLR`."""
    found = {id(scheduler): scheduler for scheduler in schedulers if hasattr(scheduler, "__dict__")}
    pending = list(found.values())
    while pending:
        for value in vars(pending.pop()).values():
            for inner in value if isinstance(value, (list, tuple)) else [value]:
                is_scheduler = (
                    hasattr(inner, "optimizer") and hasattr(inner, "step") and not isinstance(inner, Optimizer)
                )
                if is_scheduler and id(inner) not in found:
                    found[id(inner)] = inner
                    pending.append(inner)
    return list(found.values())


def clear_scheduler_keys(optimizer: Optimizer) -> None:
    """Remove what the schedulers of an earlier run have left in the groups."""
    for group in optimizer.param_groups:
        for key in SCHEDULER_KEYS - get_defaults(optimizer).keys():
            group.pop(key, None)


@contextmanager
def scheduler_view(optimizer: Optimizer, count: int, hides_lr_scales: bool) -> Iterator[list[Group]]:
    """Show a scheduler only the first `count` groups, since torch's fail on a group that they were not built with.

    Args:
        hides_lr_scales: Whether to take `lr_scale` out, by which timm's schedulers would multiply a second time.
    """
    groups = optimizer.param_groups
    later = groups[count:]
    del groups[count:]
    scales = [(group, group.pop("lr_scale")) for group in groups if "lr_scale" in group] if hides_lr_scales else []
    try:
        yield groups
    finally:
        for group, scale in scales:
            group["lr_scale"] = scale
        groups += later


@contextmanager
def stepping_schedulers(optimizer: Optimizer, count: int, hides_lr_scales: bool) -> Iterator[None]:
    """Give the groups the schedulers' own last output as `lr`, and store their new output under `RAW`.

    Many schedulers compute each rate from the last one, and must not see our warmup or plateau drops in it.
    """
    with scheduler_view(optimizer, count, hides_lr_scales) as groups:
        for group in groups:
            LR.set(group, group.get(RAW, group["lr"]))
        yield
        for group in groups:
            group[RAW] = float(group["lr"])


_MAX_OF_A_KIND = 8
_BY_GROUP = ("base_lrs", "max_lrs", "lr_lambdas", "base_momentums", "max_momentums")


class GroupSample:
    """Chooses a few groups that stand for all, so that simulating a run does not take minutes with 1,000 groups.

    torch's schedulers treat all groups alike that have the same function and the same ratios between their rates. Only
    a floor such as `eta_min` bends that, so a few bases of each kind are stepped, and the others are interpolated.
    Another library's scheduler may tell groups apart in its own way, and so keeps all of them.
    """

    def __init__(self, optimizer: Optimizer, schedulers: Sequence[Any], bases: Sequence[float]) -> None:
        self._groups, self._nested, self._bases = optimizer.param_groups, flatten_schedulers(schedulers), bases
        self._kinds: dict[Hashable, list[int]] = defaultdict(list)
        is_known = len(bases) > _MAX_OF_A_KIND and all(_is_from_torch(each, optimizer) for each in self._nested)
        for index, rate in enumerate(LR.read(optimizer)):
            self._kinds[self._kind_of(index, rate) if is_known and self._bases[index] else index].append(index)
        self._chosen = {kind: self._spread(indices) for kind, indices in self._kinds.items()}
        self._kept = sorted(index for indices in self._chosen.values() for index in indices)

    def _kind_of(self, index: int, rate: float) -> Hashable:
        base, held = self._bases[index], [vars(each) for each in self._nested]
        functions = [id(each["lr_lambdas"][index]) for each in held if "lr_lambdas" in each]
        rates = [rate, *(each[name][index] for each in held for name in ("base_lrs", "max_lrs") if name in each)]
        is_below_a_floor = [base < each.get("eta_min", 0) for each in held]
        return (*functions, *is_below_a_floor, *(f"{float(each) / base:.3g}" for each in rates))

    def _spread(self, indices: list[int]) -> list[int]:
        """Return a few of the indices in the order of their bases, with both ends."""
        ranked = [index for _, index in sorted({self._bases[index]: index for index in indices}.items())]
        return [ranked[round(place)] for place in np.linspace(0, len(ranked) - 1, min(len(ranked), _MAX_OF_A_KIND))]

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Leave only the chosen groups in the optimizer and the schedulers."""
        lists = [self._groups, *(items for each in self._nested for items in _lists_by_group(each))]
        whole = [(items, list(items)) for items in lists] if len(self._kept) < len(self._groups) else []
        try:
            for items, before in whole:
                items[:] = [before[index] for index in self._kept]
            yield
        finally:
            for items, before in whole:
                items[:] = before

    def select(self, rates: Sequence[float]) -> list[float]:
        """Return the entries of the chosen groups."""
        return [rates[index] for index in self._kept]

    def interpolate(self, rates: Sequence[float]) -> list[float]:
        """Return an entry for every group, from the entries of the chosen groups."""
        found = dict(zip(self._kept, rates, strict=True))
        for kind, chosen in self._chosen.items():
            known = [self._bases[index] for index in chosen], [found[index] for index in chosen]
            found |= {index: float(np.interp(self._bases[index], *known)) for index in self._kinds[kind]}
        return [found[index] for index in range(len(self._bases))]


def _lists_by_group(scheduler: Any) -> list[list[Any]]:
    return [vars(scheduler)[name] for name in _BY_GROUP if name in vars(scheduler)]


def _is_from_torch(scheduler: Any, optimizer: Optimizer) -> bool:
    lists = _lists_by_group(scheduler)
    has_all = scheduler.optimizer is optimizer and all(len(items) == len(optimizer.param_groups) for items in lists)
    return type(scheduler).__module__ == LRScheduler.__module__ and has_all
