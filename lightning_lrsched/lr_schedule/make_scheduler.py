"""Run the callback's curves as a torch scheduler, for loops without a Lightning Trainer."""

import warnings
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from typing_extensions import override

from lightning_lrsched._arguments import as_int, check_fields, check_sizes, check_version, optional
from lightning_lrsched._optim.base_lr import base_lrs, our_base_lrs, with_lr_scales
from lightning_lrsched._optim.carryover import clear_copied_keys, restore_originals
from lightning_lrsched._optim.groups import (
    BASE,
    LR,
    MOMENTUM,
    WEIGHT_DECAY,
    Group,
    find_overwrite,
    require_momentum,
    scale_weight_decays,
    unshare_lr_tensors,
)
from lightning_lrsched._optim.schedulers import OwnScheduler
from lightning_lrsched._optim.selector import require_lr
from lightning_lrsched._reporting import WarnOnce
from lightning_lrsched.lr_schedule.checks import (
    check_absolute_lrs,
    check_curve,
    check_frequency,
    check_optimizer,
    check_shares,
)
from lightning_lrsched.lr_schedule.controller import LRController
from lightning_lrsched.lr_schedule.plan import Plan, describe_changes, describe_resume
from lightning_lrsched.lr_schedule.settings import Settings, read_settings
from lightning_lrsched.schedules.base import Schedule, Span
from lightning_lrsched.schedules.clocks import Clock, RunSize, UnknownLengthError
from lightning_lrsched.schedules.durations import DurationLike, as_positive_duration, parse_duration

_STATE_VERSION = 1
_WATCHED_UPDATES = 20
# A shorter streak of wrong counts is normal: a gradient scaler skips updates, and a subclass may run the hooks twice.
_STREAK = 3


def make_scheduler(
    optimizer: Optimizer,
    schedule: Schedule | str | Callable[[float], float] = "cosine",
    *,
    total: DurationLike | None,
    warmup: DurationLike = 0,
    end: float | str | None = None,
    lr: float | None = None,
    steps_per_epoch: int | None = None,
    frequency: int = 1,
    momentum: float | tuple[float, float] | Schedule | str | None = None,
    weight_decay: Schedule | str | None = None,
    warmup_start: float | str = 0.0,
    warmup_shape: str = "linear",
    momentum_total: DurationLike | None = None,
    end_lr: float | None = None,
    warmup_start_lr: float | None = None,
) -> LRScheduler:
    """Return a torch scheduler with the values of `LRScheduleCallback`. Call its `step()` after each update.

    The arguments that are not listed here mean what they do in the callback.

    >>> import torch
    >>> optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    >>> scheduler = make_scheduler(optimizer, "linear", total=4, warmup="50%")
    >>> for _ in range(4):
    ...     print(scheduler.get_last_lr())
    ...     optimizer.step()
    ...     scheduler.step()
    [0.0]
    [0.05]
    [0.1]
    [0.05]

    Args:
        optimizer: The optimizer to schedule. Its rates are the bases, unless `lr` is given.
        total: The updates of warmup and curve together. None for a curve without an end, such as inverse_sqrt.
        steps_per_epoch: The updates in an epoch, for durations in epochs and for cosine_restarts.
    """
    check_sizes(locals())
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"`make_scheduler` takes the optimizer first, got {optimizer!r}.")
    settings = read_settings(locals() | {"total": None})  # the total is the length of the run
    per_epoch = optional(as_int)("steps_per_epoch", steps_per_epoch)
    if total is not None and parse_duration(as_positive_duration("total", total)).unit == "share":
        raise ValueError(f"`total={total!r}` is a share of an unknown run. Write the updates, such as `total=1000`.")
    if total is not None and (clock := parse_duration(total).measured_clock):
        raise _cannot_count_error({clock})
    try:
        run = RunSize(per_epoch, max_steps=None if total is None else Span(None, run=RunSize(per_epoch)).count(total))
        plan = Plan(settings, run)
        for timeline in plan.timelines.values():
            timeline.check()
    except UnknownLengthError as error:  # its own message speaks of a Trainer
        missing = [name for name, size in (("total", total), ("steps_per_epoch", per_epoch)) if size is None]
        other = f", or write {error.other_curve}" if error.other_curve else ""
        raise ValueError(
            f"This schedule depends on the length of the run or of an epoch. Pass `{'=` or `'.join(missing)}=`{other}."
        ) from error
    if plan.measured_clocks:
        raise _cannot_count_error(plan.measured_clocks)
    return _Scheduler(optimizer, settings, run)


def _cannot_count_error(clocks: set[Clock]) -> ValueError:
    return ValueError(
        f"A scheduler sees no batches, so it cannot count {' or '.join(sorted(clock.plural for clock in clocks))}."
        " Write the durations in steps, or use `LRScheduleCallback`."
    )


class _Scheduler(OwnScheduler):
    """Runs a controller on a dummy optimizer and copies its values, so that `base_lrs` can work as in torch."""

    _controller: LRController | None = None

    def __init__(self, optimizer: Optimizer, settings: Settings, run: RunSize) -> None:
        self._settings, self._run, self._warn = settings, run, WarnOnce()
        self.cycle_momentum = settings.momentum is not None  # as torch's schedulers call it
        groups = require_lr(optimizer).param_groups
        if self.cycle_momentum:
            require_momentum(optimizer)
        was_scheduled = any(LR.original_key in group or BASE in group for group in groups)
        restore_originals(optimizer)
        for group in groups if was_scheduled else ():
            group["initial_lr"] = float(group["lr"])
        self._originals = base_lrs(optimizer)
        if (bases := with_lr_scales(optimizer, self._originals)) != self._originals:
            unshare_lr_tensors(optimizer)
        if settings.lr is not None:
            bases = [base / max(bases) * settings.lr if any(bases) else settings.lr for base in bases]
        super().__init__(optimizer)
        self.base_lrs = list(bases)
        self._last_lr = self.get_lr()
        controller = self._move_controller(bases)
        self._plan_data = controller.plan.data
        check_optimizer(self._warn, controller, optimizer)
        check_frequency(self._warn, controller, run.max_steps)
        check_shares(self._warn, controller, optimizer)
        check_absolute_lrs(self._warn, controller)
        check_curve(self._warn, settings.schedule, max(bases))
        self._step_check = _StepCheck(self)

    @override
    def _on_replace(self) -> None:
        self._step_check.close()

    @override
    def _on_rescale(self) -> None:
        """Write the rates anew, since `end_lr` and `warmup_start_lr` must not follow the bases."""
        has_absolute_lrs = self._settings.end_lr or self._settings.warmup_start_lr
        # Other rates in the groups mean that another scheduler is in charge of them.
        if has_absolute_lrs and self._last_lr == LR.read(self.optimizer):
            self._last_lr = self.get_lr()

    def _move_controller(self, bases: list[float]) -> LRController:
        controller, step = self._controller, max(self.last_epoch, 0)
        if controller is None or our_base_lrs(controller.optimizer) != bases or controller.plan.main.ticks > step:
            controller = self._controller = LRController.on_dummy_optimizer(Plan(self._settings, self._run), bases)
        controller.move_to(controller.plan.counts_after(step, {}))
        controller.write()
        return controller

    @override
    def step(self, epoch: int | None = None) -> None:
        optimizer, total = self.optimizer, self._run.max_steps
        clear_copied_keys(optimizer, len(self.base_lrs))
        has_tensors = any(isinstance(group["lr"], Tensor) for group in optimizer.param_groups)
        if self._step_count > 1 and epoch is None and not has_tensors and (found := find_overwrite(optimizer)):
            text = f"{found} The scheduler overwrites it at each step. Remove the other writer."
            self._warn("overwrite", text, on_any_rank=True)
        super().step(epoch)
        if self._step_count > 1:  # only now, because a `SequentialLR` builds all its phases first
            for group, lr in zip(optimizer.param_groups, self._originals, strict=False):
                group.setdefault(LR.original_key, lr)
            LR.track(optimizer)
            self._step_check.on_scheduler_step()
        if total and self.last_epoch == total + max(total // 3, 2) and not any(self._last_lr):
            self._warn(
                "past the end",
                f"The scheduler has been stepped {self.last_epoch} times, and its rate has been 0 since `total`, which"
                f" is {total}. Step it once for each update, and make `total` the number of updates.",
            )

    @override
    def get_lr(self) -> list[float | Tensor]:
        """Return the rates at `last_epoch`. This also writes them, with the momentum and the weight decay."""
        optimizer, bases = self.optimizer, list(map(float, self.base_lrs))
        if len(optimizer.param_groups) > len(bases):
            present = base_lrs(optimizer)
            bases += [base * bases[0] / present[0] if present[0] else base for base in present[len(bases) :]]
        self.base_lrs, dummy = list(bases), self._move_controller(bases).optimizer
        LR.write(optimizer, LR.read(dummy))
        if self.cycle_momentum:
            MOMENTUM.track(optimizer)
            MOMENTUM.write(optimizer, MOMENTUM.read(dummy))
        if self._settings.weight_decay is not None:
            WEIGHT_DECAY.track(optimizer)
            scale_weight_decays(optimizer, WEIGHT_DECAY.read(dummy)[0])
        return list(LR.read(dummy))

    @override
    def state_dict(self) -> dict[str, Any]:
        position = {"last_epoch": self.last_epoch, "base_lrs": list(self.base_lrs)}
        return {"version": _STATE_VERSION, **position, "plan": deepcopy(self._plan_data)}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        what = "The state for `make_scheduler`'s scheduler"
        check_version(what, state_dict, _STATE_VERSION)
        check_fields(what, state_dict, {"last_epoch": int, "base_lrs": list, "plan": dict})
        if changes := describe_changes(state_dict["plan"], self._plan_data):
            warnings.warn(describe_resume("the saved one", changes), stacklevel=1)
        if "lr" not in changes or self._settings.lr is None:
            self.base_lrs = state_dict["base_lrs"][: len(self.optimizer.param_groups)]
        self.last_epoch = state_dict["last_epoch"]
        self._step_count = self.last_epoch + 1
        self._last_lr = self.get_lr()


class _StepCheck:
    """Counts a scheduler's steps between its optimizer's first updates, and warns unless each has one step."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._is_done = scheduler, False
        self._steps: list[int] = []  # the number of scheduler steps after each update
        optimizer = getattr(scheduler.optimizer, "optimizer", scheduler.optimizer)  # Accelerate and Fabric wrap it
        hooks = getattr(optimizer, "_optimizer_step_post_hooks", None)
        for hook in list((hooks or {}).values()):
            if isinstance(earlier := getattr(hook, "__self__", None), _StepCheck):
                earlier.close()  # the new scheduler may replace the earlier scheduler
        self._hook = None if hooks is None else optimizer.register_step_post_hook(self._on_update)

    def on_scheduler_step(self) -> None:
        if self._steps:
            self._steps[-1] += 1
        if self._is_done:
            self.close()  # the hook cannot remove itself while torch iterates over the hooks

    def close(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _on_update(self, optimizer: Optimizer, *_: Any) -> None:
        if self._is_done or not self._expects_a_step(optimizer.param_groups):
            return
        # Another rate means that another scheduler has taken over.
        if len(self._steps) == _WATCHED_UPDATES or LR.find_difference(optimizer, self._scheduler.get_last_lr()):
            self._is_done = True
            return
        latest = self._steps[-_STREAK:]
        self._steps.append(0)
        if len(latest) == _STREAK and not any(self._steps):
            self._warn(
                f"The optimizer has made {_STREAK + 1} updates without a step of the scheduler, whose `total` counts"
                " updates. In `configure_optimizers`, return it as `{'scheduler': scheduler, 'interval': 'step'}`."
                " Elsewhere, call its `step()` after each update."
            )
        elif len(latest) == _STREAK and min(latest) > 1:
            self._warn(
                f"The scheduler is stepped {min(latest)} times for each update, but its `total` counts updates, so the"
                " curve will end early. Leave it out of `accelerator.prepare`, which steps it once for each process,"
                " and call its `step()` once after each update."
            )

    def _expects_a_step(self, groups: list[Group]) -> bool:
        """Return False for a scheduler that a range test has silenced, and for a phase that has not begun."""
        scheduler = self._scheduler
        # DeepSpeed steps the optimizer once for each group, with the others taken out or emptied.
        is_whole = len(groups) >= len(scheduler.base_lrs) and all(group["params"] for group in groups)
        return is_whole and scheduler.last_epoch >= 0 and "step" not in vars(scheduler)

    def _warn(self, text: str) -> None:
        self._is_done = True
        warnings.warn(text, stacklevel=1)
