"""A rate schedule in one fit, beside the other callbacks that it lives with."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from torch.optim import Optimizer
from typing_extensions import override

from lightning_lrsched._core import version_1
from lightning_lrsched._core.cooldown import Cooldown, Request, measure_cooldown
from lightning_lrsched._core.driver import Driver
from lightning_lrsched._core.rates import MOMENTUM, RATE
from lightning_lrsched._core.reach import ALL, Reach
from lightning_lrsched._core.settings import Settings
from lightning_lrsched._fit import agreement, report
from lightning_lrsched._fit.best import BestCheck
from lightning_lrsched._fit.cruise import Cruise
from lightning_lrsched._fit.fit import Fit
from lightning_lrsched._fit.metric import MetricWatch
from lightning_lrsched._fit.post import Post
from lightning_lrsched._fit.rate_checks import RateChecks
from lightning_lrsched._fit.state import STATE_VERSION, Remains, upgrade_version_2
from lightning_lrsched._lightning.engines import optimizers_of
from lightning_lrsched._lightning.flavour import BaseFinetuning, StochasticWeightAveraging, Trainer
from lightning_lrsched._lightning.odometer import Counter
from lightning_lrsched._lightning.run_length import batches_done, epoch_so_far, measure_run
from lightning_lrsched._lightning.stops import can_postpone_stop
from lightning_lrsched._lightning.trainer import callbacks_of
from lightning_lrsched._reporting.preview import PerBatch
from lightning_lrsched.schedules.clocks import BATCH, CLOCKS, GLOBAL_STEP, MANUAL, STEP, Clock
from lightning_lrsched.schedules.durations import parse_duration
from lightning_lrsched.schedules.run import Run

DEFAULT_MONITOR = "val_loss"
_WORTH_A_COOLDOWN = 0.2  # of the peak rate


class RateFit(Fit):
    """It has a post at each of its optimizers. They share the position, so the optimizers keep their ratio.

    Args:
        configured_lrs: The largest base of each optimizer as the module built it, before a checkpoint was loaded.
    """

    checks: RateChecks
    _best: BestCheck | None = None
    _restart_hint = " Pass `restart=True` to start the new curve from its beginning."

    def __init__(
        self,
        trainer: Trainer,
        settings: Settings,
        reach: Reach,
        monitor: str,
        count_tokens: Counter,
        saved: Mapping[str, Any] | None,
        configured_lrs: Mapping[int, float],
    ) -> None:
        self._configured_lrs = configured_lrs
        self._settings, self.reach, self._monitor = settings, reach, monitor
        self._handover = min((swa.swa_start for swa in callbacks_of(trainer, StochasticWeightAveraging)), default=None)
        self.posts: list[Post] = []
        self._optimizers_at_start = len(trainer.optimizers)
        self._request: Request | None = None
        self._call: agreement.SignedCall | None = None
        self._may_stop, self._highest = settings.stop_at_total, 0.0
        if saved and saved["version"] == 1:
            saved = version_1.upgrade(saved, measure_run(trainer))
        indices = list(reach.resolve(optimizers_of(trainer)))
        if saved and saved["version"] < 3:
            saved = upgrade_version_2(saved, indices[0])
        super().__init__(trainer, indices, count_tokens, saved)
        is_alone = len(self.posts) == 1 and not self._may_drift and self._handover is None
        self._may_cruise = is_alone and Cruise.suits(self.driver)

    @override
    def _start(self, run: Run, saved: Mapping[str, Any] | None) -> None:
        trainer, counts = self.trainer, self.position.counts
        self.checks = RateChecks(trainer, counts)
        self._start_posts(run, saved)
        self.plans = [post.driver.plan for post in self.posts]
        self._measure_what_the_plan_needs()
        if self.cooldown is not None:
            self._may_stop = True
            if "curve" in self._changes:
                self.checks.tell_of_an_unused_curve()
            self.position.consumption.measure(CLOCKS[self.cooldown.clock], at_once=False)
        self.checks.at_start([post.driver for post in self.posts])
        for post in self.posts:
            post.driver.follow(counts)
        self.watch = self._start_watch(saved)
        self._best = self._start_best(saved)
        if trainer.world_size > 1:
            for post in self.posts:
                agreement.require_one_driver(trainer, post.driver, self.watch is not None)
        self._request = Request(*saved["request"]) if saved and saved["request"] else None
        # A finetuning callback takes its rates from the optimizer's, and must not find the 0 of a warmup there.
        self._is_stale = bool(callbacks_of(trainer, BaseFinetuning)) and self._first_batch == 0
        if not self._is_stale and self.is_in_charge:
            self._write()

    def _start_posts(self, run: Run, saved: Mapping[str, Any] | None) -> None:
        stored = {record["index"]: record for record in (saved, *saved["others"])} if saved else {}
        for index in self._optimizers:
            given = self.reach.groups, self._settings, self.checks, self.patches
            self.posts.append(Post(self.trainer, index, *given))
            self.posts[-1].take_over(stored.get(index))
        largest = [post.rates.largest_given for post in self.posts]
        keeps_shares = stored.keys() == self._optimizers.keys() and all(
            self.trainer.ckpt_path or not record["lr_is_in_force"] for record in stored.values()
        )
        for post, rate in zip(self.posts, largest, strict=True):
            record = stored.get(post.index)
            post.share = record["share"] if record and keeps_shares else rate / max(largest) if max(largest) else 1.0
            if record and self.trainer.ckpt_path and self.is_in_charge and (found := post.rates.foreign_write()):
                self.checks.tell_of_a_foreign_write(found)
            if record and self.trainer.ckpt_path and post.index in self._configured_lrs:
                post.check_configured_lr(self._configured_lrs[post.index], record)
            record = record or (saved and post.state_of_a_latecomer(saved))
            self._changes = post.start(run, self.position.counts, record) | self._changes

    def _start_watch(self, saved: Mapping[str, Any] | None) -> MetricWatch | None:
        if not self.driver.needs_metric:
            return None
        named = self.driver.wrapped.monitors if self.driver.wrapped else set()
        if self._monitor != DEFAULT_MONITOR or self._settings.plateau or not named:
            named.add(self._monitor)
        if len(named) > 1:
            raise ValueError(f"The schedule can watch one metric, but was given {sorted(named)}. Name only one.")
        stored, (key,) = saved and saved["watch"], named
        return MetricWatch(**stored) if stored and stored["key"] == key else MetricWatch(key)

    def _start_best(self, saved: Mapping[str, Any] | None) -> BestCheck | None:
        plateau = self._settings.plateau
        if plateau is None or not plateau.restore_best:
            return None
        state = self.driver.rate.plateau
        held_at = saved.get("best_at") if saved and state.best is not None else None
        return BestCheck(self.trainer, plateau, self.checks, held_at)

    @property
    def driver(self) -> Driver:
        """That of the first optimizer."""
        return self.posts[0].driver

    @property
    def cooldown(self) -> Cooldown | None:
        """The one that has begun."""
        return self.driver.rate.cooldown

    @property
    @override
    def is_in_charge(self) -> bool:  # type: ignore[override]
        return self._handover is None or self.trainer.current_epoch < self._handover

    @property
    @override
    def _has_a_curve(self) -> bool:
        return self.driver.wrapped.follows_the_clock if self.driver.wrapped else super()._has_a_curve

    @property
    @override
    def _value_to_compare(self) -> float:
        return self.driver.rate.highest

    @override
    def _move(self) -> None:
        counts = self.position.read()
        for post in self.posts:
            post.follow(counts)
        while self.watch is not None and self.watch.readings:
            reading = self.watch.readings.pop(0)
            for post in self.posts:
                post.driver.rate.check(reading)
        self._write()
        if self._may_stop and self._has_finished:
            self.trainer.should_stop = True

    def _write(self) -> None:
        if self._request is not None and not self.position.window_is_open and self.position.is_up_to_date:
            self._begin_cooldown(self._request)
        self._highest = 0.0
        for post in self.posts:
            post.driver.write()
            self._highest = self._highest or post.driver.rate.highest
        if self._highest:
            self.checks.last_live_update = self.position.counts["step"] + 1

    @override
    def write_again(self) -> None:
        for post in self.posts if self.is_in_charge else ():
            post.check_the_groups()
            post.driver.rates.align_default()
            post.driver.write()

    def cool_down(self, request: Request) -> None:
        """It begins now, or else once the update that is under way has been taken in."""
        self.cruise = None
        if not self.is_in_charge:
            self.checks.tell_of_the_handover()
        elif self.cooldown and parse_duration(self.cooldown.duration) == parse_duration(request.duration):
            self._request = None
            for post in self.posts:  # a hook or a requeued job asks again
                assert post.driver.rate.cooldown is not None
                post.driver.rate.cooldown.stop = request.stop
        else:
            clock, _ = self._measure_cooldown(request)
            self._call = agreement.sign_for_a_cooldown(self.trainer, request.duration)
            self.position.consumption.measure(clock, at_once=batches_done(self.trainer) > self._first_batch)
            self._request = request
            if not self._is_stale and self.position.is_up_to_date:
                self._move()

    def _measure_cooldown(self, request: Request) -> tuple[Clock, int]:
        run = self.plan.expected
        epoch_batches, is_a_guess = (
            (run.batches_per_epoch, False) if run.batches_per_epoch else epoch_so_far(self.trainer)
        )
        clock, ticks = measure_cooldown(request.duration, self.plan.rate, run, epoch_batches)
        if is_a_guess and (clock, ticks) != measure_cooldown(request.duration, self.plan.rate, run, 2 * epoch_batches):
            self.checks.tell_of_a_guessed_epoch(epoch_batches)
        return clock, ticks

    def _begin_cooldown(self, request: Request) -> None:
        self._request, self._may_stop, counts = None, True, self.position.counts
        clock, ticks = self._measure_cooldown(request)
        self.position.consumption.measure(clock, at_once=False)
        ends = self._ends_of_the_run() if self._settings.cool_down_before_stop else {}
        deadlines = {name: [counts[name], end] for name, end in ends.items() if end > counts[name]}
        if (own := deadlines.pop(clock.name, None)) is not None:
            ticks = min(ticks, own[1] - own[0])
        for post in self.posts:
            cooldown = Cooldown(*request, clock.name, counts[clock.name], ticks, deadlines=deadlines)
            post.driver.rate.cool_down(cooldown, post.driver.plan.rate)
        report.announce_cooldown(self.posts, self.reach)
        self.checks.at_cooldown(self.driver)

    @property
    def _has_finished(self) -> bool:
        """Whether the schedule is to stop the Trainer."""
        if self._request is not None:
            return False
        if (cooldown := self.cooldown) is not None:
            return cooldown.stop and cooldown.progress == 1
        return self._settings.stop_at_total and self.plan.rate.is_used_up(self.position.counts)

    @property
    def ends_the_run(self) -> bool:
        """Whether the schedule itself stops the Trainer, so that no other schedule may postpone the stop."""
        return self._has_finished and not (self.cooldown and self._settings.cool_down_before_stop)

    def cooldown_before_a_stop(self) -> Request | None:
        """Return the cooldown that has to begin or go on if the run is stopped now."""
        duration, updates = self._settings.cool_down_before_stop, self.position.updates.count
        if duration is None or not self.is_in_charge or not updates:
            return None
        if self._request is not None:
            return self._request._replace(stop=True)
        if self.cooldown is not None:
            return Request(self.cooldown.duration, stop=True) if self.cooldown.progress < 1 else None
        has_room = all(self.position.counts[name] < end for name, end in self._ends_of_the_run().items())
        if not (has_room and self._is_above_its_end()):
            return None
        length = parse_duration(duration)
        return Request(f"{math.ceil(length.amount * updates)} steps" if length.unit == "share" else duration, stop=True)

    def _ends_of_the_run(self) -> dict[str, int]:
        """Return the count at which the run ends, for each clock on which that is known."""
        ends = {clock.name: clock.length(self.plan.expected) for clock in (STEP, BATCH, GLOBAL_STEP)}
        clock, total = self.plan.rate.extent
        if self._settings.stop_at_total and total is not None:
            end = self.plan.origin[clock.name] + (self.plan.rate.real_total or 0 if self.plan.rate.pace else total)
            ends[clock.name] = min(end, ends.get(clock.name) or end)
        return {name: end for name, end in ends.items() if end is not None}

    def _is_above_its_end(self, by: float = 0.0) -> bool:
        """Return whether the rate is above a cooldown's end by more than this share of the peak."""
        rate = self.driver.rate
        return rate.highest > rate.cooldown_end_lr(self.plan.rate) * (1 + 1e-9) + by * rate.peak

    def before_training(self) -> None:
        """A run that has finished its schedule does not go on."""
        if self._has_finished:
            self.trainer.should_stop = True
            self.checks.tell_of_a_finished_run(self.driver)

    @override
    def _take_optimizer(self, index: int) -> None:
        next(post for post in self.posts if post.index == index).take_new_optimizer(self.position.counts)
        self._write()

    @override
    def _groups_have_changed(self) -> bool:
        have_changed = False
        for post in self.posts:
            have_changed |= post.rates.have_changed()
        return have_changed

    @override
    def _refit(self, run: Run) -> None:
        with self.checks.silent(self.cooldown is not None):  # the plan no longer decides the rate
            super()._refit(run)

    def _take(self, reading: float | None) -> None:
        assert self.watch is not None
        if reading is not None and self.plan.rate.warm and not self._checks_by_hand:
            if self._best is not None and self.is_in_charge and self.cooldown is None:
                self._best.check(self.driver.rate.plateau, [*self.watch.readings, reading], self.driver.rate.highest)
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

    @override
    def before_epoch(self) -> None:
        self._read_epoch_metric()
        super().before_epoch()
        if self._may_stop and not self.is_in_charge:
            self.checks.tell_of_the_handover()
        if self.reach.optimizer_idx == ALL and len(self.trainer.optimizers) > self._optimizers_at_start:
            self.checks.tell_of_a_late_optimizer(self._optimizers_at_start)

    @override
    def after_batch(self, batch: Any) -> None:
        super().after_batch(batch)
        if self._call is not None and agreement.has_checked(self.trainer, self._call):
            self._call = None
        if not self._highest and self.is_in_charge:
            self.checks.at_rate_zero(self.driver, self.position.counts)
        elif self._may_cruise and self._is_calm:
            self.cruise = Cruise(self.trainer, self.position, self.driver, self.checks)

    @property
    def _is_calm(self) -> bool:
        """Whether the next batch can be expected to need nothing but the curve."""
        if self._request or self._call or self.cooldown or self._is_stale or self._is_epoch_start:
            return False
        (post,), optimizers = self.posts, self._engine.optimizers
        is_as_known = optimizers[post.index :][:1] == [post.rates.whole] and self._loop.max_steps == self._max_steps
        is_usual = self.position.is_usual and self.trainer.accumulate_grad_batches == 1
        return is_as_known and is_usual and post.driver.rate.plateau.scale == 1 and post.rates.are_untouched()

    def after_validation(self) -> None:
        """Read a validation metric."""
        self.cruise = None
        if self.watch is not None:
            self._take(self.watch.after_validation(self.trainer))

    @override
    def _note_epoch_end(self) -> None:
        if self.watch is not None:
            self.watch.note_epoch_end(self.trainer)

    @override
    def after_training(self) -> None:
        self._read_epoch_metric()
        if self.is_in_charge:
            self.checks.at_end(self.driver, self.position.read())
            is_plain_stop = self.trainer.should_stop and not (self.cooldown or self._settings.cool_down_before_stop)
            if (
                is_plain_stop
                and not self.ends_the_run
                and self._is_above_its_end(_WORTH_A_COOLDOWN)
                and can_postpone_stop(self.trainer)
            ):
                report.suggest_a_cooldown(self.posts, self.reach)
            if self.watch is not None and batches_done(self.trainer) > self._first_batch and not self.cooldown:
                self.checks.of_the_metric(self.watch)

    @override
    def step(self) -> None:
        if self.watch is not None and self._checks_by_hand and (value := self.watch.read(self.trainer)) is not None:
            self.watch.readings.append(value)
        super().step()

    @override
    def announce(self, first_batch: PerBatch) -> None:
        self.checks.of_absolute_rates(self.driver)
        report.announce(self.trainer, self.posts, self.reach, first_batch)

    @override
    def values_in_use(self, optimizer: Optimizer | None) -> dict[str, float]:
        values = report.counts_in_use(
            self.plan, self.position.counts, self.reach.prefix(report.STEM, self.posts[0].index)
        )
        for post in self.posts:
            if optimizer is None or post.rates.whole is optimizer:
                values |= report.values_in_use(post.driver, self.reach.prefix(report.STEM, post.index))
        return values

    @override
    def close(self) -> None:
        super().close()
        if self._best is not None:
            self._best.close()
        for post in self.posts:
            post.release()

    def present(self) -> Remains:
        """The values of each group, and the wrapped schedulers."""
        rates, momenta = ([each for post in self.posts for each in post.rates.read(knob)] for knob in (RATE, MOMENTUM))
        wrapped = [post.driver.wrapped for post in self.posts if post.driver.wrapped]
        return Remains(None, rates, momenta, [scheduler for each in wrapped for scheduler in each.schedulers])

    @override
    def remains(self) -> Remains:
        return self.present()._replace(state=self.state())

    @override
    def state(self) -> dict[str, Any]:
        first, *others = (post.state() | {"configured_lr": self._configured_lrs.get(post.index)} for post in self.posts)
        own = {"watch": self.watch and asdict(self.watch), "request": self._request and list(self._request)}
        best = {} if self._best is None else {"best_at": self._best.held_at}
        return {"version": STATE_VERSION, **best, **super().state(), **own, **first, "others": others}
