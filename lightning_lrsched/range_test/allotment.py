"""How the updates of a test are shared between its sweep and its trials."""

import math

from lightning_lrsched.range_test.budget import BudgetTooSmallError, budget_in_updates
from lightning_lrsched.range_test.settings import Settings
from lightning_lrsched.range_test.suggest.search import USUAL_SWEEP, USUAL_TRIAL, Allowed, quick_trials
from lightning_lrsched.schedules.durations import parse_duration
from lightning_lrsched.schedules.run import Run

_COARSEST_SWEEP, _SWEEP_SHARE = 24, 0.4  # points, and the most of a budget that the usual sweep takes
_FEWEST_TRIALS, _SHORTEST_TRIAL = 3, 12  # that can bracket a rate


def least_for_trials(settings: Settings) -> int:
    """The updates without which they are of no use."""
    return min(settings.trials, _FEWEST_TRIALS) * (settings.trial_steps or _SHORTEST_TRIAL) if settings.searches else 0


def require_enough(settings: Settings, run: Run, window: int) -> None:
    """Refuse a budget that is known to be too small. What validation and time cost shows only in the test."""
    updates = budget_in_updates(settings.budget, run, window)
    points = 2 if parse_duration(settings.num_steps).measured_on else settings.points(run)
    affordable_points(settings, points, settings.updates_per_point, updates)


def affordable_points(settings: Settings, points: int, point_cost: float, updates: float) -> int:
    """The points of the sweep under a budget of `updates`. Only the default sweep is made coarser."""
    fewest, for_trials = _COARSEST_SWEEP if settings.is_default("num_steps") else points, least_for_trials(settings)
    if updates < (needed := fewest * point_cost + for_trials):
        raised = [name for name in ("num_steps", "updates_per_point", "trial_steps") if not settings.is_default(name)]
        raise BudgetTooSmallError(settings.budget, updates, needed, raised + ["val_batches"] * settings.validates)
    share = min(_SWEEP_SHARE * updates if for_trials else updates, updates - for_trials)
    return max(math.floor(min(share / point_cost, points)), fewest)


def without_a_budget(settings: Settings, swept: int, extra: int, run_length: float) -> Allowed:
    """The trials after a sweep of `swept` updates. They pay for the `extra` ones with which it went past `max_lr`."""
    most = math.inf if settings.trial_steps else settings.trials * USUAL_TRIAL + max(USUAL_SWEEP - swept, -extra)
    return quick_trials(settings.trials, settings.trial_steps, swept, min(most, run_length / 2))


def most_updates(settings: Settings, points: int) -> int:
    """Of a test without a budget, whose sweep runs to its end."""
    for_trials = settings.trials * (settings.trial_steps or USUAL_TRIAL) if settings.searches else 0
    swept = points * settings.updates_per_point
    return (max(swept, USUAL_SWEEP) if for_trials and not settings.trial_steps else swept) + for_trials
