"""The search of `method="auto"` on recorded sweeps and trials, so that trying an idea takes seconds.

It leaves out what a real test adds around the search: a sweep past its end, and the sampling of validation rows.
"""

import math
from dataclasses import replace
from statistics import fmean

from lightning_lrsched._core.rates import Rates
from lightning_lrsched.range_test.execution.movement import Movement, relative_distances
from lightning_lrsched.range_test.settings import MOST_TRIALS, Settings
from lightning_lrsched.range_test.suggest.answer import Scope
from lightning_lrsched.range_test.suggest.curve import sweep_rates
from lightning_lrsched.range_test.suggest.divergence import DivergenceWatch
from lightning_lrsched.range_test.suggest.reading import read_curve
from lightning_lrsched.range_test.suggest.search import USUAL_TRIALS, Plan, Search, short_round
from lightning_lrsched.range_test.suggest.trials import Tried, late, trial_shape

from .records import OTHER_BATCHES, cosine, losses, recorded, trainable, validation_loss

_DEFAULTS = Settings()
_RATES = sweep_rates(_DEFAULTS.min_lr, _DEFAULTS.last_lr, _DEFAULTS.num_steps, _DEFAULTS.mode, _DEFAULTS.power)
_VALIDATION_SHARE = 0.02  # of the budget, for each trial


def _run(task, seed, rates, validates=False):
    """The training losses, the validation losses before and after, the weights' norms, and the optimizer's traits."""

    def run():
        model = task.build(seed)
        optimizer = task.optimizer(trainable(model), lr=rates[0])
        movement, seen = Movement(model.parameters), []
        before = validates and validation_loss(task, model)
        for loss in losses(task, model, optimizer, rates, seed + OTHER_BATCHES):
            seen.append(loss)
            if len(seen) == len(rates) // 2:
                movement.mark_the_middle()
        traits = Rates(optimizer).heavy_ball(), Rates(optimizer).has_fixed_steps
        return seen, before, validates and validation_loss(task, model), movement.norms(), traits

    return recorded(("replay", task.name, seed, validates, [f"{rate:.4g}" for rate in rates]), run)


def _run_round(search, task, seed, plan, shape, left=math.inf, overhead=0.0):
    """Return the updates that the round has cost."""
    cost = 0
    for _ in range(plan.trials):
        if cost + plan.length + overhead > left or not (lr := search.ask()):
            break
        seen, _, final, norms, _ = _run(task, seed, [lr * share for share in shape(plan.length)], bool(overhead))
        loss = final if overhead else fmean(late(seen))
        loss = loss if math.isfinite(loss + seen[-1]) else math.inf
        search.tell(Tried(lr, plan.length, loss, seen, *relative_distances([norms], shape(plan.length))))
        cost += len(seen) + overhead
    return cost


def search(task, seed, budget=None, lacks_decay=False):
    """Return the finished search and its scope. `budget` is in updates, and at least 600."""
    seen, untrained, _, _, traits = _run(task, seed, _RATES, validates=True)
    watch = DivergenceWatch("auto", _DEFAULTS.min_points, _DEFAULTS.smoother())
    end = next((count for count, loss in enumerate(seen, 1) if watch.add(loss)), None)
    curve = list(zip(_RATES, seen[:end], strict=False))
    reading = replace(read_curve(*zip(*curve, strict=True), end is not None), by_update=curve)
    scope = Scope(reading, _DEFAULTS.highest_lr, task.updates, task.habitual_lr, *traits, lacks_decay)
    found = Search(scope)
    if found.answer or reading.may_hide_a_fall:
        plan = short_round(USUAL_TRIALS, None, task.updates / 2 if found.answer else math.inf)
        cost = len(curve) + _run_round(found, task, seed, plan, trial_shape)
        if budget:
            overhead = _VALIDATION_SHARE * (budget - cost)
            left = budget - cost - overhead
            plan = Plan(MOST_TRIALS, found.long_trial_length(None, left, overhead))
            found.start_round(untrained, follows_the_schedule=True)
            _run_round(found, task, seed, plan, cosine, left, overhead)
    return found, scope
