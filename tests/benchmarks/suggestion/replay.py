"""The search policies of `method="auto"` on recorded sweeps and trials, so that trying an idea takes seconds.

It leaves out what a real test adds around them: the cost of the first validations, and a sweep past its end.
"""

import math
from dataclasses import replace
from statistics import fmean

from lightning_lrsched._core.rates import Rates
from lightning_lrsched.range_test.execution.movement import Movement, of_all
from lightning_lrsched.range_test.settings import Settings
from lightning_lrsched.range_test.suggest.answer import Scope, from_sweep
from lightning_lrsched.range_test.suggest.curve import sweep_rates
from lightning_lrsched.range_test.suggest.divergence import DivergenceWatch
from lightning_lrsched.range_test.suggest.reading import read_curve
from lightning_lrsched.range_test.suggest.rehearsals import Rehearsals, leaves_room_for_quick_trials
from lightning_lrsched.range_test.suggest.search import Bracketing, quick_trials
from lightning_lrsched.range_test.suggest.trials import Tried, late, trial_shape

from .records import OTHER_BATCHES, cosine, losses, recorded, trainable, validation_loss

_DEFAULTS = Settings()
_RATES = sweep_rates(_DEFAULTS.min_lr, _DEFAULTS.max_lr, _DEFAULTS.num_steps, _DEFAULTS.mode, _DEFAULTS.power)
_VALIDATION_SHARE = 0.02  # of the budget, for each trial


def _run(task, seed, rates):
    """The training losses, the validation losses before and after, and how the weights moved."""

    def run():
        model = task.build(seed)
        optimizer = task.optimizer(trainable(model), lr=rates[0])
        movement, seen, before = Movement(model.parameters), [], validation_loss(task, model)
        for loss in losses(task, model, optimizer, rates, seed + OTHER_BATCHES):
            seen.append(loss)
            if len(seen) == len(rates) // 2:
                movement.before_an_update()
            elif len(seen) == len(rates) // 2 + 1:
                movement.after_the_update()
        moved = of_all([(*movement.lengths(), movement.is_sign_based)])
        return seen, before, validation_loss(task, model), moved, Rates(optimizer).heavy_ball()

    return recorded(("replay", task.name, seed, [f"{rate:.4g}" for rate in rates]), run)


def _follow(policy, task, seed, left, shape, overhead=0.0):
    tried = []
    while wanted := policy.next_trial(tried, left):
        lr, updates = wanted
        seen, _, final, moved, _ = _run(task, seed, [lr * share for share in shape(updates)])
        loss = final if overhead else fmean(late(seen))
        tried.append(Tried(lr, updates, loss if math.isfinite(loss + seen[-1]) else math.inf, seen, *moved))
        left -= len(seen) + overhead
    return tried, left


def answer(task, seed, budget=None):
    """`budget` is in updates, and at least 250."""
    seen, untrained, _, _, momentum = _run(task, seed, _RATES)
    watch = DivergenceWatch("auto", _DEFAULTS.min_points, _DEFAULTS.smoother())
    end = next((count for count, loss in enumerate(seen, 1) if watch.add(loss)), None)
    curve = list(zip(_RATES, seen[:end], strict=False))
    reading = replace(read_curve(*zip(*curve, strict=True), end is not None), by_update=curve)
    scope, found = Scope(reading, _DEFAULTS.highest_lr, task.updates, momentum), from_sweep(reading)
    if not (found or reading.may_hide_a_fall):
        return None
    left, quick = (budget or math.inf) - len(curve), None
    if leaves_room_for_quick_trials(left):
        policy = Bracketing(scope, quick_trials(5, None, len(curve), task.updates / 2 if found else math.inf))
        tried, left = _follow(policy, task, seed, left, trial_shape)
        found = (tried and policy.answer(tried)) or found
        quick = (policy.stage(tried), found) if tried else None
    if budget:
        overhead = _VALIDATION_SHARE * left
        policy = Rehearsals(scope, untrained, overhead, quick, None)
        tried, _ = _follow(policy, task, seed, left - overhead, cosine, overhead)
        found = (tried and policy.answer(tried)) or found
    return found
