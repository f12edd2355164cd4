"""What a curve can follow and a duration can be counted in. Each clock knows how its ticks relate to a run."""

import math
from abc import ABC, abstractmethod
from fractions import Fraction

from lightning_lrsched.schedules.run import Run

SECOND = 1_000_000  # ticks of the clock of time


class Clock:
    """A clock whose ticks only the real run can tell. Subclasses override what they can foresee.

    Attributes:
        name: Its key in the counts of a run, and its name in `interval=`.
        plural: What its ticks are called.
        spellings: The words for it in a duration. With none, it is no unit.
        is_coarse: Whether it ticks so seldom that a warmup has to rise on another clock.
        is_measured: Whether its count is taken from the real batches, and is no `interval`.
    """

    name: str
    plural: str
    spellings: tuple[str, ...] = ()
    is_coarse = is_measured = False

    def __reduce__(self) -> str:
        return self.name.upper()  # clocks are compared by identity, so a copy is the clock itself

    def length(self, run: Run) -> int | None:
        """The ticks of the whole run."""
        return None

    def convert(self, amount: Fraction, source: "Clock", run: Run) -> Fraction | None:
        """`amount` on `source` as an exact amount on this clock, from the start of the run."""
        return amount if source is self else None

    def ticks(self, amount: Fraction | int | None, source: "Clock", run: Run) -> int | None:
        """The same in whole ticks, rounded up."""
        exact = None if amount is None else self.convert(Fraction(amount), source, run)
        return None if exact is None else math.ceil(exact)

    def count_at(self, amount: int, source: "Clock", run: Run) -> int:
        """The ticks that it has finished when `source` is at `amount`, or 0 if that cannot be told."""
        return math.floor(self.convert(Fraction(amount), source, run) or 0)

    def extra(self, run: Run) -> int:
        """How many more ticks it has made than epochs of the present size would explain."""
        return 0

    def foresee(self, updates: int, run: Run) -> int:
        """Its count after so many updates, in a preview."""
        return updates

    def in_words(self, ticks: int) -> str:
        """So many of its ticks, for people."""
        return f"{ticks} {self.plural}"

    def why_unknown(self, run: Run) -> str:
        """The reason why a length on this clock is missing."""
        if run.max_time is not None:
            return "the Trainer's only limit is `max_time`"
        if run.max_epochs is None and run.max_steps is None:
            return "the Trainer has neither `max_epochs` nor `max_steps`"
        if run.batches_per_epoch is None:
            return "the training loader has no length, and `max_steps` or `limit_train_batches` does not make up for it"
        return "under manual optimization only the module knows how many updates it makes"


class _LoaderClock(Clock, ABC):
    """A clock that moves with the loader, and so converts to the others that do."""

    @abstractmethod
    def per_epoch(self, batches: int, window: int, is_carried: bool) -> int | Fraction:
        """Its ticks in an epoch of `batches`, with `window` batches in an update."""

    def batches_per_tick(self, window: int) -> int | None:
        """None if that depends on the loader's length."""
        return None

    def length(self, run: Run) -> int | None:
        if run.max_steps is not None and not run.accumulation:
            return None
        steps = None if run.max_steps is None else run.max_steps - run.extra_steps
        limits = [self.ticks(run.max_epochs, EPOCH, run), self.ticks(steps, STEP, run)]
        return min((limit + self.extra(run) for limit in limits if limit is not None), default=None)

    def convert(self, amount: Fraction, source: Clock, run: Run) -> Fraction | None:
        if source is self:
            return amount
        if not isinstance(source, _LoaderClock) or (STEP in (source, self) and not run.accumulation):
            return None
        if run.batches_per_epoch is None:
            return self._by_batches(amount, source, run.accumulation[0][1]) if len(run.accumulation) == 1 else None
        passed = Fraction(0)
        for epochs, window in run.stretches():
            theirs, ours = (
                clock.per_epoch(run.batches_per_epoch, window, run.carries_windows) for clock in (source, self)
            )
            whole = amount // theirs if epochs is None else min(amount // theirs, epochs)
            passed, amount = passed + whole * ours, amount - whole * theirs
            if whole != epochs:
                break
        rest = self._by_batches(amount, source, window)
        return passed + (amount * ours / theirs if rest is None else rest)

    def _by_batches(self, amount: Fraction, source: "_LoaderClock", window: int) -> Fraction | None:
        theirs, ours = source.batches_per_tick(window), self.batches_per_tick(window)
        return None if theirs is None or ours is None else amount * theirs / ours

    def foresee(self, updates: int, run: Run) -> int:
        return self.count_at(updates - run.extra_steps, STEP, run) + self.extra(run)


class _Steps(_LoaderClock):
    name, plural, spellings = "step", "steps", ("step", "update", "updates")

    def per_epoch(self, batches: int, window: int, is_carried: bool) -> int | Fraction:
        return Fraction(batches, window) if is_carried else -(-batches // window)

    def ticks(self, amount: Fraction | int | None, source: Clock, run: Run) -> int | None:
        exact = self.convert(Fraction(amount), source, run) if amount and source is EPOCH else None
        is_left_open = exact is not None and run.carries_windows  # an epoch's last batches then give no update
        return max(math.floor(exact or 0), 1) if is_left_open else super().ticks(amount, source, run)

    def batches_per_tick(self, window: int) -> int:
        return window

    def extra(self, run: Run) -> int:
        return run.extra_steps


class _Batches(_LoaderClock):
    name, plural, spellings = "batch", "batches", ("batch", "ba")

    def per_epoch(self, batches: int, window: int, is_carried: bool) -> int:
        return batches

    def batches_per_tick(self, window: int) -> int:
        return 1

    def extra(self, run: Run) -> int:
        return run.extra_batches


class _Epochs(_LoaderClock):
    name, plural, spellings, is_coarse = "epoch", "epochs", ("epoch", "ep", "eps"), True

    def per_epoch(self, batches: int, window: int, is_carried: bool) -> int:
        return 1


class _Calls(Clock):
    name, plural = "manual", "ticks"

    def why_unknown(self, run: Run) -> str:
        return "only your code knows how often it calls `step()`"


class _GlobalSteps(Clock):
    """The steps of all optimizers together: what `max_steps` limits under manual optimization."""

    name, plural = "global_step", "global steps"

    def length(self, run: Run) -> int | None:
        return run.max_steps


class _Measured(Clock):
    is_measured = True

    def foresee(self, updates: int, run: Run) -> int:
        return 0  # a preview has to be told what a batch holds

    def in_words(self, ticks: int) -> str:
        for letter, size in (("T", 10**12), ("B", 10**9), ("M", 10**6), ("k", 10**3)):
            if ticks >= size and ticks % (size // 100) == 0:
                return f"{ticks / size:g}{letter} {self.plural}"
        return f"{ticks:,} {self.plural}"


class _Samples(_Measured):
    name, plural, spellings = "sample", "samples", ("sample", "example", "examples", "image", "images", "sp")


class _Tokens(_Measured):
    name, plural, spellings = "token", "tokens", ("token", "tok", "toks")


class _Time(_Measured):
    """Rank zero's training time, without range tests."""

    name, plural = "time", "time"

    def length(self, run: Run) -> int | None:
        return run.max_time

    def in_words(self, ticks: int) -> str:
        seconds = ticks / SECOND
        word, size = ("h", 3600) if seconds >= 3600 else ("min", 60) if seconds >= 60 else ("s", 1)
        return f"{seconds / size:.4g} {word}"


class _Timer(_Time):
    """All time since training began: what `max_time` limits."""

    name = "timer"


STEP, BATCH, EPOCH, MANUAL, GLOBAL_STEP = _Steps(), _Batches(), _Epochs(), _Calls(), _GlobalSteps()
SAMPLE, TOKEN, TIME, TIMER = _Samples(), _Tokens(), _Time(), _Timer()
INTERVALS = (STEP, BATCH, EPOCH, MANUAL)
MEASURES = (SAMPLE, TOKEN, TIME)
CLOCKS: dict[str, Clock] = {clock.name: clock for clock in (*INTERVALS, GLOBAL_STEP, *MEASURES, TIMER)}
