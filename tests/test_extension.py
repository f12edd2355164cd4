"""A unit and a target are each one new file and its entry in a list, as docs/architecture.md says."""

import json
import shutil
from pathlib import Path

import pytest

from tests.helpers import ROOT, python

UNIT = """
from lightning_lrsched.schedules.clocks.measured import Measure


class Labels(Measure):
    name, plural, spellings = "label", "labels", ("label",)

    def amount_in(self, batch):
        return 2 * len(batch[1])


LABEL = Labels()
"""
TARGET = """
from lightning_lrsched._core.values.base import Value


class TrainerValue(Value):
    prefix = "run."

    def _roots(self):
        return (self._module.trainer,)
"""
# The new file with its text, and the file of the list with the list's last entry and the new one.
ADDED = [
    ("schedules/clocks/labels", UNIT, "LABEL", "schedules/clocks/__init__", "= [SAMPLE, TOKEN", "LABEL"),
    ("_core/values/trainer", TARGET, "TrainerValue", "_core/values/__init__", "= [GroupValue", "TrainerValue"),
]
SCRIPT = """
import json
from lightning_lrsched import LRRangeTestCallback, LRScheduleCallback, ValueScheduleCallback
from lightning_lrsched.schedules import Linear
from tests.helpers import Model, fit
from tests.package import TensorBoardLogger

test, model = LRRangeTestCallback(budget="20k labels", trials=3), Model()
clipping = ValueScheduleCallback("run.gradient_clip_val", Linear(1, 5), total="80 labels")
schedule = LRScheduleCallback("linear", total="160 Labels")
trainer = fit(model, [test, schedule, clipping], gradient_clip_val=1.0, logger=TensorBoardLogger("."))
json.dump([model.lrs, trainer.gradient_clip_val, test.result.updates], open("found.json", "w"))
"""


@pytest.mark.slow
def test_each_is_one_new_file():
    package = Path(shutil.copytree(ROOT / "lightning_lrsched", "lightning_lrsched"))
    for new, text, name, listing, last, entry in ADDED:
        (package / f"{new}.py").write_text(text)
        source = (package / f"{listing}.py").read_text().replace(last, f"{last}, {entry}")
        (package / f"{listing}.py").write_text(
            f"from lightning_lrsched.{new.replace('/', '.')} import {name}\n{source}"
        )
    python("-c", SCRIPT)
    rates, clipping, updates = json.loads(Path("found.json").read_text())
    assert rates == pytest.approx([1 - tick / 10 for tick in range(10)]) and clipping == 5
    assert updates <= 20_000 / 16
