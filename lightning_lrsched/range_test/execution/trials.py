"""Running the trials that the policies ask for: quick ones, and then the rehearsals that a budget buys."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from statistics import fmean

from lightning_lrsched.range_test import stages
from lightning_lrsched.range_test.allotment import without_a_budget
from lightning_lrsched.range_test.execution.display import Display
from lightning_lrsched.range_test.execution.judging import Judges
from lightning_lrsched.range_test.execution.movement import Movement, of_all
from lightning_lrsched.range_test.execution.runner import Judge, Outcome, Point, Runner
from lightning_lrsched.range_test.execution.sweep import Sweep
from lightning_lrsched.range_test.outline import Outline
from lightning_lrsched.range_test.suggest.answer import Answer, Scope
from lightning_lrsched.range_test.suggest.divergence import DivergenceWatch
from lightning_lrsched.range_test.suggest.policies import POLICIES, Policy
from lightning_lrsched.range_test.suggest.rehearsals import Rehearsals, leaves_room_for_quick_trials
from lightning_lrsched.range_test.suggest.search import SHORTEST_TRIAL
from lightning_lrsched.range_test.suggest.trials import Stage, Tried, late, trial_shape

_MOST_POINTS = 100  # in a trial: each one waits for the device
_Updates = Sequence[tuple[float, float | None]]


class Trials:
    """Make it while the weights are at the checkpoint.

    Attributes:
        answer: The best one so far.
        done: Each finished trial, with the value that was judged as it was measured.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner, self._settings, self._movement = runner, runner.settings, Movement(runner.tested_weights)
        self.answer: Answer | None = None
        self.done: list[stages.Trial] = []
        self.stages: list[stages.Stage] = []

    def search(self, scope: Scope, sweep: Sweep, judges: Judges, outline: Outline | None, display: Display) -> None:
        """Rehearsals follow `outline`, and there are none without it."""
        self._judges, self._display = judges, display
        settings, quick = self._settings, None
        is_free = settings.is_default("trials") and settings.trial_steps is None
        if outline is None or (is_free and leaves_room_for_quick_trials(self._runner.left())):
            # Where the sweep has no answer, a short run needs its trials as much as a long one.
            run_length = scope.run_length if scope.run_length and self.answer else math.inf
            allowed = without_a_budget(settings, sweep.outcome.updates, sweep.extra_updates, run_length)
            policy = POLICIES[settings.policy](scope, allowed)
            if tried := self._follow(policy, judges.quick, _held, most=allowed.trials):
                quick = Stage(tried, scope.reading, scope.reading.start), self.answer
        if outline is not None:
            self._rehearse(scope, outline, quick)

    def _rehearse(self, scope: Scope, outline: Outline, quick: tuple[Stage, Answer | None] | None) -> None:
        runner, settings, judge = self._runner, self._settings, self._judges.of_rehearsals()
        start, overhead = scope.reading.start, 0.0
        if judge.val_batches:
            before = runner.meter.used
            untrained = self._run(iter([Point((), validates=True)]), judge, "Validating")
            if untrained.is_cut_short:
                return
            overhead = max(runner.ranks.each((runner.meter.used - before) / runner.meter.pace))
            start = untrained.losses[0]
            if untrained.diverged:  # the untrained model has no finite value
                judge, start, overhead = self._judges.quick, scope.reading.start, overhead * settings.validates
        most, length = math.inf, settings.trial_steps
        if not settings.is_default("trials"):
            most, fitting = settings.trials, runner.left() / settings.trials - overhead
            length = length or math.floor(max(min(fitting, scope.run_length or math.inf), SHORTEST_TRIAL))
        self._follow(Rehearsals(scope, start, overhead, quick, length), judge, outline.squeezed, most)

    def _follow(
        self, policy: Policy, judge: Judge, shape: Callable[[float, int], _Updates], most: float
    ) -> list[Tried]:
        tried: list[Tried] = []
        while len(tried) < most and (wanted := policy.next_trial(tried, self._runner.left())):
            if (trial := self._try(wanted[0], shape(*wanted), judge)) is None:
                break
            tried.append(trial)
            self.answer = policy.answer(tried) or self.answer
        name, mode = self._judges.name(judge), "min" if judge.sign > 0 else "max"
        for updates, alike in groupby(tried, key=lambda trial: trial.updates):
            self.stages.append(stages.Stage(len(list(alike)), updates, name, mode))
        return tried

    def _try(self, lr: float, updates: _Updates, judge: Judge) -> Tried | None:
        """None if the budget has ended it."""
        self._movement.is_sign_based = None
        outcome = self._run(self._points(updates, judge), judge, f"Trial at {lr:.2g}")
        if outcome.is_cut_short:
            return None
        losses = outcome.losses
        loss = math.inf if outcome.diverged else losses[-1] if judge.val_batches else fmean(late(losses))
        if judge.val_batches and not outcome.diverged:
            losses = losses[-1:] if self._settings.validates else losses[:-1]
        moved = of_all(self._runner.ranks.each((*self._movement.lengths(), self._movement.is_sign_based)))
        self.done.append(stages.Trial(lr, judge.sign * loss, outcome.updates))
        return Tried(lr, len(updates), loss, losses, *moved)

    def _points(self, updates: _Updates, judge: Judge) -> Iterator[Point]:
        """By the count of updates, of which one batch may make several. One in the middle is watched alone."""
        size, is_watched = math.ceil(len(updates) / _MOST_POINTS), False
        while (done := self._runner.counter.count) < len(updates):
            if is_watched or done < len(updates) // 2:
                yield Point(updates[done : done + size])
            else:
                is_watched = True
                self._movement.before_an_update()
                yield Point(updates[done : done + 1])
                self._movement.after_the_update()
        if judge.val_batches:
            yield Point((), validates=True)

    def _run(self, points: Iterator[Point], judge: Judge, title: str) -> Outcome:
        runner, settings = self._runner, self._settings
        watch = DivergenceWatch(None, settings.min_points, settings.smoother(), runner.has_rivals)
        sign = 1 if judge.val_batches else judge.sign  # the points before a validation are training losses
        return runner.run(points, judge, watch, self._display.of(title, sign))


def _held(peak: float, updates: int) -> _Updates:
    return [(peak * share, None) for share in trial_shape(updates)]
