"""What a curve can follow and a duration can be counted in. Each clock knows how its ticks relate to a run."""

from lightning_lrsched.schedules.clocks.base import Clock
from lightning_lrsched.schedules.clocks.by_hand import GLOBAL_STEP, MANUAL
from lightning_lrsched.schedules.clocks.loader import BATCH, EPOCH, STEP
from lightning_lrsched.schedules.clocks.measured import SAMPLE, SECOND, TIME, TIMER, TOKEN, Measure

__all__ = ["BATCH", "EPOCH", "GLOBAL_STEP", "MANUAL", "SAMPLE", "SECOND", "STEP", "TIME", "TIMER", "TOKEN"]
__all__ += ["CLOCKS", "INTERVALS", "MEASURES", "OF_BATCHES", "Clock", "Measure"]

INTERVALS = (STEP, BATCH, EPOCH, MANUAL)
OF_BATCHES: list[Measure] = [SAMPLE, TOKEN]
MEASURES = (*OF_BATCHES, TIME)
CLOCKS: dict[str, Clock] = {clock.name: clock for clock in (*INTERVALS, GLOBAL_STEP, *MEASURES, TIMER)}
