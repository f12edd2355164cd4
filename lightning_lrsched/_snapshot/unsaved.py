"""Notice a change in the objects that a snapshot could not save, so that the user can be warned."""

import ctypes
import gc
import io
import itertools
import operator
import pickle
import random
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing.sharedctypes import SynchronizedBase
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_lrsched._snapshot.snapshot import Snapshot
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

_MAX_DEPTH, _MAX_MARKS = 4, 3_000_000  # about a second's work
_SAMPLE_SIZE = 256  # items of an array, or of a data source's container


class _Fingerprint(NamedTuple):
    """Pairs an object with its `marks`: references and counters that differ once the object has changed."""

    obj: Any
    marks: list[Any]
    # A data source opens its files and fills its caches as it is read, so only its earlier attributes are compared.
    names: list[str] | None


class ChangeDetector:
    """Keeps fingerprints of the objects that a snapshot has left out, and of what those objects hold.

    Args:
        skip: The ids that the snapshot was told to skip.
    """

    def __init__(self, snapshot: Snapshot, skip: Iterable[int]) -> None:
        self._saved, self._marks_left = snapshot.objects, _MAX_MARKS
        self._ignored_ids = {*skip, *map(id, snapshot.objects)}
        self._fingerprints = [(obj, in_data, self._fingerprint(obj, in_data)) for obj, in_data in snapshot.left_out]

    def describe_changes(self) -> list[str]:
        """Return the names of the first three objects that have changed."""
        changed = [
            obj
            for obj, in_data, fingerprints in self._fingerprints
            if any(_has_changed(each, in_data) for each in fingerprints)
        ]
        return [_describe(obj, self._saved) for obj in changed[:3]]

    def _fingerprint(self, root: Any, in_data: bool) -> list[_Fingerprint]:
        fingerprints: list[_Fingerprint] = []
        level = [root]
        for _ in range(_MAX_DEPTH):
            found = len(fingerprints)
            for obj in level:
                if fingerprints and self._marks_left <= 0:
                    return fingerprints
                is_plain = in_data and type(obj).__dictoffset__ and _content_marks(obj, in_data) is None
                names = [name for name, value in instance_dict(obj).items() if value is not None] if is_plain else None
                fingerprints.append(_Fingerprint(obj, _marks(obj, in_data, names), names))
                self._marks_left -= len(fingerprints[-1].marks) + 1
            marks = (mark for fingerprint in fingerprints[found:] for mark in fingerprint.marks)
            level = [mark for mark in marks if type(mark) not in IMMUTABLES and id(mark) not in self._ignored_ids]
        return fingerprints


def _has_changed(fingerprint: _Fingerprint, in_data: bool) -> bool:
    now = _marks(fingerprint.obj, in_data, fingerprint.names)
    return len(now) != len(fingerprint.marks) or not all(map(_are_same, fingerprint.marks, now))


def _are_same(before: Any, now: Any) -> bool:
    return before is now or (type(before) is type(now) and type(before) in IMMUTABLES and before == now)


def _marks(obj: Any, in_data: bool, names: list[str] | None) -> list[Any]:
    if names is not None:
        return [instance_dict(obj).get(name) for name in names]
    marks = _content_marks(obj, in_data)
    return children_of(obj, 0) if marks is None else marks


def _content_marks(obj: Any, in_data: bool) -> list[Any] | None:
    """Return marks of the object's contents or position, or None for a plain object, whose marks are its attributes."""
    kind: Any = type(obj)
    if issubclass(kind, CONTAINERS):
        items = dict.values(obj) if issubclass(kind, dict) else obj
        return [len(obj), *itertools.islice(items, 0, None, len(obj) // _SAMPLE_SIZE + 1 if in_data else 1)]
    if issubclass(kind, torch.Tensor):
        with suppress(TypeError, RuntimeError):  # numpy has no such type, or the tensor is on a device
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
    step = values.size // _SAMPLE_SIZE + 1
    if values.dtype.kind in "biufc":
        return [values.flat[::step].tobytes()]
    if not values.size:
        return []
    # The bytes of records hold padding, and the bytes of strings hold pointers.
    picked = values[np.unravel_index(np.arange(0, values.size, step), values.shape)] if values.ndim else values[None]
    return list(picked) if values.dtype.kind == "O" else [repr(picked.tolist())]


def _position(handle: Any, in_data: bool) -> list[Any]:
    """Return the position of a file or a queue. A data source's position is ignored, as each read changes it."""
    if isinstance(handle, QUEUES):
        return [] if in_data else [handle.qsize()]
    if not isinstance(handle, io.IOBase) or handle.closed or not handle.seekable() or (in_data and handle.readable()):
        return []
    try:
        return [handle.tell()]
    except OSError:  # a text file that is being iterated over
        return [None, handle.buffer.tell()] if isinstance(handle, io.TextIOWrapper) else []


def _describe(obj: Any, holders: Iterable[Any]) -> str:
    """Return the object's type, and its name if it is an attribute of one of `holders`."""
    what = type(obj).__name__ + (f" of {len(obj):,} items" if issubclass(type(obj), CONTAINERS) else "")
    for holder in holders:
        for name, value in instance_dict(holder).items():
            if value is obj:
                return f"`{type(holder).__name__}.{name}` ({what})"
    return f"a nested {what}"
