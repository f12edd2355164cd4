"""Any number of a module or of an optimizer's groups, as a target."""

import difflib
import re
from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping, MutableMapping, MutableSequence, Sequence
from functools import reduce
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_lrsched._arguments import text
from lightning_lrsched._core.rates import DECAY, MOMENTUM, RATE, Rates
from lightning_lrsched._core.rates.keys import HAD_DECAY, Group
from lightning_lrsched._core.targets import Target
from lightning_lrsched._core.timeline import Timeline

_IN_GROUPS = "optimizer."
_MISSING = object()


def read_target(value: Any) -> str:
    """A dotted path. `self.loss.weights[0]` is taken for `loss.weights.0`."""
    path = re.sub(r"\[['\"]?([^]'\"]+)['\"]?]", r".\1", text("target", value).strip()).removeprefix("self.")
    if "" in path.split("."):
        raise ValueError(f"`target` takes a dotted path from the module, such as 'loss.temperature', got {value!r}.")
    if key_in_groups(path) == RATE.key:
        raise ValueError(
            "The rate is `LRScheduleCallback`'s to move. With `lr=1`, its curve's values are absolute too."
        )
    return path


def key_in_groups(path: str) -> str | None:
    """The path within a group, or None for one from the module."""
    return path.removeprefix(_IN_GROUPS) if path.startswith(_IN_GROUPS) else None


class Value(Target):
    """The curve's own value, after a warmup from 0.

    Attributes:
        last: What it wrote last.
    """

    def __init__(self, path: str) -> None:
        self.path, self._names = path, (key_in_groups(path) or path).split(".")
        self.last: float | None = None

    @abstractmethod
    def _roots(self) -> Iterable[Any]:
        """What the path starts from. Found anew each time, because a run may replace any object on the way."""

    @override
    def write(self, timeline: Timeline) -> None:
        value = timeline.factor()
        for root in self._roots():
            _put(root, self._names, value)
        self.last = value

    def overwritten_with(self) -> float | None:
        """Another writer's value. A tensor's is not read, as that would wait for its device."""
        others = (float(held) for held in self._held() if isinstance(held, Real) and held != self.last)
        return None if self.last is None else next(others, None)

    def _held(self) -> list[Any]:
        return [reduce(_get, self._names, root) for root in self._roots()]

    def tensor_types(self) -> set[torch.dtype]:
        """Those of the tensors that it fills."""
        return {held.dtype for held in self._held() if isinstance(held, Tensor)}

    def _require_a_number(self, root: Any) -> None:
        holders = [root]
        for depth, name in enumerate(self._names):
            if (found := _get(holders[-1], name)) is _MISSING:
                raise self._unknown(depth, _names_in(holders[-1]))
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
        elif isinstance(rule := getattr(type(holder), self._names[-1], None), property) and rule.fset is None:
            raise ValueError(f"The target {self.path!r} is a property with no setter. Name the value that it reads.")
        elif hasattr(holder, "_fields") or getattr(getattr(holder, "__dataclass_params__", None), "frozen", False):
            raise ValueError(f"The target {self.path!r} is a field that cannot be set. Keep it in the module itself.")

    def _unknown(self, depth: int, names: Collection[str]) -> ValueError:
        start = self.path.removesuffix(".".join(self._names[depth:]))
        # The rest of the path is kept only where the mistake is a slip in one name.
        slips = difflib.get_close_matches(self._names[depth], set(names), 1, cutoff=0.75)
        near = [".".join([f"{start}{name}", *self._names[depth + 1 :]]) for name in slips]
        near += [f"{start}{name}" for name in names]
        nearest = difflib.get_close_matches(self.path, near + self._other_paths(), 1, cutoff=0)
        exact = [path for path in self._other_paths() if path.endswith(f".{self._names[-1]}")]
        exact = exact or [f"{start}{name}" for name in self._names[depth + 1 :] if name in names]
        hint = f" The nearest one is {(near[:1] if slips else exact or nearest)[0]!r}." if nearest else ""
        return ValueError(f"The target {self.path!r} does not exist.{hint}")

    def _other_paths(self) -> list[str]:
        """Numbers elsewhere that may have been meant."""
        return []


class ModuleValue(Value):
    """An attribute, a buffer or an item, at any depth."""

    def __init__(self, path: str, module: nn.Module) -> None:
        super().__init__(path)
        self._module = module
        self._require_a_number(module)

    @override
    def _roots(self) -> Iterable[Any]:
        return (self._module,)

    @override
    def _other_paths(self) -> list[str]:
        holders: dict[str, Any] = {
            "hparams": getattr(self._module, "hparams", {}),
            **dict(self._module.named_modules()),
        }
        return [
            f"{path}.{name}".lstrip(".")
            for path, holder in holders.items()
            for name in _names_in(holder)
            if isinstance(held := _get(holder, name), (Real, Tensor)) and not isinstance(held, bool)
        ]


class GroupValue(Value):
    """A key of each group that has it. Groups without weight decay stay without, if others have some."""

    def __init__(self, path: str, optimizers: Sequence[Rates]) -> None:
        super().__init__(path)
        self._optimizers, self._key = optimizers, self._names[0]
        if not (groups := self._holders()):
            raise self._unknown(0, {name for rates in optimizers for name in rates.keys} - {"params"})
        for group in groups:
            self._require_a_number(group)

    def _holders(self) -> list[Group]:
        return [group for rates in self._optimizers for group in rates.holders_of(self._key)]

    @override
    def _roots(self) -> Iterable[Any]:
        groups = self._holders()
        if self._key != DECAY.key:
            return groups
        for group in groups:
            if HAD_DECAY not in group:
                group[HAD_DECAY] = float(group[DECAY.key])
        return [group for group in groups if group[HAD_DECAY]] or groups

    @override
    def _unknown(self, depth: int, names: Collection[str]) -> ValueError:
        if self._key == MOMENTUM.key and "betas" in names:
            return ValueError(f"The target {self.path!r} does not exist. The nearest one is 'optimizer.betas.0'.")
        return super()._unknown(depth, names)


def _as_key(holder: Any, name: str) -> Any:
    """A number in a path is an index, or a key of either type."""
    is_a_number = name.removeprefix("-").isdecimal()
    return int(name) if is_a_number and not (isinstance(holder, Mapping) and name in holder) else name


def _get(holder: Any, name: str) -> Any:
    key = _as_key(holder, name)
    if isinstance(holder, Mapping):
        return holder.get(key, _MISSING)
    if isinstance(key, int) and isinstance(holder, (Sequence, Tensor, nn.Sequential, nn.ModuleList)):
        return holder[key] if -len(holder) <= key < len(holder) else _MISSING
    return getattr(holder, name, _MISSING)


def _names_in(holder: Any) -> list[str]:
    if isinstance(holder, Mapping):
        return list(map(str, holder))
    if isinstance(holder, Sequence):
        return list(map(str, range(len(holder))))
    names = list(getattr(holder, "__dict__", ()))
    if isinstance(holder, nn.Module):
        members = holder.named_children(), holder.named_parameters(recurse=False), holder.named_buffers(recurse=False)
        names += [name for each in members for name, _ in each]
    return [name for name in names if not name.startswith("_")]


def _put(holder: Any, names: Sequence[str], value: float) -> Any:
    """Returns the holder, or the tuple that has to take its place."""
    name, held = names[0], _get(holder, names[0])
    if len(names) > 1:
        new = _put(held, names[1:], value)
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
