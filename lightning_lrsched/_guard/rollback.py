"""Going back after a failure, and treating each cut of the learning rate as a hypothesis that may prove wrong."""

import math
from typing import NamedTuple

from lightning_lrsched._guard import report
from lightning_lrsched._guard.cuts import Cuts
from lightning_lrsched._guard.detector import NOT_FINITE, WINDOW, YOUNG, Failure
from lightning_lrsched._guard.points import RollbackPoint, RollbackPoints
from lightning_lrsched._guard.record import Record, Rollback
from lightning_lrsched._guard.settings import Settings
from lightning_lrsched._lightning.flavour import EarlyStopping, Trainer, rank_zero_warn
from lightning_lrsched._lightning.run_length import batches_done
from lightning_lrsched._lightning.trainer import callbacks_of, tell_of_a_restore
from lightning_lrsched._reporting.console import Once

_CUTS_TO_TRY = 3


class _Attempt(NamedTuple):
    """A rollback in this fit.

    Attributes:
        batches: The batch count at the rollback.
        delay: The batches from the previous rollback, or from the start of the fit, to the failure's onset.
    """

    failure: Failure
    factor: float
    batches: int
    delay: int


class Recovery:
    """Chooses a rollback point, restores it, and lowers the learning rate."""

    def __init__(self, trainer: Trainer, settings: Settings, record: Record, points: RollbackPoints) -> None:
        self._trainer, self._settings, self._record, self._points = trainer, settings, record, points
        self.cuts, self._once = Cuts(trainer, settings, record), Once()
        self._attempts: list[_Attempt] = []
        self._began = batches_done(trainer)

    def _delay(self, failure: Failure) -> int:
        return failure.onset - (self._attempts[-1].batches if self._attempts else self._began)

    def _is_a_repeat(self, failure: Failure) -> bool:
        return bool(self._attempts) and self._delay(failure) <= YOUNG * self._trainer.accumulate_grad_batches

    def _point_for(self, failure: Failure) -> RollbackPoint | None:
        """Return the point to go back to. A repeated failure goes further, since the last point may have been bad."""
        return self._points.before(-math.inf if self._is_a_repeat(failure) else failure.onset)

    def handle(self, failure: Failure, cuts_the_rate: bool = True) -> None:
        """Roll back if that can help. Raise only if the run is not finite and cannot be saved."""
        trainer, record, most = self._trainer, self._record, self._settings.max_rollbacks
        point, is_finite = self._point_for(failure), failure.cause != NOT_FINITE
        what = report.in_words(failure, trainer.global_step)
        if point is None or len(record.rollbacks) >= most:
            why = (
                "has no room for a state to go back to" if point is None else f"has used up its `max_rollbacks={most}`"
            )
            if is_finite:
                self._once.warn(f"{what}, but the guard {why}. Training goes on as it is.", "no rollback")
                self._points.restart_histories(failure.rise)
                return
            if point is not None:
                self._points.go_back_to(point)
                tell_of_a_restore(trainer, by_the_guard=True)
                why += f". The model has the state of step {point.step}, at a base rate of {self.cuts.largest_base:.3g}"
            raise RuntimeError(
                f"{what}, and the guard {why}. Lower the rate or lengthen the warmup, or check the data."
            )
        if self._cuts_have_changed_nothing(failure):
            record.ignored_rise = 2 * failure.rise
            self._undo_cuts(_CUTS_TO_TRY, "The same rise of the loss came back after each cut")
            self._points.restart_histories(failure.rise)
            return
        self._points.go_back_to(point)
        for stopping in callbacks_of(trainer, EarlyStopping):  # the checks that it has counted may have been undone
            stopping.wait_count = 0
        factor = self.cuts.cut(failure) if cuts_the_rate else 1.0
        self._attempts.append(_Attempt(failure, factor, batches_done(trainer), self._delay(failure)))
        record.rollbacks.append(
            Rollback(trainer.global_step, point.step, failure.cause, factor, self.cuts.largest_base)
        )
        tell_of_a_restore(trainer, by_the_guard=True)
        report.warn_of_a_rollback(trainer, failure, record, most)

    def accept(self, failure: Failure) -> None:
        """Take a rise that the updates have not caused as the new level of the loss."""
        if self._attempts and self._attempts[-1].failure.cause != NOT_FINITE and self._delay(failure) <= 0:
            self._undo_cuts(1, "The loss was just as high after the rollback")
        self._points.restart_histories(failure.rise)

    def _cuts_have_changed_nothing(self, failure: Failure) -> bool:
        """Whether the rise is as high and as early as it was three cuts ago, after updates that are as large."""
        if len(self._attempts) < _CUTS_TO_TRY:
            return False
        first, second, *_ = attempts = self._attempts[-_CUTS_TO_TRY:]
        if any(attempt.failure.cause == NOT_FINITE for attempt in attempts):
            return False
        is_as_early = self._delay(failure) <= 2 * max(second.delay, WINDOW)
        is_as_high = failure.rise / 2 <= first.failure.rise <= 2 * failure.rise
        has_shrunk = first.failure.has_large_updates and failure.update_size < first.failure.update_size / 2
        return is_as_early and is_as_high and failure.rise > 0 and not has_shrunk and self.cuts.have_held

    def _undo_cuts(self, count: int, reason: str) -> None:
        factor = math.prod(attempt.factor for attempt in self._attempts[-count:])
        self._attempts = []
        if factor < 1:
            self.cuts.multiply(1 / factor)
            tell_of_a_restore(self._trainer, by_the_guard=True)
            report.log_the_rate(self._trainer, self._record)
            rank_zero_warn(
                f"{reason}, so the learning rate was not the cause. At step {self._trainer.global_step}, the guard has"
                f" raised the base rate back to {self.cuts.largest_base:.3g}, and leaves this rise alone."
            )
