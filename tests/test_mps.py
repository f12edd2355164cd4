"""On Apple's GPUs, which have no float64."""

from dataclasses import replace

import pytest
from torch import nn

from lightning_lrsched import LRScheduleCallback, find_lr
from tests.guard.runs import at, guarded, poison
from tests.helpers import cosine
from tests.range_test.scenarios import SCENARIOS, SHORT, differences
from tests.test_accelerators import ROWS

pytestmark = pytest.mark.gpu("mps")
MPS = {"accelerator": "mps", "devices": 1}


def test_a_range_test_leaves_no_trace():
    assert differences(replace(SCENARIOS["plain"], trainer=lambda: MPS))[0] == []


def test_a_schedule_and_a_rollback():
    model, [event], _ = guarded(LRScheduleCallback(), at(65, poison), **MPS)
    assert event.cause == "not finite" and model.lrs[-1] == pytest.approx(0.01 * cosine(199, 200))


def test_find_lr_takes_rows_in_float64():
    assert len(find_lr(nn.Linear(8, 1), ROWS, device="mps", **SHORT).lrs) > 10
