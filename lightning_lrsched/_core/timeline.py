"""A curve with its warmup, laid over the clocks of one run."""

import math
from collections.abc import Mapping
from dataclasses import replace

from lightning_lrsched._core.pace import Pace
from lightning_lrsched._core.settings import Timing
from lightning_lrsched._core.warmup import measure_warmup
from lightning_lrsched.schedules.base import Schedule, Span
from lightning_lrsched.schedules.clocks import BATCH, CLOCKS, EPOCH, GLOBAL_STEP, MANUAL, Clock
from lightning_lrsched.schedules.durations import parse_duration
from lightning_lrsched.schedules.easing import FALLS, mix
from lightning_lrsched.schedules.names import ending_at, has_an_end
from lightning_lrsched.schedules.run import Run, UnknownLengthError
from lightning_lrsched.schedules.shapes import Constant

Counts = Mapping[str, int]


class Timeline:
    """Turns the counts of a run's clocks into the value of one curve.

    The curve stays laid over the run that it was planned for. If the run turns out otherwise, paces translate the
    real ticks into planned ones.

    Attributes:
        clock: What the curve follows: the interval, or under manual optimization the run's progress.
        total: The planned ticks of warmup and curve together.
        span: The ticks of the curve alone. It starts where the warmup ends, also if that is not known beforehand.
        has_end: Whether the curve is laid out towards its total.
        ticks, position: How far the run has come, in real ticks and in planned ones.
        held: The counts at its last move, where a resume could not work them out.
    """

    def __init__(self, schedule: Schedule, timing: Timing, run: Run, origin: Counts, may_follow_progress: bool) -> None:
        self.schedule, self.timing, self.run, self.origin = schedule, timing, run, origin
        self.ticks = self._warmup_ticks = 0
        self.position = self.risen = 0.0
        self.pace: Pace | None = None
        self.warmup_pace: Pace | None = None
        self._most_batches: int | None = None
        self._total_unit = "share" if timing.total is None else parse_duration(timing.total).unit
        self.held: dict[str, int] = {}
        self.follows_progress = False
        self._choose_clock(may_follow_progress)
        self._first_total = self.total
        self.has_end = timing.total is not None or self._fails_on(replace(self.span, length=None))

    def _choose_clock(self, may_follow_progress: bool) -> None:
        clock, run = self.timing.clock, self.run
        try:
            self._lay_over(clock, clock.length(run))
        except UnknownLengthError:
            if run.accumulation or self._total_unit in ("tick", "step") or clock is MANUAL or not may_follow_progress:
                raise
            self.follows_progress = True
            self._lay_over_progress()

    def _lay_over_progress(self) -> None:
        most = BATCH.ticks(self.run.max_epochs, EPOCH, self.run)
        self._most_batches = most and most + self.run.extra_batches
        if most is None and self.run.max_steps is not None and self._total_unit == "share":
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
        self.schedule._try_out(self.span)

    def _start_curve_at(self, tick: int) -> None:
        self.span = replace(self.span, lead=tick, length=None if self.total is None else max(self.total - tick, 0))

    def _fails_on(self, span: Span) -> bool:
        """Whether the curve needs something that `span` does not tell."""
        try:
            self.schedule._try_out(span)
            self.schedule._factor(1.0, self.span.length or 0, span)  # a user's curve may ask only late
        except UnknownLengthError:
            return True
        return False

    def check(self) -> None:
        """Raise if the warmup or the curve's own durations do not fit."""
        start = self.warmup.ticks if self.warmup.ends_at is None and self.follows_progress else self.warmup.ends_at
        if self.total is not None and (start or 0) > self.total:
            raise ValueError(
                f"`warmup={self.timing.warmup!r}` is {self.clock.in_words(start or 0)}, longer than the"
                f" {self.clock.in_words(self.total)} of the run. Write a shorter one, or a share such as `warmup='5%'`."
            )
        self.schedule._check(self.span)

    @property
    def extent(self) -> tuple[Clock, int | None]:
        """The planned total, in the unit that fixes it."""
        return self.clock, self.total

    @property
    def measures(self) -> set[Clock]:
        """The measured clocks that it needs."""
        return {clock for clock in (self.clock, self.warmup.clock, self.extent[0]) if clock.is_measured}

    @property
    def is_over(self) -> bool:
        """Whether the run has passed its total."""
        return self.has_end and self.total is not None and self.position >= self.total

    def is_used_up(self, counts: Counts) -> bool:
        """The same by the counts themselves, which may be ahead of a curve that moves seldom."""
        clock, total = self.extent
        total = self.real_total if self.pace else total
        return self.is_over or (total is not None and counts[clock.name] - self.origin[clock.name] >= total)

    @property
    def uses_run_length(self) -> bool:
        """Whether another length of the run would change the values."""
        return self._total_unit == "share" and (self.has_end or parse_duration(self.timing.warmup).unit == "share")

    @property
    def uses_epochs(self) -> bool:
        """Whether it follows epochs, or has a duration that is counted in them."""
        units = (self.clock.name, self.timing.interval, self._total_unit, parse_duration(self.timing.warmup).unit)
        return EPOCH.name in units or self._curve_uses_epochs

    @property
    def _curve_uses_epochs(self) -> bool:
        without = replace(self.run, batches_per_epoch=None, accumulation=self.run.accumulation[:1])
        return self._fails_on(replace(self.span, run=without))

    def set_shares(self, end: float | None = None, warmup_start: float | None = None) -> None:
        """Move the curve's end or the warmup's start, as an absolute rate needs when the base changes."""
        if end is not None and has_an_end(self.schedule):
            self.schedule = ending_at(self.schedule, end)
        if warmup_start is not None:
            self.timing = replace(self.timing, warmup_start=warmup_start)

    def end_warmup(self, at: int) -> None:
        """Take the warmup as finished, with the curve starting at tick `at`."""
        self.warm = True
        self._start_curve_at(at)

    def move_to(self, counts: Counts) -> None:
        """Follow the clocks."""
        ticks = counts[self.clock.name] - self.origin[self.clock.name]
        if self._most_batches and self.run.max_steps:
            batches = self.origin["batch"] + (self.pace.position(ticks) if self.pace else ticks)
            self._expect_end(batches, counts["global_step"], self.run.max_steps, self._most_batches)
        self.ticks = ticks = ticks - ticks % self.timing.frequency
        self.position = ticks if self.pace is None else self.pace.position(ticks)
        if not self.warm:
            clock = self.warmup.clock
            self._rise_to(ticks if clock is self.clock else counts[clock.name] - self.origin[clock.name])

    def _rise_to(self, ticks: int) -> None:
        (clock, length, ends_at), self._warmup_ticks = self.warmup, ticks
        self.risen = self.warmup_pace.position(ticks) if self.warmup_pace else ticks
        if self.risen >= length:
            self.end_warmup(self.span.lead if clock is self.clock else max(ends_at or 0, int(self.position)))

    def _expect_end(self, batches: float, steps: int, max_steps: int, most_batches: int) -> None:
        """Either limit may end a run that is optimized by hand. The pace so far tells which."""
        was_warm, lead = self.warm, self.span.lead
        self._lay_over(BATCH, min(most_batches, math.ceil(batches * max_steps / steps)) if steps else most_batches)
        if was_warm:
            self.end_warmup(lead)

    @property
    def real_total(self) -> int | None:
        """The real ticks after which the curve ends."""
        return round(self.pace.end) if self.pace and self.has_end else self._first_total

    def refit(self, run: Run) -> bool:
        """Go on from the present value so as to fit `run`. Returns whether that changes any value to come."""
        fresh = Timeline(self.schedule, self.timing, run, self.origin, self.follows_progress)
        if fresh.clock is not self.clock:
            return False
        pace, warmup_pace = self.pace, self.warmup_pace
        start, reached = self.ticks, self.position
        if not self.warm:
            left = self.warmup.ticks - self.risen
            rise = Pace(self._warmup_ticks, self.risen, left, math.ceil(left * fresh.warmup.ticks / self.warmup.ticks))
            if rise.end != (warmup_pace.end if warmup_pace else self.warmup.ticks):
                warmup_pace = rise
            if self.warmup.clock is self.clock:
                start, reached = int(rise.end), self.span.lead
        is_changed = warmup_pace != self.warmup_pace
        if self.has_end:
            end, left = self._end_in(run, fresh), (self._first_total or 0) - reached
            if end is not None and left > 0 and (is_changed or end != self.real_total):
                pace = Pace(start, reached, left, max(end - start, 0))
        elif self._curve_uses_epochs and not self.clock.is_coarse:
            pace = self._pace_of_epochs(run)
        elif is_changed:
            pace = Pace(start, reached, 1, 1)
        is_changed = is_changed or pace != self.pace
        self.set_paces(pace, warmup_pace)
        return is_changed

    def set_paces(self, pace: Pace | None, warmup_pace: Pace | None) -> None:
        """Leave the planned run. A curve without an end must not stop where that run did."""
        self.pace, self.warmup_pace = pace, warmup_pace
        if not self.has_end:
            self.total, self.span = None, replace(self.span, length=None)

    def _end_in(self, run: Run, fresh: "Timeline") -> int | None:
        """The real tick at which the total is over."""
        if self.timing.total is None or self._total_unit == "share":
            return fresh.total
        amount, unit = parse_duration(self.timing.total)
        source = CLOCKS.get(unit, self.clock)
        end = self.clock.ticks(self.origin[source.name] + amount - source.extra(run), source, run)
        return None if end is None else end + self.clock.extra(run) - self.origin[self.clock.name]

    def _pace_of_epochs(self, run: Run) -> Pace | None:
        """The pace at which each epoch of `run` passes as one epoch of the plan."""
        clock, origin = self.clock, self.origin[self.clock.name]
        epoch = EPOCH.count_at(origin + self.ticks - clock.extra(run), clock, run)
        (start, end), (reached, aim) = (
            [(clock.ticks(at, EPOCH, of) or 0) + clock.extra(of) - origin for at in (epoch, epoch + 1)]
            for of in (run, self.run)
        )
        is_as_planned = (start, end) == (reached, aim)
        return None if is_as_planned else Pace(start, reached, aim - reached, end - start)

    @property
    def curve_tick(self) -> float:
        """The ticks that the curve itself has made."""
        return self.position - self.span.lead if self.warm and self.position > self.span.lead else 0

    def factor(self, base: float = 1.0) -> float:
        """What a base is multiplied by now."""
        span, schedule = self.span, self.schedule
        if self.warm and self.position > span.lead and not schedule._depends_on_base:  # the usual tick, in one call
            return schedule.value(self.position - span.lead, span)
        if span.length == 0 and (not self.warm or self.position < span.lead):
            span = replace(span, length=1)  # a warmup that fills the run still rises to the curve's first value
        factor = schedule._factor(base, self.curve_tick, span)
        if self.warm:
            return factor
        risen = self.risen / self.warmup.ticks
        risen = risen if self.timing.warmup_shape == "linear" else 1 - FALLS["cosine"](risen)
        return mix(self.timing.warmup_start, factor, risen)

    def final_factor(self) -> float:
        """The factor at the end of the total."""
        return self.schedule._factor(1.0, self.span.ticks, self.span)

    @property
    def moves(self) -> bool:
        """Whether its value depends on its clocks at all."""
        return bool(self.warmup.ticks) or self.has_a_curve

    @property
    def has_a_curve(self) -> bool:
        """Whether it does after its warmup."""
        return not isinstance(self.schedule, Constant)

    def value(self) -> float:
        """The curve's value now."""
        return self.schedule.value(self.curve_tick, self.span)

    def bounds(self) -> tuple[float, float]:
        """The lowest and highest value of warmup and curve together."""
        low, high = self.schedule._bounds(replace(self.span, length=1) if self.span.length == 0 else self.span)
        start = self.timing.warmup_start
        return (min(low, start), max(high, start)) if self.warmup.ticks else (low, high)
