"""What the scheduling callbacks keep of a fit, and what their checkpoint states must hold."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lightning_lrsched._arguments import check_fields, check_version

STATE_VERSION = 3
VALUE_STATE_VERSION = 1

_NUMBER, _NOTHING = (int, float), type(None)
_LIMITS = dict.fromkeys(("batches_per_epoch", "max_epochs", "max_steps"), (int, _NOTHING))
_RUN = _LIMITS | {"accumulation": tuple, "extra_steps": int, "extra_batches": int}
_COUNTS = dict.fromkeys(("step", "batch", "epoch", "manual", "global_step"), int)
_WATCH = {"key": str, "from_validation": bool, "has_validated": bool, "read_at": int, "due_at": int, "readings": list}
_WATCH_1 = _WATCH | {"carried": (*_NUMBER, _NOTHING)}
_WRAPPED = {"built_at": list, "fingerprint": str, "states": list, "moves": int, "checks": int}
_COOLDOWN = {"duration": (*_NUMBER, str), "stop": bool, "clock": str, "start": int, "ticks": int, "falls": list}
_COOLDOWN |= {"progress": _NUMBER}

_POSITION_1 = {"counts": _COUNTS, "updates": int, "manual_ticks": int}
_PLAN_1 = {"origin": _COUNTS, "curve_start": (int, _NOTHING)}
_PLAN_2 = _PLAN_1 | {"plan": dict, "layout": _RUN, "expected": _RUN, "paces": dict}
_RATES_1 = {
    "lr": (*_NUMBER, _NOTHING),
    "plateau": {"scale": _NUMBER, "best": (*_NUMBER, _NOTHING), "bad_checks": int, "cooldown_left": int},
    "wrapped": (dict, _NOTHING),
}
_RATES_2 = _RATES_1 | {"groups": list, "optimizer": str, "lr_is_in_force": bool}

_COUNTS_3 = _COUNTS | dict.fromkeys(("sample", "token", "time", "timer"), int)
_RUN_3 = _RUN | {"max_time": (int, _NOTHING), "carries_windows": bool}
_POSITION_3 = _POSITION_1 | {"counts": _COUNTS_3, "unfinished": dict, "counted": list, "epoch_length": list}
_PLAN_3 = _PLAN_2 | {"origin": _COUNTS_3, "layout": _RUN_3, "expected": _RUN_3, "held": dict}
_POST_3 = {**_PLAN_3, **_RATES_2, "cooldown": (dict, _NOTHING), "index": int, "share": _NUMBER}
_BY_VERSION: dict[int, dict[str, Any]] = {
    1: {**_POSITION_1, **_PLAN_1, **_RATES_1, "figures": dict, "epoch_size": list, "extra": list},
    2: {**_POSITION_1, **_PLAN_2, **_RATES_2, "epoch_length": list},
    3: {**_POSITION_3, **_POST_3, "request": (list, _NOTHING), "others": list},
}


class Remains(NamedTuple):
    """What can still be read after a fit. The values are copies, because a later fit resets a tensor."""

    state: Mapping[str, Any] | None = None
    lr: Sequence[float] = ()
    momentum: Sequence[float] = ()
    schedulers: Sequence[Any] = ()
    value: float | None = None


def check_state(state: Mapping[str, Any]) -> None:
    """Raise, naming the field, unless the state can be read whole."""
    what = "The checkpoint's `LRScheduleCallback` state"
    check_version(what, state, STATE_VERSION)
    check_fields(what, state, _BY_VERSION[state["version"]] | {"watch": (dict, _NOTHING)})
    others = {str(index): other for index, other in enumerate(state.get("others", ()))}
    check_fields(what, others, dict.fromkeys(others, _POST_3), "others.")
    watch = _WATCH_1 if state["version"] == 1 else _WATCH_1 | {"has_read": bool}
    wrapped = _WRAPPED if state["version"] < 3 else _WRAPPED | {"hides_scales": bool}
    optional = {"watch": watch, "wrapped": wrapped, "cooldown": _COOLDOWN}
    for path, record in {"": state, **{f"others.{index}.": other for index, other in others.items()}}.items():
        present = {name: kinds for name, kinds in optional.items() if record.get(name) is not None}
        check_fields(what, record, present, path)


def check_value_state(state: Mapping[str, Any]) -> None:
    """The same for that of a value."""
    what = "The checkpoint's `ValueScheduleCallback` state"
    check_version(what, state, VALUE_STATE_VERSION)
    check_fields(what, state, {**_POSITION_3, **_PLAN_3})


def upgrade_version_2(state: Mapping[str, Any], index: int) -> dict[str, Any]:
    """With the fields of version 3. It was of one optimizer, and measured nothing."""
    runs = {name: {**state[name], "max_time": None, "carries_windows": False} for name in ("layout", "expected")}
    added = {"cooldown": None, "request": None, "index": index, "share": 1.0}
    return {**state, **runs, **added, "unfinished": {}, "counted": [], "held": {}, "others": []}
