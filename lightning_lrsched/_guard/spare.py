"""A checkpoint of a good state, beside those that were saved while the run was in doubt."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_lrsched._guard.record import Record
from lightning_lrsched._guard.states import Kept
from lightning_lrsched._lightning.flavour import Trainer, rank_zero_warn
from lightning_lrsched._lightning.learnt import load_in_place
from lightning_lrsched._lightning.ranks import Ranks
from lightning_lrsched._lightning.run_length import batches_done
from lightning_lrsched._reporting.console import Once

_NAME = "lr_guard_good.ckpt"

Path = str | os.PathLike[str]


def _beside(filepath: Path) -> str:
    return os.path.join(os.path.dirname(filepath), _NAME)  # not pathlib, which would spoil a URL


class Spare:
    """The file is there for as long as the latest checkpoint in its folder may be a broken one.

    Attributes:
        save: The Trainer's own `save_checkpoint`.
        is_wanted: Whether a rollback has left that checkpoint's weights behind.
    """

    def __init__(self, trainer: Trainer, ranks: Ranks, record: Record) -> None:
        self._trainer, self._ranks, self._record, self.save = trainer, ranks, record, trainer.save_checkpoint
        self._path, self._saved_at = record.spare, batches_done(trainer)
        self.is_wanted, self._once = False, Once()

    def note_a_save(self, filepath: Path) -> None:
        """The latest folder is the place for the file, until there is one."""
        if self._record.spare in (None, _beside(filepath)):
            self._path, self._saved_at, self.is_wanted = _beside(filepath), batches_done(self._trainer), False

    def lacks(self, good: Kept) -> bool:
        """Whether there is a place for the file, and that state is not in it."""
        if self._path is None and (folder := getattr(self._trainer.checkpoint_callback, "dirpath", None)):
            self._path = os.path.join(folder, _NAME)
        return self._path is not None and (self._record.spare is None or self._record.spare_step != good.step)

    @contextmanager
    def beside_a_sound_save(self, filepath: Path) -> Iterator[None]:
        """That checkpoint does not point to the spare, and does its job once it has been written."""
        spare, self._record.spare = self._record.spare, None
        try:
            yield
        finally:
            self._record.spare = spare
        self.note_a_save(filepath)
        if spare == _beside(filepath):
            self.remove()

    def after_a_rollback(self, good: Kept) -> None:
        """The model has the good state now, and the lowered rate."""
        if self._path is not None and (self._saved_at > good.moment or self._record.spare):
            self.is_wanted = True
            self.write(good)

    def all_is_well_up_to(self, moment: int) -> None:
        """The losses have vouched for that moment's state."""
        if moment >= self._saved_at and not self.is_wanted:
            self.remove()

    def write(self, good: Kept) -> None:
        """Call while the model has that state."""
        assert self._path is not None
        earlier, self._record.spare, problem = self._record.spare, None, None
        try:
            self.save(self._path)
        except OSError as error:
            self._trainer.strategy.barrier()  # where the other ranks wait
            problem = str(error)
        finally:
            self._record.spare = earlier
        if (problem := self._ranks.first(problem)) is None:
            self._record.spare, self._record.spare_step = self._path, good.step
        else:
            text = f"The guard could not save a good state as {self._path!r}: {problem}. Training goes on."
            self._once.warn(text, "unsaved")

    def remove(self) -> None:
        """The file, if there is one."""
        if self._record.spare is not None:
            self._trainer.strategy.remove_checkpoint(self._record.spare)
        self._record.spare = None

    def load(self) -> dict[str, Any] | None:
        """At a resume, give the model the state in the file that its checkpoint points to. Returns its contents."""
        resumed, stored, problem = self._trainer.ckpt_path, self._record.spare, None
        assert resumed is not None and stored is not None
        self._path = self._record.spare = None
        for path in dict.fromkeys([_beside(resumed), stored]):  # the folder may have been moved
            try:
                checkpoint = load_in_place(self._trainer, path)
            except FileNotFoundError:  # the doubt has passed
                checkpoint = None
            except Exception as error:
                checkpoint, problem = None, f"The guard could not load the good state {path!r}: {error}"
            if all(self._ranks.each(checkpoint is not None)):
                self._path = self._record.spare = path
                return checkpoint
        if (problem := self._ranks.first(problem)) is not None:
            rank_zero_warn(problem)
        return None
