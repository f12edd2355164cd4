"""Keep the few earlier states that a run can go back to, and store one of them in a checkpoint.

A checkpoint holds it under `good` in the guard's state, with its `step`, its `history`, and its tensors under `ranks`:
one entry for each rank if the state is sharded. If the checkpoint is a folder, each rank has a file there instead.
"""

import errno
import math
import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_lrsched._lightning.distributed import RankGroup
from lightning_lrsched._lightning.imports import Trainer, rank_zero_warn
from lightning_lrsched._lightning.run_length import batches_done
from lightning_lrsched._lightning.trainer import adapter_for
from lightning_lrsched._lightning.weights import model_bytes
from lightning_lrsched._reporting import WarnOnce
from lightning_lrsched._sandbox.training_state import (
    TrainingState,
    choose_store,
    export_training_state,
    import_training_state,
    load_training_state_from_checkpoint,
)
from lightning_lrsched._snapshot.storage import Folder, FolderStore
from lightning_lrsched.guard.detector import EARLY_UPDATES, History
from lightning_lrsched.guard.monitor import UpdateMonitor
from lightning_lrsched.guard.state import GuardState, history_as_data, history_from_data

_SMALL = 2**21  # bytes of weights. So few are copied by count and not by the clock, which keeps such runs repeatable
_TIME_SHARE = 0.003
_WITH_OPTIMIZER = 3  # times the weights. The first state is taken before the optimizer has any


def check_folder(folder: Folder | None) -> None:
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

    state: TrainingState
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
        ranks: RankGroup,
        state: GuardState,
        monitor: UpdateMonitor,
        folder: Folder | None,
    ) -> None:
        self._trainer, self._ranks, self._state, self._monitor, self._folder = trainer, ranks, state, monitor, folder
        self.good: list[RollbackPoint] = []
        self.unconfirmed: RollbackPoint | None = None
        self._next_at, self._last_age, self._warn = 0.0, 0, WarnOnce()

    def is_due(self) -> bool:
        """Whether this rank can afford another point. Points are a tenth of the run's age apart, up to a limit."""
        age = self._state.history.age
        return (
            not self._last_age < age < self._last_age + min(age // 10, EARLY_UPDATES)
            and time.monotonic() >= self._next_at
        )

    def _copy(self) -> TrainingState:
        return TrainingState(self._trainer, choose_store(self._trainer, self._folder), self._monitor.buffers.is_trained)

    def take(self, weight_norm: float, began: float | None = None) -> None:
        """Make the present state the unconfirmed point, if all ranks have room. `began` is when the check started."""
        began = time.monotonic() if began is None else began
        trainer, history, problem = self._trainer, self._state.history, None
        self.drop_unconfirmed()
        try:
            known = history, dict(self._monitor.spikes.levels), weight_norm
            self.unconfirmed = RollbackPoint(self._copy(), batches_done(trainer), trainer.global_step, *known)
        except OSError as error:
            problem = str(error)
        if (problem := self._ranks.first_value(problem)) is not None:
            self.drop_unconfirmed()
            self._warn("full", f"{problem}. Training goes on, and the guard keeps the states that it has, if any.")
        is_small, self._last_age = model_bytes(trainer) <= _SMALL, history.age
        next_cost = (time.monotonic() - began) * (1 if trainer.global_step else _WITH_OPTIMIZER)
        self._next_at = 0.0 if is_small else began + next_cost / _TIME_SHARE

    def confirm(self) -> None:
        """Count the unconfirmed point as good."""
        if self.unconfirmed is None:
            return
        self.good.append(self.unconfirmed)
        self.unconfirmed = None
        if len(self.good) > 2:  # the oldest point stays a while, or it would never be much older than the next
            is_young = self.good[-1].history.age - self.good[0].history.age <= EARLY_UPDATES
            self.good.pop(1 if is_young else 0).state.close()

    def start_over(self, weight_norm: float, step: int | None = None) -> None:
        """Make the present state the only good point. If it is an earlier point's state, `step` is that point's."""
        self.drop_after(-math.inf)
        self.take(weight_norm)
        if self.unconfirmed is not None and step is not None:
            batches = self._state.history.batches
            self.unconfirmed.step, self.unconfirmed.batches = step, int(batches[-1]) if len(batches) else 0
        self.confirm()

    @property
    def latest(self) -> RollbackPoint | None:
        return self.good[-1] if self.good else None

    def before(self, batches: float) -> RollbackPoint | None:
        """Return the latest good point from no later than this batch count, or else the oldest."""
        return next((each for each in self.good[::-1] if each.batches <= batches), self.good[0] if self.good else None)

    def go_back_to(self, point: RollbackPoint) -> None:
        """Restore the point, and drop all later points."""
        self.drop_after(point.batches)
        point.state.roll_back()
        self._state.history, self._monitor.spikes.levels = point.history, dict(point.norm_levels)
        self._monitor.after_restore()

    @contextmanager
    def temporarily(self, point: RollbackPoint | None = None) -> Iterator[None]:
        """Give the model the point's state, if any, and restore the present state on the way out."""
        if self._trainer.world_size == 1:  # this makes room, but several ranks must keep the same points
            self.drop_unconfirmed()
        try:
            present = TrainingState(self._trainer, choose_store(self._trainer, self._folder))
        except OSError:  # saving a checkpoint takes as much host memory
            present = TrainingState(self._trainer)
        history = self._state.history
        with closing(present):
            try:
                if point is not None:
                    point.state.restore()
                    self._state.history = point.history
                yield
            finally:
                present.restore()
                self._state.history = history

    def restart_histories(self, shift: float | None) -> None:
        """Stop judging the run by its earlier losses, also after a rollback. See `History.restarted`."""
        self._state.history = self._state.history.restarted(shift)
        for point in filter(None, (*self.good, self.unconfirmed)):
            point.history = point.history.restarted(shift)

    def drop_unconfirmed(self) -> None:
        if self.unconfirmed is not None:
            self.unconfirmed.state.close()
            self.unconfirmed = None

    def drop_after(self, batches: float) -> None:
        """Free all points from later than this batch count."""
        self.drop_unconfirmed()
        while self.good and self.good[-1].batches > batches:
            self.good.pop().state.close()


def export_point(trainer: Trainer, points: RollbackPoints, point: RollbackPoint) -> dict[str, Any]:
    """Return the point as plain data, with this rank's tensors."""
    with points.temporarily(point):
        tensors = export_training_state(trainer)
    return {"step": point.step, "history": history_as_data(point.history), "ranks": [tensors]}


def file_of_this_rank(trainer: Trainer, folder: Folder) -> Path:
    """Return the path of this rank's tensors in a checkpoint that is a folder."""
    return Path(folder, f"lr_guard_rank_{trainer.global_rank}.pt")


def load_point(trainer: Trainer, ranks: RankGroup, good: dict[str, Any]) -> History | None:
    """Give the model the stored point's state, and return its history. Return None if any rank cannot."""
    history, problem = None, None
    try:
        history = _load_the_file_of_version_1(trainer, good["file"]) if "file" in good else _load(trainer, good)
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
    if (problem := ranks.first_value(problem)) is not None:
        rank_zero_warn(
            "This checkpoint was saved while the run may have been failing, and the guard could not load the earlier"
            f" state that belongs to it ({problem}). The run goes on from the checkpoint's own weights."
        )
    return history if all(ranks.all_gather(history is not None)) else None


def _load(trainer: Trainer, good: dict[str, Any]) -> History:
    if good["ranks"] is None:
        tensors = torch.load(file_of_this_rank(trainer, str(trainer.ckpt_path)), weights_only=True)
    else:
        tensors = good["ranks"][trainer.global_rank if adapter_for(trainer).is_sharded else 0]
    import_training_state(trainer, tensors)
    return history_from_data(good["history"])


def _load_the_file_of_version_1(trainer: Trainer, stored: str) -> History | None:
    """Release 0.2 wrote a second checkpoint beside the first, and removed it once the run had proved healthy."""
    beside = os.path.join(os.path.dirname(str(trainer.ckpt_path)), os.path.basename(stored))  # if the folder has moved
    for path in dict.fromkeys([beside, stored]):
        try:
            state = load_training_state_from_checkpoint(trainer, path).get("callbacks", {}).get("LRGuardCallback")
        except FileNotFoundError:
            continue
        return GuardState.from_data(state).history if state else History()
    return None
