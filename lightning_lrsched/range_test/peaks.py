"""What the schedule is going to do with each group's rate, whoever schedules it."""

import operator
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lightning_lrsched._core.rates import MOMENTUM, RATE, Loan, Rates
from lightning_lrsched._core.rates.schedulers import is_deepspeeds
from lightning_lrsched._core.rates.thinning import Thinning
from lightning_lrsched._lightning.engines import optimizers_of
from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched._lightning.run_length import measure_run
from lightning_lrsched._lightning.set_aside import configs_of
from lightning_lrsched._lightning.trainer import our_schedules, schedulers_of
from lightning_lrsched._restore.snapshot import Snapshot
from lightning_lrsched._restore.storage import MemoryStore
from lightning_lrsched.schedules.clocks import CLOCKS, Clock

_STEPS_PAST_A_PEAK = 10_000  # a schedule that has not risen for this long is taken to have peaked
_MOST_STEPS = 1_000_000


class Outlook(NamedTuple):
    """Each group's highest rate, and the sum of all rates to come, which tells whether the shape has stayed."""

    peaks: list[float]
    area: float = 0.0


def _steppable(schedulers: Sequence[tuple[Any, str]]) -> dict[LRScheduler, Clock]:
    return {
        scheduler: CLOCKS[interval]
        for scheduler, interval in schedulers
        if (isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau))
        or is_deepspeeds(scheduler)
    }


def may_lack_scales(trainer: Trainer, rates: Rates) -> bool:
    """Whether `lr_scale` is the test's to take. A schedule of ours or of torch's shows what the run makes of it."""
    ours = our_schedules(trainer, optimizers_of(trainer).index(rates.optimizer))
    return not (ours or _steppable(schedulers_of(trainer, rates.optimizer)))


def look_ahead(trainer: Trainer, rates: Rates) -> Outlook:
    """Return what the run's schedule is going to do with one of the Trainer's optimizers."""
    if may_lack_scales(trainer, rates):
        return Outlook(rates.with_scales(rates.peaks()))
    return look_ahead_under(trainer, rates, schedulers_of(trainer, rates.optimizer))


def look_ahead_under(trainer: Trainer, rates: Rates, schedulers: Sequence[tuple[Any, str]]) -> Outlook:
    """Return what these (scheduler, interval) pairs are going to do with an optimizer."""
    steppable, own = _steppable(schedulers), rates.peaks()
    if not steppable or rates.is_one_cycle:
        return Outlook(own)
    run = measure_run(trainer)
    length = max(clock.length(run) or _MOST_STEPS for clock in steppable.values())
    peaks, area = _step_through(trainer, rates, list(steppable), min(length, _MOST_STEPS))
    if trainer.global_step:  # the peak may be behind us
        peaks = list(map(max, peaks, rates.bases_under(list(steppable))))
    pairs = zip(peaks, own, rates.are_stepped(), strict=True)
    return Outlook([stepped if is_stepped else other for stepped, other, is_stepped in pairs], area)


@contextmanager
def _undone(trainer: Trainer, rates: Rates, schedulers: list[Any]) -> Iterator[Thinning]:
    """Schedulers that are stepped inside this are put back. They may see only some of the groups."""
    module = trainer.lightning_module
    # A scheduler's function may be a method that counts its calls on the module. The weights need no copy.
    untouched = [rates.optimizer, *trainer.optimizers, *rates.parameter_lists(), *module.parameters()]
    untouched += [buffer for buffer in module.buffers() if not _is_a_scalar_tensor(buffer)]
    counters = [each for each in (*vars(module).values(), *module.buffers()) if _is_a_scalar_tensor(each)]
    of_module = Snapshot([module], skip=map(id, [*untouched, *schedulers]), store=None)
    state = [rates.for_a_snapshot(), *schedulers, *counters]
    snapshot = Snapshot(state, skip=map(id, [*untouched, module]), store=MemoryStore())
    try:
        with warnings.catch_warnings(), Loan(rates, rates.count).stepping():
            warnings.simplefilter("ignore")
            with (thinning := Thinning(rates, schedulers)).applied():
                yield thinning
    finally:
        of_module.restore()
        snapshot.restore()


def _is_a_scalar_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and not is_lazy(value) and value.numel() == 1


def _step_through(trainer: Trainer, rates: Rates, schedulers: list[Any], length: int) -> Outlook:
    """Step the schedulers and undo it: a `LambdaLR` does not have to peak at its base."""
    bases, peaks, last_rise = rates.bases(), None, 0
    try:
        with _undone(trainer, rates, schedulers) as thinning:
            peaks, areas = rates.read(RATE), [0.0] * rates.count
            for step in range(1, length):
                for scheduler in schedulers:
                    scheduler.step()
                present = rates.read(RATE)
                higher, areas = list(map(max, peaks, present)), list(map(operator.add, areas, present))
                if higher != peaks:
                    peaks, last_rise = higher, step
                if step > 2 * last_rise + _STEPS_PAST_A_PEAK:
                    break
    except Exception:  # it takes arguments that only the module knows
        if peaks is None:
            return Outlook(bases)
        peaks = list(map(max, peaks, thinning.of_the_chosen(bases)))
    return Outlook(thinning.for_all(peaks), sum(thinning.for_all(areas)))


def values_ahead(trainer: Trainer, rates: Rates, points: int) -> tuple[list[float], list[float] | None] | None:
    """Over the rest of the run: the rate as a share of its peak, and the momentum if that moves.

    None unless Lightning steps the schedulers, and by the clock alone.
    """
    run, done = measure_run(trainer), {"step": trainer.global_step, "epoch": trainer.current_epoch}
    configs = configs_of(trainer, rates.optimizer)
    lengths = [CLOCKS[config.interval].length(run) or 0 for config in configs]
    is_foreseeable = trainer.lightning_module.automatic_optimization and not any(c.reduce_on_plateau for c in configs)
    if not (configs and is_foreseeable and all(0 < length <= _MOST_STEPS for length in lengths)):
        return None
    peaks, stepped = look_ahead(trainer, rates).peaks, [0] * len(configs)
    shares, momenta = [], []
    with _undone(trainer, rates, [config.scheduler for config in configs]) as thinning:
        peaks = thinning.of_the_chosen(peaks)
        top = peaks.index(max(peaks))
        for point in range(points):
            for index, (config, length) in enumerate(zip(configs, lengths, strict=True)):
                while stepped[index] < point * (length - done[config.interval]) // points // config.frequency:
                    config.scheduler.step()
                    stepped[index] += 1
            shares.append(rates.read(RATE)[top] / peaks[top])
            momenta += rates.read(MOMENTUM)[top : top + 1]
    return shares, momenta if len(set(momenta)) > 1 else None
