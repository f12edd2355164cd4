"""Some of an optimizer's groups, as an optimizer of their own."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from torch.optim import Optimizer
from typing_extensions import override

from lightning_lrsched._core.rates.keys import Group

Chosen = Collection[int | str]


def indices_of(optimizer: Optimizer, chosen: Chosen | None) -> list[int]:
    """The groups that are chosen by index or by name. The command line may give an index as text."""
    groups, words = optimizer.param_groups, {str(entry) for entry in chosen or ()}
    names = {entry for entry in chosen or () if isinstance(entry, str)} & set(_names(groups))
    return [
        index
        for index, group in enumerate(groups)
        if chosen is None or str(group.get("name")) in names or str(index) in words - names
    ]


def labels_of(optimizer: Optimizer) -> list[str]:
    """All that a group of it can be chosen by."""
    return [*_names(optimizer.param_groups), *map(str, range(len(optimizer.param_groups)))]


def _names(groups: Sequence[Group]) -> list[str]:
    return [str(group["name"]) for group in groups if "name" in group]


class Selection(Optimizer):
    """It holds the real groups, so that whatever is written to it reaches `whole`. Schedulers take it as it is."""

    def __init__(self, whole: Optimizer, chosen: Chosen) -> None:
        self.whole, self._chosen, self.defaults = whole, chosen, dict(getattr(whole, "defaults", {}))
        self.state = defaultdict(dict)
        self._choose()

    def _choose(self) -> None:
        self._all, self._count = self.whole.param_groups, len(self.whole.param_groups)
        self.indices = indices_of(self.whole, self._chosen)
        self._groups = [self._all[index] for index in self.indices]

    @property
    def param_groups(self) -> list[Group]:  # type: ignore[override]
        """The same list for as long as the optimizer keeps its groups."""
        if self.whole.param_groups is not self._all or len(self._all) != self._count:
            self._choose()
        return self._groups

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        return Selection, (self.whole, self._chosen)
