"""Choose the rates of the trials for `method="auto"`, and turn their results into a suggestion for the whole run.

The search asks for trials and runs none itself. A decade is a factor of 10, so a value "in decades" is a log10.
`docs/suggestion.md` explains the method, and `python -m tests.benchmarks.suggestion.fit` refits its constants.
"""

import math
from typing import Any, Literal, NamedTuple

import numpy as np

from lightning_lrsched.range_test.curve import SweepAnalysis
from lightning_lrsched.range_test.trial_round import DEFAULT_TRIAL_STEPS, MIN_TRIALS, TrialResult, TrialRound

DEFAULT_TRIALS = 5
_SHORTEST = 8

# These are in decades.
RANGE_BELOW, RANGE_ABOVE = 0.64, 0.38  # the reach of `good_range`, for a run as short as its trials
_FIRST_TRIAL_MARGIN = 0.1  # the best trial most often lies this far below the rate of the sweep's lowest loss
_SWEEP_MARGIN = 0.35  # the sweep's loss responds late to a rate that is too high
_FURTHEST = 1.8  # in a run that is even longer than its trials, the best rate falls no further
_RESOLUTION = 0.125  # half of the smallest step between two trials
_STILL_FALLING = 2.0  # from half of the sweep's fall to its lowest loss; self-supervised nets take 2.5 to 4

# These are distances that a trial of the default length moves the weights, as multiples of their norm.
_STALLED, _USUAL_DISTANCE, _LEARNING = 0.02, 0.05, 0.3

Doubt = Literal["no learning", "collapse", "unstable start"]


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


class SearchContext(NamedTuple):
    """What a search knows before its first trial.

    Attributes:
        highest_lr: The highest rate to try or suggest. The lowest is the sweep's first.
        run_length: The updates of the run that the rate is for, if they are known.
        configured_lr: The peak rate that the run would have without the test.
        momentum: Heavy-ball momentum, which sums gradients.
        has_fixed_steps, lacks_decay: See `Evidence`.
    """

    sweep: SweepAnalysis
    highest_lr: float
    run_length: int | None = None
    configured_lr: float = 0.0
    momentum: float = 0.0
    has_fixed_steps: bool = False
    lacks_decay: bool = False

    @property
    def quarters(self) -> tuple[int, int]:
        """The lowest and the highest rate that a trial can have, in quarter decades."""
        lowest, highest = 4 * math.log10(self.sweep.lowest_lr), 4 * math.log10(self.highest_lr)
        return math.ceil(lowest - 1e-9), math.floor(highest + 1e-9)


class Suggestion(NamedTuple):
    """A peak rate, the rates among which the best one should lie, and what casts doubt on them.

    Attributes:
        updates: The length of the trials that the rate rests on, or 0.
        drop: The decades by which the rate lies below the trials' best rate.
        open_side: -1 or 1 if the best trial was the lowest or the highest.
        is_at_a_bound: Whether no trial may lie further out on that side.
    """

    lr: float
    good_range: tuple[float, float]
    updates: int = 0
    drop: float = 0.0
    doubt: Doubt | None = None
    open_side: int = 0
    is_at_a_bound: bool = False


def _around(context: SearchContext, middle: float, below: float, above: float) -> Suggestion:
    rates = [float(f"{10**place:.3g}") for place in (middle, middle - below, middle + above)]
    rates = [min(max(rate, context.sweep.lowest_lr), context.highest_lr) for rate in rates]
    return Suggestion(rates[0], (rates[1], rates[2]))


def suggest_from_sweep(sweep: SweepAnalysis) -> Suggestion | None:
    """Return the floor of the sweep's valley, less a margin."""
    if sweep.problem is not None:
        return None
    found = _around(SearchContext(sweep, sweep.highest_lr), sweep.floor - _SWEEP_MARGIN, 1, 2 * _SWEEP_MARGIN)
    return found._replace(doubt="collapse") if sweep.floor - sweep.half_fall > _STILL_FALLING else found


def evidence_of(context: SearchContext, trials: TrialRound) -> Evidence:
    """Return what a round in which the model has learnt says about the run."""
    best = trials.best_decade
    return Evidence(
        best=best,
        extrapolation=min(max(math.log10((context.run_length or math.inf) / trials.updates), 0), _FURTHEST),
        late_distance=math.log10(max(trials.best.late_distance, 1e-9)),
        # Where the weights have hardly moved, a loss that rises shows the start's instability, which passes.
        instability=float(trials.height(best + 0.35)) * min(trials.best.distance / _LEARNING, 1),
        momentum_gain=-math.log10(max(1 - context.momentum, 1 / DEFAULT_TRIAL_STEPS)),
        has_fixed_steps=context.has_fixed_steps,
        lacks_decay=context.lacks_decay,
    )


def suggest_from_trials(context: SearchContext, trials: TrialRound) -> Suggestion | None:
    """Return the best rate of the trials, lowered for the length of the run."""
    if not trials.has_learnt:
        return _guess(context, trials)
    evidence, best, side = evidence_of(context, trials), trials.best, trials.open_side
    drop, doubt = float(Corrections().drop(evidence)), _doubt(context, trials)
    is_at_a_bound = best.quarter == context.quarters[side > 0]
    middle = evidence.best - max(drop, 0.25 * (side < 0 and not is_at_a_bound))
    if doubt == "unstable start":
        middle = math.log10(best.lr * _USUAL_DISTANCE / best.distance)
    configured = context.configured_lr
    is_as_good = context.sweep.lowest_lr <= configured <= context.highest_lr and not (doubt or side)
    is_as_good = is_as_good and abs(math.log10(configured) - middle) < _RESOLUTION
    scale = float(range_scale(evidence.extrapolation))
    below, above = max(RANGE_BELOW * scale, side < 0), max(RANGE_ABOVE * scale, side > 0)
    lr, good_range, *_ = _around(context, middle, below + bool(doubt), above + bool(doubt))
    return Suggestion(configured if is_as_good else lr, good_range, trials.updates, drop, doubt, side, is_at_a_bound)


def _doubt(context: SearchContext, trials: TrialRound) -> Doubt | None:
    best, sweep = trials.best, context.sweep
    # SGD's steps grow with the gradient, and a pretrained net with a new head starts with very large gradients.
    if (
        context.momentum
        and trials.open_side < 1
        and 0 < best.distance < _STALLED * min(trials.updates / DEFAULT_TRIAL_STEPS, 1)
    ):
        return "unstable start"
    # Under momentum, the rate that leaves a plateau soonest is often one at which the full run breaks down.
    is_stuck_under_momentum = context.momentum and sweep.problem is not None and trials.hardly_fell
    if is_stuck_under_momentum or (trials.is_level and not _sweep_counts_for_more(context, trials)):
        return "no learning"
    is_still_falling = max(sweep.floor, best.quarter / 4) - sweep.half_fall > _STILL_FALLING
    if is_still_falling and any(trial.distance > 1 for trial in trials.trials):
        return "collapse"
    return None


def _guess(context: SearchContext, trials: TrialRound) -> Suggestion | None:
    """Return a rate safely below where training broke down, unless nothing suggests that a longer run would learn."""
    if context.sweep.problem is not None and (context.sweep.never_rose or not trials.is_on_a_plateau):
        return None
    harmless = [trial.quarter for trial in trials.trials if not trials.is_harmful(trial)]
    edge = min(context.sweep.floor, (max(harmless, default=trials.trials[0].quarter) + 1) / 4)
    swept = suggest_from_sweep(context.sweep)
    doubt = swept.doubt if swept and _sweep_counts_for_more(context, trials) else "no learning"
    return _around(context, edge - 2 * _SWEEP_MARGIN, 1, 1.5)._replace(updates=trials.updates, doubt=doubt)


def _sweep_counts_for_more(context: SearchContext, trials: TrialRound) -> bool:
    """Return whether the sweep has shown learning, and the trials of so short a run cannot be expected to."""
    return context.sweep.problem is None and trials.updates < DEFAULT_TRIAL_STEPS / 3


class RoundPlan(NamedTuple):
    """A round of at most `trials` trials, each of `length` updates."""

    trials: int
    length: int


def short_round(trials: int, length: int | None, updates: float) -> RoundPlan:
    """Plan the trials that need no budget. If `updates` is too little, they get shorter first, and then fewer."""
    updates = math.floor(min(updates, trials * (length or DEFAULT_TRIAL_STEPS)))
    if length is not None:
        return RoundPlan(updates // length, length)
    affordable = min(trials, updates // _SHORTEST)
    return RoundPlan(affordable, updates // affordable) if affordable >= min(MIN_TRIALS, trials) else RoundPlan(0, 0)


class Search:
    """Call `ask` and `tell` in turn, and `start_round` before trials of another length.

    Attributes:
        suggestion: The best suggestion so far, or None if nothing has lowered the loss.
        last_round: The round that the suggestion rests on, if any.
    """

    def __init__(self, context: SearchContext) -> None:
        self._context = context
        self.suggestion: Suggestion | None = suggest_from_sweep(context.sweep)
        self.last_round: TrialRound | None = None
        self.start_round(context.sweep.start)

    def long_trial_length(self, trials: int | None, updates: float, overhead: float) -> int:
        """Return the length of the trials that `updates` pays for, if judging one costs `overhead` updates."""
        knows_where_to_start = self.last_round is not None and self.last_round.has_learnt
        each = updates / (trials or (MIN_TRIALS if knows_where_to_start else DEFAULT_TRIALS)) - overhead
        return math.floor(min(max(each, _SHORTEST), self._context.run_length or math.inf))

    def start_round(self, untrained: float, follows_the_schedule: bool = False) -> None:
        """Begin trials of a new length. `untrained` is the untrained model's score on their judged value."""
        if follows_the_schedule:
            self._context = self._context._replace(lacks_decay=False)
        self._untrained, self._earlier_suggestion = untrained, self.suggestion if self.last_round else None
        self._results: list[TrialResult] = []
        self._first = self._context.sweep.floor - _FIRST_TRIAL_MARGIN
        if self._earlier_suggestion is not None:
            self._first = math.log10(self._earlier_suggestion.lr) + self._earlier_suggestion.drop / 2

    def ask(self) -> float | None:
        """Return the peak rate of the next trial, or None if no rate is left that is worth one."""
        lowest, highest = self._context.quarters
        if self._results:
            quarter = self._round().next_quarter(lowest, highest)
        else:
            quarter = min(max(round(4 * self._first), lowest), highest) if lowest <= highest else None
        return None if quarter is None else 10 ** (quarter / 4)

    def tell(self, trial: TrialResult) -> None:
        """Take in the trial that was asked for."""
        self._results.append(trial)
        earlier, present = self._earlier_suggestion, self._round()
        if earlier is not None and len(self._results) < MIN_TRIALS:
            return
        self.last_round, found = present, suggest_from_trials(self._context, present)
        if earlier is not None and not present.has_learnt:  # the earlier rate is the better guess
            found = earlier._replace(doubt="no learning", updates=present.updates)
        if earlier and found and not earlier.doubt and found.open_side > 0 and not found.is_at_a_bound:
            found = found._replace(open_side=0)  # the earlier round has looked higher, and this suggestion errs low
        self.suggestion = found or earlier or suggest_from_sweep(self._context.sweep)

    def _round(self) -> TrialRound:
        return TrialRound(self._results, self._context.sweep, self._untrained)
