"""Follow a curve whose total or whose own durations are in samples, tokens or time."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction

from typing_extensions import override

from lightning_lrsched.lr_schedule.settings import Timing
from lightning_lrsched.lr_schedule.timeline import Timeline, Warmup, count_warmup
from lightning_lrsched.schedules.base import Schedule, Span
from lightning_lrsched.schedules.clocks import (
    BATCH,
    EPOCH,
    MAX_DURATION,
    SAMPLE,
    STEP,
    TIME,
    TIMER,
    TOKEN,
    Clock,
    Counts,
    RunSize,
    UnknownLengthError,
)
from lightning_lrsched.schedules.durations import parse_duration
from lightning_lrsched.schedules.shapes import Linear


class MeasuredTimeline(Timeline):
    """Follows the first of `clocks` in which the curve's own durations can be counted.

    If the total has another unit, it is converted at the run's average so far, such as its tokens per second. So the
    curve's progress is always the share of the total that is used up, and its own durations hold in their unit.
    """

    def __init__(
        self, schedule: Schedule, timing: Timing, run: RunSize, origin: Counts, clocks: Sequence[Clock]
    ) -> None:
        self._clocks, self._is_warmup_a_share = clocks, parse_duration(timing.warmup).unit == "share"
        self._skips_updates = timing.frequency > 1 or timing.clock not in (STEP, BATCH)
        super().__init__(schedule, timing, run, origin, may_follow_progress=True)

    @override
    def _choose_clock(self, may_follow_progress: bool) -> None:
        self._find_end(self.run)
        errors = []
        for clock in self._clocks:
            try:
                is_estimated = self._end_ticks is not None and clock is not self._end_clock
                return self._set_clock(clock, MAX_DURATION if is_estimated else self._end_ticks)
            except UnknownLengthError as error:
                errors.append(error)
        raise errors[0]

    def _find_end(self, run: RunSize) -> None:
        """Set the clock on which the total is counted, and the total's ticks on that clock."""
        amount, unit = total = parse_duration(self.timing.total or "100%")
        self._end_clock, self._share_of_max_time = total.measured_clock or TIME, Fraction(0)
        self._end_ticks: int | None = None
        self._share_warmup: Warmup | None = None
        if total.measured_clock:
            self._end_ticks = math.ceil(amount)
        elif unit == "share" and run.max_time is not None:
            self._end_ticks, self._share_of_max_time = math.ceil(amount * run.max_time), amount
        else:
            timing = self.timing if self._is_warmup_a_share else replace(self.timing, warmup=0)
            try:
                by_ticks = Timeline(Linear(), timing, run, self.origin, may_follow_progress=True)
                self._end_clock, self._end_ticks, self._share_warmup = by_ticks.clock, by_ticks.total, by_ticks.warmup
            except UnknownLengthError:
                if self.timing.total is not None:
                    raise
        self._planned_end_ticks = self._end_ticks

    @override
    def _set_clock(self, clock: Clock, run_length: int | None) -> None:
        self.clock, self.total = clock, run_length
        self.span = Span(run_length, 0, clock.name, self.run)
        self.warmup = self._measure_warmup()
        self.warmup_is_over = self.warmup.ticks == 0
        self._start_curve_at(self.warmup.ends_at or 0)
        self.schedule._require_known_length(self.span)

    def _measure_warmup(self) -> Warmup:
        if not self._is_warmup_a_share or self._end_ticks is None:
            return count_warmup(self.timing, self.span, spans_the_run=False)
        whole = Span(self._end_ticks, 0, self._end_clock.name, self.run)
        clock, ticks, _ = self._share_warmup or count_warmup(self.timing, whole, spans_the_run=False)
        return Warmup(clock, ticks, ticks if clock is self.clock else None)

    @property
    def _uses_total(self) -> bool:
        return self._end_ticks is not None and (self.has_end or self._is_warmup_a_share)

    @property
    @override
    def end(self) -> tuple[Clock, int | None]:
        return (self._end_clock, self._planned_end_ticks) if self._uses_total else (self.clock, None)

    @property
    @override
    def real_total(self) -> int | None:
        return self.total

    @override
    def move_to(self, counts: Counts) -> None:
        now = counts
        if self._skips_updates:
            counts = self._held_counts(counts)
        name = self.clock.name
        self.ticks = self.position = counts[name] - self.origin[name]
        if (self._share_of_max_time or self.clock is not self._end_clock) and self._uses_total:
            self._estimate_measured_total(counts)
        if not self.warmup_is_over:
            name = self.warmup.clock.name
            self._move_warmup_to((now if self.timing.clock is EPOCH else counts)[name] - self.origin[name])

    def _held_counts(self, counts: Counts) -> Counts:
        """Return the counts at the curve's last move. With `frequency=10`, they change at every tenth tick."""
        name, frequency = self.timing.clock.name, self.timing.frequency
        held = self.counts_at_last_move or self.origin
        if (counts[name] - self.origin[name]) // frequency != (held[name] - self.origin[name]) // frequency:
            held = self.counts_at_last_move = dict(counts)
        return held

    def _estimate_measured_total(self, counts: Counts) -> None:
        assert self._end_ticks is not None
        done = counts[self._end_clock.name] - self.origin[self._end_clock.name]
        if self._share_of_max_time and self.run.max_time is not None:  # a range test may have used some of it
            left = max(self.run.max_time - counts[TIMER.name], 0)
            self._end_ticks = math.ceil(float(self._share_of_max_time) * (done + left))
        if self.clock is self._end_clock:
            total = self._end_ticks
        else:
            total = -(-self.ticks * self._end_ticks // done) if done and self.ticks else MAX_DURATION
        if total != self.total:
            self.total = total
            if not self.warmup_is_over and self._is_warmup_a_share:
                self.warmup = self._measure_warmup()
            self._start_curve_at(self.span.lead if self.warmup_is_over else self.warmup.ends_at or 0)

    @override
    def refit(self, run: RunSize) -> bool:
        if self._end_clock.is_measured or not self._uses_total:
            return False
        old = self._end_ticks
        self._find_end(run)
        return self._end_ticks != old

    @override
    def set_paces(self, *_: object) -> None:
        """Do nothing, since the total is estimated anew at each move."""


def make_timeline(schedule: Schedule, timing: Timing, run: RunSize, origin: Counts) -> Timeline:
    """Return a timeline on the interval's clock, unless one of the durations needs a measured clock."""
    end, warmup = measured_end_clock(timing, run), parse_duration(timing.warmup).measured_clock
    clocks = list(dict.fromkeys(filter(None, (end, warmup, timing.clock, SAMPLE, TOKEN, TIME))))
    if parse_duration(timing.total or 0).measured_clock:
        return MeasuredTimeline(schedule, timing, run, origin, clocks)
    try:
        plain = Timeline(schedule, timing, run, origin, may_follow_progress=True)
    except UnknownLengthError:
        with suppress(UnknownLengthError):
            return MeasuredTimeline(schedule, timing, run, origin, clocks)
        raise
    if warmup and not plain.has_end:  # such as `inverse_sqrt`, whose timescale is the warmup
        with suppress(UnknownLengthError):
            return MeasuredTimeline(schedule, timing, run, origin, [warmup])
    return plain


def measured_end_clock(timing: Timing, run: RunSize) -> Clock | None:
    """Return the clock of the total, if that is samples, tokens or time."""
    total = parse_duration(timing.total or "100%")
    return total.measured_clock or (TIME if total.unit == "share" and run.max_time is not None else None)
