"""Learning-rate schedules and a range test that leaves no trace, as PyTorch Lightning callbacks."""

from lightning_lrsched.find import find_lr
from lightning_lrsched.range_test.callback import LRRangeTestCallback
from lightning_lrsched.range_test.result import RangeTestResult
from lightning_lrsched.schedules.plateau import Plateau
from lightning_lrsched.scheduling.callback import LRScheduleCallback

__all__ = ["LRRangeTestCallback", "LRScheduleCallback", "Plateau", "RangeTestResult", "find_lr"]
