"""Noticing a change in what a snapshot could not save, so that the user can be told."""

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

from lightning_lrsched._restore import kinds
from lightning_lrsched._restore.kinds import CONTAINERS, VALUES, Machinery, attributes, is_handle, is_stream, role_of
from lightning_lrsched._restore.tensors import LARGEST_IN_DATA
from lightning_lrsched._restore.torch_private import LoaderIterator, batches_yielded, version_of
from lightning_lrsched._restore.walk import parts_of

_DEPTH, _MOST_MARKS = 4, 3_000_000  # about a second's work
_SAMPLE = 256  # items of an array, or of a data source's container


class _Trace(NamedTuple):
    """An object's marks at one moment: references and counters that differ once it has changed."""

    obj: Any
    marks: list[Any]
    # A data source opens its files and fills its caches as it is read, so only the attributes that it had are compared.
    names: list[str] | None


class Unsaved:
    """Keeps traces of some objects, and of what they hold.

    Args:
        objects: Each with whether it belongs to a data source, of whose containers a sample is enough.
        saved: The ids of objects that are put back, and so are not looked into.
    """

    def __init__(self, objects: Iterable[tuple[Any, bool]], saved: Collection[int]) -> None:
        self._saved, self._marks_left = saved, _MOST_MARKS
        self._traced = [(obj, in_data, self._trace(obj, in_data)) for obj, in_data in objects]

    def changed(self) -> list[Any]:
        """Those that are not as they were."""
        return [obj for obj, in_data, traces in self._traced if any(_has_changed(each, in_data) for each in traces)]

    def _trace(self, root: Any, in_data: bool) -> list[_Trace]:
        traces: list[_Trace] = []
        level = [root]
        for _ in range(_DEPTH):
            found = len(traces)
            for obj in level:
                if traces and self._marks_left <= 0:
                    return traces
                is_plain = in_data and type(obj).__dictoffset__ and _own_marks(obj, in_data) is None
                names = [name for name, value in attributes(obj).items() if value is not None] if is_plain else None
                traces.append(_Trace(obj, _marks(obj, in_data, names), names))
                self._marks_left -= len(traces[-1].marks) + 1
            marks = (mark for trace in traces[found:] for mark in trace.marks)
            level = [mark for mark in marks if type(mark) not in VALUES and id(mark) not in self._saved]
        return traces


def _has_changed(trace: _Trace, in_data: bool) -> bool:
    now = _marks(trace.obj, in_data, trace.names)
    return len(now) != len(trace.marks) or not all(map(_are_same, trace.marks, now))


def _are_same(before: Any, now: Any) -> bool:
    return before is now or (type(before) is type(now) and type(before) in VALUES and before == now)


def _marks(obj: Any, in_data: bool, names: list[str] | None) -> list[Any]:
    if names is not None:
        return [attributes(obj).get(name) for name in names]
    marks = _own_marks(obj, in_data)
    return parts_of(obj, 0) if marks is None else marks


def _own_marks(obj: Any, in_data: bool) -> list[Any] | None:
    """What tells an object's contents or its position. None for a plain object, whose attributes do."""
    kind: Any = type(obj)
    if issubclass(kind, CONTAINERS):
        items = dict.values(obj) if issubclass(kind, dict) else obj
        return [len(obj), *itertools.islice(items, 0, None, len(obj) // _SAMPLE + 1 if in_data else 1)]
    if issubclass(kind, torch.Tensor):
        with suppress(TypeError, RuntimeError):  # numpy has no such type, or it is on a device
            if obj.nbytes > LARGEST_IN_DATA:
                return [version_of(obj), *_sample(obj.detach().numpy())]
        return [version_of(obj)]
    if issubclass(kind, np.ndarray):
        return _sample(np.asarray(obj))
    if issubclass(kind, kinds.GENERATORS) and not issubclass(kind, random.SystemRandom):
        return [hash(obj.get_state().numpy().tobytes() if issubclass(kind, torch.Generator) else pickle.dumps(obj))]
    if issubclass(kind, LoaderIterator):
        return [batches_yielded(obj)]
    if issubclass(kind, SynchronizedBase):
        return [bytes(obj.get_obj())] if ctypes.sizeof(obj.get_obj()) <= LARGEST_IN_DATA else []
    if is_handle(obj):
        return _position(obj, in_data)
    if role_of(kind) is Machinery:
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
    """A data source seeks in the files that it reads, and fills its queues, so neither tells anything there."""
    if isinstance(handle, kinds.QUEUES):
        return [] if in_data else [handle.qsize()]
    if not isinstance(handle, io.IOBase) or handle.closed or not handle.seekable() or (in_data and handle.readable()):
        return []
    try:
        return [handle.tell()]
    except OSError:  # a text file that is being iterated over
        return [None, handle.buffer.tell()] if isinstance(handle, io.TextIOWrapper) else []


def name_of(obj: Any, holders: Iterable[Any]) -> str:
    """Where an object is kept, if one of `holders` has it as an attribute, and what it is."""
    what = type(obj).__name__ + (f" of {len(obj):,} items" if issubclass(type(obj), CONTAINERS) else "")
    for holder in holders:
        for name, value in attributes(holder).items():
            if value is obj:
                return f"`{type(holder).__name__}.{name}` ({what})"
    return f"a nested {what}"
