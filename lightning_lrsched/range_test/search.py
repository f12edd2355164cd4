"""`method="auto"`: a first answer from the sweep, refined by short trial runs. `docs/suggestion.md` gives the reasons."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lightning_lrsched.range_test.reading import Reading, soft_minimum

MOST_UPDATES = 350
_FULL_TRIAL, _SHORTEST_TRIAL, _FEWEST_TRIALS = 50, 8, 3
_SCORED_SHARE = 0.4
_FLOOR_WIDTH = 0.02
P = dict(s0=0.15, sm=0.5, t0=0.0, tm=0.4, tl=0.1, x0=0.1, cap=9, step=2, margin=0.0, z=1.0)


class Answer(NamedTuple):
    """A peak rate, and the rates that should train about as well."""

    suggestion: float
    good_range: tuple[float, float]


class Budget(NamedTuple):
    """How many trials of how many updates."""

    trials: int
    length: int


def budget(most_trials: int, length: int | None, run_length: int | None, swept: int) -> Budget:
    """What the sweep has left of 350 updates, and at most half of the run. A long sweep is not charged for."""
    updates = MOST_UPDATES - min(swept, 100) if length is None else most_trials * length
    updates = max(updates, (most_trials - 1) * _FULL_TRIAL) if length is None else updates
    updates = updates if run_length is None else min(updates, run_length // 2)
    if length is not None:
        return Budget(updates // length, length)
    trials = min(most_trials, max(updates // _FULL_TRIAL, min(4, updates // _SHORTEST_TRIAL)))
    if trials == 0 or trials < min(_FEWEST_TRIALS, most_trials):
        return Budget(0, 0)
    return Budget(trials, min(updates // trials, 2 * _FULL_TRIAL))


def trial_shape(updates: int) -> list[float]:
    """A quick rise, a long hold that tests whether the rate is stable, and a fall that lets the loss settle."""
    rise, fall = math.ceil(0.15 * updates), math.ceil(0.25 * updates)
    return [min((index + 1) / rise, 1.0, (updates - index) / fall) for index in range(updates)]


def trial_score(losses: Sequence[float]) -> float:
    """The mean of the last losses. Every trial sees the same batches, so their noise cancels in a comparison."""
    return float(np.mean(losses[-math.ceil(_SCORED_SHARE * len(losses)) :]))


def _momentum_decades(momentum: float) -> float:
    """Heavy-ball momentum enlarges the step by 1 / (1 - momentum), but only once gradients agree for that long."""
    return -math.log10(max(1 - momentum, 0.01))


def _answer(reading: Reading, decade: float, below: float, above: float) -> Answer:
    lowest, highest = 10**reading.first, 10**reading.last
    middle, low, high = (
        min(max(float(f"{10**place:.3g}"), lowest), highest) for place in (decade, decade - below, decade + above)
    )
    return Answer(middle, (low, high))


def from_sweep(reading: Reading, momentum: float) -> Answer | None:
    """The floor of the sweep's valley, less a margin."""
    if reading.problem is not None:
        return None
    return _answer(reading, reading.floor - P["s0"] - P["sm"] * _momentum_decades(momentum), 0.4, 0.15)


def with_trials(
    reading, run_trial: Callable[[float, int], float], allowed: Budget, momentum: float, run_length: int | None
) -> Answer | None:
    if not allowed.trials:
        return None
    scores: dict[int, float] = {}
    lowest, highest = math.ceil(4 * reading.first - 1e-9), math.floor(4 * reading.last + 1e-9)
    q = min(max(round(4 * (reading.floor - P["x0"])), lowest), highest)
    while q is not None and len(scores) < allowed.trials:
        scores[q] = run_trial(10 ** (q / 4), allowed.length)
        q = _next(scores, lowest, highest, reading.start)
    places = np.array(sorted(scores)) / 4
    values = np.array([scores[q] for q in sorted(scores)])
    fall = reading.start - values.min()
    if not fall > (P["z"] * reading.noise if reading.problem else 0):
        return None
    heights = np.minimum((values - values.min()) / fall, 1)
    grid = np.linspace(places[0], places[-1], 201)
    curve = np.interp(grid, places, np.sqrt(heights)) ** 2 if P.get("sq") else np.interp(grid, places, heights)
    best = soft_minimum(grid, curve, P.get("w", _FLOOR_WIDTH))
    length = math.log10((run_length or 1000) / allowed.length / 10)
    decade = best - P["t0"] - P["tm"] * _momentum_decades(momentum) - P["tl"] * length
    bad = places[(places > best) & (heights > 0.5)]
    if len(bad):
        decade = min(decade, bad[0] - P["margin"])
    if not reading.problem and not reading.never_rose:
        decade = min(decade, reading.floor + P["cap"])
    return _answer(reading, decade, 0.3, 0.15)


def _next(scores, lowest, highest, start):
    best = min(sorted(scores), key=scores.__getitem__)
    below = max((q for q in scores if q < best), default=None)
    above = min((q for q in scores if q > best), default=None)
    step = P["step"]
    if below is None and best > lowest:
        return max(best - (step if math.isfinite(scores[best]) else 4), lowest)
    if above is None and best < highest:
        return min(best + step, highest)
    sides = sorted((q for q in (below, above) if q is not None), key=scores.__getitem__, reverse=bool(P.get("worse")))
    for side in sides:
        if abs(side - best) > 1:
            return (best + side) // 2
    for q in (best - 2, best + 2, best - 3, best + 3):
        if q not in scores and lowest <= q <= highest:
            return q
    return None
