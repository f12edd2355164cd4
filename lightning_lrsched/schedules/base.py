"""The base class of curves, and the stretch of a run that a curve covers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from lightning_lrsched._arguments import as_choice, as_int, check_sizes
from lightning_lrsched.schedules.clocks import CLOCKS, GLOBAL_STEP, MAX_DURATION, STEP, RunSize, UnknownLengthError
from lightning_lrsched.schedules.durations import DurationLike, parse_duration

MAX_LISTED_POINTS = 10_000_000


@dataclass(frozen=True)
class Span:
    """The ticks that a curve covers: `length` of them, after `lead` ticks of warmup.

    >>> Span(90, lead=10).place("50%")
    40
    """

    length: int | None
    lead: int = 0
    clock: str = "step"
    run: RunSize = field(default_factory=RunSize)

    @property
    def ticks(self) -> int:
        """Return `length`, or raise an error that says why it is unknown."""
        if self.length is None:
            clock = CLOCKS[self.clock]
            raise UnknownLengthError(
                f"The schedule needs the length of the run, but {clock.why_unknown(self.run)}."
                f" Pass `total=` with the number of {clock.plural}, such as `total=1000`."
            )
        return self.length

    def progress(self, tick: float) -> float:
        """Return how far `tick` is through the span, from 0 to 1."""
        ticks = self.length or self.ticks  # spares a call at each tick
        return tick / ticks if tick < ticks else 1.0

    def count(self, duration: DurationLike) -> int:
        """Return a duration in ticks, rounded up. A percentage refers to this span."""
        amount, unit = parse_duration(duration)
        if unit == "share":
            return math.ceil(amount * self.ticks)
        clock = CLOCKS[self.clock]
        # A plain number counts ticks of the interval, and never tokens or the steps of all optimizers.
        source = CLOCKS.get(unit, STEP if clock.is_measured or clock is GLOBAL_STEP else clock)
        ticks = clock.ticks(amount, source, self.run) if amount else 0
        if ticks is None and (clock.is_measured or source.is_measured):
            raise UnknownLengthError(
                f"Cannot count {duration!r} in {clock.plural}. The durations inside one curve need one unit, or shares."
            )
        if ticks is None:
            raise UnknownLengthError(
                f"Cannot count {duration!r} in {clock.plural}: {clock.why_unknown(self.run)}."
                f" Write it as a plain number of {clock.plural}."
            )
        return ticks

    def place(self, duration: DurationLike) -> int:
        """Return the tick of this span that lies `duration` after the start of the warmup."""
        amount, unit = parse_duration(duration)
        return (math.ceil(amount * (self.lead + self.ticks)) if unit == "share" else self.count(duration)) - self.lead

    def part(self, length: int | None) -> "Span":
        """Return the span of one phase, whose ticks count from its own start."""
        return replace(self, length=length, lead=0)


class Schedule(ABC):
    """A curve over the ticks of a run. For a rate, its values multiply each group's base rate.

    To add one, write a frozen dataclass with a `value` method:

    >>> @dataclass(frozen=True)
    ... class Parabola(Schedule):
    ...     def value(self, tick, span):
    ...         return 1 - span.progress(tick) ** 2
    >>> Parabola().values(2)
    [1.0, 0.75, 0.0]
    """

    _depends_on_base = False

    @abstractmethod
    def value(self, tick: float, span: Span) -> float:
        """Return the value after `tick` ticks of `span`."""

    def values(self, total: int) -> list[float]:
        """Return the values at ticks 0 to `total` of a run of that many ticks."""
        total = as_int("total", total, low=0, high=MAX_LISTED_POINTS)
        span = Span(total)
        return [self.value(tick, span) for tick in range(total + 1)]

    def _factor(self, base: float, tick: float, span: Span) -> float:
        """Return the factor for a group with this base rate."""
        return self.value(tick, span)

    def _bounds(self, span: Span) -> tuple[float, float]:
        """Return the lowest and highest value. Sampling is exact for a curve that only rises or only falls."""
        last = MAX_DURATION if span.length is None else span.length
        values = [self.value(tick, span) for tick in {last * i // 256 for i in range(257)}]
        return min(values), max(values)

    def _last_value(self) -> float:
        """Return the value at which the curve ends, or 0 if it has no `end`."""
        end = getattr(self, "end", None)
        return end if isinstance(end, (int, float)) else 0.0

    def _require_known_length(self, span: Span) -> None:
        """Raise `UnknownLengthError` if any part of the curve needs more than `span` tells."""
        self._factor(1.0, 0, span)

    def _check_fits(self, span: Span) -> None:  # noqa: B027
        """Raise if the curve's own durations do not fit into `span`."""


def convert_fields(owner: Any, **converters: Callable[[str, Any], Any]) -> None:
    """Pass each named field of a frozen dataclass through its converter. Call this from `__post_init__`."""
    for name, convert in converters.items():
        label, value = f"{type(owner).__name__}.{name}", getattr(owner, name)
        check_sizes({label: value})
        object.__setattr__(owner, name, convert(label, value))


# Each function falls from 1 to 0 as the progress q goes from 0 to 1.
FALLS: dict[str, Callable[[float], float]] = {
    "linear": lambda q: 1 - q,
    "cosine": lambda q: (1 + math.cos(math.pi * q)) / 2,
    "half_cosine": lambda q: 1 - math.sin(math.pi * q / 2),
    "sqrt": lambda q: 1 - math.sqrt(q),
}
_SPELLINGS = {"cos": "cosine", "half_cos": "half_cosine", "1-sqrt": "sqrt"}


def easing_choice(*names: str) -> Callable[[str, Any], str]:
    """Return a converter for an argument that takes one of these names of `FALLS`."""
    return partial(as_choice, choices=names, aliases={word: name for word, name in _SPELLINGS.items() if name in names})


def lerp(start: float, end: float, weight: float) -> float:
    """Interpolate linearly, with exact values at both ends."""
    return end if weight == 1 else start + (end - start) * weight
