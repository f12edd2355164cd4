"""timm's own schedulers."""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec

import pytest
import torch

from lightning_lrsched import LRScheduleCallback
from tests.helpers import Model, fit, loader, no_warning, rates
from tests.lr_schedule.test_replace_scheduler import Scheduled
from tests.manual import rates_before_and_after

pytestmark = pytest.mark.integrations


@pytest.fixture
def timm(monkeypatch):
    """Its schedulers alone. The rest needs a torchvision that was built for this torch."""
    if (spec := find_spec("timm")) is None:
        pytest.skip("run `pip install --no-deps timm`")
    monkeypatch.setitem(sys.modules, "timm", module_from_spec(spec))
    return import_module("timm.scheduler")


def in_its_own_loop(make, epochs, batches):
    optimizer, used = torch.optim.SGD([torch.zeros(1)], 0.1), []
    scheduler = make(optimizer)
    for epoch in range(epochs):
        for batch in range(batches):
            used.append(optimizer.param_groups[0]["lr"])
            scheduler.step_update(batches * epoch + batch + 1)
        scheduler.step(epoch + 1)
    return pytest.approx(used, rel=1e-12)


def test_our_absolute_rates_are_its_lr_min_and_warmup_lr_init(timm):
    options = {"warmup_t": 10, "warmup_lr_init": 1e-5, "lr_min": 1e-4, "warmup_prefix": True, "t_in_epochs": False}
    expected = in_its_own_loop(lambda optimizer: timm.CosineLRScheduler(optimizer, 90, **options), 5, 20)
    callback = LRScheduleCallback(warmup=10, warmup_start_lr=1e-5, end_lr=1e-4)
    assert rates(callback, loader(20), Model(lr=0.1), max_epochs=5) == expected


@pytest.mark.parametrize("name", ["CosineLRScheduler", "PolyLRScheduler", "TanhLRScheduler"])
@pytest.mark.parametrize("has_prefix", [True, False])
@pytest.mark.parametrize("by_epoch", [True, False])
def test_a_wrapped_one_ends_with_the_run(timm, name, by_epoch, has_prefix):
    options = {"warmup_t": 2, "lr_min": 0.001, "t_in_epochs": by_epoch, "warmup_prefix": has_prefix}
    length = (5 if by_epoch else 15) - 2 * has_prefix
    expected = in_its_own_loop(lambda optimizer: getattr(timm, name)(optimizer, length, **options), 5, 3)
    config = {"class_path": f"timm.scheduler.{name}", "init_args": options}
    callback = LRScheduleCallback(lr_scheduler=config, interval="epoch" if by_epoch else "step")
    assert rates(callback, loader(3), Model(lr=0.1), max_epochs=5) == expected


def test_moving_over_keeps_each_rate(timm, used):
    before, after = rates_before_and_after("CosineLRScheduler", used)
    assert after == pytest.approx(before) and len(after) == 450


def test_a_replaced_one_gives_its_peak(timm):
    model = Scheduled(lambda optimizer: timm.CosineLRScheduler(optimizer, 10, warmup_t=3, warmup_lr_init=1e-6))
    with no_warning():
        fit(model, LRScheduleCallback("constant", replace_scheduler=True))
    assert model.lrs == [0.1] * 10
