"""Keeping the test's batches from everyone who listens to a Trainer."""

from typing import Any

from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from lightning_lrsched._lightning.flavour import Callback, CallbackOfBoth, Logger, Trainer, own
from lightning_lrsched._lightning.trainer import callbacks_of, schedulers_of
from lightning_lrsched._restore.patches import Patches, do_nothing
from lightning_lrsched._restore.torch_private import detach_workers, hook_tables
from lightning_lrsched.range_test.kept_callbacks import KEPT_HOOKS

_HOOKS = {name for name in dir(CallbackOfBoth) if name.startswith("on_") and "checkpoint" not in name}
_WATCHERS = ("wandb.", "comet_ml.")  # they hook the model, and log past the Trainer's loggers


class _SilentLogger:
    """Passes for the real logger and answers for its settings, but its methods and its experiment do nothing."""

    def __init__(self, real: Logger) -> None:
        self._real, self.experiment = real, own(real, "loggers.logger.DummyLogger")().experiment

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._real)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._real, name)
        return do_nothing if callable(value) else value


def silence(patches: Patches, trainer: Trainer, reached: list[Any], listener: Callback, kept: list[Callback]) -> None:
    """Silence all callbacks but `listener` and some hooks of `kept`, and the schedulers and workers among `reached`."""
    callbacks = callbacks_of(trainer, Callback)
    for callback in callbacks:
        heard = KEPT_HOOKS if any(callback is other for other in kept) else ()
        for hook in _HOOKS.difference(heard):
            patches.set(vars(callback), hook, do_nothing)
    patches.set(vars(trainer), "callbacks", [*callbacks, listener])
    patches.set(vars(trainer), "profiler", own(trainer, "profilers.PassThroughProfiler")())
    patches.callback(setattr, trainer, "loggers", trainer.loggers)
    trainer.loggers = [_SilentLogger(logger) for logger in trainer.loggers]  # type: ignore[misc]
    for obj in reached:
        if isinstance(obj, DataLoader):
            detach_workers(patches, obj)
        elif isinstance(obj, LRScheduler):
            patches.set(vars(obj), "step", do_nothing)
        for table in hook_tables(obj):
            for key, hook in table.items():
                if str(getattr(hook, "__module__", "")).startswith(_WATCHERS):
                    patches.set(table, key, do_nothing)
    for scheduler, _ in schedulers_of(trainer):
        patches.set(vars(scheduler), "step", do_nothing)
