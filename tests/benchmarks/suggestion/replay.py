"""The search of `method="auto"` on recorded sweeps and trials, so that trying an idea takes seconds.

It leaves out what a real test adds around the search: a sweep past its end, and the sampling of validation rows.
"""

import math
from dataclasses import replace
from statistics import fmean

from lightning_lrsched.range_test.curve import DivergenceDetector, analyze_sweep, sweep_rates
from lightning_lrsched.range_test.procedure import has_fixed_steps, heavy_ball_momentum
from lightning_lrsched.range_test.search import DEFAULT_TRIALS, RoundPlan, Search, SearchContext, short_round
from lightning_lrsched.range_test.settings import MAX_TRIALS, Settings
from lightning_lrsched.range_test.trial_round import TrialResult, last_quarter, trial_shape
from lightning_lrsched.range_test.trials import WeightMovement, relative_distances

from .records import OTHER_BATCHES, cosine, losses, recorded, trainable, validation_loss

_DEFAULTS = Settings()
_RATES = sweep_rates(_DEFAULTS.min_lr, _DEFAULTS.last_lr, _DEFAULTS.num_steps, _DEFAULTS.mode, _DEFAULTS.power)
_VALIDATION_SHARE = 0.02  # of the budget, for each trial


def _run(task, seed, rates, validates=False):
    """The training losses, the validation losses before and after, the weights' norms, and the optimizer's traits."""

    def run():
        model = task.build(seed)
        optimizer = task.optimizer(trainable(model), lr=rates[0])
        movement, seen = WeightMovement(model.parameters), []
        before = validates and validation_loss(task, model)
        for loss in losses(task, model, optimizer, rates, seed + OTHER_BATCHES):
            seen.append(loss)
            if len(seen) == len(rates) // 2:
                movement.mark_middle()
        traits = heavy_ball_momentum(optimizer), has_fixed_steps(optimizer)
        return seen, before, validates and validation_loss(task, model), movement.norms(), traits

    return recorded(("replay", task.name, seed, validates, [f"{rate:.4g}" for rate in rates]), run)


def _run_round(search, task, seed, plan, shape, left=math.inf, overhead=0.0):
    """Return the updates that the round has cost."""
    cost = 0
    for _ in range(plan.trials):
        if cost + plan.length + overhead > left or not (lr := search.ask()):
            break
        seen, _, final, norms, _ = _run(task, seed, [lr * share for share in shape(plan.length)], bool(overhead))
        loss = final if overhead else fmean(last_quarter(seen))
        loss = loss if math.isfinite(loss + seen[-1]) else math.inf
        search.tell(TrialResult(lr, plan.length, loss, seen, *relative_distances([norms], shape(plan.length))))
        cost += len(seen) + overhead
    return cost


def search(task, seed, budget=None, lacks_decay=False):
    """Return the finished search and its scope. `budget` is in updates, and at least 600."""
    seen, untrained, _, _, traits = _run(task, seed, _RATES, validates=True)
    watch = DivergenceDetector("auto", _DEFAULTS.min_points, _DEFAULTS.smoother())
    end = next((count for count, loss in enumerate(seen, 1) if watch.add(loss)), None)
    curve = list(zip(_RATES, seen[:end], strict=False))
    reading = replace(analyze_sweep(*zip(*curve, strict=True), end is not None), by_update=curve)
    scope = SearchContext(reading, _DEFAULTS.highest_lr, task.updates, task.habitual_lr, *traits, lacks_decay)
    found = Search(scope)
    if found.suggestion or reading.may_hide_a_fall:
        plan = short_round(DEFAULT_TRIALS, None, task.updates / 2 if found.suggestion else math.inf)
        cost = len(curve) + _run_round(found, task, seed, plan, trial_shape)
        if budget:
            overhead = _VALIDATION_SHARE * (budget - cost)
            left = budget - cost - overhead
            plan = RoundPlan(MAX_TRIALS, found.long_trial_length(None, left, overhead))
            found.start_round(untrained, follows_the_schedule=True)
            _run_round(found, task, seed, plan, cosine, left, overhead)
    return found, scope
