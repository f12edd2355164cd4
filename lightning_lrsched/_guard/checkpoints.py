"""Seeing to it that the user is never left with broken checkpoints alone."""

import inspect
from contextlib import nullcontext, suppress
from typing import Any

from lightning_lrsched._guard import report
from lightning_lrsched._guard.watch import Watch
from lightning_lrsched._lightning.flavour import Checkpoint, Trainer, rank_zero_warn
from lightning_lrsched._lightning.loops import is_between_steps
from lightning_lrsched._reporting.console import say
from lightning_lrsched._restore.kinds import Machinery


@Machinery.register
class Checkpoints:
    """Stands in for the Trainer's `save_checkpoint`, since no hook gets the path or runs for the weights alone."""

    def __init__(self, trainer: Trainer, watch: Watch) -> None:
        self._trainer, self._watch, self._spare = trainer, watch, watch.spare
        watch.patches.set(vars(trainer), "save_checkpoint", self._save)

    def _save(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        trainer, watch, spare = self._trainer, self._watch, self._spare
        # Any other caller may be a signal's handler, as SLURM's is, and finds each rank at another place.
        caller = inspect.currentframe().f_back.f_locals.get("self")  # type: ignore[union-attr]
        may_look = (trainer.world_size == 1 or isinstance(caller, Checkpoint)) and is_between_steps(trainer)
        if not watch.is_on:
            spare.save(filepath, *args, **kwargs)
        elif watch.is_looking or not may_look:
            good = watch.states.latest if watch.is_broken_in_a_save() else None
            with nullcontext() if good is None else watch.states.in_force(good):
                spare.save(filepath, *args, **kwargs)
        else:
            watch.look(is_thorough=True)
            if is_in_doubt := watch.is_in_doubt():
                spare.note_a_save(filepath)
                self._write_the_spare()
            with nullcontext() if is_in_doubt else spare.beside_a_sound_save(filepath):
                spare.save(filepath, *args, **kwargs)

    def _write_the_spare(self) -> None:
        states = self._watch.states
        if (good := states.latest) is not None and self._spare.lacks(good):
            states.drop_the_one_on_trial()
            with states.in_force(good):
                self._spare.write(good)

    def after_an_error(self) -> None:
        """Other callbacks may now save the model over the last good checkpoint. No other rank can be asked."""
        watch = self._watch
        with suppress(Exception):  # the device may be gone, and the user has to see the first error
            if (good := watch.states.latest) is not None and watch.is_broken_here():
                watch.states.go_back_to(good)
                rank_zero_warn(f"The weights were not finite. The guard has restored those of step {good.step}.")
            elif self._trainer.world_size == 1 and watch.is_on and not watch.is_looking:
                watch.catch_up()
                if watch.is_in_doubt():
                    self._write_the_spare()

    def after_training(self, path: str | None) -> None:
        """No later loss can clear a doubt now."""
        if path is not None and (self._spare.is_wanted or self._watch.is_in_doubt(is_final=True)):
            say(f"{report.PREFIX}:{report.about_the_spare(path)}")
        else:
            self._spare.remove()
