"""How `auto` goes from trials to a suggestion, and what it says when they leave doubt."""

import math

import numpy as np
import pytest
import torch

from lightning_lrsched import LRRangeTestCallback, LRScheduleCallback
from lightning_lrsched.range_test.curve import SweepAnalysis
from lightning_lrsched.range_test.search import SearchContext, suggest_from_trials
from lightning_lrsched.range_test.trial_round import TrialResult, TrialRound
from lightning_lrsched.range_test.trials import WeightMovement, relative_distances
from tests.benchmarks.suggestion.optimizers import Lion, Muon
from tests.helpers import Model, X, Y, fit, loader, no_warning, one_warning
from tests.range_test.test_sweep import SEEN, Scripted, sweep, valley_at

READING = SweepAnalysis(None, lowest_lr=1e-7, highest_lr=10, floor=-1.9, start=1, fall=0.5, noise=0.01)
LONG = {"trials": None, "trainer": {"max_steps": 1000}}
WALK, HARMLESS, FIXED_STEPS, MOMENTUM, NO_DECAY, BELOW, ABOVE = 0.78, 0.59, 0.29, 0.28, 0.23, 0.64, 0.38


def answer(run_length=500, ends=(0.5, 0, 0.5), distance=0.5, late_distance=0.1, updates=50, **scope):
    """Trials at 0.003, 0.01 and 0.03 lower a loss of 1 to `ends`."""
    pairs = zip((10**-2.5, 0.01, 10**-1.5), ends, strict=True)
    tried = [TrialResult(lr, updates, loss, [loss] * updates, distance, late_distance) for lr, loss in pairs]
    return suggest_from_trials(SearchContext(READING, 10, run_length, **scope), TrialRound(tried, READING, 1))


def decades_below(found):
    return pytest.approx(-2 - math.log10(found.lr), abs=0.005)


def test_the_suggestion_is_the_vertex_of_the_parabola():
    a, b, _ = np.polyfit([-2.5, -2, -1.5], [0.2, 0, 0.7], 2)
    assert decades_below(answer(ends=(0.2, 0, 0.7))) == -2 + b / (2 * a)


# The numbers in the next four tests are those of the manual.
@pytest.mark.parametrize(("momentum", "gain"), [(0.5, 2), (0.9, 10), (0.999, 50)])
@pytest.mark.parametrize("loses", [0.2, 1])
def test_the_drop_for_momentum(momentum, gain, loses):
    expected = MOMENTUM * math.log10(gain) * loses * 0.35 / 0.5
    assert decades_below(answer(ends=(loses, 0, loses), momentum=momentum)) == expected


@pytest.mark.parametrize(("run_length", "decades"), [(50, 0), (500, 1), (10**6, 1.8), (None, 1.8)])
def test_the_drops_that_grow_with_the_length_of_the_run(run_length, decades):
    assert decades_below(answer(run_length)) == 0
    assert decades_below(answer(run_length, has_fixed_steps=True)) == FIXED_STEPS * decades
    assert decades_below(answer(run_length, lacks_decay=True)) == NO_DECAY * decades
    assert decades_below(answer(run_length, late_distance=8)) == WALK * (math.log10(8) + decades / 2 - HARMLESS) * min(
        decades, 1
    )


@pytest.mark.parametrize(("run_length", "scale"), [(50, 1), (500, 2**0.5)])
def test_the_good_range_grows_with_the_length_of_the_run(run_length, scale):
    expected = [-2 - BELOW * scale, -2 + ABOVE * scale]
    assert np.log10(answer(run_length).good_range) == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize(("configured", "expected"), [(0.008, 0.008), (0.013, 0.013), (0.007, 0.01), (0.014, 0.01)])
def test_a_configured_rate_that_the_trials_cannot_tell_from_the_best_is_the_suggestion(configured, expected):
    assert answer(configured_lr=configured).lr == expected


def test_a_start_that_is_unstable_under_momentum_gives_a_guess_that_moves_the_weights():
    found = answer(distance=0.005, momentum=0.9)
    assert (found.unreliable_reason, found.lr) == ("unstable start", 0.1)
    assert answer(distance=0.005).unreliable_reason is None


def test_distances_are_told_from_the_weights():
    torch.manual_seed(0)
    model, weights = Model(), []
    optimizer, movement = torch.optim.Adam(model.parameters(), lr=0.01), WeightMovement(model.parameters)
    for index, rows in enumerate(torch.arange(80).split(8)):
        weights.append(torch.nn.utils.parameters_to_vector(model.parameters()).detach())
        if index == 5:
            movement.mark_middle()
        optimizer.zero_grad()
        model.loss((X[rows], Y[rows])).backward()
        optimizer.step()
    end = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    whole, late = (float((end - weights[index]).norm() / weights[0].norm()) for index in (0, 5))
    rank_without_weights = 0.0, 0.0, 0.0
    found = relative_distances([rank_without_weights, movement.norms()], [1] * 5 + [0.25] * 5)
    assert found == pytest.approx((whole, 4 * late))


@pytest.mark.parametrize("optimizer", [Lion, Muon])
def test_lion_and_muon_get_the_drop_for_fixed_steps(optimizer):
    def suggestion(optimizer):
        model = Scripted(valley_at(-3), optimizer=lambda groups: optimizer(groups, lr=1.0, **options))
        model.net = torch.nn.Linear(8, 2, bias=False)
        return sweep(model, trials=5, trainer={"max_steps": 500}).suggestion

    options = {"momentum": 0.0} if optimizer is Muon else {}
    assert math.log10(suggestion(torch.optim.SGD) / suggestion(optimizer)) == pytest.approx(FIXED_STEPS, abs=0.005)


@pytest.mark.parametrize(("curve", "decades"), [(None, 1), ("constant", 1), ("cosine", 0)])
def test_a_run_whose_rate_never_falls_gets_a_lower_one(curve, decades):
    for_a_later_run = sweep(Scripted(valley_at(-3)), trials=5, trainer={"max_steps": 500}).suggestion
    test, schedules = LRRangeTestCallback(), [LRScheduleCallback(curve)] if curve else []
    fit(Scripted(valley_at(-3)), [test, *schedules], loader(500))
    assert math.log10(for_a_later_run / test.result.suggestion) == pytest.approx(NO_DECAY * decades, abs=0.005)


class Moves(Scripted):
    """One push, which momentum carries on until the weights have moved by about their own size."""

    def training_step(self, batch, batch_idx):
        push = 20 * sum((weight * torch.randn_like(weight)).sum() for weight in self.parameters())
        return super().training_step(batch, batch_idx) + (push - push.detach()) * (self.global_step == 0)


@pytest.mark.parametrize(
    ("options", "is_allowed_for"),
    [({"momentum": 0.9}, True), ({"momentum": 0.9, "dampening": 0.9}, False)],
)
def test_only_momentum_that_sums_gradients_is_allowed_for(options, is_allowed_for):
    plain, other = (sweep(Moves(valley_at(-3), **given), **LONG) for given in ({}, options))
    assert (other.suggestion < 0.99 * plain.suggestion) == is_allowed_for and other.trials == plain.trials


class Shifted(Scripted):
    """The sweep likes 1e-3. The trials, which hold their rate, like `decade`."""

    def __init__(self, decade):
        super().__init__()
        self.decade, self.last, self.peak = decade, 0, None

    def value(self, lr, batch, batch_idx):
        self.last, self.peak = lr, self.peak or (lr if lr == self.last else None)
        return valley_at(-3)(lr) if self.peak is None else 0.5 + 0.05 * abs(math.log10(self.peak) - self.decade)


@pytest.mark.parametrize(("decade", "side", "end"), [(-9, "below", min), (9, "above", max)])
def test_a_winner_that_is_not_bracketed_names_the_side_and_errs_low(decade, side, end):
    with one_warning(rf"best rate may lie {side} it.*`budget='\d+ steps'`"):
        result = sweep(Shifted(decade), 1e-9, **LONG)
    winner = end(trial.lr for trial in result.trials)
    low, high = result.good_range
    assert result.suggestion <= winner * (0.6 if side == "below" else 1.01)
    assert (result.suggestion / low if side == "below" else high / result.suggestion) == pytest.approx(10, rel=0.01)


def test_a_winner_at_the_users_bound_names_the_bound():
    with one_warning("may lie below it. Lower `min_lr`"):
        assert sweep(Shifted(-9), 1e-5, **LONG).suggestion < 2e-5


@pytest.mark.parametrize("decade", [-5, -3, -1.5])
def test_the_search_leaves_the_sweeps_answer_until_it_has_a_bracket(decade):
    with no_warning():
        result = sweep(Shifted(decade), **LONG)
    assert abs(math.log10(result.suggestion) - decade) <= 0.5
    assert min(result.trials).lr < min(result.trials, key=lambda trial: trial.loss).lr < max(result.trials).lr


def test_a_sweep_that_never_turned_upward_goes_past_the_default_max_lr():
    with no_warning():
        result = sweep(Scripted(valley_at(1.5)), **LONG)
    assert result.lrs[-1] > 100 and 10 < result.suggestion < 100 and result.updates == len(SEEN) <= 350
    with one_warning("`max_lr"):
        assert sweep(Scripted(valley_at(1.5)), max_lr=9, **LONG).lrs[-1] == 9


def test_trials_that_learnt_nothing_say_so_and_widen_the_range():
    noise = np.random.default_rng(0).normal(0, 0.1, 64)

    class Chance(Model):
        def training_step(self, batch, batch_idx):
            lr, push = self.trainer.optimizers[0].param_groups[0]["lr"], self.net[0].weight.sum()
            return 10 * (push - push.detach()) + 2.3 + noise[self.global_step % 64] + 100 * max(lr - 0.1, 0)

    with one_warning("learnt nothing.*`budget='.*'`"):
        result = sweep(Chance(), **LONG)
    assert result.suggestion < 0.1 and result.good_range[1] / result.good_range[0] > 100


@pytest.mark.parametrize(
    ("trainer", "advice"),
    [
        ({"max_steps": 600}, None),
        ({"max_steps": 2000}, "`budget='100%'`"),
        ({"max_steps": 50_000}, "`budget='25%'`"),
        ({"max_epochs": -1}, "length is unknown"),
    ],
)
def test_a_run_far_longer_than_the_trials_gets_advice_and_no_warning(trainer, advice):
    with no_warning():
        result = sweep(Shifted(-3), trials=5, trainer=trainer)
    assert advice in result.advice if advice else result.advice is None
    assert result.extrapolation == (trainer.get("max_steps", 0) / result.trials[0].updates or None)
