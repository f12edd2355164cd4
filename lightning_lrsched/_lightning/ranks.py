"""Keeping the processes of one run in agreement, also when only one of them fails."""

import time
import traceback
from contextlib import suppress
from datetime import timedelta
from enum import IntEnum
from typing import Any

import torch
import torch.distributed as dist

from lightning_lrsched._lightning.flavour import Trainer


class Status(IntEnum):
    """The worst one of all ranks counts."""

    FINE = 0
    WANTS_TO_STOP = 1
    HAS_BROKEN_WEIGHTS = 2
    DIVERGED = 3
    FAILED = 4


# A peer may be waiting for us in a collective of the module's, and then never answers.
_PATIENCE = {Status.DIVERGED: timedelta(seconds=60), Status.FAILED: timedelta(seconds=5)}
_OUT_OF_STEP = "The other ranks had begun a collective that it never joined, so the test cannot go on."
_RETIRED: list[Any] = []
_SIGNING_POLLS = 30  # a rank's host may run ahead of its device


class PeerError(RuntimeError):
    """Another rank raised."""

    def __init__(self, status: Status = Status.FAILED, cause: str | None = None) -> None:
        # With its text, since a launcher shows only the error of the rank that ends first.
        super().__init__(f"The range test failed on another rank. The state is restored. {cause or ''}".strip())
        self.status = status


def _timeout_of(trainer: Trainer) -> timedelta | None:
    return getattr(trainer.strategy, "_timeout", None)


def side_group(trainer: Trainer) -> Any:
    """A gloo group of our own, or None for one process. All ranks call this together.

    It cannot be mixed up with the module's collectives, and never waits for a device.
    """
    if trainer.world_size == 1 or not dist.is_initialized():  # which it is not under XLA
        return None
    try:
        group = dist.new_group(backend="gloo", timeout=_timeout_of(trainer))
    except RuntimeError as error:
        raise RuntimeError(
            f"lightning_lrsched could not connect the ranks over gloo: {error}\nIf no rank has failed, set"
            " `GLOO_SOCKET_IFNAME` on each node to a network interface on which the others can reach it over TCP."
        ) from error
    _RETIRED.clear()
    return group


def retire(group: Any) -> None:
    """Give a side group up. It is freed only once the next one has been made, when its threads are idle.

    torch 2.6 joins them while it holds the GIL, which one that has just ended a collective needs to free its tensor.
    """
    if group is not None and dist.is_initialized():
        dist.destroy_process_group(group)
        _RETIRED.append(group)


def _store() -> Any:
    return dist.distributed_c10d._get_default_store()


def _collectives_begun() -> dict[tuple[Any, ...], int]:
    """In each of this rank's process groups."""
    counts = {}
    for group, members in dist.distributed_c10d._world.pg_group_ranks.items():
        with suppress(RuntimeError, AttributeError):  # a backend that keeps no count, or a group without this rank
            counts[group.group_name, tuple(members)] = group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return counts


class Ranks:
    """Votes and small exchanges over a side group.

    Attributes:
        lost_cause: The error of a rank that failed before this one did, and that no vote could bring here.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._group, self._timeout = side_group(trainer), _timeout_of(trainer) or timedelta.max
        self._has_failed, self._votes = False, 0
        self._cause: str | None = None
        self.lost_cause: str | None = None

    def _worst(self, status: Status, cause: str | None = None) -> Status:
        if self._group is None:
            return status
        if self._has_failed:
            return Status.FAILED
        flag, patience = torch.tensor([int(status)], device="cpu"), _PATIENCE.get(status)
        self._has_failed = True
        all_reduce_max(flag, self._group, patience and min(patience, self._timeout))
        worst = Status(int(flag))
        if worst is Status.FAILED:
            self._cause = self.first(cause if status is Status.FAILED else None)
        elif worst is Status.DIVERGED and not self._are_in_step():
            worst, self._cause = Status.FAILED, f"{self.first(cause)}{_OUT_OF_STEP}"
        self._has_failed, self._votes = worst is Status.FAILED, self._votes + 1
        return worst

    def _are_in_step(self) -> bool:
        """NCCL does not block the host, so a rank gets here past a collective that the one that raised has missed."""
        ranks = self.each(_collectives_begun())
        return len({pair for counts in ranks for pair in counts.items()}) == len(set().union(*ranks))

    def vote(self, status: Status) -> Status:
        """The worst of all. Raises if a rank has. Call this before each collective that it would now never reach."""
        worst = self._worst(status)
        if worst >= Status.DIVERGED:
            raise PeerError(worst, self._cause)
        return worst

    def check(self, wants_to_stop: bool = False) -> bool:
        """A vote on whether any rank wants to stop."""
        return self.vote(Status.WANTS_TO_STOP if wants_to_stop else Status.FINE) is Status.WANTS_TO_STOP

    def tell(self, status: Status, error: BaseException) -> Status:
        """Meet the other ranks' next vote with our own failure. Returns the worst status."""
        if self._group is None:
            return status
        if self._cause is not None:
            return Status.FAILED
        first = cause = f"On rank {dist.get_rank()}:\n{''.join(traceback.format_exception(error))}"
        with suppress(RuntimeError):  # for a rank that is stuck in a collective, and will learn only that we are gone
            key = f"lightning_lrsched/error/{self._group.group_name}/{self._votes}"
            first = _store().compare_set(key, "", cause).decode()
        with suppress(RuntimeError):
            status = self._worst(status, cause)
            if status is not Status.FAILED or self._cause is not None:
                return status
        self._cause, self.lost_cause = first, None if first == cause else first
        return Status.FAILED

    def each(self, value: Any) -> list[Any]:
        """The value of every rank."""
        if self._group is None:
            return [value]
        values = [None] * dist.get_world_size(self._group)
        dist.all_gather_object(values, value, self._group)
        return values

    def to_rank_zero(self, value: Any) -> list[Any]:
        """Return the value of every rank on rank 0, and an empty list elsewhere."""
        if self._group is None:
            return [value]
        values = [None] * dist.get_world_size(self._group) if dist.get_rank() == 0 else None
        dist.gather_object(value, values, 0, self._group)
        return values or []

    def first(self, value: Any) -> Any:
        """The value of the lowest rank that has one."""
        return next((item for item in self.each(value) if item is not None), None)

    def mean(self, losses: list[float], weights: list[int]) -> float:
        """The weighted mean over these batches and all ranks."""
        sums = [sum(loss * weight for loss, weight in zip(losses, weights, strict=True)), sum(weights)]
        if self._group is not None:
            tensor = torch.tensor(sums, dtype=torch.float64, device="cpu")
            dist.all_reduce(tensor, group=self._group)
            sums = tensor.tolist()
        return sums[0] / sums[1]

    def close(self) -> None:
        """Give the group up."""
        retire(self._group)


def all_reduce_max(tensor: torch.Tensor, group: Any, timeout: timedelta | None) -> None:
    """`dist.all_reduce` with a time limit of its own, after which no thread is left waiting."""
    options: Any = dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp.MAX
    if timeout is not None:
        options.timeout = timeout
    group.allreduce([tensor], options).wait()


def gather(trainer: Trainer, numbers: list[float], group: Any = None) -> list[list[float]]:
    """For each of the numbers, its value on every rank. Without a side `group`, the host waits for the device."""
    own = torch.tensor(numbers, dtype=torch.float32, device=trainer.strategy.root_device if group is None else "cpu")
    if not dist.is_initialized():  # XLA
        return trainer.strategy.all_gather(own).reshape(-1, len(numbers)).T.tolist()
    # Not through the strategy, which uses a function that torch has deprecated with a warning.
    rows = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(rows, own, group)
    return torch.stack(rows).T.tolist()


class Signature:
    """Each rank signs for what it does alone. That takes no collective, in which a lone rank would wait for ever."""

    def __init__(self, what: str) -> None:
        self._key = f"lightning_lrsched/{what}"
        self._add(1)

    def _add(self, amount: int) -> int:
        return int(_store().add(self._key, amount))

    def is_from_all(self) -> bool:
        """Ask once an update has brought the ranks together."""
        for _ in range(_SIGNING_POLLS):
            if self._add(0) % dist.get_world_size() == 0:
                return True
            time.sleep(0.1)
        return False
