import copy
import inspect
import sys

import pytest
import torch

from lightning_lrsched import LRRangeTestCallback, LRScheduleCallback, RangeTestResult, find_lr
from tests import cli_app
from tests.helpers import Model, console, fit, loader
from tests.package import Callback, EarlyStopping, LambdaCallback, LearningRateMonitor, ModelCheckpoint
from tests.range_test.scenarios import Net, Scenario, differences

SWEEP = {"min_lr": 1e-3, "max_lr": 1.0, "num_steps": 12, "trials": 0, "method": lambda *_: 0.1}


class Doubles(Callback):
    """Changes the batch and the gradients, draws random numbers and counts."""

    def __init__(self):
        self.calls = 0

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.calls += 1
        batch[0] = 2 * batch[0] + 0 * torch.rand(1)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        torch.nn.utils.clip_grad_norm_(module.parameters(), 0.1)

    def state_dict(self):
        return {"calls": self.calls}


class DoesItItself(Model):
    def loss(self, batch):
        return super().loss([2 * batch[0], batch[1]])


def losses(model, *callbacks, trainer=None, **options):
    torch.manual_seed(0)
    test = LRRangeTestCallback(**SWEEP, stop_after=True, **options)
    fit(model(), [*callbacks, test], **(trainer or {}))
    return test.result.losses


@pytest.mark.parametrize(
    "name",
    [
        lambda it: [it],
        lambda it: it,
        type,
        lambda it: [copy.deepcopy(it)],
        lambda it: f"{__name__}.Doubles",
        lambda it: "Doubles",
    ],
    ids=["instances", "an instance", "a class", "a copy", "a path", "a name"],
)
def test_the_curve_is_that_of_the_task_with_the_callback(name):
    expected, callback = losses(DoesItItself, trainer={"gradient_clip_val": 0.1}), Doubles()
    assert losses(Model, callback, with_callbacks=name(callback)) == pytest.approx(expected)
    assert losses(Model, Doubles()) == losses(Model) != pytest.approx(expected)


@pytest.mark.parametrize("order", [1, -1])
def test_they_are_restored(order):
    scenario = Scenario(callbacks=lambda: [Doubles()], test={"with_callbacks": [Doubles]})
    assert differences(scenario, order)[0] == []


def test_they_hear_batch_backward_and_optimizer_hooks_alone():
    heard = []

    def listener(log):
        hooks = [name for name in inspect.signature(LambdaCallback).parameters if name.startswith("on_")]
        return LambdaCallback(**{name: lambda *_, name=name: log(name) for name in hooks if "checkpoint" not in name})

    # The test cannot reach a closure, so the list keeps what was heard in it.
    named, other = listener(lambda name: "on_train_end" in vars(test) and heard.append(name)), listener(print)
    other.on_after_backward = lambda *_: heard.append("the other one")
    test = LRRangeTestCallback(**SWEEP, stop_after=True, loss_source="validation", with_callbacks=[named])
    fit(Net(), [named, other, test], val=loader(1))
    assert heard[:8] == [
        *("on_train_batch_start", "on_before_zero_grad", "on_before_backward", "on_after_backward"),
        *("on_before_optimizer_step", "on_train_batch_end", "on_validation_batch_start", "on_validation_batch_end"),
    ]
    assert heard == heard[:8] * len(test.result.lrs)


@pytest.mark.parametrize("kept", [None, [Doubles]])
def test_the_console_names_a_silent_callback_that_works_on_gradients(kept):
    others = [Doubles(), LRScheduleCallback(), LambdaCallback(on_train_batch_end=print), LearningRateMonitor()]
    with console() as lines:
        fit(Model(), [LRRangeTestCallback(**SWEEP, with_callbacks=kept), *others], loader(2), logger=True)
    (line,) = (line for line in lines if "suggested lr" in line)
    assert ("tested without Doubles (see `with_callbacks`)" in line) == ("without" in line) == (kept is None)


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ([torch.nn.Identity], "takes callbacks"),
        ("nowhere.Mixup", "Cannot import `with_callbacks`"),
        ("Mixpu", "Mixpu, but the Trainer has only"),
        ([Doubles], "Doubles, but the Trainer has only"),
        ([LambdaCallback()], "none of the Trainer's 2"),
        ([ModelCheckpoint], "would save its weights"),
        ([LRScheduleCallback], "would set its rates"),
    ],
)
def test_a_wrong_entry_is_refused_before_training(wanted, message):
    model, others = Model(), [LambdaCallback(), LambdaCallback(), LRScheduleCallback(), ModelCheckpoint()]
    with pytest.raises(ValueError, match=message):
        fit(model, [LRRangeTestCallback(with_callbacks=wanted, at_epochs=1), *others], max_epochs=2)
    assert model.used == []


def test_find_lr_needs_them_named_only_once():
    def run(model, **options):
        torch.manual_seed(0)
        return find_lr(model(), loader(), **SWEEP, device="cpu", **options).losses

    expected = run(DoesItItself, trainer_kwargs={"gradient_clip_val": 0.1})
    assert run(Model, with_callbacks=[Doubles()]) == pytest.approx(expected) == run(Model, with_callbacks=Doubles)
    with pytest.raises(ValueError, match="Pass an instance"):
        run(Model, with_callbacks=EarlyStopping)


@pytest.mark.parametrize("entry", ["{}", "[{}]", "[{{class_path: {}}}]"])
def test_from_the_command_line_and_its_saved_config(entry, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["app"])
    path = f"{__name__}.Doubles"
    flags = [f"--trainer.callbacks+={path}", "--lr_range_test.num_steps=12", "--lr_range_test.trials=0"]
    with console() as lines:
        cli_app.main(["fit", *flags, f"--lr_range_test.with_callbacks={entry.format(path)}"], short=True)
        cli_app.main(["fit", "--config=lightning_logs/version_0/config.yaml"], short=True)
    first, second = (RangeTestResult.load(f"lightning_logs/version_{n}/lr_range_test/result.json") for n in (0, 1))
    assert first == second and "saved to" in str(lines) and "tested without" not in str(lines)


@pytest.mark.parametrize("stop_after", [False, True])
def test_a_later_callback_may_prepare_something_for_the_step(stop_after):
    class Prepares(Callback):
        def on_train_batch_start(self, trainer, module, *_):
            module.weight = 1.0

    class Needs(Model):
        def loss(self, batch):
            return self.weight * super().loss(batch)

    test = LRRangeTestCallback(num_steps=3, method=lambda *_: 0.25, apply=True, stop_after=stop_after)
    trainer = fit(model := Needs(), [test, Prepares(), LRScheduleCallback("constant")])
    assert test.result.applied and model.lrs == [0.25] * (0 if stop_after else 10) and len(trainer.callbacks) == 3
