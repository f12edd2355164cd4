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
            weights = dense_float_values(enumerate(self._weights)).values()
            self._addresses, self._views = addresses, list(map(_spread, weights))
            pairs = zip(weights, self._views, strict=True)
            self._least_norm = math.hypot(
                *(_default_norm(of) * math.sqrt(len(view) / of.numel()) for of, view in pairs)
            )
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
        before = last.where(self._norm(before) > EXPLOSIVE_GROWTH * self._norm(last), before)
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


def _default_norm(weight: Tensor) -> float:
    """Return the norm that torch's default initialization gives a matrix or kernel of this shape, and 0 for a vector.

    Weights that start at or near zero grow by large factors in any run, so growth is measured from this norm.
    """
    return math.sqrt(len(weight) / 3) if weight.ndim > 1 else 0.0


class Health(NamedTuple):
    """The result of a check, on one rank or on all.

    Attributes:
        has_finite_weights: Whether the weights and the optimizers' state are finite.
        norm: The norm of the weights, or their `_default_norm` if that is more.
    """

    has_finite_weights: bool
    has_finite_buffers: bool
    norm: float

    @property
    def is_finite(self) -> bool:
        return self.has_finite_weights and self.has_finite_buffers

    @classmethod
    def of_all(cls, ranks: list["Health"]) -> "Health":
        """Join the results of all ranks."""
        weights, buffers, norms = zip(*ranks, strict=True)
        return cls(all(weights), all(buffers), math.hypot(*norms))


class HealthCheck:
    """A weight or buffer that is not finite when first seen, such as one that forbids a move, is meant to be so."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._adapter = trainer, adapter_for(trainer)
        self._total = TotalNorm(trainer.strategy.root_device)

    def run(self) -> Health:
        """Check this rank's tensors. This waits for the device."""
        self._adapter.expose_shards()
        modules = list(self._trainer.lightning_module.modules())
        weights = dense_float_values((id(weight), weight) for weight in get_weights(self._trainer, modules))
        buffers = dense_float_values(
            ((id(of), name), each) for of in modules for name, each in persistent_buffers(of).items()
        )
        states = [state for optimizer in self._adapter.optimizers for state in getattr(optimizer, "state", {}).values()]
        entries = [each for state in states if isinstance(state, dict) for each in state.values()]
        moments = dense_float_values(enumerate(each for each in entries if isinstance(each, Tensor) and each.ndim))
        norms, marks = norms_by_key(weights), {key: _nan_if_broken(each, key[1]) for key, each in buffers.items()}
        self._total.exclude_nonfinite({**norms, **marks})
        totals = [self._total.of(each) for each in (norms, norms_by_key(moments), marks)]
        norm, of_moments, of_buffers = torch.stack(totals).tolist()
        least = math.hypot(*map(_default_norm, weights.values()))
        return Health(math.isfinite(norm + of_moments), math.isfinite(of_buffers), max(norm, least))


def _nan_if_broken(buffer: Tensor, name: str) -> Tensor:
    """Return 0, or NaN if the buffer is broken. Infinity is a usual value, except in a batch norm's variance."""
    top = buffer.abs().amax() if buffer.is_complex() else buffer.amax()
    return 0 * (top if name == "running_var" else top.clamp(-1, 1))
