"""Runs in a plain torch loop, each made once and then read from a cache outside the repository.

Delete the cache after changing a task.
"""

import hashlib
import math
import os
import pickle
import sqlite3
from functools import cache
from pathlib import Path

import torch

FOLDER = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "lightning_lrsched")
OTHER_BATCHES = 100  # added to the seed: a search does not see the batches of the run that scores it


@cache
def _database():
    FOLDER.mkdir(parents=True, exist_ok=True)
    database = sqlite3.connect(FOLDER / "records.sqlite", timeout=60, isolation_level=None)
    database.execute("create table if not exists records (key primary key, value)")
    return database


def recorded(key, make):
    """What `make()` gave when this key was first asked for."""
    key = hashlib.sha256(repr(key).encode()).hexdigest()
    if row := _database().execute("select value from records where key = ?", (key,)).fetchone():
        return pickle.loads(row[0])
    value = make()
    _database().execute("replace into records values (?, ?)", (key, pickle.dumps(value)))
    return value


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def validation_loss(task, model, rows=None):
    x, y = task.split[1]
    with torch.no_grad():
        loss = task.loss(model.eval()(x[:rows]), y[:rows]).item()
    model.train()
    return loss


def batches(task, seed):
    x, y = task.split[0]
    generator = torch.Generator().manual_seed(seed)
    while True:
        for rows in torch.randperm(len(x), generator=generator).split(task.batch_size):
            if len(rows) == task.batch_size:
                yield x[rows], y[rows]


def losses(task, model, optimizer, rates, order):
    """Train, and give the loss of each update. `order` seeds the batches."""
    for rate, (x, y) in zip(rates, batches(task, order), strict=False):
        optimizer.param_groups[0]["lr"] = rate
        loss = task.loss(model(x), y)
        value = loss.item()
        if math.isfinite(value):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        yield value
        if not math.isfinite(value):
            return


def cosine(updates):
    """The schedule of every task: a warmup over 5% of the run, and a cosine fall."""
    warmup = math.ceil(updates / 20)
    falls = [(1 + math.cos(math.pi * step / (updates - warmup))) / 2 for step in range(updates - warmup)]
    return [step / warmup for step in range(warmup)] + falls


def full_run(task, seed, lr, updates=None, order=None, shape=cosine):
    """The validation loss after the task's schedule, squeezed into `updates`, or None if the run diverged."""
    model, rates = task.build(seed), [lr * share for share in shape(updates or task.updates)]
    *_, last = losses(task, model, task.optimizer(trainable(model), lr=lr), rates, seed if order is None else order)
    final = validation_loss(task, model)
    return final if math.isfinite(last + final) else None


def final_loss(task, seed, lr, updates=None, order=None):
    """`full_run`, made once."""
    key = "final", task.name, seed, f"{lr:.4g}", updates or task.updates, seed if order is None else order
    return recorded(key, lambda: full_run(task, seed, lr, updates, order))


def constant_rate_loss(task, seed, quarter):
    """`full_run` with no schedule, made once. The rate is in quarter decades."""
    key, lr = ("const", task.name, seed, quarter), 10 ** (quarter / 4)
    return recorded(key, lambda: full_run(task, seed, lr, shape=lambda updates: [1] * updates))
