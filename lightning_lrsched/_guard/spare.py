"""A checkpoint of a good state, beside those that were saved while the run was in doubt."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pickle import UnpicklingError
from typing import Any

from lightning_lrsched._core.rates import Rates
from lightning_lrsched._guard.record import Record
from lightning_lrsched._guard.states import Kept, States
from lightning_lrsched._lightning.flavour import Trainer, rank_zero_warn
from lightning_lrsched._lightning.learnt import LearntState
from lightning_lrsched._lightning.run_length import batches_done

_NAME = "lr_guard_good.ckpt"


def _beside(filepath: str | os.PathLike[str]) -> str:
    return os.path.join(os.path.dirname(filepath), _NAME)  # not `Path`, which would spoil a URL


class Spare:
    """The file is there for as long as the latest checkpoint may be a broken one.

    Args:
        save: The Trainer's own `save_checkpoint`.
    """

    def __init__(self, trainer: Trainer, record: Record, states: States, save: Callable[..., None]) -> None:
        self._trainer, self._record, self._states, self._save = trainer, record, states, save
        resumed = trainer.ckpt_path
        self._path = None if resumed is None or record.spare is None else _beside(resumed)  # which may have been moved
        record.spare = self._path
        self._holds: Kept | None = None
        self._saved_at = batches_done(trainer)  # the moment of the latest checkpoint
        self._is_abandoned = False  # whether a rollback has left that one's weights behind

    def before_saving(self, filepath: str | os.PathLike[str] | None, good: Kept) -> None:
        """A checkpoint in doubt may be about to replace the earlier ones. None stands for their folder."""
        if filepath is not None:
            self._note(filepath)
        if self._path is not None and (good is not self._holds or self._path != self._record.spare):
            self._states.drop_the_one_on_trial()
            if (present := self._states.copy()) is not None:
                with self.swapped(good, present):
                    self._write(good)

    @contextmanager
    def swapped(self, good: Kept, present: LearntState) -> Iterator[None]:
        """Inside, the model has the good state."""
        history, self._record.history = self._record.history, good.history
        with closing(present):
            try:
                good.state.put_back()
                yield
            finally:
                present.put_back()
                self._record.history = history

    @contextmanager
    def saving(self, filepath: str | os.PathLike[str], is_sound: bool) -> Iterator[None]:
        """A sound checkpoint does not point to the spare, and does its job once it has been written."""
        spare = self._record.spare
        self._record.spare = None if is_sound else spare
        try:
            yield
        finally:
            self._record.spare = spare
        self._note(filepath)
        if is_sound:
            self.remove()

    def _note(self, filepath: str | os.PathLike[str]) -> None:
        self._path = _beside(filepath)
        self._saved_at, self._is_abandoned = batches_done(self._trainer), False

    def after_a_rollback(self, good: Kept) -> None:
        """The model has the good state now, and the lowered rate."""
        if self._path is not None and (self._saved_at > good.moment or self._record.spare):
            self._is_abandoned = True
            self._write(good)

    def all_is_well_up_to(self, moment: int) -> None:
        """The losses have vouched for that moment's state."""
        if moment >= self._saved_at and not self._is_abandoned:
            self.remove()

    def _write(self, good: Kept) -> None:
        earlier, self._record.spare = self._record.spare, None
        try:
            self._save(self._path)
        except OSError as error:
            self._trainer.strategy.barrier()  # where the other ranks wait
            rank_zero_warn(f"The guard could not save a good state as {self._path!r}: {error}. Training goes on.")
        finally:
            self._record.spare = earlier
        if earlier != self._path:
            self.remove()
        self._record.spare, self._record.spare_step, self._holds = self._path, good.step, good

    def remove(self) -> None:
        """The file, if there is one."""
        if self._record.spare is not None:
            self._trainer.strategy.remove_checkpoint(self._record.spare)
        self._record.spare = self._holds = None

    @property
    def is_wanted(self) -> bool:
        """Whether a rollback has left the latest checkpoint's weights behind."""
        return self._is_abandoned

    def load(self) -> dict[str, Any] | None:
        """Put the weights and the optimizers' state of an earlier fit's spare in force. Returns that checkpoint."""
        trainer, strategy = self._trainer, self._trainer.strategy
        if (path := self._record.spare) is None:
            return None
        try:
            with ExitStack() as stack:
                for optimizer in trainer.optimizers:
                    stack.enter_context(Rates(optimizer).kept_through_a_load())
                checkpoint = strategy.load_checkpoint(path)
                strategy.load_model_state_dict(checkpoint, strict=trainer.lightning_module.strict_loading)
                strategy.load_optimizer_state_dict(checkpoint)
        except (OSError, ValueError, UnpicklingError) as error:
            rank_zero_warn(f"The guard could not load the good state {path!r}: {error}")
            return None
        return checkpoint
