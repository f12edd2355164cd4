import json
import math
import random

import numpy as np
import pytest

from lightning_lrsched.range_test import rules
from lightning_lrsched.range_test.curve import DivergenceDetector, Smoother, analyze_sweep
from lightning_lrsched.range_test.search import Search, SearchContext, suggest_from_sweep
from lightning_lrsched.range_test.trial_round import TrialResult
from tests.helpers import FIXTURES
from tests.range_test.test_sweep import Scripted, sweep

RECORDED = json.loads((FIXTURES / "fastai_rules.json").read_text())["curves"]
LRS = np.geomspace(1e-7, 10, 100)


@pytest.mark.parametrize("curve", RECORDED, ids=lambda curve: curve["task"])
def test_the_rules_agree_with_fastai_on_recorded_curves(curve):
    lrs, losses, theirs = curve["lrs"], curve["losses"], curve["fastai"]
    for name in ("valley", "minimum", "slide"):
        assert rules.RULES[name](lrs, losses) == pytest.approx(theirs[name], rel=1e-6), name
    assert rules.steep(lrs, losses) == lrs[np.gradient(losses, np.log(lrs)).argmin()]


def test_steep_takes_central_differences_so_that_one_jump_of_the_noise_does_not_decide():
    losses = -np.tanh(np.log10(LRS) + 3)
    losses[10] += 0.12  # the steepest forward difference, which fastai would take
    assert abs(math.log10(rules.steep(LRS, losses)) + 3) <= 8 / 99


def searched(search, trial, untrained):
    """The answers after a round of short trials, and after one of long trials."""
    for updates in (50, 200):
        for _ in range(5):
            if lr := search.ask():
                search.tell(trial(lr, updates))
        yield search.suggestion
        search.start_round(untrained, follows_the_schedule=True)


def slow_valley(losses):
    depths = []
    for index, loss in enumerate(losses):
        depths.append(1 + max((depths[j] for j in range(index) if losses[j] > loss), default=0))
    depth = max(depths)
    return max(depths.index(depth) - depth + depth // 3 + depth // 6, 0)


def slow_walk_back(lrs, losses):
    best = losses.index(min(losses))
    for index in range(best - 1, 0, -1):
        if 0.9 * losses[index] > losses[best] or 10 * lrs[index] < lrs[best]:
            return lrs[index + 1]
    return lrs[best] / 10


def random_curve(draw):
    count = draw.choice([0, 1, 2, 3, 5, 8, 17, 40, 100])
    scale, oddities = 10 ** draw.uniform(-6, 6), [math.nan, math.inf, -math.inf, 0.0, 1e308, -1e308]
    drift = np.cumsum([draw.gauss(-0.3, 1) for _ in range(count)])
    losses = [draw.choice(oddities) if draw.random() < 0.02 else scale * round(value, 1) for value in drift]
    return np.geomspace(10 ** draw.uniform(-9, -3), 10 ** draw.uniform(-2.9, 2), count).tolist(), losses


def test_valley_and_walk_back_follow_their_definitions():
    draw = random.Random(0)
    for _ in range(300):
        losses = [draw.randint(20, 30) for _ in range(draw.randint(1, 30))]
        lrs = np.geomspace(1e-4, 1, len(losses)).tolist()
        assert rules.valley(lrs, losses) == lrs[slow_valley(losses)]
        assert rules.walk_back(lrs, losses) == slow_walk_back(lrs, losses)


@pytest.mark.filterwarnings("error")
def test_no_rule_raises_or_leaves_the_sweep_on_any_curve():
    draw, answers = random.Random(1), 0
    for _ in range(1000):
        lrs, losses = random_curve(draw)
        reading = analyze_sweep(lrs, losses, diverged=draw.random() < 0.5)
        found = {name: rule(lrs, losses) for name, rule in rules.RULES.items()}
        auto = [suggest_from_sweep(reading)]
        if auto[0] or reading.may_hide_a_fall:
            scores = [math.inf, *(loss for loss in losses if abs(loss) < 1e100)]
            scope = SearchContext(reading, lrs[-1], draw.choice([None, 10, 10**5]), draw.choice([0, 1e-3]), 0.9)

            def trial(lr, updates, scores=scores):
                losses = draw.choices(scores[1:], k=8)
                return TrialResult(
                    lr, updates, draw.choice(scores), losses, draw.choice([0, 1e-3, 0.1, 9]), draw.choice([0, 0.01, 20])
                )

            auto += searched(Search(scope), trial, reading.start)
        for index, answer in enumerate(filter(None, auto)):
            assert answer.good_range[0] <= answer.lr <= answer.good_range[1]
            found |= {f"auto {index}": answer.lr}
        for name, lr in found.items():
            answers += lr is not None
            assert lr is None or lrs[0] / (10 if name in ("minimum", "walk_back") else 1) <= lr <= lrs[-1], name
    assert answers > 3000


def stop_index(losses):
    watch = DivergenceDetector("auto", 5, Smoother(0.02, True))
    return next((index for index, loss in enumerate(losses) if watch.add(loss)), None)


def test_the_divergence_rule_ignores_a_constant():
    generator, stops = np.random.default_rng(0), []
    for _ in range(300):
        losses = np.cumsum(generator.normal(size=60)) + generator.normal(size=60) + np.geomspace(1e-9, 50, 60)
        stops.append(stop_index(losses))
        assert stop_index(losses + generator.uniform(-100, 100)) == stops[-1]
    assert len(set(stops)) > 10


def test_a_loss_that_thrashes_far_above_its_start_has_diverged():
    generator = np.random.default_rng(0)
    losses = [*generator.normal(2.3, 0.03, 60), *np.linspace(2.3, 0.5, 15), *generator.uniform(5, 25, 25)]
    assert stop_index(losses) == 77


def test_noise_alone_is_seldom_divergence_or_a_fall():
    curves = np.random.default_rng(0).normal(size=(300, 100))
    assert sum(stop_index(losses) is not None for losses in curves) <= 3
    assert sum(analyze_sweep(LRS, losses, False).problem is None for losses in curves) <= 15


@pytest.mark.parametrize("tail", [math.nan, math.inf])
def test_steep_is_not_moved_by_a_broken_tail(tail):
    losses = np.where(LRS < 1, -np.tanh(np.log10(LRS) + 3), tail)
    assert abs(math.log10(rules.steep(LRS, losses)) + 3) <= 8 / 99


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("trials", [0, 5])
@pytest.mark.parametrize("after", [[30, 300], [1.5, 30]], ids=["sharp rise", "gentle rise"])
def test_auto_lies_within_a_long_descent_despite_a_spike_and_noise(seed, trials, after):
    generator = np.random.default_rng(seed)

    def curve(lr):
        level = np.interp(math.log10(lr), [-4, -2, -1, 1], [2, 0.5, *after])
        return level + generator.normal(0, 0.05) + 20 * (lr == 1e-7)

    assert 1e-4 <= sweep(Scripted(curve), trials=trials, trainer={"max_steps": 1000}).suggestion <= 1e-2
