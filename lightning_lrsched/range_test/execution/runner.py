"""The one operation behind sweep and trials: from the checkpoint, run these rates, and give me the losses."""

import math
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from typing_extensions import override

from lightning_lrsched._core.rates import MOMENTUM, RATE, Rates
from lightning_lrsched._lightning.flavour import CallbackOfBoth, LightningModule, Trainer, own
from lightning_lrsched._lightning.logged import logged_names, take_logged
from lightning_lrsched._lightning.loops import set_optimizer_mode, takes_iterator, to_device, train_on_batch
from lightning_lrsched._lightning.ranks import PeerError, Ranks, Status
from lightning_lrsched._lightning.run_length import batches_per_epoch
from lightning_lrsched._lightning.updates import Updates, count_updates
from lightning_lrsched._lightning.weights import TrainedWeights
from lightning_lrsched.range_test.budget import BudgetSpent, Meter
from lightning_lrsched.range_test.execution.data import BatchIterator, batch_size
from lightning_lrsched.range_test.execution.feedback import FeedbackDetector
from lightning_lrsched.range_test.execution.sandbox import Sandbox
from lightning_lrsched.range_test.execution.validation import Validation
from lightning_lrsched.range_test.kept_callbacks import taking_part
from lightning_lrsched.range_test.settings import Settings
from lightning_lrsched.range_test.suggest.divergence import DivergenceWatch

_MOST_IDLE_WINDOWS, _MOST_IDLE_BY_HAND = 100, 1024
_UPDATES_TO_FIND_A_MONITOR = 20  # a module may log its value only now and then


class Judge(NamedTuple):
    """The value by which rates are compared.

    Attributes:
        monitor: Its logged name, or None for the step's loss.
        sign: -1 for a score, so that lower is always better.
        val_batches: The batches that it is measured on, or 0 if it comes from training.
    """

    monitor: str | None = None
    sign: int = 1
    val_batches: int = 0


class Point(NamedTuple):
    """Updates that give one loss together, each as (rate, momentum or None). A validation may follow them."""

    updates: Sequence[tuple[float, float | None]]
    validates: bool = False


@dataclass
class Outcome:
    """One loss for each point that was reached. If the module's own error ended the run, the last loss is NaN."""

    losses: list[float] = field(default_factory=list)
    updates: int = 0
    diverged: bool = False
    is_cut_short: bool = False
    error: str | None = None


class _Listener(CallbackOfBoth):
    """The callback through which the test hears its own batches."""

    def __init__(self, runner: "Runner") -> None:
        self.runner = runner

    @override
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor) -> None:
        self.runner.ranks.check()
        self.runner.counter.note_backward()
        self.runner.feedback.before_backward()

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self.runner.write_rates()  # again, in case the step has written its own
        self.runner.counter.note_attempt(optimizer)
        self.runner.feedback.before_optimizer_step(optimizer)

    @override
    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, *args: Any, **kwargs: Any
    ) -> None:
        self.runner.validation.before_batch(batch)

    @override
    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *args: Any, **kwargs: Any
    ) -> None:
        self.runner.validation.after_batch(outputs, batch)


class Runner:
    """Makes updates through the user's own `training_step`, with the Trainer's precision, clipping and strategy."""

    counter: Updates

    def __init__(
        self, sandbox: Sandbox, ranks: Ranks, meter: Meter, settings: Settings, peaks: Mapping[Rates, list[float]]
    ) -> None:
        """`peaks` has the tested optimizers, each with the peak of each of its groups."""
        self.sandbox, self.ranks, self.meter, self.settings = sandbox, ranks, meter, settings
        self.tested, self._optimizers = list(peaks), [rates.optimizer for rates in peaks]
        self.trainer = trainer = sandbox.trainer
        self._engine, self._steps, self._weights = (
            sandbox.engine,
            sandbox.engine.step_tracker(),
            TrainedWeights(trainer),
        )
        self.validation = Validation(sandbox, ranks, meter, settings.monitor, sandbox.rows)
        others = [Rates(other) for other in self._engine.optimizers if other not in self._optimizers]
        self._others = [(other, other.bases()) for other in others if other.exist]
        self.has_rivals = bool(others)
        self.feedback = FeedbackDetector(trainer.lightning_module)
        self.configured_lr = top = max(map(max, peaks.values()))
        self._ratios = {rates: [peak / top if top else 1.0 for peak in each] for rates, each in peaks.items()}
        self._kept_callbacks = taking_part(trainer, settings.callback_entries)
        self._rate = 0.0
        self._momentum: float | None = None
        self._has_seen_a_loss = self._is_spent = self._is_broken = False
        # Batch indices stay within an epoch, as the module expects, but skip a short last window.
        epoch, self._window = batches_per_epoch(trainer), trainer.accumulate_grad_batches
        self._period = None if epoch is None else epoch // self._window * self._window or epoch
        # A module that accumulates by hand may take a whole epoch for one update.
        by_hand = not trainer.lightning_module.automatic_optimization
        self._most_idle = max(epoch or 0, _MOST_IDLE_BY_HAND) if by_hand else _MOST_IDLE_WINDOWS * self._window

    def write_rates(self) -> None:
        """The tested groups get the point's rate, at their ratios. Other optimizers get their configured ones."""
        for rates, ratios in self._ratios.items():
            rates.write(RATE, [self._rate * ratio for ratio in ratios])
            if self._momentum is not None:
                rates.write(MOMENTUM, repeat(self._momentum))
        for other, bases in self._others:
            other.write(RATE, bases)

    def tested_weights(self) -> list[torch.Tensor]:
        """Those that the tested optimizers update on this rank."""
        return [weight for optimizer in self._optimizers for weight in self._engine.trained(optimizer)]

    def left(self) -> float:
        """The updates that the budget has left, on the rank with the fewest."""
        return math.inf if self.meter.limit == math.inf else float(min(self.ranks.each(self.meter.left())))

    def rewind(self) -> None:
        """Go back to the checkpoint."""
        self.sandbox.rewind(_Listener(self), self._kept_callbacks)
        set_optimizer_mode(self.trainer, "train")
        self.validation.start_afresh()

    def run(
        self, points: Iterable[Point], judge: Judge, watch: DivergenceWatch, on_point: Callable[[float, float], None]
    ) -> Outcome:
        """Go through `points` until they end, `watch` calls it divergence, or the budget is spent."""
        outcome = Outcome()
        self.rewind()
        self.feedback.watch(self.sandbox.patches)
        for rates, ratios in self._ratios.items():
            if len(set(ratios)) > 1:
                rates.part_tensors()
        self._index, self._is_broken = self._engine.carried_batches, False
        self._is_spent = self.ranks.check(not self.meter.has_room())
        self.counter = count_updates(self.trainer, self._optimizers)
        with closing(self.counter), closing(self.sandbox.feed.batches()) as batches:
            iterator = BatchIterator(batches, self._period)
            for point in points:
                try:
                    loss = self._train(iterator, point, judge) if point.updates else 0.0
                    if point.validates and self._is_broken:
                        loss = math.nan
                    elif point.validates and math.isfinite(loss):
                        loss = judge.sign * self.validation.measure(judge.val_batches)
                        self._is_spent = self.ranks.check(not self.meter.has_room())
                except BudgetSpent:
                    self.sandbox.note_error()
                    outcome.is_cut_short = True
                    break
                except BaseException as error:
                    self.sandbox.note_error()
                    outcome.error = self._as_divergence(error, watch)
                    loss = math.nan
                outcome.losses.append(loss)
                on_point(self._rate, loss)
                if watch.add(loss):
                    outcome.diverged = True
                    break
        outcome.updates = self.counter.count
        return outcome

    def _train(self, iterator: BatchIterator, point: Point, judge: Judge) -> float:
        """The mean loss over the batches of the point's updates."""
        first, has_scaler = self.counter.count, self._engine.has_scaler
        goal = first + len(point.updates)
        losses: list[float] = []
        unread: list[torch.Tensor] = []
        weights: list[int] = []
        patience = _UPDATES_TO_FIND_A_MONITOR if judge.monitor else 0
        for _ in range(self._most_idle * len(point.updates)):
            if self._is_spent:
                raise BudgetSpent
            made, attempts = self.counter.count, self._steps.completed
            self._rate, self._momentum = point.updates[min(made, goal - 1) - first]
            if self._is_broken:  # on a device, NaN can trip an assert that ends the process
                return math.nan
            loss, weight = self._one_batch(iterator, judge)
            self.meter.note_training(self.counter.end_batch() - made)
            if loss is not None:
                unread.append(loss)
                weights.append(weight)
                self._has_seen_a_loss = True
            elif not self._has_seen_a_loss and self.counter.count >= goal + patience:
                break
            has_stepped = self.counter.count > made or self._steps.completed > attempts
            is_done, are_finite = bool(weights) and self.counter.count >= goal, True
            if has_stepped or is_done:
                *read, are_finite = _read(unread, self._weights.are_finite())
                losses, unread = losses + read, []
            self._vote(are_finite)
            if is_done:
                return self.ranks.mean(losses, weights)
            may_have_skipped = has_scaler or self._engine.updates_made is not None
            if losses and has_stepped and self.counter.count == made and may_have_skipped:
                # A scaler skips every update once the loss is not finite. DeepSpeed also skips one without a scaler.
                if not math.isfinite(mean := self.ranks.mean(losses, weights)):
                    return mean
                if not has_scaler or self._engine.scaler_is_spent:
                    return math.inf
        if losses and has_scaler:
            return math.inf
        raise ValueError(self._why_no_point(judge, has_updated=self.counter.count >= goal))

    def _vote(self, are_finite: bool) -> None:
        wish = Status.FINE if self.meter.has_room() else Status.WANTS_TO_STOP
        worst = self.ranks.vote(wish if are_finite else Status.HAS_BROKEN_WEIGHTS)
        self._is_spent, self._is_broken = worst is Status.WANTS_TO_STOP, worst is Status.HAS_BROKEN_WEIGHTS

    def _one_batch(self, iterator: BatchIterator, judge: Judge) -> tuple[torch.Tensor | None, int]:
        trainer = self.trainer
        if trainer.received_sigterm:
            raise own(trainer, "utilities.exceptions.SIGTERMException")
        index = self._index % self._period if self._period else self._index
        self._index += 1
        self.write_rates()
        if takes_iterator(trainer):
            with self.feedback.training():
                outputs = train_on_batch(trainer, iterator.batch, index, iterator)
            weight = batch_size(iterator.batch)
            self.meter.note_batch(iterator.batch)
        else:
            with self.feedback.fetching():
                batch = next(iterator)[0]
            batch = to_device(trainer, batch)
            weight = batch_size(batch)
            self.meter.note_batch(batch)
            with self.feedback.training():
                outputs = train_on_batch(trainer, batch, index, None)
        if judge.monitor is not None and not judge.val_batches:
            loss = take_logged(trainer, judge.monitor)
            loss = None if loss is None else judge.sign * loss
        elif (loss := outputs.get("loss")) is not None and trainer.lightning_module.automatic_optimization:
            loss = loss * self._window  # Lightning has divided it
        elif loss is None and judge.val_batches:
            loss = torch.zeros((), device=trainer.strategy.root_device)
        return None if loss is None else loss.detach().mean(), weight

    def _why_no_point(self, judge: Judge, has_updated: bool) -> str:
        logged = logged_names(self.trainer)
        if not has_updated:
            return (
                f"Optimizer {self.settings.optimizer_idx} made no update in {self._most_idle} batches, so its rate"
                " cannot be tested now. If it joins later, name that epoch with `at_epochs=`."
            )
        if judge.monitor is not None:
            cure = "For a validation metric, add `loss_source='validation'`, or a `budget` with `method='auto'`."
            cure = f"Nor can validation give it: {self.validation.problem}." if self.validation.problem else cure
            return f"`monitor={judge.monitor!r}` is not logged in `training_step`, which logs {logged}. {cure}"
        return (
            "`training_step` made an update but returned no loss. Return the loss, or name a logged one, as in"
            f" `monitor={(logged or ['loss'])[0]!r}`. The logged metrics are {logged}."
        )

    def _as_divergence(self, error: BaseException, watch: DivergenceWatch) -> str:
        """The text of an error that too high a rate has caused. Any other error is raised again, on every rank."""
        if isinstance(error, PeerError):
            status, text = error.status, None
        else:
            status = self.ranks.tell(Status.DIVERGED if self._is_divergence(error, watch) else Status.FAILED, error)
            text = f"{type(error).__name__}: {error}"
        if status is not Status.DIVERGED:
            if isinstance(error, StopIteration):  # Lightning would take it for the end of the epoch
                raise RuntimeError("The module raised `StopIteration` during the range test.") from error
            raise error
        return str(self.ranks.first(text))

    def _is_divergence(self, error: BaseException, watch: DivergenceWatch) -> bool:
        if not isinstance(error, Exception) or isinstance(error, (MemoryError, torch.cuda.OutOfMemoryError)):
            return False
        if self.counter.count == 0:
            return False
        # A scale that underflows to 0 trips a range check while the weights are finite and the last loss was good.
        is_range_check = "between 0 and 1" in str(error) or any(
            frame.f_globals.get("__name__", "").startswith("torch.distributions.")
            for frame, _ in traceback.walk_tb(error.__traceback__)
        )
        return watch.is_exploding or (is_range_check and watch.has_moved) or not self._weights.are_finite()


def _read(losses: list[torch.Tensor], flag: torch.Tensor) -> list[Any]:
    """The one wait for the device in an update."""
    return torch.stack([*losses, flag.to(losses[0].device) if losses else flag]).tolist()
