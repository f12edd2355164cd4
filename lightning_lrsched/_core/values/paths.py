"""Reading and writing along a dotted path, through attributes, keys and indices."""

from collections.abc import Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import torch
from torch import Tensor, nn

MISSING = object()


def _as_key(holder: Any, name: str) -> Any:
    """A number in a path is an index, or a key of either type."""
    is_a_number = name.removeprefix("-").isdecimal()
    return int(name) if is_a_number and not (isinstance(holder, Mapping) and name in holder) else name


def item_of(holder: Any, name: str) -> Any:
    """Or `MISSING`."""
    key = _as_key(holder, name)
    if isinstance(holder, Mapping):
        return holder.get(key, MISSING)
    if isinstance(key, int) and isinstance(holder, (Sequence, Tensor, nn.Sequential, nn.ModuleList)):
        return holder[key] if -len(holder) <= key < len(holder) else MISSING
    return getattr(holder, name, MISSING)


def names_in(holder: Any) -> list[str]:
    """Those that a path could go on with."""
    if isinstance(holder, Mapping):
        return list(map(str, holder))
    if isinstance(holder, Sequence):
        return list(map(str, range(len(holder))))
    names = list(getattr(holder, "__dict__", ()))
    if isinstance(holder, nn.Module):
        members = holder.named_children(), holder.named_parameters(recurse=False), holder.named_buffers(recurse=False)
        names += [name for each in members for name, _ in each]
    return [name for name in names if not name.startswith("_")]


def put(holder: Any, names: Sequence[str], value: float) -> Any:
    """Returns the holder, or the tuple that has to take its place."""
    name, held = names[0], item_of(holder, names[0])
    if len(names) > 1:
        new = put(held, names[1:], value)
    elif type(held) is not float and isinstance(held, Tensor):  # in place, so that compiled code keeps seeing it
        with torch.no_grad():
            new = held.fill_(value)
    else:
        new = value
    if new is held:
        return holder
    if isinstance(holder, tuple):  # such as `betas`
        return tuple(new if index == int(name) % len(holder) else item for index, item in enumerate(holder))
    if isinstance(holder, (MutableMapping, MutableSequence)):
        holder[_as_key(holder, name)] = new
    else:
        setattr(holder, name, new)
    return holder
