"""`LRGuardCallback`: its arguments, its state, and the hooks that hand events on."""

import os
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_lrsched._arguments import Count, check_sizes, flag, level, number, optional, text, whole
from lightning_lrsched._core.reach import Reach, read_optimizer_idx
from lightning_lrsched._guard.checkpoints import CheckpointSaver
from lightning_lrsched._guard.points import check_folder
from lightning_lrsched._guard.record import Record, Rollback
from lightning_lrsched._guard.run import GuardRun
from lightning_lrsched._guard.settings import Settings
from lightning_lrsched._lightning.courier import Mailbox
from lightning_lrsched._lightning.engines import require_restorable
from lightning_lrsched._lightning.flavour import CallbackOfBoth, LightningModule, Trainer
from lightning_lrsched._lightning.run_length import batches_done
from lightning_lrsched._lightning.trainer import (
    attributes_to_copy,
    call_on_error,
    callbacks_of,
    cancel_calls_on_error,
    let_go_of_the_module,
    remind_the_schedulers,
    require_lightning_trainer,
)
from lightning_lrsched._lightning.weights import trainable_ids
from lightning_lrsched._restore.patches import do_nothing
from lightning_lrsched.callbacks._scheduling import Optimizers


class LRGuardCallback(CallbackOfBoth):
    """Keep bad gradients from the weights. If the run blows up all the same, go back and lower the learning rate.

    >>> from lightning.pytorch import Trainer
    >>> guard = LRGuardCallback()
    >>> trainer = Trainer(max_epochs=20, callbacks=[guard], logger=False)
    >>> guard.rollbacks  # each has `step`, `to_step`, `cause`, `factor` and `lr`
    []
    >>> guard.spikes
    0

    Args:
        spike_threshold: A gradient whose norm is above this multiple of the recent level is scaled down to that level,
            and a gradient that is not finite is dropped. None turns both off.
        factor: What a rollback multiplies the base rate by. A failure in a warmup cuts deeper. 1 leaves the rate alone.
        max_rollbacks: How many rollbacks a run may have. After that, a run that is not finite ends with an error.
        monitor: A loss that `training_step` logs by step, to watch in place of what it returns.
        checkpoint_dir: A local folder for the guard's copies of the model. By default they are in host memory, as long
            as they fit.
        optimizer_idx: The optimizer whose rate is lowered, a list of several, or all. A rollback restores all.
        detect_jumps: Whether a loss that rises and stays up is a failure. Otherwise only NaN and infinity are.
    """

    _run: GuardRun | None = None  # while a fit runs
    _saver: CheckpointSaver | None = None
    _takes_a_state, _wants_a_new_baseline = True, False

    def __init__(
        self,
        *,
        spike_threshold: float | str | None = 10.0,
        factor: float | str = 0.5,
        max_rollbacks: Count = 8,
        monitor: str | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        optimizer_idx: Optimizers = 0,
        detect_jumps: bool = True,
    ) -> None:
        check_sizes(locals())
        if not 0 < (cut := level("factor", factor)) <= 1:
            raise ValueError(f"`factor` must be above 0 and at most 1, such as 0.5, got {factor!r}.")
        if not isinstance(checkpoint_dir, (str, os.PathLike, type(None))):
            raise ValueError(f"`checkpoint_dir` must be the path of a folder, got {checkpoint_dir!r}.")
        threshold = optional(number)("spike_threshold", spike_threshold)
        if threshold is not None and threshold <= 1:
            raise ValueError(f"`spike_threshold` must be above 1, such as 10, or None, got {spike_threshold!r}.")
        self.optimizer_idx = read_optimizer_idx("optimizer_idx", optimizer_idx)
        self._settings = Settings(
            cut,
            whole("max_rollbacks", max_rollbacks, low=0),
            optional(text)("monitor", monitor),
            checkpoint_dir,
            Reach(self.optimizer_idx, None),
            flag("detect_jumps", detect_jumps),
            threshold,
        )
        self._record, self._mailbox, self._trainable = Record(), Mailbox(), set[int]()

    def __getstate__(self) -> dict[str, Any]:
        record = Record.from_data(self.state_dict() | {"good": None})
        return attributes_to_copy(self) | {"_record": record, "_run": None, "_saver": None, "_trainable": set()}

    @property
    def rollbacks(self) -> list[Rollback]:
        """The rollbacks of this run, in order, including those before a resume."""
        self._collect()
        return list(self._record.rollbacks)

    @property
    def spikes(self) -> int:
        """The number of updates in this run whose gradient was scaled down or dropped."""
        return len(self._current_record().spike_steps)

    def reset_baseline(self) -> None:
        """Make the guard forget the losses so far, and judge the run by the coming losses alone.

        >>> LRGuardCallback().reset_baseline()
        """
        if self._run is not None:
            self._run.wants_a_new_baseline = True
        else:
            self._wants_a_new_baseline = True

    def _collect(self) -> None:
        if (delivered := self._mailbox.collect()) is not None:
            self._record = Record.from_data(delivered)

    def _current_record(self) -> Record:
        self._collect()
        return self._run.current_record() if self._run else self._record

    def _after_a_restore(self, trainer: Trainer, by_the_guard: bool) -> None:
        if not by_the_guard:
            self.reset_baseline()

    @override
    def state_dict(self) -> dict[str, Any]:
        return self._current_record().as_data()

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        record = Record.from_data(state_dict)
        if self._takes_a_state:
            self._record = record

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require_lightning_trainer(trainer)
        self._takes_a_state = stage == "fit"  # `test` and `validate` load a checkpoint too
        if stage != "fit":
            return
        require_restorable(trainer, "The guard", "Leave it out here.")
        if len(callbacks_of(trainer, LRGuardCallback)) > 1:
            raise ValueError("One guard serves a whole run. Keep one, with `optimizer_idx='all'` or a list.")
        check_folder(self._settings.checkpoint_dir)
        call_on_error(trainer, lambda: self._leave(trainer, has_failed=True))
        self._collect()
        if batches_done(trainer) == 0:  # a checkpoint's state is loaded after this
            self._record = Record()
        # A further fit may have other data.
        self._record = replace(self._record, history=self._record.history.restarted(None), norm_levels={}, good=None)

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._takes_a_state:  # whether or not it holds a state of ours
            self._record = Record()

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._trainable = trainable_ids(pl_module)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop(trainer)  # Lightning's Tuner starts over after running out of memory
        remind_the_schedulers(trainer)
        self._run = GuardRun(trainer, self._settings, self._record, self._trainable, self._has_hooks)
        self._saver = CheckpointSaver(trainer, self._run)
        self._run.wants_a_new_baseline, self._wants_a_new_baseline = self._wants_a_new_baseline, False

    def _has_hooks(self) -> bool:
        return vars(self).get("on_train_batch_end") is not do_nothing

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._run:
            self._run.before_batch(batch, batch_idx)

    @override
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._run:
            self._run.monitor.before_backward(loss)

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
            self._run.check(reads_the_weights=True)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run:
            self._run.epoch_means.end_epoch()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run:
            self._run.after_training()
        self._stop(trainer)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._leave(trainer)

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._leave(trainer, has_failed=True)

    def _leave(self, trainer: Trainer, has_failed: bool = False) -> None:
        cancel_calls_on_error(trainer)
        if has_failed and self._saver:
            self._saver.after_an_error()
        self._takes_a_state = True
        self._stop(trainer, has_failed)
        let_go_of_the_module(vars(self))

    def _stop(self, trainer: Trainer, has_failed: bool = False) -> None:
        run, self._run, self._saver = self._run, None, None
        if run is not None:
            run.close(has_failed)
            self._mailbox.send(trainer, self._record.as_data() | {"good": None})
