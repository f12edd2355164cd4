"""Turn the counts of a run into the present value of one curve with its warmup."""

import math
from dataclasses import replace
from typing import NamedTuple

from lightning_lrsched.lr_schedule.settings import Timing
from lightning_lrsched.schedules.base import FALLS, Schedule, Span, lerp
from lightning_lrsched.schedules.clocks import (
    BATCH,
    CLOCKS,
    EPOCH,
    GLOBAL_STEP,
    MANUAL,
    STEP,
    Clock,
    Counts,
    RunSize,
    UnknownLengthError,
)
from lightning_lrsched.schedules.durations import parse_duration
from lightning_lrsched.schedules.names import has_end_option, with_end
from lightning_lrsched.schedules.shapes import Constant


class Pace(NamedTuple):
    """Maps real ticks to planned ticks, after a run has turned out longer or shorter than planned.

    At the real tick `start`, the plan stands at `planned_start`. Its next `planned_ticks` take `real_ticks`.
    If a plan of 12 steps grows to 16 at step 6, the pace is `Pace(6, 6, 6, 10)`, and real step 11 is planned step 9.
    """

    start: float
    planned_start: float
    planned_ticks: float
    real_ticks: float

    @property
    def end(self) -> float:
        return self.start + self.real_ticks

    def position(self, ticks: float) -> float:
        """Return the planned tick for a real tick."""
        if not self.real_ticks:
            return self.planned_start + self.planned_ticks
        # Rounded, so that a drop which is due on a whole tick does not slip to the next.
        return round(self.planned_start + max(ticks - self.start, 0) * self.planned_ticks / self.real_ticks, 9)


class Warmup(NamedTuple):
    """A warmup has a clock of its own, because under `interval="epoch"` it still rises on every update.

    Attributes:
        ends_at: The tick of the curve's clock at which the warmup ends, if that is known beforehand.
    """

    clock: Clock
    ticks: int
    ends_at: int | None


def count_warmup(timing: Timing, span: Span, spans_the_run: bool) -> Warmup:
    """Choose the warmup's clock, and count the warmup on that clock. `spans_the_run` says that `span` is the run."""
    clock, run = CLOCKS[span.clock], span.run
    amount, unit = parse_duration(timing.warmup)
    if amount == 0:
        return Warmup(clock, 0, 0)
    source = CLOCKS.get(unit, timing.clock)
    ends_at = span.count(timing.warmup) if unit == "share" else clock.ticks(amount, source, run)
    if ends_at is not None and clock is not EPOCH:
        return Warmup(clock, ends_at, ends_at)
    if ends_at is None and (source.is_measured or (clock.is_measured and source is not EPOCH)):
        return Warmup(source, math.ceil(amount), None)
    finer = STEP if source is STEP or run.accumulation else BATCH
    if unit == "share":
        total = finer.length(run) if spans_the_run else finer.ticks(span.ticks, clock, run)
        ticks = None if total is None else math.ceil(amount * total)
    else:
        ticks = finer.ticks(amount, source, run)
    if ticks is None:
        why = "the loader has no length" if source is EPOCH and unit != "share" else finer.why_unknown(run)
        raise UnknownLengthError(
            f"Cannot count `warmup={timing.warmup!r}` in updates: {why}."
            " Write it in steps, such as `warmup='500 steps'`."
        )
    return Warmup(finer, ticks, ends_at)


class Timeline:
    """Follows one curve through a run.

    The curve keeps the length that it was planned with. If the run turns out otherwise, a `Pace` stretches the rest of
    the curve, so the value never jumps.

    Attributes:
        origin: The counts at which the warmup starts. They are 0, except after `restart=True`.
        clock: The clock that the curve follows: the interval, or under manual optimization the run's progress.
        total: The planned ticks of warmup and curve together.
        span: The ticks of the curve alone, which starts where the warmup ends.
        has_end: Whether the curve depends on its total, as a cosine does and an inverse square root does not.
        ticks: How far the run has come, in real ticks.
        position: How far the run has come, in planned ticks.
        counts_at_last_move: Kept only by a `MeasuredTimeline` that does not move at every update.
    """

    def __init__(
        self, schedule: Schedule, timing: Timing, run: RunSize, origin: Counts, may_follow_progress: bool
    ) -> None:
        self.schedule, self.timing, self.run, self.origin = schedule, timing, run, origin
        self.ticks = self._warmup_ticks = 0
        self.position = self.warmup_position = 0.0
        self.pace: Pace | None = None
        self.warmup_pace: Pace | None = None
        self._max_batches: int | None = None
        self._total_unit = "share" if timing.total is None else parse_duration(timing.total).unit
        self.counts_at_last_move: dict[str, int] = {}
        self.follows_progress = False
        self._choose_clock(may_follow_progress)
        self._first_total = self.total
        self.has_end = timing.total is not None or self._lacks_length(replace(self.span, length=None))

    def _choose_clock(self, may_follow_progress: bool) -> None:
        clock, run = self.timing.clock, self.run
        try:
            self._set_clock(clock, clock.length(run))
        except UnknownLengthError:
            if run.accumulation or self._total_unit in ("tick", "step") or clock is MANUAL or not may_follow_progress:
                raise
            self.follows_progress = True
            self._follow_progress()

    def _follow_progress(self) -> None:
        """Follow batches or global steps, since under manual optimization the number of updates is unknown."""
        batches = BATCH.ticks(self.run.max_epochs, EPOCH, self.run)
        self._max_batches = batches and batches + self.run.extra_batches
        if batches is None and self.run.max_steps is not None and self._total_unit == "share":
            self._set_clock(GLOBAL_STEP, self.run.max_steps)
        else:
            self._set_clock(BATCH, self._max_batches)

    def _set_clock(self, clock: Clock, run_length: int | None) -> None:
        self.clock = clock
        remaining = Span(run_length and max(run_length - self.origin[clock.name], 0), 0, clock.name, self.run)
        self.total = remaining.length if self.timing.total is None else remaining.count(self.timing.total)
        self.span = replace(remaining, length=self.total)
        self.warmup = count_warmup(self.timing, self.span, self.timing.total is None and not self.origin["epoch"])
        self.warmup_is_over = self.warmup.ticks == 0
        self._start_curve_at(self.warmup.ends_at or 0)
        self.schedule._require_known_length(self.span)

    def _start_curve_at(self, tick: int) -> None:
        self.span = replace(self.span, lead=tick, length=None if self.total is None else max(self.total - tick, 0))

    def _lacks_length(self, span: Span) -> bool:
        """Return whether the curve needs a length that `span` does not have."""
        try:
            self.schedule._require_known_length(span)
            self.schedule._factor(1.0, self.span.length or 0, span)  # a user's curve may need it only at its end
        except UnknownLengthError:
            return True
        return False

    def check(self) -> None:
        """Raise if the warmup or the curve's own durations do not fit."""
        start = self.warmup.ticks if self.warmup.ends_at is None and self.follows_progress else self.warmup.ends_at
        if self.total is not None and (start or 0) > self.total:
            raise ValueError(
                f"`warmup={self.timing.warmup!r}` is {self.clock.format(start or 0)}, longer than the"
                f" {self.clock.format(self.total)} of the run. Write a shorter one, or a share such as `warmup='5%'`."
            )
        self.schedule._check_fits(self.span)

    @property
    def end(self) -> tuple[Clock, int | None]:
        """The clock on which the curve ends, and the planned total on that clock."""
        return self.clock, self.total

    @property
    def measured_clocks(self) -> set[Clock]:
        return {clock for clock in (self.clock, self.warmup.clock, self.end[0]) if clock.is_measured}

    @property
    def is_over(self) -> bool:
        return self.has_end and self.total is not None and self.position >= self.total

    def has_reached_total(self, counts: Counts) -> bool:
        """Return whether the counts have reached the total. A curve that moves once an epoch may be behind them."""
        clock, total = self.end
        total = self.real_total if self.pace else total
        return self.is_over or (total is not None and counts[clock.name] - self.origin[clock.name] >= total)

    @property
    def uses_run_length(self) -> bool:
        """Whether another length of the run would change the values."""
        return self._total_unit == "share" and (self.has_end or parse_duration(self.timing.warmup).unit == "share")

    @property
    def uses_epochs(self) -> bool:
        """Whether the curve follows epochs, or has a duration in epochs."""
        units = (self.clock.name, self.timing.interval, self._total_unit, parse_duration(self.timing.warmup).unit)
        return EPOCH.name in units or self._curve_uses_epochs

    @property
    def _curve_uses_epochs(self) -> bool:
        without = replace(self.run, batches_per_epoch=None, accumulation=self.run.accumulation[:1])
        return self._lacks_length(replace(self.span, run=without))

    def set_shares(self, end: float | None = None, warmup_start: float | None = None) -> None:
        """Move the curve's end or the warmup's start, as an absolute rate needs when the base changes."""
        if end is not None and has_end_option(self.schedule):
            self.schedule = with_end(self.schedule, end)
        if warmup_start is not None:
            self.timing = replace(self.timing, warmup_start=warmup_start)

    def end_warmup(self, at: int) -> None:
        """Take the warmup as finished, with the curve starting at tick `at`."""
        self.warmup_is_over = True
        self._start_curve_at(at)

    def move_to(self, counts: Counts) -> None:
        ticks = counts[self.clock.name] - self.origin[self.clock.name]
        if self._max_batches and self.run.max_steps:
            batches = self.origin["batch"] + (self.pace.position(ticks) if self.pace else ticks)
            self._estimate_total(batches, counts["global_step"], self.run.max_steps, self._max_batches)
        self.ticks = ticks = ticks - ticks % self.timing.frequency
        self.position = ticks if self.pace is None else self.pace.position(ticks)
        if not self.warmup_is_over:
            clock = self.warmup.clock
            self._move_warmup_to(ticks if clock is self.clock else counts[clock.name] - self.origin[clock.name])

    def _move_warmup_to(self, ticks: int) -> None:
        clock, length, ends_at = self.warmup
        had_begun, self._warmup_ticks = self._warmup_ticks > 0, ticks
        self.warmup_position = self.warmup_pace.position(ticks) if self.warmup_pace else ticks
        if self.warmup_position < length:
            return
        was_passed_by_resume = not had_begun and self.warmup_position > length and ends_at is not None
        if clock is self.clock or was_passed_by_resume:
            self.end_warmup(self.span.lead)
        else:  # a warmup on another clock can end later than planned, for example after skipped updates
            self.end_warmup(max(ends_at or 0, int(self.position)))

    def _estimate_total(self, batches: float, steps: int, max_steps: int, max_batches: int) -> None:
        """Estimate the run's batches under manual optimization, where `max_steps` or `max_epochs` may end it first."""
        was_over, lead = self.warmup_is_over, self.span.lead
        self._set_clock(BATCH, min(max_batches, math.ceil(batches * max_steps / steps)) if steps else max_batches)
        if was_over:
            self.end_warmup(lead)

    @property
    def real_total(self) -> int | None:
        """The real ticks after which the curve ends."""
        return round(self.pace.end) if self.pace and self.has_end else self._first_total

    def refit(self, run: RunSize) -> bool:
        """Stretch the rest of the curve to fit `run`. Return whether that changes any value to come."""
        replanned = Timeline(self.schedule, self.timing, run, self.origin, self.follows_progress)
        if replanned.clock is not self.clock:
            return False
        pace, warmup_pace = self.pace, self.warmup_pace
        start, reached = self.ticks, self.position
        if not self.warmup_is_over:
            left = self.warmup.ticks - self.warmup_position
            rise = Pace(
                self._warmup_ticks,
                self.warmup_position,
                left,
                math.ceil(left * replanned.warmup.ticks / self.warmup.ticks),
            )
            if rise.end != (warmup_pace.end if warmup_pace else self.warmup.ticks):
                warmup_pace = rise
            if self.warmup.clock is self.clock:
                start, reached = int(rise.end), self.span.lead
        is_changed = warmup_pace != self.warmup_pace
        if self.has_end:
            end, left = self._end_in(run, replanned), (self._first_total or 0) - reached
            if end is not None and left > 0 and (is_changed or end != self.real_total):
                pace = Pace(start, reached, left, max(end - start, 0))
        elif self._curve_uses_epochs and self.clock is not EPOCH:
            pace = self._pace_of_epochs(run)
        elif is_changed:
            pace = Pace(start, reached, 1, 1)
        is_changed = is_changed or pace != self.pace
        self.set_paces(pace, warmup_pace)
        return is_changed

    def set_paces(self, pace: Pace | None, warmup_pace: Pace | None) -> None:
        self.pace, self.warmup_pace = pace, warmup_pace
        if not self.has_end:  # such a curve must go on past the end of the planned run
            self.total, self.span = None, replace(self.span, length=None)

    def _end_in(self, run: RunSize, replanned: "Timeline") -> int | None:
        """Return the real tick at which the total is used up."""
        if self.timing.total is None or self._total_unit == "share":
            return replanned.total
        amount, unit = parse_duration(self.timing.total)
        source = CLOCKS.get(unit, self.clock)
        end = self.clock.ticks(self.origin[source.name] + amount - source.extra_ticks(run), source, run)
        return None if end is None else end + self.clock.extra_ticks(run) - self.origin[self.clock.name]

    def _pace_of_epochs(self, run: RunSize) -> Pace | None:
        """Return the pace at which each epoch of `run` passes as one epoch of the plan."""
        clock, origin = self.clock, self.origin[self.clock.name]
        epoch = EPOCH.count_at(origin + self.ticks - clock.extra_ticks(run), clock, run)

        def epoch_bounds(size: RunSize) -> list[int]:
            return [(clock.ticks(at, EPOCH, size) or 0) + clock.extra_ticks(size) - origin for at in (epoch, epoch + 1)]

        (start, end), (planned_start, planned_end) = epoch_bounds(run), epoch_bounds(self.run)
        if (start, end) == (planned_start, planned_end):
            return None
        return Pace(start, planned_start, planned_end - planned_start, end - start)

    @property
    def curve_tick(self) -> float:
        """The ticks since the end of the warmup."""
        return self.position - self.span.lead if self.warmup_is_over and self.position > self.span.lead else 0

    def factor(self, base: float = 1.0) -> float:
        """Return the present factor for a group with this base rate."""
        span, schedule = self.span, self.schedule
        if span.length == 0 and (not self.warmup_is_over or self.position < span.lead):
            span = replace(span, length=1)  # a warmup that fills the run still rises to the curve's first value
        tick = self.position - span.lead if self.warmup_is_over and self.position > span.lead else 0
        factor = schedule._factor(base, tick, span) if schedule._depends_on_base else schedule.value(tick, span)
        if self.warmup_is_over:
            return factor
        risen = self.warmup_position / self.warmup.ticks
        risen = risen if self.timing.warmup_shape == "linear" else 1 - FALLS["cosine"](risen)
        return lerp(self.timing.warmup_start, factor, risen)

    def final_factor(self) -> float:
        return self.schedule._factor(1.0, self.span.ticks, self.span)

    @property
    def changes(self) -> bool:
        return bool(self.warmup.ticks) or self.changes_after_warmup

    @property
    def changes_after_warmup(self) -> bool:
        return not isinstance(self.schedule, Constant)

    def value(self) -> float:
        """Return the curve's present value, without the warmup."""
        return self.schedule.value(self.curve_tick, self.span)

    def bounds(self) -> tuple[float, float]:
        """Return the lowest and highest value of warmup and curve together."""
        low, high = self.schedule._bounds(replace(self.span, length=1) if self.span.length == 0 else self.span)
        start = self.timing.warmup_start
        return (min(low, start), max(high, start)) if self.warmup.ticks else (low, high)
