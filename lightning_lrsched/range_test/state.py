"""The checkpoint state of `LRRangeTestCallback`: what it must hold."""

import math
import reprlib
from collections.abc import Mapping
from typing import Any

from lightning_lrsched._arguments import check_fields, check_version

STATE_VERSION = 3

_FIELDS: dict[int, dict[str, Any]] = {1: {"results": list, "module_rates": dict}}
_FIELDS[2] = _FIELDS[1] | {"applied": (dict, type(None))}
_FIELDS[3] = _FIELDS[1] | {"applied": dict}


def check_state(state: Mapping[str, Any]) -> None:
    """Raise, naming the field, unless the state can be read whole."""
    what = "The checkpoint's `LRRangeTestCallback` state"
    check_version(what, state, STATE_VERSION)
    check_fields(what, state, _FIELDS[state["version"]])
    applied = applied_rates(state, 0)
    is_sound = {
        "results": all(isinstance(text, str) for text in state["results"]),
        "module_rates": all(map(_are_numbers, state["module_rates"].values())),
        "applied": all(_are_rates(each) and each.keys() == {"built_at", "applied"} for each in applied.values()),
    }
    for name in is_sound:
        if not is_sound[name]:
            raise ValueError(f"{what} is damaged: its `{name}` is {reprlib.repr(state[name])}.")


def applied_rates(state: Mapping[str, Any], index: int) -> dict[int, Any]:
    """What an `Upkeep` needs, by optimizer. Before version 3 it was for the one at `index`."""
    applied = state.get("applied")
    return {} if not applied else dict(applied) if state["version"] >= 3 else {index: applied}


def _are_numbers(values: Any) -> bool:
    return isinstance(values, dict) and all(isinstance(value, (int, float)) for value in values.values())


def _are_rates(rates: Any) -> bool:
    return _are_numbers(rates) and all(0 <= rate < math.inf for rate in rates.values())
