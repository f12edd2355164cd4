"""A number of the module."""

from collections.abc import Iterable
from numbers import Real
from typing import Any

from torch import Tensor
from typing_extensions import override

from lightning_lrsched._core.values.base import Value
from lightning_lrsched._core.values.paths import item_of, names_in


class ModuleValue(Value):
    """An attribute, a buffer or an item, at any depth."""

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
            for name in names_in(holder)
            if isinstance(held := item_of(holder, name), (Real, Tensor)) and not isinstance(held, bool)
        ]
