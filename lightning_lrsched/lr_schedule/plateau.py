"""Read the metric that a plateau rule watches, and go back to the best weights when the rate drops."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

from lightning_lrsched._lightning.callback import notify_best_weights_restored
from lightning_lrsched._lightning.imports import Trainer, is_overridden
from lightning_lrsched._lightning.run_length import batches_done
from lightning_lrsched._lightning.trainer import is_logged_in_validation, names_logged_in_training
from lightning_lrsched._reporting import WarnOnce, print_info
from lightning_lrsched._sandbox.training_state import TrainingState
from lightning_lrsched.lr_schedule.controller import LRController
from lightning_lrsched.lr_schedule.settings import DEFAULT_MONITOR
from lightning_lrsched.schedules.plateau import Plateau, PlateauState, step_plateau


@dataclass
class MetricReader:
    """Reads a validation metric after each validation, and any other metric once an epoch.

    Its fields are stored in checkpoints. The batch counts keep a hook that a resume repeats from reading twice.

    Attributes:
        key: The name of the metric.
        read_at: The batch count at the last reading.
        due_at: The batch count at the last epoch's end.
        carried: The epoch's value as a checkpoint holds it, because Lightning does not restore its metrics.
        readings: Values that wait for the accumulation window to close.
    """

    key: str
    from_validation: bool = False
    has_validated: bool = False
    read_at: int = 0
    due_at: int = 0
    carried: float | None = None
    readings: list[float] = field(default_factory=list)
    has_read: bool = False

    @classmethod
    def for_controller(cls, controller: LRController, saved: Mapping[str, Any] | None) -> "MetricReader":
        settings, named = controller.settings, controller.external.monitors if controller.external else set()
        if settings.monitor != DEFAULT_MONITOR or settings.plateau or not named:
            named.add(settings.monitor)
        if len(named) > 1:
            raise ValueError(f"The schedule can watch one metric, but was given {sorted(named)}. Name only one.")
        return cls(**saved) if saved and saved["key"] in named else cls(named.pop())

    def after_validation(self, trainer: Trainer) -> float | None:
        """Return the metric if this validation has logged a new value."""
        is_first, self.has_validated = not self.has_validated, True
        is_logged = is_logged_in_validation(trainer, self.key) and self.key in trainer.callback_metrics
        if not trainer.strategy.broadcast(is_logged):
            # Without an epoch limit, the epoch's end that would report a missing metric may never come.
            may_be_endless = trainer.max_epochs == -1 and trainer.num_training_batches > trainer.max_steps
            if is_first and may_be_endless and not is_overridden("on_train_epoch_end", trainer.lightning_module):
                self.read(trainer, required=self.key not in names_logged_in_training(trainer))
            return None
        self.from_validation = True
        if batches_done(trainer) <= self.read_at:
            return None
        self.read_at = batches_done(trainer)
        return self.read(trainer)

    def note_epoch_end(self, trainer: Trainer) -> None:
        """Mark the metric as due. It is read later, since the module's `on_train_epoch_end` has not run yet."""
        if not self.from_validation:
            self.due_at = batches_done(trainer)

    @property
    def is_due(self) -> bool:
        return self.due_at > self.read_at

    def peek(self, trainer: Trainer) -> float | None:
        """Return this rank's value."""
        value = trainer.callback_metrics.get(self.key, self.carried)
        return None if value is None else float(value)

    def after_epoch(self, trainer: Trainer, was_replayed: bool) -> float | None:
        """Return the value of the finished epoch. It may be missing if a resume has replayed only its end."""
        self.read_at = self.due_at
        may_be_missing = was_replayed or (trainer.enable_validation and not self.has_validated)
        value = self.read(trainer, required=not may_be_missing)
        self.carried = None
        return value

    def read(self, trainer: Trainer, required: bool = True) -> float | None:
        """Return rank zero's value, so that all ranks decide alike."""
        value: float | None = trainer.strategy.broadcast(self.peek(trainer))
        self.has_read = self.has_read or value is not None
        if value is None and required:
            raise ValueError(
                f"The schedule watches {self.key!r}, which was not logged. The logged metrics are"
                f" {sorted(trainer.callback_metrics)}. Name one of them, or add `self.log({self.key!r}, value)`."
            )
        return value

    def warn_if_never_read(self, trainer: Trainer, warn: WarnOnce) -> None:
        logged = sorted(trainer.callback_metrics)
        if self.has_read or (trainer.should_stop and (self.key in logged or not self.has_validated)):
            return
        cause = f"it was not logged: the logged metrics are {logged}. Name one of them, or validate more often"
        if self.key in logged:
            cause = "a training metric is checked once an epoch. Watch one from validation, with `val_check_interval`"
        warn("metric", f"The schedule never checked {self.key!r}, so the rate could not drop on it; {cause}.")


class BestWeights:
    """Keeps the state of the best check for `restore_best=True`, and goes back to it at each drop.

    Attributes:
        best_at: The batch count at which the model last had that state.
    """

    def __init__(self, trainer: Trainer, plateau: Plateau, warn: WarnOnce, best_at: int | None) -> None:
        self._trainer, self._plateau, self._warn, self.best_at = trainer, plateau, warn, best_at
        self._state = TrainingState(trainer) if best_at == batches_done(trainer) else None

    def on_reading(self, state: PlateauState, readings: Sequence[float], lr: float) -> None:
        """Save the weights if the last reading is a new best, or restore them if it causes a drop.

        `state` does not include the readings yet. This cannot wait for that, since the weights would change first.
        """
        before = reduce(partial(step_plateau, self._plateau), readings[:-1], state)
        after = step_plateau(self._plateau, before, readings[-1])
        if after.best != before.best:
            self._state = None  # frees the old copy before the new copy is made
            self._state, self.best_at = TrainingState(self._trainer), batches_done(self._trainer)
        elif after.scale != before.scale and after.best is not None and lr > self._plateau.min_lr:
            self._restore_best(after.best)

    def _restore_best(self, best: float) -> None:
        check = f"the best check, at which {self._plateau.monitor} was {best:.4g}"
        if self._state is None:
            self._warn(
                "best",
                f"`restore_best` cannot go back to {check}: that was in an earlier fit, and a checkpoint holds only its"
                " own weights. The rate drops all the same. To go back, resume from that check's checkpoint.",
            )
            return
        self._state.roll_back()
        self.best_at = batches_done(self._trainer)
        notify_best_weights_restored(self._trainer)
        print_info(f"lr_schedule: the rate drops, and the model goes back to {check}.")

    def close(self) -> None:
        self._state = None
