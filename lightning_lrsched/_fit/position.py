"""Reading a run's clocks.

Every count is read off the Trainer or the optimizer, never summed from hook calls, because a resume skips some hooks
and repeats others. Only what the batches hold has to be summed.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from lightning_lrsched._fit.consumption import Consumption
from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched._lightning.odometer import Counter
from lightning_lrsched._lightning.run_length import batch_tracker, carries_windows, step_tracker
from lightning_lrsched._lightning.updates import UpdateCounter, count_updates
from lightning_lrsched.schedules.clocks import CLOCKS


class Position:
    """The count of each clock. They stand still while an accumulation window is open."""

    def __init__(
        self, trainer: Trainer, optimizers: Sequence[Optimizer], count_tokens: Counter, saved: Mapping[str, Any] | None
    ) -> None:
        self._trainer, self._is_automatic = trainer, trainer.lightning_module.automatic_optimization
        self._batches, self._steps = batch_tracker(trainer), step_tracker(trainer)
        self.counts = dict.fromkeys(CLOCKS, 0) | (saved["counts"] if saved else {})
        self.manual_ticks = saved["manual_ticks"] if saved else 0
        self.consumption = Consumption(trainer, self.counts, count_tokens, saved)
        self.updates = count_updates(trainer, optimizers, saved["updates"] if saved else self._steps.completed)
        self.counts["epoch"] = max(self.counts["epoch"], trainer.current_epoch)
        self._updates_before_batch = self.counts["step"]
        self.after_batch()

    def after_batch(self) -> None:
        """Take in the batch that has ended."""
        counts, global_step = self.counts, self._steps.completed
        batches = self._batches_seen = self._batches.processed
        counts["step"] = updates = self.updates.end_batch()
        has_stepped = global_step != counts["global_step"]
        if has_stepped or not self._is_automatic:
            counts["batch"], counts["global_step"] = batches, global_step
            if has_stepped or updates != self._updates_before_batch:
                self.consumption.after_update()
        self._updates_before_batch, self.window_is_open = updates, batches > counts["batch"]

    @property
    def is_usual(self) -> bool:
        """Whether the updates are plain to count."""
        return isinstance(self.updates, UpdateCounter) and self.updates.is_usual

    def after_usual_batch(self, updates: UpdateCounter) -> bool:
        """`after_batch` for such a run, without what is measured. False, and nothing done, inside a window."""
        counts, global_step = self.counts, self._steps.completed
        if global_step == counts["global_step"]:
            return False
        counts["step"] = self._updates_before_batch = updates.counted
        counts["batch"] = self._batches_seen = self._batches.processed
        counts["global_step"] = global_step
        return True

    @property
    def is_up_to_date(self) -> bool:
        """False from an update until our hook at the end of its batch."""
        return self._batches_seen == self._batches.processed and self.updates.count == self._updates_before_batch

    def reach_epoch(self, epoch: int) -> None:
        """An epoch's end closes the window, also where Lightning has dropped it without an update.

        One that is carried on gets the new epoch's values.
        """
        self.counts["epoch"], self.window_is_open = max(self.counts["epoch"], epoch), False
        if not carries_windows(self._trainer):
            self.counts["batch"] = self._batches.processed

    def read(self) -> dict[str, int]:
        """The counts for the next update."""
        self.counts["step"], self.counts["manual"] = self.updates.count, self.manual_ticks
        return self.counts

    def as_of_now(self) -> dict[str, int]:
        """The counts with the batches of an open window."""
        return self.counts | {"batch": self._batches.processed}

    def count_updates_of(self, optimizers: Sequence[Optimizer]) -> None:
        """Go on counting on other optimizers."""
        count = self.updates.count
        self.updates.close()
        self.updates = count_updates(self._trainer, optimizers, count)

    def close(self) -> None:
        """Stop counting."""
        self.updates.close()
        self.consumption.close()

    def state(self) -> dict[str, Any]:
        """The updates are the counter's, because a checkpoint may be saved ahead of our batch-end hook."""
        own = {"counts": dict(self.counts), "updates": self.updates.count, "manual_ticks": self.manual_ticks}
        return own | self.consumption.state()
