"""The warnings of a run whose rate is not what the user can have meant."""

from collections.abc import Sequence

from torch.optim.lr_scheduler import MultiStepLR, StepLR

from lightning_lrsched._core import futile
from lightning_lrsched._core.cooldown import Cooldown
from lightning_lrsched._core.driver import Driver
from lightning_lrsched._core.rates import ForeignWrite
from lightning_lrsched._core.timeline import Counts, Timeline
from lightning_lrsched._fit.checks import NEARLY_DONE, Checks
from lightning_lrsched._fit.metric import MetricWatch
from lightning_lrsched._lightning.engines import engine_of
from lightning_lrsched._lightning.flavour import StochasticWeightAveraging, Trainer, is_overridden
from lightning_lrsched._lightning.run_length import has_reached_a_limit, ran_out_of_time
from lightning_lrsched._lightning.trainer import callbacks_of
from lightning_lrsched.schedules.clocks import CLOCKS, MANUAL, STEP, Clock

_MUCH = 0.25  # of a run, spent at rate 0 or missing from its curve
_SKIPPED_BY_A_SCALER = 20  # it halves its scale from 2**16 at the start of a healthy run
_PATIENCE = 100, 5000  # the fewest and most batches that a clock may take over its first tick, or else two epochs


class RateChecks(Checks):
    """Those of one fit."""

    def __init__(self, trainer: Trainer, counts: Counts) -> None:
        super().__init__(trainer, counts)
        self.last_live_update = counts["step"]

    def tell_of_a_foreign_write(self, found: ForeignWrite) -> None:
        """Warn of the first one."""
        self._tell_of_a_writer(str(found), "give its rule to `LRScheduleCallback` as `schedule=` or `lr_scheduler=`")

    def tell_of_a_guessed_peak(self, scheduler: str, peak: float) -> None:
        """Warn of a replaced scheduler whose peak cannot be found."""
        self.tell(
            "peak",
            f"The replaced {scheduler} needs an argument in its `step`, so its peak rate is unknown. The schedule takes"
            f" {peak:.3g} for it. Pass `lr=` to choose the peak.",
        )

    def at_start(self, drivers: Sequence[Driver]) -> None:
        """Raise if the plan does not fit, and warn of all that can be foreseen."""
        driver = max(drivers, key=lambda each: each.rates.largest_base)
        plan, settings, wrapped = driver.plan, driver.settings, driver.wrapped
        self.of_the_plan(plan, driver.rates.largest_base)
        if settings.lr is not None and wrapped and (peak := wrapped.own_peak) is not None:
            self.tell(
                "lr",
                f"`lr={settings.lr:g}` does not set the peak, because the scheduler has a `max_lr` of its own,"
                f" {peak:g}. Leave one of the two out.",
            )
        has_decay = any(any(each.rates.base_decays()) for each in drivers)
        for each in drivers:
            self.of_the_optimizer(each, has_decay)
        for cause, text in futile.of_shares_that_look_like_values(driver, driver.rates):
            self.tell(cause, text)
        if wrapped and (what := wrapped.argument_in_epochs(plan)) is not None:
            self.tell(
                "interval",
                f"The scheduler's {what} seems to count epochs, but `LRScheduleCallback` steps it many times in an"
                " epoch. Pass `interval='epoch'`, or give the length in steps.",
            )
        if driver.rate.cooldown is None:
            self._of_the_length(driver, plan.rate)
        if len(drivers) > 1 and settings.timing.total is not None and plan.rate.extent == (STEP, plan.run.max_steps):
            self.tell(
                "short",
                f"`max_steps` counts the steps of all {len(drivers)} optimizers, and `total` those that they make"
                " together, so the run may end before its curve. Leave `total` out, or raise `max_steps`.",
            )

    def of_the_optimizer(self, driver: Driver, another_has_decay: bool = False) -> None:
        """Warn of an optimizer on which the schedule has no hold."""
        for cause, text in futile.of_the_optimizer(driver, driver.rates):
            if not (cause == "decay" and another_has_decay):
                self.tell(cause, text)

    def of_absolute_rates(self, driver: Driver) -> None:
        """Warn of an `end_lr` or `warmup_start_lr` above the peak. Call it once a range test has set that peak."""
        for cause, text in futile.of_absolute_rates(driver):
            self.tell(cause, text)

    def tell_of_a_changed_rate(self, built: float, base: float) -> None:
        """Warn of a resume whose module builds its optimizer at another rate than before."""
        self.tell(
            "base",
            f"The optimizer is now built with a rate of {built:.3g}, but the checkpoint's base rate of {base:.3g} wins"
            f" on a resume. To go on at the new rate, pass `lr={built:.3g}` to `LRScheduleCallback`.",
        )

    def _of_the_length(self, driver: Driver, rate: Timeline) -> None:
        if not driver.moves:
            return
        interval = rate.timing.clock if rate.clock.is_measured else rate.clock
        for cause, text in futile.of_the_frequency(driver, _length_on(interval, driver)):
            self.tell(cause, text)
        may_skip = rate.clock is STEP and is_overridden("optimizer_step", self._trainer.lightning_module)
        is_foreseeable = not (driver.wrapped or may_skip or callbacks_of(self._trainer, StochasticWeightAveraging))
        length = None if driver.settings.stop_at_total else _length_on(rate.clock, driver)
        if length is not None and rate.timing.total is not None and rate.real_total is not None and is_foreseeable:
            idle = length - rate.real_total
            if idle >= _MUCH * length and (idle > 1 or rate.clock.is_coarse) and rate.final_factor() == 0:
                last = rate.clock.in_words(idle) if rate.clock.is_measured else idle
                self._tell_of_a_dead_end(driver, f"will spend the last {last} of its {rate.clock.in_words(length)}")

    def _tell_of_a_dead_end(self, driver: Driver, what: str) -> None:
        if driver.rate.cooldown is not None:
            cure = "Let `cool_down` stop the run, which `min_epochs` and `min_steps` can prevent, or start it later"
            self.tell("zero", f"The run {what} at rate 0, after its cooldown, and learns nothing there. {cure}.")
            return
        cure = "Lengthen it"
        if driver.settings.stop_at_total:
            cure = "Lower `min_epochs` or `min_steps`, which hold back the stop"
        elif driver.settings.timing.total:
            cure = "Leave `total` out, so that the curve spans the run, pass `stop_at_total=True`"
        floor = "the scheduler a lowest rate" if driver.wrapped else "it an `end`"
        self.tell(
            "zero",
            f"The run {what} at rate 0, after the curve's end, and learns nothing there. {cure}, or give {floor}"
            " above 0. On a resume, `restart=True` starts it again.",
        )

    def at_cooldown(self, driver: Driver) -> None:
        """Warn of one that has nothing to cool, or that the run is too short for."""
        cooldown = driver.rate.cooldown
        assert cooldown is not None
        clock = CLOCKS[cooldown.clock]
        if not any(top for top, _ in cooldown.falls):
            self.tell(
                "zero",
                "`cool_down` has begun at rate 0, so nothing will be learnt. Call it after the warmup has begun and"
                " before the curve ends. To branch from a checkpoint, pass `ckpt_path` to `fit`.",
            )
        elif (length := clock.length(driver.plan.expected)) is not None and cooldown.start + cooldown.ticks > length:
            self._tell_of_a_cut_cooldown(f"will end {clock.in_words(max(length - cooldown.start, 0))} into", cooldown)

    def _tell_of_a_cut_cooldown(self, what: str, cooldown: Cooldown) -> None:
        self.tell(
            "cooldown",
            f"The run {what} its cooldown of {CLOCKS[cooldown.clock].in_words(cooldown.ticks)}, before the rate is"
            " down. Raise the Trainer's limit, or ask for a shorter cooldown. A resume goes on with it.",
        )

    def tell_of_a_guessed_epoch(self, batches: int) -> None:
        """Warn of a cooldown in epochs that begins inside the first epoch of a stream."""
        self.tell(
            "epoch",
            f"`cool_down` needs an epoch's length, and the loader has none, so it takes the {batches} batches so far."
            " Give the cooldown in steps, tokens or time.",
        )

    def tell_of_the_handover(self) -> None:
        """Warn of a cooldown or a stop that SWA has put an end to."""
        self.tell(
            "cooldown",
            "`StochasticWeightAveraging` has taken over the rate, so `cool_down` and `stop_at_total` have no effect"
            " from here on. Start it later, or leave them out.",
        )

    def tell_of_an_unused_curve(self) -> None:
        """Warn of a new curve behind a cooldown."""
        self.tell(
            "resume",
            "The schedule has another curve than before, but the run's cooldown still decides the rate. Pass"
            " `restart=True` to leave the cooldown and start the new curve.",
        )

    def tell_of_a_late_optimizer(self, count: int) -> None:
        """Warn of one that "all" has missed."""
        self.tell(
            "late",
            f"`optimizer_idx='all'` moves the {count} optimizer(s) that training started with, and not one that was"
            " added since. Return it from `configure_optimizers`.",
        )

    def tell_of_a_finished_run(self, driver: Driver) -> None:
        """Warn of a fit that stops before its first batch."""
        what = "its cooldown" if driver.rate.cooldown else "the schedule's `total`"
        self.tell(
            "finished",
            f"The run has already finished {what}, so it stops at once. To train on, resume an earlier checkpoint, or"
            " give the callback a new curve with `restart=True`.",
        )

    def of_new_groups(self, driver: Driver, count_before: int) -> None:
        """Warn of a group whose base cannot be what was meant."""
        bases = [base for base in driver.rates.own_bases()[:count_before] if base is not None]
        for base in driver.rates.own_bases()[count_before:]:
            if base == 0 == driver.rate.highest:
                self.tell("group", "A group was added with rate 0 while the schedule was at 0. Give it its own `lr`.")
            elif base is not None and base > max(bases) * (1 + 1e-6) and not driver.plan.rate.warm:
                self.tell(
                    "group",
                    f"A group that was added during the warmup keeps its ratio to the first group's present rate, and"
                    f" so will peak at {base:.3g}, above the others' {max(bases):.3g}. If you did not mean that, give"
                    " it a share of the first group's present `lr`, or no `lr` at all.",
                )

    def at_rate_zero(self, driver: Driver, counts: Counts) -> None:
        """Warn of a rate that is stuck at 0, while there is still a run to save."""
        rate, patience = driver.plan.rate, 2 * (driver.plan.expected.batches_per_epoch or _PATIENCE[1])
        may_join_later = rate.timing.clock is not MANUAL and len(self._trainer.optimizers) > 1
        is_overdue = counts["batch"] - self._first_batch >= min(max(patience, _PATIENCE[0]), _PATIENCE[1])
        if (cooldown := driver.rate.cooldown) is not None:
            if cooldown.progress == 1:
                self._of_the_dead_updates(driver, counts)
        elif not rate.warm and counts[rate.warmup.clock.name] == rate.origin[rate.warmup.clock.name]:
            if is_overdue and not may_join_later:
                self._tell_of_a_dead_clock(rate, counts)
        elif rate.warm and rate.is_over:
            self._of_the_dead_updates(driver, counts)

    def _of_the_dead_updates(self, driver: Driver, counts: Counts) -> None:
        dead = counts["step"] - self.last_live_update
        if dead > 1 and dead >= _MUCH * counts["step"]:
            self._tell_of_a_dead_end(driver, f"has spent the last {dead} of its {counts['step']} updates")

    def at_end(self, driver: Driver, counts: Counts) -> None:
        """Warn of a plan that the run did not get through."""
        rate, trainer = driver.plan.rate, self._trainer
        if counts["batch"] == self._first_batch:
            return
        if (cooldown := driver.rate.cooldown) is not None:
            is_limit = has_reached_a_limit(trainer) or not trainer.should_stop
            if is_limit and cooldown.progress < NEARLY_DONE:
                self._tell_of_a_cut_cooldown("has ended inside", cooldown)
            return
        if ran_out_of_time(trainer):
            self._of_the_time_limit(driver, rate)
            return
        was_stopped = trainer.should_stop
        for timeline in driver.plan.timelines.values():
            moves = driver.moves if timeline is rate else timeline.moves
            is_stuck = moves and not timeline.ticks and not timeline.risen
            if is_stuck and (not was_stopped or (timeline.timing.clock is MANUAL and not driver.rate.highest)):
                self._tell_of_a_dead_clock(timeline, counts)
        if rate.warm:
            self._of_the_dead_updates(driver, counts)
        if (was_stopped and not rate.is_over) or "zero" in self._told:
            return
        made = counts[rate.clock.name] - rate.origin[rate.clock.name]
        missing = (rate.real_total or 0) - made if rate.clock is STEP and rate.uses_run_length else 0
        missing = 0 if rate.measures - {rate.warmup.clock} or was_stopped else missing
        is_short = missing > 1 and missing >= _MUCH * (made + missing)
        if is_short and driver.plan.expected.batches_per_epoch is None and trainer.global_step < trainer.max_steps:
            self.tell(
                "short",
                f"`max_epochs={trainer.max_epochs}` has ended the run after {made} of the {made + missing} planned"
                " updates, with its curve unfinished. The loader has no length, so the curve was laid over `max_steps`."
                f" Set `max_steps={trainer.global_step}`, or raise `max_epochs`.",
            )
        elif is_short and (missing > _SKIPPED_BY_A_SCALER or not engine_of(trainer).has_scaler):
            self.tell(
                "short",
                f"The run ended after {made} of the {made + missing} planned updates, with its curve unfinished: the"
                " others were skipped. With `interval='batch'` the curve ends with the run all the same.",
            )
        elif driver.settings.stop_at_total and not was_stopped and trainer.global_step != trainer.max_steps:
            clock, total = rate.extent
            self.tell(
                "short",
                f"The data has ended after {clock.in_words(counts[clock.name] - rate.origin[clock.name])} of the"
                f" {clock.in_words(total or 0)} in `total`, at a rate of {driver.rate.highest:.3g}. Resume it with"
                " more epochs, or lower `total`.",
            )
        else:
            self._of_the_warmup(rate)

    def _of_the_time_limit(self, driver: Driver, rate: Timeline) -> None:
        if rate.has_end and rate.total:
            is_cut = driver.moves and rate.position < NEARLY_DONE * rate.total
        elif driver.wrapped is None:  # drops that are all still to come
            is_cut = rate.total is not None and rate.final_factor() < rate.factor() == rate.bounds()[1]
        else:
            has_drops = any(isinstance(each, (MultiStepLR, StepLR)) for each in driver.wrapped.schedulers)
            is_cut = has_drops and driver.wrapped.loan.output() == driver.rates.own_bases()
        if is_cut or not rate.warm:
            self._tell_of_the_time_limit(f"a rate of {driver.rate.highest:.3g}")

    def of_the_metric(self, watch: MetricWatch) -> None:
        """Warn of a plateau rule that never got a value."""
        logged = sorted(self._trainer.callback_metrics)
        if watch.has_read or (self._trainer.should_stop and (watch.key in logged or not watch.has_validated)):
            return
        cause = f"it was not logged: the logged metrics are {logged}. Name one of them, or validate more often"
        if watch.key in logged:
            cause = "a training metric is checked once an epoch. Watch one from validation, with `val_check_interval`"
        self.tell("metric", f"The schedule never checked {watch.key!r}, so the rate could not drop on it; {cause}.")


def _length_on(clock: Clock, driver: Driver) -> int | None:
    """The run's ticks from the curve's start."""
    length = clock.length(driver.plan.expected)
    return None if length is None else length - driver.plan.origin[clock.name]
