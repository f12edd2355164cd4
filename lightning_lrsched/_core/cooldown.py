"""A fall from the present rate, on demand."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from lightning_lrsched._core.timeline import Counts, Timeline
from lightning_lrsched.schedules.clocks import BATCH, CLOCKS, EPOCH, GLOBAL_STEP, STEP, TIME, Clock
from lightning_lrsched.schedules.durations import DurationLike, parse_duration
from lightning_lrsched.schedules.easing import mix
from lightning_lrsched.schedules.run import Run, UnknownLengthError


class Request(NamedTuple):
    """The arguments of `cool_down`."""

    duration: DurationLike
    stop: bool


def measure_cooldown(duration: DurationLike, rate: Timeline, run: Run, epoch_batches: int) -> tuple[Clock, int]:
    """Its clock and ticks. Like a warmup, it moves on every update also where the curve moves by epoch."""
    amount, unit = parse_duration(duration)
    clock = CLOCKS.get(unit, rate.timing.clock)
    if unit == "share":
        clock, total = _whole(rate, run)
        if total is None:
            raise UnknownLengthError(
                f"`cool_down({duration!r})` is a share of the run, but {clock.why_unknown(run)}."
                " Write a length, such as '500 steps' or '10 min'."
            )
        amount *= total
    if clock is not EPOCH:
        return clock, math.ceil(amount)
    if not epoch_batches:
        raise UnknownLengthError(f"`cool_down({duration!r})` needs an epoch's length, and the loader has none.")
    return BATCH, math.ceil(amount * epoch_batches)


def _whole(rate: Timeline, run: Run) -> tuple[Clock, int | None]:
    """The total, or else the run on the first clock that can tell its length."""
    if rate.timing.total is not None or rate.follows_progress:
        return rate.extent
    clocks = (rate.timing.clock, STEP, BATCH, EPOCH, GLOBAL_STEP, TIME)
    clock = next((clock for clock in clocks if clock.length(run)), rate.timing.clock)
    return clock, clock.length(run)


@dataclass
class Cooldown:
    """Plain data. Rates are kept as shares of each group's base, so that they follow a suggestion or a new optimizer.

    Attributes:
        clock: The name of the clock on which it takes `ticks`, from the count `start`.
        falls: For each group, the share at which it starts and the one at which it ends.
        deadlines: For each other clock that limits the run, its count at the cooldown's start and at the run's end.
            The cooldown speeds up to finish by then.
    """

    duration: DurationLike
    stop: bool
    clock: str
    start: int
    ticks: int
    falls: list[list[float]] = field(default_factory=list)
    progress: float = 0.0
    deadlines: dict[str, list[int]] = field(default_factory=dict)

    def move_to(self, counts: Counts) -> None:
        """Follow the clock."""
        spans = {**self.deadlines, self.clock: [self.start, self.start + self.ticks]}
        self.progress = min(
            max(max(counts[name] - start, 0) / (end - start) for name, (start, end) in spans.items()), 1.0
        )

    def share(self, group: int) -> float:
        """That of the present rate. A group that was added since goes with the first."""
        top, bottom = self.falls[group if group < len(self.falls) else 0]
        return mix(top, bottom, self.progress)
