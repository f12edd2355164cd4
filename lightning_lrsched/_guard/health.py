"""Whether the weights are finite, and keeping a bad batch from them."""

import math
from collections.abc import Iterable
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_lrsched._core.rates import Rates
from lightning_lrsched._lightning.engines import engine_of
from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched._lightning.weights import measurable, weights_of
from lightning_lrsched._restore.torch_private import lasting_buffers, stored_values


class Health(NamedTuple):
    """That of one rank, or of all."""

    has_finite_weights: bool
    has_finite_buffers: bool
    norm: float

    @property
    def is_finite(self) -> bool:
        """Whether both are."""
        return self.has_finite_weights and self.has_finite_buffers

    @classmethod
    def of_all(cls, ranks: list["Health"]) -> "Health":
        """The worst, and the largest norm."""
        weights, buffers, norms = zip(*ranks, strict=True)
        return cls(all(weights), all(buffers), max(norms))


class Examiner:
    """A tensor that was not finite when first seen, such as a weight that forbids a move, is meant to be so."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._were_finite: dict[object, bool] = {}

    def examine(self) -> Health:
        """This waits for the device."""
        engine_of(self._trainer).show_shards()
        modules = list(self._trainer.lightning_module.modules())
        weights = measurable((id(weight), weight) for weight in weights_of(self._trainer, modules))
        buffers = measurable(((id(of), name), each) for of in modules for name, each in lasting_buffers(of).items())
        norms = self._judged(weights, [_norm(weight) for weight in weights.values()])
        tops = self._judged(buffers, [_top(each, key) for key, each in buffers.items()])
        return Health(all(norm < math.inf for norm in norms), all(top < math.inf for top in tops), math.hypot(*norms))

    def _judged(self, keys: Iterable[object], figures: list[Tensor]) -> list[float]:
        values = torch.stack([each.float().to(figures[0].device) for each in figures]).tolist() if figures else []
        pairs = zip(keys, values, strict=True)
        return [value for key, value in pairs if self._were_finite.setdefault(key, value < math.inf)]


def _top(buffer: Tensor, key: Any) -> Tensor:
    """NaN if it is broken. Infinity is a usual value in a buffer, but for a batch norm's variance."""
    top = buffer.abs().amax() if buffer.is_complex() else buffer.amax()
    return top if key[1] == "running_var" else top.clamp(max=0)


def _norm(tensor: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(tensor, dtype=torch.float32 if tensor.dtype == torch.float16 else None)
    return norm


def sieve(optimizer: Optimizer) -> Tensor | None:
    """Zero all its gradients if one is not finite. Returns whether they were, without waiting for the device."""
    weights = chain.from_iterable(Rates(optimizer).parameter_lists())
    gradients = [stored_values(weight.grad).detach() for weight in weights if weight.grad is not None]
    if not gradients:
        return None
    is_sound = torch.stack([_norm(each).to(gradients[0].device) for each in gradients]).isfinite().all()
    for gradient in gradients:
        gradient.masked_fill_(~is_sound.to(gradient.device), 0)
    return is_sound
