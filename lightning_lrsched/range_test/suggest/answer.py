"""From the floor of short trials to a rate for the whole run. `docs/suggestion.md` gives the reasons.

The constants were chosen on the benchmark's tuning tasks. Places and margins are in decades.
"""

import math
from typing import NamedTuple

from lightning_lrsched.range_test.suggest.reading import Reading
from lightning_lrsched.range_test.suggest.trials import Stage

_SWEEP_MARGIN = 0.35  # the loss answers late to a rate that is too high
_BLIND_MARGIN = 0.65  # below the sweep's floor, where no trial has learnt anything
_OPEN_MARGIN = 0.25  # below a best trial that was also the lowest
_LEAST_FRICTION = 0.03  # a trial is too short to feel a momentum above 0.97
_FURTHEST = 1.8  # decades of length, past which the best rate has stopped drifting
_SIGN_DRIFT, _WANDER_DRIFT = 0.5, 0.5  # a random walk of n steps gets as far at n ** -0.5 times the rate
_WANDER_FROM, _WANDER_FULLY, _WANDER_UPDATES = 2.0, 6.0, 50  # travels, and the updates in which they are made
_GOOD, _WIDER_IF_LONGER = 0.38, 0.14  # on each side of the suggestion, and more for each decade of length
_WIDER_BELOW = 0.2  # what trials miss, such as overfitting, mostly lowers the best rate
_WIDER_IF_FLAT, _WIDER_IN_DOUBT = 0.5, 1.0  # past an outermost trial that was good, and that was the best


class Scope(NamedTuple):
    """What a search knows before its first trial.

    Attributes:
        highest_lr: The highest rate that it may try or suggest. The lowest is the sweep's first.
        run_length: The updates of the run that the rate is for, if they are known.
        momentum: Heavy-ball momentum, which sums gradients.
    """

    reading: Reading
    highest_lr: float
    run_length: int | None = None
    momentum: float = 0.0

    @property
    def quarters(self) -> tuple[int, int]:
        """The lowest and the highest that a trial can lie on."""
        lowest, highest = 4 * math.log10(self.reading.lowest_lr), 4 * math.log10(self.highest_lr)
        return math.ceil(lowest - 1e-9), math.floor(highest + 1e-9)

    @property
    def memory(self) -> float:
        """The gradients that momentum sums into each step."""
        return 1 / max(1 - self.momentum, _LEAST_FRICTION)

    def reach(self, updates: int) -> float:
        """The decades by which the run is longer than trials of `updates`. One of unknown length counts as long."""
        return min(max(math.log10((self.run_length or math.inf) / updates), 0), _FURTHEST)


class Answer(NamedTuple):
    """A peak rate, the rates that should train about as well, and what casts doubt on them.

    Attributes:
        updates: Those of the trials that it rests on, or 0.
        open_side: -1 or 1 if the best trial was the lowest or the highest.
        is_at_a_bound: Whether no trial may lie further out on that side.
        has_learnt: False if there were trials, and they did not tell good rates from bad.
        allowance: The decades by which it lies below the trials' floor, because the run is longer.
    """

    suggestion: float
    good_range: tuple[float, float]
    updates: int = 0
    open_side: int = 0
    is_at_a_bound: bool = False
    has_learnt: bool = True
    allowance: float = 0.0


def _within(scope: Scope, middle: float, low: float, high: float) -> Answer:
    rates = [float(f"{10**place:.3g}") for place in (middle, low, high)]
    rates = [min(max(rate, scope.reading.lowest_lr), scope.highest_lr) for rate in rates]
    return Answer(rates[0], (rates[1], rates[2]))


def from_sweep(reading: Reading) -> Answer | None:
    """The floor of the sweep's valley, less a margin."""
    if reading.problem is not None:
        return None
    middle = reading.floor - _SWEEP_MARGIN
    return _within(Scope(reading, reading.highest_lr), middle, middle - _WIDER_IN_DOUBT, reading.floor + _SWEEP_MARGIN)


def from_idle_trials(scope: Scope, stage: Stage) -> Answer | None:
    """Safely below where the sweep broke down, unless nothing suggests that a longer run would learn."""
    if scope.reading.problem is not None and (scope.reading.never_rose or not stage.is_on_a_plateau):
        return None
    middle = min(scope.reading.floor, stage.highest_harmless + _OPEN_MARGIN) - _BLIND_MARGIN
    answer = _within(scope, middle, middle - _WIDER_IN_DOUBT, middle + 1.5 * _WIDER_IN_DOUBT)
    return answer._replace(updates=stage.updates, has_learnt=False)


def random_walk_drift(stage: Stage) -> float:
    """The decades by which the best rate falls for each decade of length, because noise piles up in the weights.

    Steps that go by a sign alone do not shrink when the gradient has become noise. And weights that end many times
    their own size from the start, further at each higher rate, are wandering and not arriving.
    """
    travel = max(stage.best.travel * math.sqrt(min(_WANDER_UPDATES / stage.updates, 1)), _WANDER_FROM)
    wandering = min(math.log(travel / _WANDER_FROM) / math.log(_WANDER_FULLY / _WANDER_FROM), 1)
    return _SIGN_DRIFT * stage.best.is_sign_based + _WANDER_DRIFT * wandering * stage.travel_slope


def from_stage(scope: Scope, stage: Stage, floor: float, middle: float) -> Answer:
    """`middle`, moved lower if the best rate may lie below all trials, with a range as wide as the doubt about it."""
    reach, side, is_level = scope.reach(stage.updates), stage.open_side, stage.is_level
    allowance = max(floor - middle, 0)
    is_at_a_bound = stage.best.quarter == scope.quarters[side > 0]
    if stage.is_below_a_cliff:  # whose edge may lie anywhere past the best trial
        middle = min(middle, stage.best.quarter / 4)
    if side and not is_at_a_bound:
        middle = min(middle, stage.best.quarter / 4 - _OPEN_MARGIN * (side < 0))
    low, high = stage.good
    least = _GOOD + _WIDER_IF_LONGER * reach + allowance / 2
    below = max(
        floor - low + _WIDER_IF_FLAT * (low == stage.decades[0]), least + _WIDER_BELOW, _WIDER_IN_DOUBT * (side < 0)
    )
    above = max(high - floor + _WIDER_IF_FLAT * (high == stage.decades[-1]), least, _WIDER_IN_DOUBT * (side > 0))
    low, high = middle - below - _WIDER_IN_DOUBT * is_level, middle + above + _WIDER_IN_DOUBT * is_level
    answer = _within(scope, middle, low, high)
    return Answer(*answer[:2], stage.updates, side, is_at_a_bound, not is_level, allowance)
