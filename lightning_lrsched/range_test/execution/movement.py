"""Measure how far a trial moves the weights, on a sample of them that is small beside the checkpoint."""

import math
from collections.abc import Callable, Iterable

import torch

from lightning_lrsched._restore.torch_private import local_shard

_SAMPLE = 50_000


class Movement:
    """Make it while the weights are at the checkpoint. Each rank sees its own shard, which may be empty."""

    def __init__(self, weights: Callable[[], Iterable[torch.Tensor]]) -> None:
        self._weights = weights
        self._start = self._middle = self._sample()

    def _sample(self) -> list[torch.Tensor]:
        """Sample each trainable tensor with the same odd stride, so that the sample does not keep to one column."""
        weights = [each for each in self._weights() if each.requires_grad]
        shards = [local_shard(each).detach() for each in weights if not torch.nn.parameter.is_lazy(each)]
        shards = [each for each in shards if each.is_floating_point() and each.layout == torch.strided]
        stride = sum(each.numel() for each in shards) // _SAMPLE | 1
        return [each.reshape(-1)[::stride].to("cpu", torch.float32, copy=True) for each in shards]

    def mark_the_middle(self) -> None:
        """Call this when half of a trial's updates are made."""
        self._middle = self._sample()

    def norms(self) -> tuple[float, float, float]:
        """Return the norm of the weights at the start, and their distance from the start and from the middle."""
        now = self._sample()
        return _norm(self._start), _distance(self._start, now), _distance(self._middle, now)


def _norm(tensors: Iterable[torch.Tensor]) -> float:
    return math.hypot(*(float(each.norm()) for each in tensors))


def _distance(before: list[torch.Tensor], after: list[torch.Tensor]) -> float:
    """Weights that have been made or replaced in between give 0."""
    is_alike = [each.shape for each in before] == [each.shape for each in after]
    return _norm(new - old for old, new in zip(before, after, strict=True)) if is_alike else 0.0


def relative_distances(ranks: list[tuple[float, float, float]], shares: list[float]) -> tuple[float, float]:
    """Return the `distance` and the `late_distance` of a trial.

    Args:
        ranks: Each rank's `norms`.
        shares: The rate of each of the trial's updates, as a share of its peak.
    """
    size, whole, late = (math.hypot(*norms) for norms in zip(*ranks, strict=True))
    if not (size > 0 and math.isfinite(whole + late)):
        return 0.0, 0.0
    second_half = shares[len(shares) // 2 :]
    return whole / size, late / size * len(second_half) / (sum(second_half) or math.inf)
