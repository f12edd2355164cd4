"""Checkpoints in doubt, resumes, and disks that are full."""

import argparse
import os
import resource
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_lrsched import LRGuardCallback
from tests.guard.runs import Learner, Stream, assert_same, at, explode, guarded, held_out_loss, kill, mislabel, poison
from tests.helpers import fit, python
from tests.measured import At
from tests.package import ModelCheckpoint, pl


def loss_of(path):
    model = Learner()
    model.load_state_dict(torch.load(path, weights_only=True)["state_dict"])
    return held_out_loss(model)


def good_step(path):
    """Return the step of the earlier state that the checkpoint holds, if any."""
    good = torch.load(path, weights_only=True)["callbacks"]["LRGuardCallback"]["good"]
    return good and good["step"]


def last_only(every=5, folder="ckpt", **options):
    return ModelCheckpoint(folder, save_last=True, save_top_k=0, every_n_train_steps=every, **options)


def files():
    return sorted(path.name for path in Path("ckpt").iterdir())


def crash(trainer):
    raise KeyError("crash")


@pytest.mark.parametrize(("fault", "step"), [(poison, 100), (poison, 103), (explode, 100), (explode, 103), (kill, 103)])
def test_each_checkpoint_is_good_or_holds_a_good_state(fault, step):
    saver = ModelCheckpoint("ckpt", "{step}", every_n_train_steps=5, save_top_k=-1)
    assert len(guarded(at(step, fault), saver, steps=180)[1]) == 1 and len(files()) == 180 / 5
    for path in (f"ckpt/step={each}.ckpt" for each in range(95, 181, 5)):
        assert loss_of(path) < 0.6 or 60 <= good_step(path) < step, path
    assert good_step("ckpt/step=95.ckpt") is good_step("ckpt/step=180.ckpt") is None


@pytest.mark.parametrize("fault", [poison, explode])
def test_a_checkpoint_of_the_weights_alone_gets_the_good_weights(fault):
    with pytest.raises(KeyError):
        guarded(at(103, fault), At(106, crash), last_only(save_weights_only=True))
    assert loss_of("ckpt/last.ckpt") < 0.6


def test_weights_that_are_nan_are_never_written():
    guarded(at(50, poison), ModelCheckpoint("ckpt", "{step}", every_n_train_steps=1, save_top_k=-1), steps=55)
    assert all(loss_of(f"ckpt/{name}") < 2 for name in files()) and len(files()) == 55
    assert guarded(steps=55, ckpt_path="ckpt/step=50.ckpt")[0].lrs == [0.01] * 5


class Configured(Learner):
    """Its checkpoints need `weights_only=False`, and its hooks rename their keys."""

    def on_save_checkpoint(self, checkpoint):
        checkpoint["options"], checkpoint["weights"] = argparse.Namespace(), checkpoint.pop("state_dict")

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = checkpoint.pop("weights")


def average():
    if not hasattr(pl.callbacks, "EMAWeightAveraging"):
        pytest.skip("this Lightning has no `EMAWeightAveraging`")
    return pl.callbacks.EMAWeightAveraging(decay=0.9)


def configured():
    if not hasattr(pl.callbacks, "EMAWeightAveraging"):
        pytest.skip("this Lightning has no `weights_only` in `fit`")
    return Configured()


def with_statistics(model):
    model.net[1].append(nn.BatchNorm1d(16))
    return model


RUNS = {
    "buffers": lambda: (with_statistics(Learner()), [], {}),
    "hooks and a Namespace": lambda: (configured(), [], {"weights_only": False}),
    "an average": lambda: (Learner(), [average()], {}),
}


@pytest.mark.parametrize(("fault", "step"), [(explode, 103), (kill, 103), (explode, 3)])
@pytest.mark.parametrize("name", RUNS)
def test_a_resume_from_a_broken_checkpoint_goes_back_to_the_good_state_in_it(name, fault, step):
    model, callbacks, _ = RUNS[name]()
    with pytest.raises(KeyError):
        guarded(at(step, fault), At(step + 3, crash), last_only(), *callbacks, model=model)
    os.rename("ckpt/last.ckpt", "moved.ckpt")
    (model, callbacks, options), guard = RUNS[name](), LRGuardCallback()
    trainer = pl.Trainer(max_steps=260, callbacks=[*callbacks, guard], logger=False, accelerator="cpu")
    with pytest.warns(UserWarning, match="gone back"):
        trainer.fit(model, Stream(260), ckpt_path="moved.ckpt", **options)
    [event] = guard.rollbacks
    assert step - 45 <= event.to_step < step and model.lrs[-1] == 0.01 and held_out_loss(model) < 0.3


def test_two_runs_in_one_folder_each_keep_their_own_good_state():
    def start(name, sign):
        def flip(_, __, y):
            y.copy_(y if sign > 0 else 3 - y)

        with pytest.raises(KeyError):
            saver = ModelCheckpoint("ckpt", name, every_n_train_steps=105)
            guarded(at(103, explode), At(106, crash), saver, data=Stream(200, flip))

    start("first", 1)
    start("second", -1)
    guarded(last_only(), steps=30)
    model, [event], _ = guarded(ckpt_path="ckpt/first.ckpt", steps=120)
    assert event.step > 105 and held_out_loss(model) < 0.6


def harder(first=0):
    stream = Stream(250, mislabel(lambda index: 0.9 * (index >= 100)))
    stream.index = first
    return stream


def test_a_resume_from_a_false_alarm_goes_on_as_the_unbroken_run():
    with pytest.raises(KeyError):
        guarded(At(106, crash), last_only(), data=harder())
    assert good_step("ckpt/last.ckpt") <= 100
    model, *told = guarded(ckpt_path="ckpt/last.ckpt", data=harder(105))
    assert told == [[], []]
    assert_same(model.state_dict(), guarded(data=harder())[0].state_dict())


def test_a_false_alarm_leaves_the_run_and_its_files_as_they_would_be():
    def run(*guard):
        fit(model := Learner(), [*guard, last_only()], harder())
        return model.state_dict(), torch.load("ckpt/last.ckpt", weights_only=True)["state_dict"]

    with_the_guard = run(LRGuardCallback())
    assert files() == ["last.ckpt"]
    os.remove("ckpt/last.ckpt")
    assert_same(with_the_guard, run())


def test_a_good_state_that_does_not_fit_the_model_gets_a_warning():
    with pytest.raises(KeyError):
        guarded(At(106, crash), last_only(), data=harder())
    model = Learner()
    model.register_buffer("added", torch.zeros(2))
    model.strict_loading = False
    [warning] = guarded(model=model, ckpt_path="ckpt/last.ckpt", data=harder(105))[2]
    assert "could not load the earlier state" in warning


@pytest.mark.parametrize(("step", "rollbacks"), [(96, 1), (99, 0), (100, 0)])
def test_an_explosion_in_the_last_updates_is_undone_or_leaves_a_good_state(step, rollbacks):
    model, found, _ = guarded(at(step, explode), last_only(), steps=100)
    assert len(found) == rollbacks
    assert held_out_loss(model) < 0.6 if rollbacks else 60 <= good_step("ckpt/last.ckpt") < step


def test_a_checkpoint_that_an_error_in_a_blow_up_brings_about_holds_a_good_state():
    saver = pl.callbacks.OnExceptionCheckpoint("ckpt")
    with pytest.raises(KeyError):
        guarded(at(103, explode), At(106, crash), saver)
    assert 60 <= good_step(saver.ckpt_path) < 103


def test_a_checkpoint_that_an_error_brings_about_has_good_weights():
    saver = pl.callbacks.OnExceptionCheckpoint("ckpt")
    with pytest.raises(KeyError):
        guarded(at(103, poison), At(105, crash), saver)
    assert loss_of(saver.ckpt_path) < 0.6


def test_so_has_one_from_inside_a_step_as_a_signal_handler_saves_it():
    class Saves(Learner):
        def training_step(self, batch, batch_idx):
            if batch_idx == 104:
                self.trainer.save_checkpoint("signal.ckpt")
            return super().training_step(batch, batch_idx)

    assert len(guarded(at(103, poison), model=Saves(), steps=130)[1]) == 1 and loss_of("signal.ckpt") < 0.6


def test_testing_with_an_earlier_checkpoint_leaves_the_list_alone():
    guard, saver = LRGuardCallback(), ModelCheckpoint("ckpt", "{step}", every_n_train_steps=20, save_top_k=-1)
    model = guarded(at(45, poison), saver, guard=guard, steps=60)[0]
    model.trainer.validate(model, Stream(1), ckpt_path="ckpt/step=20.ckpt", verbose=False)
    assert len(guard.rollbacks) == 1


@contextmanager
def no_file_can_grow():
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        yield lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("full_from", [0, 70])
def test_a_full_disk_gives_one_warning(full_from):
    with no_file_can_grow() as fill:
        model, _, [warning] = guarded(At(full_from, fill), guard=LRGuardCallback(checkpoint_dir="scratch"))
    assert "`checkpoint_dir` 'scratch'" in warning and "Training goes on" in warning and len(model.lrs) == 200


def test_the_states_from_before_the_disk_was_full_still_serve():
    with no_file_can_grow() as fill:
        guard = LRGuardCallback(checkpoint_dir="scratch")
        model, [event], _ = guarded(At(75, fill), at(125, kill), guard=guard, steps=260)
    assert event.to_step == 70 and held_out_loss(model) < 0.3


def test_nan_with_no_state_at_all_ends_the_run():
    with no_file_can_grow() as fill, pytest.raises(RuntimeError, match="no room for a state"):
        guarded(At(0, fill), at(25, poison), guard=LRGuardCallback(checkpoint_dir="scratch"))


def test_with_a_full_folder_harder_data_is_still_no_failure():
    with no_file_can_grow() as fill:
        data, guard = (
            Stream(250, mislabel(lambda index: 0.9 * (index >= 100))),
            LRGuardCallback(checkpoint_dir="scratch"),
        )
        _, rollbacks, warnings = guarded(At(75, fill), data=data, guard=guard)
    assert rollbacks == [] and len(warnings) == 1


CAPPED = """
import re, resource
from pathlib import Path
import torch
from lightning_lrsched import LRGuardCallback
from tests.guard.runs import Learner, at, guarded, poison

class Large(Learner):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) + 1e-9 * self.ballast.sum()

def cap():
    used = 1024 * int(re.search(r"VmSize:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
    resource.setrlimit(resource.RLIMIT_AS, (used + 5 * model.ballast.nbytes, -1))

torch.set_num_threads(1)
model, guard = Large(fused=True), LRGuardCallback()
model.ballast = torch.nn.Parameter(torch.ones(2**24))
model.on_fit_start = cap
guarded(steps=1)
_, rollbacks, texts = guarded(at(5, poison), model=model, guard=guard, steps=25)
print("Survived", len(rollbacks), len(texts), bool(model.ballast.isfinite().all()))
"""


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux")
def test_under_a_memory_cap_the_copies_go_to_disk():
    """The cap has room for the gradient and Adam's moments, and not for a copy of those and the weights."""
    Path("capped.py").write_text(CAPPED)
    assert "Survived 1 1 True" in python("capped.py")
