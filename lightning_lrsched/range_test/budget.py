"""Count what a test has cost, in updates, samples, tokens or time, against its budget."""

import math
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from lightning_lrsched._lightning.callback import scheduled_stop
from lightning_lrsched._lightning.imports import Trainer
from lightning_lrsched._lightning.run_length import get_run_size
from lightning_lrsched._lightning.usage import batch_counter, data_parallel_size
from lightning_lrsched.schedules.base import Span
from lightning_lrsched.schedules.clocks import (
    SAMPLE,
    SECOND,
    STEP,
    TIME,
    TOKEN,
    BatchSizes,
    Clock,
    RunSize,
    UnknownLengthError,
)
from lightning_lrsched.schedules.durations import (
    AmbiguousDurationError,
    DurationLike,
    as_positive_duration,
    parse_duration,
)

VALIDATION_BATCH_COST = 1 / 3  # in updates, for a validation batch with as many rows as a training batch
_REPORT_SECONDS, _REPORT_SHARE = 1.5, 0.2  # the smaller of the two is reserved for drawing and logging the result
_PLANNED_SHARE = 0.92  # a trial that the clock cuts short is wasted, so plans leave room for slower updates


class BudgetSpent(BaseException):
    """Ends a sweep or a trial between two batches."""


class BudgetTooSmallError(ValueError):
    """The budget cannot pay for a search."""


def as_budget(name: str, value: DurationLike) -> DurationLike:
    """Check the `budget` argument, and return it as it was written."""
    try:
        return as_positive_duration(name, value)
    except AmbiguousDurationError:
        raise
    except ValueError:
        raise ValueError(
            f"Cannot read `budget` {value!r}. Write a share of the run ('25%', '150%'), a length ('2000 steps',"
            " '3 epochs', '50M tokens') or a time ('90 s', '10 min', '2 h')."
        ) from None


def _measured_limit(budget: DurationLike | None, run: RunSize) -> tuple[Clock, float] | None:
    """Return the clock and the amount of a budget in samples, tokens or time, or None for any other budget."""
    amount, unit = given = parse_duration(budget or 0)
    if unit == "share" and run.max_time is not None:
        return TIME, float(amount * run.max_time)
    return None if given.measured_clock is None else (given.measured_clock, float(amount))


def budget_in_updates(budget: DurationLike | None, run: RunSize, batches_per_update: int) -> float:
    """Return the budget in updates, or infinity if there is no budget or it is in samples, tokens or time."""
    if budget is None or _measured_limit(budget, run):
        return math.inf
    run = run.as_automatic()
    amount, unit = parse_duration(budget)
    if unit in ("batch", "epoch"):
        return Span(None, clock="batch", run=run).count(budget) // batches_per_update
    if unit != "share":
        return math.floor(amount)
    if (length := STEP.length(run)) is None:
        raise ValueError(
            f"`budget={budget!r}` is a share of the run, whose length is unknown: {STEP.why_unknown(run)}."
            " Write it as in '2000 steps' or '10 min'."
        )
    return math.floor(amount * length)


class Budget:
    """Counts updates against a limit. Subclasses count in other units.

    Attributes:
        limit: The whole budget, in `unit`.
        updates: The updates made so far.
        cost: Those updates, plus the updates that the validation batches count as.
    """

    unit = "updates"

    def __init__(self, limit: float) -> None:
        self.limit, self.updates, self.cost = limit, 0, 0.0
        self._max_updates_in_batch = 1

    @property
    def used(self) -> float:
        """How much of the budget is used, in `unit`."""
        return self.cost

    @property
    def used_per_update(self) -> float:
        """How much of the budget one update uses."""
        return 1.0

    def updates_left(self) -> float:
        """Return the number of updates that a plan can count on."""
        return self.limit - self.cost

    def on_train_batch_start(self, batch: Any) -> None:
        """Count the size of a training batch, if the budget is in samples or tokens."""

    def on_train_batch_end(self, updates: int) -> None:
        """Count the updates that a training batch has made."""
        self.updates += updates
        self.cost += updates
        self._max_updates_in_batch = max(self._max_updates_in_batch, updates)

    def on_validation_batch_start(self, updates: float) -> None:
        """Count a validation batch as this many updates."""
        self.cost += updates

    def on_validation_progress(self) -> None:
        """Time a validation batch, or the hooks that end a validation, if the budget is in time."""

    def reserve(self, used: float) -> None:
        """Reserve room for work that uses this much and cannot be interrupted, if the budget is in time."""

    def has_room(self, updates: float | None = None) -> bool:
        """Return whether the budget can pay for a batch that counts as `updates`, or else for a training batch."""
        return self.cost + (self._max_updates_in_batch if updates is None else updates) <= self.limit + 1e-9


class TimeBudget(Budget):
    """Counts seconds, and keeps a reserve for one more batch, the last restore and the report."""

    unit = "s"

    def __init__(self, limit: float, keeps_reserve: bool = True) -> None:
        super().__init__(limit)
        self._keeps_reserve = keeps_reserve
        self._start = self._last = time.monotonic()
        self._longest_seconds = self._training_seconds = 0.0
        self._timed_updates = 0
        self._has_trained = False

    @property
    def used(self) -> float:
        return time.monotonic() - self._start

    @property
    def used_per_update(self) -> float:
        return max(self._training_seconds / max(self._timed_updates, 1), 1e-6)

    def updates_left(self) -> float:
        slack = _PLANNED_SHARE if self._keeps_reserve else 1
        return slack * self._seconds_left() / self.used_per_update if self._timed_updates else math.inf

    def on_train_batch_end(self, updates: int) -> None:
        super().on_train_batch_end(updates)
        seconds = self._lap()
        if self._has_trained:  # the first batch may compile the model
            self._longest_seconds = max(self._longest_seconds, seconds)
            self._training_seconds += seconds
            self._timed_updates += updates
        self._has_trained = True

    def on_validation_progress(self) -> None:
        seconds = self._lap()
        if self._has_trained:
            self.reserve(seconds)

    def reserve(self, used: float) -> None:
        self._longest_seconds = max(self._longest_seconds, used)

    def has_room(self, updates: float | None = None) -> bool:
        return self._seconds_left() > 0

    def _lap(self) -> float:
        before, self._last = self._last, time.monotonic()
        return self._last - before

    def _seconds_left(self) -> float:
        reserve = 2 * self._longest_seconds + min(_REPORT_SECONDS, _REPORT_SHARE * self.limit)
        return self.limit - self.used - (reserve if self._keeps_reserve else 0)


class BatchMeasurer:
    """Counts samples and tokens as the run's schedule does. This rank's batch stands for every rank's batch."""

    def __init__(self, trainer: Trainer, first_batch: Any) -> None:
        self._trainer, self._first_batch = trainer, first_batch

    def size_of(self, batch: Any, clock: Clock) -> int:
        return int(batch_counter(self._trainer, clock)(batch)) * data_parallel_size(self._trainer)

    def first(self, clock: Clock) -> int:
        """Return the size of the batch that the run is about to train on."""
        return max(self.size_of(self._first_batch, clock), 1)

    def known_sizes(self) -> BatchSizes:
        known = {}
        for clock in (SAMPLE, TOKEN):
            with suppress(ValueError):  # the batch holds no tensor
                known[clock] = self.first(clock)
        return known


class DataBudget(Budget):
    """Counts samples or tokens, and keeps a reserve for a batch that is twice as large as any so far."""

    def __init__(self, limit: float, clock: Clock, sizes: BatchMeasurer, batches_per_update: int) -> None:
        super().__init__(limit)
        self.unit, self._clock, self._sizes = clock.plural, clock, sizes
        self._trained, self._largest_batch = 0, sizes.first(clock)
        self._first_update_size = self._largest_batch * batches_per_update

    @property
    def used(self) -> float:
        return self._trained + (self.cost - self.updates) * self._first_update_size

    @property
    def used_per_update(self) -> float:
        return max(self._trained / self.updates, 1) if self.updates else self._first_update_size

    def updates_left(self) -> float:
        return _PLANNED_SHARE * (self.limit - self.used - 2 * self._largest_batch) / self.used_per_update

    def on_train_batch_start(self, batch: Any) -> None:
        size = self._sizes.size_of(batch, self._clock)
        self._trained += size
        self._largest_batch = max(self._largest_batch, size)

    def has_room(self, updates: float | None = None) -> bool:
        needed = 2 * self._largest_batch if updates is None else updates * self._first_update_size
        return self.used + needed <= self.limit


def start_budget(budget: DurationLike | None, run: RunSize, batches_per_update: int, sizes: BatchMeasurer) -> Budget:
    if (measured := _measured_limit(budget, run)) is None:
        return Budget(budget_in_updates(budget, run, batches_per_update))
    clock, ticks = measured
    return TimeBudget(ticks / SECOND) if clock is TIME else DataBudget(ticks, clock, sizes, batches_per_update)


def upcoming_run_size(trainer: Trainer, num_optimizers: int, sizes: BatchMeasurer | None) -> RunSize | None:
    """Return the size of the run, where one update is a step of each of the tested optimizers.

    Returns None if a schedule stops the run after a number of samples or tokens, and `sizes` is not given.
    """
    run, stop = get_run_size(trainer), scheduled_stop(trainer)
    if run.max_steps is not None and not run.accumulation:  # `max_steps` counts the steps of each optimizer
        run = replace(run, max_steps=math.ceil(run.max_steps / num_optimizers))
    if stop is None:
        return run
    length, clock = str(stop), stop.measured_clock
    if clock is TIME:
        return replace(run, max_time=min(math.ceil(stop.amount), run.max_time or math.ceil(stop.amount)))
    if clock is not None:
        if sizes is None:
            return None
        length = f"{math.ceil(stop.amount / sizes.first(clock))} batches"
    with suppress(UnknownLengthError):
        updates = Span(STEP.length(run.as_automatic()), run=run.as_automatic()).count(length)
        return replace(run, max_steps=min(updates, run.max_steps or updates), max_time=None)
    return run
