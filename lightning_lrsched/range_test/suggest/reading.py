"""What the raw losses of a sweep say. Only differences of losses are used, so an added constant changes nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from lightning_lrsched.range_test.suggest.curve import Array, finite_part, trend

FEWEST_POINTS, _COARSE = 5, 35
SIGNIFICANT = 3.0  # standard errors
_VALLEY_WIDTH = 0.1  # points within about this share of the fall from the lowest loss count as the valley's floor
_SEARCH_MARGIN = 0.5  # with no valley to go by, trials start this many decades below where the loss was last calm
_MEDIAN_OF_A_NORMAL = 0.6745  # the median of its magnitude, in standard deviations
_ERROR_OF_A_MEDIAN = 1.25  # over that of a mean

_FLAT = (
    "the loss is flat from {:.2g} to {:.2g}. Raise `max_lr`, or `updates_per_point` if the loss is noisy, and check"
    " that the parameters get gradients."
)
_RISING = (
    "the loss is rising from the start, or flat until it rises. Lower `min_lr`, or raise `updates_per_point` if the"
    " loss is noisy. A model that is already trained also gives this curve."
)


@dataclass(frozen=True)
class Reading:
    """Where a sweep's valley lies, and the scale of its losses.

    Attributes:
        problem: Why the curve alone allows no suggestion, and what to change. None if it does.
        may_hide_a_fall: Whether noise could hide a fall that trials would find.
        lowest_lr, highest_lr: The ends of the sweep.
        floor: The middle of the valley's floor, as the rate's logarithm to base 10. Or where to look for a valley.
        start: The loss before the rate had any effect.
        fall: How far below that the valley's floor lies.
        half_fall: Where the loss had first made half of that fall, like `floor`. Infinite if noise hides it.
        noise: The standard deviation of one point at the start.
        never_rose: Whether the loss was still at its lowest when the sweep ended.
        start_variance: That of `start`, as a share of one point's.
        by_update: (rate, loss) of each update from the first on, if each point was one update.
    """

    problem: str | None
    may_hide_a_fall: bool = False
    lowest_lr: float = 1.0
    highest_lr: float = 1.0
    floor: float = 0.0
    start: float = 0.0
    fall: float = 0.0
    half_fall: float = math.inf
    noise: float = 0.0
    never_rose: bool = False
    start_variance: float = 0.0
    by_update: Sequence[tuple[float, float]] = ()


def _soft_minimum(decades: Array, heights: Array, width: float) -> float:
    """The mean place of the lowest heights. Unlike the lowest one's place, it does not jump about a flat floor."""
    weights = np.exp(-(heights - heights.min()) / width)
    return float(weights @ decades / weights.sum())


def read_curve(lrs: ArrayLike, losses: ArrayLike, diverged: bool) -> Reading:
    """Find the valley, or the reason why there is none."""
    rates, values = finite_part(lrs, losses)
    count = len(values)
    if count < FEWEST_POINTS:
        if diverged:
            return Reading(f"the loss diverged after only {count} points. Lower `min_lr`, and check the first batches.")
        return Reading(f"{count} points are too short a curve to read. Raise `num_steps`; 100 is usual.")
    decades, values = np.log10(rates), np.clip(values, -1e100, 1e100)
    middle = trend(values)
    lowest = int(np.argmin(middle))
    noise = _noise(values[: max(count // 2, lowest, FEWEST_POINTS)])
    opening = values[: max(min(count // 3, lowest // 2), 1 if lowest < 3 else 3)]
    start = float(np.median(opening))
    fall = start - middle[lowest]
    has_risen = diverged or middle[-1] > middle[lowest] + max(SIGNIFICANT * noise, _VALLEY_WIDTH * fall)
    reading = partial(Reading, lowest_lr=float(rates[0]), highest_lr=float(rates[-1]), start=start, noise=noise)
    reading = partial(reading, never_rose=not has_risen, start_variance=_ERROR_OF_A_MEDIAN**2 / len(opening))
    # A coarse sweep has only a few points on its way down. If the loss then rises, the rate has clearly taken hold.
    needed = SIGNIFICANT / 2 if has_risen and count < _COARSE else SIGNIFICANT
    if fall > 0 and _fall_in_standard_errors(values[: lowest + 2], noise) > needed:
        floor = _soft_minimum(decades, (middle - middle[lowest]) / fall, _VALLEY_WIDTH)
        half_fall = decades[middle <= start - max(fall / 2, 2 * noise)].min(initial=math.inf)
        return reading(None, floor=floor, fall=float(fall), half_fall=float(half_fall))
    if not has_risen:
        return reading(_FLAT.format(rates[0], rates[-1]), noise > 0, floor=float(decades[-1]) - _SEARCH_MARGIN)
    edge = int(np.flatnonzero(middle <= start + 2 * noise).max(initial=0))
    return reading(_RISING, noise > 0 and edge >= FEWEST_POINTS, floor=float(decades[edge]) - _SEARCH_MARGIN)


def _noise(values: Array) -> float:
    """From second differences, which a smooth trend does not add to, and their median, which spikes do not."""
    return float(np.median(np.abs(np.diff(values, 2)))) / (_MEDIAN_OF_A_NORMAL * math.sqrt(6))


def _fall_in_standard_errors(values: Array, noise: float) -> float:
    """How far the last few points lie below the earlier ones."""
    scores = []
    for length in (3, 6, 12, len(values) // 3):
        length = max(min(length, len(values) // 2), 1)
        early, late = values[: max((len(values) - length) // 2, 1)], values[-length:]
        error = _ERROR_OF_A_MEDIAN * noise * math.sqrt(1 / len(early) + 1 / len(late))
        scores.append(float(np.median(early) - np.median(late)) / max(error, 1e-200))
    return max(scores)
