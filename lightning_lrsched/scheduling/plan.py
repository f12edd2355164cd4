"""A callback's settings, resolved against one run."""

import math
from dataclasses import replace

from lightning_lrsched.schedules.base import Schedule, describe
from lightning_lrsched.schedules.run import PLURALS, Run
from lightning_lrsched.schedules.timeline import Counts, Timeline, Timing
from lightning_lrsched.scheduling.factories import LENGTHS, WARMUP, blanks
from lightning_lrsched.scheduling.settings import Settings


class Plan:
    """The settings laid over one run, which starts at `origin`. Making one checks that they fit."""

    def __init__(self, settings: Settings, run: Run, origin: Counts) -> None:
        self.settings, self.run, self.origin = settings, run, origin
        self.rate = Timeline(settings.schedule, settings.timing, run, origin, not settings.factories)
        self.lengths = self._fill_blanks()
        self.momentum = self.decay = None
        if isinstance(settings.momentum, Schedule):
            self.momentum = Timeline(settings.momentum, settings.momentum_timing, run, origin, True)
            if (highest := self.momentum.bounds()[1]) > 1 or self.momentum.value() > 1:
                raise ValueError(
                    f"A momentum lies within 0 and 1, but its curve reaches {highest:g}. Lower its values."
                )
        if settings.weight_decay is not None:
            self.decay = Timeline(settings.weight_decay, replace(settings.timing, warmup=0), run, origin, True)
            self.decay.value()
        self.timelines = [timeline for timeline in (self.rate, self.momentum, self.decay) if timeline is not None]
        self.figures = self._in_words()

    def _fill_blanks(self) -> dict[str, int]:
        """The lengths that wrapped schedulers ask for, in their own steps."""
        wanted = {name for factory in self.settings.factories for name in blanks(factory)}
        frequency, lengths = self.settings.timing.frequency, {}
        timing = self.settings.timing
        if WARMUP in wanted:
            # The scheduler warms up by itself, as far as it can: its curve may depend on the warmup's length.
            is_plain = (timing.warmup_start, timing.warmup_shape, self.settings.plateau) == (0, "linear", None)
            lengths[WARMUP] = 0
            if is_plain and self.rate.warmup_clock == self.rate.clock and self.rate.span.length != 0:
                lengths[WARMUP] = math.ceil(self.rate.span.lead / frequency)
                self.rate = Timeline(self.rate.schedule, replace(timing, warmup=0), self.run, self.origin, False)
        for name in wanted.intersection(LENGTHS):
            lengths[name] = max(math.ceil(self.rate.span.ticks / frequency), 1)
        return lengths

    @property
    def uses_run_length(self) -> bool:
        """Whether another length of the run would change any value."""
        filled = bool(self.lengths) and self.settings.timing.total is None
        return filled or any(timeline.uses_run_length for timeline in self.timelines)

    def _in_words(self) -> dict[str, str]:
        """The plan in words. A resumed run compares these with the checkpoint's."""
        settings, rate, timing = self.settings, self.rate, self.settings.timing
        has_total = rate.total is not None and (timing.total is not None or self.uses_run_length or settings.restart)
        own_momentum = self.momentum is not None and settings.momentum_timing != Timing(
            timing.interval, timing.frequency, timing.total
        )
        usual_rise = (timing.warmup_shape, timing.warmup_start) == ("linear", 0)
        shape = "" if usual_rise else f" ({timing.warmup_shape} from {timing.warmup_start:g})"
        figures = {
            "curve": not settings.factories and describe(settings.schedule),
            "total": has_total and f"{rate.total} {PLURALS[rate.clock]}",
            "warmup": rate.warmup_ticks and f"{rate.warmup_ticks} {PLURALS[rate.warmup_clock]}{shape}",
            "interval": timing.interval,
            "frequency": timing.frequency > 1 and timing.frequency,
            "lr": settings.lr,
            "momentum": settings.momentum is not None and describe(settings.momentum),
            "momentum clock": own_momentum and describe(settings.momentum_timing),
            "weight decay": settings.weight_decay is not None and describe(settings.weight_decay),
            "plateau": settings.plateau is not None and describe(settings.plateau),
            "restart": settings.restart,
        }
        return {name: str(value) for name, value in figures.items() if value}
