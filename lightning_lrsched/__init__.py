"""Learning-rate schedules, a range test and a guard against blow-ups, as PyTorch Lightning callbacks."""

from lightning_lrsched import _old_paths  # noqa: F401
from lightning_lrsched.callbacks.guard import LRGuardCallback
from lightning_lrsched.callbacks.range_test import LRRangeTestCallback
from lightning_lrsched.callbacks.schedule import LRScheduleCallback
from lightning_lrsched.callbacks.value import ValueScheduleCallback
from lightning_lrsched.find import find_lr
from lightning_lrsched.range_test.result import RangeTestResult
from lightning_lrsched.scheduler import make_scheduler
from lightning_lrsched.schedules.plateau import Plateau

__version__ = "0.2.0"

__all__ = [
    "LRGuardCallback",
    "LRRangeTestCallback",
    "LRScheduleCallback",
    "Plateau",
    "RangeTestResult",
    "ValueScheduleCallback",
    "find_lr",
    "make_scheduler",
]
