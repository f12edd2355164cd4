"""Describe curves and settings as plain data, which a resume compares, and as text."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

from lightning_lrsched.schedules.base import Schedule
from lightning_lrsched.schedules.clocks import CLOCKS

_CLOCK_OF = {clock.plural: clock for clock in CLOCKS.values()}
_MAX_SHOWN = 20  # items of a list


def as_data(value: Any) -> Any:
    """Convert to builtins that are equal in every process. Defaults are left out, since releases add options."""
    if is_dataclass(value):
        given = {field.name: getattr(value, field.name) for field in fields(value)}
        changed = {field.name: given[field.name] for field in fields(value) if given[field.name] != field.default}
        return {"name": getattr(value, "_shown_as", type(value).__name__), "options": as_data(changed)}
    if isinstance(value, Mapping):
        return {str(key): as_data(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [as_data(item) for item in value]
    if isinstance(value, partial):
        return as_data(value.func)
    if callable(value) or isinstance(value, Schedule):
        return {"name": str(getattr(value, "__name__", type(value).__name__))}
    if value is None or type(value) in (bool, int, float, str):
        return value
    has_no_repr = repr(value) == object.__repr__(value)  # the default repr holds an address
    return {"name": type(value).__name__ if has_no_repr else repr(value)}


def format_data(data: Any) -> str:
    """Format the result of `as_data` for a message."""
    match data:
        case {"name": name, "options": options}:
            return f"{name}({', '.join(f'{key}={_literal(item)}' for key, item in options.items())})"
        case {"name": name}:
            return str(name)
        case {"ticks": ticks, "of": unit, "shape": shape, "start": start}:
            return f"{_CLOCK_OF[unit].format(ticks)} ({shape} from {start:g})"
        case {"ticks": ticks, "of": unit}:
            return _CLOCK_OF[unit].format(ticks)
        case list() if len(data) > _MAX_SHOWN:
            return f"[{', '.join(map(_literal, data[:3]))}, ... {len(data) - 4} more, {_literal(data[-1])}]"
        case list():
            return f"[{', '.join(map(_literal, data))}]"
    return "none" if data is None else str(data)


def _literal(data: Any) -> str:
    return format_data(data) if isinstance(data, (dict, list)) else repr(data)


def describe(value: Any) -> str:
    return format_data(as_data(value))
