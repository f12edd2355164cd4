"""What lives as long as a Trainer does. Libraries keep, copy and pickle callbacks, so those must hold none of it."""

import uuid
import weakref
from typing import Any

from lightning_lrsched._lightning.flavour import Trainer


class _Shelf(dict[str, Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return _Shelf, (dict.fromkeys(self),)  # a copy of the Trainer is still known by the keys


def shelf(trainer: Trainer) -> dict[str, Any]:
    """Our own things on that Trainer."""
    found: _Shelf = vars(trainer).setdefault("_lrsched_shelf", _Shelf())
    return found


class TrainerLink:
    """A callback's link to one Trainer, which does not keep it alive."""

    _key: str
    _trainer: "weakref.ref[Trainer] | None" = None

    def __init__(self, trainer: Trainer, earlier: "TrainerLink | None") -> None:
        """It takes the place of the `earlier` link to that Trainer, and drops what that has kept."""
        self._key, self._trainer = earlier._key if earlier else uuid.uuid4().hex, weakref.ref(trainer)
        self.keep(None)

    def __getstate__(self) -> dict[str, Any]:
        return {"_key": self._key}

    @property
    def trainer(self) -> Trainer | None:
        """None in a copy, and once the Trainer is gone."""
        return None if self._trainer is None else self._trainer()

    def leads_to(self, trainer: Trainer) -> bool:
        """Whether it was made for this Trainer, or for the one that this is a copy of."""
        return self._key in shelf(trainer)

    def keep(self, value: Any) -> None:
        """Let the Trainer hold it."""
        if (trainer := self.trainer) is not None:
            shelf(trainer)[self._key] = value

    @property
    def kept(self) -> Any:
        """What it holds, or None."""
        return None if (trainer := self.trainer) is None else shelf(trainer).get(self._key)
