"""What a Trainer has logged, and when it logs."""

import torch

from lightning_lrsched._lightning.flavour import Trainer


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


def validation_values(trainer: Trainer) -> dict[str, torch.Tensor]:
    """What the last validation has logged."""
    return {key: value for key, value in trainer.callback_metrics.items() if logged_in_validation(trainer, key)}


def logged_names(trainer: Trainer) -> list[str]:
    """All that training batches have logged."""
    return sorted({metric.meta.name for metric in trainer.fit_loop.epoch_loop._results.values()})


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


def latest_logged(trainer: Trainer, key: str) -> torch.Tensor | None:
    """The value that training last logged by step under `key`. Each call of `log` makes it another object."""
    for metric in trainer.fit_loop.epoch_loop._results.values():
        if key in (metric.meta.name, f"{metric.meta.name}_step") and metric.meta.on_step:
            return metric._forward_cache if isinstance(metric._forward_cache, torch.Tensor) else None
    return None
