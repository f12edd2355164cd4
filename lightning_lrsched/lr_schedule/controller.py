"""Write a plan's learning rate, momentum and weight decay into one optimizer.

The controller knows no Trainer, so `preview` and `make_scheduler` use it too.
"""

import math
import sys
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from itertools import repeat
from typing import Any

import torch
from torch.optim import SGD, Optimizer

from lightning_lrsched._optim.base_lr import (
    DefaultLR,
    base_lrs,
    has_our_bases,
    largest_base_lr,
    our_base_lrs,
    override_base_lr,
    record_peak,
    schedule_new_groups,
    start_scheduling,
)
from lightning_lrsched._optim.carryover import (
    inherit_bases,
    mark_as_set_by_user,
    remember_filled_tensors,
    restore_originals,
    save_bases,
)
from lightning_lrsched._optim.groups import (
    BASE,
    LR,
    MOMENTUM,
    OVERRIDE,
    WEIGHT_DECAY,
    real_optimizer,
    require_momentum,
    scale_weight_decays,
    use_tensors_if_compiled,
)
from lightning_lrsched._optim.schedulers import clear_scheduler_keys
from lightning_lrsched.lr_schedule.external import ExternalSchedulers
from lightning_lrsched.lr_schedule.plan import Plan, describe_changes
from lightning_lrsched.lr_schedule.settings import Settings
from lightning_lrsched.lr_schedule.state import saved_plan_data
from lightning_lrsched.schedules.base import lerp
from lightning_lrsched.schedules.clocks import Counts, RunSize
from lightning_lrsched.schedules.durations import DurationLike
from lightning_lrsched.schedules.plateau import PlateauState, step_plateau


@dataclass
class Cooldown:
    """Lowers the rates in a straight line. It stores shares of the base rates, so it follows a change of the bases.

    Attributes:
        clock: The name of the clock on which the fall takes `ticks`, from the count `start`.
        falls: For each group, the share at which the fall starts and the share at which it ends.
        deadlines: For each other clock that limits the run, its count at the cooldown's start and at the run's end.
            The cooldown speeds up to finish by then.
    """

    duration: DurationLike
    stop: bool
    clock: str
    start: int
    ticks: int
    falls: list[list[float]] = field(default_factory=list)
    progress: float = 0.0
    deadlines: dict[str, list[int]] = field(default_factory=dict)

    def move_to(self, counts: Counts) -> None:
        spans = {**self.deadlines, self.clock: [self.start, self.start + self.ticks]}
        shares = (max(counts[name] - start, 0) / (end - start) for name, (start, end) in spans.items())
        self.progress = min(max(shares), 1.0)

    def share(self, group: int) -> float:
        """Return the group's present share. A group that was added during the fall gets the first group's."""
        top, bottom = self.falls[group if group < len(self.falls) else 0]
        return lerp(top, bottom, self.progress)


class LRController:
    """Sets each group's rate to its base rate, times the curve, times the plateau scale.

    With external schedulers, their output takes the place of the base rate, and the curve is only a warmup.

    Args:
        optimizer: An optimizer, or a `GroupSubset` of one.
        external_state: The saved state of the external schedulers.
        applies_lr: Whether `lr=` sets the base rates. Pass False to keep the bases from a checkpoint.

    Attributes:
        highest_lr: The highest rate of the last write.
    """

    def __init__(
        self, plan: Plan, optimizer: Optimizer, external_state: Mapping[str, Any] | None = None, applies_lr: bool = True
    ) -> None:
        self.plan, self.optimizer, self.settings = plan, optimizer, plan.settings
        self.plateau, self.highest_lr = PlateauState(), 0.0
        self.cooldown: Cooldown | None = None
        self.default_lr = DefaultLR(optimizer, is_overridden=plan.settings.lr is not None)
        self._set_up_groups(external_state, self.settings.lr if applies_lr else None)
        self.group_count = len(optimizer.param_groups)
        # `write` converts `end_lr` and `warmup_start_lr` to shares. Until then, keep both low, so neither is the peak.
        end = sys.float_info.min if self.settings.end_lr else None  # an exponential cannot end at 0
        plan.main.set_shares(end, 0.0 if self.settings.warmup_start_lr else None)
        self._low, self._high = plan.main.bounds()
        self._has_absolute_lrs = (self.settings.end_lr, self.settings.warmup_start_lr) != (None, None)
        self._converted_at_base: float | None = None
        record_peak(optimizer, self._high)
        if self.settings.weight_decay is not None:
            WEIGHT_DECAY.track(optimizer)
        if self.settings.momentum is not None:
            require_momentum(optimizer)
            if self.external is not None and self.external.cycles_momentum:
                raise ValueError(
                    "Both `momentum=` and the wrapped scheduler would write the momentum."
                    " Leave `momentum` out, or build the scheduler with `cycle_momentum=False`."
                )
            MOMENTUM.track(optimizer)
        self.moves_momentum = self.settings.momentum is not None or bool(
            self.external and self.external.cycles_momentum
        )

    def _set_up_groups(self, external_state: Mapping[str, Any] | None, lr: float | None) -> None:
        optimizer, settings = self.optimizer, self.settings
        start_scheduling(optimizer)
        self.default_lr.update()
        schedule_new_groups(optimizer)
        for hyperparameter, curve in ((WEIGHT_DECAY, settings.weight_decay), (MOMENTUM, settings.momentum)):
            if curve is None:
                hyperparameter.untrack(optimizer)
        if lr is not None and external_state is None:
            override_base_lr(optimizer, [], lr)
        self.external: ExternalSchedulers | None = None
        if settings.factories:
            lengths = self.plan.lengths
            self.external = ExternalSchedulers(settings.factories, optimizer, self.default_lr, lengths, external_state)
        else:
            clear_scheduler_keys(optimizer)
        if lr is not None and external_state is not None:
            override_base_lr(optimizer, self.schedulers, lr)
        self.default_lr.update()

    @classmethod
    def on_dummy_optimizer(cls, plan: Plan, bases: Sequence[float]) -> "LRController":
        """Control an optimizer that trains nothing. Its weight decay is 1, and so shows the curve's multiplier."""
        groups = [{"params": [torch.zeros(1)], "lr": base} for base in bases]
        return cls(plan, SGD(groups, lr=bases[0], momentum=0.9, weight_decay=1.0), applies_lr=False)

    @property
    def schedulers(self) -> list[Any]:
        return self.external.schedulers if self.external else []

    @property
    def base_lr(self) -> float:
        return largest_base_lr(self.optimizer)

    @property
    def peak_lr(self) -> float:
        """The highest rate of the curve, before any plateau drop."""
        return self.base_lr * self._high

    @property
    def moves_with_ticks(self) -> bool:
        return self.plan.main.changes or (self.external is not None and self.external.moves_with_ticks)

    @property
    def needs_metric(self) -> bool:
        return self.settings.plateau is not None or (self.external is not None and self.external.needs_metric)

    def move_to(self, counts: Counts) -> None:
        """Move the curves to these counts. The new values reach the optimizer in `write`."""
        for timeline in self.plan.timelines.values():
            timeline.move_to(counts)
        if self.cooldown is not None:
            self.cooldown.move_to(counts)
        elif self.external is not None:
            self.external.step_to(self.external_steps())

    def external_steps(self) -> int:
        """Return the number of steps that the external schedulers should have made by now."""
        main, stretched = self.plan.main, self.plan.stretched_steps
        tick, length = int(main.curve_tick), main.span.length
        if stretched:
            return min(tick, length) * stretched // length if length else stretched
        if length is not None and (self.plan.lengths or main.timing.total is not None):
            tick = min(tick, length)
        return math.ceil(tick / main.timing.frequency)

    def step_on_metric(self, metric: float) -> None:
        if self.cooldown is None and self.settings.plateau is not None:
            self.plateau = step_plateau(self.settings.plateau, self.plateau, metric)
        if self.cooldown is None and self.external is not None:
            self.external.step_on_metric(metric, self.settings.timing.frequency)

    def write(self) -> None:
        """Put the present values into the optimizer's groups."""
        optimizer, main, cooldown, external = self.optimizer, self.plan.main, self.cooldown, self.external
        use_tensors_if_compiled(optimizer, self.moves_momentum)
        if self._has_absolute_lrs:
            self._convert_absolute_lrs()
        groups, depends_on_base, highest = optimizer.param_groups, main.schedule._depends_on_base, 0.0
        factor = main.factor(groups[0][BASE] or 0) if cooldown is None else cooldown.share(0)
        for index, group in enumerate(groups):
            if (base := group[BASE]) is None:
                continue
            if cooldown is not None:  # an external scheduler may have given a rate to a group whose base is 0
                lr = (base or float(external is not None)) * cooldown.share(index)
            else:
                lr = base if external is None else external.lr_of(group)
                lr *= main.factor(base) if depends_on_base else factor
                if self.plateau.scale != 1 and self.settings.plateau is not None:
                    lr = max(lr * self.plateau.scale, min(lr, self.settings.plateau.min_lr))
            LR.set(group, lr)
            group[LR.written_key] = lr
            highest = lr if lr > highest else highest
        self.highest_lr = highest
        if (momentum := self.settings.momentum) is not None:
            is_pair = isinstance(momentum, tuple)
            value = self._mirrored_momentum(momentum, factor) if is_pair else self.plan.timelines["momentum"].value()
            MOMENTUM.write(optimizer, repeat(value))
        if self.settings.weight_decay is not None:
            scale_weight_decays(optimizer, self.plan.timelines["weight decay"].value())

    def _mirrored_momentum(self, pair: Any, factor: float) -> float:
        """Return the momentum that goes from `pair[0]` at the lowest rate to `pair[1]` at the peak."""
        low, high = self._low, self._high
        if self.external is not None:  # an external scheduler's lowest rate is unknown, so assume 0
            low, first = 0.0, self.optimizer.param_groups[0]
            factor *= 1 if self.cooldown else self.external.lr_of(first) / (base_lrs(self.optimizer)[0] or 1)
        return lerp(pair[0], pair[1], min(max((factor - low) / (high - low), 0.0), 1.0) if high > low else 1.0)

    def _as_share(self, lr: float | None, base: float) -> float | None:
        """Return an absolute rate as a multiple of `base`, but never more than the curve's peak."""
        return lr and min(lr * self.settings.optimizer_share / base, self._high)

    def _convert_absolute_lrs(self) -> None:
        """Convert `end_lr` and `warmup_start_lr` to shares of the base, which a range test or the guard can change."""
        main, settings = self.plan.main, self.settings
        # The warmup multiplies an external scheduler's first rate.
        base = self.base_lr if self.external is None else max(filter(None, self.external.lrs()), default=0.0)
        if base and base != self._converted_at_base and not (self.external and main.warmup_is_over):
            self._converted_at_base = base
            main.set_shares(self._as_share(settings.end_lr, base), self._as_share(settings.warmup_start_lr, base))
            self._low = main.bounds()[0]

    def cooldown_end_lr(self, base: float) -> float:
        """Return the rate at which a cooldown ends for this base rate. It is 0 for a curve that does not fall."""
        share = self._as_share(self.settings.end_lr, self.base_lr or 1)
        if share is None:
            share = self.settings.cooldown_end or self.plan.main.schedule._last_value()
            share = 0.0 if share >= self._high else share
        return share * self.plateau.scale * base + (self.external.lowest_lr if self.external else 0.0)

    def start_cooldown(self, cooldown: Cooldown) -> None:
        """Let the rates fall from their present values."""
        self.write()
        for lr, base in zip(LR.read(self.optimizer), our_base_lrs(self.optimizer), strict=True):
            cooldown.falls.append([lr / (base or 1), min(lr, self.cooldown_end_lr(base or 1)) / (base or 1)])
        self.cooldown = cooldown

    def close(self) -> None:
        """Restore the optimizer's default rate. The groups keep their last values, which checkpoints need."""
        self.default_lr.restore()
        remember_filled_tensors(self.optimizer)

    def plan_data(self) -> dict[str, Any]:
        if self.external is None:
            return self.plan.data
        names = " + ".join(type(scheduler).__name__ for scheduler in self.schedulers)
        return {"curve": names, "scheduler settings": self.external.fingerprint, **self.plan.data}

    def state_dict(self) -> dict[str, Any]:
        return self.plan.state_dict() | {
            "plan": self.plan_data(),
            "lr": self.settings.lr,
            "plateau": asdict(self.plateau),
            "cooldown": self.cooldown and asdict(self.cooldown),
            "wrapped": self.external and self.external.state_dict(),
            "groups": save_bases(self.optimizer),
            "optimizer": type(real_optimizer(self.optimizer)).__name__,
            "lr_is_in_force": OVERRIDE in self.optimizer.param_groups[0],
            "share": self.settings.optimizer_share,
        }

    def for_new_optimizer(self, optimizer: Optimizer) -> "LRController":
        """Close this controller, and return a controller that continues its plan on the new optimizer."""
        saved = self.state_dict()
        self.close()
        external_state, _ = _restore_bases(optimizer, saved, is_restored=False)
        successor = LRController(self.plan, optimizer, external_state, applies_lr=False)
        successor.plateau, successor.cooldown = self.plateau, self.cooldown
        return successor


def resume_controller(
    settings: Settings, optimizer: Optimizer, run: RunSize, counts: Counts, saved: Mapping[str, Any], is_restored: bool
) -> tuple[LRController, dict[str, str]]:
    """Return a controller that continues from a saved state, and how its plan differs from the saved plan.

    Args:
        is_restored: Whether a checkpoint has been loaded into the optimizer.
    """
    external_state, has_bases = _restore_bases(optimizer, saved, is_restored)
    plan = Plan.for_resume(settings, run, counts, saved)
    controller = LRController(plan, optimizer, external_state, applies_lr=settings.lr != saved["lr"] or not has_bases)
    changes = describe_changes(saved_plan_data(saved, controller.plan_data()), controller.plan_data())
    if not has_bases:
        changes.pop("scheduler settings", None)  # the fingerprint includes the base rates
    if settings.restart and changes:
        controller.default_lr.restore()
        return LRController(Plan(settings, run, dict(counts)), optimizer, applies_lr=False), {}
    if settings.plateau is not None:
        # The best value of another metric or mode means nothing here, but its drops stay.
        state = PlateauState(**saved["plateau"])
        controller.plateau = PlateauState(state.scale) if "plateau" in changes else state
    controller.cooldown = saved["cooldown"] and Cooldown(**deepcopy(saved["cooldown"]))
    changes.pop("restart", None)
    plan.restore_position(run, counts, saved, is_changed=bool(changes))
    return controller, changes


def _restore_bases(optimizer: Optimizer, saved: Mapping[str, Any], is_restored: bool) -> tuple[Any, bool]:
    """Give the groups the saved base rates. Return the external schedulers' state, and whether the bases fitted."""
    if not is_restored:
        restore_originals(optimizer)
        if saved["optimizer"] != type(real_optimizer(optimizer)).__name__ and not saved["lr_is_in_force"]:
            mark_as_set_by_user(optimizer)  # a suggestion is for one kind of optimizer
    # A restored optimizer lacks our keys if its checkpoint is sharded, or follows a `fit` that had nothing to do.
    if has_our_bases(optimizer) or inherit_bases(optimizer, saved["groups"], is_restored):
        return saved["wrapped"], True
    return saved["wrapped"] and {**saved["wrapped"], "built_at": [], "fingerprint": None}, False
