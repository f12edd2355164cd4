"""Telling the user, once for each cause, of a run whose rate is not what they can have meant."""

import warnings

from torch.optim.lr_scheduler import MultiStepLR, StepLR

from lightning_lrsched._core import futile
from lightning_lrsched._core.driver import Driver
from lightning_lrsched._core.rates import ForeignWrite
from lightning_lrsched._core.timeline import Counts, Timeline
from lightning_lrsched._fit.metric import MetricWatch
from lightning_lrsched._lightning.flavour import StochasticWeightAveraging, Trainer, is_overridden, rank_zero_warn
from lightning_lrsched._lightning.run_length import max_epochs_is_stand_in, ran_out_of_time
from lightning_lrsched._lightning.trainer import callbacks_of, is_dry_run
from lightning_lrsched._lightning.updates import has_scaler
from lightning_lrsched.schedules.clocks import EPOCH, MANUAL, STEP
from lightning_lrsched.schedules.doubts import doubt_about

_MUCH = 0.25  # of a run, spent at rate 0 or missing from its curve
_NEARLY_DONE = 0.95  # of a curve: a cosine has under 1% of its peak left here
_SKIPPED_BY_A_SCALER = 20  # it halves its scale from 2**16 at the start of a healthy run
_PATIENCE = 100, 5000  # the fewest and most batches that a clock may take over its first tick, or else two epochs


class Checks:
    """The warnings of one fit. Faults that one cause brings about together share a key, and so a warning."""

    def __init__(self, trainer: Trainer, counts: Counts) -> None:
        self._trainer, self._told = trainer, set[str]()
        self._is_a_dry_run = is_dry_run(trainer)
        self._first_batch = counts["batch"]
        self.last_live_update = counts["step"]

    def tell(self, cause: str, text: str) -> None:
        """Warn, unless this cause has been told."""
        if cause not in self._told and not self._is_a_dry_run:
            self._told.add(cause)
            rank_zero_warn(text)

    def tell_of_a_foreign_write(self, found: ForeignWrite) -> None:
        """Warn of the first one."""
        if "foreign" not in self._told:
            self._told.add("foreign")
            warnings.warn(  # on any rank, since only that one may have been written to
                f"{found} That value holds until the schedule next writes its own. Remove the other writer, or give its"
                " rule to `LRScheduleCallback` as `schedule=` or `lr_scheduler=`.",
                stacklevel=1,
            )

    def tell_of_an_optimizer_that_is_not_stepped(self, index: int) -> None:
        """Warn of one that was put into the Trainer's list in place."""
        self.tell(
            "in place",
            f"`trainer.optimizers[{index}]` was replaced in place. Lightning goes on stepping the old optimizer, so the"
            " schedule stays with that one. Assign the whole list, as in `trainer.optimizers = [optimizer]`.",
        )

    def tell_of_lost_rates(self, scheduler: str, peak: float) -> None:
        """Warn of a replaced scheduler that has overwritten the optimizer's rates where we could not see it."""
        self.tell(
            "lost",
            f"The replaced {scheduler} has not kept the rates that its optimizer was built with, so the schedule takes"
            f" its peak from that scheduler: {peak:.3g}. Pass `lr=` to choose the peak.",
        )

    def at_start(self, driver: Driver) -> None:
        """Raise if the plan does not fit, and warn of all that can be foreseen."""
        plan, settings, wrapped = driver.plan, driver.settings, driver.wrapped
        if not self._is_a_dry_run:
            for timeline in plan.timelines.values():
                timeline.check()
        if plan.uses_run_length and max_epochs_is_stand_in(self._trainer):
            self.tell(
                "stand-in",
                "The schedule is stretched over 1000 epochs, Lightning's stand-in for an unset `max_epochs`."
                " Set `max_epochs` or `max_steps` on the Trainer, or `total=` on the callback.",
            )
        for timeline in plan.timelines.values():
            base = driver.rates.largest_base if timeline is plan.rate else None
            if doubt := doubt_about(timeline.schedule, base):
                self.tell("function", doubt)
        if settings.lr is not None and wrapped and (peak := wrapped.own_peak) is not None:
            self.tell(
                "lr",
                f"`lr={settings.lr:g}` does not set the peak, because the scheduler has a `max_lr` of its own,"
                f" {peak:g}. Leave one of the two out.",
            )
        self.of_the_optimizer(driver)
        self._of_the_length(driver, plan.rate)

    def of_the_optimizer(self, driver: Driver) -> None:
        """Warn of an optimizer on which the schedule has no hold."""
        for cause, text in futile.of_the_optimizer(driver, driver.rates):
            self.tell(cause, text)

    def _of_the_length(self, driver: Driver, rate: Timeline) -> None:
        length, unit = rate.clock.length(driver.plan.expected), rate.clock.plural
        if length is None or not driver.moves:
            return
        length -= rate.origin[rate.clock.name]
        for cause, text in futile.of_the_frequency(driver, length):
            self.tell(cause, text)
        may_skip = rate.clock is STEP and is_overridden("optimizer_step", self._trainer.lightning_module)
        is_foreseeable = not (driver.wrapped or may_skip or callbacks_of(self._trainer, StochasticWeightAveraging))
        if rate.timing.total is not None and rate.real_total is not None and is_foreseeable:
            idle = length - rate.real_total
            if idle >= _MUCH * length and (idle > 1 or rate.clock.is_coarse) and rate.final_factor() == 0:
                self._tell_of_a_dead_end(driver, f"will spend the last {idle} of its {length} {unit}")

    def _tell_of_a_dead_end(self, driver: Driver, what: str) -> None:
        cure = "Leave `total` out, so that the curve spans the run" if driver.settings.timing.total else "Lengthen it"
        floor = "the scheduler a lowest rate" if driver.wrapped else "it an `end`"
        self.tell(
            "zero",
            f"The run {what} at rate 0, after the curve's end, and learns nothing there. {cure}, or give {floor}"
            " above 0. On a resume, `restart=True` starts it again.",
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
        may_join_later = rate.clock is not MANUAL and len(self._trainer.optimizers) > 1
        is_overdue = counts["batch"] - self._first_batch >= min(max(patience, _PATIENCE[0]), _PATIENCE[1])
        if not rate.warm and counts[rate.warmup.clock.name] == rate.origin[rate.warmup.clock.name]:
            if is_overdue and not may_join_later:
                self._tell_of_a_dead_clock(rate, counts)
        elif rate.has_end and rate.warm and rate.position >= (rate.total or 0):
            self._of_the_dead_updates(driver, counts)

    def _of_the_dead_updates(self, driver: Driver, counts: Counts) -> None:
        dead = counts["step"] - self.last_live_update
        if dead > 1 and dead >= _MUCH * counts["step"]:
            self._tell_of_a_dead_end(driver, f"has spent the last {dead} of its {counts['step']} updates")

    def _tell_of_a_dead_clock(self, timeline: Timeline, counts: Counts) -> None:
        cure = "Check that the optimizer is stepped, or choose another `interval` or a lower `frequency`"
        if timeline.clock is MANUAL:
            cure = "Under `interval='manual'` your code has to call the callback's `step()`"
        elif timeline.clock is EPOCH:
            cure = "It moves once an epoch: for a run this short, choose `interval='step'`"
        self.tell(
            "zero",
            f"The schedule's clock has not ticked in {counts['batch']} batches, so it is still at its first value"
            f"{'' if timeline.factor() else ', 0'}. {cure}.",
        )

    def at_end(self, driver: Driver, counts: Counts) -> None:
        """Warn of a plan that the run did not get through."""
        rate, trainer = driver.plan.rate, self._trainer
        if counts["batch"] == self._first_batch:
            return
        if ran_out_of_time(trainer):
            self._of_the_time_limit(driver, rate)
            return
        was_stopped = trainer.should_stop
        for timeline in driver.plan.timelines.values():
            moves = driver.moves if timeline is rate else timeline.moves
            is_stuck = moves and not timeline.ticks and not timeline.risen
            if is_stuck and (not was_stopped or (timeline.clock is MANUAL and not driver.rate.highest)):
                self._tell_of_a_dead_clock(timeline, counts)
        if rate.warm:
            self._of_the_dead_updates(driver, counts)
        if was_stopped or "zero" in self._told:
            return
        made = counts[rate.clock.name] - rate.origin[rate.clock.name]
        missing = (rate.real_total or 0) - made if rate.clock is STEP and rate.uses_run_length else 0
        if missing > (_SKIPPED_BY_A_SCALER if has_scaler(trainer) else 1) and missing >= _MUCH * (made + missing):
            self.tell(
                "short",
                f"The run ended after {made} of the {made + missing} planned updates, with its curve unfinished: the"
                " others were skipped. With `interval='batch'` the curve ends with the run all the same.",
            )
        elif not rate.warm and rate.timing.total is None and rate.real_total is None:
            self.tell("short", f"The run ended inside `warmup={rate.timing.warmup!r}`. Write a shorter one.")

    def _of_the_time_limit(self, driver: Driver, rate: Timeline) -> None:
        if rate.has_end and rate.total:
            is_cut = driver.moves and rate.position < _NEARLY_DONE * rate.total
        elif driver.wrapped is None:  # drops that are all still to come
            is_cut = rate.total is not None and rate.final_factor() < rate.factor() == rate.bounds()[1]
        else:
            has_drops = any(isinstance(each, (MultiStepLR, StepLR)) for each in driver.wrapped.schedulers)
            is_cut = has_drops and driver.wrapped.loan.output() == driver.rates.own_bases()
        if is_cut or not rate.warm:
            self.tell(
                "short",
                f"`max_time` has stopped the run before the schedule's end, at a rate of {driver.rate.highest:.3g}."
                " Resume it from a checkpoint, or choose `max_epochs`, `max_steps` or `total` to fit into the time.",
            )

    def of_the_metric(self, watch: MetricWatch) -> None:
        """Warn of a plateau rule that never got a value."""
        logged = sorted(self._trainer.callback_metrics)
        if watch.has_read or (self._trainer.should_stop and (watch.key in logged or not watch.has_validated)):
            return
        cause = f"it was not logged: the logged metrics are {logged}. Name one of them, or validate more often"
        if watch.key in logged:
            cause = "a training metric is checked once an epoch. Watch one from validation, with `val_check_interval`"
        self.tell("metric", f"The schedule never checked {watch.key!r}, so the rate could not drop on it; {cause}.")
