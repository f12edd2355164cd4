"""Jobs that a loss cannot judge, with and without `apply=True`: python -m tests.benchmarks.suggestion.other_kinds"""

import argparse
import multiprocessing
import tempfile
from statistics import mean, stdev

import lightning.pytorch as pl

from lightning_lrsched import LRRangeTestCallback
from tests.benchmarks.runs import QUIET
from tests.range_test.other_kinds import SET_ASIDE, TUNING

from .score import prepare_worker

PARTS = {"tuning": TUNING, "set-aside": SET_ASIDE, "all": TUNING | SET_ASIDE}


def score(name, seed, *callbacks):
    module = PARTS["all"][name](seed)
    with tempfile.TemporaryDirectory() as folder:
        options = {"accelerator": "cpu", "max_steps": module.updates, "default_root_dir": folder, **QUIET}
        pl.Trainer(callbacks=list(callbacks), **options).fit(module)
    return module.score()


def compare(name, seed):
    test = LRRangeTestCallback(apply=True)
    return score(name, seed), score(name, seed, test), not test.result.applied


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=PARTS, default="all", help="tune on the tuning part alone")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    print("| Job | Set aside | At the configured rate | With `apply=True` | Kept that rate |\n" + "|---" * 5 + "|")
    with multiprocessing.get_context("spawn").Pool(initializer=prepare_worker) as pool:
        jobs = {
            name: [pool.apply_async(compare, (name, seed)) for seed in arguments.seeds]
            for name in PARTS[arguments.part]
        }
        for name, runs in jobs.items():
            *scores, kept = zip(*(run.get() for run in runs), strict=True)
            cells = [f"{mean(each):.1f} ± {stdev(each) if each[1:] else 0:.1f}" for each in scores]
            print(f"| {name} | {'yes' * (name in SET_ASIDE)} | {' | '.join(cells)} | {sum(kept)} of {len(kept)} |")


if __name__ == "__main__":
    main()
