"""The base classes of both schedule callbacks and of their runs, which count ticks in Lightning's hooks."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Generic, Literal, TypeVar

from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_lrsched._arguments import check_sizes
from lightning_lrsched._lightning.callback import BaseCallback, get_context
from lightning_lrsched._lightning.distributed import destroy_gloo_group, new_gloo_group
from lightning_lrsched._lightning.imports import LightningModule, Trainer
from lightning_lrsched._lightning.run_length import batches_done
from lightning_lrsched._lightning.trainer import adapter_for, is_fast_dev_run, logging_step
from lightning_lrsched._optim.groups import GroupWatcher
from lightning_lrsched._optim.selector import GroupSelector, OptimizerIndex, optimizer_at
from lightning_lrsched._patches import Patches
from lightning_lrsched._reporting import WarnOnce, log_scalars
from lightning_lrsched.lr_schedule.checks import ranks_may_drift, require_same_position
from lightning_lrsched.lr_schedule.diagnostics import describe_resize
from lightning_lrsched.lr_schedule.plan import Plan, describe_resume
from lightning_lrsched.lr_schedule.preview import DEFAULT_POINTS, Simulation, simulate_preview
from lightning_lrsched.lr_schedule.progress import Progress, RunSizeTracker, epoch_has_finished, size_has_changed
from lightning_lrsched.lr_schedule.settings import Settings
from lightning_lrsched.schedules.clocks import CLOCKS, EPOCH, TIMER, BatchSizes, RunSize

# `str` lets the command line pass any spelling on to us, so that our error can name the nearest choice.
Interval = Literal["step", "batch", "epoch", "manual"] | str


class ScheduleRun(ABC):
    """Follows one fit, and calls `_update` whenever the scheduled values may have to change.

    Args:
        saved: The state to continue from, which comes from a checkpoint or from this Trainer's last fit.

    Attributes:
        plans: The plan of each scheduled optimizer. They differ only in their share of `lr=`.
        first_batch: The number of batches that were done before this fit.
        has_trained: Whether a batch of this fit has ended.
        patches: Temporary changes to the Trainer, which are undone when the fit ends.
    """

    plans: list[Plan]
    _restart_hint = ""

    def __init__(
        self, trainer: Trainer, settings: Settings, saved: Mapping[str, Any] | None, warning_prefix: str = ""
    ) -> None:
        self.trainer, self.settings, self.selector, self.patches = trainer, settings, settings.selector, Patches()
        self.warn = WarnOnce(warning_prefix, is_silent=is_fast_dev_run(trainer))
        self._adapter, self._loop, self._strategy = adapter_for(trainer), trainer.fit_loop.epoch_loop, trainer.strategy
        present = self._adapter.optimizers
        self.optimizers = {index: present[index] for index in self.selector.resolve(present)}
        self._watch_optimizers()
        self.first_batch, self.has_trained = batches_done(trainer), False
        self._max_steps, self._is_epoch_start, self._needs_update = self._loop.max_steps, True, False
        self._resume_changes: dict[str, str] = {}
        self._to_log: dict[str, float] = {}
        self._size = RunSizeTracker(trainer, *(saved["epoch_length"] if saved else ()))
        self.progress = Progress(trainer, list(self.optimizers.values()), settings.count_tokens, saved)
        try:
            self._start(self._size.at_start(self.progress.counts_with_open_window()), saved)
        except BaseException:
            self.close(has_failed=True)
            raise
        self._drift_group = new_gloo_group(trainer) if ranks_may_drift(self.plan) else None
        self.patches.callback(destroy_gloo_group, self._drift_group)
        self._follows_epochs = any(each.timing.clock is EPOCH for each in self.plan.timelines.values())

    @property
    def plan(self) -> Plan:
        return self.plans[0]

    @property
    def is_active(self) -> bool:
        """Whether the schedule still writes values. It stops when `StochasticWeightAveraging` takes over."""
        return True

    @abstractmethod
    def _start(self, run: RunSize, saved: Mapping[str, Any] | None) -> None:
        """Make `plans`, and write the first values."""

    @abstractmethod
    def _update(self) -> None:
        """Move the plans to the present counts, and write the values for the next update."""

    @abstractmethod
    def _switch_optimizer(self, index: int) -> None:
        """Continue with the new optimizer at this index."""

    @abstractmethod
    def _print_plan(self, per_batch: BatchSizes) -> None: ...

    @abstractmethod
    def _values_to_log(self, optimizer: Optimizer | None) -> dict[str, float]:
        """Return the scalars for the update that this optimizer, or any of ours if None, is about to make."""

    @abstractmethod
    def _main_value(self) -> float:
        """Return the learning rate or the scheduled value, which must be equal on all ranks."""

    @abstractmethod
    def last_values(self) -> dict[str, Any]:
        """Return the values for the next update, as plain data."""

    @abstractmethod
    def on_lr_change(self) -> None: ...

    @abstractmethod
    def on_train_end(self) -> None: ...

    def _request_update(self) -> None:
        """Update the values now, or as soon as the accumulation window has closed."""
        self._needs_update = self.progress.window_is_open
        if not self._needs_update:
            self._update()

    def on_epoch_start(self) -> None:
        self._is_epoch_start = True
        if self.trainer.current_epoch > self.progress.counts["epoch"]:  # a resume has skipped `on_epoch_end`
            self.progress.reach_epoch(self.trainer.current_epoch)
            self._request_update()

    def on_batch_start(self, batch: Any) -> None:
        progress = self.progress
        if self._strategy.optimizers != self._known_optimizers:
            self._follow_new_optimizers()
        if progress.usage is not None:
            progress.usage.on_batch_start(batch)
        if self._is_epoch_start or self._loop.max_steps != self._max_steps:
            self._check_run_size()
        if self._follows_epochs and self._size.epoch_is_overdue(self.plan.expected, progress.counts):
            progress.counts["epoch"] += 1
            self._needs_update = True
        for watcher in self._group_watchers:
            if watcher.has_changed():
                self._on_new_groups()
        if self._needs_update:
            self._request_update()
        if self._drift_group is not None:
            require_same_position(self.trainer, self.plan, self._main_value(), self._drift_group)

    def on_before_backward(self) -> None:
        if self.progress.updates.on_before_backward():
            self._request_update()

    def on_before_optimizer_step(self, announced: Optimizer) -> None:
        optimizer = self._adapter.stepping_optimizer(announced)
        if optimizer is None:
            return
        if optimizer not in self.optimizers.values():
            self._follow_new_optimizers()  # an optimizer may have been replaced since `on_batch_start`
        self.progress.updates.on_before_optimizer_step(optimizer)
        if self.trainer.loggers and optimizer in self.optimizers.values() and self._is_logging_batch():
            self._to_log |= self._values_to_log(optimizer)

    def on_batch_end(self, batch: Any) -> None:
        progress = self.progress
        if progress.usage is not None:
            progress.usage.on_batch_end(batch)
        if not self.has_trained:  # only now, because a range test in the first batch may have moved the peak
            self.has_trained = True
            self._print_plan({CLOCKS[name]: n for name, n in progress.usage_so_far().items() if name != TIMER.name})
        if self.trainer.loggers:
            self._log_values()
        progress.on_batch_end()
        self._request_update()

    def _is_logging_batch(self) -> bool:
        return self.trainer._logger_connector.should_update_logs or is_fast_dev_run(self.trainer)

    def _log_values(self) -> None:
        if self.progress.updates.made_custom_step() and self._is_logging_batch():
            self._to_log = self._values_to_log(None)
        values, self._to_log = self._to_log, {}
        for logger in self.trainer.loggers if values else ():
            log_scalars(logger, values, logging_step(self.trainer))

    def on_epoch_end(self) -> None:
        self._is_epoch_start = True
        if epoch_has_finished(self.trainer):
            self.progress.on_batch_end()  # Lightning skips that hook for a batch that the module has refused
            self.progress.reach_epoch(self.trainer.current_epoch + 1)
            self._request_update()
            if self.is_active and (run := self._size.at_epoch_end(self.progress.counts_with_open_window())):
                self._refit(run)
                self._request_update()

    def step(self) -> None:
        self.progress.manual_ticks += 1
        self._request_update()

    def _watch_optimizers(self) -> None:
        self._known_optimizers = list(self._strategy.optimizers)
        self._group_watchers = list(map(GroupWatcher, self.optimizers.values()))

    def _on_new_groups(self) -> None:
        self._needs_update = True

    def _follow_new_optimizers(self) -> None:
        """Switch to each optimizer that has replaced a scheduled optimizer in `trainer.optimizers`."""
        present, stepped = self._adapter.optimizers, [each.optimizer for each in self._strategy._lightning_optimizers]
        for index, old in self.optimizers.items():
            if not self.is_active or present[index : index + 1] == [old]:
                continue
            if old in stepped and old not in present:
                self.warn(
                    "in place",
                    f"`trainer.optimizers[{index}]` was replaced in place. Lightning goes on stepping the old"
                    " optimizer, so the schedule stays with that one. Assign the whole list, as in"
                    " `trainer.optimizers = [optimizer]`.",
                )
                continue
            self.optimizers[index] = optimizer_at(present, index)
            self.progress.switch_optimizers(list(self.optimizers.values()))
            self._switch_optimizer(index)
            self._watch_optimizers()

    def _check_run_size(self) -> None:
        """Refit the plans if the run has another size than expected, or if a resume has changed the settings."""
        is_epoch_start, self._max_steps = self._is_epoch_start, self._loop.max_steps
        if is_epoch_start:
            self.on_epoch_start()  # a resume may have skipped that hook
        self._is_epoch_start = False
        run = self._size.at_batch(self.progress.counts_with_open_window(), is_epoch_start)
        if (self._resume_changes or size_has_changed(self.plan, run)) and self.is_active:
            self._refit(run)

    def _refit(self, run: RunSize) -> None:
        """Stretch the rest of the plan to fit `run`, and give one warning for this and for a resume's changes."""
        plan, changes, self._resume_changes = self.plan, self._resume_changes, {}
        old, old_total, is_resized = plan.expected, plan.main.real_total, size_has_changed(plan, run)
        is_refitted = plan.refit(run)
        for other in self.plans[1:]:
            other.refit(run)
        self._needs_update = self._needs_update or is_refitted
        if not self._plan_is_in_force():
            return
        if is_refitted and "total" in changes:  # the two totals assume the first run's epochs, and would mislead
            changes["total"] = "the run has another length"
        text = self._describe_resume(changes) + self._restart_hint if changes else ""
        effect = describe_resize(plan, old, old_total, is_refitted, self._changes_after_warmup(), changes)
        if effect and (is_resized or changes):
            self.warn("refit", f"{text} {effect} The cause: {self._size.explain(old, run)}.".lstrip())
        elif text:
            self.warn("resume", text)

    def _describe_resume(self, changes: Mapping[str, str]) -> str:
        return describe_resume("the checkpoint's" if self.trainer.ckpt_path else "the last fit's", changes)

    def _plan_is_in_force(self) -> bool:
        return True

    def _changes_after_warmup(self) -> bool:
        return self.plan.main.changes_after_warmup

    def close(self, has_failed: bool) -> None:
        self.progress.close()
        self.patches.close()

    def state_dict(self) -> dict[str, Any]:
        return self.progress.state_dict() | {"epoch_length": [self._size.reported, self._size.observed]}


_RunT = TypeVar("_RunT", bound=ScheduleRun)
_PreviewT = TypeVar("_PreviewT")


class ScheduleCallback(BaseCallback[_RunT], Generic[_RunT, _PreviewT]):
    """Passes Lightning's hooks on to a `ScheduleRun`, and keeps the run's state between fits."""

    optimizer_idx: OptimizerIndex
    _settings: Settings
    _state: dict[str, Any]  # the next fit continues from this state
    _last_values: dict[str, Any]
    _early_ticks: int  # calls of `step()` before training has started
    _trainer: "weakref.ref[Trainer] | None" = None  # the Trainer of the last fit
    _finished_run: "weakref.ref[_RunT] | None"  # the Trainer's context keeps the run alive

    @abstractmethod
    def _check_state(self, state: Mapping[str, Any]) -> None: ...

    @abstractmethod
    def _preview(self, simulation: Simulation) -> _PreviewT: ...

    @override
    def _reset(self) -> None:
        self._state, self._last_values, self._early_ticks, self._finished_run = {}, {}, 0, None

    @property
    def interval(self) -> str:
        """What a tick is: "step", "batch", "epoch" or "manual"."""
        return self._settings.timing.interval

    @property
    def _selector(self) -> GroupSelector:
        return self._settings.selector

    def _latest_run(self) -> _RunT | None:
        return self._run or (self._finished_run() if self._finished_run else None)

    def _values(self) -> dict[str, Any]:
        return self._run.last_values() if self._run else self._last_values

    def step(self) -> None:
        """Make one tick of the `"manual"` clock."""
        run = self._latest_run()
        if not (self._stage or (self._trainer and self._trainer())):
            raise RuntimeError(
                "No Trainer runs this callback, so it has no optimizer to move. Under Fabric or in a loop of your own,"
                " use `lightning_lrsched.make_scheduler(optimizer, ...)`. Under a Trainer, `step()` is for"
                " `interval='manual'`, once `fit` has been called."
            )
        if "manual" not in (self.interval, (self._settings.momentum_timing or self._settings.timing).interval):
            raise RuntimeError(f"This callback ticks by itself, once per {self.interval}. Pass `interval='manual'`.")
        if run is None:
            self._early_ticks += 1
            return
        run.step()
        if self._run is None:
            self._state, self._last_values = run.state_dict(), run.last_values()

    def preview(
        self,
        steps: int | None = None,
        *,
        epochs: int | None = None,
        batches_per_epoch: int | None = None,
        accumulate_grad_batches: int = 1,
        points: int = DEFAULT_POINTS,
        max_time: str | None = None,
        batch_size: float | None = None,
        tokens_per_batch: float | None = None,
        seconds_per_batch: float | None = None,
    ) -> _PreviewT:
        """Return the values that a run of this size would use. No Trainer is needed. The base rate is `lr`, or else 1.

        >>> from lightning_lrsched import LRScheduleCallback, ValueScheduleCallback
        >>> LRScheduleCallback("linear", interval="epoch").preview(epochs=2, batches_per_epoch=2)
        steps   lr
            0    1
            1    1
            2  0.5
            3  0.5
        >>> ValueScheduleCallback("beta", 1.0, warmup="64 samples").preview(3, batch_size=32).values
        [0.0, 0.5, 1.0]

        Args:
            steps: The run's `max_steps`.
            epochs: The run's `max_epochs`.
            batches_per_epoch: The length of the loader.
            accumulate_grad_batches: The batches in one update.
            points: The most updates to list. A longer run is sampled evenly, with a warning unless this is given.
            max_time: The run's `max_time`, where it has no other limit.
            batch_size: The samples in a batch, on all ranks together, for a schedule in samples.
            tokens_per_batch: The tokens in a batch, on all ranks together, for a schedule in tokens.
            seconds_per_batch: The time that a batch takes, for a schedule in time.
        """
        check_sizes(locals())
        return self._preview(simulate_preview(self._settings, locals()))

    @override
    def state_dict(self) -> dict[str, Any]:
        run = self._latest_run()
        return run.state_dict() if run else dict(self._state)

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._check_state(state_dict)
        if self._stage is None:  # the user has loaded it, for whichever Trainer comes next
            self._reset()
            self._trainer_id = None
        if self._stage in (None, "fit"):  # `test` and `validate` load a checkpoint too, but do not train from it
            self._state = state_dict

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"last_values": self._values()}

    @override
    def _load_pickled_state(self, state: Mapping[str, Any]) -> None:
        super()._load_pickled_state(state)
        self._last_values = state["last_values"]

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit":  # before the module builds its optimizer again, or a checkpoint is loaded into it
            self._state, self._finished_run = self.state_dict(), None
            self._trainer = weakref.ref(trainer)
            get_context(trainer).finished_runs.pop(self._id, None)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._state, ticks, self._early_ticks = {}, self._early_ticks, 0
        for _ in range(ticks):
            self.step()

    def _saved_state(self) -> dict[str, Any] | None:
        """Return the state to continue from. There is none when Lightning's Tuner starts the same fit over."""
        return None if self._finished_run else self._state or None

    @override
    def _keep_state(self, trainer: Trainer, run: _RunT) -> None:
        self._state, self._last_values, self._finished_run = run.state_dict(), run.last_values(), weakref.ref(run)
        get_context(trainer).finished_runs[self._id] = run

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run:
            self._run.on_epoch_start()

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._run:
            self._run.on_batch_start(batch)

    @override
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._run:
            self._run.on_before_backward()

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self._run:
            self._run.on_before_optimizer_step(optimizer)

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._run:
            self._run.on_batch_end(batch)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run:
            self._run.on_epoch_end()
