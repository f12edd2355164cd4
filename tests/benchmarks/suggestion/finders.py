"""Each finder on one task and seed, the way its own users would call it."""

import contextlib
import io
import tempfile

import lightning.pytorch as pl
import torch
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader, TensorDataset

from lightning_lrsched import find_lr

QUIET = {"enable_progress_bar": False}


class Module(pl.LightningModule):
    def __init__(self, task, seed):
        super().__init__()
        self.task, self.net, self.lr = task, task.build(seed), 1e-7

    def training_step(self, batch, batch_idx):
        return self.task.loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return self.task.optimizer([p for p in self.parameters() if p.requires_grad], lr=self.lr)

    def train_dataloader(self):
        return DataLoader(TensorDataset(*self.task.split[0]), self.task.batch_size, shuffle=True, drop_last=True)


def ours(task, seed, **options):
    return find_lr(Module(task, seed), device="cpu", run_steps=task.updates, trainer_kwargs=QUIET, **options)


def named_rules(task, seed):
    """With fastai's settings: stop at 4 times the best loss, and trim 10 points and 5."""
    rules = ours(task, seed, trials=0, early_stop_threshold=4, skip_start=10, skip_end=5).rules
    return {name: lr for name, lr in rules.items() if name != "auto"}


def lightning_tuner(task, seed):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        options = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False, **QUIET}
        trainer = pl.Trainer(accelerator="cpu", max_epochs=-1, default_root_dir=folder, **options)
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
