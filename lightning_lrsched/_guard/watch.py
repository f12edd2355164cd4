"""The guard in one fit: when it looks, and what it makes of what it sees. All ranks take each decision together."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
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
from lightning_lrsched._guard.states import Kept, States
from lightning_lrsched._lightning.flavour import Trainer, rank_zero_warn
from lightning_lrsched._lightning.learnt import LearntState
from lightning_lrsched._lightning.loops import around_training_step, is_between_steps, takes_iterator
from lightning_lrsched._lightning.ranks import Ranks
from lightning_lrsched._lightning.run_length import batches_done
from lightning_lrsched._lightning.updates import has_scaler
from lightning_lrsched._reporting.console import say
from lightning_lrsched._restore.kinds import Machinery
from lightning_lrsched._restore.patches import Patches

_EARLY = 5 * WINDOW  # updates after the start or a rollback, in which the losses are read twice as often
_GROWTH = 2.0  # of the weights' norm since the last good state, at which a checkpoint is in doubt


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
        self.patches, self._ranks = Patches(), Ranks(trainer.world_size)
        self._states = States(trainer, self._ranks, settings.checkpoint_dir)
        self._save = trainer.save_checkpoint
        self._spare = Spare(trainer, record, self._states, self._save)
        self._recovery = Recovery(trainer, settings, record, self._states, self._spare)
        self._layout: Layout | None = None
        self._probe: Probe | None = None
        self._told: set[str] = set()
        self._earlier_rollbacks, self._read_at = len(record.rollbacks), trainer.global_step
        self._updates = self._calm_updates = self._updates_on_trial = 0
        self._unfrozen, self._norm = -1, math.nan
        self._is_between_updates = True
        self._has_had_a_batch = self._is_looking = self.wants_a_new_baseline = False
        self.patches.set(vars(trainer), "save_checkpoint", self._save_checkpoint)
        if trainer.world_size == 1 and trainer.lightning_module.automatic_optimization:
            around_training_step(self.patches, trainer, self._try_step)

    def before_batch(self, batch: Any, batch_idx: int) -> None:
        """Take in new optimizers and weights, and go on with an open question."""
        if self._layout is None or self._layout.may_have_changed():
            self._meet_the_model()
        if self._probe is not None and self._is_between_updates:
            self._ask(self._probe, batch, batch_idx)

    def _meet_the_model(self) -> None:
        """States that lack some of its parts are of no use."""
        layout, states = Layout(self._trainer), self._states
        if self._layout is None and not self._has_had_a_batch and layout.is_unfinished:
            return
        self._recovery.cuts.meet_the_optimizers()
        if self._layout is None:
            self._unfrozen = layout.count_unfrozen()
        elif not any(self._ranks.each(layout.parts != self._layout.parts)):
            self._layout = layout
            return
        else:
            self.look(is_thorough=True)
        self._layout, self._probe = layout, None
        states.drop_after(-math.inf)
        self._norm, self._updates_on_trial = self._examine().norm, 0
        states.take(self._record.history, self._norm)
        if self._record.spare is None or self._has_had_a_batch:  # or else the checkpoint was saved in doubt
            states.vouch()

    def before_update(self, optimizer: Optimizer) -> None:
        """Note the rate. A scaler skips bad gradients itself, and has to find them."""
        cuts = self._recovery.cuts
        if optimizer is cuts.leader.optimizer:
            self.losses.rate = cuts.leader.rate_of(cuts.group)
        is_sound = sieve(optimizer) if self._record.sieves and not has_scaler(self._trainer) else None
        self.losses.note_step(optimizer, is_sound)

    def after_batch(self, outputs: Any) -> None:
        """Look, once a window is full."""
        self._is_between_updates, self._has_had_a_batch = self.losses.note_batch(outputs), True
        if self._is_between_updates:
            self._updates, self._calm_updates = self._updates + 1, self._calm_updates + 1
            self._updates_on_trial += 1
            if self._calm_updates % (WINDOW // 2 if self._calm_updates <= _EARLY else WINDOW) == 0:
                self.look(is_thorough=False)

    def look(self, is_thorough: bool) -> None:
        """Read the losses, and act on them. A thorough look is at the weights too, before others use them."""
        if self._layout is not None:
            self._is_looking = True
            self._look(is_thorough)
            self._is_looking = False

    def _look(self, is_thorough: bool) -> None:
        began, record = time.monotonic(), self._record
        has_bad_losses, is_due = self._read()
        is_calm = not (
            record.history.not_finite or self._probe or (self._judges and detector.is_raised(record.history))
        )
        is_proven = self._states.on_trial is None or self._updates_on_trial >= WINDOW // 2
        wants_a_state = is_due and is_calm and is_proven and not is_thorough
        needs_the_weights = is_thorough or has_bad_losses or wants_a_state
        if needs_the_weights and not self._has_finite_state(has_bad_losses):
            self._act_on(detector.as_not_finite(record.history, batches_done(self._trainer)))
            return
        if self._probe is None and (failure := self._failure()) is not None:
            self._doubt(failure)
            return
        if is_calm and is_proven and (kept := self._states.on_trial) is not None:
            self._states.vouch()
            self._spare.all_is_well_up_to(kept.moment)
        if wants_a_state:
            self._states.take(record.history, self._norm, began)
            self._updates_on_trial = 0

    def _read(self) -> tuple[bool, bool]:
        """Returns whether any loss was not finite, and whether all ranks can afford another state."""
        record, step = self._record, self._trainer.global_step
        assert self._layout is not None
        own = (
            self.losses.read(),
            self._states.is_due(record.history.age),
            self.wants_a_new_baseline,
            self._layout.count_unfrozen(),
        )
        reads, are_due, resets, unfrozen = zip(*self._ranks.each(own), strict=True)
        rows = averaged(reads)
        if any(resets) or max(unfrozen) > self._unfrozen:
            self._start_afresh(None if any(resets) else 0.0)
            record.history = record.history.extended(rows[~np.isfinite(rows[:, 1])])
        else:
            record.history = record.history.extended(rows)
        self.wants_a_new_baseline, self._unfrozen = False, max(unfrozen)
        if len(rows):
            self._trace.add(rows, self._read_at, step)
            self._recovery.cuts.check(rows[:, 2].max())
        elif self._updates >= WINDOW and not (record.history.age or record.history.not_finite):
            self.losses.source.require_the_monitor()
        self._read_at = step
        return not np.isfinite(rows[:, 1]).all(), all(are_due)

    def _start_afresh(self, shift: float | None) -> None:
        """Earlier losses are no standard any more, and a rollback must not make them one again."""
        self._record.history, self._probe = self._record.history.afresh(shift), None
        for kept in filter(None, (*self._states.good, self._states.on_trial)):
            kept.history = kept.history.afresh(shift)

    def _examine(self) -> Health:
        return Health.of_all(self._ranks.each(self._examiner.examine()))

    def _has_finite_state(self, has_bad_losses: bool) -> bool:
        """A bad batch whose update was dropped has still been through the batch norms."""
        health = self._examine()
        self._norm = health.norm
        if not (has_bad_losses and health.has_finite_weights):
            return health.has_finite_weights and health.has_finite_buffers
        if not health.has_finite_buffers and (kept := self._states.before(math.inf)) is not None:
            kept.state.put_back_buffers()
        if (self._record.sieves or not health.has_finite_buffers) and self._record.history.not_finite < WINDOW:
            self._tell(
                "A batch has given a loss or a gradient that is not finite, between batches that were well. No lower"
                " rate cures that, so the guard keeps such batches from the model and leaves the rate alone. Look for"
                " NaN in the data, and for a loss that divides by 0 or takes its logarithm."
            )
        return True

    def _tell(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            rank_zero_warn(text)

    @property
    def _judges(self) -> bool:
        """Whether a rise of the loss means anything."""
        return self._settings.detect_jumps and (self._settings.monitor is not None or not self.losses.is_a_game)

    def _failure(self) -> Failure | None:
        history = self._record.history
        if history.not_finite >= WINDOW:
            return detector.as_not_finite(history, batches_done(self._trainer))
        if self._settings.detect_jumps and not self._judges and "game" not in self._told:
            self._told.add("game")
            say(f"{report.PREFIX}: the optimizers have losses of their own, as in a GAN, so only NaN and inf count.")
        return detector.judge(history) if self._judges else None

    def _doubt(self, failure: Failure) -> None:
        """Ask the coming batches whether the data is the cause, unless that is out of the question."""
        is_plain = not failure.rise or (failure.cause == EXPLOSION and not self._recovery.is_a_repeat(failure))
        if is_plain or takes_iterator(self._trainer) or (kept := self._states.before(failure.moment)) is None:
            self._act_on(failure)
        else:
            self._probe = Probe(failure, kept, self._record.history)

    def _ask(self, probe: Probe, batch: Any, batch_idx: int) -> None:
        self._states.drop_the_one_on_trial()
        given = self._settings.monitor, self._settings.checkpoint_dir, self._trainable
        losses = try_on(self._trainer, self._ranks, probe.kept, *given, batch, batch_idx)
        is_the_data = False if losses is None else probe.blames_the_data(*losses)
        if is_the_data is None:
            return
        if is_the_data and probe.failure.cause != NOT_FINITE:
            self._start_afresh(probe.failure.rise)
        else:
            self._act_on(probe.failure, lowers_the_rate=not is_the_data)

    def _act_on(self, failure: Failure, lowers_the_rate: bool = True) -> None:
        self._read()  # for the figure
        self.losses.drop()
        self._probe, self._calm_updates = None, 0
        kept: Kept | None = self._recovery.state_for(failure) or self._recovery.last_resort(self._key)
        if kept is not None:
            self._recovery.roll_back(failure, kept, lowers_the_rate)
            self._layout = Layout(self._trainer)  # loading the spare replaces the optimizers' state
            self._norm = kept.norm
        elif failure.cause == NOT_FINITE:
            raise RuntimeError(f"{report.in_words(failure)}, and the guard had no room for a state to go back to.")
        else:
            self._tell("The loss has risen and stayed up, but the guard had no room for a state to go back to.")
            self._start_afresh(failure.rise)

    def _try_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Broken weights may trip a check in the module before any loss shows them."""
        try:
            return step(*args, **kwargs)
        except (ValueError, RuntimeError, AssertionError, FloatingPointError):
            rollbacks = len(self._record.rollbacks)
            if self._is_heard():
                self.look(is_thorough=True)
            if len(self._record.rollbacks) == rollbacks:
                raise
        return step(*args, **kwargs)

    def _save_checkpoint(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        if self._layout is None or not self._is_heard():
            self._save(filepath, *args, **kwargs)
            return
        if self._is_looking or not is_between_steps(self._trainer):  # so the other ranks may be anywhere
            good = self._good_state_if_broken()
            with nullcontext() if good is None else self._spare.swapped(good, LearntState(self._trainer)):
                self._save(filepath, *args, **kwargs)
            return
        self.look(is_thorough=True)
        if (good := self._good_state_if_in_doubt()) is not None:
            self._spare.before_saving(filepath, good)
        with self._spare.saving(filepath, is_sound=good is None):
            self._save(filepath, *args, **kwargs)

    def _good_state_if_broken(self) -> Kept | None:
        """By this rank's weights alone."""
        health = self._examiner.examine()
        return None if health.has_finite_weights and health.has_finite_buffers else self._states.before(math.inf)

    def after_an_error(self) -> None:
        """Other callbacks may now save the model over the last good checkpoint. No other rank can be asked."""
        with suppress(Exception):  # the device may be gone, and the user has to see the first error
            if self._trainer.world_size == 1 and self._layout is not None and not self._is_looking:
                self._read()
                self._norm = self._examiner.examine().norm
            if (good := self._good_state_if_broken()) is not None:
                good.state.go_back()
                self._record.history = good.history
                rank_zero_warn(f"The weights were not finite. The guard has restored those of step {good.step}.")
            elif self._trainer.world_size == 1 and (good := self._good_state_if_in_doubt()) is not None:
                self._spare.before_saving(None, good)

    def _good_state_if_in_doubt(self) -> Kept | None:
        history, good = self._record.history, self._states.before(math.inf)
        is_high = self._judges and (detector.is_raised(history) or detector.ends_high(history))
        has_leapt = good is not None and max(self._norm / _GROWTH - good.norm, good.norm / _GROWTH - self._norm) > 0
        return good if self._probe or history.not_finite or is_high or has_leapt else None

    def after_training(self) -> None:
        """The last look, and what is left to tell."""
        self.look(is_thorough=True)
        if self._probe is not None:
            self._tell(f"{report.in_words(self._probe.failure)}, but the run ended before the guard could tell why.")
        if self._probe or self._spare.is_wanted or (self._judges and detector.is_raised(self._record.history)):
            if self._record.spare is not None:
                say(f"{report.PREFIX}:{report.about_the_spare(self._record.spare)}")
        else:
            self._spare.remove()

    def close(self, has_failed: bool) -> None:
        """Log the figure, and let go of everything."""
        self._trace.log(self._trainer, self._record.rollbacks[self._earlier_rollbacks :])
        self.patches.close()
        self._states.drop_after(-math.inf)
        if not has_failed:
            self._ranks.close()
