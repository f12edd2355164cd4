"""Curves that rise and fall."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache, partial
from typing import Any

from lightning_lrsched._arguments import (
    Count,
    as_bool,
    as_choice,
    as_float,
    as_fraction,
    as_int,
    as_multiplier,
    as_positive,
    optional,
)
from lightning_lrsched.schedules.base import FALLS, Schedule, Span, convert_fields, easing_choice, lerp
from lightning_lrsched.schedules.clocks import CLOCKS, EPOCH, MAX_DURATION, UnknownLengthError

MAX_CYCLES = 10_000


@dataclass(frozen=True)
class _RiseAndFall(Schedule):
    end: float = 0.1
    peak: float = 1.0

    def __post_init__(self) -> None:
        convert_fields(self, end=as_multiplier, peak=as_multiplier)

    def _bounds(self, span: Span) -> tuple[float, float]:
        return min(self.end, self.peak), max(self.end, self.peak)


@dataclass(frozen=True)
class Triangular(_RiseAndFall):
    """Straight from `end` to `peak` over ceil(T / 2) ticks, and back at the same slope.

    >>> Triangular(end=0).values(4)
    [0.0, 0.5, 1.0, 0.5, 0.0]

    Args:
        end: The value at both ends.
        peak: The highest value.
    """

    def value(self, tick: float, span: Span) -> float:
        half = max((span.ticks + 1) // 2, 1)
        return lerp(self.peak, self.end, abs(min(tick, span.ticks) - half) / half)


@dataclass(frozen=True)
class Trapezoid(_RiseAndFall):
    """Straight from `end` to `peak` by the share `rise_until`, flat until `hold_until`, then straight back.

    >>> Trapezoid(end=0, rise_until=0.25, hold_until=0.5).values(4)
    [0.0, 1.0, 1.0, 0.5, 0.0]

    Args:
        end: The value at both ends.
        peak: The highest value.
        rise_until: The share of the curve at which the rise ends.
        hold_until: The share at which the fall begins.
    """

    rise_until: float | str = 0.1
    hold_until: float | str = 0.6

    def __post_init__(self) -> None:
        convert_fields(self, end=as_multiplier, peak=as_multiplier, rise_until=as_fraction, hold_until=as_fraction)
        convert_fields(self, hold_until=partial(as_float, low=float(self.rise_until), high=1))

    def value(self, tick: float, span: Span) -> float:
        progress, risen, held = span.progress(tick), float(self.rise_until), float(self.hold_until)
        if progress < risen:
            return lerp(self.end, self.peak, progress / risen)
        return self.peak if progress <= held else lerp(self.peak, self.end, (progress - held) / (1 - held))


@dataclass(frozen=True)
class OneCycle(Schedule):
    """From `start` up to `peak` at tick floor(T peak_at), then down to `end`.

    A phase f that is not linear becomes f(q) ** (e - (e - 1) q) under an exponent e. With `three_phase`, the default
    for a linear fall, the fall takes as long as the rise and returns to `start`, and a last fall goes on to `end`.
    torch's `OneCycleLR` is one tick ahead: its curve over T updates is this curve over T - 1.

    >>> OneCycle(start=0.5, peak_at=0.25, fall="linear").values(4)
    [0.5, 1.0, 0.5, 0.25, 0.0]

    Args:
        start: The value at the first tick.
        end: The value after the last tick.
        peak: The highest value.
        peak_at: The share of the curve at which it peaks.
        rise: The shape of the rise: linear or cosine.
        fall: The shape of the fall: linear, cosine or half_cosine.
        rise_exponent: The exponent e of the rise.
        fall_exponent: The exponent e of the fall.
        three_phase: Whether a last fall goes from `start` to `end`.
    """

    start: float = 0.04
    end: float = 0.0
    peak: float = 1.0
    peak_at: float | str = 0.3
    rise: str = "cosine"
    fall: str = "cosine"
    rise_exponent: float = 1.0
    fall_exponent: float = 1.0
    three_phase: bool | None = None

    def __post_init__(self) -> None:
        convert_fields(self, start=as_multiplier, end=as_multiplier, peak=as_multiplier, peak_at=as_fraction)
        convert_fields(self, rise=easing_choice("linear", "cosine"), rise_exponent=as_positive)
        convert_fields(self, fall=easing_choice("linear", "cosine", "half_cosine"), fall_exponent=as_positive)
        convert_fields(self, three_phase=optional(as_bool))
        if self._has_three_phases and float(self.peak_at) > 0.5:
            raise ValueError(
                f"With three phases the fall is as long as the rise, so `peak_at={self.peak_at}` does not fit."
                " Write 0.5 or less, or `three_phase=False`."
            )

    @property
    def _has_three_phases(self) -> bool:
        return self.fall == "linear" if self.three_phase is None else self.three_phase

    def value(self, tick: float, span: Span) -> float:
        total = span.ticks
        top = _floor_of_share(self.peak_at, total)
        if tick >= total:
            return self.end
        if tick < top:
            risen = 1 - FALLS[self.rise](tick / top)
            return lerp(self.start, self.peak, _bend(risen, tick / top, self.rise, self.rise_exponent))
        if not self._has_three_phases:
            return self._falling(self.peak, self.end, (tick - top) / (total - top))
        if tick < 2 * top:
            return self._falling(self.peak, self.start, (tick - top) / top)
        return self._falling(self.start, self.end, (tick - 2 * top) / (total - 2 * top))

    def _falling(self, high: float, low: float, progress: float) -> float:
        return lerp(low, high, _bend(FALLS[self.fall](progress), progress, self.fall, self.fall_exponent))

    def _bounds(self, span: Span) -> tuple[float, float]:
        return min(self.start, self.peak, self.end), max(self.start, self.peak, self.end)


@lru_cache(maxsize=256)
def _floor_of_share(part: float | str, total: int) -> int:
    return math.floor(Fraction(str(part)) * total)


def _bend(weight: float, progress: float, kind: str, exponent: float) -> float:
    return weight if kind == "linear" else math.pow(weight, exponent - (exponent - 1) * progress)


@dataclass(frozen=True)
class CosineRestarts(Schedule):
    """`cycles` cosine falls from `start` to `end`, with a hard restart between them.

    `"auto"` is ceil(sqrt(epochs after the warmup)). Each cycle is `growth` times as long as the one before, and its
    height above `end` is `decay` times the one before.

    >>> CosineRestarts(cycles=2).values(4)
    [1.0, 0.5, 1.0, 0.5, 0.0]

    Args:
        cycles: The number of falls, or auto.
        start: The value at which the first fall starts.
        end: The value at which each fall ends.
        growth: The factor from one cycle's length to the next cycle's.
        decay: The factor from one cycle's height to the next cycle's.
    """

    cycles: Count | str = "auto"
    start: float = 1.0
    end: float = 0.0
    growth: float = 1.0
    decay: float = 1.0

    def __post_init__(self) -> None:
        convert_fields(self, cycles=_as_cycles, start=as_multiplier, end=as_multiplier)
        convert_fields(self, growth=partial(as_float, low=1, high=100), decay=as_fraction)

    def value(self, tick: float, span: Span) -> float:
        total, cycles = span.ticks, self._cycle_count(span)
        if tick >= total:
            return self.end
        if self.growth == 1:
            cycle, into = divmod(tick * cycles, total)
            progress = into / total
        else:
            scale = total / (self.growth**cycles - 1)

            def start_of(cycle: int) -> float:
                return scale * (self.growth**cycle - 1)

            # The margin keeps a restart that is due on a whole tick from slipping to the next by rounding.
            cycle = bisect_right(range(cycles), tick * (1 + 1e-12), key=start_of) - 1
            progress = max(tick - start_of(cycle), 0) / (start_of(cycle + 1) - start_of(cycle))
        return lerp(self.end, self.start, FALLS["cosine"](progress) * self.decay**cycle)

    def _cycle_count(self, span: Span) -> int:
        return _automatic_cycles(span) if self.cycles == "auto" else int(self.cycles)

    def _bounds(self, span: Span) -> tuple[float, float]:
        return min(self.start, self.end), max(self.start, self.end)

    def _check_fits(self, span: Span) -> None:
        if self._cycle_count(span) * math.log10(self.growth) > 100:
            raise ValueError(f"`growth={self.growth}` leaves the first cycles no length. Write fewer `cycles`.")


def _as_cycles(name: str, value: Any) -> int | str:
    return as_choice(name, value, ["auto"]) if str(value).strip().isalpha() else as_int(name, value, high=MAX_CYCLES)


class _UnknownCyclesError(UnknownLengthError):
    other_curve = "`CosineRestarts(cycles=3)`"


@lru_cache(maxsize=256)
def _automatic_cycles(span: Span) -> int:
    first = EPOCH.convert(Fraction(span.lead), CLOCKS[span.clock], span.run)
    last = EPOCH.convert(Fraction(span.lead + span.ticks), CLOCKS[span.clock], span.run)
    is_still_open = span.lead + span.ticks >= MAX_DURATION  # the placeholder for a total that is still unknown
    if first is None or last is None or is_still_open:
        raise _UnknownCyclesError(
            "`cosine_restarts` picks its cycles from the number of epochs, which is unknown in this run."
            f" Write {_UnknownCyclesError.other_curve}, or another number."
        )
    return math.isqrt(max(math.ceil(last - first), 1) - 1) + 1
