import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_lrsched import LRGuardCallback
from lightning_lrsched.guard.report import LossCurve
from lightning_lrsched.guard.state import Rollback
from tests.guard.runs import Learner, Stream, at, explode, guarded, poison
from tests.helpers import fit
from tests.package import loggers, pl


@pytest.mark.parametrize(
    "wrong",
    [
        {"spike_threshold": 1},
        {"spike_threshold": True},
        {"factor": 0},
        {"factor": 2},
        {"max_rollbacks": -1},
        {"max_rollbacks": 1.5},
        {"monitor": 1},
        {"checkpoint_dir": True},
        {"optimizer_idx": -1},
        {"detect_jumps": "maybe"},
    ],
)
def test_a_bad_argument_is_named(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        LRGuardCallback(**wrong)


@pytest.mark.parametrize("factor", ["25%", "2.5e-1", 0.25])
def test_a_factor_as_people_type_it(factor):
    assert guarded(at(25, poison), guard=LRGuardCallback(factor=factor), steps=40)[0].lrs[-1] == 0.005


@pytest.mark.parametrize(
    ("guards", "message"),
    [
        ([{"optimizer_idx": 1}], "returned 1 optimizer"),
        ([{"checkpoint_dir": "a_file"}], "`checkpoint_dir` 'a_file'"),
        ([{}, {"optimizer_idx": "all"}], "One guard serves|more than one stateful"),
    ],
)
def test_refused_before_the_first_update(guards, message):
    Path("a_file").touch()
    model = Learner()
    with pytest.raises((ValueError, OSError, RuntimeError), match=message):
        fit(model, [LRGuardCallback(**options) for options in guards], Stream(5))
    assert model.lrs == []


@pytest.mark.parametrize("ckpt_path", [None, "ckpt/last.ckpt"])
def test_a_monitor_that_is_not_logged_by_step(ckpt_path):
    guarded(pl.callbacks.ModelCheckpoint("ckpt", save_last=True), steps=30)
    with pytest.raises(ValueError, match="'val_loss'` is not logged by step"):
        guarded(guard=LRGuardCallback(monitor="val_loss"), val=Stream(1), ckpt_path=ckpt_path, max_epochs=2)


def test_copies_in_mid_run_and_afterwards_hold_the_list_and_no_state():
    guard, copies = LRGuardCallback(), []
    guarded(at(25, poison), at(35, lambda _: copies.append(pickle.dumps(guard))), guard=guard, steps=40)
    assert pickle.loads(copies[0]).rollbacks == copy.deepcopy(guard).rollbacks == guard.rollbacks != []
    assert len(copies[0]) < 5000


@pytest.mark.parametrize("faults", [[], [(45, poison), (95, explode)]])
def test_scalars_and_a_figure_only_after_rollbacks(faults):
    logger = loggers.TensorBoardLogger("logs")
    rollbacks = guarded(*(at(*fault) for fault in faults), logger=logger, steps=150)[1]
    written = EventAccumulator(logger.log_dir).Reload()
    assert written.Tags()["images"] == ["lr_guard/run"] * bool(faults) and len(rollbacks) == len(faults)
    if faults:
        first, second = written.Scalars("lr_guard/rollbacks")
        assert (first.step + 1, first.value, second.value) == (rollbacks[0].step, 1, 2)
        assert [each.value for each in written.Scalars("lr_guard/lr_scale")] == [0.5, 0.25]


def test_the_figure_of_a_long_run_is_thinned_and_keeps_a_spike():
    trace = LossCurve()
    for start in range(0, 50_000, 20):
        rows = np.ones((20, 3))
        rows[7, 1] = 9 if start == 12_340 else 1
        trace.add(rows, start, start + 20)
    steps, losses = trace.draw([Rollback(30_000, 29_900, "jump", 0.5, 1)]).axes[0].lines[0].get_data()
    assert len(steps) < 4100 and steps[-1] == 50_000 and steps[losses.argmax()] == pytest.approx(12_348, abs=16)
