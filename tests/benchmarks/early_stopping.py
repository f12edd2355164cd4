"""What a cooldown before `EarlyStopping`'s stop is worth: python -m tests.benchmarks.early_stopping

Half of a task's held-out rows decide on the stop and on the best checkpoint. The other half gives the scores.
"""

import argparse
import logging
import multiprocessing
import statistics
import tempfile
import warnings

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

from lightning_lrsched import LRScheduleCallback
from tests.benchmarks.suggestion.tasks import BY_NAME, TUNING

TASKS = [task.name for task in TUNING if task.updates <= 1000 and not task.can_go_negative and "bert" not in task.name][
    :48:4
]
COLUMNS = [f"{run}, {weights}" for run in ("Cooldown", "No decay") for weights in ("last weights", "best checkpoint")]
SEEDS = range(3)
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}


class Learner(pl.LightningModule):
    def __init__(self, task, seed):
        super().__init__()
        self.task, self.net = task, task.build(seed)

    def training_step(self, batch, batch_idx):
        return self.task.loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return self.task.optimizer(self.net.parameters(), lr=self.task.habitual_lr)


def train(task, seed, cooldown=None, updates=None):
    """((the last weights' loss, the best checkpoint's), the updates). A run of given `updates` has no decay."""
    model, (training, held) = Learner(task, seed), task.split
    validation, scoring = ([[part[start::2] for part in held]] for start in (0, 1))
    check_every = task.updates // 10
    with tempfile.TemporaryDirectory() as folder:
        best = ModelCheckpoint(folder, monitor="val_loss", save_on_train_epoch_end=False)
        stop = EarlyStopping("val_loss", patience=3) if updates is None else StopsAt(updates)
        callbacks = [LRScheduleCallback("constant", warmup=20, cool_down_before_stop=cooldown), stop, best]
        limits = {"max_steps": 20 * task.updates, "val_check_interval": check_every, "check_val_every_n_epoch": None}
        trainer = pl.Trainer(callbacks=callbacks, accelerator="cpu", **limits, **QUIET)
        data = DataLoader(TensorDataset(*training), task.batch_size, shuffle=True, drop_last=True)
        trainer.fit(model, data, DataLoader(validation, batch_size=None))
        made, rows = trainer.global_step, DataLoader(scoring, batch_size=None)
        scores = [trainer.validate(model, rows, path, verbose=False) for path in (None, best.best_model_path)]
    return [score["val_loss"] for [score] in scores], made


class StopsAt(pl.Callback):
    def __init__(self, updates):
        self.updates = updates

    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step == self.updates


def gains(name, seed):
    """Of the cooldown and of as many updates without a decay, over the plain stop."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    task = BY_NAME[name]
    (plain, _), (cooled, updates) = train(task, seed), train(task, seed, "10%")
    others = [*cooled, *train(task, seed, updates=updates)[0]]
    return [1 - loss / reference for loss, reference in zip(others, plain * 2, strict=True)]


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = []
    with multiprocessing.get_context("spawn").Pool() as pool:
        for name in TASKS:
            runs = pool.starmap(gains, [(name, seed) for seed in SEEDS], 1)
            rows.append([statistics.mean(column) for column in zip(*runs, strict=True)])
            print(f"{name}: {', '.join(f'{gain:.1%}' for gain in rows[-1])}", flush=True)
    for label, column in zip(COLUMNS, zip(*rows, strict=True), strict=True):
        print(f"{label}: a median of {statistics.median(column):.1%}, from {min(column):.1%} to {max(column):.1%}")


if __name__ == "__main__":
    main()
