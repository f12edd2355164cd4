"""How `auto` goes from trials to a suggestion, and what it says when they leave doubt."""

import math

import numpy as np
import pytest
import torch

from lightning_lrsched.range_test.execution.movement import Movement, of_all
from lightning_lrsched.range_test.suggest.answer import Scope
from lightning_lrsched.range_test.suggest.reading import Reading
from lightning_lrsched.range_test.suggest.search import Allowed, Bracketing
from lightning_lrsched.range_test.suggest.trials import Tried
from tests.benchmarks.suggestion.optimizers import Lion
from tests.helpers import Model, X, Y, told, untold
from tests.range_test.test_sweep import SEEN, Scripted, sweep, valley_at

READING = Reading(None, lowest_lr=1e-7, highest_lr=10, floor=-1.9, start=1, fall=0.5, noise=0.01)
LONG = {"trials": 5, "trainer": {"max_steps": 1000}}


def answer(run_length=500, momentum=0.0, hurry=1, travel=lambda lr: 0.5, is_sign_based=False):
    """Trials of 50 updates fall by 1 to their best at 0.01, and those half a decade lower stay behind by `hurry`."""
    ends = {10**-2.75: hurry, 10**-2.25: hurry, 10**-2: 0, 10**-1.75: 1}
    tried = [Tried(lr, 50, loss, [loss] * 50, travel(lr), is_sign_based) for lr, loss in ends.items()]
    return Bracketing(Scope(READING, 10, run_length, momentum), Allowed(4, 50)).answer(tried)


def decades_below(found):
    return math.log10(answer().suggestion / found.suggestion)


@pytest.mark.parametrize(("momentum", "decades"), [(0.5, math.log10(2)), (0.9, 1), (0.999, -math.log10(0.03))])
@pytest.mark.parametrize("hurry", [0.4, 1])
def test_the_momentum_allowance_is_the_manuals(momentum, decades, hurry):
    plain, heavy = (answer(momentum=each, hurry=hurry) for each in (0, momentum))
    assert plain.suggestion == pytest.approx(10**-1.96, rel=0.03)
    assert math.log10(plain.suggestion / heavy.suggestion) == pytest.approx(0.45 * hurry * decades, abs=0.005)


@pytest.mark.parametrize(("run_length", "decades"), [(50, 0), (500, 0.5), (10**6, 0.9), (None, 0.9)])
def test_a_random_walk_gets_a_rate_that_falls_with_the_root_of_the_length(run_length, decades):
    assert decades_below(answer(run_length, is_sign_based=True)) == pytest.approx(decades, abs=0.005)
    assert decades_below(answer(run_length, travel=lambda lr: 600 * lr)) == pytest.approx(decades, abs=0.005)
    assert decades_below(answer(run_length, travel=lambda lr: 6)) == 0  # they arrive at one place, however far


def test_the_good_range_grows_with_the_length_of_the_run():
    widths = [math.log10(high / low) for low, high in (answer(length).good_range for length in (50, 500))]
    assert widths == pytest.approx([0.58 + 0.38, 0.58 + 0.38 + 2 * 0.14], abs=0.005)


def test_the_suggestion_takes_no_step_toward_a_trial_that_did_harm():
    def beside(end):
        tried = [Tried(lr, 50, loss, [loss] * 50) for lr, loss in {10**-2.25: 0.5, 0.01: 0, 10**-1.75: end}.items()]
        return Bracketing(Scope(READING, 10, 500), Allowed(3, 50)).answer(tried).suggestion

    assert beside(READING.start + 1) == 0.01 < beside(READING.start - 0.1)


@pytest.mark.parametrize(
    ("optimizer", "is_sign_based"), [(Lion, True), (torch.optim.Adam, False), (torch.optim.SGD, False)]
)
def test_movement_is_told_from_the_weights(optimizer, is_sign_based):
    torch.manual_seed(0)
    model = Model()
    start = torch.cat([weight.detach().flatten() for weight in model.parameters()])
    optimizer = optimizer(model.parameters(), lr=0.01)
    movement = Movement(model.parameters)
    for rows in torch.arange(80).split(8):
        movement.before_an_update()
        optimizer.zero_grad()
        model.loss((X[rows], Y[rows])).backward()
        optimizer.step()
    movement.after_the_update()
    end = torch.cat([weight.detach().flatten() for weight in model.parameters()])
    travel = pytest.approx(float((end - start).norm() / start.norm()))
    rank_without_weights = 0.0, 0.0, None
    assert of_all([rank_without_weights, (*movement.lengths(), movement.is_sign_based)]) == (travel, is_sign_based)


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
    plain, other = (sweep(Moves(valley_at(-3), **given), max_lr=1e-3, **LONG) for given in ({}, options))
    assert (other.suggestion < 0.8 * plain.suggestion) == is_allowed_for and other.trials == plain.trials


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
    with told(rf"best rate may lie {side} it.*`budget='\d+ steps'`"):
        result = sweep(Shifted(decade), 1e-9, **LONG)
    winner = end(trial.lr for trial in result.trials)
    low, high = result.good_range
    assert result.suggestion <= winner * (0.6 if side == "below" else 1.01)
    assert (result.suggestion / low if side == "below" else high / result.suggestion) == pytest.approx(10, rel=0.01)


def test_a_winner_at_the_users_bound_names_the_bound():
    with told("may lie below it. Lower `min_lr`"):
        assert sweep(Shifted(-9), 1e-5, **LONG).suggestion < 2e-5


@pytest.mark.parametrize("decade", [-5, -3, -1.5])
def test_the_search_leaves_the_sweeps_answer_until_it_has_a_bracket(decade):
    with untold():
        result = sweep(Shifted(decade), **LONG)
    assert abs(math.log10(result.suggestion) - decade) <= 0.5
    assert min(result.trials).lr < min(result.trials, key=lambda trial: trial.loss).lr < max(result.trials).lr


def test_a_sweep_that_never_turned_upward_goes_past_the_default_max_lr():
    with untold():
        result = sweep(Scripted(valley_at(1.5)), **LONG)
    assert result.lrs[-1] > 100 and 10 < result.suggestion < 100 and result.updates == len(SEEN) <= 350
    with told("`max_lr"):
        assert sweep(Scripted(valley_at(1.5)), max_lr=9, **LONG).lrs[-1] == 9


def test_trials_that_learnt_nothing_say_so_and_widen_the_range():
    noise = np.random.default_rng(0).normal(0, 0.1, 64)

    class Chance(Model):
        def training_step(self, batch, batch_idx):
            lr, push = self.trainer.optimizers[0].param_groups[0]["lr"], self.net[0].weight.sum()
            return 10 * (push - push.detach()) + 2.3 + noise[self.global_step % 64] + 100 * max(lr - 0.1, 0)

    with told("learnt nothing.*`budget='.*'`"):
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
    with untold():
        result = sweep(Shifted(-3), trials=5, trainer=trainer)
    assert advice in result.advice if advice else result.advice is None
    assert result.extrapolation == (trainer.get("max_steps", 0) / result.trials[0].updates or None)
