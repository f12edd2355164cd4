"""Which value the sweep and the trials are judged by."""

import math
import sys

from lightning_lrsched._lightning.flavour import rank_zero_warn
from lightning_lrsched._lightning.ranks import PeerError, Status
from lightning_lrsched.range_test.budget import BudgetSpent
from lightning_lrsched.range_test.execution.runner import Judge, Runner
from lightning_lrsched.range_test.execution.validation import NoValueError

_DEAREST = 0.05  # of the budget
_TOO_DEAR = f"one validation would take over {_DEAREST:.0%} of the budget"
_SHARE, _VALIDATIONS = 0.12, 6  # of what the budget has left, and how many of them that is to pay for


class Judges:
    """With a budget, it validates on one batch to learn whether that gives a value, and what it costs.

    Attributes:
        quick: That of the sweep and the short trials.
        validates_long_trials: Whether the trials that a budget buys are judged on validation data.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner, settings = runner, runner.settings
        self._asked = Judge(settings.monitor, settings.sign, settings.val_batches if settings.validates else 0)
        self._available, self._used_by_a_batch = 0.0, 0.0
        is_open = settings.budget is not None and settings.searches and not settings.validates
        self._has_found_validation = False
        if is_open and settings.val_batches:
            runner.validation.problem = self._probe()
            self._has_found_validation = runner.validation.problem is None
        self.validates_long_trials = self._has_found_validation or settings.validates
        self.quick = Judge() if self._has_found_validation else self._asked

    def _probe(self) -> str | None:
        """Why validation cannot judge the trials, or None if it can."""
        runner, validation, meter = self._runner, self._runner.validation, self._runner.meter
        runner.rewind()
        self._available = min(runner.ranks.each(validation.available_batches()))
        if not self._available:
            return "there is no validation loader that can be read twice"
        validation.start_afresh()
        # A named value is wanted at any price.
        share, before = _DEAREST if runner.settings.monitor is None else math.inf, meter.used
        validation.dearest_batch = min(share * runner.left(), sys.float_info.max)
        problem = self._validate_one_batch()
        validation.dearest_batch = math.inf
        if problem is not None:
            runner.sandbox.note_error()
            return problem
        self._used_by_a_batch, used = validation.used_by_batches, meter.used - before
        more = 0 if runner.settings.is_default("val_batches") else min(runner.settings.val_batches, self._available) - 1
        if runner.ranks.check(used + more * self._used_by_a_batch > share * meter.limit):
            return _TOO_DEAR
        meter.expect(used - self._used_by_a_batch)
        return None

    def _validate_one_batch(self) -> str | None:
        ranks, validation = self._runner.ranks, self._runner.validation
        try:
            return "the validation value is infinite" if math.isinf(validation.measure(1)) else None
        except NoValueError:
            wanted = repr(self._asked.monitor) if self._asked.monitor else "a loss"
            return f"validation logs {validation.logged}, and not {wanted}"
        except BudgetSpent:
            return _TOO_DEAR
        except Exception as error:  # the run's own validation has all batches, and its callbacks
            is_ours = not isinstance(error, PeerError)
            if (error.status if isinstance(error, PeerError) else ranks.tell(Status.DIVERGED, error)) is Status.FAILED:
                raise
            text = ranks.first(f"{type(error).__name__}: {error}" if is_ours else None)
        rank_zero_warn(
            f"The range test cannot judge its trials on validation data. On one batch, with callbacks silent,"
            f" validation raised {text}. Set `val_batches=0` to leave validation out."
        )
        return "validation has raised an error"

    def of_long_trials(self) -> Judge:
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
