"""The short ways through long runs and many groups give what the long ways would."""

from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler as sched

from lightning_lrsched import LRRangeTestCallback, LRScheduleCallback
from lightning_lrsched._reporting import preview
from tests.helpers import Model, cosine, fit, loader, our_warnings, untold
from tests.measured import At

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


@pytest.mark.parametrize("make", [*WITH_A_FORMULA, partial(sched.CosineAnnealingWarmRestarts, T_0=30)])
def test_a_sampled_preview_has_the_rates_of_single_steps(make, recwarn, capsys):
    found, rows = LRScheduleCallback(lr_scheduler=make).preview(200, points=13), stepped(make, 200)
    assert found.lr == pytest.approx([rows[step][0] for step in found.steps], rel=1e-9)
    assert len(found.steps) == 13 and not recwarn.list and capsys.readouterr().err == ""


def test_it_makes_one_step_for_each_point():
    STEPS.clear()
    found = LRScheduleCallback(lr_scheduler=partial(sched.LambdaLR, lr_lambda=counted)).preview(10**9, points=5)
    assert found.steps == STEPS and found.lr[-1] == 1e-9


def test_one_that_takes_long_shows_its_progress(monkeypatch, capsys):
    monkeypatch.setattr(preview, "_PATIENCE", 0)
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


@pytest.mark.parametrize(
    "make",
    [
        partial(sched.CosineAnnealingLR, T_max=10),
        partial(sched.LambdaLR, lr_lambda=[rising if index % 7 == 3 else counted for index in range(60)]),
        partial(sched.CyclicLR, base_lr=0.01, max_lr=[1 + index % 11 for index in range(60)], step_size_up=4),
        lambda o: sched.SequentialLR(o, [sched.LinearLR(o, total_iters=3), sched.LambdaLR(o, rising)], [3]),
        ByPlace,
    ],
)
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


def test_the_usual_batch_takes_two_hooks_and_an_epochs_first_takes_all():
    schedule, idle = LRScheduleCallback(), []
    watcher = Model()
    watcher.on_after_backward = lambda: idle.append(
        schedule.on_train_batch_start is schedule.on_before_backward is None
    )
    with untold():
        fit(watcher, schedule, loader(4), max_epochs=2)
    assert idle == [False, True, True, True] * 2 and callable(schedule.on_train_batch_start)
    assert watcher.lrs == pytest.approx([cosine(tick, 8) for tick in range(8)])


def test_a_subclass_keeps_the_hooks_that_it_overrides():
    class Counting(LRScheduleCallback):
        def on_train_batch_start(self, *arguments):
            super().on_train_batch_start(*arguments)
            batches.append(arguments[-1])

    batches, model = [], Model()
    fit(model, Counting())
    assert batches == list(range(10)) and model.lrs == pytest.approx([cosine(tick, 10) for tick in range(10)])


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_train_batch_end"])
@pytest.mark.parametrize("order", [1, -1])
def test_an_optimizer_that_comes_in_mid_epoch_has_the_curves_rate_at_its_first_update(hook, order):
    def replace(trainer):
        trainer.optimizers = [model.watched(torch.optim.SGD(model.parameters(), 1.0))]

    model = Model()
    with untold():
        fit(model, [LRScheduleCallback(), At(5, replace, hook)][::order])
    assert model.lrs == pytest.approx([cosine(tick, 10) for tick in range(10)])
