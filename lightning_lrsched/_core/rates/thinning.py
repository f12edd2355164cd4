"""Stepping torch's schedulers on a few groups that stand for all, where there are many."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch.optim.lr_scheduler import LRScheduler

from lightning_lrsched._core.rates.keys import RATE
from lightning_lrsched._core.rates.owner import Rates
from lightning_lrsched._core.rates.schedulers import with_nested

_MOST_OF_A_KIND = 8
_BY_GROUP = ("base_lrs", "max_lrs", "lr_lambdas", "base_momentums", "max_momentums")


class Thinning:
    """torch's schedulers treat alike all groups that have the same function and the same ratios between their rates.

    Only a floor such as `eta_min` bends that, so a few bases of each kind are stepped, and the others interpolated.
    Any other scheduler may tell groups apart in its own way, and keeps them all.
    """

    def __init__(self, rates: Rates, schedulers: Sequence[Any]) -> None:
        self._groups, self._nested, self._bases = rates.optimizer.param_groups, with_nested(schedulers), rates.bases()
        self._kinds: dict[Hashable, list[int]] = defaultdict(list)
        is_known = rates.count > _MOST_OF_A_KIND and all(_is_torchs(each, rates) for each in self._nested)
        for index, rate in enumerate(rates.read(RATE)):
            self._kinds[self._kind_of(index, rate) if is_known and self._bases[index] else index].append(index)
        self._chosen = {kind: self._spread(indices) for kind, indices in self._kinds.items()}
        self._kept = sorted(index for indices in self._chosen.values() for index in indices)

    def _kind_of(self, index: int, rate: float) -> Hashable:
        base, held = self._bases[index], [vars(each) for each in self._nested]
        functions = [id(each["lr_lambdas"][index]) for each in held if "lr_lambdas" in each]
        rates = [rate, *(each[name][index] for each in held for name in ("base_lrs", "max_lrs") if name in each)]
        is_below_a_floor = [base < each.get("eta_min", 0) for each in held]
        return (*functions, *is_below_a_floor, *(f"{float(each) / base:.3g}" for each in rates))

    def _spread(self, indices: list[int]) -> list[int]:
        """In the order of their bases, with both ends."""
        ranked = [index for _, index in sorted({self._bases[index]: index for index in indices}.items())]
        return [ranked[round(place)] for place in np.linspace(0, len(ranked) - 1, min(len(ranked), _MOST_OF_A_KIND))]

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, the optimizer and the schedulers have the chosen groups alone."""
        lists = [self._groups, *(items for each in self._nested for items in _lists_by_group(each))]
        whole = [(items, list(items)) for items in lists] if len(self._kept) < len(self._groups) else []
        try:
            for items, before in whole:
                items[:] = [before[index] for index in self._kept]
            yield
        finally:
            for items, before in whole:
                items[:] = before

    def of_the_chosen(self, rates: Sequence[float]) -> list[float]:
        """From one for each group."""
        return [rates[index] for index in self._kept]

    def for_all(self, rates: Sequence[float]) -> list[float]:
        """The reverse."""
        found = dict(zip(self._kept, rates, strict=True))
        for kind, chosen in self._chosen.items():
            known = [self._bases[index] for index in chosen], [found[index] for index in chosen]
            found |= {index: float(np.interp(self._bases[index], *known)) for index in self._kinds[kind]}
        return [found[index] for index in range(len(self._bases))]


def _lists_by_group(scheduler: Any) -> list[list[Any]]:
    return [vars(scheduler)[name] for name in _BY_GROUP if name in vars(scheduler)]


def _is_torchs(scheduler: Any, rates: Rates) -> bool:
    lists = _lists_by_group(scheduler)
    has_all = scheduler.optimizer is rates.optimizer and all(len(items) == rates.count for items in lists)
    return type(scheduler).__module__ == LRScheduler.__module__ and has_all
