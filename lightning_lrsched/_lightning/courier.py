"""Bringing results back from the processes of `ddp_spawn` and `ddp_fork`.

Lightning hands the calling process no callback state, but it does hand over `trainer.state`, pickled. A parcel that
rides on it drops its contents here when it is unpacked.
"""

import gc
import os
import uuid
from collections.abc import Callable
from typing import Any

from lightning_lrsched._lightning.flavour import LightningModule, Trainer, own

_delivered: dict[str, dict[str, Any]] = {}


class _Parcel:
    """Calls a function in the process that unpickles it."""

    def __init__(self, function: Callable[..., None], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call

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
        _send(trainer, self._address, _Parcel(_delivered_to, self._address, contents))

    def collect(self) -> dict[str, Any] | None:
        """What has arrived since the last call."""
        return _delivered.pop(self._address, None)


def update_callers_module(trainer: Trainer, key: str, update: Callable[[LightningModule], None]) -> None:
    """Have `update` called on the module of the calling process, when this process reports back to it."""
    _send(trainer, key, _Parcel(_update_module, os.getpid(), update))


def _update_module(child: int, update: Callable[[LightningModule], None]) -> None:
    # No hook runs in the calling process, so its Trainer can be found only as the one that has started the child.
    for trainer in [each for each in gc.get_objects() if issubclass(type(each), Trainer)]:
        strategy = getattr(trainer, "strategy", None)
        if any(process.pid == child for process in getattr(strategy and strategy.launcher, "procs", ())):
            update(trainer.lightning_module)


def _send(trainer: Trainer, key: str, parcel: _Parcel) -> None:
    if reports_to_a_parent(trainer):
        vars(trainer.state).setdefault("lrsched_parcels", {})[key] = parcel


def reports_to_a_parent(trainer: Trainer) -> bool:
    """Whether this process was spawned or forked for the fit, by one that waits for its results."""
    return isinstance(trainer.strategy.launcher, own(trainer, "strategies.launchers._MultiProcessingLauncher"))
