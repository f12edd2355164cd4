"""What the scheduling callback tells the console and the loggers."""

from bisect import bisect_left
from contextlib import suppress
from typing import Any

from lightning_lrsched._core.driver import Driver
from lightning_lrsched._core.plan import Plan
from lightning_lrsched._core.rates import DECAY, MOMENTUM, RATE
from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched._lightning.logged import logging_step, logs_this_batch
from lightning_lrsched._lightning.trainer import is_dry_run
from lightning_lrsched._reporting import loggers
from lightning_lrsched._reporting.console import say
from lightning_lrsched._reporting.figures import Picture
from lightning_lrsched._reporting.preview import simulate
from lightning_lrsched.schedules.clocks import BATCH, MANUAL, STEP
from lightning_lrsched.schedules.description import in_words

_PLOTTED_POINTS = 500
_LONGEST_REPLAY = 100_000
_UNSPOKEN = ("lr", "scheduler settings", "curve values")


def announce(trainer: Trainer, driver: Driver, prefix: str) -> None:
    """Print the plan, and plot it to the loggers that show figures."""
    say(f"{prefix}: {_summary(driver)}")
    plan = driver.plan
    viewers = [logger for logger in trainer.loggers if loggers.shows_figures(logger)]
    updates = _planned_updates(plan)
    # A stand-in would draw the plan as it was laid out, and not as it has been fitted to the run since.
    if not viewers or not trainer.is_global_zero or not updates or updates < 1 or plan.rate.pace:
        return
    if driver.wrapped and (updates > _LONGEST_REPLAY or not all(map(_is_from_a_library, plan.settings.factories))):
        return
    with suppress(ValueError):  # the stand-in run has no plot for a length that only the real one knows
        preview = simulate(plan.settings, plan.run, plan.origin, driver.rates.largest_base, updates, _PLOTTED_POINTS)
        with loggers.warn_on_failure("the plot of the schedule"):
            picture = Picture(preview.plot())
            for logger in viewers:
                loggers.log_figure(logger, f"{prefix}/plan", picture, logging_step(trainer))


def _planned_updates(plan: Plan) -> int | None:
    whole_run = STEP.length(plan.run)
    if whole_run is not None and plan.rate.clock is not MANUAL:
        return whole_run - plan.origin["step"]
    clock, total = plan.rate.clock, plan.rate.total
    return BATCH.ticks(total, clock, plan.run) if clock.is_coarse else total


def values_ahead(driver: Driver, done: int, points: int) -> tuple[list[float], list[float] | None] | None:
    """After `done` updates: the rate as a share of its peak, and the momentum. None if a metric decides the rate."""
    plan = driver.plan
    updates = _planned_updates(plan) or (0 if driver.moves else 1)
    if driver.needs_metric or not updates:
        return None
    preview = simulate(plan.settings, plan.run, plan.origin, driver.rates.largest_base, updates, points)
    first, peak = min(bisect_left(preview.steps, done), len(preview.steps) - 1), max(preview.lr)
    return [rate / peak for rate in preview.lr[first:]], preview.momentum and preview.momentum[first:]


def _summary(driver: Driver) -> str:
    words = {name: in_words(value) for name, value in driver.as_data().items()}
    if "total" in words and (rate := driver.plan.rate).pace:
        words["total"] = f"{rate.real_total} {rate.clock.plural}"
    parts = [words.pop("curve"), f"base lr {driver.rates.largest_base:.3g}"]
    parts += [f"{name} {value}" for name, value in words.items() if name not in _UNSPOKEN]
    if any(timeline.follows_progress for timeline in driver.plan.timelines.values()):
        parts.append("follows the run's progress, because optimization is manual")
    return ", ".join(parts)


def _is_from_a_library(factory: Any) -> bool:
    """A plot needs a second scheduler, and a user's own factory may not expect a second call."""
    module = getattr(getattr(factory, "func", factory), "__module__", "")
    return module.partition(".")[0] in ("torch", "transformers", "diffusers", "timm")


def is_due(trainer: Trainer) -> bool:
    """Whether this batch's values are to be logged."""
    return bool(trainer.loggers) and (logs_this_batch(trainer) or is_dry_run(trainer))


def values_in_use(driver: Driver, prefix: str) -> dict[str, float]:
    """The scalars to log for the update that is about to be made."""
    rates, bases = driver.rates, driver.rates.bases()
    top, present, momenta = bases.index(max(bases)), rates.read(RATE), rates.read(MOMENTUM)
    values = {f"{prefix}/lr": present[top]}
    if len(present) > 1:
        values |= {f"{prefix}/lr_{name}": rate for name, rate in zip(rates.names, present, strict=True)}
    if len(momenta) == len(present) and (momenta[top] or driver.settings.momentum is not None):
        values[f"{prefix}/momentum"] = momenta[top]
    if driver.settings.weight_decay is not None:
        values[f"{prefix}/weight_decay"] = max(rates.read(DECAY), default=0.0)
    return values
