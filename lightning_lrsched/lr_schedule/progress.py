"""Keep the counts of a run, and what is known of the run's size.

Counts are read from the Trainer and the optimizer, and never summed from hook calls, because a resume skips some hooks
and repeats others. Only samples, tokens and time have to be summed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch.optim import Optimizer

from lightning_lrsched._lightning.counters import count_updates
from lightning_lrsched._lightning.imports import Trainer
from lightning_lrsched._lightning.run_length import (
    batch_tracker,
    batches_per_epoch,
    carries_windows,
    find_timer,
    get_run_size,
    position_in_run,
)
from lightning_lrsched._lightning.trainer import adapter_for
from lightning_lrsched._lightning.usage import BatchCounter, Usage, UsageCounter, batch_counter
from lightning_lrsched.lr_schedule.plan import ZERO_COUNTS, Plan
from lightning_lrsched.schedules.clocks import BATCH, EPOCH, SECOND, STEP, TIME, TIMER, Clock, Counts, RunSize


class Progress:
    """Holds the count of each clock. The counts stand still while an accumulation window is open.

    That window is the batches whose gradients are accumulated for one update. It is open until the update is made.

    Attributes:
        usage: The Trainer's counter of samples, tokens and time, once one of those units is in use.
    """

    def __init__(
        self,
        trainer: Trainer,
        optimizers: Sequence[Optimizer],
        count_tokens: BatchCounter | None,
        saved: Mapping[str, Any] | None,
    ) -> None:
        self._trainer, self._count_tokens = trainer, count_tokens
        self._is_automatic = trainer.lightning_module.automatic_optimization
        self._batches, self._steps = batch_tracker(trainer), adapter_for(trainer).step_tracker()
        self.counts: dict[str, int] = ZERO_COUNTS | (saved["counts"] if saved else {})
        self.counts["epoch"] = max(self.counts["epoch"], trainer.current_epoch)
        self.manual_ticks: int = saved["manual_ticks"] if saved else 0
        self.usage: UsageCounter | None = None
        self._usages: dict[str, tuple[Usage, int]] = {}  # each with the offset from its total to our count
        # What the batches since the checkpoint's last update have used.
        self._unfinished_usage = dict(saved["unfinished"]) if saved else {}
        self._measured_before = set(saved["counted"]) if saved else set()
        self._measured_from_start: set[str] = set()
        timer = find_timer(trainer) if trainer.ckpt_path and TIME.name not in self._unfinished_usage else None
        if timer and (elapsed := timer.time_elapsed()) > 0:
            self.counts[TIME.name] = self.counts[TIMER.name] = round(elapsed * SECOND)
            self._measured_before.add(TIME.name)
        self.updates = count_updates(trainer, optimizers, saved["updates"] if saved else self._steps.completed)
        self._updates_before_batch = self.counts["step"]
        self.on_batch_end()

    def on_batch_end(self) -> None:
        counts, global_step = self.counts, self._steps.completed
        batches = self._batches_seen = self._batches.processed
        counts["step"] = updates = self.updates.on_batch_end()
        has_stepped = global_step != counts["global_step"]
        if has_stepped or not self._is_automatic:
            counts["batch"], counts["global_step"] = batches, global_step
            if (self.usage or self._unfinished_usage) and (has_stepped or updates != self._updates_before_batch):
                self._add_usage()
        self._updates_before_batch, self.window_is_open = updates, batches > counts["batch"]

    def _add_usage(self) -> None:
        if self.usage is not None:
            self.usage.on_update()
            for name, (usage, offset) in self._usages.items():
                self.counts[name] = offset + usage.total
        else:  # the checkpoint was saved between the update and our hook
            for name, amount in self._unfinished_usage.items():
                self.counts[name] += amount
            self._unfinished_usage = {}

    @property
    def is_up_to_date(self) -> bool:
        """Whether the counts include the last update. They do not until `on_batch_end` of that update's batch."""
        return self._batches_seen == self._batches.processed and self.updates.count == self._updates_before_batch

    def reach_epoch(self, epoch: int) -> None:
        """Count an epoch's end. This closes the window, even if Lightning has dropped it without an update."""
        self.counts["epoch"], self.window_is_open = max(self.counts["epoch"], epoch), False
        if not carries_windows(self._trainer):
            self.counts["batch"] = self._batches.processed

    def read(self) -> dict[str, int]:
        """Return the counts for the next update."""
        self.counts["step"], self.counts["manual"] = self.updates.count, self.manual_ticks
        return self.counts

    def counts_with_open_window(self) -> dict[str, int]:
        return self.counts | {"batch": self._batches.processed}

    def switch_optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        count = self.updates.count
        self.updates.close()
        self.updates = count_updates(self._trainer, optimizers, count)

    def measure_for(self, plan: Plan, hint: str) -> None:
        """Count the plan's samples, tokens or time. Raise if earlier fits on the same curve have not counted them."""
        for clock in sorted(plan.measured_clocks, key=lambda clock: clock.name):
            if clock.name not in self._measured_before and self.counts["batch"] > plan.origin["batch"]:
                raise ValueError(
                    f"The schedule is in {clock.plural}, which it has not counted so far, so its place on the"
                    f" curve is unknown. Write it in steps, batches or epochs.{hint}"
                )
            self._measured_from_start.add(clock.name)
            self.measure(clock)

    def measure(self, clock: Clock, at_once: bool = False) -> None:
        """Count this clock from now on, or from the next batch. All ranks call this together."""
        if not clock.is_measured or clock.name in self._usages:
            return
        counter = self.usage = UsageCounter.of(self._trainer)
        if clock is TIME:
            counter.start_timing(at_once)
            usage, self._usages[TIMER.name] = counter.time, (counter.timer, 0)
        else:
            usage = counter.usage_of(batch_counter(self._trainer, clock, self._count_tokens))
        count = self.counts[clock.name] + self._unfinished_usage.get(clock.name, 0)
        self._usages[clock.name] = usage, count - usage.total

    def usage_so_far(self) -> dict[str, int]:
        """Return what this fit has used of each measured clock, with the batches of an open window."""
        return {name: self.usage.so_far(usage) for name, (usage, _) in self._usages.items()} if self.usage else {}

    def close(self) -> None:
        self.updates.close()
        if self.usage is not None:
            self.usage.close()

    def state_dict(self) -> dict[str, Any]:
        used = {name: self._usages[name][1] + amount for name, amount in self.usage_so_far().items()}
        return {
            "counts": dict(self.counts),
            "updates": self.updates.count,  # a checkpoint may be saved before `on_batch_end` has counted it
            "manual_ticks": self.manual_ticks,
            "unfinished": {name: max(amount - self.counts[name], 0) for name, amount in used.items()},
            "counted": sorted(self._measured_from_start),
        }


class RunSizeTracker:
    """Works out the run's size from the Trainer's limits, its loader and the epochs so far.

    Attributes:
        reported: The batches in an epoch, by the loader's `len` and `limit_train_batches`.
        observed: The batches that the last whole epoch trained on, if that differs from `reported`.
    """

    def __init__(self, trainer: Trainer, reported: int | None = None, observed: int | None = None) -> None:
        self._trainer, self.reported, self.observed = trainer, reported, observed
        self._saw_whole_epoch = False

    def at_start(self, counts: Counts) -> RunSize:
        """Return the size as far as it is known before the first batch."""
        epoch, batch, _ = position_in_run(self._trainer)
        return self._measure(counts, epoch, batch)

    def at_batch(self, counts: Counts, is_first: bool) -> RunSize:
        """Return the size at a batch. Lightning settles where a resumed epoch goes on only at its first batch."""
        epoch, batch, extra_epochs = position_in_run(self._trainer)
        self._saw_whole_epoch = batch == 0 if is_first else self._saw_whole_epoch
        return self._measure(counts, epoch, batch, extra_epochs, batches_to_come=1)

    def at_epoch_end(self, counts: Counts) -> RunSize | None:
        """Return the size if the epoch that has just ended had another length than expected."""
        is_whole, self._saw_whole_epoch = self._saw_whole_epoch, False
        if not is_whole or self.reported is None:
            return None
        batches = _batches_trained_in_epoch(self._trainer)
        if batches == self.reported and self.observed is None:
            return None
        self.observed = None if batches == self.reported else batches
        return self._measure(counts, self._trainer.current_epoch + 1, 0, position_in_run(self._trainer)[2] - 1)

    def _measure(
        self, counts: Counts, epoch: int, batch: int, extra_epochs: int = 0, batches_to_come: int = 0
    ) -> RunSize:
        """Return the size. Its extra steps and batches are the counts that `epoch` and `batch` do not explain."""
        if (reported := batches_per_epoch(self._trainer)) != self.reported:
            self.reported, self.observed = reported, None
        run = get_run_size(self._trainer)
        size = self.observed or reported
        run = replace(run, batches_per_epoch=size, max_epochs=run.max_epochs and run.max_epochs - extra_epochs)
        steps = counts["global_step"] if run.accumulation else counts["batch"]
        if size is None:
            explained = BATCH.ticks(steps, STEP, run)
            return run if explained is None else replace(run, extra_batches=counts["batch"] - explained)
        explained = epoch * size + min(batch, size - batches_to_come)
        extra_steps = steps - STEP.count_at(explained, BATCH, run.as_automatic())
        if run.carries_windows:  # a resume starts a new window, which may or may not cost the run its last update
            window, whole = run.accumulation[0][1], size * (run.max_epochs or 0)
            used = steps * window + adapter_for(self._trainer).batches_in_open_window
            extra_steps = (whole + used - explained) // window - whole // window
        return replace(run, extra_steps=extra_steps, extra_batches=counts["batch"] - explained)

    def epoch_is_overdue(self, run: RunSize, counts: Counts) -> bool:
        """Return whether the counts have passed an epoch's end that Lightning has not reported yet.

        A resume under `max_steps` may run an extra batch, after which Lightning's epochs end one update late.
        """
        if run.max_steps is None or self.observed is not None or run.carries_windows:
            return False
        clock, count = (STEP, counts["global_step"]) if run.accumulation else (BATCH, counts["batch"])
        return EPOCH.count_at(count - clock.extra_ticks(run), clock, run) > counts["epoch"]

    def explain(self, old: RunSize, new: RunSize) -> str:
        """Explain why the run has another size than planned, and how to avoid that."""
        if self.observed is not None:
            return (
                f"an epoch trained on {self.observed} batches, where the loader's `len` or `limit_train_batches` said"
                f" {self.reported}. To get the plan right from the start, correct that number, or set `max_steps`"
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


def size_has_changed(plan: Plan, run: RunSize) -> bool:
    """Return whether `run` differs from the expected run in a way that can change the plan."""

    def size(each: RunSize) -> tuple[object, ...]:
        by_epochs = each if each.accumulation else replace(each.as_automatic(), max_steps=None)
        return each.epoch_size, each.max_steps, STEP.length(by_epochs)

    return size(run) != size(plan.expected)


def epoch_has_finished(trainer: Trainer) -> bool:
    """Return False if `max_steps` or a stop has cut the epoch short."""
    if not (trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step):
        return True  # also if the module has ended the epoch by returning -1
    # A loader may run dry without a batch being marked as its last.
    fetcher = trainer.fit_loop._data_fetcher
    has_run_dry = fetcher is not None and fetcher.done and not getattr(fetcher, "batches", None)
    batches = vars(trainer.fit_loop.epoch_loop.batch_progress.current)["processed"]
    return trainer.is_last_batch or has_run_dry or batches >= trainer.num_training_batches


def _batches_trained_in_epoch(trainer: Trainer) -> int:
    """Count the epoch's batches, without a last window that Lightning has dropped at an unexpected end."""
    progress, window = trainer.fit_loop.epoch_loop.batch_progress.current, trainer.accumulate_grad_batches
    was_announced = trainer.is_last_batch or progress.completed >= trainer.num_training_batches
    if (was_announced and progress.completed == progress.ready) or carries_windows(trainer):
        return max(progress.completed, 1)
    return max(progress.completed // window * window, 1)
