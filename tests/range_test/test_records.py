"""After `apply`, each record of the hyperparameters has the rate that the run used."""

import json
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data
from torch import nn
from torch.optim import SGD
from torch.optim import lr_scheduler as sched

from lightning_lrsched import LRRangeTestCallback, LRScheduleCallback
from tests import cli_app
from tests.helpers import QUIET, Model, console, every_step, fit, loader, no_warning, one_warning, python
from tests.package import Trainer, loggers, pl
from tests.range_test.test_apply import FOUND, finder
from tests.test_loggers import mlflow, wandb  # noqa: F401


class Plain(Model):
    def __init__(self, lr=1e-3, width=16):
        super().__init__()
        self.save_hyperparameters()

    def configure_optimizers(self):
        return self.watched(SGD(self.parameters(), self.hparams.lr))

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch))

    test_step = validation_step


def in_the_yaml(logger):
    return yaml.safe_load(Path(logger.log_dir, "hparams.yaml").read_text())


def in_tensorboard(logger):
    """What its HParams tab shows, which is the first record of a run."""
    events = EventAccumulator(logger.log_dir)
    events.Reload()
    start = parse_session_start_info_plugin_data(events.PluginTagToContent("hparams")[SESSION_START_INFO_TAG])
    return {name: value.number_value for name, value in start.hparams.items()}


def in_mlflow(logger):
    return {name: float(value) for name, value in logger.experiment.get_run(logger.run_id).data.params.items()}


def in_wandb(logger):
    return {name: logger.experiment.config[name] for name in ("lr", "width")}


@pytest.fixture(params=["TensorBoard", "hparams.yaml", "CSV", "MLflow", "W&B"])
def records(request, tmp_path):
    """(a function that makes a logger, a function that reads its hyperparameters back)."""
    if request.param == "MLflow":
        request.getfixturevalue("mlflow")
        yield partial(loggers.MLFlowLogger, tracking_uri=f"file:{tmp_path}/mlruns"), in_mlflow
    elif request.param == "W&B":
        module = request.getfixturevalue("wandb")
        yield lambda: (module.finish(), loggers.WandbLogger(save_dir=tmp_path, offline=True))[1], in_wandb
        module.finish()
        module.teardown()
    else:
        kind = loggers.CSVLogger if request.param == "CSV" else loggers.TensorBoardLogger
        yield partial(kind, "logs"), in_tensorboard if request.param == "TensorBoard" else in_the_yaml


def test_through_a_fit_a_test_and_resumes(records):
    make, read = records
    model, logger, expected = Plain(), make(), {"lr": FOUND, "width": 16}
    with no_warning():
        trainer = fit(model, [finder(), every_step()], logger=logger)
    assert read(logger) == expected and set(model.lrs) == {FOUND}
    trainer.test(model, loader(1), verbose=False)
    Trainer(**QUIET | {"logger": logger}).test(Plain.load_from_checkpoint("ckpt/step=9.ckpt"), loader(1), verbose=False)
    assert read(logger) == expected and "log_hyperparams" not in vars(logger)
    for same_or_new in (lambda: logger, make):
        fit(Plain(), finder(), logger=(resumed := same_or_new()), ckpt_path="ckpt/step=5.ckpt")
        assert read(resumed) == expected


@pytest.mark.parametrize("options", [{"apply": False}, {"method": lambda *_: None}], ids=["not applied", "no answer"])
def test_a_rate_that_stays_is_logged_as_it_is(options):
    logger = loggers.TensorBoardLogger("logs")
    fit(Plain(), LRRangeTestCallback(num_steps=3, **{"apply": True, **options}), logger=logger)
    assert in_the_yaml(logger) == in_tensorboard(logger) == {"lr": 1e-3, "width": 16}


def test_the_hyperparameters_are_logged_if_the_test_raises():
    logger = loggers.CSVLogger("logs")
    with pytest.raises(ZeroDivisionError):
        fit(Plain(), LRRangeTestCallback(num_steps=3, apply=True, method=lambda *_: 1 / 0), logger=logger)
    assert in_the_yaml(logger) == {"lr": 1e-3, "width": 16} and "log_hyperparams" not in vars(logger)


def test_a_module_that_logs_its_own_hyperparameters_when_training_starts():
    class Own(Plain):
        def on_train_start(self):
            self.logger.log_hyperparams(self.hparams, {"hp/loss": 0})

    logger = loggers.TensorBoardLogger("logs", default_hp_metric=False)
    fit(Own(), finder(), logger=logger)
    assert in_tensorboard(logger)["lr"] == FOUND


def test_mlflow_gets_a_new_parameter_where_it_has_the_old_rate_already(tmp_path, mlflow):  # noqa: F811
    model, logger = Plain(), loggers.MLFlowLogger(tracking_uri=f"file:{tmp_path}/mlruns")
    answers = iter([0.3, 0.2])
    test = LRRangeTestCallback(num_steps=3, method=lambda *_: next(answers), apply=True, at_epochs=[0, 1])
    trainer = Trainer(**QUIET | {"logger": logger}, callbacks=[test], max_epochs=2, enable_checkpointing=False)
    trainer.validate(model, loader(1), verbose=False)
    trainer.fit(model, loader(3))
    trainer.test(model, loader(1), verbose=False)
    assert in_mlflow(logger) == {"lr": 1e-3, "lr_applied": 0.3, "lr_applied_2": 0.2, "width": 16}


def test_testing_a_fresh_module_leaves_the_yaml_of_the_fit_alone():
    fit(Plain(), [finder(), every_step()], logger=loggers.TensorBoardLogger("logs", version=0))
    logger = loggers.TensorBoardLogger("logs", version=0)
    Trainer(**QUIET | {"logger": logger}, callbacks=[finder()]).test(Plain(), loader(1), verbose=False)
    assert in_the_yaml(logger)["lr"] == FOUND


def test_a_test_in_mid_run_rewrites_the_yaml():
    logger = loggers.TensorBoardLogger("logs")
    fit(Plain(), finder(at_epochs=1), loader(3), logger=logger, max_epochs=2)
    assert in_the_yaml(logger) == {"lr": FOUND, "width": 16}


SPAWNS = """
import json, sys
from lightning_lrsched import LRRangeTestCallback
from tests.helpers import fit, loader
from tests.package import loggers
from tests.range_test.test_records import Plain, in_mlflow, in_tensorboard, in_the_yaml


def rule(lrs, losses):
    return 0.3


if __name__ == "__main__":
    model, bystander = Plain(), Plain()
    fit(bystander, [])
    both = [loggers.TensorBoardLogger("logs", version=0), loggers.CSVLogger("csv", version=0)]
    both += [loggers.MLFlowLogger(tracking_uri="file:mlruns")]
    both[2].experiment
    test = LRRangeTestCallback(num_steps=3, method=rule, apply=True)
    trainer = fit(model, test, strategy=sys.argv[1], devices=2, logger=both)
    trainer.test(model, loader(2), verbose=False)
    found = [model.hparams, in_tensorboard(both[0]), in_the_yaml(both[0]), in_the_yaml(both[1]), in_mlflow(both[2])]
    json.dump([each["lr"] for each in [*found, bystander.hparams]], open("found.json", "w"))
"""


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork"])
def test_the_caller_of_a_spawned_run_has_the_applied_rate(strategy, mlflow):  # noqa: F811
    Path("spawns.py").write_text(SPAWNS.replace("    fit(bystander, [])\n", "") if "fork" in strategy else SPAWNS)
    python("spawns.py", strategy)
    assert json.loads(Path("found.json").read_text()) == [0.3] * 5 + [1e-3]


def by_step(optimizer, scheduler):
    return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def two_groups(self, first, second):
    return SGD([{"params": self.net[0].parameters(), "lr": first}, {"params": self.net[2].parameters(), "lr": second}])


# Each has the hyperparameters, `configure_optimizers`, and the hyperparameters that change, with a peak of 0.1.
BUILDS = {
    "max_lr beside an lr": (
        {"lr": 1e-3, "max_lr": 0.1},
        lambda m, h: by_step(o := SGD(m.parameters(), h.lr), sched.OneCycleLR(o, h.max_lr, 10)),
        {"max_lr": 0.3},
    ),
    "max_lr equal to an lr": (
        {"lr": 0.1, "max_lr": 0.1},
        lambda m, h: by_step(o := SGD(m.parameters(), h.lr), sched.OneCycleLR(o, h.max_lr, 10)),
        {"max_lr": 0.3},
    ),
    "a floor": (
        {"min_lr": 0.01, "lr": 0.1, "lr_decay": 0.5},
        lambda m, h: by_step(o := SGD(m.parameters(), h.lr), sched.CosineAnnealingLR(o, 10, h.min_lr)),
        {"lr": 0.3, "min_lr": 0.03},
    ),
    "a formula": ({"lr": 0.025, "ranks": 4}, lambda m, h: SGD(m.parameters(), h.lr * h.ranks), {"lr": 0.075}),
    "another name, and a decay of the same value": (
        {"decay": 0.1, "eta": 0.1},
        lambda m, h: SGD(m.parameters(), h.eta, weight_decay=h.decay),
        {"eta": 0.3},
    ),
    "one for each group": (
        {"lr_body": 0.01, "head_lr": 0.1},
        lambda m, h: two_groups(m, h.lr_body, h.head_lr),
        {"lr_body": 0.03, "head_lr": 0.3},
    ),
    "a ratio": ({"lr": 0.01, "lr_ratio": 10}, lambda m, h: two_groups(m, h.lr, h.lr * h.lr_ratio), {"lr": 0.03}),
    "a nested config": (
        {"optim": {"lr": 0.1, "momentum": 0.5}},
        lambda m, h: SGD(m.parameters(), **h.optim),
        {"optim": {"lr": 0.3, "momentum": 0.5}},
    ),
    "a namespace": (
        {"args": Namespace(lr=0.1)},
        lambda m, h: SGD(m.parameters(), h.args.lr),
        {"args": Namespace(lr=0.3)},
    ),
}


def module_with(build, hparams):
    class Built(Model):
        def __init__(self, **hparams):
            super().__init__()
            self.save_hyperparameters()

        def configure_optimizers(self):
            return build(self, self.hparams)

        def on_before_optimizer_step(self, optimizer):
            self.note(optimizer)

    return Built(**hparams)


@pytest.mark.parametrize("name", BUILDS)
def test_only_what_sets_the_rate_changes_and_a_rebuilt_module_trains_alike(name):
    hparams, build, changed = BUILDS[name]
    model, before = module_with(build, hparams), repr(hparams)
    with no_warning():
        fit(model, [finder(), every_step()])
    stored = torch.load("ckpt/step=3.ckpt", weights_only=False)["hyper_parameters"]
    assert stored == dict(model.hparams) == hparams | changed and repr(hparams) == before
    fit(rebuilt := module_with(build, stored), [])
    assert all(rebuilt.values(group=group) == pytest.approx(model.values(group=group)) for group in (0, -1))


def test_a_partial_optimizer_as_hydra_makes_it():
    given = partial(SGD, lr=0.1)
    fit(model := module_with(lambda m, h: h.optimizer(m.parameters()), {"optimizer": given}), finder())
    assert (model.hparams.optimizer.keywords, given.keywords) == ({"lr": FOUND}, {"lr": 0.1})


@pytest.mark.parametrize("prebuilt", [False, True])
def test_a_rate_that_init_has_put_out_of_reach(prebuilt):
    class Hides(Plain):
        def __init__(self, lr=0.1):
            super().__init__(lr)
            self.optimizer = SGD(self.parameters(), lr) if prebuilt else lambda: SGD(self.parameters(), lr)

        def configure_optimizers(self):
            return self.optimizer if prebuilt else self.optimizer()

    with no_warning():
        fit(model := Hides(), finder())
    assert model.hparams.lr == FOUND


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda m, h: SGD(m.parameters(), 0.1), 0.1),
        (lambda m, h: by_step(o := SGD(m.parameters(), h.lr), sched.OneCycleLR(o, 0.5, 10)), 0.1),
        (lambda m, h: two_groups(m, h.lr, 0.01), 0.3),
    ],
    ids=["unused", "overridden", "one group of two"],
)
def test_the_user_is_told_if_no_hyperparameter_can_hold_the_rate(build, expected):
    with one_warning("`load_from_checkpoint` lacks it.*peak is 0.3"):
        fit(model := module_with(build, {"lr": 0.1}), finder())
    assert model.hparams.lr == expected


class Two(Model):
    automatic_optimization = False

    def __init__(self, lr=0.1, second_lr=0.1):
        super().__init__()
        self.save_hyperparameters()

    def configure_optimizers(self):
        return SGD(self.net[0].parameters(), self.hparams.lr), SGD(
            self.net[2].parameters(), self.hparams.second_lr or self.hparams.lr
        )

    def training_step(self, batch, batch_idx):
        self.manual_backward(loss := self.loss(batch))
        for optimizer in self.optimizers():
            optimizer.step()
        return loss


def test_the_rate_of_another_optimizer_is_left_alone():
    fit(model := Two(), finder(optimizer_idx=1))
    assert model.hparams == {"lr": 0.1, "second_lr": 0.3}
    logger = loggers.TensorBoardLogger("logs")
    fit(Two(), [finder(0.2), finder(optimizer_idx=1)], logger=logger)
    assert in_tensorboard(logger) == {"lr": 0.2, "second_lr": 0.3}


def test_one_rate_for_two_optimizers_of_which_one_is_tested_gets_a_warning():
    with one_warning("`lr` now holds the applied rate, but another optimizer"):
        fit(Two(second_lr=None), finder(optimizer_idx=1))


class FromArguments(Plain):
    def __init__(self, args):
        Model.__init__(self)
        self.save_hyperparameters(args)
        self.args = args

    def configure_optimizers(self):
        return self.watched(SGD(self.parameters(), self.args.lr))


def read_only_config(**values):
    omegaconf = pytest.importorskip("omegaconf")
    return omegaconf.OmegaConf.create(values, flags={"readonly": True})


@pytest.mark.parametrize("kind", [Namespace, read_only_config])
def test_a_config_that_the_caller_and_the_datamodule_share(kind):
    class Data(pl.LightningDataModule):
        def __init__(self, args):
            super().__init__()
            self.save_hyperparameters(args)

        def train_dataloader(self):
            return loader()

        test_dataloader = train_dataloader

    args, logger = kind(lr=0.01, width=16), loggers.CSVLogger("logs")
    model, trainer = FromArguments(args), Trainer(**QUIET | {"logger": logger}, callbacks=[finder()], max_epochs=1)
    with no_warning():
        trainer.fit(model, Data(args))
    trainer.test(model, Data(args), verbose=False)
    assert (args.lr, model.args.lr, model.hparams.lr, in_the_yaml(logger)["lr"]) == (0.01, FOUND, FOUND, FOUND)


def test_the_peak_of_a_replaced_scheduler_gets_the_suggestion():
    hparams, build, _ = BUILDS["max_lr beside an lr"]
    fit(model := module_with(build, hparams), [finder(), LRScheduleCallback(replace_scheduler=True)])
    fit(rebuilt := module_with(build, dict(model.hparams)), LRScheduleCallback(replace_scheduler=True))
    assert rebuilt.lrs == pytest.approx(model.lrs) and dict(model.hparams) == hparams | {"max_lr": FOUND}


def rule(lrs, losses):
    return FOUND


@pytest.mark.parametrize("unused", [1.0, 0.1])
def test_an_optimizer_from_the_command_line_leaves_the_modules_lr_alone(unused, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["app"])
    flags = ["--optimizer=SGD", "--optimizer.lr=0.1", f"--model.lr={unused}", "--lr_range_test.num_steps=3"]
    with no_warning(), console() as lines:
        cli = cli_app.main(
            ["fit", *flags, "--lr_range_test.apply=true", f"--lr_range_test.method={__name__}.rule"], True
        )
    assert cli.model.hparams.lr == unused and cli.trainer.optimizers[0].param_groups[0]["lr"] == FOUND
    assert "add: --optimizer.init_args.lr=0.3 --lr_range_test=null" in str(lines)


def test_the_calls_of_configure_optimizers_leave_no_trace():
    class Counts(Plain):
        calls = 0

        def configure_optimizers(self):
            self.calls += 1
            nn.init.normal_(self.net[0].weight)
            return super().configure_optimizers()

    def weights(lr, *callbacks):
        torch.manual_seed(0)
        fit(model := Counts(lr), callbacks)
        return model.calls, model.net[0].weight.tolist()

    assert weights(1e-3, finder()) == weights(FOUND)
