"""The shape of the run's own schedule, to be squeezed into a trial."""

import math
from contextlib import suppress
from typing import NamedTuple

from lightning_lrsched._core.rates import Rates
from lightning_lrsched._lightning.engines import optimizers_of
from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched._lightning.trainer import our_schedules, schedulers_of
from lightning_lrsched._reporting.preview import PerBatch
from lightning_lrsched.range_test.peaks import values_ahead

_POINTS = 4000
_USUAL_WARMUP = 0.05


class Outline(NamedTuple):
    """Evenly spaced over the rest of the run: the rate as a share of its peak, and the momentum if that moves."""

    name: str
    shares: list[float]
    momenta: list[float] | None = None

    def squeezed(self, peak: float, updates: int) -> list[tuple[float, float | None]]:
        """(rate, momentum) of each update."""
        places = [update * len(self.shares) // updates for update in range(updates)]
        return [(peak * self.shares[place], self.momenta[place] if self.momenta else None) for place in places]


def usual_outline() -> Outline:
    """What most runs do."""
    rise = round(_USUAL_WARMUP * _POINTS)
    fall = [(1 + math.cos(math.pi * index / (_POINTS - rise))) / 2 for index in range(_POINTS - rise)]
    return Outline("a 5% warmup and a cosine", [index / rise for index in range(rise)] + fall)


def has_no_decay(trainer: Trainer, rates: Rates, per_batch: PerBatch) -> bool:
    """Return whether the run will end near its peak rate. Another library's scheduler is taken to lower it."""
    return (
        not schedulers_of(trainer, rates.optimizer) and outline_of_the_run(trainer, rates, per_batch).shares[-1] > 0.5
    )


def outline_of_the_run(trainer: Trainer, rates: Rates, per_batch: PerBatch, trains_on: bool = True) -> Outline:
    """The usual one stands in for a schedule that only the run itself will show, and for that of some later run."""
    ours = next(iter(our_schedules(trainer, optimizers_of(trainer).index(rates.optimizer))), None)
    if ours is None and not schedulers_of(trainer, rates.optimizer):
        return Outline("a constant rate, as the run has no schedule", [1.0]) if trains_on else usual_outline()
    with suppress(Exception):  # a scheduler may need arguments or groups that only the real run has
        ahead = values_ahead(trainer, rates, _POINTS) if ours is None else ours._values_ahead(_POINTS, per_batch)
        if ahead is not None and max(ahead[0]) > 0:
            return Outline("the run's schedule", *ahead)
    return usual_outline()
