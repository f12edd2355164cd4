"""One schedule's life in one `Trainer.fit`: its clocks, and the other callbacks that it lives with."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from lightning_lrsched._core.rates import RATE, Rates
from lightning_lrsched._core.resume import driver_state, start_driver, with_past
from lightning_lrsched._core.settings import Settings
from lightning_lrsched._fit.metric import MetricWatch
from lightning_lrsched._lightning.flavour import (
    BackboneFinetuning,
    BaseFinetuning,
    StochasticWeightAveraging,
    Trainer,
    rank_zero_warn,
)
from lightning_lrsched._lightning.run_length import (
    batches_done,
    batches_done_in_epoch,
    batches_per_epoch,
    max_epochs_is_stand_in,
    measure_run,
)
from lightning_lrsched._lightning.trainer import callbacks_of
from lightning_lrsched._lightning.updates import UpdateCounter
from lightning_lrsched.schedules.clocks import CLOCKS

STATE_VERSION = 2


class Fit:
    """Keeps a driver in step with a Trainer.

    Every count is read off the Trainer or the optimizer, never summed from hook calls, because a resume skips some
    hooks and repeats others.
    """

    def __init__(
        self,
        trainer: Trainer,
        rates: Rates,
        settings: Settings,
        monitor: str,
        saved: Mapping[str, Any] | None,
    ) -> None:
        self.trainer = trainer
        self._first_batch = batches_done(trainer)
        self._is_automatic = trainer.lightning_module.automatic_optimization
        self._handover = min((swa.swa_start for swa in callbacks_of(trainer, StochasticWeightAveraging)), default=None)
        self.counts = dict(saved["counts"]) if saved else dict.fromkeys(CLOCKS, 0) | {"step": trainer.global_step}
        self.manual_ticks = saved["manual_ticks"] if saved else 0
        self.counts["epoch"] = max(self.counts["epoch"], trainer.current_epoch)
        self._window_is_open = self._read_clocks()

        run = measure_run(trainer)
        if saved:
            run = with_past(run, saved, self.counts)
        self.driver, changes = start_driver(settings, rates, run, self.counts, saved)
        if changes:
            rank_zero_warn(
                f"The schedule differs from the checkpoint's: {'; '.join(changes)}. It keeps its position and follows"
                " the new curve. Pass `restart=True` to start the new curve from its beginning."
            )
        self._check_plan()
        self._groups_seen = rates.count
        self._has_warned_of_length = not self.driver.plan.uses_run_length

        self.watch = None
        if settings.plateau is not None or (self.driver.wrapped and self.driver.wrapped.needs_metric):
            same = saved and saved["watch"] and saved["watch"]["key"] == monitor
            self.watch = MetricWatch(**saved["watch"]) if saved and same else MetricWatch(monitor)
        self.updates = UpdateCounter(trainer, rates.optimizer, saved["updates"] if saved else trainer.global_step)
        self.counts["step"] = self.updates.count
        self.driver.follow(self.counts)
        # A finetuning callback takes its rates from the optimizer's, and must not find the 0 of a warmup there.
        self._is_stale = bool(callbacks_of(trainer, BaseFinetuning)) and self._first_batch == 0
        if not self._is_stale and not self._has_handed_over:
            self.driver.write()

    def _check_plan(self) -> None:
        plan = self.driver.plan
        if not getattr(self.trainer, "fast_dev_run", False):
            for timeline in plan.timelines:
                timeline.check()
        if plan.settings.weight_decay is not None and not any(self.driver.rates.base_decays()):
            rank_zero_warn("No group has a weight decay for `weight_decay=` to multiply. Set one on the optimizer.")
        if plan.uses_run_length and max_epochs_is_stand_in(self.trainer):
            rank_zero_warn(
                "The schedule is stretched over 1000 epochs, Lightning's stand-in for an unset `max_epochs`."
                " Set `max_epochs` or `max_steps` on the Trainer, or `total=` on the callback."
            )

    @property
    def _has_handed_over(self) -> bool:
        return self._handover is not None and self.trainer.current_epoch >= self._handover

    def _read_clocks(self) -> bool:
        """Bring the counts up to date. Returns whether an accumulation window is open."""
        counts, batches, global_step = self.counts, batches_done(self.trainer), self.trainer.global_step
        if global_step != counts["global_step"] or not self._is_automatic:
            counts["batch"], counts["global_step"] = batches, global_step
        return batches > counts["batch"]

    def _advance(self) -> None:
        """Take in all that has happened, and write the values for the next update."""
        self._is_stale = self._window_is_open
        if self._window_is_open or self._has_handed_over:
            return
        self._adopt_new_groups()
        self.counts["step"], self.counts["manual"] = self.updates.count, self.manual_ticks
        self.driver.follow(self.counts)
        while self.watch is not None and self.watch.readings:
            self.driver.rate.check(self.watch.readings.pop(0))
        self.driver.write()

    def _adopt_new_groups(self) -> None:
        if self.driver.rates.count != self._groups_seen:
            self._groups_seen = self.driver.rates.count
            module: Any = self.trainer.lightning_module
            ramped = module.backbone.parameters() if callbacks_of(self.trainer, BackboneFinetuning) else []
            self.driver.rates.adopt_new_groups(set(map(id, ramped)))
            if self.driver.rates.own_bases()[-1] == 0 == self.driver.rates.read(RATE)[0]:
                rank_zero_warn("A group was added with rate 0 while the schedule was at 0. Give it an `lr` of its own.")

    def _take(self, reading: float | None) -> None:
        assert self.watch is not None
        by_hand = self.driver.settings.timing.interval == "manual" and self.driver.settings.plateau is None
        if reading is not None and self.driver.plan.rate.warm and not by_hand:
            self.watch.readings.append(reading)
            self._advance()

    def read_epoch_metric(self) -> None:
        """Take the value of the epoch that has ended, now that the module has logged it."""
        if self.watch is not None and self.watch.is_due:
            self._take(self.watch.after_epoch(self.trainer, was_replayed=self.watch.due_at <= self._first_batch))

    def _catch_up(self) -> None:
        """Take in what happened between batches, and the end of an epoch whose hook a resume has skipped."""
        self.read_epoch_metric()
        if self.trainer.current_epoch > self.counts["epoch"]:
            self.counts["epoch"], self._window_is_open = self.trainer.current_epoch, False
            self._advance()

    def before_batch(self, batch_idx: int) -> None:
        """Write what is still unwritten, and take in new groups."""
        if batch_idx == 0:  # a resume may skip the epoch's own hook
            self._catch_up()
        if self._is_stale or self.driver.rates.count != self._groups_seen:
            self._advance()

    def before_epoch(self) -> None:
        """Read the last epoch's metric, and notice a loader of another length."""
        self._catch_up()
        planned, actual = self.driver.plan.run.batches_per_epoch, batches_per_epoch(self.trainer)
        if planned != actual and not self._has_warned_of_length and not self._has_handed_over:
            self._has_warned_of_length = True
            rank_zero_warn(
                f"The schedule was planned for {planned} batches an epoch, but the reloaded loader has {actual}, so it"
                " will not end with the run. Pass `total=`, or set `max_steps`."
            )

    def after_batch(self) -> None:
        """Tick."""
        self._window_is_open = self._read_clocks()
        self._advance()

    def after_validation(self) -> None:
        """Read a validation metric."""
        if self.watch is not None:
            self._take(self.watch.after_validation(self.trainer))

    def after_epoch(self) -> None:
        """Tick, unless `max_steps` or a stop cut the epoch short."""
        trainer = self.trainer
        if trainer.is_last_batch or batches_done_in_epoch(trainer) >= trainer.num_training_batches:
            self.counts["epoch"], self._window_is_open = trainer.current_epoch + 1, False
            if self.watch is not None:
                self.watch.note_epoch_end(trainer)
            self._advance()

    def step(self) -> None:
        """One tick of the manual clock."""
        self.manual_ticks += 1
        if self.watch is not None and self.driver.settings.plateau is None:
            self.watch.readings += [value for value in [self.watch.read(self.trainer)] if value is not None]
        self._advance()

    def state(self) -> dict[str, Any]:
        """Plain data. The updates are the counter's, because a checkpoint may be saved ahead of our batch-end hook."""
        clocks = {"counts": dict(self.counts), "updates": self.updates.count, "manual_ticks": self.manual_ticks}
        watch = self.watch and asdict(self.watch)
        return {"version": STATE_VERSION, **clocks, "watch": watch, **driver_state(self.driver)}
