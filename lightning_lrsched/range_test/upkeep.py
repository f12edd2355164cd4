"""Keeping an applied suggestion in force where no schedule of ours does."""

import math

from lightning_lrsched._core.rates import RATE, Rates
from lightning_lrsched._lightning.flavour import Trainer, rank_zero_warn
from lightning_lrsched._lightning.trainer import schedulers_of


class Upkeep:
    """Carries the suggestion over to an optimizer that is built again, and notices when it is overwritten.

    Attributes:
        bases: The largest base before the first suggestion was applied, and after the latest.
    """

    def __init__(self, bases: list[float]) -> None:
        self.bases = bases
        self._optimizer_id: int | None = None  # not the optimizer, which a copy of the callback would drag along
        self._expected: list[float] = []

    def start_on(self, trainer: Trainer, rates: Rates, module_knows: bool) -> None:
        """These rates carry the suggestion. `module_knows` is whether the module's own `lr` does too."""
        is_moved = module_knows or rates.is_scheduled or schedulers_of(trainer, rates.optimizer)
        self._optimizer_id, self._expected = id(rates.optimizer), [] if is_moved else rates.read(RATE)
        rates.write(RATE, self._expected)  # so that a tensor need not be read to know that it is unchanged

    def before_batch(self, trainer: Trainer, rates: Rates, module_knows: bool) -> None:
        """Rescale a new optimizer that was built as the tested one was."""
        if id(rates.optimizer) != self._optimizer_id:
            before, after = self.bases
            if not rates.is_scheduled and math.isclose(max(rates.bases()), before, rel_tol=1e-6):
                rates.rescale([scheduler for scheduler, _ in schedulers_of(trainer, rates.optimizer)], before, after)
            self.start_on(trainer, rates, module_knows)

    def before_update(self, trainer: Trainer, rates: Rates) -> None:
        """Warn once if the rate is no longer the applied one, and no scheduler accounts for that."""
        if self._expected and id(rates.optimizer) == self._optimizer_id and (found := rates.differs(self._expected)):
            self._expected = []
            if not schedulers_of(trainer, rates.optimizer):
                rank_zero_warn(
                    f"Something else has set the rate of {found.group} to {found.theirs:.6g}, where `apply=True` had"
                    f" {found.ours:.6g}. If it computes the rate from a value of its own, the suggestion is lost: keep"
                    " that value in the module's `lr` or `learning_rate`, or use `LRScheduleCallback`."
                )
