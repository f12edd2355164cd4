"""From the best rate of short trials to the best rate of the whole run. `docs/suggestion.md` gives the reasons.

`python -m tests.benchmarks.suggestion.fit` refits every constant in this file. Rates, lengths and distances
are in decades (log10).
"""

from typing import Any, NamedTuple

import numpy as np

RANGE_BELOW, RANGE_ABOVE = 0.64, 0.38  # of `good_range`, for a run as short as its trials


class Evidence(NamedTuple):
    """What the last round of trials has shown. The fitting script passes an array in each field.

    Attributes:
        best: The rate at which the trials did best.
        extrapolation: How much longer the run is than the trials.
        late_distance: How far the best trial moved the weights in its second half, relative to their norm.
        instability: From 0 to 1, how much a trial loses at twice the best rate.
        momentum_gain: The factor by which heavy-ball momentum enlarges the steps.
        has_fixed_steps: Whether the size of an update is independent of the gradient, as Lion's and Muon's is.
        lacks_decay: Whether the trials have lowered their rate at the end, and the run will not.
    """

    best: Any
    extrapolation: Any
    late_distance: Any
    instability: Any
    momentum_gain: Any
    has_fixed_steps: Any
    lacks_decay: Any


class Corrections(NamedTuple):
    """How far each kind of evidence lowers the rate."""

    random_walk: float = 0.78
    harmless_walk: float = 0.59
    fixed_steps: float = 0.29
    momentum: float = 0.28
    no_decay: float = 0.23

    def drop(self, evidence: Evidence) -> Any:
        """Return the decades by which the run's best rate lies below that of the trials."""
        # Weights that still move late in a trial go on like a random walk, which grows with the root of its length.
        walk = np.maximum(evidence.late_distance + evidence.extrapolation / 2 - self.harmless_walk, 0)
        walk = walk * np.minimum(evidence.extrapolation, 1)  # a trial as long as the run needs no correction
        for_each_decade = (
            self.fixed_steps * evidence.has_fixed_steps
            + self.momentum * evidence.momentum_gain * evidence.instability
            + self.no_decay * evidence.lacks_decay
        )
        return self.random_walk * walk + for_each_decade * evidence.extrapolation


def range_scale(extrapolation: Any) -> Any:
    """Return the factor by which the error of a suggestion grows with the length of the run."""
    return np.sqrt(1 + extrapolation)
