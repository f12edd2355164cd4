"""Keeping a bad gradient from the weights. The filter computes on the gradient's device, and never waits for it."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_lrsched._lightning.engines import engine_of
from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched._lightning.weights import gradient_norm, gradients_of, read_if_on_cpu
from lightning_lrsched._restore.torch_private import multiply_all

_ACCEPTED, _LATEST = 100, 5
_MEMORY = 0.999  # for each update, the share that is left of the count of moderate spikes


class Gradient(NamedTuple):
    """What the filter found before one optimizer step.

    Attributes:
        norm: The norm before the filter.
        is_spike: Whether the gradient was scaled down or dropped. An overflow under a gradient scaler is no spike.
    """

    norm: Tensor
    is_spike: Tensor


class SpikeFilter:
    """Scales a gradient whose norm is above `threshold` times the recent level down to that level.

    The level is the largest norm that was accepted in the last 100 updates, or the median of the last 5 norms if that
    is more. So a rise that lasts is the new level after 3 updates.

    Attributes:
        levels: For each optimizer, one tensor with all that the filter remembers. It is replaced, never written to.
    """

    def __init__(self, trainer: Trainer, threshold: float | None, stored: Mapping[str, list[float]]) -> None:
        self._trainer, self._engine, self._threshold = trainer, engine_of(trainer), threshold
        device = trainer.strategy.root_device
        self.levels = {key: torch.tensor(each, dtype=torch.float32, device=device) for key, each in stored.items()}

    def check(self, optimizer: Optimizer, key: str) -> Gradient:
        """Measure the optimizer's gradient against the level under `key`, and scale it in place if it is a spike."""
        norm = gradient_norm(self._trainer, optimizer)
        if self._threshold is None:
            return Gradient(norm, torch.zeros_like(norm, dtype=torch.bool))
        memory = self.levels[key] if key in self.levels else norm.new_zeros(_ACCEPTED + _LATEST + 2)
        factor, self.levels[key] = _limit(norm, memory, self._threshold)
        is_spike = factor != 1
        if read_if_on_cpu(is_spike) is not False:
            gradients = gradients_of(optimizer)
            multiply_all(gradients, factor)
            for gradient in () if self._engine.has_scaler else gradients:  # a scaler has to find its overflows
                gradient.nan_to_num_(0.0, 0.0, 0.0)
        return Gradient(norm, is_spike & norm.isfinite() if self._engine.has_scaler else is_spike)

    def as_data(self) -> dict[str, list[float]]:
        """Return the levels as plain data."""
        return {key: memory.tolist() for key, memory in self.levels.items()}


def _limit(norm: Tensor, memory: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    """Return the factor for a gradient of this norm, and the filter's next memory."""
    accepted, latest, peak, repeats = torch.split(memory, [_ACCEPTED, _LATEST, 1, 1])
    level = accepted.max().maximum(latest.sort().values[_LATEST // 2])
    is_finite, norm = norm.isfinite(), norm.nan_to_num(0.0, 0.0).reshape(1)
    is_high = (norm > threshold * level) & (level > 0)
    # Moderate spikes that keep coming are part of the task, as with a rare class or a penalty on every 16th update.
    is_moderate = is_high & (norm <= threshold * peak.maximum(threshold * level))
    repeats = _MEMORY * repeats + is_moderate
    is_spike = is_high & ~(is_moderate & (repeats > 2))
    # A gradient of 0, as under sparse rewards, says nothing about the size of the others.
    accepted = accepted.where(is_spike | (norm == 0), torch.cat([accepted[1:], norm]))
    factor = (level / norm).where(is_spike, is_finite.to(norm.dtype))
    return factor[0], torch.cat([accepted, latest[1:], norm, peak.maximum(accepted[-1]), repeats])
