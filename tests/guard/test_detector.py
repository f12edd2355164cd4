"""The detector on losses that are made by formula."""

import math

import numpy as np
import pytest

from lightning_lrsched.guard.detector import History, find_failure, nonfinite_failure

T = np.arange(1200)
FALL = 0.5 + 2 * np.exp(-T / 40)


def rows_of(losses, rates=1.0, norms=1.0, sizes=0.1):
    return np.column_stack(np.broadcast_arrays(T[: len(losses)], losses, rates, norms, sizes, 1.0))


def first_failure(*columns, **named):
    rows, history = rows_of(*columns, **named), History()
    for start in range(0, len(rows), 10):
        history = history.extended(rows[start : start + 10])
        if failure := find_failure(history):
            return start + 10, failure
    return None, None


def noisy(levels, seed=0, noise=0.03):
    return levels + noise * np.random.default_rng(seed).standard_normal(len(levels))


HEALTHY = {
    "a fall": noisy(FALL),
    "no noise": FALL,
    "a constant": np.ones(1200),
    "zeros": np.zeros(1200),
    "noise alone": noisy(np.ones(1200), noise=0.5),
    "noise about zero": noisy(np.zeros(1200), noise=1),
    "a long tail": FALL * np.random.default_rng(0).lognormal(0, 1, 1200),
    "negative": noisy(FALL) - 7,
    "one bad batch": np.where(T == 300, 1e9, noisy(FALL)),
    "a bad first batch": np.where(T == 0, 1e9, noisy(FALL)),
    "a bad batch in each epoch": np.where(T % 25 == 24, 1e3, noisy(FALL)),
    "a spike that passes": noisy(FALL + np.where(T >= 300, 2 * np.exp(-(T - 300).clip(0) / 20), 0)),
    "two tasks in turn": noisy(FALL + 3 * (T % 2)),
    "skipped updates": np.where(T % 7 == 3, math.inf, noisy(FALL)),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_no_failure(name):
    assert first_failure(HEALTHY[name]) == (None, None)


@pytest.mark.parametrize("tail", [1, 2, 3])
def test_a_flat_loss_with_a_long_tail_under_small_updates_is_never_suspect(tail):
    """As in fine-tuning a good model, whose first losses may be low by chance."""
    draws = [np.random.default_rng(seed).lognormal(-5, tail, 260) for seed in range(40)]
    found = [first_failure(losses, norms=losses, sizes=0.001)[1] for losses in draws]
    assert not any(failure.is_suspect for failure in filter(None, found))


STEP, DRIFT = np.where(T < 400, FALL, 6), FALL + (T - 400).clip(0) / 50


@pytest.mark.parametrize(
    ("losses", "norms", "sizes", "is_suspect"),
    [
        (DRIFT, 1, 0.01, False),
        (DRIFT, 1 + DRIFT**2, 0.01, False),
        (STEP, 1, 0.01, False),
        (DRIFT, 1, 0.1, True),
        (1 + T / 50, 1, 0.1, False),
        (1 + T / 50, 1, 0.3, True),
        (STEP, 1, np.where(T == 398, 1, 0.001), True),
        (STEP, np.where(T < 400, 1, 30), 0.001, True),
        (np.where(T < 400, FALL, 2.5), 1, 0.001, True),
    ],
)
def test_a_rise_is_suspect_after_large_updates_a_burst_of_the_gradient_or_a_sudden_collapse(
    losses, norms, sizes, is_suspect
):
    assert first_failure(noisy(losses), norms=norms, sizes=sizes)[1].is_suspect == is_suspect


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("level", "cause", "within"),
    [(100, "explosion", 10), (6, "jump", 20), (2.4, "collapse", 20), (1.7, "jump", 40), (1.0, "jump", 80)],
)
def test_the_higher_the_loss_stays_the_sooner_it_is_a_failure(level, cause, within, seed):
    seen_at, failure = first_failure(noisy(np.where(T < 400, FALL, level), seed))
    assert failure.cause == cause and 400 < seen_at <= 400 + within
    assert 380 <= failure.onset < 400 and failure.warmup_rate is None


@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0), (1e6, 0), (1, -1), (1, -3)])
def test_neither_the_unit_nor_the_sign_matters(scale, offset):
    losses = noisy(np.where(T < 400, FALL, 2.4))
    assert first_failure(losses * scale + offset)[0] == first_failure(losses)[0] == 420


def test_a_warm_restart_is_held_to_the_losses_at_its_own_rate():
    rates = (1 + np.cos(np.pi * (T % 400) / 400)) / 2
    losses = noisy(0.1 + 1.2 * rates + 0.7 * np.exp(-T / 20))
    assert first_failure(losses)[1] is not None and first_failure(losses, rates)[1] is None


def test_a_collapse_in_a_warmup_names_the_rate_at_which_it_came():
    losses = noisy(np.where(T < 30, 2.3 - T / 30, 2.3), noise=0.01)
    _, failure = first_failure(losses, np.minimum(T / 100, 1))
    assert failure.cause == "collapse" and 0.25 <= failure.warmup_rate <= 0.3


def test_a_burst_before_any_progress_that_leaves_the_loss_where_it_began():
    _, failure = first_failure(noisy(np.where((T >= 10) & (T < 14), 9, 2.3), noise=0.01))
    assert (failure.cause, failure.onset) == ("collapse", 9)


@pytest.mark.parametrize(("last", "is_abrupt"), [([], True), ([10, 1e4, 1e20], False)])
def test_nan_out_of_the_blue_is_told_from_nan_after_a_rise(last, is_abrupt):
    losses = [*FALL[:50], *last, math.nan]
    history = History().extended(rows_of(losses))
    assert nonfinite_failure(history, len(losses)).is_abrupt == is_abrupt and history.not_finite == 1
