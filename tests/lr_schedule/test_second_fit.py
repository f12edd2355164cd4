"""Each fit starts from what it was given, and one that goes on loses nothing."""

from contextlib import suppress
from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler as sched

from lightning_lrsched import LRScheduleCallback
from tests.helpers import QUIET, Model, cosine, every_step, fit, loader, no_warning, one_warning, rates
from tests.lr_schedule.test_plateau import Stuck, halving
from tests.package import Trainer
from tests.range_test.test_apply import FOUND, finder

LINE = [1 - t / 4 for t in range(4)]


def go_on(trainer, model, epochs, data, val=None):
    trainer.fit_loop.max_epochs = epochs
    trainer.fit(model, data, val)


def wrapped_halving(**options):
    return LRScheduleCallback(lr_scheduler=partial(sched.ReduceLROnPlateau, patience=0, factor=0.5), **options)


@pytest.mark.parametrize("first_fold", ["finished", "resumed", "failed"])
def test_one_callback_for_several_folds(first_fold):
    fit(Model(), [LRScheduleCallback("linear"), every_step()], loader(4), max_steps=4)
    callback = LRScheduleCallback("linear")
    with suppress(ValueError):
        step = 4 if first_fold == "finished" else 2
        limit = {"max_epochs": -1} if first_fold == "failed" else {"max_steps": 4}
        fit(Model(), callback, loader(4), ckpt_path=f"ckpt/step={step}.ckpt", **limit)
    with no_warning():
        assert rates(callback, loader(4)) == LINE


@pytest.mark.parametrize("make", [halving, wrapped_halving, lambda: [finder(), wrapped_halving(lr=0.7)]])
@pytest.mark.parametrize("way", ["second fit", "idle fit, then a second", "idle fit, then a checkpoint"])
def test_a_fit_that_goes_on_keeps_the_drops_and_an_applied_rate(make, way):
    whole, model = rates(make(), loader(1), Stuck(), val=loader(1), max_epochs=6), Stuck()
    assert whole[-1] == whole[0] / 16
    with no_warning():
        trainer = fit(model, make(), loader(1), loader(1), max_epochs=3)
        if "idle" in way:
            go_on(trainer, model, 3, loader(1), loader(1))
        if "checkpoint" in way:
            trainer.save_checkpoint("last.ckpt")
            fit(model, make(), loader(1), loader(1), max_epochs=6, ckpt_path="last.ckpt")
        else:
            go_on(trainer, model, 6, loader(1), loader(1))
    assert model.lrs == pytest.approx(whole)


class HasARate(Model):
    def __init__(self):
        super().__init__()
        self.lr = 1.0

    def configure_optimizers(self):
        return self.watched(torch.optim.SGD(self.parameters(), self.lr))


@pytest.mark.parametrize("model", [Model, HasARate])
@pytest.mark.parametrize(
    "others",
    [list, *(lambda lr=lr: [LRScheduleCallback("constant", lr=lr)] for lr in (None, 0.7)), lambda: [wrapped_halving()]],
)
def test_a_second_fit_keeps_an_applied_rate(model, others):
    model = model()
    model.validation_step = lambda *_: model.log("val_loss", -model.global_step)
    with no_warning():
        go_on(fit(model, [finder(), *others()], loader(2), loader(1)), model, 2, loader(2), loader(1))
    assert model.lrs == pytest.approx([FOUND] * 4)


@pytest.mark.parametrize(("lr", "expected"), [(None, 0.01), (0.7, 0.7)])
def test_a_second_fit_takes_a_rate_that_the_module_was_given_meanwhile_unless_lr_is_set(lr, expected):
    model = HasARate()
    trainer = fit(model, LRScheduleCallback("constant", lr=lr), loader(1))
    model.lr = 0.01
    go_on(trainer, model, 2, loader(1))
    assert model.lrs[1] == pytest.approx(expected)


@pytest.mark.parametrize("lr", [1.0, 0.01])
@pytest.mark.parametrize("others", [list, lambda: [LRScheduleCallback("constant")]])
def test_a_rate_that_the_user_sets_after_a_suggestion_wins_even_if_it_is_the_first_one(lr, others):
    model = HasARate()
    trainer = fit(model, [finder(), *others()], loader(1))
    model.lr = lr
    with no_warning():
        go_on(trainer, model, 2, loader(1))
    assert [*model.lrs, model.lr] == pytest.approx([FOUND, lr, lr])


@pytest.mark.parametrize("make", [Model, lambda: Keeps(), lambda: Keeps(torch.tensor(0.1))])
@pytest.mark.parametrize("way", ["second fit", "checkpoint"])
def test_an_applied_rate_alone_outlasts_an_idle_fit(make, way):
    with no_warning():
        trainer = fit(model := make(), finder(), loader(1))
        go_on(trainer, model, 1, loader(1))
        if way == "checkpoint":
            trainer.save_checkpoint("last.ckpt")
            fit(model := make(), finder(), loader(1), max_epochs=2, ckpt_path="last.ckpt")
        else:
            go_on(trainer, model, 2, loader(1))
    assert model.lrs[-1] == pytest.approx(FOUND)


def test_a_second_fit_keeps_a_suggestion_that_was_applied_after_a_schedulers_drop():
    class Drops(Stuck):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = sched.ReduceLROnPlateau(optimizer, patience=0, factor=0.5)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val_loss"}

    trainer = fit(model := Drops(), finder(at_epochs=2), loader(1), loader(1), max_epochs=3)
    go_on(trainer, model, 4, loader(1), loader(1))
    assert model.lrs == pytest.approx([1, 1, FOUND, FOUND])


def test_a_second_fit_goes_on_with_a_wrapped_schedulers_momentum():
    whole, model = Model(), Model()
    fit(whole, LRScheduleCallback(lr_scheduler=sched.OneCycleLR, total=10), loader(5), max_epochs=2)
    go_on(fit(model, LRScheduleCallback(lr_scheduler=sched.OneCycleLR, total=10), loader(5)), model, 2, loader(5))
    assert (model.lrs, model.values("momentum")) == (whole.lrs, whole.values("momentum"))


def test_a_checkpoint_without_our_state_does_not_get_that_of_the_last_fit():
    fit(Model(), every_step(), loader(4))
    model = Model()
    trainer = fit(model, LRScheduleCallback("linear"), loader(4))
    trainer.fit(model, loader(4), ckpt_path="ckpt/step=2.ckpt")
    assert model.lrs[4:] == LINE[2:]


class Keeps(Model):
    def __init__(self, lr=0.1):
        super().__init__()
        self.kept = self.watched(torch.optim.SGD(self.parameters(), lr, momentum=0.5, weight_decay=0.25))

    def configure_optimizers(self):
        return self.kept


EARLIER_FITS = [
    lambda: LRScheduleCallback(),
    lambda: LRScheduleCallback(lr=0.7, momentum=(0.9, 0.8), weight_decay="linear"),
    lambda: LRScheduleCallback(lr_scheduler=sched.OneCycleLR),
    lambda: [finder(), LRScheduleCallback(warmup=2)],
]


@pytest.mark.parametrize("earlier", [*EARLIER_FITS, finder])
@pytest.mark.parametrize("lr", [None, 0.001])
def test_an_optimizer_that_the_module_keeps_starts_from_what_it_was_given(earlier, lr):
    model = Keeps()
    fit(model, earlier())
    model.used.clear()
    if lr:
        model.kept.param_groups[0]["lr"] = lr
    with no_warning():
        fit(model, LRScheduleCallback("linear"), loader(4))
    assert model.lrs == pytest.approx([(lr or 0.1) * share for share in LINE])
    assert (model.values("momentum"), model.values("weight_decay")) == ([0.5] * 4, [0.25] * 4)


@pytest.mark.parametrize("earlier", EARLIER_FITS)
def test_apply_finds_a_kept_optimizer_as_it_was_given(earlier):
    model = Keeps()
    fit(model, earlier())
    assert rates(finder(), loader(2), model)[-2:] == pytest.approx([FOUND] * 2)


def test_a_kept_optimizer_is_not_ruled_by_what_a_torch_scheduler_has_left():
    model = Keeps()
    sched.StepLR(model.kept, 1)
    model.kept.param_groups[0]["lr"] = 0.001
    assert rates(LRScheduleCallback("constant"), loader(1), model) == [0.001]


@pytest.mark.parametrize("earlier", [*EARLIER_FITS, finder])
@pytest.mark.parametrize("lr", [None, 0.25])
def test_a_users_tensor_starts_from_what_it_was_given(earlier, lr):
    rate = torch.tensor(0.5)

    class Shares(Model):
        def configure_optimizers(self):
            groups = [{"params": self.net[0].parameters()}, {"params": self.net[2].parameters(), "lr": rate / 2}]
            return self.watched(torch.optim.SGD(groups, rate))

    fit(Shares(), earlier())
    if lr:
        rate.fill_(lr)
    with no_warning():
        fit(model := Shares(), LRScheduleCallback("linear"), loader(4))
    assert model.lrs == [(lr or 0.5) * share for share in LINE] == [2 * half for half in model.values(group=1)]


def test_manual_ticks_of_one_fold_do_not_reach_the_next():
    callback = LRScheduleCallback("linear", interval="manual", total=4)
    first = fit(Model(), callback, max_epochs=0)
    callback.step()
    del first
    Trainer(**QUIET, max_epochs=1, callbacks=[callback], enable_checkpointing=False).fit(Model(), loader(1))
    assert callback.last_lr == [1]


def test_another_function_of_the_same_name_is_a_changed_plan():
    fit(Model(), [LRScheduleCallback(lambda p: cosine(p, 1)), every_step()])
    with one_warning("curve values was"):
        fit(Model(), LRScheduleCallback(lambda p: 1 - p), ckpt_path="ckpt/step=4.ckpt")


def test_the_default_rate_of_a_kept_optimizer_does_not_grow_from_fit_to_fit():
    model = Keeps()
    for _ in range(3):
        fit(model, finder(), loader(1))
        assert model.kept.defaults["lr"] == pytest.approx(FOUND)


def test_a_rate_that_the_user_sets_back_on_a_kept_optimizer_stays():
    trainer = fit(model := Keeps(), finder(), loader(1))
    model.kept.param_groups[0]["lr"] = 0.1
    go_on(trainer, model, 2, loader(1))
    assert model.lrs == pytest.approx([FOUND, 0.1])


def test_lr_is_in_force_again_where_a_second_fit_does_not_take_the_suggestion():
    trainer = fit(HasARate(), [finder(), LRScheduleCallback("constant", lr=0.7)], loader(1))
    go_on(trainer, fresh := HasARate(), 2, loader(1))
    assert fresh.lrs == pytest.approx([0.7])


@pytest.mark.parametrize("lr", [0.1, torch.tensor(0.1)])
@pytest.mark.parametrize("others", [list, lambda: [LRScheduleCallback(warmup=2)]])
def test_a_suggestion_that_is_applied_with_stop_after_is_meant_for_the_next_fit(lr, others):
    fit(model := Keeps(lr * 1), [finder(stop_after=True), *others()])
    assert rates(LRScheduleCallback("constant"), loader(1), model) == pytest.approx([FOUND])
