"""Check the checkpoint state of the schedule callbacks, and upgrade that of release 0.1."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from lightning_lrsched._arguments import check_fields, check_version
from lightning_lrsched.schedules.clocks import CLOCKS, RunSize

STATE_VERSION = 3  # no release wrote version 2
VALUE_STATE_VERSION = 1

# The types of the stored fields. A name that ends in `_1` describes version 1.
_NUMBER, _NONE = (int, float), type(None)
_COUNTS_1 = dict.fromkeys(("step", "batch", "epoch", "manual", "global_step"), int)
_COUNTS = dict.fromkeys(CLOCKS, int)
_RUN: dict[str, Any] = dict.fromkeys(("batches_per_epoch", "max_epochs", "max_steps", "max_time"), (int, _NONE))
_RUN |= {"accumulation": tuple, "extra_steps": int, "extra_batches": int, "carries_windows": bool}
_PROGRESS = {"counts": _COUNTS, "updates": int, "manual_ticks": int, "unfinished": dict, "counted": list}
_PROGRESS |= {"epoch_length": list}
_PLAN = {"origin": _COUNTS, "curve_start": (int, _NONE), "plan": dict, "layout": _RUN, "expected": _RUN}
_PLAN |= {"paces": dict, "held": dict}
_PLATEAU = {"scale": _NUMBER, "best": (*_NUMBER, _NONE), "bad_checks": int, "cooldown_left": int}
_CONTROLLER_1 = {"lr": (*_NUMBER, _NONE), "plateau": _PLATEAU, "wrapped": (dict, _NONE)}
_CONTROLLER = {**_PLAN, **_CONTROLLER_1, "groups": list, "optimizer": str, "lr_is_in_force": bool}
_CONTROLLER |= {"cooldown": (dict, _NONE), "index": int, "share": _NUMBER}
_STATE_1 = {**_CONTROLLER_1, "counts": _COUNTS_1, "updates": int, "manual_ticks": int, "origin": _COUNTS_1}
_STATE_1 |= {"curve_start": (int, _NONE), "figures": dict, "epoch_size": list, "extra": list, "watch": (dict, _NONE)}
_STATE = {**_PROGRESS, **_CONTROLLER, "request": (list, _NONE), "others": list, "watch": (dict, _NONE)}
_SINCE_0_3 = {"configured_lr": (*_NUMBER, _NONE)}  # release 0.2 wrote version 3 without this field

_WATCH = {"key": str, "from_validation": bool, "has_validated": bool, "read_at": int, "due_at": int, "readings": list}
_WRAPPED = {"built_at": list, "fingerprint": str, "states": list, "moves": int, "checks": int}
_COOLDOWN = {"duration": (*_NUMBER, str), "stop": bool, "clock": str, "start": int, "ticks": int, "falls": list}
# The nested records that may also be None. "watch" is a `MetricReader`, and "wrapped" an `ExternalSchedulers`.
_RECORDS_1: dict[str, dict[str, Any]] = {"watch": {**_WATCH, "carried": (*_NUMBER, _NONE)}, "wrapped": _WRAPPED}
_RECORDS = {"watch": {**_RECORDS_1["watch"], "has_read": bool}, "wrapped": {**_WRAPPED, "hides_scales": bool}}
_RECORDS |= {"cooldown": {**_COOLDOWN, "progress": _NUMBER}}


def check_state(state: Mapping[str, Any]) -> None:
    """Raise an error that names the first field that is missing or has the wrong type."""
    what = "The checkpoint's `LRScheduleCallback` state"
    check_version(what, state, STATE_VERSION)
    kinds, records = (_STATE_1, _RECORDS_1) if state["version"] == 1 else (_STATE, _RECORDS)
    check_fields(what, state, kinds)
    others = {str(index): other for index, other in enumerate(state.get("others", ()))}
    check_fields(what, others, dict.fromkeys(others, _CONTROLLER), "others.")
    for path, part in {"": state, **{f"others.{index}.": other for index, other in others.items()}}.items():
        check_fields(what, {"configured_lr": None, **part}, _SINCE_0_3, path)
        check_fields(what, part, {name: kind for name, kind in records.items() if part.get(name) is not None}, path)


def check_value_state(state: Mapping[str, Any]) -> None:
    what = "The checkpoint's `ValueScheduleCallback` state"
    check_version(what, state, VALUE_STATE_VERSION)
    check_fields(what, state, {**_PROGRESS, **_PLAN})


def upgrade_version_1(state: Mapping[str, Any], run: RunSize, index: int) -> dict[str, Any]:
    """Add the fields that version 1 lacks. It stored no `max_epochs` or `max_steps`, so they are taken from `run`."""
    (batches, changes), (extra_steps, extra_batches) = state["epoch_size"], state["extra"]
    layout = asdict(
        RunSize(batches, run.max_epochs, run.max_steps, tuple(map(tuple, changes)), extra_steps, extra_batches)
    )
    watch = state["watch"] and {**state["watch"], "has_read": state["watch"]["read_at"] > 0}
    plan = {"layout": layout, "expected": layout, "paces": {}, "held": {}}
    controller = {"groups": [], "optimizer": "", "lr_is_in_force": True, "cooldown": None, "index": index, "share": 1.0}
    progress = {"epoch_length": [batches, None], "unfinished": {}, "counted": []}
    return {**state, **plan, **controller, **progress, "watch": watch, "request": None, "others": []}


def saved_plan_data(state: Mapping[str, Any], present: Mapping[str, Any]) -> Any:
    """Return the saved plan's data. Version 1 stored texts, and each text that matches `present` becomes its data."""
    if (texts := state.get("figures")) is None:
        return state["plan"]
    same = {name: data for name, data in present.items() if texts.get(name) == _version_1_text(data, is_inner=False)}
    # Version 1 left the total out where only a later phase of the curve needed it, and took no samples of a function.
    unknown = {name: present[name] for name in ("total", "curve values") if name in present}
    if "total" not in present and "scheduler settings" in present:  # version 1 stored a total even if it was unused
        texts = {name: text for name, text in texts.items() if name != "total"}
    return {**unknown, **texts, **same}


def _version_1_text(data: Any, is_inner: bool = True) -> str:
    """Format plan data as release 0.1 did. Never change this text."""
    if isinstance(data, list):
        return f"[{', '.join(map(_version_1_text, data))}]"
    if isinstance(data, dict) and "options" in data:
        return f"{data['name']}({', '.join(f'{key}={_version_1_text(item)}' for key, item in data['options'].items())})"
    if isinstance(data, dict) and "ticks" in data:
        rise = f" ({data['shape']} from {data['start']:g})" if "shape" in data else ""
        return f"{data['ticks']} {data['of']}{rise}"
    if isinstance(data, dict) and "name" in data:
        return str(data["name"])
    return repr(data) if is_inner else str(data)
