"""The few earlier states that a run can go back to."""

import errno
import math
import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from lightning_lrsched._guard.detector import YOUNG
from lightning_lrsched._guard.history import History
from lightning_lrsched._guard.record import Record
from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched._lightning.learnt import LearntState
from lightning_lrsched._lightning.ranks import Ranks
from lightning_lrsched._lightning.run_length import batches_done
from lightning_lrsched._lightning.weights import size_of
from lightning_lrsched._reporting.console import Once
from lightning_lrsched._restore.storage import FolderStore

_SMALL = 2**21  # bytes of weights. So few are copied by count and not by the clock, which keeps such runs repeatable
_TIME_SHARE = 0.003
_WITH_OPTIMIZER = 3  # times the weights. The first state is taken before the optimizer has any


def require_a_folder(folder: str | os.PathLike[str] | None) -> None:
    """Raise unless files can be made there. A full disk may have room later."""
    try:
        if folder is not None:
            FolderStore(folder).close()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise


@dataclass
class Kept:
    """A state, with its place in the run, the losses that had led to it, and the norm of its weights."""

    state: LearntState
    moment: int
    step: int
    history: History
    norm: float


class States:
    """At most three: a recent good one, an older one, and one that the coming losses have yet to vouch for.

    Attributes:
        good: Oldest first.
    """

    def __init__(self, trainer: Trainer, ranks: Ranks, record: Record, folder: str | os.PathLike[str] | None) -> None:
        self._trainer, self._ranks, self._record, self._folder = trainer, ranks, record, folder
        self.good: list[Kept] = []
        self.on_trial: Kept | None = None
        self._next_at, self._last_age, self._once = 0.0, 0, Once()

    def is_due(self, age: int) -> bool:
        """Whether this rank can afford another. A run can spare a tenth of its age, up to a point."""
        return not self._last_age < age < self._last_age + min(age // 10, YOUNG) and time.monotonic() >= self._next_at

    def _copy(self) -> LearntState | None:
        """The present state, or None if any rank has no room for it."""
        state, problem = None, None
        try:
            state = LearntState(self._trainer, self._folder)
        except OSError as error:
            problem = str(error)
        if (problem := self._ranks.first(problem)) is None:
            return state
        if state is not None:
            state.close()
        self._once.warn(f"{problem}. Training goes on, and the guard keeps the states that it has, if any.", "full")
        return None

    def take(self, norm: float, began: float | None = None) -> None:
        """Put the present state on trial. `began` is when the work for it did."""
        began = time.monotonic() if began is None else began
        history = self._record.history
        self.drop_the_one_on_trial()
        if (state := self._copy()) is not None:
            self.on_trial = Kept(state, batches_done(self._trainer), self._trainer.global_step, history, norm)
        is_small, self._last_age = size_of(self._trainer) <= _SMALL, history.age
        next_cost = (time.monotonic() - began) * (1 if self._trainer.global_step else _WITH_OPTIMIZER)
        self._next_at = 0.0 if is_small else began + next_cost / _TIME_SHARE

    def vouch(self) -> None:
        """The one on trial is good."""
        if self.on_trial is None:
            return
        self.good.append(self.on_trial)
        self.on_trial = None
        if len(self.good) > 2:  # the older one stays a while, or it would never be much older
            is_young = self.good[-1].history.age - self.good[0].history.age <= YOUNG
            self.good.pop(1 if is_young else 0).state.close()

    @property
    def latest(self) -> Kept | None:
        """Of the good ones."""
        return self.good[-1] if self.good else None

    def go_back_to(self, kept: Kept) -> None:
        """For good."""
        self.drop_after(kept.moment)
        kept.state.go_back()
        self._record.history = kept.history

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Whatever becomes of the model and its history inside is undone. That needs no word with other ranks."""
        try:
            present = LearntState(self._trainer, self._folder)
        except OSError:  # saving a checkpoint takes as much host memory
            present = LearntState(self._trainer)
        history = self._record.history
        with closing(present):
            try:
                yield
            finally:
                present.put_back()
                self._record.history = history

    @contextmanager
    def in_force(self, kept: Kept) -> Iterator[None]:
        """Inside, the model has that state."""
        with self.set_aside():
            kept.state.put_back()
            self._record.history = kept.history
            yield

    def start_over(self, norm: float, step: int | None = None) -> None:
        """Make the present state the only good one. `step` is the earlier one whose weights these are."""
        self.drop_after(-math.inf)
        self.take(norm)
        if self.on_trial is not None and step is not None:
            moments = self._record.history.moments
            self.on_trial.step, self.on_trial.moment = step, int(moments[-1]) if len(moments) else 0
        self.vouch()

    def before(self, moment: float) -> Kept | None:
        """The latest good one from no later than that, or else the oldest."""
        return next((kept for kept in self.good[::-1] if kept.moment <= moment), self.good[0] if self.good else None)

    def drop_the_one_on_trial(self) -> None:
        """That also makes room for a passing copy."""
        if self.on_trial is not None:
            self.on_trial.state.close()
            self.on_trial = None

    def drop_after(self, moment: float) -> None:
        """All later ones."""
        self.drop_the_one_on_trial()
        while self.good and self.good[-1].moment > moment:
            self.good.pop().state.close()
