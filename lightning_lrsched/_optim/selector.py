"""Resolve the arguments `optimizer_idx` and `groups`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer

from lightning_lrsched._arguments import Count, as_choice, as_int, as_tuple
from lightning_lrsched._optim.groups import find_groups, has_lr

OptimizerIndex = int | list[int] | str
OptimizerIndexLike = Count | Sequence[Count] | str


def as_optimizer_idx(name: str, value: Any) -> OptimizerIndex:
    """Return one index, a sorted list of several, or "all"."""
    if isinstance(value, str) and value.strip().isalpha():
        return as_choice(name, value, ["all"])
    items = value.split(",") if isinstance(value, str) else as_tuple(value)
    indices = sorted({as_int(name, item, low=0) for item in items})
    if not indices:
        raise ValueError(f"`{name}` is empty. Write an index, a list such as `[0, 1]`, or 'all'.")
    return indices[0] if len(indices) == 1 else indices


def as_groups(name: str, value: Any) -> tuple[int | str, ...]:
    """Return the indices and names, sorted."""
    items = value.split(",") if isinstance(value, str) else as_tuple(value)
    entries = {item.strip() if isinstance(item, str) else as_int(name, item, low=0) for item in items}
    if not entries:
        raise ValueError("`groups` is empty. List the groups' indices or `name` keys, or leave it out for all of them.")
    return tuple(sorted(entries, key=str))


def optimizer_at(optimizers: Sequence[Optimizer], index: int) -> Optimizer:
    if index >= len(optimizers):
        raise ValueError(
            f"`optimizer_idx={index}`, but `configure_optimizers` returned {len(optimizers)} optimizer(s)."
            " The first one has index 0."
        )
    return optimizers[index]


def require_lr(optimizer: Optimizer) -> Optimizer:
    if not has_lr(optimizer):
        raise ValueError(
            f"{type(optimizer).__name__} has no learning rate to move (`lr=None`). Build it with a number,"
            " such as `lr=1e-3`. Adafactor then also needs `relative_step=False`."
        )
    return optimizer


@dataclass(frozen=True)
class GroupSelector:
    """Names the optimizers and the param groups that a callback works on."""

    optimizer_idx: OptimizerIndex
    groups: tuple[int | str, ...] | None = None

    def indices(self, count: int) -> list[int]:
        """Return the indices of the selected optimizers, where there are `count` optimizers."""
        return list(range(max(count, 1)) if self.optimizer_idx == "all" else as_tuple(self.optimizer_idx))

    def optimizers(self, optimizers: Sequence[Optimizer]) -> dict[int, Optimizer]:
        """Return the selected optimizers by index. Each has to exist and to have a learning rate."""
        return {index: require_lr(optimizer_at(optimizers, index)) for index in self.indices(len(optimizers))}

    def find(self, optimizers: Sequence[Optimizer]) -> dict[int, list[int]]:
        """Return the indices of the selected groups, for each selected optimizer that exists and has any."""
        present = [index for index in self.indices(len(optimizers)) if index < len(optimizers)]
        found = {index: find_groups(optimizers[index], self.groups) for index in present}
        return {index: groups for index, groups in found.items() if groups or self.groups is None}

    def resolve(self, optimizers: Sequence[Optimizer]) -> dict[int, list[int]]:
        """Return the same as `find`, but raise if a selected optimizer or group does not exist."""
        selected = [optimizer_at(optimizers, index).param_groups for index in self.indices(len(optimizers))]
        count = max(map(len, selected))
        labels = [str(group["name"]) for groups in selected for group in groups if "name" in group]
        labels = list(dict.fromkeys([*labels, *map(str, range(count))]))
        for entry in self.groups or ():
            if str(entry) not in labels:
                if isinstance(entry, int):
                    raise ValueError(f"`groups` has the index {entry}, but the optimizer's last group is {count - 1}.")
                if all(label.isdigit() for label in labels):
                    raise ValueError(f"Unknown `groups` {entry!r}: no param group has a `name` key. Add one to each.")
                raise ValueError(f"Unknown `groups` {entry!r}. Did you mean {as_choice('groups', entry, labels)!r}?")
        return self.find(optimizers)

    def log_prefix(self, stem: str, index: int) -> str:
        """Return the prefix under which one optimizer's values are logged."""
        groups = re.sub(r"\W", "_", "_".join(map(str, self.groups or ())), flags=re.ASCII)[:60]
        return "_".join([stem, *([str(index)] if index else []), *(["group", groups] if self.groups else [])])
