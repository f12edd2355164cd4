"""Notice a change in the objects that a snapshot could not save, so that the user can be warned."""

import ctypes
import gc
import io
import itertools
import operator
import pickle
import random
from collections.abc import Collection, Iterable
from contextlib import suppress
from multiprocessing.sharedctypes import SynchronizedBase
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_lrsched._snapshot.tensors import MAX_DATA_ARRAY_BYTES
from lightning_lrsched._snapshot.walk import (
    CONTAINERS,
    GENERATORS,
    IMMUTABLES,
    QUEUES,
    NeverSaved,
    children_of,
    instance_dict,
    is_handle,
    is_stream,
    role_of,
)
from lightning_lrsched._torch_internals import LoaderIterator, tensor_version

_DEPTH, _MAX_MARKS = 4, 3_000_000  # about a second's work
_SAMPLE = 256  # items of an array, or of a data source's container


class _Fingerprint(NamedTuple):
    """An object with its `marks`: references and counters that differ once it has changed."""

    obj: Any
    marks: list[Any]
    # A data source opens its files and fills its caches as it is read, so only the attributes that it had are compared.
    names: list[str] | None


class ChangeDetector:
    """Keeps fingerprints of some objects, and of what they hold.

    Args:
        objects: Each object with whether it belongs to a data source, of whose containers a sample is enough.
        saved: The ids of objects that are restored, and so are not looked into.
    """

    def __init__(self, objects: Iterable[tuple[Any, bool]], saved: Collection[int]) -> None:
        self._saved, self._marks_left = saved, _MAX_MARKS
        self._fingerprints = [(obj, in_data, self._fingerprint(obj, in_data)) for obj, in_data in objects]

    def changed(self) -> list[Any]:
        return [
            obj for obj, in_data, prints in self._fingerprints if any(_has_changed(each, in_data) for each in prints)
        ]

    def _fingerprint(self, root: Any, in_data: bool) -> list[_Fingerprint]:
        prints: list[_Fingerprint] = []
        level = [root]
        for _ in range(_DEPTH):
            found = len(prints)
            for obj in level:
                if prints and self._marks_left <= 0:
                    return prints
                is_plain = in_data and type(obj).__dictoffset__ and _own_marks(obj, in_data) is None
                names = [name for name, value in instance_dict(obj).items() if value is not None] if is_plain else None
                prints.append(_Fingerprint(obj, _marks(obj, in_data, names), names))
                self._marks_left -= len(prints[-1].marks) + 1
            marks = (mark for fingerprint in prints[found:] for mark in fingerprint.marks)
            level = [mark for mark in marks if type(mark) not in IMMUTABLES and id(mark) not in self._saved]
        return prints


def _has_changed(fingerprint: _Fingerprint, in_data: bool) -> bool:
    now = _marks(fingerprint.obj, in_data, fingerprint.names)
    return len(now) != len(fingerprint.marks) or not all(map(_are_same, fingerprint.marks, now))


def _are_same(before: Any, now: Any) -> bool:
    return before is now or (type(before) is type(now) and type(before) in IMMUTABLES and before == now)


def _marks(obj: Any, in_data: bool, names: list[str] | None) -> list[Any]:
    if names is not None:
        return [instance_dict(obj).get(name) for name in names]
    marks = _own_marks(obj, in_data)
    return children_of(obj, 0) if marks is None else marks


def _own_marks(obj: Any, in_data: bool) -> list[Any] | None:
    """Return marks of its contents or its position, or None for a plain object, whose attributes serve as marks."""
    kind: Any = type(obj)
    if issubclass(kind, CONTAINERS):
        items = dict.values(obj) if issubclass(kind, dict) else obj
        return [len(obj), *itertools.islice(items, 0, None, len(obj) // _SAMPLE + 1 if in_data else 1)]
    if issubclass(kind, torch.Tensor):
        with suppress(TypeError, RuntimeError):  # numpy has no such type, or it is on a device
            if obj.nbytes > MAX_DATA_ARRAY_BYTES:
                return [tensor_version(obj), *_sample(obj.detach().numpy())]
        return [tensor_version(obj)]
    if issubclass(kind, np.ndarray):
        return _sample(np.asarray(obj))
    if issubclass(kind, GENERATORS) and not issubclass(kind, random.SystemRandom):
        return [hash(obj.get_state().numpy().tobytes() if issubclass(kind, torch.Generator) else pickle.dumps(obj))]
    if issubclass(kind, LoaderIterator):
        return [obj._num_yielded]
    if issubclass(kind, SynchronizedBase):
        return [bytes(obj.get_obj())] if ctypes.sizeof(obj.get_obj()) <= MAX_DATA_ARRAY_BYTES else []
    if is_handle(obj):
        return _position(obj, in_data)
    if role_of(kind) is NeverSaved:
        return list(getattr(obj, "shape", ())) if kind.__module__.startswith("pandas") else []
    if kind is FrameType:  # where Python 3.10 keeps a generator's variables
        return gc.get_referents(obj)
    if is_stream(obj):
        return [repr(obj) if kind is itertools.count else operator.length_hint(obj), *gc.get_referents(obj)]
    return None


def _sample(values: Any) -> list[Any]:
    step = values.size // _SAMPLE + 1
    if values.dtype.kind in "biufc":
        return [values.flat[::step].tobytes()]
    if not values.size:
        return []
    # The bytes of records hold padding, and those of strings pointers.
    picked = values[np.unravel_index(np.arange(0, values.size, step), values.shape)] if values.ndim else values[None]
    return list(picked) if values.dtype.kind == "O" else [repr(picked.tolist())]


def _position(handle: Any, in_data: bool) -> list[Any]:
    """Return the position of a file or a queue. In a data source that changes with every read, and is ignored."""
    if isinstance(handle, QUEUES):
        return [] if in_data else [handle.qsize()]
    if not isinstance(handle, io.IOBase) or handle.closed or not handle.seekable() or (in_data and handle.readable()):
        return []
    try:
        return [handle.tell()]
    except OSError:  # a text file that is being iterated over
        return [None, handle.buffer.tell()] if isinstance(handle, io.TextIOWrapper) else []


def describe_location(obj: Any, holders: Iterable[Any]) -> str:
    """Return its type, and its name if one of `holders` has it as an attribute."""
    what = type(obj).__name__ + (f" of {len(obj):,} items" if issubclass(type(obj), CONTAINERS) else "")
    for holder in holders:
        for name, value in instance_dict(holder).items():
            if value is obj:
                return f"`{type(holder).__name__}.{name}` ({what})"
    return f"a nested {what}"
