"""The runs behind `tests/fixtures/v*/`, in public names only, each with the formula of its rates.

A release writes its samples once: python -m tests.stored_runs tests/fixtures/v<N>
"""

import inspect
import json
import os
import shutil
import sys
import tempfile
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch.optim import lr_scheduler as sched

import lightning_lrsched
from lightning_lrsched import (
    LRGuardCallback,
    LRRangeTestCallback,
    LRScheduleCallback,
    Plateau,
    ValueScheduleCallback,
    cli,
    make_scheduler,
)
from lightning_lrsched.range_test import rules
from lightning_lrsched.schedules import Chain, Cosine, Linear
from tests import cli_app
from tests.helpers import Model, cosine, every_step, fit, loader

SAVED_AT, UPDATES = 10, 20
METHODS = ("step", "preview", "cool_down", "reset_baseline", "plot", "to_json", "from_json", "load")


class Stalls(Model):
    def __init__(self):
        super().__init__(lr=0.1, ratios=(1, 0.1), momentum=0.9, weight_decay=0.01)
        self.lr = 0.1

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", 1.0)


class HasAScheduler(Stalls):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": sched.CosineAnnealingLR(optimizer, UPDATES), "interval": "step"}]


class BlowsUp(Stalls):
    def on_train_batch_end(self, *_):
        for weight in self.parameters() if self.global_step == 2 else ():
            weight.data.fill_(float("nan"))


@dataclass
class StoredRun:
    """Five epochs of four updates, saved in the middle of the third."""

    rate: object
    schedule: dict | None = None
    applies: bool = False
    model: type = Stalls
    trainer: dict = field(default_factory=dict)
    others: object = tuple
    since_version: int = 1

    def fit(self, *callbacks, batches=4, **options):
        model = self.model()
        callbacks += () if self.schedule is None else (LRScheduleCallback(**self.schedule),)
        callbacks += self.others()
        if self.applies:
            callbacks += (LRRangeTestCallback(num_steps=3, max_lr=1e-3, method=lambda *_: 0.25, apply=True),)
        fit(model, callbacks, loader(batches), loader(1), **{"max_epochs": 5, **self.trainer, **options})
        return model


def warmed_cosine(t):
    return t / 4 if t < 4 else cosine(t - 4, 16)


def halved(t):
    return 0.5 ** max(t // 4 - 1, 0)


RUNS = {
    "curve": StoredRun(
        lambda t: 0.05 * warmed_cosine(t),
        {"lr": 0.05, "warmup": "20%", "momentum": (0.95, 0.85), "weight_decay": "linear"},
    ),
    "by_epoch": StoredRun(
        lambda t: 0.1 * (0.5 + cosine(4 - t, 4) / 2 if t < 4 else 1 - (t // 4 - 1) / 4),
        {"schedule": "linear", "interval": "epoch", "warmup": 1, "warmup_start": 0.5, "warmup_shape": "cosine"}
        | {"momentum": Linear(0.5, 0.9), "momentum_interval": "batch", "momentum_total": 16},
    ),
    "function": StoredRun(
        lambda t: 0.1 * (1 - (t // 2 / 10) ** 2),
        {"schedule": lambda p: 1 - p**2, "frequency": 2, "restart": True},
        trainer={"max_steps": UPDATES},
    ),
    "chain_with_plateau": StoredRun(
        lambda t: 0.1 * halved(t) * (1 if t < 8 else 0.1 + 0.9 * cosine(t - 8, 12)),
        {"schedule": Chain(["constant", Cosine(end=0.1)], ["2 epochs"]), "plateau": Plateau("val_loss", "min", 0, 0.5)},
    ),
    "wrapped": StoredRun(lambda t: 0.1 * warmed_cosine(t), {"lr_scheduler": "CosineAnnealingLR", "warmup": 4}),
    "wrapped_plateau": StoredRun(
        lambda t: 0.05 * halved(t),
        {"lr_scheduler": partial(sched.ReduceLROnPlateau, patience=0, factor=0.5), "lr": 0.05},
    ),
    "applied": StoredRun(lambda t: 0.25 * warmed_cosine(t), {"warmup": 4, "lr": 0.05}, applies=True),
    "applied_to_a_scheduler": StoredRun(lambda t: 0.25 * cosine(t, UPDATES), applies=True, model=HasAScheduler),
    "tokens_groups_and_a_value": StoredRun(
        lambda t: 0.1 * warmed_cosine(t // 2 * 2),
        {"total": "1280 tokens", "warmup": "32 samples", "frequency": 2, "groups": [0], "optimizer_idx": "all"},
        others=lambda: (ValueScheduleCallback("optimizer.weight_decay", Linear(0.1, 0), total="160 samples"),),
        since_version=3,
    ),
    "cooldown": StoredRun(lambda t: 0.1 * (1 - t / 20), {"cool_down_for": "160 samples"}, since_version=3),
    "guard": StoredRun(
        lambda t: 0.1 if t < 4 else 0.05,
        {"schedule": "constant", "plateau": Plateau("val_loss", restore_best=True)},
        model=BlowsUp,
        others=lambda: (LRGuardCallback(),),
        since_version=3,
    ),
}


FLAGS = [
    *(f"--lr_schedule.{flag}" for flag in ("schedule=linear", "warmup=320 samples", "total=5120 tokens", "groups=[0]")),
    *(
        f"--lr_schedule.{flag}"
        for flag in ("stop_at_total=true", "plateau.monitor=val_loss", "plateau.restore_best=true")
    ),
    *("--lr_range_test.budget=80 steps", "--lr_range_test.optimizer_idx=all", "--lr_guard.factor=25%"),
    "--trainer.callbacks+=lightning_lrsched.ValueScheduleCallback",
    *("--trainer.callbacks.target=optimizer.eps", "--trainer.callbacks.schedule=0.001"),
]


def scheduler_state():
    """The state after 7 of 20 updates."""
    optimizer = Stalls().configure_optimizers()
    scheduler = make_scheduler(optimizer, total=UPDATES, warmup=2)
    for _ in range(7):
        optimizer.step()
        scheduler.step()
    return scheduler.state_dict()


def parameters_of(found):
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(found).parameters.values()
    ]


def public_api():
    """Each name and method, with its arguments and the path that pickles hold."""
    api = {}
    for module in (lightning_lrsched, lightning_lrsched.schedules, rules, cli):
        for name in module.__all__:
            found, path = getattr(module, name), f"{module.__name__}:{name}"
            api[path] = {"defined_in": found.__module__, "parameters": parameters_of(found)}
            if module is cli:  # its arguments are Lightning's
                api[path]["parameters"] = []
            for method in filter(partial(hasattr, found), METHODS):
                api[f"{path}.{method}"] = {"parameters": parameters_of(getattr(found, method))}
    return api


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    folder.mkdir(exist_ok=True)
    for name, run in RUNS.items():
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)
            torch.manual_seed(0)
            run.fit(every_step())
            checkpoint = torch.load(f"ckpt/step={SAVED_AT}.ckpt", weights_only=True)
            # Without the saver's own state, which holds absolute paths.
            checkpoint["callbacks"] = {k: v for k, v in checkpoint["callbacks"].items() if "Checkpoint" not in k}
            torch.save(checkpoint, folder / f"{name}.ckpt")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        del sys.argv[1:]
        cli_app.main(["fit", *FLAGS], short=True)
        shutil.copy("lightning_logs/version_0/config.yaml", folder)
        shutil.copy("lightning_logs/version_0/lr_range_test/result.json", folder)
    (folder / "scheduler.json").write_text(json.dumps(scheduler_state(), indent=2) + "\n")
    entries = (f"{json.dumps(path)}: {json.dumps(entry)}" for path, entry in public_api().items())
    (folder / "api.json").write_text("{\n" + ",\n".join(entries) + "\n}\n")
