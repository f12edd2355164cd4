"""Storing a driver, and starting one: afresh, where a run left off, or on another optimizer."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from lightning_lrsched._core import version_1
from lightning_lrsched._core.driver import Driver
from lightning_lrsched._core.pace import Pace
from lightning_lrsched._core.plan import Plan
from lightning_lrsched._core.rates import Rates, leftovers
from lightning_lrsched._core.settings import Settings
from lightning_lrsched._core.timeline import Counts
from lightning_lrsched.schedules.clocks import CLOCKS
from lightning_lrsched.schedules.description import in_words
from lightning_lrsched.schedules.plateau import PlateauState
from lightning_lrsched.schedules.run import Run


def driver_state(driver: Driver) -> dict[str, Any]:
    """What a resume needs besides the counts."""
    plan = driver.plan
    return {
        "plan": driver.as_data(),
        "lr": plan.settings.lr,
        "origin": dict(plan.origin),
        "layout": asdict(plan.run),
        "expected": asdict(plan.expected),
        "paces": {
            name: [line.clock.name, *(pace and list(pace) for pace in (line.pace, line.warmup_pace))]
            for name, line in plan.timelines.items()
        },
        "curve_start": plan.rate.span.lead if plan.rate.warm and plan.rate.warmup.ticks else None,
        "plateau": asdict(driver.rate.plateau),
        "wrapped": driver.wrapped and driver.wrapped.state(),
        "groups": leftovers.records(driver.rates),
        "optimizer": type(driver.rates.optimizer).__name__,
        "lr_is_in_force": driver.rates.is_overridden,
    }


def start_afresh(settings: Settings, rates: Rates, run: Run, counts: Counts, is_restored: bool) -> Driver:
    """A driver for a run that has no state of ours. `is_restored` is whether a checkpoint has filled the optimizer."""
    if not is_restored:
        leftovers.forget_earlier_fits(rates)
        rates.set_bases_to_present_rates()
    origin = dict(counts) if settings.restart else dict.fromkeys(CLOCKS, 0)
    return Driver(Plan(settings, run, origin), rates, None, set_lr=True)


def go_on(
    settings: Settings, rates: Rates, run: Run, counts: Counts, saved: Mapping[str, Any], is_restored: bool
) -> tuple[Driver, dict[str, str]]:
    """A driver that goes on from `saved`, and how its plan differs from the saved one."""
    wrapped, has_bases = _inherit(rates, saved, is_restored)
    layout = _layout(saved, run, counts)
    plan = Plan(settings, layout or run, saved["origin"])
    driver = Driver(plan, rates, wrapped, set_lr=settings.lr != saved["lr"] or not has_bases)
    new = driver.as_data()
    old = version_1.plan_data(saved["figures"], new) if "figures" in saved else saved["plan"]
    changes = differences(old, new)
    if not has_bases:
        changes.pop("scheduler settings", None)  # they hold the bases
    if settings.restart and changes:
        return Driver(Plan(settings, run, dict(counts)), rates, None, set_lr=False), {}
    if settings.plateau is not None:
        # The best value of another metric or mode means nothing here, but its drops stay.
        state = PlateauState(**saved["plateau"])
        driver.rate.plateau = PlateauState(state.scale) if "plateau" in changes else state
    if layout is not None and saved["expected"] != saved["layout"]:
        plan.expected = Run(**saved["expected"])
        for name, timeline in plan.timelines.items():
            clock, *paces = saved["paces"].get(name, [None, None, None])
            timeline.set_paces(*(Pace(*pace) if pace and clock == timeline.clock.name else None for pace in paces))
    rate = plan.rate
    rate.move_to(counts)
    if saved["curve_start"] is not None and rate.warmup.ticks:
        if changes.keys() <= {"restart"}:
            rate.end_warmup(saved["curve_start"])
        elif not rate.warm or rate.warmup.ends_at is None:  # a finished warmup stays finished
            rate.end_warmup(min(saved["curve_start"], int(rate.position)))
    changes.pop("restart", None)
    return driver, changes


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    """Each part in which two plans' data differ, in words."""
    names = [name for name in {**old, **new} if old.get(name) != new.get(name)]
    return {name: f"{name} was {in_words(old.get(name))}, is {in_words(new.get(name))}" for name in names}


def hand_over(driver: Driver, rates: Rates) -> Driver:
    """A driver for the optimizer that has replaced this one's, at the same position."""
    saved = driver_state(driver)
    leftovers.release(driver.rates)
    successor = Driver(driver.plan, rates, _inherit(rates, saved, is_restored=False)[0], set_lr=False)
    successor.rate.plateau = driver.rate.plateau
    return successor


def _inherit(rates: Rates, saved: Mapping[str, Any], is_restored: bool) -> tuple[Mapping[str, Any] | None, bool]:
    """(the state for wrapped schedulers, whether the groups have the saved run's bases)."""
    if not is_restored:
        leftovers.forget_earlier_fits(rates)
        if saved["optimizer"] != type(rates.optimizer).__name__ and not saved["lr_is_in_force"]:
            leftovers.set_by_hand(rates)  # a suggestion is for one kind of optimizer
    # A restored optimizer lacks our keys if its checkpoint is sharded, or follows a `fit` that had nothing to do.
    if rates.is_scheduled or leftovers.inherit(rates, saved["groups"], is_restored):
        return saved["wrapped"], True
    return saved["wrapped"] and {**saved["wrapped"], "built_at": [], "fingerprint": None}, False


def _layout(saved: Mapping[str, Any], run: Run, counts: Counts) -> Run | None:
    """The run that the saved plan was laid over, with today's limits. None if today's is of another kind."""
    layout, expected = Run(**saved["layout"]), Run(**saved["expected"])
    if (layout.batches_per_epoch is None, not layout.accumulation) != (
        run.batches_per_epoch is None,
        not run.accumulation,
    ):
        return None
    max_steps = run.max_steps
    if max_steps and layout.max_steps and expected.max_steps:
        # A limit that changes along with the batch size makes up for that, and does not ask for a longer curve.
        makes_up = run.epoch_size != expected.epoch_size and counts["global_step"] < expected.max_steps
        max_steps = layout.max_steps if makes_up else layout.max_steps * max_steps // expected.max_steps
    return replace(layout, max_epochs=run.max_epochs, max_steps=max_steps)
