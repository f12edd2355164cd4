"""Each finder on one task and seed, the way its own users would call it."""

import contextlib
import hashlib
import io
import math
import tempfile
from functools import cache
from pathlib import Path

import lightning.pytorch as pl
import torch
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader, TensorDataset

import lightning_lrsched
from lightning_lrsched import LRRangeTestCallback, LRScheduleCallback, find_lr

from .records import recorded, trainable

QUIET = {"enable_progress_bar": False}


class Module(pl.LightningModule):
    def __init__(self, task, seed, lr=1e-7):
        super().__init__()
        self.task, self.net, self.lr = task, task.build(seed), lr

    def training_step(self, batch, batch_idx):
        return self.task.loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return self.task.optimizer(trainable(self), lr=self.lr)

    def train_dataloader(self):
        return DataLoader(TensorDataset(*self.task.split[0]), self.task.batch_size, shuffle=True, drop_last=True)

    def val_dataloader(self):
        return DataLoader(TensorDataset(*self.task.split[1]), 4 * self.task.batch_size)


@cache
def _package_digest():
    files = sorted(Path(lightning_lrsched.__file__).parent.joinpath("range_test").rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def ours(task, seed, **options):
    """A real range test, which runs again whenever its code has changed."""

    def run():
        return find_lr(Module(task, seed), device="cpu", run_steps=task.updates, trainer_kwargs=QUIET, **options)

    return recorded(("ours", _package_digest(), task.name, seed, options), run)


class _StopInTheWarmup(pl.Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.lr, trainer.should_stop = optimizer.param_groups[0]["lr"], trainer.global_step == 1


def applied(task, seed, budget=None):
    """(the result, the peak rate that the run then trains at) of `apply=True` in a module with the habitual rate."""

    def run():
        test, stop, warmup = (
            LRRangeTestCallback(apply=True, budget=budget),
            _StopInTheWarmup(),
            math.ceil(task.updates / 20),
        )
        with tempfile.TemporaryDirectory() as folder:
            options = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False, **QUIET}
            options |= {"accelerator": "cpu", "num_sanity_val_steps": 0, "default_root_dir": folder}
            callbacks = [test, LRScheduleCallback("cosine", warmup=warmup), stop]
            pl.Trainer(max_steps=task.updates, callbacks=callbacks, **options).fit(Module(task, seed, task.habitual_lr))
        return test.result, stop.lr * warmup

    return recorded(("applied", _package_digest(), task.name, seed, budget), run)


def named_rules(task, seed):
    """With fastai's settings: stop at 4 times the best loss, and trim 10 points and 5."""
    rules = ours(task, seed, trials=0, early_stop_threshold=4, skip_start=10, skip_end=5).rules
    return {name: lr for name, lr in rules.items() if name != "auto"}


def lightning_tuner(task, seed):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        options = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False, **QUIET}
        trainer = pl.Trainer(accelerator="cpu", max_epochs=-1, limit_val_batches=0, default_root_dir=folder, **options)
        return Tuner(trainer).lr_find(Module(task, seed), update_attr=False).suggestion()


def torch_lr_finder(task, seed):
    from matplotlib.figure import Figure
    from torch_lr_finder import LRFinder

    module = Module(task, seed)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        finder = LRFinder(module.net, module.configure_optimizers(), task.loss, device=torch.device("cpu"))
        finder.range_test(module.train_dataloader())
        try:
            answer = finder.plot(ax=Figure().add_subplot())  # the only call that returns its suggestion
        except (ValueError, RuntimeError):  # too few points
            return None
    return answer[1] if isinstance(answer, tuple) else None
