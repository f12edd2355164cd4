"""Reading and writing the rate, momentum and decay of an optimizer's groups.

The two callbacks meet here. Each group carries its base rate under a key of ours, because a warmup writes 0 to `lr`
and SWA overwrites `initial_lr`. The keys travel in the optimizer's checkpoint, so they are a stored format.
"""

import re
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

Group = dict[str, Any]

BASE = "lrsched_base_lr"  # None for a group that something else moves
BASE_DECAY = "lrsched_base_weight_decay"
PEAK = "lrsched_peak"  # the curve's highest value, as a multiple of the base
RAW = "lrsched_raw_lr"  # what a wrapped scheduler wrote, before warmup and plateau
OVERRIDE = "lrsched_override"  # the base over the rate that the module asked for

_RATE_KEYS = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr", BASE, RAW)
_RATE_ATTRIBUTE = re.compile(r"(.*_)?(lrs?|learning_rates?)|eta_min|lr_(min|max|start|end)|base_values|warmup_lr_init")


def pick_optimizer(optimizers: Sequence[Optimizer], index: int) -> Optimizer:
    """The optimizer that a callback is to move."""
    if index >= len(optimizers):
        raise ValueError(
            f"`optimizer_idx={index}`, but `configure_optimizers` returned {len(optimizers)} optimizer(s)."
            " The first one has index 0."
        )
    optimizer = optimizers[index]
    if not optimizer.param_groups or any(group.get("lr") is None for group in optimizer.param_groups):
        raise ValueError(
            f"{type(optimizer).__name__} has no learning rate to move (`lr=None`). Build it with a number, such as"
            " `lr=1e-3`. Adafactor then also needs `relative_step=False`."
        )
    return optimizer


def write(group: Group, key: str, value: float) -> None:
    """Set a value. A tensor is filled in place, so that compiled and captured optimizers keep seeing it."""
    if type(group[key]) is not float and isinstance(group[key], Tensor):  # the first test is ten times cheaper
        group[key].fill_(value)
    else:
        group[key] = value


def base_rate(group: Group) -> float:
    """The rate that a group's schedule is a multiple of."""
    if "max_lr" in group and "initial_lr" in group:  # OneCycleLR
        return float(group["max_lr"])
    if group.get(BASE) is not None:
        return float(group[BASE])
    return float(group["initial_lr" if "initial_lr" in group else "lr"])


def base_rates(optimizer: Optimizer) -> list[float]:
    """Each group's base. One that no schedule knows keeps its ratio to the first group's present rate."""
    first = optimizer.param_groups[0]
    first_rate, first_base = float(first["lr"]), base_rate(first)
    return [
        base_rate(group)
        if group.get(BASE) is not None or "initial_lr" in group or not first_rate or first_rate == first_base
        else float(group["lr"]) / first_rate * first_base
        for group in optimizer.param_groups
    ]


def momentum(group: Group) -> float | None:
    """`momentum`, or the first of `betas`, or None for an optimizer with neither."""
    value = group["betas"][0] if group.get("betas") else group.get("momentum")
    return None if value is None else float(value)


def require_momentum(optimizer: Optimizer) -> None:
    """Raise unless every group has a momentum."""
    if any(momentum(group) is None for group in optimizer.param_groups):
        raise ValueError(
            f"{type(optimizer).__name__} has neither `momentum` nor `betas`, so there is no momentum to set."
            " Leave `momentum` out, or use SGD, RMSprop or one of the Adam family."
        )


def write_momentum(group: Group, value: float) -> None:
    """Set `momentum`, or the first of `betas`."""
    if not group.get("betas"):
        # RMSprop ("centered" is its key) only makes a momentum buffer if its first update has a momentum above 0.
        write(group, "momentum", max(value, 1e-30) if "centered" in group else value)
    elif isinstance(group["betas"][0], Tensor):
        group["betas"][0].fill_(value)
    else:
        group["betas"] = (value, *group["betas"][1:])


def rescale(groups: Iterable[Group], schedulers: Iterable[Any], old: float, new: float) -> None:
    """Multiply every rate by `new / old`: in the groups, and in the copies that schedulers keep."""
    filled: set[int] = set()

    def scaled(value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) not in filled:  # groups often share one tensor
                filled.add(id(value))
                value.fill_(float(value) / old * new)
            return value
        if type(value) in (list, tuple):
            return type(value)(map(scaled, value))
        return float(value) / old * new if isinstance(value, Real) and not isinstance(value, bool) else value

    for group in groups:
        group.update({key: scaled(group[key]) for key in _RATE_KEYS if key in group})
    for scheduler in with_nested(schedulers):
        for name, value in vars(scheduler).items():
            # timm keeps its warmup's increments of the rate as a list under `warmup_steps`.
            if _RATE_ATTRIBUTE.fullmatch(name) or (name == "warmup_steps" and isinstance(value, list)):
                setattr(scheduler, name, scaled(value))


def with_nested(schedulers: Iterable[Any]) -> list[Any]:
    """The schedulers and those that they hold, such as the phases of a `SequentialLR`."""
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
