"""Train from the snapshot at given rates, and return the losses. The sweep and the trials both build on this."""

import math
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_lrsched._lightning.counters import UpdateCounter, count_updates
from lightning_lrsched._lightning.distributed import PeerError, RankGroup, Status
from lightning_lrsched._lightning.imports import LightningModule, PortableCallback, Trainer, from_package_of
from lightning_lrsched._lightning.run_length import batches_per_epoch
from lightning_lrsched._lightning.trainer import names_logged_in_training, takes_dataloader_iter
from lightning_lrsched._lightning.usage import batch_size
from lightning_lrsched._lightning.weights import TotalNorm, dense_float_values, norms_by_key
from lightning_lrsched._optim.base_lr import base_lrs
from lightning_lrsched._optim.groups import LR, MOMENTUM, has_lr, unshare_lr_tensors
from lightning_lrsched._sandbox.sandbox import Sandbox, train_on_batch
from lightning_lrsched.range_test.budget import Budget, BudgetSpent
from lightning_lrsched.range_test.curve import DivergenceDetector
from lightning_lrsched.range_test.feedback import FeedbackDetector
from lightning_lrsched.range_test.other_callbacks import find_kept_callbacks
from lightning_lrsched.range_test.settings import Settings
from lightning_lrsched.range_test.validation import Validation, set_optimizer_mode

# The test gives up after this many accumulation windows, or batches of manual optimization, without an update.
_MAX_IDLE_WINDOWS, _MAX_IDLE_MANUAL_BATCHES = 100, 1024
_UPDATES_TO_FIND_A_MONITOR = 20  # a module may log its value only now and then


class Criterion(NamedTuple):
    """Names the value by which rates are compared.

    Attributes:
        monitor: The logged name, or None for the step's loss.
        sign: -1 for a score, so that lower is always better.
        val_batches: The batches on which the value is measured, or 0 if it comes from training.
    """

    monitor: str | None = None
    sign: int = 1
    val_batches: int = 0


class PointSpec(NamedTuple):
    """Lists the updates of one point on a curve, each as (rate, momentum or None). A validation may follow them."""

    updates: Sequence[tuple[float, float | None]]
    validates: bool = False


@dataclass
class RunOutcome:
    """Holds a loss for each point that was reached. If the module's error ended the run, the last loss is NaN."""

    losses: list[float] = field(default_factory=list)
    diverged: bool = False
    is_cut_short: bool = False
    error: str | None = None


class _BatchIterator(Iterator[tuple[Any, int, int]]):
    """Stands in for the iterator that a `training_step(self, dataloader_iter)` receives."""

    done = False

    def __init__(self, batches: Iterator[Any], length: int | None) -> None:
        self._batches, self.length = batches, length
        self.fetched, self.batch = 0, None

    def __next__(self) -> tuple[Any, int, int]:
        self.batch = next(self._batches)
        index = self.fetched % self.length if self.length else self.fetched
        self.fetched += 1
        return self.batch, index, 0


class Runner(PortableCallback):
    """Makes updates through the user's own `training_step`, with the Trainer's precision, clipping and strategy.

    During the test it is the only callback that gets all its hooks.

    Args:
        peaks: Each tested optimizer, with the peak rate that the run would give each of its groups.
    """

    counter: UpdateCounter

    def __init__(
        self,
        sandbox: Sandbox,
        ranks: RankGroup,
        budget: Budget,
        settings: Settings,
        peaks: Mapping[Optimizer, list[float]],
    ) -> None:
        self.sandbox, self.ranks, self.budget, self.settings = sandbox, ranks, budget, settings
        self.trainer = trainer = sandbox.trainer
        self.tested = list(peaks)
        self._adapter, self._step_tracker = sandbox.adapter, sandbox.adapter.step_tracker()
        self._total_norm = TotalNorm(trainer.strategy.root_device)
        self._total_norm.exclude_nonfinite(self._weight_norms())
        self.validation = Validation(sandbox, ranks, budget, settings)
        others = [other for other in self._adapter.optimizers if other not in peaks]
        self._untested = [(other, base_lrs(other)) for other in others if has_lr(other)]
        self.has_other_optimizers = bool(others)
        self.feedback = FeedbackDetector(trainer.lightning_module)
        self.configured_lr = top = max(map(max, peaks.values()))
        self._ratios = {optimizer: [lr / top if top else 1.0 for lr in each] for optimizer, each in peaks.items()}
        self._kept_callbacks = find_kept_callbacks(trainer, settings.callback_entries)
        self._lr = 0.0
        self._momentum: float | None = None
        self._has_seen_a_loss = self._is_spent = self._has_nonfinite_weights = False
        # Batch indices stay within an epoch, as the module expects, but skip a short last window.
        epoch = batches_per_epoch(trainer)
        self._batches_per_update = window = trainer.accumulate_grad_batches
        self._epoch_length = None if epoch is None else (epoch - epoch % window or epoch)
        # A module that accumulates by hand may take a whole epoch for one update.
        is_manual = not trainer.lightning_module.automatic_optimization
        self._max_idle_batches = max(epoch or 0, _MAX_IDLE_MANUAL_BATCHES) if is_manual else _MAX_IDLE_WINDOWS * window

    @override
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor) -> None:
        self.ranks.any()
        self.counter.on_before_backward()
        self.feedback.before_backward()

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self._write_lrs()  # again, in case the step has written its own
        self.counter.on_before_optimizer_step(optimizer)
        self.feedback.before_optimizer_step(optimizer)

    @override
    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, *args: Any, **kwargs: Any
    ) -> None:
        self.validation.before_batch(batch)

    @override
    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *args: Any, **kwargs: Any
    ) -> None:
        self.validation.after_batch(outputs, batch)

    def _write_lrs(self) -> None:
        """Give the tested groups the point's rate, at their ratios, and other optimizers their configured rates."""
        for optimizer, ratios in self._ratios.items():
            LR.write(optimizer, [self._lr * ratio for ratio in ratios])
            if self._momentum is not None:
                MOMENTUM.write(optimizer, repeat(self._momentum))
        for other, bases in self._untested:
            LR.write(other, bases)

    def tested_weights(self) -> list[torch.Tensor]:
        return [weight for optimizer in self.tested for weight in self._adapter.trained_tensors(optimizer)]

    def _weight_norms(self) -> dict[int, Tensor]:
        shards = self._adapter.shards(each for each in self.trainer.lightning_module.parameters() if each.requires_grad)
        return norms_by_key(dense_float_values((id(shard), shard) for shard in shards))

    def _weights_are_finite(self) -> Tensor:
        return self._total_norm.of(self._weight_norms()).isfinite()

    def updates_left(self) -> float:
        """Return the updates that the budget has left, on the rank with the fewest."""
        if self.budget.limit == math.inf:
            return math.inf
        return float(min(self.ranks.all_gather(self.budget.updates_left())))

    def name_of(self, criterion: Criterion) -> str:
        """Return the criterion's name for the reports."""
        return self.validation.name if criterion.val_batches else criterion.monitor or "training loss"

    def rewind(self) -> None:
        """Go back to the snapshot."""
        self.sandbox.rewind(self, self._kept_callbacks)
        set_optimizer_mode(self.trainer, "train")
        self.validation.reset_loop()

    def run(
        self,
        points: Iterable[PointSpec],
        criterion: Criterion,
        divergence: DivergenceDetector,
        on_point: Callable[[float, float], None],
    ) -> RunOutcome:
        """Train through `points` until they end, the loss diverges, or the budget is spent."""
        outcome = RunOutcome()
        self.rewind()
        self.feedback.watch(self.sandbox.patches)
        for optimizer, ratios in self._ratios.items():
            if len(set(ratios)) > 1:
                unshare_lr_tensors(optimizer)
        self._batch_idx = self._adapter.batches_in_open_window
        self._has_nonfinite_weights = False
        self._is_spent = self.ranks.any(not self.budget.has_room())
        self.counter = count_updates(self.trainer, self.tested)
        with closing(self.counter), closing(self.sandbox.source.batches()) as batches:
            iterator = _BatchIterator(batches, self._epoch_length)
            for point in points:
                try:
                    loss = self._train_point(iterator, point, criterion) if point.updates else 0.0
                    if point.validates and self._has_nonfinite_weights:
                        loss = math.nan
                    elif point.validates and math.isfinite(loss):
                        loss = criterion.sign * self.validation.measure(criterion.val_batches)
                        self._is_spent = self.ranks.any(not self.budget.has_room())
                except BudgetSpent:
                    self.sandbox.note_interruption()
                    outcome.is_cut_short = True
                    break
                except BaseException as error:
                    self.sandbox.note_interruption()
                    outcome.error = self._as_divergence(error, divergence)
                    loss = math.nan
                outcome.losses.append(loss)
                on_point(self._lr, loss)
                if divergence.add(loss):
                    outcome.diverged = True
                    break
        return outcome

    def _train_point(self, iterator: _BatchIterator, point: PointSpec, criterion: Criterion) -> float:
        """Return the mean loss over the batches of the point's updates."""
        first, has_scaler = self.counter.count, self._adapter.has_scaler
        goal = first + len(point.updates)
        losses: list[float] = []
        unread: list[torch.Tensor] = []  # losses that are still on the device
        batch_sizes: list[int] = []
        patience = _UPDATES_TO_FIND_A_MONITOR if criterion.monitor else 0
        for _ in range(self._max_idle_batches * len(point.updates)):
            if self._is_spent:
                raise BudgetSpent
            made, attempts = self.counter.count, self._step_tracker.completed
            self._lr, self._momentum = point.updates[min(made, goal - 1) - first]
            if self._has_nonfinite_weights:  # on a device, NaN can trip an assert that ends the process
                return math.nan
            loss, size = self._train_on_next_batch(iterator, criterion)
            self.budget.on_train_batch_end(self.counter.on_batch_end() - made)
            if loss is not None:
                unread.append(loss)
                batch_sizes.append(size)
                self._has_seen_a_loss = True
            elif not self._has_seen_a_loss and self.counter.count >= goal + patience:
                break
            has_stepped = self.counter.count > made or self._step_tracker.completed > attempts
            is_done = bool(batch_sizes) and self.counter.count >= goal
            are_finite = True
            if has_stepped or is_done:
                *read, are_finite = _read_from_device(unread, self._weights_are_finite())
                losses, unread = losses + read, []
            self._vote(are_finite)
            if is_done:
                return self.ranks.mean(losses, batch_sizes)
            may_have_skipped = has_scaler or self._adapter.update_count is not None
            if losses and has_stepped and self.counter.count == made and may_have_skipped:
                # A scaler skips every update once the loss is not finite. DeepSpeed also skips one without a scaler.
                if not math.isfinite(mean := self.ranks.mean(losses, batch_sizes)):
                    return mean
                if not has_scaler or self._adapter.scaler_is_at_minimum:
                    return math.inf
        if losses and has_scaler:
            return math.inf
        raise ValueError(self._explain_missing_loss(criterion, has_updated=self.counter.count >= goal))

    def _vote(self, are_finite: bool) -> None:
        """Agree with the other ranks on whether the budget is spent or the weights are no longer finite."""
        status = Status.FINE if self.budget.has_room() else Status.WANTS_TO_STOP
        worst = self.ranks.vote(status if are_finite else Status.HAS_BROKEN_WEIGHTS)
        self._is_spent = worst is Status.WANTS_TO_STOP
        self._has_nonfinite_weights = worst is Status.HAS_BROKEN_WEIGHTS

    def _train_on_next_batch(self, iterator: _BatchIterator, criterion: Criterion) -> tuple[torch.Tensor | None, int]:
        """Return the batch's loss, or None if the step gave no loss, and the batch's size."""
        trainer = self.trainer
        if trainer.received_sigterm:
            raise from_package_of(trainer, "utilities.exceptions.SIGTERMException")
        index = self._batch_idx % self._epoch_length if self._epoch_length else self._batch_idx
        self._batch_idx += 1
        self._write_lrs()
        if takes_dataloader_iter(trainer):
            with self.feedback.phase("step"):
                outputs = train_on_batch(trainer, iterator.batch, index, iterator)
            size = batch_size(iterator.batch)
            self.budget.on_train_batch_start(iterator.batch)
        else:
            with self.feedback.phase("fetch"):
                batch = next(iterator)[0]
            batch = _to_device(trainer, batch)
            size = batch_size(batch)
            self.budget.on_train_batch_start(batch)
            with self.feedback.phase("step"):
                outputs = train_on_batch(trainer, batch, index, None)
        if criterion.monitor is not None and not criterion.val_batches:
            loss = _take_logged(trainer, criterion.monitor)
            loss = None if loss is None else criterion.sign * loss
        elif (loss := outputs.get("loss")) is not None and trainer.lightning_module.automatic_optimization:
            loss = loss * self._batches_per_update  # Lightning has divided the loss by this
        elif loss is None and criterion.val_batches:  # validation judges the point, so the step needs no loss
            loss = torch.zeros((), device=trainer.strategy.root_device)
        return None if loss is None else loss.detach().mean(), size

    def _explain_missing_loss(self, criterion: Criterion, has_updated: bool) -> str:
        logged = names_logged_in_training(self.trainer)
        if not has_updated:
            return (
                f"Optimizer {self.settings.optimizer_idx} made no update in {self._max_idle_batches} batches, so its"
                " rate cannot be tested now. If it joins later, name that epoch with `at_epochs=`."
            )
        if criterion.monitor is not None:
            cure = "For a validation metric, add `loss_source='validation'`, or a `budget` with `method='auto'`."
            cure = f"Nor can validation give it: {self.validation.problem}." if self.validation.problem else cure
            return f"`monitor={criterion.monitor!r}` is not logged in `training_step`, which logs {logged}. {cure}"
        return (
            "`training_step` made an update but returned no loss. Return the loss, or name a logged one, as in"
            f" `monitor={(logged or ['loss'])[0]!r}`. The logged metrics are {logged}."
        )

    def _as_divergence(self, error: BaseException, divergence: DivergenceDetector) -> str:
        """Return the text of an error that too high a rate has caused. Raise any other error again, on every rank."""
        if isinstance(error, PeerError):
            status, text = error.status, None
        else:
            status = self.ranks.report_error(
                Status.DIVERGED if self._is_divergence(error, divergence) else Status.FAILED, error
            )
            text = f"{type(error).__name__}: {error}"
        if status is not Status.DIVERGED:
            if isinstance(error, StopIteration):  # Lightning would take it for the end of the epoch
                raise RuntimeError("The module raised `StopIteration` during the range test.") from error
            raise error
        return str(self.ranks.first_value(text))

    def _is_divergence(self, error: BaseException, divergence: DivergenceDetector) -> bool:
        if not isinstance(error, Exception) or isinstance(error, (MemoryError, torch.cuda.OutOfMemoryError)):
            return False
        if self.counter.count == 0:
            return False
        # A scale that underflows to 0 trips a range check while the weights are finite and the last loss was good.
        is_range_check = "between 0 and 1" in str(error) or any(
            frame.f_globals.get("__name__", "").startswith("torch.distributions.")
            for frame, _ in traceback.walk_tb(error.__traceback__)
        )
        return divergence.is_exploding or (is_range_check and divergence.has_fallen) or not self._weights_are_finite()


def _read_from_device(losses: list[torch.Tensor], flag: torch.Tensor) -> list[Any]:
    """Read the losses and the flag together. This is the only wait for the device in an update."""
    return torch.stack([*losses, flag.to(losses[0].device) if losses else flag]).tolist()


def _to_device(trainer: Trainer, batch: Any) -> Any:
    """Return the batch as `training_step` receives it."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
    return from_package_of(trainer, "trainer.call")._call_strategy_hook(
        trainer, "batch_to_device", batch, dataloader_idx=0
    )


def _take_logged(trainer: Trainer, key: str) -> torch.Tensor | None:
    """Remove and return the value that this batch has logged under `key`, also if it is logged only by epoch."""
    results = trainer.fit_loop.epoch_loop._results
    for entry, metric in results.items():
        if key in (metric.meta.name, f"{metric.meta.name}_step", f"{metric.meta.name}_epoch"):
            del results[entry]
            is_epoch_only = metric.is_tensor and not metric.meta.on_step
            value = (
                metric.value / getattr(metric, "cumulated_batch_size", 1) if is_epoch_only else metric._forward_cache
            )
            return value if isinstance(value, torch.Tensor) else None
    return None
