"""Convert what a user passes as a curve, such as a name or a function, to a `Schedule`."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import is_dataclass, replace
from typing import Any

from lightning_lrsched._arguments import as_choice, as_multiplier, import_object, is_import_path, to_builtin
from lightning_lrsched.schedules.base import Schedule
from lightning_lrsched.schedules.cycles import CosineRestarts, OneCycle, Trapezoid, Triangular
from lightning_lrsched.schedules.shapes import (
    EXPONENTIAL_NEEDS_END,
    Constant,
    Cosine,
    Exponential,
    ExponentialGrowth,
    Function,
    HalfCosine,
    InverseSqrt,
    Linear,
    Polynomial,
    WarmupStableDecay,
)

CURVES: dict[str, type[Schedule]] = {
    "constant": Constant,
    "linear": Linear,
    "cosine": Cosine,
    "half_cosine": HalfCosine,
    "exponential": Exponential,
    "exponential_growth": ExponentialGrowth,
    "polynomial": Polynomial,
    "triangular": Triangular,
    "trapezoid": Trapezoid,
    "one_cycle": OneCycle,
    "cosine_restarts": CosineRestarts,
    "wsd": WarmupStableDecay,
    "inverse_sqrt": InverseSqrt,
}
_SPELLINGS = {
    "1cycle": "one_cycle",
    "cos": "cosine",
    "half_cos": "half_cosine",
    "exp": "exponential",
    "poly": "polynomial",
    "triangle": "triangular",
    "cosine_annealing": "cosine",
    "cosine_with_restarts": "cosine_restarts",
    "constant_with_warmup": "constant",
    "linear_with_warmup": "linear",
    "cosine_with_warmup": "cosine",
    "warmup_stable_decay": "wsd",
}
_NEED_OPTIONS = {
    "step": "StepDecay(every='10 epochs', factor=0.1)",
    "step_decay": "StepDecay(every='10 epochs', factor=0.1)",
    "milestones": "Milestones(at=['50%', '75%'], factor=0.1)",
    "multistep": "Milestones(at=['50%', '75%'], factor=0.1)",
    "piecewise": "Piecewise(at=[0, '50%'], levels=[1, 0.1])",
}


def as_schedule(
    given: Any, end: float | str | None = None, name: str = "schedule", end_lr: float | None = None
) -> Schedule:
    """Return the curve for a name, a curve or a function of the progress.

    Args:
        end: Replaces the curve's own end, if it has one.
        end_lr: The end as an absolute rate. It is a placeholder for `end` until the base rate is known.
    """
    end = end_lr if end is None else as_multiplier("end", end)
    given = import_object(name, given) if is_import_path(given) else to_builtin(given)
    if isinstance(given, str):
        key = as_choice(name, given, CURVES, _SPELLINGS | {word: word for word in _NEED_OPTIONS})
        if key in _NEED_OPTIONS:
            raise ValueError(f"{given!r} needs options. Write `lightning_lrsched.schedules.{_NEED_OPTIONS[key]}`.")
        given = CURVES[key]
    if given is Exponential or given is ExponentialGrowth:
        if not end:
            raise ValueError(EXPONENTIAL_NEEDS_END)
        return Exponential(end=end) if given is Exponential else ExponentialGrowth(end)
    if isinstance(given, type) and issubclass(given, Schedule):
        given = given()
    if isinstance(given, Schedule):
        if isinstance(given, ExponentialGrowth) and end is not None:
            return ExponentialGrowth(end)
        return with_end(given, end) if end is not None and has_end_option(given) else given
    builds_a_scheduler = callable(given) and first_parameter_name(given) in ("optimizer", "optim", "opt")
    if callable(given) and not isinstance(given, type) and not builds_a_scheduler:
        return Function(given)
    raise ValueError(
        f"`{name}` takes a name such as 'cosine', a curve from `lightning_lrsched.schedules` or a function of the"
        f" progress, got {given!r}. A scheduler, or a function of the optimizer, goes in `lr_scheduler=`."
    )


def has_end_option(schedule: Schedule) -> bool:
    """Return whether the curve has an option `end`."""
    return hasattr(schedule, "end") and is_dataclass(type(schedule))


def with_end(schedule: Any, end: float) -> Schedule:
    ended: Schedule = replace(schedule, end=end)
    return ended


def first_parameter_name(function: Callable[..., Any]) -> str:
    with suppress(ValueError):
        return next(iter(inspect.signature(function).parameters), "")
    return ""
