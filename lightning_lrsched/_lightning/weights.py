"""The weights that this rank holds, and whether they are finite."""

from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import Tensor, nn

from lightning_lrsched._lightning.engines import engine_of
from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched._restore.storage import has_memory, is_dense
from lightning_lrsched._restore.torch_private import local_shard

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
        sizes = []
        for each in self._values().values():
            if each.dtype == torch.float16:  # its norm overflows soon
                sizes.append(each.abs().amax().float())
            elif each.is_cpu and each.dtype == torch.float32 and each.is_contiguous():  # in half the time of a norm
                sizes.append(each.view(-1).dot(each.view(-1)).sqrt())
            else:
                sizes.append(each)
        norm: Tensor = nn.utils.get_total_norm(sizes)
        return norm.isfinite()
