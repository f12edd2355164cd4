"""Choose the value by which the sweep and the trials are judged: a training loss, or a value from validation."""

import math
import sys

from lightning_lrsched._lightning.distributed import PeerError, Status
from lightning_lrsched._lightning.imports import rank_zero_warn
from lightning_lrsched.range_test.budget import BudgetSpent
from lightning_lrsched.range_test.runner import Criterion, Runner
from lightning_lrsched.range_test.validation import NoValueError

_MAX_VALIDATION_SHARE = 0.05  # of the budget
_TOO_COSTLY = f"one validation would take over {_MAX_VALIDATION_SHARE:.0%} of the budget"
_SHARE, _VALIDATIONS = 0.12, 6  # this share of the remaining budget pays for so many validations


class CriterionChooser:
    """With a budget, this validates on one batch to learn whether that gives a value, and what it costs.

    Attributes:
        quick: The criterion of the sweep and the short trials.
        validates_long_trials: Whether the trials that a budget buys are judged on validation data.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner, settings = runner, runner.settings
        self._asked = Criterion(settings.monitor, settings.sign, settings.val_batches if settings.validates else 0)
        self._available, self._used_by_a_batch = 0.0, 0.0
        is_open = settings.budget is not None and settings.searches and not settings.validates
        self._has_found_validation = False
        if is_open and settings.val_batches:
            runner.validation.problem = self._try_validation()
            self._has_found_validation = runner.validation.problem is None
        self.validates_long_trials = self._has_found_validation or settings.validates
        self.quick = Criterion() if self._has_found_validation else self._asked

    def _try_validation(self) -> str | None:
        """Return why validation cannot judge the trials, or None if it can."""
        runner, validation, budget = self._runner, self._runner.validation, self._runner.budget
        runner.rewind()
        self._available = min(runner.ranks.all_gather(validation.available_batches()))
        if not self._available:
            return "there is no validation loader that can be read twice"
        validation.on_restore()
        # A named value is wanted at any price.
        share, before = _MAX_VALIDATION_SHARE if runner.settings.monitor is None else math.inf, budget.used
        validation.max_batch_cost = min(share * runner.left(), sys.float_info.max)
        problem = self._validate_one_batch()
        validation.max_batch_cost = math.inf
        if problem is not None:
            runner.sandbox.note_interruption()
            return problem
        self._used_by_a_batch, used = validation.used_by_batches, budget.used - before
        more = 0 if runner.settings.is_default("val_batches") else min(runner.settings.val_batches, self._available) - 1
        if runner.ranks.any(used + more * self._used_by_a_batch > share * budget.limit):
            return _TOO_COSTLY
        budget.expect(used - self._used_by_a_batch)
        return None

    def _validate_one_batch(self) -> str | None:
        ranks, validation = self._runner.ranks, self._runner.validation
        try:
            return "the validation value is infinite" if math.isinf(validation.measure(1)) else None
        except NoValueError:
            wanted = repr(self._asked.monitor) if self._asked.monitor else "a loss"
            return f"validation logs {validation.logged}, and not {wanted}"
        except BudgetSpent:
            return _TOO_COSTLY
        except Exception as error:  # the run's own validation has all batches, and its callbacks
            is_ours = not isinstance(error, PeerError)
            if (
                error.status if isinstance(error, PeerError) else ranks.report_error(Status.DIVERGED, error)
            ) is Status.FAILED:
                raise
            text = ranks.first_value(f"{type(error).__name__}: {error}" if is_ours else None)
        rank_zero_warn(
            f"The range test cannot judge its trials on validation data. On one batch, with callbacks silent,"
            f" validation raised {text}. Set `val_batches=0` to leave validation out."
        )
        return "validation has raised an error"

    def for_long_trials(self) -> Criterion:
        """Return their criterion, with as many validation batches as the rest of the budget can spare."""
        runner, settings = self._runner, self._runner.settings
        if not self._has_found_validation:
            return self._asked
        batch_cost = max(runner.ranks.all_gather(self._used_by_a_batch / runner.budget.pace))
        batches = _SHARE * runner.left() / _VALIDATIONS / max(batch_cost, 1e-9)
        batches = batches if settings.is_default("val_batches") else settings.val_batches
        return self._asked._replace(val_batches=max(math.floor(min(batches, self._available)), 1))

    def name(self, criterion: Criterion, validates: bool | None = None) -> str:
        """Return the criterion's name for the reports."""
        if criterion.val_batches if validates is None else validates:
            return self._runner.settings.monitor or self._runner.validation.key or "validation loss"
        return criterion.monitor or "training loss"
