"""Keep the few earlier states that a run can roll back to, and load such a state from a checkpoint.

A checkpoint holds that state under `good` in the guard's `state_dict`: its `step`, its `history`, and its tensors under
`ranks`, with one entry for each rank if the state is sharded. In a checkpoint folder, each rank has a file instead.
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
    import_training_state,
    load_training_state_from_checkpoint,
)
from lightning_lrsched._snapshot.storage import Folder, FolderStore
from lightning_lrsched.guard.detector import EARLY_UPDATES, History
from lightning_lrsched.guard.state import GuardState, history_from_dict
from lightning_lrsched.guard.updates import UpdateRecorder

_SMALL_MODEL_BYTES = 2**21  # such a model is copied regardless of the clock, which keeps its runs repeatable
_TIME_SHARE = 0.003  # of the training time that copying may take
_OPTIMIZER_STATE_FACTOR = 3  # the first point has no optimizer state yet, so later points cost so much more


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
    """Holds a copy of the training state, with its place in the run and the guard's measurements at that time."""

    state: TrainingState
    batches: int
    step: int
    history: History
    norm_levels: dict[str, Tensor]
    weight_norm: float


class RollbackPoints:
    """Keeps at most three points: a recent good point, an older good point, and a new point that is not confirmed.

    Attributes:
        good: The confirmed points, oldest first.
        unconfirmed: A point that becomes good if the updates after it go well.
    """

    def __init__(
        self, trainer: Trainer, ranks: RankGroup, state: GuardState, recorder: UpdateRecorder, folder: Folder | None
    ) -> None:
        self._trainer, self._ranks, self._state = trainer, ranks, state
        self._recorder, self._folder = recorder, folder
        self.good: list[RollbackPoint] = []
        self.unconfirmed: RollbackPoint | None = None
        self._next_time, self._last_age, self._warn = 0.0, 0, WarnOnce()

    def is_due(self) -> bool:
        """Return whether enough updates (a tenth of the run so far, up to 200) and time have passed for a new point."""
        age = self._state.history.age
        is_too_soon = self._last_age < age < self._last_age + min(age // 10, EARLY_UPDATES)
        return not is_too_soon and time.monotonic() >= self._next_time

    def take(self, weight_norm: float, began: float) -> None:
        """Make the present state the unconfirmed point, if all ranks have room. Its cost is the time since `began`."""
        trainer, history, problem = self._trainer, self._state.history, None
        self.drop_unconfirmed()
        try:
            state = TrainingState(trainer, choose_store(trainer, self._folder), self._recorder.buffers.is_trained)
            batches, levels = batches_done(trainer), dict(self._recorder.spikes.levels)
            self.unconfirmed = RollbackPoint(state, batches, trainer.global_step, history, levels, weight_norm)
        except OSError as error:
            problem = str(error)
        if (problem := self._ranks.first_value(problem)) is not None:
            self.drop_unconfirmed()
            self._warn("full", f"{problem}. Training goes on, and the guard keeps the states that it has, if any.")
        self._last_age = history.age
        next_cost = (time.monotonic() - began) * (1 if trainer.global_step else _OPTIMIZER_STATE_FACTOR)
        self._next_time = 0.0 if model_bytes(trainer) <= _SMALL_MODEL_BYTES else began + next_cost / _TIME_SHARE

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
        """Make the present state the only good point. Pass `step` if the state is that of an earlier step."""
        self.drop_after(-math.inf)
        self.take(weight_norm, time.monotonic())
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

    def roll_back_to(self, point: RollbackPoint) -> None:
        """Restore the point, and drop all later points."""
        self.drop_after(point.batches)
        point.state.roll_back()
        self._state.history, self._recorder.spikes.levels = point.history, dict(point.norm_levels)
        self._recorder.after_restore()

    @contextmanager
    def temporarily(self, point: RollbackPoint | None = None) -> Iterator[None]:
        """Give the model the state of `point`, if a point is given, and restore the present state on the way out."""
        if self._trainer.world_size == 1:  # dropping makes room, but several ranks must keep the same points
            self.drop_unconfirmed()
        try:
            present = TrainingState(self._trainer, choose_store(self._trainer, self._folder))
        except OSError:  # fall back to host memory, of which saving a checkpoint needs as much anyway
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


def rank_file(trainer: Trainer, folder: Folder) -> Path:
    """Return the path of this rank's tensors in a checkpoint that is a folder."""
    return Path(folder, f"lr_guard_rank_{trainer.global_rank}.pt")


def load_point(trainer: Trainer, ranks: RankGroup, good: dict[str, Any]) -> History | None:
    """Give the model the stored point's state, and return its history. Return None if any rank fails to load."""
    history, problem = None, None
    try:
        history = _load_version_1_file(trainer, good["file"]) if "file" in good else _load_tensors(trainer, good)
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
    if (problem := ranks.first_value(problem)) is not None:
        rank_zero_warn(
            "This checkpoint was saved while the run may have been failing, and the guard could not load the earlier"
            f" state that belongs to it ({problem}). The run goes on from the checkpoint's own weights."
        )
    return history if all(ranks.all_gather(history is not None)) else None


def _load_tensors(trainer: Trainer, good: dict[str, Any]) -> History:
    if good["ranks"] is None:
        tensors = torch.load(rank_file(trainer, str(trainer.ckpt_path)), weights_only=True)
    else:
        tensors = good["ranks"][trainer.global_rank if adapter_for(trainer).is_sharded else 0]
    import_training_state(trainer, tensors)
    return history_from_dict(good["history"])


def _load_version_1_file(trainer: Trainer, stored: str) -> History | None:
    """Load the second checkpoint that release 0.2 wrote, unless it was removed because the run proved healthy."""
    beside = os.path.join(os.path.dirname(str(trainer.ckpt_path)), os.path.basename(stored))  # if the folder has moved
    for path in dict.fromkeys([beside, stored]):
        try:
            state = load_training_state_from_checkpoint(trainer, path).get("callbacks", {}).get("LRGuardCallback")
        except FileNotFoundError:
            continue
        return GuardState.from_dict(state).history if state else History()
    return None
