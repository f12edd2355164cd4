"""The short way through the usual batch gives what the ordinary one does."""

import pytest
import torch

from lightning_lrsched import LRScheduleCallback
from lightning_lrsched._fit.cruise import Cruise
from tests.helpers import Model, cosine, fit, loader, our_warnings
from tests.package import CSVLogger, LearningRateMonitor, pl


def test_a_subclass_keeps_the_hooks_that_it_overrides():
    class Counting(LRScheduleCallback):
        def on_train_batch_start(self, *arguments):
            super().on_train_batch_start(*arguments)
            batches.append(arguments[-1])

    batches, model = [], Model()
    fit(model, Counting())
    assert batches == list(range(10)) and model.lrs == pytest.approx([cosine(tick, 10) for tick in range(10)])


def replace(trainer, _):
    model = trainer.lightning_module
    trainer.optimizers = [model.watched(torch.optim.SGD(model.parameters(), 1.0))]


def add_a_group(trainer, _):
    trainer.optimizers[0].add_param_group({"params": [torch.nn.Parameter(torch.zeros(1))], "lr": 1e-3})


def shorten(trainer, _):
    trainer.fit_loop.epoch_loop.max_steps = 8


def overwrite(trainer, _):
    trainer.optimizers[0].param_groups[0]["lr"] = 0.123


def reload(trainer, _):
    trainer.optimizers[0].load_state_dict(trainer.optimizers[0].state_dict())
    overwrite(trainer, _)


def drop_the_gradients(trainer, _):
    trainer.lightning_module.zero_grad()


def cool_down(_, schedule):
    schedule.cool_down(3)


class Validated(Model):
    def validation_step(self, batch, batch_idx):
        pass


def run(change, hook, place, total):
    """The change comes in the fifth batch, or in the validation after it."""
    model, schedule, monitor = Validated(), LRScheduleCallback(total=total), LearningRateMonitor("step")
    other, calls = pl.Callback(), []

    def act(*_):
        calls.append(None)
        if len(calls) == (1 if "validation" in hook else 5):
            change(model.trainer, schedule)

    setattr(model if place == "module" else other, hook, act)
    callbacks = [other, schedule, monitor] if place == "before" else [schedule, other, monitor]
    options = {"max_steps": 10, "val_check_interval": 7, "logger": CSVLogger("."), "log_every_n_steps": 1}
    with our_warnings() as texts:
        fit(model, callbacks, loader(12), loader(1), **options)
    return model.used, monitor.lrs, schedule.state_dict(), texts


@pytest.mark.parametrize("change", [replace, add_a_group, shorten, overwrite, reload, drop_the_gradients, cool_down])
@pytest.mark.parametrize(
    "hook",
    [
        "on_train_batch_start",
        "on_after_backward",
        "on_before_optimizer_step",
        "on_train_batch_end",
        "on_validation_end",
    ],
)
def test_a_change_in_mid_epoch_has_the_same_effect_without_it(change, hook, monkeypatch):
    cases = [("before", None), ("after", None), ("module", None), ("module", "80 samples")]
    with_it = [run(change, hook, *case) for case in cases]
    monkeypatch.setattr(Cruise, "suits", lambda driver: False)
    assert with_it == [run(change, hook, *case) for case in cases]
