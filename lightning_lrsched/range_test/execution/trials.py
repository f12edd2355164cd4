"""Run the trials that the search asks for: a round of short ones, and a round of longer ones if there is a budget."""

import math
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean

from lightning_lrsched.range_test import stages
from lightning_lrsched.range_test.execution.display import Display
from lightning_lrsched.range_test.execution.judging import Judges
from lightning_lrsched.range_test.execution.movement import Movement, relative_distances
from lightning_lrsched.range_test.execution.runner import Judge, Outcome, Point, Runner
from lightning_lrsched.range_test.outline import Outline
from lightning_lrsched.range_test.settings import MOST_TRIALS
from lightning_lrsched.range_test.suggest.answer import Scope
from lightning_lrsched.range_test.suggest.divergence import DivergenceWatch
from lightning_lrsched.range_test.suggest.search import (
    Plan,
    Search,
    pays_for_two_rounds,
    short_round,
)
from lightning_lrsched.range_test.suggest.trials import USUAL_LENGTH, Tried, late, trial_shape

_MOST_POINTS = 100  # in a trial: each one waits for the device
_Updates = Sequence[tuple[float, float | None]]


class Trials:
    """Make it while the weights are at the checkpoint.

    Attributes:
        done: Each finished trial, with the value that was judged as it was measured.
        stages: The length and the judged value of each round.
    """

    def __init__(self, runner: Runner, judges: Judges, display: Display) -> None:
        self._runner, self._settings, self._judges, self._display = runner, runner.settings, judges, display
        self._movement = Movement(runner.tested_weights)
        self.done: list[stages.Trial] = []
        self.stages: list[stages.Stage] = []

    def run(self, search: Search, scope: Scope, outline: Outline | None, extra_updates: int) -> None:
        """Run the rounds.

        Args:
            outline: The schedule of a budget's trials. None without a budget.
            extra_updates: Those with which the sweep went past its planned end. The trials pay for them.
        """
        settings, left = self._settings, self._runner.left()
        if outline is None or (settings.trials is None and settings.trial_steps is None and pays_for_two_rounds(left)):
            if settings.trial_steps is None:
                left = min(left, settings.most_trials * USUAL_LENGTH - extra_updates)
            if scope.run_length and search.answer:  # without an answer, a short run needs trials as much as a long one
                left = min(left, scope.run_length / 2)
            plan = short_round(settings.most_trials, settings.trial_steps, left)
            self._run_round(search, plan, self._judges.quick, _with_a_hold)
        if outline is not None:
            self._run_long_round(search, scope, outline)

    def _run_long_round(self, search: Search, scope: Scope, outline: Outline) -> None:
        runner, settings, judge = self._runner, self._settings, self._judges.of_long_trials()
        untrained, overhead = scope.reading.start, 0.0
        if judge.val_batches:
            before = runner.meter.used
            outcome = self._run(iter([Point((), validates=True)]), judge, "Validating")
            if outcome.is_cut_short:
                return
            overhead = max(runner.ranks.each((runner.meter.used - before) / runner.meter.pace))
            if outcome.diverged:  # the untrained model has no finite value
                judge, overhead = self._judges.quick, overhead * settings.validates
            else:
                untrained = outcome.losses[0]
        length = settings.trial_steps or search.long_trial_length(settings.trials, runner.left(), overhead)
        search.start_round(untrained, follows_the_schedule=True)
        self._run_round(search, Plan(settings.trials or MOST_TRIALS, length), judge, outline.squeezed, overhead)

    def _run_round(
        self, search: Search, plan: Plan, judge: Judge, shape: Callable[[float, int], _Updates], overhead: float = 0.0
    ) -> None:
        count, cost = 0, plan.length + overhead - 1e-6  # rounding must not cost the last trial
        while count < plan.trials and cost <= self._runner.left() and (lr := search.ask()):
            if (trial := self._try(lr, shape(lr, plan.length), judge)) is None:
                break
            search.tell(trial)
            count += 1
        if count:
            mode = "min" if judge.sign > 0 else "max"
            self.stages.append(stages.Stage(count, plan.length, self._judges.name(judge), mode))

    def _try(self, lr: float, updates: _Updates, judge: Judge) -> Tried | None:
        """Return None if the budget has ended the trial."""
        outcome = self._run(self._points(updates, judge), judge, f"Trial at {lr:.2g}")
        if outcome.is_cut_short:
            return None
        self._runner.feedback.end_trial()
        losses = outcome.losses
        loss = math.inf if outcome.diverged else losses[-1] if judge.val_batches else fmean(late(losses))
        if judge.val_batches and not outcome.diverged:
            losses = losses[-1:] if self._settings.validates else losses[:-1]
        norms = self._runner.ranks.each(self._movement.norms())
        self.done.append(stages.Trial(lr, judge.sign * loss, outcome.updates))
        return Tried(lr, len(updates), loss, losses, *relative_distances(norms, [rate / lr for rate, _ in updates]))

    def _points(self, updates: _Updates, judge: Judge) -> Iterator[Point]:
        """Go by the count of updates, because one batch may make several."""
        size, is_past_the_middle = math.ceil(len(updates) / _MOST_POINTS), False
        while (done := self._runner.counter.count) < len(updates):
            if done >= len(updates) // 2 and not is_past_the_middle:
                is_past_the_middle = True
                self._movement.mark_the_middle()
            yield Point(updates[done : done + size])
        if judge.val_batches:
            yield Point((), validates=True)

    def _run(self, points: Iterator[Point], judge: Judge, title: str) -> Outcome:
        runner, settings = self._runner, self._settings
        watch = DivergenceWatch(None, settings.min_points, settings.smoother(), runner.has_rivals)
        sign = 1 if judge.val_batches else judge.sign  # the points before a validation are training losses
        return runner.run(points, judge, watch, self._display.of(title, sign))


def _with_a_hold(peak: float, updates: int) -> _Updates:
    return [(peak * share, None) for share in trial_shape(updates)]
