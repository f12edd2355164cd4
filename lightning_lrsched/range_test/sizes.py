"""The samples and tokens in a test's batches."""

from contextlib import suppress
from typing import Any

from lightning_lrsched._core.batches import samples_in
from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched._lightning.odometer import replicas
from lightning_lrsched._lightning.trainer import token_counter
from lightning_lrsched.schedules.clocks import SAMPLE, TOKEN, Clock


class Sizes:
    """Counted as the run's schedule does. This rank's batch stands for those of the others."""

    def __init__(self, trainer: Trainer, first_batch: Any) -> None:
        self._trainer, self._first_batch, self._count_tokens = trainer, first_batch, token_counter(trainer)

    def of(self, batch: Any, clock: Clock) -> int:
        """On all ranks together."""
        return int(samples_in(batch) if clock is SAMPLE else self._count_tokens(batch)) * replicas(self._trainer)

    def first(self, clock: Clock) -> int:
        """That of the run's batch that is in hand."""
        return max(self.of(self._first_batch, clock), 1)

    def as_far_as_known(self) -> dict[Clock, float]:
        """The same in each unit that the batch can be counted in."""
        known: dict[Clock, float] = {}
        for clock in (SAMPLE, TOKEN):
            with suppress(ValueError):
                known[clock] = self.first(clock)
        return known
