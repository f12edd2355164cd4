"""Run the range test in one call, with a Trainer of its own."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset

from lightning_lrsched._arguments import as_int, as_tuple, check_sizes
from lightning_lrsched._lightning.imports import (
    PACKAGES,
    CombinedLoader,
    LightningDataModule,
    LightningModule,
    PortableCallback,
    from_package,
    is_overridden,
    package_of,
)
from lightning_lrsched._optim.groups import get_parameters
from lightning_lrsched._patches import ignore_warnings
from lightning_lrsched._reporting import RenderedFigure, warn_on_failure
from lightning_lrsched._snapshot.snapshot import Snapshot
from lightning_lrsched._snapshot.storage import MemoryStore
from lightning_lrsched.range_test.callback import LRRangeTestCallback
from lightning_lrsched.range_test.other_callbacks import missing_callbacks
from lightning_lrsched.range_test.plain_module import PlainModule, as_lightning_module
from lightning_lrsched.range_test.report import LOG_PREFIX, write_files
from lightning_lrsched.range_test.result import RangeTestResult

_START_HOOKS = ("setup", "on_fit_start", "on_train_start", "on_train_epoch_start")


class _UnpublishedTest(LRRangeTestCallback):
    _writes_reports = False  # `find_lr` writes only to a folder that the user names


def find_lr(
    model: nn.Module,
    data: Any = None,
    *,
    val_data: Any = None,
    optimizer: Optimizer | Callable[..., Optimizer] | None = None,
    loss_fn: Callable[[Any, Any], Tensor] | None = None,
    batch_size: int = 32,
    shuffle: bool = True,
    device: str | int | torch.device | None = None,
    run_steps: int = 1000,
    output_dir: str | os.PathLike[str] | None = None,
    trainer_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> RangeTestResult:
    """Run a range test and return its result. The model comes back as it went in, on the device it was on.

    >>> from torch.utils.data import TensorDataset
    >>> x = torch.randn(512, 4)
    >>> result = find_lr(nn.Linear(4, 1), TensorDataset(x, x.sum(1)), trainer_kwargs={"enable_progress_bar": False})
    >>> 0.01 < result.suggestion < 10
    True

    Args:
        model: A LightningModule, a plain module, or a Hugging Face model, which supplies its own loss.
        data: A dataset, a loader or a LightningDataModule. A LightningModule with a `train_dataloader` needs none.
        val_data: A dataset or a loader, on which a `budget` judges its trials. By default the module's own, if any.
        optimizer: An optimizer, or a function of the parameters that makes one. By default a LightningModule's own,
            and otherwise AdamW.
        loss_fn: A function of (output, target) for a plain module. By default mean squared error for float targets,
            and cross-entropy for class indices.
        batch_size: The batch size for a dataset. A loader keeps its own.
        shuffle: Whether to shuffle a dataset. A loader keeps its own order.
        device: Where the test runs. By default CUDA, MPS or the CPU: the first that is there.
        run_steps: The updates of the run that the rate is for. A `budget` in percent is a share of them.
        output_dir: A folder for `result.json` and `curve.png`. Without one, nothing is written.
        trainer_kwargs: Arguments for the Trainer, such as `precision` or `accumulate_grad_batches`.
        options: Arguments for `LRRangeTestCallback`, such as `budget` or `max_lr`.
    """
    check_sizes({"batch_size": batch_size, "run_steps": run_steps, "device": device, "shuffle": shuffle})
    if unsupported := options.keys() & {"apply", "stop_after", "at_epochs"}:
        raise ValueError(f"`find_lr` only returns a result. For `{unsupported.pop()}`, use `LRRangeTestCallback`.")
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a `torch.nn.Module`, got {type(model).__name__}.")
    if hasattr(model, "training_step") and not isinstance(model, LightningModule) and loss_fn is None:
        raise TypeError("This module has a `training_step`, but is no `LightningModule`. Make it one.")
    if isinstance(model, LightningModule) and loss_fn is not None:
        raise ValueError("A LightningModule's loss is what its `training_step` returns. Leave `loss_fn` out.")
    if isinstance(loss_fn, type) or not (optimizer is None or isinstance(optimizer, Optimizer) or callable(optimizer)):
        raise TypeError(
            f"Got `optimizer={optimizer!r}` and `loss_fn={loss_fn!r}`."
            " Write them as in `optimizer=torch.optim.SGD, loss_fn=torch.nn.CrossEntropyLoss()`."
        )
    test = _UnpublishedTest(stop_after=True, **options)
    if val_data is not None and test._settings.budget is None and not test._settings.validates_sweep:
        raise ValueError("`val_data` is only read with a `budget`, or with `loss_source='validation'`. Add one.")
    extra = dict(trainer_kwargs or {})
    given = as_tuple(extra.get("callbacks") or [])
    extra["callbacks"] = [*given, *missing_callbacks(given, test._settings.callback_entries)]
    in_extra = chain(*(value if isinstance(value, (list, tuple)) else [value] for value in extra.values()))
    package = package_of(*(type(obj) for obj in (model, data, *in_extra) if not isinstance(obj, PortableCallback)))
    # The callback restores what the test changes. This restores what the Trainer around it does: the move to the
    # device, the cleared gradients and the first batch. Only a module's start hooks could change the weights too.
    has_hooks = isinstance(model, LightningModule) and any(is_overridden(hook, model) for hook in _START_HOOKS)
    snapshot = Snapshot([model, optimizer, loss_fn], data=[data, val_data], store=MemoryStore() if has_hooks else None)
    try:
        module = model if isinstance(model, LightningModule) else as_lightning_module(model, loss_fn, package)
        if not model.training:  # a model in training mode keeps the layers that were frozen in it
            model.train()
        if optimizer is not None:
            vars(module)["configure_optimizers"] = lambda: _build_optimizer(optimizer, module)
        source = _as_loader("data", data, module, as_int("batch_size", batch_size), shuffle)
        val_source = _as_loader("val_data", val_data, module, batch_size, shuffle=False)
        if val_source is not None and isinstance(source, LightningDataModule):
            raise ValueError("A LightningDataModule brings its own `val_dataloader`. Leave `val_data` out.")
        # Lightning warns if a module has this hook while a datamodule is in use.
        if isinstance(module, PlainModule) and not isinstance(source, LightningDataModule):
            vars(module)["on_before_batch_transfer"] = module.batch_to_float32
        if val_source is not None and isinstance(module, PlainModule):
            vars(module)["validation_step"] = module.training_step
        if val_source is not None and not is_overridden("validation_step", module):
            raise ValueError("`val_data` needs a `validation_step` that returns or logs a loss. The module has none.")
        with _hide_trainer_messages(package), _keeping_the_current_device():
            trainer = from_package(package, "Trainer")(**_trainer_arguments(package, test, device, run_steps, extra))
            trainer.fit(module, source, val_source)
    finally:
        snapshot.restore()
    if test.result is None:
        raise ValueError("The range test did not run, because `data` has no batches or `fast_dev_run` is set.")
    if output_dir is not None:
        with warn_on_failure(f"the range test's report to {os.fspath(output_dir)!r}"):
            write_files(test.result, os.fspath(output_dir), "", RenderedFigure(test.result.plot()))
    return test.result


def _build_optimizer(optimizer: Optimizer | Callable[..., Optimizer], module: nn.Module) -> Optimizer:
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if not isinstance(optimizer, Optimizer):
        return optimizer(trainable)
    if not {id(parameter) for parameter in get_parameters(optimizer)} & set(map(id, trainable)):
        raise ValueError(
            "`optimizer` holds none of the model's trainable parameters. Build it on `model.parameters()`."
        )
    return optimizer


def _as_loader(name: str, data: Any, module: LightningModule, batch_size: int, shuffle: bool) -> Any:
    """Wrap a dataset, which is anything that can be indexed, in a loader. Other iterables already give batches."""
    if isinstance(data, (DataLoader, CombinedLoader, LightningDataModule)):
        return data
    if isinstance(data, (tuple, Mapping, Tensor)):
        raise TypeError(
            f"`{name}` must be a dataset or a loader, got a {type(data).__name__}. Try `TensorDataset(x, y)`."
        )
    collate = module.collate if isinstance(module, PlainModule) else None
    if isinstance(data, IterableDataset):
        return DataLoader(data, batch_size, collate_fn=collate)
    if hasattr(data, "__getitem__"):
        # Full batches only: a short one is noise on the curve, and a batch of one breaks batch norm.
        return DataLoader(data, batch_size, shuffle, collate_fn=collate, drop_last=len(data) > batch_size)
    return data


def _trainer_arguments(
    package: str,
    test: LRRangeTestCallback,
    device: str | int | torch.device | None,
    run_steps: int,
    extra: Mapping[str, Any],
) -> dict[str, Any]:
    if device is None or device == "auto":
        device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    chosen = torch.device(device)
    index = torch.cuda.current_device() if chosen.type == "cuda" and torch.cuda.is_available() else 0
    # The base class draws nothing, so only the test's own bar shows.
    bar = [from_package(package, "callbacks.ProgressBar")()] if extra.get("enable_progress_bar", True) else []
    return {
        "accelerator": chosen.type,
        "devices": [index if chosen.index is None else chosen.index] if chosen.type == "cuda" else 1,
        # A module may size its own scheduler from either limit.
        "max_epochs": as_int("run_steps", run_steps),
        "max_steps": as_int("run_steps", run_steps),
        "logger": False,
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        **extra,
        "callbacks": [*extra["callbacks"], *bar, test],
    }


@contextmanager
def _keeping_the_current_device() -> Iterator[None]:
    """Restore the current CUDA device, which the Trainer changes. Until CUDA is first used, it is device 0."""
    is_in_use: Callable[[], bool] = torch.cuda.is_initialized
    index = torch.cuda.current_device() if is_in_use() else 0
    try:
        yield
    finally:
        if is_in_use():
            torch.cuda._maybe_exchange_device(index)  # unlike `set_device`, this takes no memory on an idle device


@contextmanager
def _hide_trainer_messages(package: str) -> Iterator[None]:
    """Hide Lightning's tips. The caller did not ask for a Trainer, and can do nothing about them."""
    # Lightning's two packages share one `rank_zero_info`, which uses the logger of the package imported last.
    loggers = [logging.getLogger(f"{name}.utilities.rank_zero") for name in PACKAGES]

    def should_show(record: logging.LogRecord) -> bool:
        return record.levelno > logging.INFO or record.getMessage().startswith(LOG_PREFIX)

    for logger in loggers:
        logger.addFilter(should_show)
    try:
        with ignore_warnings(category=from_package(package, "utilities.warnings.PossibleUserWarning")):
            yield
    finally:
        for logger in loggers:
            logger.removeFilter(should_show)
