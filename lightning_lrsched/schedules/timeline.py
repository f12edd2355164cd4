"""A curve with its warmup, laid over the clocks of one run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from lightning_lrsched.schedules.base import Schedule, Span
from lightning_lrsched.schedules.durations import DurationLike, parse_duration
from lightning_lrsched.schedules.easing import FALLS, mix
from lightning_lrsched.schedules.run import PLURALS, Run, UnknownLengthError

CLOCKS = tuple(PLURALS)
Counts = Mapping[str, int]


@dataclass(frozen=True)
class Timing:
    """When a curve moves, as the user wrote it."""

    interval: str = "step"
    frequency: int = 1
    total: DurationLike | None = None
    warmup: DurationLike = 0
    warmup_start: float = 0.0
    warmup_shape: str = "linear"


class Timeline:
    """Turns the counts of a run's clocks into the value of one curve.

    The warmup has a clock of its own, because under `"epoch"` it rises on every update. Where its length cannot be
    told in the curve's ticks, the curve starts at whatever tick the warmup ends.

    Attributes:
        clock: What the curve follows: the interval, or under manual optimization the run's progress.
        total: The ticks of warmup and curve together.
        span: The ticks of the curve alone.
        planned_start: The tick at which the curve starts, if that is known beforehand.
    """

    def __init__(self, schedule: Schedule, timing: Timing, run: Run, origin: Counts, may_follow_progress: bool) -> None:
        self.schedule, self.timing, self.run, self.origin = schedule, timing, run, origin
        self.position = 0
        self._risen = 0.0
        try:
            self._lay_over(timing.interval, run.length(timing.interval))
            self.follows_progress = False
        except UnknownLengthError:
            in_own_ticks = timing.total is not None and parse_duration(timing.total).unit in ("tick", "step")
            if run.accumulation or in_own_ticks or timing.interval == "manual" or not may_follow_progress:
                raise
            self.follows_progress = True
            self._lay_over_progress()

    def _lay_over_progress(self) -> None:
        batches = self._most_batches = self.run.ticks(self.run.max_epochs, "epoch", "batch")
        needs_no_end = self.timing.total is not None and parse_duration(self.timing.total).unit != "share"
        if batches is None and self.run.max_steps is not None and not needs_no_end:
            self._lay_over("global_step", self.run.max_steps)
        else:
            self._lay_over("batch", batches)

    def _lay_over(self, clock: str, run_length: int | None) -> None:
        self.clock = clock
        remaining = Span(run_length and max(run_length - self.origin[clock], 0), 0, clock, self.run)
        self.total = remaining.length if self.timing.total is None else remaining.count(self.timing.total)
        self.span = replace(remaining, length=self.total)
        self.warmup_clock, self.warmup_ticks, self.planned_start = self._measure_warmup()
        self.warm = self.warmup_ticks == 0
        self._start_curve_at(self.planned_start or 0)
        self.schedule._factor(1.0, 0, self.span)

    def _measure_warmup(self) -> tuple[str, int, int | None]:
        """(its clock, its ticks on that clock, the curve's tick at which it ends if that is known)."""
        warmup, interval = self.timing.warmup, self.timing.interval
        amount, unit = parse_duration(warmup)
        if amount == 0:
            return self.clock, 0, 0
        unit = interval if unit == "tick" else unit
        if unit == "share" and self.clock != "epoch":
            start: int | None = self.span.count(warmup)
        elif unit == "share":
            start, epochs = self.span.count(warmup), self.span.ticks
        else:
            start = self.run.ticks(amount, unit, self.clock)
        if start is not None and self.clock != "epoch":
            return self.clock, start, start
        clock = "step" if unit == "step" or self.run.accumulation else "batch"
        if unit == "share":
            whole_run = self.timing.total is None and not self.origin["epoch"]
            total = self.run.length(clock) if whole_run else self.run.ticks(epochs, "epoch", clock)
            ticks = None if total is None else math.ceil(amount * total)
        else:
            ticks = self.run.ticks(amount, unit, clock)
        if ticks is None:
            raise UnknownLengthError(
                f"Cannot count `warmup={warmup!r}` in updates: {self.run.why_unknown(clock)}."
                " Write it in steps, such as `warmup='500 steps'`."
            )
        return clock, ticks, start

    def _start_curve_at(self, tick: int) -> None:
        self.span = replace(self.span, lead=tick, length=None if self.total is None else max(self.total - tick, 0))

    def check(self) -> None:
        """Raise if the warmup or the curve's own durations do not fit."""
        start = self.warmup_ticks if self.planned_start is None and self.follows_progress else self.planned_start
        if self.total is not None and (start or 0) > self.total:
            raise ValueError(
                f"`warmup={self.timing.warmup!r}` is {start} {PLURALS[self.clock]}, longer than the"
                f" {self.total} of the run. Write a shorter one, or a share such as `warmup='5%'`."
            )
        self.schedule._check(self.span)

    @property
    def uses_run_length(self) -> bool:
        """Whether another length of the run would change the values."""
        if self.timing.total is not None:
            return parse_duration(self.timing.total).unit == "share"
        try:
            self.schedule._factor(1.0, 0, replace(self.span, length=None))
        except UnknownLengthError:
            return True
        return parse_duration(self.timing.warmup).unit == "share"

    def end_warmup(self, at: int) -> None:
        """Take the warmup as finished, with the curve starting at tick `at`."""
        self.warm = True
        self._start_curve_at(at)

    def move_to(self, counts: Counts) -> None:
        """Follow the clocks."""
        position = counts[self.clock] - self.origin[self.clock]
        if self.follows_progress and self.clock == "batch" and self.run.max_steps and self._most_batches:
            self._expect_end(counts["batch"], counts["global_step"], self.run.max_steps, self._most_batches)
        frequency = self.timing.frequency
        self.position = position if frequency == 1 else position // frequency * frequency
        if not self.warm:
            clock = self.warmup_clock
            self._risen = (
                self.position if clock == self.clock else counts[clock] - self.origin[clock]
            ) / self.warmup_ticks
            if self._risen >= 1:
                self.end_warmup(self.position if self.planned_start is None else self.planned_start)

    def _expect_end(self, batches: int, steps: int, max_steps: int, most_batches: int) -> None:
        """Either limit may end a run that is optimized by hand. The pace so far tells which."""
        was_warm, lead = self.warm, self.span.lead
        self._lay_over("batch", min(most_batches, math.ceil(batches * max_steps / steps)) if steps else most_batches)
        if was_warm:
            self.end_warmup(lead)

    @property
    def curve_tick(self) -> float:
        """The ticks that the curve itself has made."""
        return max(self.position - self.span.lead, 0) if self.warm else 0

    def factor(self, base: float) -> float:
        """What a base is multiplied by now."""
        span = self.span
        if span.length == 0 and (not self.warm or self.position < span.lead):
            span = replace(span, length=1)  # a warmup that fills the run still rises to the curve's first value
        factor = self.schedule._factor(base, self.curve_tick, span)
        if self.warm:
            return factor
        risen = self._risen if self.timing.warmup_shape == "linear" else 1 - FALLS["cosine"](self._risen)
        return mix(self.timing.warmup_start, factor, risen)

    def value(self) -> float:
        """The curve's value now."""
        return self.schedule.value(self.curve_tick, self.span)

    def bounds(self) -> tuple[float, float]:
        """The lowest and highest value of warmup and curve together."""
        low, high = self.schedule._bounds(replace(self.span, length=1) if self.span.length == 0 else self.span)
        start = self.timing.warmup_start
        return (min(low, start), max(high, start)) if self.warmup_ticks else (low, high)
