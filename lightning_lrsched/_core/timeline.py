"""A curve with its warmup, laid over the clocks of one run."""

import math
from collections.abc import Mapping
from dataclasses import replace

from lightning_lrsched._core.settings import Timing
from lightning_lrsched._core.warmup import measure_warmup
from lightning_lrsched.schedules.base import Schedule, Span
from lightning_lrsched.schedules.clocks import BATCH, EPOCH, GLOBAL_STEP, MANUAL, Clock
from lightning_lrsched.schedules.durations import parse_duration
from lightning_lrsched.schedules.easing import FALLS, mix
from lightning_lrsched.schedules.run import Run, UnknownLengthError

Counts = Mapping[str, int]


class Timeline:
    """Turns the counts of a run's clocks into the value of one curve.

    Attributes:
        clock: What the curve follows: the interval, or under manual optimization the run's progress.
        total: The ticks of warmup and curve together.
        span: The ticks of the curve alone. It starts where the warmup ends, also if that is not known beforehand.
    """

    def __init__(self, schedule: Schedule, timing: Timing, run: Run, origin: Counts, may_follow_progress: bool) -> None:
        self.schedule, self.timing, self.run, self.origin = schedule, timing, run, origin
        self.position = 0
        self._risen = 0.0
        self._most_batches: int | None = None
        self._total_unit = "share" if timing.total is None else parse_duration(timing.total).unit
        try:
            self._lay_over(timing.clock, timing.clock.length(run))
            self.follows_progress = False
        except UnknownLengthError:
            in_own_ticks = self._total_unit in ("tick", "step")
            if run.accumulation or in_own_ticks or timing.clock is MANUAL or not may_follow_progress:
                raise
            self.follows_progress = True
            self._lay_over_progress()

    def _lay_over_progress(self) -> None:
        self._most_batches = BATCH.ticks(self.run.max_epochs, EPOCH, self.run)
        if self._most_batches is None and self.run.max_steps is not None and self._total_unit == "share":
            self._lay_over(GLOBAL_STEP, self.run.max_steps)
        else:
            self._lay_over(BATCH, self._most_batches)

    def _lay_over(self, clock: Clock, run_length: int | None) -> None:
        self.clock = clock
        remaining = Span(run_length and max(run_length - self.origin[clock.name], 0), 0, clock.name, self.run)
        self.total = remaining.length if self.timing.total is None else remaining.count(self.timing.total)
        self.span = replace(remaining, length=self.total)
        self.warmup = measure_warmup(self.timing, self.span, self.timing.total is None and not self.origin["epoch"])
        self.warm = self.warmup.ticks == 0
        self._start_curve_at(self.warmup.ends_at or 0)
        self.schedule._factor(1.0, 0, self.span)

    def _start_curve_at(self, tick: int) -> None:
        self.span = replace(self.span, lead=tick, length=None if self.total is None else max(self.total - tick, 0))

    def check(self) -> None:
        """Raise if the warmup or the curve's own durations do not fit."""
        start = self.warmup.ticks if self.warmup.ends_at is None and self.follows_progress else self.warmup.ends_at
        if self.total is not None and (start or 0) > self.total:
            raise ValueError(
                f"`warmup={self.timing.warmup!r}` is {start} {self.clock.plural}, longer than the"
                f" {self.total} of the run. Write a shorter one, or a share such as `warmup='5%'`."
            )
        self.schedule._check(self.span)

    @property
    def uses_run_length(self) -> bool:
        """Whether another length of the run would change the values."""
        if self.timing.total is not None:
            return self._total_unit == "share"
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
        if self._most_batches and self.run.max_steps:
            self._expect_end(counts["batch"], counts["global_step"], self.run.max_steps, self._most_batches)
        position = counts[self.clock.name] - self.origin[self.clock.name]
        self.position = position - position % self.timing.frequency
        if not self.warm:
            clock, ticks, ends_at = self.warmup
            risen = self.position if clock is self.clock else counts[clock.name] - self.origin[clock.name]
            self._risen = risen / ticks
            if self._risen >= 1:
                self.end_warmup(self.position if ends_at is None else ends_at)

    def _expect_end(self, batches: int, steps: int, max_steps: int, most_batches: int) -> None:
        """Either limit may end a run that is optimized by hand. The pace so far tells which."""
        was_warm, lead = self.warm, self.span.lead
        self._lay_over(BATCH, min(most_batches, math.ceil(batches * max_steps / steps)) if steps else most_batches)
        if was_warm:
            self.end_warmup(lead)

    @property
    def curve_tick(self) -> float:
        """The ticks that the curve itself has made."""
        return max(self.position - self.span.lead, 0) if self.warm else 0

    def factor(self, base: float = 1.0) -> float:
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
        return (min(low, start), max(high, start)) if self.warmup.ticks else (low, high)
