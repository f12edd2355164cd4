"""Lengths of time with units, such as `"5%"` or `"2 epochs"`."""

import re
from datetime import timedelta
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from lightning_lrsched._arguments import choice, plain, positive
from lightning_lrsched.schedules.clocks import CLOCKS

# In this order, so that jsonargparse keeps 5 an integer and 0.1 a float.
DurationLike = int | float | str

LONGEST = 10**15
_UNITS = {clock.plural: clock.name for clock in CLOCKS.values() if clock.spellings} | {"%": "share"}
_SPELLINGS = {word: clock.plural for clock in CLOCKS.values() for word in clock.spellings} | {"percent": "%"}
_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_PATTERN = re.compile(r"([+-]?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[+-]?\d{1,3})?) ?([a-z]*|%)", re.ASCII)


class Duration(NamedTuple):
    """An exact amount of a clock (by its name), of `"share"` (of the run) or of `"tick"` (of any interval)."""

    amount: Fraction
    unit: str


def parse_duration(value: DurationLike, name: str = "duration") -> Duration:
    """Read a duration.

    >>> parse_duration("7 %")
    Duration(amount=Fraction(7, 100), unit='share')
    """
    return _parse(" ".join(str(plain(value)).lower().split()), name)


@lru_cache(maxsize=4096)
def _parse(text: str, name: str) -> Duration:
    match = _PATTERN.fullmatch(text) if len(text) <= 64 else None
    if match is None:
        raise ValueError(
            f"Cannot read `{name}` {text[:64]!r} as a duration. Write a whole number of ticks, or a number with a"
            " unit: '500 steps', '80 batches', '0.5 epochs' or '10%'."
        )
    digits, spelling = match.groups()
    amount = Fraction(digits.replace("_", ""))
    if not 0 <= amount <= LONGEST:
        raise ValueError(f"`{name}` cannot be negative or above {LONGEST:.0e}, got {text!r}. Write 0 or a length.")
    if spelling:
        unit = _UNITS[choice(f"{name} unit", spelling, _UNITS, _SPELLINGS)]
        return Duration(amount / 100 if unit == "share" else amount, unit)
    if 0 < amount < 1:
        return Duration(amount, "share")
    if amount == 1 and "." in digits:
        raise ValueError(f"`{name}={text}` is ambiguous. Write 1 for one tick, or '100%' for the whole run.")
    if amount.denominator != 1:
        raise ValueError(f"`{name}={text}` is ambiguous. Give it a unit: '{text} epochs' or '{text}%'.")
    return Duration(amount, "tick")


def parse_seconds(value: DurationLike | timedelta, name: str) -> float | None:
    """A length of time in seconds, or None for any other duration.

    >>> parse_seconds("1.5 min", "budget"), parse_seconds("5%", "budget")
    (90.0, None)
    """
    text = f"{value.total_seconds()} s" if isinstance(value, timedelta) else str(plain(value))
    match = _PATTERN.fullmatch(" ".join(text.lower().split()))
    digits, spelling = match.groups() if match else ("", "")
    if spelling == "m":
        raise ValueError(f"`{name}={text!r}` is ambiguous. Write '{digits} min', or '{digits}e6 steps'.")
    return positive(name, digits) * _SECONDS[spelling] if spelling in _SECONDS else None


def duration(name: str, value: DurationLike) -> DurationLike:
    """Check an argument that is a duration, and keep it as it was written."""
    parse_duration(value, name)
    written: DurationLike = plain(value)
    return written


def positive_duration(name: str, value: DurationLike) -> DurationLike:
    """Check an argument that is a duration of some length."""
    if parse_duration(value, name).amount == 0:
        raise ValueError(f"`{name}` must be above 0, got {value!r}. Write a length, such as '100 steps'.")
    return duration(name, value)
