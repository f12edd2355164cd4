"""Postponing a stop that `trainer.should_stop` has asked for."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_lrsched._lightning.flavour import EarlyStopping, ModelCheckpoint, Trainer
from lightning_lrsched._lightning.ranks import gather
from lightning_lrsched._lightning.run_length import has_reached_a_limit
from lightning_lrsched._lightning.trainer import callbacks_of
from lightning_lrsched._restore.patches import Patches


def intercept_stops(patches: Patches, trainer: Trainer, on_stop: Callable[[], None]) -> None:
    """Call `on_stop` whenever Lightning is about to act on `should_stop`, so that it can clear the flag.

    No hook can do that: `EarlyStopping` and the module's own hooks run after all other callbacks.
    """

    def then_check(method: Callable[..., None], *args: Any) -> None:
        method(*args)
        if is_stopping(trainer):
            on_stop()

    fit_loop = trainer.fit_loop
    places = [(fit_loop, "on_advance_start"), (fit_loop.epoch_loop, "advance")]
    for loop, name in [*places, (fit_loop.epoch_loop, "on_advance_end"), (fit_loop, "on_advance_end")]:
        patches.set(vars(loop), name, partial(then_check, getattr(loop, name)))


def is_stopping(trainer: Trainer) -> bool:
    """Return whether a stop has been asked for, and neither `min_epochs` nor `min_steps` holds it back."""
    return trainer.should_stop and trainer.fit_loop._can_stop_early


def can_postpone_stop(trainer: Trainer) -> bool:
    """Return False if the Trainer has reached a limit, or if `EarlyStopping` has found that the run has diverged."""
    has_diverged = any(_sees_divergence(each, trainer) for each in callbacks_of(trainer, EarlyStopping))
    return not (has_diverged or has_reached_a_limit(trainer))


def _sees_divergence(stopping: EarlyStopping, trainer: Trainer) -> bool:
    if (logged := trainer.callback_metrics.get(stopping.monitor)) is None:
        return False
    value, limit, sign = float(logged), stopping.divergence_threshold, 1 if stopping.mode == "min" else -1
    return (stopping.check_finite and not math.isfinite(value)) or (limit is not None and sign * value > sign * limit)


def all_ranks_can_postpone_stop(trainer: Trainer) -> bool:
    """Return `can_postpone_stop` of all ranks together. Their timers and metrics can differ."""
    here = can_postpone_stop(trainer)
    return all(gather(trainer, [here])[0]) if trainer.world_size > 1 else here


def validate_at_the_stop(patches: Patches, trainer: Trainer) -> None:
    """Lightning validates before it stops, but only in the epochs that `check_val_every_n_epoch` selects."""
    if trainer.check_val_every_n_epoch != 1:
        patches.set(vars(trainer), "check_val_every_n_epoch", None)


def save_periodic_checkpoints(trainer: Trainer) -> None:
    """Let each `ModelCheckpoint` save now that would wait for a later step, epoch or time."""
    for each in callbacks_of(trainer, ModelCheckpoint):
        is_periodic = each._every_n_epochs > 1 or each._every_n_train_steps > 0 or each._train_time_interval
        if is_periodic and not each._should_skip_saving_checkpoint(trainer):
            candidates = each._monitor_candidates(trainer)
            candidates["epoch"] = candidates["epoch"] - 1  # Lightning has counted the last one as finished by now
            each._save_topk_checkpoint(trainer, candidates)
            each._save_last_checkpoint(trainer, candidates)
