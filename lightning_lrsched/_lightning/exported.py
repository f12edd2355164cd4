"""What training has learnt as plain data, for a checkpoint to hold beside its own state."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_lrsched._core.rates import Rates
from lightning_lrsched._lightning.engines import engine_of
from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched._lightning.learnt import averages_of, modules_of, with_inner_optimizers
from lightning_lrsched._lightning.ranks import gather
from lightning_lrsched._lightning.weights import weights_of
from lightning_lrsched._restore.storage import has_memory
from lightning_lrsched._restore.torch_private import lasting_buffers, local_shard


def export_learnt(trainer: Trainer) -> dict[str, Any]:
    """Copy this rank's weights, buffers and averages, and the state of its optimizers and scaler, to the host."""
    states = [[_copied(optimizer.state.get(key, {})) for key in keys] for optimizer, keys in _optimizers(trainer)]
    groups = [_copied(entries) for optimizer, _ in _optimizers(trainer) for _, entries in Rates(optimizer).learnt()]
    tensors = [each.to("cpu", copy=True) for each in _tensors(trainer)]
    return {
        "tensors": tensors,
        "optimizers": states,
        "groups": groups,
        "scaler": _copied(engine_of(trainer).scaler_state()),
    }


def import_learnt(trainer: Trainer, exported: Mapping[str, Any]) -> None:
    """Write the result of `export_learnt` into the present tensors."""
    engine = engine_of(trainer)
    engine.release_gathered_weights()
    tensors = _tensors(trainer)
    if [each.shape for each in tensors] != [each.shape for each in exported["tensors"]]:
        raise ValueError("the model, its callbacks or the number of ranks are not those of the run that saved it")
    for tensor, saved in zip(tensors, exported["tensors"], strict=True):
        if not torch.equal(tensor.cpu(), saved):  # a frozen weight may be read-only
            tensor.copy_(saved)
    for (optimizer, keys), states in zip(_optimizers(trainer), exported["optimizers"], strict=True):
        for key, saved in zip(keys, states, strict=True):
            if saved and key in optimizer.state:
                _fill(optimizer.state[key], saved)
            else:
                optimizer.state.pop(key, None)
    groups = [group for optimizer, _ in _optimizers(trainer) for group, _ in Rates(optimizer).learnt()]
    for group, saved in zip(groups, exported["groups"], strict=True):
        _fill(group, saved)
    if exported["scaler"]:
        engine.load_scaler_state(exported["scaler"])
    engine.after_a_restore()


def _tensors(trainer: Trainer) -> list[Tensor]:
    modules = modules_of(trainer)
    found = [*weights_of(trainer, modules), *(each for module in modules for each in lasting_buffers(module).values())]
    found += [each for held in averages_of(trainer) for each in (held.values() if isinstance(held, dict) else held)]
    return [local_shard(each).data for each in found if not is_lazy(each) and has_memory(local_shard(each))]


def _optimizers(trainer: Trainer) -> Iterator[tuple[Optimizer, list[Tensor]]]:
    """Yield each optimizer with the keys of its state."""
    engine = engine_of(trainer)
    for optimizer in with_inner_optimizers(engine.optimizers):
        if hasattr(optimizer, "state"):
            yield optimizer, engine.trained(optimizer)


def _copied(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: local_shard(value).detach().to("cpu", copy=True) if isinstance(value, Tensor) else value
        for name, value in entries.items()
        if isinstance(value, Tensor) or type(value) in (int, float, bool)
    }


def _fill(entries: dict[str, Any], saved: Mapping[str, Any]) -> None:
    for name, value in saved.items():
        held = entries.get(name)
        if (
            isinstance(held, Tensor)
            and isinstance(value, Tensor)
            and local_shard(held).shape == local_shard(value).shape
        ):
            local_shard(held).data.copy_(local_shard(value))
        else:
            entries[name] = value


def load_in_place(trainer: Trainer, path: str) -> dict[str, Any]:
    """Fill the weights and the optimizers' tensors from a checkpoint, and return it. Their settings stay."""
    strategy, engine = trainer.strategy, engine_of(trainer)
    if engine.is_sharded and not all(gather(trainer, [os.path.exists(path)])[0]):
        raise FileNotFoundError(path)
    with ExitStack() as stack:
        stack.callback(engine.after_a_restore)
        stack.enter_context(engine.counting_through_a_load())
        engine.settle()
        for optimizer in engine.optimizers:
            stack.enter_context(Rates(optimizer).kept_through_a_load())
            stack.callback(_reuse_the_tensors, optimizer, optimizer.state)
        checkpoint = strategy.load_checkpoint(path)
        strategy.load_model_state_dict(checkpoint, strict=trainer.lightning_module.strict_loading)
        strategy.load_optimizer_state_dict(checkpoint)
    return checkpoint


def _reuse_the_tensors(optimizer: Optimizer, state: Any) -> None:
    """`load_state_dict` has made new tensors. A snapshot of those would keep them on the device."""
    loaded, optimizer.state = optimizer.state, state
    for key in state.keys() - loaded.keys():
        del state[key]
    for key, entries in list(loaded.items()):
        _fill(state[key], entries)
