"""Other code changes the run in the fifth batch, from any hook, and the schedule goes on rightly."""

import pytest
import torch

from lightning_lrsched import LRScheduleCallback
from tests.helpers import Model, cosine, fit, loader, one_warning, our_warnings
from tests.package import pl

COSINE = [cosine(tick, 10) for tick in range(10)]
HOOKS = ["on_train_batch_start", "on_after_backward", "on_before_optimizer_step", "on_train_batch_end"]

from_each_hook = pytest.mark.parametrize("hook", HOOKS)
from_each_place = pytest.mark.parametrize("place", ["earlier callback", "later callback", "module"])


def test_a_subclass_keeps_the_hooks_that_it_overrides():
    class Counting(LRScheduleCallback):
        def on_train_batch_start(self, *arguments):
            super().on_train_batch_start(*arguments)
            batches.append(arguments[-1])

    batches, model = [], Model()
    fit(model, Counting())
    assert batches == list(range(10)) and model.lrs == pytest.approx(COSINE)


def train(change, hook, place):
    model, schedule, other, calls = Model(), LRScheduleCallback(), pl.Callback(), []

    def act(*_):
        calls.append(None)
        if len(calls) == 5:
            change(model.trainer, schedule)

    setattr(model if place == "module" else other, hook, act)
    fit(model, [other, schedule] if place == "earlier callback" else [schedule, other], loader(12), max_steps=10)
    return model


def without_the_fifth_and_sixth(lrs):
    """Which of those two updates a change reaches depends on the order of the hooks."""
    return lrs[:4] + lrs[6:]


@from_each_hook
@from_each_place
def test_a_new_optimizer_goes_on_along_the_curve(hook, place):
    def replace(trainer, _):
        model = trainer.lightning_module
        trainer.optimizers = [model.watched(torch.optim.SGD(model.parameters(), 1.0))]

    assert train(replace, hook, place).lrs == pytest.approx(COSINE)


@from_each_hook
@from_each_place
def test_a_new_group_keeps_its_ratio_to_the_first_groups_present_rate(hook, place):
    def add_a_group(trainer, _):
        lr = trainer.optimizers[0].param_groups[0]["lr"] / 1000
        trainer.optimizers[0].add_param_group({"params": [torch.nn.Parameter(torch.zeros(1))], "lr": lr})

    model = train(add_a_group, hook, place)
    assert model.lrs == pytest.approx(COSINE)
    assert model.values(group=1)[-4:] == pytest.approx([1e-3 * share for share in COSINE[-4:]])


@from_each_hook
@from_each_place
def test_a_shorter_run_gets_the_rest_of_the_curve_faster(hook, place):
    def shorten(trainer, _):
        trainer.fit_loop.epoch_loop.max_steps = 8

    with one_warning("`max_steps` was 10 and is 8"):
        lrs = train(shorten, hook, place).lrs
    start = 4 if (hook, place) == ("on_train_batch_start", "earlier callback") else 5
    rest = [cosine(start + tick * (10 - start) / (8 - start), 10) for tick in range(8 - start)]
    assert lrs == pytest.approx(COSINE[:start] + rest)


@from_each_hook
@from_each_place
@pytest.mark.parametrize("reloads", [False, True])
def test_an_overwritten_rate_is_named_and_lasts_one_update_at_most(hook, place, reloads):
    def overwrite(trainer, _):
        if reloads:
            trainer.optimizers[0].load_state_dict(trainer.optimizers[0].state_dict())
        trainer.optimizers[0].param_groups[0]["lr"] = 0.123

    with one_warning("has set `lr` of group 0 to 0.123"):
        lrs = train(overwrite, hook, place).lrs
    assert lrs.count(0.123) <= 1
    assert without_the_fifth_and_sixth(lrs) == pytest.approx(without_the_fifth_and_sixth(COSINE))


@from_each_hook
@from_each_place
def test_a_cooldown_falls_from_the_present_rate_to_zero(hook, place):
    with our_warnings():
        lrs = train(lambda _, schedule: schedule.cool_down(3), hook, place).lrs
    start = len(lrs) - 3
    assert start in (4, 5)
    assert lrs == pytest.approx(COSINE[:start] + [COSINE[start] * left / 3 for left in (3, 2, 1)])
