"""During and after training, warn of a schedule that has not run as planned."""

from collections.abc import Mapping, Sequence

from torch.optim.lr_scheduler import MultiStepLR, StepLR

from lightning_lrsched._lightning.imports import StochasticWeightAveraging, Trainer, is_overridden
from lightning_lrsched._lightning.run_length import has_reached_limit, ran_out_of_time
from lightning_lrsched._lightning.trainer import adapter_for, find_callbacks
from lightning_lrsched._optim.base_lr import our_base_lrs
from lightning_lrsched._optim.groups import original_weight_decays
from lightning_lrsched._reporting import WarnOnce
from lightning_lrsched.lr_schedule.checks import (
    check_frequency,
    check_optimizer,
    check_plan,
    check_scheduler_arguments,
    check_shares,
)
from lightning_lrsched.lr_schedule.controller import Cooldown, LRController
from lightning_lrsched.lr_schedule.plan import Plan
from lightning_lrsched.lr_schedule.timeline import Timeline
from lightning_lrsched.schedules.clocks import CLOCKS, EPOCH, MANUAL, STEP, Clock, Counts, RunSize

_NEARLY_DONE = 0.95  # of a curve: a cosine has under 1% of its peak left here
_LARGE_SHARE = 0.25  # of a run, spent at rate 0 or missing from its curve
_USUAL_SCALER_SKIPS = 20  # a gradient scaler skips updates while it lowers its first scale of 2**16
_MIN_WAIT, _MAX_WAIT = 100, 5000  # batches: a clock gets two epochs for its first tick, within these limits


def warn_of_overwrite(warn: WarnOnce, what: str, advice: str) -> None:
    text = f"{what} That value holds until the schedule next writes its own. Remove the other writer, or {advice}."
    warn("overwrite", text, on_any_rank=True)  # only one rank may have been written to


def check_new_groups(warn: WarnOnce, controller: LRController, count_before: int) -> None:
    """Warn of a group whose base rate cannot be what was meant."""
    bases = [base for base in our_base_lrs(controller.optimizer)[:count_before] if base is not None]
    for base in our_base_lrs(controller.optimizer)[count_before:]:
        if base == 0 == controller.highest_lr:
            warn("group", "A group was added with rate 0 while the schedule was at 0. Give it its own `lr`.")
        elif base is not None and base > max(bases) * (1 + 1e-6) and not controller.plan.main.warmup_is_over:
            warn(
                "group",
                f"A group that was added during the warmup keeps its ratio to the first group's present rate, and"
                f" so will peak at {base:.3g}, above the others' {max(bases):.3g}. If you did not mean that, give"
                " it a share of the first group's present `lr`, or no `lr` at all.",
            )


def warn_of_cut_cooldown(warn: WarnOnce, when: str, cooldown: Cooldown) -> None:
    warn(
        "cooldown",
        f"The run {when} its cooldown of {CLOCKS[cooldown.clock].format(cooldown.ticks)}, before the rate is"
        " down. Raise the Trainer's limit, or ask for a shorter cooldown. A resume goes on with it.",
    )


def describe_resize(
    plan: Plan, old: RunSize, old_total: int | None, is_refitted: bool, has_curve: bool, changes: Mapping[str, str]
) -> str | None:
    """Describe how the run's new size affects a plan for the `old` size. Return None if it has no effect."""
    main, text = plan.main, "The rest of the schedule is fitted to the run"
    if main.clock.is_measured or main.end[0].is_measured:
        return f"{text}." if is_refitted else None
    before, now = ((main.clock.length(run) or 0) - main.origin[main.clock.name] for run in (old, plan.expected))
    total, unit = main.real_total, main.clock.plural
    is_shorter = old.epoch_size != plan.expected.epoch_size and 0 < now < before
    if is_shorter and is_refitted and main.ticks >= now:
        return f"The run has ended after {now} of the {before} planned {unit}, with its schedule unfinished."
    falls_short = (old_total or 0) <= before and now < (total or 0)
    if is_shorter and (falls_short if main.has_end else has_curve and not main.uses_epochs):
        return (
            f"The run has {now} {unit} and not {before}. The schedule has a length that is counted in {unit}, so it"
            " will not come as far as planned. A length in epochs, or a share, would follow the run."
        )
    if not is_refitted:
        return None
    text += "." if changes else ", and goes on from its present rate."
    if "total" in changes:
        return f"{text} Its total is {total} {unit}."
    return text if total == old_total else f"{text} Its total was {old_total} {unit}, is {total} {unit}."


def check_warmup_ended(warn: WarnOnce, timeline: Timeline) -> None:
    """Warn if the run has ended inside the warmup, which cannot be foreseen if the total has another unit."""
    was_checked_before = timeline.real_total is not None and not timeline.measured_clocks
    if not timeline.warmup_is_over and (timeline.is_over or (timeline.timing.total is None and not was_checked_before)):
        warn("short", f"The run ended inside `warmup={timeline.timing.warmup!r}`. Write a shorter one.")


def is_far_from_end(timeline: Timeline) -> bool:
    return timeline.has_end and timeline.position < _NEARLY_DONE * (timeline.total or 0)


def warn_of_time_limit(warn: WarnOnce, value: str) -> None:
    warn(
        "short",
        f"`max_time` has stopped the run before the schedule's end, at {value}. Resume it from a checkpoint, or"
        " choose `max_epochs`, `max_steps` or `total` to fit into the time. With none of them, the schedule ends"
        " when the time does.",
    )


def warn_of_stuck_clock(warn: WarnOnce, timeline: Timeline, counts: Counts) -> None:
    advice = "Check that the optimizer is stepped, or choose another `interval` or a lower `frequency`"
    if timeline.clock.is_measured and not counts[timeline.clock.name] and counts["step"]:
        advice = "Check that the batches hold tokens, and what `count_tokens` returns"
    elif timeline.timing.clock is MANUAL:
        advice = "Under `interval='manual'` your code has to call the callback's `step()`"
    elif timeline.timing.clock is EPOCH:
        advice = "It moves once an epoch: for a run this short, choose `interval='step'`"
    warn(
        "zero",
        f"The schedule's clock has not ticked in {counts['batch']} batches, so it is still at its first value"
        f"{'' if timeline.factor() else ', 0'}. {advice}.",
    )


class LRDiagnostics:
    """Warns of a run that spends long at rate 0, or that ends before its curve does."""

    def __init__(self, trainer: Trainer, warn: WarnOnce, counts: Counts) -> None:
        self._trainer, self._warn, self._first_batch = trainer, warn, counts["batch"]
        self.last_update_above_zero = counts["step"]

    def check_start(self, controllers: Sequence[LRController]) -> None:
        """Raise if the plan does not fit, and warn of all that can be foreseen."""
        warn, controller = self._warn, max(controllers, key=lambda each: each.base_lr)
        plan = controller.plan
        check_plan(self._trainer, warn, plan, controller.base_lr)
        check_scheduler_arguments(warn, controller)
        has_decay = any(any(original_weight_decays(each.optimizer)) for each in controllers)
        for each in controllers:
            check_optimizer(warn, each, each.optimizer, has_decay)
        check_shares(warn, controller, controller.optimizer)
        if controller.cooldown is None and controller.moves_with_ticks:
            self._check_length(controller, plan.main)
        if len(controllers) > 1 and plan.main.timing.total is not None and plan.main.end == (STEP, plan.run.max_steps):
            warn(
                "short",
                f"`max_steps` counts the steps of all {len(controllers)} optimizers, and `total` those that they make"
                " together, so the run may end before its curve. Leave `total` out, or raise `max_steps`.",
            )

    def _check_length(self, controller: LRController, main: Timeline) -> None:
        interval = main.timing.clock if main.clock.is_measured else main.clock
        check_frequency(self._warn, controller, _ticks_to_run_end(interval, controller))
        may_skip = main.clock is STEP and is_overridden("optimizer_step", self._trainer.lightning_module)
        is_foreseeable = not (
            controller.external or may_skip or find_callbacks(self._trainer, StochasticWeightAveraging)
        )
        length = None if controller.settings.stop_at_total else _ticks_to_run_end(main.clock, controller)
        if length is not None and main.timing.total is not None and main.real_total is not None and is_foreseeable:
            idle = length - main.real_total
            if idle >= _LARGE_SHARE * length and (idle > 1 or main.clock is EPOCH) and main.final_factor() == 0:
                last = main.clock.format(idle) if main.clock.is_measured else idle
                self._warn_of_zero_lr(controller, f"will spend the last {last} of its {main.clock.format(length)}")

    def _warn_of_zero_lr(self, controller: LRController, what: str) -> None:
        if controller.cooldown is not None:
            advice = "Let `cool_down` stop the run, which `min_epochs` and `min_steps` can prevent, or start it later"
            self._warn("zero", f"The run {what} at rate 0, after its cooldown, and learns nothing there. {advice}.")
            return
        advice = "Lengthen it"
        if controller.settings.stop_at_total:
            advice = "Lower `min_epochs` or `min_steps`, which hold back the stop"
        elif controller.settings.timing.total:
            advice = "Leave `total` out, so that the curve spans the run, pass `stop_at_total=True`"
        floor = "the scheduler a lowest rate" if controller.external else "it an `end`"
        self._warn(
            "zero",
            f"The run {what} at rate 0, after the curve's end, and learns nothing there. {advice}, or give {floor}"
            " above 0. On a resume, `restart=True` starts it again.",
        )

    def check_zero_lr(self, controller: LRController, counts: Counts) -> None:
        """Warn of a rate that is stuck at 0, while there is still a run to save."""
        main, patience = controller.plan.main, 2 * (controller.plan.expected.batches_per_epoch or _MAX_WAIT)
        may_join_later = main.timing.clock is not MANUAL and len(self._trainer.optimizers) > 1
        is_overdue = counts["batch"] - self._first_batch >= min(max(patience, _MIN_WAIT), _MAX_WAIT)
        if (cooldown := controller.cooldown) is not None:
            if cooldown.progress == 1:
                self._check_updates_at_zero(controller, counts)
        elif not main.warmup_is_over and counts[main.warmup.clock.name] == main.origin[main.warmup.clock.name]:
            if is_overdue and not may_join_later:
                warn_of_stuck_clock(self._warn, main, counts)
        elif main.warmup_is_over and main.is_over:
            self._check_updates_at_zero(controller, counts)

    def _check_updates_at_zero(self, controller: LRController, counts: Counts) -> None:
        idle = counts["step"] - self.last_update_above_zero
        if idle > 1 and idle >= _LARGE_SHARE * counts["step"]:
            self._warn_of_zero_lr(controller, f"has spent the last {idle} of its {counts['step']} updates")

    def check_end(self, controller: LRController, counts: Counts) -> None:
        """Warn if the run has ended before its curve or its cooldown did."""
        main, trainer = controller.plan.main, self._trainer
        if counts["batch"] == self._first_batch:
            return
        if (cooldown := controller.cooldown) is not None:
            is_limit = has_reached_limit(trainer) or not trainer.should_stop
            if is_limit and cooldown.progress < _NEARLY_DONE:
                warn_of_cut_cooldown(self._warn, "has ended inside", cooldown)
            return
        if ran_out_of_time(trainer):
            self._check_time_limit(controller, main)
            return
        was_stopped = trainer.should_stop
        for timeline in controller.plan.timelines.values():
            moves = controller.moves_with_ticks if timeline is main else timeline.changes
            is_stuck = moves and not timeline.ticks and not timeline.warmup_position
            if is_stuck and (not was_stopped or (timeline.timing.clock is MANUAL and not controller.highest_lr)):
                warn_of_stuck_clock(self._warn, timeline, counts)
        if main.warmup_is_over:
            self._check_updates_at_zero(controller, counts)
        if (main.is_over or not was_stopped) and "zero" not in self._warn.causes:
            self._check_curve_finished(controller, counts)

    def _check_curve_finished(self, controller: LRController, counts: Counts) -> None:
        main, trainer, was_stopped = controller.plan.main, self._trainer, self._trainer.should_stop
        made = counts[main.clock.name] - main.origin[main.clock.name]
        missing = (main.real_total or 0) - made if main.clock is STEP and main.uses_run_length else 0
        missing = 0 if main.measured_clocks - {main.warmup.clock} or was_stopped else missing
        is_short = missing > 1 and missing >= _LARGE_SHARE * (made + missing)
        if is_short and controller.plan.expected.batches_per_epoch is None and trainer.global_step < trainer.max_steps:
            self._warn(
                "short",
                f"`max_epochs={trainer.max_epochs}` has ended the run after {made} of the {made + missing} planned"
                " updates, with its curve unfinished. The loader has no length, so the curve was laid over `max_steps`."
                f" Set `max_steps={trainer.global_step}`, or raise `max_epochs`.",
            )
        elif is_short and (missing > _USUAL_SCALER_SKIPS or not adapter_for(trainer).has_scaler):
            self._warn(
                "short",
                f"The run ended after {made} of the {made + missing} planned updates, with its curve unfinished: the"
                " others were skipped. With `interval='batch'` the curve ends with the run all the same.",
            )
        elif controller.settings.stop_at_total and not was_stopped and trainer.global_step != trainer.max_steps:
            clock, total = main.end
            self._warn(
                "short",
                f"The data has ended after {clock.format(counts[clock.name] - main.origin[clock.name])} of the"
                f" {clock.format(total or 0)} in `total`, at a rate of {controller.highest_lr:.3g}. Resume it with"
                " more epochs, or lower `total`.",
            )
        else:
            check_warmup_ended(self._warn, main)

    def _check_time_limit(self, controller: LRController, main: Timeline) -> None:
        """Warn if `max_time` has stopped the run before the rate came down."""
        if main.has_end and main.total:
            is_cut = controller.moves_with_ticks and is_far_from_end(main)
        elif controller.external is None:  # a curve of drops, none of which has come yet
            is_cut = main.total is not None and main.final_factor() < main.factor() == main.bounds()[1]
        else:
            has_drops = any(isinstance(each, (MultiStepLR, StepLR)) for each in controller.external.schedulers)
            is_cut = has_drops and controller.external.lrs() == our_base_lrs(controller.optimizer)
        if is_cut or not main.warmup_is_over:
            warn_of_time_limit(self._warn, f"a rate of {controller.highest_lr:.3g}")


def _ticks_to_run_end(clock: Clock, controller: LRController) -> int | None:
    """Return the ticks from the start of the plan to the end of the run, if that end is known."""
    length = clock.length(controller.plan.expected)
    return None if length is None else length - controller.plan.origin[clock.name]
