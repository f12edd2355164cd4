"""Recognising a function that was written for another argument than the progress."""

import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lightning_lrsched.schedules.base import Schedule
from lightning_lrsched.schedules.description import describe
from lightning_lrsched.schedules.shapes import Function

_A_COUNT = re.compile(r"((cur|current|global|last|num|n)_)?(step|epoch|iter|iteration|it|batch|update)s?(_idx|_num)?")
_TINY = 0.05  # a curve that stays this low, or moves this little, is not what anyone writes for a whole run


def first_parameter(function: Callable[..., Any]) -> str:
    """Its name, or nothing for a built-in that does not tell."""
    with suppress(ValueError):
        return next(iter(inspect.signature(function).parameters), "")
    return ""


def doubt_about(schedule: Schedule, base: float | None) -> str | None:
    """A warning for a function that seems to expect a count, or to return a rate. `base` is None for other values."""
    if not isinstance(schedule, Function):
        return None
    values = schedule.values(8)
    low, high = min(values), max(values)
    is_tiny = base is not None and high < _TINY
    expects_a_count = _A_COUNT.fullmatch(first_parameter(schedule.function)) or (is_tiny and values[-1] > values[0])
    if expects_a_count or (base is not None and 0 < high - low < _TINY * high):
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
