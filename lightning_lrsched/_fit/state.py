"""What `LRScheduleCallback` keeps of a fit, and what its checkpoint state must hold."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lightning_lrsched._arguments import check_fields, check_version

STATE_VERSION = 2

_NUMBER, _NOTHING = (int, float), type(None)
_RUN = dict.fromkeys(("batches_per_epoch", "max_epochs", "max_steps"), (int, _NOTHING))
_RUN_FIELDS = _RUN | {"accumulation": tuple, "extra_steps": int, "extra_batches": int}
_COUNTS = dict.fromkeys(("step", "batch", "epoch", "manual", "global_step"), int)
_WATCH = {"key": str, "from_validation": bool, "has_validated": bool, "read_at": int, "due_at": int, "readings": list}
_WATCH_BY_VERSION: dict[int, dict[str, Any]] = {1: _WATCH | {"carried": (*_NUMBER, _NOTHING)}}
_WATCH_BY_VERSION[2] = _WATCH_BY_VERSION[1] | {"has_read": bool}
_WRAPPED = {"built_at": list, "fingerprint": str, "states": list, "moves": int, "checks": int}
_IN_EVERY_VERSION = {
    "counts": _COUNTS,
    "origin": _COUNTS,
    "updates": int,
    "manual_ticks": int,
    "lr": (*_NUMBER, _NOTHING),
    "curve_start": (int, _NOTHING),
    "plateau": {"scale": _NUMBER, "best": (*_NUMBER, _NOTHING), "bad_checks": int, "cooldown_left": int},
    "watch": (dict, _NOTHING),
    "wrapped": (dict, _NOTHING),
}
_BY_VERSION: dict[int, dict[str, Any]] = {
    1: {"figures": dict, "epoch_size": list, "extra": list},
    2: {"plan": dict, "layout": _RUN_FIELDS, "expected": _RUN_FIELDS, "paces": dict, "groups": list}
    | {"optimizer": str, "lr_is_in_force": bool, "epoch_length": list},
}


class Remains(NamedTuple):
    """What can still be read after a fit. The values are copies, because a later fit resets a tensor."""

    state: Mapping[str, Any] | None = None
    lr: Sequence[float] = ()
    momentum: Sequence[float] = ()
    schedulers: Sequence[Any] = ()


def check_state(state: Mapping[str, Any]) -> None:
    """Raise, naming the field, unless the state can be read whole."""
    what = "The checkpoint's `LRScheduleCallback` state"
    check_version(what, state, STATE_VERSION)
    check_fields(what, state, _IN_EVERY_VERSION | _BY_VERSION[state["version"]])
    optional = {"watch": _WATCH_BY_VERSION[state["version"]], "wrapped": _WRAPPED}
    check_fields(what, state, {name: kinds for name, kinds in optional.items() if state[name] is not None})
