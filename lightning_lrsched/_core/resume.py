"""Storing a plan and its driver, and starting them: afresh, where a run left off, or on another optimizer."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict, replace
from typing import Any

from lightning_lrsched._core import version_1
from lightning_lrsched._core.cooldown import Cooldown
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

START = dict.fromkeys(CLOCKS, 0)


def plan_state(plan: Plan) -> dict[str, Any]:
    """What a resume needs of it besides the counts."""
    return {
        "plan": plan.data,
        "origin": dict(plan.origin),
        "layout": asdict(plan.run),
        "expected": asdict(plan.expected),
        "paces": {
            name: [line.clock.name, *(pace and list(pace) for pace in (line.pace, line.warmup_pace))]
            for name, line in plan.timelines.items()
        },
        "held": {name: dict(line.held) for name, line in plan.timelines.items() if line.held},
        "curve_start": plan.rate.span.lead if plan.rate.warm and plan.rate.warmup.ticks else None,
    }


def driver_state(driver: Driver) -> dict[str, Any]:
    """The same with all that belongs to the optimizer."""
    return plan_state(driver.plan) | {
        "plan": driver.as_data(),
        "lr": driver.settings.lr,
        "plateau": asdict(driver.rate.plateau),
        "cooldown": driver.rate.cooldown and asdict(driver.rate.cooldown),
        "wrapped": driver.wrapped and driver.wrapped.state(),
        "groups": leftovers.records(driver.rates),
        "optimizer": type(driver.rates.whole).__name__,
        "lr_is_in_force": driver.rates.is_overridden,
    }


def take_as_built(rates: Rates) -> None:
    """Make the rates that the optimizer was given its bases, for a run that no checkpoint has filled it for."""
    leftovers.forget_earlier_fits(rates)
    rates.set_bases_to_present_rates()


def start_afresh(settings: Settings, rates: Rates, run: Run, counts: Counts) -> Driver:
    """A driver for a run that has no state of ours."""
    return Driver(Plan(settings, run, dict(counts if settings.restart else START)), rates, None, set_lr=True)


def lay_again(settings: Settings, run: Run, counts: Counts, saved: Mapping[str, Any]) -> Plan:
    """The settings over the run that the saved plan was laid over."""
    return Plan(settings, _layout(saved, run, counts) or run, START | saved["origin"])


def catch_up(plan: Plan, run: Run, counts: Counts, saved: Mapping[str, Any], is_changed: bool) -> None:
    """Bring a plan from `lay_again` to where the saved one was."""
    if _layout(saved, run, counts) is not None and saved["expected"] != saved["layout"]:
        plan.expected = Run(**saved["expected"])
        for name, timeline in plan.timelines.items():
            clock, *paces = saved["paces"].get(name, [None, None, None])
            timeline.set_paces(*(Pace(*pace) if pace and clock == timeline.clock.name else None for pace in paces))
    for name, timeline in plan.timelines.items():
        timeline.held = dict(saved["held"].get(name, {}))
    rate, start = plan.rate, saved["curve_start"]
    rate.move_to(counts)
    if start is None or not rate.warmup.ticks:
        return
    old_clock = CLOCKS[saved["paces"].get("rate", [rate.clock.name])[0]]
    if old_clock is not rate.clock and (old_clock.is_measured or rate.clock.is_measured):
        start = start * int(rate.position) // max(counts[old_clock.name] - plan.origin[old_clock.name], 1)
    if not is_changed:
        rate.end_warmup(start)
    elif not rate.warm or rate.warmup.ends_at is None:  # a finished warmup stays finished
        rate.end_warmup(min(start, int(rate.position)))


def go_on(
    settings: Settings, rates: Rates, run: Run, counts: Counts, saved: Mapping[str, Any], is_restored: bool
) -> tuple[Driver, dict[str, str]]:
    """A driver that goes on from `saved`, and how its plan differs from the saved one."""
    wrapped, has_bases = _inherit(rates, saved, is_restored)
    plan = lay_again(settings, run, counts, saved)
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
    driver.rate.cooldown = saved["cooldown"] and Cooldown(**deepcopy(saved["cooldown"]))
    changes.pop("restart", None)
    catch_up(plan, run, counts, saved, is_changed=bool(changes))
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
    successor.rate.plateau, successor.rate.cooldown = driver.rate.plateau, driver.rate.cooldown
    return successor


def _inherit(rates: Rates, saved: Mapping[str, Any], is_restored: bool) -> tuple[Mapping[str, Any] | None, bool]:
    """(the state for wrapped schedulers, whether the groups have the saved run's bases)."""
    if not is_restored:
        leftovers.forget_earlier_fits(rates)
        if saved["optimizer"] != type(rates.whole).__name__ and not saved["lr_is_in_force"]:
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
        is_the_same = makes_up or run.differs_by_a_window(expected)
        max_steps = layout.max_steps if is_the_same else layout.max_steps * max_steps // expected.max_steps
    return replace(layout, max_epochs=run.max_epochs, max_steps=max_steps, max_time=run.max_time)
