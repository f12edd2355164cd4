"""What a budget buys: the run's own schedule, squeezed into trials as long as it can pay for."""

import math
from collections.abc import Sequence
from itertools import groupby

from lightning_lrsched.range_test.suggest.answer import Answer, Scope, from_idle_trials, from_stage, random_walk_drift
from lightning_lrsched.range_test.suggest.search import FIRST_TRIAL_MARGIN, SHORTEST_TRIAL, USUAL_TRIAL, nearest_rate
from lightning_lrsched.range_test.suggest.trials import Stage, Tried

# Chosen on the benchmark's tuning tasks. Margins are in decades.
_TRIALS, _TRIALS_FROM_AFAR = 4, 5  # of one length: after trials that show where to start, and without those
_STEP_UP, _WORTH_TWO_LENGTHS = 4, 400  # the ratio of two lengths, and the longer one from which both are run
_EQUAL_SAY = 200  # the length at which a rehearsal is as good a guide as the quick trials
_MOST_RAISED = 0.2  # by the quick trials' answer
_DRIFT_KEPT, _DRIFT_NOISE = 0.5, 0.1  # the share of a downward drift that goes on, and a drift that means nothing
_MOMENTUM_MARGIN, _RUSHED = 0.7, 1.5  # for each decade of memory and of length, in full from that travel on
_MEMORIES_TO_SETTLE = 60  # a shorter rehearsal decays before momentum can make its rate unstable


class Rehearsals:
    """Brackets the best rate at one or two lengths, and leans on the quick trials as far as those are short.

    Args:
        start: What the untrained model is judged at.
        overhead: What judging one trial costs, in updates.
        quick: The quick trials and their answer, if there were any.
        length: That of each trial, if the user has set it.
    """

    def __init__(
        self, scope: Scope, start: float, overhead: float, quick: tuple[Stage, Answer | None] | None, length: int | None
    ) -> None:
        self._scope, self._start, self._overhead, self._length = scope, start, overhead, length
        self._quick, self._guess = quick[0] if quick else None, quick[1] if quick else None
        self._is_last_length = False

    def _stages(self, tried: Sequence[Tried]) -> list[Stage]:
        lengths = groupby(tried, key=lambda trial: trial.updates)
        return [Stage(list(trials), self._scope.reading, self._start) for _, trials in lengths]

    def next_trial(self, tried: Sequence[Tried], left: float) -> tuple[float, int] | None:
        stage = self._stages(tried)[-1] if tried else self._quick
        if stage is not None and tried:
            lr = stage.next_rate(*self._scope.quarters, fills_gaps=self._is_last_length)
            if lr and (self._is_last_length or len(stage.trials) < _TRIALS_FROM_AFAR):
                return (lr, stage.updates) if stage.updates + self._overhead <= left else None
            if self._is_last_length:
                return None
        updates = self._next_length(left, _TRIALS if stage and stage.has_learnt else _TRIALS_FROM_AFAR, not tried)
        lr = nearest_rate(self._scope, self._where_to_start(stage))
        is_worthwhile = updates > tried[-1].updates if tried else updates + self._overhead <= left
        return (lr, updates) if lr and is_worthwhile else None

    def _next_length(self, left: float, trials: int, is_first: bool) -> int:
        longest = self._scope.run_length or math.inf
        updates = math.floor(min(max(left / trials - self._overhead, SHORTEST_TRIAL), longest))
        shorter = math.floor(min(left / (trials + 1), longest) / _STEP_UP)
        self._is_last_length = bool(self._length) or not is_first or shorter * _STEP_UP < _WORTH_TWO_LENGTHS
        return self._length or (updates if self._is_last_length else shorter)

    def _where_to_start(self, stage: Stage | None) -> float:
        if stage is not None and stage.has_learnt:
            return stage.soft_floor - (0 if stage is self._quick else 2 * FIRST_TRIAL_MARGIN)
        return math.log10(self._guess.suggestion) if self._guess else self._scope.reading.floor - FIRST_TRIAL_MARGIN

    def answer(self, tried: Sequence[Tried]) -> Answer | None:
        scope, guess, stages = self._scope, self._guess, self._stages(tried)
        if len(stages) > 1 and len(stages[-1].trials) < 3:  # the search was cut short
            stages.pop()
        elif guess is not None and len(stages[-1].trials) < 3 and len(stages) == 1:
            return guess
        *_, before, stage = [self._quick, *stages]
        assert stage is not None
        # A winner whose training loss rose was judged by something that is no loss.
        if not stage.has_learnt or stage.is_harmful(stage.best):
            answer = from_idle_trials(scope, stage)
            return guess._replace(has_learnt=False) if guess and guess.has_learnt else answer or guess
        floor, reach = stage.vertex, scope.reach(stage.updates)
        drift = max(random_walk_drift(stage), _seen_drift(before, stage))
        unsettled = min(max(math.log10(_MEMORIES_TO_SETTLE * scope.memory / stage.updates), 0), reach)
        for_momentum = (
            _MOMENTUM_MARGIN * min(stage.best.travel / _RUSHED, 1) * math.log10(scope.memory) * unsettled * reach
        )
        middle = floor - max(drift * reach, for_momentum)
        if guess is not None and guess.has_learnt and reach:
            say = 1 / (1 + (stage.updates / _EQUAL_SAY) ** 2)
            middle += say * min(math.log10(guess.suggestion) - middle, _MOST_RAISED / say)
        return from_stage(scope, stage, floor, middle)


def _seen_drift(before: Stage | None, stage: Stage) -> float:
    """The decades by which the best rate is expected to fall for each further decade of length."""
    if before is None or not before.has_learnt or stage.updates < 1.5 * before.updates:
        return 0.0
    slope = (before.vertex - stage.vertex - _DRIFT_NOISE) / math.log10(stage.updates / before.updates)
    return _DRIFT_KEPT * min(max(slope, 0), 1)


def leaves_room_for_quick_trials(left: float) -> bool:
    """Whether rehearsals after them would be at least as long as they are."""
    return left >= 2 * _TRIALS_FROM_AFAR * USUAL_TRIAL
