"""The optimizers and groups that a callback works on."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer

from lightning_lrsched._arguments import choice, listed, whole
from lightning_lrsched._core.rates import optimizer_at, selection

ALL = "all"
OptimizerIndex = int | list[int] | str


def read_optimizer_idx(name: str, value: Any) -> OptimizerIndex:
    """One index, a sorted list of several, or "all"."""
    if isinstance(value, str) and value.strip().isalpha():
        return choice(name, value, [ALL])
    items = value.split(",") if isinstance(value, str) else listed(value)
    indices = sorted({whole(name, item, low=0) for item in items})
    if not indices:
        raise ValueError(f"`{name}` is empty. Write an index, a list such as `[0, 1]`, or 'all'.")
    return indices[0] if len(indices) == 1 else indices


def read_groups(value: Any) -> tuple[int | str, ...] | None:
    """Indices and names, in one order however they were typed."""
    if value is None:
        return None
    items = value.split(",") if isinstance(value, str) else listed(value)
    entries = {item.strip() if isinstance(item, str) else whole("groups", item, low=0) for item in items}
    if not entries:
        raise ValueError("`groups` is empty. List the groups' indices or `name` keys, or leave it out for all of them.")
    return tuple(sorted(entries, key=str))


@dataclass(frozen=True)
class Reach:
    """`optimizer_idx` and `groups`."""

    optimizer_idx: OptimizerIndex
    groups: tuple[int | str, ...] | None = None

    def indices(self, count: int) -> list[int]:
        """The optimizers that it names, where there are `count` of them."""
        return list(range(max(count, 1)) if self.optimizer_idx == ALL else listed(self.optimizer_idx))

    def found_in(self, optimizers: Sequence[Optimizer]) -> dict[int, list[int]]:
        """The indices of its groups, for each of its optimizers that exists and has any."""
        present = [index for index in self.indices(len(optimizers)) if index < len(optimizers)]
        found = {index: selection.indices_of(optimizers[index], self.groups) for index in present}
        return {index: groups for index, groups in found.items() if groups or self.groups is None}

    def resolve(self, optimizers: Sequence[Optimizer]) -> dict[int, list[int]]:
        """The same, but all that it names has to exist."""
        named = [optimizer_at(optimizers, index) for index in self.indices(len(optimizers))]
        labels = (
            list(dict.fromkeys(label for each in named for label in selection.labels_of(each))) if self.groups else []
        )
        for entry in self.groups or ():
            if str(entry) not in labels:
                if isinstance(entry, int):
                    last = max(int(label) for label in labels if label.isdecimal())
                    raise ValueError(f"`groups` has the index {entry}, but the optimizer's last group is {last}.")
                meant = choice("groups", entry, labels)
                raise ValueError(f"Unknown `groups` {entry!r}. Did you mean {meant!r}?")
        return self.found_in(optimizers)

    def prefix(self, stem: str, index: int) -> str:
        """The name under which that optimizer's values are logged."""
        groups = re.sub(r"\W", "_", "_".join(map(str, self.groups or ())), flags=re.ASCII)[:60]
        return "_".join([stem, *([str(index)] if index else []), *(["group", groups] if self.groups else [])])
