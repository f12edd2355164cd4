import math
import os
import pickle
import signal
from pathlib import Path

import pytest
import torch

from lightning_lrsched import LRGuardCallback, LRRangeTestCallback, LRScheduleCallback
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
    rates,
)
from tests.lr_schedule.test_cool_down import line
from tests.measured import At, Pair, Reader, Time, texts
from tests.package import EarlyStopping, ModelCheckpoint, pl


class Stalls(Model):
    """Its validation loss is the present rate, so that it stalls under a constant one and is best after a decay."""

    def __init__(self, **options):
        super().__init__(**options)
        self.validated_at = []

    def validation_step(self, batch, batch_idx):
        self.validated_at.append(self.global_step)
        self.log("val_loss", self.metric(), sync_dist=True)

    def metric(self):
        return float(self.trainer.optimizers[0].param_groups[0]["lr"])


def cooling(duration="25%", curve="constant", **options):
    return LRScheduleCallback(curve, cool_down_before_stop=duration, **options)


def stalled(*callbacks, model=None, patience=1, data=None, **options):
    model = model or Stalls()
    stopping = EarlyStopping("val_loss", patience=patience)
    fit(model, [stopping, *callbacks], data, loader(1), **{"max_epochs": -1, **options})
    return model


def stop(trainer):
    trainer.should_stop = True


def saved_step(path):
    return torch.load(path, weights_only=True)["global_step"]


@pytest.mark.parametrize(
    ("options", "stop_at"),
    [
        ({}, 20),
        ({"val_check_interval": 4}, 8),
        ({"check_val_every_n_epoch": 2}, 40),
        ({"check_val_every_n_epoch": None, "val_check_interval": 7}, 14),
        ({"accumulate_grad_batches": 2}, 10),
        ({"accumulate_grad_batches": 2, "val_check_interval": 3}, 3),
        ({"data": Unsized(10)}, 20),
    ],
)
def test_early_stopping_starts_it_and_the_best_checkpoint_is_from_its_end(options, stop_at):
    best, length = ModelCheckpoint(monitor="val_loss"), math.ceil(stop_at / 4)
    with no_warning():
        model = stalled(cooling(), best, **options)
    assert model.lrs == pytest.approx([1] * stop_at + line(1, 0, length))
    assert model.validated_at[-1] == saved_step(best.best_model_path) == stop_at + length
    assert best.best_model_score == 0


@pytest.mark.parametrize("period", [{"every_n_epochs": 7}, {"every_n_train_steps": 7}])
def test_a_periodic_checkpoint_is_saved_at_its_end_too(period):
    plain, with_last = ModelCheckpoint("plain", **period), ModelCheckpoint(save_last=True, **period)
    stalled(cooling(), plain)
    stalled(cooling(), with_last)
    assert saved_step(plain.best_model_path) == saved_step(with_last.last_model_path) == 25
    if pl.__version__ >= "2.6":  # 2.5.0 has saved this step as `last.ckpt` already, and saves no step twice
        assert saved_step(with_last.best_model_path) == 25


class Stuck(Stalls):
    def metric(self):
        return 1.0


def test_early_stopping_may_ask_again_during_it():
    assert stalled(cooling("2.5 epochs"), model=Stuck()).lrs == pytest.approx([1] * 20 + line(1, 0, 25))


@pytest.mark.parametrize("place", ["before", "after", "module"])
@pytest.mark.parametrize(
    "hook", ["on_train_batch_end", "on_validation_end", "on_train_epoch_end", "on_train_epoch_start"]
)
def test_other_code_may_ask_for_the_stop_in_any_hook(hook, place):
    model, asks = Stalls(), At(10, stop, hook)
    if place == "module":
        setattr(model, hook, lambda *_: getattr(asks, hook)(model.trainer))
    callbacks = {"before": [asks, cooling(4)], "after": [cooling(4), asks], "module": [cooling(4)]}[place]
    with no_warning():
        trainer = fit(model, callbacks, val=loader(1), max_epochs=9)
    assert model.lrs == pytest.approx([1] * 10 + line(1, 0, 4)) and trainer.current_epoch == 2
    assert model.validated_at == [10, 14]


@pytest.mark.parametrize(("options", "end"), [({"end": 0.1}, 0.1), ({"end_lr": 0.05}, 0.05)])
def test_it_falls_from_the_curve_to_its_end(options, end):
    with no_warning():
        lrs = rates([cooling(5, "cosine", **options), At(10, stop, "on_train_batch_end")], max_epochs=4)
        constant = rates([cooling(5, **options), At(10, stop, "on_train_batch_end")], max_epochs=4)
    curve = [end + (1 - end) * cosine(t, 40) for t in range(11)]
    assert lrs == pytest.approx(curve[:10] + line(curve[10], end, 5))
    assert constant[10:] == pytest.approx(line(1, end, 5))


@pytest.mark.parametrize(
    ("arguments", "limit"),
    [({}, {"max_epochs": 3}), ({}, {"max_steps": 30}), ({"total": 30, "stop_at_total": True}, {})],
)
def test_it_is_shortened_to_what_is_left_of_the_run(arguments, limit):
    with no_warning():
        assert stalled(cooling("90%", **arguments), **limit).lrs == pytest.approx([1] * 20 + line(1, 0, 10))


@pytest.mark.parametrize("options", [{"max_epochs": 2}, {"max_steps": 20}, {"max_epochs": 2, "data": Unsized(10)}])
def test_a_stop_at_the_trainers_limit_is_not_put_off(options):
    with no_warning():
        assert stalled(cooling(), **options).lrs == [1] * 20


def test_nor_is_that_of_max_time_of_a_signal_or_of_a_metric_that_is_not_finite():
    with Time.stopped():
        timed = rates(cooling(), texts(10), Reader(), max_epochs=9, max_time={"seconds": 6.5})
    signalled, broken = Model(), Stalls()
    with pytest.raises(SystemExit):
        fit(signalled, [cooling(), At(4, lambda _: os.kill(os.getpid(), signal.SIGTERM), "on_train_batch_end")])
    broken.metric = lambda: math.nan
    assert (timed, signalled.lrs, stalled(cooling(), model=broken).lrs) == ([1] * 7, [1] * 4, [1] * 10)


def test_nor_is_that_of_a_divergence_threshold():
    stopping = EarlyStopping("val_loss", divergence_threshold=0.5)
    assert rates([cooling(), stopping], model=Stalls(), val=loader(1), max_epochs=9) == [1] * 10


@pytest.mark.parametrize("duration", ["1 h", "1M samples"])
def test_one_in_another_unit_speeds_up_to_end_with_the_run(duration):
    with no_warning():
        assert stalled(cooling(duration), max_epochs=3).lrs == pytest.approx([1] * 20 + line(1, 0, 10))


def test_so_does_one_under_manual_optimization():
    fit(model := Pair(), [cooling(50, optimizer_idx="all"), At(8, stop, "on_train_batch_end")], max_steps=16)
    assert model.lrs(0) == pytest.approx([0.02] * 4 + line(0.02, 0, 4))


def test_max_time_cuts_it_short():
    with Time.stopped(), one_warning("has ended inside its cooldown"):
        callbacks = [cooling(10), At(4, stop, "on_train_batch_end")]
        lrs = rates(callbacks, texts(10), Reader(), max_epochs=9, max_time={"seconds": 6.5})
    assert lrs == pytest.approx([1] * 4 + line(1, 0, 10)[:3])


def test_a_curve_that_is_down_already_needs_none():
    assert len(stalled(cooling(5, "linear", total=5, end=0.1)).lrs) == 20


def test_it_begins_once_min_epochs_allows_the_stop():
    assert stalled(cooling(5), min_epochs=4).lrs == pytest.approx([1] * 40 + line(1, 0, 5))


@pytest.mark.parametrize("saved_at", [20, 23, 30])
def test_a_resume_goes_on_with_it(saved_at):
    """The checkpoint of step 20 is saved in the very hook in which the stop is asked for."""
    saves = every_step() if saved_at == 23 else ModelCheckpoint("ckpt", "{step}", save_top_k=-1)
    with no_warning():
        whole = stalled(cooling("75%"), saves, model=Stuck())
        again = pickle.loads(pickle.dumps(cooling("75%")))
        resumed = stalled(again, model=Stuck(), ckpt_path=f"ckpt/step={saved_at}.ckpt")
    assert whole.lrs[20:] == pytest.approx(line(1, 0, 15)) and resumed.lrs == whole.lrs[saved_at:]
    assert resumed.validated_at[-1] == 35


def test_the_run_stops_once_each_schedule_has_made_its_own():
    callbacks = [cooling(2), cooling(4, optimizer_idx=1), At(8, stop, "on_train_batch_end")]
    fit(model := Pair(), callbacks)
    assert model.lrs(0)[4:] == pytest.approx([0.02, 0.01, 0, 0]) and model.lrs(1)[4:] == pytest.approx(
        line(0.002, 0, 4)
    )


def test_beside_a_range_test_and_the_guard():
    test = LRRangeTestCallback(num_steps=3, method=lambda *_: 0.25, apply=True)
    assert stalled(test, cooling(), LRGuardCallback()).lrs == pytest.approx([0.25] * 20 + line(0.25, 0, 5))


def on_a_rank():
    options, best = {"strategy": "ddp", "devices": 2, "val_check_interval": 4}, ModelCheckpoint(monitor="val_loss")
    whole = stalled(cooling("50%"), best, every_step(), data=loader(20), **options)
    resumed = stalled(cooling("50%"), data=loader(20), ckpt_path="ckpt/step=9.ckpt", **options)
    return whole.lrs, resumed.lrs, Path(best.best_model_path).stem


def test_on_two_ranks_in_mid_epoch_and_across_a_resume():
    expected = [1] * 8 + line(1, 0, 4)
    assert on_ranks(2, on_a_rank) == [(expected, expected[9:], "epoch=1-step=12")] * 2


@pytest.mark.parametrize(
    ("curve", "options", "count"),
    [("cosine", {"max_epochs": 9}, 1), ("constant", {}, 1), ("cosine", {"max_steps": 22}, 0)],
)
def test_without_the_option_a_stop_high_on_the_curve_gets_one_line(curve, options, count):
    with console() as lines, no_warning():
        stalled(LRScheduleCallback(curve), model=Stuck(), **options)
    assert sum("cool_down_before_stop" in each for each in lines) == count


def test_a_bad_duration_is_refused_at_once():
    with pytest.raises(ValueError, match="`cool_down_before_stop` must be above 0"):
        cooling(0)
