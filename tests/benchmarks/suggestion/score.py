"""Score rate finders against stored full runs: python -m tests.benchmarks.suggestion"""

import argparse
import json
import logging
import multiprocessing
import warnings
from functools import partial
from pathlib import Path

import torch

from . import finders, peers, replay, report
from .grid import GRID_FILE, SEEDS, Truth, measure_seeds
from .records import final_loss, recorded
from .tasks import BY_NAME, SET_ASIDE, TASKS, TUNING

PARTS = {"tuning": TUNING, "set-aside": SET_ASIDE, "all": TASKS}
LONG, DEFAULT_COST = 3000, 350
OURS, HABIT = "`apply=True`", "The configured rate"


def prepare_worker():
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # a dying network is otherwise many times slower
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)


def grid_entry(name):
    return measure_seeds(BY_NAME[name])


def limits(task):
    """The updates that each budget allows."""
    return {None: DEFAULT_COST} | ({"25%": task.updates // 4, "100%": task.updates} if task.updates >= LONG else {})


def row(family, budget):
    return {"family": family, "finder": f"{family}, {budget}" if budget else family}


def our_runs(task, seed, replays):
    """What `apply=True` trains at, and what `apply="always"` would."""
    for budget, limit in limits(task).items():
        if replays:
            found = replay.search(task, seed, budget and limit)[0].suggestion
            is_reliable, cost = found is not None and not found.unreliable_reason, limit
            suggestion = found and found.lr
            lr = suggestion if is_reliable else task.habitual_lr
        else:
            found, lr = finders.applied(task, seed, budget)
            suggestion, is_reliable, cost = found.suggestion, found.reliable, found.cost
        answer = {"lr": lr, "range": found and found.good_range, "is_reliable": is_reliable}
        yield row(OURS, budget) | answer | {"cost": cost, "limit": limit}
        if budget is None:
            yield {"finder": '`apply="always"`', "lr": suggestion or task.habitual_lr}
    yield row(HABIT, None) | {"lr": task.habitual_lr, "limit": 0}


def peer_runs(task, seed):
    """Searches and optimizers, on the long tasks, and then the other finders."""
    if task.updates >= LONG:
        searches = {"A grid of short runs": peers.grid_of_short_runs, "Optuna with pruning": peers.optuna_with_pruning}
        for family, search in searches.items():
            for budget, limit in limits(task).items():
                yield row(family, budget) | {"lr": search(task, seed, limit), "limit": limit}
        for family, train in {"Schedule-free AdamW": peers.schedule_free, "Prodigy": peers.prodigy}.items():
            yield row(family, None) | {"loss": train(task, seed), "limit": 0}
    lrs = {"`auto`, `trials=0`": finders.ours(task, seed, trials=0).suggestion} | finders.named_rules(task, seed)
    for name, finder in {
        "Lightning's Tuner": finders.lightning_tuner,
        "torch-lr-finder": finders.torch_lr_finder,
    }.items():
        lrs[name] = recorded((name, task.name, seed), partial(finder, task, seed))
    yield from ({"finder": name, "lr": lr} for name, lr in lrs.items())


def score(name, seed, arguments):
    task = BY_NAME[name]
    truth, runs = Truth(task, seed), list(our_runs(task, seed, arguments.replay))
    runs += [] if arguments.no_peers or arguments.replay else peer_runs(task, seed)
    for run in runs:
        if arguments.exact and "lr" in run:
            run["loss"] = run["lr"] and final_loss(task, seed, run["lr"])
        run["excess"] = truth.excess_of_loss(run["loss"]) if "loss" in run else truth.excess_of_rate(run["lr"])
        run |= {"task": name, "seed": seed, "best": truth.best_lr, "updates": task.updates}
        run |= {"configured": task.habitual_lr, "configured_excess": truth.excess_of_rate(task.habitual_lr)}
    return runs


def complete_grid(pool, regrid):
    grid = {} if regrid else json.loads(GRID_FILE.read_text())
    if missing := [task.name for task in TASKS if task.name not in grid]:
        grid |= dict(zip(missing, pool.map(grid_entry, missing, 1), strict=True))
        lines = [f"{json.dumps(task.name)}: {json.dumps(grid[task.name])}" for task in TASKS]
        GRID_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=PARTS, default="all", help="tune on the tuning part alone")
    parser.add_argument("--no-peers", action="store_true", help="score auto alone")
    parser.add_argument("--replay", action="store_true", help="score auto's search on recorded trials")
    parser.add_argument("--exact", action="store_true", help="make a full run at each suggested rate")
    parser.add_argument("--regrid", action="store_true", help="measure the stored grid again; several core-hours")
    parser.add_argument("--save", type=Path, help="a JSON file for every single result")
    parser.add_argument("--plot", type=Path, help="a picture of excess against cost")
    arguments = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(initializer=prepare_worker) as pool:
        complete_grid(pool, arguments.regrid)
        jobs = [(task.name, seed, arguments) for task in PARTS[arguments.part] for seed in SEEDS]
        runs = [run for scored in pool.starmap(score, jobs, 1) for run in scored]
    if arguments.save:
        arguments.save.write_text(json.dumps(runs))
    for_all = {run["finder"] for run in runs if run["updates"] < LONG}
    long = [run for run in runs if run["updates"] >= LONG and "family" in run]
    for part in PARTS if arguments.part == "all" else [arguments.part]:
        names = {task.name for task in PARTS[part]}
        report.tables(part, [run for run in runs if run["task"] in names and run["finder"] in for_all])
        report.tables(f"{part}, {LONG} updates or more", [run for run in long if run["task"] in names])
    report.worst(runs)
    report.wins(long, row(OURS, "25%")["finder"])
    if arguments.plot:
        report.plot(long, arguments.plot)
