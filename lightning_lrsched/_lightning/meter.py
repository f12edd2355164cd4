"""What the batches of one fit have used up: samples, tokens and time."""

import operator
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from lightning_lrsched._arguments import whole
from lightning_lrsched._core.batches import has_one_length, samples_in
from lightning_lrsched._lightning.flavour import Trainer, rank_zero_warn
from lightning_lrsched._lightning.loaders import batches_fetched
from lightning_lrsched._lightning.loops import takes_iterator
from lightning_lrsched._lightning.run_length import batch_tracker, time_limit
from lightning_lrsched._lightning.shelf import shelf
from lightning_lrsched._restore.kinds import Machinery
from lightning_lrsched.schedules.clocks import SECOND

Counter = Callable[[Any], Any]
TIME_SLOT, TIMER_SLOT = 0, 1
_FIRST_COUNTER = 2


def replicas(trainer: Trainer) -> int:
    """The ranks that get different batches. Those of one tensor-parallel group share theirs."""
    sampler = getattr(trainer.strategy, "distributed_sampler_kwargs", None) or {}
    return int(sampler.get("num_replicas", trainer.world_size))


@Machinery.register  # it hears nothing of a range test, and so has nothing to be restored
class Meter:
    """All of a Trainer's callbacks share one, so that an update costs one collective. Each may call each method.

    Attributes:
        totals: As of the last update, by slot: rank zero's two times, then each counter's sum over the ranks.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._batches, self._timer = trainer, batch_tracker(trainer), time_limit(trainer)
        # On the host, so that the sum never waits for a device.
        self._group: Any = dist.new_group(backend="gloo") if trainer.world_size > 1 else None
        self._takes_iterator, self._fetched, self._has_told = takes_iterator(trainer), 0, False
        self.totals = [0, 0]
        self._counters: list[Counter] = []
        self._in_hand: list[Any] = []
        self._since_update: list[Any] = []
        self._noted = self._taken = self._summed = -1  # the number of the batch
        self._is_timing = False
        self._started: float | None = None
        self._last_times = 0, 0

    @classmethod
    def of(cls, trainer: Trainer) -> "Meter":
        """That of the running fit. All ranks must ask together."""
        found: Meter | None = shelf(trainer).get("meter")
        if found is None:
            found = shelf(trainer)["meter"] = cls(trainer)
        return found

    def slot_of(self, counter: Counter) -> int:
        """Start counting with it, unless another callback has."""
        if counter not in self._counters:
            self._counters.append(counter)
            self._since_update.append(0)
            self.totals.append(0)
        return _FIRST_COUNTER + self._counters.index(counter)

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
        if self._noted != number or len(self._in_hand) != len(self._counters):
            self._note(batch, number)
        if self._takes_iterator:
            self._count_unseen_batches()
        self._taken, self._since_update = number, list(map(operator.add, self._since_update, self._in_hand))

    def _note(self, batch: Any, number: int) -> None:
        in_hand = [0 if batch is None else count(batch) for count in self._counters]
        if len(in_hand) != len(self._in_hand):
            self._check_first(batch, in_hand)
        self._in_hand, self._noted = in_hand, number

    def _check_first(self, batch: Any, in_hand: list[Any]) -> None:
        for counter, amount in zip(self._counters, in_hand, strict=True):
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
        self._in_hand = [amount * fetched for amount in self._in_hand]
        if fetched > 1 and self._in_hand and not self._has_told:
            self._has_told = True
            rank_zero_warn(
                f"`training_step` has fetched {fetched} batches, and the schedule sees only the last. It counts each"
                " as that large. If they differ, fetch one in each step, or count the schedule in steps."
            )

    def sum_up(self) -> None:
        """Bring `totals` up to date. All ranks call it after each update."""
        if self._summed == self._taken:
            return
        new = [*self._times(), *map(int, self._since_update)]
        if self._group is not None:
            new = self._over_the_ranks(new)
        new[_FIRST_COUNTER:] = map(operator.add, self.totals[_FIRST_COUNTER:], new[_FIRST_COUNTER:])
        self.totals, self._since_update, self._summed = new, [0] * len(self._counters), self._taken

    def _over_the_ranks(self, own: list[int]) -> list[int]:
        times = own[:_FIRST_COUNTER] if self._trainer.is_global_zero else [0, 0]
        tensor = torch.tensor([*times, *own[_FIRST_COUNTER:]], dtype=torch.int64, device="cpu")
        dist.all_reduce(tensor, group=self._group)
        sums, copies = tensor.tolist(), self._trainer.world_size // replicas(self._trainer)
        return [*sums[:_FIRST_COUNTER], *(amount // copies for amount in sums[_FIRST_COUNTER:])]

    def _times(self) -> tuple[int, int]:
        if self._started is None:
            return self._last_times
        limited = 0.0 if self._timer is None else self._timer.time_elapsed()
        return round((time.monotonic() - self._started) * SECOND), round(limited * SECOND)

    def so_far(self) -> list[int]:
        """`totals` with what has come since. With no collective, this rank's batches stand for the others'."""
        amounts = list(self._since_update)
        if self._taken != self._noted == self._batches.processed:
            amounts[: len(self._in_hand)] = map(operator.add, amounts, self._in_hand)
        counted = zip(self.totals[_FIRST_COUNTER:], amounts, strict=True)
        return [*self._times(), *(total + int(amount) * replicas(self._trainer) for total, amount in counted)]

    def close(self) -> None:
        """The fit is over."""
        self._last_times, self._started = self._times(), None
        if shelf(self._trainer).get("meter") is self:
            del shelf(self._trainer)["meter"]
            if self._group is not None and dist.is_initialized():
                dist.destroy_process_group(self._group)


@contextmanager
def apart_from_training(trainer: Trainer) -> Iterator[None]:
    """The time inside is no training time."""
    meter: Meter | None = shelf(trainer).get("meter")
    before = time.monotonic() if meter and meter._started is not None else None
    try:
        yield
    finally:
        if meter and meter._started is not None and before is not None:
            meter._started += time.monotonic() - before
