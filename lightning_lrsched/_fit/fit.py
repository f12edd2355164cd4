"""Keeping a driver in step with a Trainer, and with the other callbacks that it lives with."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from torch.optim import Optimizer

from lightning_lrsched._core import resume, version_1
from lightning_lrsched._core.rates import MOMENTUM, RATE, AsBuilt, Rates, leftovers
from lightning_lrsched._core.settings import Settings
from lightning_lrsched._fit import agreement
from lightning_lrsched._fit.changes import Resize, in_words_of_a_resume
from lightning_lrsched._fit.checks import Checks
from lightning_lrsched._fit.length import RunLength, is_resized
from lightning_lrsched._fit.metric import MetricWatch
from lightning_lrsched._fit.position import Position
from lightning_lrsched._fit.state import STATE_VERSION, Remains
from lightning_lrsched._lightning.flavour import BackboneFinetuning, BaseFinetuning, StochasticWeightAveraging, Trainer
from lightning_lrsched._lightning.run_length import batches_done, epoch_has_finished, measure_run
from lightning_lrsched._lightning.set_aside import configs_of, set_aside
from lightning_lrsched._lightning.trainer import callbacks_of
from lightning_lrsched._lightning.updates import lightning_steps
from lightning_lrsched._restore.patches import Patches
from lightning_lrsched.schedules.clocks import MANUAL
from lightning_lrsched.schedules.run import Run


class Fit:
    """One schedule in one `Trainer.fit`.

    Args:
        saved: The state to go on from: a checkpoint's, or that of this Trainer's last fit.
        as_built: What has been noted of the optimizers, for `replace_scheduler`.
    """

    def __init__(
        self,
        trainer: Trainer,
        settings: Settings,
        optimizer_idx: int,
        monitor: str,
        saved: Mapping[str, Any] | None,
        as_built: AsBuilt,
    ) -> None:
        self.trainer, self._settings, self._optimizer_idx = trainer, settings, optimizer_idx
        self._strategy, self.patches, self._as_built = trainer.strategy, Patches(), as_built
        self._first_batch, self._is_epoch_start = batches_done(trainer), True
        self._handover = min((swa.swa_start for swa in callbacks_of(trainer, StochasticWeightAveraging)), default=None)
        rates = Rates.of(trainer.optimizers, optimizer_idx)
        if saved and saved["version"] == 1:
            saved = version_1.upgrade(saved, measure_run(trainer))
        self.position = Position(trainer, rates.optimizer, saved)
        self._checks = Checks(trainer, self.position.counts)
        try:
            self._become_the_only_writer(rates, is_restored=trainer.ckpt_path is not None, has_bases=bool(saved))
            self._start_driver(rates, saved)
            self.watch = self._start_watch(monitor, saved)
            if trainer.world_size > 1:
                agreement.require_one_plan(trainer, self.driver, self.watch is not None)
        except BaseException:
            self.position.updates.close()
            self.patches.close()
            leftovers.release(rates)
            raise
        self._may_drift = trainer.world_size > 1 and agreement.may_drift_apart(self.driver)
        self._follows_epochs = any(timeline.clock.is_coarse for timeline in self.driver.plan.timelines.values())
        self._groups_seen = rates.count
        # A finetuning callback takes its rates from the optimizer's, and must not find the 0 of a warmup there.
        self._is_stale = bool(callbacks_of(trainer, BaseFinetuning)) and self._first_batch == 0
        if not self._is_stale and not self._has_handed_over:
            self._write()

    def _become_the_only_writer(self, rates: Rates, is_restored: bool = False, has_bases: bool = False) -> None:
        configs = configs_of(self.trainer, rates.optimizer)
        if not configs:
            return
        name = type(configs[0].scheduler).__name__
        if not self._settings.replace_scheduler:
            raise ValueError(
                f"Both `LRScheduleCallback` and the {name} from `configure_optimizers` would write the rate."
                " Return only the optimizer there, or pass `replace_scheduler=True` to set that scheduler aside. It can"
                " also go in `lr_scheduler=`."
            )
        schedulers = [config.scheduler for config in configs]
        if not (is_restored and rates.is_scheduled):
            self._as_built.put_back_momentum(rates, schedulers)
        is_known = (is_restored and has_bases) or self._as_built.put_back_rates(rates, schedulers, is_restored)
        if not is_known and self._settings.lr is None:
            self._checks.tell_of_lost_rates(name, max(rates.read(RATE)))
        # SWA takes the scheduler's place later, and complains of any interval but the epoch.
        by_epoch = self._settings.timing.clock.is_coarse or self._handover is not None
        for config in configs:
            set_aside(self.patches, self.trainer, config, "epoch" if by_epoch else "step")

    def _start_driver(self, rates: Rates, saved: Mapping[str, Any] | None) -> None:
        counts, is_restored = self.position.counts, self.trainer.ckpt_path is not None
        self._length = RunLength(self.trainer, *(saved["epoch_length"] if saved else ()))
        if saved and is_restored and not self._has_handed_over and (found := rates.foreign_write()):
            self._checks.tell_of_a_foreign_write(found)
        run = self._length.at_start(self.position.as_of_now())
        self._changes: dict[str, str] = {}
        if saved:
            self.driver, self._changes = resume.go_on(self._settings, rates, run, counts, saved, is_restored)
        else:
            self.driver = resume.start_afresh(self._settings, rates, run, counts, is_restored)
        self._checks.at_start(self.driver)
        self.driver.follow(counts)

    def _start_watch(self, monitor: str, saved: Mapping[str, Any] | None) -> MetricWatch | None:
        if not self.driver.needs_metric:
            return None
        stored = saved and saved["watch"]
        return MetricWatch(**stored) if stored and stored["key"] == monitor else MetricWatch(monitor)

    @property
    def _has_handed_over(self) -> bool:
        return self._handover is not None and self.trainer.current_epoch >= self._handover

    def _advance(self) -> None:
        """Take in all that has happened, and write the values for the next update."""
        self._is_stale = self.position.window_is_open
        if self._is_stale or self._has_handed_over:
            return
        driver = self.driver
        if found := driver.rates.foreign_write():
            self._checks.tell_of_a_foreign_write(found)
        if driver.rates.count != self._groups_seen:
            self._adopt_new_groups()
        driver.follow(self.position.read())
        while self.watch is not None and self.watch.readings:
            driver.rate.check(self.watch.readings.pop(0))
        self._write()

    def _write(self) -> None:
        self.driver.write()
        if self.driver.rate.highest:
            self._checks.last_live_update = self.position.counts["step"] + 1

    def _adopt_new_groups(self) -> None:
        module: Any = self.trainer.lightning_module
        ramped = module.backbone.parameters() if callbacks_of(self.trainer, BackboneFinetuning) else []
        self.driver.rates.adopt_new_groups(set(map(id, ramped)))
        self._checks.of_new_groups(self.driver, self._groups_seen)
        self._groups_seen = self.driver.rates.count

    def _is_in_our_place(self, optimizer: Optimizer) -> bool:
        optimizers = self._strategy.optimizers
        return len(optimizers) > self._optimizer_idx and optimizers[self._optimizer_idx] is optimizer

    @property
    def _is_missing_from_the_trainer(self) -> bool:
        return not any(optimizer is self.driver.rates.optimizer for optimizer in self._strategy.optimizers)

    def _follow_new_optimizer(self) -> None:
        if self._has_handed_over:
            return
        if lightning_steps(self.trainer, self.driver.rates.optimizer) and self._is_missing_from_the_trainer:
            self._checks.tell_of_an_optimizer_that_is_not_stepped(self._optimizer_idx)
            return
        rates = Rates.of(self.trainer.optimizers, self._optimizer_idx)
        self._become_the_only_writer(rates)
        self.driver = resume.hand_over(self.driver, rates)
        self.position.count_updates_of(self.driver.rates.optimizer)
        self._groups_seen = self.driver.rates.count
        self._checks.of_the_optimizer(self.driver)
        self.driver.follow(self.position.counts)
        self._write()

    def _refit(self, run: Run) -> None:
        """Fit the rest of the plan to `run`, and tell of that together with what a resume has changed."""
        plan, changes, self._changes = self.driver.plan, self._changes, {}
        old, was_resized = plan.expected, is_resized(plan, run)
        resize = Resize(old, plan.rate.real_total, is_refitted=plan.refit(run))
        self._is_stale = self._is_stale or resize.is_refitted
        texts = [in_words_of_a_resume(changes, resize.is_refitted, self.trainer)] if changes else []
        if (was_resized or changes) and (effect := resize.effect(self.driver, changes)):
            self._checks.tell("refit", " ".join([*texts, effect, f"The cause: {self._length.explain(old, run)}."]))
        elif texts:
            self._checks.tell("resume", texts[0])

    def _take(self, reading: float | None) -> None:
        assert self.watch is not None
        if reading is not None and self.driver.plan.rate.warm and not self._checks_by_hand:
            self.watch.readings.append(reading)
            self._advance()

    @property
    def _checks_by_hand(self) -> bool:
        """A wrapped plateau scheduler on the manual clock gets its metric at each `step()`."""
        return self._settings.timing.clock is MANUAL and self._settings.plateau is None

    def _read_epoch_metric(self) -> None:
        """Take the value of the epoch that has ended, now that the module has logged it."""
        if self.watch is not None and self.watch.is_due:
            self._take(self.watch.after_epoch(self.trainer, was_replayed=self.watch.due_at <= self._first_batch))

    def before_epoch(self) -> None:
        """Take in what happened between batches, and the end of an epoch whose hook a resume has skipped."""
        self._is_epoch_start = True
        self._read_epoch_metric()
        if self.trainer.current_epoch > self.position.counts["epoch"]:
            self.position.reach_epoch(self.trainer.current_epoch)
            self._advance()

    def before_batch(self) -> None:
        """Write what is still unwritten, and take in a new optimizer, new groups and another size of the run."""
        position = self.position
        if not self._is_in_our_place(position.updates.optimizer):
            self._follow_new_optimizer()
        if self._is_epoch_start:
            self.before_epoch()  # a resume may have skipped that hook
            self._is_epoch_start = False
            run = self._length.at_batch(position.as_of_now())
            if (self._changes or is_resized(self.driver.plan, run)) and not self._has_handed_over:
                self._refit(run)
        if self._follows_epochs and self._length.epoch_is_overdue(self.driver.plan.expected, position.counts):
            position.counts["epoch"] += 1
            self._is_stale = True
        if self.driver.rates.have_changed() or self._is_stale:
            self._advance()
        if self._may_drift:
            agreement.require_one_position(self.trainer, self.driver)

    def before_backward(self) -> None:
        """Take in an update that only shows now."""
        if self.position.updates.note_backward():
            self._advance()

    def before_update(self, optimizer: Optimizer) -> bool:
        """Count the attempt. Returns whether it is our optimizer's."""
        if optimizer is not self.position.updates.optimizer:
            if not self._is_in_our_place(optimizer):
                return False
            self._follow_new_optimizer()  # it was put in after our hook at the batch's start
        self.position.updates.note_attempt(optimizer)
        return True

    def after_batch(self) -> None:
        """Tick."""
        self.position.after_batch()
        self._advance()
        if not self.driver.rate.highest and not self._has_handed_over:
            self._checks.at_rate_zero(self.driver, self.position.counts)

    def after_validation(self) -> None:
        """Read a validation metric."""
        if self.watch is not None:
            self._take(self.watch.after_validation(self.trainer))

    def after_epoch(self) -> None:
        """Tick, unless `max_steps` or a stop cut the epoch short."""
        self._is_epoch_start = True
        if epoch_has_finished(self.trainer):
            self.position.after_batch()  # a batch that the module refused has no hook at its end
            self.position.reach_epoch(self.trainer.current_epoch + 1)
            if self.watch is not None:
                self.watch.note_epoch_end(self.trainer)
            self._advance()
            if not self._has_handed_over and (run := self._length.at_epoch_end(self.position.counts)):
                self._refit(run)
                self._advance()

    def after_training(self) -> None:
        """Read the last metric, and tell of what never came about."""
        self._read_epoch_metric()
        if not self._has_handed_over:
            self._checks.at_end(self.driver, self.position.read())
            if self.watch is not None and batches_done(self.trainer) > self._first_batch:
                self._checks.of_the_metric(self.watch)

    def step(self) -> None:
        """One tick of the manual clock."""
        self.position.manual_ticks += 1
        if self.watch is not None and self._checks_by_hand and (value := self.watch.read(self.trainer)) is not None:
            self.watch.readings.append(value)
        self._advance()

    def close(self) -> None:
        """Let go of the optimizer."""
        self.position.updates.close()
        self.patches.close()
        leftovers.release(self.driver.rates)

    def remains(self) -> Remains:
        """What outlasts the Trainer."""
        rates, wrapped = self.driver.rates, self.driver.wrapped
        return Remains(self.state(), rates.read(RATE), rates.read(MOMENTUM), wrapped.schedulers if wrapped else ())

    def state(self) -> dict[str, Any]:
        """Plain data."""
        own = {
            "watch": self.watch and asdict(self.watch),
            "epoch_length": [self._length.reported, self._length.observed],
        }
        return {"version": STATE_VERSION, **self.position.state(), **own, **resume.driver_state(self.driver)}
