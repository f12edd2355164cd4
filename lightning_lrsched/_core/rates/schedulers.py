"""The copies of the rates that schedulers keep."""

import inspect
import re
from collections.abc import Iterable, Iterator
from typing import Any

from torch.optim import Optimizer

_RATE_NAME = re.compile(r"(.*_)?(lrs?|learning_rates?)|eta_min|lr_(min|max|start|end)|base_values|warmup_lr_init")
# Words that make a name a count or a factor, as in `steps_per_lr` and `scale_lr`.
_NO_RATE = {"per", "n", "num", "count", "step", "steps", "epoch", "epochs", "iters", "every", "factor", "ratio", "mult"}
_NO_RATE |= {"multiplier", "scale", "gamma", "decay", "power", "patience", "relative", "rel"}


def rate_attributes(schedulers: Iterable[Any]) -> Iterator[tuple[Any, str]]:
    """(scheduler, name) of each attribute that holds rates."""
    for scheduler in with_nested(schedulers):
        for name, value in vars(scheduler).items():
            # timm keeps its warmup's increments of the rate as a list under `warmup_steps`.
            is_timms = name == "warmup_steps" and isinstance(value, list)
            is_a_count = type(value) is int and value > 1 and value not in getattr(scheduler, "base_lrs", ())
            if is_timms or (_RATE_NAME.fullmatch(name) and _NO_RATE.isdisjoint(name.split("_")) and not is_a_count):
                yield scheduler, name


def is_deepspeeds(scheduler: Any) -> bool:
    """DeepSpeed's schedulers are no `LRScheduler`, and their state holds their position but none of their rates."""
    return type(scheduler).__module__.startswith("deepspeed.")


def is_from_make_scheduler(scheduler: Any) -> bool:
    """Return whether `make_scheduler` has built it."""
    return hasattr(scheduler, "_after_rescaling")


def required_step_argument(scheduler: Any) -> str | None:
    """Return the name of the first argument that the scheduler's `step` cannot do without."""
    parameters = inspect.signature(scheduler.step).parameters.values()
    return next((p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD), None)


def cycle_momentum(schedulers: Iterable[Any]) -> bool:
    """Whether one of them does, as `OneCycleLR` does by default."""
    return any(getattr(scheduler, "cycle_momentum", False) for scheduler in with_nested(schedulers))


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
