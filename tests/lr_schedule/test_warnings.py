"""A run that cannot learn, or that never gets what it asked for, is told so once."""

import os
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as sched

from lightning_lrsched import LRRangeTestCallback, LRScheduleCallback, Plateau
from lightning_lrsched.schedules import Chain, Constant, Linear, Milestones
from tests.helpers import Model, Unsized, every_step, fit, loader, no_warning, on_ranks, one_warning, rates
from tests.lr_schedule.test_plateau import Stuck
from tests.package import Callback, StochasticWeightAveraging, Timer
from tests.range_test.test_apply import finder


@pytest.mark.parametrize(
    ("arguments", "batches", "message"),
    [
        ({"interval": "manual", "total": 10, "warmup": 2}, 6, r"not ticked in 6 batches.*, 0\..*`step\(\)`"),
        ({"interval": "manual", "total": 10}, 6, "not ticked"),
        ({"momentum": Linear(0.5, 0.9), "momentum_interval": "manual", "momentum_total": 5}, 6, "not ticked"),
        ({"frequency": 100, "warmup": 2}, 6, "`frequency=100` is more than the run's 6 steps"),
        ({"total": 3}, 64, "last 61 of its 64 steps at rate 0"),
        ({"total": 3, "lr_scheduler": sched.CosineAnnealingLR}, 64, "updates at rate 0"),
        ({"schedule": Chain(["linear", Constant(0)], [3])}, 64, "last 61 of its 64 updates at rate 0"),
        ({"lr": 0.1, "lr_scheduler": partial(sched.OneCycleLR, max_lr=0.5)}, 10, "`max_lr` of its own, 0.5"),
        ({"schedule": lambda step: min(1, step / 500)}, 6, "gets the run's progress.*between 0 and 0.002"),
        ({"schedule": lambda t: min(1, t / 500)}, 6, "gets the run's progress"),
        ({"schedule": lambda t: 1 - t / 1000}, 6, "gets the run's progress"),
        ({"schedule": lambda epoch: 0.1 ** (epoch // 30)}, 6, "gets the run's progress"),
        ({"schedule": lambda t: 0.1 ** (t // 30)}, 6, "gets the run's progress"),
        ({"schedule": Chain([lambda step: min(1, step / 500), "cosine"], [3])}, 6, "gets the run's progress"),
        ({"lr_scheduler": partial(sched.PolynomialLR, total_iters=3)}, 64, "give the scheduler a lowest rate"),
        ({"schedule": lambda p: 3e-4 * (1 - p), "lr": 1e-3}, 6, "pass `lr=1`"),
    ],
)
def test_a_plan_that_cannot_be_what_was_meant(arguments, batches, message):
    with one_warning(message):
        fit(Model(), LRScheduleCallback(**arguments), loader(batches))


@pytest.mark.parametrize(
    "arguments",
    [
        {"total": 9},
        {"total": 3, "end": 0.1},
        {"total": 1000},
        {"interval": "epoch"},
        {"schedule": "constant", "frequency": 100},
        {"schedule": Chain([Constant(0), "linear"], [6])},
        {"schedule": lambda p: 3e-4 * (1 - p)},
        {"schedule": lambda t: 1.0},
        {"schedule": lambda p: 1 - 0.04 * p},
        {"schedule": Milestones([1000])},
        {"lr": 0.1, "lr_scheduler": sched.OneCycleLR},
    ],
)
def test_unusual_plans_that_may_well_be_meant(arguments):
    with no_warning():
        fit(Model(), LRScheduleCallback(**arguments))


def test_a_base_of_zero():
    with one_warning("rate is 0.*`lr=`"):
        fit(Model(lr=0), LRScheduleCallback())
    with one_warning("rate is 0"):
        fit(Model(lr=0), LRScheduleCallback(lr_scheduler=sched.CosineAnnealingLR))
    with no_warning():
        assert rates(LRScheduleCallback("constant", lr=0.5), loader(1), Model(lr=0)) == [0.5]
        fit(Model(ratios=(0, 1)), LRScheduleCallback())
        fit(Model(lr=0), LRScheduleCallback(lr_scheduler=partial(sched.CyclicLR, base_lr=0.0, max_lr=0.1)))


class Fails(Model):
    def on_train_batch_start(self, batch, batch_idx):
        assert self.global_step < 150


@pytest.mark.parametrize("arguments", [{"interval": "manual", "total": 10, "warmup": 2}, {"total": 100}])
def test_a_rate_stuck_at_zero_is_told_while_there_is_a_run_to_save(arguments):
    with one_warning("not ticked|at rate 0"), pytest.raises(AssertionError):
        fit(Fails(), LRScheduleCallback(**arguments), loader(10, 1), max_epochs=-1)


def test_a_run_that_ends_before_an_epoch_or_its_warmup():
    with one_warning("not ticked"):
        fit(Model(), LRScheduleCallback(Milestones([1]), interval="epoch"), max_steps=5)
    with one_warning("ended inside `warmup=500`"):
        fit(Model(), LRScheduleCallback("constant", warmup=500), Unsized(4))


def test_a_curve_that_skipped_updates_leave_unfinished():
    class Skips(Model):
        def training_step(self, batch, batch_idx):
            return None if batch_idx % 2 else self.loss(batch)

    with one_warning("after 5 of the 10 planned updates"):
        fit(Skips(), LRScheduleCallback())
    with no_warning():
        fit(Skips(), LRScheduleCallback(interval="batch"))


class RunsOutAt(Timer):
    """Lightning's timer, on a clock of one second an update."""

    steps = 0

    def on_train_batch_start(self, trainer, *_):
        self.steps = trainer.global_step + 1

    def time_elapsed(self, stage="train"):
        return self.steps


@pytest.mark.parametrize(
    ("schedule", "epochs", "is_told"),
    [("cosine", 1000, True), (Milestones(["500 epochs"]), 1000, True), ("cosine", 2, False), ("constant", 1000, False)],
)
def test_max_time_before_the_decay(schedule, epochs, is_told):
    with one_warning("`max_time` has stopped the run") if is_told else no_warning():
        trainer = fit(Model(), [LRScheduleCallback(schedule), RunsOutAt({"seconds": 20})], max_epochs=epochs)
    assert trainer.global_step == 20


def test_max_time_before_a_wrapped_schedulers_first_drop():
    with one_warning("`max_time` has stopped the run"):
        callback = LRScheduleCallback(lr_scheduler=partial(sched.StepLR, step_size=500))
        fit(Model(), [callback, RunsOutAt({"seconds": 20})], max_epochs=1000)


def test_a_curve_that_ends_where_weight_averaging_takes_over():
    with no_warning():
        averaging = StochasticWeightAveraging(0.1, swa_epoch_start=3, device="cpu")
        assert min(rates([LRScheduleCallback("linear", total="3 epochs"), averaging], max_epochs=5)) > 0


def test_a_total_that_counts_only_the_updates_of_a_module_that_steps_now_and_then():
    class Sometimes(Model):
        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            optimizer.step(closure) if batch_idx % 2 else closure()

    with no_warning():
        assert rates(LRScheduleCallback("linear", total=4), loader(8), Sometimes()) == [1, 0.75, 0.5, 0.25]


def _warnings_on_two_ranks():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(Model(), LRScheduleCallback(), strategy="ddp", devices=2)
    return [str(warning.message) for warning in caught if "gather" in str(warning.message)]


def test_comparing_the_ranks_plans_sets_off_no_warning_of_torchs():
    assert on_ranks(2, _warnings_on_two_ranks) == [[], []]


def test_an_early_stop_and_a_dry_run_are_no_faults():
    class Stops(Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = True

    with no_warning():
        fit(Stuck(), [LRScheduleCallback(warmup=5, plateau=Plateau("val_loss")), Stops()], val=loader(1), max_epochs=9)
        fit(Model(), [LRScheduleCallback(frequency=9), LRRangeTestCallback(at_epochs=5)], fast_dev_run=2)


class LogsInTraining(Stuck):
    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch))
        return loss


@pytest.mark.parametrize(
    ("monitor", "options", "message"),
    [
        ("val/loss", {}, r"never checked 'val/loss'.*\['loss'\]"),
        ("val/loss", {"val_check_interval": 2, "max_epochs": 3}, r"never checked 'val/loss'.*'val_loss'"),
        ("loss", {}, "checked once an epoch"),
    ],
)
def test_a_plateau_that_is_never_checked(monitor, options, message):
    with one_warning(message):
        fit(LogsInTraining(), LRScheduleCallback(plateau=Plateau(monitor)), val=loader(1), max_steps=6, **options)


def test_a_range_test_whose_epoch_never_comes():
    with one_warning("will not run at epoch 3"):
        fit(Model(), finder(at_epochs=[0, 3]), max_epochs=3)
    with one_warning("did not run at epoch 1"):
        fit(Model(), finder(at_epochs=1), max_steps=5)
    with one_warning("will not run at epoch 1"):
        fit(Model(), finder(at_epochs=[0, 1], stop_after=True), max_epochs=3)
    fit(Model(), every_step())
    with one_warning("will not run at epoch 0"):
        fit(Model(), finder(), ckpt_path="ckpt/step=3.ckpt")


def test_a_sampled_preview():
    with one_warning(r"`lr\[i\]` is the rate of update `steps\[i\]`.*points=300000"):
        preview = LRScheduleCallback("linear").preview(300_000)
    assert preview.lr[::9999] == pytest.approx([1 - step / 300_000 for step in preview.steps[::9999]])
    with no_warning():
        assert len(LRScheduleCallback().preview(300_000, points=10).lr) == 10


@pytest.mark.parametrize(
    ("odd", "clean"),
    [
        ({"warmup": torch.tensor(5)}, {"warmup": 5}),
        ({"warmup": torch.tensor(0.1), "total": np.array(10)}, {"warmup": "10%"}),
        ({"lr": torch.tensor([0.1]), "frequency": np.array([2])}, {"lr": 0.1, "frequency": 2}),
        ({"momentum": np.array(0.9)}, {"momentum": 0.9}),
        ({"momentum": torch.tensor([0.95, 0.85]), "lr": torch.tensor(0.1)}, {"momentum": (0.95, 0.85), "lr": 0.1}),
        ({"schedule": Milestones(torch.tensor([2, 4]))}, {"schedule": Milestones([2, 4])}),
        ({"interval": "Epochs", "restart": np.True_}, {"interval": "epoch"}),
        ({"interval": "batches", "frequency": np.float32(2)}, {"interval": "batch", "frequency": 2}),
    ],
)
def test_input_as_people_pass_it(odd, clean):
    def run(arguments, *callbacks):
        model = Model()
        fit(model, [LRScheduleCallback(**arguments), *callbacks], loader(5), max_epochs=2)
        return model.lrs, model.values("momentum")

    assert run(odd, every_step()) == run(clean)
    assert torch.load("ckpt/step=3.ckpt", weights_only=True)


def test_a_plateau_as_a_mapping():
    callback = LRScheduleCallback("constant", plateau={"patience": 0, "monitor": "val_loss"})
    assert rates(callback, loader(1), Stuck(), val=loader(1), max_epochs=3) == [1, 1, 0.1]
    with pytest.raises(ValueError, match=r"watches 'val'.*\['val_loss'\]"):
        fit(Stuck(), LRScheduleCallback(plateau={"patience": 3, "monitor": "val"}), val=loader(1))
    with pytest.raises(ValueError, match="needs a `monitor`"):
        LRScheduleCallback(plateau={"patience": 3})


@pytest.mark.parametrize(
    "schedule",
    [lambda optimizer: sched.StepLR(optimizer, 1), lambda o: sched.StepLR(o, 1), partial(sched.StepLR, step_size=1)],
)
def test_a_factory_in_the_place_of_a_curve(schedule):
    model = Model()
    with pytest.raises(ValueError, match="goes in `lr_scheduler=`"):
        fit(model, LRScheduleCallback(schedule))
    assert not model.used


class StepsOnOneRank(Model):
    def on_train_batch_end(self, *_):
        if self.global_rank == 0:
            self.trainer.callbacks[0].step()


def _on_two_ranks(case):
    rank = int(os.environ["LOCAL_RANK"])
    uneven, model = [*loader(15 if rank else 20)], Model()
    callback, data = {
        "warmup": lambda: (LRScheduleCallback(warmup="1 epoch"), uneven),
        "milestones": lambda: (LRScheduleCallback(Milestones(["2 epochs"])), uneven),
        "steps alone": lambda: (LRScheduleCallback(warmup=5), uneven),
        "no length": lambda: (LRScheduleCallback(Milestones([1]), interval="epoch"), Unsized(3 + rank)),
        "rate": lambda: (LRScheduleCallback(lr=0.1 + rank), None),
        "group": lambda: (LRScheduleCallback(), None),
        "curve": lambda: (LRScheduleCallback("linear" if rank else "cosine"), None),
        "by hand": lambda: (LRScheduleCallback("linear", interval="manual", total=60), None),
        "test in epochs": lambda: (LRRangeTestCallback(num_steps="1 epoch", apply=True, method=lambda *_: 0.1), uneven),
        "later test": lambda: (LRRangeTestCallback(at_epochs=1), uneven),
    }[case]()
    model = {"by hand": StepsOnOneRank(), "group": Model(ratios=(1, 0.1 * (1 + rank)))}.get(case, model)
    data = torch.utils.data.DataLoader(data, None) if data is uneven else data
    try:
        fit(model, callback, data, max_steps=60, strategy="ddp", devices=2, use_distributed_sampler=False)
    except (ValueError, RuntimeError) as error:
        return model.lrs, str(error)
    return model.lrs, None


@pytest.mark.parametrize(
    ("case", "updates", "message"),
    [
        ("warmup", 0, "20, 15 batches"),
        ("milestones", 0, "20, 15 batches"),
        ("rate", 0, "base rates 0.1, 1.1"),
        ("group", 0, "different schedules or groups"),
        ("curve", 0, "different schedules or groups"),
        ("later test", 0, "differ in length"),
        ("no length", 3, "different places"),
        ("by hand", 1, "Call `step()` on every rank"),
        ("steps alone", 60, None),
        ("test in epochs", 60, None),
    ],
)
def test_all_ranks_have_the_same_rate_or_the_run_is_refused(case, updates, message):
    first, second = on_ranks(2, _on_two_ranks, case)
    assert first == second and len(first[0]) == updates, first
    assert message in first[1] if message else first[1] is None
