"""Recognising a curve that was written for a count of steps, or in absolute rates."""

import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lightning_lrsched.schedules.base import Schedule, Span
from lightning_lrsched.schedules.description import describe
from lightning_lrsched.schedules.shapes import Function

_A_COUNT = re.compile(r"((cur|current|global|last|num|n)_)?(step|epoch|iter|iteration|it|batch|update)s?(_idx|_num)?")
_A_PROGRESS = re.compile(r"p|pct|\w*(progress|frac|fraction|percent)\w*")
_TINY = 0.05  # a curve that stays this low, or moves this little, is not what anyone writes for a whole run


def first_parameter(function: Callable[..., Any]) -> str:
    """Its name, or nothing for a built-in that does not tell."""
    with suppress(ValueError):
        return next(iter(inspect.signature(function).parameters), "")
    return ""


def _moves_later(function: Callable[[float], float], value: float) -> bool:
    """Whether a function that is flat from 0 to 1 has another value at a count of steps."""
    with suppress(Exception):  # it was not written for such an argument, then
        return bool(function(10_000) != value)
    return False


def _highest_level(schedule: Schedule) -> float | None:
    """Return the highest value of a curve, or None if that depends on the run."""
    with suppress(ValueError):
        return schedule._bounds(Span(1000))[1]
    return None


def doubt_about(schedule: Schedule, base: float | None) -> str | None:
    """A warning for a function that seems to expect a count, or to return a rate. `base` is None for other values."""
    if not isinstance(schedule, Function):  # a phase may well be low or flat, so only its argument can tell
        if base not in (None, 1) and (high := _highest_level(schedule)) is not None and 0 < high < _TINY:
            return (
                f"The values of {describe(schedule)} multiply the base rate of {base:.3g}, and are never more than"
                f" {high:.3g}. If they are the rates themselves, pass `lr=1`."
            )
        doubts = (doubt_about(part, None) for part in getattr(schedule, "_parts", ()))
        return next(filter(None, doubts), None)
    values = schedule.values(8)
    low, high = min(values), max(values)
    is_tiny = base is not None and high < _TINY
    name = first_parameter(schedule.function)
    hardly_moves = _moves_later(schedule.function, high) if high == low else high - low < _TINY * high
    is_suspect = base is not None and hardly_moves and not _A_PROGRESS.fullmatch(name)
    if _A_COUNT.fullmatch(name) or (is_tiny and values[-1] > values[0]) or is_suspect:
        return (
            f"The function `{describe(schedule.function)}` gets the run's progress, from 0 to 1, and not a count of"
            f" steps or epochs. Its values lie between {low:.3g} and {high:.3g}. Write it for the progress, as in"
            " `lambda p: 1 - p`, or pass `lr_scheduler=lambda optimizer: LambdaLR(optimizer, function)`."
        )
    if is_tiny and base != 1:
        return (
            f"The function `{describe(schedule.function)}` gets the run's progress and returns a multiple of the base"
            f" rate, but never more than {high:.3g}. If it returns the rate itself, pass `lr=1`."
        )
    return None
