"""Learning-rate schedules, a range test and a guard against blow-ups, as PyTorch Lightning callbacks."""

from lightning_lrsched import _old_pickles
from lightning_lrsched.guard.callback import LRGuardCallback
from lightning_lrsched.lr_schedule.callback import LRScheduleCallback
from lightning_lrsched.lr_schedule.make_scheduler import make_scheduler
from lightning_lrsched.range_test.callback import LRRangeTestCallback
from lightning_lrsched.range_test.find_lr import find_lr
from lightning_lrsched.range_test.result import RangeTestResult
from lightning_lrsched.schedules.plateau import Plateau
from lightning_lrsched.value_schedule.callback import ValueScheduleCallback

__version__ = "0.3.0"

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


_old_pickles.register_old_modules()
