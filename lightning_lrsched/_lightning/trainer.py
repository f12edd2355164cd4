"""Ask a Trainer about its callbacks, optimizers, schedulers and logged values."""

from collections.abc import Iterable
from typing import Any, TypeVar

from torch.optim import Optimizer

from lightning_lrsched._lightning.deepspeed import DeepSpeedAdapter
from lightning_lrsched._lightning.imports import PACKAGES, Trainer, from_package_of
from lightning_lrsched._lightning.strategies import FSDP1Adapter, FSDP2Adapter, StrategyAdapter, is_strategy
from lightning_lrsched._optim.groups import LR
from lightning_lrsched._patches import do_nothing

_T = TypeVar("_T")
_LIBRARY_MODULES = tuple(f"{package}." for package in (*PACKAGES, "lightning_lrsched"))
_ADAPTERS = {"DeepSpeedStrategy": DeepSpeedAdapter, "FSDPStrategy": FSDP1Adapter, "ModelParallelStrategy": FSDP2Adapter}


def adapter_for(trainer: Trainer) -> StrategyAdapter:
    return next((kind for name, kind in _ADAPTERS.items() if is_strategy(trainer, name)), StrategyAdapter)(trainer)


def get_optimizers(trainer: Trainer) -> list[Optimizer]:
    """Return `trainer.optimizers`, without the wrappers of a strategy."""
    return adapter_for(trainer).optimizers


def require_restorable(trainer: Trainer, who: str, cure: str) -> None:
    """Refuse a set-up that keeps state where a snapshot cannot restore it."""
    if (part := adapter_for(trainer).unrestorable_part) is not None:
        raise ValueError(
            f"{who} cannot restore the state of {part}. It works on one device, and under DDP, FSDP and DeepSpeed"
            f" with the state on the devices or in host memory. {cure}"
        )


def find_callbacks(trainer: Trainer, kind: type[_T]) -> list[_T]:
    return [callback for callback in vars(trainer)["callbacks"] if isinstance(callback, kind)]


def has_user_hook(holder: object, names: Iterable[str]) -> bool:
    """Return whether any of these hooks of a module or callback is neither Lightning's nor ours."""
    hooks = filter(None, (getattr(holder, name, None) for name in names))
    return any(not str(getattr(hook, "__module__", "")).startswith(_LIBRARY_MODULES) for hook in hooks)


def is_fast_dev_run(trainer: Trainer) -> bool:
    return bool(vars(trainer)["fast_dev_run"])


def takes_dataloader_iter(trainer: Trainer) -> bool:
    """Return whether `training_step` takes a `dataloader_iter` and fetches its own batches."""
    return isinstance(
        trainer.fit_loop._data_fetcher, from_package_of(trainer, "loops.fetchers._DataLoaderIterDataFetcher")
    )


def batches_fetched(trainer: Trainer) -> int:
    """Return the batches that the fit loop has drawn in this epoch, including the present batch."""
    assert trainer.fit_loop._data_fetcher is not None
    return trainer.fit_loop._data_fetcher.fetched


class ReplacedScheduler:
    """Takes the place of a scheduler that `replace_scheduler=True` has switched off.

    The scheduler cannot simply be removed: the module may step it, and a checkpoint lists schedulers by position.
    """

    step = step_update = staticmethod(do_nothing)

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_scheduler"), name)

    def get_last_lr(self) -> list[float]:
        return LR.read(self._scheduler.optimizer)


def scheduler_configs(trainer: Trainer, optimizer: Optimizer | None = None) -> list[Any]:
    """Return Lightning's configs of the schedulers that have not been replaced, for one optimizer or for all."""
    configs = [config for config in trainer.lr_scheduler_configs if not isinstance(config.scheduler, ReplacedScheduler)]
    return [config for config in configs if optimizer is None or config.scheduler.optimizer is optimizer]


def logging_step(trainer: Trainer) -> int:
    """Return the step under which Lightning logs this batch."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def is_logged_in_validation(trainer: Trainer, key: str) -> bool:
    """Return whether a key of `callback_metrics` comes from the validation loop."""
    names = {metric.meta.name for metric in trainer.fit_loop.epoch_loop.val_loop._results.values()}
    name = key.partition("/dataloader_idx_")[0]
    return name in names or name.removesuffix("_epoch") in names


def names_logged_in_training(trainer: Trainer) -> list[str]:
    return sorted({metric.meta.name for metric in trainer.fit_loop.epoch_loop._results.values()})
