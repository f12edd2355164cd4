"""Telling a model that has got worse from data that has got harder, by trying the old weights on the new batches."""

import math
import os
from contextlib import ExitStack
from typing import Any

import numpy as np
from torch import Tensor
from typing_extensions import override

from lightning_lrsched._guard.detector import Failure, spread
from lightning_lrsched._guard.history import History
from lightning_lrsched._guard.losses import LossSource
from lightning_lrsched._guard.states import Kept
from lightning_lrsched._lightning.flavour import CallbackOfBoth, LightningModule, Trainer
from lightning_lrsched._lightning.loops import train_on_batch
from lightning_lrsched._lightning.odometer import apart_from_training
from lightning_lrsched._lightning.ranks import Ranks
from lightning_lrsched.range_test.execution.data import copied
from lightning_lrsched.range_test.execution.sandbox import sandboxed

_MOST_BATCHES, _ERRORS, _NEAR = 8, 3.0, 5


class _Listener(CallbackOfBoth):
    def __init__(self, source: LossSource) -> None:
        self.source = source

    @override
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        self.source.note_backward(loss)


class Probe:
    """The question about one failure. Each batch that it tries leaves no trace."""

    def __init__(self, failure: Failure, kept: Kept, history: History) -> None:
        self.failure, self.kept = failure, kept
        self._noise, self._batches = spread(history.losses[-8 * _NEAR :]), 0
        self._signs: list[tuple[float, float]] = []
        place = int(np.searchsorted(history.moments, kept.moment))
        stretches = [history.losses[max(place - _NEAR, 0) : place + _NEAR], kept.history.losses[-_NEAR:]]
        then = min((float(np.median(each)) for each in stretches if len(each)), default=failure.best)
        self._then = then if history.start is None else min(then, history.start)

    def blames_the_data(self, old: float, present: float) -> bool | None:
        """Take the two losses on one more batch. None asks for another.

        It does if the old weights have a higher loss than in their own time, and have lost their lead too.
        """
        self._batches += 1
        rise, lead = self.failure.rise, self.failure.level - self._then
        if math.isfinite(old) and not math.isfinite(present):
            return False
        if math.isfinite(old - present):
            self._signs.append((old - self._then - rise / 4, lead - (present - old) - rise / 2))
        if not self._signs:
            return False if self._batches == _MOST_BATCHES else None
        weaker, count = float(np.mean(self._signs, axis=0).min()), len(self._signs)
        is_clear = count > 1 and abs(weaker) > _ERRORS * self._noise / math.sqrt(count)
        return weaker > 0 if is_clear or self._batches == _MOST_BATCHES else None


def try_on(
    trainer: Trainer,
    ranks: Ranks,
    kept: Kept,
    monitor: str | None,
    folder: str | os.PathLike[str] | None,
    trainable: set[int],
    batch: Any,
    batch_idx: int,
) -> tuple[float, float] | None:
    """The loss of the kept weights and of the present ones, over all ranks. None if the step has raised."""
    with ExitStack() as stack:
        stack.enter_context(apart_from_training(trainer))
        try:
            sandbox = stack.enter_context(sandboxed(trainer, None, folder, trainable, batch))
        except OSError:  # the disk is full
            sandbox = stack.enter_context(sandboxed(trainer, None, None, trainable, batch))
        losses = []
        for is_old in (True, False):
            source = LossSource(trainer, monitor)
            sandbox.rewind(_Listener(source), [])  # so both get the same random numbers
            if is_old:
                kept.state.put_back()
            try:
                loss = source.take(train_on_batch(trainer, copied(batch), batch_idx, None))
            except Exception:
                sandbox.note_error()
                if trainer.world_size > 1:  # the others may be waiting in a collective of the step
                    raise
                return None
            losses.append(math.nan if loss is None else float(loss))
    old, present = np.mean(ranks.each(losses), axis=0).tolist()
    return old, present
