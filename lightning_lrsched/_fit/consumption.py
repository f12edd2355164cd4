"""One schedule's counts of samples, tokens and time."""

from collections.abc import Iterable, Mapping
from typing import Any

from lightning_lrsched._core.batches import samples_in
from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched._lightning.meter import TIME_SLOT, TIMER_SLOT, Counter, Meter
from lightning_lrsched._lightning.run_length import time_limit
from lightning_lrsched.schedules.clocks import BATCH, CLOCKS, SAMPLE, SECOND, TIME, TIMER, Clock


class Consumption:
    """Keeps them in `counts`, from what earlier fits have used and what the Trainer's meter has seen since.

    Attributes:
        meter: None for as long as no such unit is in use.
    """

    def __init__(
        self, trainer: Trainer, counts: dict[str, int], count_tokens: Counter, saved: Mapping[str, Any] | None
    ) -> None:
        self._trainer, self._counts, self._count_tokens = trainer, counts, count_tokens
        self.meter: Meter | None = None
        self._slots: dict[str, int] = {}
        self._before: dict[str, int] = {}
        self._unfinished = dict(saved["unfinished"]) if saved else {}  # used since the last update
        self._known = set(saved["counted"]) if saved else set()
        self._whole: set[str] = set()
        timer = time_limit(trainer)
        if TIME.name not in self._unfinished and trainer.ckpt_path and timer and (elapsed := timer.time_elapsed()) > 0:
            counts[TIME.name] = counts[TIMER.name] = round(elapsed * SECOND)
            self._known.add(TIME.name)

    def measure_whole_run(self, clocks: Iterable[Clock], first_batch: int) -> None:
        """Count them for a curve that began at `first_batch`."""
        for clock in sorted(clocks, key=lambda clock: clock.name):
            if clock.name not in self._known and self._counts[BATCH.name] > first_batch:
                raise ValueError(
                    f"The schedule is in {clock.plural}, which this run has not counted so far, so its place on the"
                    " curve is unknown. Keep the run's earlier units, or pass `restart=True` to `LRScheduleCallback`"
                    " and give it the length that is left."
                )
            self._whole.add(clock.name)
            self.measure(clock, at_once=False)

    def measure(self, clock: Clock, at_once: bool) -> None:
        """Count it from here on. All ranks call this together."""
        if not clock.is_measured or clock.name in self._slots:
            return
        meter = self.meter = Meter.of(self._trainer)
        if clock is TIME:
            meter.start_timing(at_once)
        slot = TIME_SLOT if clock is TIME else meter.slot_of(samples_in if clock is SAMPLE else self._count_tokens)
        self._slots[clock.name] = slot
        self._before[clock.name] = self._counts[clock.name] + self._unfinished.get(clock.name, 0) - meter.totals[slot]
        if clock is TIME:
            self._slots[TIMER.name], self._before[TIMER.name] = TIMER_SLOT, 0

    def after_update(self) -> None:
        """Take in all that the update has used."""
        if (meter := self.meter) is not None:
            meter.sum_up()
            for name, slot in self._slots.items():
                self._counts[name] = self._before[name] + meter.totals[slot]
        elif self._unfinished:  # the checkpoint was saved between the update and our hook
            for name, amount in self._unfinished.items():
                self._counts[name] += amount
            self._unfinished = dict.fromkeys(self._unfinished, 0)

    def of_the_first(self, batch: Any) -> dict[Clock, float]:
        """What the fit's first batch has used, on all ranks if they are like this one."""
        if self.meter is not None:
            self.meter.after_batch(batch)
        return {CLOCKS[name]: max(amount, 1) for name, amount in self._in_this_fit().items() if name != TIMER.name}

    def _in_this_fit(self) -> dict[str, int]:
        """What the meter has seen, by the clock's name."""
        so_far = self.meter.so_far() if self.meter else []
        return {name: so_far[slot] for name, slot in self._slots.items()}

    def state(self) -> dict[str, Any]:
        """What `counts` lacks, and the clocks that hold the whole curve's count."""
        used = self._in_this_fit()
        unfinished = {name: max(self._before[name] + used[name] - self._counts[name], 0) for name in used}
        return {"unfinished": unfinished, "counted": sorted(self._whole)}

    def close(self) -> None:
        """The fit is over."""
        if self.meter is not None:
            self.meter.close()
