"""Healthy runs with and without the guard, each judged by its own score: python -m tests.benchmarks.guard.healthy"""

import argparse
import multiprocessing
from statistics import mean, stdev

import lightning.pytorch as pl

from lightning_lrsched import LRGuardCallback
from tests.benchmarks.guard.healthy_jobs import JOBS, SET_ASIDE
from tests.benchmarks.guard.rates import digest
from tests.benchmarks.runs import QUIET
from tests.benchmarks.suggestion.score import prepare_worker

PARTS = {"tuning": [name for name in JOBS if name not in SET_ASIDE], "set-aside": SET_ASIDE, "all": list(JOBS)}


def train(name, seed, *callbacks):
    module = JOBS[name](seed)
    trainer = pl.Trainer(accelerator="cpu", max_steps=module.updates, callbacks=list(callbacks), **QUIET)
    trainer.fit(module)
    return {"bits": digest(module), "score": module.score(), "lr": trainer.optimizers[0].param_groups[0]["lr"]}


def compare(name, seed):
    guard = LRGuardCallback()
    plain, guarded = train(name, seed), train(name, seed, guard)
    counts = len(guard.rollbacks), guard.spikes, guarded["lr"] < plain["lr"], guarded["bits"] == plain["bits"]
    return plain["score"], guarded["score"], *counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=PARTS, default="all", help="tune on the tuning part alone")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    print("| Job | Set aside | Without | With the guard | Rollbacks | Spikes | Lower rate | Same bits |")
    print("|---|---|---|---|---|---|---|---|")
    with multiprocessing.get_context("spawn").Pool(initializer=prepare_worker) as pool:
        jobs = {
            name: [pool.apply_async(compare, (name, seed)) for seed in arguments.seeds]
            for name in PARTS[arguments.part]
        }
        for name, runs in jobs.items():
            plain, guarded, *counts = zip(*(run.get() for run in runs), strict=True)
            scores = [f"{mean(each):.1f} ± {stdev(each) if each[1:] else 0:.1f}" for each in (plain, guarded)]
            cells = [name, "yes" * (name in SET_ASIDE), *scores, *(str(sum(each)) for each in counts)]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
