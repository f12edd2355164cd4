"""The reader of format version 1, which stored the plan as text. That text is frozen here: never change it."""

from collections.abc import Mapping
from typing import Any


def plan_data(figures: Mapping[str, str], present: Mapping[str, Any]) -> dict[str, Any]:
    """The stored plan: the present plan's data where that would have given the same text, and elsewhere the text."""
    same = {name: data for name, data in present.items() if figures.get(name) == _text(data, is_inner=False)}
    return {**figures, **same}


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
