"""The groups as other people's schedulers see them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from lightning_lrsched._core.rates import scales
from lightning_lrsched._core.rates.keys import BASE, MOMENTUM, RATE, RAW, SCHEDULERS_KEYS, Group
from lightning_lrsched._core.rates.owner import Rates


class Loan:
    """Lends schedulers the groups that existed when they were first built. Later groups follow the first one.

    Each group keeps the schedulers' own output under `RAW`, because many of them compute a rate from the last one and
    must not see our warmup or plateau in it.
    """

    def __init__(self, rates: Rates, count: int, hides_scales: bool = False) -> None:
        self.rates, self._optimizer, self._count = rates, rates.optimizer, count
        self._found: list[Group] = []
        self._hides_scales = rates.took_scales or (hides_scales and rates.took_scales is not None)

    @contextmanager
    def _lent(self) -> Iterator[list[Group]]:
        """torch's schedulers fail on a group that they were not built with."""
        groups = self._optimizer.param_groups
        later = groups[self._count :]
        del groups[self._count :]
        try:
            with scales.hidden(groups if self._hides_scales else ()):
                yield groups
        finally:
            groups += later

    @contextmanager
    def building(self, bases: Sequence[float]) -> Iterator[None]:
        """The groups as a fresh optimizer at `bases` has them. What they held is set aside."""
        with self._lent() as groups:
            self._found = [_numbers(group) for group in groups]
            self.clear()
            for group, base in zip(groups, bases, strict=True):
                group[BASE] = base
                RATE.put(group, base)
            self.rates.align_default()
            yield
            for group, found in zip(groups, self._found, strict=True):
                if MOMENTUM.read(group) != found.get("momentum"):
                    group.setdefault(MOMENTUM.given, found.get("momentum"))
                group.setdefault(RAW, float(group["lr"]))

    def clear(self) -> None:
        """Remove what the schedulers of an earlier run have left."""
        for group in self._optimizer.param_groups:
            for key in SCHEDULERS_KEYS - self.rates.defaults.keys():
                group.pop(key, None)

    @property
    def found_rates(self) -> bool:
        """Whether the groups held the output of schedulers before these were built."""
        return RAW in self._found[0]

    def bring_back(self) -> None:
        """Put back all that was set aside."""
        for group, numbers in zip(self._optimizer.param_groups, self._found, strict=False):
            group.update({key: value for key, value in numbers.items() if key != "momentum"})
            if "momentum" in numbers:
                MOMENTUM.put(group, numbers["momentum"])

    def bring_back_bases(self, schedulers: list[Any], with_rates: bool) -> None:
        """Rescale fresh schedulers to the bases that were set aside, and if asked put back their last output."""
        groups = self._optimizer.param_groups[: self._count]
        if groups[0][BASE]:
            self.rates.rescale(schedulers, groups[0][BASE], self._found[0][BASE], groups)
        if with_rates:
            for group, numbers in zip(groups, self._found, strict=True):
                group[RAW] = numbers[RAW]

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """The groups with the schedulers' last output as their rate."""
        groups = self._optimizer.param_groups
        with self._lent() if len(groups) > self._count or self._hides_scales else nullcontext():
            for group in groups:
                RATE.put(group, group.get(RAW, group["lr"]))
            yield
            for group in groups:
                group[RAW] = float(group["lr"])

    def output(self) -> list[float | None]:
        """The schedulers' rate for each group. None for a group that is not ours."""
        groups = self._optimizer.param_groups
        share = groups[0][RAW] / (groups[0][BASE] or 1)
        return [group[RAW] if RAW in group else group[BASE] and group[BASE] * share for group in groups]


def _numbers(group: Group) -> Group:
    """A group's rates and momentum, as values that later writes do not change."""
    numbers = {key: float(group[key]) for key in (BASE, *SCHEDULERS_KEYS) if group.get(key) is not None}
    momentum = MOMENTUM.read(group)
    return numbers if momentum is None else numbers | {"momentum": momentum}
