"""From the counts of a run's clocks to the values in an optimizer. No Trainer is involved."""

import math
from collections.abc import Mapping
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn
from torch.optim import Optimizer

from lightning_lrsched import _groups
from lightning_lrsched._groups import BASE, BASE_DECAY, OVERRIDE, PEAK, RAW
from lightning_lrsched.schedules.easing import mix
from lightning_lrsched.schedules.plateau import PlateauState, after_check
from lightning_lrsched.schedules.timeline import Counts
from lightning_lrsched.scheduling.plan import Plan
from lightning_lrsched.scheduling.wrapped import WrappedSchedulers


class Driver:
    """Writes a plan's values into an optimizer.

    Args:
        saved: The wrapped schedulers' state from a checkpoint.
        set_lr: Whether `lr=` sets the base. It does not where the checkpoint's base is to be kept.
    """

    def __init__(self, plan: Plan, optimizer: Optimizer, saved: Mapping[str, Any] | None, set_lr: bool) -> None:
        self.plan, self.optimizer, self.settings = plan, optimizer, plan.settings
        self.plateau = PlateauState()
        self._low, self._high = plan.rate.bounds()
        if self.settings.momentum is not None:
            _groups.require_momentum(optimizer)
        groups = optimizer.param_groups
        if plan.decay is not None and not any(group.get(BASE_DECAY, group.get("weight_decay")) for group in groups):
            rank_zero_warn("No group has a weight decay for `weight_decay=` to multiply. Set one on the optimizer.")
        for group in groups:  # a resume without the curve of the run before it
            if plan.decay is None and (decay := group.pop(BASE_DECAY, 0)):
                _groups.write(group, "weight_decay", decay)
        if BASE not in groups[0]:
            for group in groups:
                group[BASE] = _groups.base_rate(group)
        self.adopt_new_groups(set())
        self.wrapped: WrappedSchedulers | None = None
        if set_lr and saved is None:
            self._set_largest_base()
        if self.settings.factories:
            self.wrapped = WrappedSchedulers(self.settings.factories, optimizer, plan.lengths, saved)
            if self.wrapped.moves_momentum and self.settings.momentum is not None:
                raise ValueError(
                    "Both `momentum=` and the wrapped scheduler would write the momentum."
                    " Leave `momentum` out, or build the scheduler with `cycle_momentum=False`."
                )
        else:
            for group in groups:  # left by the scheduler of an earlier run
                for key in {RAW, "max_lr", "min_lr"} - optimizer.defaults.keys():
                    group.pop(key, None)
        if set_lr and saved is not None:
            self._set_largest_base()
        groups[0][PEAK] = self._high

    @property
    def groups(self) -> list[_groups.Group]:
        """The groups whose rate is ours to write. Never cached: loading a checkpoint replaces them."""
        return [group for group in self.optimizer.param_groups if group[BASE] is not None]

    @property
    def largest_base(self) -> float:
        """The base of the group whose rate is reported."""
        return float(max(group[BASE] for group in self.groups))

    def _set_largest_base(self) -> None:
        if (lr := self.settings.lr) is None:
            return
        if self.largest_base == 0:
            for group in self.groups:
                group[BASE] = lr
            return
        first = self.optimizer.param_groups[0]
        first[OVERRIDE] = first.get(OVERRIDE, 1.0) * lr / self.largest_base
        _groups.rescale(self.groups, self.wrapped.schedulers if self.wrapped else [], self.largest_base, lr)

    def adopt_new_groups(self, left_alone: set[int]) -> None:
        """Give a base to groups that were added in mid-run, unless they hold a parameter whose id is `left_alone`."""
        first = self.optimizer.param_groups[0]
        for group in self.optimizer.param_groups:
            if BASE in group:
                continue
            rate, first_rate = float(group["lr"]), float(first["lr"])
            if any(id(parameter) in left_alone for parameter in group["params"]):
                group[BASE] = None
                continue
            group[BASE] = rate / first_rate * first[BASE] if first_rate else rate
            if not rate and not first_rate:
                rank_zero_warn("A group was added with rate 0 while the schedule was at 0. Give it an `lr` of its own.")

    def check(self, metric: float) -> None:
        """Take one more value of the watched metric."""
        if self.settings.plateau is not None:
            self.plateau = after_check(self.settings.plateau, self.plateau, metric)
        if self.wrapped is not None:
            self.wrapped.check(metric, self.settings.timing.frequency)

    def follow(self, counts: Counts) -> None:
        """Move to the position that `counts` gives."""
        for timeline in self.plan.timelines:
            timeline.move_to(counts)
        if self.wrapped is not None:
            rate = self.plan.rate
            ends = rate.span.length is not None and (self.plan.lengths or rate.timing.total is not None)
            moves = math.ceil(rate.curve_tick / rate.timing.frequency)
            self.wrapped.move_to(min(moves, math.ceil(rate.span.ticks / rate.timing.frequency)) if ends else moves)

    def write(self) -> None:
        """Put the present values into the optimizer."""
        timeline, wrapped, scale = self.plan.rate, self.wrapped, self.plateau.scale
        factor = first_factor = timeline.factor(self.optimizer.param_groups[0][BASE])
        for group in self.optimizer.param_groups:
            if (base := group[BASE]) is None:
                continue
            if timeline.schedule._depends_on_base:
                factor = timeline.factor(base)
            rate = factor * (base if wrapped is None else wrapped.rate(group))
            if scale != 1 and self.settings.plateau is not None:
                rate = max(rate * scale, min(rate, self.settings.plateau.min_lr))
            _groups.write(group, "lr", rate)
        if self.settings.momentum is not None:
            momentum = self._momentum(first_factor)
            for group in self.optimizer.param_groups:
                _groups.write_momentum(group, momentum)
        if self.plan.decay is not None:
            multiplier = self.plan.decay.value()
            for group in self.optimizer.param_groups:
                if base := group.setdefault(BASE_DECAY, float(group.get("weight_decay") or 0)):
                    _groups.write(group, "weight_decay", base * multiplier)

    def _momentum(self, factor: float) -> float:
        if not isinstance(self.settings.momentum, tuple):
            assert self.plan.momentum is not None
            return self.plan.momentum.value()
        low, first = self._low, self.optimizer.param_groups[0]
        if self.wrapped is not None:  # its lowest rate is unknown, and taken as 0
            low, factor = 0.0, factor * self.wrapped.rate(first) / (_groups.base_rate(first) or 1)
        height = (factor - low) / (self._high - low) if self._high > low else 1.0
        return mix(*self.settings.momentum, min(max(height, 0.0), 1.0))

    def figures(self) -> dict[str, str]:
        """The plan in words, with the wrapped schedulers."""
        if self.wrapped is None:
            return dict(self.plan.figures)
        names = " + ".join(type(scheduler).__name__ for scheduler in self.wrapped.schedulers)
        return {"curve": names, "scheduler settings": self.wrapped.fingerprint, **self.plan.figures}

    def summary(self) -> str:
        """The plan in one line."""
        figures = self.figures()
        parts = [figures.pop("curve"), f"base lr {self.largest_base:.3g}"]
        parts += [f"{name} {value}" for name, value in figures.items() if name not in ("lr", "scheduler settings")]
        if any(timeline.follows_progress for timeline in self.plan.timelines):
            parts.append("follows the run's progress, because optimization is manual")
        return ", ".join(parts)
