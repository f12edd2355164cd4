"""Tables and a plot from scored runs. A run is a dict, and `finder` names its row."""

import numpy as np

from lightning_lrsched import _reporting as figures

LOST, GOOD = 1.0, 0.1


def _by_finder(runs):
    return {
        finder: [run for run in runs if run["finder"] == finder] for finder in dict.fromkeys(r["finder"] for r in runs)
    }


def tables(title, runs):
    print(f"\n{title}: {len({run['task'] for run in runs})} tasks\n")
    print("| Finder | Median excess | 90th percentile | Lost | Over 10% worse than configured |\n" + "|---" * 5 + "|")
    for finder, own in _by_finder(runs).items():
        excess, configured = (np.array([run[key] for run in own]) for key in ("excess", "configured_excess"))
        counts = f"{sum(excess > LOST)} of {len(own)} | {np.mean((1 + excess) / (1 + configured) > 1 + GOOD):.1%}"
        print(f"| {finder} | {np.median(excess):.1%} | {np.quantile(excess, 0.9):.0%} | {counts} |")
    print("\n| Finder | Kept: unreliable | Kept: near | Range holds the best | Median width | Most of its limit |")
    print("|---" * 6 + "|")
    for finder, own in _by_finder([run for run in runs if "range" in run]).items():
        unreliable = np.mean([not run["is_reliable"] for run in own])
        near = np.mean([run["is_reliable"] and np.isclose(run["lr"], run["configured"], atol=0) for run in own])
        holds = np.mean([bool(run["range"]) and run["range"][0] <= run["best"] <= run["range"][1] for run in own])
        width = np.median([np.log10(run["range"][1] / run["range"][0]) for run in own if run["range"]])
        used = max(run["cost"] / run["limit"] for run in own)
        print(f"| {finder} | {unreliable:.0%} | {near:.0%} | {holds:.0%} | {width:.2f} decades | {used:.1%} |")


def worst(runs, count=12):
    print("\nThe worst runs of the range test:")
    for run in sorted((run for run in runs if "range" in run), key=lambda run: -run["excess"])[:count]:
        ratio = (run["lr"] or np.nan) / run["best"]
        rate = f"{ratio:.2g} times the best{'' if run['is_reliable'] else ', which was the configured rate'}"
        print(f"  {run['finder']}, {run['task']}, seed {run['seed']}: {run['excess']:.0%}, at {rate}")


def wins(runs, ours):
    """The tasks on which a peer's mean excess is lower than that of `ours` by more than 5 points."""
    tasks = list(dict.fromkeys(run["task"] for run in runs))
    means = {
        finder: {task: np.mean([run["excess"] for run in own if run["task"] == task]) for task in tasks}
        for finder, own in _by_finder(runs).items()
    }
    print(f"\nAgainst {ours}:")
    for finder, own in means.items():
        won = [
            f"{task} ({own[task]:.0%}, {means[ours][task]:.0%})"
            for task in tasks
            if own[task] < means[ours][task] - 0.05
        ]
        lost = sum(own[task] > means[ours][task] + 0.05 for task in tasks)
        print(f"  {finder} loses on {lost} and wins on {len(won)}: {', '.join(won)}")


def plot(runs, path):
    """Excess against cost. A finder that costs nothing is a level line."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullLocator, PercentFormatter

    figure = Figure(figsize=(8.4, 3.8), dpi=150, layout="constrained")
    colours = [figures.BLUE, figures.ORANGE, figures.GREEN, figures.GREY, figures.PURPLE, figures.RED]
    for ax, (name, quantile) in zip(
        figure.subplots(1, 2), {"Median": 0.5, "90th percentile": 0.9}.items(), strict=True
    ):
        dashes = iter(["--", ":", "-."])  # level lines can lie on each other
        for family, colour in zip(dict.fromkeys(run["family"] for run in runs), colours, strict=False):
            rows = _by_finder([run for run in runs if run["family"] == family]).values()
            costs = [np.median([run["limit"] / run["updates"] for run in row]) for row in rows]
            excess = [np.quantile([run["excess"] for run in row], quantile) for row in rows]
            if len(costs) == 1:
                ax.axhline(excess[0], color=colour, linestyle=next(dashes), linewidth=1.2, label=family.strip("`"))
            else:
                ax.plot(costs, excess, "o-", color=colour, mec="white", label=family.strip("`"))
        ax.set(xscale="log", yscale="log", title=name, xlabel="Cost of the search, as a share of the run")
        ax.set_xticks([0.1, 0.25, 1])
        low, high = ax.get_ylim()
        ax.set_yticks([tick for tick in (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10) if low <= tick <= high])
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_major_formatter(PercentFormatter(1, decimals=0))
            axis.set_minor_locator(NullLocator())
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(color="#EBEBEB", linewidth=0.6)
    figure.axes[0].set_ylabel("Excess validation loss")
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    figure.savefig(path)
