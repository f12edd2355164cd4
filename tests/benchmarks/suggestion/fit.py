"""Refit the corrections on the tuning tasks, and cross-validate each: python -m tests.benchmarks.suggestion.fit

Each family of tasks is scored with constants that were fitted on the other families. The first run records its trials.
"""

import argparse
import math
import multiprocessing

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.optimize import minimize

from lightning_lrsched.range_test.search import Corrections, TrialStatistics, range_scale, trial_statistics

from . import replay
from .grid import SEEDS, Truth, constant_rate_truth
from .report import GOOD, LOST
from .score import limits, prepare_worker
from .tasks import BY_NAME, TUNING

DECADES = np.arange(-8, 3.01, 0.05)
FAMILIES = {
    "pretrained": "bert minilm resnet gpt",
    "convolutional": "cnn",
    "recurrent": "lstm gru rnn",
    "transformer": "prenorm postnorm transformer",
    "unsupervised": "autoencoder denoiser contrastive",
    "regression": "diabetes elevation membrane centres visits seasons",
    "tables": "cancer affairs",
    "characters": "chars",
    "digits": "digits",
    "mnist": "mnist",
}
# Runs with no schedule need full runs of their own, so they use every second task of those that are quick.
WITHOUT_DECAY = [task for task in TUNING if not any(word in task.name for word in FAMILIES["pretrained"].split())][::2]
WITHOUT_DECAY = [task.name for task in WITHOUT_DECAY if task.updates <= 8000 and "norm" not in task.name]
REMOVALS = {
    "The random walk": ["random_walk", "harmless_walk"],
    "Fixed steps": ["fixed_steps"],
    "Momentum": ["momentum"],
    "No decay": ["no_decay"],
    "All four": list(Corrections._fields),
}


def rows_of(name, seed):
    """One row for each kind of run of this task: what the search has seen, and the excess at each rate."""
    task, rows = BY_NAME[name], []
    kinds = [(budget or "no budget", budget and limit, Truth(task, seed)) for budget, limit in limits(task).items()]
    kinds += [("no decay", None, constant_rate_truth(task))] if name in WITHOUT_DECAY else []
    for kind, budget, truth in kinds:
        search, scope = replay.search(task, seed, budget, lacks_decay=kind == "no decay")
        has_learnt = search.last_round is not None and search.last_round.has_learnt
        excess = np.exp(np.interp(DECADES, truth.decades, np.log(truth.losses))) / truth.losses.min() - 1
        rows.append(
            {
                "task": name,
                "kind": kind,
                "family": next(key for key, words in FAMILIES.items() if any(word in name for word in words.split())),
                "evidence": trial_statistics(scope, search.last_round) if has_learnt else TrialStatistics(*[0] * 7),
                "doubt": (search.suggestion.unreliable_reason or "") if has_learnt else "no trials",
                "configured": math.log10(task.habitual_lr),
                "best": math.log10(truth.best_lr),
                "excess": excess,
            }
        )
    return rows


class Runs:
    def __init__(self, rows):
        vars(self).update({key: np.array([row[key] for row in rows]) for key in rows[0]})
        self.evidence = TrialStatistics(*self.evidence.astype(float).T)
        # The cost is smoothed over the rates, because each point of the grid is a single noisy run.
        self.cost = gaussian_filter1d(np.log1p(np.minimum(self.excess, 3)), 1, mode="nearest")

    def at(self, table, places):
        position = np.clip((places - DECADES[0]) / 0.05, 0, len(DECADES) - 1.001)
        rows, left = np.arange(len(places)), position.astype(int)
        return table[rows, left] + (position - left) * (table[rows, left + 1] - table[rows, left])

    def estimates(self, corrections):
        return self.evidence.best - corrections.drop(self.evidence)

    def fit(self, chosen, removed=()):
        free = [name for name in Corrections._fields if name not in removed]

        def corrections(values):
            return Corrections(**dict.fromkeys(removed, 0), **dict(zip(free, values, strict=True)))

        def cost(values):
            return self.at(self.cost, self.estimates(corrections(values)))[chosen & (self.doubt == "")].mean()

        return corrections(
            minimize(cost, [0.4] * len(free), method="Powell", bounds=[(0, 1.5)] * len(free)).x if free else []
        )

    def cross_validated(self, removed=()):
        places = np.zeros(len(self.family))
        for family in FAMILIES:
            is_held_out = self.family == family
            places[is_held_out] = self.estimates(self.fit(~is_held_out, removed))[is_held_out]
        return places

    def trained_at(self, estimates, ignored_doubt="", keeps_a_near_rate=True):
        is_near = (abs(estimates - self.configured) < 0.125) & keeps_a_near_rate
        return np.where(is_near | ~np.isin(self.doubt, ["", ignored_doubt]), self.configured, estimates)

    def table_row(self, name, places):
        excess, configured = self.at(self.excess, places), self.at(self.excess, self.configured)
        scores = np.median(excess), np.quantile(excess, 0.9), np.expm1(np.log1p(np.minimum(excess, 3)).mean())
        worse = np.mean((1 + excess) / (1 + configured) > 1 + GOOD)
        print(f"| {name} | {scores[0]:.1%} | {scores[1]:.0%} | {scores[2]:.1%} | {sum(excess > LOST)} | {worse:.1%} |")


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    with multiprocessing.get_context("spawn").Pool(initializer=prepare_worker) as pool:
        jobs = [(task.name, seed) for task in TUNING for seed in SEEDS]
        runs = Runs([row for rows in pool.starmap(rows_of, jobs, 1) for row in rows])
    fitted, estimates = runs.fit(runs.family != ""), runs.cross_validated()
    print("Fitted:", {name: round(float(value), 2) for name, value in fitted._asdict().items()})
    errors = ((runs.best - estimates) / range_scale(runs.evidence.extrapolation))[runs.doubt == ""]
    print(f"RANGE_BELOW, RANGE_ABOVE = {-np.quantile(errors, 0.05):.2f}, {np.quantile(errors, 0.95):.2f}")
    print(f"\n{len(estimates)} runs, cross-validated by family\n")
    print("| Removed | Median excess | 90th percentile | Mean | Lost | Worse than configured |\n" + "|---" * 6 + "|")
    runs.table_row("Nothing", runs.trained_at(estimates))
    for name, removed in REMOVALS.items():
        runs.table_row(name, runs.trained_at(runs.cross_validated(removed)))
    runs.table_row("Keeping a configured rate that is near", runs.trained_at(estimates, keeps_a_near_rate=False))
    for doubt in ("no learning", "collapse", "unstable start"):
        runs.table_row(f"The doubt: {doubt}", runs.trained_at(estimates, doubt))


if __name__ == "__main__":
    main()
