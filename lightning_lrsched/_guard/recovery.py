"""What is done about a failure."""

import math

from lightning_lrsched._guard import report
from lightning_lrsched._guard.cuts import Cuts
from lightning_lrsched._guard.detector import YOUNG, Failure
from lightning_lrsched._guard.record import Record, Rollback
from lightning_lrsched._guard.settings import Settings
from lightning_lrsched._guard.spare import Spare
from lightning_lrsched._guard.states import Kept, States
from lightning_lrsched._lightning.engines import engine_of
from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched._lightning.trainer import tell_of_a_restore


class Recovery:
    """Chooses a state, goes back to it, and lowers the rate.

    Attributes:
        age: That of the history to which the last rollback of this fit has gone back.
    """

    def __init__(self, trainer: Trainer, settings: Settings, record: Record, states: States, spare: Spare) -> None:
        self._trainer, self._settings, self._record = trainer, settings, record
        self._states, self._spare = states, spare
        self.cuts = Cuts(trainer, settings, record)
        self.age: int | None = None

    def is_a_repeat(self, failure: Failure) -> bool:
        """Whether it began soon after the last rollback."""
        history = self._record.history
        return self.age is not None and history.age - (history.moments > failure.moment).sum() - self.age <= YOUNG

    def _is_the_data(self, failure: Failure, has_finite_weights: bool) -> bool:
        """Under a scaler, weights that have grown too large for fp16 look the same, but take a while to get there."""
        may_be_overflow = engine_of(self._trainer).has_scaler and not self.is_a_repeat(failure)
        return self._record.sieves and failure.is_sudden and has_finite_weights and not may_be_overflow

    def state_for(self, failure: Failure, has_finite_weights: bool) -> Kept | None:
        """The state just before a failure may be doomed already, so a second one goes further back."""
        goes_further = self.is_a_repeat(failure) and not self._is_the_data(failure, has_finite_weights)
        return self._states.before(-math.inf if goes_further else failure.moment)

    def roll_back(self, failure: Failure, kept: Kept, has_finite_weights: bool) -> None:
        """Raises if that is one too many."""
        trainer, record, most = self._trainer, self._record, self._settings.max_rollbacks
        lowers_the_rate = not self._is_the_data(failure, has_finite_weights)
        self._states.go_back_to(kept)
        self.age = kept.history.age
        record.sieves = record.sieves or failure.is_sudden
        is_the_end = len(record.rollbacks) >= most
        if not is_the_end:
            factor = self.cuts.cut(failure) if lowers_the_rate else 1.0
            event = Rollback(trainer.global_step, kept.step, failure.cause, factor, self.cuts.largest_base)
            record.rollbacks.append(event)
        tell_of_a_restore(trainer, by_the_guard=True)
        self._spare.after_a_rollback(kept)
        if is_the_end:
            cure = (
                "lower the rate or lengthen the warmup"
                if lowers_the_rate
                else "look at the data, the loss and the first weights"
            )
            raise RuntimeError(
                f"{report.in_words(failure, trainer.global_step)}, and the guard has used up its"
                f" `max_rollbacks={most}`. The model has the state of step {kept.step}, at a base rate of"
                f" {self.cuts.largest_base:.3g}. To go on, {cure}, or allow more rollbacks."
                + report.about_the_spare(record.spare)
            )
        report.tell_of(trainer, failure, record.rollbacks, most, record.spare)
