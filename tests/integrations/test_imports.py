"""Each case needs an interpreter of its own."""

import pytest

from tests.helpers import python
from tests.package import PACKAGES

pytestmark = pytest.mark.integrations

TRAINS = """
import {package} as pl, lightning_lrsched as ours, lightning_lrsched.cli
from {package}.demos.boring_classes import BoringModel
test = ours.LRRangeTestCallback(num_steps=3, method=lambda *_: 0.25, apply=True)
schedule = ours.LRScheduleCallback("linear", total=8, replace_scheduler=True)
pl.Trainer(max_steps=4, callbacks=[test, schedule], logger=False, accelerator="cpu").fit(BoringModel())
assert schedule.last_lr == [0.125] and isinstance(test, pl.Callback)
"""


@pytest.mark.parametrize("package", PACKAGES)
def test_the_other_package_may_be_missing(package):
    (other,) = {"lightning", "pytorch_lightning"} - {package.partition(".")[0]}
    assert "saved to" in python("-c", f"import sys; sys.modules[{other!r}] = None" + TRAINS.format(package=package))


@pytest.mark.parametrize("source", ["raise AttributeError('broken')", "__version__ = '1.9.5'"])
def test_the_other_package_may_be_broken_or_old(source, tmp_path):
    (tmp_path / "pytorch_lightning.py").write_text(source)
    assert "saved to" in python("-c", TRAINS.format(package=PACKAGES[0]))


def test_we_may_be_imported_first():
    assert "saved to" in python("-c", "import lightning_lrsched" + TRAINS.format(package=PACKAGES[1]))


@pytest.mark.parametrize("package", PACKAGES)
def test_the_users_logger_still_silences_lightning(package):
    silence = f"import logging, {package}; logging.getLogger({package!r}).setLevel('WARNING')"
    output = python("-c", silence + TRAINS.format(package=package))
    assert "GPU available" not in output and "saved to" not in output
