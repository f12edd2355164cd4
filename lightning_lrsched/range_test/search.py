"""Choose the rates of the trials for `method="auto"`. The search asks for trials, and runs none itself."""

import math
from typing import NamedTuple

from lightning_lrsched.range_test.suggestion import SearchContext, Suggestion, suggest_from_sweep, suggest_from_trials
from lightning_lrsched.range_test.trial_round import DEFAULT_TRIAL_STEPS, MIN_TRIALS, TrialResult, TrialRound

DEFAULT_TRIALS, _SHORTEST = 5, 8
_FIRST_TRIAL_MARGIN = 0.1  # decades below the sweep's lowest loss, where the best trial lies most often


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


def pays_for_two_rounds(updates: float) -> bool:
    """Return whether the trials of a second round would be at least as long as those of the first."""
    return updates >= 2 * DEFAULT_TRIALS * DEFAULT_TRIAL_STEPS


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
