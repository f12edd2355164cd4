"""Storing a driver, and starting one: afresh, from a checkpoint, or from a checkpoint of another plan."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from lightning_lrsched._core import version_1
from lightning_lrsched._core.driver import Driver
from lightning_lrsched._core.plan import Plan
from lightning_lrsched._core.rates import Rates
from lightning_lrsched._core.settings import Settings
from lightning_lrsched._core.timeline import Counts
from lightning_lrsched.schedules.clocks import BATCH, CLOCKS, STEP
from lightning_lrsched.schedules.description import in_words
from lightning_lrsched.schedules.plateau import PlateauState
from lightning_lrsched.schedules.run import Run


def driver_state(driver: Driver) -> dict[str, Any]:
    """What a resume needs besides the counts and the optimizer."""
    plan = driver.plan
    return {
        "plan": driver.as_data(),
        "lr": plan.settings.lr,
        "origin": dict(plan.origin),
        "epoch_size": _epoch_size(plan.run),
        "extra": [plan.run.extra_steps, plan.run.extra_batches],
        "curve_start": plan.rate.span.lead if plan.rate.warm and plan.rate.warmup.ticks else None,
        "plateau": asdict(driver.rate.plateau),
        "wrapped": driver.wrapped and driver.wrapped.state(),
    }


def _epoch_size(run: Run) -> list[Any]:
    return [run.batches_per_epoch, [list(change) for change in run.accumulation]]


def with_past(run: Run, saved: Mapping[str, Any], counts: Counts) -> Run:
    """A resumed run. If its epochs have another size than before, the ones that have passed keep their old size."""
    if saved["epoch_size"] == _epoch_size(run):
        return replace(run, extra_steps=saved["extra"][0], extra_batches=saved["extra"][1])
    if run.batches_per_epoch is None or saved["epoch_size"][0] is None:
        return run
    epochs, into_epoch = divmod(counts["batch"] - saved["extra"][1], saved["epoch_size"][0])
    batches = epochs * run.batches_per_epoch + min(into_epoch, run.batches_per_epoch)
    steps = STEP.ticks(batches, BATCH, run)
    extra_steps = 0 if steps is None else counts["global_step"] - steps
    return replace(run, extra_steps=extra_steps, extra_batches=counts["batch"] - batches)


def start_driver(
    settings: Settings, rates: Rates, run: Run, counts: Counts, saved: Mapping[str, Any] | None
) -> tuple[Driver, list[str]]:
    """A driver that goes on from `saved`, and how its plan differs from the saved one."""
    if saved is None:
        origin = dict(counts) if settings.restart else dict.fromkeys(CLOCKS, 0)
        return Driver(Plan(settings, run, origin), rates, None, set_lr=True), []
    set_lr = settings.lr != saved["lr"] or not rates.is_scheduled
    driver = Driver(Plan(settings, run, saved["origin"]), rates, saved["wrapped"], set_lr)
    new = driver.as_data()
    old = version_1.plan_data(saved["figures"], new) if saved["version"] == 1 else saved["plan"]
    if settings.restart and old != new:
        return Driver(Plan(settings, run, dict(counts)), rates, None, set_lr=False), []
    if settings.plateau is not None:
        # The best value of another metric or mode means nothing here, but its drops stay.
        is_same = old.get("plateau") == new["plateau"]
        driver.rate.plateau = PlateauState(**saved["plateau"]) if is_same else PlateauState(saved["plateau"]["scale"])
    names = [name for name in {**old, **new} if old.get(name) != new.get(name) and name != "restart"]
    rate = driver.plan.rate
    rate.move_to(counts)
    if saved["curve_start"] is not None and rate.warmup.ticks:
        if not names:
            rate.end_warmup(saved["curve_start"])
        elif not rate.warm or rate.warmup.ends_at is None:  # a finished warmup stays finished
            rate.end_warmup(min(saved["curve_start"], rate.position))
    return driver, [f"{name} was {in_words(old.get(name))}, is {in_words(new.get(name))}" for name in names]
