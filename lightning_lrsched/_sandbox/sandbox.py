"""Train on batches in a live Trainer, and then undo everything."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from lightning_lrsched._lightning.callback import get_context
from lightning_lrsched._lightning.imports import (
    Callback,
    Logger,
    PortableCallback,
    Trainer,
    from_package_of,
    rank_zero_warn,
)
from lightning_lrsched._lightning.run_length import batches_done
from lightning_lrsched._lightning.schedulers import find_schedulers
from lightning_lrsched._lightning.trainer import adapter_for, find_callbacks
from lightning_lrsched._lightning.usage import batch_size
from lightning_lrsched._patches import Patches, do_nothing
from lightning_lrsched._sandbox.replay import BatchSource
from lightning_lrsched._snapshot.snapshot import Snapshot
from lightning_lrsched._snapshot.storage import Folder, FolderStore, MemoryStore
from lightning_lrsched._snapshot.unsaved import ChangeDetector
from lightning_lrsched._snapshot.walk import walk
from lightning_lrsched._torch_internals import allow_nan_in_bce, gradient_hooks

_HOOKS = {name for name in dir(PortableCallback) if name.startswith("on_") and "checkpoint" not in name}
GRADIENT_HOOKS = ("on_before_backward", "on_after_backward", "on_before_optimizer_step", "on_before_zero_grad")
_BATCH_HOOKS = ("on_train_batch_start", "on_train_batch_end", "on_validation_batch_start", "on_validation_batch_end")
_MODEL_WATCHERS = ("wandb.", "comet_ml.")  # their hooks on the model log without the Trainer's loggers


class Sandbox:
    """Holds a snapshot of the Trainer. After `rewind`, its callbacks, loggers and schedulers are silent.

    Attributes:
        patches: Changes that are undone at the next restore.
    """

    def __init__(self, trainer: Trainer, source: BatchSource, store: MemoryStore, batch: Any) -> None:
        self.trainer, self.source, self.adapter, self.patches = trainer, source, adapter_for(trainer), Patches()
        self.batch_size = batch_size(batch)
        self._reset_reducer = _ddp_reducer_resetter(trainer)
        self._was_interrupted = self._is_dirty = False
        self._is_first_batch = batches_done(trainer) == 0
        self.adapter.reshard()
        loop, strategy, extra = trainer.fit_loop.epoch_loop, trainer.strategy, self.adapter.snapshot_contents()
        state = [trainer.lightning_module, *trainer.optimizers, loop.batch_progress]
        state += [loop.automatic_optimization.optim_progress, loop.manual_optimization.optim_step_progress]
        state += [loop._results, trainer._logger_connector, trainer.state, trainer.precision_plugin]
        state += [getattr(strategy, "_model_averager", None), getattr(strategy.model, "_comm_hooks", None)]
        state += [*trainer.lr_scheduler_configs, *extra.state, *find_callbacks(trainer, Callback), batch]
        validation = [loop.val_loop._data_source.instance, getattr(loop.val_loop._combined_loader, "flattened", None)]
        in_batch = {id(obj) for obj, *_ in walk([batch])}  # the batch's loader may fill the same buffer again
        skip = [*source.unrestorable_ids - in_batch, *map(id, extra.skip)]
        self._snapshot = Snapshot(
            state,
            data=[*source.sources, vars(trainer).get("datamodule"), *validation],
            shallow=[trainer, loop, loop.manual_optimization, *strategy._lightning_optimizers],
            skip=skip,
            scratch=extra.scratch,
            optimizers=self.adapter.optimizers,
            store=store,
        )
        self._unsaved = ChangeDetector(self._snapshot, skip)

    def note_interruption(self) -> None:
        """Record that a batch has ended halfway, which leaves DDP and FSDP waiting for the rest of it."""
        self._was_interrupted = True

    def rewind(self, listener: Callback, kept: Sequence[Callback] = ()) -> None:
        """Restore the snapshot. Then only `listener` gets all its hooks, and `kept` get batch and gradient hooks."""
        self._restore(is_final=False)
        self._is_dirty = True
        self._silence_trainer(listener, kept)
        self._silence_objects()
        self.adapter.silence(self.patches)
        allow_nan_in_bce(self.patches, self.trainer.strategy.root_device)
        for optimizer in self.adapter.optimizers:
            _step_eagerly(self.patches, optimizer)

    def _silence_trainer(self, listener: Callback, kept: Sequence[Callback]) -> None:
        trainer, patches, callbacks = self.trainer, self.patches, find_callbacks(self.trainer, Callback)
        for callback in callbacks:
            is_kept = any(callback is other for other in kept)
            for hook in _HOOKS.difference(_BATCH_HOOKS, GRADIENT_HOOKS) if is_kept else _HOOKS:
                patches.set(vars(callback), hook, do_nothing)
        patches.set(vars(trainer), "callbacks", [*callbacks, listener])
        patches.set(vars(trainer), "profiler", from_package_of(trainer, "profilers.PassThroughProfiler")())
        patches.callback(setattr, trainer, "loggers", trainer.loggers)
        trainer.loggers = [_SilentLogger(logger) for logger in trainer.loggers]  # type: ignore[misc]

    def _silence_objects(self) -> None:
        objects, patches = self._snapshot.objects, self.patches
        for scheduler in (*(obj for obj in objects if isinstance(obj, LRScheduler)), *find_schedulers(self.trainer)):
            patches.set(vars(scheduler), "step", do_nothing)
        for obj in objects:
            if isinstance(obj, DataLoader):  # start new workers, so that the persistent workers keep their place
                patches.set(vars(obj), "persistent_workers", False)
                patches.set(vars(obj), "_iterator", None)
            tables: list[Any] = [*gradient_hooks(obj)] if isinstance(obj, Tensor) else []
            tables += [obj._forward_pre_hooks, obj._forward_hooks] if isinstance(obj, nn.Module) else []
            for table in tables:
                for key, hook in (table or {}).items():
                    if str(getattr(hook, "__module__", "")).startswith(_MODEL_WATCHERS):
                        patches.set(table, key, do_nothing)

    def _restore(self, is_final: bool) -> None:
        if not self._is_dirty:
            return
        self.patches.close()
        try:
            self.adapter.reshard(self._was_interrupted)
        finally:
            self._snapshot.restore()
        self.adapter.after_restore()
        if self._was_interrupted or (is_final and self._is_first_batch):
            self._reset_reducer()
        self._was_interrupted = self._is_dirty = False

    def close(self, error_type: type[BaseException] | None, *_: Any) -> None:
        """Restore for the last time. If that fails after an error, as when a rank is lost, keep the first error."""
        try:
            self._restore(is_final=True)
        except Exception as error:
            self._is_dirty = False  # a second attempt would fail alike
            if error_type is None:
                raise
            rank_zero_warn(f"After the error that follows, the state could not be fully restored: {error}")

    def describe_traces(self) -> list[str]:
        """After `close`, return a warning for each thing that could not be restored."""
        texts = []
        if names := self._unsaved.describe_changes():
            texts.append(
                f"The range test could not restore {', '.join(names)}, so the run starts from what the test has left"
                " there. It cannot rewind an iterator or a file, and does not copy very large containers, a dataset's"
                " large arrays, or objects that hold a file or thread. If that matters, find the rate in a run of its"
                " own, with `stop_after=True`."
            )
        if self.source.has_changed_random_draws:
            texts.append(
                "The range test has borrowed batches from a stream that draws from the global random generator, so a"
                " seeded run differs from one without the test. Give the stream a generator of its own."
            )
        if not self._is_first_batch and any(map(_has_cudnn_dropout, self.trainer.lightning_module.modules())):
            texts.append(
                "cuDNN keeps the random state of a recurrent layer's dropout where the range test cannot restore it, so"
                " from here on a seeded run draws other dropout masks than one without the test."
            )
        return texts


def _has_cudnn_dropout(layer: nn.Module) -> bool:
    has_dropout = isinstance(layer, nn.RNNBase) and layer.dropout > 0 and layer.num_layers > 1 and layer.training
    return has_dropout and any(weight.is_cuda for weight in layer.parameters())


@contextmanager
def open_sandbox(trainer: Trainer, batch: Any, folder: Folder | None, other_loader: Any = None) -> Iterator[Sandbox]:
    """Take a snapshot before the run trains on `batch`, and restore it on the way out, whatever happens."""
    with ExitStack() as cleanup:
        store = cleanup.enter_context(closing(MemoryStore() if folder is None else FolderStore(folder)))
        source = BatchSource(trainer, other_loader)
        cleanup.callback(source.hand_back)
        sandbox = Sandbox(trainer, source, store, batch)
        cleanup.push(sandbox.close)  # finishes the job if Ctrl-C lands inside the restore below
        cleanup.push(sandbox.close)
        yield sandbox


def train_on_batch(trainer: Trainer, batch: Any, batch_idx: int, iterator: Iterator[Any] | None) -> dict[str, Any]:
    """Run one batch through Lightning's own optimization loop and batch hooks, and return the step's outputs."""
    loop, connector = trainer.fit_loop.epoch_loop, trainer._logger_connector
    call = from_package_of(trainer, "trainer.call")
    loop.batch_progress.current.ready = batch_idx + 1
    loop.batch_progress.is_last_batch = batch_idx + 1 == trainer.num_training_batches
    connector.on_batch_start(batch)
    call._call_callback_hooks(trainer, "on_train_batch_start", batch, batch_idx)
    if call._call_lightning_module_hook(trainer, "on_train_batch_start", batch, batch_idx) == -1:
        return {}
    kwargs = loop._build_kwargs(OrderedDict(), batch, batch_idx) if iterator is None else OrderedDict(any=iterator)
    if trainer.lightning_module.automatic_optimization:
        outputs = loop.automatic_optimization.run(trainer.optimizers[0], batch_idx, kwargs)
    else:
        outputs = loop.manual_optimization.run(kwargs)
    call._call_callback_hooks(trainer, "on_train_batch_end", outputs, batch, batch_idx)
    call._call_lightning_module_hook(trainer, "on_train_batch_end", outputs, batch, batch_idx)
    connector.on_batch_end()
    return outputs


class _SilentLogger:
    """Has the class and the attributes of the real logger, but its methods and its experiment do nothing."""

    def __init__(self, real: Logger) -> None:
        self._real, self.experiment = real, from_package_of(real, "loggers.logger.DummyLogger")().experiment

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._real)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._real, name)
        return do_nothing if callable(value) else value


def _step_eagerly(patches: Patches, optimizer: torch.optim.Optimizer) -> None:
    """Run a compiled optimizer step eagerly. Each restore would use up one of torch's eight recompilations."""
    types = import_module("torch._dynamo.types")
    if hasattr(types, "FrameExecStrategy"):  # since torch 2.7
        code, actions = inspect.unwrap(type(optimizer).step).__code__, types.FrameAction
        choose = partial(torch._C._dynamo.eval_frame.set_code_exec_strategy, code)
        patches.callback(choose, types.FrameExecStrategy(actions.DEFAULT, actions.DEFAULT))
        choose(types.FrameExecStrategy(actions.SKIP, actions.SKIP))


def _ddp_reducer_resetter(trainer: Trainer) -> Callable[[], None]:
    """Return a function that gives DDP a new reducer, without communicating with other ranks.

    A reducer orders its buckets by its first iteration, and with three ranks that order changes the sums.
    """
    ddp: Any = trainer.strategy.model
    trainable = get_context(trainer).trainable_ids
    if not isinstance(ddp, DistributedDataParallel):
        return lambda: None
    holders: list[Any] = [ddp, trainer.strategy]
    flags = [{name: value for name, value in vars(holder).items() if isinstance(value, bool)} for holder in holders]

    def reset(ddp: Any = ddp) -> None:
        for holder, values in zip(holders, flags, strict=True):
            vars(holder).update(values)
        ddp._has_rebuilt_buckets = ddp._static_graph_delay_allreduce_enqueued = False
        ddp.reducer._remove_autograd_hooks()
        ddp.reducer = ddp.logger = None  # frees the buckets before new ones are made
        toggled = [p for p in ddp.parameters() if p.requires_grad != (id(p) in trainable)]
        for parameter in toggled:
            parameter.requires_grad_(not parameter.requires_grad)
        parameters, sparse = ddp._build_params_for_reducer()
        names = ddp._build_debug_param_to_name_mapping(parameters)
        ddp._ddp_init_helper(parameters, sparse, names, ddp.static_graph)
        for parameter in toggled:
            parameter.requires_grad_(not parameter.requires_grad)
        if ddp.static_graph:
            ddp.reducer._set_static_graph()
            ddp.logger._set_static_graph()
        for hook, state in ddp._comm_hooks:
            dist._register_comm_hook(ddp.reducer, state, hook)  # type: ignore[attr-defined]

    return reset
