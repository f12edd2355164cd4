"""Finding the loss of a batch."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched._lightning.logged import latest_logged, logged_names


class LossSource:
    """Finds a batch's loss: the monitored value, or what the step returns, or else what it differentiated."""

    def __init__(self, trainer: Trainer, monitor: str | None) -> None:
        self._trainer, self._monitor = trainer, monitor
        self._is_automatic = trainer.lightning_module.automatic_optimization
        self._last_logged = None if monitor is None else latest_logged(trainer, monitor)
        self._differentiated: list[Tensor] = []

    def note_backward(self, loss: Tensor) -> None:
        """Call from `on_before_backward`, which gets the loss as a scaler has scaled it."""
        if not self._is_automatic and self._monitor is None:
            loss, scaler = loss.detach().float().mean(), getattr(self._trainer.precision_plugin, "scaler", None)
            self._differentiated.append(loss if scaler is None else loss / scaler.scale(torch.ones_like(loss)))

    def take(self, outputs: Any) -> Tensor | None:
        """Return the loss of the batch that has just ended, if it has one."""
        if self._monitor is not None:
            last, self._last_logged = self._last_logged, latest_logged(self._trainer, self._monitor)
            return None if self._last_logged is last else self._last_logged
        loss: Tensor | None = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if self._is_automatic:  # Lightning has divided it
            window = self._trainer.accumulate_grad_batches
            return loss if loss is None or window == 1 else loss * window
        differentiated, self._differentiated = self._differentiated, []
        if isinstance(loss, Tensor):
            return loss.detach().float().mean()
        return torch.stack(differentiated).sum() if differentiated else None

    def check_the_monitor(self) -> None:
        """Raise if `training_step` has never logged the monitored value."""
        if self._monitor is not None and latest_logged(self._trainer, self._monitor) is None:
            raise ValueError(
                f"The guard's `monitor={self._monitor!r}` is not logged by step in `training_step`, which logs"
                f" {logged_names(self._trainer)}. Name one of those, logged with `on_step=True`. A validation metric"
                " comes too seldom."
            )
