"""Checkpoints in doubt, resumes, and disks that are full."""

import os
import resource
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from lightning_lrsched import LRGuardCallback
from tests.guard.runs import Learner, Stream, assert_same, at, explode, guarded, held_out_loss, kill, mislabel, poison
from tests.helpers import fit
from tests.measured import At
from tests.package import ModelCheckpoint, pl

SPARE = "ckpt/lr_guard_good.ckpt"


def loss_of(path):
    model = Learner()
    model.load_state_dict(torch.load(path, weights_only=True)["state_dict"])
    return held_out_loss(model)


def last_only(every=5, folder="ckpt", **options):
    return ModelCheckpoint(folder, save_last=True, save_top_k=0, every_n_train_steps=every, **options)


def files():
    return sorted(path.name for path in Path("ckpt").iterdir())


class Inspects(pl.Callback):
    def __init__(self, folder="ckpt"):
        self.folder = Path(folder)

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step >= 95:
            assert any(loss_of(path) < 0.6 for path in self.folder.iterdir()), trainer.global_step


def crash(trainer):
    raise KeyError("crash")


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize(("fault", "step"), [(poison, 100), (poison, 103), (explode, 100), (explode, 103), (kill, 103)])
def test_at_every_step_some_file_is_good_and_the_spare_goes_once_it_is_needless(fault, step, weights_only):
    _, rollbacks, _ = guarded(at(step, fault), Inspects(), last_only(save_weights_only=weights_only), steps=180)
    assert len(rollbacks) == 1 and files() == ["last.ckpt"] and loss_of("ckpt/last.ckpt") < 0.4


def test_weights_that_are_nan_are_never_written():
    guarded(at(50, poison), ModelCheckpoint("ckpt", "{step}", every_n_train_steps=1, save_top_k=-1), steps=55)
    assert all(loss_of(f"ckpt/{name}") < 2 for name in files()) and len(files()) == 55
    assert guarded(steps=55, ckpt_path="ckpt/step=50.ckpt")[0].lrs == [0.01] * 5


@pytest.mark.parametrize("fault", [explode, kill])
def test_a_resume_from_a_checkpoint_in_doubt_goes_back_to_the_spare(fault):
    with pytest.raises(KeyError):
        guarded(at(103, fault), At(106, crash), last_only())
    assert loss_of(SPARE) < 0.6 < 1.2 < loss_of("ckpt/last.ckpt")
    os.rename("ckpt", "moved")
    model, [event], _ = guarded(Inspects("moved"), last_only(folder="moved"), ckpt_path="moved/last.ckpt", steps=250)
    assert 60 <= event.to_step <= 103 and model.lrs[-1] == 0.01 and held_out_loss(model) < 0.3


@pytest.mark.parametrize("spare", ["kept", "gone", "cut short"])
def test_a_resume_from_a_false_alarm_goes_on_as_the_unbroken_run(spare):
    def data(first=0):
        stream = Stream(250, mislabel(lambda index: 0.9 * (index >= 100)))
        stream.index = first
        return stream

    with pytest.raises(KeyError):
        guarded(At(106, crash), last_only(), data=data())
    if spare == "gone":
        os.remove(SPARE)
    if spare == "cut short":
        os.truncate(SPARE, 500)
    model, rollbacks, warnings = guarded(ckpt_path="ckpt/last.ckpt", data=data(105))
    assert rollbacks == [] and ["could not load" in text for text in warnings] == [True] * (spare == "cut short")
    assert_same(model.state_dict(), guarded(data=data())[0].state_dict())


@pytest.mark.parametrize(("step", "rollbacks"), [(96, 1), (99, 0), (100, 0)])
def test_an_explosion_in_the_last_updates_leaves_the_spare(step, rollbacks):
    assert len(guarded(at(step, explode), last_only(), steps=100)[1]) == rollbacks and loss_of(SPARE) < 0.6


def test_a_sound_checkpoint_elsewhere_does_not_take_the_spares_place():
    export = at(140, lambda trainer: trainer.save_checkpoint("export/weights.ckpt", weights_only=True))
    guarded(at(98, explode), export, last_only(every=100, save_on_train_epoch_end=False), steps=150)
    assert loss_of(SPARE) < 0.6


def test_a_spare_that_cannot_be_written_gets_one_warning_and_is_not_named_as_good():
    class Refuses(pl.plugins.TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, **options):
            if "lr_guard" in str(path):
                raise OSError(28, "No space left on device")
            super().save_checkpoint(checkpoint, path, **options)

    first, second = guarded(at(98, explode), last_only(), plugins=[Refuses()], steps=130)[2]
    assert "could not save a good state" in first and "gone back" in second and "lr_guard_good" not in second


def test_an_error_in_doubt_leaves_the_spare_though_no_checkpoint_was_saved_before():
    with pytest.raises(KeyError):
        guarded(at(103, explode), At(106, crash), last_only(every=1000))
    assert loss_of(SPARE) < 0.6


def test_after_a_rollback_the_spare_has_the_lowered_rate():
    with pytest.raises(KeyError):
        guarded(at(98, explode), At(130, crash), last_only(every=100))
    assert guarded(ckpt_path=SPARE, steps=140)[0].lrs[-1] == 0.01


def test_a_false_alarm_leaves_the_run_and_its_files_as_they_would_be():
    def run(*guard):
        model = Learner()
        fit(model, [*guard, last_only(), notes], Stream(300, mislabel(lambda index: 0.9 * (index >= 100))))
        return model.state_dict(), torch.load("ckpt/last.ckpt", weights_only=True)["state_dict"]

    seen, notes = [], At(110, lambda _: seen.extend(files()))
    with_the_guard = run(LRGuardCallback())
    assert files() == ["last.ckpt"] and "lr_guard_good.ckpt" in seen
    os.remove("ckpt/last.ckpt")
    assert_same(with_the_guard, run())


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
