"""From the counts of a run's clocks to the values in an optimizer."""

from collections.abc import Mapping
from typing import Any

from lightning_lrsched._core.plan import Plan
from lightning_lrsched._core.rates import DECAY, MOMENTUM, Loan, Rates
from lightning_lrsched._core.rates.compiled import has_been_compiled, keep_in_tensors
from lightning_lrsched._core.targets import TARGETS, Momentum, Rate, Track
from lightning_lrsched._core.timeline import Counts
from lightning_lrsched._core.wrapped import WrappedSchedulers
from lightning_lrsched.schedules.clocks import Clock


class Driver:
    """Moves a plan's tracks.

    Args:
        saved: The wrapped schedulers' state from a checkpoint.
        set_lr: Whether `lr=` sets the base. It does not where the checkpoint's base is to be kept.
    """

    def __init__(self, plan: Plan, rates: Rates, saved: Mapping[str, Any] | None, set_lr: bool) -> None:
        self.plan, self.rates, self.settings = plan, rates, plan.settings
        lr, factories = self.settings.lr if set_lr else None, self.settings.factories
        rates.take_over(has_lr=self.settings.lr is not None)
        if self.settings.weight_decay is None:
            rates.stop_moving(DECAY)
        if self.settings.momentum is None:
            rates.stop_moving(MOMENTUM)
        if lr is not None and saved is None:
            rates.set_largest_base(lr, [])
        self.wrapped = WrappedSchedulers(factories, rates, plan.lengths, saved) if factories else None
        if self.wrapped is None:
            Loan(rates, 0).clear()
        if lr is not None and saved is not None:
            rates.set_largest_base(lr, self.wrapped.schedulers if self.wrapped else [])
        rates.align_default()
        self.rate = Rate(rates, plan, self.wrapped)
        self.tracks = [Track(self.rate, plan.rate)]
        self.tracks += [Track(TARGETS[name](self.rate), plan.timelines[name]) for name in self.settings.other_curves()]
        if isinstance(self.settings.momentum, tuple):
            self.tracks.append(Track(Momentum(self.rate, self.settings.momentum), plan.rate))

    @property
    def moves(self) -> bool:
        """Whether the rate depends on the clock at all."""
        return self.plan.rate.moves or (self.wrapped is not None and self.wrapped.follows_the_clock)

    @property
    def needs_metric(self) -> bool:
        """Whether the rate depends on a logged metric."""
        return self.settings.plateau is not None or (self.wrapped is not None and self.wrapped.needs_metric)

    def follow(self, counts: Counts) -> None:
        """Move to the position that `counts` gives."""
        self.plan.move_to(counts)
        if self.rate.cooldown is not None:
            self.rate.cooldown.move_to(counts)
        elif self.wrapped is not None:
            self.wrapped.move_to(self.rate.scheduler_steps(self.plan.rate))

    def write(self) -> None:
        """Put the present values in force."""
        if has_been_compiled(self.rates):
            is_cycled = self.wrapped is not None and self.wrapped.moves_momentum
            keep_in_tensors(self.rates, with_momentum=is_cycled or self.settings.momentum is not None)
        for target, timeline in self.tracks:
            target.write(timeline)

    def simulate(self, updates: int, per_batch: Mapping[Clock, float] | None = None, leaps: bool = False) -> None:
        """Write the values after so many updates. With `leaps`, a wrapped scheduler skips the steps between."""
        counts = self.plan.foresee(updates, per_batch or {})
        if leaps and self.wrapped is not None:
            self.plan.move_to(counts)
            self.wrapped.leap_to(self.rate.scheduler_steps(self.plan.rate))
        else:
            self.follow(counts)
        self.write()

    def as_data(self) -> dict[str, Any]:
        """The plan as plain data, with the wrapped schedulers."""
        if self.wrapped is None:
            return self.plan.data
        names = " + ".join(type(scheduler).__name__ for scheduler in self.wrapped.schedulers)
        return {"curve": names, "scheduler settings": self.wrapped.fingerprint, **self.plan.data}
