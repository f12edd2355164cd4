"""`Plateau(restore_best=True)`."""

from collections.abc import Sequence
from functools import partial, reduce

from lightning_lrsched._fit.checks import Checks
from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched._lightning.learnt import LearntState
from lightning_lrsched._lightning.run_length import batches_done
from lightning_lrsched._lightning.trainer import tell_of_a_restore
from lightning_lrsched._reporting.console import say
from lightning_lrsched.schedules.plateau import Plateau, PlateauState, after_check


class BestCheck:
    """Keeps the state of the best check, and goes back to it at each drop.

    Attributes:
        held_at: The count of batches at which the model last had that state.
    """

    def __init__(self, trainer: Trainer, plateau: Plateau, checks: Checks, held_at: int | None) -> None:
        self._trainer, self._plateau, self._checks, self.held_at = trainer, plateau, checks, held_at
        self._state = LearntState(trainer) if held_at == batches_done(trainer) else None

    def check(self, state: PlateauState, readings: Sequence[float], rate: float) -> None:
        """Act on the last of the readings that `state` has yet to take in, while the weights are still its own."""
        before = reduce(partial(after_check, self._plateau), readings[:-1], state)
        after = after_check(self._plateau, before, readings[-1])
        if after.best != before.best:
            self._state = None  # first, so that there are never two
            self._state, self.held_at = LearntState(self._trainer), batches_done(self._trainer)
        elif after.scale != before.scale and after.best is not None and rate > self._plateau.min_lr:
            self._go_back(after.best)

    def _go_back(self, best: float) -> None:
        check = f"the best check, at which {self._plateau.monitor} was {best:.4g}"
        if self._state is None:
            self._checks.tell(
                "best",
                f"`restore_best` cannot go back to {check}: that was in an earlier fit, and a checkpoint holds only its"
                " own weights. The rate drops all the same. To go back, resume from that check's checkpoint.",
            )
            return
        self._state.go_back()
        self.held_at = batches_done(self._trainer)
        tell_of_a_restore(self._trainer, by_the_guard=False)
        say(f"lr_schedule: the rate drops, and the model goes back to {check}.")

    def close(self) -> None:
        """Give the state up."""
        self._state = None
