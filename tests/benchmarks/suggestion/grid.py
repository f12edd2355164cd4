"""Full training runs on a quarter-decade grid of rates: the truth that finders are scored against.

The runs are a plain torch loop, so that the truth does not depend on the package that it judges.
"""

import json
import math
from pathlib import Path

import numpy as np
import torch

GRID_FILE = Path(__file__).with_name("grid.json")
SEEDS = (0, 1, 2)


def validation_loss(task, model):
    x, y = task.split[1]
    with torch.no_grad():
        loss = task.loss(model.eval()(x), y).item()
    model.train()
    return loss


def batches(task, seed):
    x, y = task.split[0]
    generator = torch.Generator().manual_seed(seed)
    while True:
        for rows in torch.randperm(len(x), generator=generator).split(task.batch_size):
            if len(rows) == task.batch_size:
                yield x[rows], y[rows]


def full_run(task, seed, lr):
    """The final validation loss after a 5% warmup and a cosine fall, or None if the run diverged."""
    model = task.build(seed)
    optimizer = task.optimizer([p for p in model.parameters() if p.requires_grad], lr=lr)
    warmup = math.ceil(task.updates / 20)
    for step, (x, y) in zip(range(task.updates), batches(task, seed), strict=False):
        fall = (1 + math.cos(math.pi * (step - warmup) / (task.updates - warmup))) / 2
        optimizer.param_groups[0]["lr"] = lr * (step / warmup if step < warmup else fall)
        loss = task.loss(model(x), y)
        if not math.isfinite(loss.item()):
            return None
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    final = validation_loss(task, model)
    return final if math.isfinite(final) else None


def measure(task, seed):
    """Whole decades from 10 down, then every quarter decade within a decade of the best rate."""
    losses = {}

    def best():
        return min(losses, key=lambda quarter: math.inf if losses[quarter] is None else losses[quarter])

    untrained = validation_loss(task, task.build(seed))
    for quarter in range(4, -33, -4):
        losses[quarter] = full_run(task, seed, 10 ** (quarter / 4))
        # Not while runs still diverge: a network that collapses to the mean at a huge rate is no best run.
        if best() - quarter >= 12 and losses[quarter] is not None and losses[best()] < untrained:
            break
    while missing := [quarter for quarter in range(best() - 4, best() + 5) if quarter not in losses]:
        nearest = min(missing, key=lambda quarter: abs(quarter - best()))
        losses[nearest] = full_run(task, seed, 10 ** (nearest / 4))
    quarters = sorted(losses)
    rounded = [losses[quarter] and float(f"{losses[quarter]:.6g}") for quarter in quarters]
    return {"untrained": untrained, "quarter_decades": quarters, "losses": rounded}


class Truth:
    """One task and seed of the stored grid."""

    def __init__(self, task, seed):
        record = json.loads(GRID_FILE.read_text())[task.name][seed]
        self.task, self.untrained = task, record["untrained"]
        self.decades = np.array(record["quarter_decades"]) / 4
        self.losses = np.array([self.comparable(loss) for loss in record["losses"]])
        self.best_lr = 10 ** self.decades[self.losses.argmin()]

    def comparable(self, loss):
        """A run that diverged, or ended worse than it began, counts as untrained."""
        loss = self.untrained if loss is None else min(loss, self.untrained)
        return math.exp(loss) if self.task.can_go_negative else loss

    def excess_of_loss(self, loss):
        return self.comparable(loss) / self.losses.min() - 1

    def excess_of_rate(self, lr):
        """Read off the grid, with straight lines between its points on logarithmic axes."""
        if lr is None:
            return self.excess_of_loss(None)
        return math.exp(np.interp(math.log10(lr), self.decades, np.log(self.losses))) / self.losses.min() - 1
