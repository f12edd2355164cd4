"""Analyze the losses of a sweep. Only differences of losses are used, so an added constant changes nothing."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from statistics import median

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]

MIN_SWEEP_POINTS = 5
_COARSE_SWEEP_POINTS = 35  # a sweep with fewer points needs less evidence of a fall
SIGNIFICANT = 3.0  # standard errors
_VALLEY_WIDTH = 0.1  # points within about this share of the fall from the lowest loss count as the valley's floor
_SEARCH_MARGIN = 0.5  # with no valley to go by, trials start this many decades below the last rate before the loss rose
_NORMAL_MEDIAN_MAGNITUDE = 0.6745  # the median of a normal variable's magnitude, in standard deviations
_ERROR_OF_A_MEDIAN = 1.25  # as a multiple of the standard error of a mean

_LOSS_IS_FLAT = (
    "the loss is flat from {:.2g} to {:.2g}. Raise `max_lr`, or `updates_per_point` if the loss is noisy, and check"
    " that the parameters get gradients."
)
_LOSS_IS_RISING = (
    "the loss is rising from the start, or flat until it rises. Lower `min_lr`, or raise `updates_per_point` if the"
    " loss is noisy. A model that is already trained also gives this curve."
)

# These are for `DivergenceDetector`.
_NOISE_POINTS = 24  # the points that give the noise, before a high rate adds its own
_START_POINTS = 7  # the points whose median is the level at which the loss started
_CONFIRMING_POINTS = 3  # the points in a row that must be too high
_NOISE_FACTOR = 4  # noise alone rises by this many times its size in under 1% of sweeps
_DRIFT_ALLOWANCE = 10  # another optimizer moves the loss at any tested rate, as a GAN's opponent does
_SMALL_SAMPLE_ALLOWANCE = 10  # noise from n differences is raised by 10 / n, since a false stop ruins the test


def sweep_rates(min_lr: float, max_lr: float, points: int, mode: str, power: float) -> list[float]:
    """Return the rates of a sweep, with both ends.

    >>> sweep_rates(1, 5, 3, "power", 2)
    [1.0, 2.0, 5.0]
    """
    if mode == "exponential":
        rates = np.geomspace(min_lr, max_lr, points)
    else:
        rates = min_lr + (max_lr - min_lr) * np.linspace(0, 1, points) ** (power if mode == "power" else 1)
    rates[-1] = max_lr
    return [float(rate) for rate in rates]


class Smoother:
    """Computes an exponential moving average, which is either debiased or seeded with the first loss."""

    def __init__(self, weight: float, debiased: bool) -> None:
        self._weight, self._debiased = weight, debiased
        self._average, self._count = 0.0, 0

    def add(self, loss: float) -> float:
        """Add a loss, and return the new average."""
        self._count += 1
        step = self._weight / (1 - (1 - self._weight) ** self._count) if self._debiased else self._weight
        self._average = loss if self._count == 1 else self._average + step * (loss - self._average)
        return self._average


def finite_part(lrs: ArrayLike, losses: ArrayLike) -> tuple[Array, Array]:
    """Return the curve up to its first loss that is NaN or infinite."""
    rates, values = np.asarray(lrs, dtype=np.float64), np.asarray(losses, dtype=np.float64)
    broken = np.flatnonzero(~np.isfinite(values))
    end = broken[0] if len(broken) else len(values)
    return rates[:end], values[:end]


def trend(losses: Array) -> Array:
    """Return the median of each loss and its neighbours on both sides. Unlike a running average, it does not lag."""
    radius = min(max(len(losses) // 20, 1), 25)
    if len(losses) <= radius:
        return losses
    padded = np.concatenate([losses[radius:0:-1], losses, np.full(radius, losses[-1])])
    medians: Array = np.median(sliding_window_view(padded, 2 * radius + 1), axis=1)
    return medians


class DivergenceDetector:
    """Decides point by point whether the loss has diverged. NaN and infinity always count.

    The `"auto"` rule looks at differences only, so a constant added to the loss changes nothing: the loss has diverged
    when three points in a row lie further above its start than it ever fell below, and well outside its noise.
    A numeric threshold gives the customary rule: the smoothed loss exceeds that multiple of its best.
    """

    def __init__(
        self, threshold: float | str | None, min_points: int, smoother: Smoother, may_drift: bool = False
    ) -> None:
        self._threshold, self._min_points, self._smoother = threshold, min_points, smoother
        self._noise_factor = _NOISE_FACTOR * _DRIFT_ALLOWANCE if may_drift else _NOISE_FACTOR
        self._first_losses: list[float] = []
        self._recent: deque[float] = deque(maxlen=_CONFIRMING_POINTS)
        self._count = 0
        self._lowest = self._best_smoothed = math.inf

    def add(self, loss: float) -> bool:
        """Take the next loss, and return whether it has diverged."""
        if not math.isfinite(loss):
            return True
        self._count += 1
        self._recent.append(loss)
        if self._count <= _NOISE_POINTS:
            self._first_losses.append(loss)
        smoothed, last = self._smoother.add(loss), self._recent
        if self._count < self._min_points:
            return False
        self._best_smoothed = min(self._best_smoothed, smoothed)
        self._lowest = min(self._lowest, median(last))
        if self._threshold is None:
            return False
        if not isinstance(self._threshold, str):
            return smoothed > self._best_smoothed + (self._threshold - 1) * abs(self._best_smoothed)
        start, margin = self._start_and_margin(_CONFIRMING_POINTS)
        # With no noise to compare with, one rounding step up must not count: the loss has to keep rising.
        return min(last) > start + margin and (margin > 0 or all(a < b for a, b in pairwise(last)))

    def _start_and_margin(self, held_out: int) -> tuple[float, float]:
        """Return the starting level and the rise that counts as divergence, from all but the last `held_out` points."""
        earlier = self._first_losses[: max(self._count - held_out, 0)]
        if len(earlier) < 4:
            return 0.0, math.inf
        start = median(earlier[:_START_POINTS])
        jumps = sorted(abs(b - a) for a, b in pairwise(earlier))
        noise = jumps[len(jumps) * 2 // 3] * (1 + _SMALL_SAMPLE_ALLOWANCE / len(jumps))
        return start, max(start - self._lowest, self._noise_factor * noise)

    @property
    def is_exploding(self) -> bool:
        """Whether the latest loss alone is too high. An error leaves no time for it to be confirmed."""
        start, margin = self._start_and_margin(1)
        return margin < math.inf and self._recent[-1] > start + margin

    @property
    def has_fallen(self) -> bool:
        """Whether the rate has become high enough to lower the loss by more than the spread of the first points."""
        first = self._first_losses[:_START_POINTS]
        return bool(first) and self._lowest < 2 * min(first) - median(first)


@dataclass(frozen=True)
class SweepAnalysis:
    """Describes where a sweep's valley lies, and the scale of its losses.

    Attributes:
        problem: Why the curve alone allows no suggestion, and what to change. None if the curve has a valley.
        may_hide_a_fall: Whether noise could hide a fall that trials would find.
        lowest_lr, highest_lr: The ends of the sweep.
        floor: The middle of the valley's floor, as log10 of the rate. Without a valley, where trials should start.
        start: The loss before the rate had any effect.
        fall: How far below that the valley's floor lies.
        half_fall: Where the loss had first made half of that fall, as log10 of the rate. Infinite if noise hides it.
        noise: The standard deviation of one point at the start.
        never_rose: Whether the loss was still at its lowest when the sweep ended.
        start_variance: The variance of `start`, as a share of one point's variance.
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
    """Return a mean of `decades` that favours the lowest heights. On a flat floor it is steadier than the argmin."""
    weights = np.exp(-(heights - heights.min()) / width)
    return float(weights @ decades / weights.sum())


def analyze_sweep(lrs: ArrayLike, losses: ArrayLike, diverged: bool) -> SweepAnalysis:
    """Find the valley, or the reason why there is none."""
    rates, values = finite_part(lrs, losses)
    count = len(values)
    if count < MIN_SWEEP_POINTS:
        if diverged:
            return SweepAnalysis(
                f"the loss diverged after only {count} points. Lower `min_lr`, and check the first batches."
            )
        return SweepAnalysis(f"{count} points are too short a curve to read. Raise `num_steps`; 100 is usual.")
    decades, values = np.log10(rates), np.clip(values, -1e100, 1e100)
    smooth = trend(values)
    lowest = int(np.argmin(smooth))
    noise = _noise(values[: max(count // 2, lowest, MIN_SWEEP_POINTS)])
    opening = values[: max(min(count // 3, lowest // 2), 1 if lowest < 3 else 3)]
    start = float(np.median(opening))
    fall = start - smooth[lowest]
    has_risen = diverged or smooth[-1] > smooth[lowest] + max(SIGNIFICANT * noise, _VALLEY_WIDTH * fall)
    analysis = partial(SweepAnalysis, lowest_lr=float(rates[0]), highest_lr=float(rates[-1]), start=start, noise=noise)
    analysis = partial(analysis, never_rose=not has_risen, start_variance=_ERROR_OF_A_MEDIAN**2 / len(opening))
    # A coarse sweep has only a few points on its way down. If the loss then rises, the rate has clearly had an effect.
    needed = SIGNIFICANT / 2 if has_risen and count < _COARSE_SWEEP_POINTS else SIGNIFICANT
    if fall > 0 and _fall_in_standard_errors(values[: lowest + 2], noise) > needed:
        floor = _soft_minimum(decades, (smooth - smooth[lowest]) / fall, _VALLEY_WIDTH)
        half_fall = decades[smooth <= start - max(fall / 2, 2 * noise)].min(initial=math.inf)
        return analysis(None, floor=floor, fall=float(fall), half_fall=float(half_fall))
    if not has_risen:
        return analysis(_LOSS_IS_FLAT.format(rates[0], rates[-1]), noise > 0, floor=float(decades[-1]) - _SEARCH_MARGIN)
    edge = int(np.flatnonzero(smooth <= start + 2 * noise).max(initial=0))
    return analysis(
        _LOSS_IS_RISING, noise > 0 and edge >= MIN_SWEEP_POINTS, floor=float(decades[edge]) - _SEARCH_MARGIN
    )


def _noise(values: Array) -> float:
    """Estimate the noise's standard deviation. Second differences ignore a trend, and their median ignores spikes."""
    return float(np.median(np.abs(np.diff(values, 2)))) / (_NORMAL_MEDIAN_MAGNITUDE * math.sqrt(6))


def _fall_in_standard_errors(values: Array, noise: float) -> float:
    """Return how far the last few points lie below the earlier points."""
    scores = []
    for length in (3, 6, 12, len(values) // 3):
        length = max(min(length, len(values) // 2), 1)
        early, late = values[: max((len(values) - length) // 2, 1)], values[-length:]
        error = _ERROR_OF_A_MEDIAN * noise * math.sqrt(1 / len(early) + 1 / len(late))
        scores.append(float(np.median(early) - np.median(late)) / max(error, 1e-200))
    return max(scores)
