"""Keep a bad batch from the weights and the buffers. All of this runs on the device, and never waits for it."""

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
_MEMORY = 0.999  # for each update, the share that is left of the count of moderate spikes


_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_SMALL, _LARGE = 2**16, 2**22  # elements. Any small buffer is copied before each update, and a learnt one unless large
_SUMS = 3  # after each check, the buffers are summed up in so many updates, to see whether they change

Key = tuple[nn.Module, str]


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
        levels: For each optimizer, one tensor with the accepted norms, the latest norms, the largest accepted norm and
            the count of moderate spikes. It is replaced and never written to, so a rollback point can keep it.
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
            _multiply_all(gradients, factor)
            for gradient in () if self._adapter.has_scaler else gradients:  # a scaler has to find its overflows
                gradient.nan_to_num_(0.0, 0.0, 0.0)
        return Gradient(norm, is_spike & norm.isfinite() if self._adapter.has_scaler else is_spike)

    def factor_for(self, norm: Tensor, key: str) -> Tensor:
        """Take in a norm, and return the factor for it: 1, less for a spike, and 0 if it is not finite."""
        memory = self.levels[key] if key in self.levels else norm.new_zeros(_ACCEPTED_COUNT + _LATEST_COUNT + 2)
        factor, self.levels[key] = _limit(norm, memory, self._threshold or math.inf)
        return factor

    def as_data(self) -> dict[str, list[float]]:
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


class BufferMonitor:
    """Tells trained buffers, which change from update to update as running statistics do, from settings such as masks.

    A single number also has to go both up and down, which a counter or a scheduled value does not.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._trained: set[Key] = set()
        self._keys: list[Key] = []
        self._sums: list[dict[Key, Tensor]] = []
        self._copies: dict[Key, Tensor] = {}

    def is_trained(self, module: nn.Module, name: str) -> bool:
        """Whether a rollback restores this buffer."""
        return name in _STATISTICS or (module, name) in self._trained

    def _present(self) -> dict[Key, Tensor]:
        return {key: buffer for key in self._keys if (buffer := dict(key[0]._buffers.items()).get(key[1])) is not None}

    def classify(self, modules: list[nn.Module]) -> None:
        """Read how the buffers changed in the first updates since the last call, and take in new buffers."""
        if len(self._sums) == _SUMS and (
            keys := [key for key in self._sums[0] if all(key in each for each in self._sums)]
        ):
            sums = torch.stack([each[key].to(self._device) for each in self._sums for key in keys]).view(_SUMS, -1)
            # -1 if a sum went up and down, 1 if it moved twice in one direction, and 0 if it stood still.
            turns = sums.diff(dim=0).nan_to_num(0.0).sign().prod(0).tolist()
            present = self._present()
            for key, turn in zip(keys, turns, strict=True):
                if turn < 0 or (turn > 0 and key in present and present[key].numel() > 1):
                    self._trained.add(key)
        if len(self._sums) == _SUMS:
            self._sums = []
        self._keys = [(module, name) for module in modules for name in persistent_buffers(module)]

    def before_update(self) -> None:
        """Copy the buffers that a bad batch could spoil."""
        self._copies = {
            key: local_shard(buffer).detach().clone()
            for key, buffer in self._present().items()
            if not nn.parameter.is_lazy(buffer) and (buffer.is_floating_point() or self.is_trained(*key))
            if buffer.layout == torch.strided and buffer.numel() <= (_LARGE if self.is_trained(*key) else _SMALL)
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
        """Undo what a spike's batches did to the trained buffers, and any NaN or infinity that they left elsewhere."""
        present, copies, self._copies = self._present(), self._copies, {}
        if read_if_on_cpu(is_spike | is_not_finite) is not False:
            for key in copies.keys() & present.keys():
                buffer, copy = local_shard(present[key]).data, copies[key]
                if (buffer.shape, buffer.dtype, buffer.device) == (copy.shape, copy.dtype, is_spike.device):
                    is_spoilt = is_not_finite & ~buffer.isfinite()
                    torch.where(is_spoilt | is_spike if self.is_trained(*key) else is_spoilt, copy, buffer, out=buffer)
        if len(self._sums) < _SUMS:
            unknown = {key: each for key, each in present.items() if not self.is_trained(*key)}
            counts = {key: each.float() for key, each in unknown.items() if each.dtype in (torch.int32, torch.int64)}
            self._sums.append(
                {key: each.sum().real.float() for key, each in dense_float_values((unknown | counts).items()).items()}
            )


def _gradients(optimizer: Optimizer) -> list[Tensor]:
    """Return this rank's values of the optimizer's gradients, for writing in place."""
    return [stored_values(weight.grad).detach() for weight in get_parameters(optimizer) if weight.grad is not None]


def _gradient_norm(trainer: Trainer, optimizer: Optimizer) -> Tensor:
    """Return the unscaled norm of the optimizer's whole gradient, which is the same on all ranks."""
    adapter, device = adapter_for(trainer), trainer.strategy.root_device
    norms = [norm if norm.device == device else norm.to(device) for norm in tensor_norms(_gradients(optimizer))]
    squares = (
        torch.stack(norms).float().square().sum() if norms else torch.zeros((), dtype=torch.float32, device=device)
    )
    if trainer.world_size > 1 and (
        adapter.is_sharded or any(local_shard(each) is not each for each in adapter.trained_tensors(optimizer))
    ):
        torch.distributed.all_reduce(squares)
    return adapter.unscaled(squares.sqrt(), optimizer)


def read_if_on_cpu(flag: Tensor) -> bool | None:
    """Return the flag's value, or None if reading it would wait for a device."""
    return bool(flag.numpy()) if flag.is_cpu else None


def _multiply_all(tensors: list[torch.Tensor], factor: torch.Tensor) -> None:
    """Multiply each tensor in place, with one call for each device."""
    for device in {tensor.device for tensor in tensors}:
        torch._foreach_mul_([tensor for tensor in tensors if tensor.device == device], factor.to(device))
