"""A bounded walk over the objects that hold a training run's state."""

import io
import queue
import socket
import threading
from abc import ABC
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import lru_cache, partial
from multiprocessing.process import BaseProcess
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler

from lightning_lrsched._restore.torch_private import LoaderIterator

# The walk looks inside containers up to these sizes, and saves the list of items up to 500 times that.
WIDEST, WIDEST_IN_DATA = 10_000, 256
MOST_OBJECTS = 200_000
MOST_ITEMS = 10_000_000

CONTAINERS = (dict, list, set, deque, tuple, frozenset)
HANDLES = (io.IOBase, socket.socket, threading.Thread, queue.Queue, BaseProcess)
_VALUES = (type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device)
_CODE = (type, ModuleType, FunctionType, Enum)
# Objects from these mirror something outside the process, so that putting their attributes back would corrupt them.
_OUTSIDE = (
    *("asyncio", "concurrent", "logging", "multiprocessing", "pathlib", "sqlite3", "subprocess"),
    *("tempfile", "threading", "unittest", "weakref", "comet_ml", "fsspec", "h5py", "jsonargparse"),
    *("matplotlib", "mlflow", "pandas", "pyarrow", "rich", "tensorboard", "tensorboardX", "tqdm", "wandb"),
    *("torch._dynamo", "torch.cuda.streams", "torch.distributed", "torch.fx", "torch.utils.tensorboard"),
)


class State(ABC):  # noqa: B024
    """Register a class here to have it always saved, whatever it holds and however large the walk has grown."""


class Data(State):
    """Register a source of batches here. Its large arrays are taken to be read-only."""


class Machinery(ABC):  # noqa: B024
    """Register a class here to have it left alone."""


for _role, _kinds in {
    State: (nn.Module, Optimizer, torch.Tensor, Sampler),
    Data: (DataLoader, Dataset),
    Machinery: (DistributedDataParallel, LoaderIterator, *_CODE, *HANDLES),
}.items():
    for _kind in _kinds:
        _role.register(_kind)


@lru_cache(maxsize=4096)
def _holds_no_state(kind: type) -> bool:
    if issubclass(kind, Machinery):
        return True
    if issubclass(kind, State) or kind.__module__.startswith("torch.distributed.algorithms"):  # DDP hooks' state
        return False
    prefixes = tuple(f"{package}." for package in _OUTSIDE)
    return any(f"{base.__module__}.".startswith(prefixes) for base in kind.__mro__)


@lru_cache(maxsize=4096)
def slots_of(kind: type) -> list[Any]:
    """The descriptors of the `__slots__` that Python code has declared on a class."""
    declaring = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return [slot for base in declaring for slot in vars(base).values() if isinstance(slot, MemberDescriptorType)]


def attributes(obj: Any) -> dict[str, Any]:
    """An object's own `__dict__`, found without running its `__getattr__`."""
    try:
        found = object.__getattribute__(obj, "__dict__")
    except AttributeError:
        return {}
    return found if isinstance(found, dict) else {}


def slot_values(obj: Any) -> dict[Any, Any]:
    """The value in each slot that is filled."""
    values = {}
    kind: type = type(obj)
    for slot in slots_of(kind):
        with suppress(AttributeError):
            values[slot] = slot.__get__(obj)
    return values


def is_opaque(obj: Any) -> bool:
    """Whether an object is left as it is: code, Lightning's machinery, or a client of the outside world."""
    kind: Any = type(obj)
    if _holds_no_state(kind):
        return True
    return not issubclass(kind, State) and any(issubclass(type(v), HANDLES) for v in attributes(obj).values())


def _children(obj: Any, widest: float) -> Iterable[Any]:
    if isinstance(obj, torch.Tensor):
        return [obj.grad if obj.is_leaf else None, *attributes(obj).values()]
    if isinstance(obj, MethodType):
        return [obj.__self__]
    children = [*attributes(obj).values(), *slot_values(obj).values()]
    if isinstance(obj, partial):
        children += [obj.func, obj.args, obj.keywords]
    if isinstance(obj, CONTAINERS) and len(obj) <= widest:
        children += dict.values(obj) if isinstance(obj, dict) else obj
    if isinstance(obj, nn.Module):
        children += [*obj.children(), *obj.parameters(recurse=False), *obj.buffers(recurse=False)]
    if isinstance(obj, Optimizer):
        children += [value for state in obj.state.values() for value in [state, *_children(state, WIDEST)]]
    return children


def walk(state: Iterable[Any], data: Iterable[Any] = (), skip: Iterable[int] = ()) -> Iterator[tuple[Any, bool]]:
    """Yield (object, whether it is only reached through a data source), nearest first, once each.

    Opaque objects are yielded but not entered. Modules, optimizers and tensors are exempt from the limits.
    """
    seen, objects, items = set(skip), 0, 0
    queues = deque(state), deque(data)
    datasets: set[int] = set()
    while queues[0] or queues[1]:
        in_data = not queues[0]
        obj = queues[in_data].popleft()
        if type(obj) in _VALUES or id(obj) in seen:
            continue
        if not in_data and (id(obj) in datasets or (issubclass(type(obj), Data) and not isinstance(obj, nn.Module))):
            queues[1].append(obj)
            continue
        seen.add(id(obj))
        widest = WIDEST_IN_DATA if in_data else WIDEST
        if not issubclass(type(obj), State):
            size = len(obj) if issubclass(type(obj), CONTAINERS) else 0
            if size > 500 * widest or items + size > MOST_ITEMS:
                continue
            # Each module has a dozen empty tables of hooks, which cost nothing to save.
            costs = size > 0 or not issubclass(type(obj), CONTAINERS)
            if costs and objects >= MOST_OBJECTS:
                continue
            objects, items = objects + costs, items + size
        yield obj, in_data
        if isinstance(obj, DataLoader):  # a sampler's indices are state however many there are
            datasets.add(id(obj.dataset))
            queues[0].extend([obj.sampler, obj.batch_sampler])
        if not is_opaque(obj):
            queues[in_data].extend(_children(obj, widest))
