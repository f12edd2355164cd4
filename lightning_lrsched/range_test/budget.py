"""Count what a test has cost, in updates, samples, tokens or time, against its budget."""

import math
import time
from collections.abc import Sequence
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

FORWARD_SHARE = 1 / 3  # of an update, for a validation batch with as many rows as a training batch
_REPORT_SECONDS, _REPORT_SHARE = 1.5, 0.2  # kept back to draw and log the result: whichever is less
_SLACK = 0.92  # a trial that the clock cuts short is wasted, so plans leave room for a slower pace


class BudgetSpent(BaseException):
    """Ends a sweep or a trial between two batches."""


class BudgetTooSmallError(ValueError):
    """The budget cannot pay for a search."""

    def __init__(self, budget: object, updates: float, needed: float | None, options: Sequence[str] = ()) -> None:
        super().__init__(budget, updates, needed, options)

    def __str__(self) -> str:
        budget, updates, needed, options = self.args
        lack = "ended within the sweep" if needed is None else f"the range test needs at least {math.ceil(needed)}"
        return (
            f"`budget={budget!r}` is too small: it pays for {math.floor(max(updates, 0))} updates, and {lack}."
            f" Raise `budget`, {''.join(f'lower `{option}`, ' for option in options)}or leave it out."
        )


def read_budget(name: str, value: DurationLike) -> DurationLike:
    """Check the argument, and keep it as it was written."""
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
    """Return the clock and ticks of a budget that only the test itself can count."""
    amount, unit = given = parse_duration(budget or 0)
    if unit == "share" and run.max_time is not None:
        return TIME, float(amount * run.max_time)
    return None if given.measured_clock is None else (given.measured_clock, float(amount))


def budget_in_updates(budget: DurationLike | None, run: RunSize, window: int) -> float:
    """Return infinity without a budget, and for a measured one. Each update has a full `window` of batches."""
    if budget is None or _measured_limit(budget, run):
        return math.inf
    run = run.as_automatic()
    (amount, unit), length = parse_duration(budget), STEP.length(run)
    if unit in ("batch", "epoch"):
        return Span(None, clock="batch", run=run).count(budget) // window
    if unit != "share":
        return math.floor(amount)
    if length is None:
        raise ValueError(
            f"`budget={budget!r}` is a share of the run, whose length is unknown: {STEP.why_unknown(run)}."
            " Write it as in '2000 steps' or '10 min'."
        )
    return math.floor(amount * length)


class Budget:
    """A budget in updates.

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
    def pace(self) -> float:
        """How much of the budget one update uses."""
        return 1.0

    def left(self) -> float:
        """Return the number of updates that a plan can count on."""
        return self.limit - self.cost

    def note_batch(self, batch: Any) -> None:
        """Call with each training batch."""

    def note_training(self, updates: int) -> None:
        """Call after each batch."""
        self.updates += updates
        self.cost += updates
        self._max_updates_in_batch = max(self._max_updates_in_batch, updates)

    def note_validation(self, updates: float) -> None:
        """Call before each batch, with the updates that it counts as."""
        self.cost += updates

    def note_validated(self) -> None:
        """Call after each batch, and after the hooks that end a validation."""

    def expect(self, used: float) -> None:
        """Reserve this much for the parts of a validation other than its batches."""

    def has_room(self, updates: float | None = None) -> bool:
        """Return whether the budget can pay for a batch that counts as `updates`, or else for a training batch."""
        return self.cost + (self._max_updates_in_batch if updates is None else updates) <= self.limit + 1e-9


class TimeBudget(Budget):
    """A budget in time. Its reserve is for one more batch, the last restore and the report."""

    unit = "s"

    def __init__(self, limit: float, keeps_a_reserve: bool = True) -> None:
        super().__init__(limit)
        self._keeps_a_reserve = keeps_a_reserve
        self._start = self._last = time.monotonic()
        self._longest = self._training_seconds = 0.0
        self._timed_updates = 0
        self._has_trained = False

    @property
    def used(self) -> float:
        return time.monotonic() - self._start

    @property
    def pace(self) -> float:
        return max(self._training_seconds / max(self._timed_updates, 1), 1e-6)

    def left(self) -> float:
        slack = _SLACK if self._keeps_a_reserve else 1
        return slack * self._seconds_left() / self.pace if self._timed_updates else math.inf

    def note_training(self, updates: int) -> None:
        super().note_training(updates)
        seconds = self._lap()
        if self._has_trained:  # the first batch may compile the model
            self._longest = max(self._longest, seconds)
            self._training_seconds += seconds
            self._timed_updates += updates
        self._has_trained = True

    def note_validated(self) -> None:
        seconds = self._lap()
        if self._has_trained:
            self.expect(seconds)

    def expect(self, used: float) -> None:
        self._longest = max(self._longest, used)

    def has_room(self, updates: float | None = None) -> bool:
        return self._seconds_left() > 0

    def _lap(self) -> float:
        before, self._last = self._last, time.monotonic()
        return self._last - before

    def _seconds_left(self) -> float:
        reserve = 2 * self._longest + min(_REPORT_SECONDS, _REPORT_SHARE * self.limit)
        return self.limit - self.used - reserve * self._keeps_a_reserve


class BatchMeasurer:
    """Counts samples and tokens as the run's schedule does. This rank's batch stands for those of the other ranks."""

    def __init__(self, trainer: Trainer, first_batch: Any) -> None:
        self._trainer, self._first_batch = trainer, first_batch

    def of(self, batch: Any, clock: Clock) -> int:
        return int(batch_counter(self._trainer, clock)(batch)) * data_parallel_size(self._trainer)

    def first(self, clock: Clock) -> int:
        """Return the size of the batch that the run is about to train on."""
        return max(self.of(self._first_batch, clock), 1)

    def known_sizes(self) -> BatchSizes:
        known = {}
        for clock in (SAMPLE, TOKEN):
            with suppress(ValueError):  # the batch holds no tensor
                known[clock] = self.first(clock)
        return known


class DataBudget(Budget):
    """A budget in samples or tokens. It keeps enough back for a batch that is twice as large as any so far."""

    def __init__(self, limit: float, clock: Clock, sizes: BatchMeasurer, window: int) -> None:
        super().__init__(limit)
        self.unit, self._clock, self._sizes = clock.plural, clock, sizes
        self._trained, self._largest = 0, sizes.first(clock)
        self._first_pace = self._largest * window

    @property
    def used(self) -> float:
        return self._trained + (self.cost - self.updates) * self._first_pace

    @property
    def pace(self) -> float:
        return max(self._trained / self.updates, 1) if self.updates else self._first_pace

    def left(self) -> float:
        return _SLACK * (self.limit - self.used - 2 * self._largest) / self.pace

    def note_batch(self, batch: Any) -> None:
        size = self._sizes.of(batch, self._clock)
        self._trained, self._largest = self._trained + size, max(self._largest, size)

    def has_room(self, updates: float | None = None) -> bool:
        return self.used + (2 * self._largest if updates is None else updates * self._first_pace) <= self.limit


def start_budget(budget: DurationLike | None, run: RunSize, window: int, sizes: BatchMeasurer) -> Budget:
    if (measured := _measured_limit(budget, run)) is None:
        return Budget(budget_in_updates(budget, run, window))
    clock, ticks = measured
    return TimeBudget(ticks / SECOND) if clock is TIME else DataBudget(ticks, clock, sizes, window)


def size_of_coming_run(trainer: Trainer, tested: int, sizes: BatchMeasurer | None) -> RunSize | None:
    """Return the run's size in joint updates of the `tested` optimizers, or None if only a batch can tell."""
    run, stop = get_run_size(trainer), scheduled_stop(trainer)
    if run.max_steps is not None and not run.accumulation:  # `max_steps` counts the steps of each optimizer
        run = replace(run, max_steps=math.ceil(run.max_steps / tested))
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
