"""Curves that go one way, from a start to an end or down for ever."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from lightning_lrsched._arguments import (
    as_bool,
    as_float,
    as_fraction,
    as_multiplier,
    as_positive,
    as_tuple,
    check_sizes,
    optional,
)
from lightning_lrsched.schedules.base import FALLS, Schedule, Span, convert_fields, easing_choice, lerp
from lightning_lrsched.schedules.description import describe
from lightning_lrsched.schedules.durations import DurationLike, as_duration, as_positive_duration, parse_duration

EXPONENTIAL_NEEDS_END = "An exponential curve cannot reach 0. Give it an `end` above 0, such as `end=0.01`."


@dataclass(frozen=True)
class Constant(Schedule):
    """The same value at every tick.

    >>> Constant().values(2)
    [1.0, 1.0, 1.0]

    Args:
        level: The value.
    """

    level: float = 1.0

    def __post_init__(self) -> None:
        convert_fields(self, level=as_multiplier)

    def value(self, tick: float, span: Span) -> float:
        return self.level

    def _last_value(self) -> float:
        return self.level


@dataclass(frozen=True)
class _Between(Schedule):
    start: float = 1.0
    end: float = 0.0

    def __post_init__(self) -> None:
        convert_fields(self, start=as_multiplier, end=as_multiplier)


@dataclass(frozen=True)
class Linear(_Between):
    """start + (end - start) p, where p is the progress from 0 to 1.

    >>> Linear().values(4)
    [1.0, 0.75, 0.5, 0.25, 0.0]

    Args:
        start: The value at the first tick.
        end: The value after the last tick.
    """

    def value(self, tick: float, span: Span) -> float:
        return lerp(self.start, self.end, span.progress(tick))


@dataclass(frozen=True)
class Cosine(_Between):
    """end + (start - end)(1 + cos(pi p)) / 2.

    >>> Cosine().values(2)
    [1.0, 0.5, 0.0]

    Args:
        start: The value at the first tick.
        end: The value after the last tick.
    """

    def value(self, tick: float, span: Span) -> float:
        left = (1 + math.cos(math.pi * span.progress(tick))) / 2
        return self.start if left == 1 else self.end + (self.start - self.end) * left


@dataclass(frozen=True)
class HalfCosine(_Between):
    """end + (start - end)(1 - sin(pi p / 2)): steep at first, flat at the end.

    >>> [round(value, 2) for value in HalfCosine().values(3)]
    [1.0, 0.5, 0.13, 0.0]

    Args:
        start: The value at the first tick.
        end: The value after the last tick.
    """

    def value(self, tick: float, span: Span) -> float:
        return lerp(self.end, self.start, FALLS["half_cosine"](span.progress(tick)))


@dataclass(frozen=True)
class Polynomial(_Between):
    """end + (start - end)(1 - p) ** power.

    >>> Polynomial(power=2).values(2)
    [1.0, 0.25, 0.0]

    Args:
        start: The value at the first tick.
        end: The value after the last tick.
        power: Above 1 it falls fastest at first, below 1 at the end.
    """

    power: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        convert_fields(self, power=as_positive)

    def value(self, tick: float, span: Span) -> float:
        return lerp(self.end, self.start, (1 - span.progress(tick)) ** self.power)


def _as_positive_multiplier(name: str, value: Any) -> float:
    return as_positive(name, as_multiplier(name, value))


@dataclass(frozen=True)
class Exponential(Schedule):
    """start (end / start) ** p. It needs an `end` above 0: its own, or the callback's.

    >>> Exponential(end=0.25).values(2)
    [1.0, 0.5, 0.25]

    Args:
        start: The value at the first tick.
        end: The value after the last tick.
    """

    start: float = 1.0
    end: float | None = None

    def __post_init__(self) -> None:
        convert_fields(self, start=_as_positive_multiplier, end=optional(_as_positive_multiplier))

    def value(self, tick: float, span: Span) -> float:
        if self.end is None:
            raise ValueError(EXPONENTIAL_NEEDS_END)
        return self.start * math.pow(self.end / self.start, span.progress(tick))


@dataclass(frozen=True)
class ExponentialGrowth(Schedule):
    """base (end_lr / base) ** p: every group reaches the same absolute rate together.

    >>> from lightning_lrsched import LRScheduleCallback
    >>> LRScheduleCallback(ExponentialGrowth(end_lr=1), lr=0.25).preview(2).lr
    [0.25, 0.5]

    Args:
        end_lr: The rate after the last tick.
    """

    end_lr: float
    _depends_on_base = True

    def __post_init__(self) -> None:
        convert_fields(self, end_lr=as_positive)

    def value(self, tick: float, span: Span) -> float:
        raise ValueError(
            "`ExponentialGrowth` ends at an absolute rate, so it only works as a callback's whole `schedule`."
            " Use `Exponential(end=...)` here."
        )

    def _factor(self, base: float, tick: float, span: Span) -> float:
        return math.pow(self.end_lr / base, span.progress(tick)) if base else 1.0

    def _bounds(self, span: Span) -> tuple[float, float]:
        return 1.0, 1.0


@dataclass(frozen=True)
class WarmupStableDecay(_Between):
    """Hold `start`, then fall to `end` over the last `cooldown` of the run: by 1 - q, a cosine, or 1 - sqrt(q).

    >>> WarmupStableDecay(cooldown="50%").values(4)
    [1.0, 1.0, 1.0, 0.5, 0.0]

    Args:
        start: The value that is held.
        end: The value after the last tick.
        cooldown: How long the fall takes. A percentage refers to the run, warmup included.
        fall: The shape of the fall: linear, cosine or sqrt.
    """

    cooldown: DurationLike = "20%"
    fall: str = "linear"

    def __post_init__(self) -> None:
        super().__post_init__()
        convert_fields(self, cooldown=as_duration, fall=easing_choice("linear", "cosine", "sqrt"))

    def value(self, tick: float, span: Span) -> float:
        cooldown = min(span.place(self.cooldown) + span.lead, span.ticks)
        into = tick - (span.ticks - cooldown)
        if into <= 0 and tick < span.ticks:
            return self.start
        return lerp(self.end, self.start, FALLS[self.fall](into / cooldown if into < cooldown else 1))

    def _check_fits(self, span: Span) -> None:
        if span.place(self.cooldown) > span.ticks:
            raise ValueError(f"`cooldown={self.cooldown!r}` is longer than the run. Write a share, such as '20%'.")


@dataclass(frozen=True)
class InverseSqrt(Schedule):
    """sqrt(timescale / (timescale + t)). The timescale is the warmup's length by default, or else 10,000 ticks.

    >>> InverseSqrt(timescale=1).values(3)[-1]
    0.5

    Args:
        timescale: The duration after which the value is down to 1 / sqrt(2).
    """

    timescale: DurationLike | None = None

    def __post_init__(self) -> None:
        convert_fields(self, timescale=optional(as_positive_duration))

    def value(self, tick: float, span: Span) -> float:
        timescale = (span.lead or span.count(10_000)) if self.timescale is None else max(span.count(self.timescale), 1)
        return math.sqrt(timescale / (timescale + tick))


@dataclass(frozen=True)
class StepDecay(Schedule):
    """factor ** floor(t / every).

    >>> StepDecay(every=2, factor=0.5).values(4)
    [1.0, 1.0, 0.5, 0.5, 0.25]

    Args:
        every: The duration between two drops.
        factor: What each drop multiplies the value by.
    """

    every: DurationLike
    factor: float = 0.1

    def __post_init__(self) -> None:
        convert_fields(self, every=as_positive_duration, factor=as_fraction)

    def value(self, tick: float, span: Span) -> float:
        tick = tick if span.length is None else min(tick, span.length)
        return math.pow(self.factor, tick // max(span.count(self.every), 1))


def _for_each_item(read: Callable[[str, Any], Any]) -> Callable[[str, Any], tuple[Any, ...]]:
    return lambda name, values: tuple(read(name, value) for value in as_tuple(values))


@dataclass(frozen=True)
class Milestones(Schedule):
    """Multiply by `factor` at each place in `at`. Places count from the start of the run, warmup included.

    >>> Milestones(at=[1, "75%"], factor=0.5).values(4)
    [1.0, 0.5, 0.5, 0.25, 0.25]

    Args:
        at: The places, as durations.
        factor: What the value is multiplied by at each place.
    """

    at: Sequence[DurationLike]
    factor: float = 0.1

    def __post_init__(self) -> None:
        convert_fields(self, at=_for_each_item(as_duration), factor=as_multiplier)

    def value(self, tick: float, span: Span) -> float:
        return self.factor ** sum(bisect_right(places, tick, key=span.place) for places in self._by_unit)

    @cached_property
    def _by_unit(self) -> list[list[DurationLike]]:
        """The places, grouped by unit and sorted, so that `value` can bisect each group."""
        units: dict[str, list[DurationLike]] = {}
        for place in sorted(self.at, key=parse_duration):
            units.setdefault(parse_duration(place).unit, []).append(place)
        return list(units.values())


@dataclass(frozen=True)
class Piecewise(Schedule):
    """`levels[i]` from place `at[i]` on, or straight lines between those points. Before the first, its level holds.

    >>> Piecewise(at=[0, 2], levels=[1, 0.5]).values(3)
    [1.0, 1.0, 0.5, 0.5]
    >>> Piecewise(at=[0, 2], levels=[1, 0.5], linear=True).values(3)
    [1.0, 0.75, 0.5, 0.5]

    Args:
        at: The places, as durations from the start of the run, in rising order.
        levels: The value at each place.
        linear: Whether straight lines join the points, in place of steps.
    """

    at: Sequence[DurationLike]
    levels: Sequence[float]
    linear: bool = False

    def __post_init__(self) -> None:
        convert_fields(self, at=_for_each_item(as_duration), levels=_for_each_item(as_multiplier), linear=as_bool)
        if not 0 < len(self.at) == len(self.levels):
            raise ValueError(f"`Piecewise` needs one level for each place, got at={self.at}, levels={self.levels}.")

    def value(self, tick: float, span: Span) -> float:
        passed = bisect_right(self.at, tick, key=span.place)
        if not self.linear or passed in (0, len(self.at)):
            return self.levels[max(passed - 1, 0)]
        before, after = span.place(self.at[passed - 1]), span.place(self.at[passed])
        return lerp(self.levels[passed - 1], self.levels[passed], (tick - before) / (after - before))

    def _bounds(self, span: Span) -> tuple[float, float]:
        return min(self.levels), max(self.levels)

    def _last_value(self) -> float:
        return self.levels[-1]

    def _require_known_length(self, span: Span) -> None:
        for place in self.at:
            span.place(place)

    def _check_fits(self, span: Span) -> None:
        if any(before > after for before, after in pairwise(map(span.place, self.at))):
            raise ValueError(f"`Piecewise.at` must be in rising order, got {list(self.at)}.")


@dataclass(frozen=True)
class Function(Schedule):
    """Any function of the progress p. A bare function given as `schedule` is wrapped in this.

    >>> Function(lambda p: 1 - p * p).values(2)
    [1.0, 0.75, 0.0]

    Args:
        function: Takes the progress, from 0 to 1, and returns the value.
    """

    function: Callable[[float], float]
    _lowest = 0.0

    def __post_init__(self) -> None:
        check_sizes({"Function.function": self.function})

    def value(self, tick: float, span: Span) -> float:
        progress = span.progress(tick)
        try:
            value = self.function(progress)
        except Exception as error:
            raise ValueError(
                f"The curve `{describe(self.function)}` failed at {progress:g} with {error!r}. It gets the run's"
                " progress, from 0 to 1. A function that builds a scheduler from the optimizer goes in `lr_scheduler=`."
            ) from error
        return as_float(f"{describe(self.function)}({progress:g})", value, low=self._lowest)

    def _last_value(self) -> float:
        return self.value(1, Span(1))


@dataclass(frozen=True)
class SignedFunction(Function):
    """A function whose values may be negative, for `ValueScheduleCallback`."""

    _lowest, _shown_as = -math.inf, "Function"
