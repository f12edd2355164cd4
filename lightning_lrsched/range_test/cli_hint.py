"""Name the command-line flags that repeat a run at the applied rate, without the test."""

import copy
import inspect
import json
import pkgutil
import shlex
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch.optim import Optimizer

from lightning_lrsched._lightning.callback import lr_schedules
from lightning_lrsched._lightning.imports import PACKAGES, Callback, Trainer
from lightning_lrsched._lightning.schedulers import needs_lr_scales
from lightning_lrsched._lightning.trainer import find_callbacks, get_optimizers
from lightning_lrsched._optim.base_lr import with_lr_scales
from lightning_lrsched._optim.groups import LR
from lightning_lrsched._optim.selector import OptimizerIndex, as_optimizer_idx
from lightning_lrsched.range_test.hyperparameters import USUAL_LR_NAMES, round_lr


def repeat_hint(
    trainer: Trainer, test: Any, names: Collection[str], module_factor: float | None, base: float
) -> str | None:
    """Return a line with the flags to add, or None if LightningCLI did not start this run or set its rate.

    Args:
        names: The module's hyperparameters and attributes that set the rate.
        module_factor: The factor on the module's own rate. None if the factor alone would not repeat the run.
        base: The new largest base rate.
    """
    savers = [each for each in find_callbacks(trainer, Callback) if _saves_a_cli_config(each)]
    if not savers:
        return None
    config = vars(savers[0])["config"].as_dict()
    listed = config.get("trainer", {}).get("callbacks") or []
    listed = listed if isinstance(listed, list) else [listed]
    test_class, optimizer_idx = type(test).__name__, test.optimizer_idx
    kept = copy.deepcopy([entry for entry in listed if not _is_callback(entry, test_class, optimizer_idx)])
    flags: dict[str, Any] = {key: None for key in config if _is_callback(config[key], test_class, optimizer_idx)}
    rates = {} if module_factor is None else _rate_flags(config, names, module_factor)

    def schedule_needs_lr(entry: Any) -> bool:
        # A schedule needs the rate if its own `lr` overrides the module's, or if no other flag sets the rate.
        is_schedule = _is_callback(entry, "LRScheduleCallback", optimizer_idx)
        return is_schedule and bool(entry["init_args"].get("lr") or not rates)

    if schedule := next(filter(schedule_needs_lr, kept), None):
        schedule["init_args"]["lr"] = round_lr(base)
    else:
        for key in config:
            if schedule_needs_lr(config[key]):
                rates[f"{key}.lr"] = round_lr(base)
        if not rates:
            return None
    if kept != listed:
        flags["trainer.callbacks"] = list(map(_without_defaults, kept))
    quoted = [shlex.quote(f"--{key}={json.dumps(value, default=str)}") for key, value in (rates | flags).items()]
    return f"To repeat this run without the test, add: {' '.join(quoted)}"


def _saves_a_cli_config(callback: Callback) -> bool:
    """Return whether this is a `SaveConfigCallback`. It goes by name, since an import would load jsonargparse."""
    classes = {f"{kind.__module__}.{kind.__name__}" for kind in type(callback).__mro__}
    return any(f"{package}.cli.SaveConfigCallback" in classes for package in PACKAGES)


def is_set_by_one_rate(trainer: Trainer, tested: Mapping[int, Optimizer]) -> bool:
    """Return whether another `lr` of the module would give what `apply` is about to do."""
    (index, optimizer), *others = tested.items()
    selectors = [schedule.selector for schedule in lr_schedules(trainer, index)]
    if others or any(each.groups or len(each.find(get_optimizers(trainer))) > 1 for each in selectors):
        return False
    lrs = LR.read(optimizer)
    return not needs_lr_scales(trainer, optimizer) or with_lr_scales(optimizer, lrs) == lrs


def _is_callback(entry: Any, class_name: str, optimizer_idx: OptimizerIndex) -> bool:
    if not isinstance(entry, dict) or str(entry.get("class_path")).rpartition(".")[2] != class_name:
        return False
    arguments = entry.get("init_args", {})
    is_whole = arguments.get("groups") is None
    return is_whole and as_optimizer_idx("optimizer_idx", arguments.get("optimizer_idx", 0)) == optimizer_idx


def _rate_flags(config: dict[str, Any], names: Collection[str], factor: float) -> dict[str, Any]:
    """Return the arguments of the model, the optimizer and the scheduler that set the rate, multiplied."""
    wanted = {f"model.{name}" for name in names} | {f"optimizer.{name}" for name in USUAL_LR_NAMES}
    wanted = {name.replace(".init_args", "") for name in wanted} | {"lr_scheduler.max_lr"}
    return {
        path: round_lr(value * factor)
        for path, value in _leaves(config)
        if path.replace(".init_args", "") in wanted and isinstance(value, (int, float))
    }


def _leaves(config: dict[str, Any], path: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        yield from _leaves(value, f"{path}{key}.") if isinstance(value, dict) else [(f"{path}{key}", value)]


def _without_defaults(entry: dict[str, Any]) -> dict[str, Any]:
    """Shorten a callback's entry, so that it can be pasted."""
    parameters = inspect.signature(pkgutil.resolve_name(entry["class_path"])).parameters
    arguments = {
        name: value
        for name, value in entry.get("init_args", {}).items()
        if name not in parameters or value != parameters[name].default
    }
    return entry | {"init_args": arguments}
