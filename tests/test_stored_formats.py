"""What a release has stored must open in every later one. Never regenerate these fixtures: add new ones."""

import json
import math
import pickle
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from torch.optim.lr_scheduler import StepLR

from lightning_lrsched import (
    LRGuardCallback,
    LRRangeTestCallback,
    LRScheduleCallback,
    Plateau,
    RangeTestResult,
    ValueScheduleCallback,
    find_lr,
)
from lightning_lrsched.schedules import Cosine, OneCycle
from tests.guard.runs import guarded, held_out_loss
from tests.helpers import FIXTURES, Model, cosine, fit, loader, our_warnings, rates
from tests.lr_schedule.test_plateau import Stuck
from tests.stored_objects import all_callbacks, all_curves, callbacks_with_rare_options, train
from tests.stored_runs import RUNS, SAVED_AT, UPDATES

V1, V3, V4 = FIXTURES / "v1", FIXTURES / "v3", FIXTURES / "v4"  # of releases 0.1.0, 0.2.0 and 0.3.0
since_0_2 = pytest.mark.parametrize("folder", [V3, V4], ids=lambda folder: folder.name)
RESULT = (V1 / "result.json").read_text()
RESULT_2 = (V3 / "result_with_a_score.json").read_text()


def stored_run(kind, *callbacks, **options):
    """The run that `plateau_on_a_<kind>.ckpt` is from. It was saved after 3 of its 5 epochs."""
    curve = {"lr_scheduler": partial(StepLR, step_size=3)} if kind == "scheduler" else {"schedule": "cosine"}
    schedule = LRScheduleCallback(**curve, warmup=2, plateau=Plateau("val_loss", patience=1, factor=0.5))
    model, test = Stuck(), LRRangeTestCallback(num_steps=3, method=lambda *_: 0.25, apply=True)
    fit(model, [test, schedule, *callbacks], loader(2), loader(1), max_epochs=5, **options)
    return model, test


@pytest.mark.parametrize(
    ("kind", "curve"), [("curve", partial(cosine, total=8)), ("scheduler", lambda t: 0.1 ** (t // 3))]
)
def test_a_version_1_checkpoint_resumes(kind, curve):
    path = V1 / f"plateau_on_a_{kind}.ckpt"
    torch.load(path, weights_only=True)
    with our_warnings() as caught:
        model, test = stored_run(kind, ckpt_path=path)
    assert model.lrs == pytest.approx([0.25 * 0.5 * curve(t) for t in range(4, 8)])
    assert test.result.suggestion == 0.25 and not caught


@pytest.mark.parametrize(
    ("name", "folder"),
    [
        pytest.param(name, folder, id=f"{name}-{folder.name}")
        for folder in sorted(FIXTURES.glob("v*"))
        for name, run in RUNS.items()
        if run.since_version <= int(folder.name[1:])
    ],
)
def test_a_checkpoint_from_mid_run_resumes_with_the_unbroken_values_and_no_warning(name, folder):
    run, path = RUNS[name], folder / f"{name}.ckpt"
    if (name, folder.name) == ("wrapped_plateau", "v1") and torch.__version__ < "2.13":
        pytest.skip("version 1 tells a scheduler by the order of its attributes, and was written under torch 2.13")
    torch.load(path, weights_only=True)
    with our_warnings() as of_the_whole:
        whole = run.fit()
    with our_warnings() as caught:
        resumed = run.fit(ckpt_path=path)
    assert len(of_the_whole) == (name == "guard")  # its rollback
    assert whole.lrs == pytest.approx([run.rate(t) for t in range(UPDATES)])
    for key in ("lr", "momentum", "weight_decay"):
        for group in (0, 1):
            assert resumed.values(key, group) == pytest.approx(whole.values(key, group)[SAVED_AT:])
    assert resumed.lr == whole.lr and not caught


def test_pickles_of_version_1_open_and_work():
    objects = pickle.loads((V1 / "objects.pickle").read_bytes())
    assert objects["result"] == RangeTestResult.load(V1 / "result_of_a_run.json")
    assert (objects["plateau"], objects["find_lr"]) == (Plateau("val_loss", patience=3), find_lr)
    assert objects["curves"] == [OneCycle(), Cosine(end=0.1)] and objects["preview"].lr == [1, 0.5]
    assert rates([objects["test"], objects["schedule"]], model=Model()) == [0.5] * 6 + [0.5, 0.25] * 2
    assert objects["test"].result.lrs == pytest.approx([1e-4, 1e-3, 1e-2, 1e-1, 1])


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("v*/result*.json")), ids=lambda path: "/".join(path.parts[-2:]))
def test_a_stored_result_is_written_again_as_it_was_and_plots(path):
    result, stored = RangeTestResult.load(path), json.loads(path.read_text())
    written = json.loads(result.to_json(), parse_constant=pytest.fail)
    assert all(written[name] == stored[name] for name in stored.keys() - {"version"})
    drawn = {lr for axes in result.plot().axes for line in axes.lines for lr in line.get_xdata()}
    assert {trial["lr"] for trial in stored["trials"]} | {stored["suggestion"]} <= drawn


def test_a_version_1_result_opens_whole():
    result = RangeTestResult.load(V1 / "result.json")
    assert (result.suggestion, result.good_range, result.trials[0].updates) == (0.01, (0.005, 0.02), 50)
    assert math.isnan(result.losses[-1]) and result.trials[1].loss == math.inf


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RESULT[:200], "truncated"),
        ("", "truncated"),
        ("[]", "no format version"),
        (RESULT.replace('"version": 1', '"version": 4'), "newer.*Upgrade"),
        (RESULT.replace('"lrs"', '"rates"'), "incomplete: it has no `lrs`"),
        *[
            (json.dumps(json.loads(RESULT) | {name: value}), f"its `{name}` is")
            for name, values in {
                "suggestion": [-1, 0, math.nan, "high"],
                "good_range": [[0.1], [0.1, 0.01], [-1, 1]],
                "trials": [[{"lr": 0.1}], None],
                "rules": [[], {"auto": -1}],
                "epoch": [None, -1],
                "method": [None],
            }.items()
            for value in values
        ],
        (RESULT_2.replace('"stages"', '"steps"'), "incomplete: it has no `stages`"),
        (RESULT_2.replace('"monitor_mode": "max"', '"monitor_mode": 1'), "its `stages` is"),
        (json.dumps(json.loads(RESULT_2) | {"trials": []}), "`stages` hold more"),
        (RESULT.replace('"lrs": [', '"lrs": [1, '), "differ in length"),
    ],
)
def test_a_damaged_or_newer_result(text, message):
    with pytest.raises(ValueError, match=message):
        RangeTestResult.from_json(text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_result_saved_again_on_windows(encoding, tmp_path):
    (tmp_path / "result.json").write_text(RESULT, encoding=encoding, newline="\r\n")
    assert RangeTestResult.load("result.json").suggestion == 0.01


@pytest.mark.parametrize("callback", [LRScheduleCallback, LRRangeTestCallback])
def test_newer_callback_state(callback):
    checkpoint = torch.load(V1 / "plateau_on_a_curve.ckpt", weights_only=True)
    checkpoint["callbacks"][callback().state_key]["version"] = 99
    torch.save(checkpoint, "newer.ckpt")
    with pytest.raises(ValueError, match=f"{callback.__name__}.*newer"):
        stored_run("curve", ckpt_path="newer.ckpt")


@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("v*")), ids=lambda folder: folder.name)
@pytest.mark.parametrize(
    ("name", "callback"),
    [("wrapped_plateau", LRScheduleCallback), ("curve", LRScheduleCallback), ("applied", LRRangeTestCallback)],
)
def test_callback_state_with_a_field_missing_or_spoilt_names_it(folder, name, callback):
    state = torch.load(folder / f"{name}.ckpt", weights_only=True)["callbacks"][callback().state_key]
    for key in state.keys() - {"version"}:
        without = [] if key == "configured_lr" else [{other: state[other] for other in state if other != key}]
        for spoilt in (*without, state | {key: b"bytes"}):
            with pytest.raises(ValueError, match=f"{callback.__name__}.*`{key}`"):
                callback().load_state_dict(spoilt)
        for inner in (
            state[key] if key in ("counts", "origin", "layout", "plateau", "watch", "wrapped") and state[key] else ()
        ):
            with pytest.raises(ValueError, match=rf"`{key}\.{inner}`"):
                callback().load_state_dict(state | {key: {k: v for k, v in state[key].items() if k != inner}})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("applied", {0: {"built_at": 0.1, "applied": rate}}) for rate in (-1, math.nan, None)),
        ("applied", {0: {"built_at": 0.1}}),
        ("results", [1]),
        ("module_rates", {"attribute": {"lr": "text"}}),
    ],
)
def test_a_range_tests_state_with_an_impossible_value_names_it(name, value):
    state = {"version": 3, "results": [RESULT], "module_rates": {}, "applied": {}}
    LRRangeTestCallback().load_state_dict(state)
    with pytest.raises(ValueError, match=f"its `{name}` is"):
        LRRangeTestCallback().load_state_dict(state | {name: value})


@pytest.mark.parametrize(
    ("name", "callback", "nested"),
    [
        ("cooldown", LRScheduleCallback(), "cooldown"),
        ("tokens_groups_and_a_value", ValueScheduleCallback("optimizer.weight_decay", 1), "counts"),
        ("guard", LRGuardCallback(), "history"),
    ],
)
def test_the_state_of_a_cooldown_a_value_or_the_guard_with_a_field_missing_or_of_a_newer_version(
    name, callback, nested
):
    state = torch.load(FIXTURES / "v3" / f"{name}.ckpt", weights_only=True)["callbacks"][callback.state_key]
    for key in state.keys() - {"version"}:
        with pytest.raises(ValueError, match=f"{type(callback).__name__}.*`{key}`"):
            callback.load_state_dict({other: state[other] for other in state if other != key})
    for key in state[nested]:
        with pytest.raises(ValueError, match=rf"`{nested}\.{key}`"):
            callback.load_state_dict(state | {nested: {k: v for k, v in state[nested].items() if k != key}})
    with pytest.raises(ValueError, match="newer"):
        callback.load_state_dict(state | {"version": 99})


def unpickled(folder, name):
    if folder == V3 and np.__version__ < "2" and name not in ("curves", "results"):
        pytest.skip("these samples hold arrays of numpy 2")
    return pickle.loads((folder / f"{name}.pickle").read_bytes())


def test_the_old_default_of_trials_in_a_pickle_is_no_bound_and_a_new_one_is():
    objects = pickle.loads((V1 / "objects.pickle").read_bytes())
    (old,) = (each for each in objects.values() if isinstance(each, LRRangeTestCallback))
    new = pickle.loads(pickle.dumps(LRRangeTestCallback(max_lr=10, trials=5)))
    assert (old._settings.trials, new._settings.trials, new._settings.max_lr) == (None, 5, 10)


@since_0_2
def test_pickled_curves_and_results_open_whole(folder):
    assert unpickled(folder, "curves") == all_curves()
    results = unpickled(folder, "results")
    assert results["result"].to_json() == RangeTestResult.load(folder / "result_of_the_pickles.json").to_json()
    assert results["preview"].lr == [1, 0.75, 0.5, 0.25]
    assert [(each.step, each.cause, each.factor) for each in results["rollbacks"]] == [(30, "not finite", 0.25)]


@pytest.mark.parametrize(("name", "update"), [("running", 50), ("trained", 60)])
@since_0_2
def test_pickled_callbacks_keep_what_they_knew(folder, name, update):
    callbacks, results = unpickled(folder, f"{name}_callbacks"), unpickled(folder, "results")
    assert callbacks["test"].result.to_json() == results["result"].to_json()
    assert callbacks["guard"].rollbacks == results["rollbacks"]
    share = 0.1 + 0.9 * cosine(update - 4, 56)
    peak = results["result"].suggestion if folder == V3 else 0.02  # 0.3.0 does not apply what two trials suggest
    assert callbacks["schedule"].last_lr == pytest.approx([0.25 * peak * share])
    assert callbacks["value"].last_value == pytest.approx(0.01 - 0.009 * update / 60)


@pytest.mark.parametrize("name", ["unused", "running", "trained"])
@since_0_2
def test_pickled_callbacks_train_like_new_ones(folder, name):
    old, new = unpickled(folder, f"{name}_callbacks"), all_callbacks()
    with our_warnings():
        assert train(old).used == train(new).used
    assert old["guard"].rollbacks == new["guard"].rollbacks and old["guard"].rollbacks[0].factor == 0.25


@pytest.mark.parametrize("name", callbacks_with_rare_options())
@since_0_2
def test_pickled_callbacks_keep_their_rare_options(folder, name):
    old, new = unpickled(folder, "rare_options")[name], callbacks_with_rare_options()[name]
    models = [Model(torch.optim.Adam, 0.02), Model(torch.optim.Adam, 0.02)]
    models[1].load_state_dict(models[0].state_dict())
    for model, callback in zip(models, (old, new), strict=True):
        fit(model, callback, loader(60))
    assert models[0].used == models[1].used and getattr(old, "tag", None) == getattr(new, "tag", None)


@since_0_2
def test_a_checkpoint_from_a_blow_up_goes_back_to_its_good_state(folder):
    shutil.copytree(folder / "blow_up", "moved")
    model, [event], _ = guarded(ckpt_path="moved/last.ckpt", steps=250)
    assert 60 <= event.to_step <= 103 and model.lrs[-1] == 0.01 and held_out_loss(model) < 0.3


def test_the_good_file_of_release_0_2_resumes_by_itself():
    model, rollbacks, warnings = guarded(ckpt_path=V3 / "blow_up" / "lr_guard_good.ckpt", steps=250)
    assert (rollbacks, warnings, model.lrs) == ([], [], [0.02] * 145) and held_out_loss(model) < 0.3
