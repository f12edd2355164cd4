"""Find the objects that hold a run's state, within fixed limits on the work."""

import io
import queue
import random
import socket
import sys
import threading
from abc import ABC
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import lru_cache, partial
from multiprocessing.process import BaseProcess
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from lightning_lrsched._patches import Patches
from lightning_lrsched._torch_internals import LoaderIterator

# The walk looks inside containers up to these sizes, and saves the list of items up to 500 times that.
_MAX_WIDTH, _MAX_WIDTH_IN_DATA = 10_000, 256
_DEFERRED_WIDTH = 256  # the items of a wider container wait until all else has been saved
MAX_OBJECTS, _MAX_ITEMS = 500_000, 10_000_000  # a few seconds' work, for the state and again for the data sources

IMMUTABLES = frozenset((type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device))
CONTAINERS = (dict, list, set, deque, tuple, frozenset)
QUEUES = (queue.Queue, queue.SimpleQueue)
_HANDLES = (io.IOBase, socket.socket, threading.Thread, BaseProcess, *QUEUES)
GENERATORS = (torch.Generator, np.random.Generator, np.random.BitGenerator, np.random.RandomState, random.Random)
# Objects from these packages mirror something outside the process. Restoring their attributes would corrupt them.
_EXTERNAL_PACKAGES = (
    *("asyncio", "concurrent", "logging", "multiprocessing", "pathlib", "sqlite3", "subprocess"),
    *("tempfile", "threading", "unittest", "weakref", "comet_ml", "fsspec", "h5py", "jsonargparse"),
    *("matplotlib", "mlflow", "pandas", "pyarrow", "rich", "tensorboard", "tensorboardX", "tqdm", "wandb"),
    *("torch._dynamo", "torch.cuda.streams", "torch.distributed", "torch.fx", "torch.utils.tensorboard"),
)


class AlwaysSaved(ABC):  # noqa: B024
    """Register a class here to have it always saved, whatever it holds and however large the walk has grown."""


class DataSource(AlwaysSaved):
    """Register a source of batches here. Its large arrays are taken to be read-only."""


class NeverSaved(ABC):  # noqa: B024
    """Register a class here to have its instances left alone."""


for _role, _kinds in {
    AlwaysSaved: (nn.Module, Optimizer, LRScheduler, torch.Tensor, Sampler, *GENERATORS),
    DataSource: (DataLoader, Dataset),
    NeverSaved: (DistributedDataParallel, LoaderIterator, Patches, type, ModuleType, FunctionType, Enum, *_HANDLES),
}.items():
    for _kind in _kinds:
        _role.register(_kind)


@lru_cache(maxsize=4096)
def role_of(kind: type) -> type | None:
    """Return `NeverSaved`, `DataSource` or `AlwaysSaved`, or None for a plain class."""
    if issubclass(kind, NeverSaved):
        return NeverSaved
    if issubclass(kind, AlwaysSaved):
        return DataSource if issubclass(kind, DataSource) and not issubclass(kind, nn.Module) else AlwaysSaved
    prefixes = tuple(f"{package}." for package in _EXTERNAL_PACKAGES)
    is_outside = any(f"{base.__module__}.".startswith(prefixes) for base in kind.__mro__)
    is_ddp_hook_state = kind.__module__.startswith("torch.distributed.algorithms")
    return NeverSaved if is_outside and not is_ddp_hook_state else None


def is_handle(obj: Any) -> bool:
    """Return whether the object is a file, socket, thread, queue or process. The console does not count."""
    consoles = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    return issubclass(type(obj), _HANDLES) and not any(obj is console for console in consoles)


def is_stream(obj: Any) -> bool:
    """Return whether the object has a position that cannot be restored."""
    kind = type(obj)
    return is_handle(obj) or issubclass(kind, LoaderIterator) or (issubclass(kind, Iterator) and not instance_dict(obj))


def is_opaque(obj: Any) -> bool:
    """Return whether the walk does not look into the object, as with code, the Trainer, or a database client."""
    kind: Any = type(obj)
    role = role_of(kind)
    return role is NeverSaved or (role is None and any(map(is_handle, instance_dict(obj).values())))


@lru_cache(maxsize=4096)
def slots_of(kind: type) -> list[Any]:
    """Return the descriptors of the `__slots__` that Python code has declared on a class."""
    declaring = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return [slot for base in declaring for slot in vars(base).values() if isinstance(slot, MemberDescriptorType)]


def instance_dict(obj: Any) -> dict[str, Any]:
    """Return the object's `__dict__`, without running its `__getattr__`."""
    try:
        found = object.__getattribute__(obj, "__dict__")
    except AttributeError:
        return {}
    return found if isinstance(found, dict) else {}


def slot_values(obj: Any) -> dict[Any, Any]:
    values = {}
    kind: type = type(obj)
    for slot in slots_of(kind):
        with suppress(AttributeError):
            values[slot] = slot.__get__(obj)
    return values


class Visit(NamedTuple):
    """Describes an object that the walk has reached.

    Attributes:
        in_data: Whether the object is only reached through a data source.
        is_saved: Whether to save the object, which is False if it is opaque or past the limits.
        is_entered: Whether the walk visits what the object holds. A very wide container is saved, but not entered.
    """

    obj: Any
    in_data: bool
    is_saved: bool
    is_entered: bool


def children_of(obj: Any, widest: float) -> list[Any]:
    """Return the objects that `obj` holds directly. The items of a container wider than `widest` are left out."""
    if isinstance(obj, MethodType):
        return [obj.__self__]
    parts = [*instance_dict(obj).values(), *slot_values(obj).values()]
    if isinstance(obj, CONTAINERS) and len(obj) <= widest:
        parts += dict.values(obj) if isinstance(obj, dict) else obj
    if isinstance(obj, partial):
        parts += [obj.func, obj.args, obj.keywords]
    if isinstance(obj, nn.Module):
        parts += [*obj.children(), *obj.parameters(recurse=False), *obj.buffers(recurse=False)]
    if isinstance(obj, Optimizer):
        parts += [value for state in obj.state.values() for value in [state, *children_of(state, _MAX_WIDTH)]]
    return parts


def walk(state: Iterable[Any], data: Iterable[Any] = (), skip: Iterable[int] = ()) -> Iterator[Visit]:
    """Visit each object once: the state, breadth first, then the data sources, and last the items of wide lists."""
    seen, objects, items = set(skip), Counter[bool](), Counter[bool]()
    near, sources, deferred = deque(state), deque(data), deque[Any]()
    datasets: set[int] = set()
    while queue := near or sources or deferred:
        obj, in_data = queue.popleft(), queue is sources
        kind: Any = type(obj)
        if kind in IMMUTABLES or id(obj) in seen:
            continue
        role = role_of(kind)
        if not in_data and (role is DataSource or id(obj) in datasets):
            sources.append(obj)
            continue
        seen.add(id(obj))
        widest = _MAX_WIDTH_IN_DATA if in_data else _MAX_WIDTH
        is_container = role is None and issubclass(kind, CONTAINERS)
        size = len(obj) if is_container else 0
        # Each module has a dozen empty tables of hooks, which cost nothing to save.
        counts_to_limit = role is None and (size > 0 or not is_container)
        is_over_limit = size > 500 * widest or items[in_data] + size > _MAX_ITEMS or objects[in_data] >= MAX_OBJECTS
        if (counts_to_limit and is_over_limit) or is_opaque(obj):
            yield Visit(obj, in_data, False, False)
            continue
        objects[in_data] += counts_to_limit
        items[in_data] += size
        yield Visit(obj, in_data, True, size <= widest)
        if isinstance(obj, DataLoader):  # a sampler's indices are state however many there are
            datasets.add(id(obj.dataset))
            near.extend([obj.sampler, obj.batch_sampler])
        state_queue = deferred if size > _DEFERRED_WIDTH else near
        (sources if in_data else state_queue).extend(children_of(obj, widest))
