"""Find the weights that this rank holds, and compute their norms without waiting for the device."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lightning_lrsched._lightning.imports import Trainer
from lightning_lrsched._lightning.trainer import adapter_for
from lightning_lrsched._snapshot.storage import has_memory, is_dense
from lightning_lrsched._torch_internals import local_shard

_Key = TypeVar("_Key")


def get_weights(trainer: Trainer, modules: list[nn.Module]) -> list[Tensor]:
    """Return the modules' parameters, and any other tensor that an optimizer updates."""
    adapter = adapter_for(trainer)
    found = adapter.shards(weight for module in modules for weight in module.parameters(recurse=False))
    found += [weight for optimizer in adapter.optimizers for weight in adapter.trained_tensors(optimizer)]
    return list({id(weight): weight for weight in found}.values())


def model_bytes(trainer: Trainer) -> int:
    module = trainer.lightning_module
    tensors = map(local_shard, (*adapter_for(trainer).shards(module.parameters()), *module.buffers()))
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors if not nn.parameter.is_lazy(tensor))


def dense_float_values(tensors: Iterable[tuple[_Key, Tensor]]) -> dict[_Key, Tensor]:
    """Return this rank's values of each (key, tensor) pair whose tensor has a norm."""
    local = ((key, local_shard(tensor).data) for key, tensor in tensors if not nn.parameter.is_lazy(tensor))
    return {
        key: each
        for key, each in local
        if is_dense(each) and (each.is_floating_point() or each.is_complex()) and each.itemsize > 1
        if each.numel() and not each.is_meta and has_memory(each)
    }


def tensor_norms(tensors: list[Tensor]) -> list[Tensor]:
    if tensors and all(each.is_cuda and each.dtype == tensors[0].dtype != torch.float16 for each in tensors):
        return list(torch._foreach_norm(tensors))
    return [_norm(each) for each in tensors]


def _norm(tensor: Tensor) -> Tensor:
    if tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous():  # in half the time of `vector_norm`
        return tensor.view(-1).dot(tensor.view(-1)).sqrt()
    norm: Tensor = torch.linalg.vector_norm(tensor, dtype=torch.float32 if tensor.dtype == torch.float16 else None)
    return norm


def norms_by_key(tensors: Mapping[_Key, Tensor]) -> dict[_Key, Tensor]:
    return dict(zip(tensors, tensor_norms(list(tensors.values())), strict=True))


class TotalNorm:
    """Joins the norms of tensors. It leaves out a tensor that is meant to be infinite, such as a mask of moves."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._is_included: dict[Any, bool] = {}

    def _stack(self, norms: Iterable[Tensor]) -> Tensor:
        return torch.stack([torch.zeros((), device=self._device), *(each.to(self._device) for each in norms)]).float()

    def exclude_nonfinite(self, norms: Mapping[Any, Tensor]) -> None:
        """Leave out from now on each tensor that is seen for the first time, and is not finite."""
        if new := [key for key in norms if key not in self._is_included]:
            are_finite = self._stack(norms[key] for key in new)[1:].isfinite().tolist()
            self._is_included.update(zip(new, are_finite, strict=True))

    def of(self, norms: Mapping[Any, Tensor]) -> Tensor:
        """Return the joint norm. It is infinite if the squares overflow, as the next layer's outputs then would."""
        total: Tensor = self._stack(norm for key, norm in norms.items() if self._is_included.get(key, True)).norm()
        return total
