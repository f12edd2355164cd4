"""`ValueScheduleCallback`, and its run through one fit."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_lrsched._arguments import Count, as_float, check_sizes, to_builtin
from lightning_lrsched._lightning.callback import scheduled_stop
from lightning_lrsched._lightning.imports import LightningModule, Trainer
from lightning_lrsched._lightning.run_length import ran_out_of_time
from lightning_lrsched._lightning.trainer import find_callbacks, get_optimizers
from lightning_lrsched._optim.selector import GroupSelector, OptimizerIndexLike, as_optimizer_idx
from lightning_lrsched._reporting import WarnOnce
from lightning_lrsched.lr_schedule.base import Interval, ScheduleCallback, ScheduleRun
from lightning_lrsched.lr_schedule.checks import check_curve, check_plan, require_same_plan
from lightning_lrsched.lr_schedule.diagnostics import (
    check_warmup_ended,
    is_far_from_end,
    warn_of_overwrite,
    warn_of_stuck_clock,
    warn_of_time_limit,
)
from lightning_lrsched.lr_schedule.plan import Plan, describe_changes
from lightning_lrsched.lr_schedule.preview import Simulation, ValuePreview
from lightning_lrsched.lr_schedule.report import report_value_plan
from lightning_lrsched.lr_schedule.settings import Settings, as_token_counter, read_timing
from lightning_lrsched.lr_schedule.state import VALUE_STATE_VERSION, check_value_state
from lightning_lrsched.schedules.base import Schedule
from lightning_lrsched.schedules.clocks import BatchSizes, RunSize
from lightning_lrsched.schedules.durations import DurationLike, parse_duration
from lightning_lrsched.schedules.names import as_schedule
from lightning_lrsched.schedules.shapes import Constant, Function, SignedFunction
from lightning_lrsched.value_schedule.target import Target, key_in_groups, read_target

_MIN_LEVELS = 16  # the distinct values that a tensor's dtype should have within the curve's range
# The argument of `LRScheduleCallback` that writes each of these keys.
_SCHEDULE_ARGUMENTS = {"momentum": "momentum", "betas.0": "momentum", "weight_decay": "weight_decay"}


class ValueScheduleRun(ScheduleRun):
    """Writes the value after each tick, and so before the batch that uses it."""

    def __init__(self, trainer: Trainer, settings: Settings, saved: Mapping[str, Any] | None, path: str) -> None:
        self._path = path
        super().__init__(trainer, settings, saved, warning_prefix=f"`{path}`: ")
        index = min(self.optimizers) if self._target.is_in_groups else 0
        self._log_name = f"{self.selector.log_prefix('value_schedule', index)}/{path}"

    @override
    def _start(self, run: RunSize, saved: Mapping[str, Any] | None) -> None:
        counts = self.progress.counts
        self._target = Target(self._path, self.trainer.lightning_module, list(self.optimizers.values()))
        plan = Plan.for_resume(self.settings, run, counts, saved) if saved else Plan(self.settings, run)
        if saved:
            self._resume_changes = describe_changes(saved["plan"], plan.data)
            plan.restore_position(run, counts, saved, is_changed=bool(self._resume_changes))
        self.plans = [plan]
        self.progress.measure_for(plan, hint="")
        check_plan(self.trainer, self.warn, plan)
        low, high = plan.main.bounds()
        for dtype in {value.dtype for value in self._target.read() if isinstance(value, Tensor)}:
            if 0 < high - low < _MIN_LEVELS * torch.finfo(dtype).eps * max(abs(low), abs(high)):
                text = f"A tensor of {dtype} holds only a few values between {low:g} and {high:g}. Keep it as a float."
                self.warn("precision", text)
        require_same_plan(self.trainer, plan, {"target": self._path})
        self._update()

    @override
    def _update(self) -> None:
        if (found := self._target.find_overwrite()) is not None:
            what = f"Something else has set it to {found:.6g}, where the schedule had {self._main_value():.6g}."
            warn_of_overwrite(self.warn, what, "the callback")
        self.plan.move_to(self.progress.read())
        self._target.write(self.plan.main.factor())

    @override
    def on_lr_change(self) -> None:
        self._target.write(self.plan.main.factor())  # a rollback may have restored an earlier value

    @override
    def _switch_optimizer(self, index: int) -> None:
        self._target = Target(self._path, self.trainer.lightning_module, list(self.optimizers.values()))
        self._target.write(self.plan.main.factor())

    @override
    def _on_new_groups(self) -> None:
        if self._target.is_in_groups:
            self._needs_update, self._target.last = True, None  # a new group's value is not an overwrite

    @override
    def on_train_end(self) -> None:
        main, counts = self.plan.main, self.progress.read()
        if counts["batch"] == self.first_batch or not main.changes:
            return
        if ran_out_of_time(self.trainer):
            if not main.warmup_is_over or is_far_from_end(main):
                warn_of_time_limit(self.warn, f"{self._main_value():.3g}")
        elif not self.trainer.should_stop and not main.ticks and not main.warmup_position:
            warn_of_stuck_clock(self.warn, main, counts)
        elif not self.trainer.should_stop:
            check_warmup_ended(self.warn, main)

    @override
    def _print_plan(self, per_batch: BatchSizes) -> None:
        name, attributes = self._path.removeprefix("hparams."), vars(self.trainer.lightning_module)
        note = f"; the module's attribute `{name}` stays as it is" if name != self._path and name in attributes else ""
        report_value_plan(self.trainer, self._log_name, self.plan, per_batch, note)

    @override
    def _main_value(self) -> float:
        return self._target.last or 0.0

    @override
    def _values_to_log(self, optimizer: Optimizer | None) -> dict[str, float]:
        return {self._log_name: self._main_value()}

    @override
    def last_values(self) -> dict[str, Any]:
        return {"value": self._target.last}

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"version": VALUE_STATE_VERSION, **super().state_dict(), **self.plan.state_dict()}


class ValueScheduleCallback(ScheduleCallback[ValueScheduleRun, ValuePreview]):
    """Move any number of the module or the optimizer, on the curves and clocks of `LRScheduleCallback`.

    The curve's values are absolute, and are written before the batch that uses them.

    >>> from lightning_lrsched.schedules import Linear
    >>> callback = ValueScheduleCallback("kl_weight", Linear(0, 1), total="50%")
    >>> callback.preview(4).values
    [0.0, 0.5, 1.0, 1.0]

    Args:
        target: A dotted path from the module, such as kl_weight, loss.temperature or hparams.beta, or optimizer.<key>
            for a key of the optimizer's groups. A tensor is filled in place.
        schedule: A curve from `lightning_lrsched.schedules`, its name, a function of the progress, or a number.
        warmup: How long the value rises from 0 before the curve starts.
        total: The length of warmup and curve together. By default the whole run.
        interval: What a tick is: an update (step), a batch, an epoch, or a call of `step()` (manual).
        frequency: The value moves on every n-th tick.
        optimizer_idx: The optimizer whose updates are counted and whose groups are meant: an index, a list, or all.
        count_tokens: A function from a batch to its number of tokens, or its import path. By default the
            function of the Trainer's other schedules.
    """

    target: str

    def __init__(
        self,
        target: str,
        schedule: Schedule | float | str | Callable[[float], float],
        *,
        warmup: DurationLike = 0,
        total: DurationLike | None = None,
        interval: Interval = "step",
        frequency: Count = 1,
        optimizer_idx: OptimizerIndexLike = 0,
        count_tokens: str | Callable[[Any], int] | None = None,
    ) -> None:
        check_sizes(locals())
        self.optimizer_idx = optimizer_idx = as_optimizer_idx("optimizer_idx", optimizer_idx)
        self._set_arguments(locals())
        self.target = read_target(target)
        self._count_tokens = as_token_counter("count_tokens", count_tokens)
        curve, timing = _read_curve(schedule), read_timing(self._arguments)
        self._settings = Settings(curve, timing, GroupSelector(optimizer_idx), self._count_tokens)
        self._reset()

    @property
    def last_value(self) -> float | None:
        """The value for the next batch, or None before training starts."""
        return self._values().get("value")

    @override
    def _preview(self, simulation: Simulation) -> ValuePreview:
        check_curve(WarnOnce(), self._settings.schedule, None)
        return simulation.values()

    @cached_property  # Lightning asks for it on every hook
    @override
    def state_key(self) -> str:
        of_groups = {"optimizer_idx": self.optimizer_idx} if key_in_groups(self.target) else {}
        return self._generate_state_key(target=self.target, **of_groups)

    @override
    def _check_state(self, state: Mapping[str, Any]) -> None:
        check_value_state(state)

    @override
    def _start_run(self, trainer: Trainer) -> ValueScheduleRun:
        self._require_no_other_writer(trainer)
        return ValueScheduleRun(trainer, self._settings_for(trainer), self._saved_state(), self.target)

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Under `validate`, `test` and `predict`, give the module the value that it had at the checkpoint."""
        super().on_load_checkpoint(trainer, pl_module, checkpoint)
        state = checkpoint.get("callbacks", {}).get(self.state_key)
        if state and self._stage != "fit" and key_in_groups(self.target) is None:
            check_value_state(state)
            run = RunSize(**state["expected"])
            counts = state["counts"] | {"step": state["updates"], "manual": state["manual_ticks"]}
            plan = Plan.for_resume(self._settings_for(trainer), run, counts, state)
            plan.restore_position(run, counts, state, is_changed=False)
            Target(self.target, pl_module, []).write(plan.main.factor())
            self._last_values = {"value": plan.main.factor()}

    def _settings_for(self, trainer: Trainer) -> Settings:
        """Return the settings. If a schedule stops the run at its `total`, that total counts as the run's length."""
        settings, own = self._settings, parse_duration(self._settings.timing.total or "100%")
        if own.unit == "share" and (stop := scheduled_stop(trainer)):
            total = str(stop._replace(amount=stop.amount * own.amount))
            return replace(settings, timing=replace(settings.timing, total=total))
        return settings

    def _require_no_other_writer(self, trainer: Trainer) -> None:
        key, optimizers = key_in_groups(self.target), get_optimizers(trainer)
        argument = _SCHEDULE_ARGUMENTS.get(key or "")
        for other in find_callbacks(trainer, ScheduleCallback):  # type: ignore[type-abstract]
            shares_optimizer = self._selector.find(optimizers).keys() & other._selector.find(optimizers).keys()
            has_same_target = other is not self and getattr(other, "target", None) == self.target
            if has_same_target and (shares_optimizer or key is None):
                raise ValueError(f"Two callbacks would write {self.target!r}. Keep one, with a `Chain` of both curves.")
            if argument and getattr(other._settings, argument) and shares_optimizer:
                raise ValueError(
                    f"Both `ValueScheduleCallback` and `LRScheduleCallback({argument}=...)` would write"
                    f" {self.target!r}. Keep one of them."
                )


def _read_curve(schedule: Any) -> Schedule:
    is_a_number = isinstance(to_builtin(schedule), Real) or (
        isinstance(schedule, str) and schedule.strip()[:1].isdigit()
    )
    if is_a_number and str(schedule).strip().lower() != "1cycle":
        return Constant(as_float("schedule", schedule))
    curve = as_schedule(schedule)
    if curve._depends_on_base:
        raise ValueError(
            "`ExponentialGrowth` is for a rate. For another value, write `Exponential(start=..., end=...)`."
        )
    return SignedFunction(curve.function) if isinstance(curve, Function) else curve
