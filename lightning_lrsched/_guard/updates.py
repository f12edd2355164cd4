"""Filtering and measuring each update. The measurements stay on the device until the guard reads them."""

import math
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from lightning_lrsched._guard.buffers import Buffers
from lightning_lrsched._guard.history import COLUMNS, Values
from lightning_lrsched._guard.losses import LossSource
from lightning_lrsched._guard.record import Record
from lightning_lrsched._guard.samples import WeightSampler
from lightning_lrsched._guard.settings import Settings
from lightning_lrsched._guard.spikes import Gradient, SpikeFilter
from lightning_lrsched._lightning.detours import runs_step_hooks
from lightning_lrsched._lightning.engines import engine_of
from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched._lightning.learnt import modules_of, optimizer_snapshot, store_for
from lightning_lrsched._lightning.run_length import batch_tracker, step_tracker
from lightning_lrsched._lightning.weights import read_if_on_cpu, weights_of
from lightning_lrsched._restore.patches import Patches
from lightning_lrsched._restore.storage import MemoryStore


class Update(NamedTuple):
    """The measurements of one update.

    Attributes:
        batches: The number of batches that the run had finished after the update.
        step: The Trainer's `global_step` before the update.
        losses: The loss of each batch in the update.
        change: The norm of the change of the sampled weights.
        weight_norm: The norm of the sampled weights before the update.
        is_edit: Whether other code changed the weights on purpose since the last update.
    """

    batches: int
    step: int
    rate: float
    gradient_norm: float
    change: float
    weight_norm: float
    is_spike: bool
    is_edit: bool
    losses: list[float]


def merged(ranks: Sequence[list[Update]]) -> list[Update]:
    """Join the ranks' measurements of each update."""
    by_batches: dict[int, list[Update]] = {}
    for update in sorted((update for updates in ranks for update in updates), key=lambda update: update.batches):
        by_batches.setdefault(update.batches, []).append(update)
    return [
        parts[0]._replace(
            change=math.hypot(*(part.change for part in parts)),
            weight_norm=math.hypot(*(part.weight_norm for part in parts)),
            is_spike=any(part.is_spike for part in parts),
            is_edit=any(part.is_edit for part in parts),
            losses=[loss for part in parts for loss in part.losses],
        )
        for parts in by_batches.values()
    ]


def history_rows(updates: Sequence[Update]) -> Values:
    """Return the updates that have a loss as rows of a `History`."""
    rows = [
        (
            each.batches,
            sum(each.losses) / len(each.losses),
            each.rate,
            each.gradient_norm,
            each.change,
            each.weight_norm,
        )
        for each in updates
        if each.losses
    ]
    return np.reshape(np.array(rows, float), (-1, COLUMNS))


class UpdateMonitor:
    """Runs the spike filter before each optimizer step, and collects an `Update` for each update.

    Args:
        is_on: Tells whether the guard is active, which it is not inside a range test.

    Attributes:
        rate: The learning rate of the update under way.
        has_rival_losses: Whether several optimizers have shown that they have losses of their own, as in a GAN.
        has_seen_an_edit: Whether the last update is known, without waiting for a device, to follow an edit.
    """

    def __init__(self, trainer: Trainer, settings: Settings, record: Record, is_on: Callable[[], bool]) -> None:
        self._trainer, self._settings, self._engine, self._is_on = trainer, settings, engine_of(trainer), is_on
        self.source, self.buffers = LossSource(trainer, settings.monitor), Buffers()
        self.spikes = SpikeFilter(trainer, settings.spike_threshold, record.norm_levels)
        self.rate: float | Tensor = 0.0
        self.has_rival_losses = self.has_seen_an_edit = False
        self._device, self._hooks = trainer.strategy.root_device, Patches()
        self._sampler = WeightSampler([], self._device)
        self._batches, self._steps = batch_tracker(trainer), step_tracker(trainer)
        self._step, self._is_automatic = self._steps.completed, trainer.lightning_module.automatic_optimization
        self._unread: list[tuple[int, int, float | Tensor, Tensor]] = []
        self._losses: list[Tensor] = []
        self._gradients: list[Gradient] = []
        self._announced: Optimizer | None = None
        self._skipped_step = Patches()
        self._stepped: set[int] = set()
        self._backwards = 0

    def meet_the_model(self) -> None:
        """Start to follow the present weights, buffers and optimizers."""
        self._hooks.close()
        for optimizer in filter(runs_step_hooks, self._engine.optimizers):
            self._hooks.enter_context(optimizer.register_step_pre_hook(self._before_any_step))
            self._hooks.enter_context(optimizer.register_step_post_hook(self._after_step))
        self._engine.show_shards()
        modules = modules_of(self._trainer)
        self._sampler = WeightSampler(
            weights_of(self._trainer, [*self._trainer.lightning_module.modules()]), self._device
        )
        self.buffers.classify(modules)

    def before_update(self) -> None:
        """Call before the first batch of an update."""
        if self._settings.spike_threshold is not None:
            self.buffers.before_update()

    def before_backward(self, loss: Tensor) -> None:
        """Call from `on_before_backward`."""
        self._backwards += 1
        self.source.note_backward(loss)

    def before_step(self, optimizer: Optimizer) -> None:
        """Call from `on_before_optimizer_step`."""
        self._sampler.before_step()
        if not self._engine.steps_the_optimizer:
            self._announced = optimizer
            self._check(optimizer)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_any_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Check a step that Lightning does not announce: DeepSpeed's, or that of an unwrapped optimizer."""
        has_a_closure = any(map(callable, (*args[1:], kwargs.get("closure"))))  # which has yet to compute the gradient
        if self._is_on() and not has_a_closure and optimizer is not self._announced:
            if not self._engine.steps_the_optimizer:
                self._sampler.before_step()
            self._check(optimizer)

    def _check(self, optimizer: Optimizer) -> None:
        self._stepped.add(id(optimizer))
        if isinstance(optimizer, LBFGS) or optimizer not in (optimizers := self._engine.optimizers):
            return  # a line search needs the true gradient of its loss
        # DeepSpeed steps one part of the weights at a time, and each part has a level of its own.
        part = len(self._gradients) if self._engine.steps_the_optimizer else 0
        gradient = self.spikes.check(optimizer, f"{optimizers.index(optimizer)}.{part}")
        self._gradients.append(gradient)
        if read_if_on_cpu(gradient.is_spike) and read_if_on_cpu(~gradient.norm.isfinite()):
            self._skip_the_step(optimizer)

    def _skip_the_step(self, optimizer: Optimizer) -> None:
        """Undo the coming step once it is made, since momentum moves the weights even when the gradient is zero."""
        if not runs_step_hooks(optimizer):
            return
        try:
            store = store_for(self._trainer, self._settings.checkpoint_dir)
            self._skipped_step.callback(store.close)
            snapshot = optimizer_snapshot(self._trainer, optimizer, store)
        except OSError:  # the disk is full, and the other ranks undo their steps all the same
            snapshot = optimizer_snapshot(self._trainer, optimizer, MemoryStore())
        self._skipped_step.callback(snapshot.restore)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_step(self, *_: Any) -> None:
        self._skipped_step.close()
        self._announced = None
        if self._is_on() and not self._engine.steps_the_optimizer:  # DeepSpeed has yet to copy the new weights
            self._sampler.after_step()

    def after_batch(self, outputs: Any, step: int) -> bool:
        """Return whether the batch has ended an update, which began at this `global_step`."""
        if (loss := self.source.take(outputs)) is not None:
            self._losses.append(loss.detach().reshape(()).to(self._device))
        if self._stepped and not self._is_automatic and (count := len(self._engine.optimizers)) > 1:
            self.has_rival_losses |= self._backwards > 1 or len(self._stepped) < count
        self._stepped, self._backwards, self._announced = set(), 0, None
        # By hand, a module may step past Lightning's wrapper, which then counts nothing.
        if self._steps.completed == self._step and (self._is_automatic or self._step):
            return False
        self._step = self._steps.completed
        change, weight_norm, is_edit = self._sampler.end_update()
        norm, is_spike = self._gradients[0] if self._gradients else self._unseen_gradient(change)
        for gradient in self._gradients[1:]:
            norm, is_spike = norm.hypot(gradient.norm), is_spike | gradient.is_spike
        spoils_buffers = is_spike
        # A batch norm hides huge inputs from the gradient, and keeps them in its statistics.
        if (variance_change := self.buffers.variance_change()) is not None:
            factor = self.spikes.factor_for(variance_change.to(self._device), "running_var")
            spoils_buffers, is_spike = is_spike | (factor != 1), is_spike | ((factor != 1) & norm.isfinite())
        self.buffers.after_update(spoils_buffers, ~norm.isfinite())
        values = torch.stack([norm, change, weight_norm, is_spike, is_edit, *self._losses])
        self._unread.append((self._batches.processed, step, self.rate, values))
        self._losses, self._gradients, self.has_seen_an_edit = [], [], bool(read_if_on_cpu(is_edit))
        return True

    def _unseen_gradient(self, like: Tensor) -> Gradient:
        """Stand in for the gradient of a step that no hook saw, as when DeepSpeed has skipped a NaN batch itself."""
        norm = sum((0 * loss for loss in self._losses), torch.zeros_like(like))
        counts = self._engine.steps_the_optimizer and not self._engine.has_scaler and self._settings.spike_threshold
        return Gradient(norm, norm.isnan() & bool(counts))

    def unread(self) -> list[Update]:
        """Return this rank's updates since the last `take`. This waits for the device."""
        values = iter(torch.cat([each for *_, each in self._unread]).tolist() if self._unread else ())
        updates = []
        for batches, step, rate, tensor in self._unread:
            norm, change, weight_norm, is_spike, is_edit, *losses = islice(values, len(tensor))
            updates.append(
                Update(batches, step, float(rate), norm, change, weight_norm, is_spike > 0, is_edit > 0, losses)
            )
        return updates

    def take(self) -> list[Update]:
        """Return the unread updates, and forget them."""
        updates, self._unread = self.unread(), []
        self.buffers.classify(modules_of(self._trainer))
        return updates

    def after_a_restore(self) -> None:
        """Forget the unfinished update, and start from the restored weights."""
        self._losses, self._gradients = [], []
        self._sampler.restart()
        self.before_update()

    def close(self) -> None:
        """Remove the optimizers' hooks."""
        self._hooks.close()
        self._skipped_step.close()
