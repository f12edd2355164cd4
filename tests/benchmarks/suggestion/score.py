"""Score rate finders against stored full runs: python -m tests.benchmarks.suggestion"""

import argparse
import json
import logging
import multiprocessing
import warnings
from pathlib import Path

import numpy as np
import torch

from . import finders
from .grid import GRID_FILE, SEEDS, Truth, measure_seeds
from .records import final_loss
from .tasks import BY_NAME, SET_ASIDE, TASKS, TUNING

SPREAD_SEEDS = range(5)
PARTS = {"tuning": TUNING, "set-aside": SET_ASIDE}


def prepare_worker():
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # a dying network is otherwise many times slower
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)


def grid_entry(name):
    return measure_seeds(BY_NAME[name])


def score(name, seed, with_peers, exact):
    task = BY_NAME[name]
    result = finders.ours(task, seed)
    record = {"task": name, "seed": seed, "lr": result.suggestion, "range": result.good_range, "cost": result.updates}
    if seed not in SEEDS:
        return record
    truth = Truth(task, seed)
    lrs = {"auto": result.suggestion, "auto, trials=0": finders.ours(task, seed, trials=0).suggestion}
    if with_peers:
        lrs |= finders.named_rules(task, seed)
        lrs["Lightning's Tuner"] = finders.lightning_tuner(task, seed)
        lrs["torch-lr-finder"] = finders.torch_lr_finder(task, seed)
    excess = {finder: truth.excess_of_rate(lr) for finder, lr in lrs.items()}
    if exact:
        loss = result.suggestion and final_loss(task, seed, result.suggestion)
        excess = {"auto, by a full run at its rate": truth.excess_of_loss(loss), **excess}
    return record | {"best": truth.best_lr, "excess": excess}


def report(part, records):
    scored = [record for record in records if "excess" in record]
    print(f"\n{part}: {len(scored) // len(SEEDS)} tasks, {len(SEEDS)} seeds each\n")
    print("| Finder | Median excess | 90th percentile | Within 10% of the best |\n|---|---|---|---|")
    for finder in scored[0]["excess"]:
        excess = np.array([record["excess"][finder] for record in scored])
        print(f"| {finder} | {np.median(excess):.1%} | {np.quantile(excess, 0.9):.0%} | {np.mean(excess <= 0.1):.0%} |")
    names = list(dict.fromkeys(record["task"] for record in records))
    suggestions = [[record["lr"] or np.nan for record in records if record["task"] == name] for name in names]
    spreads = np.max(suggestions, 1) / np.min(suggestions, 1)
    inside = [bool(record["range"]) and record["range"][0] <= record["best"] <= record["range"][1] for record in scored]
    print(f"\nOver {len(SPREAD_SEEDS)} seeds, within a factor of 3: {np.mean(spreads <= 3):.0%} of the tasks")
    print(f"Median factor: {np.nanmedian(spreads):.2f}. The good range holds the best rate: {np.mean(inside):.0%}")
    print(f"Most updates: {max(record['cost'] for record in records)}. The worst tasks for auto:")
    by_task = {name: [record for record in scored if record["task"] == name] for name in names}
    means = {name: np.mean([record["excess"]["auto"] for record in runs]) for name, runs in by_task.items()}
    for name in sorted(means, key=means.get)[:-6:-1]:
        ratios = ", ".join(f"{(record['lr'] or np.nan) / record['best']:.2g}" for record in by_task[name])
        print(f"  {name}: mean excess {means[name]:.0%}, suggestion over best rate {ratios}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=PARTS, help="by default both; tune on the tuning part alone")
    parser.add_argument("--no-peers", action="store_true", help="score auto alone")
    parser.add_argument("--exact", action="store_true", help="also make a full run at each of auto's suggestions")
    parser.add_argument("--regrid", action="store_true", help="measure the stored grid again; about 80 core-minutes")
    parser.add_argument("--save", type=Path, help="a JSON file for every single result")
    arguments = parser.parse_args()
    everything = []
    with multiprocessing.get_context("spawn").Pool(initializer=prepare_worker) as pool:
        grid = {} if arguments.regrid else json.loads(GRID_FILE.read_text())
        if missing := [task.name for task in TASKS if task.name not in grid]:
            grid |= dict(zip(missing, pool.map(grid_entry, missing, 1), strict=True))
            lines = [f"{json.dumps(task.name)}: {json.dumps(grid[task.name])}" for task in TASKS]
            GRID_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        for part in [arguments.part] if arguments.part else PARTS:
            options = (not arguments.no_peers, arguments.exact)
            jobs = [(task.name, seed, *options) for task in PARTS[part] for seed in SPREAD_SEEDS]
            everything += (records := pool.starmap(score, jobs, 1))
            report(part, records)
    if arguments.save:
        arguments.save.write_text(json.dumps(everything))
