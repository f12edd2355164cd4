"""Keeping a bad gradient from the weights. The filter computes on the gradient's device, and never waits for it."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_lrsched._lightning.engines import engine_of
from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched._lightning.weights import gradient_norm, gradients_of, read_if_on_cpu
from lightning_lrsched._restore.torch_private import multiply_all

_ACCEPTED_COUNT, _LATEST_COUNT = 100, 5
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

    The level is the largest norm that was accepted in the last 100 updates. While 3 of the last 5 norms are above it,
    it follows them, by a factor of `threshold` at most in each update. So a rise that lasts soon is the new level.

    A spike is moderate up to `threshold` squared times the level, or `threshold` times the run's largest accepted norm.
    The third moderate spike in about a thousand updates passes: such batches are part of the task, as a rare class is.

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
        factor = self.factor_for(norm, key)
        is_spike = factor != 1
        if read_if_on_cpu(is_spike) is not False:
            gradients = gradients_of(optimizer)
            multiply_all(gradients, factor)
            for gradient in () if self._engine.has_scaler else gradients:  # a scaler has to find its overflows
                gradient.nan_to_num_(0.0, 0.0, 0.0)
        return Gradient(norm, is_spike & norm.isfinite() if self._engine.has_scaler else is_spike)

    def factor_for(self, norm: Tensor, key: str) -> Tensor:
        """Take in a norm, and return the factor for it: 1, less for a spike, and 0 if it is not finite."""
        memory = self.levels[key] if key in self.levels else norm.new_zeros(_ACCEPTED_COUNT + _LATEST_COUNT + 2)
        factor, self.levels[key] = _limit(norm, memory, self._threshold or math.inf)
        return factor

    def as_data(self) -> dict[str, list[float]]:
        """Return the levels as plain data."""
        return {key: memory.tolist() for key, memory in self.levels.items()}


def _limit(norm: Tensor, memory: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    """Return the factor for a gradient of this norm, and the filter's next memory."""
    accepted, latest, peak, repeats = torch.split(memory, [_ACCEPTED_COUNT, _LATEST_COUNT, 1, 1])
    highest = accepted.max()
    level = latest.sort().values[_LATEST_COUNT // 2].clamp(highest, threshold * highest)
    is_finite, norm = norm.isfinite(), norm.nan_to_num(0.0, 0.0).reshape(1)
    is_high = (norm > threshold * level) & (level > 0)
    is_moderate = is_high & (norm <= threshold * peak.maximum(threshold * highest))
    repeats = _MEMORY * repeats + is_moderate
    is_spike = is_high & ~(is_moderate & (repeats > 2))
    # A spike adds only a level that has risen.
    # A gradient of 0, as under sparse rewards, says nothing about the size of the others.
    extends_the_window = (level > highest).where(is_spike, norm > 0)
    accepted = torch.cat([accepted[1:], level.where(is_spike, norm)]).where(extends_the_window, accepted)
    factor = (level / norm).where(is_spike, is_finite.to(norm.dtype))
    peak = peak.maximum(accepted[-1] * (level > 0))  # the first gradient passes unchecked, and may be a bad one
    return factor[0], torch.cat([accepted, latest[1:], norm, peak, repeats])
