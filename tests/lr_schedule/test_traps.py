"""Set-ups that look right and would train at a wrong rate: each is either right, or told."""

import pytest
import torch
from torch.optim import lr_scheduler as sched

from lightning_lrsched import LRRangeTestCallback, LRScheduleCallback, Plateau, ValueScheduleCallback, make_scheduler
from lightning_lrsched.schedules import Linear, Milestones, StepDecay
from tests.helpers import QUIET, Model, Unsized, cosine, every_step, fit, loader, no_warning, one_warning, rates
from tests.measured import At
from tests.package import NAME, Trainer


class Returns(Model):
    def __init__(self, make, interval):
        super().__init__()
        self.make_scheduler, self.interval = make, interval

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": self.make_scheduler(optimizer), "interval": self.interval}]


def warmed(optimizer):
    return make_scheduler(optimizer, total=20, warmup="10%")


def test_make_scheduler_that_lightning_steps_once_an_epoch_is_told_within_four_updates():
    with one_warning("4 updates without a step.*'interval': 'step'"):
        fit(Returns(warmed, "epoch"), [], max_steps=4)


def test_one_that_is_stepped_for_each_process_is_told():
    scheduler = warmed(optimizer := Model().configure_optimizers())
    with one_warning("stepped 2 times for each update.*accelerator.prepare"):
        for _ in range(4):
            optimizer.step()
            scheduler.step()
            scheduler.step()


def phases(optimizer):
    ours = [make_scheduler(optimizer, "constant", total=None) for _ in range(2)]
    return sched.SequentialLR(optimizer, [ours[0], sched.ConstantLR(optimizer, 0.5, 99), ours[1]], [2, 9])


@pytest.mark.parametrize(
    ("make", "callbacks"),
    [
        (warmed, list),
        (warmed, lambda: LRRangeTestCallback(max_lr=1e4, num_steps=12, method=lambda *_: 0.1, apply=True)),
        (
            lambda o: make_scheduler(o, "constant", total=None),
            lambda: LRScheduleCallback("constant", replace_scheduler=True),
        ),
        (phases, list),
        (lambda o: sched.SequentialLR(o, [make_scheduler(o, "constant", total=None), sched.StepLR(o, 50)], [5]), list),
        (lambda o: [warmed(o), make_scheduler(o, total=20, warmup=9)][1], list),
    ],
)
def test_one_that_is_rightly_stepped_or_rightly_idle_is_not(make, callbacks):
    with no_warning():
        fit(Returns(make, "step"), callbacks(), loader(20))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("CosineAnnealingLR", {"T_max": 50}, "`T_max=50`"),
        ("StepLR", {"step_size": 30}, "`step_size=30`"),
        ("MultiStepLR", {"milestones": [20, 40]}, "last milestone, 40,"),
        ("ExponentialLR", {"gamma": 0.9}, "`gamma=0.9`"),
    ],
)
def test_a_wrapped_schedulers_length_in_epochs_is_told(name, arguments, message):
    def start(**options):
        stop = At(1, lambda trainer: setattr(trainer, "should_stop", True))
        schedule = LRScheduleCallback(lr_scheduler={"class_path": name, "init_args": arguments}, **options)
        fit(Model(), [schedule, stop], loader(100), max_epochs=50)

    with one_warning(f"{message} seems to count epochs.*interval='epoch'"):
        start()
    with no_warning():
        start(interval="epoch")


@pytest.mark.parametrize(
    ("bare", "with_a_unit", "message"),
    [
        (Milestones([20, 40]), Milestones(["20 steps", "40 steps"]), "last milestone, 40,"),
        (StepDecay(30), StepDecay("30 epochs"), "`every=30`"),
    ],
)
def test_a_curves_length_in_epochs_is_told(bare, with_a_unit, message):
    def start(curve, **options):
        stop = At(1, lambda trainer: setattr(trainer, "should_stop", True))
        fit(Model(), [LRScheduleCallback(curve, **options), stop], loader(100), max_epochs=50)

    with one_warning(f"{message} seems to count epochs.*interval='epoch'"):
        start(bare)
    with no_warning():
        start(bare, interval="epoch")
        start(with_a_unit)


def test_a_name_for_groups_that_have_none():
    with pytest.raises(ValueError, match="no param group has a `name` key"):
        fit(Model(), LRScheduleCallback(groups=["head"]))


class TwoMetrics(Model):
    def validation_step(self, batch, batch_idx):
        self.log_dict({"val_loss": -float(self.global_step), "val/loss": 1.0})


ON_A_PLATEAU = {"monitor": "val/loss", "patience": 0, "factor": 0.5}


@pytest.mark.parametrize(
    "arguments",
    [
        {"lr_scheduler": f"{NAME}.cli.ReduceLROnPlateau", "lr_scheduler_kwargs": ON_A_PLATEAU},
        {"lr_scheduler": {"class_path": f"{NAME}.cli.ReduceLROnPlateau", "init_args": ON_A_PLATEAU}},
        {"lr_scheduler": {"class_path": "ReduceLROnPlateau", "init_args": ON_A_PLATEAU}},
        {
            "lr_scheduler": {"class_path": f"{NAME}.cli.ReduceLROnPlateau", "patience": 0, "factor": 0.5},
            "monitor": "val/loss",
        },
    ],
)
def test_a_schedulers_own_monitor_is_obeyed(arguments):
    with no_warning():
        lrs = rates(LRScheduleCallback(**arguments), loader(1), TwoMetrics(), val=loader(1), max_epochs=4)
    assert lrs == [1, 1, 0.5, 0.25]


@pytest.mark.parametrize("other", [{"monitor": "other"}, {"plateau": Plateau("val_loss")}])
def test_two_monitors_are_an_error(other):
    with pytest.raises(ValueError, match="can watch one metric"):
        fit(Model(), LRScheduleCallback(lr_scheduler="ReduceLROnPlateau", lr_scheduler_kwargs=ON_A_PLATEAU, **other))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"step_size": 3}, "needs a `class_path`"),
        ({"class_path": "StepLR", "init_args": 3}, "takes a mapping"),
        ({"class_path": "StepLR", "init_args": {"stepsize": 3}}, "Did you mean 'step_size'"),
    ],
)
def test_a_bad_class_path_mapping(config, message):
    with pytest.raises(ValueError, match=message):
        LRScheduleCallback(lr_scheduler=config)


def test_a_missing_argument_is_named():
    with pytest.raises(ValueError, match="StepLR needs `step_size`"):
        fit(Model(), LRScheduleCallback(lr_scheduler={"class_path": "StepLR"}))


def test_a_resume_with_another_rate_in_the_module_is_told_once():
    fit(Model(lr=0.1), [LRScheduleCallback("constant"), every_step()])
    with one_warning("built with a rate of 0.01, but the checkpoint's base rate of 0.1 wins.*`lr=0.01`"):
        lrs = rates(
            [LRScheduleCallback("constant"), every_step("on")], model=Model(lr=0.01), ckpt_path="ckpt/step=4.ckpt"
        )
    with no_warning():
        fit(Model(lr=0.01), LRScheduleCallback("constant"), ckpt_path="on/step=6.ckpt")
    with one_warning("lr was none, is 0.01"):
        cured = rates(LRScheduleCallback("constant", lr=0.01), model=Model(lr=0.01), ckpt_path="ckpt/step=4.ckpt")
    assert lrs == [0.1] * 6 and cured == pytest.approx([0.01] * 6)


@pytest.mark.parametrize("rate", [0.1, 0.25])
def test_a_module_that_is_rebuilt_with_or_without_the_applied_rate_is_not(rate):
    def callbacks():
        return [LRRangeTestCallback(num_steps=3, method=lambda *_: 0.25, apply=True), LRScheduleCallback("constant")]

    fit(Model(lr=0.1), [*callbacks(), every_step()])
    with no_warning():
        assert rates(callbacks(), model=Model(lr=rate), ckpt_path="ckpt/step=4.ckpt") == pytest.approx([0.25] * 6)


def test_a_stream_that_max_epochs_ends_long_before_max_steps():
    with one_warning("`max_epochs=1` has ended the run after 20 of the 1000.*`max_steps=20`"):
        fit(Model(), LRScheduleCallback(), Unsized(20), max_epochs=1, max_steps=1000)
    with no_warning():
        assert rates(LRScheduleCallback(), Unsized(20), max_epochs=1, max_steps=20)[-1] == pytest.approx(cosine(19, 20))


class Weighted(Model):
    beta = -1.0

    def validation_step(self, batch, batch_idx):
        self.log("beta", self.beta)

    test_step = validation_step


@pytest.mark.parametrize("stage", ["validate", "test"])
@pytest.mark.parametrize(
    ("arguments", "value"), [({}, 0.4), ({"total": "64 samples"}, 0.5), ({"warmup": 2}, 0.25), ({"total": 2}, 1)]
)
def test_validate_and_test_get_the_checkpoints_value(stage, arguments, value):
    fit(Weighted(), [ValueScheduleCallback("beta", Linear(0, 1), **arguments), every_step()])
    trainer = Trainer(callbacks=[ValueScheduleCallback("beta", Linear(0, 1), **arguments)], accelerator="cpu", **QUIET)
    found = getattr(trainer, stage)(Weighted(), loader(1), "ckpt/step=4.ckpt", verbose=False)
    assert found == [{"beta": pytest.approx(value)}]


@pytest.mark.parametrize("scheduler", [None, "CosineAnnealingLR", "make_scheduler"])
def test_a_group_that_is_copied_from_another_is_like_any_new_group(scheduler):
    def run(is_copied):
        def add(trainer):
            optimizer = trainer.optimizers[0]
            own = {"params": [torch.nn.Parameter(torch.zeros(1))], "lr": 0.01}
            optimizer.add_param_group((optimizer.param_groups[0] if is_copied else {}) | own)

        is_callback = scheduler != "make_scheduler"
        model = Model() if is_callback else Returns(lambda optimizer: make_scheduler(optimizer, total=10), "step")
        with no_warning():
            fit(
                model,
                [At(4, add), LRScheduleCallback(lr_scheduler=scheduler)] if is_callback else At(4, add),
            )
        return model.values(group=1)

    assert (
        run(is_copied=True)
        == run(is_copied=False)
        == pytest.approx([0.01 * cosine(t, 10) / cosine(4, 10) for t in range(4, 10)])
    )


def test_an_unrelated_fit_leaves_an_earlier_ones_tensor_alone():
    schedule = LRScheduleCallback(end=0.25)
    rate = fit(Model(lr=torch.tensor(1.0)), schedule).optimizers[0].param_groups[0]["lr"]
    fit(Model(lr=torch.tensor(0.5)), [schedule, LRRangeTestCallback(num_steps=3, method=lambda *_: 0.1, apply=True)])
    assert rate == 0.25
