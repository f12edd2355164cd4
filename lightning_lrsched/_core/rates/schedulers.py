"""The copies of the rates that schedulers keep."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from torch.optim import Optimizer

_RATE_NAME = re.compile(r"(.*_)?(lrs?|learning_rates?)|eta_min|lr_(min|max|start|end)|base_values|warmup_lr_init")


def rate_attributes(schedulers: Iterable[Any]) -> Iterator[tuple[Any, str]]:
    """(scheduler, name) of each attribute that holds rates."""
    for scheduler in with_nested(schedulers):
        for name, value in vars(scheduler).items():
            # timm keeps its warmup's increments of the rate as a list under `warmup_steps`.
            if _RATE_NAME.fullmatch(name) or (name == "warmup_steps" and isinstance(value, list)):
                yield scheduler, name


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
