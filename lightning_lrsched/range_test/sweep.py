"""Run the sweep: with as many points as the budget allows, and past its planned end while the loss has not risen."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from lightning_lrsched.range_test.budget import BudgetTooSmallError, budget_in_updates
from lightning_lrsched.range_test.curve import MIN_SWEEP_POINTS, DivergenceDetector, SweepAnalysis, analyze_sweep
from lightning_lrsched.range_test.feedback import FULL_RUNS_ADVICE
from lightning_lrsched.range_test.report import ProgressDisplay
from lightning_lrsched.range_test.runner import Criterion, PointSpec, Runner, RunOutcome
from lightning_lrsched.range_test.settings import Settings
from lightning_lrsched.range_test.trial_round import MIN_TRIALS
from lightning_lrsched.schedules.clocks import RunSize
from lightning_lrsched.schedules.durations import parse_duration

_MAX_EXTENSION = 0.25  # the share by which a sweep may grow past `max_lr`
_MIN_DEFAULT_POINTS = 24
_BUDGET_SHARE = 0.4  # the largest share of a budget that the default sweep takes
_MIN_TRIAL_COST = 12  # in updates, including the trial's validation
_LOADER_RUNS_THE_NETWORK = (
    "the training loader calls the model to make its batches, as in reinforcement learning, so a lower loss does not"
    f" mean a better rate. {FULL_RUNS_ADVICE}"
)


def check_budget(settings: Settings, run: RunSize, batches_per_update: int) -> None:
    """Refuse a budget that is known to be too small. What validation and time cost shows only in the test."""
    updates = budget_in_updates(settings.budget, run, batches_per_update)
    points = 2 if parse_duration(settings.num_steps).measured_clock else settings.points(run)
    _affordable_points(settings, points, settings.updates_per_point, updates)


def _min_updates_for_trials(settings: Settings) -> int:
    trials = min(settings.max_trials, MIN_TRIALS) if settings.runs_trials else 0
    return trials * (settings.trial_steps or _MIN_TRIAL_COST)


def _affordable_points(settings: Settings, points: int, point_cost: float, updates: float) -> int:
    """Return the points of the sweep under a budget of `updates`. Only the default sweep is made coarser."""
    fewest = _MIN_DEFAULT_POINTS if settings.is_default("num_steps") else points
    for_trials = _min_updates_for_trials(settings)
    if updates < (needed := fewest * point_cost + for_trials):
        options = [name for name in ("num_steps", "updates_per_point", "trial_steps") if not settings.is_default(name)]
        options += ["val_batches"] if settings.validates_sweep else []
        raise _too_small(settings, updates, f"the range test needs at least {math.ceil(needed)}", options)
    share = min(_BUDGET_SHARE * updates if for_trials else updates, updates - for_trials)
    return max(math.floor(min(share / point_cost, points)), fewest)


def _too_small(settings: Settings, updates: float, problem: str, options: Sequence[str] = ()) -> BudgetTooSmallError:
    return BudgetTooSmallError(
        f"`budget={settings.budget!r}` is too small: it pays for {math.floor(max(updates, 0))} updates, and {problem}."
        f" Raise `budget`, {''.join(f'lower `{option}`, ' for option in options)}or leave it out."
    )


class Sweep:
    """Raises the rate point by point, until the loss diverges.

    Attributes:
        lrs: The rate of each point that was reached.
        losses: The value of each of those points, where lower is better.
        extra_updates: The updates that were made past the planned end.
    """

    outcome: RunOutcome

    def __init__(self, runner: Runner, planned: list[float], criterion: Criterion) -> None:
        self._runner, self._settings, self._planned = runner, runner.settings, planned
        self.criterion = criterion
        self.lrs: list[float] = []
        self.losses: list[float] = []
        self.extra_updates = 0
        self._point_cost = 1.0
        self._loader_runs_the_network = False

    def run(self, display: ProgressDisplay) -> None:
        runner, settings = self._runner, self._settings
        show = display.start("Sweeping the rate", self.criterion.sign)

        def on_point(rate: float, loss: float) -> None:
            self.lrs.append(rate)
            self.losses.append(loss)
            if rate > settings.last_lr:
                self.extra_updates += settings.updates_per_point
            show(rate, loss)

        divergence = DivergenceDetector(
            settings.early_stop_threshold, settings.min_points, settings.smoother(), runner.has_other_optimizers
        )
        self.outcome = runner.run(self._points(), self.criterion, divergence, on_point)
        if self.outcome.is_cut_short:
            raise _too_small(settings, runner.budget.cost, "ended within the sweep")

    def _points(self) -> Iterator[PointSpec]:
        runner, settings = self._runner, self._settings
        for rate in self._rates():
            # A loader that calls the model could hand batches that the sweep's weights have made to the real run.
            self._loader_runs_the_network = runner.ranks.any(runner.feedback.loader_runs_the_network)
            if self._loader_runs_the_network:
                return
            yield PointSpec([(rate, settings.momentum)] * settings.updates_per_point, settings.validates_sweep)

    def _rates(self) -> Iterator[float]:
        """Yield the rates. The first few points show what a point costs, and so how many the budget pays for."""
        runner, settings, rates = self._runner, self._settings, self._planned
        yield rates[0]
        before = runner.budget.used
        yield from rates[1:MIN_SWEEP_POINTS]
        if runner.budget.limit < math.inf and len(rates) > MIN_SWEEP_POINTS:
            measured = (runner.budget.used - before) / runner.budget.used_per_update / (MIN_SWEEP_POINTS - 1)
            self._point_cost, whole = runner.ranks.first_value((measured, runner.updates_left() + runner.budget.cost))
            points = _affordable_points(settings, len(rates), self._point_cost, whole)
            indices = np.linspace(MIN_SWEEP_POINTS - 1, len(rates) - 1, points - MIN_SWEEP_POINTS + 1)
            rates = rates[:MIN_SWEEP_POINTS] + [rates[round(index)] for index in indices[1:]]
        yield from rates[MIN_SWEEP_POINTS:]
        analysis = self.analyze(diverged=False)
        if analysis.never_rose and (analysis.problem is None or analysis.may_hide_a_fall):
            yield from self._extra_rates(rates[-1], rates[-1] / rates[-2], round(_MAX_EXTENSION * len(rates)))

    def _extra_rates(self, rate: float, factor: float, max_points: int) -> Iterator[float]:
        needed = _min_updates_for_trials(self._settings) + self._point_cost
        for _ in range(max_points):
            if (rate := rate * factor) > self._settings.highest_lr or self._runner.updates_left() < needed:
                return
            yield rate

    @property
    def kept(self) -> slice:
        """The points that `skip_start` and `skip_end` leave."""
        return slice(self._settings.skip_start, max(len(self.lrs) - self._settings.skip_end, 0))

    def analyze(self, diverged: bool) -> SweepAnalysis:
        if self._loader_runs_the_network:
            return SweepAnalysis(_LOADER_RUNS_THE_NETWORK)
        analysis = analyze_sweep(self.lrs[self.kept], self.losses[self.kept], diverged)
        is_by_update = not self._settings.validates_sweep and self._runner.counter.count <= len(self.lrs)
        return replace(analysis, by_update=list(zip(self.lrs, self.losses, strict=True))) if is_by_update else analysis
