"""The suggestion's tasks at multiples of the best rate: python -m tests.benchmarks.guard.rates"""

import argparse
import hashlib
import json
import math
import multiprocessing
from collections import Counter
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from statistics import median

import lightning.pytorch as pl

from lightning_lrsched import LRGuardCallback, LRScheduleCallback
from tests.benchmarks.runs import QUIET
from tests.benchmarks.suggestion import records
from tests.benchmarks.suggestion.grid import SEEDS, Truth
from tests.benchmarks.suggestion.score import prepare_worker
from tests.benchmarks.suggestion.tasks import BY_NAME, TUNING

# The guard was tuned on two thirds of the suggestion's first 93 tasks.
_TASKS, _SET_ASIDE = TUNING[:93], TUNING[2:93:3]
PARTS = {"tuning": [task for task in _TASKS if task not in _SET_ASIDE], "set-aside": _SET_ASIDE, "all": _TASKS}
MULTIPLES = {"1/3": 1 / 3, "1": 1, "10": 10, "30": 30}


class Module(pl.LightningModule):
    def __init__(self, task, seed, lr):
        super().__init__()
        self.task, self.seed, self.net, self.rate = task, seed, task.build(seed), lr

    def training_step(self, batch, batch_idx):
        return self.task.loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return self.task.optimizer(records.trainable(self), lr=self.rate)

    def train_dataloader(self):
        return islice(records.batches(self.task, self.seed), self.task.updates)


def digest(model):
    return hashlib.sha256(b"".join(value.numpy().tobytes() for value in model.state_dict().values())).hexdigest()


def guarded(task, seed, lr):
    """Return the model and its guard. A run that the guard gives up is scored as it was left."""
    module, guard = Module(task, seed, lr), LRGuardCallback()
    schedule = LRScheduleCallback("cosine", warmup=math.ceil(task.updates / 20))
    try:
        pl.Trainer(accelerator="cpu", max_steps=task.updates, callbacks=[schedule, guard], **QUIET).fit(module)
    except RuntimeError as error:
        if "max_rollbacks" not in str(error):
            raise
    return module.net, guard


def unguarded(task, seed, lr):
    """(digest, validation loss) of a plain torch loop at the schedule's rates, which are not the grid's to the bit."""

    def run():
        schedule = LRScheduleCallback("cosine", lr=lr, warmup=math.ceil(task.updates / 20))
        model, rates = task.build(seed), schedule.preview(task.updates, points=task.updates).lr
        list(records.losses(task, model, task.optimizer(records.trainable(model), lr=lr), rates, seed))
        return digest(model), records.validation_loss(task, model)

    return records.recorded(("unguarded", task.name, seed, lr), run)


def score(name, seed, multiple, compares_bits):
    task = BY_NAME[name]
    truth = Truth(task, seed)
    lr = float(truth.best_lr * MULTIPLES[multiple])
    model, guard = guarded(task, seed, lr)
    loss = records.validation_loss(task, model)
    run = {"task": name, "seed": seed, "multiple": multiple, "rollbacks": list(map(asdict, guard.rollbacks))}
    run["spikes"] = guard.spikes
    run["excess"] = truth.excess_of_loss(loss if math.isfinite(loss) else None)
    run["without"] = truth.excess_of_rate(min(lr, 10 ** truth.decades[-1]))
    if compares_bits and MULTIPLES[multiple] <= 1:
        run["is_same"] = digest(model) == unguarded(task, seed, lr)[0]
    return run


def table(part, runs):
    print(f"\n{part}\n\n| Rate | Runs | With a rollback | With a spike | Same bits | Excess without | With the guard |")
    print("|---|---|---|---|---|---|---|")
    for multiple in MULTIPLES:
        if found := [run for run in runs if run["multiple"] == multiple]:
            compared = [run["is_same"] for run in found if "is_same" in run]
            cells = [multiple, len(found), *(sum(bool(run[key]) for run in found) for key in ("rollbacks", "spikes"))]
            cells += [f"{sum(compared)} of {len(compared)}" if compared else ""]
            cells += [f"{median(run[key] for run in found):.0%}" for key in ("without", "excess")]
            print(f"| {' | '.join(map(str, cells))} |")
    print(Counter(event["cause"] for run in runs for event in run["rollbacks"]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=PARTS, default="all", help="tune on the tuning part alone")
    parser.add_argument("--multiples", nargs="+", choices=MULTIPLES, default=list(MULTIPLES))
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--no-bits", action="store_true", help="skip the healthy runs' twins without the guard")
    parser.add_argument("--save", type=Path, help="a JSON file for every single result")
    arguments = parser.parse_args()
    tasks = PARTS[arguments.part]
    jobs = [(task.name, seed, each) for task in tasks for seed in arguments.seeds for each in arguments.multiples]
    with multiprocessing.get_context("spawn").Pool(initializer=prepare_worker) as pool:
        runs = pool.starmap(score, [(*job, not arguments.no_bits) for job in jobs], 1)
    if arguments.save:
        arguments.save.write_text(json.dumps(runs))
    for part in PARTS if arguments.part == "all" else [arguments.part]:
        table(part, [run for run in runs if BY_NAME[run["task"]] in PARTS[part]])
    for run in runs:
        if MULTIPLES[run["multiple"]] <= 1 and (run["rollbacks"] or run["spikes"] or run.get("is_same") is False):
            print(run)


if __name__ == "__main__":
    main()
