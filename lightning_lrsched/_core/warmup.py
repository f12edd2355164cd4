"""How long a warmup is, and on which clock it rises."""

import math
from typing import NamedTuple

from lightning_lrsched._core.settings import Timing
from lightning_lrsched.schedules.base import Span
from lightning_lrsched.schedules.clocks import BATCH, CLOCKS, STEP, Clock
from lightning_lrsched.schedules.durations import parse_duration
from lightning_lrsched.schedules.run import UnknownLengthError


class Warmup(NamedTuple):
    """It has a clock of its own, because under `"epoch"` it rises on every update.

    Attributes:
        ends_at: The tick of the curve's clock at which it ends, if that is known beforehand.
    """

    clock: Clock
    ticks: int
    ends_at: int | None


def measure_warmup(timing: Timing, span: Span, spans_the_run: bool) -> Warmup:
    """The warmup of a curve that covers `span`."""
    clock, run = CLOCKS[span.clock], span.run
    amount, unit = parse_duration(timing.warmup)
    if amount == 0:
        return Warmup(clock, 0, 0)
    source = CLOCKS.get(unit, timing.clock)
    ends_at = span.count(timing.warmup) if unit == "share" else clock.ticks(amount, source, run)
    if ends_at is not None and not clock.is_coarse:
        return Warmup(clock, ends_at, ends_at)
    if ends_at is None and (source.is_measured or (clock.is_measured and not source.is_coarse)):
        return Warmup(source, math.ceil(amount), None)
    finer = STEP if source is STEP or run.accumulation else BATCH
    if unit == "share":
        total = finer.length(run) if spans_the_run else finer.ticks(span.ticks, clock, run)
        ticks = None if total is None else math.ceil(amount * total)
    else:
        ticks = finer.ticks(amount, source, run)
    if ticks is None:
        why = "the loader has no length" if source.is_coarse and unit != "share" else finer.why_unknown(run)
        raise UnknownLengthError(
            f"Cannot count `warmup={timing.warmup!r}` in updates: {why}."
            " Write it in steps, such as `warmup='500 steps'`."
        )
    return Warmup(finer, ticks, ends_at)
