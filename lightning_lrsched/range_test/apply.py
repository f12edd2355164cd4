"""Making the suggestion the peak of whatever schedule runs."""

import math
import re
import warnings
from collections.abc import MutableMapping
from numbers import Real
from typing import Any, NamedTuple

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lightning_lrsched import _compat, _groups
from lightning_lrsched._groups import BASE, OVERRIDE, PEAK, RAW
from lightning_lrsched._trainer import measure_run, schedulers_of
from lightning_lrsched.range_test.snapshot import Snapshot
from lightning_lrsched.range_test.storage import MemoryStore

RATE_NAMES = ("lr", "learning_rate")
_STEPS_PAST_A_PEAK = 10_000
_MOST_STEPS = 1_000_000


class Applied(NamedTuple):
    """The factor on the module's own rate, the values that it was given, and each group's new peak."""

    factor: float
    module_rates: dict[str, dict[str, float]]
    peaks: list[float]


def apply_suggestion(trainer: Trainer, optimizer: Optimizer, suggestion: float, scales_module: bool) -> Applied:
    """Rescale the groups, their schedulers and, if asked, the module's own `lr` or `learning_rate`."""
    groups, schedulers = optimizer.param_groups, [scheduler for scheduler, _ in schedulers_of(trainer, optimizer)]
    peak = max(schedule_peaks(trainer, optimizer))
    if peak == 0:
        raise ValueError("`apply=True` rescales the optimizer's rates, and they are all 0. Give it any rate above 0.")
    _groups.rescale(groups, schedulers, peak, suggestion)
    factor = suggestion / peak * groups[0].pop(OVERRIDE, 1.0)
    module_rates = _scaled_module_rates(trainer.lightning_module, factor) if scales_module else {}
    peaks = schedule_peaks(trainer, optimizer)
    set_module_rates(trainer.lightning_module, module_rates)
    if schedule_peaks(trainer, optimizer) != peaks:
        # The scheduler reads the module's rate, which now carries the factor. Only the present rates still need it.
        present = [float(group["lr"]) for group in groups]
        _groups.rescale(groups, schedulers, suggestion, peak)
        for group, rate in zip(groups, present, strict=True):
            _groups.write(group, "lr", rate)
        peaks = schedule_peaks(trainer, optimizer)
    if not math.isclose(max(peaks), suggestion, rel_tol=1e-3):
        rank_zero_warn(
            f"The scheduler keeps rates of its own that `apply=True` cannot rescale: it will peak at {max(peaks):.3g},"
            f" not {suggestion:.3g}. Build it with the suggested rate, or use `LRScheduleCallback`."
        )
    return Applied(factor, module_rates, peaks)


def schedule_peaks(trainer: Trainer, optimizer: Optimizer) -> list[float]:
    """The highest rate of each group's schedule."""
    groups, bases = optimizer.param_groups, _groups.base_rates(optimizer)
    steppable = [
        (scheduler, interval)
        for scheduler, interval in schedulers_of(trainer, optimizer)
        if isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau)
    ]
    if not steppable or "max_lr" in groups[0]:
        return [base * groups[0].get(PEAK, 1.0) if BASE in groups[0] else base for base in bases]
    run = measure_run(trainer)
    length = max(run.length(interval) or _MOST_STEPS for _, interval in steppable)
    peaks = _look_ahead(trainer, optimizer, [scheduler for scheduler, _ in steppable], min(length, _MOST_STEPS))
    # Later in a run, the peak may be behind us.
    return list(map(max, peaks, bases)) if trainer.global_step else peaks


def _look_ahead(trainer: Trainer, optimizer: Optimizer, schedulers: list[Any], length: int) -> list[float]:
    """Step the schedulers and undo it: a `LambdaLR` does not have to peak at its base."""
    groups = optimizer.param_groups
    parameters = [id(group["params"]) for group in groups]
    snapshot = Snapshot(
        [groups, *schedulers], skip=[id(optimizer), id(trainer.lightning_module), *parameters], store=MemoryStore()
    )
    peaks, last_rise = [float(group.get(RAW, group["lr"])) for group in groups], 0
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for group, rate in zip(groups, peaks, strict=True):
                _groups.write(group, "lr", rate)
            for step in range(1, length):
                for scheduler in schedulers:
                    scheduler.step()
                higher = [max(peak, float(group["lr"])) for peak, group in zip(peaks, groups, strict=True)]
                peaks, last_rise = higher, step if higher != peaks else last_rise
                if step > 2 * last_rise + _STEPS_PAST_A_PEAK:
                    break
    except Exception:  # it takes arguments that only the module knows
        peaks = list(map(max, peaks, _groups.base_rates(optimizer)))
    finally:
        snapshot.restore()
    return peaks


def _holders(module: LightningModule) -> dict[str, MutableMapping[str, Any]]:
    return {"attribute": vars(module), "hparam": module.hparams, "initial_hparam": _compat.initial_hparams(module)}


def _scaled_module_rates(module: LightningModule, factor: float) -> dict[str, dict[str, float]]:
    """The new values of the module's `lr` or `learning_rate`, by where they are kept."""
    return {
        place: {name: tidy(float(holder[name]) * factor) for name in RATE_NAMES if _is_number(holder.get(name))}
        for place, holder in _holders(module).items()
    }


def _is_number(value: Any) -> bool:
    """PyYAML reads `1e-3` as text."""
    return isinstance(value, Real) or (isinstance(value, str) and bool(re.fullmatch(r"\d*\.?\d+([eE]-?\d+)?", value)))


def set_module_rates(module: LightningModule, rates: dict[str, dict[str, float]]) -> None:
    """Write what was applied, so that a module rebuilt from its hparams has the applied rates."""
    for place, holder in _holders(module).items():
        holder.update({name: value for name, value in rates.get(place, {}).items() if name in holder})


def tidy(rate: float) -> float:
    """Without the rounding error of a division and a multiplication."""
    return float(f"{rate:.14g}")
