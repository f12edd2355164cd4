"""Noticing a change in what a snapshot could not save, so that the user can be told."""

import gc
import io
import itertools
import operator
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import torch

from lightning_lrsched._restore.kinds import CONTAINERS, VALUES, Machinery, attributes, is_handle, is_stream, role_of
from lightning_lrsched._restore.torch_private import LoaderIterator, batches_yielded, version_of
from lightning_lrsched._restore.walk import parts_of

_DEPTH, _MOST_TRACES = 4, 3_000_000  # about a second's work
_SAMPLE = 256  # items of an array, or of a data source's container


class Unsaved:
    """Keeps traces of some objects: references and counters that differ once the object has changed.

    Args:
        objects: Each with whether a sample of it is enough, as it is of a data source's.
        saved: The ids of objects that are put back, and so are not looked into.
    """

    def __init__(self, objects: Iterable[tuple[Any, bool]], saved: Collection[int]) -> None:
        self._objects, self._saved = list(objects), saved
        self._before = self._trace_all()

    def changed(self) -> list[Any]:
        """Those that are not as they were."""
        pairs = zip(self._objects, self._before, self._trace_all(), strict=False)
        return [obj for (obj, _), before, now in pairs if not _are_same(before, now)]

    def _trace_all(self) -> list[list[Any]]:
        found, left = [], _MOST_TRACES
        for obj, is_sampled in self._objects:
            found.append(self._trace(obj, is_sampled, max(left, _SAMPLE)))
            left -= len(found[-1])
        return found

    def _trace(self, obj: Any, is_sampled: bool, most: int) -> list[Any]:
        traces: list[Any] = []
        level = [obj]
        for _ in range(_DEPTH):
            parts = (part for each in level for part in _marks(each, is_sampled))
            level = list(itertools.islice(parts, max(most - len(traces), 0)))
            traces += level
            level = [part for part in level if type(part) not in VALUES and id(part) not in self._saved]
        return traces


def _marks(obj: Any, is_sampled: bool) -> Iterable[Any]:
    """What an object holds, or what tells its position or its contents."""
    kind: Any = type(obj)
    if issubclass(kind, CONTAINERS):
        items = dict.values(obj) if issubclass(kind, dict) else obj
        return [len(obj), *itertools.islice(items, 0, None, len(obj) // _SAMPLE + 1 if is_sampled else 1)]
    if issubclass(kind, torch.Tensor):
        return [version_of(obj)]
    if issubclass(kind, np.ndarray):
        return [obj.flat[:: obj.size // _SAMPLE + 1].tobytes()]
    if issubclass(kind, LoaderIterator):
        return [batches_yielded(obj)]
    if is_handle(obj):
        is_written = issubclass(kind, io.IOBase) and not obj.closed and obj.writable() and obj.seekable()
        return [obj.tell()] if is_written and not obj.readable() else []
    if role_of(kind) is Machinery:
        return []
    if is_stream(obj):
        return [repr(obj) if kind is itertools.count else operator.length_hint(obj), *gc.get_referents(obj)]
    return parts_of(obj, 0)


def _are_same(before: list[Any], now: list[Any]) -> bool:
    if len(before) != len(now):
        return False
    return all(
        a is b or (type(a) is type(b) and type(a) in VALUES and a == b) for a, b in zip(before, now, strict=True)
    )


def name_of(obj: Any, holders: Iterable[Any]) -> str:
    """Where an object is kept, if one of `holders` has it as an attribute, and what it is."""
    what = type(obj).__name__ + (f" of {len(obj):,} items" if issubclass(type(obj), CONTAINERS) else "")
    for holder in holders:
        for name, value in attributes(holder).items():
            if value is obj:
                return f"`{type(holder).__name__}.{name}` ({what})"
    return f"a nested {what}"
