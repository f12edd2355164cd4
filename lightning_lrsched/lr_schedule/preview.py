"""Compute a schedule's values without a Trainer."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from lightning_lrsched._arguments import as_int, as_positive, optional
from lightning_lrsched._lightning.imports import rank_zero_warn
from lightning_lrsched._optim.groups import HYPERPARAMETERS
from lightning_lrsched._reporting import BLUE, GREEN, ORANGE, figure_of, new_axes
from lightning_lrsched.lr_schedule.controller import LRController
from lightning_lrsched.lr_schedule.plan import Plan
from lightning_lrsched.lr_schedule.settings import Settings
from lightning_lrsched.schedules.base import MAX_LISTED_POINTS
from lightning_lrsched.schedules.clocks import (
    BATCH,
    EPOCH,
    MANUAL,
    SAMPLE,
    SECOND,
    STEP,
    TIME,
    TOKEN,
    BatchSizes,
    Clock,
    Counts,
    RunSize,
    UnknownLengthError,
)
from lightning_lrsched.schedules.durations import as_positive_duration, parse_duration

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

DEFAULT_POINTS = 100_000
_MAX_SCHEDULER_STEPS = 100_000_000
_PROGRESS_BAR_DELAY = 1.5  # seconds

_ARGUMENTS: dict[Clock, str] = {SAMPLE: "batch_size", TOKEN: "tokens_per_batch", TIME: "seconds_per_batch"}
_COLUMNS: dict[Clock, str] = {TIME: "seconds", TOKEN: "tokens", SAMPLE: "samples"}


@dataclass(frozen=True, repr=False)
class _Table:
    steps: list[int]
    seconds: list[float] | None = field(default=None, kw_only=True)
    tokens: list[int] | None = field(default=None, kw_only=True)
    samples: list[int] | None = field(default=None, kw_only=True)

    def table(self, rows: int = 11) -> str:
        """Return evenly spaced updates as aligned text."""
        columns = {name: values for name, values in vars(self).items() if values is not None}
        lines = [list(columns)]
        for row in _evenly_spaced(len(self.steps), rows):
            lines.append([f"{values[row]:{'d' if type(values[row]) is int else '.6g'}}" for values in columns.values()])
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)

    def __repr__(self) -> str:
        return self.table()

    def _set_x_axis(self, ax: "Axes") -> list[Any]:
        """Label the horizontal axis with the schedule's own unit, and return its values."""
        name = next((name for name in _COLUMNS.values() if getattr(self, name)), "steps")
        ax.set_xlabel("Update" if name == "steps" else name.capitalize())
        ax.margins(x=0)
        places: list[Any] = getattr(self, name)
        return places


@dataclass(frozen=True, repr=False)
class Preview(_Table):
    """The values that a run would use. It prints as a table.

    Attributes:
        steps: The updates, counted from 0. A very long run is sampled evenly.
        seconds, tokens, samples: The amount that has been used before each update, if the schedule counts it.
        lr: The learning rate of each update.
        momentum: The momentum, if the callback moves it.
        weight_decay: The multiplier of the weight decay, if the callback moves it.
    """

    lr: list[float]
    momentum: list[float] | None
    weight_decay: list[float] | None

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draw the rate, and on a second axis the other values. Return the figure."""
        ax = ax or new_axes(height=3.2)
        places = self._set_x_axis(ax)
        lines = ax.plot(places, self.lr, color=BLUE, label="learning rate")
        ax.set(ylabel="Learning rate", ylim=(0, None))
        others = {"momentum": self.momentum, "weight decay multiplier": self.weight_decay}
        if shown := {name: values for name, values in others.items() if values is not None}:
            right = ax.twinx()
            right.spines["top"].set_visible(False)
            for (name, values), color in zip(shown.items(), (ORANGE, GREEN), strict=False):
                lines += right.plot(places, values, color=color, linestyle="--", label=name)
            right.legend(handles=lines, frameon=False, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
        return figure_of(ax)


@dataclass(frozen=True, repr=False)
class ValuePreview(_Table):
    """The `values` that a run would give the target of a `ValueScheduleCallback`, at the updates in `steps`."""

    values: list[float]

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draw the value. Return the figure."""
        ax = ax or new_axes(height=3.2)
        ax.plot(self._set_x_axis(ax), self.values, color=BLUE)
        ax.set_ylabel("Value")
        return figure_of(ax)


def _evenly_spaced(count: int, most: int) -> list[int]:
    """Return at most `most` of the indices below `count`, evenly spaced, with both ends."""
    most = min(count, most)
    return [index * (count - 1) // max(most - 1, 1) for index in range(most)]


def usage_at(counts: Counts, clocks: Iterable[Clock]) -> dict[str, float]:
    """Return the counts of these measured clocks as `samples`, `tokens` and `seconds`."""
    return {_COLUMNS[clock]: counts[clock.name] / SECOND if clock is TIME else counts[clock.name] for clock in clocks}


class Simulation:
    """Runs a copy of a plan through an imagined run, in which all batches have the same size.

    Args:
        points: The most updates for which values are listed.
    """

    def __init__(self, plan: Plan, per_batch: BatchSizes, updates: int, points: int) -> None:
        self._plan = Plan(plan.settings, plan.run.as_automatic(), plan.origin)
        self._plan.main.check()
        self._per_batch = {clock: per_batch[clock] for clock in self._plan.measured_clocks}
        self._steps = [plan.origin["step"] + index for index in _evenly_spaced(updates, points)]

    def _usage_columns(self) -> dict[str, Any]:
        if not self._per_batch:
            return {}
        rows = [usage_at(self._plan.counts_after(step, self._per_batch), self._per_batch) for step in self._steps]
        return {name: [row[name] for row in rows] for name in rows[0]}

    def lrs(self, base: float) -> Preview:
        plan, steps, rows = self._plan, self._steps, []
        controller = LRController.on_dummy_optimizer(plan, [base])
        external, group = controller.external, controller.optimizer.param_groups[0]
        jumps = external is not None and external.can_jump and steps[-1] - steps[0] >= len(steps)
        if external is not None and not jumps and steps[-1] > _MAX_SCHEDULER_STEPS:
            raise ValueError(
                f"This scheduler has to make every step of a preview, and so the limit is {_MAX_SCHEDULER_STEPS:,}"
                " updates. Preview a shorter run."
            )
        for step in tqdm(steps, "Previewing the schedule", leave=False, delay=_PROGRESS_BAR_DELAY, unit=" points"):
            counts = plan.counts_after(step, self._per_batch)
            if external is not None and jumps:
                plan.move_to(counts)
                external.jump_to(controller.external_steps())
            else:
                controller.move_to(counts)
            controller.write()
            rows.append([float(each.raw(group)) for each in HYPERPARAMETERS])
        lrs, momenta, decays = map(list, zip(*rows, strict=True))
        moves_momentum = plan.settings.momentum is not None or len(set(momenta)) > 1
        others = momenta if moves_momentum else None, decays if plan.settings.weight_decay else None
        return Preview(steps, lrs, *others, **self._usage_columns())

    def values(self) -> ValuePreview:
        values = []
        for step in self._steps:
            self._plan.move_to(self._plan.counts_after(step, self._per_batch))
            values.append(float(self._plan.main.factor()))
        return ValuePreview(self._steps, values, **self._usage_columns())


def simulate_preview(settings: Settings, given: Mapping[str, Any]) -> Simulation:
    """Check the arguments of `preview`, and return the simulation that they describe."""
    steps, epochs, per_epoch = (
        optional(as_int)(name, given[name]) for name in ("steps", "epochs", "batches_per_epoch")
    )
    window, points = (as_int(name, given[name]) for name in ("accumulate_grad_batches", "points"))
    max_time = None if given["max_time"] is None or steps or epochs else _read_max_time(given["max_time"])
    run = RunSize(per_epoch, epochs, steps, ((0, window),), max_time=max_time)
    per_batch = {
        clock: as_positive(name, given[name]) * (SECOND if clock is TIME else 1)
        for clock, name in _ARGUMENTS.items()
        if given[name] is not None
    }
    has_size = STEP.length(run) is not None or max_time or parse_duration(settings.timing.total or 0).measured_clock
    if not has_size or (settings.timing.clock is EPOCH and per_epoch is None):
        raise ValueError("Give `preview` the run's size: `steps`, `epochs` with `batches_per_epoch`, or `max_time`.")
    plan = Plan(settings, run)
    if missing := (plan.measured_clocks | ({TIME} if max_time else set())) - per_batch.keys():
        names = " and ".join(sorted(f"`{_ARGUMENTS[clock]}`" for clock in missing))
        raise ValueError(f"To count this schedule, `preview` needs {names}, for the batches of all ranks together.")
    updates = (None if settings.stop_at_total else STEP.length(run)) or planned_updates(plan, per_batch) or 1
    if min(updates, points) > MAX_LISTED_POINTS:
        raise ValueError(
            f"A preview lists at most {MAX_LISTED_POINTS:,} updates. Pass a smaller `points`, such as 1000."
        )
    if updates > points == DEFAULT_POINTS:
        rank_zero_warn(
            f"The preview lists {points:,} of the {updates:,} updates, evenly spaced, so `lr[i]` is the rate of"
            f" update `steps[i]`. Pass `points={updates}` for all of them, or a smaller number to silence this."
        )
    return Simulation(plan, per_batch, updates, points)


def _read_max_time(value: Any) -> int:
    value = timedelta(**value) if isinstance(value, Mapping) else value
    limit = parse_duration(as_positive_duration("max_time", value))
    if limit.measured_clock is not TIME:
        raise UnknownLengthError(f"`max_time` takes a time, such as '8 h' or '00:08:00:00', got {value!r}.")
    return math.ceil(limit.amount)


def planned_updates(plan: Plan, per_batch: BatchSizes) -> int | None:
    """Return the updates from the plan's origin to the end of the run, or else to the end of the curve."""
    run, (clock, total) = plan.run, plan.main.end
    whole_run = None if plan.main.clock is MANUAL else STEP.length(run)
    limits = [whole_run and whole_run - plan.origin["step"]]
    if run.max_time and TIME in per_batch:
        limits.append(_updates_in(run.max_time, TIME, run, per_batch))
    if total is not None and (plan.settings.stop_at_total or not any(limits)):
        limits.append(_updates_in(total, clock, run, per_batch))
    return min(filter(None, limits), default=None)


def _updates_in(ticks: int, clock: Clock, run: RunSize, per_batch: BatchSizes) -> int | None:
    if clock.is_measured:
        batches = math.ceil(ticks / per_batch[clock]) if per_batch.get(clock) else None
        return STEP.ticks(batches, BATCH, run.as_automatic())
    return STEP.ticks(ticks, clock, run.as_automatic()) if clock in (BATCH, EPOCH) else ticks
