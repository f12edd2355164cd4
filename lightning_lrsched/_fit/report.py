"""What the scheduling callbacks tell the console and the loggers."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from lightning_lrsched._core.driver import Driver
from lightning_lrsched._core.plan import Plan
from lightning_lrsched._core.rates import DECAY, MOMENTUM, RATE
from lightning_lrsched._core.reach import Reach
from lightning_lrsched._core.timeline import Counts
from lightning_lrsched._fit import summary
from lightning_lrsched._fit.post import Post
from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched._lightning.logged import logs_this_batch
from lightning_lrsched._lightning.trainer import is_dry_run
from lightning_lrsched._reporting import loggers
from lightning_lrsched._reporting.console import say
from lightning_lrsched._reporting.preview import PerBatch, Preview, Rehearsal, ValuePreview, planned_updates
from lightning_lrsched.schedules.clocks import SECOND, TIME

STEM = "lr_schedule"

_PLOTTED_POINTS = 500
_LONGEST_REPLAY = 100_000


def announce(trainer: Trainer, posts: Sequence[Post], reach: Reach, per_batch: PerBatch) -> None:
    """Print the plan, and plot it to the loggers that show figures."""
    driver, prefix = posts[0].driver, reach.prefix(STEM, posts[0].index)
    say(f"{prefix}: {summary.of_rates(trainer, posts, per_batch)}")
    if driver.rate.cooldown is None:
        base = max(post.rates.largest_base for post in posts)
        _plot(trainer, driver.plan, per_batch, f"{prefix}/plan", lambda rehearsal: rehearsal.rates(base))


def announce_value(trainer: Trainer, plan: Plan, name: str, per_batch: PerBatch, note: str) -> None:
    """The same for another value."""
    say(f"{name}: {summary.of_a_value(plan, per_batch)}{note}")
    _plot(trainer, plan, per_batch, f"{name}_plan", Rehearsal.values)


def announce_cooldown(posts: Sequence[Post], reach: Reach) -> None:
    """Print where it starts and ends."""
    say(f"{reach.prefix(STEM, posts[0].index)}: {summary.of_a_cooldown(posts)}")


def suggest_a_cooldown(posts: Sequence[Post], reach: Reach) -> None:
    """Print that a cooldown before the stop would have helped."""
    rate = max(post.driver.rate.highest for post in posts)
    say(
        f"{reach.prefix(STEM, posts[0].index)}: the run was stopped while the rate was still {rate:.3g}. With"
        " `cool_down_before_stop='10%'` it would decay first, which often lowers the validation loss."
    )


def _plot(
    trainer: Trainer, plan: Plan, per_batch: PerBatch, name: str, show: Callable[[Rehearsal], Preview | ValuePreview]
) -> None:
    # A stand-in would draw the plan as it was laid out, and not as it has been fitted to the run since.
    if not loggers.viewers(trainer) or plan.rate.pace:
        return
    if not all(per_batch.get(clock) for clock in plan.measures - {TIME}):
        return
    if plan.measures == {TIME}:  # the first batch is no guide to the others
        per_batch = _nominal_pace(plan) or per_batch
    updates, factories = planned_updates(plan, per_batch) or 0, plan.settings.factories
    is_long = updates > _LONGEST_REPLAY and not plan.rate.clock.is_measured
    if updates < 1 or (factories and (is_long or not all(map(_is_from_a_library, factories)))):
        return
    with suppress(ValueError):  # the stand-in run has no plot for a length that only the real one knows
        preview = show(Rehearsal.of(plan, per_batch, updates, _PLOTTED_POINTS))
        loggers.show(trainer, name, "the plot of the schedule", preview.plot)


def _nominal_pace(plan: Plan) -> PerBatch:
    """Any pace gives the same curve if that is all in one unit, and ends the run."""
    clock, total = plan.rate.extent
    clocks = {each for line in plan.timelines.values() for each in (line.clock, line.warmup.clock)}
    ends_the_run = plan.run.max_steps is None and plan.run.max_epochs is None
    return (
        {clock: total / _LONGEST_REPLAY} if clocks == {clock} and clock.is_measured and total and ends_the_run else {}
    )


def values_ahead(
    driver: Driver, done: int, points: int, per_batch: PerBatch
) -> tuple[list[float], list[float] | None] | None:
    """After `done` updates: the rate as a share of its peak, and the momentum. None if only the run can tell."""
    plan = driver.plan
    if not plan.measures <= per_batch.keys() and not done:
        per_batch = _nominal_pace(plan)
    updates = planned_updates(plan, per_batch) or (0 if driver.moves else 1)
    if driver.needs_metric or driver.rate.cooldown or not updates or not plan.measures <= per_batch.keys():
        return None
    preview = Rehearsal.of(plan, per_batch, updates, points).rates(driver.rates.largest_base)
    first, peak = min(bisect_left(preview.steps, done), len(preview.steps) - 1), max(preview.lr)
    return [rate / peak for rate in preview.lr[first:]], preview.momentum and preview.momentum[first:]


def _is_from_a_library(factory: Any) -> bool:
    """A plot needs a second scheduler, and a user's own factory may not expect a second call."""
    module = getattr(getattr(factory, "func", factory), "__module__", "")
    return module.partition(".")[0] in ("torch", "transformers", "diffusers", "timm")


def is_due(trainer: Trainer) -> bool:
    """Whether this batch's values are to be logged."""
    return logs_this_batch(trainer) or is_dry_run(trainer)


def values_in_use(driver: Driver, prefix: str) -> dict[str, float]:
    """The scalars to log for the update that is about to be made."""
    rates, bases = driver.rates, driver.rates.bases()
    top, present, momenta = bases.index(max(bases)), rates.read(RATE), rates.read(MOMENTUM)
    values = {f"{prefix}/lr": present[top]}
    if (step_size := rates.adapted_step_size(top)) is not None:
        values[f"{prefix}/effective_lr"] = step_size * present[top]
    if len(present) > 1:
        values |= {f"{prefix}/lr_{name}": rate for name, rate in zip(rates.names, present, strict=True)}
    if len(momenta) == len(present) and (momenta[top] or driver.settings.momentum is not None):
        values[f"{prefix}/momentum"] = momenta[top]
    if driver.settings.weight_decay is not None:
        values[f"{prefix}/weight_decay"] = max(rates.read(DECAY), default=0.0)
    return values


def counts_in_use(plan: Plan, counts: Counts, prefix: str) -> dict[str, float]:
    """The samples, tokens and seconds before that update, where the plan counts them."""
    return {
        f"{prefix}/{'seconds' if clock is TIME else clock.plural}": counts[clock.name]
        / (SECOND if clock is TIME else 1)
        for clock in plan.measures
    }
