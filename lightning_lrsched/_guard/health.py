"""Whether the weights, the optimizers' state and the buffers are finite."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_lrsched._lightning.engines import engine_of
from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched._lightning.weights import default_norm, measurable, norms_of, weights_of
from lightning_lrsched._restore.torch_private import lasting_buffers


class Health(NamedTuple):
    """The result of a check, on one rank or on all.

    Attributes:
        has_finite_weights: Whether the weights and the optimizers' state are finite.
        norm: The norm of the weights, or their `default_norm` if that is more.
    """

    has_finite_weights: bool
    has_finite_buffers: bool
    norm: float

    @property
    def is_finite(self) -> bool:
        """Whether the weights, the optimizers' state and the buffers are all finite."""
        return self.has_finite_weights and self.has_finite_buffers

    @classmethod
    def of_all(cls, ranks: list["Health"]) -> "Health":
        """Join the results of all ranks."""
        weights, buffers, norms = zip(*ranks, strict=True)
        return cls(all(weights), all(buffers), math.hypot(*norms))


class HealthCheck:
    """A weight or buffer that is not finite when first seen, such as one that forbids a move, is meant to be so."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._engine = trainer, engine_of(trainer)
        self._was_finite: dict[object, bool] = {}

    def run(self) -> Health:
        """Check this rank's tensors. This waits for the device."""
        self._engine.show_shards()
        modules = list(self._trainer.lightning_module.modules())
        weights = measurable((id(weight), weight) for weight in weights_of(self._trainer, modules))
        buffers = measurable(((id(of), name), each) for of in modules for name, each in lasting_buffers(of).items())
        states = [state for optimizer in self._engine.optimizers for state in getattr(optimizer, "state", {}).values()]
        entries = [each for state in states if isinstance(state, dict) for each in state.values()]
        moments = measurable(enumerate(each for each in entries if isinstance(each, Tensor) and each.ndim))
        figures = [*norms_of([*weights.values()]), *(_nan_if_broken(each, name) for (_, name), each in buffers.items())]
        figures += norms_of([*moments.values()])
        device = self._trainer.strategy.root_device
        values = iter(torch.stack([each.float().to(device) for each in figures]).tolist() if figures else ())
        norms, marks = (
            [
                value
                for key, value in zip(keys, values, strict=False)
                if self._was_finite.setdefault(key, value < math.inf)
            ]
            for keys in (weights, buffers)
        )
        is_finite = all(value < math.inf for value in (*norms, *values))
        norm = max(math.hypot(*norms), math.hypot(*map(default_norm, weights.values())))
        return Health(is_finite, all(mark < math.inf for mark in marks), norm)


def _nan_if_broken(buffer: Tensor, name: str) -> Tensor:
    """Return NaN or infinity if the buffer is broken. Infinity is a usual value, except in a batch norm's variance."""
    top = buffer.abs().amax() if buffer.is_complex() else buffer.amax()
    return top if name == "running_var" else top.clamp(max=0)
