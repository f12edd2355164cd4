"""A rollback point inside a checkpoint, so that a run that resumes from broken weights can still go back.

The guard's state holds it under `good`, with the point's `step` and `history`. Its tensors are under `ranks`, with one
entry for each rank if the state is sharded. If the checkpoint is a folder, each rank has a file in that folder instead.
"""

import os
from pathlib import Path
from typing import Any

import torch

from lightning_lrsched._guard.history import History
from lightning_lrsched._guard.points import RollbackPoint, RollbackPoints
from lightning_lrsched._guard.record import Record, history_as_data, history_from_data
from lightning_lrsched._lightning.engines import engine_of
from lightning_lrsched._lightning.exported import export_learnt, import_learnt, load_in_place
from lightning_lrsched._lightning.flavour import Trainer, rank_zero_warn
from lightning_lrsched._lightning.ranks import Ranks


def export_point(trainer: Trainer, points: RollbackPoints, point: RollbackPoint) -> dict[str, Any]:
    """Return the point as plain data, with this rank's tensors."""
    with points.temporarily(point):
        tensors = export_learnt(trainer)
    return {"step": point.step, "history": history_as_data(point.history), "ranks": [tensors]}


def file_of_this_rank(trainer: Trainer, folder: str | os.PathLike[str]) -> Path:
    """Return the path of this rank's tensors in a checkpoint that is a folder."""
    return Path(folder, f"lr_guard_rank_{trainer.global_rank}.pt")


def load_point(trainer: Trainer, ranks: Ranks, good: dict[str, Any]) -> History | None:
    """Give the model the stored point's state, and return its history. Return None if any rank cannot."""
    history, problem = None, None
    try:
        history = _load_the_file_of_version_1(trainer, good["file"]) if "file" in good else _load(trainer, good)
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
    if (problem := ranks.first(problem)) is not None:
        rank_zero_warn(
            "This checkpoint was saved while the run may have been failing, and the guard could not load the earlier"
            f" state that belongs to it ({problem}). The run goes on from the checkpoint's own weights."
        )
    return history if all(ranks.each(history is not None)) else None


def _load(trainer: Trainer, good: dict[str, Any]) -> History:
    if good["ranks"] is None:
        tensors = torch.load(file_of_this_rank(trainer, str(trainer.ckpt_path)), weights_only=True)
    else:
        tensors = good["ranks"][trainer.global_rank if engine_of(trainer).is_sharded else 0]
    import_learnt(trainer, tensors)
    return history_from_data(good["history"])


def _load_the_file_of_version_1(trainer: Trainer, stored: str) -> History | None:
    """Release 0.2 wrote a second checkpoint beside the first, and removed it once the run had proved healthy."""
    beside = os.path.join(os.path.dirname(str(trainer.ckpt_path)), os.path.basename(stored))  # if the folder has moved
    for path in dict.fromkeys([beside, stored]):
        try:
            state = load_in_place(trainer, path).get("callbacks", {}).get("LRGuardCallback")
        except FileNotFoundError:
            continue
        return Record.from_data(state).history if state else History()
    return None
