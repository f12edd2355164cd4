"""Count the samples, tokens and time that the batches of a fit use."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lightning_lrsched._arguments import as_int
from lightning_lrsched._lightning.callback import get_context, shared_token_counter
from lightning_lrsched._lightning.distributed import destroy_gloo_group, new_gloo_group
from lightning_lrsched._lightning.imports import Trainer, rank_zero_warn
from lightning_lrsched._lightning.run_length import batch_tracker, find_timer
from lightning_lrsched._lightning.trainer import batches_fetched, takes_dataloader_iter
from lightning_lrsched._snapshot.walk import NeverSaved
from lightning_lrsched.schedules.clocks import SAMPLE, SECOND, Clock

BatchCounter = Callable[[Any], Any]


_MAX_DEPTH, _MAX_WIDTH = 6, 32  # a batch may hold long lists of text, or objects that refer to each other


def count_tokens(batch: Any) -> int:
    """Count the elements of the batch's `input_ids`, or else of its first tensor, without waiting for a device."""
    return _count_elements(_main_input(batch))


def count_samples(batch: Any) -> int:
    return len(_main_input(batch))


def batch_size(batch: Any) -> int:
    """Return the number of samples, or 1 for a batch without a tensor."""
    with suppress(ValueError):
        return max(count_samples(batch), 1)
    return 1


def batch_counter(trainer: Trainer, clock: Clock, own: BatchCounter | None = None) -> BatchCounter:
    """Return the function that counts a batch in samples or tokens. `own` is the callback's `count_tokens`."""
    return count_samples if clock is SAMPLE else own or shared_token_counter(trainer) or count_tokens


def data_parallel_size(trainer: Trainer) -> int:
    """Return the number of ranks that get different batches. The ranks of a tensor-parallel group share theirs."""
    sampler = getattr(trainer.strategy, "distributed_sampler_kwargs", None) or {}
    return int(sampler.get("num_replicas", trainer.world_size))


def _main_input(batch: Any) -> Any:
    if (ids := _input_ids(batch)) is not None:
        return ids
    for tensor in _tensors(batch):
        return tensor
    raise ValueError(
        f"The schedule counts samples or tokens, but the batch, a {type(batch).__name__}, holds no tensor. Pass"
        " `count_tokens=`, a function from a batch to its size, and give the durations in tokens."
    )


def _parts(batch: Any) -> Iterable[Any]:
    if isinstance(batch, (list, tuple)):
        return batch[:_MAX_WIDTH]
    parts: Iterable[Any] = (batch if isinstance(batch, Mapping) else getattr(batch, "__dict__", {})).values()
    return parts or [getattr(batch, name, None) for name in getattr(batch, "__slots__", ())]


def _input_ids(batch: Any, depth: int = 0) -> Any:
    if type(batch) not in (list, Tensor):
        is_mapping = type(batch) is dict or isinstance(batch, Mapping)  # the first test is ten times cheaper
        if (found := batch.get("input_ids") if is_mapping else getattr(batch, "input_ids", None)) is not None:
            return found
    for part in _parts(batch) if depth < _MAX_DEPTH and type(batch) is not Tensor else ():
        if type(part) is not Tensor and (found := _input_ids(part, depth + 1)) is not None:
            return found
    return None


def _tensors(batch: Any, depth: int = 0) -> Iterator[Any]:
    if isinstance(batch, (Tensor, np.ndarray)):
        if batch.ndim:
            yield batch
    elif depth < _MAX_DEPTH:
        for part in _parts(batch):
            yield from _tensors(part, depth + 1)


def _count_elements(ids: Any) -> int:
    if isinstance(ids, (list, tuple)):
        return sum(map(_count_elements, ids))
    return ids.numel() if isinstance(ids, Tensor) else int(np.size(ids))


@dataclass(slots=True)
class Usage:
    """The count of one unit. A user's counter may return a tensor, which is read only at the update.

    Attributes:
        total: The count on all ranks, as of the last update.
        since_update: The count of this rank's finished batches since then.
        in_batch: The count of the batch that this rank is training on.
    """

    total: int = 0
    since_update: Any = 0
    in_batch: Any = None


@NeverSaved.register  # it is silent in a range test, and so has nothing to be restored
class UsageCounter:
    """Serves all callbacks of a Trainer, so that an update costs one collective. Repeated calls do no harm.

    Attributes:
        time: Rank zero's training time.
        timer: All of rank zero's time that counts against `max_time`.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._batches, self._timer = trainer, batch_tracker(trainer), find_timer(trainer)
        self._group = new_gloo_group(trainer)
        self._takes_dataloader_iter, self._fetched, self._has_warned = takes_dataloader_iter(trainer), 0, False
        self.time, self.timer = Usage(), Usage()
        self._usages: dict[BatchCounter, Usage] = {}
        self._counted = self._added = self._summed = -1  # the number of the last batch for which each was done
        self._is_timing = False
        self._started: float | None = None
        self._last_times = 0, 0

    @classmethod
    def of(cls, trainer: Trainer) -> "UsageCounter":
        """Return the counter of the running fit. All ranks must ask together."""
        context = get_context(trainer)
        found: UsageCounter = context.usage_counter or cls(trainer)
        context.usage_counter = found
        return found

    def usage_of(self, counter: BatchCounter) -> Usage:
        """Start counting with this function, unless another callback has."""
        if counter not in self._usages:
            self._usages[counter], self._counted = Usage(), -1
        return self._usages[counter]

    def start_timing(self, at_once: bool) -> None:
        """Start the clock now, or with the next batch."""
        if at_once and self._started is None:
            self._started = time.monotonic()
        self._is_timing = True

    def on_batch_start(self, batch: Any) -> None:
        """Count the batch before the step can take it apart."""
        if self._started is None and self._is_timing:
            self._started = time.monotonic()
        if self._takes_dataloader_iter:
            self._fetched = batches_fetched(self._trainer)
        elif self._counted != (number := self._batches.processed + 1):
            self._count(batch, number)

    def on_batch_end(self, batch: Any) -> None:
        number = self._batches.processed
        if self._added == number:
            return
        if self._counted != number:
            self._count(batch, number)
        if self._takes_dataloader_iter:
            self._count_unseen_batches()
        self._added = number
        for usage in self._usages.values():
            usage.since_update += usage.in_batch

    def _count(self, batch: Any, number: int) -> None:
        self._counted = number
        for counter, usage in self._usages.items():
            amount = 0 if batch is None else counter(batch)
            if usage.in_batch is None:
                self._check_first(batch, counter, amount)
            usage.in_batch = amount

    def _check_first(self, batch: Any, counter: BatchCounter, amount: Any) -> None:
        as_int("count_tokens(batch)", amount, low=0)
        size = getattr(self._trainer.train_dataloader, "batch_size", None)
        if counter is count_samples and size not in (None, amount) and len(set(map(len, _tensors(batch)))) > 1:
            rank_zero_warn(
                f"The schedule takes the first batch for {amount} samples, by the length of its first tensor, but"
                f" the loader's `batch_size` is {size}. If that is wrong, count with `count_tokens=`, and give"
                " the durations in tokens."
            )

    def _count_unseen_batches(self) -> None:
        fetched = batches_fetched(self._trainer) - self._fetched
        for usage in self._usages.values():
            usage.in_batch = usage.in_batch * fetched
        if fetched > 1 and self._usages and not self._has_warned:
            self._has_warned = True
            rank_zero_warn(
                f"`training_step` has fetched {fetched} batches, and the schedule sees only the last. It counts each"
                " as that large. If they differ, fetch one in each step, or count the schedule in steps."
            )

    def on_update(self) -> None:
        """Bring the totals up to date. All ranks call it after each update."""
        if self._summed == self._added:
            return
        self._summed = self._added
        if self._is_timing:
            self.time.total, self.timer.total = self._times()
        if self._group is not None:
            self._sum_over_the_ranks()
        for usage in self._usages.values():
            usage.total += int(usage.since_update)
            usage.since_update = 0

    def _sum_over_the_ranks(self) -> None:
        usages, copies = self._usages.values(), self._trainer.world_size // data_parallel_size(self._trainer)
        times = [self.time.total, self.timer.total] if self._trainer.is_global_zero else [0, 0]
        tensor = torch.tensor([*times, *(int(usage.since_update) for usage in usages)], dtype=torch.int64, device="cpu")
        dist.all_reduce(tensor, group=self._group)
        self.time.total, self.timer.total, *sums = tensor.tolist()
        for usage, amount in zip(usages, sums, strict=True):
            usage.since_update = amount // copies

    def _times(self) -> tuple[int, int]:
        if self._started is None:
            return self._last_times
        limited = 0.0 if self._timer is None else self._timer.time_elapsed()
        return round((time.monotonic() - self._started) * SECOND), round(limited * SECOND)

    def so_far(self, usage: Usage) -> int:
        """Return the total with the batches since the last update. This rank's batches stand for the others'."""
        if usage is self.time or usage is self.timer:
            return self._times()[0 if usage is self.time else 1]
        is_trained_on = self._added != self._counted == self._batches.processed
        amount = usage.since_update + (usage.in_batch if is_trained_on else 0)
        return usage.total + int(amount) * data_parallel_size(self._trainer)

    def close(self) -> None:
        self._last_times, self._started = self._times(), None
        if get_context(self._trainer).usage_counter is self:
            get_context(self._trainer).usage_counter = None
            destroy_gloo_group(self._group)


@contextmanager
def pause_training_time(trainer: Trainer) -> Iterator[None]:
    """Keep the time inside from counting as training time."""
    counter: UsageCounter | None = get_context(trainer).usage_counter
    before = time.monotonic() if counter and counter._started is not None else None
    try:
        yield
    finally:
        if counter and counter._started is not None and before is not None:
            counter._started += time.monotonic() - before
