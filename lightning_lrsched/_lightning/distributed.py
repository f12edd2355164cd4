"""Keep the processes of one run in agreement, also when only one of them fails."""

import gc
import os
import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from enum import IntEnum
from typing import Any

import torch
import torch.distributed as dist

from lightning_lrsched._lightning.imports import LightningModule, Trainer, from_package_of


class Status(IntEnum):
    """The state of a rank in a vote. The worst state of all ranks counts."""

    FINE = 0
    WANTS_TO_STOP = 1
    HAS_BROKEN_WEIGHTS = 2
    DIVERGED = 3
    FAILED = 4


# A peer may be waiting for us in a collective of the module's, and then never answers.
_TIMEOUTS = {Status.DIVERGED: timedelta(seconds=60), Status.FAILED: timedelta(seconds=5)}
_OUT_OF_STEP = "The other ranks had begun a collective that it never joined, so the test cannot go on."
_DESTROYED_GROUPS: list[Any] = []


class PeerError(RuntimeError):
    """Another rank raised."""

    def __init__(self, status: Status = Status.FAILED, cause: str | None = None) -> None:
        # With its text, since a launcher shows only the error of the rank that ends first.
        super().__init__(f"The range test failed on another rank. The state is restored. {cause or ''}".strip())
        self.status = status


def _timeout_of(trainer: Trainer) -> timedelta | None:
    return getattr(trainer.strategy, "_timeout", None)


def new_gloo_group(trainer: Trainer) -> Any:
    """Return a gloo group of our own, or None for one process. All ranks call this together.

    Its collectives cannot be mixed up with the module's, and never wait for a device.
    """
    if trainer.world_size == 1 or not dist.is_initialized():  # XLA has no process group
        return None
    try:
        group = dist.new_group(backend="gloo", timeout=_timeout_of(trainer))
    except RuntimeError as error:
        raise RuntimeError(
            f"lightning_lrsched could not connect the ranks over gloo: {error}\nIf no rank has failed, set"
            " `GLOO_SOCKET_IFNAME` on each node to a network interface on which the others can reach it over TCP."
        ) from error
    _DESTROYED_GROUPS.clear()
    return group


def destroy_gloo_group(group: Any) -> None:
    """Destroy the group, but free it only once the next one has been made, when its threads are idle.

    torch 2.6 joins them while it holds the GIL, which one that has just ended a collective needs to free its tensor.
    """
    if group is not None and dist.is_initialized():
        dist.destroy_process_group(group)
        _DESTROYED_GROUPS.append(group)


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def _collectives_begun() -> dict[tuple[Any, ...], int]:
    """Return the number of collectives that this rank has begun in each of its process groups."""
    counts = {}
    for group, members in dist.distributed_c10d._world.pg_group_ranks.items():
        with suppress(RuntimeError, AttributeError):  # a backend that keeps no count, or a group without this rank
            counts[group.group_name, tuple(members)] = group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return counts


class RankGroup:
    """Exchanges small values between the ranks, over a gloo group of its own.

    Attributes:
        lost_cause: The error of a rank that failed before this one did, and that no vote could bring here.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._group, self._timeout = new_gloo_group(trainer), _timeout_of(trainer) or timedelta.max
        self._has_failed, self._votes = False, 0
        self._cause: str | None = None
        self.lost_cause: str | None = None

    def _worst(self, status: Status, cause: str | None = None) -> Status:
        if self._group is None:
            return status
        if self._has_failed:
            return Status.FAILED
        flag, timeout = torch.tensor([int(status)], device="cpu"), _TIMEOUTS.get(status)
        self._has_failed = True
        _all_reduce_max(flag, self._group, timeout and min(timeout, self._timeout))
        worst = Status(int(flag))
        if worst is Status.FAILED:
            self._cause = self.first_value(cause if status is Status.FAILED else None)
        elif worst is Status.DIVERGED and not self._are_in_step():
            worst, self._cause = Status.FAILED, f"{self.first_value(cause)}{_OUT_OF_STEP}"
        self._has_failed, self._votes = worst is Status.FAILED, self._votes + 1
        return worst

    def _are_in_step(self) -> bool:
        """NCCL does not block the host, so a rank gets here past a collective that the one that raised has missed."""
        ranks = self.all_gather(_collectives_begun())
        return len({pair for counts in ranks for pair in counts.items()}) == len(set().union(*ranks))

    def vote(self, status: Status) -> Status:
        """Return the worst status, or raise if a rank has raised. Call this before each collective of the module."""
        worst = self._worst(status)
        if worst >= Status.DIVERGED:
            raise PeerError(worst, self._cause)
        return worst

    def any(self, condition: bool = False) -> bool:
        """Vote, and return whether the condition holds on any rank."""
        return self.vote(Status.WANTS_TO_STOP if condition else Status.FINE) is Status.WANTS_TO_STOP

    def report_error(self, status: Status, error: BaseException) -> Status:
        """Answer the other ranks' next vote with our own failure, and return the worst status."""
        if self._group is None:
            return status
        if self._cause is not None:
            return Status.FAILED
        first = cause = f"On rank {dist.get_rank()}:\n{''.join(traceback.format_exception(error))}"
        with suppress(RuntimeError):  # for a rank that is stuck in a collective, and will learn only that we are gone
            key = f"lightning_lrsched/error/{self._group.group_name}/{self._votes}"
            first = default_store().compare_set(key, "", cause).decode()
        with suppress(RuntimeError):
            status = self._worst(status, cause)
            if status is not Status.FAILED or self._cause is not None:
                return status
        self._cause, self.lost_cause = first, None if first == cause else first
        return Status.FAILED

    def all_gather(self, value: Any) -> list[Any]:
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

    def first_value(self, value: Any) -> Any:
        """Return the value of the lowest rank whose value is not None."""
        return next((item for item in self.all_gather(value) if item is not None), None)

    def mean(self, losses: list[float], weights: list[int]) -> float:
        """Return the weighted mean over these batches and all ranks."""
        sums = [sum(loss * weight for loss, weight in zip(losses, weights, strict=True)), sum(weights)]
        if self._group is not None:
            tensor = torch.tensor(sums, dtype=torch.float64, device="cpu")
            dist.all_reduce(tensor, group=self._group)
            sums = tensor.tolist()
        return sums[0] / sums[1]

    def close(self) -> None:
        destroy_gloo_group(self._group)


def _all_reduce_max(tensor: torch.Tensor, group: Any, timeout: timedelta | None) -> None:
    """Reduce with a time limit of its own, after which no thread is left waiting."""
    options: Any = dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp.MAX
    if timeout is not None:
        options.timeout = timeout
    group.allreduce([tensor], options).wait()


def all_gather_floats(trainer: Trainer, numbers: list[float], group: Any = None) -> list[list[float]]:
    """Return each number's value on every rank. Without a gloo `group`, the host waits for the device."""
    own = torch.tensor(numbers, dtype=torch.float32, device=trainer.strategy.root_device if group is None else "cpu")
    if not dist.is_initialized():  # XLA
        return trainer.strategy.all_gather(own).reshape(-1, len(numbers)).T.tolist()
    # Not through the strategy, which uses a function that torch has deprecated with a warning.
    rows = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(rows, own, group)
    return torch.stack(rows).T.tolist()


def on_any_rank(trainer: Trainer, condition: bool) -> bool:
    return any(all_gather_floats(trainer, [condition])[0]) if trainer.world_size > 1 else condition


class _CallOnUnpickling:
    def __init__(self, function: Callable[..., None], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call

    def __deepcopy__(self, memo: Any) -> "_CallOnUnpickling":
        return self


def call_in_parent(trainer: Trainer, key: str, function: Callable[..., None], *arguments: Any) -> None:
    """Under `ddp_spawn` or `ddp_fork`, call a function in the parent process when the fit ends. Each key has one call.

    Lightning sends the parent no callback state, but it does send `trainer.state`, pickled.
    """
    if isinstance(trainer.strategy.launcher, from_package_of(trainer, "strategies.launchers._MultiProcessingLauncher")):
        vars(trainer.state).setdefault("lrsched_calls", {})[key] = _CallOnUnpickling(function, *arguments)


def update_parents_module(trainer: Trainer, key: str, update: Callable[[LightningModule], None]) -> None:
    call_in_parent(trainer, key, _update_module, os.getpid(), update)


def _update_module(child: int, update: Callable[[LightningModule], None]) -> None:
    # No hook runs in the parent, so its Trainer can be found only as the one that has started the child.
    for trainer in [each for each in gc.get_objects() if issubclass(type(each), Trainer)]:
        strategy = getattr(trainer, "strategy", None)
        if any(process.pid == child for process in getattr(strategy and strategy.launcher, "procs", ())):
            update(trainer.lightning_module)
