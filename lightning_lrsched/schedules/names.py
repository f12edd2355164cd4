"""From what a user passes as a curve, to the curve."""

import warnings
from dataclasses import is_dataclass, replace
from typing import Any

from lightning_lrsched._arguments import choice, imported, is_path, level, plain
from lightning_lrsched.schedules import cycles, shapes
from lightning_lrsched.schedules.base import Schedule
from lightning_lrsched.schedules.description import describe
from lightning_lrsched.schedules.doubts import first_parameter

CURVES: dict[str, type[Schedule]] = {
    "constant": shapes.Constant,
    "linear": shapes.Linear,
    "cosine": shapes.Cosine,
    "half_cosine": shapes.HalfCosine,
    "exponential": shapes.Exponential,
    "exponential_growth": shapes.ExponentialGrowth,
    "polynomial": shapes.Polynomial,
    "triangular": cycles.Triangular,
    "trapezoid": cycles.Trapezoid,
    "one_cycle": cycles.OneCycle,
    "cosine_restarts": cycles.CosineRestarts,
    "wsd": shapes.WarmupStableDecay,
    "inverse_sqrt": shapes.InverseSqrt,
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
        end_lr: The same as an absolute rate. It stands in for `end` until the base rate is known.
    """
    end = end_lr if end is None else level("end", end)
    given = imported(name, given) if is_path(given) else plain(given)
    if isinstance(given, str):
        key = choice(name, given, CURVES, _SPELLINGS | {word: word for word in _NEED_OPTIONS})
        if key in _NEED_OPTIONS:
            raise ValueError(f"{given!r} needs options. Write `lightning_lrsched.schedules.{_NEED_OPTIONS[key]}`.")
        given = CURVES[key]
    if given is shapes.Exponential or given is shapes.ExponentialGrowth:
        if not end:
            raise ValueError(shapes.NEEDS_AN_END)
        return shapes.Exponential(end=end) if given is shapes.Exponential else shapes.ExponentialGrowth(end)
    if isinstance(given, type) and issubclass(given, Schedule):
        given = given()
    if isinstance(given, Schedule):
        if isinstance(given, shapes.ExponentialGrowth) and end is not None:
            return shapes.ExponentialGrowth(end)
        return ending_at(given, end) if end is not None and has_an_end(given) else given
    builds_a_scheduler = callable(given) and first_parameter(given) in ("optimizer", "optim", "opt")
    if callable(given) and not isinstance(given, type) and not builds_a_scheduler:
        return shapes.Function(given)
    raise ValueError(
        f"`{name}` takes a name such as 'cosine', a curve from `lightning_lrsched.schedules` or a function of the"
        f" progress, got {given!r}. A scheduler, or a function of the optimizer, goes in `lr_scheduler=`."
    )


def has_an_end(schedule: Schedule) -> bool:
    """Return whether the curve has an option `end`."""
    return hasattr(schedule, "end") and is_dataclass(type(schedule))


def ending_at(schedule: Any, end: float) -> Schedule:
    """Return a copy of such a curve, with another `end`."""
    ended: Schedule = replace(schedule, end=end)
    return ended


def warn_of_an_unused_end(schedule: Schedule, end: float | None, end_lr: float | None) -> None:
    """Warn if either is given for a curve that has no `end`."""
    for name, value in {"end": end, "end_lr": end_lr}.items():
        if value is not None and schedule != shapes.Constant(value) and not schedule._depends_on_base:
            warnings.warn(
                f"{describe(schedule)} has no end value, so `{name}={value:g}` has no effect outside a cooldown.",
                stacklevel=4,
            )
