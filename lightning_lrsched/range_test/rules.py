"""Read a rate off a curve by the customary rules, which are pure functions of (rates, smoothed losses).

Each rule reads the curve up to its first non-finite point, and gives None where it has no answer.

>>> lrs, losses = [1e-4, 1e-3, 1e-2, 1e-1, 1.0], [2.0, 1.9, 1.0, 0.8, 5.0]
>>> minimum(lrs, losses), steep(lrs, losses)
(0.01, 0.01)
"""

from bisect import bisect_left
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from lightning_lrsched.range_test.curve import finite_part

__all__ = ["minimum", "slide", "steep", "valley", "walk_back"]


def valley(lrs: ArrayLike, losses: ArrayLike) -> float | None:
    """Return the rate about half way along the longest strictly falling subsequence.

    >>> valley([1, 2, 3, 4, 5, 6, 7], [9, 9, 8, 7, 6, 5, 9])
    2.0
    """
    rates, values = finite_part(lrs, losses)
    tails: list[float] = []  # tails[k] ends the best falling subsequence of k + 1 points, negated
    end = 0
    for index, value in enumerate((-values).tolist()):
        length = bisect_left(tails, value)
        end = index if length == len(tails) else end
        tails[length : length + 1] = [value]
    depth = len(tails)
    return float(rates[max(end - depth + depth // 3 + depth // 6, 0)]) if depth else None


def steep(lrs: ArrayLike, losses: ArrayLike) -> float | None:
    """Return the rate with the most negative slope against the logarithm of the rate, by central differences.

    >>> steep([1, 10, 100, 1000], [4, 3, 0, 1])
    10.0
    """
    rates, values = finite_part(lrs, losses)
    if len(rates) < 2:
        return None
    # Not numpy's formula for uneven steps: its rounding would break ties differently from an even grid's.
    with np.errstate(all="ignore"):
        slopes = np.gradient(values) / np.gradient(np.log(rates))
    return float(rates[np.argmin(np.where(np.isnan(slopes), np.inf, slopes))])


def minimum(lrs: ArrayLike, losses: ArrayLike) -> float | None:
    """Return a tenth of the rate at the lowest loss.

    >>> minimum([1, 10, 100], [3, 1, 2])
    1.0
    """
    rates, values = finite_part(lrs, losses)
    return float(rates[np.argmin(values)]) / 10 if len(rates) else None


def slide(lrs: ArrayLike, losses: ArrayLike, width: int = 15, threshold: float = 0.005) -> float | None:
    """Slide a window of `width` points leftwards while the slopes at its ends differ by `threshold`, like fastai.

    >>> slide([1, 2, 3, 4, 5, 6], [5, 4, 3, 2, 4, 9], width=2)
    2.0
    """
    rates, values = finite_part(lrs, losses)
    if len(rates) <= width:
        return None
    with np.errstate(all="ignore"):
        slopes = np.gradient(values)
        settled = np.flatnonzero(~(np.abs(slopes[width:] - slopes[:-width]) > threshold))
    return float(rates[min(settled[-1] + 1, len(rates) - width - 1) if len(settled) else 0])


def walk_back(lrs: ArrayLike, losses: ArrayLike, loss_share: float = 0.9, rate_ratio: float = 10) -> float | None:
    """Walk left from the lowest loss, until the loss is clearly higher or the rate `rate_ratio` times lower.

    This rule compares losses by their ratio, so it has no answer unless all are positive.

    >>> walk_back([1, 2, 3, 4, 5], [9, 9, 2.1, 2, 9])
    3.0
    """
    rates, values = finite_part(lrs, losses)
    if not len(rates) or values.min() <= 0:
        return None
    best = int(np.argmin(values))
    left = np.arange(1, best)
    stops = left[(loss_share * values[left] > values[best]) | (rate_ratio * rates[left] < rates[best])]
    return float(rates[stops[-1] + 1] if len(stops) else rates[best] / rate_ratio)


RULES: dict[str, Callable[[ArrayLike, ArrayLike], float | None]] = {
    rule.__name__: rule for rule in (valley, steep, minimum, slide, walk_back)
}
