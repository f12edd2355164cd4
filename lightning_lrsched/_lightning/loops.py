"""Training and validating outside the fit loop, through Lightning's own code."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal

from torch.optim import Optimizer

from lightning_lrsched._lightning.flavour import Trainer, own
from lightning_lrsched._lightning.loaders import with_sources
from lightning_lrsched._restore.patches import Patches


def takes_iterator(trainer: Trainer) -> bool:
    """Whether `training_step` takes a `dataloader_iter` and fetches its own batches."""
    return isinstance(trainer.fit_loop._data_fetcher, own(trainer, "loops.fetchers._DataLoaderIterDataFetcher"))


def to_device(trainer: Trainer, batch: Any) -> Any:
    """A batch as `training_step` receives it."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
    return own(trainer, "trainer.call")._call_strategy_hook(trainer, "batch_to_device", batch, dataloader_idx=0)


def train_on_batch(trainer: Trainer, batch: Any, batch_idx: int, iterator: Iterator[Any] | None) -> dict[str, Any]:
    """One batch through Lightning's own optimization loop and the batch hooks. Returns the step's outputs."""
    loop, connector, call = trainer.fit_loop.epoch_loop, trainer._logger_connector, own(trainer, "trainer.call")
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


def set_optimizer_mode(trainer: Trainer, mode: Literal["train", "eval"]) -> None:
    """A schedule-free optimizer has two modes, with other weights in each. Whoever switches it may be silent now."""
    for optimizer in trainer.optimizers:
        if all(callable(getattr(optimizer, name, None)) for name in ("train", "eval")):
            getattr(optimizer, mode)()


class OwnValidation:
    """A validation loop that shares nothing with the Trainer's, and takes its place until `patches` are undone."""

    def __init__(self, patches: Patches, trainer: Trainer) -> None:
        self._patches, self._trainer = patches, trainer
        kind, states = own(trainer, "loops.evaluation_loop._EvaluationLoop"), own(trainer, "trainer.states")
        stage = states.TrainerFn.FITTING, states.RunningStage.VALIDATING
        self._loop = kind(trainer, *stage, False, inference_mode=False)
        self._loop._data_source = trainer.fit_loop.epoch_loop.val_loop._data_source

    def loaders(self) -> list[tuple[Any, float]]:
        """Each loader, and the batches of it that the run validates on."""
        if not self._trainer.enable_validation:
            return []
        self._loop.setup_data()
        return list(zip(getattr(self._loop._combined_loader, "flattened", ()), self._loop.max_batches, strict=True))

    def run(self, batches: int, stand_ins: Callable[[list[Any]], list[Any]]) -> None:
        """Validate on the first `batches` of what stands in for each loader."""
        trainer, connector = self._trainer, self._trainer._logger_connector
        first_iteration = connector._first_loop_iter
        epoch_loop: Any = trainer.fit_loop.epoch_loop
        self._patches.set(vars(epoch_loop), "val_loop", self._loop)
        self._patches.set(vars(trainer), "limit_val_batches", batches)
        trainer.validating = True
        self._loop.setup_data()
        if (loaders := self._loop._combined_loader) is not None:
            self._loop._combined_loader = with_sources(loaders, stand_ins(loaders.flattened))
        set_optimizer_mode(trainer, "eval")
        self._loop.run()
        set_optimizer_mode(trainer, "train")
        trainer.training, connector._first_loop_iter = True, first_iteration


def catch_in_fit_loop(
    patches: Patches, trainer: Trainer, signal: type[BaseException], then: Callable[[], None]
) -> None:
    """Let `signal` end the coming fit loop as if it had finished. `_TunerExitException` crashes a spawned process."""
    loop = trainer.fit_loop

    def run() -> None:
        try:
            type(loop).run(loop)
        except signal:
            then()

    patches.set(vars(loop), "run", run)


def configure_optimizers_again(trainer: Trainer) -> tuple[list[Optimizer], list[list[tuple[Any, str]]]]:
    """Return new optimizers from the module, and the (scheduler, interval) pairs of each. The Trainer keeps its own."""
    optimizers, configs = own(trainer, "core.optimizer._init_optimizers_and_lr_schedulers")(trainer.lightning_module)
    pairs = [(config.scheduler, config.interval) for config in configs]
    return optimizers, [[pair for pair in pairs if pair[0].optimizer is optimizer] for optimizer in optimizers]


def around_training_step(patches: Patches, trainer: Trainer, wrapper: Callable[..., Any]) -> None:
    """Have `wrapper(step, *args)` called in place of the strategy's `training_step`."""
    patches.set(vars(trainer.strategy), "training_step", partial(wrapper, trainer.strategy.training_step))


def is_between_steps(trainer: Trainer) -> bool:
    """Whether a hook is running that is no part of a training step."""
    return str(trainer.lightning_module._current_fx_name).startswith(("on_train_", "on_validation_"))
