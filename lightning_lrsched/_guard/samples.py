"""How far the weights move in each update, and whether other code changes them between updates."""

import math

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_lrsched._guard.detector import TENFOLD
from lightning_lrsched._lightning.weights import default_norm, measurable
from lightning_lrsched._restore.storage import is_dense
from lightning_lrsched._restore.torch_private import local_shard

_PER_TENSOR = 256
_UNUSUAL = 5.0  # times the recent changes between updates, such as those of a moving average
_MEMORY = 0.9


class WeightSampler:
    """Reads a few elements of each weight before and after each update, without waiting for the device."""

    def __init__(self, weights: list[Tensor], device: torch.device) -> None:
        self._device = device
        self._weights = [each for each in weights if not is_lazy(each) and is_dense(local_shard(each).data)]
        self._addresses: list[int] | None = None
        self._views: list[Tensor] = []
        self._least_norm = 0.0
        self._before: Tensor | None = None
        self._after: Tensor | None = None
        self._usual_change = torch.zeros((), dtype=torch.float32, device=device)
        self._last = self._sample()

    def _sample(self) -> Tensor:
        addresses = [local_shard(weight).data_ptr() for weight in self._weights]
        if addresses != self._addresses:  # a weight's `.data` was assigned
            weights = measurable(enumerate(self._weights)).values()
            self._addresses, self._views = addresses, list(map(_spread, weights))
            pairs = zip(weights, self._views, strict=True)
            self._least_norm = math.hypot(*(default_norm(of) * math.sqrt(len(view) / of.numel()) for of, view in pairs))
        on_device = [view if view.device == self._device else view.to(self._device) for view in self._views]
        return torch.cat([self._usual_change.new_zeros(1), *on_device]).float()

    def before_step(self) -> None:
        """Take the first sample, unless an earlier optimizer step of this update has."""
        if self._before is None:
            self._before = self._sample()

    def after_step(self) -> None:
        """Take the second sample."""
        self._after = self._sample()

    def end_update(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the norm of the update, the norm of the weights before it, and whether they were edited on purpose."""
        after = self._sample() if self._after is None else self._after
        last = self._last if self._last.shape == after.shape else after
        before = self._before if self._before is not None and self._before.shape == after.shape else last
        self._last, self._before, self._after = after, None, None
        # Nobody multiplies the weights' norm by ten on purpose, so that counts as a part of the update.
        before = last.where(self._norm(before) > TENFOLD * self._norm(last), before)
        step, change = (after - before).nan_to_num(0.0), (before - last).nan_to_num(0.0).abs().max()
        is_edit = change > step.abs().max().maximum(_UNUSUAL * self._usual_change)
        self._usual_change = change.maximum(_MEMORY * self._usual_change)
        return step.norm(), self._norm(before), is_edit

    def _norm(self, sample: Tensor) -> Tensor:
        """Leave out infinite weights, such as those that forbid a move."""
        norm: Tensor = sample.nan_to_num(math.nan, 0.0, 0.0).norm().clamp(min=self._least_norm)
        return norm

    def restart(self) -> None:
        """Take the present weights as the last ones, because a rollback is no edit."""
        self._last, self._before, self._after = self._sample(), None, None


def _spread(weight: Tensor) -> Tensor:
    """Return a view of at most 256 elements from all over the weight."""
    real = torch.view_as_real(weight) if weight.is_complex() else weight
    in_memory_order = real.permute(sorted(range(real.ndim), key=real.stride, reverse=True))
    while not in_memory_order.is_contiguous():  # a slice of a larger tensor has gaps
        in_memory_order = in_memory_order[0]
    flat = in_memory_order.view(-1)
    return flat[:: math.ceil(len(flat) / _PER_TENSOR) | 1]  # an odd stride does not follow one column
