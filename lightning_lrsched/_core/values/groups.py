"""A key of an optimizer's groups."""

from collections.abc import Collection, Iterable
from typing import Any

from typing_extensions import override

from lightning_lrsched._core.rates import DECAY, MOMENTUM
from lightning_lrsched._core.rates.keys import HAD_DECAY, Group
from lightning_lrsched._core.values.base import Value


class GroupValue(Value):
    """A key of each group that has it. Groups without weight decay stay without, if others have some."""

    prefix = "optimizer."

    @property
    def _key(self) -> str:
        return self._names[0]

    @override
    def _require_numbers(self) -> None:
        if not (groups := self._holders()):
            raise self._unknown(0, {name for rates in self._optimizers for name in rates.keys} - {"params"})
        for group in groups:
            self._require_a_number(group)

    @override
    def has_new_places(self) -> bool:
        changed = [rates.have_changed() for rates in self._optimizers]
        return any(changed)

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
