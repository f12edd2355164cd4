"""How long a Trainer's run is, and how far it has come."""

import math
from typing import Any

from lightning_lrsched._lightning.engines import engine_of
from lightning_lrsched._lightning.flavour import (
    GradientAccumulationScheduler,
    StochasticWeightAveraging,
    Timer,
    Trainer,
    own,
)
from lightning_lrsched._lightning.trainer import callbacks_of
from lightning_lrsched._restore.patches import ignoring_warnings
from lightning_lrsched.schedules.clocks import SECOND
from lightning_lrsched.schedules.run import Run


def measure_run(trainer: Trainer) -> Run:
    """The size of the run. `estimated_stepping_batches` is wrong when accumulation changes or is done by hand."""
    accumulation = {0: trainer.accumulate_grad_batches} if trainer.lightning_module.automatic_optimization else {}
    for scheduler in callbacks_of(trainer, GradientAccumulationScheduler):
        accumulation = dict(scheduler.scheduling)
    max_epochs = None if trainer.max_epochs in (None, -1) else trainer.max_epochs
    for averaging in callbacks_of(trainer, StochasticWeightAveraging):
        max_epochs = max_epochs and averaging.swa_end + 1  # it adds an epoch with no updates, for batch norm
    max_steps = None if trainer.max_steps == -1 else trainer.max_steps
    timer = time_limit(trainer) if max_epochs is None and max_steps is None else None
    max_time = None if timer is None else round(seconds_of(timer) * SECOND)
    stretches, carries = tuple(sorted(accumulation.items())), carries_windows(trainer)
    max_steps = _steps_of_the_engine(trainer, max_steps) if carries and max_steps is not None else max_steps
    return Run(batches_per_epoch(trainer), max_epochs, max_steps, stretches, max_time=max_time, carries_windows=carries)


def carries_windows(trainer: Trainer) -> bool:
    """Whether an accumulation window goes on into the next epoch."""
    return trainer.accumulate_grad_batches > 1 and engine_of(trainer).carries_windows


def _steps_of_the_engine(trainer: Trainer, max_steps: int) -> int | None:
    """Those that it will have made at `max_steps`. Lightning counts only the whole windows of each epoch."""
    engine, window, size = engine_of(trainer), trainer.accumulate_grad_batches, batches_per_epoch(trainer)
    done, steps_left, extra = place_in_run(trainer)[1], max_steps - trainer.global_step, 0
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
    return int(engine.step_tracker().completed + (engine.carried_batches + extra + max(batches - done, 0)) // window)


def time_limit(trainer: Trainer) -> Timer | None:
    """The timer behind `max_time`."""
    timers = [timer for timer in callbacks_of(trainer, Timer) if timer.time_remaining() is not None]
    return min(timers, key=seconds_of, default=None)


def seconds_of(timer: Timer) -> float:
    """Return the time that it allows the run."""
    return timer._duration or 0.0


def batches_per_epoch(trainer: Trainer) -> int | None:
    """None for a loader without a length."""
    return None if math.isinf(trainer.num_training_batches) else int(trainer.num_training_batches)


def max_epochs_is_stand_in(trainer: Trainer) -> bool:
    """Whether Lightning chose `max_epochs`. It keeps no record, but its 1000 is another object than a user's 1000."""
    if trainer.max_epochs != 1000:
        return False
    with ignoring_warnings():
        _, stand_in = own(trainer, "loops.utilities._parse_loop_limits")(None, -1, None, None, trainer)
    return trainer.max_epochs is stand_in


def batch_tracker(trainer: Trainer) -> Any:
    """Its `processed` is `batches_done`, for as long as the Trainer lives."""
    return trainer.fit_loop.epoch_loop.batch_progress.total


def step_tracker(trainer: Trainer) -> Any:
    """Its `completed` is `global_step`, or what stands for it where an engine makes the steps."""
    return engine_of(trainer).step_tracker()


def batches_done(trainer: Trainer) -> int:
    """The batches of all epochs whose training step has run."""
    return int(batch_tracker(trainer).processed)


def batches_done_in_epoch(trainer: Trainer) -> int:
    """The same for this epoch alone."""
    return int(vars(trainer.fit_loop.epoch_loop.batch_progress.current)["processed"])


def place_in_run(trainer: Trainer) -> tuple[int, int, int]:
    """(epoch, its batches that are done, the epochs that count against `max_epochs` beyond the finished ones).

    A resume under `max_steps` may replay the end of an epoch, and then counts that epoch twice.
    """
    epochs = vars(trainer.fit_loop.epoch_progress.current)
    is_inside = epochs["started"] > epochs["completed"]
    return (
        epochs["completed"],
        batches_done_in_epoch(trainer) if is_inside else 0,
        epochs["processed"] - epochs["completed"],
    )


def epoch_has_finished(trainer: Trainer) -> bool:
    """False if `max_steps` or a stop cut it short. A loader may run dry without a batch being marked as its last."""
    if not (trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step):
        return True  # also where the module has ended it, by returning -1
    fetcher = trainer.fit_loop._data_fetcher
    has_run_dry = fetcher is not None and fetcher.done and not getattr(fetcher, "batches", None)
    return trainer.is_last_batch or has_run_dry or batches_done_in_epoch(trainer) >= trainer.num_training_batches


def observe_epoch(trainer: Trainer) -> int:
    """The batches of the epoch that has ended, without a last window that Lightning dropped for not knowing of it."""
    progress, window = trainer.fit_loop.epoch_loop.batch_progress.current, trainer.accumulate_grad_batches
    was_announced = trainer.is_last_batch or progress.completed >= trainer.num_training_batches
    if (was_announced and progress.completed == progress.ready) or carries_windows(trainer):
        return max(progress.completed, 1)
    return max(progress.completed // window * window, 1)


def ran_out_of_time(trainer: Trainer) -> bool:
    """Whether `max_time` has stopped the run."""
    left = [timer.time_remaining() for timer in callbacks_of(trainer, Timer)]
    return trainer.should_stop and any(seconds is not None and seconds <= 0 for seconds in left)


def has_reached_a_limit(trainer: Trainer) -> bool:
    """Return whether `max_steps`, `max_epochs` or `max_time` ends the run now."""
    epochs, most_epochs = vars(trainer.fit_loop.epoch_progress.current)["processed"], trainer.max_epochs or -1
    return 0 <= trainer.max_steps <= trainer.global_step or 0 <= most_epochs <= epochs or ran_out_of_time(trainer)


def epoch_so_far(trainer: Trainer) -> tuple[int, bool]:
    """The batches in an epoch of a loader without a length, and whether the first epoch has yet to show that."""
    epochs, in_this_one, _ = place_in_run(trainer)
    if not epochs:
        return in_this_one, not trainer.is_last_batch
    return round((batches_done(trainer) - in_this_one) / epochs), False
