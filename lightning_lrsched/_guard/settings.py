"""The guard's arguments."""

import os
from dataclasses import dataclass

from lightning_lrsched._core.reach import Reach


@dataclass(frozen=True)
class Settings:
    """The arguments of `LRGuardCallback`, checked and converted."""

    factor: float
    max_rollbacks: int
    monitor: str | None
    checkpoint_dir: str | os.PathLike[str] | None
    reach: Reach
    detect_jumps: bool
    spike_threshold: float | None = 10.0  # a guard that release 0.2 pickled lacks the field
