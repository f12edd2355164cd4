"""Read `lr_scheduler=`, and build its schedulers with the lengths that they need filled in."""

import inspect
import pkgutil
import re
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from lightning_lrsched._arguments import as_choice, as_tuple, is_from_hydra, to_builtin
from lightning_lrsched.schedules.description import describe

Factory = Callable[..., Any]
LENGTH_ARGUMENTS = ("total_steps", "T_max", "num_training_steps", "t_initial")
WARMUP_ARGUMENT = "num_warmup_steps"
_STEP_COUNT_ARGUMENT = re.compile(r"steps|iters|epochs|_t$")


def scheduler_entries(given: Any) -> list[Any]:
    """Return `lr_scheduler` as a list, without objects of jsonargparse, which cannot be pickled."""
    given = to_builtin(given)
    items = [given] if isinstance(given, (Mapping, Namespace)) else as_tuple(() if given is None else given)
    return list(map(_from_jsonargparse, items))


def read_factories(entries: Sequence[Any], kwargs: Mapping[str, Any] | None) -> list[Factory]:
    """Return a factory for each of the `entries`, with `lr_scheduler_kwargs` bound."""
    factories = list(map(_as_factory, entries))
    for factory in factories:
        if not callable(factory):
            raise ValueError(
                f"`lr_scheduler` takes an import path, a `class_path` mapping or a function of the optimizer,"
                f" got {factory!r}. Write `lr_scheduler=lambda optimizer: StepLR(optimizer, 10)`."
            )
    if kwargs:
        if not isinstance(kwargs, Mapping):
            raise ValueError(f"`lr_scheduler_kwargs` takes a mapping, such as `{{'step_size': 10}}`, got {kwargs!r}.")
        if len(factories) != 1:
            raise ValueError(
                f"`lr_scheduler_kwargs` goes with exactly one `lr_scheduler`, got {len(factories)}."
                " For several, give each its arguments with `functools.partial`."
            )
        factories = [_with_arguments(factories[0], "lr_scheduler_kwargs", kwargs)]
    return factories


def _with_arguments(factory: Factory, label: str, arguments: Mapping[str, Any]) -> Factory:
    bound = partial(factory, **{name: _parse_numbers(_to_plain_containers(value)) for name, value in arguments.items()})
    accepted = inspect.signature(bound.func).parameters
    if bound.func is lr_scheduler.ReduceLROnPlateau and "monitor" in arguments:
        return partial(_reduce_lr_on_plateau, **bound.keywords)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values()):
        for name in arguments.keys() - accepted.keys():
            meant = as_choice(f"{label} key", name, accepted)
            raise ValueError(f"Unknown `{label}` key {name!r}. Did you mean {meant!r}?")
    return bound


def _from_config(config: Mapping[str, Any]) -> Factory:
    """Read `{class_path, init_args}`. The command line puts further arguments beside those two keys."""
    arguments = dict(config)
    if not isinstance(path := arguments.pop("class_path", None), str):
        raise ValueError(
            "A mapping as `lr_scheduler` needs a `class_path`, as in `{'class_path': 'torch.optim.lr_scheduler.StepLR',"
            f" 'init_args': {{'step_size': 10}}}}`, got the keys {list(config)}."
        )
    for key in ("init_args", "dict_kwargs"):
        if not isinstance(nested := arguments.pop(key, None) or {}, Mapping):
            raise ValueError(f"`{key}` of `lr_scheduler` takes a mapping, got {nested!r}.")
        arguments = {**nested, **arguments}
    return _with_arguments(_import_scheduler(path), "init_args", arguments)


def _from_jsonargparse(given: Any) -> Any:
    """Return the class and the arguments that jsonargparse has read. Its factory hides which ones were left out."""
    if isinstance(given, Namespace):
        return vars(given) | {"init_args": vars(getattr(given, "init_args", Namespace()))}
    if isinstance(given, partial) and str(getattr(given.func, "__module__", "")).startswith("jsonargparse."):
        kind, arguments = given.args[-1], given.keywords
    elif inspect.isfunction(given) and given.__module__.startswith("jsonargparse."):  # in its older versions
        held = inspect.getclosurevars(given).nonlocals
        kind, arguments = held["val_class"], {**held["init_args"], **held["dict_kwargs"]}
    else:
        return given
    return partial(kind, **{name: value for name, value in arguments.items() if value is not None})


def _as_factory(given: Any) -> Any:
    if isinstance(given, Mapping):
        return _from_config(given)
    if isinstance(given, partial) and any(map(is_from_hydra, given.keywords.values())):
        return partial(
            given, **{name: to_builtin(value) for name, value in given.keywords.items() if is_from_hydra(value)}
        )
    return _import_scheduler(given) if isinstance(given, str) else given


def _import_scheduler(path: str) -> Any:
    module, _, name = path.strip().rpartition(".")
    try:
        holder = pkgutil.resolve_name(module) if module else lr_scheduler
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"Cannot import `lr_scheduler` {path!r}: {error}. Write a path such as 'torch.optim.lr_scheduler.StepLR'."
        ) from error
    if not hasattr(holder, name):
        name = as_choice(
            "lr_scheduler", name, [item for item in dir(holder) if "sched" in item.lower() or "LR" in item]
        )
    return getattr(holder, name)


def _to_plain_containers(value: Any) -> Any:
    """Convert a configuration library's containers, since schedulers test for `list` and `dict`."""
    if isinstance(value, Mapping) and not isinstance(value, dict):
        return {key: _to_plain_containers(item) for key, item in value.items()}
    is_foreign = isinstance(value, Sequence) and not isinstance(value, (str, bytes, list, tuple))
    return [_to_plain_containers(item) for item in value] if is_foreign else value


def _parse_numbers(value: Any) -> Any:
    """Convert numbers in text. PyYAML reads `1e-3` as text, and a scheduler would only fail in mid-run."""
    if isinstance(value, list):
        return [_parse_numbers(item) for item in value]
    for kind in (int, float) if isinstance(value, str) else ():
        with suppress(ValueError):
            return kind(value)
    return value


def _reduce_lr_on_plateau(optimizer: Optimizer, monitor: str, **arguments: Any) -> Any:
    """Build torch's scheduler with a `monitor`, as the class of that name in LightningCLI has one."""
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, **arguments)
    vars(scheduler)["monitor"] = monitor
    return scheduler


def unset_arguments(factory: Factory) -> list[str]:
    """Return the arguments that the factory has left for the callback to fill in."""
    parameters = inspect.signature(factory).parameters
    empty = {
        name
        for name, parameter in parameters.items()
        if parameter.default is parameter.empty or parameter.default is None or str(parameter.default) == "auto"
    }
    if "steps_per_epoch" in parameters.keys() - empty:  # OneCycleLR's other way to be told its length
        empty.discard("total_steps")
    return [name for name in (*LENGTH_ARGUMENTS, WARMUP_ARGUMENT, "max_lr", "monitor") if name in empty]


def require_stretchable(factories: Sequence[Factory]) -> None:
    """Raise unless each scheduler's only count of steps is its length, which we stretch over tokens or time."""
    for factory in factories:
        counted = [
            name
            for name, value in getattr(factory, "keywords", {}).items()
            if value and _STEP_COUNT_ARGUMENT.search(name)
        ]
        if counted or not set(unset_arguments(factory)).intersection(LENGTH_ARGUMENTS):
            what = f"has `{counted[0]}` in" if counted else "counts its own"
            raise ValueError(
                f"`lr_scheduler` is stretched to fit samples, tokens or time, but {describe(factory)} {what} steps."
                " Use `warmup=` for a warmup, take a curve as `schedule=`, or give the durations in steps."
            )


def build_scheduler(factory: Factory, optimizer: Optimizer, values: Mapping[str, Any]) -> Any:
    """Build a scheduler, with its unset arguments taken from `values`."""
    filled = {name: values[name] for name in unset_arguments(factory)}
    parameters = inspect.signature(factory).parameters
    given = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
    if "t_initial" in filled and given.get("warmup_prefix"):  # timm then starts to count after its own warmup
        filled["t_initial"] = max(filled["t_initial"] - given.get("warmup_t", 0), 1)
    needed = [
        name for name, each in parameters.items() if name not in given and each.kind is each.POSITIONAL_OR_KEYWORD
    ]
    if missing := [name for name in needed[1:] if name not in filled and name != "optimizer"]:
        raise ValueError(f"`lr_scheduler` {describe(factory)} needs `{missing[0]}`. Add it to its arguments.")
    by_name = parameters.get("optimizer")
    if by_name is not None and by_name.kind is not by_name.POSITIONAL_ONLY:
        scheduler = factory(optimizer=optimizer, **filled)
    else:
        scheduler = factory(optimizer, **filled)
    if not callable(getattr(scheduler, "step", None)):
        raise ValueError(f"`lr_scheduler` must return an object with a `step()` method, got {scheduler!r}.")
    return scheduler
