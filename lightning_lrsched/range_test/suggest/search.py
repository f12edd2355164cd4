"""`method="auto"`: a first answer from the sweep, refined by short trials. `docs/suggestion.md` gives the reasons.

Rates are handled in decades, and trials lie on whole quarter decades.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from lightning_lrsched.range_test.suggest.reading import SIGNIFICANT, Reading, soft_minimum

_USUAL_SWEEP, _USUAL_TRIAL, _SHORTEST_TRIAL = 100, 50, 8
_RISE, _FALL = 0.15, 0.25  # shares of a trial

# Chosen on the benchmark's tuning tasks. Margins are in decades, heights in shares of the loss's whole fall.
_SWEEP_MARGIN = 0.35  # the loss answers late to a rate that is too high
_FIRST_TRIAL_MARGIN = 0.1  # below the sweep's floor, where the best trial lies most often
_FLOOR_WIDTH = 0.015  # trials within about this height of the best count as its floor
_GOOD_HEIGHT = 5 * _FLOOR_WIDTH  # and within this as good
_GOOD_BELOW, _GOOD_ABOVE = 0.2, 0.1  # the least width of the good range, since trials are a quarter decade apart
_MOMENTUM_MARGIN = 0.6  # of the decades by which heavy-ball momentum enlarges the step
_LEAST_FRICTION = 0.03  # a trial is too short to feel a momentum above 0.97
_CLEAN_SWEEP = 10  # a fall of this many times the noise shows reliably where the loss turns up

Scores = Mapping[float, float]  # each trial's loss, by its peak rate


class Answer(NamedTuple):
    """A peak rate, and the rates that should train about as well."""

    suggestion: float
    good_range: tuple[float, float]


class Policy(Protocol):
    """Decides from the trials so far, and never runs one."""

    def next_trial(self, scores: Scores) -> tuple[float, int] | None:
        """(peak rate, updates) of the trial to run now, or None when the search is over."""

    def answer(self, scores: Scores) -> Answer | None:
        """None if no trial got anywhere."""


class Budget(NamedTuple):
    """How many trials of how many updates."""

    trials: int
    length: int


def budget(most_trials: int, length: int | None, run_length: int | None, swept: int) -> Budget:
    """50 updates a trial, and those that an early end of the sweep has saved. Never more than half of the run."""
    updates = most_trials * _USUAL_TRIAL + max(_USUAL_SWEEP - swept, 0) if length is None else most_trials * length
    updates = updates if run_length is None else min(updates, run_length // 2)
    if length is not None:
        return Budget(updates // length, length)
    trials = min(most_trials, max(updates // _USUAL_TRIAL, min(4, updates // _SHORTEST_TRIAL)))
    if trials == 0 or trials < min(3, most_trials):  # two trials cannot bracket a rate
        return Budget(0, 0)
    return Budget(trials, min(updates // trials, 2 * _USUAL_TRIAL))


def trial_shape(updates: int) -> list[float]:
    """A quick rise, a long hold that tests whether the rate is stable, and a fall that lets the loss settle."""
    rise, fall = math.ceil(_RISE * updates), math.ceil(_FALL * updates)
    return [min((index + 1) / rise, 1.0, (updates - index) / fall) for index in range(updates)]


def trial_score(losses: Sequence[float]) -> float:
    """The mean loss of the fall. Every trial sees the same batches, so their noise cancels in a comparison."""
    return float(np.mean(losses[-math.ceil(_FALL * len(losses)) :]))


def _answer(reading: Reading, middle: float, low: float, high: float) -> Answer:
    rates = [
        min(max(float(f"{10**place:.3g}"), reading.lowest_lr), reading.highest_lr) for place in (middle, low, high)
    ]
    return Answer(rates[0], (rates[1], rates[2]))


def from_sweep(reading: Reading) -> Answer | None:
    """The floor of the sweep's valley, less a margin: the loss answers late to a rate that is too high."""
    if reading.problem is not None:
        return None
    middle = reading.floor - _SWEEP_MARGIN
    return _answer(reading, middle, middle - _SWEEP_MARGIN, reading.floor)


class Bracketing:
    """Goes outward from the sweep's floor until the best trial has a worse one on each side, then fills the gaps."""

    def __init__(self, reading: Reading, allowed: Budget, momentum: float) -> None:
        self._reading, self._allowed, self._momentum = reading, allowed, momentum
        self._lowest = math.ceil(4 * math.log10(reading.lowest_lr) - 1e-9)
        self._highest = math.floor(4 * math.log10(reading.highest_lr) + 1e-9)

    def next_trial(self, scores: Scores) -> tuple[float, int] | None:
        if self._lowest > self._highest or len(scores) >= self._allowed.trials:
            return None
        first = min(max(round(4 * (self._reading.floor - _FIRST_TRIAL_MARGIN)), self._lowest), self._highest)
        quarter = _next_quarter(_by_quarter(scores), self._lowest, self._highest) if scores else first
        return None if quarter is None else (10 ** (quarter / 4), self._allowed.length)

    def answer(self, scores: Scores) -> Answer | None:
        reading, losses = self._reading, _by_quarter(scores)
        lowest = min(losses.values(), default=math.inf)
        fall = reading.start - lowest
        # Where the sweep saw no fall, the trials have to show one that is more than noise.
        noise = SIGNIFICANT * reading.noise / math.sqrt(_FALL * max(self._allowed.length, 1))
        if not fall > (0 if reading.problem is None else noise):
            return None
        tried = np.array(list(losses)) / 4
        heights = np.minimum([(loss - lowest) / fall for loss in losses.values()], 1)
        places = np.linspace(tried[0], tried[-1], 201)
        curve = np.interp(places, tried, heights)
        best = soft_minimum(places, curve, _FLOOR_WIDTH)

        # If half a decade less leaves a trial far behind, the trials are short of time and favour a high rate. Under
        # heavy-ball momentum that rate is unstable in a full run, whose steps grow by 1 / (1 - momentum).
        hurry = float(np.interp(best - 0.5, tried, heights))
        middle = best - _MOMENTUM_MARGIN * hurry * -math.log10(max(1 - self._momentum, _LEAST_FRICTION))
        # A clean sweep shows where the loss turns up. Only a trial that got lower than it did may lead further.
        if reading.problem is None and not reading.never_rose and _CLEAN_SWEEP * reading.noise < fall < reading.fall:
            middle = min(middle, reading.floor)
        good = places[curve <= _GOOD_HEIGHT] + (middle - best)
        return _answer(reading, middle, good.min(initial=middle - _GOOD_BELOW), good.max(initial=middle + _GOOD_ABOVE))


def _by_quarter(scores: Scores) -> dict[int, float]:
    return {round(4 * math.log10(lr)): scores[lr] for lr in sorted(scores)}


def _next_quarter(scores: dict[int, float], lowest: int, highest: int) -> int | None:
    best = min(sorted(scores), key=scores.__getitem__)
    below = max((quarter for quarter in scores if quarter < best), default=None)
    above = min((quarter for quarter in scores if quarter > best), default=None)
    if below is None and best > lowest:
        return max(best - (2 if math.isfinite(scores[best]) else 4), lowest)
    if above is None and best < highest:
        return min(best + 2, highest)
    neighbours = sorted((quarter for quarter in (below, above) if quarter is not None), key=scores.__getitem__)
    wanted = [(best + neighbour) // 2 for neighbour in neighbours] + [best - 2, best + 2]
    return next((quarter for quarter in wanted if quarter not in scores and lowest <= quarter <= highest), None)
