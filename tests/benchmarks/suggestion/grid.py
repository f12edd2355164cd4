"""Full training runs on a grid of rates: the truth that finders are scored against.

The runs are a plain torch loop, so that the truth does not depend on the package that it judges.
"""

import json
import math
from functools import cache
from pathlib import Path

import numpy as np

from .records import constant_rate_loss, final_loss, validation_loss

GRID_FILE = Path(__file__).with_name("grid.json")
SEEDS = (0, 1, 2)
_FIRST, _LOWEST, _HIGHEST = -8, -48, 24  # in quarter decades


def _comparable(task, untrained, loss):
    """A run that diverged, or ended worse than it began, counts as untrained."""
    loss = untrained if loss is None else min(loss, untrained)
    return math.exp(loss) if task.can_go_negative else loss


def _next_quarter(scores, untrained):
    best, low, high = min(sorted(scores), key=scores.get), min(scores), max(scores)
    halfway = (scores[best] + untrained) / 2
    if scores[best] == untrained:
        wanted = [low - 4]
    else:
        wanted = [best + offset for offset in (2, -2, 4, -4, 1, -1)]
        wanted += [high + 4] if scores[high] < min(halfway, 2 * scores[best]) else []
        wanted += [low - 4] if scores[low] < (halfway if best - low < 12 else min(halfway, 2 * scores[best])) else []
    return next((quarter for quarter in wanted if quarter not in scores and _LOWEST <= quarter <= _HIGHEST), None)


def measure(task, seed, known=None, first=_FIRST):
    """A quarter, a half and a whole decade on each side of the best rate, then decades until training fails."""
    if known:
        untrained, losses = known["untrained"], dict(zip(known["quarter_decades"], known["losses"], strict=True))
    else:
        untrained, losses = validation_loss(task, task.build(seed)), {first: final_loss(task, seed, 10 ** (first / 4))}
    while True:
        scores = {quarter: _comparable(task, untrained, loss) for quarter, loss in losses.items()}
        if (quarter := _next_quarter(scores, _comparable(task, untrained, None))) is None:
            break
        losses[quarter] = final_loss(task, seed, 10 ** (quarter / 4))
    quarters = sorted(losses)
    rounded = [losses[quarter] and float(f"{losses[quarter]:.6g}") for quarter in quarters]
    return {"untrained": untrained, "quarter_decades": quarters, "losses": rounded}


def measure_seeds(task, known=None):
    records, first = [], _FIRST
    for seed in SEEDS:
        records.append(measure(task, seed, known and known[seed], first))
        first = round(2 * math.log10(Truth(task, seed, records[-1]).best_lr)) * 2
    return records


@cache
def stored():
    return json.loads(GRID_FILE.read_text())


class Truth:
    """One task and seed of the stored grid."""

    def __init__(self, task, seed, record=None):
        record = record or stored()[task.name][seed]
        self.task, self.seed, self.untrained = task, seed, record["untrained"]
        self.decades = np.array(record["quarter_decades"]) / 4
        self.losses = np.array([_comparable(task, self.untrained, loss) for loss in record["losses"]])
        self.best_lr = 10 ** self.decades[self.losses.argmin()]

    def excess_of_loss(self, loss):
        return _comparable(self.task, self.untrained, loss) / self.losses.min() - 1

    def excess_of_rate(self, lr):
        """Straight lines between the grid's points, on logarithmic axes. A rate beyond them gets a run of its own."""
        if lr is None:
            return self.excess_of_loss(None)
        if not self.decades[0] <= math.log10(lr) <= self.decades[-1]:
            return self.excess_of_loss(final_loss(self.task, self.seed, lr))
        return math.exp(np.interp(math.log10(lr), self.decades, np.log(self.losses))) / self.losses.min() - 1


def constant_rate_truth(task):
    """One seed's full runs with no schedule, at the best peak rate of a cosine and up to 1.5 decades below it."""
    top = round(4 * np.mean([math.log10(Truth(task, seed).best_lr) for seed in SEEDS]))
    quarters = [top + offset for offset in (-6, -4, -3, -2, -1, 0)]
    losses = [constant_rate_loss(task, 0, quarter) for quarter in quarters]
    return Truth(task, 0, {"untrained": Truth(task, 0).untrained, "quarter_decades": quarters, "losses": losses})
