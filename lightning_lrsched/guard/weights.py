"""Measure how far each update moves the weights, and check whether the model is finite."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_lrsched._lightning.imports import Trainer
from lightning_lrsched._lightning.trainer import adapter_for
from lightning_lrsched._lightning.weights import TotalNorm, dense_float_values, get_weights, norms_by_key
from lightning_lrsched._snapshot.storage import is_dense
from lightning_lrsched._torch_internals import local_shard, persistent_buffers
from lightning_lrsched.guard.detector import EXPLOSIVE_GROWTH

_SAMPLES_PER_TENSOR = 256
# A change of the weights between two updates is an edit if it is so many times the usual such change.
# That sets a reset or pruning apart from a moving average, which changes the weights after every update.
_EDIT_RATIO = 5.0
_USUAL_CHANGE_DECAY = 0.9


class WeightSampler:
    """Reads a few elements of each weight before and after each update, without waiting for the device."""

    def __init__(self, weights: list[Tensor], device: torch.device) -> None:
        self._device = device
        self._weights = [each for each in weights if not is_lazy(each) and is_dense(local_shard(each).data)]
        self._addresses: list[int] | None = None
        self._views: list[Tensor] = []
        self._min_norm = 0.0
        self._before: Tensor | None = None
        self._after: Tensor | None = None
        self._usual_change = torch.zeros((), dtype=torch.float32, device=device)
        self._last = self._sample()

    def _sample(self) -> Tensor:
        addresses = [local_shard(weight).data_ptr() for weight in self._weights]
        if addresses != self._addresses:  # a weight's `.data` was assigned
            weights = dense_float_values(enumerate(self._weights)).values()
            self._addresses, self._views = addresses, list(map(_sample_view, weights))
            shares = [len(view) / weight.numel() for weight, view in zip(weights, self._views, strict=True)]
            norms = [_default_norm(weight) * math.sqrt(share) for weight, share in zip(weights, shares, strict=True)]
            self._min_norm = math.hypot(*norms)
        on_device = [view if view.device == self._device else view.to(self._device) for view in self._views]
        return torch.cat([self._usual_change.new_zeros(1), *on_device]).float()

    def before_step(self) -> None:
        """Sample the weights, unless another optimizer has stepped already in this update."""
        if self._before is None:
            self._before = self._sample()

    def after_step(self) -> None:
        self._after = self._sample()

    def end_update(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the norm of the update, the earlier norm of the weights, and whether other code has edited them."""
        after = self._sample() if self._after is None else self._after
        last = self._last if self._last.shape == after.shape else after
        before = self._before if self._before is not None and self._before.shape == after.shape else last
        self._last, self._before, self._after = after, None, None
        # Nobody multiplies the weights' norm by ten on purpose, so such a change counts as a part of the update.
        before = last.where(self._norm(before) > EXPLOSIVE_GROWTH * self._norm(last), before)
        step, change = (after - before).nan_to_num(0.0), (before - last).nan_to_num(0.0).abs().max()
        is_edit = change > step.abs().max().maximum(_EDIT_RATIO * self._usual_change)
        self._usual_change = change.maximum(_USUAL_CHANGE_DECAY * self._usual_change)
        return step.norm(), self._norm(before), is_edit

    def _norm(self, sample: Tensor) -> Tensor:
        """Return the sample's norm without infinite weights, such as a mask that forbids a transition."""
        norm: Tensor = sample.nan_to_num(math.nan, 0.0, 0.0).norm().clamp(min=self._min_norm)
        return norm

    def restart(self) -> None:
        """Start from the present weights, so that a rollback does not count as an edit."""
        self._last, self._before, self._after = self._sample(), None, None


def _sample_view(weight: Tensor) -> Tensor:
    """Return a view of at most 256 elements from all over the weight."""
    real = torch.view_as_real(weight) if weight.is_complex() else weight
    in_memory_order = real.permute(sorted(range(real.ndim), key=real.stride, reverse=True))
    while not in_memory_order.is_contiguous():  # a slice of a larger tensor has gaps
        in_memory_order = in_memory_order[0]
    flat = in_memory_order.view(-1)
    return flat[:: math.ceil(len(flat) / _SAMPLES_PER_TENSOR) | 1]  # an odd stride does not follow one column


def _default_norm(weight: Tensor) -> float:
    """Return the norm that torch's default initialization gives a matrix or kernel of this shape, and 0 for a vector.

    Weights that start at or near zero grow by large factors in any run, so growth is measured from this norm.
    """
    return math.sqrt(len(weight) / 3) if weight.ndim > 1 else 0.0


class Health(NamedTuple):
    """Says whether the model is finite, on one rank or on all ranks.

    Attributes:
        has_finite_weights: Whether the weights and the optimizers' state are finite.
        norm: The norm of the weights, or their `_default_norm` if that is larger.
    """

    has_finite_weights: bool
    has_finite_buffers: bool
    norm: float

    @property
    def is_finite(self) -> bool:
        return self.has_finite_weights and self.has_finite_buffers


class HealthCheck:
    """Checks the model for NaN and infinity. It ignores a tensor that is not finite from the start, such as a mask."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._adapter = trainer, adapter_for(trainer)
        self._total = TotalNorm(trainer.strategy.root_device)

    def measure(self) -> Health:
        """Check this rank's tensors. This waits for the device."""
        self._adapter.expose_shards()
        modules = list(self._trainer.lightning_module.modules())
        weights = dense_float_values((id(weight), weight) for weight in get_weights(self._trainer, modules))
        buffers = dense_float_values(
            ((id(module), name), buffer) for module in modules for name, buffer in persistent_buffers(module).items()
        )
        states = [state for optimizer in self._adapter.optimizers for state in getattr(optimizer, "state", {}).values()]
        entries = [each for state in states if isinstance(state, dict) for each in state.values()]
        moments = dense_float_values(enumerate(each for each in entries if isinstance(each, Tensor) and each.ndim))
        weight_norms = norms_by_key(weights)
        buffer_flags = {key: _nan_if_broken(buffer, name=key[1]) for key, buffer in buffers.items()}
        self._total.exclude_nonfinite({**weight_norms, **buffer_flags})
        totals = [self._total.of(each) for each in (weight_norms, norms_by_key(moments), buffer_flags)]
        norm, moments_norm, buffers_flag = torch.stack(totals).tolist()
        min_norm = math.hypot(*map(_default_norm, weights.values()))
        return Health(math.isfinite(norm + moments_norm), math.isfinite(buffers_flag), max(norm, min_norm))


def _nan_if_broken(buffer: Tensor, name: str) -> Tensor:
    """Return 0, or NaN if the buffer is broken. Infinity is a usual value, except in a batch norm's variance."""
    top = buffer.abs().amax() if buffer.is_complex() else buffer.amax()
    return 0 * (top if name == "running_var" else top.clamp(-1, 1))
