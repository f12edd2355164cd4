"""Define `LRRangeTestCallback`. It prepares the fit, and leaves the work during training to `RangeTestRun`."""

from collections.abc import Collection
from functools import cached_property, partial
from typing import Any

from torch.optim import Optimizer
from typing_extensions import override

from lightning_lrsched._arguments import signature_of
from lightning_lrsched._lightning.callback import BaseCallback, release_module
from lightning_lrsched._lightning.distributed import update_parents_module
from lightning_lrsched._lightning.imports import Callback, LightningModule, Trainer, rank_zero_warn
from lightning_lrsched._lightning.run_length import batches_done
from lightning_lrsched._lightning.trainer import find_callbacks, get_optimizers, is_fast_dev_run, require_restorable
from lightning_lrsched._optim.base_lr import base_lrs
from lightning_lrsched._optim.carryover import (
    BaseLRChange,
    mark_as_set_by_user,
    restore_filled_tensors,
    restore_originals,
)
from lightning_lrsched._optim.selector import OptimizerIndex
from lightning_lrsched._sandbox.replay import batches_lost_on_resume
from lightning_lrsched.range_test.apply import AppliedLR, find_unscheduled_groups
from lightning_lrsched.range_test.hparams_log import HparamsLog
from lightning_lrsched.range_test.hyperparameters import set_module_lrs, sync_datamodule_hparams, user_has_changed_lrs
from lightning_lrsched.range_test.other_callbacks import find_kept_callbacks
from lightning_lrsched.range_test.result import RangeTestResult
from lightning_lrsched.range_test.run import RangeTestRun, StopFit
from lightning_lrsched.range_test.settings import Settings
from lightning_lrsched.range_test.state import RangeTestState

_ADVICE_IF_UNRESTORABLE = (
    "Find the rate in such a run of its own, with `stop_after=True` and the same batches in an update. Then train with"
    " that rate, without this callback."
)


class LRRangeTestCallback(BaseCallback[RangeTestRun]):
    """Find a learning rate when `fit` starts, and leave the model, the optimizer and the data as they were.

    The test first sweeps: it raises the rate from batch to batch until the loss diverges. It then runs five short
    trials at promising rates. In all it makes at most 350 updates, unless you give it a `budget`. The suggestion is
    printed, logged and kept in `result`. With `apply=True` the run trains at it. If the test cannot tell good rates
    from bad, as in reinforcement learning, it warns and the run keeps its own rate.

    >>> from lightning.pytorch import Trainer
    >>> callback = LRRangeTestCallback(apply=True)
    >>> trainer = Trainer(max_epochs=20, callbacks=[callback], logger=False)
    >>> callback.result is None  # until `trainer.fit(model)` has started
    True

    Args:
        min_lr: The first rate of the sweep.
        max_lr: The highest rate to try or suggest. By default the sweep ends at 10, and goes on to 1,000 at most if
            the loss is still falling there.
        num_steps: The number of rates (points) in the sweep, or a duration such as "1 epoch".
        mode: How the rate rises: exponential, linear or power.
        method: The rule that makes the suggestion: auto, valley, steep, minimum, slide, walk_back, or a function of
            (rates, smoothed losses) that returns a rate.
        trials: The maximum number of short runs that refine auto's answer. 0 turns them off. By default 5, and
            as many more as the budget pays for.
        budget: The most that the whole test may cost: "25%" of the run, "2000 steps", "50M tokens" or "10 min". It buys
            longer trials, with the run's own schedule, judged on validation data.
        apply: Make the suggestion the peak rate of the run, if `result.reliable` is true. "always" applies any
            suggestion.
        stop_after: Return from `fit` after the test, with no update made.
        on_failure: What to do if there is no suggestion: warn, or error.
        monitor: A logged value to use as the loss, in place of what `training_step` returns.
        monitor_mode: min, or max if `monitor` is a score such as accuracy.
        optimizer_idx: The optimizer's index in `trainer.optimizers`, a list of several, or all. One test sweeps them
            together, at their ratio.
        power: The exponent of the power mode.
        updates_per_point: The updates made at each rate.
        trial_steps: The updates in a trial. By default 50, or what the budget pays for.
        dataloader: A loader for the test, in place of the training loader.
        momentum: A fixed momentum during the sweep.
        loss_source: Whose loss is recorded: training, or validation after each point.
        val_batches: The batches of each validation. With 0, a `budget` judges its trials by the training loss.
        smoothing: The running average: debiased, or plain (seeded with the first loss).
        smoothing_weight: The weight of a new loss in that average. By default 0.02 if debiased and 0.05 if plain.
        early_stop_threshold: When the loss has diverged: auto, a multiple of the best loss such as 4, or None to stop
            only at NaN and infinity.
        min_points: The points before a loss can count as the best or stop the sweep.
        skip_start: The first points to leave out when the curve is read.
        skip_end: The last points to leave out when the curve is read.
        at_epochs: The epochs at whose start the test runs.
        checkpoint_dir: A local folder for the saved state, in place of host memory.
        with_callbacks: The Trainer's callbacks that keep their batch, backward and optimizer hooks during the test,
            such as mixup: classes, instances or import paths.
    """

    optimizer_idx: OptimizerIndex
    _settings: Settings
    _state: RangeTestState
    _hparams_log: HparamsLog | None = None
    _writes_reports = True

    @signature_of(Settings)
    def __init__(self, *args: Any, **options: Any) -> None:
        try:
            self._settings = Settings(*args, **options)
        except TypeError as error:  # an unknown argument: name the class that the user called
            raise TypeError(str(error).replace("Settings.", f"{type(self).__name__}.")) from None
        self._set_arguments(vars(self._settings))
        self.optimizer_idx = self._settings.selector.optimizer_idx
        self._reset()

    @override
    def _reset(self) -> None:
        self._state = RangeTestState()

    @property
    def result(self) -> RangeTestResult | None:
        """The latest result, or None before the first test."""
        return self.results[-1] if self.results else None

    @property
    def results(self) -> list[RangeTestResult]:
        """The result of each test of this run, in order."""
        return self._state.results

    @override
    def _applied_lrs(self) -> list[float]:
        return self._state.applied_lrs()

    @cached_property  # Lightning asks for the key on every hook
    @override
    def state_key(self) -> str:
        return self._generate_state_key(optimizer_idx=self.optimizer_idx)

    @override
    def state_dict(self) -> dict[str, Any]:
        return self._state.state_dict() if self.results else {}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state.load_state_dict(state_dict)

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._cleanup.callback(self._release_references)
        if is_fast_dev_run(trainer):
            return
        if stage == "fit":
            require_restorable(trainer, "The range test", _ADVICE_IF_UNRESTORABLE)
            find_kept_callbacks(trainer, self._settings.callback_entries)  # raises early for a wrong entry
            if batches_done(trainer) == 0:  # a checkpoint's state is loaded after this
                self._reset()
            if self._settings.apply:
                restore_filled_tensors(pl_module)
        first_to_apply = next((test for test in _all_tests(trainer) if test._settings.apply), None)
        if self is first_to_apply and pl_module.hparams:
            sync_datamodule_hparams(trainer, _applied_hparams(trainer))
            self._hparams_log = HparamsLog(self._cleanup, trainer, partial(_applied_hparams, trainer))

    def _release_references(self) -> None:
        self._hparams_log = None
        for applied in self._state.applied.values():
            applied.close()
        for callback in self._settings.callback_entries:
            if isinstance(callback, Callback):
                release_module(vars(callback))

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        if self._settings.stop_after:
            self._cleanup.set(vars(trainer.fit_loop), "run", partial(_run_until_stopped, trainer))
        # This cannot wait for training to start: a fit with nothing to do builds an optimizer too, which may be saved.
        if self._settings.apply:
            self._attach_applied_lrs(trainer, self._settings.selector.find(get_optimizers(trainer)))

    def _attach_applied_lrs(self, trainer: Trainer, indices: Collection[int]) -> None:
        """Keep the rates of an earlier fit in force on the groups that no `LRScheduleCallback` schedules."""
        state, is_resume = self._state, trainer.ckpt_path is not None
        if not is_resume and user_has_changed_lrs(trainer.lightning_module, state.module_lrs):  # the user's value wins
            state.module_lrs, state.applied = {}, {}
            for index in indices:
                mark_as_set_by_user(get_optimizers(trainer)[index])
        for index, groups in find_unscheduled_groups(trainer, indices).items():
            state.built_at[index] = max(base_lrs(groups))
            if not is_resume:
                if not state.results:
                    restore_originals(groups)
                state.applied.setdefault(index, AppliedLR(BaseLRChange(built_at=0.0, current=0.0))).attach(
                    trainer, groups
                )

    @override
    def _start_run(self, trainer: Trainer) -> RangeTestRun:
        def all_runs() -> list[RangeTestRun]:
            return [test._run for test in _all_tests(trainer) if test._run]

        def send_to_parent() -> None:
            self._send_state_to_parent(trainer, self.state_dict())
            update_parents_module(trainer, self.state_key, partial(set_module_lrs, rates=self._state.module_lrs))

        return RangeTestRun(
            trainer,
            self,
            self._settings,
            self._state,
            hparams_log=self._hparams_log,
            all_runs=all_runs,
            on_state_change=send_to_parent,
            writes_reports=self._writes_reports,
        )

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run:
            self._run.on_epoch_start()

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._run:
            self._run.on_batch_start(batch, batch_idx)

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self._run:
            self._run.on_before_optimizer_step(optimizer)

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self.results and trainer.train_dataloader is not None and (lost := batches_lost_on_resume(trainer)):
            rank_zero_warn(
                f"A resume from this checkpoint skips {lost} batches: the range test has borrowed them from a stream"
                " whose `state_dict` counts them as used. Give the test a `dataloader=` of its own."
            )


def _all_tests(trainer: Trainer) -> list[LRRangeTestCallback]:
    """Return the Trainer's range tests, in the order of their first optimizers."""
    return sorted(find_callbacks(trainer, LRRangeTestCallback), key=lambda test: test._settings.selector.indices(1)[0])


def _applied_hparams(trainer: Trainer) -> dict[str, float]:
    """Return the hyperparameters that any range test of the Trainer has changed, with their new values."""
    changed = [test._state.module_lrs.get("hparam", {}) for test in _all_tests(trainer) if test._settings.apply]
    return {name: value for values in changed for name, value in values.items()}


def _run_until_stopped(trainer: Trainer) -> None:
    """Let `StopFit` end the fit loop as if it had finished. Lightning's own exception crashes a spawned process."""
    try:
        type(trainer.fit_loop).run(trainer.fit_loop)
    except StopFit:
        if trainer.progress_bar_callback is not None:
            trainer.progress_bar_callback.on_train_end(trainer, trainer.lightning_module)
