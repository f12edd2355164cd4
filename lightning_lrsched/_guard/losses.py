"""Collecting a loss for each update, without waiting for the device."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_lrsched._guard.history import Values
from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched._lightning.logged import latest_logged, logged_names
from lightning_lrsched._lightning.run_length import batch_tracker, step_tracker

Read = dict[int, tuple[float, float]]  # (loss, rate) by moment


class LossSource:
    """A batch's loss: the monitored value, or what the step returns, or else what it has differentiated."""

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
        """Call at the batch's end."""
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

    def require_the_monitor(self) -> None:
        """For a run that has given no value so far."""
        if self._monitor is not None and latest_logged(self._trainer, self._monitor) is None:
            raise ValueError(
                f"The guard's `monitor={self._monitor!r}` is not logged by step in `training_step`, which logs"
                f" {logged_names(self._trainer)}. Name one of those, logged with `on_step=True`. A validation metric"
                " comes too seldom."
            )


class Losses:
    """Those since the last reading.

    Attributes:
        is_a_game: Whether several optimizers have shown that they pull at different losses.
        rate: That of the update under way.
    """

    def __init__(self, trainer: Trainer, monitor: str | None) -> None:
        self.source, self._strategy = LossSource(trainer, monitor), trainer.strategy
        self._batches, self._steps = batch_tracker(trainer), step_tracker(trainer)
        self._step, self._is_automatic = self._steps.completed, trainer.lightning_module.automatic_optimization
        self._values: list[Tensor] = []
        self._ends: list[tuple[int, int, float | Tensor]] = []  # (moment, its end in the values, rate)
        self._stepped: set[int] = set()
        self._is_sound: Tensor | None = None
        self._backwards, self.is_a_game = 0, False
        self.rate: float | Tensor = 0.0

    def note_backward(self, loss: Tensor) -> None:
        """Call from `on_before_backward`."""
        self._backwards += 1
        self.source.note_backward(loss)

    def note_step(self, optimizer: Optimizer, is_sound: Tensor | None) -> None:
        """An update whose gradient was not sound counts as one whose loss was not finite."""
        if not self._is_automatic:
            self._stepped.add(id(optimizer))
        if is_sound is not None:
            self._is_sound = is_sound if self._is_sound is None else is_sound & self._is_sound

    def note_batch(self, outputs: Any) -> bool:
        """Returns whether it has ended an update."""
        if (loss := self.source.take(outputs)) is not None:
            self._values.append(
                loss if self._is_sound is None else loss.where(self._is_sound.to(loss.device), math.nan)
            )
        if self._stepped and (count := len(self._strategy.optimizers)) > 1:
            self.is_a_game |= self._backwards > 1 or len(self._stepped) < count
        self._stepped, self._backwards, self._is_sound = set(), 0, None
        # By hand, a module may step past Lightning's wrapper, which then counts nothing.
        if self._steps.completed == self._step and (self._is_automatic or self._step):
            return False
        self._step = self._steps.completed
        self._ends.append((self._batches.processed, len(self._values), self.rate))
        return True

    def read(self) -> Read:
        """Take those of whole updates. This waits for the device."""
        ends, self._ends = self._ends, []
        taken = ends[-1][1] if ends else 0
        tensors, self._values = self._values[:taken], self._values[taken:]
        values = torch.stack([value.reshape(()) for value in tensors]).tolist() if tensors else []
        starts = [0, *(end for _, end, _ in ends)]
        return {
            moment: (sum(values[start:end]) / (end - start), float(rate))
            for start, (moment, end, rate) in zip(starts, ends, strict=False)
            if end > start
        }

    def drop(self) -> None:
        """Forget those of an unfinished update too."""
        self._values, self._ends = [], []


def averaged(reads: Sequence[Read]) -> Values:
    """(moment, loss, rate) of each update, over the ranks that have a loss for it."""
    rows = []
    for moment in sorted(set().union(*reads)):
        found = [read[moment] for read in reads if moment in read]
        rows.append((moment, sum(loss for loss, _ in found) / len(found), found[0][1]))
    return np.reshape(np.array(rows, float), (-1, 3))
