"""Find the module's hyperparameters that set the learning rate, and change them along with it."""

import copy
import math
import re
from argparse import Namespace
from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from numbers import Real
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch.optim import Optimizer

from lightning_lrsched._arguments import is_from_hydra
from lightning_lrsched._lightning.imports import LightningModule, Trainer, from_package_of
from lightning_lrsched._lightning.schedulers import LRForecast, forecast_with
from lightning_lrsched._lightning.trainer import get_optimizers
from lightning_lrsched._optim.base_lr import original_base_lrs
from lightning_lrsched._patches import Patches, ignore_warnings

USUAL_LR_NAMES = ("lr", "learning_rate")
_RATE_NAME = re.compile(r"(lr|learning_?rate)$", re.IGNORECASE)
_NUMBER = re.compile(r"\d*\.?\d+([eE]-?\d+)?")  # PyYAML reads `1e-3` as text
_MAX_DEPTH, _MAX_WIDTH = 4, 256  # of the nested configs that are searched

ModuleLRs = dict[str, dict[str, float]]
"""Maps a holder ("attribute", "hparam" or "initial_hparam") and a dotted name to a value."""


class LRSources(NamedTuple):
    """Names the module's values from which `configure_optimizers` builds the tested rates.

    Attributes:
        names: Their dotted names.
        are_complete: Whether multiplying these values multiplies the peak rate of every tested group alike.
        are_shared: Whether an optimizer that was not tested is built from them too.
    """

    names: Sequence[str] = ()
    are_complete: bool = False
    are_shared: bool = False


def _holders(module: LightningModule) -> dict[str, MutableMapping[str, Any]]:
    return {"attribute": vars(module), "hparam": module.hparams, "initial_hparam": _initial_hparams(module)}


def _members(config: Any) -> Mapping[Any, Any]:
    if isinstance(config, partial):
        return config.keywords
    if isinstance(config, (Namespace, SimpleNamespace)) or (is_dataclass(config) and not isinstance(config, type)):
        return getattr(config, "__dict__", {})
    return config if isinstance(config, Mapping) and len(config) <= _MAX_WIDTH else {}


def _numbers(members: Mapping[Any, Any], depth: int = _MAX_DEPTH) -> Iterator[tuple[str, float]]:
    """Yield the dotted name and the value of each number that could be a rate."""
    for name in [name for name in members if isinstance(name, str) and name.isidentifier() and name[0] != "_"]:
        with suppress(Exception):  # OmegaConf raises for a value that is missing
            value = members[name]
            if isinstance(value, Real) or (isinstance(value, str) and _NUMBER.fullmatch(value)):
                if 0 < float(value) < math.inf and not isinstance(value, bool):
                    yield name, float(value)
            elif depth > 1:
                yield from ((f"{name}.{inner}", number) for inner, number in _numbers(_members(value), depth - 1))


def _read_numbers(module: LightningModule) -> ModuleLRs:
    return {place: dict(_numbers(holder)) for place, holder in _holders(module).items()}


def _replaced(config: Any, path: Sequence[str], value: float) -> Any:
    """Return a copy of `config` with `value` at `path`. The caller may build other modules from the original."""
    if not path:
        return value
    member = _replaced(_members(config)[path[0]], path[1:], value)
    if isinstance(config, partial):
        return partial(config, **{path[0]: member})
    changed = _writable_copy(config)
    (changed if isinstance(changed, MutableMapping) else vars(changed))[path[0]] = member
    return changed


def _writable_copy(config: Any) -> Any:
    duplicate = copy.copy(config)
    if is_from_hydra(duplicate):
        duplicate._set_flag("readonly", False)
    return duplicate


def _unshare_hparams(module: Any) -> None:
    """Replace OmegaConf hyperparameters by a copy, since `save_hyperparameters(config)` keeps the caller's object."""
    if is_from_hydra(module.hparams):
        vars(module).update(
            _hparams=_writable_copy(module.hparams), _hparams_initial=_writable_copy(_initial_hparams(module))
        )


def write_numbers(holder: MutableMapping[str, Any], values: Mapping[str, float]) -> None:
    """Write each value whose dotted name exists in `holder`."""
    for name in values.keys() & dict(_numbers(holder)).keys():
        first, *rest = name.split(".")
        holder[first] = _replaced(holder[first], rest, values[name])


def set_module_lrs(module: LightningModule, rates: ModuleLRs) -> None:
    """Write the values to the module's attributes and hyperparameters."""
    if any(rates.values()):
        _unshare_hparams(module)
        for place, holder in _holders(module).items():
            write_numbers(holder, rates.get(place, {}))


def sync_datamodule_hparams(trainer: Trainer, applied: Collection[str]) -> None:
    """Copy the module's rates to a datamodule with the same hyperparameters. Lightning raises if the two differ."""
    module, datamodule = trainer.lightning_module, vars(trainer).get("datamodule")
    names = {*applied, *hparams_named_like_lr(module)}
    rates = {name: value for name, value in _numbers(_initial_hparams(module)) if name in names}
    if datamodule is not None and any(
        rates.get(name, value) != value for name, value in _numbers(_initial_hparams(datamodule))
    ):
        _unshare_hparams(datamodule)
        for holder in (datamodule.hparams, _initial_hparams(datamodule)):
            write_numbers(holder, rates)


def user_has_changed_lrs(module: LightningModule, rates: ModuleLRs) -> bool:
    """Return whether the user has changed one of the values since they were written."""
    now = _read_numbers(module) if rates else {}
    return any(now[place].get(name, rate) != rate for place in rates for name, rate in rates[place].items())


def scaled_module_lrs(module: LightningModule, names: Collection[str], factor: float) -> ModuleLRs:
    """Return the named values, multiplied by `factor`."""
    return {
        place: {name: round_lr(value * factor) for name, value in values.items() if name in names}
        for place, values in _read_numbers(module).items()
    }


def round_lr(rate: float) -> float:
    """Remove the rounding error of a division and a multiplication."""
    return float(f"{rate:.14g}")


def hparams_named_like_lr(module: LightningModule) -> list[str]:
    """Return the hyperparameters with a name such as `lr` or `max_lr`, the usual names first."""
    names = [name for name, _ in _numbers(module.hparams) if _RATE_NAME.search(name)]
    return sorted(names, key=lambda name: name not in USUAL_LR_NAMES)


def find_lr_sources(trainer: Trainer, indices: Sequence[int]) -> LRSources:
    """Double each candidate, call `configure_optimizers`, and keep the candidates that double the rates.

    Names alone cannot tell: `lr` may be unused, or be overridden by the `max_lr` of `OneCycleLR`. This runs the user's
    code, so call it only where the module's state will be restored.
    """
    module = trainer.lightning_module
    _unshare_hparams(module)
    values = _read_numbers(module)
    hparams, attributes = values["hparam"], values["attribute"]
    bases = [base for index in indices for base in original_base_lrs(get_optimizers(trainer)[index])]
    named = {name: hparams[name] for name in hparams_named_like_lr(module)}
    named |= {
        name: attributes[name]
        for name in USUAL_LR_NAMES
        if name in attributes and attributes[name] not in named.values()
    }
    # Each candidate is doubled along with the attributes in which `__init__` may have kept it under another name.
    candidates = {name: [name] for name in [*named, *(name for name in hparams if hparams[name] in bases)]}
    for name, value in named.items():
        if list(named.values()).count(value) == 1:
            candidates[name] += [other for other in attributes if attributes[other] == value and other not in hparams]

    before = _forecast_with_doubled(trainer, indices, ()) if candidates else None
    found, are_complete = ([], False) if before is None else _choose_candidates(trainer, indices, before, candidates)
    is_from_the_cli = "configure_optimizers" in vars(module)  # LightningCLI's `--optimizer` ignores the module
    if not found and not is_from_the_cli and (before is None or _keeps_an_optimizer_factory(module)):
        # Doubling cannot tell here, so trust a number that has both the name and the value of a rate.
        found, are_complete = [name for name in named if named[name] in bases], True
    names = [*found, *(other for name in found for other in candidates[name] if _RATE_NAME.search(other))]
    others = [index for index in range(len(trainer.optimizers)) if index not in indices]
    doubled = [each for name in found for each in candidates[name]]
    are_shared = bool(others and found) and _forecast_with_doubled(trainer, others, doubled) != _forecast_with_doubled(
        trainer, others, ()
    )
    return LRSources(list(dict.fromkeys(names)), bool(found) and are_complete, are_shared)


def _choose_candidates(
    trainer: Trainer, indices: Sequence[int], before: Sequence[LRForecast], candidates: Mapping[str, list[str]]
) -> tuple[list[str], bool]:
    """Return the candidates that each double more of the rates, and whether together they double every peak."""
    found: list[str] = []
    best, complete = (0, 0), _count_scaled(before, before, 1)
    # Loop twice, because a floor such as `min_lr` shows its effect only once the peak's hyperparameter is doubled.
    for name in list(candidates) * 2:
        if name not in found and best != complete:
            after = _forecast_with_doubled(
                trainer, indices, [each for key in (*found, name) for each in candidates[key]]
            )
            if (count := _count_scaled(before, after or [], 2)) > best:
                found, best = [*found, name], count
    return found, best[0] == complete[0]


def _forecast_with_doubled(
    trainer: Trainer, indices: Sequence[int], doubled: Collection[str]
) -> list[LRForecast] | None:
    """Build new optimizers with the named values doubled, and return their rates, or None if that fails."""
    module = trainer.lightning_module
    with suppress(Exception), Patches() as patches, ignore_warnings():
        for place, values in scaled_module_lrs(module, doubled, 2).items():
            holder = _holders(module)[place]
            for first in {name.partition(".")[0] for name in values}:
                patches.set(holder, first, holder[first])
            write_numbers(holder, values)
        optimizers, schedulers = _configure_optimizers_again(trainer)
        if not any(new is old for new in optimizers for old in get_optimizers(trainer)):
            return [forecast_with(trainer, optimizers[index], schedulers[index]) for index in indices]
    return None


def _count_scaled(before: Sequence[LRForecast], after: Sequence[LRForecast], factor: float) -> tuple[int, int]:
    """Count the groups whose peak, and the optimizers whose whole curve, has been multiplied by `factor`."""
    pairs, is_close = list(zip(before, after, strict=False)), partial(math.isclose, rel_tol=1e-6)
    peaks = [pair for old, new in pairs for pair in zip(old.peaks, new.peaks, strict=False)]
    return (
        sum(is_close(factor * old, new) for old, new in peaks),
        sum(is_close(factor * old.area, new.area) for old, new in pairs if old.area),
    )


def _keeps_an_optimizer_factory(module: LightningModule) -> bool:
    """Return whether `__init__` may have put a hyperparameter into a closure, where doubling it has no effect."""
    held = [value for name, value in vars(module).items() if name[0] != "_" and "opt" in name.lower()]
    return any(callable(value) and not isinstance(value, type) for value in held)


def _initial_hparams(module: object) -> Any:
    """Return the copy of the hyperparameters that Lightning hands to the loggers."""
    return getattr(module, "_hparams_initial", {})


def _configure_optimizers_again(trainer: Trainer) -> tuple[list[Optimizer], list[list[tuple[Any, str]]]]:
    """Return new optimizers from the module, and the (scheduler, interval) pairs of each. The Trainer keeps its own."""
    optimizers, configs = from_package_of(trainer, "core.optimizer._init_optimizers_and_lr_schedulers")(
        trainer.lightning_module
    )
    pairs = [(config.scheduler, config.interval) for config in configs]
    return optimizers, [[pair for pair in pairs if pair[0].optimizer is optimizer] for optimizer in optimizers]
