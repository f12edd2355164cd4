"""Find the schedulers of a run, and predict their rates by stepping them through the run and undoing that."""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LambdaLR, LRScheduler, ReduceLROnPlateau

from lightning_lrsched._lightning.callback import ScheduleShape, lr_schedules
from lightning_lrsched._lightning.imports import Trainer
from lightning_lrsched._lightning.run_length import get_run_size
from lightning_lrsched._lightning.trainer import get_optimizers, scheduler_configs
from lightning_lrsched._optim.base_lr import base_lrs, bases_include_lr_scales, peak_lrs, with_lr_scales
from lightning_lrsched._optim.groups import LR, MOMENTUM, RAW, SEPARATE
from lightning_lrsched._optim.schedulers import (
    GroupSample,
    flatten_schedulers,
    is_from_deepspeed,
    required_step_argument,
    stepping_schedulers,
)
from lightning_lrsched._patches import ignore_warnings
from lightning_lrsched._snapshot.snapshot import Snapshot
from lightning_lrsched._snapshot.storage import MemoryStore
from lightning_lrsched.schedules.clocks import CLOCKS, BatchSizes

_MAX_STEPS = 1_000_000
_STEPS_PAST_A_PEAK = 10_000  # a schedule that has not risen for this long is taken to have peaked
_ROUNDING = 1 + 1e-9  # a periodic scheduler comes back to its peak with other last digits
_MAX_WARMUP = 100_000  # steps past the run's end, in which a replaced scheduler may still reach its base

Intervals = Mapping[Any, str]  # schedulers, each with the interval at which it is stepped


class LRForecast(NamedTuple):
    """Each group's highest rate, the sum of all rates to come, and whether the rate ends below its peak."""

    peaks: list[float]
    area: float = 0.0
    has_fallen: bool = True


def find_schedulers(trainer: Trainer, optimizer: Optimizer | None = None) -> list[Any]:
    """Return the schedulers of `configure_optimizers`, of the module's attributes and of `lr_scheduler=`."""
    return [scheduler for scheduler, _ in _with_intervals(trainer, optimizer)]


def _with_intervals(trainer: Trainer, optimizer: Optimizer | None) -> list[tuple[Any, str]]:
    found: list[tuple[Any, str]] = [(config.scheduler, config.interval) for config in scheduler_configs(trainer)]
    returned = flatten_schedulers(scheduler for scheduler, _ in found)
    held = {id(each): each for each in vars(trainer.lightning_module).values() if isinstance(each, LRScheduler)}
    phases = [inner for each in held.values() for inner in flatten_schedulers([each]) if inner is not each]
    found += [(each, "step") for each in held.values() if each not in (*returned, *phases)]
    found = [pair for pair in found if optimizer is None or pair[0].optimizer is optimizer]
    indices = [index for index, each in enumerate(get_optimizers(trainer)) if optimizer is None or each is optimizer]
    for schedule in lr_schedules(trainer):
        found += [(each, schedule.interval) for index in indices for each in schedule.schedulers.get(index, ())]
    return found


def _is_steppable(scheduler: Any) -> bool:
    """Return whether the scheduler is known to need no argument in its `step`."""
    is_from_torch = isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau)
    return is_from_torch or is_from_deepspeed(scheduler)


def needs_lr_scales(trainer: Trainer, optimizer: Optimizer) -> bool:
    """Return whether the range test has to apply `lr_scale`, because no schedule of ours or of torch's decides that."""
    is_ours = lr_schedules(trainer, get_optimizers(trainer).index(optimizer))
    return not (is_ours or any(map(_is_steppable, find_schedulers(trainer, optimizer))))


def forecast_lrs(trainer: Trainer, optimizer: Optimizer) -> LRForecast:
    """Predict the rates of one of the Trainer's optimizers, whoever schedules it."""
    if needs_lr_scales(trainer, optimizer):
        return LRForecast(with_lr_scales(optimizer, peak_lrs(optimizer)))
    return forecast_with(trainer, optimizer, _with_intervals(trainer, optimizer))


def forecast_with(trainer: Trainer, optimizer: Optimizer, schedulers: Sequence[tuple[Any, str]]) -> LRForecast:
    """Predict the rates of an optimizer under these (scheduler, interval) pairs."""
    intervals, groups = {each: interval for each, interval in schedulers if _is_steppable(each)}, optimizer.param_groups
    if not intervals or "max_lr" in groups[0]:  # OneCycleLR has left its peak there
        return LRForecast(peak_lrs(optimizer))
    forecast = _forecast(trainer, optimizer, intervals, has_run=trainer.global_step > 0)
    triples = zip(groups, forecast.peaks, peak_lrs(optimizer), strict=True)
    peaks = [stepped if SEPARATE not in groups[0] or RAW in group else ours for group, stepped, ours in triples]
    return forecast._replace(peaks=peaks)


def peaks_of_replaced(trainer: Trainer, optimizer: Optimizer, configs: Sequence[Any]) -> list[float] | None:
    """Return the rates at which these schedulers would have peaked, or None if they cannot be stepped."""
    intervals = {each.scheduler: each.interval for each in configs if not isinstance(each.scheduler, ReduceLROnPlateau)}
    cyclic = [each.max_lrs for each in flatten_schedulers(intervals) if isinstance(each, CyclicLR)]
    if cyclic or "max_lr" in optimizer.param_groups[0] or not intervals:
        return list(map(float, cyclic[0] if cyclic else base_lrs(optimizer)))
    if any(map(required_step_argument, intervals)):
        return base_lrs(optimizer) if "initial_lr" in optimizer.param_groups[0] else None
    has_run = trainer.global_step > 0 or any(getattr(each, "last_epoch", 0) > 0 for each in intervals)
    peaks = _forecast(trainer, optimizer, intervals, has_run, past_the_run=True).peaks
    return peaks if 0 < max(peaks) < math.inf else base_lrs(optimizer)


def _forecast(
    trainer: Trainer, optimizer: Optimizer, intervals: Intervals, has_run: bool, past_the_run: bool = False
) -> LRForecast:
    run, schedulers = get_run_size(trainer), list(intervals)
    length = min(max(CLOCKS[interval].length(run) or _MAX_STEPS for interval in intervals.values()), _MAX_STEPS)
    # The base of a `LambdaLR` may be far from any of its rates, as in the Transformer's schedule with `lr=1`.
    rewinds = has_run and all(type(each) is LambdaLR for each in schedulers)
    peaks, area, has_fallen = _step_through(trainer, optimizer, schedulers, length, rewinds)
    bases = base_lrs(optimizer, schedulers)
    if past_the_run and not has_fallen and max(peaks) < max(bases):  # the run ends inside the warmup
        later = _step_through(trainer, optimizer, schedulers, length + _MAX_WARMUP, rewinds).peaks
        peaks = list(map(min, later, bases))
    if has_run and not rewinds:  # the peak may be behind us
        peaks = list(map(max, peaks, bases))
    return LRForecast(peaks, area)


def _step_through(
    trainer: Trainer, optimizer: Optimizer, schedulers: list[Any], length: int, rewinds: bool
) -> LRForecast:
    bases, peaks, last_rise, has_fallen = base_lrs(optimizer), None, 0, True
    try:
        with _undoing_steps(trainer, optimizer, schedulers) as sample:
            for scheduler in schedulers if rewinds else ():
                scheduler.last_epoch = -1
                scheduler.step()
            peaks, areas = LR.read(optimizer), [0.0] * len(optimizer.param_groups)
            for step in range(1, length):
                for scheduler in schedulers:
                    scheduler.step()
                lrs = LR.read(optimizer)
                higher, areas = list(map(max, peaks, lrs)), list(map(operator.add, areas, lrs))
                if any(new > old * _ROUNDING for new, old in zip(higher, peaks, strict=True)):
                    peaks, last_rise = higher, step
                if step > 2 * last_rise + _STEPS_PAST_A_PEAK:
                    break
            has_fallen = max(LR.read(optimizer)) * _ROUNDING < max(peaks)
    except Exception:  # the scheduler takes arguments that only the module knows
        if peaks is None:
            return LRForecast(bases)
        peaks = list(map(max, peaks, sample.select(bases)))
    return LRForecast(sample.interpolate(peaks), sum(sample.interpolate(areas)), has_fallen)


def upcoming_shape(trainer: Trainer, optimizer: Optimizer, points: int, per_batch: BatchSizes) -> ScheduleShape | None:
    """Return the rest of the optimizer's schedule, or None if only the run itself can tell."""
    if ours := lr_schedules(trainer, get_optimizers(trainer).index(optimizer)):
        return ours[0].upcoming_shape(points, per_batch)
    run, done = get_run_size(trainer), {"step": trainer.global_step, "epoch": trainer.current_epoch}
    configs = scheduler_configs(trainer, optimizer)
    lengths = [CLOCKS[config.interval].length(run) or 0 for config in configs]
    follows_a_clock = trainer.lightning_module.automatic_optimization and not any(c.reduce_on_plateau for c in configs)
    if not (configs and follows_a_clock and all(0 < length <= _MAX_STEPS for length in lengths)):
        return None
    peaks, stepped, shares, momenta = forecast_lrs(trainer, optimizer).peaks, [0] * len(configs), [], []
    with _undoing_steps(trainer, optimizer, [config.scheduler for config in configs]) as sample:
        peaks = sample.select(peaks)
        top = peaks.index(max(peaks))
        for point in range(points):
            for index, (config, length) in enumerate(zip(configs, lengths, strict=True)):
                while stepped[index] < point * (length - done[config.interval]) // points // config.frequency:
                    config.scheduler.step()
                    stepped[index] += 1
            shares.append(LR.read(optimizer)[top] / peaks[top])
            momenta += MOMENTUM.read(optimizer)[top : top + 1]
    return ScheduleShape(shares, momenta if len(set(momenta)) > 1 else None)


@contextmanager
def _undoing_steps(trainer: Trainer, optimizer: Optimizer, schedulers: list[Any]) -> Iterator[GroupSample]:
    """Restore the schedulers and the groups on the way out. Inside, they may see only a sample of the groups."""
    module, groups = trainer.lightning_module, optimizer.param_groups
    # A scheduler's function may be a method that counts its calls on the module. The weights need no copy.
    untouched = [optimizer, *trainer.optimizers, *(group["params"] for group in groups), *module.parameters()]
    untouched += [buffer for buffer in module.buffers() if not _is_scalar_tensor(buffer)]
    counters = [each for each in (*vars(module).values(), *module.buffers()) if _is_scalar_tensor(each)]
    of_module = Snapshot([module], skip=map(id, [*untouched, *schedulers]), store=None)
    snapshot = Snapshot([groups, *schedulers, *counters], skip=map(id, [*untouched, module]), store=MemoryStore())
    try:
        with (
            ignore_warnings(),
            stepping_schedulers(optimizer, len(groups), hides_lr_scales=bool(bases_include_lr_scales(optimizer))),
            (sample := GroupSample(optimizer, schedulers, base_lrs(optimizer))).applied(),
        ):
            yield sample
    finally:
        of_module.restore()
        snapshot.restore()


def _is_scalar_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and not is_lazy(value) and value.numel() == 1
