"""`method="auto"`: quick trials that refine the sweep's answer. `docs/suggestion.md` gives the reasons."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from lightning_lrsched.range_test.suggest.answer import Answer, Scope, from_idle_trials, from_stage, random_walk_drift
from lightning_lrsched.range_test.suggest.trials import Stage, Tried

USUAL_SWEEP, USUAL_TRIAL, SHORTEST_TRIAL = 100, 50, 8

# Chosen on the benchmark's tuning tasks. Margins are in decades.
FIRST_TRIAL_MARGIN = 0.1  # below the sweep's floor, where the best trial lies most often
_HOLD_MARGIN = 0.04  # above the trials' floor: their long hold is harsher than a run's decay
_MOMENTUM_MARGIN = 0.45  # for each decade by which momentum enlarges the step, and by which the run is longer
_RUSHED = 0.3  # the travel from which that margin counts in full
_CLEAN_SWEEP = 10  # a fall of this many times the noise shows reliably where the loss turns up


class Allowed(NamedTuple):
    """How many trials of how many updates."""

    trials: int
    length: int


def quick_trials(most_trials: int, length: int | None, swept: int, most_updates: float) -> Allowed:
    """50 updates a trial, and those that an early end of the sweep has saved, but `most_updates` in all."""
    updates = most_trials * USUAL_TRIAL + max(USUAL_SWEEP - swept, 0) if length is None else most_trials * length
    updates = math.floor(min(updates, most_updates))
    if length is not None:
        return Allowed(updates // length, length)
    trials = min(most_trials, max(updates // USUAL_TRIAL, min(4, updates // SHORTEST_TRIAL)))
    if trials <= 0 or trials < min(3, most_trials):  # two trials cannot bracket a rate
        return Allowed(0, 0)
    return Allowed(trials, min(updates // trials, 2 * USUAL_TRIAL))


def nearest_rate(scope: Scope, place: float) -> float | None:
    """The nearest quarter decade that a trial may lie on."""
    lowest, highest = scope.quarters
    return None if lowest > highest else 10 ** (min(max(round(4 * place), lowest), highest) / 4)


class Bracketing:
    """Goes outward from the sweep's floor until the best trial has a worse one on each side, then fills the gaps."""

    def __init__(self, scope: Scope, allowed: Allowed) -> None:
        self._scope, self._allowed = scope, allowed

    def stage(self, tried: Sequence[Tried]) -> Stage:
        """Its trials, against the start of the sweep."""
        return Stage(tried, self._scope.reading, self._scope.reading.start)

    def next_trial(self, tried: Sequence[Tried], left: float) -> tuple[float, int] | None:
        if len(tried) >= self._allowed.trials or left < self._allowed.length:
            return None
        if tried:
            lr = self.stage(tried).next_rate(*self._scope.quarters, fills_gaps=True)
        else:
            lr = nearest_rate(self._scope, self._scope.reading.floor - FIRST_TRIAL_MARGIN)
        return None if lr is None else (lr, self._allowed.length)

    def answer(self, tried: Sequence[Tried]) -> Answer | None:
        scope, reading, stage = self._scope, self._scope.reading, self.stage(tried)
        if not stage.has_learnt:
            return from_idle_trials(scope, stage)
        floor, reach = stage.soft_floor, scope.reach(stage.updates)
        # If half a decade less leaves a trial far behind, the trials are short of time and favour a high rate. Under
        # heavy-ball momentum that rate is unstable in a full run, whose steps grow by 1 / (1 - momentum).
        hurry = float(stage.height(floor - 0.5)) * min(stage.best.travel / _RUSHED, 1)
        for_momentum = _MOMENTUM_MARGIN * hurry * math.log10(scope.memory) * reach
        floor += _HOLD_MARGIN
        middle = floor - max(for_momentum, random_walk_drift(stage) * reach)
        # A clean sweep shows where the loss turns up. Only a trial that got lower than it did may lead further.
        is_clean = reading.problem is None and not reading.never_rose and _CLEAN_SWEEP * reading.noise < stage.fall
        if is_clean and stage.fall < reading.fall and reading.floor < middle:
            floor, middle = floor - (middle - reading.floor), reading.floor
        return from_stage(scope, stage, floor, middle)
