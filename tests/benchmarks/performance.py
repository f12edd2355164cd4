"""Speed and memory beside Lightning's own tools: python -m tests.benchmarks.performance [name ...]

Machines drift, so each figure is the median of ratios over short interleaved rounds.
"""

import argparse
import logging
import math
import multiprocessing
import re
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from itertools import pairwise
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.pytorch.callbacks import LearningRateFinder
from torch import nn
from torch.utils.data import DataLoader

from lightning_lrsched import LRGuardCallback, LRRangeTestCallback, LRScheduleCallback
from lightning_lrsched._guard import states
from lightning_lrsched.range_test.rules import RULES
from lightning_lrsched.range_test.suggest.reading import read_curve

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
SWEEP = {"min_lr": 1e-7, "max_lr": 1e-4, "early_stop_threshold": None}


class Stack(pl.LightningModule):
    def __init__(self, width, depth, with_scheduler=False, spare_groups=0):
        super().__init__()
        self.net = nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))
        self.width, self.with_scheduler, self.spare_groups, self.lr = width, with_scheduler, spare_groups, 1e-5

    def training_step(self, batch, batch_idx):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        spare = [{"params": [nn.Parameter(torch.zeros(1))]} for _ in range(self.spare_groups)]
        optimizer = torch.optim.AdamW([{"params": self.parameters()}, *spare], self.lr)
        if not self.with_scheduler:
            return optimizer
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000), "interval": "step"}
        ]


def fit(model, callbacks, steps, batch_size=8):
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        trainer = pl.Trainer(max_steps=steps, callbacks=callbacks, default_root_dir=folder, devices=1, **QUIET)
        data = DataLoader([torch.randn(batch_size, model.width)] * 1000, batch_size=None)
        start = time.perf_counter()
        trainer.fit(model, data)  # it ends by moving the model to the host, and so waits for the device
        return time.perf_counter() - start


def ratios(rounds, bare, **others):
    """The median of each contender's time over that of the bare run in the same round."""
    runs, found = {"bare": bare, **others}, {name: [] for name in others}
    for index in range(rounds):
        names = list(runs)
        times = {name: runs[name]() for name in names[index % len(names) :] + names[: index % len(names)]}
        for name in others:
            found[name].append(times[name] / times["bare"])
    return ", ".join(f"{name} {statistics.median(values):.3f}" for name, values in found.items())


def batch_time(callbacks, steps=100, **model):
    stamps = []

    class Stamped(Stack):
        def on_train_batch_start(self, *_):
            stamps.append(time.perf_counter())

    fit(Stamped(8, 2, **model), callbacks, steps)
    return statistics.median(after - before for before, after in pairwise(stamps))


class TimesItsTicks(LRScheduleCallback):
    def on_train_end(self, trainer, module):
        start = time.perf_counter()
        for _ in range(200):
            self._fit.after_batch(None)
        microseconds = (time.perf_counter() - start) / 200 * 1e6
        print(f"A tick with {len(self.last_lr)} groups: {microseconds:.0f} microseconds")
        super().on_train_end(trainer, module)


def schedule():
    print(
        "A batch over a bare batch:",
        ratios(
            40,
            lambda: batch_time([]),
            ours=lambda: batch_time([LRScheduleCallback()]),
            ours_over_1e9_updates=lambda: batch_time([LRScheduleCallback(total=10**9)]),
            torch_scheduler=lambda: batch_time([], with_scheduler=True),
            an_empty_callback=lambda: batch_time([pl.Callback()]),
        ),
    )
    for groups in (10, 100, 1000):
        fit(Stack(8, 1, spare_groups=groups - 1), [TimesItsTicks(total=10**9)], 2)


def units():
    def with_total(total):
        return lambda: batch_time([LRScheduleCallback(total=total)])

    others = {unit: with_total(f"1e9 {unit}") for unit in ("tokens", "samples", "s")}
    print("A batch over one with a step clock:", ratios(80, with_total(10**9), the_same=with_total(10**9), **others))


def long_sweep():
    sweep([(100, 3)])


def sweep(sizes=((10, 7),)):
    """A finder's cost is what it adds to a fit of one update, which allocates the optimizer's state too."""
    model = Stack(2048, 8)
    for points, rounds in sizes:

        def added(callbacks, steps=1):
            return fit(model, callbacks, steps, 32) - fit(model, [], 1, 32)

        print(
            f"{points} points at 34M parameters, over the same bare updates:",
            ratios(
                rounds,
                lambda n=points: added([], n + 1),
                ours=lambda n=points: added([LRRangeTestCallback(num_steps=n, trials=0, **SWEEP)]),
                lightning=lambda n=points: added(
                    [LearningRateFinder(num_training_steps=n, update_attr=False, **SWEEP)]
                ),
            ),
        )


def peak_memory(kind):
    with tempfile.TemporaryDirectory() as folder:
        options = {"num_steps": 6, "trials": 0, **SWEEP}
        callbacks = {
            "plain": [],
            "ours": [LRRangeTestCallback(**options)],
            "ours with a folder": [LRRangeTestCallback(checkpoint_dir=folder, **options)],
            "lightning": [LearningRateFinder(num_training_steps=6, update_attr=False, **SWEEP)],
        }
        fit(Stack(4096, 6), callbacks[kind], 6)
    return peak()


def peak():
    # Not `ru_maxrss`, which a spawned process inherits from the benchmarks that ran before it.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def memory():
    kinds, weights = ["plain", "ours", "ours with a folder", "lightning"], 6 * 4097 * 4096 * 4
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        plain, *peaks = pool.map(peak_memory, kinds, 1)
    extra = ", ".join(f"{kind} {(peak - plain) / weights:.2f}" for kind, peak in zip(kinds[1:], peaks, strict=True))
    print(f"Extra peak memory at 100M parameters, in copies of the weights: {extra}")


class TimesItsHooks(LRGuardCallback):
    """Two whole runs differ by more than the 1% in question, so this takes the time inside the guard itself."""

    spent = 0.0

    def __init__(self, **options):
        super().__init__(**options)
        for hook in ("train_start", "train_batch_start", "before_backward", "before_optimizer_step", "train_end"):
            setattr(self, f"on_{hook}", self.timed(getattr(self, f"on_{hook}")))
        self.on_train_batch_end = self.timed(self.on_train_batch_end)

    def timed(self, hook):
        def call(*args):
            if torch.cuda.is_initialized():  # or a read would be charged for the updates that it waits for
                torch.cuda.synchronize()
            start = time.perf_counter()
            hook(*args)
            self.spent += time.perf_counter() - start

        return call


def guard():
    with tempfile.TemporaryDirectory() as folder:
        for name, model, options in (
            ("34M parameters", Stack(2048, 8), {}),
            ("34M parameters, with a folder", Stack(2048, 8), {"checkpoint_dir": folder}),
            ("a tiny model", Stack(8, 2), {}),
        ):
            callback = TimesItsHooks(**options)
            whole = fit(model, [callback], 600 if model.width > 8 else 5000, 32)
            print(f"The guard's share of the time at {name}: {callback.spent / whole:.2%}")


def peak_of_the_guard(kind):
    """Layers so wide that each tensor gets pages of its own, and the allocator's gaps are not counted."""
    states._TIME_SHARE = math.inf  # so that a short run takes many states
    with tempfile.TemporaryDirectory() as folder:
        callbacks = {"plain": [], "host": [LRGuardCallback()], "folder": [LRGuardCallback(checkpoint_dir=folder)]}
        fit(Stack(4096, 2), callbacks[kind], 260 if kind == "host" else 45)
    return peak()


def guard_memory():
    kinds, state = ["plain", "host", "folder"], 3 * 2 * 4097 * 4096 * 4
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        plain, *peaks = pool.map(peak_of_the_guard, kinds, 1)
    extra = ", ".join(f"{kind} {(peak - plain) / state:.2f}" for kind, peak in zip(kinds[1:], peaks, strict=True))
    print(f"The guard's extra peak memory at 34M parameters, in copies of the weights and AdamW's state: {extra}")


def rules():
    def timed(points):
        lrs = np.geomspace(1e-7, 10, points)
        losses = 3 + np.cos(np.linspace(0, 4, points)) + np.random.default_rng(0).normal(0, 1e-4, points)
        start = time.perf_counter()
        for rule in RULES.values():
            rule(lrs, losses)
        read_curve(lrs, losses, diverged=False)
        return time.perf_counter() - start

    print("All rules, over 20,000 points:", ratios(15, lambda: timed(20_000), on_100_000=lambda: timed(100_000)))


def importing():
    script = (
        "import sys, time; a = time.perf_counter(); import lightning; b = time.perf_counter();"
        "import lightning_lrsched; print((time.perf_counter() - b) / (b - a))"
    )
    shares = [float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(3)]
    print(f"The import, over that of lightning: {statistics.median(shares):.1%}")


BENCHMARKS = {
    function.__name__: function
    for function in (schedule, units, sweep, long_sweep, memory, guard, guard_memory, rules, importing)
}


def choose(parser, usual):
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}")
    names = parser.parse_args().names
    if unknown := set(names) - BENCHMARKS.keys():
        parser.error(f"no benchmark is named {', '.join(unknown)}")
    return names or usual


if __name__ == "__main__":
    for name in choose(argparse.ArgumentParser(description=__doc__), BENCHMARKS):
        BENCHMARKS[name]()
