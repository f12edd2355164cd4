"""Switch off the scheduler of `configure_optimizers`, and start our curve at the rate where it would have peaked."""

from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from lightning_lrsched._lightning.imports import StochasticWeightAveraging
from lightning_lrsched._lightning.schedulers import peaks_of_replaced
from lightning_lrsched._lightning.trainer import ReplacedScheduler, find_callbacks, scheduler_configs
from lightning_lrsched._optim.base_lr import has_our_bases
from lightning_lrsched._optim.groups import LR, MOMENTUM, get_defaults, real_optimizer
from lightning_lrsched._optim.schedulers import (
    OwnScheduler,
    any_cycles_momentum,
    clear_scheduler_keys,
    flatten_schedulers,
    is_from_deepspeed,
)
from lightning_lrsched.lr_schedule.base import ScheduleRun
from lightning_lrsched.schedules.clocks import EPOCH


def replace_schedulers(run: ScheduleRun, scheduled: Optimizer, is_restored: bool, has_saved_bases: bool) -> None:
    """Switch off the optimizer's own schedulers, or raise if it has any and `replace_scheduler` is False."""
    trainer, optimizer = run.trainer, real_optimizer(scheduled)
    if not (configs := scheduler_configs(trainer, optimizer)):
        return
    schedulers = [config.scheduler for config in configs]
    if not run.settings.replace_scheduler:
        origin = "DeepSpeed's config" if is_from_deepspeed(schedulers[0]) else "`configure_optimizers`"
        raise ValueError(
            f"Both `LRScheduleCallback` and the {type(schedulers[0]).__name__} from {origin} would write the rate."
            " Keep only the optimizer there, or pass `replace_scheduler=True` to set that scheduler aside. It can"
            " also go in `lr_scheduler=`."
        )
    if any_cycles_momentum(schedulers) and not (is_restored and has_our_bases(scheduled)):
        for group in optimizer.param_groups:
            if (momentum := group.get(MOMENTUM.original_key, MOMENTUM.get(get_defaults(optimizer)))) is not None:
                MOMENTUM.set(group, momentum)
    was_replaced_before = has_our_bases(optimizer) and "initial_lr" not in optimizer.param_groups[0]
    if not (was_replaced_before or (is_restored and has_saved_bases)):
        if is_restored or not _has_rates_from_user(optimizer, schedulers[-1]):
            for group, peak in zip(optimizer.param_groups, _find_peaks(run, optimizer, configs), strict=False):
                LR.set(group, peak)
        clear_scheduler_keys(optimizer)
    # `LearningRateMonitor` logs at the config's interval, and SWA complains of any interval but the epoch.
    by_epoch = run.settings.timing.clock is EPOCH or find_callbacks(trainer, StochasticWeightAveraging)
    for config in configs:
        _switch_off(run, config, "epoch" if by_epoch else "step")


def _has_rates_from_user(optimizer: Optimizer, scheduler: Any) -> bool:
    """Return whether the module keeps its optimizer from an earlier fit, and the user has set new rates on it."""
    has_run = getattr(scheduler, "last_epoch", 0) > 0 and hasattr(scheduler, "get_last_lr")
    return has_run and LR.find_difference(optimizer, map(float, scheduler.get_last_lr())) is not None


def _find_peaks(run: ScheduleRun, optimizer: Optimizer, configs: Sequence[Any]) -> list[float]:
    if (peaks := peaks_of_replaced(run.trainer, optimizer, configs)) is not None:
        return peaks
    lrs = LR.read(optimizer)
    peak = max(float(get_defaults(optimizer).get("lr") or 0), *lrs)  # a warmup may have lowered the present rates
    if run.settings.lr is None:
        run.warn(
            "peak",
            f"The replaced {type(configs[0].scheduler).__name__} needs an argument in its `step`, so its peak rate is"
            f" unknown. The schedule takes {peak:.3g} for it. Pass `lr=` to choose the peak.",
        )
    return [peak * lr / max(lrs) if any(lrs) else peak for lr in lrs]


def _switch_off(run: ScheduleRun, config: Any, interval: str) -> None:
    scheduler, attributes = config.scheduler, vars(run.trainer.lightning_module)
    replaced = ReplacedScheduler(scheduler)
    new_config = {"scheduler": replaced, "interval": interval, "frequency": 1, "reduce_on_plateau": False}
    for name, value in new_config.items():
        run.patches.set(vars(config), name, value)
    for name in [name for name, value in attributes.items() if value is scheduler]:
        run.patches.set(attributes, name, replaced)
    for each in flatten_schedulers([scheduler]):
        if isinstance(each, OwnScheduler):
            each._on_replace()
