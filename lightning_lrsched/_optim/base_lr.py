"""Work out and change base rates. A group's base rate is the rate that its schedule multiplies.

The base rates are stored in the param groups. So every callback sees the same ones, and checkpoints hold them.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from numbers import Real
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_lrsched._arguments import as_float
from lightning_lrsched._optim.groups import (
    BASE,
    HYPERPARAMETERS,
    LR,
    OVERRIDE,
    PEAK,
    RAW,
    RESCALED,
    SCALE,
    SEPARATE,
    Group,
    get_defaults,
    real_optimizer,
    unshare_lr_tensors,
)
from lightning_lrsched._optim.schedulers import OwnScheduler, is_from_deepspeed, lr_attributes

_LR_KEYS = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr", BASE, RAW, LR.written_key)


def base_lrs(optimizer: Optimizer, schedulers: Sequence[Any] = ()) -> list[float]:
    """Return each group's base rate, whoever schedules it. DeepSpeed's `schedulers` keep the bases in themselves."""
    held = (vars(each).get(name) for each in filter(is_from_deepspeed, schedulers) for name in ("max_lrs", "org_lrs"))
    return list(next(filter(None, held), None) or (_base_lr(optimizer, group) for group in optimizer.param_groups))


def _base_lr(optimizer: Optimizer, group: Group) -> float:
    if "max_lr" in group and "initial_lr" in group:  # OneCycleLR
        return float(group["max_lr"])
    if group.get(BASE) is not None:
        return float(group[BASE])
    return float(group["initial_lr"]) if "initial_lr" in group else _base_lr_of_new_group(optimizer, group)


def _base_lr_of_new_group(optimizer: Optimizer, group: Group) -> float:
    """A group that no schedule knows keeps its ratio to the first group's present rate, if it was given a rate."""
    first, lr = _first_of_its_schedule(optimizer, group), group["lr"]
    if group is first:
        return float(lr)
    scale, first_base = _lr_scale(group) if SCALE in first else 1.0, _base_lr(optimizer, first)
    if first.get(SCALE) and "lr_scale" in group and math.isclose(float(lr), first[LR.original_key]):
        return first_base / float(first[SCALE]) * scale  # it has the one rate that the others were given
    if lr is first["lr"]:
        return first_base
    if not isinstance(lr, Tensor) and lr is get_defaults(optimizer).get("lr", ...):  # it was added without a rate
        return float(lr) * scale
    return float(lr) if float(first["lr"]) in (0, first_base) else float(lr) / float(first["lr"]) * first_base


def _first_of_its_schedule(optimizer: Optimizer, group: Group) -> Group:
    first = optimizer.param_groups[0]
    return group if SEPARATE in first else first


def has_our_bases(optimizer: Optimizer) -> bool:
    return BASE in optimizer.param_groups[0]


def our_base_lrs(optimizer: Optimizer) -> list[float | None]:
    """Return the base rates of our schedule, with None for a group that it leaves to other code."""
    return [group[BASE] for group in optimizer.param_groups]


def largest_base_lr(optimizer: Optimizer) -> float:
    return max(base for base in our_base_lrs(optimizer) if base is not None)


def original_base_lrs(optimizer: Optimizer) -> list[float]:
    """Return the base rates that the module asked for, before `lr=`, a suggestion or the guard changed them."""
    return [float(group.get(LR.original_key) or _base_lr(optimizer, group)) for group in optimizer.param_groups]


def peak_lrs(optimizer: Optimizer) -> list[float]:
    """Return each group's base rate times the highest value of our curve."""
    groups = optimizer.param_groups
    return [_base_lr(optimizer, group) * _first_of_its_schedule(optimizer, group).get(PEAK, 1.0) for group in groups]


def record_peak(optimizer: Optimizer, peak: float) -> None:
    for group in optimizer.param_groups:
        _first_of_its_schedule(optimizer, group)[PEAK] = peak


def set_base_lrs(optimizer: Optimizer, bases: Sequence[float]) -> None:
    """Store the base rates of our schedule, multiplied by each group's `lr_scale` if they do not include it yet."""
    for group, base in zip(optimizer.param_groups, bases, strict=True):
        group[BASE] = base
    all_groups = real_optimizer(optimizer).param_groups
    originals = [float(group.get(LR.original_key) or group.get(BASE) or group["lr"]) for group in all_groups]
    if _lack_lr_scales(all_groups, originals):
        unshare_lr_tensors(optimizer)
        for group in optimizer.param_groups:
            group.setdefault(LR.original_key, group[BASE])
            group[SCALE] = _lr_scale(group)
            group.update({key: group[key] * group[SCALE] for key in (BASE, RAW) if key in group})


def start_scheduling(optimizer: Optimizer) -> None:
    """Make sure that the groups have our base rates, and know the rates that the module asked for."""
    if optimizer is not real_optimizer(optimizer):
        unshare_lr_tensors(optimizer)
        for group in real_optimizer(optimizer).param_groups:
            group[SEPARATE] = 1.0
    if not has_our_bases(optimizer):
        set_base_lrs(optimizer, base_lrs(optimizer))
    for group in optimizer.param_groups:
        if group.get(BASE) is not None:
            group.setdefault(LR.original_key, group[BASE] / optimizer.param_groups[0].get(OVERRIDE, 1.0))


def schedule_new_groups(optimizer: Optimizer, unscheduled_ids: Collection[int] = ()) -> None:
    """Give a base rate to each group that was added in mid-run, unless it has a parameter with one of these ids."""
    first = optimizer.param_groups[0]
    for group in optimizer.param_groups:
        if BASE not in group:
            is_ours = not any(id(parameter) in unscheduled_ids for parameter in group["params"])
            group[BASE] = _base_lr_of_new_group(optimizer, group) if is_ours else None
            group[LR.original_key] = group[BASE] and group[BASE] / first.get(OVERRIDE, 1.0)
    for each in HYPERPARAMETERS:
        if each is LR or each.written_key in first:
            each.track(optimizer)


def override_base_lr(optimizer: Optimizer, schedulers: Sequence[Any], lr: float) -> None:
    """Make `lr` the largest base rate, as the argument `lr=` asks."""
    ours, old = [group for group in optimizer.param_groups if group[BASE] is not None], largest_base_lr(optimizer)
    if old == 0:
        for group in ours:
            group[BASE] = lr
        return
    for group in ours if SEPARATE in ours[0] else ours[:1]:
        group[OVERRIDE] = group.get(OVERRIDE, 1.0) * lr / old
    rescale_lrs(optimizer, schedulers, old, lr, ours)


def pop_override(optimizer: Optimizer) -> float:
    """Forget and return the factor by which `lr=` has multiplied the module's rate. A suggestion takes its place."""
    largest = max(optimizer.param_groups, key=partial(_base_lr, optimizer))
    factor = _first_of_its_schedule(optimizer, largest).get(OVERRIDE, 1.0)
    for group in optimizer.param_groups:
        group.pop(OVERRIDE, None)
    return float(factor)


def rescale_lrs(
    optimizer: Optimizer, schedulers: Sequence[Any], old: float, new: float, groups: Iterable[Group] | None = None
) -> None:
    """Multiply every rate by `new / old`: in the groups, in the defaults, and in the copies that schedulers keep.

    Args:
        groups: The groups to change, in place of all groups and the defaults.
    """
    done: dict[int, tuple[Any, Any]] = {}  # groups often share one tensor, or the default rate

    def scaled(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(scaled, value))
        if id(value) not in done and isinstance(value, (Real, Tensor)) and not isinstance(value, bool):
            product = float(value) / old * new
            done[id(value)] = value, value.fill_(product) if isinstance(value, Tensor) else product
        return done.get(id(value), (None, value))[1]

    for group in optimizer.param_groups if groups is None else groups:
        group.update({key: scaled(group[key]) for key in _LR_KEYS if key in group})
    if groups is None and "lr" in get_defaults(optimizer):
        optimizer.defaults["lr"] = scaled(optimizer.defaults["lr"])
    for scheduler, name in lr_attributes(schedulers):
        setattr(scheduler, name, scaled(getattr(scheduler, name)))
    for scheduler in schedulers:
        if isinstance(scheduler, OwnScheduler):
            scheduler._on_rescale()
        elif is_from_deepspeed(scheduler):
            factor = vars(scheduler).get(RESCALED, 1.0) / old * new
            optimizer.param_groups[0][RESCALED] = vars(scheduler)[RESCALED] = factor


def rescale_resumed_schedulers(optimizer: Optimizer, schedulers: Sequence[Any]) -> None:
    """Repeat earlier rescalings on DeepSpeed's schedulers, which resume with the rates that they were built with."""
    for scheduler in filter(is_from_deepspeed, schedulers):
        present, wanted = (each.get(RESCALED, 1.0) for each in (vars(scheduler), optimizer.param_groups[0]))
        if present != wanted:
            rescale_lrs(optimizer, [scheduler], present, wanted, groups=())


class DefaultLR:
    """Keeps `optimizer.defaults["lr"]` in line with the base rates. Schedulers read it, and a new group gets it."""

    def __init__(self, optimizer: Optimizer, is_overridden: bool) -> None:
        self._optimizer, self._is_overridden = optimizer, is_overridden
        self._original: Any = get_defaults(optimizer).get("lr")

    def update(self) -> None:
        default, groups = self._original, self._optimizer.param_groups
        if default is None or any(group["lr"] is default and isinstance(default, Tensor) for group in groups):
            return
        first = next((group for group in groups if group.get(SCALE, 1) and group.get(BASE) is not None), groups[0])
        originals = [float(group.get(LR.original_key) or 0) for group in (first, *groups)]
        is_unused = not any(math.isclose(lr, default, rel_tol=1e-6) for lr in originals)
        if not originals[0] or (self._is_overridden and is_unused):
            lr = max(group.get(BASE) or 0.0 for group in groups)
        else:
            lr = float(default) * (first[BASE] / (first.get(SCALE) or 1.0) / originals[0])
        # Always a new float object: a group that was added without a rate is recognized by it.
        self._optimizer.defaults["lr"] = lr * 1.0

    def restore(self) -> None:
        if self._original is not None:
            self._optimizer.defaults["lr"] = self._original


def _lr_scale(group: Group) -> float:
    """Return the group's `lr_scale`, in which timm keeps its layer-wise decay."""
    return 1.0 if group.get("lr_scale") is None else as_float("lr_scale", group["lr_scale"])


def _lack_lr_scales(groups: Sequence[Group], lrs: Sequence[float]) -> bool:
    """Return whether the groups have scales but one rate. Rates that differ are taken to include the scales."""
    return all(math.isclose(lr, lrs[0], rel_tol=1e-6) for lr in lrs) and any(_lr_scale(group) != 1 for group in groups)


def with_lr_scales(optimizer: Optimizer, lrs: Sequence[float]) -> list[float]:
    """Multiply each group's entry of `lrs` by its `lr_scale`, unless they include the scales already."""
    scales = list(map(_lr_scale, optimizer.param_groups))
    are_missing = _lack_lr_scales(optimizer.param_groups, lrs) and len(set(scales)) > 1
    return [lr * scale if are_missing else lr for lr, scale in zip(lrs, scales, strict=True)]


def apply_lr_scales(optimizer: Optimizer) -> None:
    """Multiply each group's present rate by its `lr_scale`, unless it includes the scale already."""
    if (scaled := with_lr_scales(optimizer, LR.read(optimizer))) != LR.read(optimizer):
        unshare_lr_tensors(optimizer)
        LR.write(optimizer, scaled)


def bases_include_lr_scales(optimizer: Optimizer) -> bool | None:
    """Return whether we have multiplied the base rates by `lr_scale`, or None if no group has a scale."""
    groups = optimizer.param_groups
    return SCALE in groups[0] if any(_lr_scale(group) != 1 for group in groups) else None
