"""The usual batch, with few calls. On a tiny model those are all that a schedule costs."""

from typing import Any

from torch.optim import Optimizer

from lightning_lrsched._core.driver import Driver
from lightning_lrsched._fit.position import Position
from lightning_lrsched._fit.rate_checks import RateChecks
from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched._lightning.updates import UpdateCounter


class Cruise:
    """A stretch of batches that each make one update of one optimizer, under a curve that moves the rate alone.

    Whenever it meets anything else it says so, and the fit takes over in the same hook.
    """

    def __init__(self, trainer: Trainer, position: Position, driver: Driver, checks: RateChecks) -> None:
        assert isinstance(position.updates, UpdateCounter)
        self._strategy, self._loop = trainer.strategy, trainer.fit_loop.epoch_loop
        self._position, self._updates, self._checks = position, position.updates, checks
        self._odometer = position.consumption.odometer
        self._rate, self._rates, self._timeline = driver.rate, driver.rates, driver.plan.rate
        self._optimizers, self._max_steps = list(self._strategy.optimizers), self._loop.max_steps

    @staticmethod
    def suits(driver: Driver) -> bool:
        """Whether the plan allows one at all."""
        rate = driver.plan.rate
        is_plain = driver.wrapped is None and len(driver.tracks) == 1 and not rate.schedule._depends_on_base
        return is_plain and not (driver.settings.stop_at_total or rate.timing.clock.is_coarse)

    def before_update(self, optimizer: Optimizer) -> bool:
        """Count it. False for another optimizer or other groups, and without a gradient."""
        return optimizer is self._updates.optimizer and self._updates.note_usual_attempt(self._rates)

    def after_batch(self, batch: Any) -> bool:
        """Tick. False if the run has changed, there was no update, or the rate comes to 0."""
        if self._strategy.optimizers != self._optimizers or self._loop.max_steps != self._max_steps:
            return False
        if not (self._rates.are_untouched() and self._position.after_usual_batch(self._updates)):
            return False
        if self._odometer is not None:
            self._odometer.after_batch(batch)
            self._position.consumption.after_update()
        counts = self._position.counts
        self._timeline.move_to(counts)
        if not (factor := self._timeline.factor()):
            return False
        self._rate.highest, self._checks.last_live_update = self._rates.write_multiples(factor), counts["step"] + 1
        return True
