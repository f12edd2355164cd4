"""The rates of a sweep, and the averages of its losses."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]


def sweep_rates(min_lr: float, max_lr: float, points: int, mode: str, power: float) -> list[float]:
    """Both ends are included.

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
    """An exponential average: corrected for its start at zero, or seeded with the first loss."""

    def __init__(self, weight: float, debiased: bool) -> None:
        self._weight, self._debiased = weight, debiased
        self._average, self._count = 0.0, 0

    def add(self, loss: float) -> float:
        """The average with this loss in it."""
        self._count += 1
        step = self._weight / (1 - (1 - self._weight) ** self._count) if self._debiased else self._weight
        self._average = loss if self._count == 1 else self._average + step * (loss - self._average)
        return self._average


def finite_part(lrs: ArrayLike, losses: ArrayLike) -> tuple[Array, Array]:
    """The curve up to its first loss that is NaN or infinite."""
    rates, values = np.asarray(lrs, dtype=np.float64), np.asarray(losses, dtype=np.float64)
    broken = np.flatnonzero(~np.isfinite(values))
    end = broken[0] if len(broken) else len(values)
    return rates[:end], values[:end]


def trend(losses: Array) -> Array:
    """The median of each loss and its neighbours on both sides. Unlike a running average, it does not lag."""
    reach = min(max(len(losses) // 20, 1), 25)
    if len(losses) <= reach:
        return losses
    padded = np.concatenate([losses[reach:0:-1], losses, np.full(reach, losses[-1])])
    middle: Array = np.median(sliding_window_view(padded, 2 * reach + 1), axis=1)
    return middle
