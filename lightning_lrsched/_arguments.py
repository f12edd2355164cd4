"""Convert arguments as people type them, and check stored state. Each error says what to write instead."""

import difflib
import math
import pkgutil
import re
import reprlib
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import wraps
from itertools import islice
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec

P = ParamSpec("P")

if TYPE_CHECKING:
    Count = int
else:  # so that the command line takes `1e3`, and leaves it to `as_int` to refuse `1.5`
    Count = int | float


MAX_ITEMS, MAX_DEPTH, MAX_TEXT_LENGTH = 1_000_000, 16, 10_000


def check_sizes(arguments: Mapping[str, Any]) -> None:
    """Refuse an argument that is too large or nests too deeply, before anything copies or prints it."""
    for name, argument in arguments.items():
        _count_items(f"`{name}`", argument, depth=0, counts={})


def _count_items(what: str, value: Any, depth: int, counts: dict[int, tuple[Any, int]]) -> int:
    """Return the number of items at all depths. `counts` remembers each collection that was counted before."""
    if isinstance(value, (str, bytes)):
        if len(value) > MAX_TEXT_LENGTH:
            raise ValueError(f"{what} holds a text of more than {MAX_TEXT_LENGTH:,} characters.")
        return 0
    if isinstance(value, (int, float)) or not isinstance(value, Collection):
        return 0
    if depth == MAX_DEPTH:
        raise ValueError(f"{what} nests more than {MAX_DEPTH} deep.")
    if id(value) not in counts:
        if hasattr(value, "shape"):
            count = math.prod(value.shape)
        else:
            # `len` overflows on a huge range, so only its start is measured.
            count = len(value[: MAX_ITEMS + 1] if isinstance(value, range) else value)
            _check_count(what, count)
            parts = [*value, *value.values()] if isinstance(value, Mapping) else value
            count += sum(_count_items(what, part, depth + 1, counts) for part in parts)
        _check_count(what, count)
        counts[id(value)] = value, count  # with the value, so that its id is not used again
    return counts[id(value)][1]


def _check_count(what: str, count: int) -> None:
    if count > MAX_ITEMS:
        raise ValueError(f"{what} holds more than {MAX_ITEMS:,} items.")


def is_from_hydra(value: Any) -> bool:
    """Return whether the value is one of the containers that Hydra passes for a list, a mapping or a dataclass."""
    return type(value).__module__.startswith("omegaconf.")


def to_builtin(value: Any) -> Any:
    """Convert a numpy, torch or Hydra value to builtins. A float32 is read as it prints, so 0.1 stays a tenth."""
    if is_from_hydra(value):  # which has also taken apart each curve in a list
        return sys.modules["omegaconf"].OmegaConf.to_object(value)
    if not hasattr(value, "tolist"):
        return value
    if getattr(value, "ndim", 0):
        return [to_builtin(item) for item in value]
    item = value.tolist()
    return float(f"{item:.7g}") if isinstance(item, float) and getattr(value, "itemsize", 8) < 8 else item


def copy_containers(value: Any) -> Any:
    """Copy nested lists and dicts. Hydra's become builtins, since they would take their whole config into a pickle."""
    if is_from_hydra(value):
        return to_builtin(value)
    if type(value) is dict:
        return {key: copy_containers(item) for key, item in value.items()}
    return list(map(copy_containers, value)) if type(value) is list else value


def optional(read: Callable[[str, Any], Any]) -> Callable[[str, Any], Any]:
    """Return a converter that also accepts None."""
    return lambda name, value: None if value is None else read(name, value)


def import_object(name: str, path: str) -> Any:
    """Import a dotted path, which is how the command line names a function."""
    try:
        return pkgutil.resolve_name(path.strip())
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"Cannot import `{name}` {path!r}: {error}. Write a path such as 'my_module.my_function'."
        ) from error


def is_import_path(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"\s*[^\W\d]\w*([.:][^\W\d]\w*)+\s*", value))


def as_float(name: str, value: Any, low: float = 0.0, high: float = math.inf) -> float:
    """Return a finite float from `low` to `high`. Text is accepted, because PyYAML reads `1e-3` as text."""
    try:
        (item,) = as_tuple(value) if hasattr(value, "tolist") else (value,)  # a tensor of one element is its number
        result = math.nan if isinstance(value, bool) else float(item)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not (math.isfinite(result) and low <= result <= high):
        limits = f" of {low:g} or more" if high == math.inf else f" from {low:g} to {high:g}"
        raise ValueError(f"`{name}` must be a finite number{limits if low > -math.inf else ''}, got {value!r}.")
    return result


def as_positive(name: str, value: Any, high: float = math.inf) -> float:
    result = as_float(name, value, high=high)
    if result == 0:
        raise ValueError(f"`{name}` must be above 0, got {value!r}.")
    return result


def as_fraction(name: str, value: Any) -> float:
    """Return a float from 0 to 1, which may be written as a percentage."""
    return as_multiplier(name, value, high=1)


def as_multiplier(name: str, value: Any, high: float = math.inf) -> float:
    """Return a float of 0 or more, which may be written as a percentage."""
    if isinstance(value, str) and value.strip().endswith("%"):
        return as_float(name, value.strip()[:-1], high=100 * high) / 100
    return as_float(name, value, high=high)


def as_int(name: str, value: Any, low: int = 1, high: float = math.inf) -> int:
    """Return an integer, which may be written as `5.0`, `1e3` or `"5"`."""
    result = as_float(name, value, low, high)
    if not result.is_integer():
        raise ValueError(f"`{name}` must be a whole number, got {value!r}.")
    return int(result)


def as_bool(name: str, value: Any) -> bool:
    """Return a boolean. Text is parsed, so that `"false"` does not count as true."""
    answers = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
    if (answer := answers.get(str(to_builtin(value)).strip().lower())) is None:
        raise ValueError(f"`{name}` must be true or false, got {value!r}.")
    return answer


def as_str(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"`{name}` must be text, got {value!r}.")
    return value


def as_tuple(value: Any) -> tuple[Any, ...]:
    """Return the items of a collection. A single value counts as a collection of one."""
    value = to_builtin(value)
    if isinstance(value, str) or not isinstance(value, Iterable):
        return (value,)
    items = tuple(islice(value, MAX_ITEMS + 1))  # an iterator may never end
    _check_count("An argument", len(items))
    return items


def _normalized(spelling: str) -> str:
    return re.sub(r"[\s_-]", "", spelling).lower()


def as_choice(name: str, value: Any, choices: Iterable[str], aliases: Mapping[str, str] | None = None) -> str:
    """Return the one of `choices` that the value names, whatever its letter case, hyphens and underscores."""
    options = list(choices)
    known = {_normalized(spelling): option for spelling, option in (aliases or {}).items()}
    known |= {_normalized(option): option for option in options}
    if isinstance(value, str) and _normalized(value) in known:
        return known[_normalized(value)]
    nearest = difflib.get_close_matches(_normalized(str(value)), known, n=1, cutoff=0.4)
    hint = f" Did you mean {known[nearest[0]]!r}?" if nearest else ""
    raise ValueError(f"Unknown `{name}` {value!r}.{hint} The choices are {', '.join(map(repr, options))}.")


def check_version(what: str, stored: Any, supported: int) -> None:
    """Refuse stored data that this release cannot read whole."""
    version = stored.get("version") if isinstance(stored, Mapping) else None
    if not isinstance(version, int) or version < 1:
        raise ValueError(f"{what} has no format version: it is damaged, or lightning-lrsched did not write it.")
    if version > supported:
        raise ValueError(
            f"{what} has format version {version}, which is newer than the version {supported} that this release"
            " reads. Upgrade lightning-lrsched."
        )


def signature_of(settings: Callable[P, object]) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, P], None]]:
    """Give an `__init__` the arguments of the settings class that it fills, for `help`, LightningCLI and mypy."""
    return wraps(vars(settings)["__init__"], assigned=["__annotations__"])


def check_fields(what: str, stored: Mapping[str, Any], kinds: Mapping[str, Any], path: str = "") -> None:
    """Refuse stored data that lacks a field, or has one of another type. A mapping in `kinds` is a nested record."""
    for name, kind in kinds.items():
        if name not in stored:
            raise ValueError(f"{what} is damaged or incomplete: it has no `{path}{name}`.")
        if not isinstance(stored[name], Mapping if isinstance(kind, Mapping) else kind):
            raise ValueError(f"{what} is damaged: its `{path}{name}` is {reprlib.repr(stored[name])}.")
        if isinstance(kind, Mapping):
            check_fields(what, stored[name], kind, f"{path}{name}.")
