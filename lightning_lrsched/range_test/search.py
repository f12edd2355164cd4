"""`method="auto"`: a first answer from the sweep, refined by short trials. `docs/suggestion.md` gives the reasons.

Rates are handled in decades, and trials lie on whole quarter decades.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lightning_lrsched.range_test.reading import SIGNIFICANT, Reading, soft_minimum

_USUAL_SWEEP, _USUAL_TRIAL, _SHORTEST_TRIAL = 100, 50, 8
_RISE, _FALL = 0.15, 0.25  # shares of a trial

# Chosen on the benchmark's tuning tasks.
_SWEEP_MARGIN = 0.35
_FLOOR_WIDTH = 0.015
_MOMENTUM_MARGIN = 0.6


class Answer(NamedTuple):
    """A peak rate, and the rates that should train about as well."""

    suggestion: float
    good_range: tuple[float, float]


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


def with_trials(
    reading: Reading, run_trial: Callable[[float, int], float], allowed: Budget, momentum: float
) -> Answer | None:
    """The floor of the trials' valley. None if no trial got anywhere."""
    ends = math.ceil(4 * math.log10(reading.lowest_lr) - 1e-9), math.floor(4 * math.log10(reading.highest_lr) + 1e-9)
    scores: dict[int, float] = {}
    quarter: int | None = min(max(round(4 * (reading.floor - 0.1)), ends[0]), ends[1])
    while quarter is not None and ends[0] <= ends[1] and len(scores) < allowed.trials:
        scores[quarter] = run_trial(10 ** (quarter / 4), allowed.length)
        quarter = _next_quarter(scores, *ends)
    fall = reading.start - min(scores.values(), default=math.inf)
    # Where the sweep saw no fall, the trials have to show one that is more than noise.
    if not fall > (
        0 if reading.problem is None else SIGNIFICANT * reading.noise / math.sqrt(_FALL * max(allowed.length, 1))
    ):
        return None
    tried = np.array(sorted(scores)) / 4
    heights = np.minimum([(scores[quarter] - min(scores.values())) / fall for quarter in sorted(scores)], 1)
    places = np.linspace(tried[0], tried[-1], 201)
    curve = np.interp(places, tried, heights)
    best = soft_minimum(places, curve, _FLOOR_WIDTH)

    # If half a decade less leaves a trial far behind, the trials are short of time and favour a high rate. Under
    # heavy-ball momentum that rate is unstable in a full run, whose steps grow to 1 / (1 - momentum) times the size.
    hurry = float(np.interp(best - 0.5, tried, heights))
    middle = best - _MOMENTUM_MARGIN * hurry * -math.log10(max(1 - momentum, 0.03))
    # A clean sweep shows where the loss turns up. Only a trial that got lower than it did may lead further.
    if reading.problem is None and not reading.never_rose and 10 * reading.noise < fall < reading.fall:
        middle = min(middle, reading.floor)
    good = places[curve <= 5 * _FLOOR_WIDTH] + (middle - best)
    return _answer(reading, middle, good.min(initial=middle - 0.2), good.max(initial=middle + 0.1))


def _next_quarter(scores: dict[int, float], lowest: int, highest: int) -> int | None:
    """Outward by half decades until the best trial has a worse one on each side, then into the gaps."""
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
