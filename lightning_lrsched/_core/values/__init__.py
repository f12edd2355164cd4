"""Any number of a module or of an optimizer's groups, as a target."""

import re
from typing import Any

from lightning_lrsched._arguments import text
from lightning_lrsched._core.rates import RATE
from lightning_lrsched._core.values.base import Value
from lightning_lrsched._core.values.groups import GroupValue
from lightning_lrsched._core.values.module import ModuleValue

__all__ = ["Value", "key_in_groups", "kind_of", "read_target"]

_KINDS: list[type[Value]] = [GroupValue]


def kind_of(path: str) -> type[Value]:
    """A path without a known prefix starts from the module."""
    return next((kind for kind in _KINDS if path.startswith(kind.prefix)), ModuleValue)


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
    return path.removeprefix(GroupValue.prefix) if path.startswith(GroupValue.prefix) else None
