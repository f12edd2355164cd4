"""Putting off a stop that `trainer.should_stop` has asked for."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_lrsched._lightning.flavour import EarlyStopping, ModelCheckpoint, Trainer
from lightning_lrsched._lightning.ranks import gather
from lightning_lrsched._lightning.run_length import ran_out_of_time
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


def may_be_put_off(trainer: Trainer) -> bool:
    """Return False if the Trainer has reached a limit, or `EarlyStopping` has seen a value that is not finite."""
    epochs, most_epochs = vars(trainer.fit_loop.epoch_progress.current)["processed"], trainer.max_epochs or -1
    is_over = 0 <= trainer.max_steps <= trainer.global_step or 0 <= most_epochs <= epochs or ran_out_of_time(trainer)
    watched = [each.monitor for each in callbacks_of(trainer, EarlyStopping) if each.check_finite]
    return not is_over and all(math.isfinite(trainer.callback_metrics.get(name, 0)) for name in watched)


def all_ranks_may_put_it_off(trainer: Trainer) -> bool:
    """Return `may_be_put_off` of all ranks together. Their timers and metrics can differ."""
    here = may_be_put_off(trainer)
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
            each._save_topk_checkpoint(trainer, candidates)
            each._save_last_checkpoint(trainer, candidates)
