"""Roll back after a failure and lower the learning rate (a "cut"), and undo a cut that turns out not to help."""

import math
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from lightning_lrsched._lightning.callback import notify_lr_change
from lightning_lrsched._lightning.imports import EarlyStopping, Trainer, rank_zero_warn
from lightning_lrsched._lightning.run_length import batches_done
from lightning_lrsched._lightning.schedulers import find_schedulers, forecast_lrs
from lightning_lrsched._lightning.trainer import find_callbacks, get_optimizers
from lightning_lrsched._optim.base_lr import base_lrs, rescale_lrs
from lightning_lrsched._optim.carryover import BaseLRChange
from lightning_lrsched._reporting import WarnOnce
from lightning_lrsched.guard.detector import COLLAPSE, EARLY_UPDATES, NOT_FINITE, WINDOW, Failure
from lightning_lrsched.guard.points import RollbackPoint, RollbackPoints
from lightning_lrsched.guard.report import log_counts
from lightning_lrsched.guard.state import GuardState, Rollback, Settings

_CUTS_TO_TRY = 3
_WARMUP_MARGIN = 0.5  # a warmup briefly survives an lr that a whole run would not
_MIN_WARMUP_FACTOR = 1 / 12
_PEAK_TOLERANCE = 1.2  # an lr so far above the lowered peak shows that other code has overwritten the cut


class LRCuts:
    """Rescales the learning rates of the optimizers that `optimizer_idx` names.

    Attributes:
        optimizer: The first of these optimizers. The history records the lr of its group with the largest base lr.
        were_overwritten: Whether other code has overwritten a cut.
    """

    def __init__(self, trainer: Trainer, settings: Settings, state: GuardState) -> None:
        self._trainer, self._settings, self._state = trainer, settings, state
        self._lowered_peak, self.were_overwritten = math.inf, False
        self._optimizers: dict[int, Optimizer] = {}
        self.attach_to_optimizers()

    def attach_to_optimizers(self) -> None:
        """Follow the present optimizers. An optimizer that was rebuilt with its original lr gets the lowered lr."""
        known = list(self._optimizers.values())
        self._optimizers = self._settings.selector.optimizers(get_optimizers(self._trainer))
        self.optimizer = next(iter(self._optimizers.values()))
        bases = base_lrs(self.optimizer)
        self._group = bases.index(max(bases))
        for index, optimizer in self._optimizers.items():
            change = BaseLRChange(*self._state.bases.get(index, (0.0, 0.0)))
            if optimizer not in known and change.is_missing_from(optimizer):
                change.apply_to(optimizer, find_schedulers(self._trainer, optimizer))
                notify_lr_change(self._trainer)

    def current_lr(self) -> float | Tensor:
        """Return the rate that the history records. A tensor is copied, since reading it would wait for its device."""
        lr = self.optimizer.param_groups[self._group]["lr"]
        return lr.detach().clone() if isinstance(lr, Tensor) else float(lr)

    @property
    def largest_base(self) -> float:
        return max(max(base_lrs(each, find_schedulers(self._trainer, each))) for each in self._optimizers.values())

    def cut(self, failure: Failure) -> float:
        """Lower the rates, and return the factor. In a warmup, the rate at the failure's onset sets the new peak."""
        factor, peak = self._settings.factor, forecast_lrs(self._trainer, self.optimizer).peaks[self._group]
        if factor < 1 and peak and failure.warmup_rate is not None:
            factor *= max(_WARMUP_MARGIN * min(failure.warmup_rate / peak, 1), _MIN_WARMUP_FACTOR)
        self.multiply(factor)
        self._lowered_peak = peak * factor if factor < 1 else math.inf
        return factor

    def multiply(self, factor: float) -> None:
        for index, optimizer in self._optimizers.items():
            original = self._state.bases.get(index, [max(base_lrs(optimizer))])[0]
            rescale_lrs(optimizer, find_schedulers(self._trainer, optimizer), 1.0, factor)
            self._state.bases[index] = [original, max(base_lrs(optimizer))]
        self._state.lr_scale *= factor
        self._lowered_peak *= factor

    def warn_if_overwritten(self, highest_lr: float) -> None:
        if not self.were_overwritten and highest_lr > _PEAK_TOLERANCE * self._lowered_peak:
            self.were_overwritten = True
            rank_zero_warn(
                f"Something else has set the rate to {highest_lr:.3g}, after the guard had lowered its peak to"
                f" {self._lowered_peak:.3g}. Code that computes the rate from a value of its own undoes each cut: use"
                " `LRScheduleCallback` or one of torch's schedulers in its place."
            )


class _Attempt(NamedTuple):
    """Describes a rollback in this fit.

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

    def __init__(self, trainer: Trainer, settings: Settings, state: GuardState, points: RollbackPoints) -> None:
        self._trainer, self._settings, self._state, self._points = trainer, settings, state, points
        self.cuts, self._warn = LRCuts(trainer, settings, state), WarnOnce()
        self._attempts: list[_Attempt] = []
        self._began = batches_done(trainer)

    def _delay(self, failure: Failure) -> int:
        return failure.onset - (self._attempts[-1].batches if self._attempts else self._began)

    def roll_back(self, failure: Failure, lower_lr: bool) -> None:
        """Roll back if that can help. Raise only if the run is not finite and cannot be rescued."""
        trainer, state, limit = self._trainer, self._state, self._settings.max_rollbacks
        is_repeat = self._attempts and self._delay(failure) <= EARLY_UPDATES * trainer.accumulate_grad_batches
        # A repeated failure goes back to the oldest point, since the latest point may have been damaged.
        point = self._points.before(-math.inf if is_repeat else failure.onset)
        if point is None or len(state.rollbacks) >= limit:
            self._give_up(failure, point)
            return
        if self._cuts_have_changed_nothing(failure):
            state.ignored_rise = 2 * failure.rise
            self._undo_cuts(_CUTS_TO_TRY, "The same rise of the loss came back after each cut")
            self._points.restart_histories(failure.rise)
            return
        self._points.roll_back_to(point)
        for stopping in find_callbacks(trainer, EarlyStopping):  # the checks that it has counted may have been undone
            stopping.wait_count = 0
        factor = self.cuts.cut(failure) if lower_lr else 1.0
        self._attempts.append(_Attempt(failure, factor, batches_done(trainer), self._delay(failure)))
        state.rollbacks.append(Rollback(trainer.global_step, point.step, failure.cause, factor, self.cuts.largest_base))
        notify_lr_change(trainer)
        lr_change = f"multiplied the rate by {factor:.3g}, to a base of {self.cuts.largest_base:.3g}"
        rank_zero_warn(
            f"{_describe(failure, trainer.global_step)}. The guard has gone back to the state of step {point.step}, and"
            f" {'left the rate as it is' if factor == 1 else lr_change}. Training goes on with the next batches. This"
            f" is rollback {len(state.rollbacks)} of at most {limit}."
        )
        log_counts(trainer, rollbacks=len(state.rollbacks), lr_scale=state.lr_scale)

    def _give_up(self, failure: Failure, point: RollbackPoint | None) -> None:
        """Let a finite run go on with a warning. Give any other run its good state back, and raise."""
        what = _describe(failure, self._trainer.global_step)
        why = f"has used up its `max_rollbacks={self._settings.max_rollbacks}`"
        if point is None:
            why = "has no room for a state to go back to"
        if failure.cause != NOT_FINITE:
            self._warn("no rollback", f"{what}, but the guard {why}. Training goes on as it is.")
            self._points.restart_histories(failure.rise)
            return
        if point is not None:
            self._points.roll_back_to(point)
            notify_lr_change(self._trainer)
            why += f". The model has the state of step {point.step}, at a base rate of {self.cuts.largest_base:.3g}"
        raise RuntimeError(f"{what}, and the guard {why}. Lower the rate or lengthen the warmup, or check the data.")

    def accept(self, failure: Failure) -> None:
        """Take a rise that the updates have not caused as the new level of the loss."""
        if self._attempts and self._attempts[-1].failure.cause != NOT_FINITE and self._delay(failure) <= 0:
            self._undo_cuts(1, "The loss was just as high after the rollback")
        self._points.restart_histories(failure.rise)

    def _cuts_have_changed_nothing(self, failure: Failure) -> bool:
        """Return whether the rise is as high and as early as three cuts ago, after updates that are as large."""
        if len(self._attempts) < _CUTS_TO_TRY:
            return False
        attempts = self._attempts[-_CUTS_TO_TRY:]
        first, second = attempts[:2]
        if any(attempt.failure.cause == NOT_FINITE for attempt in attempts):
            return False
        is_as_early = self._delay(failure) <= 2 * max(second.delay, WINDOW)
        is_as_high = failure.rise / 2 <= first.failure.rise <= 2 * failure.rise
        has_shrunk = first.failure.has_large_updates and failure.update_size < first.failure.update_size / 2
        return is_as_early and is_as_high and failure.rise > 0 and not has_shrunk and not self.cuts.were_overwritten

    def _undo_cuts(self, count: int, reason: str) -> None:
        factor = math.prod(attempt.factor for attempt in self._attempts[-count:])
        self._attempts = []
        if factor < 1:
            self.cuts.multiply(1 / factor)
            notify_lr_change(self._trainer)
            log_counts(self._trainer, rollbacks=len(self._state.rollbacks), lr_scale=self._state.lr_scale)
            rank_zero_warn(
                f"{reason}, so the learning rate was not the cause. At step {self._trainer.global_step}, the guard has"
                f" raised the base rate back to {self.cuts.largest_base:.3g}, and leaves this rise alone."
            )


def _describe(failure: Failure, step: int) -> str:
    """Describe the failure, as the beginning of a sentence."""
    if failure.cause == NOT_FINITE:
        return f"At step {step}, the loss or the weights are no longer finite"
    if failure.cause == COLLAPSE and not failure.rise:
        return f"At step {step}, the loss has shot up and is now stuck near {failure.level:.3g}, where it began"
    return f"At step {step}, the loss has risen from {failure.best:.3g} to {failure.level:.3g} and stayed up"
