"""The guard's arguments."""

import os
from dataclasses import dataclass

from lightning_lrsched._core.reach import Reach


@dataclass(frozen=True)
class Settings:
    """As `LRGuardCallback` has read them."""

    factor: float
    max_rollbacks: int
    monitor: str | None
    checkpoint_dir: str | os.PathLike[str] | None
    reach: Reach
    detect_jumps: bool
