"""Tell a model that has got worse from data that has got harder, by trying the old weights on the new batches."""

import math
from contextlib import ExitStack
from typing import Any

import numpy as np
from torch import Tensor
from typing_extensions import override

from lightning_lrsched._lightning.distributed import RankGroup
from lightning_lrsched._lightning.imports import LightningModule, PortableCallback, Trainer
from lightning_lrsched._lightning.usage import pause_training_time
from lightning_lrsched._lightning.weights import tensor_norms
from lightning_lrsched._sandbox.replay import copy_batch
from lightning_lrsched._sandbox.sandbox import open_sandbox, train_on_batch
from lightning_lrsched._sandbox.training_state import choose_folder
from lightning_lrsched._torch_internals import stored_values
from lightning_lrsched.guard.detector import NOT_FINITE, Failure, History, estimate_noise
from lightning_lrsched.guard.points import RollbackPoint
from lightning_lrsched.guard.state import Settings
from lightning_lrsched.guard.updates import LossSource

_MAX_BATCHES = 8
_STANDARD_ERRORS = 3.0  # a margin so large settles the question early
_NEARBY = 5  # losses on either side of a point, which give the point's level


class Probe:
    """Collects the losses of a rollback point's weights and of the present weights, until it can name the cause."""

    def __init__(self, failure: Failure, point: RollbackPoint, history: History) -> None:
        self.failure, self.point = failure, point
        self._noise, self._batches = estimate_noise(history.losses[-8 * _NEARBY :]), 0
        self._margins: list[tuple[float, float]] = []
        place = int(np.searchsorted(history.batches, point.batches))
        stretches = [history.losses[max(place - _NEARBY, 0) : place + _NEARBY], point.history.losses[-_NEARBY:]]
        level = min((float(np.median(each)) for each in stretches if len(each)), default=failure.best)
        self._old_level = level if history.start is None else min(level, history.start)

    def is_caused_by_data(self, old: float, present: float) -> bool | None:
        """Add one batch's losses under the old and the present weights. Return None if another batch is needed.

        The data is the cause if the old weights do worse than they used to, and little better than the present weights.
        """
        self._batches += 1
        if math.isfinite(old) and not math.isfinite(present):
            return False
        if self.failure.cause == NOT_FINITE:
            return True
        rise, old_lead = self.failure.rise, self.failure.level - self._old_level
        if math.isfinite(old - present):
            # Both are positive if the old weights' loss is up by a quarter of the rise, and their lead is down by half.
            self._margins.append((old - self._old_level - rise / 4, old_lead - (present - old) - rise / 2))
        if not self._margins:
            return False if self._batches == _MAX_BATCHES else None
        margin, count = float(np.mean(self._margins, axis=0).min()), len(self._margins)
        is_clear = count > 1 and abs(margin) > _STANDARD_ERRORS * self._noise / math.sqrt(count)
        return margin > 0 if is_clear or self._batches == _MAX_BATCHES else None


class _LossListener(PortableCallback):
    """Notes the loss of a trial batch, and whether its gradient is finite."""

    def __init__(self, source: LossSource) -> None:
        self.source, self.is_finite = source, True

    @override
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        self.source.before_backward(loss)

    @override
    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if getattr(trainer.precision_plugin, "scaler", None) is None:  # a scaled gradient may overflow by design
            gradients = [stored_values(each.grad) for each in pl_module.parameters() if each.grad is not None]
            self.is_finite &= all(norm.isfinite() for norm in tensor_norms(gradients))


def try_both_weights(
    trainer: Trainer, ranks: RankGroup, point: RollbackPoint, settings: Settings, batch: Any, batch_idx: int
) -> tuple[float, float] | None:
    """Return the batch's loss under the point's weights and under the present weights, and leave no trace.

    A loss whose gradient is not finite counts as NaN. The result is None if the step raises.
    """
    with ExitStack() as stack:
        stack.enter_context(pause_training_time(trainer))
        try:
            folder = choose_folder(trainer, settings.checkpoint_dir)
            sandbox = stack.enter_context(open_sandbox(trainer, batch, folder))
        except OSError:  # the disk is full
            sandbox = stack.enter_context(open_sandbox(trainer, batch, None))
        losses = []
        for is_old in (True, False):
            listener = _LossListener(LossSource(trainer, settings.monitor))
            sandbox.rewind(listener)  # so that both sets of weights get the same random numbers
            if is_old:
                point.state.restore()
            try:
                loss = listener.source.batch_loss(train_on_batch(trainer, copy_batch(batch), batch_idx, None))
            except Exception:
                sandbox.note_interruption()
                if trainer.world_size > 1:  # the other ranks may be waiting in a collective of the step
                    raise
                return None
            losses.append(float(loss) if loss is not None and listener.is_finite else math.nan)
    old, present = np.mean(ranks.all_gather(losses), axis=0).tolist()
    return old, present
