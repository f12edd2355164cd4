"""The samples and tokens in a test's batches, and the size of the run that it is for."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

from lightning_lrsched._core.batches import counter_of
from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched._lightning.odometer import replicas
from lightning_lrsched._lightning.run_length import measure_run
from lightning_lrsched._lightning.trainer import scheduled_stop, token_counter
from lightning_lrsched.schedules.base import Span
from lightning_lrsched.schedules.clocks import OF_BATCHES, STEP, TIME, Clock
from lightning_lrsched.schedules.run import Run, UnknownLengthError


class Sizes:
    """Counted as the run's schedule does. This rank's batch stands for those of the others."""

    def __init__(self, trainer: Trainer, first_batch: Any) -> None:
        self._trainer, self._first_batch, self._count_tokens = trainer, first_batch, token_counter(trainer)

    def of(self, batch: Any, clock: Clock) -> int:
        """On all ranks together."""
        return int(counter_of(clock, self._count_tokens)(batch)) * replicas(self._trainer)

    def first(self, clock: Clock) -> int:
        """That of the run's batch that is in hand."""
        return max(self.of(self._first_batch, clock), 1)

    def as_far_as_known(self) -> dict[Clock, float]:
        """The same in each unit that the batch can be counted in."""
        known: dict[Clock, float] = {}
        for clock in OF_BATCHES:
            with suppress(ValueError):
                known[clock] = self.first(clock)
        return known


def run_to_come(trainer: Trainer, tested: int, sizes: Sizes | None) -> Run | None:
    """In updates of the `tested` optimizers together. None if that takes a batch to tell, and there is none yet."""
    run, stop = measure_run(trainer), scheduled_stop(trainer)
    if run.max_steps is not None and not run.accumulation:  # it counts the steps of each
        run = replace(run, max_steps=math.ceil(run.max_steps / tested))
    if stop is None:
        return run
    length, clock = str(stop), stop.measured_on
    if clock is TIME:
        return replace(run, max_time=min(math.ceil(stop.amount), run.max_time or math.ceil(stop.amount)))
    if clock is not None:
        if sizes is None:
            return None
        length = f"{math.ceil(stop.amount / sizes.first(clock))} batches"
    with suppress(UnknownLengthError):
        updates = Span(STEP.length(run.as_automatic()), run=run.as_automatic()).count(length)
        return replace(run, max_steps=min(updates, run.max_steps or updates), max_time=None)
    return run
