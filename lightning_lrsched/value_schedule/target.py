"""Read and write the number that a dotted path names, in a module or in an optimizer's groups."""

import difflib
import re
from collections.abc import Collection, Mapping, MutableMapping, MutableSequence, Sequence
from functools import reduce
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_lrsched._arguments import as_str
from lightning_lrsched._optim.groups import HAD_DECAY, KEY_PREFIX, LR, MOMENTUM, WEIGHT_DECAY, Group

_MISSING = object()


def read_target(value: Any) -> str:
    """Return a dotted path. `self.loss.weights[0]` becomes `loss.weights.0`."""
    path = re.sub(r"\[['\"]?([^]'\"]+)['\"]?]", r".\1", as_str("target", value).strip()).removeprefix("self.")
    if "" in path.split("."):
        raise ValueError(f"`target` takes a dotted path from the module, such as 'loss.temperature', got {value!r}.")
    if key_in_groups(path) == LR.key:
        raise ValueError(
            "The rate is `LRScheduleCallback`'s to move. With `lr=1`, its curve's values are absolute too."
        )
    return path


def key_in_groups(path: str) -> str | None:
    """Return the path within a param group, or None for a path that starts at the module."""
    return path.removeprefix("optimizer.") if path.startswith("optimizer.") else None


class Target:
    """Writes one number of the module, or one key of each param group that has the key.

    Attributes:
        last: The value that was written last.
    """

    def __init__(self, path: str, module: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self.path, self._module, self._optimizers = path, module, optimizers
        self.is_in_groups, self._names = key_in_groups(path) is not None, (key_in_groups(path) or path).split(".")
        self.last: float | None = None
        if self.is_in_groups and not self._groups():
            keys = {key for each in optimizers for group in each.param_groups for key in group}
            raise self._unknown_name_error(0, {key for key in keys - {"params"} if not key.startswith(KEY_PREFIX)})
        for root in self._groups() if self.is_in_groups else [module]:
            self._require_number(root)

    def _groups(self) -> list[Group]:
        return [group for each in self._optimizers for group in each.param_groups if self._names[0] in group]

    def _roots(self) -> list[Any]:
        """Return the objects at which the path starts. A run may replace any object along the path."""
        if not self.is_in_groups:
            return [self._module]
        groups = self._groups()
        if self._names[0] != WEIGHT_DECAY.key:
            return groups
        for group in groups:
            if HAD_DECAY not in group:
                group[HAD_DECAY] = float(group[WEIGHT_DECAY.key])
        # Groups without weight decay stay without, if other groups have some.
        return [group for group in groups if group[HAD_DECAY]] or groups

    def write(self, value: float) -> None:
        for root in self._roots():
            _set_path(root, self._names, value)
        self.last = value

    def read(self) -> list[Any]:
        return [reduce(_get_item, self._names, root) for root in self._roots()]

    def find_overwrite(self) -> float | None:
        """Return a value that other code has written. A tensor is not read, since that would wait for its device."""
        others = (float(value) for value in self.read() if isinstance(value, Real) and value != self.last)
        return None if self.last is None else next(others, None)

    def _require_number(self, root: Any) -> None:
        holders = [root]
        for depth, name in enumerate(self._names):
            if (found := _get_item(holders[-1], name)) is _MISSING:
                raise self._unknown_name_error(depth, _child_names(holders[-1]))
            holders.append(found)
        holder, held = holders[-2:]
        if isinstance(held, Tensor):
            if not held.is_floating_point():
                raise ValueError(
                    f"The target {self.path!r} is a tensor of {held.dtype}, which would round the curve's values."
                    " Make it a float tensor, as in `torch.tensor(0.0)`."
                )
        elif isinstance(held, (list, tuple)):
            raise ValueError(f"The target {self.path!r} is not a number but several. Name one: '{self.path}.0'.")
        elif isinstance(held, bool) or not isinstance(held, Real):
            raise ValueError(
                f"The target {self.path!r} is not a number but {type(held).__name__}. Name a float or a tensor, and"
                " give it some value before training starts."
            )
        elif isinstance(member := getattr(type(holder), self._names[-1], None), property) and member.fset is None:
            raise ValueError(f"The target {self.path!r} is a property with no setter. Name the value that it reads.")
        elif hasattr(holder, "_fields") or getattr(getattr(holder, "__dataclass_params__", None), "frozen", False):
            raise ValueError(f"The target {self.path!r} is a field that cannot be set. Keep it in the module itself.")

    def _unknown_name_error(self, depth: int, names: Collection[str]) -> ValueError:
        if self.is_in_groups and self._names[0] == MOMENTUM.key and "betas" in names:
            return ValueError(f"The target {self.path!r} does not exist. The nearest one is 'optimizer.betas.0'.")
        parent, paths = self.path.removesuffix(".".join(self._names[depth:])), self._all_number_paths()
        with_same_name = [path for path in paths if path.endswith(f".{self._names[-1]}")]
        candidates = with_same_name or [*paths, *(f"{parent}{name}" for name in names)]
        nearest = difflib.get_close_matches(self.path, candidates, n=1, cutoff=0)
        hint = f" The nearest one is {nearest[0]!r}." if nearest else ""
        return ValueError(f"The target {self.path!r} does not exist.{hint}")

    def _all_number_paths(self) -> list[str]:
        holders = {"hparams": getattr(self._module, "hparams", {}), **dict(self._module.named_modules())}
        return [
            f"{path}.{name}".lstrip(".")
            for path, holder in ({} if self.is_in_groups else holders).items()
            for name in _child_names(holder)
            if isinstance(value := _get_item(holder, name), (Real, Tensor)) and not isinstance(value, bool)
        ]


def _as_key(holder: Any, name: str) -> Any:
    """Return a number in a path as an int, unless the holder is a mapping that has it as text."""
    is_a_number = name.removeprefix("-").isdecimal()
    return int(name) if is_a_number and not (isinstance(holder, Mapping) and name in holder) else name


def _get_item(holder: Any, name: str) -> Any:
    """Return the attribute or item of this name, or `_MISSING`."""
    key = _as_key(holder, name)
    if isinstance(holder, Mapping):
        return holder.get(key, _MISSING)
    if isinstance(key, int) and isinstance(holder, (Sequence, Tensor, nn.Sequential, nn.ModuleList)):
        return holder[key] if -len(holder) <= key < len(holder) else _MISSING
    return getattr(holder, name, _MISSING)


def _child_names(holder: Any) -> list[str]:
    if isinstance(holder, Mapping):
        return list(map(str, holder))
    if isinstance(holder, Sequence):
        return list(map(str, range(len(holder))))
    names = list(getattr(holder, "__dict__", ()))
    if isinstance(holder, nn.Module):
        members = holder.named_children(), holder.named_parameters(recurse=False), holder.named_buffers(recurse=False)
        names += [name for each in members for name, _ in each]
    return [name for name in names if not name.startswith("_")]


def _set_path(holder: Any, names: Sequence[str], value: float) -> Any:
    """Set the value, and return the holder, or the new tuple that has to take its place."""
    name, held = names[0], _get_item(holder, names[0])
    if len(names) > 1:
        new = _set_path(held, names[1:], value)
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
