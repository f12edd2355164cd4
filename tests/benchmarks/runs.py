"""The model and the clocks of the performance benchmarks."""

import logging
import multiprocessing
import re
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
SWEEP = {"min_lr": 1e-7, "max_lr": 1e-4, "early_stop_threshold": None}


class Stack(pl.LightningModule):
    def __init__(self, width, depth, scheduler=None, spare_groups=0):
        super().__init__()
        self.net = nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))
        self.width, self.scheduler, self.spare_groups, self.lr = width, scheduler, spare_groups, 1e-5

    def training_step(self, batch, batch_idx):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        spare = [{"params": [nn.Parameter(torch.zeros(1))]} for _ in range(self.spare_groups)]
        optimizer = torch.optim.AdamW([{"params": self.parameters()}, *spare], self.lr)
        if self.scheduler is None:
            return optimizer
        return [optimizer], [{"scheduler": self.scheduler(optimizer), "interval": "step"}]


def fit(model, callbacks, steps, batch_size=8, **options):
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        trainer = pl.Trainer(
            max_steps=steps, callbacks=callbacks, default_root_dir=folder, devices=1, **QUIET, **options
        )
        data = DataLoader([torch.randn(batch_size, model.width)] * 1000, batch_size=None)
        start = time.perf_counter()
        trainer.fit(model, data)  # it ends by moving the model to the host, and so waits for the device
        return time.perf_counter() - start


def peak():
    # Not `ru_maxrss`, which a spawned process inherits from the benchmarks that ran before it.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def in_fresh_processes(function, arguments):
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        return pool.map(function, arguments, 1)


def with_its_error(values):
    """The median, and its standard error from the spread between the quartiles."""
    low, middle, high = statistics.quantiles(values, method="inclusive")
    return f"{middle:.3f} ± {0.93 * (high - low) / len(values) ** 0.5:.3f}"


def ratios(rounds, bare, **others):
    """Each contender's time over that of the bare run in the same round. They take turns at going first."""
    runs, found = {"bare": bare, **others}, {name: [] for name in others}
    for index in range(rounds):
        names = list(runs)
        times = {name: runs[name]() for name in names[index % len(names) :] + names[: index % len(names)]}
        for name in others:
            found[name].append(times[name] / times["bare"])
    return ", ".join(f"{name} {with_its_error(values)}" for name, values in found.items())
