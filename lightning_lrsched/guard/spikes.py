"""Keep a bad batch away from the weights and the buffers, without ever waiting for the device."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_lrsched._lightning.imports import Trainer
from lightning_lrsched._lightning.trainer import adapter_for
from lightning_lrsched._lightning.weights import dense_float_values, tensor_norms
from lightning_lrsched._optim.groups import get_parameters
from lightning_lrsched._torch_internals import local_shard, persistent_buffers, stored_values

_ACCEPTED_COUNT, _LATEST_COUNT = 100, 5
_SPIKE_COUNT_DECAY = 0.999  # in each update, for the count of moderate spikes

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_MAX_COPIED, _MAX_COPIED_IF_TRAINED = 2**16, 2**22  # elements of a buffer that is copied before each update
_OBSERVED_UPDATES = 3  # after each check, a buffer's sum is taken in so many updates, to see whether it changes

_BufferKey = tuple[nn.Module, str]


class Gradient(NamedTuple):
    """Describes the gradient of one optimizer step.

    Attributes:
        norm: The norm before the filter.
        is_spike: Whether the gradient was scaled down or dropped. An overflow under a gradient scaler is no spike.
    """

    norm: Tensor
    is_spike: Tensor


class SpikeFilter:
    """Scales a gradient whose norm is above `threshold` times the recent level down to that level.

    The level is the largest norm that was accepted in the last 100 updates. While 3 of the last 5 norms are larger,
    the level follows them, by a factor of at most `threshold` in each update. So a lasting rise becomes the new level.

    A spike is moderate up to `threshold` squared times the level, or `threshold` times the run's largest accepted norm.
    The third moderate spike in about a thousand updates passes: such batches are part of the task, as a rare class is.

    Attributes:
        levels: For each optimizer, one tensor with the accepted norms, the latest norms, the largest accepted norm and
            the count of moderate spikes. The tensor is never changed in place, so a rollback point can keep it.
    """

    def __init__(self, trainer: Trainer, threshold: float | None, stored: Mapping[str, list[float]]) -> None:
        self._trainer, self._adapter, self._threshold = trainer, adapter_for(trainer), threshold
        device = trainer.strategy.root_device
        self.levels = {key: torch.tensor(each, dtype=torch.float32, device=device) for key, each in stored.items()}

    def check(self, optimizer: Optimizer, key: str) -> Gradient:
        """Measure the optimizer's gradient against the level under `key`, and scale it in place if it is a spike."""
        norm = _gradient_norm(self._trainer, optimizer)
        if self._threshold is None:
            return Gradient(norm, torch.zeros_like(norm, dtype=torch.bool))
        factor = self.factor_for(norm, key)
        is_spike = factor != 1
        if read_if_on_cpu(is_spike) is not False:
            gradients = _gradients(optimizer)
            for device in {gradient.device for gradient in gradients}:
                torch._foreach_mul_([each for each in gradients if each.device == device], factor.to(device))
            if not self._adapter.has_scaler:  # a scaler has to find its overflows
                for gradient in gradients:
                    gradient.nan_to_num_(0.0, 0.0, 0.0)
        return Gradient(norm, is_spike & norm.isfinite() if self._adapter.has_scaler else is_spike)

    def factor_for(self, norm: Tensor, key: str) -> Tensor:
        """Record a norm, and return its factor: 1 as a rule, less for a spike, and 0 if the norm is not finite."""
        state = self.levels[key] if key in self.levels else norm.new_zeros(_ACCEPTED_COUNT + _LATEST_COUNT + 2)
        factor, self.levels[key] = _filter_norm(norm, state, self._threshold or math.inf)
        return factor

    def to_dict(self) -> dict[str, list[float]]:
        return {key: state.tolist() for key, state in self.levels.items()}


def _filter_norm(norm: Tensor, state: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    """Return the factor for a gradient of this norm, and the filter's next state."""
    accepted, latest, peak, moderate_count = torch.split(state, [_ACCEPTED_COUNT, _LATEST_COUNT, 1, 1])
    highest = accepted.max()
    level = latest.sort().values[_LATEST_COUNT // 2].clamp(highest, threshold * highest)
    is_finite, norm = norm.isfinite(), norm.nan_to_num(0.0, 0.0).reshape(1)
    is_high = (norm > threshold * level) & (level > 0)
    is_moderate = is_high & (norm <= threshold * peak.maximum(threshold * highest))
    moderate_count = _SPIKE_COUNT_DECAY * moderate_count + is_moderate
    is_spike = is_high & ~(is_moderate & (moderate_count > 2))
    # A spike enters the accepted norms only as the level, and only if the level has risen.
    # A gradient of 0, as under sparse rewards, says nothing about the size of other gradients.
    extends_the_window = (level > highest).where(is_spike, norm > 0)
    accepted = torch.cat([accepted[1:], level.where(is_spike, norm)]).where(extends_the_window, accepted)
    factor = (level / norm).where(is_spike, is_finite.to(norm.dtype))
    peak = peak.maximum(accepted[-1] * (level > 0))  # the first gradient passes unchecked, and may be a bad one
    return factor[0], torch.cat([accepted, latest[1:], norm, peak, moderate_count])


class BufferFilter:
    """Undoes what a bad batch did to the buffers.

    A buffer counts as "trained" if it changes in every update, as running statistics do and masks do not. A buffer with
    a single number also has to go both up and down, which a counter or a scheduled value does not.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._trained: set[_BufferKey] = set()
        self._keys: list[_BufferKey] = []
        self._sums: list[dict[_BufferKey, Tensor]] = []
        self._copies: dict[_BufferKey, Tensor] = {}

    def is_trained(self, module: nn.Module, name: str) -> bool:
        """Return whether the buffer is trained, and so is restored by a rollback."""
        return name in _STATISTICS or (module, name) in self._trained

    def _present(self) -> dict[_BufferKey, Tensor]:
        # A scripted module's `_buffers` has no `get`.
        found = {(module, name): dict(module._buffers.items()).get(name) for module, name in self._keys}
        return {key: buffer for key, buffer in found.items() if buffer is not None}

    def classify(self, modules: list[nn.Module]) -> None:
        """Find the trained buffers from the sums that were taken since the last call, and register new buffers."""
        if len(self._sums) == _OBSERVED_UPDATES:
            self._find_trained()
            self._sums = []
        self._keys = [(module, name) for module in modules for name in persistent_buffers(module)]

    def _find_trained(self) -> None:
        if keys := [key for key in self._sums[0] if all(key in each for each in self._sums)]:
            sums = torch.stack([each[key].to(self._device) for each in self._sums for key in keys])
            # -1 if a sum went up and down, 1 if it moved twice in one direction, and 0 if it stood still.
            turns = sums.view(_OBSERVED_UPDATES, -1).diff(dim=0).nan_to_num(0.0).sign().prod(0).tolist()
            present = self._present()
            for key, turn in zip(keys, turns, strict=True):
                if turn < 0 or (turn > 0 and key in present and present[key].numel() > 1):
                    self._trained.add(key)

    def before_update(self) -> None:
        """Copy the buffers that a bad batch could spoil."""
        self._copies = {
            key: local_shard(buffer).detach().clone()
            for key, buffer in self._present().items()
            if not nn.parameter.is_lazy(buffer) and (buffer.is_floating_point() or self.is_trained(*key))
            if buffer.layout == torch.strided
            if buffer.numel() <= (_MAX_COPIED_IF_TRAINED if self.is_trained(*key) else _MAX_COPIED)
        }

    def variance_change(self) -> Tensor | None:
        """Return the root of the largest change of a running variance in this update, which grows like the inputs."""
        present = self._present()
        keys = [key for key in self._copies if key[1] == "running_var" and key in present]
        pairs = [(local_shard(present[key]).data, self._copies[key]) for key in keys]
        pairs = [(now.flatten(), then.flatten()) for now, then in pairs if now.shape == then.shape and now.numel()]
        if not pairs or len({now.device for now, _ in pairs}) > 1:
            return None
        now, then = (torch.cat(parts).float() for parts in zip(*pairs, strict=True))
        return (now - then).abs().max().sqrt()

    def after_update(self, is_spike: Tensor, is_not_finite: Tensor) -> None:
        """Undo what a spike's batches did to the trained buffers, and any NaN or infinity in the other buffers."""
        present, copies, self._copies = self._present(), self._copies, {}
        if read_if_on_cpu(is_spike | is_not_finite) is not False:
            for key in copies.keys() & present.keys():
                buffer, copy = local_shard(present[key]).data, copies[key]
                if (buffer.shape, buffer.dtype, buffer.device) == (copy.shape, copy.dtype, is_spike.device):
                    is_broken = is_not_finite & ~buffer.isfinite()
                    torch.where(is_broken | is_spike if self.is_trained(*key) else is_broken, copy, buffer, out=buffer)
        if len(self._sums) < _OBSERVED_UPDATES:
            unknown = {key: each for key, each in present.items() if not self.is_trained(*key)}
            counts = {key: each.float() for key, each in unknown.items() if each.dtype in (torch.int32, torch.int64)}
            values = dense_float_values((unknown | counts).items())
            self._sums.append({key: each.sum().real.float() for key, each in values.items()})


def _gradients(optimizer: Optimizer) -> list[Tensor]:
    """Return this rank's values of the optimizer's gradients, for writing in place."""
    return [stored_values(weight.grad).detach() for weight in get_parameters(optimizer) if weight.grad is not None]


def _gradient_norm(trainer: Trainer, optimizer: Optimizer) -> Tensor:
    """Return the unscaled norm of the optimizer's whole gradient, which is the same on all ranks."""
    adapter, device = adapter_for(trainer), trainer.strategy.root_device
    norms = [norm if norm.device == device else norm.to(device) for norm in tensor_norms(_gradients(optimizer))]
    squares = torch.stack(norms).float().square().sum() if norms else torch.zeros((), device=device).float()
    if trainer.world_size > 1 and (
        adapter.is_sharded or any(local_shard(each) is not each for each in adapter.trained_tensors(optimizer))
    ):
        torch.distributed.all_reduce(squares)
    return adapter.unscaled(squares.sqrt(), optimizer)


def read_if_on_cpu(flag: Tensor) -> bool | None:
    """Return the flag's value, or None if reading it would wait for a device."""
    return bool(flag.numpy()) if flag.is_cpu else None
