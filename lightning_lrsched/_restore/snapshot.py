"""Saving objects, and putting them back in place so that every alias of them survives.

`state_dict` misses too much: plain attributes, metrics, generators, flags. So this saves what each reachable object
holds, whatever it is.
"""

import array
import operator
import random
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter

from lightning_lrsched._restore.storage import MemoryStore
from lightning_lrsched._restore.torch_private import gradient_hooks, local_shard
from lightning_lrsched._restore.walk import attributes, is_opaque, slot_values, slots_of, walk

Undo = Callable[[], Any]
_LAZY = (UninitializedParameter, UninitializedBuffer)

# Arrays inside a data source are taken to be the data, and read-only, unless they are small.
LARGEST_IN_DATA, MOST_IN_DATA = 2**20, 2**24


class Snapshot:
    """The state of some objects and of the global random generators at one moment.

    Args:
        state: Saved with all that they hold.
        data: Data sources: the same, but for their large arrays.
        alone: Only their own attributes are saved.
        skip: The ids of objects to leave out.
        store: Keeps the contents of tensors. With None, only their place, shape and flags are saved.
    """

    def __init__(
        self,
        state: Iterable[Any],
        *,
        data: Iterable[Any] = (),
        alone: Iterable[Any] = (),
        skip: Iterable[int] = (),
        store: MemoryStore | None,
    ) -> None:
        self.objects: list[Any] = []
        self._store, self._data_bytes = store, 0
        self._stored: set[Any] = set()
        self._devices: set[torch.device] = set()
        self._undo = [undo for obj in alone for undo in _save_attributes(obj)]
        for obj, in_data in walk(state, data, skip):
            if not is_opaque(obj):
                self.objects.append(obj)
                self._undo += self._save(obj, in_data)
        self._undo += _save_global_generators(self._devices)

    def restore(self) -> None:
        """Put everything back. This can be done any number of times."""
        for undo in self._undo:
            undo()

    def _save(self, obj: Any, in_data: bool) -> Iterator[Undo]:
        if isinstance(obj, torch.Tensor):
            yield _save_mapping(attributes(obj))
            yield from self._save_tensor(obj, in_data)
            return
        yield from _save_attributes(obj)
        if isinstance(obj, dict):
            yield _save_mapping(obj)
        elif isinstance(obj, (list, set, deque)):
            yield partial(_refill, obj, list(obj))
        elif isinstance(obj, np.ndarray):
            is_state = obj.flags.writeable and not isinstance(obj, np.memmap) and self._store is not None
            if is_state and self._affords(obj.nbytes, in_data):
                yield partial(np.copyto, obj, obj.copy())
        elif isinstance(obj, (bytearray, array.array)):
            if self._affords(len(obj), in_data):
                yield partial(operator.setitem, obj, slice(None), obj[:])
        elif isinstance(obj, (np.random.Generator, np.random.BitGenerator)):
            bits: Any = getattr(obj, "bit_generator", obj)
            yield partial(setattr, bits, "state", bits.state)
        elif isinstance(obj, torch.jit.ScriptModule):  # its buffers are bound in C++, not in a dict
            for name, buffer in obj.named_buffers(recurse=False):
                yield partial(setattr, obj, name, buffer)
        elif issubclass(type(obj), (np.random.RandomState, torch.Generator)):
            yield partial(obj.set_state, obj.get_state())
        elif isinstance(obj, random.Random) and not isinstance(obj, random.SystemRandom):
            yield partial(obj.setstate, obj.getstate())

    def _affords(self, size: int, in_data: bool) -> bool:
        if in_data:
            if size > LARGEST_IN_DATA or self._data_bytes + size > MOST_IN_DATA:
                return False
            self._data_bytes += size
        return True

    def _save_tensor(self, tensor: torch.Tensor, in_data: bool) -> Iterator[Undo]:
        self._devices.add(tensor.device)
        local = local_shard(tensor)
        # `.data` is a view that autograd does not watch, and it outlives an assignment to `tensor.data`.
        contents = local.data
        is_dense = type(contents) is torch.Tensor and contents.layout == torch.strided and not contents.is_nested
        if local is tensor and (is_dense or isinstance(tensor, _LAZY)):
            yield partial(_point_back, tensor, type(tensor), contents)
        if isinstance(tensor, _LAZY):
            yield partial(setattr, tensor, "grad", None)
            return
        if tensor.is_leaf and not tensor.is_inference():
            hooks = [set(table or ()) for table in gradient_hooks(tensor)]
            yield partial(_reset_autograd, tensor, tensor.requires_grad, tensor.grad, hooks)
        if self._store is None or contents.is_meta or not self._affords(contents.numel() * contents.itemsize, in_data):
            return
        if is_dense:
            place = (contents.device, contents.data_ptr(), contents.dtype, contents.shape, contents.stride())
            if place in self._stored:
                return
            self._stored.add(place)
            contents = contents[tuple(slice(None if stride else 1) for stride in contents.stride())]  # undo `expand`
        elif contents.layout != torch.strided:
            contents = tensor  # a sparse tensor's `.data` would get new indices and leave the tensor's as they are
        yield torch.inference_mode(tensor.is_inference())(torch.no_grad()(self._store.save(contents)))
        if local is not tensor:
            yield partial(_follow_shard, tensor, contents)


def _follow_shard(tensor: torch.Tensor, contents: torch.Tensor) -> None:
    """FSDP2 may move a shard into padded or pinned memory in its first forward pass."""
    shard = local_shard(tensor).data
    if shard.data_ptr() != contents.data_ptr():
        shard.copy_(contents)


def _point_back(tensor: torch.Tensor, kind: type, contents: torch.Tensor) -> None:
    """Undo a move, a cast, a resize, or the birth of a lazy parameter."""

    def place(of: torch.Tensor) -> tuple[Any, ...]:
        return of.device, of.dtype, of.data_ptr(), of.shape, of.stride()

    if issubclass(kind, _LAZY):
        if type(tensor) is not kind:
            tensor.grad = None
            tensor.data, tensor.__class__ = contents, kind
    elif place(tensor.data) != place(contents):
        tensor.data = contents


def _reset_autograd(
    tensor: torch.Tensor, requires_grad: bool, grad: torch.Tensor | None, hooks: list[set[int]]
) -> None:
    if not tensor.is_leaf:  # a buffer that was updated in place from a value with a graph
        tensor.detach_()
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad_(requires_grad)
    if tensor.grad is not grad:
        tensor.grad = grad
    for table, kept in zip(gradient_hooks(tensor), hooks, strict=True):
        for key in set(table or ()) - kept:
            (table or {}).pop(key)


def _is_same(now: Any, saved: list[Any]) -> bool:
    return len(now) == len(saved) and all(map(operator.is_, now, saved))


def _refill(container: Any, items: list[Any]) -> None:
    if not _is_same(container, items):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)


def _save_mapping(mapping: dict[Any, Any]) -> Undo:
    # Through the base class, because subclasses count, freeze or mirror what is written to them.
    base: Any = OrderedDict if isinstance(mapping, OrderedDict) else dict
    keys, values = list(base.keys(mapping)), list(base.values(mapping))

    def undo() -> None:
        if not (_is_same(base.keys(mapping), keys) and _is_same(base.values(mapping), values)):
            base.clear(mapping)
            for key, value in zip(keys, values, strict=True):
                base.__setitem__(mapping, key, value)

    return undo


def _save_attributes(obj: Any) -> Iterator[Undo]:
    kind: Any = type(obj)
    if kind.__dictoffset__ and kind is not OrderedDict:
        yield _save_mapping(attributes(obj))
    if isinstance(obj, torch.nn.Module):  # lazy modules and parametrizations change their class
        yield lambda: None if type(obj) is kind else object.__setattr__(obj, "__class__", kind)
    if slots_of(kind):
        yield partial(_refill_slots, obj, slot_values(obj))


def _refill_slots(obj: Any, saved: dict[Any, Any]) -> None:
    for slot in slot_values(obj).keys() - saved.keys():
        slot.__delete__(obj)
    for slot, value in saved.items():
        slot.__set__(obj, value)


def _save_global_generators(devices: Iterable[torch.device]) -> Iterator[Undo]:
    yield partial(random.setstate, random.getstate())
    yield partial(np.random.set_state, np.random.get_state())
    yield partial(torch.set_rng_state, torch.get_rng_state())
    for device in devices:
        backend = getattr(torch, device.type, None)
        if backend is not None and hasattr(backend, "get_rng_state"):
            yield partial(backend.set_rng_state, backend.get_rng_state(device), device)
