import math
import random

import pytest
import torch

from lightning_lrsched import LRScheduleCallback
from lightning_lrsched.schedules import Milestones
from tests.helpers import QUIET, Model, cosine, every_step, fit, loader, our_warnings, rates
from tests.lr_schedule.test_clocks import ByHand, Ticks
from tests.package import Callback, ModelCheckpoint, Trainer


class SavesFirst(Callback):
    """Unlike `ModelCheckpoint`, Lightning does not move it behind the other callbacks."""

    def on_train_batch_end(self, trainer, *_):
        trainer.save_checkpoint(f"ckpt/step={trainer.global_step}.ckpt")


@pytest.mark.parametrize("saver", [every_step, SavesFirst])
@pytest.mark.parametrize("interval", ["step", "batch", "epoch"])
def test_a_resume_has_the_unbroken_runs_rates(saver, interval):
    def callback():
        return LRScheduleCallback(warmup="6 steps", interval=interval, momentum=(0.9, 0.5))

    whole = rates([saver(), callback()], loader(8), max_epochs=3)
    for step in (5, 8, 13):
        with our_warnings() as caught:
            assert rates(callback(), loader(8), max_epochs=3, ckpt_path=f"ckpt/step={step}.ckpt") == whole[step:]
        assert not caught


def reference_positions(batches, window, epochs, interval):
    """The ticks that have passed at each update, and in all, by a plain loop."""
    counts, positions = {"step": 0, "batch": 0, "epoch": 0}, []
    for _ in range(epochs):
        for first in range(0, batches, window):
            positions.append(counts[interval])
            counts["step"] += 1
            counts["batch"] += min(window, batches - first)
        counts["epoch"] += 1
    return positions, counts[interval]


@pytest.mark.parametrize("seed", range(40))
def test_ticks_rates_and_resumes_of_random_runs(seed):
    draw = random.Random(seed)
    batches, window, epochs = draw.randint(1, 7), draw.randint(1, 4), draw.randint(2, 4)
    clock = {"interval": draw.choice(["step", "batch", "epoch"]), "frequency": draw.randint(1, 3)}
    warmup = draw.choice([0, 1, "30%", "1 epoch", "2 batches"])
    run = {"data": loader(batches), "max_epochs": epochs, "accumulate_grad_batches": window}
    positions, total = reference_positions(batches, window, epochs, clock["interval"])

    counter = LRScheduleCallback(lr_scheduler=Ticks, **clock)
    fit(Model(), counter, **run)
    assert counter.schedulers[0].count == total // clock["frequency"]

    whole = rates([LRScheduleCallback(warmup=warmup, **clock), every_step()], **run)
    assert len(whole) == len(positions) and all(map(math.isfinite, whole))
    if warmup == 0:
        assert whole == pytest.approx([cosine(p - p % clock["frequency"], total) for p in positions])
    step = draw.randint(1, len(whole) - 1)
    assert rates(LRScheduleCallback(warmup=warmup, **clock), ckpt_path=f"ckpt/step={step}.ckpt", **run) == whole[step:]


class Validates(Model):
    def validation_step(self, batch, batch_idx):
        pass


@pytest.mark.parametrize("at_epoch_end", [True, False])
def test_a_milestone_falls_on_its_epoch_after_a_resume(at_epoch_end):
    def run(*callbacks, **options):
        schedule = LRScheduleCallback(Milestones([4]), interval="epoch")
        return rates([schedule, *callbacks], loader(2), Validates(), val=loader(1), max_epochs=5, **options)

    run(ModelCheckpoint("ckpt", "{epoch}", save_top_k=-1, save_on_train_epoch_end=at_epoch_end))
    assert run(ckpt_path="ckpt/epoch=2.ckpt") == [1, 1, 0.1, 0.1]


def test_optimization_by_hand_resumes():
    whole, resumed = ByHand(), ByHand()
    saver = ModelCheckpoint("ckpt", "{epoch}", save_top_k=-1)
    fit(whole, [LRScheduleCallback(warmup=2, optimizer_idx=1), saver], loader(6), max_epochs=3)
    fit(resumed, LRScheduleCallback(warmup=2, optimizer_idx=1), loader(6), max_epochs=3, ckpt_path="ckpt/epoch=0.ckpt")
    assert resumed.second == whole.second[2:]


class NotesItsStart(Model):
    def on_train_start(self):
        optimizer = self.trainer.optimizers[0]
        self.start = [
            self.net[0].weight.clone(),
            optimizer.state[self.net[0].weight].get("exp_avg", self.dummy).clone(),
        ]

    dummy = torch.zeros(())


def resume_at_ten(callback, first=None, **options):
    """The rates after a resume, which has to keep weights and moments. Returns the warnings too."""
    fit(Model(torch.optim.Adam, 0.1), [first or LRScheduleCallback(lr=0.1), every_step()], max_steps=10)
    saved, model = torch.load("ckpt/step=10.ckpt", weights_only=True), NotesItsStart(torch.optim.Adam, 0.1)
    with our_warnings() as caught:
        fit(model, callback, ckpt_path="ckpt/step=10.ckpt", **options)
    assert torch.equal(model.start[0], saved["state_dict"]["net.0.weight"])
    assert torch.equal(model.start[1], saved["optimizer_states"][0]["state"][0]["exp_avg"])
    return model.lrs, caught


def test_a_new_lr_and_a_longer_run_warn_once_with_both_figures():
    used, caught = resume_at_ten(LRScheduleCallback(lr=0.01), max_steps=30)
    assert used == pytest.approx([0.01 * cosine(t, 30) for t in range(10, 30)])
    assert len(caught) == 1 and "total was 10 steps, is 30 steps; lr was 0.1, is 0.01" in caught[0]


def test_a_finished_warmup_stays_finished():
    used, _ = resume_at_ten(LRScheduleCallback(warmup="50%"), LRScheduleCallback(warmup="50%"), max_steps=40)
    assert used == pytest.approx([0.1 * cosine(t - 5, 35) for t in range(10, 40)])


@pytest.mark.parametrize("earlier", [{"warmup": 1}, {}, None], ids=["a shorter run", "no warmup", "no callback"])
def test_a_changed_curve_by_epoch_does_not_start_over_from_its_peak(earlier):
    callbacks = [] if earlier is None else [LRScheduleCallback("linear", interval="epoch", **earlier)]
    fit(Model(), [*callbacks, ModelCheckpoint("ckpt", "{epoch}")], loader(2), max_epochs=3)
    with our_warnings():
        callback = LRScheduleCallback("linear", lr=1, interval="epoch", warmup=1)
        used = rates(callback, loader(2), max_epochs=5, ckpt_path="ckpt/epoch=2.ckpt")
    assert used == pytest.approx([1 - (epoch - 1) / 4 for epoch in (3, 3, 4, 4)])


def test_restart_begins_the_new_curve_once():
    def callback():
        return LRScheduleCallback("linear", restart=True)

    used, caught = resume_at_ten([callback(), every_step("second")], max_steps=20)
    assert used == pytest.approx([0.1 * (1 - t / 10) for t in range(10)]) and not caught
    assert rates(callback(), model=Model(torch.optim.Adam), max_steps=20, ckpt_path="second/step=14.ckpt") == used[4:]


def test_a_resume_with_shorter_epochs_keeps_its_progress_and_ends_with_the_run():
    fit(Model(), [LRScheduleCallback("linear"), ModelCheckpoint("ckpt", "{epoch}", save_top_k=-1)], max_epochs=3)
    with pytest.warns(UserWarning, match="total was 30 steps, is 20 steps"):
        used = rates(LRScheduleCallback("linear"), loader(5), max_epochs=3, ckpt_path="ckpt/epoch=0.ckpt")
    assert used == pytest.approx([2 / 3 * (1 - t / 10) for t in range(10)])


def test_a_checkpoint_made_without_the_callback_gives_the_position():
    fit(Model(), every_step())
    assert rates(LRScheduleCallback("linear"), ckpt_path="ckpt/step=8.ckpt") == pytest.approx([0.2, 0.1])


def test_a_curve_made_from_a_lambda_loads_with_weights_only():
    fit(Model(), [LRScheduleCallback(lambda p: 1 - p), every_step()])
    state = torch.load("ckpt/step=4.ckpt", weights_only=True)["callbacks"]["LRScheduleCallback{'optimizer_idx': 0}"]
    assert state["counts"]["step"] == 4


def test_a_callback_starts_afresh_in_a_new_trainer_and_goes_on_in_the_same_one():
    callback, model = LRScheduleCallback("linear", total=20), Model()
    first = rates(callback)
    trainer = fit(model, callback)
    assert model.lrs == first
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, loader())
    assert model.lrs == pytest.approx([1 - t / 20 for t in range(20)])


def test_validating_a_checkpoint_does_not_move_the_next_fit():
    fit(Validates(), [LRScheduleCallback("linear"), every_step()])
    model = Validates()
    trainer = Trainer(**QUIET, max_epochs=1, callbacks=[LRScheduleCallback("linear")])
    trainer.validate(model, loader(1), ckpt_path="ckpt/step=10.ckpt", verbose=False)
    trainer.fit(model, loader(4))
    assert model.lrs == [1, 0.75, 0.5, 0.25]


def test_without_its_curve_the_weight_decay_returns_to_the_optimizers():
    fit(Model(weight_decay=0.1), [LRScheduleCallback(weight_decay="linear"), every_step()])
    model = Model(weight_decay=0.1)
    fit(model, LRScheduleCallback(restart=True), max_steps=12, ckpt_path="ckpt/step=10.ckpt")
    assert model.values("weight_decay") == [0.1, 0.1]
