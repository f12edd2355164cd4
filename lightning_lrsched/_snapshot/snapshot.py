"""Save objects, and restore them in place so that every reference to them stays valid.

A `state_dict` misses plain attributes, metrics, generators and flags. So a snapshot saves each reachable object.
"""

import array
import operator
import random
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from multiprocessing.sharedctypes import SynchronizedBase
from typing import Any

import numpy as np
import torch

from lightning_lrsched._snapshot.storage import MemoryStore
from lightning_lrsched._snapshot.tensors import MAX_DATA_ARRAY_BYTES, CopyLimit, TensorSnapshot, Undo
from lightning_lrsched._snapshot.walk import CONTAINERS, instance_dict, is_stream, slot_values, slots_of, walk


class Snapshot:
    """Holds the state of some objects and of the global random generators at one moment.

    Args:
        state: The objects to save, with all that they hold.
        data: Data sources, which are saved without their large arrays.
        shallow: Objects whose attributes are saved, but not what those attributes hold.
        skip: The ids of objects to leave out.
        scratch: Buffers whose contents do not matter. They are not copied, and come back as zeros.
        optimizers: Optimizers whose state is always copied, even if it lies in a memory-mapped file.
        store: Keeps the contents of tensors. With None, the contents of tensors and arrays are not saved.
        contents_only: Leave out the global generators, and the tensors' gradients, flags and hooks.

    Attributes:
        objects: The objects that were saved.
        left_out: Each object that could not be saved, with whether it belongs to a data source.
    """

    def __init__(
        self,
        state: Iterable[Any],
        *,
        data: Iterable[Any] = (),
        shallow: Iterable[Any] = (),
        skip: Iterable[int] = (),
        scratch: Sequence[torch.Tensor] = (),
        optimizers: Iterable[Any] = (),
        store: MemoryStore | None,
        contents_only: bool = False,
    ) -> None:
        self.objects: list[Any] = []
        self._copies_arrays, self._limit, skipped = store is not None, CopyLimit(), set(skip)
        self.left_out: list[tuple[Any, bool]] = []
        tensors = TensorSnapshot(store, self._limit, contents_only)
        states = [list(getattr(optimizer, "state", {}).values()) for optimizer in optimizers]
        trained = {id(found.obj) for found in walk(states, skip=skipped)}
        undo = [step for obj in shallow for step in _save_attributes(obj)]
        for obj, in_data, is_saved, is_entered in walk(state, data, skipped):
            # A data source's clients and connections change as it is read, and that is no state of the run.
            is_client = in_data and not issubclass(type(obj), (*CONTAINERS, SynchronizedBase))
            if is_stream(obj) or not (is_entered or is_client):
                self.left_out.append((obj, in_data))
            if not is_saved:
                continue
            self.objects.append(obj)
            if isinstance(obj, torch.Tensor):
                if not contents_only:
                    undo.append(_save_mapping(instance_dict(obj)))
                if not tensors.save(obj, in_data, id(obj) in trained):
                    self.left_out.append((obj, True))
            else:
                undo += self._save(obj, in_data)
        tensors.store_contents(scratch)
        generators = () if contents_only else _save_global_generators(tensors.devices)
        self._undo = [*tensors.undo_storages, *undo, *tensors.undo, *generators]

    def restore(self) -> None:
        """Restore everything. This can be repeated, and a part that fails does not stop the other parts."""
        errors = []
        for undo in self._undo:
            try:
                undo()
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _save(self, obj: Any, in_data: bool) -> Iterator[Undo]:
        yield from _save_attributes(obj)
        if isinstance(obj, dict):
            yield _save_mapping(obj)
        elif isinstance(obj, (list, set, deque)):
            yield partial(_refill, obj, list(obj))
        elif isinstance(obj, np.ndarray):
            yield from self._save_array(obj, in_data)
        elif isinstance(obj, (bytearray, array.array)):
            if self._limit.allows(len(obj), in_data):
                yield partial(operator.setitem, obj, slice(None), obj[:])
        elif isinstance(obj, (np.random.Generator, np.random.BitGenerator)):
            bits: Any = getattr(obj, "bit_generator", obj)
            yield partial(setattr, bits, "state", bits.state)
            yield from self._save(getattr(bits, "seed_seq", None), in_data)
        elif isinstance(obj, np.random.SeedSequence):  # it counts the generators that were spawned from it
            sequence: Any = obj
            yield partial(sequence.__setstate__, sequence.__reduce__()[2])
        elif hasattr(torch.jit, "ScriptModule") and isinstance(obj, torch.jit.ScriptModule):  # its buffers are in C++
            for name, buffer in obj.named_buffers(recurse=False):
                yield partial(setattr, obj, name, buffer)
        elif issubclass(type(obj), (np.random.RandomState, torch.Generator)):
            yield partial(obj.set_state, obj.get_state())
        elif isinstance(obj, random.Random) and not isinstance(obj, random.SystemRandom):
            yield partial(obj.setstate, obj.getstate())

    def _save_array(self, values: Any, in_data: bool) -> Iterator[Undo]:
        if not (values.flags.writeable and self._copies_arrays):
            return
        is_large_memmap = isinstance(values, np.memmap) and values.mode != "c" and values.nbytes > MAX_DATA_ARRAY_BYTES
        borrowed_at = None if values.flags.owndata else values.ctypes.data
        if not is_large_memmap and self._limit.allows(values.nbytes, in_data, borrowed_at):
            yield partial(_refill_array, values, np.array(values, subok=True))
        else:
            self.left_out.append((values, True))


def _refill_array(values: Any, saved: Any) -> None:
    if values.flags.owndata or values.tobytes() != saved.tobytes():  # borrowed memory may be a mapped file
        np.copyto(values, saved)


def _has_same_items(now: Any, saved: list[Any]) -> bool:
    return len(now) == len(saved) and all(map(operator.is_, now, saved))


def _refill(container: Any, items: list[Any]) -> None:
    if not _has_same_items(container, items):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)


def _save_mapping(mapping: dict[Any, Any]) -> Undo:
    # Use the base class's methods, because subclasses count, freeze or mirror what is written to them.
    base: Any = OrderedDict if isinstance(mapping, OrderedDict) else dict
    keys, values = list(base.keys(mapping)), list(base.values(mapping))

    def undo() -> None:
        if not (_has_same_items(base.keys(mapping), keys) and _has_same_items(base.values(mapping), values)):
            base.clear(mapping)
            for key, value in zip(keys, values, strict=True):
                base.__setitem__(mapping, key, value)

    return undo


def _save_attributes(obj: Any) -> Iterator[Undo]:
    kind: Any = type(obj)
    if kind.__dictoffset__ and kind is not OrderedDict:
        yield _save_mapping(instance_dict(obj))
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
