"""Copy the weights and the optimizers' state, so that a run can roll back while its counters and lrs go on."""

import errno
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torchmetrics import Metric

from lightning_lrsched._lightning.distributed import all_gather_floats
from lightning_lrsched._lightning.imports import Callback, PortableCallback, Trainer
from lightning_lrsched._lightning.trainer import adapter_for, find_callbacks
from lightning_lrsched._lightning.weights import get_weights, model_bytes
from lightning_lrsched._optim.groups import KEY_PREFIX, SCHEDULER_KEYS, Group, get_parameters
from lightning_lrsched._snapshot.snapshot import Snapshot
from lightning_lrsched._snapshot.storage import Folder, FolderStore, MemoryStore, free_memory, has_memory
from lightning_lrsched._snapshot.walk import NeverSaved, instance_dict, is_opaque
from lightning_lrsched._torch_internals import local_shard, persistent_buffers

_NON_STATE_ATTRIBUTES = ("defaults", "step")  # of an optimizer
_HEADROOM = 4  # a copy may take a quarter of the free memory or disk
# The keys of a group that the user or a scheduler decides. Any other key, such as Prodigy's estimates, is state.
_MOMENTUM_KEYS = ("momentum", "base_momentum", "max_momentum", "betas")
_SETTING_KEYS = {"params", "lr", "swa_lr", "weight_decay", *_MOMENTUM_KEYS, *SCHEDULER_KEYS}


@NeverSaved.register
class TrainingState:
    """Holds a copy of the weights, their averages, the buffers, and the state of the optimizers and the scaler.

    Counters, rates, flags and generators are left out, so that the run goes on from where it is.

    Args:
        store: Keeps the copy. The default is host memory.
        is_trained: Tells by module and name which buffers to restore. Other buffers are restored only if NaN.
    """

    def __init__(
        self,
        trainer: Trainer,
        store: MemoryStore | None = None,
        is_trained: Callable[[nn.Module, str], bool] = lambda module, name: True,
    ) -> None:
        self._trainer, self._store, self._is_trained = trainer, store or MemoryStore(), is_trained
        self._adapter = adapter_for(trainer)
        try:
            self._save()
        except BaseException:
            self.close()
            raise

    def _save(self) -> None:
        trainer, adapter = self._trainer, self._adapter
        adapter.reshard()
        self._modules = modules = get_modules(trainer)
        held = [*adapter.optimizers, *adapter.extra_training_state()]
        optimizers = _with_inner_optimizers([each for each in held if not isinstance(each, Tensor)])
        self._groups = [(group, _group_state(group)) for optimizer in optimizers for group in optimizer.param_groups]
        self._carried = [(table, name, _detached(value)) for table, name, value in _carried_values(modules)]
        self._scaler = adapter.scaler_state()
        state = [*get_weights(trainer, modules), *_weight_averages(trainer), *(entries for _, entries in self._groups)]
        state += [each for each in held if isinstance(each, Tensor)]
        state += [part for optimizer in optimizers for part in _optimizer_state(optimizer)]
        left_out = [*modules, *optimizers, *adapter.excluded_from_training_state()]
        left_out += [*(optimizer.param_groups for optimizer in optimizers), *(group for group, _ in self._groups)]
        snapshot = partial(Snapshot, store=self._store, contents_only=True)
        buffers = [(module, name, each) for module in modules for name, each in persistent_buffers(module).items()]
        self._buffers = [(module, name, each, snapshot([each])) for module, name, each in buffers]
        self._communication = snapshot(adapter.communication_state())
        left_out += [buffer for *_, buffer in buffers]
        self._weights_and_optimizers = snapshot(state, skip=map(id, left_out), optimizers=optimizers)

    def restore(self) -> None:
        """Restore the values. This can be repeated."""
        self._adapter.reshard()
        self._weights_and_optimizers.restore()
        self._communication.restore()
        self._restore_buffers(lambda module, name, now: self._is_trained(module, name) or _has_nan(now))
        for group, entries in self._groups:
            group.update(entries)
        self.restore_scaler()
        self._adapter.after_restore()

    def restore_scaler(self) -> None:
        if self._scaler:
            self._adapter.load_scaler_state(self._scaler)

    def _restore_buffers(self, is_chosen: Callable[[nn.Module, str, Tensor | None], bool]) -> None:
        for module, name, buffer, contents in self._buffers:
            if name in (table := module._buffers) and is_chosen(module, name, table[name]):
                contents.restore()
                table[name] = buffer

    def repair(self) -> None:
        """Restore only what a batch with NaN has broken, such as a buffer or a recurrent state."""
        broken = {module for module in self._modules if _has_infinity(persistent_buffers(module).get("running_var"))}
        self._restore_buffers(lambda module, _, now: module in broken or _has_nan(now))
        for table, name, value in self._carried:
            if _has_nan(table.get(name)):
                table[name] = value
        if any(_has_nan(each) for table in self._adapter.communication_state() for each in table.values()):
            self._communication.restore()

    def roll_back(self) -> None:
        """Restore the values, and clear away the gradients and the NaN that the abandoned updates have left."""
        self.restore()
        self._adapter.drop_gradients(get_weights(self._trainer, self._modules))
        self.repair()

    def close(self) -> None:
        self._store.close()
        for name in ("_buffers", "_communication", "_weights_and_optimizers"):
            vars(self).pop(name, None)


def optimizer_snapshot(trainer: Trainer, optimizer: Optimizer, store: MemoryStore) -> Snapshot:
    """Save the weights that one optimizer trains, and its state."""
    state = [*get_parameters(optimizer), optimizer.state]
    skip = map(id, adapter_for(trainer).excluded_from_training_state())
    return Snapshot(state, skip=skip, optimizers=[optimizer], store=store, contents_only=True)


def choose_folder(trainer: Trainer, chosen: Folder | None) -> Folder | None:
    """Return the folder for one more `TrainingState`, or None for host memory.

    Unless the user has chosen a folder, the copies of a node's ranks may take a quarter of its free memory at a time.
    """
    if chosen is not None:
        return chosen
    adapter = adapter_for(trainer)
    trained = [each for optimizer in adapter.optimizers for each in adapter.trained_tensors(optimizer)]
    moments = 2 * sum(local_shard(each).nbytes for each in trained if not is_lazy(each))  # as Adam has
    needed = _HEADROOM * trainer.num_devices * (model_bytes(trainer) + moments)
    if needed <= free_memory():
        return None
    root = Path(trainer.default_root_dir)
    folder = root if root.is_dir() else Path(tempfile.gettempdir())
    if needed > shutil.disk_usage(folder).free:
        raise OSError(errno.ENOSPC, f"Neither host memory nor {str(folder)!r} has room for a copy of the model")
    return folder


def choose_store(trainer: Trainer, chosen: Folder | None) -> MemoryStore:
    folder = choose_folder(trainer, chosen)
    return MemoryStore() if folder is None else FolderStore(folder)


def _has_infinity(value: Any) -> bool:
    return any(each.isinf().any() for each in _tensors_in(local_shard(value)))


def _has_nan(value: Any) -> bool:
    tensors = _tensors_in(local_shard(value))
    return any(each.isnan().any() for each in tensors if each.is_floating_point() or each.is_complex())


def get_modules(trainer: Trainer) -> list[nn.Module]:
    """Return the module's submodules, and the modules that callbacks hold, such as an averaged model."""
    held = [value for callback in _foreign_callbacks(trainer) for value in vars(callback).values()]
    roots = [trainer.lightning_module, *(value for value in held if isinstance(value, nn.Module))]
    return [module for module in nn.ModuleList(roots).modules() if not isinstance(module, Metric)][1:]


def _foreign_callbacks(trainer: Trainer) -> list[Callback]:
    return [callback for callback in find_callbacks(trainer, Callback) if not isinstance(callback, PortableCallback)]


def _with_inner_optimizers(optimizers: list[Optimizer]) -> list[Optimizer]:
    """Add the optimizers that these optimizers wrap."""
    found = list(optimizers)
    for optimizer in found:
        found += [each for each in vars(optimizer).values() if isinstance(each, Optimizer) and each not in found]
    return found


def _group_state(group: Group) -> Group:
    """Return a copy of the group's entries that hold state and not a setting."""
    return {key: value for key, value in group.items() if not (key in _SETTING_KEYS or key.startswith(KEY_PREFIX))}


def _optimizer_state(optimizer: Optimizer) -> Iterator[Any]:
    for name, value in vars(optimizer).items():
        if isinstance(value, (dict, list, Tensor)) and name not in _NON_STATE_ATTRIBUTES and not name.startswith("_"):
            yield value
    yield from getattr(optimizer, "state", {}).values()


def _weight_averages(trainer: Trainer) -> Iterator[Any]:
    """Yield the lists and dicts with a tensor for each trained weight, as a hand-written moving average has."""
    module = trainer.lightning_module
    weights = [weight for weight in module.parameters() if not is_lazy(weight)]
    shapes = {weight.shape for weight in weights if weight.requires_grad}
    max_length = len(weights) + len([*module.buffers()])
    held = [value for holder in (module, *_foreign_callbacks(trainer)) for value in vars(holder).values()]
    helpers = [value for value in held if instance_dict(value) and not is_opaque(value)]
    held += [value for helper in helpers for value in instance_dict(helper).values()]
    for value in held:
        if isinstance(value, (dict, list)) and 0 < len(value) <= max_length:
            items = list(value.values() if isinstance(value, dict) else value)
            if all(type(item) is Tensor for item in items) and shapes <= {item.shape for item in items}:
                yield value


def _carried_values(modules: list[nn.Module]) -> Iterator[tuple[dict[str, Any], str, Any]]:
    """Yield the places where a module may carry a tensor from batch to batch, such as a recurrent state."""
    for module in modules:
        for table in (vars(module), module._buffers):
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


def export_training_state(trainer: Trainer) -> dict[str, Any]:
    """Copy this rank's weights, buffers and averages, and the state of its optimizers and scaler, to the host."""
    states, groups = [], []
    for optimizer, keys in _optimizers_with_keys(trainer):
        states.append([_to_host(optimizer.state.get(key, {})) for key in keys])
        groups += [_to_host(_group_state(group)) for group in optimizer.param_groups]
    tensors = [each.to("cpu", copy=True) for each in _exported_tensors(trainer)]
    scaler = _to_host(adapter_for(trainer).scaler_state())
    return {"tensors": tensors, "optimizers": states, "groups": groups, "scaler": scaler}


def import_training_state(trainer: Trainer, exported: Mapping[str, Any]) -> None:
    """Write the result of `export_training_state` into the present tensors."""
    adapter = adapter_for(trainer)
    adapter.release_gathered_weights()
    tensors = _exported_tensors(trainer)
    if [each.shape for each in tensors] != [each.shape for each in exported["tensors"]]:
        raise ValueError("the model, its callbacks or the number of ranks are not those of the run that saved it")
    for tensor, saved in zip(tensors, exported["tensors"], strict=True):
        if not torch.equal(tensor.cpu(), saved):  # a frozen weight may be read-only
            tensor.copy_(saved)
    for (optimizer, keys), states in zip(_optimizers_with_keys(trainer), exported["optimizers"], strict=True):
        for key, saved in zip(keys, states, strict=True):
            if saved and key in optimizer.state:
                _copy_into(optimizer.state[key], saved)
            else:
                optimizer.state.pop(key, None)
    groups = [group for optimizer, _ in _optimizers_with_keys(trainer) for group in optimizer.param_groups]
    for group, saved in zip(groups, exported["groups"], strict=True):
        _copy_into(group, saved)
    if exported["scaler"]:
        adapter.load_scaler_state(exported["scaler"])
    adapter.after_restore()


def _exported_tensors(trainer: Trainer) -> list[Tensor]:
    modules = get_modules(trainer)
    found = get_weights(trainer, modules)
    found += [buffer for module in modules for buffer in persistent_buffers(module).values()]
    for averages in _weight_averages(trainer):
        found += averages.values() if isinstance(averages, dict) else averages
    return [local_shard(each).data for each in found if not is_lazy(each) and has_memory(local_shard(each))]


def _optimizers_with_keys(trainer: Trainer) -> Iterator[tuple[Optimizer, list[Tensor]]]:
    """Yield each optimizer with the keys of its state."""
    adapter = adapter_for(trainer)
    for optimizer in _with_inner_optimizers(adapter.optimizers):
        if hasattr(optimizer, "state"):
            yield optimizer, adapter.trained_tensors(optimizer)


def _to_host(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: local_shard(value).detach().to("cpu", copy=True) if isinstance(value, Tensor) else value
        for name, value in entries.items()
        if isinstance(value, Tensor) or type(value) in (int, float, bool)
    }


def _copy_into(entries: dict[str, Any], saved: Mapping[str, Any]) -> None:
    """Write the saved values into the entries, in place where a tensor of the same shape is there."""
    for name, value in saved.items():
        present: Any = entries.get(name)
        target, source = local_shard(present), local_shard(value)
        if isinstance(target, Tensor) and isinstance(source, Tensor) and target.shape == source.shape:
            target.data.copy_(source)
        else:
            entries[name] = value


def load_training_state_from_checkpoint(trainer: Trainer, path: str) -> dict[str, Any]:
    """Fill the weights and the optimizers' tensors from a checkpoint, and return the checkpoint. The lrs stay."""
    strategy, adapter = trainer.strategy, adapter_for(trainer)
    if adapter.is_sharded and not all(all_gather_floats(trainer, [os.path.exists(path)])[0]):
        raise FileNotFoundError(path)
    with ExitStack() as stack:
        stack.callback(adapter.after_restore)
        stack.enter_context(adapter.keeping_counters())
        adapter.reshard()
        for optimizer in adapter.optimizers:
            stack.callback(_reuse_state_objects, optimizer, optimizer.state, optimizer.param_groups)
        checkpoint = strategy.load_checkpoint(path)
        strategy.load_model_state_dict(checkpoint, strict=trainer.lightning_module.strict_loading)
        strategy.load_optimizer_state_dict(checkpoint)
    return checkpoint


def _reuse_state_objects(optimizer: Optimizer, state: Any, groups: list[Group]) -> None:
    """Move what `load_state_dict` has loaded into the earlier groups and tensors, which snapshots refer to."""
    for group, loaded_group in zip(groups, optimizer.param_groups, strict=True):
        group.update(_group_state(loaded_group))
    optimizer.param_groups = groups
    loaded, optimizer.state = optimizer.state, state
    for key in state.keys() - loaded.keys():
        del state[key]
    for key, entries in list(loaded.items()):
        _copy_into(state[key], entries)
