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
from lightning_lrsched._lightning.run_length import seconds_of, step_tracker, time_limit
from lightning_lrsched._reporting.preview import PerBatch
from lightning_lrsched._reporting.progress import progress
from lightning_lrsched.range_test import doubt, report
from lightning_lrsched.range_test.budget import Stopwatch, start_meter
from lightning_lrsched.range_test.execution.display import Display
from lightning_lrsched.range_test.execution.judging import Judges
from lightning_lrsched.range_test.execution.runner import Outcome, Runner
from lightning_lrsched.range_test.execution.sandbox import sandboxed
from lightning_lrsched.range_test.execution.sweep import Sweep
from lightning_lrsched.range_test.execution.trials import Trials
from lightning_lrsched.range_test.hyperparameters import RateSources, find_sources
from lightning_lrsched.range_test.outline import Outline, has_no_decay, outline_of_the_run
from lightning_lrsched.range_test.peaks import look_ahead
from lightning_lrsched.range_test.result import RangeTestResult
from lightning_lrsched.range_test.rules import RULES
from lightning_lrsched.range_test.settings import Settings
from lightning_lrsched.range_test.sizes import Sizes, run_to_come
from lightning_lrsched.range_test.suggest.answer import Answer, Scope
from lightning_lrsched.range_test.suggest.curve import finite_part, sweep_rates
from lightning_lrsched.range_test.suggest.search import Search
from lightning_lrsched.range_test.suggest.trials import USUAL_LENGTH
from lightning_lrsched.schedules.clocks import STEP
from lightning_lrsched.schedules.description import describe

_CLEARLY_HIGHER = 1.5  # nearly the quarter decade between two trials
_SHARE_OF_MAX_TIME = 0.2


def run_test(
    trainer: Trainer, settings: Settings, trainable: set[int], batch: Any, tell: Callable[[str], None]
) -> tuple[RangeTestResult, RateSources]:
    """Run a test, and leave the Trainer as it was. `tell` prints a line.

    Returns:
        The result, which is the same on every rank, and the module's values to change if it is to be applied.
    """
    tested, sizes = settings.tested(optimizers_of(trainer)), Sizes(trainer, batch)
    run = run_to_come(trainer, len(tested), sizes)
    assert run is not None
    for rates in tested.values() if settings.momentum is not None else ():
        rates.require_momentum()
    meter, test = start_meter(settings.budget, run, trainer.accumulate_grad_batches, sizes), None
    if settings.budget is None and not settings.stop_after and (timer := time_limit(trainer)) is not None:
        # A sweep of the user's own size cannot be made coarser, so it may use all of that share.
        meter = Stopwatch(
            _SHARE_OF_MAX_TIME * seconds_of(timer) / len(settings.epochs),
            keeps_a_reserve=settings.is_default("num_steps"),
        )
    lrs = sweep_rates(settings.min_lr, settings.last_lr, settings.points(run, sizes), settings.mode, settings.power)
    run_length = STEP.length(run.as_automatic())
    peaks = {rates: look_ahead(trainer, rates).peaks for rates in tested.values()}
    per_batch = sizes.as_far_as_known()
    with closing(Ranks(trainer)) as ranks:
        try:
            with sandboxed(trainer, settings.dataloader, settings.checkpoint_dir, trainable, batch) as sandbox:
                ranks.check()
                # The ranks' loaders may differ in length.
                lrs, run_length, meter.limit = ranks.first((lrs, run_length, meter.limit))
                test = _Test(Runner(sandbox, ranks, meter, settings, peaks), per_batch, tell)
                result = test.run(lrs, run_length and run_length - step_tracker(trainer).completed)
                result = ranks.first(result)  # a user's rule may answer differently on each rank
                sources = RateSources()
                if settings.applies(result.suggestion, result.reliable):
                    test.runner.rewind()
                    sources = ranks.first(find_sources(trainer, list(tested)))
            ranks.check()
        except BaseException as error:
            ranks.tell(Status.FAILED, error)
            if test is not None and (answer := test.answer) is not None:
                tell(report.best_so_far(answer.suggestion, answer.good_range, len(test.trials.done)))
            if ranks.lost_cause is not None and isinstance(error, RuntimeError):
                raise PeerError(cause=ranks.lost_cause) from error
            raise
        traces = ranks.first(sandbox.traces() or None)
    for text in traces or ():
        rank_zero_warn(text)
    return result, sources


class _Test:
    trials: Trials

    def __init__(self, runner: Runner, per_batch: PerBatch, tell: Callable[[str], None]) -> None:
        self.runner, self.settings, self._per_batch, self._tell = runner, runner.settings, per_batch, tell
        self._search: Search | None = None
        self._epoch = runner.trainer.current_epoch

    @property
    def answer(self) -> Answer | None:
        return None if self._search is None else self._search.answer

    def run(self, lrs: list[float], run_length: int | None) -> RangeTestResult:
        runner, settings, meter, first = self.runner, self.settings, self.runner.meter, self.runner.tested[0]
        trains_on = not settings.stop_after
        lacks_decay = runner.ranks.first(trains_on and has_no_decay(runner.trainer, first, self._per_batch))
        momentum = max(rates.heavy_ball() for rates in runner.tested)
        outline: Outline | None = None
        if settings.budget is not None and settings.searches:
            outline = runner.ranks.first(outline_of_the_run(runner.trainer, first, self._per_batch, trains_on))
        judges = Judges(runner)
        used: Callable[[], float]
        if settings.budget is None:
            for_trials = settings.most_trials * (settings.trial_steps or USUAL_LENGTH) * settings.searches
            total, unit, used = len(lrs) * settings.updates_per_point + for_trials, "updates", lambda: meter.updates
        else:
            total, unit, used = math.ceil(meter.limit), meter.unit, lambda: meter.used
            judged_by = judges.name(judges.quick, judges.validates_long_trials)
            if runner.validation.problem and settings.monitor is None:
                judged_by += f", because {runner.validation.problem}"
            self._tell(report.plan(f"{meter.limit:.10g} {meter.unit}", outline and outline.name, judged_by))
        with progress(runner.trainer, total, unit) as show:
            sweep, display = Sweep(runner, lrs, judges.quick), Display(show, used)
            self.trials = Trials(runner, judges, display)
            sweep.run(display)
            reading = sweep.read(sweep.outcome.diverged)
            scope = Scope(
                reading,
                settings.highest_lr,
                run_length=run_length,
                configured_lr=runner.configured_lr,
                momentum=momentum,
                has_fixed_steps=any(rates.has_fixed_steps for rates in runner.tested),
                lacks_decay=lacks_decay,
            )
            self._search = Search(scope)
            may_learn = self.answer or (reading.may_hide_a_fall and not self._is_misread(sweep))
            if settings.searches and may_learn:
                self.trials.run(self._search, scope, outline, sweep.extra_updates)
        return self._result(sweep, scope, judges.name(sweep.judge))

    def _is_misread(self, sweep: Sweep) -> bool:
        return sweep.judge.monitor is not None and doubt.wrong_direction(self.settings) is not None

    def _result(self, sweep: Sweep, scope: Scope, judged_by: str) -> RangeTestResult:
        settings, answer, meter, sign = self.settings, self.answer, self.runner.meter, sweep.judge.sign
        smoothed = list(map(settings.smoother().add, sweep.losses))
        curve = sweep.lrs[sweep.kept], smoothed[sweep.kept]
        rules = {"auto": answer and answer.suggestion, **{name: rule(*curve) for name, rule in RULES.items()}}
        name = settings.method if isinstance(settings.method, str) else describe(settings.method)
        if callable(settings.method):
            rules[name] = _ask(settings.method, *curve)
        suggestion = rules[name] if answer or callable(settings.method) else None
        feedback = self._feedback()
        warning: str | None
        if suggestion is None:
            warning, reliable = self._why_none(sweep, scope, name), False
        else:
            warning, reliable = self._doubt(scope, suggestion, feedback)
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
            advice=doubt.advice(answer, scope, settings, meter.cost) if answer and not warning else None,
            configured_lr=scope.configured_lr,
            reliable=reliable,
            applied=settings.applies(suggestion, reliable),
        )

    def _why_none(self, sweep: Sweep, scope: Scope, name: str) -> str:
        why, monitor = scope.reading.problem, sweep.judge.monitor
        if self.answer:
            why = f"`{name}` has no answer on this curve. Try `method='auto'`."
        elif self._is_misread(sweep):
            why = doubt.wrong_direction(self.settings)
        elif monitor is not None and not scope.reading.never_rose:
            better = "lower" if sweep.judge.sign > 0 else "higher"
            why = f"{why} By `monitor_mode`, a {better} {monitor!r} counts as better."
        return f"The range test has no suggestion: {why}"

    def _feedback(self) -> str | None:
        """Explain it if any rank has seen that the network makes its own data or targets."""
        seen = self.runner.feedback
        own = doubt.INPUTS_DEPEND_ON_THE_WEIGHTS if seen.inputs_depend_on_the_weights else None
        own = doubt.OPPONENTS if seen.has_opponents else own
        own = doubt.target_network(seen.target_network) if seen.target_network else own
        return next(filter(None, self.runner.ranks.each(own)), None)

    def _doubt(self, scope: Scope, suggestion: float, feedback: str | None) -> tuple[str | None, bool]:
        """Return the warning, and whether the suggestion is still good evidence against the configured rate."""
        runner, settings, trials, answer = self.runner, self.settings, self.trials.done, self.answer
        if any(isinstance(rates.optimizer, Rprop) for rates in runner.tested):
            return doubt.RPROP, False
        longest = max((trial.updates for trial in trials), default=0) * runner.trainer.accumulate_grad_batches
        reason = (
            doubt.wrong_direction(settings)
            or doubt.repeated_batches(runner.sandbox.feed.repeats_after, longest * (settings.budget is not None))
            or (None if trials else doubt.no_trials(settings))
        )
        # A score that the user has named does measure progress, and a user's own rule answers for itself.
        is_by_a_score = settings.monitor_mode == "max"
        if answer is not None and not (callable(settings.method) or is_by_a_score):
            reason = reason or feedback or (doubt.COLLAPSE if answer.doubt == "collapse" else None)
        if reason := reason or (answer and doubt.weak_trials(answer, scope, settings, runner.meter.cost)):
            return reason, False
        # At the edge of what was tried, the test knows nothing of a configured rate that lies further out.
        if answer is not None and answer.open_side:
            edge = (max if answer.open_side > 0 else min)(
                trial.lr for trial in trials[-self.trials.stages[-1].trials :]
            )
            covers_the_configured_rate = (edge - scope.configured_lr) * answer.open_side >= 0
            return doubt.not_bracketed(answer, scope, settings, runner.meter.cost), covers_the_configured_rate
        if scope.reading.never_rose and all(trial.lr < suggestion * _CLEARLY_HIGHER for trial in trials):
            return doubt.sweep_never_rose(settings), callable(settings.method) or scope.configured_lr <= suggestion
        return None, True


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
