"""`LRGuardCallback` checks its arguments, holds the state between fits, and passes its hooks on to a `GuardRun`."""

import os
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_lrsched._arguments import Count, as_bool, as_float, as_int, as_multiplier, as_str, check_sizes, optional
from lightning_lrsched._lightning.callback import BaseCallback
from lightning_lrsched._lightning.imports import LightningModule, Trainer
from lightning_lrsched._lightning.run_length import batches_done
from lightning_lrsched._lightning.trainer import find_callbacks, require_restorable
from lightning_lrsched._optim.selector import GroupSelector, OptimizerIndex, OptimizerIndexLike, as_optimizer_idx
from lightning_lrsched._patches import do_nothing
from lightning_lrsched.guard.checkpoints import prepare_checkpoint_after_error, wrap_save_checkpoint
from lightning_lrsched.guard.points import check_folder
from lightning_lrsched.guard.run import GuardRun
from lightning_lrsched.guard.state import GuardState, Rollback, Settings


class LRGuardCallback(BaseCallback[GuardRun]):
    """Scale down or drop bad gradients. If the run blows up anyway, roll it back and lower the learning rate.

    A blow-up is NaN in the weights, or a loss that large updates have driven up. The guard then restores a recent
    state, warns, and trains on with the next batches. It keeps up to three copies of the weights and the optimizers'
    state, off the device. A run with no bad gradient and no blow-up gives the same weights as without the guard.

    >>> from lightning.pytorch import Trainer
    >>> guard = LRGuardCallback()
    >>> trainer = Trainer(max_epochs=20, callbacks=[guard], logger=False)
    >>> guard.rollbacks  # each has `step`, `to_step`, `cause`, `factor` and `lr`
    []
    >>> guard.spikes
    0

    Args:
        spike_threshold: A gradient whose norm is above this multiple of the largest recent norm is scaled down to that
            norm, and a gradient that is not finite is dropped. None turns both off.
        factor: What a rollback multiplies the base rate by. A failure in a warmup cuts deeper. 1 leaves the rate alone.
        max_rollbacks: How many rollbacks a run may have. After that, a run that is not finite ends with an error.
        monitor: A loss that `training_step` logs by step, to watch in place of the loss that it returns.
        checkpoint_dir: A local folder for the guard's copies of the model. By default the copies are in host memory, as
            long as they fit.
        optimizer_idx: Whose rate is lowered: an index, a list of indices, or "all". A rollback restores all optimizers.
        detect_jumps: Whether a loss that rises and stays up is a failure. Otherwise only NaN and infinity are.
    """

    optimizer_idx: OptimizerIndex
    _settings: Settings
    _state: GuardState
    _wants_new_baseline: bool = False

    def __init__(
        self,
        *,
        spike_threshold: float | str | None = 10.0,
        factor: float | str = 0.5,
        max_rollbacks: Count = 8,
        monitor: str | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        optimizer_idx: OptimizerIndexLike = 0,
        detect_jumps: bool = True,
    ) -> None:
        check_sizes(locals())
        self.optimizer_idx = optimizer_idx = as_optimizer_idx("optimizer_idx", optimizer_idx)
        self._set_arguments(locals())
        lr_factor = as_multiplier("factor", factor)
        if not 0 < lr_factor <= 1:
            raise ValueError(f"`factor` must be above 0 and at most 1, such as 0.5, got {factor!r}.")
        if not isinstance(checkpoint_dir, (str, os.PathLike, type(None))):
            raise ValueError(f"`checkpoint_dir` must be the path of a folder, got {checkpoint_dir!r}.")
        threshold = optional(as_float)("spike_threshold", spike_threshold)
        if threshold is not None and threshold <= 1:
            raise ValueError(f"`spike_threshold` must be above 1, such as 10, or None, got {spike_threshold!r}.")
        self._settings = Settings(
            lr_factor,
            as_int("max_rollbacks", max_rollbacks, low=0),
            optional(as_str)("monitor", monitor),
            checkpoint_dir,
            GroupSelector(self.optimizer_idx),
            as_bool("detect_jumps", detect_jumps),
            threshold,
        )
        self._reset()

    @override
    def _reset(self) -> None:
        self._state = GuardState()

    @property
    def rollbacks(self) -> list[Rollback]:
        """The rollbacks of this run, in order, including those before a resume."""
        return list(self._state.rollbacks)

    @property
    def spikes(self) -> int:
        """The number of updates in this run whose gradient was scaled down or dropped."""
        return len(self._current_state().spike_steps)

    def reset_baseline(self) -> None:
        """Make the guard forget the losses so far, and judge the run by the coming losses alone.

        >>> LRGuardCallback().reset_baseline()
        """
        if self._run is not None:
            self._run.wants_new_baseline = True
        else:
            self._wants_new_baseline = True

    @override
    def _on_best_weights_restored(self) -> None:
        self.reset_baseline()

    def _current_state(self) -> GuardState:
        return self._run.current_state() if self._run else self._state

    @override
    def state_dict(self) -> dict[str, Any]:
        return self._current_state().to_dict()

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state = GuardState.from_dict(state_dict)
        if self._stage in (None, "fit"):  # `test` and `validate` load a checkpoint too
            self._state = state

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"state_dict": self.state_dict() | {"good": None}}  # without the weights

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage != "fit":
            return
        require_restorable(trainer, "The guard", "Leave it out here.")
        if len(find_callbacks(trainer, LRGuardCallback)) > 1:
            raise ValueError(
                "One guard serves a whole run. Keep one `LRGuardCallback`, with `optimizer_idx='all'` or a list."
            )
        check_folder(self._settings.checkpoint_dir)
        if batches_done(trainer) == 0:  # a checkpoint's state is loaded after this
            self._reset()
        # A further fit may have other data, so the earlier losses and gradient norms no longer count.
        self._state = replace(self._state, history=self._state.history.restarted(None), norm_levels={}, good=None)

    @override
    def _start_run(self, trainer: Trainer) -> GuardRun:
        # A range test replaces the hooks by `do_nothing` for as long as it runs.
        run = GuardRun(trainer, self._settings, self._state, lambda: self.on_train_batch_end is not do_nothing)
        run.wants_new_baseline, self._wants_new_baseline = self._wants_new_baseline, False
        wrap_save_checkpoint(run)
        return run

    @override
    def _close_run(self, trainer: Trainer, has_failed: bool = False) -> None:
        if has_failed and self._run:
            prepare_checkpoint_after_error(self._run)
        super()._close_run(trainer, has_failed)

    @override
    def _keep_state(self, trainer: Trainer, run: GuardRun) -> None:
        self._send_state_to_parent(trainer, self.state_dict() | {"good": None})

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._run:
            self._run.before_batch(batch, batch_idx)

    @override
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._run:
            self._run.recorder.before_backward(loss)

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self._run:
            self._run.before_step(optimizer)

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._run:
            self._run.after_batch(outputs)

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run:
            self._run.check(check_weights=True)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run:
            self._run.epoch_means.end_epoch()
