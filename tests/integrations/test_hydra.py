"""Every argument from Hydra, with no `_convert_`."""

import math
import pickle

import pytest
from torch.optim.lr_scheduler import OneCycleLR

from lightning_lrsched import LRScheduleCallback, Plateau, schedules
from tests.helpers import Model, cosine, loader, rates
from tests.lr_schedule.test_plateau import Stuck
from tests.range_test.test_with_callbacks import Doubles

pytestmark = pytest.mark.integrations

IN = "_target_: lightning_lrsched.schedules"
CURVES = {
    "Exponential": ("end: 0.1", {"end": 0.1}),
    "StepDecay": ("every: 2", {"every": 2}),
    "Milestones": ("at: [1, 50%]", {"at": [1, "50%"]}),
    "Piecewise": ("at: [0, 2], levels: [1, 1e-1]", {"at": [0, 2], "levels": [1, 0.1]}),
    "Repeat": (f"schedule: {{{IN}.OneCycle}}, times: 2", {"schedule": schedules.OneCycle(), "times": 2}),
    "Chain": (f"phases: [{{{IN}.Linear}}, cos], lengths: [2]", {"phases": ["linear", "cosine"], "lengths": [2]}),
    "Function": ("function: {_target_: hydra.utils.get_method, path: math.cos}", {"function": math.cos}),
}


def from_yaml(text, target="LRScheduleCallback"):
    from hydra.utils import instantiate
    from omegaconf import OmegaConf

    config = OmegaConf.create(f"peak: 0.01\ncallback: {{_target_: lightning_lrsched.{target}, {text}}}")
    callback = instantiate(config.callback)
    assert b"omegaconf" not in pickle.dumps(callback) or "_partial_" in text
    return callback


@pytest.mark.parametrize("name", sorted(set(schedules.__all__) - {"Schedule", "Span", "ExponentialGrowth"}))
def test_every_curve_alone_and_inside_a_chain(name):
    text, options = CURVES.get(name, ("", {}))
    curve, node = getattr(schedules, name)(**options), f"{{{IN}.{name}, {text}}}"
    chain = f"{{{IN}.Chain, phases: [constant, {node}], lengths: [2]}}"
    for written, meant in ((node, curve), (chain, schedules.Chain(["constant", curve], [2]))):
        assert rates(from_yaml(f"schedule: {written}")) == rates(LRScheduleCallback(meant))


@pytest.mark.parametrize(
    "text",
    [
        "lr_scheduler: OneCycleLR, lr_scheduler_kwargs: {max_lr: [0.01]}",
        "lr_scheduler: OneCycleLR, lr_scheduler_kwargs: {max_lr: ['${peak}']}",
        "lr_scheduler: {_target_: torch.optim.lr_scheduler.OneCycleLR, _partial_: true, max_lr: [0.01]}",
        "lr_scheduler: [{_target_: torch.optim.lr_scheduler.OneCycleLR, _partial_: true, max_lr: [0.01]}]",
    ],
)
def test_a_wrapped_scheduler_gets_real_lists(text):
    optimizer = (model := Model(momentum=0.9)).configure_optimizers()
    scheduler = OneCycleLR(optimizer, 0.01, total_steps=10)
    for _ in range(10):
        optimizer.step()
        scheduler.step()
    assert rates(from_yaml(text), model=Model(momentum=0.9)) == pytest.approx(model.lrs)


@pytest.mark.parametrize("target", ["", f"_target_: lightning_lrsched.{Plateau.__name__}, "])
def test_a_plateau_and_a_pair(target):
    callback = from_yaml(f"momentum: [0.95, 0.85], plateau: {{{target}monitor: val_loss, patience: 0, factor: 0.5}}")
    found = rates(callback, loader(1), model := Stuck(), val=loader(1), max_epochs=4)
    assert found == pytest.approx([cosine(t, 4) * scale for t, scale in enumerate([1, 1, 0.5, 0.25])])
    assert model.values("momentum")[0] == 0.85


@pytest.mark.parametrize("entry", ["{}", "{{_target_: {}}}", "{{_target_: hydra.utils.get_class, path: {}}}"])
def test_the_range_tests_lists(entry):
    company = entry.format(f"{Doubles.__module__}.Doubles")
    test = from_yaml(f"at_epochs: [0, 1], trials: 0, with_callbacks: [{company}]", "LRRangeTestCallback")
    heard, callback = [], Doubles()
    callback.on_after_backward = lambda *_: heard.append(None)
    rates([test, callback], max_epochs=2)
    assert len(heard) == 20 + test.results[0].updates + test.results[1].updates
