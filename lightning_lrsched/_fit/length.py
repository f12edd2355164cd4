"""Keeping a plan fitted to the run as it really goes."""

from dataclasses import replace

from lightning_lrsched._core.plan import Plan
from lightning_lrsched._core.timeline import Counts
from lightning_lrsched._lightning.engines import engine_of
from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched._lightning.run_length import batches_per_epoch, measure_run, observe_epoch, place_in_run
from lightning_lrsched.schedules.clocks import BATCH, EPOCH, STEP
from lightning_lrsched.schedules.run import Run


class RunLength:
    """What the Trainer's limits, its loader and the epochs so far say of the run's size.

    Attributes:
        reported: The batches in an epoch, by the loader's `len` and `limit_train_batches`.
        observed: The batches that the last whole epoch trained on, where that was another number.
    """

    def __init__(self, trainer: Trainer, reported: int | None = None, observed: int | None = None) -> None:
        self._trainer, self.reported, self.observed = trainer, reported, observed
        self._epoch_is_whole = False

    def at_start(self, counts: Counts) -> Run:
        """The run as far as it can be told before the first batch."""
        epoch, batch, _ = place_in_run(self._trainer)
        return self._measure(counts, epoch, batch)

    def at_batch(self, counts: Counts, is_first: bool) -> Run:
        """The run at a batch. Only at an epoch's first has Lightning settled where a resumed epoch goes on."""
        epoch, batch, lost_epochs = place_in_run(self._trainer)
        self._epoch_is_whole = batch == 0 if is_first else self._epoch_is_whole
        return self._measure(counts, epoch, batch, lost_epochs, batches_to_come=1)

    def at_epoch_end(self, counts: Counts) -> Run | None:
        """The run, if the epoch that has just ended had another length than expected."""
        is_whole, self._epoch_is_whole = self._epoch_is_whole, False
        if not is_whole or self.reported is None:
            return None
        batches = observe_epoch(self._trainer)
        if batches == self.reported and self.observed is None:
            return None
        self.observed = None if batches == self.reported else batches
        return self._measure(counts, self._trainer.current_epoch + 1, 0, place_in_run(self._trainer)[2] - 1)

    def _measure(self, counts: Counts, epoch: int, batch: int, lost_epochs: int = 0, batches_to_come: int = 0) -> Run:
        if (reported := batches_per_epoch(self._trainer)) != self.reported:
            self.reported, self.observed = reported, None
        run = measure_run(self._trainer)
        size = self.observed or reported
        run = replace(run, batches_per_epoch=size, max_epochs=run.max_epochs and run.max_epochs - lost_epochs)
        steps = counts["global_step"] if run.accumulation else counts["batch"]
        if size is None:
            explained = BATCH.ticks(steps, STEP, run)
            return run if explained is None else replace(run, extra_batches=counts["batch"] - explained)
        explained = epoch * size + min(batch, size - batches_to_come)
        extra_steps = steps - STEP.count_at(explained, BATCH, run.as_automatic())
        if run.carries_windows:  # a resume starts a new window, which may or may not cost the run its last update
            window, whole = run.accumulation[0][1], size * (run.max_epochs or 0)
            used = steps * window + engine_of(self._trainer).carried_batches
            extra_steps = (whole + used - explained) // window - whole // window
        return replace(run, extra_steps=extra_steps, extra_batches=counts["batch"] - explained)

    def epoch_is_overdue(self, run: Run, counts: Counts) -> bool:
        """A resume under `max_steps` may run an extra batch, after which Lightning's epochs end an update late."""
        if run.max_steps is None or self.observed is not None or run.carries_windows:
            return False
        clock, count = (STEP, counts["global_step"]) if run.accumulation else (BATCH, counts["batch"])
        return EPOCH.count_at(count - clock.extra(run), clock, run) > counts["epoch"]

    def explain(self, old: Run, new: Run) -> str:
        """Why the run is not the one that was planned, and how to avoid it."""
        if self.observed is not None:
            return (
                f"an epoch trained on {self.observed} batches, where the loader's `len` or `limit_train_batches` said"
                f" {self.reported}. To plan it rightly from the start, correct that, or set `max_steps`"
            )
        if old.epoch_size != new.epoch_size:
            sizes = [f"{STEP.ticks(1, EPOCH, run.as_automatic())} updates" for run in (old, new)]
            if None in (old.batches_per_epoch, new.batches_per_epoch) or sizes[0] == sizes[1]:
                return "the loader's length or the accumulation has changed. If you meant that, there is nothing to do"
            return (
                f"an epoch had {sizes[0]} and now has {sizes[1]}, through another loader, batch size, accumulation or"
                " number of processes. If you meant that, there is nothing to do"
            )
        if new.differs_by_a_window(old):
            return (
                "DeepSpeed's checkpoint lacks the accumulation window that was open, and the resume has dropped its"
                " batches. Epochs whose batches are a multiple of `accumulate_grad_batches` avoid that"
            )
        if old.max_steps != new.max_steps:
            return f"`max_steps` was {old.max_steps} and is {new.max_steps}. If you meant that, there is nothing to do"
        return (
            "a limit has changed, or Lightning has skipped or repeated part of an epoch after a stop or a resume."
            " A fixed `max_steps` as the only limit avoids that"
        )


def is_resized(plan: Plan, run: Run) -> bool:
    """Whether `run` has another size than the plan expects."""

    def size(of: Run) -> tuple[object, ...]:
        by_epochs = of if of.accumulation else replace(of.as_automatic(), max_steps=None)
        return of.epoch_size, of.max_steps, STEP.length(by_epochs)

    return size(run) != size(plan.expected)
