import dataclasses
import json
import math
import random

import pytest
import torch
import transformers.optimization as hf
from torch.optim import lr_scheduler as sched

from lightning_lrsched import LRScheduleCallback, Plateau
from lightning_lrsched import schedules as s
from lightning_lrsched.schedules.names import CURVES, as_schedule
from lightning_lrsched.schedules.plateau import PlateauState, step_plateau
from tests.helpers import FIXTURES, Model, fit, loader, rates

EXPECTED = json.loads((FIXTURES / "curve_values.json").read_text())


@pytest.mark.parametrize("case", EXPECTED["start_to_end"], ids=lambda case: case["shape"])
def test_reference_values_between_two_ends(case):
    peak, end = (case["b"], case["a"]) if case["shape"] in ("triangular", "trapezoid") else (case["a"], case["b"])
    shape = s.Polynomial(power=case["power"]) if "power" in case else case["shape"]
    callback = LRScheduleCallback(shape, lr=peak, end=end / peak, total=case["T"])
    assert rates(callback, loader(len(case["values"]))) == pytest.approx(case["values"], abs=1e-9)


@pytest.mark.parametrize("case", EXPECTED["one_cycle"])
def test_reference_values_of_one_cycle(case):
    options = {name: value for name, value in case.items() if name not in ("T", "values")}
    assert s.OneCycle(**options).values(case["T"]) == pytest.approx(case["values"], abs=1e-9)


def test_reference_values_of_exponential_growth():
    (case,) = EXPECTED["exponential_growth"]
    model = Model(ratios=case["group_lrs"])
    fit(model, LRScheduleCallback("exponential_growth", end=case["end_lr"], total=case["T"]), loader(9))
    for group in (0, 1):
        assert model.values(group=group) == pytest.approx([row[group] for row in case["values"]], abs=1e-9)


def theirs(make, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler, values = make(optimizer), []
    for _ in range(steps):
        values.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return values


@pytest.mark.parametrize(
    ("curve", "warmup", "make"),
    [
        ("constant", 7, lambda o: hf.get_constant_schedule_with_warmup(o, 7)),
        ("linear", 7, lambda o: hf.get_linear_schedule_with_warmup(o, 7, 70)),
        ("cosine", 7, lambda o: hf.get_cosine_schedule_with_warmup(o, 7, 70)),
        (s.Cosine(end=0.1), 7, lambda o: hf.get_cosine_with_min_lr_schedule_with_warmup(o, 7, 70, min_lr_rate=0.1)),
        (s.CosineRestarts(4), 6, lambda o: hf.get_cosine_with_hard_restarts_schedule_with_warmup(o, 6, 70, 4)),
        (s.Polynomial(end=0.01, power=2), 7, lambda o: hf.get_polynomial_decay_schedule_with_warmup(o, 7, 70, 0.01, 2)),
        ("inverse_sqrt", 7, lambda o: hf.get_inverse_sqrt_schedule(o, 7)),
        ("inverse_sqrt", 0, lambda o: hf.get_inverse_sqrt_schedule(o, 0)),
        (s.InverseSqrt(20), 7, lambda o: hf.get_inverse_sqrt_schedule(o, 7, 20)),
        ("wsd", 7, lambda o: hf.get_wsd_schedule(o, 7, 14, 70, decay_type="linear")),
        (s.WarmupStableDecay(cooldown=9, fall="cos"), 7, lambda o: hf.get_wsd_schedule(o, 7, 9, 70)),
        (s.WarmupStableDecay(fall="1-sqrt"), 7, lambda o: hf.get_wsd_schedule(o, 7, 14, 70, decay_type="1-sqrt")),
        ("cosine", 0, lambda o: sched.CosineAnnealingLR(o, 70)),
        (s.Exponential(end=0.9**70), 0, lambda o: sched.ExponentialLR(o, 0.9)),
        (s.Polynomial(power=3), 0, lambda o: sched.PolynomialLR(o, 70, 3)),
        (s.Linear(0.25, 1), 0, lambda o: sched.LinearLR(o, 0.25, 1, 70)),
        (s.StepDecay(8, 0.5), 0, lambda o: sched.StepLR(o, 8, 0.5)),
        (s.Milestones([10, "50%"], 0.3), 0, lambda o: sched.MultiStepLR(o, [10, 35], 0.3)),
        (s.CosineRestarts(3, growth=2), 0, lambda o: sched.CosineAnnealingWarmRestarts(o, 10, 2)),
        (s.Repeat("cosine", every=9), 0, lambda o: sched.CosineAnnealingWarmRestarts(o, 9)),
        (s.Repeat("triangular", times=7), 0, lambda o: sched.CyclicLR(o, 0.1, 1, 5, cycle_momentum=False)),
        (s.Piecewise([0, 5], [0.5, 1]), 0, lambda o: sched.ConstantLR(o, 0.5, 5)),
        (s.Piecewise([0, 5], [0.5, 1], linear=True), 0, lambda o: sched.LinearLR(o, 0.5, 1, 5)),
        (lambda p: 1 - p**3, 0, lambda o: sched.LambdaLR(o, lambda t: 1 - (t / 70) ** 3)),
        (
            s.Chain([s.Linear(0.1, 1), "cosine"], [10]),
            0,
            lambda o: sched.SequentialLR(o, [sched.LinearLR(o, 0.1, 1, 10), sched.CosineAnnealingLR(o, 60)], [10]),
        ),
    ],
)
def test_whole_curves_match_torch_and_transformers(curve, warmup, make):
    assert LRScheduleCallback(curve, warmup=warmup).preview(70).lr == pytest.approx(theirs(make, 70), abs=1e-9)


def test_one_cycle_is_torchs_one_tick_shorter():
    expected = theirs(lambda o: sched.OneCycleLR(o, 1, 100, cycle_momentum=False), 100)
    assert s.OneCycle(end=0.04 / 1e4, peak_at=0.3).values(99) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        *[("1cycle", "one_cycle"), ("OneCycle", "one_cycle"), ("COS", "cosine"), ("half_cos", "half_cosine")],
        *[("exp", "exponential"), ("cosine_with_restarts", "cosine_restarts"), ("constant_with_warmup", "constant")],
    ],
)
def test_spellings(spelling, name):
    assert type(as_schedule(spelling, end=1)) is CURVES[name]


@pytest.mark.parametrize(("epochs", "warmup", "cycles"), [(9, 0, 3), (10, 0, 4), (10, "1 epoch", 3), (1, 0, 1)])
def test_automatic_cycles_are_the_root_of_the_epochs(epochs, warmup, cycles):
    preview = LRScheduleCallback("cosine_restarts", warmup=warmup).preview(epochs=epochs, batches_per_epoch=12)
    assert preview.lr.count(1.0) == cycles


def test_peaks_shrink():
    assert s.CosineRestarts(3, decay=0.5).values(6)[::2] == [1, 0.5, 0.25, 0]


def test_milestones_count_from_the_start_of_the_warmup():
    assert LRScheduleCallback(s.Milestones([3], 0.5), warmup=2).preview(5).lr == [0, 0.5, 1, 0.5, 0.5]


def test_phases_of_no_length_are_skipped():
    assert s.Chain([s.Constant(9), "linear"], [0]).values(2) == [1, 0.5, 0]
    assert s.OneCycle(peak_at=0).values(2) == pytest.approx([1, 0.5, 0])
    assert s.Trapezoid(rise_until=0, hold_until=1).values(2) == [1, 1, 1]
    assert s.WarmupStableDecay(cooldown=0).values(2) == [1, 1, 0]


def test_shares_of_a_chain_fit_an_odd_run():
    chain = s.Chain([s.Constant(1), s.Constant(2)], ["50%", "50%"])
    assert LRScheduleCallback(chain).preview(5).lr == [1, 1, 1, 2, 2]


@pytest.mark.parametrize("name", CURVES)
@pytest.mark.parametrize("total", [1, 2, 3])
def test_tiny_runs_have_finite_rates(name, total):
    end = None if name in ("constant", "inverse_sqrt") else 0.5
    for warmup in (0, 1):
        values = LRScheduleCallback(name, end=end, total=total, warmup=warmup).preview(epochs=1, batches_per_epoch=5).lr
        assert all(0 <= value <= 1 for value in values)


def test_curves_are_immutable():
    with pytest.raises(dataclasses.FrozenInstanceError):
        s.Cosine().end = 1


def test_numbers_may_be_text():
    assert s.OneCycle(start="4e-2", peak_at="30%", fall="Half-Cos") == s.OneCycle(fall="half_cosine")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: s.Cosine(end=-1), "Cosine.end"),
        (lambda: s.Exponential(end=0), "above 0"),
        (lambda: s.OneCycle(fall="linear", peak_at=0.6), "0.5 or less"),
        (lambda: s.Trapezoid(rise_until=0.7), "hold_until"),
        (lambda: s.Piecewise([0, 1], [1]), "one level for each"),
        (lambda: s.Chain(["cosine"] * 3, [1]), "each but the last"),
        (lambda: s.Repeat("cosine"), "one of `times` and `every`"),
        (lambda: s.Chain(["cosine"] * 1001, [1] * 1001), "1000 curves"),
        (lambda: LRScheduleCallback(s.Chain(["cosine", "linear"], [20])).preview(10), "longer than"),
        (lambda: LRScheduleCallback(s.Piecewise([5, 2], [1, 1])).preview(10), "rising order"),
        (lambda: LRScheduleCallback(lambda p: math.nan).preview(10), "finite"),
        (lambda: LRScheduleCallback(s.Repeat(s.ExponentialGrowth(1), 2)).preview(10), "absolute rate"),
    ],
)
def test_bad_curves(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_deep_nesting_is_refused():
    curve = s.Cosine()
    for _ in range(16):
        curve = s.Repeat(curve, times=1)
    with pytest.raises(ValueError, match="16 deep"):
        s.Repeat(curve, times=1)


@pytest.mark.parametrize("seed", range(20))
def test_plateau_rule_matches_torch(seed):
    draw = random.Random(seed)
    options = {"mode": draw.choice(["min", "max"]), "patience": draw.randint(0, 2), "factor": 0.5}
    options |= {"threshold": draw.choice([0, 0.1]), "threshold_mode": draw.choice(["rel", "abs"])}
    options |= {"cooldown": draw.randint(0, 2)}
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    reference, state = sched.ReduceLROnPlateau(optimizer, eps=0, **options), PlateauState()
    for metric in (draw.choice([math.nan, *[1 + draw.random()] * 9]) for _ in range(40)):
        reference.step(metric)
        state = step_plateau(Plateau("m", **options), state, metric)
        assert state.scale == optimizer.param_groups[0]["lr"]
