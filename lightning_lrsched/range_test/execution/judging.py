"""Which value the sweep and the trials are judged by."""

import math
import sys

from lightning_lrsched.range_test.budget import BudgetSpent
from lightning_lrsched.range_test.execution.runner import Judge, Runner
from lightning_lrsched.range_test.execution.validation import NoValueError

_DEAREST_BATCH = 0.05  # of the budget
_SHARE, _VALIDATIONS = 0.12, 6  # of what the budget has left, and how many of them that is to pay for


class Judges:
    """With a budget, it validates on one batch to learn whether that gives a value, and what it costs.

    Attributes:
        quick: That of the sweep and the quick trials.
        validates_rehearsals: Whether the trials that a budget buys are judged on validation data.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner, settings = runner, runner.settings
        self._asked = Judge(settings.monitor, settings.sign, settings.val_batches if settings.validates else 0)
        self._available, self._used_by_a_batch = 0.0, 0.0
        is_open = settings.budget is not None and settings.searches and not settings.validates
        self._has_found_validation = is_open and self._probe()
        self.validates_rehearsals = self._has_found_validation or settings.validates
        self.quick = Judge() if self._has_found_validation else self._asked

    def _probe(self) -> bool:
        runner, validation = self._runner, self._runner.validation
        runner.rewind()
        self._available = min(runner.ranks.each(validation.available_batches()))
        if not self._available:
            return False
        validation.start_afresh()
        validation.dearest_batch = min(_DEAREST_BATCH * runner.left(), sys.float_info.max)
        try:
            value = validation.measure(1)
        except (NoValueError, BudgetSpent):
            runner.sandbox.note_error()
            return False
        finally:
            validation.dearest_batch = math.inf
        self._used_by_a_batch = validation.used_by_batches
        return not math.isinf(value)

    def of_rehearsals(self) -> Judge:
        """With as many validation batches as the rest of the budget can spare."""
        runner, settings = self._runner, self._runner.settings
        if not self._has_found_validation:
            return self._asked
        batch_cost = max(runner.ranks.each(self._used_by_a_batch / runner.meter.pace))
        batches = _SHARE * runner.left() / _VALIDATIONS / max(batch_cost, 1e-9)
        batches = batches if settings.is_default("val_batches") else settings.val_batches
        return self._asked._replace(val_batches=max(math.floor(min(batches, self._available)), 1))

    def name(self, judge: Judge, validates: bool | None = None) -> str:
        """For the reports."""
        if judge.val_batches if validates is None else validates:
            return self._runner.settings.monitor or self._runner.validation.key or "validation loss"
        return judge.monitor or "training loss"
