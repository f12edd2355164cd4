"""One schedule's counts of samples, tokens and time."""

from collections.abc import Iterable, Mapping
from typing import Any

from lightning_lrsched._core.batches import counter_of
from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched._lightning.odometer import Counter, Gauge, Odometer
from lightning_lrsched._lightning.run_length import time_limit
from lightning_lrsched.schedules.clocks import BATCH, CLOCKS, SECOND, TIME, TIMER, Clock


class Consumption:
    """Keeps them in `counts`, from what earlier fits have used and what the Trainer's odometer has seen since.

    Attributes:
        odometer: None for as long as no such unit is in use.
    """

    def __init__(
        self, trainer: Trainer, counts: dict[str, int], count_tokens: Counter, saved: Mapping[str, Any] | None
    ) -> None:
        self._trainer, self._counts, self._count_tokens = trainer, counts, count_tokens
        self.odometer: Odometer | None = None
        self._gauges: dict[str, tuple[Gauge, int]] = {}  # each with the count at which it stood at 0
        self._unfinished = dict(saved["unfinished"]) if saved else {}  # used since the last update
        self._known = set(saved["counted"]) if saved else set()
        self._whole: set[str] = set()
        timer = time_limit(trainer)
        if TIME.name not in self._unfinished and trainer.ckpt_path and timer and (elapsed := timer.time_elapsed()) > 0:
            counts[TIME.name] = counts[TIMER.name] = round(elapsed * SECOND)
            self._known.add(TIME.name)

    def measure_whole_run(self, clocks: Iterable[Clock], first_batch: int, hint: str) -> None:
        """Count them for a curve that began at `first_batch`."""
        for clock in sorted(clocks, key=lambda clock: clock.name):
            if clock.name not in self._known and self._counts[BATCH.name] > first_batch:
                raise ValueError(
                    f"The schedule is in {clock.plural}, which it has not counted so far, so its place on the"
                    f" curve is unknown. Write it in steps, batches or epochs.{hint}"
                )
            self._whole.add(clock.name)
            self.measure(clock, at_once=False)

    def measure(self, clock: Clock, at_once: bool) -> None:
        """Count it from here on. All ranks call this together."""
        if not clock.is_measured or clock.name in self._gauges:
            return
        odometer = self.odometer = Odometer.of(self._trainer)
        if clock is TIME:
            odometer.start_timing(at_once)
            self._gauges[TIMER.name] = odometer.timer, 0
        gauge = odometer.time if clock is TIME else odometer.gauge_of(counter_of(clock, self._count_tokens))
        self._gauges[clock.name] = gauge, self._counts[clock.name] + self._unfinished.get(clock.name, 0) - gauge.total

    def after_update(self) -> None:
        """Take in all that the update has used."""
        if (odometer := self.odometer) is not None:
            odometer.sum_up()
            for name, (gauge, offset) in self._gauges.items():
                self._counts[name] = offset + gauge.total
        elif self._unfinished:  # the checkpoint was saved between the update and our hook
            for name, amount in self._unfinished.items():
                self._counts[name] += amount
            self._unfinished = dict.fromkeys(self._unfinished, 0)

    def of_the_first(self, batch: Any) -> dict[Clock, float]:
        """What the fit's first batch has used, on all ranks if they are like this one."""
        if (odometer := self.odometer) is None:
            return {}
        odometer.after_batch(batch)
        return {CLOCKS[name]: odometer.so_far(gauge) for name, (gauge, _) in self._gauges.items() if name != TIMER.name}

    def state(self) -> dict[str, Any]:
        """What `counts` lacks, and the clocks that hold the whole curve's count."""
        unfinished = {}
        for name, (gauge, offset) in self._gauges.items():
            assert self.odometer is not None
            unfinished[name] = max(offset + self.odometer.so_far(gauge) - self._counts[name], 0)
        return {"unfinished": unfinished, "counted": sorted(self._whole)}

    def close(self) -> None:
        """The fit is over."""
        if self.odometer is not None:
            self.odometer.close()
