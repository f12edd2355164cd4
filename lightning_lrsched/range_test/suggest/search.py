"""`method="auto"`: rounds of trials that bracket the best rate. The search asks for trials, and runs none itself."""

import math
from typing import NamedTuple

from lightning_lrsched.range_test.suggest.answer import Answer, Scope, from_sweep, from_trials
from lightning_lrsched.range_test.suggest.trials import FEWEST_TRIALS, USUAL_LENGTH, Round, Tried

USUAL_TRIALS, _SHORTEST = 5, 8
_FIRST_TRIAL_MARGIN = 0.1  # decades below the sweep's lowest loss, where the best trial lies most often


class Plan(NamedTuple):
    """A round of at most `trials` trials, each of `length` updates."""

    trials: int
    length: int


def short_round(trials: int, length: int | None, updates: float) -> Plan:
    """Plan the trials that need no budget. If `updates` is too little, they get shorter first, and then fewer."""
    updates = math.floor(min(updates, trials * (length or USUAL_LENGTH)))
    if length is not None:
        return Plan(updates // length, length)
    affordable = min(trials, updates // _SHORTEST)
    return Plan(affordable, updates // affordable) if affordable >= min(FEWEST_TRIALS, trials) else Plan(0, 0)


def pays_for_two_rounds(updates: float) -> bool:
    """Return whether the trials of a second round would be at least as long as those of the first."""
    return updates >= 2 * USUAL_TRIALS * USUAL_LENGTH


class Search:
    """Call `ask` and `tell` in turn, and `start_round` before trials of another length.

    Attributes:
        answer: The best one so far, or None if nothing has lowered the loss.
        last_round: The round that the answer rests on, if any.
    """

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self.answer: Answer | None = from_sweep(scope.reading)
        self.last_round: Round | None = None
        self.start_round(scope.reading.start)

    def long_trial_length(self, trials: int | None, updates: float, overhead: float) -> int:
        """Return the length of the trials that `updates` pays for, if judging one costs `overhead` updates."""
        knows_where_to_start = self.last_round is not None and self.last_round.has_learnt
        each = updates / (trials or (FEWEST_TRIALS if knows_where_to_start else USUAL_TRIALS)) - overhead
        return math.floor(min(max(each, _SHORTEST), self._scope.run_length or math.inf))

    def start_round(self, untrained: float, follows_the_schedule: bool = False) -> None:
        """Begin trials of a new length. `untrained` is the untrained model's score on their judged value."""
        if follows_the_schedule:
            self._scope = self._scope._replace(lacks_decay=False)
        self._untrained, self._earlier_answer = untrained, self.answer if self.last_round else None
        self._tried: list[Tried] = []
        self._first = self._scope.reading.floor - _FIRST_TRIAL_MARGIN
        if self._earlier_answer is not None:
            self._first = math.log10(self._earlier_answer.suggestion) + self._earlier_answer.drop / 2

    def ask(self) -> float | None:
        """Return the peak rate of the next trial, or None if no rate is left that is worth one."""
        lowest, highest = self._scope.quarters
        if self._tried:
            quarter = self._round().next_quarter(lowest, highest)
        else:
            quarter = min(max(round(4 * self._first), lowest), highest) if lowest <= highest else None
        return None if quarter is None else 10 ** (quarter / 4)

    def tell(self, trial: Tried) -> None:
        """Take in the trial that was asked for."""
        self._tried.append(trial)
        earlier, present = self._earlier_answer, self._round()
        if earlier is not None and len(self._tried) < FEWEST_TRIALS:
            return
        self.last_round, found = present, from_trials(self._scope, present)
        if earlier is not None and not present.has_learnt:  # the earlier rate is the better guess
            found = earlier._replace(doubt="no learning", updates=present.updates)
        if earlier and found and not earlier.doubt and found.open_side > 0 and not found.is_at_a_bound:
            found = found._replace(open_side=0)  # the earlier round has looked higher, and this answer errs low
        self.answer = found or earlier or from_sweep(self._scope.reading)

    def _round(self) -> Round:
        return Round(self._tried, self._scope.reading, self._untrained)
