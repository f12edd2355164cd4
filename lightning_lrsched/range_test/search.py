"""Choose the rates of the trials for `method="auto"`, and turn their results into a suggestion for the whole run.

The search asks for trials and runs none itself. A decade is a factor of 10, so a value "in decades" is a log10.
`docs/reference/range-test.md` explains the method, and `python -m tests.benchmarks.suggestion.fit` fits its constants.
"""

import math
from typing import Any, Literal, NamedTuple

import numpy as np

from lightning_lrsched.range_test.curve import SweepAnalysis
from lightning_lrsched.range_test.trial_round import DEFAULT_TRIAL_STEPS, MIN_TRIALS, TrialResult, TrialRound

DEFAULT_TRIALS = 5  # more or longer short trials did no better on the tuning tasks
_MIN_TRIAL_STEPS = 8

# These are in decades.
RANGE_BELOW, RANGE_ABOVE = 0.64, 0.38  # the reach of `good_range`, for a run as short as its trials
_FIRST_TRIAL_MARGIN = 0.1  # the best trial most often lies this far below the rate of the sweep's lowest loss
_SWEEP_MARGIN = 0.35  # the sweep's loss responds late to a rate that is too high
_MAX_EXTRAPOLATION = 1.8  # in a run that is even longer than its trials, the best rate falls no further
_RESOLUTION = 0.125  # half of the smallest step between two trials
_COLLAPSE_DECADES = 2.0  # from half of the sweep's fall to its lowest loss; self-supervised nets take 2.5 to 4

# These are distances that a trial of the default length moves the weights, as multiples of their norm.
_STALLED_DISTANCE, _USUAL_DISTANCE, _LEARNING_DISTANCE = 0.02, 0.05, 0.3

UnreliableReason = Literal["no learning", "collapse", "unstable start"]


class TrialStatistics(NamedTuple):
    """Summarizes the last round of trials. The fitting script passes an array in each field.

    Attributes:
        best: The rate at which the trials did best, in decades.
        extrapolation: How much longer the run is than the trials, in decades.
        late_distance: How far the best trial moved the weights in its second half, relative to their norm, in decades.
        instability: From 0 to 1, how much a trial loses at twice the best rate.
        momentum_gain: The factor by which heavy-ball momentum enlarges the steps, in decades.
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
    """Holds the fitted constants by which the statistics of the trials lower the rate."""

    random_walk: float = 0.78
    harmless_walk: float = 0.59
    fixed_steps: float = 0.29
    momentum: float = 0.28
    no_decay: float = 0.23

    def drop(self, stats: TrialStatistics) -> Any:
        """Return the decades by which the run's best rate lies below the trials' best rate."""
        # Weights that still move late in a trial go on like a random walk, which grows with the root of its length.
        walk = np.maximum(stats.late_distance + stats.extrapolation / 2 - self.harmless_walk, 0)
        walk = walk * np.minimum(stats.extrapolation, 1)  # a trial as long as the run needs no correction
        for_each_decade = (
            self.fixed_steps * stats.has_fixed_steps
            + self.momentum * stats.momentum_gain * stats.instability
            + self.no_decay * stats.lacks_decay
        )
        return self.random_walk * walk + for_each_decade * stats.extrapolation


def range_scale(extrapolation: Any) -> Any:
    """Return the factor by which the error of a suggestion grows with the length of the run."""
    return np.sqrt(1 + extrapolation)


class SearchContext(NamedTuple):
    """Holds what a search knows before its first trial.

    Attributes:
        highest_lr: The highest rate to try or suggest. The lowest is the sweep's first.
        run_length: The updates of the run that the rate is for, if they are known.
        configured_lr: The peak rate that the run would have without the test.
        momentum: Heavy-ball momentum, which sums gradients.
        has_fixed_steps, lacks_decay: See `TrialStatistics`.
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
    """Holds a suggested peak rate, and the range in which the best rate should lie.

    Attributes:
        updates: The length of the trials that the rate rests on, or 0.
        drop: The decades by which the rate lies below the trials' best rate.
        unbracketed_side: -1 or 1 if the best trial was the lowest or the highest.
        is_at_bound: Whether no trial may lie further out on that side.
    """

    lr: float
    good_range: tuple[float, float]
    updates: int = 0
    drop: float = 0.0
    unreliable_reason: UnreliableReason | None = None
    unbracketed_side: int = 0
    is_at_bound: bool = False


def _suggestion_at(context: SearchContext, middle: float, below: float, above: float) -> Suggestion:
    """Convert a rate and the reach of its range from decades to rounded rates within the bounds."""
    rates = [float(f"{10**place:.3g}") for place in (middle, middle - below, middle + above)]
    rates = [min(max(rate, context.sweep.lowest_lr), context.highest_lr) for rate in rates]
    return Suggestion(rates[0], (rates[1], rates[2]))


def suggest_from_sweep(sweep: SweepAnalysis) -> Suggestion | None:
    """Return the floor of the sweep's valley, less a margin."""
    if sweep.problem is not None:
        return None
    suggestion = _suggestion_at(
        SearchContext(sweep, sweep.highest_lr), sweep.floor - _SWEEP_MARGIN, 1, 2 * _SWEEP_MARGIN
    )
    return (
        suggestion._replace(unreliable_reason="collapse")
        if sweep.floor - sweep.half_fall > _COLLAPSE_DECADES
        else suggestion
    )


def trial_statistics(context: SearchContext, trials: TrialRound) -> TrialStatistics:
    """Return what a round in which the model has learnt says about the run."""
    best = trials.best_decade
    return TrialStatistics(
        best=best,
        extrapolation=min(max(math.log10((context.run_length or math.inf) / trials.updates), 0), _MAX_EXTRAPOLATION),
        late_distance=math.log10(max(trials.best.late_distance, 1e-9)),
        # Where the weights have hardly moved, a loss that rises shows the start's instability, which passes.
        instability=float(trials.lost_share(best + 0.35)) * min(trials.best.distance / _LEARNING_DISTANCE, 1),
        momentum_gain=-math.log10(max(1 - context.momentum, 1 / DEFAULT_TRIAL_STEPS)),
        has_fixed_steps=context.has_fixed_steps,
        lacks_decay=context.lacks_decay,
    )


def suggest_from_trials(context: SearchContext, trials: TrialRound) -> Suggestion | None:
    """Return the best rate of the trials, lowered for the length of the run."""
    if not trials.has_learnt:
        return _guess_without_learning(context, trials)
    stats, best, side = trial_statistics(context, trials), trials.best, trials.unbracketed_side
    drop, reason = float(Corrections().drop(stats)), _unreliable_reason(context, trials)
    lowest, highest = context.quarters
    is_at_bound = best.quarter == (highest if side > 0 else lowest)
    min_drop = 0.25 if side < 0 and not is_at_bound else 0  # a lower trial might have done better still
    middle = stats.best - max(drop, min_drop)
    if reason == "unstable start":
        middle = math.log10(best.lr * _USUAL_DISTANCE / best.distance)

    # The range reaches at least a decade to an unbracketed side, and a decade further if the rate is unreliable.
    scale, extra = float(range_scale(stats.extrapolation)), 1 if reason else 0
    below = max(RANGE_BELOW * scale, 1 if side < 0 else 0) + extra
    above = max(RANGE_ABOVE * scale, 1 if side > 0 else 0) + extra
    lr, good_range, *_ = _suggestion_at(context, middle, below, above)

    configured = context.configured_lr
    is_comparable = context.sweep.lowest_lr <= configured <= context.highest_lr and not (reason or side)
    if is_comparable and abs(math.log10(configured) - middle) < _RESOLUTION:
        lr = configured
    return Suggestion(lr, good_range, trials.updates, drop, reason, side, is_at_bound)


def _unreliable_reason(context: SearchContext, trials: TrialRound) -> UnreliableReason | None:
    best, sweep = trials.best, context.sweep
    # SGD's steps grow with the gradient, and a pretrained net with a new head starts with very large gradients.
    stalled_distance = _STALLED_DISTANCE * min(trials.updates / DEFAULT_TRIAL_STEPS, 1)
    if context.momentum and trials.unbracketed_side <= 0 and 0 < best.distance < stalled_distance:
        return "unstable start"
    # Under momentum, the rate that leaves a plateau soonest is often one at which the full run breaks down.
    is_stuck_under_momentum = context.momentum and sweep.problem is not None and trials.hardly_fell
    if is_stuck_under_momentum or (trials.predicts_a_constant and not _sweep_outweighs_trials(context, trials)):
        return "no learning"
    is_still_falling = max(sweep.floor, best.quarter / 4) - sweep.half_fall > _COLLAPSE_DECADES
    if is_still_falling and any(trial.distance > 1 for trial in trials.trials):
        return "collapse"
    return None


def _guess_without_learning(context: SearchContext, trials: TrialRound) -> Suggestion | None:
    """Return a rate safely below where training broke down, unless nothing suggests that a longer run would learn."""
    if context.sweep.problem is not None and (context.sweep.never_rose or not trials.is_on_a_plateau):
        return None
    harmless = [trial.quarter for trial in trials.trials if not trials.is_harmful(trial)]
    edge = min(context.sweep.floor, (max(harmless, default=trials.trials[0].quarter) + 1) / 4)
    from_sweep = suggest_from_sweep(context.sweep)
    reason = from_sweep.unreliable_reason if from_sweep and _sweep_outweighs_trials(context, trials) else "no learning"
    return _suggestion_at(context, edge - 2 * _SWEEP_MARGIN, 1, 1.5)._replace(
        updates=trials.updates, unreliable_reason=reason
    )


def _sweep_outweighs_trials(context: SearchContext, trials: TrialRound) -> bool:
    """Return whether the sweep has shown learning, and the trials of so short a run cannot be expected to."""
    return context.sweep.problem is None and trials.updates < DEFAULT_TRIAL_STEPS / 3


class RoundPlan(NamedTuple):
    """Plans a round of at most `trials` trials, each of `length` updates."""

    trials: int
    length: int


def short_round(trials: int, length: int | None, updates: float) -> RoundPlan:
    """Plan the trials that need no budget. With too few `updates`, the trials get shorter first, and then fewer."""
    updates = math.floor(min(updates, trials * (length or DEFAULT_TRIAL_STEPS)))
    if length is not None:
        return RoundPlan(updates // length, length)
    affordable = min(trials, updates // _MIN_TRIAL_STEPS)
    return RoundPlan(affordable, updates // affordable) if affordable >= min(MIN_TRIALS, trials) else RoundPlan(0, 0)


class Search:
    """Proposes the rates of the trials, and keeps the best suggestion.

    Call `ask` and `tell` in turn, and `start_round` before trials of another length.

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
        return math.floor(min(max(each, _MIN_TRIAL_STEPS), self._context.run_length or math.inf))

    def start_round(self, untrained: float, follows_the_schedule: bool = False) -> None:
        """Begin trials of a new length. `untrained` is the untrained model's score on their judged value."""
        if follows_the_schedule:
            self._context = self._context._replace(lacks_decay=False)
        self._untrained = untrained
        self._earlier_suggestion = self.suggestion if self.last_round else None
        self._results: list[TrialResult] = []
        self._first_decade = self._context.sweep.floor - _FIRST_TRIAL_MARGIN
        if self._earlier_suggestion is not None:
            self._first_decade = math.log10(self._earlier_suggestion.lr) + self._earlier_suggestion.drop / 2

    def ask(self) -> float | None:
        """Return the peak rate of the next trial, or None if no rate is left that is worth a trial."""
        lowest, highest = self._context.quarters
        if self._results:
            quarter = self._round().next_quarter(lowest, highest)
        else:
            quarter = min(max(round(4 * self._first_decade), lowest), highest) if lowest <= highest else None
        return None if quarter is None else 10 ** (quarter / 4)

    def tell(self, trial: TrialResult) -> None:
        """Record the trial that `ask` has proposed, and update the suggestion."""
        self._results.append(trial)
        earlier, present = self._earlier_suggestion, self._round()
        if earlier is not None and len(self._results) < MIN_TRIALS:
            return
        self.last_round = present
        suggestion = suggest_from_trials(self._context, present)
        if earlier is not None and not present.has_learnt:  # the earlier rate is the better guess
            suggestion = earlier._replace(unreliable_reason="no learning", updates=present.updates)
        has_reliable_earlier = earlier is not None and not earlier.unreliable_reason
        if has_reliable_earlier and suggestion and suggestion.unbracketed_side > 0 and not suggestion.is_at_bound:
            suggestion = suggestion._replace(unbracketed_side=0)  # the earlier round has tried the higher rates
        self.suggestion = suggestion or earlier or suggest_from_sweep(self._context.sweep)

    def _round(self) -> TrialRound:
        return TrialRound(self._results, self._context.sweep, self._untrained)
