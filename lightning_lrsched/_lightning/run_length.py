"""Find out how long a Trainer's run is, and how far it has come."""

import math
from typing import Any, NamedTuple

from lightning_lrsched._lightning.imports import (
    GradientAccumulationScheduler,
    StochasticWeightAveraging,
    Timer,
    Trainer,
)
from lightning_lrsched._lightning.trainer import adapter_for, find_callbacks
from lightning_lrsched.schedules.clocks import SECOND, RunSize


def get_run_size(trainer: Trainer) -> RunSize:
    """`estimated_stepping_batches` cannot serve: it is wrong when accumulation changes or is done by hand."""
    accumulation = {0: trainer.accumulate_grad_batches} if trainer.lightning_module.automatic_optimization else {}
    for scheduler in find_callbacks(trainer, GradientAccumulationScheduler):
        accumulation = dict(scheduler.scheduling)
    max_epochs = None if trainer.max_epochs in (None, -1) else trainer.max_epochs
    for averaging in find_callbacks(trainer, StochasticWeightAveraging):
        max_epochs = max_epochs and averaging.swa_end + 1  # it adds an epoch with no updates, for batch norm
    max_steps = None if trainer.max_steps == -1 else trainer.max_steps
    timer = find_timer(trainer) if max_epochs is None and max_steps is None else None
    max_time = None if timer is None else round(time_limit(timer) * SECOND)
    stretches, carries = tuple(sorted(accumulation.items())), carries_windows(trainer)
    max_steps = _deepspeed_steps_at(trainer, max_steps) if carries and max_steps is not None else max_steps
    return RunSize(
        batches_per_epoch(trainer), max_epochs, max_steps, stretches, max_time=max_time, carries_windows=carries
    )


def carries_windows(trainer: Trainer) -> bool:
    """Return whether an accumulation window goes on into the next epoch."""
    return trainer.accumulate_grad_batches > 1 and adapter_for(trainer).carries_windows


def _deepspeed_steps_at(trainer: Trainer, max_steps: int) -> int | None:
    """Return the engine's updates at `max_steps`. Lightning counts only the whole windows of each epoch."""
    adapter, window, size = adapter_for(trainer), trainer.accumulate_grad_batches, batches_per_epoch(trainer)
    done, steps_left, extra = position_in_run(trainer).batch, max_steps - trainer.global_step, 0
    if size is not None and done >= size and trainer.fit_loop.epoch_loop.batch_progress.current.ready > done:
        done, steps_left, extra = 0, steps_left - ((done + 1) % window == 0), 1  # a resume has run past the epoch's end
    last = done // window + steps_left  # counted from this epoch's start
    if size is None or not last:
        batches = last * window
    elif size < window:
        return None
    else:
        epochs, steps = divmod(last - 1, size // window)
        batches = epochs * size + (steps + 1) * window
    return int(
        adapter.step_tracker().completed + (adapter.batches_in_open_window + extra + max(batches - done, 0)) // window
    )


def find_timer(trainer: Trainer) -> Timer | None:
    """Return the timer behind `max_time`."""
    timers = [timer for timer in find_callbacks(trainer, Timer) if timer.time_remaining() is not None]
    return min(timers, key=time_limit, default=None)


def time_limit(timer: Timer) -> float:
    return timer._duration or 0.0


def batches_per_epoch(trainer: Trainer) -> int | None:
    """Return None for a loader without a length."""
    return None if math.isinf(trainer.num_training_batches) else int(trainer.num_training_batches)


def ran_out_of_time(trainer: Trainer) -> bool:
    left = [timer.time_remaining() for timer in find_callbacks(trainer, Timer)]
    return trainer.should_stop and any(seconds is not None and seconds <= 0 for seconds in left)


def has_reached_limit(trainer: Trainer) -> bool:
    """Return whether `max_steps`, `max_epochs` or `max_time` ends the run now."""
    epochs, most_epochs = vars(trainer.fit_loop.epoch_progress.current)["processed"], trainer.max_epochs or -1
    return 0 <= trainer.max_steps <= trainer.global_step or 0 <= most_epochs <= epochs or ran_out_of_time(trainer)


def batch_tracker(trainer: Trainer) -> Any:
    """Return an object whose `processed` is `batches_done`, for as long as the Trainer lives."""
    return trainer.fit_loop.epoch_loop.batch_progress.total


def batches_done(trainer: Trainer) -> int:
    """Return the batches of all epochs whose training step has run."""
    return int(batch_tracker(trainer).processed)


class Position(NamedTuple):
    """The present epoch and the batches of it that are done.

    Attributes:
        extra_epochs: The epochs that count against `max_epochs` beyond the finished ones. A resume under `max_steps`
            may replay the end of an epoch, and Lightning then counts that epoch twice.
    """

    epoch: int
    batch: int
    extra_epochs: int


def position_in_run(trainer: Trainer) -> Position:
    epochs = vars(trainer.fit_loop.epoch_progress.current)
    batches = vars(trainer.fit_loop.epoch_loop.batch_progress.current)["processed"]
    is_inside = epochs["started"] > epochs["completed"]
    return Position(epochs["completed"], batches if is_inside else 0, epochs["processed"] - epochs["completed"])
