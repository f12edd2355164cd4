"""What training has learnt, as opposed to how far it has come."""

import errno
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics import Metric

from lightning_lrsched._core.rates import Rates
from lightning_lrsched._lightning.engines import engine_of
from lightning_lrsched._lightning.flavour import Callback, CallbackOfBoth, Trainer
from lightning_lrsched._lightning.trainer import callbacks_of
from lightning_lrsched._lightning.weights import size_of, weights_of
from lightning_lrsched._restore.kinds import Machinery, attributes, is_opaque
from lightning_lrsched._restore.memory import free_memory
from lightning_lrsched._restore.snapshot import Snapshot
from lightning_lrsched._restore.storage import FolderStore, MemoryStore, has_memory
from lightning_lrsched._restore.torch_private import buffer_table, lasting_buffers, local_shard

_NO_STATE = ("defaults", "step")  # of an optimizer's attributes
_HEADROOM = 4

Folder = str | os.PathLike[str]


@Machinery.register
class LearntState:
    """A copy of the weights, the buffers, averages of the weights, and the state of the optimizers and the scaler.

    Counters, rates, flags and generators are not in it, so that the run goes on from where it is.

    Args:
        store: Keeps the copy. The default is host memory.
        is_learnt: Tells by module and name which buffers to restore. The others are restored only if they are NaN.
    """

    def __init__(
        self,
        trainer: Trainer,
        store: MemoryStore | None = None,
        is_learnt: Callable[[nn.Module, str], bool] = lambda module, name: True,
    ) -> None:
        self._trainer, self._store, self._is_learnt = trainer, store or MemoryStore(), is_learnt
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
        optimizers = with_inner_optimizers([each for each in held if not isinstance(each, Tensor)])
        self._groups = [pair for optimizer in optimizers for pair in Rates(optimizer).learnt()]
        self._carried = [(table, name, _detached(value)) for table, name, value in _loose_values(modules)]
        self._scaler = engine.scaler_state()
        state = [*weights_of(trainer, modules), *averages_of(trainer), *(entries for _, entries in self._groups)]
        state += [each for each in held if isinstance(each, Tensor)]
        state += [part for optimizer in optimizers for part in _state_of(optimizer)]
        apart = [*modules, *engine.not_learnt(), *optimizers, *(Rates(each).for_a_snapshot() for each in optimizers)]
        skip = [*map(id, apart), *(id(group) for group, _ in self._groups)]
        snapshot = partial(Snapshot, store=self._store, contents_only=True)
        buffers = [(module, name, each) for module in modules for name, each in lasting_buffers(module).items()]
        self._buffers = [(module, name, each, snapshot([each])) for module, name, each in buffers]
        self._communication = snapshot(engine.communication_state())
        self._rest = snapshot(state, skip=[*skip, *(id(each) for *_, each in buffers)], optimizers=optimizers)

    def put_back(self) -> None:
        """Restore the values, any number of times."""
        self._engine.settle()
        self._rest.restore()
        self._communication.restore()
        self._put_back_buffers(lambda module, name, now: self._is_learnt(module, name) or _has_nan(now))
        for group, entries in self._groups:
            group.update(entries)
        self.put_back_the_scaler()
        self._engine.after_a_restore()

    def put_back_the_scaler(self) -> None:
        """Restore the gradient scaler alone."""
        if self._scaler:
            self._engine.load_scaler_state(self._scaler)

    def _put_back_buffers(self, is_chosen: Callable[[nn.Module, str, Tensor | None], bool]) -> None:
        for module, name, buffer, contents in self._buffers:
            if name in (table := buffer_table(module)) and is_chosen(module, name, table[name]):
                contents.restore()
                table[name] = buffer

    def repair(self) -> None:
        """Restore only what a batch with NaN has spoilt, such as a buffer or a recurrent state."""
        spoilt = {module for module in self._modules if _has_infinity(lasting_buffers(module).get("running_var"))}
        self._put_back_buffers(lambda module, _, now: module in spoilt or _has_nan(now))
        for table, name, value in self._carried:
            if _has_nan(table.get(name)):
                table[name] = value
        if any(_has_nan(each) for table in self._engine.communication_state() for each in table.values()):
            self._communication.restore()

    def go_back(self) -> None:
        """Restore the values, and clear away the gradients and the NaN that the abandoned updates have left."""
        self.put_back()
        self._engine.drop_gradients(weights_of(self._trainer, self._modules))
        self.repair()

    def close(self) -> None:
        """Free the copy."""
        self._store.close()
        for name in ("_buffers", "_communication", "_rest"):
            vars(self).pop(name, None)


def optimizer_snapshot(trainer: Trainer, optimizer: Optimizer, store: MemoryStore) -> Snapshot:
    """Save the weights that one optimizer trains, and its state."""
    state = [*chain(*Rates(optimizer).parameter_lists()), optimizer.state]
    skip = map(id, engine_of(trainer).not_learnt())
    return Snapshot(state, skip=skip, optimizers=[optimizer], store=store, contents_only=True)


def folder_for_a_copy(trainer: Trainer, chosen: Folder | None) -> Folder | None:
    """Return the folder for one more copy of the learnt state, or None for host memory.

    Unless the user has chosen a folder, the copies of a node's ranks may take a quarter of its free memory at a time.
    """
    if chosen is not None:
        return chosen
    trained = [each for optimizer in engine_of(trainer).optimizers for each in engine_of(trainer).trained(optimizer)]
    moments = 2 * sum(local_shard(each).nbytes for each in trained if not nn.parameter.is_lazy(each))  # as Adam has
    room = _HEADROOM * trainer.num_devices * (size_of(trainer) + moments)
    if room <= free_memory():
        return None
    root = Path(trainer.default_root_dir)
    folder = root if root.is_dir() else Path(tempfile.gettempdir())
    if room > shutil.disk_usage(folder).free:
        raise OSError(errno.ENOSPC, f"Neither host memory nor {str(folder)!r} has room for a copy of the model")
    return folder


def store_for(trainer: Trainer, chosen: Folder | None) -> MemoryStore:
    """Return a store in the place that `folder_for_a_copy` names."""
    folder = folder_for_a_copy(trainer, chosen)
    return MemoryStore() if folder is None else FolderStore(folder)


def _has_infinity(value: Any) -> bool:
    return any(each.isinf().any() for each in _tensors_in(local_shard(value)))


def _has_nan(value: Any) -> bool:
    tensors = _tensors_in(local_shard(value))
    return any(each.isnan().any() for each in tensors if each.is_floating_point() or each.is_complex())


def modules_of(trainer: Trainer) -> list[nn.Module]:
    """Return the module's submodules, and the modules that callbacks hold, such as an averaged model."""
    held = [value for callback in _others(trainer) for value in vars(callback).values()]
    roots = [trainer.lightning_module, *(value for value in held if isinstance(value, nn.Module))]
    return [module for module in nn.ModuleList(roots).modules() if not isinstance(module, Metric)][1:]


def _others(trainer: Trainer) -> list[Callback]:
    return [callback for callback in callbacks_of(trainer, Callback) if not isinstance(callback, CallbackOfBoth)]


def with_inner_optimizers(optimizers: list[Optimizer]) -> list[Optimizer]:
    """Add the optimizers that these optimizers wrap."""
    found = list(optimizers)
    for optimizer in found:
        found += [each for each in vars(optimizer).values() if isinstance(each, Optimizer) and each not in found]
    return found


def _state_of(optimizer: Optimizer) -> Iterator[Any]:
    for name, value in vars(optimizer).items():
        if isinstance(value, (dict, list, Tensor)) and name not in _NO_STATE and not name.startswith("_"):
            yield value
    yield from getattr(optimizer, "state", {}).values()


def averages_of(trainer: Trainer) -> Iterator[Any]:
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
