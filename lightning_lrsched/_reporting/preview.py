"""A schedule's values, worked out without a Trainer."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

from tqdm import tqdm

from lightning_lrsched._arguments import optional, positive, whole
from lightning_lrsched._core.driver import Driver
from lightning_lrsched._core.plan import Plan
from lightning_lrsched._core.rates import DECAY, MOMENTUM, RATE, Rates
from lightning_lrsched._core.resume import START
from lightning_lrsched._core.settings import Settings
from lightning_lrsched._lightning.flavour import rank_zero_warn
from lightning_lrsched._reporting import figures
from lightning_lrsched._restore.patches import ignoring_warnings
from lightning_lrsched.schedules.base import MOST_POINTS
from lightning_lrsched.schedules.clocks import BATCH, EPOCH, MANUAL, SAMPLE, SECOND, STEP, TIME, TOKEN, Clock
from lightning_lrsched.schedules.doubts import doubt_about
from lightning_lrsched.schedules.durations import parse_duration, positive_duration
from lightning_lrsched.schedules.run import Run, UnknownLengthError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

USUAL_POINTS = 100_000
_MOST_SCHEDULER_STEPS = 100_000_000
_PATIENCE = 1.5  # seconds, after which a progress bar shows

PerBatch = Mapping[Clock, float]
_ARGUMENTS: dict[Clock, str] = {SAMPLE: "batch_size", TOKEN: "tokens_per_batch", TIME: "seconds_per_batch"}
_COLUMNS: dict[Clock, str] = {TIME: "seconds", TOKEN: "tokens", SAMPLE: "samples"}


@dataclass(frozen=True, repr=False)
class _Table:
    steps: list[int]
    seconds: list[float] | None = field(default=None, kw_only=True)
    tokens: list[int] | None = field(default=None, kw_only=True)
    samples: list[int] | None = field(default=None, kw_only=True)

    def table(self, rows: int = 11) -> str:
        """Evenly spaced updates as aligned text."""
        columns = {name: values for name, values in vars(self).items() if values is not None}
        lines = [list(columns)]
        for row in _spread(len(self.steps), rows):
            lines.append([f"{values[row]:{'d' if type(values[row]) is int else '.6g'}}" for values in columns.values()])
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)

    def __repr__(self) -> str:
        return self.table()

    def _along(self, ax: "Axes") -> list[Any]:
        """The horizontal axis is in the schedule's own unit."""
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
        seconds, tokens, samples: What has been used before each, if the schedule counts it.
        lr: The rate of each.
        momentum: Their momentum, if the callback moves it.
        weight_decay: The multiplier of their weight decay, if the callback moves it.
    """

    lr: list[float]
    momentum: list[float] | None
    weight_decay: list[float] | None

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draw the rate, and on a second axis the other values. Returns the figure."""
        ax = ax or figures.new_axes(height=3.2)
        places = self._along(ax)
        lines = ax.plot(places, self.lr, color=figures.BLUE, label="learning rate")
        ax.set(ylabel="Learning rate", ylim=(0, None))
        others = {"momentum": self.momentum, "weight decay multiplier": self.weight_decay}
        if shown := {name: values for name, values in others.items() if values is not None}:
            right = ax.twinx()
            right.spines["top"].set_visible(False)
            for (name, values), color in zip(shown.items(), (figures.ORANGE, figures.GREEN), strict=False):
                lines += right.plot(places, values, color=color, linestyle="--", label=name)
            right.legend(handles=lines, frameon=False, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
        return figures.figure_of(ax)


@dataclass(frozen=True, repr=False)
class ValuePreview(_Table):
    """The same for `ValueScheduleCallback`, with the `values` of its target."""

    values: list[float]

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draw the value. Returns the figure."""
        ax = ax or figures.new_axes(height=3.2)
        ax.plot(self._along(ax), self.values, color=figures.BLUE)
        ax.set_ylabel("Value")
        return figures.figure_of(ax)


def _spread(count: int, most: int) -> list[int]:
    """At most `most` of the indices below `count`, evenly spaced, with both ends."""
    most = min(count, most)
    return [index * (count - 1) // max(most - 1, 1) for index in range(most)]


class Size(NamedTuple):
    """The arguments of `preview` that describe the run, as the user has typed them."""

    steps: Any
    epochs: Any
    batches_per_epoch: Any
    accumulate_grad_batches: Any
    max_time: Any

    def as_run(self) -> Run:
        """Checked."""
        steps, epochs, per_epoch = (optional(whole)(name, getattr(self, name)) for name in self._fields[:3])
        window = whole("accumulate_grad_batches", self.accumulate_grad_batches)
        max_time = None if self.max_time is None or steps or epochs else _read_time(self.max_time)
        return Run(per_epoch, epochs, steps, ((0, window),), max_time=max_time)


@dataclass(frozen=True)
class Rehearsal:
    """A plan in a run that is only imagined, in which each batch uses the same."""

    plan: Plan
    per_batch: PerBatch
    steps: list[int]

    @classmethod
    def of(cls, plan: Plan, per_batch: PerBatch, updates: int, points: int) -> "Rehearsal":
        """One of its own, so that `plan` stays where it is."""
        own = Plan(plan.settings, plan.run.as_automatic(), plan.origin)
        own.rate.check()
        steps = [plan.origin["step"] + index for index in _spread(updates, points)]
        return cls(own, {clock: per_batch[clock] for clock in own.measures}, steps)

    @classmethod
    def from_arguments(cls, settings: Settings, size: Size, points: Any, *in_a_batch: Any) -> "Rehearsal":
        """From those of `preview`, with the warnings that go with them. A batch has samples, tokens and seconds."""
        run, points = size.as_run(), whole("points", points)
        per_epoch, max_time = run.batches_per_epoch, run.max_time
        per_batch = {
            clock: positive(name, amount) * (SECOND if clock is TIME else 1)
            for (clock, name), amount in zip(_ARGUMENTS.items(), in_a_batch, strict=True)
            if amount is not None
        }
        has_a_size = STEP.length(run) is not None or max_time or parse_duration(settings.timing.total or 0).measured_on
        if not has_a_size or (settings.timing.clock.is_coarse and per_epoch is None):
            raise ValueError(
                "Give `preview` the run's size: `steps`, `epochs` with `batches_per_epoch`, or `max_time`."
            )
        plan = Plan(settings, run, START)
        if missing := (plan.measures | ({TIME} if max_time else set())) - per_batch.keys():
            names = " and ".join(sorted(f"`{_ARGUMENTS.get(clock, clock.plural)}`" for clock in missing))
            raise ValueError(f"To count this schedule, `preview` needs {names}, for the batches of all ranks together.")
        updates = (None if settings.stop_at_total else STEP.length(run)) or planned_updates(plan, per_batch) or 1
        if min(updates, points) > MOST_POINTS:
            raise ValueError(f"A preview lists at most {MOST_POINTS:,} updates. Pass a smaller `points`, such as 1000.")
        if updates > points == USUAL_POINTS:
            rank_zero_warn(
                f"The preview lists {points:,} of the {updates:,} updates, evenly spaced, so `lr[i]` is the rate of"
                f" update `steps[i]`. Pass `points={updates}` for all of them, or a smaller number to silence this."
            )
        return cls.of(plan, per_batch, updates, points)

    def _columns(self) -> dict[str, Any]:
        counts = [self.plan.foresee(step, self.per_batch) for step in self.steps] if self.per_batch else []
        return {
            _COLUMNS[clock]: [each[clock.name] / SECOND if clock is TIME else each[clock.name] for each in counts]
            for clock in self.per_batch.keys() & _COLUMNS.keys()
        }

    def rates(self, base: float) -> Preview:
        """Drive a stand-in optimizer through it."""
        stand_in, settings, rows = Rates.stand_in([base]), self.plan.settings, []
        driver = Driver(self.plan, stand_in, None, set_lr=False)
        is_sampled = self.steps[-1] - self.steps[0] >= len(self.steps)
        leaps = is_sampled and driver.wrapped is not None and driver.wrapped.can_leap
        if driver.wrapped is not None and not leaps and self.steps[-1] > _MOST_SCHEDULER_STEPS:
            raise ValueError(
                f"This scheduler has to make every step of a preview, and so the limit is {_MOST_SCHEDULER_STEPS:,}"
                " updates. Preview a shorter run."
            )
        with ignoring_warnings() if leaps else nullcontext():
            for step in tqdm(self.steps, "Previewing the schedule", leave=False, delay=_PATIENCE, unit=" points"):
                driver.simulate(step, self.per_batch, leaps)
                rows.append([stand_in.read(knob)[0] for knob in (RATE, MOMENTUM, DECAY)])
        rates, momenta, decays = map(list, zip(*rows, strict=True))
        moves_momentum = settings.momentum is not None or len(set(momenta)) > 1
        others = momenta if moves_momentum else None, decays if settings.weight_decay else None
        return Preview(self.steps, rates, *others, **self._columns())

    def values(self) -> ValuePreview:
        """Those of its curve itself."""
        values = []
        for step in self.steps:
            self.plan.move_to(self.plan.foresee(step, self.per_batch))
            values.append(float(self.plan.rate.factor()))
        return ValuePreview(self.steps, values, **self._columns())

    def warn_of_doubts(self, base: float | None) -> None:
        """About a function that was given as the curve."""
        if doubt := doubt_about(self.plan.settings.schedule, base):
            rank_zero_warn(doubt)


def _read_time(value: Any) -> int:
    value = timedelta(**value) if isinstance(value, Mapping) else value
    limit = parse_duration(positive_duration("max_time", value))
    if limit.measured_on is not TIME:
        raise UnknownLengthError(f"`max_time` takes a time, such as '8 h' or '00:08:00:00', got {value!r}.")
    return math.ceil(limit.amount)


def planned_updates(plan: Plan, per_batch: PerBatch) -> int | None:
    """Those that are left of the run at its origin, or else of the curve."""
    run, (clock, total) = plan.run, plan.rate.extent
    whole_run = None if plan.rate.clock is MANUAL else STEP.length(run)
    limits = [whole_run and whole_run - plan.origin["step"]]
    if run.max_time and TIME in per_batch:
        limits.append(_updates_in(run.max_time, TIME, run, per_batch))
    if total is not None and (plan.settings.stop_at_total or not any(limits)):
        limits.append(_updates_in(total, clock, run, per_batch))
    return min(filter(None, limits), default=None)


def _updates_in(ticks: int, clock: Clock, run: Run, per_batch: PerBatch) -> int | None:
    if clock.is_measured:
        batches = math.ceil(ticks / per_batch[clock]) if per_batch.get(clock) else None
        return STEP.ticks(batches, BATCH, run.as_automatic())
    return STEP.ticks(ticks, clock, run.as_automatic()) if clock in (BATCH, EPOCH) else ticks
