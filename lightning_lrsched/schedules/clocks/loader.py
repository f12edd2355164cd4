"""Steps, batches and epochs, which convert into each other."""

import math
from abc import ABC, abstractmethod
from fractions import Fraction

from lightning_lrsched.schedules.clocks.base import Clock
from lightning_lrsched.schedules.run import Run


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


STEP, BATCH, EPOCH = _Steps(), _Batches(), _Epochs()
