"""The short ways through long runs and many groups give what the long ways would."""

from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler as sched

from lightning_lrsched import LRRangeTestCallback, LRScheduleCallback
from lightning_lrsched.lr_schedule import preview
from tests.helpers import Model, fit, our_warnings

STEPS = []


def counted(step):
    STEPS.append(step)
    return 1 / (1 + step)


WITH_A_FORMULA = [
    partial(sched.ConstantLR, total_iters=40),
    partial(sched.CosineAnnealingLR, T_max=200, eta_min=0.01),
    partial(sched.CyclicLR, base_lr=0.1, max_lr=1, step_size_up=30, mode="triangular2"),
    partial(sched.ExponentialLR, gamma=0.98),
    partial(sched.LambdaLR, lr_lambda=counted),
    partial(sched.LinearLR, total_iters=70),
    partial(sched.MultiStepLR, milestones=[20, 111]),
    partial(sched.OneCycleLR, max_lr=1, total_steps=200),
    partial(sched.PolynomialLR, total_iters=150, power=2),
    partial(sched.StepLR, step_size=33),
]


def stepped(make, steps, bases=(1.0,)):
    """By torch alone."""
    optimizer = torch.optim.SGD([{"params": [torch.zeros(1)], "lr": base} for base in bases], momentum=0.9)
    scheduler, rows = make(optimizer), []
    for _ in range(steps):
        rows.append(scheduler.get_last_lr())
        optimizer.step()
        scheduler.step()
    return rows


WITHOUT = [
    partial(sched.CosineAnnealingWarmRestarts, T_0=30),
    partial(sched.MultiStepLR, milestones=[100.5]),
    partial(sched.LinearLR, total_iters=70.5),
]


@pytest.mark.parametrize("make", WITH_A_FORMULA + WITHOUT)
def test_a_sampled_preview_has_the_rates_of_single_steps(make, recwarn, capsys):
    found, rows = LRScheduleCallback(lr_scheduler=make).preview(200, points=13), stepped(make, 200)
    assert found.lr == pytest.approx([rows[step][0] for step in found.steps], rel=1e-9)
    assert len(found.steps) == 13 and not recwarn.list and capsys.readouterr().err == ""


def test_it_makes_one_step_for_each_point():
    STEPS.clear()
    found = LRScheduleCallback(lr_scheduler=partial(sched.LambdaLR, lr_lambda=counted)).preview(10**9, points=5)
    assert found.steps == STEPS and found.lr[-1] == 1e-9


def test_one_that_takes_long_shows_its_progress(monkeypatch, capsys):
    monkeypatch.setattr(preview, "_PROGRESS_BAR_DELAY", 0)
    LRScheduleCallback().preview(10)
    assert "Previewing the schedule" in capsys.readouterr().err


BASES = [0.95**index for index in range(60)]


class Wide(Model):
    def __init__(self, make):
        super().__init__()
        self.make_scheduler = make

    def configure_optimizers(self):
        weights = [self.parameters(), *([torch.nn.Parameter(torch.zeros(1))] for _ in BASES[1:])]
        groups = [{"params": each, "lr": base} for each, base in zip(weights, BASES, strict=True)]
        optimizer = self.watched(torch.optim.SGD(groups, momentum=0.9))
        return [optimizer], [{"scheduler": self.make_scheduler(optimizer), "interval": "step"}]


def rising(step):
    return 1 + min(step, 5)


class ByPlace(sched.LRScheduler):
    def get_lr(self):
        return [base * (rising(self.last_epoch) if index == 7 else 1) for index, base in enumerate(self.base_lrs)]


FOR_MANY_GROUPS = [
    partial(sched.CosineAnnealingLR, T_max=10),
    partial(sched.CosineAnnealingLR, T_max=10, eta_min=0.3),
    partial(sched.LinearLR, start_factor=5 / 16),
    partial(sched.LambdaLR, lr_lambda=[rising if index % 7 == 3 else counted for index in range(60)]),
    partial(sched.CyclicLR, base_lr=0.01, max_lr=[1 + index % 11 for index in range(60)], step_size_up=4),
    lambda o: sched.SequentialLR(o, [sched.LinearLR(o, total_iters=3), sched.LambdaLR(o, rising)], [3]),
    ByPlace,
]


@pytest.mark.parametrize("make", FOR_MANY_GROUPS)
def test_a_sweep_has_each_of_many_groups_at_the_ratio_of_its_peak(make):
    class Swept(Wide):
        def on_after_backward(self):
            swept.append([group["lr"] for group in self.trainer.optimizers[0].param_groups])

    swept, peaks = [], list(map(max, zip(*stepped(make, 10, BASES), strict=True)))
    fit(Swept(make), LRRangeTestCallback(min_lr=1e-3, num_steps=20, trials=0, stop_after=True))
    assert swept[0] == pytest.approx([1e-3 * peak / max(peaks) for peak in peaks])


@pytest.mark.parametrize("make", FOR_MANY_GROUPS)
@pytest.mark.parametrize("budget", [None, 80])
def test_apply_finds_the_peak_among_many_groups(make, budget):
    model, rows = Wide(make), stepped(make, 10, BASES)
    with our_warnings() as texts:
        fit(model, LRRangeTestCallback(num_steps=20, method=lambda *_: 0.25, apply=True, budget=budget))
    factor = 0.25 / max(map(max, rows))
    assert [[group["lr"] for group in groups] for groups in model.used] == [
        pytest.approx([rate * factor for rate in row]) for row in rows
    ]
    assert not any("scheduler" in text for text in texts)


def test_and_steps_only_a_few_of_a_kind():
    STEPS.clear()
    fit(Wide(partial(sched.LambdaLR, lr_lambda=counted)), LRRangeTestCallback(num_steps=20, trials=0, stop_after=True))
    assert STEPS.count(9) == 8
