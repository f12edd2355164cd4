"""The units in which a schedule counts a run, and how they convert into each other."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import pairwise

SECOND = 1_000_000  # ticks of the `TIME` clock
MAX_DURATION = 10**15


class UnknownLengthError(ValueError):
    """A curve or a duration needs a length that the run does not give."""

    other_curve: str | None = None  # a curve that would work without that length


@dataclass(frozen=True)
class RunSize:
    """What is known of a run's length. None stands for unknown or unlimited.

    Attributes:
        accumulation: A (first epoch, batches in an update) pair for each change. Empty under manual optimization.
        extra_steps: How many more updates the run has made than epochs of the present size would explain.
        extra_batches: How many more batches the run has made than such epochs would explain.
        max_time: The time limit in ticks of `TIME`, if it is the run's only limit.
        carries_windows: Whether an accumulation window goes on into the next epoch, as under DeepSpeed.
    """

    batches_per_epoch: int | None = None
    max_epochs: int | None = None
    max_steps: int | None = None
    accumulation: tuple[tuple[int, int], ...] = ((0, 1),)
    extra_steps: int = 0
    extra_batches: int = 0
    max_time: int | None = None
    carries_windows: bool = False

    @property
    def epoch_size(self) -> tuple[int | None, tuple[tuple[int, int], ...]]:
        return self.batches_per_epoch, self.accumulation

    def differs_by_a_window(self, other: "RunSize") -> bool:
        """Return whether the only difference is an open accumulation window that a resume has dropped."""
        limits = [(run.epoch_size, run.max_epochs, run.max_steps is None) for run in (self, other)]
        is_close = abs((self.max_steps or 0) - (other.max_steps or 0)) < 2
        return self.carries_windows and limits[0] == limits[1] and is_close

    def as_automatic(self) -> "RunSize":
        """Return this size, with one update for each batch if optimization is manual."""
        return self if self.accumulation else replace(self, accumulation=((0, 1),))


class Clock:
    """A count that grows in a run. A tick is one unit of that count.

    Attributes:
        name: The key of its count, and its name in `interval=`.
        plural: What its ticks are called in messages.
        spellings: The other words for it in a duration. A clock without any cannot be the unit of a duration.
        is_measured: Whether it counts samples, tokens or time, which only the real batches can tell.
    """

    is_measured = False

    def __init__(self, name: str, plural: str, *spellings: str) -> None:
        self.name, self.plural, self.spellings = name, plural, spellings

    def __reduce__(self) -> str:
        return self.name.upper()  # clocks are compared by identity, so a copy has to be the clock itself

    def length(self, run: RunSize) -> int | None:
        """Return the ticks of the whole run."""
        return run.max_steps if self is GLOBAL_STEP else run.max_time if self is TIME else None

    def convert(self, amount: Fraction, source: "Clock", run: RunSize) -> Fraction | None:
        """Convert an amount of `source`, counted from the start of the run, exactly."""
        return amount if source is self else None

    def ticks(self, amount: Fraction | int | None, source: "Clock", run: RunSize) -> int | None:
        """Convert an amount of `source`, and round up."""
        exact = None if amount is None else self.convert(Fraction(amount), source, run)
        if exact and run.carries_windows and (self, source) == (STEP, EPOCH):
            return max(math.floor(exact), 1)  # an epoch's last batches give no update
        return None if exact is None else math.ceil(exact)

    def count_at(self, amount: int, source: "Clock", run: RunSize) -> int:
        """Convert an amount of `source`, and round down. Return 0 if there is no conversion."""
        return math.floor(self.convert(Fraction(amount), source, run) or 0)

    def extra_ticks(self, run: RunSize) -> int:
        return run.extra_steps if self is STEP else run.extra_batches if self is BATCH else 0

    def count_after(self, updates: int, run: RunSize) -> int:
        """Return the count that a preview assumes after so many updates."""
        return 0 if self.is_measured else updates

    def format(self, ticks: int) -> str:
        return f"{ticks} {self.plural}"

    def why_unknown(self, run: RunSize) -> str:
        """Explain why the run has no known length on this clock."""
        if self is MANUAL:
            return "only your code knows how often it calls `step()`"
        if run.max_time is not None:
            return "the Trainer's only limit is `max_time`"
        if run.max_epochs is None and run.max_steps is None:
            return "the Trainer has neither `max_epochs` nor `max_steps`"
        if run.batches_per_epoch is None:
            return "the training loader has no length, and `max_steps` or `limit_train_batches` does not make up for it"
        return "under manual optimization only the module knows how many updates it makes"


class _LoaderClock(Clock):
    """Counts steps, batches or epochs, which convert into each other."""

    def length(self, run: RunSize) -> int | None:
        if run.max_steps is not None and not run.accumulation:
            return None
        steps = None if run.max_steps is None else run.max_steps - run.extra_steps
        limits = [self.ticks(run.max_epochs, EPOCH, run), self.ticks(steps, STEP, run)]
        return min((limit + self.extra_ticks(run) for limit in limits if limit is not None), default=None)

    def convert(self, amount: Fraction, source: Clock, run: RunSize) -> Fraction | None:
        if source is self:
            return amount
        if not isinstance(source, _LoaderClock) or (STEP in (source, self) and not run.accumulation):
            return None
        if run.batches_per_epoch is None:
            return self._within_epoch(amount, source, run.accumulation[0][1]) if len(run.accumulation) == 1 else None
        # Convert whole epochs for each stretch with one accumulation, and then the rest within the last epoch.
        passed, changes = Fraction(0), run.as_automatic().accumulation
        for (first, window), (end, _) in pairwise([*changes, (MAX_DURATION, 0)]):
            source_per_epoch = source._per_epoch(run.batches_per_epoch, window, run)
            own_per_epoch = self._per_epoch(run.batches_per_epoch, window, run)
            epochs = min(amount // source_per_epoch, end - first)
            passed, amount = passed + epochs * own_per_epoch, amount - epochs * source_per_epoch
            if epochs < end - first:
                break
        rest = self._within_epoch(amount, source, window)
        return passed + (amount * own_per_epoch / source_per_epoch if rest is None else rest)

    def _per_epoch(self, batches: int, window: int, run: RunSize) -> int | Fraction:
        if self is STEP:
            return Fraction(batches, window) if run.carries_windows else -(-batches // window)
        return batches if self is BATCH else 1

    def _within_epoch(self, amount: Fraction, source: Clock, window: int) -> Fraction | None:
        return None if EPOCH in (source, self) else amount * window if source is STEP else amount / window

    def count_after(self, updates: int, run: RunSize) -> int:
        return self.count_at(updates - run.extra_steps, STEP, run) + self.extra_ticks(run)


class _MeasuredClock(Clock):
    is_measured = True

    def format(self, ticks: int) -> str:
        if self.plural == "time":
            seconds = ticks / SECOND
            word, size = ("h", 3600) if seconds >= 3600 else ("min", 60) if seconds >= 60 else ("s", 1)
            return f"{seconds / size:.4g} {word}"
        for letter, size in (("T", 10**12), ("B", 10**9), ("M", 10**6), ("k", 10**3)):
            if ticks >= size and ticks % (size // 100) == 0:
                return f"{ticks / size:g}{letter} {self.plural}"
        return f"{ticks:,} {self.plural}"


STEP: Clock = _LoaderClock("step", "steps", "step", "update", "updates")
BATCH: Clock = _LoaderClock("batch", "batches", "batch", "ba")
EPOCH: Clock = _LoaderClock("epoch", "epochs", "epoch", "ep", "eps")
MANUAL = Clock("manual", "ticks")  # calls of the callback's `step()`
GLOBAL_STEP = Clock("global_step", "global steps")  # the steps of all optimizers together, which `max_steps` limits
SAMPLE: Clock = _MeasuredClock("sample", "samples", "sample", "example", "examples", "image", "images", "sp")
TOKEN: Clock = _MeasuredClock("token", "tokens", "token", "tok", "toks")
TIME: Clock = _MeasuredClock("time", "time")  # rank zero's training time, without range tests
TIMER: Clock = _MeasuredClock("timer", "time")  # all the time that counts against `max_time`

CLOCKS = {clock.name: clock for clock in (STEP, BATCH, EPOCH, MANUAL, GLOBAL_STEP, SAMPLE, TOKEN, TIME, TIMER)}

Counts = Mapping[str, int]  # the count of each clock, by its name
BatchSizes = Mapping[Clock, float]  # the samples, tokens or time in one batch, on all ranks together
