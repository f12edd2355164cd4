"""What every curve is, and the stretch of a run that it is laid over."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from lightning_lrsched._arguments import check_sizes, whole
from lightning_lrsched.schedules.clocks import CLOCKS, GLOBAL_STEP, STEP
from lightning_lrsched.schedules.durations import LONGEST, DurationLike, parse_duration
from lightning_lrsched.schedules.run import Run, UnknownLengthError

MOST_POINTS = 10_000_000  # of a curve that is listed


@dataclass(frozen=True)
class Span:
    """The ticks that a curve covers: `length` of them, after `lead` ticks of warmup.

    >>> Span(90, lead=10).place("50%")
    40
    """

    length: int | None
    lead: int = 0
    clock: str = "step"
    run: Run = field(default_factory=Run)

    @property
    def ticks(self) -> int:
        """The length, for a curve that cannot do without it."""
        if self.length is None:
            clock = CLOCKS[self.clock]
            raise UnknownLengthError(
                f"The schedule needs the length of the run, but {clock.why_unknown(self.run)}."
                f" Pass `total=` with the number of {clock.plural}, such as `total=1000`."
            )
        return self.length

    def progress(self, tick: float) -> float:
        """How far `tick` is through the span, from 0 to 1."""
        ticks = self.length or self.ticks  # spares a call at each tick
        return tick / ticks if tick < ticks else 1.0

    def count(self, duration: DurationLike) -> int:
        """A duration in ticks, rounded up. A share is one of this span."""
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
        """The tick of this span that lies `duration` after the start of the warmup."""
        amount, unit = parse_duration(duration)
        return (math.ceil(amount * (self.lead + self.ticks)) if unit == "share" else self.count(duration)) - self.lead

    def part(self, length: int | None) -> "Span":
        """The span of one phase, which counts its own time."""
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
        """The value in force after `tick` ticks of `span`."""

    def values(self, total: int) -> list[float]:
        """The values at ticks 0 to `total` of a run of that many ticks."""
        total = whole("total", total, low=0, high=MOST_POINTS)
        span = Span(total)
        return [self.value(tick, span) for tick in range(total + 1)]

    def _factor(self, base: float, tick: float, span: Span) -> float:
        """What a group's base is multiplied by."""
        return self.value(tick, span)

    def _bounds(self, span: Span) -> tuple[float, float]:
        """The lowest and highest value. Sampled, which is exact for a curve that only rises or only falls."""
        last = LONGEST if span.length is None else span.length
        values = [self.value(tick, span) for tick in {last * i // 256 for i in range(257)}]
        return min(values), max(values)

    def _last_value(self) -> float:
        """What it comes to in the end, or 0 if it does not say."""
        end = getattr(self, "end", None)
        return end if isinstance(end, (int, float)) else 0.0

    def _try_out(self, span: Span) -> None:
        """Raise `UnknownLengthError` if any part of the curve needs more than `span` tells."""
        self._factor(1.0, 0, span)

    def _check(self, span: Span) -> None:  # noqa: B027
        """Raise if the curve's own durations do not fit into `span`."""

    def _clean(self, **readers: Callable[[str, Any], Any]) -> None:
        """Pass each named field through its reader. Frozen dataclasses call this from `__post_init__`."""
        for name, read in readers.items():
            label, value = f"{type(self).__name__}.{name}", getattr(self, name)
            check_sizes({label: value})
            object.__setattr__(self, name, read(label, value))
