"""Keeping a plan in step with a Trainer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from lightning_lrsched._core.plan import Plan
from lightning_lrsched._core.rates import optimizer_at
from lightning_lrsched._fit import agreement
from lightning_lrsched._fit.changes import Resize, in_words_of_a_resume
from lightning_lrsched._fit.checks import Checks
from lightning_lrsched._fit.cruise import Cruise
from lightning_lrsched._fit.length import RunLength, is_resized
from lightning_lrsched._fit.position import Position
from lightning_lrsched._fit.state import Remains
from lightning_lrsched._lightning.engines import engine_of
from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched._lightning.odometer import Counter
from lightning_lrsched._lightning.ranks import retire, side_group
from lightning_lrsched._lightning.run_length import batches_done, epoch_has_finished
from lightning_lrsched._lightning.updates import lightning_steps
from lightning_lrsched._reporting.preview import PerBatch
from lightning_lrsched._restore.patches import Patches
from lightning_lrsched.schedules.run import Run


class Fit(ABC):
    """One schedule in one `Trainer.fit`. Subclasses say what it moves.

    Args:
        indices: Those of the optimizers whose updates it counts.
        saved: The state to go on from: a checkpoint's, or that of this Trainer's last fit.

    Attributes:
        plans: The same plan, once for each optimizer that needs its own.
        cruise: The short way through the batches, for as long as nothing else happens.
        is_in_charge: False once something else has rightly taken over.
    """

    checks: Checks
    plans: list[Plan]
    cruise: Cruise | None = None
    is_in_charge = True
    _restart_hint = ""

    def __init__(
        self, trainer: Trainer, indices: Sequence[int], count_tokens: Counter, saved: Mapping[str, Any] | None
    ) -> None:
        self.trainer, self.patches = trainer, Patches()
        self._engine, self._loop = engine_of(trainer), trainer.fit_loop.epoch_loop
        self._optimizers = {index: optimizer_at(self._engine.optimizers, index) for index in indices}
        self._first_batch, self._is_epoch_start, self._is_stale = batches_done(trainer), True, False
        self._max_steps, self._changes = self._loop.max_steps, dict[str, str]()
        self._length = RunLength(trainer, *(saved["epoch_length"] if saved else ()))
        self.position = Position(trainer, list(self._optimizers.values()), count_tokens, saved)
        try:
            self._start(self._length.at_start(self.position.as_of_now()), saved)
        except BaseException:
            self.close()
            raise
        self._may_drift = trainer.world_size > 1 and agreement.may_drift_apart(self.plan)
        self._group = side_group(trainer) if self._may_drift else None
        self.patches.callback(retire, self._group)
        self._follows_epochs = any(line.timing.clock.is_coarse for line in self.plan.timelines.values())

    @property
    def plan(self) -> Plan:
        """The first."""
        return self.plans[0]

    @abstractmethod
    def _start(self, run: Run, saved: Mapping[str, Any] | None) -> None:
        """Make `checks` and `plans`, and write the first values."""

    @abstractmethod
    def _move(self) -> None:
        """Follow the position, and write the values."""

    @abstractmethod
    def _take_optimizer(self, index: int) -> None:
        """Go on with the one that has come into this place."""

    @abstractmethod
    def _groups_have_changed(self) -> bool:
        """Whether any that it writes to were added or replaced since the last call."""

    @abstractmethod
    def announce(self, first_batch: PerBatch) -> None:
        """Print the plan, and plot it to the loggers that show figures."""

    @abstractmethod
    def values_in_use(self, optimizer: Optimizer | None) -> dict[str, float]:
        """The scalars to log for the update that this optimizer, or else any of ours, is about to make."""

    @abstractmethod
    def remains(self) -> Remains:
        """What outlasts the Trainer."""

    def _measure_what_the_plan_needs(self) -> None:
        self.position.consumption.measure_whole_run(self.plan.measures, self.plan.origin["batch"], self._restart_hint)

    def _advance(self) -> None:
        """Take in all that has happened, and write the values for the next update."""
        self.cruise = None
        self._is_stale = self.position.window_is_open
        if not self._is_stale and self.is_in_charge:
            self._move()

    @abstractmethod
    def write_again(self) -> None:
        """A rollback has changed the bases, or taken a value back."""

    def _follow_new_optimizers(self) -> None:
        present = self._engine.optimizers
        for index, old in self._optimizers.items():
            if not self.is_in_charge or (index < len(present) and present[index] is old):
                continue
            if lightning_steps(self.trainer, old) and not any(optimizer is old for optimizer in present):
                self.checks.tell_of_an_optimizer_that_is_not_stepped(index)
                continue
            self.cruise = None
            self._optimizers[index] = optimizer_at(present, index)
            self.position.count_updates_of(list(self._optimizers.values()))
            self._take_optimizer(index)

    def _refit(self, run: Run) -> None:
        """Fit the rest of the plan to `run`, and tell of that together with what a resume has changed."""
        plan, changes, self._changes = self.plan, self._changes, {}
        old, old_total, was_resized = plan.expected, plan.rate.real_total, is_resized(plan, run)
        refitted = [each.refit(run) for each in self.plans]
        resize = Resize(old, old_total, is_refitted=refitted[0])
        self._is_stale = self._is_stale or resize.is_refitted
        texts = (
            [in_words_of_a_resume(changes, resize.is_refitted, self.trainer) + self._restart_hint] if changes else []
        )
        if (was_resized or changes) and (effect := resize.effect(plan, self._has_a_curve, changes)):
            self.checks.tell("refit", " ".join([*texts, effect, f"The cause: {self._length.explain(old, run)}."]))
        elif texts:
            self.checks.tell("resume", texts[0])

    @property
    def _has_a_curve(self) -> bool:
        return self.plan.rate.has_a_curve

    def before_epoch(self) -> None:
        """Take in what happened between batches, and the end of an epoch whose hook a resume has skipped."""
        self.cruise = None
        self._is_epoch_start = True
        if self.trainer.current_epoch > self.position.counts["epoch"]:
            self.position.reach_epoch(self.trainer.current_epoch)
            self._advance()

    def before_batch(self, batch: Any) -> None:
        """Write what is still unwritten, and take in a new optimizer, new groups and another size of the run."""
        position, present = self.position, self._engine.optimizers
        for index, optimizer in self._optimizers.items():
            if index >= len(present) or present[index] is not optimizer:
                self._follow_new_optimizers()
        if (odometer := position.consumption.odometer) is not None:
            odometer.before_batch(batch)
        if self._is_epoch_start or self._loop.max_steps != self._max_steps:
            self._measure_the_run()
        if self._follows_epochs and self._length.epoch_is_overdue(self.plan.expected, position.counts):
            position.counts["epoch"] += 1
            self._is_stale = True
        if self._groups_have_changed() or self._is_stale:
            self._advance()
        if self._may_drift:
            agreement.require_one_position(self.trainer, self.plan, self._value_to_compare, self._group)

    @property
    @abstractmethod
    def _value_to_compare(self) -> float:
        """One that all ranks must have alike."""

    def _measure_the_run(self) -> None:
        is_epoch_start, self._max_steps = self._is_epoch_start, self._loop.max_steps
        if is_epoch_start:
            self.before_epoch()  # a resume may have skipped that hook
        self._is_epoch_start = False
        run = self._length.at_batch(self.position.as_of_now(), is_epoch_start)
        if (self._changes or is_resized(self.plan, run)) and self.is_in_charge:
            self._refit(run)

    def before_backward(self) -> None:
        """Take in an update that only shows now."""
        if self.position.updates.note_backward():
            self._advance()

    def before_update(self, announced: Optimizer) -> Optimizer | None:
        """Count the attempt. Returns the optimizer that makes it, if that is one of ours."""
        self.cruise = None
        if (optimizer := self._engine.about_to_step(announced)) is None:
            return None
        if optimizer not in self._optimizers.values():
            self._follow_new_optimizers()  # it may have been put in after our hook at the batch's start
            if optimizer not in self._optimizers.values():
                return None
        self.position.updates.note_attempt(optimizer)
        return optimizer

    def after_batch(self, batch: Any) -> None:
        """Tick."""
        if (odometer := self.position.consumption.odometer) is not None:
            odometer.after_batch(batch)
        self.position.after_batch()
        self._advance()

    def after_epoch(self) -> None:
        """Tick, unless `max_steps` or a stop cut the epoch short."""
        self.cruise = None
        self._is_epoch_start = True
        if epoch_has_finished(self.trainer):
            self.position.after_batch()  # a batch that the module refused has no hook at its end
            self.position.reach_epoch(self.trainer.current_epoch + 1)
            self._note_epoch_end()
            self._advance()
            if self.is_in_charge and (run := self._length.at_epoch_end(self.position.as_of_now())):
                self._refit(run)
                self._advance()

    def _note_epoch_end(self) -> None:  # noqa: B027
        """Of an epoch that has finished."""

    @abstractmethod
    def after_training(self) -> None:
        """Tell of what never came about."""

    def step(self) -> None:
        """One tick of the manual clock."""
        self.position.manual_ticks += 1
        self._advance()

    def close(self) -> None:
        """Let go of the optimizers."""
        self.cruise = None
        self.position.close()
        self.patches.close()

    def state(self) -> dict[str, Any]:
        """Plain data."""
        return self.position.state() | {"epoch_length": [self._length.reported, self._length.observed]}
