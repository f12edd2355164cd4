"""Parse lengths with units, such as `"5%"`, `"2 epochs"`, `"2B tokens"` or `"90 min"`."""

import re
from datetime import timedelta
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from lightning_lrsched._arguments import as_choice, to_builtin
from lightning_lrsched.schedules.clocks import CLOCKS, MAX_DURATION, SAMPLE, SECOND, TIME, TOKEN, Clock

# In this order, because jsonargparse takes the first type that fits, and would read the text 1:30:00 as 5400.
DurationLike = str | int | float

_MAX_CHARACTERS = 64
_TIMES = {"ms": SECOND // 1000, "seconds": SECOND, "minutes": 60 * SECOND, "hours": 3600 * SECOND}
_TIMES["days"] = 24 * _TIMES["hours"]
_UNITS = {clock.plural: (clock.name, Fraction(1)) for clock in CLOCKS.values() if clock.spellings}
_UNITS |= {word: (TIME.name, Fraction(ticks)) for word, ticks in _TIMES.items()} | {"%": ("share", Fraction(1, 100))}
_SPELLINGS = {
    **{word: clock.plural for clock in CLOCKS.values() for word in clock.spellings},
    **dict.fromkeys(("s", "sec", "secs", "second"), "seconds"),
    **dict.fromkeys(("min", "mins", "minute"), "minutes"),
    **dict.fromkeys(("h", "hr", "hrs", "hour"), "hours"),
    **dict.fromkeys(("d", "day"), "days"),
    "percent": "%",
}
_MULTIPLES = {
    **dict.fromkeys(("thousand", "k"), 10**3),
    **dict.fromkeys(("million", "m"), 10**6),
    **dict.fromkeys(("billion", "bn", "b"), 10**9),
    **dict.fromkeys(("trillion", "t"), 10**12),
}

_NUMBER = r"[+-]?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[+-]?\d{1,3})?"
_PATTERN = re.compile(rf"({_NUMBER}) ?(?:({'|'.join(_MULTIPLES)})(?: |$))?([a-z]*|%)", re.ASCII)
_JOINED_MULTIPLE = re.compile(  # such as the "k" of "50ktokens"
    rf"(?<=\d)([kmbt])(?=(?:{'|'.join(w for w in (*_UNITS, *_SPELLINGS) if len(w) > 2)})$)", re.ASCII
)
# Thousands separators are only for whole units, because many would read "1,500 epochs" as one and a half.
_WITH_SEPARATORS = re.compile(rf"[1-9]\d{{0,2}}([, ]\d{{3}})+ ?({TOKEN.name}|{SAMPLE.name}|step)s?", re.ASCII)
_WITH_COLONS = re.compile(r"(?:(\d+):)?(\d+):(\d\d):(\d\d)", re.ASCII)
_PARTS = "d(?:ays?)?", "h(?:ours?|rs?)?", "m(?:in(?:ute)?s?)?", "s(?:ec(?:ond)?s?)?"
_IN_PARTS = re.compile("".join(rf"(?:(\d+) ?{unit} ?)?" for unit in _PARTS), re.ASCII)


class Duration(NamedTuple):
    """An exact amount, whose unit is the name of a clock, `"share"` (of the run) or `"tick"` (of the interval)."""

    amount: Fraction
    unit: str

    @property
    def measured_clock(self) -> Clock | None:
        """The clock of the unit, if that is samples, tokens or time."""
        return clock if (clock := CLOCKS.get(self.unit)) and clock.is_measured else None

    def __str__(self) -> str:
        word, (_, size) = next(item for item in _UNITS.items() if item[1][0] == self.unit)
        return f"{float(self.amount / size):.15g} {word}"


def _as_written(value: DurationLike | timedelta) -> DurationLike:
    """Convert a `timedelta` to text, and a numpy or torch number to a builtin."""
    written: DurationLike = f"{value.total_seconds():.15g} s" if isinstance(value, timedelta) else to_builtin(value)
    return written


def parse_duration(value: DurationLike, name: str = "duration") -> Duration:
    """Read a duration.

    >>> parse_duration("7 %")
    Duration(amount=Fraction(7, 100), unit='share')
    >>> parse_duration("1.5k tokens")
    Duration(amount=Fraction(1500, 1), unit='token')
    """
    text = " ".join(str(_as_written(value)).split())
    return _parse(text[: _MAX_CHARACTERS + 1], name)


@lru_cache(maxsize=2**16)
def _parse(written: str, name: str) -> Duration:
    text = _JOINED_MULTIPLE.sub(r"\1 ", _in_seconds(written.lower()))
    text = re.sub(r"(?<=\d)[, ](?=\d)", "", text) if _WITH_SEPARATORS.fullmatch(text) else text
    match = _PATTERN.fullmatch(text) if len(written) <= _MAX_CHARACTERS else None
    if match is None:
        raise ValueError(
            f"Cannot read `{name}` {written[:_MAX_CHARACTERS]!r} as a duration. Write a whole number of ticks, or a"
            " number with a unit: '500 steps', '0.5 epochs', '10%', '50k samples', '2B tokens' or '90 min'."
        )
    digits, multiple, spelling = match.groups()
    if multiple and not spelling:
        spelling = _unit_of_a_bare_multiple(name, written, digits, multiple)
    unit, size = _UNITS[as_choice(f"{name} unit", spelling, _UNITS, _SPELLINGS)] if spelling else ("tick", Fraction(1))
    amount = Fraction(digits.replace("_", "")) * _MULTIPLES.get(multiple, 1) * size
    if not 0 <= amount <= MAX_DURATION:
        raise ValueError(
            f"`{name}` cannot be negative or above {MAX_DURATION:.0e}, got {written!r}. Write 0 or a length."
        )
    if spelling or (multiple and amount.denominator == 1):
        return Duration(amount, unit)
    if 0 < amount < 1:
        return Duration(amount, "share")
    if amount == 1 and "." in digits:
        raise ValueError(f"`{name}={text}` is ambiguous. Write 1 for one tick, or '100%' for the whole run.")
    if amount.denominator != 1:
        raise ValueError(f"`{name}={text}` is ambiguous. Give it a unit: '{text} epochs' or '{text}%'.")
    return Duration(amount, unit)


def _in_seconds(text: str) -> str:
    """Convert a time in several parts, such as `1h30m` or `00:01:30:00`. Any other text stays as it is."""
    match = _WITH_COLONS.fullmatch(text) or _IN_PARTS.fullmatch(text)
    if match is None or sum(part is not None for part in match.groups()) < 2:
        return text
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return f"{((days * 24 + hours) * 60 + minutes) * 60 + seconds} s"


def _unit_of_a_bare_multiple(name: str, written: str, digits: str, multiple: str) -> str:
    """Return the unit that `2k` (ticks) or `2B` (tokens) implies. Raise for `2m` and `2b`, which are ambiguous."""
    if _MULTIPLES[multiple] == 10**6:
        readings = f"'{digits} min', or '{digits}e6 steps' or '{digits}M tokens' for {digits} million"
    elif written.endswith("b"):
        readings = f"'{digits} batches', or '{digits}B tokens' for {digits} billion"
    else:
        return TOKEN.plural if _MULTIPLES[multiple] > 10**6 else ""
    raise AmbiguousDurationError(f"`{name}={written!r}` is ambiguous. Write {readings}.")


class AmbiguousDurationError(ValueError):
    """The duration has several readings, which the message lists."""


def as_duration(name: str, value: DurationLike) -> DurationLike:
    """Check a duration, and return it as it was written."""
    parse_duration(value, name)
    return _as_written(value)


def as_positive_duration(name: str, value: DurationLike) -> DurationLike:
    if parse_duration(value, name).amount == 0:
        raise ValueError(f"`{name}` must be above 0, got {value!r}. Write a length, such as '100 steps'.")
    return as_duration(name, value)
