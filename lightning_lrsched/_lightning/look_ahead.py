"""Finding a scheduler's peak rates, by stepping it through the run and undoing that."""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.lr_scheduler import CyclicLR, LambdaLR, LRScheduler, ReduceLROnPlateau

from lightning_lrsched._core.rates import RATE, Loan, Rates
from lightning_lrsched._core.rates.schedulers import is_deepspeeds, required_step_argument, with_nested
from lightning_lrsched._core.rates.thinning import Thinning
from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched._lightning.run_length import measure_run
from lightning_lrsched._restore.patches import ignoring_warnings
from lightning_lrsched._restore.snapshot import Snapshot
from lightning_lrsched._restore.storage import MemoryStore
from lightning_lrsched.schedules.clocks import CLOCKS, Clock

_STEPS_PAST_A_PEAK = 10_000  # a schedule that has not risen for this long is taken to have peaked
MOST_STEPS = 1_000_000
_ROUNDING = 1 + 1e-9  # a periodic scheduler comes back to its peak with other last digits
_LONGEST_WARMUP = 100_000  # steps past the run's end, in which a replaced scheduler may still reach its base


class Outlook(NamedTuple):
    """Each group's highest rate, the sum of all rates to come, and whether the rate ends below its peak."""

    peaks: list[float]
    area: float = 0.0
    has_fallen: bool = True


def steppable_of(schedulers: Sequence[tuple[Any, str]]) -> dict[LRScheduler, Clock]:
    """Return the clock of each scheduler that is known to need no argument in its `step`."""
    return {
        scheduler: CLOCKS[interval]
        for scheduler, interval in schedulers
        if (isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau))
        or is_deepspeeds(scheduler)
    }


def look_ahead_under(trainer: Trainer, rates: Rates, schedulers: Sequence[tuple[Any, str]]) -> Outlook:
    """Return what these (scheduler, interval) pairs are going to do with an optimizer."""
    steppable, own = steppable_of(schedulers), rates.peaks()
    if not steppable or rates.is_one_cycle:
        return Outlook(own)
    peaks, area, _ = _peaks_of(trainer, rates, steppable, has_run=trainer.global_step > 0)
    pairs = zip(peaks, own, rates.are_stepped(), strict=True)
    return Outlook([stepped if is_stepped else other for stepped, other, is_stepped in pairs], area)


def peaks_of_replaced(trainer: Trainer, rates: Rates, schedulers: Sequence[tuple[Any, str]]) -> list[float] | None:
    """Return the rates at which these schedulers would have peaked, or None if they cannot be stepped."""
    clocks = {each: CLOCKS[interval] for each, interval in schedulers if not isinstance(each, ReduceLROnPlateau)}
    nested = with_nested(clocks)
    cyclic = [each.max_lrs for each in nested if isinstance(each, CyclicLR)]
    if cyclic or rates.is_one_cycle or not clocks:
        return list(map(float, cyclic[0] if cyclic else rates.bases()))
    if any(map(required_step_argument, clocks)):
        return rates.bases() if rates.has_initial_lr else None
    has_run = trainer.global_step > 0 or any(getattr(each, "last_epoch", 0) > 0 for each in clocks)
    peaks = _peaks_of(trainer, rates, clocks, has_run, past_the_run=True).peaks
    return peaks if 0 < max(peaks) < math.inf else rates.bases()


def _peaks_of(
    trainer: Trainer, rates: Rates, clocks: Mapping[Any, Clock], has_run: bool, past_the_run: bool = False
) -> Outlook:
    run, schedulers = measure_run(trainer), list(clocks)
    length = min(max(clock.length(run) or MOST_STEPS for clock in clocks.values()), MOST_STEPS)
    # The base of a `LambdaLR` may be far from any of its rates, as in the Transformer's schedule with `lr=1`.
    rewinds = has_run and all(type(each) is LambdaLR for each in schedulers)
    peaks, area, has_fallen = _step_through(trainer, rates, schedulers, length, rewinds)
    bases = rates.bases_under(schedulers)
    if past_the_run and not has_fallen and max(peaks) < max(bases):  # the run ends inside the warmup
        later = _step_through(trainer, rates, schedulers, length + _LONGEST_WARMUP, rewinds).peaks
        peaks = list(map(min, later, bases))
    if has_run and not rewinds:  # the peak may be behind us
        peaks = list(map(max, peaks, bases))
    return Outlook(peaks, area)


@contextmanager
def steps_undone(trainer: Trainer, rates: Rates, schedulers: list[Any]) -> Iterator[Thinning]:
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
        with (
            ignoring_warnings(),
            Loan(rates, rates.count).stepping(),
            (thinning := Thinning(rates, schedulers)).applied(),
        ):
            yield thinning
    finally:
        of_module.restore()
        snapshot.restore()


def _is_a_scalar_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and not is_lazy(value) and value.numel() == 1


def _step_through(trainer: Trainer, rates: Rates, schedulers: list[Any], length: int, rewinds: bool) -> Outlook:
    """Step the schedulers and undo it: a `LambdaLR` does not have to peak at its base."""
    bases, peaks, last_rise, has_fallen = rates.bases(), None, 0, True
    try:
        with steps_undone(trainer, rates, schedulers) as thinning:
            for scheduler in schedulers if rewinds else ():
                scheduler.last_epoch = -1
                scheduler.step()
            peaks, areas = rates.read(RATE), [0.0] * rates.count
            for step in range(1, length):
                for scheduler in schedulers:
                    scheduler.step()
                present = rates.read(RATE)
                higher, areas = list(map(max, peaks, present)), list(map(operator.add, areas, present))
                if any(new > old * _ROUNDING for new, old in zip(higher, peaks, strict=True)):
                    peaks, last_rise = higher, step
                if step > 2 * last_rise + _STEPS_PAST_A_PEAK:
                    break
            has_fallen = max(rates.read(RATE)) * _ROUNDING < max(peaks)
    except Exception:  # it takes arguments that only the module knows
        if peaks is None:
            return Outlook(bases)
        peaks = list(map(max, peaks, thinning.of_the_chosen(bases)))
    return Outlook(thinning.for_all(peaks), sum(thinning.for_all(areas)), has_fallen)
