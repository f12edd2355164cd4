"""The few earlier states that a run can go back to."""

import errno
import math
import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from torch import Tensor

from lightning_lrsched._guard.detector import YOUNG
from lightning_lrsched._guard.history import History
from lightning_lrsched._guard.record import Record
from lightning_lrsched._guard.updates import UpdateMonitor
from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched._lightning.learnt import LearntState, store_for
from lightning_lrsched._lightning.ranks import Ranks
from lightning_lrsched._lightning.run_length import batches_done
from lightning_lrsched._lightning.weights import size_of
from lightning_lrsched._reporting.console import Once
from lightning_lrsched._restore.storage import FolderStore

_SMALL = 2**21  # bytes of weights. So few are copied by count and not by the clock, which keeps such runs repeatable
_TIME_SHARE = 0.003
_WITH_OPTIMIZER = 3  # times the weights. The first state is taken before the optimizer has any


def check_folder(folder: str | os.PathLike[str] | None) -> None:
    """Raise unless files can be made in the folder. A full disk passes, since it may have room later."""
    try:
        if folder is not None:
            FolderStore(folder).close()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise


@dataclass
class RollbackPoint:
    """A copy of what training had learnt, with its place in the run and what the guard knew then."""

    state: LearntState
    batches: int
    step: int
    history: History
    norm_levels: dict[str, Tensor]
    weight_norm: float


class RollbackPoints:
    """Keeps at most three points: a recent good one, an older good one, and a new one that is not yet confirmed.

    Attributes:
        good: The confirmed points, oldest first.
        unconfirmed: A point that becomes good if the updates after it go well.
    """

    def __init__(
        self,
        trainer: Trainer,
        ranks: Ranks,
        record: Record,
        monitor: UpdateMonitor,
        folder: str | os.PathLike[str] | None,
    ) -> None:
        self._trainer, self._ranks, self._record, self._monitor, self._folder = trainer, ranks, record, monitor, folder
        self.good: list[RollbackPoint] = []
        self.unconfirmed: RollbackPoint | None = None
        self._next_at, self._last_age, self._once = 0.0, 0, Once()

    def is_due(self) -> bool:
        """Whether this rank can afford another point. Points are a tenth of the run's age apart, up to a limit."""
        age = self._record.history.age
        return not self._last_age < age < self._last_age + min(age // 10, YOUNG) and time.monotonic() >= self._next_at

    def _copy(self) -> LearntState:
        return LearntState(self._trainer, store_for(self._trainer, self._folder), self._monitor.buffers.is_learnt)

    def take(self, weight_norm: float, began: float | None = None) -> None:
        """Make the present state the unconfirmed point, if all ranks have room. `began` is when the work did."""
        began = time.monotonic() if began is None else began
        trainer, history, problem = self._trainer, self._record.history, None
        self.drop_unconfirmed()
        try:
            known = history, dict(self._monitor.spikes.levels), weight_norm
            self.unconfirmed = RollbackPoint(self._copy(), batches_done(trainer), trainer.global_step, *known)
        except OSError as error:
            problem = str(error)
        if (problem := self._ranks.first(problem)) is not None:
            self.drop_unconfirmed()
            self._once.warn(f"{problem}. Training goes on, and the guard keeps the states that it has, if any.", "full")
        is_small, self._last_age = size_of(trainer) <= _SMALL, history.age
        next_cost = (time.monotonic() - began) * (1 if trainer.global_step else _WITH_OPTIMIZER)
        self._next_at = 0.0 if is_small else began + next_cost / _TIME_SHARE

    def confirm(self) -> None:
        """Count the unconfirmed point as good."""
        if self.unconfirmed is None:
            return
        self.good.append(self.unconfirmed)
        self.unconfirmed = None
        if len(self.good) > 2:  # the oldest point stays a while, or it would never be much older than the next
            is_young = self.good[-1].history.age - self.good[0].history.age <= YOUNG
            self.good.pop(1 if is_young else 0).state.close()

    def start_over(self, weight_norm: float, step: int | None = None) -> None:
        """Make the present state the only good point. If it is an earlier point's state, `step` is that point's."""
        self.drop_after(-math.inf)
        self.take(weight_norm)
        if self.unconfirmed is not None and step is not None:
            batches = self._record.history.batches
            self.unconfirmed.step, self.unconfirmed.batches = step, int(batches[-1]) if len(batches) else 0
        self.confirm()

    @property
    def latest(self) -> RollbackPoint | None:
        """The latest good point."""
        return self.good[-1] if self.good else None

    def before(self, batches: float) -> RollbackPoint | None:
        """Return the latest good point from no later than this batch count, or else the oldest."""
        return next((each for each in self.good[::-1] if each.batches <= batches), self.good[0] if self.good else None)

    def go_back_to(self, point: RollbackPoint) -> None:
        """Restore the point, and drop all later points."""
        self.drop_after(point.batches)
        point.state.go_back()
        self._record.history, self._monitor.spikes.levels = point.history, dict(point.norm_levels)
        self._monitor.after_a_restore()

    @contextmanager
    def temporarily(self, point: RollbackPoint | None = None) -> Iterator[None]:
        """Give the model the point's state, if any, and restore the present state on the way out."""
        if self._trainer.world_size == 1:  # this makes room, but several ranks must keep the same points
            self.drop_unconfirmed()
        try:
            present = LearntState(self._trainer, store_for(self._trainer, self._folder))
        except OSError:  # saving a checkpoint takes as much host memory
            present = LearntState(self._trainer)
        history = self._record.history
        with closing(present):
            try:
                if point is not None:
                    point.state.put_back()
                    self._record.history = point.history
                yield
            finally:
                present.put_back()
                self._record.history = history

    def restart_histories(self, shift: float | None) -> None:
        """Stop judging the run by its earlier losses, also after a rollback. See `History.restarted`."""
        self._record.history = self._record.history.restarted(shift)
        for point in filter(None, (*self.good, self.unconfirmed)):
            point.history = point.history.restarted(shift)

    def drop_unconfirmed(self) -> None:
        """Free the unconfirmed point."""
        if self.unconfirmed is not None:
            self.unconfirmed.state.close()
            self.unconfirmed = None

    def drop_after(self, batches: float) -> None:
        """Free all points from later than this batch count."""
        self.drop_unconfirmed()
        while self.good and self.good[-1].batches > batches:
            self.good.pop().state.close()
