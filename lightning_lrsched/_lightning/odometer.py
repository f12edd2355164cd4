"""What the batches of one fit have used up: samples, tokens and time."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from lightning_lrsched._arguments import whole
from lightning_lrsched._core.batches import has_one_length, samples_in
from lightning_lrsched._lightning.flavour import Trainer, rank_zero_warn
from lightning_lrsched._lightning.loaders import batches_fetched
from lightning_lrsched._lightning.loops import takes_iterator
from lightning_lrsched._lightning.ranks import retire, side_group
from lightning_lrsched._lightning.run_length import batch_tracker, time_limit
from lightning_lrsched._lightning.shelf import shelf
from lightning_lrsched._restore.kinds import Machinery
from lightning_lrsched.schedules.clocks import SECOND

Counter = Callable[[Any], Any]


@dataclass(slots=True)
class Gauge:
    """One amount. A user's counter may give a tensor, which is read only at the update.

    Attributes:
        total: As of the last update, on all ranks.
        since_update, in_hand: Of this rank's batches since, and of the one that it is training on.
    """

    total: int = 0
    since_update: Any = 0
    in_hand: Any = None


def replicas(trainer: Trainer) -> int:
    """The ranks that get different batches. Those of one tensor-parallel group share theirs."""
    sampler = getattr(trainer.strategy, "distributed_sampler_kwargs", None) or {}
    return int(sampler.get("num_replicas", trainer.world_size))


@Machinery.register  # it hears nothing of a range test, and so has nothing to be restored
class Odometer:
    """All of a Trainer's callbacks share one, so that an update costs one collective. Each may call each method.

    Attributes:
        time, timer: Rank zero's training time, and all its time that `max_time` limits.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._batches, self._timer = trainer, batch_tracker(trainer), time_limit(trainer)
        self._group = side_group(trainer)
        self._takes_iterator, self._fetched, self._has_told = takes_iterator(trainer), 0, False
        self.time, self.timer = Gauge(), Gauge()
        self._gauges: dict[Counter, Gauge] = {}
        self._noted = self._taken = self._summed = -1  # the number of the batch
        self._is_timing = False
        self._started: float | None = None
        self._last_times = 0, 0

    @classmethod
    def of(cls, trainer: Trainer) -> "Odometer":
        """That of the running fit. All ranks must ask together."""
        found: Odometer | None = shelf(trainer).get("odometer")
        if found is None:
            found = shelf(trainer)["odometer"] = cls(trainer)
        return found

    def gauge_of(self, counter: Counter) -> Gauge:
        """Start counting with it, unless another callback has."""
        if counter not in self._gauges:
            self._gauges[counter], self._noted = Gauge(), -1
        return self._gauges[counter]

    def start_timing(self, at_once: bool) -> None:
        """Now, or with the first batch."""
        if at_once and self._started is None:
            self._started = time.monotonic()
        self._is_timing = True

    def before_batch(self, batch: Any) -> None:
        """Count it before the step can take it apart."""
        if self._started is None and self._is_timing:
            self._started = time.monotonic()
        if self._takes_iterator:
            self._fetched = batches_fetched(self._trainer)
        elif self._noted != (number := self._batches.processed + 1):
            self._note(batch, number)

    def after_batch(self, batch: Any) -> None:
        """It has been trained on."""
        number = self._batches.processed
        if self._taken == number:
            return
        if self._noted != number:
            self._note(batch, number)
        if self._takes_iterator:
            self._count_unseen_batches()
        self._taken = number
        for gauge in self._gauges.values():
            gauge.since_update += gauge.in_hand

    def _note(self, batch: Any, number: int) -> None:
        self._noted = number
        for counter, gauge in self._gauges.items():
            amount = 0 if batch is None else counter(batch)
            if gauge.in_hand is None:
                self._check_first(batch, counter, amount)
            gauge.in_hand = amount

    def _check_first(self, batch: Any, counter: Counter, amount: Any) -> None:
        whole("count_tokens(batch)", amount, low=0)
        size = getattr(self._trainer.train_dataloader, "batch_size", None)
        if counter is samples_in and size not in (None, amount) and not has_one_length(batch):
            rank_zero_warn(
                f"The schedule takes the first batch for {amount} samples, by the length of its first tensor, but"
                f" the loader's `batch_size` is {size}. If that is wrong, count with `count_tokens=`, and give"
                " the durations in tokens."
            )

    def _count_unseen_batches(self) -> None:
        fetched = batches_fetched(self._trainer) - self._fetched
        for gauge in self._gauges.values():
            gauge.in_hand = gauge.in_hand * fetched
        if fetched > 1 and self._gauges and not self._has_told:
            self._has_told = True
            rank_zero_warn(
                f"`training_step` has fetched {fetched} batches, and the schedule sees only the last. It counts each"
                " as that large. If they differ, fetch one in each step, or count the schedule in steps."
            )

    def sum_up(self) -> None:
        """Bring the totals up to date. All ranks call it after each update."""
        if self._summed == self._taken:
            return
        self._summed = self._taken
        if self._is_timing:
            self.time.total, self.timer.total = self._times()
        if self._group is not None:
            self._sum_over_the_ranks()
        for gauge in self._gauges.values():
            gauge.total += int(gauge.since_update)
            gauge.since_update = 0

    def _sum_over_the_ranks(self) -> None:
        gauges, copies = self._gauges.values(), self._trainer.world_size // replicas(self._trainer)
        times = [self.time.total, self.timer.total] if self._trainer.is_global_zero else [0, 0]
        tensor = torch.tensor([*times, *(int(gauge.since_update) for gauge in gauges)], dtype=torch.int64, device="cpu")
        dist.all_reduce(tensor, group=self._group)
        self.time.total, self.timer.total, *sums = tensor.tolist()
        for gauge, amount in zip(gauges, sums, strict=True):
            gauge.since_update = amount // copies

    def _times(self) -> tuple[int, int]:
        if self._started is None:
            return self._last_times
        limited = 0.0 if self._timer is None else self._timer.time_elapsed()
        return round((time.monotonic() - self._started) * SECOND), round(limited * SECOND)

    def so_far(self, gauge: Gauge) -> int:
        """Its total with what has come since. With no collective, this rank's batches stand for the others'."""
        if gauge is self.time or gauge is self.timer:
            return self._times()[0 if gauge is self.time else 1]
        is_trained_on = self._taken != self._noted == self._batches.processed
        amount = gauge.since_update + (gauge.in_hand if is_trained_on else 0)
        return gauge.total + int(amount) * replicas(self._trainer)

    def close(self) -> None:
        """The fit is over."""
        self._last_times, self._started = self._times(), None
        if shelf(self._trainer).get("odometer") is self:
            del shelf(self._trainer)["odometer"]
            retire(self._group)


@contextmanager
def apart_from_training(trainer: Trainer) -> Iterator[None]:
    """The time inside is no training time."""
    odometer: Odometer | None = shelf(trainer).get("odometer")
    before = time.monotonic() if odometer and odometer._started is not None else None
    try:
        yield
    finally:
        if odometer and odometer._started is not None and before is not None:
            odometer._started += time.monotonic() - before
