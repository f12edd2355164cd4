"""Deciding when a logged metric has a new value."""

from dataclasses import dataclass, field

from lightning_lrsched._lightning.flavour import Trainer, is_overridden
from lightning_lrsched._lightning.logged import logged_in_validation, logged_names
from lightning_lrsched._lightning.run_length import batches_done


@dataclass
class MetricWatch:
    """Reads a validation metric after each validation, and any other metric once an epoch.

    Moments are counted in batches, so that a hook which a resume repeats gives no second reading.

    Attributes:
        readings: Values that wait for the accumulation window to close.
        carried: The epoch's value as a checkpoint holds it, because Lightning does not restore its metrics.
    """

    key: str
    from_validation: bool = False
    has_validated: bool = False
    read_at: int = 0
    due_at: int = 0
    carried: float | None = None
    readings: list[float] = field(default_factory=list)
    has_read: bool = False

    def after_validation(self, trainer: Trainer) -> float | None:
        """The new value, if this validation made one."""
        is_first, self.has_validated = not self.has_validated, True
        here = logged_in_validation(trainer, self.key) and self.key in trainer.callback_metrics
        if not trainer.strategy.broadcast(here):
            # Without an epoch limit, the epoch's end that would report a missing metric may never come.
            may_be_endless = trainer.max_epochs == -1 and trainer.num_training_batches > trainer.max_steps
            if is_first and may_be_endless and not is_overridden("on_train_epoch_end", trainer.lightning_module):
                self.read(trainer, required=self.key not in logged_names(trainer))
            return None
        self.from_validation = True
        if batches_done(trainer) <= self.read_at:
            return None
        self.read_at = batches_done(trainer)
        return self.read(trainer)

    def note_epoch_end(self, trainer: Trainer) -> None:
        """The module's own epoch-end hook has not run yet, so the reading waits."""
        if not self.from_validation:
            self.due_at = batches_done(trainer)

    @property
    def is_due(self) -> bool:
        """Whether an epoch has ended and its value has not been read."""
        return self.due_at > self.read_at

    def peek(self, trainer: Trainer) -> float | None:
        """This rank's value."""
        value = trainer.callback_metrics.get(self.key, self.carried)
        return None if value is None else float(value)

    def after_epoch(self, trainer: Trainer, was_replayed: bool) -> float | None:
        """The value of the epoch that has ended. One that a resume only replayed the end of may have none."""
        self.read_at = self.due_at
        may_be_missing = was_replayed or (trainer.enable_validation and not self.has_validated)
        value = self.read(trainer, required=not may_be_missing)
        self.carried = None
        return value

    def read(self, trainer: Trainer, required: bool = True) -> float | None:
        """Rank zero's value, so that all ranks decide alike."""
        value: float | None = trainer.strategy.broadcast(self.peek(trainer))
        self.has_read = self.has_read or value is not None
        if value is None and required:
            raise ValueError(
                f"The schedule watches {self.key!r}, which was not logged. The logged metrics are"
                f" {sorted(trainer.callback_metrics)}. Name one of them, or add `self.log({self.key!r}, value)`."
            )
        return value
