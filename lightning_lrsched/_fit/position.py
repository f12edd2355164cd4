"""Reading a run's clocks.

Every count is read off the Trainer or the optimizer, never summed from hook calls, because a resume skips some hooks
and repeats others.
"""

from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched._lightning.run_length import batch_tracker, step_tracker
from lightning_lrsched._lightning.updates import UpdateCounter
from lightning_lrsched.schedules.clocks import CLOCKS


class Position:
    """The count of each clock. They stand still while an accumulation window is open."""

    def __init__(self, trainer: Trainer, optimizer: Optimizer, saved: Mapping[str, Any] | None) -> None:
        self._trainer, self._is_automatic = trainer, trainer.lightning_module.automatic_optimization
        self._batches, self._steps = batch_tracker(trainer), step_tracker(trainer)
        self.counts = dict.fromkeys(CLOCKS, 0) | (saved["counts"] if saved else {})
        self.manual_ticks = saved["manual_ticks"] if saved else 0
        self.updates = UpdateCounter(trainer, optimizer, saved["updates"] if saved else trainer.global_step)
        self.counts["epoch"] = max(self.counts["epoch"], trainer.current_epoch)
        self.after_batch()

    def after_batch(self) -> None:
        """Take in the batch that has ended."""
        counts, batches, global_step = self.counts, self._batches.processed, self._steps.completed
        counts["step"] = self.updates.end_batch()
        if global_step != counts["global_step"] or not self._is_automatic:
            counts["batch"], counts["global_step"] = batches, global_step
        self.window_is_open = batches > counts["batch"]

    def reach_epoch(self, epoch: int) -> None:
        """An epoch's end closes the window, also where Lightning has dropped it without an update."""
        self.counts["epoch"], self.counts["batch"] = max(self.counts["epoch"], epoch), self._batches.processed
        self.window_is_open = False

    def read(self) -> dict[str, int]:
        """The counts for the next update."""
        self.counts["step"], self.counts["manual"] = self.updates.count, self.manual_ticks
        return self.counts

    def as_of_now(self) -> dict[str, int]:
        """The counts with the batches of an open window."""
        return self.counts | {"batch": self._batches.processed}

    def count_updates_of(self, optimizer: Optimizer) -> None:
        """Go on counting on another optimizer."""
        count = self.updates.count
        self.updates.close()
        self.updates = UpdateCounter(self._trainer, optimizer, count)

    def state(self) -> dict[str, Any]:
        """The updates are the counter's, because a checkpoint may be saved ahead of our batch-end hook."""
        return {"counts": dict(self.counts), "updates": self.updates.count, "manual_ticks": self.manual_ticks}
