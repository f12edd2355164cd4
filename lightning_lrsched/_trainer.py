"""What both callbacks ask of a Trainer through its public API."""

import math
from typing import Any, Protocol, TypeVar, runtime_checkable

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, StochasticWeightAveraging
from lightning.pytorch.utilities import rank_zero_info
from torch.optim import Optimizer
from tqdm import tqdm

from lightning_lrsched.schedules.run import Run

T = TypeVar("T")


@runtime_checkable
class _DrivesSchedulers(Protocol):
    """The scheduling callback, as the range test sees it without importing it."""

    optimizer_idx: int
    interval: str
    schedulers: list[Any]


def require_lightning_trainer(trainer: Any) -> None:
    """Lightning ships as two packages whose classes do not mix."""
    if not isinstance(trainer, Trainer):
        raise TypeError(
            f"lightning_lrsched is built on `lightning.pytorch`, but this Trainer is from `{type(trainer).__module__}`."
            " Replace `import pytorch_lightning as pl` with `import lightning.pytorch as pl`: the API is the same."
        )


def callbacks_of(trainer: Trainer, kind: type[T]) -> list[T]:
    """The Trainer's callbacks of one class."""
    return [callback for callback in vars(trainer)["callbacks"] if isinstance(callback, kind)]


def batches_per_epoch(trainer: Trainer) -> int | None:
    """None for a loader without a length."""
    return None if math.isinf(trainer.num_training_batches) else int(trainer.num_training_batches)


def measure_run(trainer: Trainer) -> Run:
    """The size of the run. `estimated_stepping_batches` is wrong when accumulation changes or is done by hand."""
    accumulation = {0: trainer.accumulate_grad_batches} if trainer.lightning_module.automatic_optimization else {}
    for scheduler in callbacks_of(trainer, GradientAccumulationScheduler):
        accumulation = dict(scheduler.scheduling)
    max_epochs = None if trainer.max_epochs in (None, -1) else trainer.max_epochs
    for averaging in callbacks_of(trainer, StochasticWeightAveraging):
        max_epochs = max_epochs and averaging.swa_end + 1  # it adds an epoch with no updates, for batch norm
    max_steps = None if trainer.max_steps == -1 else trainer.max_steps
    return Run(batches_per_epoch(trainer), max_epochs, max_steps, tuple(sorted(accumulation.items())))


def say(line: str) -> None:
    """Print on rank zero, clear of the progress bar."""
    with tqdm.external_write_mode():
        rank_zero_info(line)


def schedulers_of(trainer: Trainer, optimizer: Optimizer | None = None) -> list[tuple[Any, str]]:
    """(scheduler, its interval) for those from `configure_optimizers` and those that a callback drives."""
    found = [(config.scheduler, config.interval) for config in trainer.lr_scheduler_configs]
    if optimizer is not None:
        found = [(scheduler, interval) for scheduler, interval in found if scheduler.optimizer is optimizer]
    for callback in callbacks_of(trainer, _DrivesSchedulers):  # type: ignore[type-abstract]
        if optimizer is None or trainer.optimizers[callback.optimizer_idx] is optimizer:
            found += [(scheduler, callback.interval) for scheduler in callback.schedulers]
    return found
