"""Lowering the learning rate, whoever schedules it."""

import math
from typing import Any

from lightning_lrsched._core.rates import Rates
from lightning_lrsched._guard.detector import Failure
from lightning_lrsched._guard.record import Record
from lightning_lrsched._guard.settings import Settings
from lightning_lrsched._lightning.engines import optimizers_of
from lightning_lrsched._lightning.flavour import Trainer, rank_zero_warn
from lightning_lrsched._lightning.trainer import schedulers_of, tell_of_a_restore
from lightning_lrsched.range_test.peaks import look_ahead

_MARGIN = 0.5  # a warmup passes rates that a whole run would not bear
_DEEPEST = 1 / 12
_OVERSHOOT = 1.2


class Cuts:
    """Rescales the learning rates of the optimizers that `optimizer_idx` names.

    Attributes:
        leader: The first of those optimizers. The history records the rate of its group with the index `group`.
        have_held: False once other code has overwritten a cut.
    """

    def __init__(self, trainer: Trainer, settings: Settings, record: Record) -> None:
        self._trainer, self._settings, self._record = trainer, settings, record
        self._ceiling, self.have_held = math.inf, True
        self._rates: dict[int, Rates] = {}
        self.meet_the_optimizers()

    def meet_the_optimizers(self) -> None:
        """Take in the present optimizers. One that was built again at the rate that failed gets the lowered rate."""
        optimizers, known = optimizers_of(self._trainer), [rates.optimizer for rates in self._rates.values()]
        self._rates = {index: Rates.of(optimizers, index) for index in self._settings.reach.resolve(optimizers)}
        self.leader = next(iter(self._rates.values()))
        bases = self.leader.bases()
        self.group = bases.index(max(bases))
        for index, rates in self._rates.items():
            if index in self._record.bases and rates.optimizer not in known:
                first, last = self._record.bases[index]
                if first and math.isclose(max(rates.bases()), first, rel_tol=1e-6):
                    self._rescale(rates, last / first)
                    tell_of_a_restore(self._trainer, by_the_guard=True)

    def _schedulers(self, rates: Rates) -> list[Any]:
        return [scheduler for scheduler, _ in schedulers_of(self._trainer, rates.optimizer)]

    def _rescale(self, rates: Rates, factor: float) -> None:
        rates.rescale(self._schedulers(rates), 1.0, factor)

    @property
    def largest_base(self) -> float:
        """The largest base rate of all the groups."""
        return max(max(rates.bases_under(self._schedulers(rates))) for rates in self._rates.values())

    def cut(self, failure: Failure) -> float:
        """Lower the rates, and return the factor. In a warmup, the rate at the failure's onset sets the new peak."""
        factor, peak = self._settings.factor, look_ahead(self._trainer, self.leader).peaks[self.group]
        if factor < 1 and peak and failure.warmup_rate is not None:
            factor *= max(_MARGIN * min(failure.warmup_rate / peak, 1), _DEEPEST)
        self.multiply(factor)
        self._ceiling = peak * factor if factor < 1 else math.inf
        return factor

    def multiply(self, factor: float) -> None:
        """Multiply the base rates, and the copies that schedulers keep."""
        for index, rates in self._rates.items():
            first = self._record.bases.get(index, [max(rates.bases())])[0]
            self._rescale(rates, factor)
            self._record.bases[index] = [first, max(rates.bases())]
        self._record.lr_scale *= factor
        self._ceiling *= factor

    def check(self, highest: float) -> None:
        """Warn once if the highest rate in use shows that a cut has not held."""
        if self.have_held and highest > _OVERSHOOT * self._ceiling:
            self.have_held = False
            rank_zero_warn(
                f"Something else has set the rate to {highest:.3g}, after the guard had lowered its peak to"
                f" {self._ceiling:.3g}. Code that computes the rate from a value of its own undoes each cut: use"
                " `LRScheduleCallback` or one of torch's schedulers in its place."
            )
