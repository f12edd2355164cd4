"""What a timeline can move. A track is a target and a timeline."""

import math
from abc import ABC, abstractmethod
from itertools import repeat
from typing import NamedTuple

from typing_extensions import override

from lightning_lrsched._core.cooldown import Cooldown
from lightning_lrsched._core.plan import Plan
from lightning_lrsched._core.rates import DECAY, MOMENTUM, RATE, Rates
from lightning_lrsched._core.timeline import Timeline
from lightning_lrsched._core.wrapped import WrappedSchedulers
from lightning_lrsched.schedules.easing import mix
from lightning_lrsched.schedules.plateau import PlateauState, after_check


class Target(ABC):
    """One value of a run."""

    @abstractmethod
    def write(self, timeline: Timeline) -> None:
        """Set the value for the timeline's present position."""


class Track(NamedTuple):
    """A value, and the curve that it follows."""

    target: Target
    timeline: Timeline


class Rate(Target):
    """Each group's base, or what wrapped schedulers make of it, times the curve, times the plateau scale."""

    def __init__(self, rates: Rates, plan: Plan, wrapped: WrappedSchedulers | None) -> None:
        self.rates, self.wrapped, self.plateau = rates, wrapped, PlateauState()
        self.cooldown: Cooldown | None = None
        self._settings, self._stops_at_total = plan.settings, bool(plan.lengths) or plan.rate.timing.total is not None
        self._stretched_steps = plan.stretched_steps
        plan.clear_absolute_rates()
        self._low, self._high = plan.rate.bounds()
        self._has_absolute_rates = (self._settings.end_lr, self._settings.warmup_start_lr) != (None, None)
        self._fitted_to: float | None = None
        self.highest = self._factor = 0.0  # the largest rate of the last write, and the first group's factor
        rates.note_peak(self._high)

    @property
    def peak(self) -> float:
        """The highest rate of the curve, before any plateau drop."""
        return self.rates.largest_base * self._high

    def _share_of(self, rate: float | None, base: float) -> float | None:
        """Return an absolute rate as a multiple of `base`, but never more than the curve's peak."""
        return rate and min(rate * self._settings.optimizer_share / base, self._high)

    def _fit_absolute_rates(self, timeline: Timeline) -> None:
        """Keep `end_lr` and `warmup_start_lr` where they are, though a suggestion or a cut has changed the bases."""
        if self.wrapped is None:
            base = self.rates.largest_base
        else:  # the warmup multiplies the schedulers' first rate
            base = max(filter(None, self.wrapped.loan.output()), default=0.0)
        if base and base != self._fitted_to and not (self.wrapped and timeline.warm):
            self._fitted_to, settings = base, self._settings
            timeline.set_shares(self._share_of(settings.end_lr, base), self._share_of(settings.warmup_start_lr, base))
            self._low = timeline.bounds()[0]

    def _cooldown_end_factor(self, timeline: Timeline) -> float:
        """Return the multiple of the base at which a cooldown ends. It is 0 for a curve that does not fall."""
        absolute = self._share_of(self._settings.end_lr, self.rates.largest_base or 1)
        end = self._settings.cooldown_end_factor or timeline.schedule._last_value()
        if absolute is None and end >= self._high:
            return 0.0
        return (end if absolute is None else absolute) * self.plateau.scale

    def cooldown_end_lr(self, timeline: Timeline) -> float:
        """Return the rate at which a cooldown of the largest group would end."""
        return self._cooldown_end_factor(timeline) * self.rates.largest_base + (
            self.wrapped.lowest_rate if self.wrapped else 0.0
        )

    def check(self, metric: float) -> None:
        """Take one more value of the watched metric."""
        if self.cooldown is not None:
            return
        if self._settings.plateau is not None:
            self.plateau = after_check(self._settings.plateau, self.plateau, metric)
        if self.wrapped is not None:
            self.wrapped.check(metric, self._settings.timing.frequency)

    def scheduler_steps(self, timeline: Timeline) -> int:
        """How often wrapped schedulers have been stepped at the timeline's position."""
        tick, length = timeline.curve_tick, timeline.span.length
        if self._stretched_steps:
            return min(int(tick), length) * self._stretched_steps // length if length else self._stretched_steps
        if self._stops_at_total and length is not None:
            tick = min(tick, length)
        return math.ceil(int(tick) / timeline.timing.frequency)

    def cool_down(self, cooldown: Cooldown, timeline: Timeline) -> None:
        """Let it fall from the rates that the timeline gives now."""
        self.write(timeline)
        end = self._cooldown_end_factor(timeline)
        floor = self.wrapped.lowest_rate if self.wrapped else 0.0
        for rate, base in zip(self.rates.read(RATE), self.rates.own_bases(), strict=True):
            top = rate / (base or 1)
            cooldown.falls.append([top, min(top, end + floor / (base or 1))])
        self.cooldown = cooldown

    def _write_cooldown(self, cooldown: Cooldown) -> None:
        bases = self.rates.own_bases()
        # A wrapped scheduler may give a rate to a group whose base is 0.
        unit = 0.0 if self.wrapped is None else 1.0
        values = [None if base is None else (base or unit) * cooldown.share(index) for index, base in enumerate(bases)]
        self.rates.write(RATE, values)
        self.highest, self._factor = max(filter(None, values), default=0.0), cooldown.share(0)

    @override
    def write(self, timeline: Timeline) -> None:
        if self._has_absolute_rates:
            self._fit_absolute_rates(timeline)
        if self.cooldown is not None:
            self._write_cooldown(self.cooldown)
            return
        depends_on_base = timeline.schedule._depends_on_base
        self._factor = factor = timeline.factor((self.rates.own_bases()[0] or 0) if depends_on_base else 1.0)
        if self.wrapped is None and self.plateau.scale == 1 and not depends_on_base:
            self.highest = self.rates.write_multiples(factor)
            return
        bases = self.rates.own_bases() if self.wrapped is None else self.wrapped.loan.output()
        values = [base and base * (timeline.factor(base) if depends_on_base else factor) for base in bases]
        if self.plateau.scale != 1 and self._settings.plateau is not None:
            floor = self._settings.plateau.min_lr
            values = [rate and max(rate * self.plateau.scale, min(rate, floor)) for rate in values]
        self.rates.write(RATE, values)
        self.highest = max(filter(None, values), default=0.0)

    def height(self) -> float:
        """Where the last write stands between the lowest rate, 0, and the peak, 1."""
        low, factor = self._low, self._factor
        if self.wrapped is not None:  # its lowest rate is unknown, and taken as 0
            low = 0.0
            factor *= 1 if self.cooldown else (self.wrapped.loan.output()[0] or 0) / (self.rates.bases()[0] or 1)
        return min(max((factor - low) / (self._high - low), 0.0), 1.0) if self._high > low else 1.0


class Momentum(Target):
    """The curve's own value, or with a pair the value between the two that mirrors the rate."""

    def __init__(self, rate: Rate, pair: tuple[float, float] | None = None) -> None:
        self._rate, self._pair = rate, pair
        rate.rates.require_momentum()
        if rate.wrapped is not None and rate.wrapped.moves_momentum:
            raise ValueError(
                "Both `momentum=` and the wrapped scheduler would write the momentum."
                " Leave `momentum` out, or build the scheduler with `cycle_momentum=False`."
            )
        rate.rates.claim(MOMENTUM)

    @override
    def write(self, timeline: Timeline) -> None:
        value = timeline.value() if self._pair is None else mix(*self._pair, self._rate.height())
        self._rate.rates.write(MOMENTUM, repeat(value))


class WeightDecay(Target):
    """Each group's own decay, times the curve."""

    def __init__(self, rate: Rate) -> None:
        self._rates = rate.rates
        self._rates.claim(DECAY)

    @override
    def write(self, timeline: Timeline) -> None:
        self._rates.multiply_decays(timeline.value())


TARGETS = {"momentum": Momentum, "weight decay": WeightDecay}
