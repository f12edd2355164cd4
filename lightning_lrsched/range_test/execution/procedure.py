"""One whole test: checkpoint, sweep, trials, restore, and the result."""

import math
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np
from torch.optim import Rprop

from lightning_lrsched._lightning.engines import optimizers_of
from lightning_lrsched._lightning.flavour import Trainer, rank_zero_warn
from lightning_lrsched._lightning.ranks import PeerError, Ranks, Status
from lightning_lrsched._lightning.run_length import step_tracker
from lightning_lrsched._reporting.preview import PerBatch
from lightning_lrsched._reporting.progress import progress
from lightning_lrsched.range_test import doubt, report
from lightning_lrsched.range_test.allotment import most_updates
from lightning_lrsched.range_test.budget import start_meter
from lightning_lrsched.range_test.execution.display import Display
from lightning_lrsched.range_test.execution.judging import Judges
from lightning_lrsched.range_test.execution.runner import Outcome, Runner
from lightning_lrsched.range_test.execution.sandbox import sandboxed
from lightning_lrsched.range_test.execution.sweep import Sweep
from lightning_lrsched.range_test.execution.trials import Trials
from lightning_lrsched.range_test.outline import Outline, outline_of_the_run
from lightning_lrsched.range_test.peaks import look_ahead
from lightning_lrsched.range_test.result import RangeTestResult
from lightning_lrsched.range_test.rules import RULES
from lightning_lrsched.range_test.settings import Settings
from lightning_lrsched.range_test.sizes import Sizes, run_to_come
from lightning_lrsched.range_test.suggest.answer import Answer, Scope, from_sweep
from lightning_lrsched.range_test.suggest.curve import finite_part, sweep_rates
from lightning_lrsched.schedules.clocks import STEP
from lightning_lrsched.schedules.description import describe

_CLEARLY_HIGHER = 1.5  # nearly the quarter decade between two trials


def run_test(
    trainer: Trainer, settings: Settings, trainable: set[int], batch: Any, tell: Callable[[str], None]
) -> RangeTestResult:
    """Returns the same result on every rank, with the Trainer as it was. `tell` prints a line."""
    tested, sizes = list(settings.tested(optimizers_of(trainer)).values()), Sizes(trainer, batch)
    run = run_to_come(trainer, len(tested), sizes)
    assert run is not None
    for rates in tested if settings.momentum is not None else ():
        rates.require_momentum()
    meter, test = start_meter(settings.budget, run, trainer.accumulate_grad_batches, sizes), None
    lrs = sweep_rates(settings.min_lr, settings.max_lr, settings.points(run, sizes), settings.mode, settings.power)
    run_length = STEP.length(run.as_automatic())
    has_ratios = sum(rates.count for rates in tested) > 1
    peaks = {rates: look_ahead(trainer, rates).peaks if has_ratios else [1.0] for rates in tested}
    per_batch = {} if settings.budget is None else sizes.as_far_as_known()
    with closing(Ranks(trainer)) as ranks:
        try:
            with sandboxed(trainer, settings.dataloader, settings.checkpoint_dir, trainable, batch) as sandbox:
                ranks.check()
                # The ranks' loaders may differ in length.
                lrs, run_length, meter.limit = ranks.first((lrs, run_length, meter.limit))
                test = _Test(Runner(sandbox, ranks, meter, settings, peaks), per_batch, tell)
                result = test.run(lrs, run_length and run_length - step_tracker(trainer).completed)
            ranks.check()
        except BaseException as error:
            ranks.tell(Status.FAILED, error)
            if test is not None and (answer := test.trials.answer) is not None:
                tell(report.best_so_far(answer.suggestion, answer.good_range, len(test.trials.done)))
            if ranks.lost_cause is not None and isinstance(error, RuntimeError):
                raise PeerError(cause=ranks.lost_cause) from error
            raise
        agreed: RangeTestResult = ranks.first(result)  # a user's rule may answer differently on each rank
        traces = ranks.first(sandbox.traces() or None)
    for text in traces or ():
        rank_zero_warn(text)
    return agreed


class _Test:
    def __init__(self, runner: Runner, per_batch: PerBatch, tell: Callable[[str], None]) -> None:
        self.runner, self.settings, self._per_batch, self._tell = runner, runner.settings, per_batch, tell
        self.trials = Trials(runner)
        self._epoch = runner.trainer.current_epoch

    def run(self, lrs: list[float], run_length: int | None) -> RangeTestResult:
        runner, settings, meter = self.runner, self.settings, self.runner.meter
        momentum = max(rates.heavy_ball() for rates in runner.tested)
        outline, judges = self._outline(), Judges(runner)
        used: Callable[[], float]
        if settings.budget is None:
            total, used = most_updates(settings, len(lrs)), lambda: meter.updates
        else:
            total, used = math.ceil(meter.limit), lambda: meter.used
            judged_by = judges.name(judges.quick, judges.validates_rehearsals)
            if runner.validation.problem and settings.monitor is None:
                judged_by += f", because {runner.validation.problem}"
            self._tell(report.plan(f"{meter.limit:.10g} {meter.unit}", outline and outline.name, judged_by))
        with progress(runner.trainer, total, meter.unit) as show:
            sweep, display = Sweep(runner, lrs, judges.quick), Display(show, used)
            sweep.run(display)
            reading = sweep.read(sweep.outcome.diverged)
            scope = Scope(reading, settings.highest_lr, run_length, momentum)
            self.trials.answer = from_sweep(reading)
            may_learn = self.trials.answer or (reading.may_hide_a_fall and not self._is_misread(sweep))
            if settings.searches and may_learn:
                self.trials.search(scope, sweep, judges, outline, display)
        return self._result(sweep, scope, judges.name(sweep.judge))

    def _outline(self) -> Outline | None:
        runner, settings = self.runner, self.settings
        if settings.budget is None or not settings.searches:
            return None
        own = outline_of_the_run(runner.trainer, runner.tested[0], self._per_batch, not settings.stop_after)
        agreed: Outline = runner.ranks.first(own)
        return agreed

    def _is_misread(self, sweep: Sweep) -> bool:
        return sweep.judge.monitor is not None and doubt.of_the_direction(self.settings) is not None

    def _result(self, sweep: Sweep, scope: Scope, judged_by: str) -> RangeTestResult:
        settings, answer, meter, sign = self.settings, self.trials.answer, self.runner.meter, sweep.judge.sign
        smoothed = list(map(settings.smoother().add, sweep.losses))
        curve = sweep.lrs[sweep.kept], smoothed[sweep.kept]
        rules = {settings.policy: answer and answer.suggestion, **{name: rule(*curve) for name, rule in RULES.items()}}
        name = settings.method if isinstance(settings.method, str) else describe(settings.method)
        if callable(settings.method):
            rules[name] = _ask(settings.method, *curve)
        suggestion = rules[name] if answer or callable(settings.method) else None
        warning = self._why_none(sweep, scope, name) if suggestion is None else self._doubt(scope, answer, suggestion)
        indices = list(settings.tested(optimizers_of(self.runner.trainer)))
        rests_on = answer.updates if answer else 0
        return RangeTestResult(
            suggestion=suggestion,
            good_range=answer.good_range if answer and suggestion else None,
            stop_reason=_stop_reason(sweep.outcome),
            error=sweep.outcome.error,
            warning=warning,
            method=name,
            lrs=sweep.lrs,
            losses=[sign * loss for loss in sweep.losses],
            smoothed=[sign * loss for loss in smoothed],
            rules=rules,
            trials=self.trials.done,
            updates=meter.updates,
            epoch=self._epoch,
            optimizer_idx=indices if len(indices) > 1 else indices[0],
            judged_by=judged_by,
            monitor_mode="min" if sign > 0 else "max",
            stages=tuple(self.trials.stages),
            cost=round(meter.cost, 6),
            extrapolation=max(scope.run_length / rests_on, 1.0) if scope.run_length and rests_on else None,
            advice=doubt.of_the_length(answer, scope, meter.cost) if answer and not warning else None,
        )

    def _why_none(self, sweep: Sweep, scope: Scope, name: str) -> str:
        why, monitor = scope.reading.problem, sweep.judge.monitor
        if self.trials.answer:
            why = f"`{name}` has no answer on this curve. Try `method='auto'`."
        elif self._is_misread(sweep):
            why = doubt.of_the_direction(self.settings)
        elif monitor is not None and not scope.reading.never_rose:
            better = "lower" if sweep.judge.sign > 0 else "higher"
            why = f"{why} By `monitor_mode`, a {better} {monitor!r} counts as better."
        return f"The range test has no suggestion: {why}"

    def _doubt(self, scope: Scope, answer: Answer | None, suggestion: float) -> str | None:
        runner, settings, trials = self.runner, self.settings, self.trials.done
        if any(isinstance(rates.optimizer, Rprop) for rates in runner.tested):
            return "Rprop reads the rate at its first update only, so the sweep says nothing of it. Keep its default."
        longest = max((trial.updates for trial in trials), default=0) * runner.trainer.accumulate_grad_batches
        found = (
            doubt.of_the_direction(settings)
            or doubt.of_the_batches(runner.sandbox.feed.repeats_after, longest * (settings.budget is not None))
            or (not trials and doubt.of_no_trials(settings))
            or (answer and doubt.of_the_trials(answer, scope, settings, runner.meter.cost))
        )
        if not found and scope.reading.never_rose and all(trial.lr < suggestion * _CLEARLY_HIGHER for trial in trials):
            return (
                f"The loss never turned upward, so `max_lr={settings.max_lr:g}` was too low and the best rate may"
                " be higher than the suggestion. Raise `max_lr`."
            )
        return found or None


def _ask(rule: Callable[..., float | None], lrs: list[float], losses: list[float]) -> float | None:
    rates, values = finite_part(lrs, losses)
    answer = rule(rates, values) if len(rates) else None
    if answer is not None and not (np.ndim(answer) == 0 and 0 < float(answer) < math.inf):
        raise ValueError(f"`method` must return a rate above 0, or None, but {describe(rule)} returned {answer!r}.")
    return None if answer is None else float(answer)


def _stop_reason(sweep: Outcome) -> str:
    if sweep.error is not None:
        return "error"
    if not sweep.diverged:
        return "completed"
    return "diverged" if math.isfinite(sweep.losses[-1]) else "non_finite"
