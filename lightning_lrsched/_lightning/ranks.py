"""Keeping the processes of one run in agreement, also when only one of them fails."""

import math
import time
import traceback
from contextlib import suppress
from datetime import timedelta
from enum import IntEnum
from typing import Any

import torch
import torch.distributed as dist
from torchmetrics import MeanMetric

from lightning_lrsched._lightning.flavour import Trainer


class Status(IntEnum):
    """The worst one of all ranks counts."""

    FINE = 0
    WANTS_TO_STOP = 1
    DIVERGED = 2
    FAILED = 3


# A peer may be waiting for us in a collective of the module's, and then never answers.
_PATIENCE = {Status.DIVERGED: timedelta(seconds=60), Status.FAILED: timedelta(seconds=5)}
_SIGNING_POLLS = 30  # a rank's host may run ahead of its device


class PeerError(RuntimeError):
    """Another rank raised."""

    def __init__(self, status: Status = Status.FAILED, cause: str | None = None) -> None:
        # With its text, since a launcher shows only the error of the rank that ends first.
        super().__init__(f"The range test failed on another rank. The state is restored. {cause or ''}".strip())
        self.status = status


class Ranks:
    """A CPU process group of our own: it cannot be mixed up with the module's, and never waits for a device."""

    def __init__(self, world_size: int) -> None:
        self._group: Any = dist.new_group(backend="gloo") if world_size > 1 else None
        self._has_failed = False
        self._cause: str | None = None
        self._mean = MeanMetric(process_group=self._group, sync_on_compute=world_size > 1).set_dtype(torch.float64)

    def _worst(self, status: Status, cause: str | None = None) -> Status:
        if self._group is None or self._has_failed:
            return status
        flag = torch.tensor([int(status)], device="cpu")
        self._has_failed = True
        all_reduce_max(flag, self._group, _PATIENCE.get(status))
        self._has_failed = flag.item() == Status.FAILED
        if self._has_failed:
            self._cause = self.first(cause if status is Status.FAILED else None)
        return Status(int(flag))

    def check(self, wants_to_stop: bool = False) -> bool:
        """Raise if another rank has. Call this before each collective that the other rank would now never reach.

        Returns whether any rank wants to stop.
        """
        worst = self._worst(Status.WANTS_TO_STOP if wants_to_stop else Status.FINE)
        if worst > Status.WANTS_TO_STOP:
            raise PeerError(worst, self._cause)
        return worst is Status.WANTS_TO_STOP

    def tell(self, status: Status, error: BaseException) -> Status:
        """Meet the other ranks' next `check` with our own failure. Returns the worst status."""
        if self._group is None:
            return status
        with suppress(RuntimeError):
            return self._worst(status, f"On rank {dist.get_rank()}:\n{''.join(traceback.format_exception(error))}")
        return Status.FAILED

    def each(self, value: Any) -> list[Any]:
        """The value of every rank."""
        if self._group is None:
            return [value]
        values = [None] * dist.get_world_size(self._group)
        dist.all_gather_object(values, value, self._group)
        return values

    def first(self, value: Any) -> Any:
        """The value of the lowest rank that has one."""
        return next((item for item in self.each(value) if item is not None), None)

    def mean(self, losses: list[torch.Tensor], weights: list[int]) -> float:
        """The weighted mean over these batches and all ranks. This is where a point waits for the device."""
        values = torch.stack(losses).cpu().double()
        if values.isnan().any():  # torchmetrics drops NaN, but these two sum to it on every rank
            values, weights = values.new_tensor([math.inf, -math.inf]), [1, 1]
        self._mean.reset()
        self._mean.update(values, values.new_tensor(weights))
        return float(self._mean.compute())

    def close(self) -> None:
        """Give the group up."""
        if self._group is not None:
            dist.destroy_process_group(self._group)


def all_reduce_max(tensor: torch.Tensor, group: Any, timeout: timedelta | None) -> None:
    """`dist.all_reduce` with a time limit of its own, after which no thread is left waiting."""
    options: Any = dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp.MAX
    if timeout is not None:
        options.timeout = timeout
    group.allreduce([tensor], options).wait()


def gather(trainer: Trainer, numbers: list[float]) -> list[list[float]]:
    """For each of the numbers, its value on every rank. One small collective on the strategy's own group."""
    own = torch.tensor(numbers, dtype=torch.float32, device=trainer.strategy.root_device)
    if not dist.is_initialized():  # XLA
        return trainer.strategy.all_gather(own).reshape(-1, len(numbers)).T.tolist()
    # Not through the strategy, which uses a function that torch has deprecated with a warning.
    rows = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(rows, own)
    return torch.stack(rows).T.tolist()


class Signature:
    """Each rank signs for what it does alone. That takes no collective, in which a lone rank would wait for ever."""

    def __init__(self, what: str) -> None:
        self._key = f"lightning_lrsched/{what}"
        self._add(1)

    def _add(self, amount: int) -> int:
        return int(dist.distributed_c10d._get_default_store().add(self._key, amount))

    def is_from_all(self) -> bool:
        """Ask once an update has brought the ranks together."""
        for _ in range(_SIGNING_POLLS):
            if self._add(0) % dist.get_world_size() == 0:
                return True
            time.sleep(0.1)
        return False
