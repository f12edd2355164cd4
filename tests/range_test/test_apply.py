from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler as sched

from lightning_lrsched import LRRangeTestCallback, LRScheduleCallback
from lightning_lrsched.schedules import Piecewise
from tests.helpers import Model, every_step, fit, loader, our_warnings, rates
from tests.lr_schedule.test_hyperparameters import TwoParts, Unfreeze
from tests.package import ModelCheckpoint

FOUND = 0.3


def finder(found=FOUND, **options):
    return LRRangeTestCallback(num_steps=3, max_lr=1e-3, method=lambda *_: found, **{"apply": True, **options})


def assert_rescaled(applied, plain):
    peak = max(plain.lrs)
    for group in range(len(plain.ratios)):
        assert applied.values(group=group) == pytest.approx([lr * FOUND / peak for lr in plain.values(group=group)])


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "arguments",
    [
        {"warmup": 2},
        {"warmup": 2, "lr": 0.5, "end": 0.1},
        {"schedule": "one_cycle"},
        {"schedule": Piecewise([0, 4], [0.5, 2])},
        {"lr_scheduler": partial(sched.CosineAnnealingLR, eta_min=1e-5), "warmup": 2},
        {"lr_scheduler": partial(sched.OneCycleLR, max_lr=[0.05, 0.001])},
        {"lr_scheduler": lambda optimizer: sched.LambdaLR(optimizer, lambda t: min(t, 3))},
    ],
)
def test_the_suggestion_is_the_peak_of_our_schedule_also_after_a_resume(arguments, order):
    def run(callbacks, **options):
        model = Model(lr=1.5e-3, ratios=(1, 0.1))
        fit(model, [LRScheduleCallback(**arguments), *callbacks][::order], **options)
        return model

    plain, applied = run([]), run([finder(), every_step()])
    assert_rescaled(applied, plain)
    assert run([finder()], ckpt_path="ckpt/step=1.ckpt").lrs == applied.lrs[1:]


@pytest.mark.parametrize(
    "make",
    [
        None,
        lambda o: sched.OneCycleLR(o, [0.05, 0.005], 10),
        lambda o: sched.LambdaLR(o, lambda t: 7 * min(t + 1, 64 / (t + 1) ** 2)),
        lambda o: sched.CyclicLR(o, 0.001, 0.02, 3),
        lambda o: sched.SequentialLR(o, [sched.LinearLR(o, 0.1, 1, 3), sched.CosineAnnealingLR(o, 7, 1e-4)], [3]),
        lambda o: sched.ChainedScheduler([sched.ConstantLR(o, 0.5, 2), sched.ExponentialLR(o, 0.9)]),
    ],
)
def test_the_suggestion_is_the_peak_of_the_modules_scheduler_also_after_a_resume(make):
    class Scheduled(Model):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [{"scheduler": make(optimizer), "interval": "step"}] if make else []

    plain, applied, resumed = (Scheduled(lr=0.01, ratios=(1, 0.1)) for _ in range(3))
    fit(plain, [])
    with our_warnings() as caught:
        fit(applied, [finder(), every_step()])
    fit(resumed, finder(), ckpt_path="ckpt/step=2.ckpt")
    assert_rescaled(applied, plain)
    assert resumed.lrs == applied.lrs[2:] and not caught


def test_a_scheduler_that_cannot_be_rescaled_gets_a_warning():
    class Fixed(sched.LRScheduler):
        def get_lr(self):
            return [0.01]

    with pytest.warns(UserWarning, match="cannot rescale"):
        rates([finder(0.001), LRScheduleCallback(lr_scheduler=Fixed)])


def test_without_apply_the_configured_rate_is_the_peak():
    assert max(rates([finder(apply=False), LRScheduleCallback(warmup=2)], model=Model(lr=1.5e-3))) == 1.5e-3


def test_one_tensor_rate_shared_by_two_groups_is_rescaled_once():
    class Shared(Model):
        def configure_optimizers(self):
            groups = [{"params": part.parameters()} for part in (self.net[0], self.net[2])]
            return self.watched(torch.optim.SGD(groups, torch.tensor(0.01)))

    assert rates(finder(), loader(2), Shared()) == pytest.approx([FOUND] * 2)


class FastHead(Model):
    def __init__(self, learning_rate=1e-3):
        super().__init__()
        self.save_hyperparameters()
        self.lr = learning_rate

    def configure_optimizers(self):
        groups = [{"params": self.net[0].parameters()}, {"params": self.net[2].parameters(), "lr": 10 * self.lr}]
        return self.watched(torch.optim.SGD(groups, self.lr))


@pytest.mark.parametrize("lr", [None, 0.7])
def test_a_module_rebuilt_from_its_hparams_has_the_applied_rates(lr):
    model = FastHead()
    fit(model, [finder(), LRScheduleCallback("constant", lr=lr), every_step()])
    assert model.lr == model.hparams.learning_rate == FOUND / 10
    fit(
        FastHead(),
        [finder(), LRScheduleCallback("constant", lr=lr), every_step("resumed")],
        ckpt_path="ckpt/step=2.ckpt",
    )
    for path in ("ckpt/step=3.ckpt", "resumed/step=3.ckpt"):
        rebuilt = FastHead.load_from_checkpoint(path).configure_optimizers()
        assert [group["lr"] for group in rebuilt.param_groups] == pytest.approx([FOUND / 10, FOUND])


@pytest.mark.parametrize(("lr", "expected"), [(0.5, FOUND), (0.01, 0.01)])
@pytest.mark.parametrize("curve", [{"schedule": "constant"}, {"lr_scheduler": partial(sched.StepLR, step_size=99)}])
def test_on_resume_only_a_changed_lr_beats_the_suggestion(lr, expected, curve):
    rates([finder(), LRScheduleCallback(lr=0.5, **curve), every_step()])
    used = rates([finder(), LRScheduleCallback(lr=lr, **curve)], ckpt_path="ckpt/step=8.ckpt")
    assert used == pytest.approx([expected] * 2)


@pytest.mark.parametrize("order", [1, -1])
def test_a_second_test_after_unfreezing(order, tmp_path):
    answers, model = iter([0.3, 0.02, 0.02]), TwoParts()

    def run(model, **options):
        test = LRRangeTestCallback(num_steps=3, method=lambda *_: next(answers), apply=True, at_epochs=[0, 1])
        callbacks = [test, LRScheduleCallback("constant"), Unfreeze(1)][::order]
        fit(model, [*callbacks, ModelCheckpoint("ckpt", "{epoch}", save_top_k=-1)], loader(2), max_epochs=2, **options)
        return [(result.epoch, result.suggestion) for result in test.results]

    assert run(model) == [(0, 0.3), (1, 0.02)]
    assert model.lrs == [0.3, 0.3, 0.02, 0.02] and model.values(group=1) == pytest.approx([0.002] * 2)
    names = {path.name for path in (tmp_path / "lr_range_test").iterdir()}
    assert names == {"result.json", "curve.png", "result_epoch1.json", "curve_epoch1.png"}
    assert run(TwoParts(), ckpt_path="ckpt/epoch=0.ckpt") == [(0, 0.3), (1, 0.02)]


def test_a_scheduler_that_reads_the_modules_rate_is_not_scaled_twice():
    class Reads(Model):
        def configure_optimizers(self):
            optimizer, self.lr = super().configure_optimizers(), 0.01
            scheduler = sched.LambdaLR(optimizer, lambda t: self.lr * min(1, (t + 1) / 3))
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    assert rates(finder(), loader(4), Reads()) == pytest.approx([0.1, 0.2, 0.3, 0.3])
