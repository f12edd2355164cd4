"""Curves made of other curves."""

import math
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, lru_cache
from operator import itemgetter
from typing import Any

from lightning_lrsched._arguments import MAX_DEPTH, Count, as_fraction, as_int, as_tuple, optional
from lightning_lrsched.schedules.base import Schedule, Span, convert_fields
from lightning_lrsched.schedules.durations import DurationLike, as_duration, as_positive_duration, parse_duration
from lightning_lrsched.schedules.names import as_schedule

MAX_PARTS = 1000


class _Composed(Schedule):
    @property
    @abstractmethod
    def _parts(self) -> Sequence[Schedule]:
        """Return the curves directly inside this curve."""

    @cached_property
    def _depth_and_count(self) -> tuple[int, int]:
        sizes = [part._depth_and_count if isinstance(part, _Composed) else (0, 1) for part in self._parts]
        return 1 + max(depth for depth, _ in sizes), sum(count for _, count in sizes)

    def _last_value(self) -> float:
        return self._parts[-1]._last_value()

    def _check_size(self) -> None:
        depth, count = self._depth_and_count
        if depth > MAX_DEPTH or count > MAX_PARTS:
            raise ValueError(
                f"A schedule may nest {MAX_DEPTH} deep and hold {MAX_PARTS} curves; this one nests {depth} deep"
                f" and holds {count}. Use `Repeat`, `Piecewise` or a function."
            )


@lru_cache(maxsize=64)
def _lay_out_phases(lengths: tuple[DurationLike, ...], phases: int, span: Span) -> list[tuple[int, int, Span]]:
    """Return (index, first tick, span) of each phase that has a length."""
    laid, first, shares = [], 0, Fraction(0)
    for index in range(phases):
        length: int | None
        if index == len(lengths):
            length = None if span.length is None else max(span.length - first, 0)
        elif (given := parse_duration(lengths[index])).unit == "share":
            # Shares round up together, so that 50% and 50% never exceed the run.
            length = math.ceil((shares + given.amount) * span.ticks) - math.ceil(shares * span.ticks)
            shares += given.amount
        else:
            length = span.count(lengths[index])
        if length != 0:
            laid.append((index, first, span.part(length)))
        first += length or 0
    return laid or [(phases - 1, 0, span.part(0))]


@dataclass(frozen=True)
class Chain(_Composed):
    """Curves one after another. Leave out the last of `lengths`, and the last curve takes what remains.

    >>> from lightning_lrsched.schedules import Linear
    >>> Chain(["constant", Linear(start=0.5)], lengths=["50%"]).values(4)
    [1.0, 1.0, 0.5, 0.25, 0.0]

    Args:
        phases: The curves, or their names.
        lengths: The duration of each phase.
    """

    phases: Sequence[Schedule | str]
    lengths: Sequence[DurationLike]

    def __post_init__(self) -> None:
        convert_fields(
            self,
            phases=lambda name, phases: tuple(as_schedule(phase, name=name) for phase in as_tuple(phases)),
            lengths=lambda name, lengths: tuple(as_duration(name, length) for length in as_tuple(lengths)),
        )
        if not self.phases or len(self.phases) - len(self.lengths) not in (0, 1):
            raise ValueError(
                f"`Chain` has {len(self.phases)} phases and {len(self.lengths)} lengths."
                " Give each phase a length, or each but the last."
            )
        self._check_size()

    @cached_property
    def _parts(self) -> Sequence[Schedule]:
        return [as_schedule(phase) for phase in self.phases]

    def _layout(self, span: Span) -> list[tuple[Schedule, int, Span]]:
        """Return (curve, first tick, span) of each phase that has a length."""
        laid = _lay_out_phases(tuple(self.lengths), len(self.phases), span)
        return [(self._parts[index], first, part) for index, first, part in laid]

    def value(self, tick: float, span: Span) -> float:
        laid = _lay_out_phases(tuple(self.lengths), len(self.phases), span)
        index, first, part = laid[bisect_right(laid, tick, key=itemgetter(1)) - 1]
        return self._parts[index].value(tick - first, part)

    def _bounds(self, span: Span) -> tuple[float, float]:
        lows, highs = zip(*(curve._bounds(part) for curve, _, part in self._layout(span)), strict=True)
        return min(lows), max(highs)

    def _require_known_length(self, span: Span) -> None:
        for curve, _, part in self._layout(span):
            curve.value(0, part)
            curve._require_known_length(part)

    def _check_fits(self, span: Span) -> None:
        for curve, first, part in self._layout(span):
            curve._check_fits(part)
            if span.length is not None and first + (part.length or 0) > span.length:
                raise ValueError(
                    f"The `Chain` lengths {list(self.lengths)} are longer than the {span.length} ticks that they have."
                    " Shorten them, or write shares such as '30%'."
                )


@dataclass(frozen=True)
class Repeat(_Composed):
    """One curve over and over: `times` in all, or once in `every`. Each round is `decay` times the one before.

    >>> Repeat("linear", every=2, decay=0.5).values(4)
    [1.0, 0.5, 0.5, 0.25, 0.0]

    Args:
        schedule: The curve, or its name.
        times: The number of rounds.
        every: The duration of one round, in place of `times`.
        decay: The factor from one round's values to the next round's.
    """

    schedule: Schedule | str
    times: Count | None = None
    every: DurationLike | None = None
    decay: float = 1.0

    def __post_init__(self) -> None:
        if (self.times is None) == (self.every is None):
            raise ValueError("`Repeat` takes one of `times` and `every`, such as `times=3` or `every='2 epochs'`.")
        convert_fields(self, schedule=lambda name, schedule: as_schedule(schedule, name=name), decay=as_fraction)
        convert_fields(self, times=optional(as_int), every=optional(as_positive_duration))
        self._check_size()

    @cached_property
    def _parts(self) -> Sequence[Schedule]:
        return [as_schedule(self.schedule)]

    def _round_at(self, tick: float, span: Span) -> tuple[int, int, int]:
        """Return (index, first tick, length) of the round that holds `tick`."""
        inside = int(tick if span.length is None else max(min(tick, span.length - 1), 0))
        if self.every is not None:
            length = max(span.count(self.every), 1)
            return inside // length, inside // length * length, length
        times, total = self.times or 1, max(span.ticks, 1)
        index = inside * times // total
        first, following = (-(-i * total // times) for i in (index, index + 1))
        return index, first, following - first

    def value(self, tick: float, span: Span) -> float:
        index, first, length = self._round_at(tick, span)
        tick = tick if span.length is None else min(tick, span.length)
        return self._parts[0].value(tick - first, span.part(length)) * self.decay**index

    def _bounds(self, span: Span) -> tuple[float, float]:
        low, high = self._parts[0]._bounds(span.part(self._round_at(0, span)[2]))
        return low * self.decay ** self._round_at(span.length or 0, span)[0], high

    def _require_known_length(self, span: Span) -> None:
        self.value(0, span)
        self._parts[0]._require_known_length(span.part(self._round_at(0, span)[2]))

    def _check_fits(self, span: Span) -> None:
        self._parts[0]._check_fits(span.part(self._round_at(0, span)[2]))


# Hydra checks the fields of a dataclass in a list, and refuses a union with a class. LightningCLI reads `__init__`.
Repeat.__annotations__["schedule"] = Any
