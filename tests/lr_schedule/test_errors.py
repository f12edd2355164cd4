import pytest
import torch
import transformers
from torch.optim.lr_scheduler import OneCycleLR, StepLR

from lightning_lrsched import LRScheduleCallback, Plateau
from lightning_lrsched.schedules import Linear
from tests.helpers import Model, Unsized, fit


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"interval": "stpe"}, "Did you mean 'step'.*'step', 'batch', 'epoch', 'manual'"),
        ({"schedule": "cosnie"}, "Did you mean 'cosine'.*'one_cycle'"),
        ({"schedule": "step"}, "StepDecay"),
        ({"schedule": StepLR}, "goes in `lr_scheduler=`"),
        ({"schedule": "exponential"}, "`end=0.01`"),
        ({"schedule": "cosine", "lr_scheduler": StepLR}, "Give one of them"),
        ({"warmup": 1.0}, "ambiguous"),
        ({"warmup": -1}, "negative"),
        ({"total": 0}, "above 0"),
        ({"frequency": 0}, "1 or more"),
        ({"lr": "fast"}, "`lr` must be a finite number"),
        ({"end": -0.1}, "`end`"),
        ({"momentum": (0.9, 1.5)}, "from 0 to 1"),
        ({"momentum": "cosine"}, "curve of absolute values"),
        ({"momentum": (0.9, 0.8), "momentum_interval": "epoch"}, "need a curve"),
        ({"weight_decay": 0.01}, "on the optimizer"),
        ({"plateau": "val_loss"}, "takes a `Plateau`"),
        ({"lr_scheduler": "torch.optim.lr_scheduler.StepRL"}, "Did you mean 'StepLR'"),
        ({"lr_scheduler": "nowhere.StepLR"}, "Cannot import"),
        ({"lr_scheduler": StepLR, "lr_scheduler_kwargs": {"gama": 1}}, "Did you mean 'gamma'"),
        ({"lr_scheduler_kwargs": {"gamma": 1}}, "exactly one"),
    ],
)
def test_errors_at_construction(arguments, message):
    with pytest.raises(ValueError, match=message):
        LRScheduleCallback(**arguments)


def test_a_plateau_factor_of_one_is_refused():
    with pytest.raises(ValueError, match="between 0 and 1"):
        Plateau("loss", factor=1)


class HasItsOwnScheduler(Model):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [StepLR(optimizer, 1)]


class HasNoRate(Model):
    def configure_optimizers(self):
        return transformers.Adafactor(self.parameters(), lr=None)


@pytest.mark.parametrize(
    ("arguments", "model", "options", "message"),
    [
        ({"warmup": 11}, Model, {}, "11 steps, longer than the 10"),
        ({"warmup": "11 steps", "interval": "epoch"}, Model, {}, "longer than"),
        ({}, Model, {"max_epochs": -1}, "neither `max_epochs` nor `max_steps`.*`total=`"),
        ({"interval": "manual"}, Model, {}, "`total=`"),
        ({"warmup": "1 epoch"}, Model, {"data": Unsized(3), "max_steps": 9}, "Write it in steps"),
        ({"optimizer_idx": 1}, Model, {}, "returned 1 optimizer"),
        ({}, HasItsOwnScheduler, {}, "Keep only the optimizer"),
        ({}, HasNoRate, {}, "no learning rate"),
        ({"momentum": (0.95, 0.85)}, lambda: Model(torch.optim.Adagrad), {}, "Adagrad has neither"),
        ({"momentum": Linear(0.5, 2)}, Model, {}, "within 0 and 1"),
        ({"momentum": 0.9, "lr_scheduler": OneCycleLR}, Model, {}, "cycle_momentum=False"),
    ],
)
def test_errors_before_the_first_batch(arguments, model, options, message):
    model = model()
    with pytest.raises(ValueError, match=message):
        fit(model, LRScheduleCallback(**arguments), **options)
    assert model.trainer.fit_loop.total_batch_idx == -1


def test_fast_dev_run_takes_a_long_warmup():
    assert fit(Model(), LRScheduleCallback(warmup=500), fast_dev_run=2).global_step == 2


def test_two_callbacks_on_one_optimizer():
    class Subclass(LRScheduleCallback):
        pass

    with pytest.raises(RuntimeError, match="more than one stateful callback"):
        fit(Model(), [LRScheduleCallback(), LRScheduleCallback("linear")])
    with pytest.raises(ValueError, match="own `optimizer_idx`"):
        fit(Model(), [LRScheduleCallback(), Subclass()])
