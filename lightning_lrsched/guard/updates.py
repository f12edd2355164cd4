"""Filter and measure each update. The measurements stay on the device until the guard reads them."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from lightning_lrsched._lightning.counters import runs_step_hooks
from lightning_lrsched._lightning.imports import Trainer
from lightning_lrsched._lightning.run_length import batch_tracker
from lightning_lrsched._lightning.trainer import adapter_for, names_logged_in_training
from lightning_lrsched._lightning.weights import get_weights
from lightning_lrsched._patches import Patches
from lightning_lrsched._sandbox.training_state import choose_store, get_modules, optimizer_snapshot
from lightning_lrsched._snapshot.storage import MemoryStore
from lightning_lrsched.guard.detector import COLUMNS, Values
from lightning_lrsched.guard.spikes import BufferFilter, Gradient, SpikeFilter, read_if_on_cpu
from lightning_lrsched.guard.state import GuardState, Settings
from lightning_lrsched.guard.weights import WeightSampler


class Update(NamedTuple):
    """Holds the measurements of one update.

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
    lr: float
    gradient_norm: float
    change: float
    weight_norm: float
    is_spike: bool
    is_edit: bool
    losses: list[float]


def merge_ranks(ranks: Sequence[list[Update]]) -> list[Update]:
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
    rows = []
    for each in updates:
        if each.losses:
            loss = sum(each.losses) / len(each.losses)
            rows.append((each.batches, loss, each.lr, each.gradient_norm, each.change, each.weight_norm))
    return np.reshape(np.array(rows, float), (-1, COLUMNS))


class UpdateRecorder:
    """Runs the spike filter before each optimizer step, and collects an `Update` for each update.

    Args:
        is_active: Returns False inside a sandbox, where the optimizers' step hooks still run.

    Attributes:
        lr: The learning rate of the update under way.
        has_separate_losses: Whether several optimizers have shown that they have losses of their own, as in a GAN.
        has_seen_edit: Whether the last update followed an edit. Off the CPU this stays False, to avoid waiting.
    """

    def __init__(self, trainer: Trainer, settings: Settings, state: GuardState, is_active: Callable[[], bool]) -> None:
        self._trainer, self._settings, self._is_active = trainer, settings, is_active
        self._adapter, self._device, self._hooks = adapter_for(trainer), trainer.strategy.root_device, Patches()
        self.loss_source, self.buffers = LossSource(trainer, settings.monitor), BufferFilter(self._device)
        self.spikes = SpikeFilter(trainer, settings.spike_threshold, state.norm_levels)
        self.lr: float | Tensor = 0.0
        self.has_separate_losses = self.has_seen_edit = False
        self._sampler = WeightSampler([], self._device)
        self._batches, self._steps = batch_tracker(trainer), self._adapter.step_tracker()
        self._steps_seen, self._global_step = self._steps.completed, trainer.global_step
        self._is_automatic = trainer.lightning_module.automatic_optimization
        self._unread: list[tuple[int, int, float | Tensor, Tensor]] = []
        self._losses: list[Tensor] = []
        self._gradients: list[Gradient] = []
        self._announced: Optimizer | None = None
        self._undo_step = Patches()
        self._stepped_ids: set[int] = set()
        self._backward_count = 0

    def attach_to_model(self) -> None:
        """Start to follow the present weights, buffers and optimizers."""
        self._hooks.close()
        for optimizer in filter(runs_step_hooks, self._adapter.optimizers):
            self._hooks.enter_context(optimizer.register_step_pre_hook(self._before_unannounced_step))
            self._hooks.enter_context(optimizer.register_step_post_hook(self._after_step))
        self._adapter.expose_shards()
        modules = list(self._trainer.lightning_module.modules())
        self._sampler = WeightSampler(get_weights(self._trainer, modules), self._device)
        self.buffers.classify(get_modules(self._trainer))

    def before_update(self) -> None:
        self._global_step = self._trainer.global_step
        if self._settings.spike_threshold is not None:
            self.buffers.before_update()

    def before_backward(self, loss: Tensor) -> None:
        self._backward_count += 1
        self.loss_source.before_backward(loss)

    def before_step(self, optimizer: Optimizer) -> None:
        self._sampler.before_step()
        if not self._adapter.steps_optimizer:
            self._announced = optimizer
            self._filter_gradient(optimizer)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_unannounced_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Filter a step without an `on_before_optimizer_step`: DeepSpeed's, or that of an unwrapped optimizer."""
        has_closure = any(map(callable, (*args[1:], kwargs.get("closure"))))  # then there is no gradient yet
        if self._is_active() and not has_closure and optimizer is not self._announced:
            if not self._adapter.steps_optimizer:
                self._sampler.before_step()
            self._filter_gradient(optimizer)

    def _filter_gradient(self, optimizer: Optimizer) -> None:
        self._stepped_ids.add(id(optimizer))
        if isinstance(optimizer, LBFGS) or optimizer not in (optimizers := self._adapter.optimizers):
            return  # a line search needs the true gradient of its loss
        # DeepSpeed steps one part of the weights at a time, and each part has a level of its own.
        part = len(self._gradients) if self._adapter.steps_optimizer else 0
        gradient = self.spikes.check(optimizer, f"{optimizers.index(optimizer)}.{part}")
        self._gradients.append(gradient)
        if read_if_on_cpu(gradient.is_spike) and read_if_on_cpu(~gradient.norm.isfinite()):
            self._undo_coming_step(optimizer)

    def _undo_coming_step(self, optimizer: Optimizer) -> None:
        """Arrange to undo the coming step, since momentum moves the weights even when the gradient is zero."""
        if not runs_step_hooks(optimizer):
            return
        try:
            store = choose_store(self._trainer, self._settings.checkpoint_dir)
            self._undo_step.callback(store.close)
            snapshot = optimizer_snapshot(self._trainer, optimizer, store)
        except OSError:  # the disk is full, but this rank has to undo its step like the other ranks
            snapshot = optimizer_snapshot(self._trainer, optimizer, MemoryStore())
        self._undo_step.callback(snapshot.restore)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_step(self, *_: Any) -> None:
        self._undo_step.close()
        self._announced = None
        if self._is_active() and not self._adapter.steps_optimizer:  # DeepSpeed has yet to copy the new weights
            self._sampler.after_step()

    def after_batch(self, outputs: Any) -> bool:
        """Record the batch's loss, and return whether the batch has ended an update."""
        if (loss := self.loss_source.batch_loss(outputs)) is not None:
            self._losses.append(loss.detach().reshape(()).to(self._device))
        if self._stepped_ids and not self._is_automatic and (count := len(self._adapter.optimizers)) > 1:
            self.has_separate_losses |= self._backward_count > 1 or len(self._stepped_ids) < count
        self._stepped_ids, self._backward_count, self._announced = set(), 0, None
        # Under manual optimization, a module may step an unwrapped optimizer. Lightning then counts no step at all.
        if self._steps.completed == self._steps_seen and (self._is_automatic or self._steps_seen):
            return False
        self._steps_seen = self._steps.completed
        self._end_update()
        return True

    def _end_update(self) -> None:
        change, weight_norm, is_edit = self._sampler.end_update()
        norm, is_spike = self._gradients[0] if self._gradients else self._unseen_gradient(change)
        for gradient in self._gradients[1:]:
            norm, is_spike = norm.hypot(gradient.norm), is_spike | gradient.is_spike
        reverts_buffers = is_spike
        # A batch norm hides huge inputs from the gradient, and keeps them in its statistics.
        if (variance_change := self.buffers.variance_change()) is not None:
            factor = self.spikes.factor_for(variance_change.to(self._device), "running_var")
            reverts_buffers, is_spike = is_spike | (factor != 1), is_spike | ((factor != 1) & norm.isfinite())
        self.buffers.after_update(reverts_buffers, ~norm.isfinite())
        values = torch.stack([norm, change, weight_norm, is_spike, is_edit, *self._losses])
        self._unread.append((self._batches.processed, self._global_step, self.lr, values))
        self._losses, self._gradients, self.has_seen_edit = [], [], bool(read_if_on_cpu(is_edit))

    def _unseen_gradient(self, like: Tensor) -> Gradient:
        """Stand in for the gradient of a step that no hook saw, as when DeepSpeed has skipped a NaN batch itself."""
        norm = sum((0 * loss for loss in self._losses), torch.zeros_like(like))
        may_be_spike = self._adapter.steps_optimizer and not self._adapter.has_scaler and self._settings.spike_threshold
        return Gradient(norm, norm.isnan() & bool(may_be_spike))

    def peek_updates(self) -> list[Update]:
        """Return this rank's unread updates. This waits for the device."""
        values = iter(torch.cat([each for *_, each in self._unread]).tolist() if self._unread else ())
        updates = []
        for batches, step, lr, tensor in self._unread:
            norm, change, weight_norm, is_spike, is_edit, *losses = islice(values, len(tensor))
            update = Update(batches, step, float(lr), norm, change, weight_norm, is_spike > 0, is_edit > 0, losses)
            updates.append(update)
        return updates

    def pop_updates(self) -> list[Update]:
        """Return the unread updates, and forget them."""
        updates, self._unread = self.peek_updates(), []
        self.buffers.classify(get_modules(self._trainer))
        return updates

    def after_restore(self) -> None:
        """Forget the unfinished update, and start from the restored weights."""
        self._losses, self._gradients = [], []
        self._sampler.restart()
        self.before_update()

    def close(self) -> None:
        self._hooks.close()
        self._undo_step.close()


class LossSource:
    """Finds a batch's loss: the monitored value, or else the step's result, or else what it called backward on."""

    def __init__(self, trainer: Trainer, monitor: str | None) -> None:
        self._trainer, self._monitor = trainer, monitor
        self._is_automatic = trainer.lightning_module.automatic_optimization
        self._last_logged = None if monitor is None else _latest_logged(trainer, monitor)
        self._backward_losses: list[Tensor] = []

    def before_backward(self, loss: Tensor) -> None:
        """Record the loss of a manual backward pass, which a gradient scaler may have scaled."""
        if not self._is_automatic and self._monitor is None:
            loss, scaler = loss.detach().float().mean(), getattr(self._trainer.precision_plugin, "scaler", None)
            self._backward_losses.append(loss if scaler is None else loss / scaler.scale(torch.ones_like(loss)))

    def batch_loss(self, outputs: Any) -> Tensor | None:
        """Return the loss of the batch that has just ended, if it has one."""
        if self._monitor is not None:
            last, self._last_logged = self._last_logged, _latest_logged(self._trainer, self._monitor)
            return None if self._last_logged is last else self._last_logged
        loss: Tensor | None = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if self._is_automatic:  # Lightning has divided the loss by the number of accumulated batches
            count = self._trainer.accumulate_grad_batches
            return loss if loss is None or count == 1 else loss * count
        backward_losses, self._backward_losses = self._backward_losses, []
        if isinstance(loss, Tensor):
            return loss.detach().float().mean()
        return torch.stack(backward_losses).sum() if backward_losses else None

    def check_monitor(self) -> None:
        """Raise if `training_step` has never logged the monitored value."""
        if self._monitor is not None and _latest_logged(self._trainer, self._monitor) is None:
            raise ValueError(
                f"The guard's `monitor={self._monitor!r}` is not logged by step in `training_step`, which logs"
                f" {names_logged_in_training(self._trainer)}. Name one of those, logged with `on_step=True`. A"
                " validation metric comes too seldom."
            )


def _latest_logged(trainer: Trainer, key: str) -> Tensor | None:
    """Return the value that training last logged by step under `key`. Each call of `log` makes a new object."""
    for metric in trainer.fit_loop.epoch_loop._results.values():
        if key in (metric.meta.name, f"{metric.meta.name}_step") and metric.meta.on_step:
            return metric._forward_cache if isinstance(metric._forward_cache, Tensor) else None
    return None
