"""A callback's settings, resolved against one run."""

import math
import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from lightning_lrsched._core.factories import LENGTHS, WARMUP, blanks, require_stretchable
from lightning_lrsched._core.measured import MeasuredTimeline, end_clock, lay_out
from lightning_lrsched._core.settings import Settings, Timing
from lightning_lrsched._core.timeline import Counts, Timeline
from lightning_lrsched.schedules.clocks import BATCH, CLOCKS, GLOBAL_STEP, STEP, TIME, TIMER, Clock
from lightning_lrsched.schedules.description import as_data
from lightning_lrsched.schedules.durations import parse_duration
from lightning_lrsched.schedules.run import Run
from lightning_lrsched.schedules.shapes import Function

_STRETCHED_STEPS = 10_000  # that a wrapped scheduler makes where samples, tokens or time decide its length


class Plan:
    """The settings laid over one run, which starts at `origin`. Making one checks that they fit.

    Attributes:
        run: The run that it is laid over.
        expected: The run that its paces are fitted to.
        rate: The timeline of the main curve, which is a value's in `ValueScheduleCallback`.
        lengths: Those that wrapped schedulers have left blank.
        stretched_steps: Their length, if it is spread over the curve whatever the curve's ticks are.
        timelines: That of each value, by the name of its target.
        data: What a resumed run compares with the checkpoint's. It leaves defaults out.
    """

    def __init__(self, settings: Settings, run: Run, origin: Counts) -> None:
        self.settings, self.run, self.expected, self.origin = settings, run, run, origin
        self.lengths: dict[str, int] = {}
        self.stretched_steps = 0
        if settings.factories:
            self._lay_out_schedulers()
        else:
            self.rate = lay_out(settings.schedule, settings.timing, run, origin)
        self.rate.has_end = self.rate.has_end or bool(self.lengths.keys() & LENGTHS)
        others = {name: lay_out(*curve, run, origin) for name, curve in settings.other_curves().items()}
        self.timelines = {"rate": self.rate, **others}
        for timeline in others.values():
            timeline.value()  # refuses a curve that only a rate can follow
        if "momentum" in others and (highest := others["momentum"].bounds()[1]) > 1:
            raise ValueError(f"A momentum lies within 0 and 1, but its curve reaches {highest:g}. Lower its values.")
        self.data = self._as_data()

    def _lay_out_schedulers(self) -> None:
        """With the lengths that they ask for, in their own steps."""
        settings, timing, lengths = self.settings, self.settings.timing, self.lengths
        wanted = {name for factory in settings.factories for name in blanks(factory)}
        end, needs_length = end_clock(timing, self.run), not wanted.isdisjoint(LENGTHS)
        if end and (needs_length or timing.total is not None or parse_duration(timing.warmup).unit == "share"):
            clock = end if needs_length else timing.clock
            self.rate = MeasuredTimeline(settings.schedule, timing, self.run, self.origin, [clock])
        else:
            self.rate = Timeline(settings.schedule, timing, self.run, self.origin, may_follow_progress=False)
        if self.rate.measures:  # so only the run can tell how many steps the schedulers have
            if needs_length:
                require_stretchable(settings.factories)
                ticks = self.rate.span.ticks
                self.stretched_steps = max(min(ticks, _STRETCHED_STEPS), 1) if end else _STRETCHED_STEPS
            lengths |= {name: 0 if name == WARMUP else self.stretched_steps for name in wanted & {WARMUP, *LENGTHS}}
            return
        if WARMUP in wanted:
            # The scheduler warms up by itself, as far as it can: its curve may depend on the warmup's length.
            has_options = timing.warmup_start or settings.warmup_start_lr or timing.warmup_shape != "linear"
            is_plain = not has_options and settings.plateau is None
            lengths[WARMUP] = 0
            if is_plain and self.rate.warmup.clock is self.rate.clock and self.rate.span.length != 0:
                lengths[WARMUP] = math.ceil(self.rate.span.lead / timing.frequency)
                self.rate = Timeline(self.rate.schedule, replace(timing, warmup=0), self.run, self.origin, False)
        for name in wanted.intersection(LENGTHS):
            lengths[name] = max(math.ceil(self.rate.span.ticks / timing.frequency), 1)

    @property
    def measures(self) -> set[Clock]:
        """The measured clocks that it needs."""
        return {clock for timeline in self.timelines.values() for clock in timeline.measures}

    def clear_absolute_rates(self) -> None:
        """Take `end_lr` and `warmup_start_lr` out of the curve, so that neither can count as its peak."""
        if self.settings.end_lr:
            self.rate.set_shares(end=sys.float_info.min)  # an exponential cannot end at 0
        if self.settings.warmup_start_lr:
            self.rate.set_shares(warmup_start=0.0)

    def move_to(self, counts: Counts) -> None:
        """Follow the clocks."""
        for timeline in self.timelines.values():
            timeline.move_to(counts)

    @cached_property
    def _clocks(self) -> set[Clock]:
        """Those that it reads. Foreseeing the others would take most of a preview's time."""
        read = ((line.clock, line.timing.clock, line.warmup.clock, line.extent[0]) for line in self.timelines.values())
        return {STEP, GLOBAL_STEP}.union(*read)

    def foresee(self, updates: int, per_batch: Mapping[Clock, float]) -> Counts:
        """The counts after so many updates. Clocks that only a real run knows tick once an update."""
        counts = dict.fromkeys(CLOCKS, 0)
        for clock in self._clocks | ({BATCH} if per_batch else set()):
            counts[clock.name] = clock.foresee(updates, self.run)
        batches = counts[BATCH.name] - self.origin[BATCH.name]
        for clock, amount in per_batch.items():
            counts[clock.name] = self.origin[clock.name] + round(batches * amount)
        return counts | {TIMER.name: counts[TIME.name] - self.origin[TIME.name]}

    @property
    def uses_run_length(self) -> bool:
        """Whether another length of the run would change any value."""
        own_share = self.lengths.get(WARMUP) and parse_duration(self.settings.timing.warmup).unit == "share"
        return bool(own_share) or any(timeline.uses_run_length for timeline in self.timelines.values())

    def refit(self, run: Run) -> bool:
        """Go on from the present values so as to fit `run`. Returns whether that changes any value to come."""
        self.expected = run
        changed = [timeline.refit(run) for timeline in self.timelines.values()]
        return any(changed)

    def _as_data(self) -> dict[str, Any]:
        settings, rate, timing = self.settings, self.rate, self.settings.timing
        data: dict[str, Any] = {} if settings.factories else {"curve": settings.schedule}
        if isinstance(settings.schedule, Function):  # its name does not tell one lambda from another
            data["curve values"] = [float(f"{value:.6g}") for value in settings.schedule.values(4)]
        clock, total = rate.extent
        if total is not None and (timing.total is not None or self.uses_run_length or settings.restart):
            data["total"] = {"ticks": total, "of": clock.plural}
        if rate.warmup.ticks:
            data["warmup"] = {"ticks": rate.warmup.ticks, "of": rate.warmup.clock.plural}
            if (timing.warmup_shape, timing.warmup_start) != ("linear", 0):
                data["warmup"] |= {"shape": timing.warmup_shape, "start": timing.warmup_start}
        data |= {"interval": timing.interval, "frequency": timing.frequency > 1 and timing.frequency}
        data |= {"lr": settings.lr, "momentum": settings.momentum}
        if settings.momentum_timing != Timing(timing.interval, timing.frequency, timing.total):
            data["momentum clock"] = settings.momentum_timing
        data |= {"weight decay": settings.weight_decay, "plateau": settings.plateau, "restart": settings.restart}
        data = {name: as_data(value) for name, value in data.items() if value}
        if settings.end_lr is not None:
            data["curve"].get("options", {}).pop("end", None)
        absolute = {"end lr": settings.end_lr, "warmup start lr": settings.warmup_start_lr}
        return data | {name: rate for name, rate in absolute.items() if rate is not None}
