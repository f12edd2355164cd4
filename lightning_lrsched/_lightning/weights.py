"""The weights and gradients that this rank holds, and their norms."""

import math
from collections.abc import Iterable
from itertools import chain
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_lrsched._core.rates import Rates
from lightning_lrsched._lightning.engines import engine_of
from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched._restore.storage import has_memory, is_dense
from lightning_lrsched._restore.torch_private import local_shard, norms_at_once, stored_values

K = TypeVar("K")


def weights_of(trainer: Trainer, modules: list[nn.Module]) -> list[Tensor]:
    """The modules' parameters, and any other that an optimizer moves."""
    engine = engine_of(trainer)
    found = engine.shards(weight for module in modules for weight in module.parameters(recurse=False))
    found += [weight for optimizer in engine.optimizers for weight in engine.trained(optimizer)]
    return list({id(weight): weight for weight in found}.values())


def trainable_ids(module: nn.Module) -> set[int]:
    """Of the parameters that need a gradient."""
    return {id(parameter) for parameter in module.parameters() if parameter.requires_grad}


def size_of(trainer: Trainer) -> int:
    """The bytes of the module's weights and buffers."""
    module = trainer.lightning_module
    tensors = map(local_shard, (*engine_of(trainer).shards(module.parameters()), *module.buffers()))
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors if not nn.parameter.is_lazy(tensor))


def measurable(tensors: Iterable[tuple[K, Tensor]]) -> dict[K, Tensor]:
    """The values of those that have a norm, each under its key."""
    local = ((key, local_shard(tensor).data) for key, tensor in tensors if not nn.parameter.is_lazy(tensor))
    return {
        key: each
        for key, each in local
        if is_dense(each) and (each.is_floating_point() or each.is_complex()) and each.itemsize > 1
        if each.numel() and not each.is_meta and has_memory(each)
    }


def norms_of(tensors: list[Tensor]) -> list[Tensor]:
    """Return each tensor's norm, without waiting for the device."""
    if tensors and all(each.is_cuda and each.dtype == tensors[0].dtype != torch.float16 for each in tensors):
        return norms_at_once(tensors)
    return [_norm(each) for each in tensors]


def _norm(tensor: Tensor) -> Tensor:
    if tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous():  # in half the time of `vector_norm`
        return tensor.view(-1).dot(tensor.view(-1)).sqrt()
    norm: Tensor = torch.linalg.vector_norm(tensor, dtype=torch.float32 if tensor.dtype == torch.float16 else None)
    return norm


def default_norm(weight: Tensor) -> float:
    """Return the norm that torch's default initialization gives a matrix or kernel of this shape, and 0 for a vector.

    Weights that start at or near zero grow by large factors in any run, so growth is measured from this norm.
    """
    return math.sqrt(len(weight) / 3) if weight.ndim > 1 else 0.0


def gradients_of(optimizer: Optimizer) -> list[Tensor]:
    """Return this rank's values of the optimizer's gradients, for writing in place."""
    weights = chain.from_iterable(Rates(optimizer).parameter_lists())
    return [stored_values(weight.grad).detach() for weight in weights if weight.grad is not None]


def gradient_norm(trainer: Trainer, optimizer: Optimizer) -> Tensor:
    """Return the unscaled norm of the optimizer's whole gradient, which is the same on all ranks."""
    engine, device = engine_of(trainer), trainer.strategy.root_device
    norms = [norm if norm.device == device else norm.to(device) for norm in norms_of(gradients_of(optimizer))]
    squares = (
        torch.stack(norms).float().square().sum() if norms else torch.zeros((), dtype=torch.float32, device=device)
    )
    if trainer.world_size > 1 and (
        engine.is_sharded or any(local_shard(each) is not each for each in engine.trained(optimizer))
    ):
        torch.distributed.all_reduce(squares)
    return engine.unscaled(squares.sqrt(), optimizer)


def read_if_on_cpu(flag: Tensor) -> bool | None:
    """Return the flag's value, or None if reading it would wait for a device."""
    return bool(flag.numpy()) if flag.is_cpu else None


class TrainedWeights:
    """Those that the next forward pass will use. One that is not finite when this is made is meant to be so."""

    def __init__(self, trainer: Trainer) -> None:
        self._module, self._engine, self._excused = trainer.lightning_module, engine_of(trainer), set[int]()
        if not self.are_finite():
            self._excused = {key for key, values in self._values().items() if not values.isfinite().all()}

    def _values(self) -> dict[int, Tensor]:
        shards = self._engine.shards(weight for weight in self._module.parameters() if weight.requires_grad)
        return measurable((id(shard), shard) for shard in shards if id(shard) not in self._excused)

    def are_finite(self) -> Tensor:
        """Without waiting for the device. Weights whose squares overflow are not, since the next layer's would too."""
        norm: Tensor = nn.utils.get_total_norm(norms_of(list(self._values().values())))
        return norm.isfinite()
