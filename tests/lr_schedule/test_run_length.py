"""Runs that turn out longer or shorter than planned: the rate goes on without a jump, and ends with the run."""

from itertools import islice

import pytest
import torch
from torch.optim import lr_scheduler as sched
from torch.utils.data import DataLoader

from lightning_lrsched import LRScheduleCallback, Plateau
from lightning_lrsched.schedules import Chain, Milestones, StepDecay
from tests.helpers import (
    QUIET,
    Model,
    Unsized,
    cosine,
    every_step,
    fit,
    loader,
    no_warning,
    on_ranks,
    one_warning,
    rates,
)
from tests.lr_schedule.test_clocks import ByHand
from tests.package import Callback, ModelCheckpoint, Trainer


class Overstates:
    """A batch sampler whose `len` is not what it yields."""

    def __init__(self, claimed, real):
        self.claimed, self.real = claimed, real

    def __len__(self):
        return self.claimed

    def __iter__(self):
        return islice(([index] * 4 for index in range(self.claimed)), self.real)


def overstated(claimed, real):
    return DataLoader(loader(claimed).dataset, batch_sampler=Overstates(claimed, real))


def every_epoch(folder="ckpt"):
    return ModelCheckpoint(folder, "{epoch}", save_top_k=-1)


def from_to_zero(start, updates):
    return [start * (1 - t / updates) for t in range(updates)]


class StopsItsEpochs(Model):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == 4 else None


@pytest.mark.parametrize(
    ("data", "model", "options", "planned"),
    [
        (overstated(8, 4), Model, {}, 32),
        (Unsized(4), Model, {"limit_train_batches": 100}, 400),
        (loader(8), StopsItsEpochs, {}, 32),
    ],
)
def test_epochs_that_are_shorter_than_len_said(data, model, options, planned):
    callback = LRScheduleCallback("linear")
    with one_warning(f"total was {planned} steps, is 16 steps.*trained on 4 batches"):
        used = rates(callback, data, model(), max_epochs=4, **options)
    assert used == pytest.approx(from_to_zero(1, planned)[:4] + from_to_zero(1 - 4 / planned, 12))
    assert callback.last_lr == [0]


@pytest.mark.parametrize("interval", ["step", "batch"])
def test_a_last_window_that_lightning_drops_is_not_planned_for(interval):
    with one_warning("fitted to the run"):
        used = rates(
            LRScheduleCallback("linear", interval=interval), overstated(8, 5), max_epochs=4, accumulate_grad_batches=2
        )
    assert len(used) == 8 and used == sorted(used, reverse=True) and 0 < used[-1] < 0.25


def test_a_short_epoch_is_told_although_it_is_the_only_one():
    with one_warning("ended after 4 of the 8 planned steps.*trained on 4 batches"):
        rates(LRScheduleCallback("linear"), overstated(8, 4))


@pytest.mark.parametrize(
    ("arguments", "options"),
    [({}, {"max_steps": 12}), ({"interval": "epoch"}, {"max_epochs": 3}), ({"total": 12}, {"max_epochs": 3})],
)
def test_a_plan_that_does_not_rest_on_len_is_left_alone(arguments, options):
    with no_warning():
        used = rates(LRScheduleCallback("linear", **arguments), overstated(5, 4), **options)
    assert used == pytest.approx([1 - (t // 4 * 4 if "interval" in arguments else t) / 12 for t in range(12)])


def test_a_warmup_in_steps_keeps_its_length_and_places_in_epochs_theirs():
    with one_warning("fitted"):
        used = rates(LRScheduleCallback("linear", warmup=5), Unsized(3), max_epochs=3, limit_train_batches=100)
    assert used == pytest.approx([0, 0.2, 0.4, 0.6, 0.8, *from_to_zero(1, 4)])
    with one_warning("fitted"):
        used = rates(LRScheduleCallback(Milestones(["2 epochs"], 0.5)), overstated(8, 3), max_epochs=3)
    assert used == [1] * 6 + [0.5] * 3


def test_a_resume_remembers_how_long_an_epoch_really_is():
    with one_warning("fitted"):
        whole = rates([LRScheduleCallback(), every_epoch()], overstated(8, 4), max_epochs=4)
    for epoch in range(3):
        with no_warning():
            resumed = rates(LRScheduleCallback(), overstated(8, 4), max_epochs=4, ckpt_path=f"ckpt/epoch={epoch}.ckpt")
        assert resumed == whole[4 * epoch + 4 :]


def test_a_plateau_on_a_training_metric_sees_the_end_of_a_short_epoch():
    class Stalls(Model):
        def training_step(self, batch, batch_idx):
            self.log("score", 1.0, on_step=False, on_epoch=True, batch_size=4)
            return self.loss(batch)

    callback = LRScheduleCallback("constant", plateau=Plateau("score", patience=0, factor=0.5))
    assert rates(callback, overstated(4, 3), Stalls(), max_epochs=4)[::3] == [1, 1, 0.5, 0.25]


def test_a_loader_that_is_reloaded_longer():
    class Grows(Model):
        def train_dataloader(self):
            return loader(2 if self.current_epoch < 2 else 6)

    model = Grows()
    trainer = Trainer(
        **QUIET, max_epochs=4, reload_dataloaders_every_n_epochs=1, callbacks=[LRScheduleCallback("linear")]
    )
    with one_warning("total was 8 steps, is 16 steps"):
        trainer.fit(model)
    assert model.lrs == pytest.approx(from_to_zero(1, 8)[:4] + from_to_zero(0.5, 12))


def test_accumulation_that_a_callback_changes_by_hand():
    class Doubles(Callback):
        def on_train_epoch_start(self, trainer, module):
            trainer.accumulate_grad_batches = 1 + (trainer.current_epoch > 0)

    with one_warning("an epoch had 4 updates and now has 2"):
        used = rates([LRScheduleCallback("linear"), Doubles()], loader(4), max_epochs=4)
    assert used == pytest.approx(from_to_zero(1, 16)[:4] + from_to_zero(0.75, 6))


@pytest.mark.parametrize("batches", [2, 32])
@pytest.mark.parametrize("interval", ["step", "batch"])
@pytest.mark.parametrize(
    ("arguments", "at_epoch"),
    [
        ({}, lambda e: cosine(e, 10)),
        ({"warmup": "10%"}, lambda e: cosine(e - 1, 9)),
        ({"warmup": 8}, lambda e: cosine(e - 1, 9)),
        ({"warmup": "6 epochs"}, lambda e: e / 6 if e < 6 else cosine(e - 6, 4)),
        ({"total": "8 epochs", "end": 0.5}, lambda e: 0.5 + cosine(e, 8) / 2),
        ({"schedule": StepDecay("2 epochs", 0.5)}, lambda e: 0.5 ** (e // 2)),
        ({"schedule": Chain(["constant", "linear"], ["6 epochs"])}, lambda e: min(1, 1 - (e - 6) / 4)),
    ],
)
def test_a_resume_at_another_batch_size_keeps_the_progress(batches, interval, arguments, at_epoch):
    def run(size, *callbacks, **options):
        schedule = LRScheduleCallback(interval=interval, **arguments)
        return rates([schedule, *callbacks], loader(size, 1), max_epochs=10, **options)

    run(8, every_epoch())
    with one_warning(f"an epoch had 8 updates and now has {batches}"):
        used = run(batches, every_epoch("again"), ckpt_path="ckpt/epoch=4.ckpt")
    assert used == pytest.approx([at_epoch(5 + t / batches) for t in range(5 * batches)])
    with no_warning():
        assert run(batches, ckpt_path="again/epoch=6.ckpt") == used[2 * batches :]


def test_a_wrapped_scheduler_keeps_its_progress_too():
    def run(size, *callbacks, **options):
        schedule = LRScheduleCallback(lr_scheduler=sched.CosineAnnealingLR)
        return rates([schedule, *callbacks], loader(size), max_epochs=10, **options)

    run(8, every_epoch())
    with one_warning("fitted"):
        assert run(2, ckpt_path="ckpt/epoch=4.ckpt") == pytest.approx([cosine(t, 20) for t in range(10, 20)])


def test_optimization_by_hand_keeps_its_progress_too():
    rates([LRScheduleCallback("linear"), every_epoch()], loader(8), ByHand(), max_epochs=4)
    with one_warning("fitted"):
        used = rates(LRScheduleCallback("linear"), loader(2), ByHand(), max_epochs=4, ckpt_path="ckpt/epoch=1.ckpt")
    assert used == pytest.approx(from_to_zero(0.5, 4))


def test_steps_without_an_end_go_on_past_the_run_that_was_planned():
    rates([LRScheduleCallback(StepDecay(2, 0.5)), every_epoch()], loader(2), max_epochs=2)
    with no_warning():
        used = rates(LRScheduleCallback(StepDecay(2, 0.5)), loader(8), max_epochs=2, ckpt_path="ckpt/epoch=0.ckpt")
    assert used == [0.5 ** (t // 2) for t in range(2, 10)]


@pytest.mark.parametrize("step", [22, 25, 30, 35, 39])
@pytest.mark.parametrize("change", [{"data": loader(10)}, {"data": loader(40)}, {"accumulate_grad_batches": 3}])
def test_a_resume_in_mid_epoch_at_another_size_ends_with_the_run(step, change):
    run = {"data": loader(20), "max_epochs": 4}
    rates([LRScheduleCallback("linear"), every_step()], **run)
    with one_warning("fitted"):
        used = rates(LRScheduleCallback("linear"), ckpt_path=f"ckpt/step={step}.ckpt", **run | change)
    assert used == pytest.approx(from_to_zero(1 - step / 80, len(used)))


def test_a_new_batch_size_with_a_new_rate_and_a_limit_that_makes_up_for_it_is_one_warning():
    rates([LRScheduleCallback("linear", lr=1), every_step()], loader(8), max_steps=32)
    with one_warning(r"lr was 1\.0, is 2\.0.*total was 32 steps, is 24 steps"):
        used = rates(LRScheduleCallback("linear", lr=2), loader(4), max_steps=24, ckpt_path="ckpt/step=16.ckpt")
    assert used == pytest.approx(from_to_zero(1, 8))


def test_a_longer_run_at_another_batch_size_follows_the_longer_curve():
    rates([LRScheduleCallback("linear"), every_epoch()], loader(8), max_epochs=2)
    with one_warning("fitted"):
        used = rates(LRScheduleCallback("linear"), loader(2), max_epochs=4, ckpt_path="ckpt/epoch=1.ckpt")
    assert used == pytest.approx(from_to_zero(0.5, 4))


def test_a_restarted_curve_is_not_restarted_by_another_batch_size():
    def run(size, *callbacks, **options):
        return rates([LRScheduleCallback("linear", restart=True), *callbacks], loader(size), max_epochs=4, **options)

    run(8, every_epoch())
    assert run(2, ckpt_path="ckpt/epoch=1.ckpt") == pytest.approx(from_to_zero(0.5, 4))


def _resumed_on_two_ranks():
    return rates(
        LRScheduleCallback("linear"), loader(8), max_epochs=4, strategy="ddp", devices=2, ckpt_path="ckpt/epoch=1.ckpt"
    )


def test_a_resume_on_more_processes_keeps_the_progress():
    rates([LRScheduleCallback("linear"), every_epoch()], loader(8), max_epochs=4)
    assert on_ranks(2, _resumed_on_two_ranks) == [pytest.approx(from_to_zero(0.5, 8))] * 2


@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize("epoch", [0, 1])
def test_the_extra_batch_of_a_resume_under_max_steps_does_not_delay_an_epochs_drop(window, epoch):
    def run(*callbacks, **options):
        schedule = LRScheduleCallback("linear", interval="epoch")
        return rates([schedule, *callbacks], loader(2 * window), max_steps=8, accumulate_grad_batches=window, **options)

    assert run(every_epoch()) == [1 - t // 2 / 4 for t in range(8)]
    with no_warning():
        assert run(ckpt_path=f"ckpt/epoch={epoch}.ckpt") == [1 - t // 2 / 4 for t in range(2 * epoch + 2, 8)]


def test_the_rest_of_an_epoch_that_a_stop_has_cost_is_planned_for():
    class Stops(Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = trainer.global_step == 3

    trainer = fit(Model(), [LRScheduleCallback("linear"), Stops()], max_epochs=2)
    trainer.save_checkpoint("stopped.ckpt")
    with one_warning("total was 20 steps, is 13 steps"):
        used = rates(LRScheduleCallback("linear"), max_epochs=2, ckpt_path="stopped.ckpt")
    assert used == pytest.approx(from_to_zero(0.85, 10))


def test_an_optimizer_that_is_restored_without_our_keys_gets_its_bases_from_our_state():
    """A sharded checkpoint fills only the keys that a fresh optimizer has."""
    model = Model(weight_decay=0.1)
    fit(model, [LRScheduleCallback("linear", lr=0.5, weight_decay="linear"), every_step()])
    checkpoint = torch.load("ckpt/step=4.ckpt", weights_only=True)
    groups = checkpoint["optimizer_states"][0]["param_groups"]
    groups[0] = {key: value for key, value in groups[0].items() if not key.startswith("lrsched_")}
    torch.save(checkpoint, "bare.ckpt")
    resumed = Model(weight_decay=0.1)
    fit(resumed, LRScheduleCallback("linear", lr=0.5, weight_decay="linear"), ckpt_path="bare.ckpt")
    assert (resumed.lrs, resumed.values("weight_decay")) == (model.lrs[4:], model.values("weight_decay")[4:])


@pytest.mark.parametrize(
    "arguments",
    [
        {"schedule": "linear", "total": 32},
        {"schedule": Milestones([24])},
        {"lr_scheduler": "MultiStepLR", "lr_scheduler_kwargs": {"milestones": [24]}},
    ],
)
def test_a_plan_in_steps_that_a_shorter_run_will_not_get_through(arguments):
    whole = rates([LRScheduleCallback(**arguments), every_epoch()], loader(8), max_epochs=4)
    with one_warning("has 20 steps and not 32.*will not come as far"):
        assert (
            rates(LRScheduleCallback(**arguments), loader(4), max_epochs=4, ckpt_path="ckpt/epoch=0.ckpt")
            == whole[8:20]
        )
    with one_warning("has 16 steps and not 32"):
        fit(Model(), LRScheduleCallback(**arguments), overstated(8, 4), max_epochs=4)


def test_a_resume_does_not_tell_again_of_epochs_that_are_as_short_as_before():
    with one_warning("fitted"):
        fit(Model(), [LRScheduleCallback(Milestones(["2 epochs"])), every_epoch()], overstated(8, 5), max_epochs=4)
    with no_warning():
        callback = LRScheduleCallback(Milestones(["2 epochs"]))
        assert rates(callback, overstated(8, 5), max_epochs=4, ckpt_path="ckpt/epoch=2.ckpt") == [0.1] * 5
