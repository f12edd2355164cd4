"""The reader of format version 1, which stored the plan as text. That text is frozen here: never change it."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from lightning_lrsched.schedules.run import Run


def upgrade(state: Mapping[str, Any], run: Run) -> dict[str, Any]:
    """The state with the fields of version 2. It stored no limits, so those of `run` stand in."""
    (batches, changes), (extra_steps, extra_batches) = state["epoch_size"], state["extra"]
    run = replace(run, batches_per_epoch=batches, accumulation=tuple((first, size) for first, size in changes))
    layout = asdict(replace(run, extra_steps=extra_steps, extra_batches=extra_batches))
    watch = state["watch"] and {**state["watch"], "has_read": state["watch"]["read_at"] > 0}
    added = {"layout": layout, "expected": layout, "paces": {}, "epoch_length": [batches, None], "watch": watch}
    return {**state, **added, "groups": [], "optimizer": "", "lr_is_in_force": True}


def plan_data(figures: Mapping[str, str], present: Mapping[str, Any]) -> dict[str, Any]:
    """The stored plan: the present plan's data where that would have given the same text, and elsewhere the text."""
    same = {name: data for name, data in present.items() if figures.get(name) == _text(data, is_inner=False)}
    # It left the total out where only a later phase of the curve needed it, and took no samples of a function.
    unknown = {name: present[name] for name in ("total", "curve values") if name in present}
    if "total" not in present and "scheduler settings" in present:  # and gave one for a scheduler with only a warmup
        figures = {name: text for name, text in figures.items() if name != "total"}
    return {**unknown, **figures, **same}


def _text(data: Any, is_inner: bool = True) -> str:
    if isinstance(data, list):
        return f"[{', '.join(map(_text, data))}]"
    if isinstance(data, dict) and "options" in data:
        return f"{data['name']}({', '.join(f'{key}={_text(item)}' for key, item in data['options'].items())})"
    if isinstance(data, dict) and "ticks" in data:
        rise = f" ({data['shape']} from {data['start']:g})" if "shape" in data else ""
        return f"{data['ticks']} {data['of']}{rise}"
    if isinstance(data, dict) and "name" in data:
        return str(data["name"])
    return repr(data) if is_inner else str(data)
