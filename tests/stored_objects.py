"""The pickles in `tests/fixtures/v*`, and checkpoints from the middle of a blow-up, in public names only.

A release writes its samples once: python -m tests.stored_objects tests/fixtures/v<N>
"""

import os
import pickle
import shutil
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch.optim.lr_scheduler import StepLR

from lightning_lrsched import LRGuardCallback, LRRangeTestCallback, LRScheduleCallback, Plateau, ValueScheduleCallback
from lightning_lrsched import schedules as curves
from tests.guard.runs import Learner, Stream, at, explode, poison
from tests.helpers import fit
from tests.measured import At
from tests.package import ModelCheckpoint
from tests.sharded.engines import on_two
from tests.sharded.test_guard import guarded, times


def all_curves():
    plain = "Constant Cosine HalfCosine Linear OneCycle Trapezoid Triangular"
    return [
        *(getattr(curves, name)() for name in plain.split()),
        curves.Chain(["constant", curves.Linear(start=0.5)], lengths=["50%"]),
        curves.CosineRestarts(cycles=2),
        curves.Exponential(end=0.25),
        curves.ExponentialGrowth(end_lr=1),
        curves.Function(abs),
        curves.InverseSqrt(timescale=1),
        curves.Milestones(at=[1, "75%"], factor=0.5),
        curves.Piecewise(at=[0, 2], levels=[1, 0.5], linear=True),
        curves.Polynomial(power=2),
        curves.Repeat("linear", every=2, decay=0.5),
        curves.StepDecay(every=2, factor=0.5),
        curves.WarmupStableDecay(cooldown="50%"),
    ]


def all_callbacks():
    return {
        "test": LRRangeTestCallback(1e-4, 1, 20, trials=2, trial_steps=10, apply=True),
        "schedule": LRScheduleCallback("cosine", warmup=4, end=0.1, plateau=Plateau("val_loss")),
        "value": ValueScheduleCallback("optimizer.weight_decay", curves.Linear(0.01, 0.001)),
        "guard": LRGuardCallback(factor=0.25, max_rollbacks=3),
    }


class Tagged(LRScheduleCallback):
    def __init__(self, tag):
        super().__init__("linear", warmup=2)
        self.tag = tag


def rows_of(batch):
    return len(batch[0])


def callbacks_with_rare_options():
    return {
        "groups": LRScheduleCallback("linear", groups=[0], lr=0.01, warmup="10%", warmup_shape="cosine"),
        "scheduler": LRScheduleCallback(lr_scheduler=partial(StepLR, step_size=7), warmup=3, warmup_start=0.5),
        "cooldown": LRScheduleCallback("constant", total=40, stop_at_total=True, cool_down_for=5),
        "momentum pair": LRScheduleCallback("one_cycle", momentum=(0.95, 0.85), frequency=2),
        "momentum curve": LRScheduleCallback(momentum=curves.Linear(0.9, 0.5), momentum_total=20),
        "tokens": LRScheduleCallback(total="1k tokens", count_tokens=rows_of),
        "subclass": Tagged("mine"),
        "value": ValueScheduleCallback("optimizer.eps", curves.Linear(1e-6, 1e-8), total="50%", interval="batch"),
        "test": LRRangeTestCallback(1e-4, 1, 20, method="valley", apply=True),
        "guard": LRGuardCallback(optimizer_idx=0, factor=0.1),
    }


def train(callbacks, *others):
    """60 updates, with NaN weights after the 25th."""
    model = Learner()
    fit(model, [at(25, poison), *callbacks.values(), *others], Stream(60), Stream(1))
    return model


def write_pickles(folder):
    def write(name, objects):
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(objects))

    write("rare_options", callbacks_with_rare_options())
    callbacks = all_callbacks()
    write("unused_callbacks", callbacks)
    train(callbacks, At(50, lambda _: write("running_callbacks", callbacks)))
    write("trained_callbacks", callbacks)
    result, preview = callbacks["test"].result, LRScheduleCallback("linear").preview(4)
    write("results", {"result": result, "rollbacks": callbacks["guard"].rollbacks, "preview": preview})
    (folder / "result_of_the_pickles.json").write_text(result.to_json())
    write("curves", all_curves())


def write_a_checkpoint_from_a_blow_up(folder):
    """The weights explode after update 103, and the process dies after the checkpoint of update 105."""

    def die(trainer):
        raise InterruptedError

    class Saver(ModelCheckpoint):
        def state_dict(self):  # it would hold absolute paths
            return {}

    saver = Saver("ckpt", save_last=True, save_top_k=0, every_n_train_steps=5)
    saver.dirpath = "ckpt"
    with suppress(InterruptedError):
        fit(Learner(), [at(103, explode), At(106, die), saver, LRGuardCallback()], Stream(250))
    shutil.copytree("ckpt", folder / "blow_up")


def save_a_sharded_blow_up(engine, path):
    def save(trainer):
        trainer.save_checkpoint(path)
        trainer.should_stop = True

    guarded(engine, At(65, times(-100), "on_train_batch_end"), At(66, save))


def main(target):
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        torch.manual_seed(0)
        write_pickles(target)
        write_a_checkpoint_from_a_blow_up(target)
        on_two(save_a_sharded_blow_up, "FSDP1, sharded files", "sharded_blow_up")
        shutil.copytree("sharded_blow_up", target / "sharded_blow_up")


if __name__ == "__main__":
    from tests import stored_objects  # the pickles must not name `__main__`

    stored_objects.main(Path(sys.argv[1]).resolve())
