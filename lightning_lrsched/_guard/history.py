"""The losses that a run is judged by."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]

_HORIZON = 1000
_FIRST = 3  # the losses that tell where a run has started


@dataclass(frozen=True)
class History:
    """The last thousand finite losses that have led to the present weights.

    Attributes:
        rows: (moment, loss, rate) for each update. A moment is the count of batches after it.
        start: The level at which the run began.
        age: How many there have been since then.
        not_finite: The losses since the last finite one.
    """

    rows: Values = field(default_factory=partial(np.empty, (0, 3)))
    start: float | None = None
    age: int = 0
    not_finite: int = 0

    @property
    def moments(self) -> Values:
        """That of each loss."""
        return self.rows[:, 0]

    @property
    def losses(self) -> Values:
        """Oldest first."""
        return self.rows[:, 1]

    @property
    def rates(self) -> Values:
        """The rate of the update that followed each loss."""
        return self.rows[:, 2]

    def extended(self, rows: Values) -> "History":
        """With more rows, whose losses need not be finite."""
        finite = np.flatnonzero(np.isfinite(rows[:, 1]))
        not_finite = len(rows) - 1 - int(finite[-1]) if len(finite) else self.not_finite + len(rows)
        joined, start = np.concatenate([self.rows, rows[finite]]), self.start
        if start is None and len(joined) >= _FIRST:  # the first may be a bad batch, and the others already too high
            start = float(min(joined[0, 1], np.median(joined[:_FIRST, 1])))
        return History(joined[-_HORIZON:], start, self.age + len(finite), not_finite)

    def afresh(self, shift: float | None = 0.0) -> "History":
        """For a run that has changed. `shift` is what that has added to its losses, or None if nobody knows."""
        start = None if shift is None or self.start is None else self.start + shift
        return History(self.rows[:0], start, self.age)

    def as_data(self) -> dict[str, Any]:
        """Plain data."""
        return {**vars(self), "rows": self.rows.tolist()}

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "History":
        """The reverse."""
        return cls(np.reshape(np.array(data["rows"], float), (-1, 3)), data["start"], data["age"], data["not_finite"])
