"""Speed and memory beside Lightning's own tools: python -m tests.benchmarks.performance [name ...]

Machines drift, so each figure is the median of ratios over short interleaved rounds, with its standard error.
"""

import argparse
import math
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from lightning.pytorch.callbacks import Callback, LearningRateFinder
from torch.optim.lr_scheduler import CosineAnnealingLR, OneCycleLR

from lightning_lrsched import LRGuardCallback, LRRangeTestCallback, LRScheduleCallback
from lightning_lrsched.guard import points
from lightning_lrsched.range_test.curve import analyze_sweep
from lightning_lrsched.range_test.rules import RULES
from tests.benchmarks.growth import growth
from tests.benchmarks.runs import SWEEP, Stack, fit, in_fresh_processes, peak, ratios, with_its_error


def batch_time(callbacks, steps=100, window=1, **model):
    """The median over the updates, since the batches of one window differ."""
    stamps = []

    class Stamped(Stack):
        def on_train_batch_start(self, *_):
            stamps.append(time.perf_counter())

    fit(Stamped(8, 2, **model), callbacks, steps // window, accumulate_grad_batches=window)
    return statistics.median(after - before for before, after in pairwise(stamps[::window])) / window


class TimesItsTicks(LRScheduleCallback):
    def on_train_end(self, trainer, module):
        start = time.perf_counter()
        for _ in range(200):
            self._run._request_update()
        microseconds = (time.perf_counter() - start) / 200 * 1e6
        print(f"A tick with {len(self.last_lr)} groups: {microseconds:.0f} microseconds")
        super().on_train_end(trainer, module)


def schedule(rounds=200):
    cosine, one_cycle = partial(CosineAnnealingLR, T_max=1000), partial(OneCycleLR, max_lr=1e-5, total_steps=1000)
    figures = ratios(
        rounds,
        lambda: batch_time([]),
        empty_callback=lambda: batch_time([Callback()]),
        ours=lambda: batch_time([LRScheduleCallback()]),
        ours_over_1e9_updates=lambda: batch_time([LRScheduleCallback(total=10**9)]),
        torch_scheduler=lambda: batch_time([], scheduler=cosine),
        ours_with_momentum=lambda: batch_time([LRScheduleCallback("one_cycle", momentum=(0.95, 0.85))]),
        torch_with_momentum=lambda: batch_time([], scheduler=one_cycle),
    )
    print("A batch over a bare batch:", figures)
    figures = ratios(
        rounds,
        lambda: batch_time([], window=4),
        empty_callback=lambda: batch_time([Callback()], window=4),
        ours=lambda: batch_time([LRScheduleCallback()], window=4),
        torch_scheduler=lambda: batch_time([], window=4, scheduler=cosine),
    )
    print("The same with 4 batches in an update:", figures)
    for groups in (10, 100, 1000):
        fit(Stack(8, 1, spare_groups=groups - 1), [TimesItsTicks(total=10**9)], 2)


def units():
    def with_total(total):
        return lambda: batch_time([LRScheduleCallback(total=total)])

    others = {unit: with_total(f"1e9 {unit}") for unit in ("tokens", "samples", "s")}
    print("A batch over one with a step clock:", ratios(80, with_total(10**9), the_same=with_total(10**9), **others))


class TimesItsUpdates(Stack):
    """Two whole runs differ by more than a finder costs, so its updates are timed inside the same run."""

    def optimizer_step(self, *args, **kwargs):
        start = now()
        super().optimizer_step(*args, **kwargs)
        UPDATES.append(now() - start)


UPDATES = []  # a global, which no restore reaches


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def over_its_updates(model, finder, steps):
    """The time of the one hook in which a finder does all its work, over that of the updates that it makes."""
    hook = "on_fit_start" if isinstance(finder, LearningRateFinder) else "on_train_batch_start"
    work, found = getattr(finder, hook), []

    def timed(*args):
        UPDATES.clear()
        start = now()
        try:
            work(*args)
        finally:
            found.append((now() - start) / sum(UPDATES))

    setattr(finder, hook, timed)
    fit(model, [finder], steps, 32)
    return found[0]


def sweep():
    model, found = TimesItsUpdates(2048, 8), {"ours": [], "lightning": []}
    for _ in range(40):
        found["ours"].append(over_its_updates(model, LRRangeTestCallback(num_steps=10, trials=0, **SWEEP), 1))
        theirs = LearningRateFinder(num_training_steps=10, update_attr=False, **SWEEP)
        found["lightning"].append(over_its_updates(model, theirs, 1))
    figures = ", ".join(f"{name} {with_its_error(values)}" for name, values in found.items())
    print(f"10 points at 34M parameters, over the same bare updates: {figures}")


def default_test():
    model, tests = TimesItsUpdates(2048, 8), [LRRangeTestCallback(stop_after=True) for _ in range(3)]
    found = with_its_error([over_its_updates(model, test, 10_000) for test in tests])
    result = tests[0].result
    print(f"A default test there, of {result.updates} updates with {len(result.trials)} trials: {found}")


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


def memory():
    kinds, weights = ["plain", "ours", "ours with a folder", "lightning"], 6 * 4097 * 4096 * 4
    plain, *peaks = in_fresh_processes(peak_memory, kinds)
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
            start = now()  # or a read would be charged for the updates that it waits for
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
    points._TIME_SHARE = math.inf  # so that a short run takes many states
    with tempfile.TemporaryDirectory() as folder:
        callbacks = {"plain": [], "host": [LRGuardCallback()], "folder": [LRGuardCallback(checkpoint_dir=folder)]}
        fit(Stack(4096, 2), callbacks[kind], 260 if kind == "host" else 45)
    return peak()


def guard_memory():
    kinds, state = ["plain", "host", "folder"], 3 * 2 * 4097 * 4096 * 4
    plain, *peaks = in_fresh_processes(peak_of_the_guard, kinds)
    extra = ", ".join(f"{kind} {(peak - plain) / state:.2f}" for kind, peak in zip(kinds[1:], peaks, strict=True))
    print(f"The guard's extra peak memory at 34M parameters, in copies of the weights and AdamW's state: {extra}")


def rules():
    def timed(points):
        lrs = np.geomspace(1e-7, 10, points)
        losses = 3 + np.cos(np.linspace(0, 4, points)) + np.random.default_rng(0).normal(0, 1e-4, points)
        start = time.perf_counter()
        for rule in RULES.values():
            rule(lrs, losses)
        analyze_sweep(lrs, losses, diverged=False)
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
    for function in (schedule, units, sweep, default_test, memory, guard, guard_memory, growth, rules, importing)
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
