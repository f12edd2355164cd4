"""Keeping the processes of one run in agreement, also when only one of them fails."""

import math
from contextlib import suppress
from datetime import timedelta
from enum import IntEnum
from typing import Any

import torch
import torch.distributed as dist
from torchmetrics import MeanMetric


class Status(IntEnum):
    """The worst one of all ranks counts."""

    FINE = 0
    DIVERGED = 1
    FAILED = 2


# A peer may be waiting for us in a collective of the module's, and then never answers.
_PATIENCE = {Status.DIVERGED: timedelta(seconds=60), Status.FAILED: timedelta(seconds=5)}


class PeerError(RuntimeError):
    """Another rank raised."""

    def __init__(self, status: Status = Status.FAILED) -> None:
        super().__init__("The range test failed on another rank, whose error gives the cause. The state is restored.")
        self.status = status


class Ranks:
    """A CPU process group of the test's own: it cannot be mixed up with the module's, and never waits for a device."""

    def __init__(self, world_size: int) -> None:
        self._group: Any = dist.new_group(backend="gloo") if world_size > 1 else None
        self._has_failed = False
        self._mean = MeanMetric(process_group=self._group, sync_on_compute=world_size > 1).set_dtype(torch.float64)

    def _worst(self, status: Status) -> Status:
        if self._group is None or self._has_failed:
            return status
        flag = torch.tensor([int(status)], device="cpu")
        self._has_failed = True
        all_reduce_max(flag, self._group, _PATIENCE.get(status))
        self._has_failed = flag.item() == Status.FAILED
        return Status(int(flag))

    def check(self) -> None:
        """Raise if another rank has. Call this before each collective that the other rank would now never reach."""
        if worst := self._worst(Status.FINE):
            raise PeerError(worst)

    def tell(self, status: Status) -> Status:
        """Meet the other ranks' next `check` with our own failure. Returns the worst status."""
        with suppress(RuntimeError):
            return self._worst(status)
        return Status.FAILED

    def first(self, value: Any) -> Any:
        """The value of the lowest rank that has one."""
        if self._group is None:
            return value
        values = [None] * dist.get_world_size(self._group)
        dist.all_gather_object(values, value, self._group)
        return next((item for item in values if item is not None), None)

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
