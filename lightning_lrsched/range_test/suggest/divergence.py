"""Deciding, point by point, whether a loss has diverged."""

import math
from collections import deque
from itertools import pairwise
from statistics import median

from lightning_lrsched.range_test.suggest.curve import Smoother

_OPENING = 24  # the points that give the noise, before a high rate adds its own
_START = 7  # the points whose median is the level at which the loss started
_CONFIRM = 3  # the points in a row that must be too high
_NOISES = 4  # noise alone passes this in under 1% of sweeps
_DRIFT_ALLOWANCE = 10  # another optimizer moves the loss whatever this one's rate is, as a GAN's opponent does
_CALM_BY_CHANCE = 10  # n jumps count 1 + this / n times their size, because a false stop costs the whole test


class DivergenceWatch:
    """NaN and infinity always count.

    The `"auto"` rule looks at differences only, so a constant added to the loss changes nothing: the loss has diverged
    when three points in a row lie further above its start than it ever fell below, and well outside its noise.
    A number is the customary rule: the smoothed loss exceeds that multiple of its best.
    """

    def __init__(
        self, threshold: float | str | None, min_points: int, smoother: Smoother, may_drift: bool = False
    ) -> None:
        self._threshold, self._min_points, self._smoother = threshold, min_points, smoother
        self._noises = _NOISES * _DRIFT_ALLOWANCE if may_drift else _NOISES
        self._opening: list[float] = []
        self._recent: deque[float] = deque(maxlen=_CONFIRM)
        self._count = 0
        self._lowest = self.best = math.inf

    def add(self, loss: float) -> bool:
        """Take the next loss. Returns whether to stop."""
        if not math.isfinite(loss):
            return True
        self._count += 1
        self._recent.append(loss)
        if self._count <= _OPENING:
            self._opening.append(loss)
        smoothed, last = self._smoother.add(loss), self._recent
        if self._count < self._min_points:
            return False
        self.best, self._lowest = min(self.best, smoothed), min(self._lowest, median(last))
        if self._threshold is None:
            return False
        if not isinstance(self._threshold, str):
            return smoothed > self.best + (self._threshold - 1) * abs(self.best)
        start, margin = self._start_and_margin(_CONFIRM)
        # With no noise to compare with, one rounding step up must not count: the loss has to keep rising.
        return min(last) > start + margin and (margin > 0 or all(a < b for a, b in pairwise(last)))

    def _start_and_margin(self, held_out: int) -> tuple[float, float]:
        """From all points but the last `held_out`."""
        earlier = self._opening[: max(self._count - held_out, 0)]
        if len(earlier) < 4:
            return 0.0, math.inf
        start = median(earlier[:_START])
        jumps = sorted(abs(b - a) for a, b in pairwise(earlier))
        noise = jumps[len(jumps) * 2 // 3] * (1 + _CALM_BY_CHANCE / len(jumps))
        return start, max(start - self._lowest, self._noises * noise)

    @property
    def is_exploding(self) -> bool:
        """Whether the latest loss alone is too high. An error leaves no time for it to be confirmed."""
        start, margin = self._start_and_margin(1)
        return margin < math.inf and self._recent[-1] > start + margin

    @property
    def has_moved(self) -> bool:
        """Whether the rate has become high enough to lower the loss by more than the spread of the first points."""
        first = self._opening[:_START]
        return bool(first) and self._lowest < 2 * min(first) - median(first)
