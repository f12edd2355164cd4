"""One whole test: checkpoint, sweep, trials, restore, and the result."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import numpy as np
from torch.optim import Rprop

from lightning_lrsched._core.rates import Rates
from lightning_lrsched._lightning.flavour import Trainer, rank_zero_warn
from lightning_lrsched._lightning.ranks import Ranks, Status
from lightning_lrsched._lightning.run_length import measure_run
from lightning_lrsched._reporting.progress import progress
from lightning_lrsched.range_test.execution.runner import Outcome, Runner
from lightning_lrsched.range_test.execution.sandbox import sandboxed
from lightning_lrsched.range_test.peaks import look_ahead
from lightning_lrsched.range_test.result import RangeTestResult, Trial
from lightning_lrsched.range_test.rules import RULES
from lightning_lrsched.range_test.settings import Settings
from lightning_lrsched.range_test.suggest import search
from lightning_lrsched.range_test.suggest.curve import finite_part, sweep_rates
from lightning_lrsched.range_test.suggest.divergence import DivergenceWatch
from lightning_lrsched.range_test.suggest.reading import Reading, read_curve
from lightning_lrsched.schedules.clocks import STEP
from lightning_lrsched.schedules.description import describe

_CLEARLY_HIGHER = 1.5  # nearly the quarter decade between two trials


def run_test(trainer: Trainer, settings: Settings, trainable: set[int], batch: Any) -> RangeTestResult:
    """Returns the same result on every rank, with the Trainer as it was."""
    rates = Rates.of(trainer.optimizers, settings.optimizer_idx)
    if settings.momentum is not None:
        rates.require_momentum()
    run = measure_run(trainer)
    lrs = sweep_rates(settings.min_lr, settings.max_lr, settings.points(run), settings.mode, settings.power)
    run_length = STEP.length(run.as_automatic())
    peaks = look_ahead(trainer, rates).peaks if rates.count > 1 else [1.0]
    with closing(Ranks(trainer.world_size)) as ranks:
        try:
            with sandboxed(trainer, settings.dataloader, settings.checkpoint_dir, trainable, batch) as sandbox:
                ranks.check()
                lrs, run_length = ranks.first((lrs, run_length))  # the ranks' loaders may differ in length
                test = _Test(Runner(sandbox, ranks, settings, rates, peaks), lrs)
                result = test.run(run_length and run_length - trainer.global_step)
            ranks.check()
        except BaseException as error:
            ranks.tell(Status.FAILED, error)
            raise
        agreed: RangeTestResult = ranks.first(result)  # a user's rule may answer differently on each rank
        traces = ranks.first(sandbox.traces() or None)
    for text in traces or ():
        rank_zero_warn(text)
    return agreed


class _Test:
    def __init__(self, runner: Runner, rates: list[float]) -> None:
        self.runner, self.rates, self.settings = runner, rates, runner.settings
        self.trials: list[Trial] = []
        self._momentum = runner.rates.heavy_ball()
        self._epoch = runner.trainer.current_epoch

    def run(self, run_length: int | None) -> RangeTestResult:
        settings = self.settings
        sweep = self._measure("Sweeping the rate", self.rates, settings.early_stop_threshold, is_sweep=True)
        lrs, losses = self.rates[: len(sweep.losses)], sweep.losses
        smoothed = list(map(settings.smoother().add, losses))
        kept = slice(settings.skip_start, max(len(lrs) - settings.skip_end, 0))
        reading = read_curve(lrs[kept], losses[kept], sweep.diverged)
        rules = {name: rule(lrs[kept], smoothed[kept]) for name, rule in RULES.items()}
        answer = search.from_sweep(reading)
        if settings.method == "auto" and (answer or reading.may_hide_a_fall):
            budget = search.budget(settings.trials, settings.trial_steps, run_length, self.runner.updates)
            answer = self._search(search.Bracketing(reading, budget, self._momentum)) or answer
        rules = {"auto": answer and answer.suggestion, **rules}
        name = settings.method if isinstance(settings.method, str) else describe(settings.method)
        if callable(settings.method):
            rules[name] = _ask(settings.method, lrs[kept], smoothed[kept])
        suggestion = rules[name] if answer or callable(settings.method) else None
        return RangeTestResult(
            suggestion=suggestion,
            good_range=answer.good_range if answer and suggestion else None,
            stop_reason=_stop_reason(sweep),
            error=sweep.error,
            warning=self._warning(reading, answer, suggestion, name),
            method=name,
            lrs=lrs,
            losses=losses,
            smoothed=smoothed,
            rules=rules,
            trials=self.trials,
            updates=self.runner.updates,
            epoch=self._epoch,
            optimizer_idx=settings.optimizer_idx,
        )

    def _warning(
        self, reading: Reading, answer: search.Answer | None, suggestion: float | None, name: str
    ) -> str | None:
        if suggestion is None:
            why = f"`{name}` has no answer on this curve. Try `method='auto'`." if answer else reading.problem
            return f"The range test has no suggestion: {why}"
        if isinstance(self.runner.rates.optimizer, Rprop):
            return "Rprop reads the rate at its first update only, so the sweep says nothing of it. Keep its default."
        if reading.never_rose and not any(trial.lr > suggestion * _CLEARLY_HIGHER for trial in self.trials):
            return (
                f"The loss never turned upward, so `max_lr={self.settings.max_lr:g}` was too low and the best rate may"
                " be higher than the suggestion. Raise `max_lr`."
            )
        return None

    def _search(self, policy: search.Policy) -> search.Answer | None:
        scores: dict[float, float] = {}
        while (trial := policy.next_trial(scores)) is not None:
            scores[trial[0]] = self._trial(*trial)
        return policy.answer(scores)

    def _trial(self, lr: float, updates: int) -> float:
        rates = [lr * share for share in search.trial_shape(updates)]
        outcome = self._measure(f"Trial at {lr:.2g}", rates, None, is_sweep=False)
        scored = outcome.losses[-1:] if self.settings.loss_source == "validation" else outcome.losses
        score = math.inf if outcome.diverged else search.trial_score(scored)
        self.trials.append(Trial(lr, score, len(outcome.losses)))
        return score

    def _measure(self, title: str, rates: Sequence[float], threshold: float | str | None, is_sweep: bool) -> Outcome:
        trainer, settings = self.runner.trainer, self.settings
        watch = DivergenceWatch(threshold, settings.min_points, settings.smoother(), len(trainer.optimizers) > 1)
        with progress(trainer, title, len(rates)) as show:
            return self.runner.run(rates, watch, show, is_sweep)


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
