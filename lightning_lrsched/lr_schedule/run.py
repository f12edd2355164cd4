"""Schedule the learning rate through one fit, with a controller for each optimizer."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from torch.optim import Optimizer
from typing_extensions import override

from lightning_lrsched._lightning.imports import BackboneFinetuning, BaseFinetuning, StochasticWeightAveraging, Trainer
from lightning_lrsched._lightning.run_length import batches_done, get_run_size
from lightning_lrsched._lightning.trainer import find_callbacks, get_optimizers
from lightning_lrsched._optim.base_lr import (
    original_base_lrs,
    our_base_lrs,
    schedule_new_groups,
    set_base_lrs,
    with_lr_scales,
)
from lightning_lrsched._optim.carryover import clear_copied_keys, restore_originals
from lightning_lrsched._optim.groups import LR, MOMENTUM, find_overwrite, select_groups
from lightning_lrsched._optim.selector import require_lr
from lightning_lrsched.lr_schedule.base import ScheduleRun
from lightning_lrsched.lr_schedule.checks import (
    check_absolute_lrs,
    check_configured_lr,
    check_optimizer,
    require_same_plan,
)
from lightning_lrsched.lr_schedule.controller import LRController, resume_controller
from lightning_lrsched.lr_schedule.cooldown import SWA_WARNING, CooldownManager, CooldownRequest
from lightning_lrsched.lr_schedule.diagnostics import LRDiagnostics, check_new_groups, warn_of_overwrite
from lightning_lrsched.lr_schedule.plan import ZERO_COUNTS, Plan
from lightning_lrsched.lr_schedule.plateau import BestWeights, MetricReader
from lightning_lrsched.lr_schedule.preview import usage_at
from lightning_lrsched.lr_schedule.progress import epoch_has_finished
from lightning_lrsched.lr_schedule.replace_scheduler import replace_schedulers
from lightning_lrsched.lr_schedule.report import lr_scalars, report_lr_plan
from lightning_lrsched.lr_schedule.settings import Settings
from lightning_lrsched.lr_schedule.state import STATE_VERSION, upgrade_version_1
from lightning_lrsched.schedules.clocks import MANUAL, BatchSizes, RunSize

_LOG_STEM = "lr_schedule"
_OVERWRITE_ADVICE = "give its rule to `LRScheduleCallback` as `schedule=` or `lr_scheduler=`"


class LRScheduleRun(ScheduleRun):
    """Moves one `LRController` for each optimizer. All get the same counts, so their rates keep their ratio.

    Args:
        configured_lrs: The largest base rate of each optimizer as the module built it, before a checkpoint was loaded.
    """

    _restart_hint = " Pass `restart=True` to start the new curve from its beginning."

    def __init__(
        self, trainer: Trainer, settings: Settings, saved: Mapping[str, Any] | None, configured_lrs: Mapping[int, float]
    ) -> None:
        self._configured_lrs, self._optimizer_count = configured_lrs, len(trainer.optimizers)
        self._swa_start = min(
            (swa.swa_start for swa in find_callbacks(trainer, StochasticWeightAveraging)), default=None
        )
        self.controllers: dict[int, LRController] = {}
        self.metric: MetricReader | None = None
        self._best: BestWeights | None = None
        first_index = min(settings.selector.resolve(get_optimizers(trainer)))
        self._prefix = settings.selector.log_prefix(_LOG_STEM, first_index)
        if saved and saved["version"] == 1:
            saved = upgrade_version_1(saved, get_run_size(trainer), first_index)
        super().__init__(trainer, settings, saved)

    @property
    def controller(self) -> LRController:
        """The controller of the first optimizer."""
        return next(iter(self.controllers.values()))

    @property
    @override
    def is_active(self) -> bool:
        return self._swa_start is None or self.trainer.current_epoch < self._swa_start

    @override
    def _start(self, run: RunSize, saved: Mapping[str, Any] | None) -> None:
        trainer, settings, counts = self.trainer, self.settings, self.progress.counts
        self._start_controllers(run, saved)
        self.plans = [controller.plan for controller in self.controllers.values()]
        self.progress.measure_for(self.plan, self._restart_hint)
        self.cooldowns = CooldownManager(self, self.controllers, self._prefix, saved["request"] if saved else None)
        if self.controller.cooldown is not None and "curve" in self._resume_changes:
            self.warn(
                "resume",
                "The schedule has another curve than before, but the run's cooldown still decides the rate. Pass"
                " `restart=True` to leave the cooldown and start the new curve.",
            )
        self._diagnostics = LRDiagnostics(trainer, self.warn, counts)
        self._diagnostics.check_start(list(self.controllers.values()))
        for controller in self.controllers.values():
            controller.move_to(counts)
        if self.controller.needs_metric:
            self.metric = MetricReader.for_controller(self.controller, saved["watch"] if saved else None)
        if settings.plateau is not None and settings.plateau.restore_best:
            best_at = saved.get("best_at") if saved and self.controller.plateau.best is not None else None
            self._best = BestWeights(trainer, settings.plateau, self.warn, best_at)
        for each in self.controllers.values():
            data = {"curve": each.plan_data()["curve"], "bases": our_base_lrs(each.optimizer)}
            require_same_plan(trainer, each.plan, data, each.base_lr, watches_metric=self.metric is not None)
        # A finetuning callback takes its rates from the optimizer's, and must not find the 0 of a warmup there.
        self._needs_update = bool(find_callbacks(trainer, BaseFinetuning)) and self.first_batch == 0
        if not self._needs_update and self.is_active:
            self._write()

    def _scheduled_groups(self, index: int) -> Optimizer:
        return select_groups(require_lr(self.optimizers[index]), self.selector.groups)

    def _start_controllers(self, run: RunSize, saved: Mapping[str, Any] | None) -> None:
        """Build a controller for each optimizer, from the saved state if there is one."""
        counts, is_restored = self.progress.counts, self.trainer.ckpt_path is not None
        states = {state["index"]: state for state in (saved, *saved["others"])} if saved else {}
        optimizers = {index: self._scheduled_groups(index) for index in self.optimizers}
        for index, optimizer in optimizers.items():
            replace_schedulers(self, optimizer, is_restored, has_saved_bases=index in states)
            if index not in states and not is_restored:
                restore_originals(optimizer)
                # An earlier scheduler may have left the rate at 0. The base is then its `initial_lr`.
                set_base_lrs(
                    optimizer, [float(each["lr"] or each.get("initial_lr", 0)) for each in optimizer.param_groups]
                )
        for index, share in self._optimizer_shares(optimizers, states).items():
            optimizer, state = optimizers[index], states.get(index)
            settings = replace(self.settings, lr=self.settings.lr and self.settings.lr * share, optimizer_share=share)
            if state and is_restored:
                if self.is_active and (found := find_overwrite(optimizer)):
                    warn_of_overwrite(self.warn, str(found), _OVERWRITE_ADVICE)
                if index in self._configured_lrs:
                    check_configured_lr(
                        self.trainer, self.warn, settings, optimizer, self._configured_lrs[index], state
                    )
            if saved:
                state = state or _state_for_added_optimizer(saved, settings.lr)
                self.controllers[index], changes = resume_controller(
                    settings, optimizer, run, counts, state, is_restored
                )
                self._resume_changes = changes | self._resume_changes
            else:
                plan = Plan(settings, run, dict(counts) if settings.restart else ZERO_COUNTS)
                self.controllers[index] = LRController(plan, optimizer)

    def _optimizer_shares(self, optimizers: Mapping[int, Optimizer], states: Mapping[int, Any]) -> dict[int, float]:
        """Return each optimizer's largest base rate, divided by the largest of all. `lr=` keeps these ratios."""
        is_overridden = any(state["lr_is_in_force"] for state in states.values())
        if states.keys() == optimizers.keys() and (self.trainer.ckpt_path or not is_overridden):
            return {index: states[index]["share"] for index in optimizers}
        lrs = {index: max(with_lr_scales(each, original_base_lrs(each))) for index, each in optimizers.items()}
        return {index: lr / max(lrs.values()) if max(lrs.values()) else 1.0 for index, lr in lrs.items()}

    @override
    def _update(self) -> None:
        if self._swa_start is not None and not self.is_active:
            return
        counts = self.progress.read()
        for controller in self.controllers.values():
            self._check_groups(controller)
            controller.move_to(counts)
        while self.metric is not None and self.metric.readings:
            value = self.metric.readings.pop(0)
            for controller in self.controllers.values():
                controller.step_on_metric(value)
        self._write()
        if self.cooldowns.may_stop and self.cooldowns.is_finished:
            self.trainer.should_stop = True

    def _write(self) -> None:
        if self.cooldowns.request is not None:
            self.cooldowns.start_if_between_updates()
        for controller in self.controllers.values():
            controller.write()
            if controller.highest_lr:
                self._diagnostics.last_update_above_zero = self.progress.counts["step"] + 1

    def _check_groups(self, controller: LRController) -> None:
        """Warn if other code has changed one of our values, and give each new group a base rate."""
        optimizer, old_count = controller.optimizer, controller.group_count
        if has_new_groups := len(optimizer.param_groups) != old_count:
            clear_copied_keys(optimizer, old_count)
        if found := find_overwrite(optimizer):
            warn_of_overwrite(self.warn, str(found), _OVERWRITE_ADVICE)
        if has_new_groups:
            module: Any = self.trainer.lightning_module
            backbone = module.backbone.parameters() if find_callbacks(self.trainer, BackboneFinetuning) else []
            schedule_new_groups(optimizer, set(map(id, backbone)))  # that callback raises the backbone's rate itself
            check_new_groups(self.warn, controller, old_count)
            controller.group_count = len(optimizer.param_groups)

    @override
    def on_lr_change(self) -> None:
        for controller in self.controllers.values() if self.is_active else ():
            self._check_groups(controller)
            controller.default_lr.update()
            controller.write()

    @override
    def _switch_optimizer(self, index: int) -> None:
        optimizer = self._scheduled_groups(index)
        if not optimizer.param_groups:
            groups = list(self.selector.groups or ())
            raise ValueError(f"The optimizer that has replaced ours has none of `groups={groups}`.")
        replace_schedulers(self, optimizer, is_restored=False, has_saved_bases=False)
        controller = self.controllers[index] = self.controllers[index].for_new_optimizer(optimizer)
        check_optimizer(self.warn, controller, optimizer)
        controller.move_to(self.progress.counts)
        self._write()

    def cool_down(self, request: CooldownRequest) -> None:
        """Start the cooldown now, or as soon as the update that is under way has been counted."""
        if self._resume_changes and self.controller.cooldown is None:  # `_refit` is silent once the cooldown has begun
            self.warn("resume", f"{self._describe_resume(self._resume_changes)} The cooldown starts from that curve.")
        if self.cooldowns.add_request(request) and not self._needs_update and self.progress.is_up_to_date:
            self._update()

    @override
    def _plan_is_in_force(self) -> bool:
        return self.controller.cooldown is None

    @override
    def _changes_after_warmup(self) -> bool:
        external = self.controller.external
        return external.moves_with_ticks if external else super()._changes_after_warmup()

    @override
    def on_epoch_start(self) -> None:
        self._read_epoch_metric()
        super().on_epoch_start()
        if self.cooldowns.may_stop and not self.is_active:
            self.warn("cooldown", SWA_WARNING)
        if self.selector.optimizer_idx == "all" and len(self.trainer.optimizers) > self._optimizer_count:
            self.warn(
                "late",
                f"`optimizer_idx='all'` moves the {self._optimizer_count} optimizer(s) that training started with, and"
                " not one that was added since. Return it from `configure_optimizers`.",
            )

    @override
    def on_batch_end(self, batch: Any) -> None:
        super().on_batch_end(batch)
        if self.cooldowns.unconfirmed_call is not None:
            self.cooldowns.confirm_call()
        if self._diagnostics.last_update_above_zero <= self.progress.counts["step"] and self.is_active:
            self._diagnostics.check_zero_lr(self.controller, self.progress.counts)

    def on_validation_end(self) -> None:
        if self.metric is not None:
            self._add_reading(self.metric, self.metric.after_validation(self.trainer))

    @override
    def on_epoch_end(self) -> None:
        if self.metric is not None and epoch_has_finished(self.trainer):
            self.metric.note_epoch_end(self.trainer)
        super().on_epoch_end()

    def _read_epoch_metric(self) -> None:
        """Read the last epoch's metric, which the module logs only after our `on_train_epoch_end`."""
        if (metric := self.metric) is not None and metric.is_due:
            self._add_reading(metric, metric.after_epoch(self.trainer, was_replayed=metric.due_at <= self.first_batch))

    @property
    def _reads_metric_in_step(self) -> bool:
        """Whether an external plateau scheduler gets its metric at each `step()` of the manual clock."""
        return self.settings.timing.clock is MANUAL and self.settings.plateau is None

    def _add_reading(self, metric: MetricReader, value: float | None) -> None:
        if value is not None and self.plan.main.warmup_is_over and not self._reads_metric_in_step:
            metric.readings.append(value)
            if self._best is not None and self.is_active and self.controller.cooldown is None:
                self._best.on_reading(self.controller.plateau, metric.readings, self.controller.highest_lr)
            self._request_update()

    @override
    def step(self) -> None:
        if self.metric and self._reads_metric_in_step and (value := self.metric.read(self.trainer)) is not None:
            self.metric.readings.append(value)
        super().step()

    @override
    def on_train_end(self) -> None:
        self._read_epoch_metric()
        if self.is_active:
            self._diagnostics.check_end(self.controller, self.progress.read())
            self.cooldowns.on_train_end()
            if self.metric and batches_done(self.trainer) > self.first_batch and not self.controller.cooldown:
                self.metric.warn_if_never_read(self.trainer, self.warn)

    @override
    def _print_plan(self, per_batch: BatchSizes) -> None:
        check_absolute_lrs(self.warn, self.controller)  # only now, since a range test may have changed the peak
        report_lr_plan(self.trainer, self._prefix, list(self.controllers.values()), per_batch)

    @override
    def _values_to_log(self, optimizer: Optimizer | None) -> dict[str, float]:
        values: dict[str, float] = {}
        for index, controller in self.controllers.items():
            if optimizer is None or self.optimizers[index] is optimizer:
                values |= lr_scalars(controller, self.selector.log_prefix(_LOG_STEM, index))
        usage = usage_at(self.progress.counts, self.plan.measured_clocks)
        return values | {f"{self._prefix}/{name}": float(amount) for name, amount in usage.items()}

    @override
    def _main_value(self) -> float:
        return self.controller.highest_lr

    @override
    def last_values(self) -> dict[str, Any]:
        optimizers = [controller.optimizer for controller in self.controllers.values()]
        return {kind.key: [value for each in optimizers for value in kind.read(each)] for kind in (LR, MOMENTUM)}

    @override
    def close(self, has_failed: bool) -> None:
        super().close(has_failed)
        if self._best is not None:
            self._best.close()
        for controller in self.controllers.values():
            controller.close()

    @override
    def state_dict(self) -> dict[str, Any]:
        """Return the state, with the first controller's fields at the top level and the rest under "others"."""
        first, *others = (
            controller.state_dict() | {"index": index, "configured_lr": self._configured_lrs.get(index)}
            for index, controller in self.controllers.items()
        )
        request = self.cooldowns.request
        own = {"watch": self.metric and asdict(self.metric), "request": request and list(request), "others": others}
        best = {} if self._best is None else {"best_at": self._best.best_at}
        return {"version": STATE_VERSION, **best, **super().state_dict(), **own, **first}


def _state_for_added_optimizer(saved: Mapping[str, Any], lr: float | None) -> dict[str, Any]:
    """Give an optimizer that a resume has added the first optimizer's place on the curve, but none of its rates."""
    plan = {**saved["plan"], "lr": lr} if lr else saved["plan"]
    cooldown = saved["cooldown"] and {**saved["cooldown"], "falls": saved["cooldown"]["falls"][:1]}
    return {**saved, "plan": plan, "cooldown": cooldown, "lr": None, "wrapped": None, "groups": []}
