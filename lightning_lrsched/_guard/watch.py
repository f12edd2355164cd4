"""The guard in one fit: when it looks, and what it makes of what it sees. All ranks take each decision together."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from torch.optim import Optimizer

from lightning_lrsched._guard import detector, report
from lightning_lrsched._guard.detector import EXPLOSION, NOT_FINITE, WINDOW, Failure
from lightning_lrsched._guard.health import Examiner, Health, sieve
from lightning_lrsched._guard.layout import Layout
from lightning_lrsched._guard.losses import Losses, averaged
from lightning_lrsched._guard.probe import Probe, try_on
from lightning_lrsched._guard.record import Record
from lightning_lrsched._guard.recovery import Recovery
from lightning_lrsched._guard.settings import Settings
from lightning_lrsched._guard.spare import Spare
from lightning_lrsched._guard.states import States
from lightning_lrsched._lightning.asserts import let_nan_through_bce
from lightning_lrsched._lightning.detours import runs_step_hooks
from lightning_lrsched._lightning.engines import engine_of
from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched._lightning.loops import around_training_step, takes_iterator
from lightning_lrsched._lightning.ranks import Ranks, gather
from lightning_lrsched._lightning.run_length import batches_done
from lightning_lrsched._reporting.console import Once, say
from lightning_lrsched._restore.kinds import Machinery
from lightning_lrsched._restore.patches import Patches

_EARLY = 5 * WINDOW  # updates after the start or a rollback, in which the losses are read twice as often
_GROWTH = 2.0  # of the weights' norm since the last good state, at which a checkpoint is in doubt
_FINAL_GROWTH = 8.0


@Machinery.register
class Watch:
    """Reads the losses once a window, and the weights when it has cause to.

    Args:
        key: The callback's `state_key`.
        trainable: The ids of the parameters that needed a gradient when the fit began.
        is_heard: Whether the callback's hooks are on, as they are not inside a range test.
    """

    def __init__(
        self,
        trainer: Trainer,
        settings: Settings,
        record: Record,
        key: str,
        trainable: set[int],
        is_heard: Callable[[], bool],
    ) -> None:
        self._trainer, self._settings, self._record, self._key = trainer, settings, record, key
        self._trainable, self._is_heard = trainable, is_heard
        self.losses, self._examiner, self._trace = Losses(trainer, settings.monitor), Examiner(trainer), report.Trace()
        self.patches, self._ranks, self._engine = Patches(), Ranks(trainer), engine_of(trainer)
        self.states = States(trainer, self._ranks, record, settings.checkpoint_dir)
        self.spare = Spare(trainer, self._ranks, record)
        self._recovery = Recovery(trainer, settings, record, self.states, self.spare)
        self._layout: Layout | None = None
        self._probe: Probe | None = None
        self._once, self._has_told_of_a_game = Once(), False
        self._earlier_rollbacks, self._read_at = len(record.rollbacks), trainer.global_step
        self._updates = self._calm_updates = self._updates_on_trial = 0
        self._unfrozen, self._norm = -1, math.nan
        self._is_between_updates = True
        self._has_had_a_batch = self._has_had_a_loss = self._is_a_game = False
        self.is_looking = self.wants_a_new_baseline = False
        if trainer.world_size == 1 and trainer.lightning_module.automatic_optimization:
            around_training_step(self.patches, trainer, self._try_step)
        for optimizer in filter(runs_step_hooks, self._engine.optimizers if self._engine.hides_gradients else ()):
            self.patches.enter_context(optimizer.register_step_pre_hook(self._before_a_hidden_step))
        let_nan_through_bce(self.patches)

    def before_batch(self, batch: Any, batch_idx: int) -> None:
        """Take in new optimizers and weights, and go on with an open question."""
        if self._layout is None or self._layout.may_have_changed():
            self._meet_the_model()
        if self._probe is not None and self._is_between_updates:
            self._ask(self._probe, batch, batch_idx)

    @property
    def is_on(self) -> bool:
        """False before the first batch, and inside a sandbox."""
        return self._layout is not None and self._is_heard()

    def _meet_the_model(self) -> None:
        earlier, layout = self._layout, Layout(self._trainer)
        if earlier is None and not self._has_had_a_batch and layout.is_unfinished:
            return
        self._recovery.cuts.meet_the_optimizers()
        self._layout = layout
        if earlier is None:
            self._unfrozen, self._norm = layout.count_unfrozen(), self._examine().norm
            if not (self._record.spare and self._trainer.ckpt_path and self._start_from_the_spare()):
                self.states.start_over(self._norm)
        elif any(self._ranks.each(layout.parts != earlier.parts)):
            self._renew_the_states()

    def _start_from_the_spare(self) -> bool:
        """The checkpoint was saved in doubt. Without the spare, it has to count as good."""
        with self.states.set_aside():
            if (checkpoint := self.spare.load()) is not None:
                stored = checkpoint.get("callbacks", {}).get(self._key)
                self._record.history = Record.from_data(stored).history if stored else self._record.history.afresh()
                self.states.start_over(self._examine().norm, self._record.spare_step)
        if checkpoint is None:
            self._start_afresh(0.0)
        return checkpoint is not None

    def _renew_the_states(self) -> None:
        """They lack the new parts. In doubt, those are joined to the good weights."""
        self.look(is_thorough=True)
        good, is_in_doubt, self._probe = self.states.latest, self.is_in_doubt(), None
        if good is None or not is_in_doubt:
            self.states.start_over(self._norm)
            return
        self.states.drop_the_one_on_trial()
        with self.states.in_force(good):
            self.states.start_over(self._examine().norm, good.step)

    def before_update(self, announced: Optimizer) -> None:
        """Note the rate, and keep bad gradients from the weights."""
        if (optimizer := self._engine.about_to_step(announced)) is None:
            return
        cuts = self._recovery.cuts
        if optimizer is cuts.leader.optimizer:
            self.losses.rate = cuts.leader.rate_of(cuts.group)
        if not self._engine.hides_gradients:
            self._note_step(optimizer)

    def _before_a_hidden_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self.is_on:
            self._note_step(optimizer)

    def _note_step(self, optimizer: Optimizer) -> None:
        """A scaler skips bad gradients itself, and has to find them."""
        is_sound = sieve(optimizer) if self._record.sieves and not self._engine.has_scaler else None
        self.losses.note_step(optimizer, is_sound)

    def after_batch(self, outputs: Any) -> None:
        """Look, once a window is full."""
        self._is_between_updates, self._has_had_a_batch = self.losses.note_batch(outputs), True
        if self._is_between_updates:
            self._updates, self._calm_updates = self._updates + 1, self._calm_updates + 1
            self._updates_on_trial += 1
            is_full = self._calm_updates % (WINDOW // 2 if self._calm_updates <= _EARLY else WINDOW) == 0
            if is_full or self._engine.scaler_is_spent:
                self.look(is_thorough=False)

    def look(self, is_thorough: bool, is_final: bool = False) -> None:
        """Read the losses, and act on them. A thorough look is at the weights too, before others use them."""
        if self._layout is not None:
            self.is_looking = True
            self._look(is_thorough, is_final)
            self.is_looking = False

    def _look(self, is_thorough: bool, is_final: bool) -> None:
        began, record = time.monotonic(), self._record
        has_bad_losses, is_due = self._read()
        is_calm = not (
            record.history.not_finite or self._probe or (self._judges and detector.is_raised(record.history))
        )
        is_proven = self.states.on_trial is None or self._updates_on_trial >= WINDOW // 2
        wants_a_state = is_due and is_calm and is_proven and not is_thorough
        needs_the_weights = is_thorough or has_bad_losses or wants_a_state
        if needs_the_weights and not self._has_finite_state(has_bad_losses):
            self._act_on(detector.as_not_finite(record.history, batches_done(self._trainer)), has_finite_weights=False)
            return
        if self._probe is None and (failure := self._failure(is_final)) is not None:
            self._doubt(failure)
            return
        if is_calm and is_proven and (kept := self.states.on_trial) is not None:
            self.states.vouch()
            self.spare.all_is_well_up_to(kept.moment)
        if wants_a_state:
            self.states.take(self._norm, began)
            self._updates_on_trial = 0

    def _read(self) -> tuple[bool, bool]:
        """Returns whether any loss was not finite, and whether all ranks can afford another state."""
        record, step = self._record, self._trainer.global_step
        assert self._layout is not None
        own = (
            self.losses.read(),
            self.states.is_due(record.history.age),
            self.wants_a_new_baseline,
            self._layout.count_unfrozen(),
            self.losses.is_a_game,
        )
        reads, are_due, resets, unfrozen, games = zip(*self._ranks.each(own), strict=True)
        rows = averaged(reads)
        self._is_a_game, self._has_had_a_loss = any(games), self._has_had_a_loss or len(rows) > 0
        # An unfreezing does not excuse a rise that came before it.
        if any(resets) or (max(unfrozen) > self._unfrozen and not detector.is_raised(record.history)):
            self._start_afresh(None if any(resets) else 0.0)
            record.history = record.history.extended(rows[~np.isfinite(rows[:, 1])])
        else:
            record.history = record.history.extended(rows)
        self.wants_a_new_baseline, self._unfrozen = False, max(unfrozen)
        if len(rows):
            self._trace.add(rows, self._read_at, step)
            self._recovery.cuts.check(rows[:, 2].max())
        elif self._updates >= WINDOW and not self._has_had_a_loss:
            self.losses.source.require_the_monitor()
        self._read_at = step
        return not np.isfinite(rows[:, 1]).all(), all(are_due)

    def _start_afresh(self, shift: float | None) -> None:
        """Earlier losses are no standard any more, and a rollback must not make them one again."""
        self._record.history, self._probe = self._record.history.afresh(shift), None
        for kept in filter(None, (*self.states.good, self.states.on_trial)):
            kept.history = kept.history.afresh(shift)

    def _examine(self) -> Health:
        return Health.of_all(self._ranks.each(self._examiner.examine()))

    def _has_finite_state(self, has_bad_losses: bool) -> bool:
        """A bad batch whose update was dropped has still been through the batch norms."""
        health = self._examine()
        self._norm = health.norm
        if not (has_bad_losses and health.has_finite_weights):
            return health.is_finite
        if not health.has_finite_buffers and (kept := self.states.latest) is not None:
            kept.state.mend_buffers()
        if (self._record.sieves or not health.has_finite_buffers) and self._record.history.not_finite < WINDOW:
            self._once.warn(
                "A batch has given a loss or a gradient that is not finite, between batches that were well. No lower"
                " rate cures that, so the guard keeps such batches from the model and leaves the rate alone. Look for"
                " NaN in the data, and for a loss that divides by 0 or takes its logarithm."
            )
        return True

    @property
    def _judges(self) -> bool:
        """Whether a rise of the loss means anything."""
        return self._settings.detect_jumps and (self._settings.monitor is not None or not self._is_a_game)

    def _failure(self, is_final: bool) -> Failure | None:
        history = self._record.history
        if history.not_finite >= WINDOW or self._engine.scaler_is_spent:
            return detector.as_not_finite(history, batches_done(self._trainer))
        if self._settings.detect_jumps and not self._judges and not self._has_told_of_a_game:
            self._has_told_of_a_game = True
            say(f"{report.PREFIX}: the optimizers have losses of their own, as in a GAN, so only NaN and inf count.")
        return detector.judge(history, is_final) if self._judges else None

    def _doubt(self, failure: Failure) -> None:
        """Ask the coming batches whether the data is the cause, unless that is out of the question."""
        is_exploded_again = failure.cause == EXPLOSION and self._recovery.is_a_repeat(failure)
        is_plain = failure.is_plain and not is_exploded_again
        if is_plain or takes_iterator(self._trainer) or (kept := self.states.before(failure.moment)) is None:
            self._act_on(failure)
        else:
            self._probe = Probe(failure, kept, self._record.history)

    def _ask(self, probe: Probe, batch: Any, batch_idx: int) -> None:
        self.states.drop_the_one_on_trial()
        given = self._settings.monitor, self._settings.checkpoint_dir, self._trainable
        losses = try_on(self._trainer, self._ranks, probe.kept, *given, batch, batch_idx)
        is_the_data = False if losses is None else probe.blames_the_data(*losses)
        if is_the_data:
            self._start_afresh(probe.failure.rise)
        elif is_the_data is not None:
            self._read()  # the losses since the last look, for the figure
            self._act_on(probe.failure)

    def _act_on(self, failure: Failure, has_finite_weights: bool = True) -> None:
        self.losses.drop()
        self._probe, self._calm_updates = None, 0
        if (kept := self._recovery.state_for(failure, has_finite_weights)) is not None:
            self._norm = kept.norm
            self._recovery.roll_back(failure, kept, has_finite_weights)
        elif failure.cause == NOT_FINITE:
            raise RuntimeError(
                f"{report.in_words(failure, self._trainer.global_step)}, with no room for a state to go back to."
            )
        else:
            self._once.warn("The loss has risen and stayed up, but the guard had no room for a state to go back to.")
            self._start_afresh(failure.rise)

    def _try_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Broken weights may trip a check in the module before any loss shows them."""
        try:
            return step(*args, **kwargs)
        except (ValueError, RuntimeError, AssertionError, FloatingPointError):
            rollbacks = len(self._record.rollbacks)
            if self.is_on:
                self.look(is_thorough=True)
            if len(self._record.rollbacks) == rollbacks:
                raise
        return step(*args, **kwargs)

    def is_broken_here(self) -> bool:
        """By this rank's weights alone."""
        return not self._examiner.examine().is_finite

    def is_broken_in_a_save(self) -> bool:
        """The ranks that hold shards save together, and must all save the same state."""
        is_broken = self.is_broken_here()
        return any(gather(self._trainer, [is_broken])[0]) if self._engine.is_sharded else is_broken

    def catch_up(self) -> None:
        """Read the losses and the weights, and do nothing about them."""
        self._read()
        self._norm = self._examine().norm

    def is_in_doubt(self, is_final: bool = False) -> bool:
        """Whether a failure may have begun, as of the last look. At the end, a healthy run must not seem so."""
        history, good, growth = self._record.history, self.states.latest, _FINAL_GROWTH if is_final else _GROWTH
        is_last_high = detector.ends_far_up if is_final else detector.ends_high
        is_high = self._judges and (detector.is_raised(history) or is_last_high(history))
        has_leapt = good is not None and (self._norm > growth * good.norm or good.norm > growth * self._norm)
        return bool(self._probe or history.not_finite or is_high or has_leapt)

    def after_training(self) -> None:
        """The last look, which no later one can put right."""
        self.look(is_thorough=True, is_final=True)
        if self._judges and (failure := detector.bad_end(self._record.history)) is not None:
            self._once.warn(
                f"The loss has risen from {failure.best:.3g} to {failure.level:.3g} in the last updates, too late for"
                " the guard to tell why. The model may be broken."
            )

    def close(self, has_failed: bool) -> None:
        """Log the figure, and let go of everything."""
        self._trace.log(self._trainer, self._record.rollbacks[self._earlier_rollbacks :])
        self.patches.close()
        self.states.drop_after(-math.inf)
        if not has_failed:
            self._ranks.close()
