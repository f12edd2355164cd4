"""Two bad batches in the suggestion's tasks, at the best rate: python -m tests.benchmarks.guard.bad_batches"""

import argparse
import math
import multiprocessing
import tempfile
from contextlib import suppress
from statistics import median

import lightning.pytorch as pl
from lightning.fabric.utilities.spike import TrainingSpikeException

from lightning_lrsched import LRGuardCallback, LRScheduleCallback
from tests.benchmarks.guard.rates import PARTS, Module
from tests.benchmarks.runs import QUIET
from tests.benchmarks.suggestion import records
from tests.benchmarks.suggestion.grid import Truth
from tests.benchmarks.suggestion.score import prepare_worker
from tests.benchmarks.suggestion.tasks import BY_NAME

FACTORS = {"10,000 times the loss": 1e4, "NaN": math.nan}
REMEDIES = ["Nothing", "`gradient_clip_val=1`", "`SpikeDetection`", "`LRGuardCallback`"]


class Spoilt(Module):
    """The batches at a tenth and at half of the run have their loss multiplied by `factor`."""

    factor = 1.0

    def training_step(self, batch, batch_idx):
        is_bad = batch_idx in (self.task.updates // 10, self.task.updates // 2)
        return super().training_step(batch, batch_idx) * (self.factor if is_bad else 1)


def train(task, seed, factor, remedy):
    """Return the loss as a multiple of the grid's best, the guard, and whether the run reached its end."""
    truth, guard = Truth(task, seed), LRGuardCallback()
    module = Spoilt(task, seed, float(truth.best_lr))
    module.factor = factor
    with tempfile.TemporaryDirectory() as folder, suppress(TrainingSpikeException):
        callbacks = [LRScheduleCallback("cosine", warmup=math.ceil(task.updates / 20))]
        callbacks += [pl.callbacks.SpikeDetection(exclude_batches_path=f"{folder}/skip.json")] * ("Spike" in remedy)
        callbacks += [guard] * ("Guard" in remedy)
        options = {"callbacks": callbacks, "gradient_clip_val": 1 if "clip" in remedy else None}
        pl.Trainer(accelerator="cpu", max_steps=task.updates, **options, **QUIET).fit(module)
    loss = records.validation_loss(task, module.net)
    return 1 + truth.excess_of_loss(loss if math.isfinite(loss) else None), guard, module.global_step == task.updates


def score(name, seed):
    clean, runs = train(BY_NAME[name], seed, 1.0, "Nothing")[0], {}
    for kind, factor in FACTORS.items():
        for remedy in REMEDIES:
            loss, guard, has_finished = train(BY_NAME[name], seed, factor, remedy)
            runs[kind, remedy] = loss / clean - 1, not has_finished, len(guard.rollbacks), guard.spikes
    return runs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=PARTS, default="set-aside")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    arguments = parser.parse_args()
    jobs = [(task.name, seed) for task in PARTS[arguments.part] for seed in arguments.seeds]
    with multiprocessing.get_context("spawn").Pool(initializer=prepare_worker) as pool:
        tasks = pool.starmap(score, jobs, 1)
    print(f"{len(jobs)} runs each\n\n| Batches | Remedy | Median excess | Worst | Stopped | Rollbacks | Spikes |")
    print("|---|---|---|---|---|---|---|")
    for key in tasks[0]:
        excesses, *counts = zip(*(runs[key] for runs in tasks), strict=True)
        cells = [*key, f"{median(excesses):.1%}", f"{max(excesses):.0%}", *(str(sum(each)) for each in counts)]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
