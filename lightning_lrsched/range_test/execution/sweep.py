"""The sweep: as fine as the budget allows, and on past the default `max_lr` while the loss has not turned upward."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

import numpy as np

from lightning_lrsched.range_test import doubt
from lightning_lrsched.range_test.budget import BudgetTooSmallError, budget_in_updates
from lightning_lrsched.range_test.execution.display import Display
from lightning_lrsched.range_test.execution.runner import Judge, Outcome, Point, Runner
from lightning_lrsched.range_test.settings import Settings
from lightning_lrsched.range_test.suggest.divergence import DivergenceWatch
from lightning_lrsched.range_test.suggest.reading import FEWEST_POINTS, Reading, read_curve
from lightning_lrsched.range_test.suggest.trials import FEWEST_TRIALS
from lightning_lrsched.schedules.durations import parse_duration
from lightning_lrsched.schedules.run import Run

_MORE_POINTS = 0.25  # the share by which a sweep may grow past `max_lr`
_COARSEST, _BUDGET_SHARE = 24, 0.4  # points, and the most of a budget that the default sweep takes
_LEAST_FOR_A_TRIAL = 12  # updates, with its validation


def require_enough(settings: Settings, run: Run, window: int) -> None:
    """Refuse a budget that is known to be too small. What validation and time cost shows only in the test."""
    updates = budget_in_updates(settings.budget, run, window)
    points = 2 if parse_duration(settings.num_steps).measured_on else settings.points(run)
    _affordable_points(settings, points, settings.updates_per_point, updates)


def _least_for_trials(settings: Settings) -> int:
    trials = min(settings.most_trials, FEWEST_TRIALS) if settings.searches else 0
    return trials * (settings.trial_steps or _LEAST_FOR_A_TRIAL)


def _affordable_points(settings: Settings, points: int, point_cost: float, updates: float) -> int:
    """Return the points of the sweep under a budget of `updates`. Only the default sweep is made coarser."""
    fewest, for_trials = _COARSEST if settings.is_default("num_steps") else points, _least_for_trials(settings)
    if updates < (needed := fewest * point_cost + for_trials):
        raised = [name for name in ("num_steps", "updates_per_point", "trial_steps") if not settings.is_default(name)]
        raise BudgetTooSmallError(settings.budget, updates, needed, raised + ["val_batches"] * settings.validates)
    share = min(_BUDGET_SHARE * updates if for_trials else updates, updates - for_trials)
    return max(math.floor(min(share / point_cost, points)), fewest)


class Sweep:
    """Runs once.

    Attributes:
        lrs, losses: Of each point that was reached. Lower losses are better.
        extra_updates: Those that were made past `max_lr`.
    """

    outcome: Outcome

    def __init__(self, runner: Runner, planned: list[float], judge: Judge) -> None:
        self._runner, self._settings, self._planned, self.judge = runner, runner.settings, planned, judge
        self.lrs: list[float] = []
        self.losses: list[float] = []
        self.extra_updates = 0
        self._point_cost = 1.0
        self._loader_runs_the_network = False

    def run(self, display: Display) -> None:
        """From the checkpoint."""
        runner, settings, show = self._runner, self._settings, display.of("Sweeping the rate", self.judge.sign)

        def on_point(rate: float, loss: float) -> None:
            self.lrs.append(rate)
            self.losses.append(loss)
            self.extra_updates += settings.updates_per_point * (rate > settings.last_lr)
            show(rate, loss)

        watch = DivergenceWatch(
            settings.early_stop_threshold, settings.min_points, settings.smoother(), runner.has_rivals
        )
        points = (
            Point([(rate, settings.momentum)] * settings.updates_per_point, settings.validates)
            for rate in takewhile(lambda _: not self._must_stop_for_the_loader(), self._rates())
        )
        self.outcome = runner.run(points, self.judge, watch, on_point)
        if self.outcome.is_cut_short:
            raise BudgetTooSmallError(settings.budget, runner.meter.cost, None)

    def _must_stop_for_the_loader(self) -> bool:
        """A loader that acts with the sweep's weights may hand the batches that it has made to the real run."""
        self._loader_runs_the_network = self._runner.ranks.check(self._runner.feedback.loader_runs_the_network)
        return self._loader_runs_the_network

    def _rates(self) -> Iterator[float]:
        """The first few show what a point costs."""
        runner, settings, rates = self._runner, self._settings, self._planned
        yield rates[0]
        before = runner.meter.used
        yield from rates[1:FEWEST_POINTS]
        if runner.meter.limit < math.inf and len(rates) > FEWEST_POINTS:
            measured = (runner.meter.used - before) / runner.meter.pace / (FEWEST_POINTS - 1)
            self._point_cost, whole = runner.ranks.first((measured, runner.left() + runner.meter.cost))
            points = _affordable_points(settings, len(rates), self._point_cost, whole)
            chosen = np.linspace(FEWEST_POINTS - 1, len(rates) - 1, points - FEWEST_POINTS + 1).round().astype(int)
            rates = rates[:FEWEST_POINTS] + [rates[index] for index in chosen[1:]]
        yield from rates[FEWEST_POINTS:]
        reading = self.read(diverged=False)
        if reading.never_rose and (reading.problem is None or reading.may_hide_a_fall):
            yield from self._past_the_end(rates[-1], rates[-1] / rates[-2], round(_MORE_POINTS * len(rates)))

    def _past_the_end(self, rate: float, factor: float, most: int) -> Iterator[float]:
        needed = _least_for_trials(self._settings) + self._point_cost
        for _ in range(most):
            if (rate := rate * factor) > self._settings.highest_lr or self._runner.left() < needed:
                return
            yield rate

    @property
    def kept(self) -> slice:
        """The points that are read."""
        return slice(self._settings.skip_start, max(len(self.lrs) - self._settings.skip_end, 0))

    def read(self, diverged: bool) -> Reading:
        """What its losses say."""
        if self._loader_runs_the_network:
            return Reading(doubt.LOADER_RUNS_THE_NETWORK)
        reading = read_curve(self.lrs[self.kept], self.losses[self.kept], diverged)
        is_by_update = not self._settings.validates and self._runner.counter.count <= len(self.lrs)
        return replace(reading, by_update=list(zip(self.lrs, self.losses, strict=True))) if is_by_update else reading
