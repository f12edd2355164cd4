"""What a checkpoint does with each kind of object."""

import io
import queue
import random
import socket
import sys
import threading
from abc import ABC
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from multiprocessing.process import BaseProcess
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from lightning_lrsched._restore.patches import Patches
from lightning_lrsched._restore.torch_private import LoaderIterator

VALUES = frozenset((type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device))
CONTAINERS = (dict, list, set, deque, tuple, frozenset)
QUEUES = (queue.Queue, queue.SimpleQueue)
HANDLES = (io.IOBase, socket.socket, threading.Thread, BaseProcess, *QUEUES)
GENERATORS = (torch.Generator, np.random.Generator, np.random.BitGenerator, np.random.RandomState, random.Random)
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
    State: (nn.Module, Optimizer, LRScheduler, torch.Tensor, Sampler, *GENERATORS),
    Data: (DataLoader, Dataset),
    Machinery: (DistributedDataParallel, LoaderIterator, Patches, type, ModuleType, FunctionType, Enum, *HANDLES),
}.items():
    for _kind in _kinds:
        _role.register(_kind)


@lru_cache(maxsize=4096)
def role_of(kind: type) -> type | None:
    """`Machinery`, `Data`, `State`, or None for a plain object."""
    if issubclass(kind, Machinery):
        return Machinery
    if issubclass(kind, State):
        return Data if issubclass(kind, Data) and not issubclass(kind, nn.Module) else State
    prefixes = tuple(f"{package}." for package in _OUTSIDE)
    is_outside = any(f"{base.__module__}.".startswith(prefixes) for base in kind.__mro__)
    is_a_ddp_hooks_state = kind.__module__.startswith("torch.distributed.algorithms")
    return Machinery if is_outside and not is_a_ddp_hooks_state else None


def is_handle(obj: Any) -> bool:
    """Whether it is a file, socket, thread, queue or process. The console is none: nothing mirrors its state."""
    consoles = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    return issubclass(type(obj), HANDLES) and not any(obj is console for console in consoles)


def is_stream(obj: Any) -> bool:
    """Whether it has a position that cannot be put back."""
    kind = type(obj)
    return is_handle(obj) or issubclass(kind, LoaderIterator) or (issubclass(kind, Iterator) and not attributes(obj))


def is_opaque(obj: Any) -> bool:
    """Whether an object is left as it is: code, Lightning's machinery, or a client of the outside world."""
    kind: Any = type(obj)
    role = role_of(kind)
    return role is Machinery or (role is None and any(map(is_handle, attributes(obj).values())))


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
