"""Both of Lightning's packages in one process. `pytest --lightning=` runs every other test under either."""

import math
import pickle
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from lightning_lrsched import LRRangeTestCallback, LRScheduleCallback, find_lr
from lightning_lrsched.cli import LRSchedCLI
from tests.helpers import QUIET, X, Y, cosine, loader, no_warning
from tests.package import PACKAGES

TRAINER = QUIET | {"accelerator": "cpu", "max_epochs": 1}
SHORT = {"num_steps": 20, "min_lr": 1e-4, "trials": 0}


def module_class(pl):
    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net, self.lrs = nn.Linear(8, 2), []

        def training_step(self, batch, batch_idx):
            self.lrs.append(self.optimizers().param_groups[0]["lr"])
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        def train_dataloader(self):
            return loader(10, 32)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1.0)

    return Module


@pytest.fixture(params=PACKAGES)
def pl(request):
    return import_module(request.param)


def test_a_callback_needs_no_list_around_it(pl):
    model = module_class(pl)()
    pl.Trainer(**TRAINER, callbacks=LRScheduleCallback()).fit(model)
    assert model.lrs == pytest.approx([cosine(t, 10) for t in range(10)])


@pytest.mark.parametrize("order", [1, -1])
def test_a_checkpoint_of_one_package_resumes_under_the_other(order):
    def run(pl, ckpt_path=None):
        model, test = module_class(pl)(), LRRangeTestCallback(num_steps=3, method=lambda *_: 0.25, apply=True)
        saver = pl.callbacks.ModelCheckpoint(pl.__name__, "{step}", every_n_train_steps=4, save_top_k=-1)
        pl.Trainer(**TRAINER, callbacks=[test, LRScheduleCallback(), saver]).fit(model, ckpt_path=ckpt_path)
        return model.lrs, test.result

    first, second = map(import_module, PACKAGES[::order])
    with no_warning():
        (_, result), (rest, resumed) = run(first), run(second, f"{first.__name__}/step=4.ckpt")
    assert rest == pytest.approx([0.25 * cosine(t, 10) for t in range(4, 10)]) and resumed == result


def test_find_lr_gives_one_result_under_both():
    options = SHORT | {"device": "cpu", "trainer_kwargs": {"enable_progress_bar": False}}
    first, second = (find_lr(module_class(import_module(name))(), **options) for name in PACKAGES)
    assert first == second and len(first.lrs) == SHORT["num_steps"]


@pytest.mark.parametrize("given", ["data", "callback"])
def test_find_lr_runs_a_plain_module_in_the_package_of_what_comes_with_it(pl, given):
    trainers = []

    class Data(pl.LightningDataModule):
        def train_dataloader(self):
            trainers.append(self.trainer)
            return loader(10, 32)

    looks = pl.callbacks.LambdaCallback(on_fit_start=lambda trainer, _: trainers.append(trainer))
    data, extra = (Data(), {}) if given == "data" else (TensorDataset(X, Y), {"callbacks": [looks]})
    result = find_lr(nn.Linear(8, 2), data, **SHORT, device="cpu", trainer_kwargs=extra)
    assert min(result.losses) < math.log(2) / 2  # half the loss of chance
    assert [type(trainer) for trainer in trainers] == [pl.Trainer]


@pytest.mark.parametrize("short", [False, True])
def test_either_cli(pl, short, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["app"])
    stock = import_module(".cli", pl.__name__).LightningCLI

    class Mine(LRSchedCLI if short else stock):
        def before_fit(self):
            Path("ours").touch()

    flags = ["--trainer.callbacks+=lightning_lrsched.LRScheduleCallback", "--trainer.callbacks.schedule=linear"]
    arguments = ["fit", *(["--lr_schedule.schedule=linear"] if short else flags)]
    cli = Mine(module_class(pl), trainer_defaults=TRAINER, args=arguments, save_config_callback=None)
    assert cli.model.lrs == pytest.approx([1 - t / 10 for t in range(10)])
    assert type(cli.trainer) is pl.Trainer and isinstance(cli, Mine) and Path("ours").exists()


class BringsItsModel(LRSchedCLI):
    def __init__(self, package):
        model = import_module(".demos.boring_classes", package).BoringModel
        super().__init__(model, run=False, args=["--lr_schedule.warmup=1"], seed_everything_default=0)


def test_a_cli_that_brings_its_model_pickles_as_for_a_spawned_process(pl, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["app"])
    cli = BringsItsModel(pl.__name__)
    again = pickle.loads(pickle.dumps(cli))
    assert type(again) is type(cli) and type(again.trainer) is pl.Trainer
