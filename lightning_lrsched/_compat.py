"""Every use of Lightning's and torch's private API. `tests/test_compat.py` names what broke when one of them moves."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loops.evaluation_loop import _EvaluationLoop
from lightning.pytorch.loops.fetchers import _DataLoaderIterDataFetcher
from lightning.pytorch.loops.loop import _Loop
from lightning.pytorch.loops.utilities import _parse_loop_limits
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.data_connector import _process_dataloader
from lightning.pytorch.trainer.states import RunningStage, TrainerFn
from lightning.pytorch.utilities import CombinedLoader
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

Loop = _Loop
LoaderIterator = _BaseDataLoaderIter

# ---------------------------------------------------------------------------------------------------------- counting


def runs_step_hooks(optimizer: Optimizer) -> bool:
    """False for wrappers that never call `Optimizer.__init__`."""
    return hasattr(optimizer, "_optimizer_step_post_hooks") and getattr(type(optimizer).step, "hooked", False)


def batches_done(trainer: Trainer) -> int:
    """The batches of all epochs whose training step has run."""
    return int(vars(trainer.fit_loop.epoch_loop.batch_progress.total)["processed"])


def batches_done_in_epoch(trainer: Trainer) -> int:
    """The same for this epoch alone."""
    return int(vars(trainer.fit_loop.epoch_loop.batch_progress.current)["processed"])


def max_epochs_is_stand_in(trainer: Trainer) -> bool:
    """Whether Lightning chose `max_epochs`. It keeps no record, but its 1000 is another object than a user's 1000."""
    return any(trainer.max_epochs is value for value in _parse_loop_limits.__code__.co_consts if value == 1000)


# ----------------------------------------------------------------------------------------------------------- logging


def logging_step(trainer: Trainer) -> int:
    """The step under which Lightning logs this batch."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def logs_this_batch(trainer: Trainer) -> bool:
    """Whether `log_every_n_steps` falls on this batch."""
    return trainer._logger_connector.should_update_logs


def logged_in_validation(trainer: Trainer, key: str) -> bool:
    """Whether a key of `callback_metrics` comes from the validation loop."""
    names = {metric.meta.name for metric in trainer.fit_loop.epoch_loop.val_loop._results.values()}
    name = key.partition("/dataloader_idx_")[0]
    return name in names or name.removesuffix("_epoch") in names


# ------------------------------------------------------------------------------------- batches outside the fit loop


def loop_state(trainer: Trainer) -> tuple[list[Any], list[Any]]:
    """What a batch changes in the Trainer: (objects to save with all that they hold, objects to save alone)."""
    loop = trainer.fit_loop.epoch_loop
    progress = [loop.batch_progress, loop.automatic_optimization.optim_progress]
    deep = [*progress, loop.manual_optimization.optim_step_progress, loop._results, trainer._logger_connector]
    deep += [trainer.state, trainer.precision_plugin, getattr(trainer.strategy, "_model_averager", None)]
    deep += [getattr(trainer.strategy.model, "_comm_hooks", None)]
    return deep, [trainer, loop, loop.manual_optimization, *trainer.strategy._lightning_optimizers]


def takes_iterator(trainer: Trainer) -> bool:
    """Whether `training_step` takes a `dataloader_iter` and fetches its own batches."""
    return isinstance(trainer.fit_loop._data_fetcher, _DataLoaderIterDataFetcher)


def to_device(trainer: Trainer, batch: Any) -> Any:
    """A batch as `training_step` receives it."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
    return call._call_strategy_hook(trainer, "batch_to_device", batch, dataloader_idx=0)


def train_on_batch(trainer: Trainer, batch: Any, batch_idx: int, iterator: Iterator[Any] | None) -> dict[str, Any]:
    """One batch through Lightning's own optimization loop and the module's batch hooks. Returns the step's outputs."""
    loop, connector = trainer.fit_loop.epoch_loop, trainer._logger_connector
    loop.batch_progress.current.ready = batch_idx + 1
    loop.batch_progress.is_last_batch = batch_idx + 1 == trainer.num_training_batches
    connector.on_batch_start(batch)
    if call._call_lightning_module_hook(trainer, "on_train_batch_start", batch, batch_idx) == -1:
        return {}
    kwargs = loop._build_kwargs(OrderedDict(), batch, batch_idx) if iterator is None else OrderedDict(any=iterator)
    if trainer.lightning_module.automatic_optimization:
        outputs = loop.automatic_optimization.run(trainer.optimizers[0], batch_idx, kwargs)
    else:
        outputs = loop.manual_optimization.run(kwargs)
    call._call_lightning_module_hook(trainer, "on_train_batch_end", outputs, batch, batch_idx)
    connector.on_batch_end()
    return outputs


def take_logged(trainer: Trainer, key: str) -> torch.Tensor | None:
    """The value that this batch logged under `key`, also if only by epoch. It is removed, so that it counts once."""
    results = trainer.fit_loop.epoch_loop._results
    for entry, metric in results.items():
        if key in (metric.meta.name, f"{metric.meta.name}_step", f"{metric.meta.name}_epoch"):
            del results[entry]
            by_epoch_alone = metric.is_tensor and not metric.meta.on_step
            value = (
                metric.value / getattr(metric, "cumulated_batch_size", 1) if by_epoch_alone else metric._forward_cache
            )
            return value if isinstance(value, torch.Tensor) else None
    return None


def logged_names(trainer: Trainer) -> list[str]:
    """All that training batches have logged."""
    return sorted({metric.meta.name for metric in trainer.fit_loop.epoch_loop._results.values()})


def validation_sources(trainer: Trainer) -> list[Any]:
    """The objects that validation batches come from."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    return [loop._data_source.instance, getattr(loop._combined_loader, "flattened", None)]


def own_validation(trainer: Trainer, batches: int) -> Callable[[], None]:
    """A function that validates on the first `batches`, in a loop that shares nothing with the Trainer's."""
    epoch_loop = trainer.fit_loop.epoch_loop
    loop = _EvaluationLoop(trainer, TrainerFn.FITTING, RunningStage.VALIDATING, verbose=False, inference_mode=False)
    loop._data_source = epoch_loop.val_loop._data_source

    def validate() -> None:
        first_iteration = trainer._logger_connector._first_loop_iter
        epoch_loop.val_loop, trainer.limit_val_batches, trainer.validating = loop, batches, True
        loop.run()
        trainer.training, trainer._logger_connector._first_loop_iter = True, first_iteration

    return validate


def catch_in_fit_loop(trainer: Trainer, signal: type[BaseException], then: Callable[[], None]) -> None:
    """Let `signal` end the coming fit loop as if it had finished. `_TunerExitException` crashes a spawned process."""
    loop = trainer.fit_loop

    def run() -> None:
        try:
            type(loop).run(loop)
        except signal:
            then()
        finally:
            vars(loop).pop("run", None)

    vars(loop)["run"] = run


def initial_hparams(module: LightningModule) -> Any:
    """The copy of the hyperparameters that is handed to loggers."""
    return getattr(module, "_hparams_initial", {})


# ----------------------------------------------------------------------------------------------------------- loaders


def training_loaders(trainer: Trainer) -> CombinedLoader:
    """The training loaders, with the samplers that Lightning has put in."""
    assert trainer.fit_loop._combined_loader is not None
    return trainer.fit_loop._combined_loader


def batches_fetched(trainer: Trainer) -> int:
    """The batches that the fit loop has drawn in this epoch, the one in hand included."""
    assert trainer.fit_loop._data_fetcher is not None
    return trainer.fit_loop._data_fetcher.fetched


def live_iterators(loaders: CombinedLoader) -> list[Iterator[Any]]:
    """The list from which the fit loop draws: one iterator for each loader."""
    assert loaders._iterator is not None
    return loaders._iterator.iterators


def prepare_loaders(trainer: Trainer, given: Any) -> CombinedLoader:
    """Loaders that Lightning has not seen, made ready as it would: with a distributed sampler and seeded workers."""
    loaders = given if isinstance(given, CombinedLoader) else CombinedLoader(given, "max_size_cycle")
    prepared = [_process_dataloader(trainer, TrainerFn.FITTING, RunningStage.TRAINING, dl) for dl in loaders.flattened]
    return with_sources(loaders, prepared)


def with_sources(loaders: CombinedLoader, sources: list[Any]) -> CombinedLoader:
    """The same structure over other iterables."""
    other = object.__new__(CombinedLoader)
    vars(other).update(vars(loaders), _iterator=None)
    other.flattened = sources
    return other


def worker_iterator(loader: DataLoader[Any]) -> Any:
    """The iterator that holds a loader's persistent workers."""
    return loader._iterator


def detach_workers(loader: DataLoader[Any]) -> None:
    """Make `iter(loader)` start workers of its own, and leave the persistent ones where they are."""
    vars(loader).update(persistent_workers=False, _iterator=None)


# ------------------------------------------------------------------------------------------------- several processes


def reports_to_a_parent(trainer: Trainer) -> bool:
    """Whether this process was spawned or forked for the fit, by one that waits for its results."""
    return isinstance(trainer.strategy.launcher, _MultiProcessingLauncher)


def all_reduce_max(tensor: torch.Tensor, group: Any, timeout: timedelta | None) -> None:
    """`dist.all_reduce` with a time limit of its own, after which no thread is left waiting."""
    options: Any = dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp.MAX
    if timeout is not None:
        options.timeout = timeout
    group.allreduce([tensor], options).wait()


def reducer_resetter(trainer: Trainer, trainable: set[int]) -> Callable[[], None]:
    """A function that gives DDP a reducer which has seen no iteration. It needs no word with other ranks.

    The reducer orders its buckets by its first iteration, and with three ranks that order changes the sums.
    `trainable` holds the ids of the parameters that needed a gradient when the wrapper was built.
    """
    ddp: Any = trainer.strategy.model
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


def reset_if_root(module: Any) -> None:
    """Make FSDP2 forget a pass that ended halfway. Only its root module may be asked."""
    if module._get_fsdp_state()._is_root:
        module.reset_iter_state()


def sharding_hook_tables(root: torch.nn.Module) -> list[Any]:
    """Tables that FSDP2 fills once, in its first forward pass. Emptying them again would break checkpoints."""
    modules = list(root.modules())
    if not any(hasattr(module, "_get_fsdp_state") for module in modules):
        return []
    return [table for module in modules for table in (module._state_dict_pre_hooks, module._load_state_dict_pre_hooks)]


def gradient_hooks(tensor: torch.Tensor) -> list[dict[int, Any] | None]:
    """The tables of a tensor's backward hooks, which are None until the first one is registered."""
    return [tensor._backward_hooks, tensor._post_accumulate_grad_hooks]


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a `DTensor`, or the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)
