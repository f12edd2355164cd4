"""A suggestion from a sweep or from a round of trials, with the reason to doubt it if there is one."""

import math
from typing import Literal, NamedTuple

from lightning_lrsched.range_test.suggest.corrections import (
    RANGE_ABOVE,
    RANGE_BELOW,
    Corrections,
    Evidence,
    range_scale,
)
from lightning_lrsched.range_test.suggest.reading import Reading
from lightning_lrsched.range_test.suggest.trials import USUAL_LENGTH, Round

# In decades.
_SWEEP_MARGIN = 0.35  # the sweep's loss answers late to a rate that is too high
_FURTHEST = 1.8  # of run length, past which the best rate has stopped falling
_RESOLUTION = 0.125  # half of the smallest step between two trials
_STILL_FALLING = 2.0  # from half of the sweep's fall to its lowest loss; self-supervised nets take 2.5 to 4
# Distances, as multiples of the weights' norm, in trials of the usual length.
_STALLED, _USUAL_DISTANCE, _LEARNING = 0.02, 0.05, 0.3

Doubt = Literal["no learning", "collapse", "unstable start"]


class Scope(NamedTuple):
    """What a search knows before its first trial.

    Attributes:
        highest_lr: The highest rate that it may try or suggest. The lowest is the sweep's first.
        run_length: The updates of the run that the rate is for, if they are known.
        configured_lr: The peak rate that the run would have without the test.
        momentum: Heavy-ball momentum, which sums gradients.
        has_fixed_steps, lacks_decay: See `Evidence`.
    """

    reading: Reading
    highest_lr: float
    run_length: int | None = None
    configured_lr: float = 0.0
    momentum: float = 0.0
    has_fixed_steps: bool = False
    lacks_decay: bool = False

    @property
    def quarters(self) -> tuple[int, int]:
        """The lowest and the highest rate that a trial can have, in quarter decades."""
        lowest, highest = 4 * math.log10(self.reading.lowest_lr), 4 * math.log10(self.highest_lr)
        return math.ceil(lowest - 1e-9), math.floor(highest + 1e-9)


class Answer(NamedTuple):
    """A peak rate, the rates among which the best one should lie, and what casts doubt on them.

    Attributes:
        updates: The length of the trials that it rests on, or 0.
        drop: The decades by which it lies below the trials' best rate.
        open_side: -1 or 1 if the best trial was the lowest or the highest.
        is_at_a_bound: Whether no trial may lie further out on that side.
    """

    suggestion: float
    good_range: tuple[float, float]
    updates: int = 0
    drop: float = 0.0
    doubt: Doubt | None = None
    open_side: int = 0
    is_at_a_bound: bool = False


def _around(scope: Scope, middle: float, below: float, above: float) -> Answer:
    rates = [float(f"{10**place:.3g}") for place in (middle, middle - below, middle + above)]
    rates = [min(max(rate, scope.reading.lowest_lr), scope.highest_lr) for rate in rates]
    return Answer(rates[0], (rates[1], rates[2]))


def from_sweep(reading: Reading) -> Answer | None:
    """Return the floor of the sweep's valley, less a margin."""
    if reading.problem is not None:
        return None
    answer = _around(Scope(reading, reading.highest_lr), reading.floor - _SWEEP_MARGIN, 1, 2 * _SWEEP_MARGIN)
    return answer._replace(doubt="collapse") if reading.floor - reading.half_fall > _STILL_FALLING else answer


def evidence_of(scope: Scope, trials: Round) -> Evidence:
    """Return what a round in which the model has learnt says about the run."""
    best = trials.best_decade
    return Evidence(
        best=best,
        extrapolation=min(max(math.log10((scope.run_length or math.inf) / trials.updates), 0), _FURTHEST),
        late_distance=math.log10(max(trials.best.late_distance, 1e-9)),
        # Where the weights have hardly moved, a loss that rises shows the start's instability, which passes.
        instability=float(trials.height(best + 0.35)) * min(trials.best.distance / _LEARNING, 1),
        momentum_gain=-math.log10(max(1 - scope.momentum, 1 / USUAL_LENGTH)),
        has_fixed_steps=scope.has_fixed_steps,
        lacks_decay=scope.lacks_decay,
    )


def from_trials(scope: Scope, trials: Round) -> Answer | None:
    """Return the best rate of the trials, lowered for the length of the run."""
    if not trials.has_learnt:
        return _guess(scope, trials)
    evidence, best, side = evidence_of(scope, trials), trials.best, trials.open_side
    drop, doubt = float(Corrections().drop(evidence)), _doubt(scope, trials)
    is_at_a_bound = best.quarter == scope.quarters[side > 0]
    middle = evidence.best - max(drop, 0.25 * (side < 0 and not is_at_a_bound))
    if doubt == "unstable start":
        middle = math.log10(best.lr * _USUAL_DISTANCE / best.distance)
    configured = scope.configured_lr
    is_as_good = scope.reading.lowest_lr <= configured <= scope.highest_lr and not (doubt or side)
    is_as_good = is_as_good and abs(math.log10(configured) - middle) < _RESOLUTION
    scale = float(range_scale(evidence.extrapolation))
    below, above = max(RANGE_BELOW * scale, side < 0), max(RANGE_ABOVE * scale, side > 0)
    suggestion, good_range, *_ = _around(scope, middle, below + bool(doubt), above + bool(doubt))
    return Answer(
        configured if is_as_good else suggestion, good_range, trials.updates, drop, doubt, side, is_at_a_bound
    )


def _doubt(scope: Scope, trials: Round) -> Doubt | None:
    best, reading = trials.best, scope.reading
    # SGD's steps grow with the gradient, and a pretrained net with a new head starts with very large gradients.
    if scope.momentum and trials.open_side < 1 and 0 < best.distance < _STALLED * min(trials.updates / USUAL_LENGTH, 1):
        return "unstable start"
    # Under momentum, the rate that leaves a plateau soonest is often one at which the full run breaks down.
    is_stuck_under_momentum = scope.momentum and reading.problem is not None and trials.hardly_fell
    if is_stuck_under_momentum or (trials.is_level and not _sweep_counts_for_more(scope, trials)):
        return "no learning"
    is_still_falling = max(reading.floor, best.quarter / 4) - reading.half_fall > _STILL_FALLING
    if is_still_falling and any(trial.distance > 1 for trial in trials.trials):
        return "collapse"
    return None


def _guess(scope: Scope, trials: Round) -> Answer | None:
    """Return a rate safely below where training broke down, unless nothing suggests that a longer run would learn."""
    if scope.reading.problem is not None and (scope.reading.never_rose or not trials.is_on_a_plateau):
        return None
    harmless = [trial.quarter for trial in trials.trials if not trials.is_harmful(trial)]
    edge = min(scope.reading.floor, (max(harmless, default=trials.trials[0].quarter) + 1) / 4)
    swept = from_sweep(scope.reading)
    doubt = swept.doubt if swept and _sweep_counts_for_more(scope, trials) else "no learning"
    return _around(scope, edge - 2 * _SWEEP_MARGIN, 1, 1.5)._replace(updates=trials.updates, doubt=doubt)


def _sweep_counts_for_more(scope: Scope, trials: Round) -> bool:
    """Return whether the sweep has shown learning, and the trials of so short a run cannot be expected to."""
    return scope.reading.problem is None and trials.updates < USUAL_LENGTH / 3
