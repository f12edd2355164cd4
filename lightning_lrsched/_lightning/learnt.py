"""What training has learnt, as opposed to how far it has come."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics import Metric

from lightning_lrsched._core.rates import Rates
from lightning_lrsched._lightning.engines import engine_of
from lightning_lrsched._lightning.flavour import Callback, CallbackOfBoth, Trainer
from lightning_lrsched._lightning.ranks import gather
from lightning_lrsched._lightning.trainer import callbacks_of
from lightning_lrsched._lightning.weights import weights_of
from lightning_lrsched._restore.kinds import Machinery, attributes, is_opaque
from lightning_lrsched._restore.snapshot import Snapshot
from lightning_lrsched._restore.storage import FolderStore, MemoryStore, has_memory
from lightning_lrsched._restore.torch_private import buffer_table, lasting_buffers, local_shard

_NO_STATE = ("defaults", "step")  # of an optimizer's attributes


@Machinery.register
class LearntState:
    """A copy of weights, buffers, averages of the weights, the optimizers' state and the scaler's.

    Counters, rates, flags and generators are not in it, so that the run goes on from where it is.

    Args:
        folder: Where the copy is kept, in place of host memory.
    """

    def __init__(self, trainer: Trainer, folder: str | os.PathLike[str] | None = None) -> None:
        self._trainer, self._store = trainer, MemoryStore() if folder is None else FolderStore(folder)
        self._engine = engine_of(trainer)
        try:
            self._save()
        except BaseException:
            self.close()
            raise

    def _save(self) -> None:
        trainer, engine = self._trainer, self._engine
        engine.settle()
        self._modules = modules = modules_of(trainer)
        held = [*engine.optimizers, *engine.learnt()]
        optimizers = _with_inner([each for each in held if not isinstance(each, Tensor)])
        self._groups = [pair for optimizer in optimizers for pair in Rates(optimizer).learnt()]
        self._bindings = [(buffer_table(module), kept) for module in modules if (kept := lasting_buffers(module))]
        self._carried = [(table, name, _detached(value)) for table, name, value in _loose_values(modules)]
        self._scaler = engine.scaler_state()
        state = [*weights_of(trainer, modules), *_averages(trainer), *(entries for _, entries in self._groups)]
        state += [each for each in held if isinstance(each, Tensor)]
        state += [part for optimizer in optimizers for part in _state_of(optimizer)]
        apart = [*modules, *engine.not_learnt(), *optimizers, *(Rates(each).for_a_snapshot() for each in optimizers)]
        skip = [*map(id, apart), *(id(group) for group, _ in self._groups)]
        buffers = [buffer for _, kept in self._bindings for buffer in kept.values()]
        self._buffers = Snapshot(buffers, store=self._store, contents_only=True)
        self._rest = Snapshot(state, skip=[*skip, *map(id, buffers)], store=self._store, contents_only=True)

    def put_back(self) -> None:
        """The exact values, and nothing else. Any number of times."""
        self._engine.settle()
        self._rest.restore()
        self._put_back_buffers()
        for group, entries in self._groups:
            group.update(entries)
        if self._scaler:
            self._engine.load_scaler_state(self._scaler)
        self._engine.after_a_restore()

    def mend_buffers(self) -> None:
        """Put back those alone that are not finite."""
        present = [(buffer_table(module), lasting_buffers(module)) for module in self._modules]
        sound = [(table, name, each) for table, of in present for name, each in of.items() if _is_finite(each)]
        contents = Snapshot([each for *_, each in sound], store=MemoryStore(), contents_only=True)
        self._put_back_buffers()
        contents.restore()
        for table, name, each in sound:
            table[name] = each

    def _put_back_buffers(self) -> None:
        self._buffers.restore()
        for table, kept in self._bindings:
            table.update(kept)

    def go_back(self) -> None:
        """`put_back`, and clear away what the abandoned updates have left."""
        self.put_back()
        self._engine.drop_gradients(weights_of(self._trainer, self._modules))
        for table, name, value in self._carried:
            if any(tensor.isnan().any() for tensor in _tensors_in(table.get(name))):
                table[name] = value

    def close(self) -> None:
        """Give the copy up."""
        self._store.close()
        for name in ("_buffers", "_rest"):
            vars(self).pop(name, None)


def load_in_place(trainer: Trainer, path: str) -> dict[str, Any]:
    """Fill the weights and the optimizers' present tensors from a checkpoint, and leave their settings. Returns it."""
    strategy, engine = trainer.strategy, engine_of(trainer)
    if engine.is_sharded and not all(gather(trainer, [os.path.exists(path)])[0]):
        raise FileNotFoundError(path)
    with ExitStack() as stack:
        stack.callback(engine.after_a_restore)
        stack.enter_context(engine.counting_through_a_load())
        engine.settle()
        for optimizer in engine.optimizers:
            stack.enter_context(Rates(optimizer).kept_through_a_load())
            stack.callback(_pour_back, optimizer, optimizer.state)
        checkpoint = strategy.load_checkpoint(path)
        strategy.load_model_state_dict(checkpoint, strict=trainer.lightning_module.strict_loading)
        strategy.load_optimizer_state_dict(checkpoint)
    return checkpoint


def _pour_back(optimizer: Optimizer, state: Any) -> None:
    """`load_state_dict` has made new tensors. A snapshot of those would keep them on the device."""
    loaded, optimizer.state = optimizer.state, state
    if loaded is state:
        return
    for key in state.keys() - loaded.keys():
        del state[key]
    for key, entries in loaded.items():
        for name, value in entries.items():
            held = state[key].get(name)
            if isinstance(held, Tensor) and isinstance(value, Tensor) and held.shape == value.shape:
                held.copy_(value)
            else:
                state[key][name] = value


def _is_finite(buffer: Tensor) -> bool:
    return all(bool(each.isfinite().all()) for each in _tensors_in(local_shard(buffer)) if each.is_floating_point())


def modules_of(trainer: Trainer) -> list[nn.Module]:
    """The module's and those that callbacks hold, such as an averaged model."""
    held = [value for callback in _others(trainer) for value in vars(callback).values()]
    roots = [trainer.lightning_module, *(value for value in held if isinstance(value, nn.Module))]
    return [module for module in nn.ModuleList(roots).modules() if not isinstance(module, Metric)][1:]


def _others(trainer: Trainer) -> list[Callback]:
    return [callback for callback in callbacks_of(trainer, Callback) if not isinstance(callback, CallbackOfBoth)]


def _with_inner(optimizers: list[Optimizer]) -> list[Optimizer]:
    found = list(optimizers)
    for optimizer in found:
        found += [each for each in vars(optimizer).values() if isinstance(each, Optimizer) and each not in found]
    return found


def _state_of(optimizer: Optimizer) -> Iterator[Any]:
    for name, value in vars(optimizer).items():
        if isinstance(value, (dict, list, Tensor)) and name not in _NO_STATE and not name.startswith("_"):
            yield value
    yield from getattr(optimizer, "state", {}).values()


def _averages(trainer: Trainer) -> Iterator[Any]:
    """Lists and dicts with a tensor for each trained weight, as a hand-written moving average keeps them."""
    module = trainer.lightning_module
    weights = [weight for weight in module.parameters() if not nn.parameter.is_lazy(weight)]
    shapes, most = {weight.shape for weight in weights if weight.requires_grad}, len(weights) + len([*module.buffers()])
    held = [value for holder in (module, *_others(trainer)) for value in vars(holder).values()]
    helpers = [value for value in held if attributes(value) and not is_opaque(value)]
    held += [value for helper in helpers for value in attributes(helper).values()]
    for value in held:
        if isinstance(value, (dict, list)) and 0 < len(value) <= most:
            items = list(value.values() if isinstance(value, dict) else value)
            if all(type(item) is Tensor for item in items) and shapes <= {item.shape for item in items}:
                yield value


def _loose_values(modules: list[nn.Module]) -> Iterator[tuple[dict[str, Any], str, Any]]:
    """Where a module may carry a tensor from batch to batch, such as a recurrent state."""
    for module in modules:
        for table in (vars(module), buffer_table(module)):
            for name, value in table.items():
                if value is None or _tensors_in(value):
                    yield table, name, value


def _tensors_in(value: Any) -> list[Tensor]:
    items = value if type(value) is tuple else (value,)
    tensors = [item for item in items if type(item) is Tensor and item.layout == torch.strided]
    return [tensor for tensor in tensors if not tensor.is_meta and has_memory(tensor)]


def _detached(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_detached, value))
    return value.detach() if isinstance(value, Tensor) else value
