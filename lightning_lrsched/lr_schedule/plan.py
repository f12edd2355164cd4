"""Resolve the settings against the size of one run, and save and restore the result."""

import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from lightning_lrsched.lr_schedule.factories import (
    LENGTH_ARGUMENTS,
    WARMUP_ARGUMENT,
    require_stretchable,
    unset_arguments,
)
from lightning_lrsched.lr_schedule.measured import MeasuredTimeline, make_timeline, measured_end_clock
from lightning_lrsched.lr_schedule.settings import Settings
from lightning_lrsched.lr_schedule.timeline import Pace, Timeline
from lightning_lrsched.schedules.clocks import (
    BATCH,
    CLOCKS,
    GLOBAL_STEP,
    STEP,
    TIME,
    TIMER,
    BatchSizes,
    Clock,
    Counts,
    RunSize,
)
from lightning_lrsched.schedules.description import as_data, format_data
from lightning_lrsched.schedules.durations import parse_duration
from lightning_lrsched.schedules.shapes import Function

ZERO_COUNTS = dict.fromkeys(CLOCKS, 0)
_STRETCHED_STEPS = 10_000  # the most steps for an external scheduler whose length is in samples, tokens or time


class Plan:
    """Holds a timeline for each scheduled value. The constructor raises if the settings do not fit the run.

    Attributes:
        run: The size of the run when the plan was made. A checkpoint has it as "layout".
        expected: The size of the run as it is known now.
        origin: The counts at which the plan starts.
        main: The timeline of the learning rate, or of the value of `ValueScheduleCallback`.
        timelines: All timelines, under "rate", "momentum" and "weight decay".
        lengths: The values for arguments such as `T_max`, which the user has left out of `lr_scheduler=`.
        stretched_steps: If not 0, the external schedulers make this many steps, spread evenly over the curve.
        data: The plan as plain data, which a resume compares with the checkpoint's.
    """

    def __init__(self, settings: Settings, run: RunSize, origin: Counts = ZERO_COUNTS) -> None:
        self.settings, self.run, self.expected, self.origin = settings, run, run, origin
        self.lengths: dict[str, int] = {}
        self.stretched_steps = 0
        if settings.factories:
            self._plan_external_schedulers()
        else:
            self.main = make_timeline(settings.schedule, settings.timing, run, origin)
        self.main.has_end = self.main.has_end or bool(self.lengths.keys() & LENGTH_ARGUMENTS)
        others = {name: make_timeline(*curve, run, origin) for name, curve in settings.other_curves().items()}
        self.timelines = {"rate": self.main, **others}
        for timeline in others.values():
            timeline.value()  # raises for `ExponentialGrowth`, which only a rate can follow
        if "momentum" in others and (highest := others["momentum"].bounds()[1]) > 1:
            raise ValueError(f"A momentum lies within 0 and 1, but its curve reaches {highest:g}. Lower its values.")
        self.data = self._as_data()

    def _plan_external_schedulers(self) -> None:
        """Make the main timeline, and work out the lengths that the schedulers ask for, in their own steps."""
        settings, timing = self.settings, self.settings.timing
        wanted = {name for factory in settings.factories for name in unset_arguments(factory)}
        wanted_lengths, end = wanted.intersection(LENGTH_ARGUMENTS), measured_end_clock(timing, self.run)
        if end and (wanted_lengths or timing.total is not None or parse_duration(timing.warmup).unit == "share"):
            clock = end if wanted_lengths else timing.clock
            self.main = MeasuredTimeline(settings.schedule, timing, self.run, self.origin, [clock])
        else:
            self.main = Timeline(settings.schedule, timing, self.run, self.origin, may_follow_progress=False)
        if WARMUP_ARGUMENT in wanted:
            self.lengths[WARMUP_ARGUMENT] = 0
        if self.main.measured_clocks and wanted_lengths:  # only the run can tell how many updates there are
            require_stretchable(settings.factories)
            ticks = self.main.span.ticks
            self.stretched_steps = max(min(ticks, _STRETCHED_STEPS), 1) if end else _STRETCHED_STEPS
        # Hand a plain warmup to a scheduler that takes one, since its curve may depend on the warmup's length.
        has_options = timing.warmup_start or settings.warmup_start_lr or timing.warmup_shape != "linear"
        is_plain = not (has_options or settings.plateau or self.main.measured_clocks)
        fits = self.main.warmup.clock is self.main.clock and self.main.span.length != 0
        if WARMUP_ARGUMENT in wanted and is_plain and fits:
            self.lengths[WARMUP_ARGUMENT] = math.ceil(self.main.span.lead / timing.frequency)
            no_warmup = replace(timing, warmup=0)
            self.main = Timeline(settings.schedule, no_warmup, self.run, self.origin, may_follow_progress=False)
        for name in wanted_lengths:
            self.lengths[name] = self.stretched_steps or max(math.ceil(self.main.span.ticks / timing.frequency), 1)

    @property
    def measured_clocks(self) -> set[Clock]:
        return {clock for timeline in self.timelines.values() for clock in timeline.measured_clocks}

    @property
    def uses_run_length(self) -> bool:
        """Whether another length of the run would change any value."""
        is_a_share = parse_duration(self.settings.timing.warmup).unit == "share"
        in_a_scheduler = is_a_share and bool(self.lengths.get(WARMUP_ARGUMENT))
        return in_a_scheduler or any(timeline.uses_run_length for timeline in self.timelines.values())

    def move_to(self, counts: Counts) -> None:
        for timeline in self.timelines.values():
            timeline.move_to(counts)

    def refit(self, run: RunSize) -> bool:
        """Stretch the rest of each curve to fit `run`. Return whether that changes any value to come."""
        self.expected = run
        changed = [timeline.refit(run) for timeline in self.timelines.values()]
        return any(changed)

    @cached_property
    def _used_clocks(self) -> set[Clock]:
        used = ((line.clock, line.timing.clock, line.warmup.clock, line.end[0]) for line in self.timelines.values())
        return {STEP, GLOBAL_STEP}.union(*used)

    def counts_after(self, updates: int, per_batch: BatchSizes) -> Counts:
        """Return the counts of an imagined run after so many updates, for the clocks that the plan uses."""
        counts = dict(ZERO_COUNTS)
        for clock in self._used_clocks | ({BATCH} if per_batch else set()):
            counts[clock.name] = clock.count_after(updates, self.run)
        batches = counts["batch"] - self.origin["batch"]
        for clock, amount in per_batch.items():
            counts[clock.name] = self.origin[clock.name] + round(batches * amount)
        return counts | {TIMER.name: counts[TIME.name] - self.origin[TIME.name]}

    def _as_data(self) -> dict[str, Any]:
        settings, main, timing = self.settings, self.main, self.settings.timing
        data: dict[str, Any] = {} if settings.factories else {"curve": settings.schedule}
        if isinstance(settings.schedule, Function):  # its name does not tell one lambda from another
            data["curve values"] = [float(f"{value:.6g}") for value in settings.schedule.values(4)]
        clock, total = main.end
        if total is not None and (timing.total is not None or self.uses_run_length or settings.restart):
            data["total"] = {"ticks": total, "of": clock.plural}
        if main.warmup.ticks:
            data["warmup"] = {"ticks": main.warmup.ticks, "of": main.warmup.clock.plural}
            if (timing.warmup_shape, timing.warmup_start) != ("linear", 0):
                data["warmup"] |= {"shape": timing.warmup_shape, "start": timing.warmup_start}
        data |= {"interval": timing.interval, "frequency": timing.frequency > 1 and timing.frequency}
        data |= {"lr": settings.lr, "momentum": settings.momentum, "momentum clock": settings.momentum_timing}
        data |= {"weight decay": settings.weight_decay, "plateau": settings.plateau, "restart": settings.restart}
        data = {name: as_data(value) for name, value in data.items() if value}
        if settings.end_lr is not None:
            data["curve"].get("options", {}).pop("end", None)
        absolute = {"end lr": settings.end_lr, "warmup start lr": settings.warmup_start_lr}
        return data | {name: lr for name, lr in absolute.items() if lr is not None}

    def state_dict(self) -> dict[str, Any]:
        return {
            "plan": self.data,
            "origin": dict(self.origin),
            "layout": asdict(self.run),
            "expected": asdict(self.expected),
            "paces": {
                name: [line.clock.name, *(pace and list(pace) for pace in (line.pace, line.warmup_pace))]
                for name, line in self.timelines.items()
            },
            "held": {
                name: dict(line.counts_at_last_move)
                for name, line in self.timelines.items()
                if line.counts_at_last_move
            },
            "curve_start": self.main.span.lead if self.main.warmup_is_over and self.main.warmup.ticks else None,
        }

    @classmethod
    def for_resume(cls, settings: Settings, run: RunSize, counts: Counts, saved: Mapping[str, Any]) -> "Plan":
        """Plan the present settings for the saved plan's run. Call `restore_position` on the result."""
        return cls(settings, _saved_run(saved, run, counts) or run, ZERO_COUNTS | saved["origin"])

    def restore_position(self, run: RunSize, counts: Counts, saved: Mapping[str, Any], is_changed: bool) -> None:
        """Move to the saved plan's position. `is_changed` is whether the settings differ from the saved ones."""
        if _saved_run(saved, run, counts) is not None and saved["expected"] != saved["layout"]:
            self.expected = RunSize(**saved["expected"])
            for name, timeline in self.timelines.items():
                clock, *paces = saved["paces"].get(name, [None, None, None])
                timeline.set_paces(*(Pace(*pace) if pace and clock == timeline.clock.name else None for pace in paces))
        for name, timeline in self.timelines.items():
            timeline.counts_at_last_move = dict(saved["held"].get(name, {}))
        main, start = self.main, saved["curve_start"]
        main.move_to(counts)
        if start is None or not main.warmup.ticks:
            return
        # Convert the tick at which the warmup ended, if the curve now follows another unit.
        old_clock = CLOCKS[saved["paces"].get("rate", [main.clock.name])[0]]
        if old_clock is not main.clock and (old_clock.is_measured or main.clock.is_measured):
            start = start * int(main.position) // max(counts[old_clock.name] - self.origin[old_clock.name], 1)
        if not is_changed:
            main.end_warmup(start)
        elif not main.warmup_is_over or main.warmup.ends_at is None:  # a finished warmup stays finished
            main.end_warmup(min(start, int(main.position)))


def describe_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    """Return a phrase for each entry in which the `data` of two plans differ."""
    names = [name for name in {**old, **new} if old.get(name) != new.get(name)]
    return {name: f"{name} was {format_data(old.get(name))}, is {format_data(new.get(name))}" for name in names}


def describe_resume(source: str, changes: Mapping[str, str]) -> str:
    listed = "; ".join(changes.values())
    return f"The schedule differs from {source}: {listed}. It keeps its position and follows the new curve."


def _saved_run(saved: Mapping[str, Any], run: RunSize, counts: Counts) -> RunSize | None:
    """Return the saved plan's run with the present limits, or None if the present run is of another kind."""
    planned, expected = RunSize(**saved["layout"]), RunSize(**saved["expected"])
    if len({(each.batches_per_epoch is None, not each.accumulation) for each in (planned, run)}) > 1:
        return None
    max_steps = run.max_steps
    if max_steps and planned.max_steps and expected.max_steps:
        # Halving `max_steps` along with doubling the batch size is the same run, and not a shorter one.
        follows_batch_size = run.epoch_size != expected.epoch_size and counts["global_step"] < expected.max_steps
        is_the_same = follows_batch_size or run.differs_by_a_window(expected)
        max_steps = planned.max_steps if is_the_same else planned.max_steps * max_steps // expected.max_steps
    return replace(planned, max_epochs=run.max_epochs, max_steps=max_steps, max_time=run.max_time)
