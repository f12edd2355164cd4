"""What a release has stored must open in every later one. Never regenerate these fixtures: add new ones."""

import json
import math
from functools import partial

import pytest
import torch
from torch.optim.lr_scheduler import StepLR

from lightning_lrsched import LRRangeTestCallback, LRScheduleCallback, Plateau, RangeTestResult
from tests.helpers import FIXTURES, cosine, fit, loader, our_warnings
from tests.scheduling.test_plateau import Stuck

RESULT = (FIXTURES / "result_v1.json").read_text()


def stored_run(kind, *callbacks, **options):
    """The run that `checkpoint_v1_<kind>.ckpt` is from. It was saved after 3 of its 5 epochs."""
    curve = {"lr_scheduler": partial(StepLR, step_size=3)} if kind == "wrapped" else {"schedule": "cosine"}
    schedule = LRScheduleCallback(**curve, warmup=2, plateau=Plateau("val_loss", patience=1, factor=0.5))
    model, test = Stuck(), LRRangeTestCallback(num_steps=3, method=lambda *_: 0.25, apply=True)
    fit(model, [test, schedule, *callbacks], loader(2), loader(1), max_epochs=5, **options)
    return model, test


@pytest.mark.parametrize(
    ("kind", "curve"), [("curve", partial(cosine, total=8)), ("wrapped", lambda t: 0.1 ** (t // 3))]
)
def test_a_version_1_checkpoint_resumes(kind, curve):
    path = FIXTURES / f"checkpoint_v1_{kind}.ckpt"
    torch.load(path, weights_only=True)
    with our_warnings() as caught:
        model, test = stored_run(kind, ckpt_path=path)
    assert model.lrs == pytest.approx([0.25 * 0.5 * curve(t) for t in range(4, 8)])
    assert test.result.suggestion == 0.25 and not caught


def test_a_version_1_result_opens_whole():
    result = RangeTestResult.load(FIXTURES / "result_v1.json")
    assert (result.suggestion, result.good_range, result.trials[0].updates) == (0.01, (0.005, 0.02), 50)
    assert math.isnan(result.losses[-1]) and result.trials[1].loss == math.inf
    assert json.loads(RESULT).items() <= json.loads(result.to_json(), parse_constant=pytest.fail).items()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RESULT[:200], "truncated"),
        ("", "truncated"),
        ("[]", "no format version"),
        (RESULT.replace('"version": 1', '"version": 2'), "newer.*Upgrade"),
        (RESULT.replace('"lrs"', '"rates"'), "incomplete"),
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
    checkpoint = torch.load(FIXTURES / "checkpoint_v1_curve.ckpt", weights_only=True)
    checkpoint["callbacks"][callback().state_key]["version"] += 1
    torch.save(checkpoint, "newer.ckpt")
    with pytest.raises(ValueError, match=f"{callback.__name__}.*newer"):
        stored_run("curve", ckpt_path="newer.ckpt")
