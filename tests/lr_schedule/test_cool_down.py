import os
import pickle
from functools import partial

import pytest
import torch

from lightning_lrsched import LRScheduleCallback, Plateau
from lightning_lrsched.schedules import Chain, Constant, Cosine, Linear, StepDecay
from lightning_lrsched.schedules.names import CURVES
from tests.helpers import (
    Model,
    Unsized,
    console,
    cosine,
    every_step,
    fit,
    loader,
    no_warning,
    on_ranks,
    one_warning,
    our_warnings,
    rates,
)
from tests.lr_schedule.test_plateau import Stuck
from tests.measured import At, Pair, Reader, Time, texts
from tests.package import pl

SIZE = {"data": loader(10), "max_epochs": 4}


def line(top, bottom, updates):
    return [top + (bottom - top) * t / updates for t in range(updates)]


def cooled(arguments, at, duration=5, hook="on_train_batch_start", order=1, model=None, **options):
    schedule = LRScheduleCallback(**arguments)
    callbacks = [At(at, lambda _: schedule.cool_down(duration), hook), schedule][::order]
    return rates(callbacks, model=model, **{**SIZE, **options})


ENDS = {"triangular": 0.1, "trapezoid": 0.1, "exponential": 0.01}


@pytest.mark.parametrize(
    ("arguments", "end"),
    [
        *[({"schedule": name}, ENDS.get(name, 0)) for name in CURVES if not name.startswith("exponential")],
        ({"schedule": "exponential", "end": 0.01}, 0.01),
        ({"schedule": "exponential_growth", "end": 10}, 0),
        ({"schedule": "cosine", "end": 0.2}, 0.2),
        ({"schedule": StepDecay(5, 0.5)}, 0),
        ({"schedule": Linear(0, 1)}, 0),
        ({"schedule": Chain([Cosine(end=0.1), Constant(0.1)], ["90%"])}, 0.1),
        ({"schedule": lambda p: 1 - 0.7 * p}, 0.3),
        ({"schedule": "cosine", "interval": "batch", "frequency": 7}, 0),
        ({"schedule": "cosine", "warmup": 20}, 0),
        ({"lr_scheduler": "CosineAnnealingLR", "lr_scheduler_kwargs": {"eta_min": 0.05}, "warmup": 2}, 0.05),
        ({"lr_scheduler": "OneCycleLR", "lr_scheduler_kwargs": {"cycle_momentum": False}}, 0),
        ({"lr_scheduler": "transformers.get_linear_schedule_with_warmup", "warmup": 20}, 0),
    ],
)
def test_it_falls_straight_from_any_curve_and_stops(arguments, end):
    uncooled = rates(LRScheduleCallback(**arguments), **SIZE)
    with no_warning():
        assert cooled(arguments, 12) == pytest.approx(uncooled[:12] + line(uncooled[12], end, 5))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("hook", "at"), [("on_train_batch_end", 10), ("on_train_epoch_end", 10), ("on_train_epoch_start", 10)]
)
def test_any_hook_and_callback_order(hook, at, order):
    expected = [cosine(t, 40) for t in range(10)] + line(cosine(10, 40), 0, 5)
    assert cooled({}, at, hook=hook, order=order) == pytest.approx(expected)


def test_no_rate_changes_inside_a_window():
    lrs = cooled({}, 2, hook="on_after_backward", accumulate_grad_batches=2)
    assert lrs == pytest.approx([cosine(t, 20) for t in range(2)] + line(cosine(2, 20), 0, 5))


@pytest.mark.parametrize(
    ("duration", "arguments", "updates"),
    [
        *[("10%", {}, 4), ("0.5 epochs", {}, 5), ("6 batches", {}, 6), ("12 samples", {}, 6), ("3 s", {}, 3)],
        *[("10%", {"total": 20}, 2), (1, {"interval": "epoch"}, 10), ("10%", {"total": "60 samples"}, 3)],
    ],
)
@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_train_batch_end"])
def test_its_length_in_each_unit(duration, arguments, updates, hook):
    with Time.stopped(), no_warning():
        lrs = cooled({"schedule": "constant", **arguments}, 3, duration, hook, model=Reader(), data=texts(10))
    assert lrs == pytest.approx([1] * 3 + line(1, 0, updates))


def test_groups_keep_their_ratios_and_a_mirrored_momentum_follows():
    model = Model(ratios=(1, 0.1), momentum=0.9)
    cooled({"schedule": "constant", "warmup": 2, "momentum": (0.95, 0.85)}, 2, model=model)
    assert model.values("lr", 1)[2:] == pytest.approx(line(0.1, 0, 5))
    assert model.values("momentum")[2:] == pytest.approx(line(0.85, 0.95, 5))


def test_it_never_rises_to_the_end():
    assert cooled({"warmup": 20, "end": 0.5}, 2)[2:] == pytest.approx([0.1] * 5)


@pytest.mark.parametrize("arguments", [{"warmup": 20}, {"lr_scheduler": "CosineAnnealingLR"}, {"total": "99 samples"}])
@pytest.mark.parametrize("duration", [6, "12 samples", "6 s"])
@pytest.mark.parametrize("saved_at", [10, 13])
def test_a_resume_goes_on_with_it(arguments, duration, saved_at):
    schedule, size = LRScheduleCallback(**arguments), {"data": texts(10), "max_epochs": 4}
    start = At(10, lambda _: schedule.cool_down(duration), "on_train_batch_end")
    with Time.stopped(), no_warning():
        whole = rates([start, schedule, every_step()], model=Reader(), **size)
        resumed = rates(LRScheduleCallback(**arguments), model=Reader(), ckpt_path=f"ckpt/step={saved_at}.ckpt", **size)
    assert whole[10:] == pytest.approx(line(whole[10], 0, 6)) and resumed == pytest.approx(whole[saved_at:])


def test_branches_from_one_checkpoint_and_a_requeued_branch():
    fit(Model(), [LRScheduleCallback("constant", warmup=2), every_step()], max_steps=10)
    for updates in (4, 8):
        schedule, size = LRScheduleCallback("constant", warmup=2), {"max_steps": 100}
        schedule.cool_down(f"{updates} steps")
        schedule = pickle.loads(pickle.dumps(schedule))
        with no_warning(), console() as lines:
            lrs = rates([schedule, every_step(f"of{updates}")], ckpt_path="ckpt/step=10.ckpt", **size)
        assert lrs == pytest.approx(line(1, 0, updates)) and schedule.last_lr == [0]
        assert f"lr_schedule: cooling down from 1 to 0 over {updates} steps, and then the run stops" in lines
    again = partial(LRScheduleCallback, "constant", warmup=2, cool_down_for="8 steps")
    with no_warning():
        assert rates(again(), ckpt_path="ckpt/step=10.ckpt", **size) == pytest.approx(line(1, 0, 8))
        assert rates(again(), ckpt_path="of8/step=13.ckpt", **size) == pytest.approx(line(1, 0, 8)[3:])
    with one_warning("already finished its cooldown"):
        assert rates(again(), ckpt_path="of8/step=18.ckpt", **size) == []
    with no_warning():
        lrs = rates(LRScheduleCallback("linear", total=2, restart=True), ckpt_path="of8/step=18.ckpt", max_steps=20)
    assert lrs == [1, 0.5]


def test_another_duration_starts_from_the_present_rate():
    schedule = LRScheduleCallback("constant")
    calls = [At(0, lambda _: schedule.cool_down(10)), At(5, lambda _: schedule.cool_down(2), "on_train_batch_end")]
    assert rates([*calls, schedule], **SIZE) == pytest.approx(line(1, 0, 10)[:5] + line(0.5, 0, 2))


def test_without_a_stop_it_holds_the_end():
    schedule = LRScheduleCallback("wsd", end=0.25)
    with no_warning():
        lrs = rates([At(2, lambda _: schedule.cool_down(3, stop=False)), schedule], **SIZE)
    assert lrs == pytest.approx([1, 1, *line(1, 0.25, 3)] + [0.25] * 35)


def test_it_falls_from_a_rate_that_a_plateau_has_dropped():
    schedule = LRScheduleCallback(
        "constant", plateau=Plateau("val_loss", patience=0, factor=0.5), cool_down_before_stop=5
    )
    stopping = pl.callbacks.EarlyStopping("val_loss", patience=1)
    lrs = rates([schedule, stopping], loader(2), Stuck(), val=loader(1), max_epochs=20)
    assert lrs == pytest.approx([1] * 4 + line(0.5, 0, 5))


def test_several_optimizers_fall_together():
    model, schedule = Pair(), LRScheduleCallback("constant", optimizer_idx="all")
    fit(model, [At(4, lambda _: schedule.cool_down(4)), schedule])
    assert model.lrs(0)[2:] == pytest.approx(line(0.02, 0, 4)) and model.lrs(1)[2:] == pytest.approx(line(0.002, 0, 4))


def on_a_rank():
    data = texts(10, rows=1 + int(os.environ["LOCAL_RANK"]))
    return cooled({"schedule": "constant"}, 2, "12 samples", model=Reader(), data=data, strategy="ddp", devices=2)


def test_on_two_ranks():
    assert on_ranks(2, on_a_rank) == [[1, 1, *line(1, 0, 4)]] * 2


@pytest.mark.parametrize(
    ("arguments", "at", "duration", "options", "message"),
    [
        ({}, 38, 5, {}, "will end 2 steps into its cooldown of 5 steps"),
        ({}, 38, "1M tokens", {}, "has ended inside its cooldown of 1M tokens"),
        ({"warmup": 5}, 0, 5, {}, "begun at rate 0.*ckpt_path"),
        ({}, 2, 2, {"min_epochs": 2}, "after its cooldown.*min_epochs"),
    ],
)
def test_one_that_cannot_work_is_told(arguments, at, duration, options, message):
    with one_warning(message):
        cooled(arguments, at, duration, **options)


def test_one_that_never_begins_is_told():
    fit(Model(), [LRScheduleCallback("constant"), every_step()], max_steps=3)
    with one_warning("never began"):
        fit(Model(), LRScheduleCallback("constant", cool_down_for=5), max_steps=3, ckpt_path="ckpt/step=3.ckpt")


def test_bad_durations():
    for duration, message in {0: "above 0", "5m": "ambiguous"}.items():
        with pytest.raises(ValueError, match=message):
            LRScheduleCallback().cool_down(duration)
    with pytest.raises(ValueError, match="share of the run"):
        cooled({"schedule": "constant"}, 1, "10%", max_epochs=-1)


def test_a_tensor_rate_is_filled_in_place():
    model = Model(lr=torch.tensor(1.0))
    assert cooled({"schedule": "constant"}, 1, 4, model=model) == [1, *line(1, 0, 4)]


def test_an_epoch_of_a_stream_is_as_long_as_those_so_far():
    with no_warning():
        assert cooled({"schedule": "constant"}, 7, "1 epoch", data=Unsized(5)) == pytest.approx([1] * 7 + line(1, 0, 5))
    with one_warning("takes the 3 batches so far"):
        cooled({"schedule": "constant"}, 3, "1 epoch", "on_train_batch_end", data=Unsized(5))


def test_a_branch_with_another_curve_is_told():
    fit(Model(), [LRScheduleCallback("linear"), every_step()])
    with one_warning("curve was Linear.*is Constant.*The cooldown starts from that curve"):
        assert rates(LRScheduleCallback("constant", cool_down_for=4), ckpt_path="ckpt/step=5.ckpt") == line(1, 0, 4)
    with no_warning():
        lrs = rates(LRScheduleCallback("linear", cool_down_for=4), ckpt_path="ckpt/step=5.ckpt")
    assert lrs == pytest.approx(line(0.5, 0, 4))


def test_a_new_curve_behind_a_cooldown_is_told():
    schedule = LRScheduleCallback("constant")
    fit(Model(), [At(2, lambda _: schedule.cool_down(8)), schedule, every_step()])
    with our_warnings() as warnings:
        lrs = rates(LRScheduleCallback("linear"), ckpt_path="ckpt/step=5.ckpt")
    assert lrs == pytest.approx(line(1, 0, 8)[3:]) and any("cooldown still decides" in text for text in warnings)


def test_a_stop_that_swa_prevents_is_told():
    swa = pl.callbacks.StochasticWeightAveraging(0.1, swa_epoch_start=2)
    with one_warning("`StochasticWeightAveraging` has taken over"):
        fit(Model(), [LRScheduleCallback("constant", total=15, stop_at_total=True), swa], max_epochs=3)


def on_one_rank_only():
    schedule = LRScheduleCallback("constant")
    call = At(2, lambda trainer: trainer.is_global_zero and schedule.cool_down(30))
    return rates([call, schedule], loader(40), strategy="ddp", devices=2)


@pytest.mark.slow
def test_a_call_on_one_rank_only_is_an_error():
    assert "was not called on every rank" in on_ranks(2, on_one_rank_only)[0]
