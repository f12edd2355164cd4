"""Storing a driver, and starting one: afresh, from a checkpoint, or from a checkpoint of another plan."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn
from torch.optim import Optimizer

from lightning_lrsched._groups import BASE
from lightning_lrsched.schedules.plateau import PlateauState
from lightning_lrsched.schedules.run import Run
from lightning_lrsched.schedules.timeline import CLOCKS, Counts
from lightning_lrsched.scheduling.driver import Driver
from lightning_lrsched.scheduling.plan import Plan
from lightning_lrsched.scheduling.settings import Settings


def driver_state(driver: Driver) -> dict[str, Any]:
    """What a resume needs besides the counts and the optimizer."""
    plan = driver.plan
    return {
        "figures": driver.figures(),
        "lr": plan.settings.lr,
        "origin": dict(plan.origin),
        "epoch_size": _epoch_size(plan.run),
        "extra": [plan.run.extra_steps, plan.run.extra_batches],
        "curve_start": plan.rate.span.lead if plan.rate.warm and plan.rate.warmup_ticks else None,
        "plateau": asdict(driver.plateau),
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
    steps = run.ticks(batches, "batch", "step")
    extra_steps = 0 if steps is None else counts["global_step"] - steps
    return replace(run, extra_steps=extra_steps, extra_batches=counts["batch"] - batches)


def start_driver(
    settings: Settings, optimizer: Optimizer, run: Run, counts: Counts, saved: Mapping[str, Any] | None
) -> Driver:
    """A driver that goes on from `saved`."""
    if saved is None:
        origin = dict(counts) if settings.restart else dict.fromkeys(CLOCKS, 0)
        return Driver(Plan(settings, run, origin), optimizer, None, set_lr=True)
    set_lr = settings.lr != saved["lr"] or BASE not in optimizer.param_groups[0]
    driver = Driver(Plan(settings, run, saved["origin"]), optimizer, saved["wrapped"], set_lr)
    old, new = saved["figures"], driver.figures()
    if settings.restart and old != new:
        return Driver(Plan(settings, run, dict(counts)), optimizer, None, set_lr=False)
    if settings.plateau is not None:
        # The best value of another metric or mode means nothing here, but its drops stay.
        is_same = old.get("plateau") == new["plateau"]
        driver.plateau = PlateauState(**saved["plateau"]) if is_same else PlateauState(saved["plateau"]["scale"])
    names = [name for name in {**old, **new} if old.get(name) != new.get(name) and name != "restart"]
    rate = driver.plan.rate
    rate.move_to(counts)
    if saved["curve_start"] is not None and rate.warmup_ticks:
        if not names:
            rate.end_warmup(saved["curve_start"])
        elif not rate.warm or rate.planned_start is None:  # a finished warmup stays finished
            rate.end_warmup(min(saved["curve_start"], rate.position))
    if names:
        changes = "; ".join(f"{name} was {old.get(name, 'none')}, is {new.get(name, 'none')}" for name in names)
        rank_zero_warn(
            f"The schedule differs from the checkpoint's: {changes}. It keeps its position and follows the new curve."
            " Pass `restart=True` to start the new curve from its beginning."
        )
    return driver
