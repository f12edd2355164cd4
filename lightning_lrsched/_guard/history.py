"""The recent updates that a run is judged by."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]

COLUMNS = 6
_HORIZON = 1000
_FIRST = 3  # losses that tell the starting level


@dataclass(frozen=True)
class History:
    """The last thousand updates with a finite loss that led to the present weights.

    Attributes:
        rows: The batch count, loss, learning rate, gradient norm, change and weight norm of each update.
        start: The level of the loss when the run began.
        age: The number of updates with a finite loss since the run began.
        not_finite: The number of losses since the last finite loss.
        start_norm: The weight norm of the run's first update, or 0 until that is known.
    """

    rows: Values = field(default_factory=partial(np.empty, (0, COLUMNS)))
    start: float | None = None
    age: int = 0
    not_finite: int = 0
    start_norm: float = 0.0

    @property
    def batches(self) -> Values:
        """The number of batches that the run had finished after each update."""
        return self.rows[:, 0]

    @property
    def losses(self) -> Values:
        """The loss of each update, oldest first."""
        return self.rows[:, 1]

    @property
    def rates(self) -> Values:
        """The learning rate of each update."""
        return self.rows[:, 2]

    @property
    def gradient_norms(self) -> Values:
        """The norm of each update's gradient, before the spike filter."""
        return self.rows[:, 3]

    def update_sizes(self, largest_norm: float) -> Values:
        """Return how far each update moved the weights, as a share of their norm, or of `largest_norm` if less."""
        norms = np.minimum(self.rows[:, 5], largest_norm or np.inf)
        sizes: Values = np.divide(self.rows[:, 4], norms, out=np.zeros(len(norms)), where=norms > 0)
        return np.nan_to_num(sizes, nan=1e6).clip(max=1e6)

    def extended(self, rows: Values) -> "History":
        """Return this history with more rows, whose losses need not be finite."""
        finite = np.flatnonzero(np.isfinite(rows[:, 1]))
        not_finite = len(rows) - 1 - int(finite[-1]) if len(finite) else self.not_finite + len(rows)
        joined, start = np.concatenate([self.rows, rows[finite]]), self.start
        if start is None and len(joined) >= _FIRST:  # the first may be a bad batch, and the others already too high
            start = float(min(joined[0, 1], np.median(joined[:_FIRST, 1])))
        start_norm = self.start_norm or (float(joined[0, 5]) if len(joined) else 0.0)
        return History(joined[-_HORIZON:], start, self.age + len(finite), not_finite, start_norm)

    def restarted(self, shift: float | None = 0.0) -> "History":
        """Return an empty history, for a run whose losses have changed by `shift`, or by an unknown amount if None."""
        start = None if shift is None or self.start is None else self.start + shift
        return History(self.rows[:0], start, self.age, start_norm=self.start_norm)
