"""Bringing results back from the processes of `ddp_spawn` and `ddp_fork`.

Lightning hands the calling process no callback state, but it does hand over `trainer.state`, pickled. A parcel that
rides on it drops its contents here when it is unpacked.
"""

import uuid
from typing import Any

from lightning_lrsched._lightning.flavour import Trainer, own

_delivered: dict[str, dict[str, Any]] = {}


class _Parcel:
    def __init__(self, address: str, contents: dict[str, Any]) -> None:
        self.address, self.contents = address, contents

    def __reduce__(self) -> tuple[Any, ...]:
        return _delivered_to, (self.address, self.contents)

    def __deepcopy__(self, memo: Any) -> "_Parcel":
        return self


def _delivered_to(address: str, contents: dict[str, Any]) -> None:
    _delivered[address] = contents


class Mailbox:
    """A pickled or forked copy keeps the address, and so reports to the original. A deep copy gets its own."""

    def __init__(self) -> None:
        self._address = uuid.uuid4().hex

    def __deepcopy__(self, memo: Any) -> "Mailbox":
        return Mailbox()

    def send(self, trainer: Trainer, contents: dict[str, Any]) -> None:
        """Have `contents` delivered when this process reports back, if it does."""
        if reports_to_a_parent(trainer):
            vars(trainer.state).setdefault("lrsched_parcels", {})[self._address] = _Parcel(self._address, contents)

    def collect(self) -> dict[str, Any] | None:
        """What has arrived since the last call."""
        return _delivered.pop(self._address, None)


def reports_to_a_parent(trainer: Trainer) -> bool:
    """Whether this process was spawned or forked for the fit, by one that waits for its results."""
    return isinstance(trainer.strategy.launcher, own(trainer, "strategies.launchers._MultiProcessingLauncher"))
