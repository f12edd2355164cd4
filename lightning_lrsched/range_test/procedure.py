"""Run one whole test: take a snapshot, sweep, run the trials, restore everything, and build the result."""

import math
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np
from torch.optim import Optimizer

from lightning_lrsched._lightning.distributed import PeerError, RankGroup, Status
from lightning_lrsched._lightning.imports import Trainer, rank_zero_warn
from lightning_lrsched._lightning.run_length import find_timer, time_limit
from lightning_lrsched._lightning.schedulers import forecast_lrs
from lightning_lrsched._lightning.trainer import get_optimizers
from lightning_lrsched._optim.groups import MOMENTUM, require_momentum
from lightning_lrsched._sandbox.sandbox import open_sandbox
from lightning_lrsched.range_test.budget import BatchMeasurer, TimeBudget, start_budget, upcoming_run_size
from lightning_lrsched.range_test.curve import SweepAnalysis, finite_part, sweep_rates
from lightning_lrsched.range_test.hyperparameters import LRSources, find_lr_sources
from lightning_lrsched.range_test.reliability import assess_reliability, budget_advice, explain_diverged_trials
from lightning_lrsched.range_test.report import ProgressDisplay, describe_best_so_far
from lightning_lrsched.range_test.result import RangeTestResult
from lightning_lrsched.range_test.rules import RULES
from lightning_lrsched.range_test.runner import Criterion, Runner, RunOutcome
from lightning_lrsched.range_test.search import Search, SearchContext, Suggestion
from lightning_lrsched.range_test.settings import Settings, check_monitor_mode
from lightning_lrsched.range_test.sweep import Sweep
from lightning_lrsched.range_test.trial_round import DEFAULT_TRIAL_STEPS
from lightning_lrsched.range_test.trials import TrialRunner, TrialSchedule, choose_trial_schedule, has_no_decay
from lightning_lrsched.schedules.clocks import STEP, BatchSizes
from lightning_lrsched.schedules.description import describe

_SHARE_OF_MAX_TIME = 0.2


def run_test(
    trainer: Trainer, settings: Settings, batch: Any, print_line: Callable[[str], None]
) -> tuple[RangeTestResult, LRSources]:
    """Run a test before the run trains on `batch`, and leave the Trainer as it was.

    Returns:
        The result, which is the same on every rank, and the module's values to change if the result is applied.
    """
    tested = settings.selector.optimizers(get_optimizers(trainer))
    sizes = BatchMeasurer(trainer, batch)
    run = upcoming_run_size(trainer, len(tested), sizes)
    assert run is not None
    if settings.momentum is not None:
        for optimizer in tested.values():
            require_momentum(optimizer)
    budget = start_budget(settings.budget, run, trainer.accumulate_grad_batches, sizes)
    if settings.budget is None and not settings.stop_after and (timer := find_timer(trainer)) is not None:
        # A sweep of the user's own size cannot be made coarser, so it may use all of that share.
        seconds = _SHARE_OF_MAX_TIME * time_limit(timer) / len(settings.epochs)
        budget = TimeBudget(seconds, keeps_reserve=settings.is_default("num_steps"))
    lrs = sweep_rates(settings.min_lr, settings.last_lr, settings.points(run, sizes), settings.mode, settings.power)
    run_length, batch_sizes = STEP.length(run.as_automatic()), sizes.known_sizes()
    peaks = {optimizer: forecast_lrs(trainer, optimizer).peaks for optimizer in tested.values()}
    test: _RangeTest | None = None
    with closing(RankGroup(trainer)) as ranks:
        try:
            with open_sandbox(trainer, batch, settings.checkpoint_dir, settings.dataloader) as sandbox:
                ranks.any()  # raises if another rank has failed
                # The ranks' loaders may differ in length, so all ranks follow the first rank's plan.
                lrs, run_length, budget.limit = ranks.first_value((lrs, run_length, budget.limit))
                runner = Runner(sandbox, ranks, budget, settings, peaks)
                test = _RangeTest(runner, list(tested), print_line)
                updates_left = run_length and run_length - sandbox.adapter.step_tracker().completed
                result = test.run(lrs, updates_left, batch_sizes)
                result = ranks.first_value(result)  # a user's rule may differ by rank
                sources = LRSources()
                if result.applied:
                    runner.rewind()
                    sources = ranks.first_value(find_lr_sources(trainer, list(tested)))
            ranks.any()
        except BaseException as error:
            ranks.report_error(Status.FAILED, error)
            if test is not None:
                test.print_best_so_far()
            if ranks.lost_cause is not None and isinstance(error, RuntimeError):
                raise PeerError(cause=ranks.lost_cause) from error
            raise
        traces = ranks.first_value(sandbox.describe_traces() or None)
    for text in traces or ():
        rank_zero_warn(text)
    return result, sources


class _RangeTest:
    """Runs the sweep and the trials inside the sandbox, and builds the result."""

    def __init__(self, runner: Runner, indices: list[int], print_line: Callable[[str], None]) -> None:
        self._runner, self._settings, self._indices, self._print = runner, runner.settings, indices, print_line
        self._search: Search | None = None
        self._epoch = runner.trainer.current_epoch

    def run(self, lrs: list[float], run_length: int | None, batch_sizes: BatchSizes) -> RangeTestResult:
        runner, settings = self._runner, self._settings
        trainer, optimizer, trains_afterwards = runner.trainer, runner.tested[0], not settings.stop_after
        momentum = max(map(heavy_ball_momentum, runner.tested))  # read before the sweep writes its own
        lacks_decay = runner.ranks.first_value(trains_afterwards and has_no_decay(trainer, optimizer, batch_sizes))
        schedule: TrialSchedule | None = None
        if settings.budget is not None and settings.runs_trials:
            schedule = choose_trial_schedule(trainer, optimizer, batch_sizes, trains_afterwards)
            schedule = runner.ranks.first_value(schedule)
            if settings.val_batches and not settings.validates_sweep:
                runner.rewind()
                runner.validation.probe(runner.updates_left())
        if runner.validation.is_usable:  # `monitor` then names a validation metric, which judges only the long trials
            criterion = Criterion()
        else:
            criterion = Criterion(
                settings.monitor, settings.sign, settings.val_batches if settings.validates_sweep else 0
            )

        with closing(self._start_display(len(lrs), criterion, schedule)) as display:
            sweep = Sweep(runner, lrs, criterion)
            self._trials = TrialRunner(runner, criterion, display)
            sweep.run(display)
            context = SearchContext(
                sweep.analyze(sweep.outcome.diverged),
                settings.highest_lr,
                run_length=run_length,
                configured_lr=runner.configured_lr,
                momentum=momentum,
                has_fixed_steps=any(map(has_fixed_steps, runner.tested)),
                lacks_decay=lacks_decay,
            )
            self._search = search = Search(context)
            may_learn = search.suggestion or (context.sweep.may_hide_a_fall and not self._has_wrong_mode(sweep))
            if settings.runs_trials and may_learn:
                self._trials.run(search, context, schedule, sweep.extra_updates)
        return self._result(sweep, context, search.suggestion)

    def print_best_so_far(self) -> None:
        if self._search is not None and (auto := self._search.suggestion) is not None:
            self._print(describe_best_so_far(auto.lr, auto.good_range, len(self._trials.done)))

    def _start_display(self, points: int, criterion: Criterion, schedule: TrialSchedule | None) -> ProgressDisplay:
        """Return the progress bar. With a budget, first print what the budget is going to be spent on."""
        runner, settings, budget = self._runner, self._settings, self._runner.budget
        if settings.budget is None:
            total = points * settings.updates_per_point
            if settings.runs_trials:
                total += settings.max_trials * (settings.trial_steps or DEFAULT_TRIAL_STEPS)
            return ProgressDisplay(runner.trainer, total, "updates", lambda: budget.updates)
        judged_by = runner.validation.name if runner.validation.is_usable else runner.name_of(criterion)
        if runner.validation.problem and settings.monitor is None:
            judged_by += f", because {runner.validation.problem}"
        trials = f", then trials as long as the rest pays for, with {schedule.name}," if schedule else ""
        self._print(f"at most {budget.limit:.10g} {budget.unit}: a sweep{trials} judged by {judged_by}")
        return ProgressDisplay(runner.trainer, math.ceil(budget.limit), budget.unit, lambda: budget.used)

    def _has_wrong_mode(self, sweep: Sweep) -> bool:
        return sweep.criterion.monitor is not None and check_monitor_mode(self._settings) is not None

    def _result(self, sweep: Sweep, context: SearchContext, auto: Suggestion | None) -> RangeTestResult:
        """Build the result. `auto` is the suggestion of `method="auto"`, which is computed under every method."""
        settings, budget, sign = self._settings, self._runner.budget, sweep.criterion.sign
        smoothed = list(map(settings.smoother().add, sweep.losses))
        curve = sweep.lrs[sweep.kept], smoothed[sweep.kept]
        rules = {"auto": auto.lr if auto else None, **{name: rule(*curve) for name, rule in RULES.items()}}
        method = settings.method if isinstance(settings.method, str) else describe(settings.method)
        if callable(settings.method):
            rules[method] = _call_rule(settings.method, *curve)
            self._runner.ranks.any()  # raises if the rule has failed on another rank
        lr = rules[method] if auto or callable(settings.method) else None
        lr = self._runner.ranks.all_gather(lr)[0]  # all ranks have to take the same branch below
        warning: str | None
        if lr is None:
            warning, reliable = self._explain_no_suggestion(sweep, context.sweep, method, auto), False
        else:
            warning, reliable = assess_reliability(self._runner, self._trials, context, auto, lr)
        trial_length = auto.updates if auto else 0
        return RangeTestResult(
            suggestion=lr,
            good_range=auto.good_range if auto and lr else None,
            stop_reason=_stop_reason(sweep.outcome),
            error=sweep.outcome.error,
            warning=warning,
            method=method,
            lrs=sweep.lrs,
            losses=[sign * loss for loss in sweep.losses],
            smoothed=[sign * loss for loss in smoothed],
            rules=rules,
            trials=self._trials.done,
            updates=budget.updates,
            epoch=self._epoch,
            optimizer_idx=self._indices if len(self._indices) > 1 else self._indices[0],
            judged_by=self._runner.name_of(sweep.criterion),
            monitor_mode="min" if sign > 0 else "max",
            stages=tuple(self._trials.stages),
            cost=round(budget.cost, 6),
            extrapolation=max(context.run_length / trial_length, 1.0) if context.run_length and trial_length else None,
            advice=budget_advice(auto, context, settings, budget.cost) if auto and not warning else None,
            configured_lr=context.configured_lr,
            reliable=reliable,
            applied=settings.should_apply(lr, reliable),
        )

    def _explain_no_suggestion(
        self, sweep: Sweep, analysis: SweepAnalysis, method: str, auto: Suggestion | None
    ) -> str:
        if auto is None and (diverged := explain_diverged_trials(self._trials)):
            return diverged
        why, monitor = analysis.problem, sweep.criterion.monitor
        if auto:
            why = f"`{method}` has no answer on this curve. Try `method='auto'`."
        elif self._has_wrong_mode(sweep):
            why = check_monitor_mode(self._settings)
        elif monitor is not None and not analysis.never_rose:
            better = "lower" if sweep.criterion.sign > 0 else "higher"
            why = f"{why} By `monitor_mode`, a {better} {monitor!r} counts as better."
        return f"The range test has no suggestion: {why}"


def has_fixed_steps(optimizer: Optimizer) -> bool:
    """Return whether the optimizer's updates have one size, however small the gradient is."""
    inner = getattr(optimizer, "optim", optimizer)  # as in `ZeroRedundancyOptimizer`
    names = " ".join(kind.__name__ for kind in type(inner).__mro__)
    return any(word in names for word in ("Lion", "Muon", "Scion", "Sign", "Tiger"))


def heavy_ball_momentum(optimizer: Optimizer) -> float:
    """Return the momentum that sums gradients. Adam's and dampened momentum average them, and keep the step's size."""
    summing = [group for group in optimizer.param_groups if not group.get("betas")]
    return max(((MOMENTUM.get(group) or 0) * (1 - group.get("dampening", 0)) for group in summing), default=0.0)


def _call_rule(rule: Callable[..., float | None], lrs: list[float], losses: list[float]) -> float | None:
    rates, values = finite_part(lrs, losses)
    answer = rule(rates, values) if len(rates) else None
    if answer is not None and not (np.ndim(answer) == 0 and 0 < float(answer) < math.inf):
        raise ValueError(f"`method` must return a rate above 0, or None, but {describe(rule)} returned {answer!r}.")
    return None if answer is None else float(answer)


def _stop_reason(sweep: RunOutcome) -> str:
    if sweep.error is not None:
        return "error"
    if not sweep.diverged:
        return "completed"
    return "diverged" if math.isfinite(sweep.losses[-1]) else "non_finite"
