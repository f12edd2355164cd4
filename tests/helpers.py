"""Small modules and real Trainers for the tests."""

import faulthandler
import logging
import math
import multiprocessing
import os
import re
import socket
import subprocess
import sys
import traceback
import warnings
from contextlib import contextmanager
from pathlib import Path

import torch
from lightning_utilities.core import rank_zero
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.package import pl

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
KILLED = "this rank has died"
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}

X = torch.randn(512, 8, generator=torch.Generator().manual_seed(0))
Y = (X[:, :4].sum(1) > 0).long()


def loader(batches=10, batch_size=8, **options):
    rows = torch.arange(batches * batch_size) % len(X)
    return DataLoader(TensorDataset(X[rows], Y[rows]), batch_size, **options)


class Unsized:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(loader(self.batches))


class Model(pl.LightningModule):
    """`used` lists the groups' settings at each update that really ran."""

    def __init__(self, optimizer=torch.optim.SGD, lr=1.0, ratios=(1,), **options):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))
        self.make, self.rate, self.ratios, self.options = optimizer, lr, ratios, options
        self.used = []

    def loss(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        parts = [self.net] if len(self.ratios) == 1 else [self.net[0], self.net[2]]
        groups = [{"params": p.parameters(), "lr": self.rate * r} for p, r in zip(parts, self.ratios, strict=True)]
        return self.watched(self.make(groups, **self.options))

    def watched(self, optimizer):
        optimizer.register_step_post_hook(self.note)
        return optimizer

    def note(self, optimizer, *_):
        if not getattr(optimizer, "found_inf", 0):
            self.used.append([{**group, "params": None, "lr": float(group["lr"])} for group in optimizer.param_groups])

    def values(self, key="lr", group=0):
        return [groups[group][key] for groups in self.used if len(groups) > group]

    @property
    def lrs(self):
        return self.values()


def fit(model, callbacks, data=None, val=None, ckpt_path=None, **options):
    callbacks = list(callbacks) if isinstance(callbacks, (list, tuple)) else [callbacks]
    saves = any(isinstance(callback, pl.callbacks.Checkpoint) for callback in callbacks)
    limit = {} if "max_steps" in options else {"max_epochs": 1}
    options = {**QUIET, "accelerator": "cpu", "enable_checkpointing": saves, **limit, **options}
    trainer = pl.Trainer(callbacks=callbacks, **options)
    trainer.fit(model, loader() if data is None else data, val, ckpt_path=ckpt_path)
    return trainer


def rates(callback, data=None, model=None, **options):
    model = model or Model()
    fit(model, callback, data, **options)
    return model.lrs


def every_step(folder="ckpt"):
    return pl.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)


def cosine(tick, total):
    return (1 + math.cos(math.pi * min(tick / total, 1))) / 2


@contextmanager
def our_warnings():
    """The texts of this package's warnings, filled in on the way out."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(warning.message) for warning in caught if "lightning_lrsched" in warning.filename]


@contextmanager
def one_warning(pattern):
    """Exactly one warning of ours, which matches."""
    with our_warnings() as texts:
        yield
    assert len(texts) == 1 and re.search(pattern, texts[0]), texts


@contextmanager
def no_warning():
    with our_warnings() as texts:
        yield
    assert texts == [], texts


@contextmanager
def console():
    """The lines that are printed through Lightning, under either package."""
    lines, handler, log = [], logging.Handler(), rank_zero.log
    handler.emit = lambda record: lines.append(record.getMessage())
    log.addHandler(handler)
    try:
        yield lines
    finally:
        log.removeHandler(handler)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rank(rank, ranks, port, folder, environment, function, arguments):
    os.chdir(folder)
    os.environ.update(environment)
    os.environ.update(LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), MASTER_PORT=str(port), MASTER_ADDR="127.0.0.1")
    torch.set_num_threads(1)
    faulthandler.enable()
    try:
        outcome = function(*arguments)
    except BaseException:
        outcome = traceback.format_exc()
    torch.save(outcome, f"rank{rank}.pt")


def on_ranks(ranks, function, *arguments, start="forkserver"):
    """What `function` returns in each of several processes on loopback, or its traceback. A hang fails the test."""
    context = multiprocessing.get_context(start)
    slow_imports = ["torch._dynamo", "matplotlib.figure", *({"deepspeed"} & sys.modules.keys())]
    multiprocessing.set_forkserver_preload(["tests.helpers", "lightning_lrsched", *slow_imports])
    shared = (ranks, free_port(), os.getcwd(), dict(os.environ), function, arguments)
    files = [Path(f"rank{rank}.pt") for rank in range(ranks)]
    for file in files:
        file.unlink(missing_ok=True)
    processes = [context.Process(target=_rank, args=(rank, *shared)) for rank in range(ranks)]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(120)
            assert not process.is_alive(), "a rank hangs"
    finally:
        for process in processes:
            process.kill()
    return [torch.load(file, weights_only=False) if file.exists() else KILLED for file in files]


def python(*arguments, check=True):
    """Run a real interpreter in the present folder. Returns all that it printed."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, env=environment)
    assert (done.returncode == 0) == check, done.stdout + done.stderr
    return done.stdout + done.stderr
