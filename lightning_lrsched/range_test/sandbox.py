"""A Trainer in which updates can be made and undone."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers.logger import DummyLogger, Logger
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from lightning_lrsched import _compat
from lightning_lrsched._trainer import callbacks_of, schedulers_of
from lightning_lrsched.range_test.data import Feed
from lightning_lrsched.range_test.snapshot import Snapshot
from lightning_lrsched.range_test.storage import FolderStore, MemoryStore

# Lightning skips a hook that is None. It calls the checkpoint hooks without asking.
_SILENCED_HOOKS = dict.fromkeys(name for name in vars(Callback) if name.startswith("on_") and "checkpoint" not in name)


def require_restorable(trainer: Trainer) -> None:
    """Refuse a strategy that keeps state where a snapshot cannot put it back."""
    strategy = trainer.strategy
    is_fsdp2 = any(kind.__name__ == "ModelParallelStrategy" for kind in type(strategy).__mro__)
    is_supported = isinstance(strategy, (SingleDeviceStrategy, DDPStrategy)) or is_fsdp2
    if not is_supported or isinstance(strategy, DeepSpeedStrategy) or strategy.root_device.type == "xla":
        raise ValueError(
            f"The range test cannot restore the state of {type(strategy).__name__}. Find the rate in a run of its own"
            " with `stop_after=True`, on one device, under 'ddp' or under `ModelParallelStrategy`, with the same"
            " batches in an update. Then train with that rate, without this callback."
        )


class _SilentLogger:
    """Passes for the real logger and answers for its settings, but its methods and its experiment do nothing."""

    experiment = DummyLogger().experiment

    def __init__(self, real: Logger) -> None:
        self._real = real

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._real)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._real, name)
        return _do_nothing if callable(value) else value


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


class Sandbox:
    """Holds the checkpoint. Between `rewind` and the next restore, callbacks, loggers and schedulers are silent."""

    def __init__(self, trainer: Trainer, feed: Feed, store: MemoryStore, trainable: set[int]) -> None:
        self.trainer, self.feed = trainer, feed
        self._reset_reducer = _compat.reducer_resetter(trainer, trainable)
        self._was_cut_short = self._is_dirty = False
        self._is_first_batch = _compat.batches_done(trainer) == 0
        self._reshard()
        loop_state, alone = _compat.loop_state(trainer)
        state = [trainer.lightning_module, *trainer.optimizers, *loop_state, *trainer.lr_scheduler_configs]
        self._snapshot = Snapshot(
            [*state, *callbacks_of(trainer, Callback)],
            data=[*feed.sources, vars(trainer).get("datamodule"), *_compat.validation_sources(trainer)],
            alone=alone,
            skip=[*feed.borrowed, *map(id, _compat.sharding_hook_tables(trainer.lightning_module))],
            store=store,
        )

    def _reshard(self) -> None:
        """FSDP2 may have swapped its parameters for gathered ones."""
        for module in self.trainer.lightning_module.modules():
            if hasattr(type(module), "reshard") and hasattr(type(module), "unshard"):
                sharded: Any = module
                if self._was_cut_short and hasattr(type(module), "reset_iter_state"):
                    _compat.reset_if_root(sharded)
                sharded.reshard()

    def note_error(self) -> None:
        """A batch ended halfway, which leaves the wrappers of several processes expecting the rest of it."""
        self._was_cut_short = True

    def rewind(self, listener: Callback) -> None:
        """Go back to the checkpoint, with `listener` as the only callback that hears anything."""
        self.restore(is_final=False)
        self._is_dirty = True
        trainer: Any = self.trainer
        for callback in trainer.callbacks:
            vars(callback).update(_SILENCED_HOOKS)
        trainer.callbacks = [*trainer.callbacks, listener]
        trainer.loggers = [_SilentLogger(logger) for logger in trainer.loggers]
        trainer.profiler = PassThroughProfiler()
        for obj in self._snapshot.objects:
            if isinstance(obj, DataLoader):
                _compat.detach_workers(obj)
        held = [obj for obj in self._snapshot.objects if isinstance(obj, LRScheduler)]
        for scheduler in [*held, *(scheduler for scheduler, _ in schedulers_of(trainer))]:
            vars(scheduler)["step"] = _do_nothing

    def restore(self, is_final: bool) -> None:
        """Put everything back as it was."""
        if not self._is_dirty:
            return
        self._reshard()
        self._snapshot.restore()
        if self._was_cut_short or (is_final and self._is_first_batch):
            self._reset_reducer()
        self._was_cut_short = self._is_dirty = False


@contextmanager
def sandboxed(
    trainer: Trainer, other_loader: Any, folder: str | os.PathLike[str] | None, trainable: set[int]
) -> Iterator[Sandbox]:
    """Take the checkpoint, and restore it on the way out, whatever happens."""
    with ExitStack() as cleanup:
        store = MemoryStore() if folder is None else FolderStore(folder)
        cleanup.callback(store.close)
        feed = Feed(trainer, other_loader)
        cleanup.callback(feed.hand_back)
        sandbox = Sandbox(trainer, feed, store, trainable)
        cleanup.callback(sandbox.restore, is_final=True)  # finishes the job if Ctrl-C lands inside the restore below
        cleanup.callback(sandbox.restore, is_final=True)
        yield sandbox
