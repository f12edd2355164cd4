"""How a trial moves the weights, from a sample of them that is small beside the checkpoint."""

import math
from collections.abc import Callable, Iterable

import torch

from lightning_lrsched._restore.torch_private import local_shard

_SAMPLE = 50_000
_SAME_SIZE, _MOST = 0.05, 0.9  # steps within this of the median count as equal, and this share of them as all
_FEWEST_MOVED = 16


class Movement:
    """Make it while the weights are at the checkpoint. Each rank sees its own shard, which may be empty.

    Attributes:
        is_sign_based: None if too few of this rank's weights have moved to tell.
    """

    def __init__(self, weights: Callable[[], Iterable[torch.Tensor]]) -> None:
        self._weights = weights
        self._start = self._last = self._sample()
        self.is_sign_based: bool | None = None

    def _sample(self) -> list[torch.Tensor]:
        """Of each trainable tensor, with the same odd stride, so that it does not keep to one column."""
        weights = [each for each in self._weights() if each.requires_grad]
        shards = [local_shard(each).detach() for each in weights if not torch.nn.parameter.is_lazy(each)]
        shards = [each for each in shards if each.is_floating_point() and each.layout == torch.strided]
        stride = sum(each.numel() for each in shards) // _SAMPLE | 1
        return [each.reshape(-1)[::stride].to("cpu", torch.float32, copy=True) for each in shards]

    def _since(self, before: list[torch.Tensor]) -> list[torch.Tensor]:
        """Nothing for weights that have been made or replaced since."""
        now = self._sample()
        is_alike = [each.shape for each in now] == [each.shape for each in before]
        return [new - old for new, old in zip(now, before, strict=True)] if is_alike else []

    def before_an_update(self) -> None:
        """Call this, and then `after_the_update`, once in a trial."""
        self._last = self._sample()

    def after_the_update(self) -> None:
        """Each tensor is judged alone, since groups differ in their rates."""
        steps = [step[step != 0].abs() for step in self._since(self._last)]
        alike = [(step / step.median() - 1).abs() < _SAME_SIZE for step in steps if len(step) >= _FEWEST_MOVED]
        self.is_sign_based = float(torch.cat(alike).float().mean()) > _MOST if alike else None

    def lengths(self) -> tuple[float, float]:
        """The weights' size at the start, and their distance from there."""
        size, distance = (
            math.hypot(*(float(each.norm()) for each in part)) for part in (self._start, self._since(self._start))
        )
        return size, distance


def of_all(ranks: list[tuple[float, float, bool | None]]) -> tuple[float, bool]:
    """From each rank's `lengths` and `is_sign_based`: the distance as a multiple of the size, and the first verdict."""
    sizes, distances, verdicts = zip(*ranks, strict=True)
    size, distance = math.hypot(*sizes), math.hypot(*distances)
    travel = distance / size if size > 0 and math.isfinite(distance) else 0.0
    return travel, next((verdict for verdict in verdicts if verdict is not None), False)
