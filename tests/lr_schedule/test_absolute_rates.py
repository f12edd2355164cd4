"""`end_lr` and `warmup_start_lr`, and shares that seem to have been meant as absolute values."""

import pytest
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR

from lightning_lrsched import LRGuardCallback, LRRangeTestCallback, LRScheduleCallback, make_scheduler
from lightning_lrsched.schedules import Cosine, Linear
from lightning_lrsched.schedules.names import CURVES
from tests.guard.runs import at, guarded, poison
from tests.helpers import Model, cosine, every_step, fit, loader, no_warning, one_warning, rates
from tests.measured import Pair

ENDS = {"warmup": 2, "warmup_start_lr": 1e-4, "end_lr": 1e-3}


def expected(peak, updates=10):
    return [1e-4, (1e-4 + peak) / 2, *(1e-3 + (peak - 1e-3) * cosine(t, updates - 2) for t in range(updates - 2))]


def stepped(make, updates, lr=0.1):
    optimizer, used = torch.optim.SGD([torch.zeros(1)], lr), []
    scheduler = make(optimizer)
    for _ in range(updates):
        used.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return used


class Scheduled(Model):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": make_scheduler(optimizer, total=10, **ENDS), "interval": "step"}]


def finder(rate):
    return LRRangeTestCallback(num_steps=3, method=lambda *_: rate, apply=True)


def test_end_lr_is_torchs_eta_min():
    torchs = pytest.approx(stepped(lambda optimizer: CosineAnnealingLR(optimizer, 50, eta_min=1e-3), 50), rel=1e-12)
    with no_warning():
        assert rates(LRScheduleCallback(end_lr=1e-3), loader(50), Model(lr=0.1)) == torchs
        assert stepped(lambda optimizer: make_scheduler(optimizer, total=50, end_lr="1e-3"), 50) == torchs
        assert LRScheduleCallback(lr=0.1, end_lr=1e-3).preview(50).lr == torchs


@pytest.mark.parametrize("name", sorted(CURVES.keys() - {"constant", "inverse_sqrt", "exponential_growth"}))
def test_each_curve_takes_them_as_it_takes_the_shares(name):
    absolute = LRScheduleCallback(name, lr=0.1, momentum=(0.95, 0.85), **ENDS)
    shares = LRScheduleCallback(name, lr=0.1, momentum=(0.95, 0.85), warmup=2, warmup_start="0.1%", end="1%")
    found, wanted = (each.preview(epochs=4, batches_per_epoch=5) for each in (absolute, shares))
    assert found.lr == pytest.approx(wanted.lr) and found.momentum == pytest.approx(wanted.momentum)


def test_exponential_growth_takes_end_lr():
    assert LRScheduleCallback("exponential_growth", lr=0.25, end_lr=1).preview(2).lr == [0.25, 0.5]


def test_they_are_for_the_largest_group_of_all_optimizers():
    fit(model := Model(lr=0.1, ratios=(0.5, 1)), LRScheduleCallback(**ENDS))
    fit(pair := Pair(0.01, 0.1), LRScheduleCallback(optimizer_idx="all", **ENDS))
    assert model.values(group=1) == pytest.approx(expected(0.1)) == [2 * rate for rate in model.lrs]
    assert pair.lrs(1) == pytest.approx(expected(0.1)) == [10 * rate for rate in pair.lrs(0)]


@pytest.mark.parametrize("configured", [1e-6, 1.0])
@pytest.mark.parametrize("order", [1, -1])
def test_they_stay_put_under_apply_and_a_resume(order, configured):
    def run(*others, **options):
        callbacks = [finder(0.25), LRScheduleCallback(**ENDS)][::order]
        return rates([*callbacks, *others], model=Model(lr=configured), **options)

    with no_warning():
        assert run(every_step()) == pytest.approx(expected(0.25))
        assert run(ckpt_path="ckpt/step=1.ckpt") == pytest.approx(expected(0.25)[1:])


def test_also_in_make_scheduler():
    with no_warning():
        assert rates(finder(0.25), model=Scheduled()) == pytest.approx(expected(0.25))


def test_end_lr_stays_put_under_the_guards_cut():
    schedule, guard = LRScheduleCallback(end_lr=1e-4), LRGuardCallback()
    guarded(schedule, at(65, poison), guard=guard)
    assert len(guard.rollbacks) == 1 and schedule.last_lr == pytest.approx([1e-4])


def test_a_warmup_before_a_wrapped_scheduler_starts_at_it():
    for scheduler in ("OneCycleLR", "transformers.get_linear_schedule_with_warmup"):
        callback = LRScheduleCallback(lr_scheduler=scheduler, warmup=2, warmup_start_lr=1e-4)
        first, second, third, *_ = rates(callback, model=Model(lr=0.1))
        assert (first, second) == pytest.approx((1e-4, (1e-4 + third) / 2))


def test_an_end_above_the_suggestion_does_not_make_the_curve_rise():
    with one_warning("`end_lr=0.5` is above the peak rate"):
        assert rates([finder(0.25), LRScheduleCallback(end_lr=0.5)]) == pytest.approx([0.25] * 10)


def test_another_end_lr_at_a_resume_is_told():
    fit(Model(), [LRScheduleCallback(end_lr=0.1), every_step()])
    with one_warning("end lr was 0.1, is 0.2"):
        fit(Model(), LRScheduleCallback(end_lr=0.2), ckpt_path="ckpt/step=4.ckpt")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"end": 0, "end_lr": 1e-6}, "`end` is a share.*`end_lr`"),
        ({"warmup_start": 0.1, "warmup_start_lr": 0}, "`warmup_start` is a share.*`warmup_start_lr`"),
        ({"end_lr": -1}, "`end_lr` must be"),
        ({"end_lr": "1%"}, "`end_lr` must be"),
        ({"end_lr": 1e-6, "lr_scheduler": "StepLR"}, "`end_lr` and `lr_scheduler`"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        LRScheduleCallback(**arguments)


def test_a_cooldown_on_demand_ends_at_end_lr():
    with no_warning():
        assert rates(LRScheduleCallback("constant", end_lr=0.5, cool_down_for=2)) == [1, 0.75]


def test_a_rate_that_has_no_effect_is_told():
    with one_warning("no effect without a `warmup`"):
        LRScheduleCallback(warmup_start_lr=1e-6)
    with pytest.warns(UserWarning, match="`end_lr=1e-06` has no effect"):
        LRScheduleCallback("inverse_sqrt", end_lr=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"end": 1e-4}, "a rate of 1e-07.*`end_lr=0.0001`.*`end='0.01%'`"),
        ({"warmup": 2, "warmup_start": "1e-6"}, "`warmup_start_lr=1e-06`"),
        ({"schedule": Cosine(1e-3, 1e-5)}, "multiply the base rate.*`lr=1`"),
        ({"weight_decay": Cosine(0.04, 0.4)}, "multiplies.*0.0016 to 0.016.*ValueScheduleCallback"),
        ({"weight_decay": Linear(0.1, 0.2)}, "multiplies.*ValueScheduleCallback"),
    ],
)
def test_a_share_that_looks_like_an_absolute_value_is_told(arguments, message):
    with one_warning(message):
        fit(Model(lr=1e-3, weight_decay=0.04), LRScheduleCallback(**arguments))
    with one_warning(message):
        make_scheduler(Model(lr=1e-3, weight_decay=0.04).configure_optimizers(), total=10, **arguments)


@pytest.mark.parametrize(
    "arguments",
    [{"end": "0.01%"}, {"end": 0.01}, {"end": 1e-3}, {"weight_decay": Cosine(1, 10)}, {"weight_decay": Linear(0, 1)}],
)
def test_a_usual_share_is_not(arguments):
    with no_warning():
        fit(Model(lr=0.1, weight_decay=0.04), LRScheduleCallback(**arguments))
