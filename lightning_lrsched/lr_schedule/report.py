"""Print and plot a schedule's plan, and name the scalars that are logged."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from lightning_lrsched._lightning.callback import ScheduleShape, unscheduled_groups
from lightning_lrsched._lightning.imports import Trainer
from lightning_lrsched._lightning.schedulers import find_schedulers
from lightning_lrsched._lightning.trainer import get_optimizers
from lightning_lrsched._optim.base_lr import base_lrs, bases_include_lr_scales
from lightning_lrsched._optim.groups import (
    LR,
    MOMENTUM,
    WEIGHT_DECAY,
    group_labels,
    original_weight_decays,
    real_optimizer,
)
from lightning_lrsched._reporting import draw_and_log, figure_loggers, print_info
from lightning_lrsched.lr_schedule.controller import LRController
from lightning_lrsched.lr_schedule.plan import Plan
from lightning_lrsched.lr_schedule.preview import Preview, Simulation, ValuePreview, planned_updates
from lightning_lrsched.lr_schedule.timeline import Timeline
from lightning_lrsched.schedules.clocks import SAMPLE, TIME, TOKEN, BatchSizes
from lightning_lrsched.schedules.description import format_data

_UNPRINTED = ("lr", "scheduler settings", "curve values")
_MAX_NAMED_GROUPS = 8
_PLOTTED_POINTS = 500
_MAX_SIMULATED_UPDATES = 100_000


def report_lr_plan(trainer: Trainer, prefix: str, controllers: Sequence[LRController], per_batch: BatchSizes) -> None:
    """Print the plan in one line, and plot it to the loggers that show figures."""
    plan = controllers[0].plan
    entries = _describe_entries(plan, controllers[0].plan_data())
    if "momentum" in plan.timelines and plan.timelines["momentum"].changes_after_warmup:
        entries["momentum"] = f"{_describe_range(plan.timelines['momentum'])} ({entries['momentum']})"
    if (timeline := plan.timelines.get("weight decay")) is not None:
        decay = max(max(original_weight_decays(each.optimizer)) for each in controllers)
        entries["weight decay"] = f"{_describe_range(timeline, decay)} ({decay:.3g} times {entries['weight decay']})"
    bases = [f"{each.base_lr:.3g} for {type(real_optimizer(each.optimizer)).__name__}" for each in controllers]
    base = max(each.base_lr for each in controllers)
    level = " and ".join(bases) if len(bases) > 1 else f"{base:.3g}"
    parts = [_format_plan_line(plan, entries, f"base lr {level}", per_batch)]
    scales = {bases_include_lr_scales(each.optimizer) for each in controllers}
    if True in scales:
        parts.append("`lr_scale` multiplies the groups' one rate")
    if False in scales:
        parts.append("the groups' rates are taken to hold their `lr_scale` already")
    if unscheduled := list(_describe_unscheduled(trainer)):
        parts.append(f"nothing schedules {' or '.join(unscheduled)}")
    print_info(f"{prefix}: {'; '.join(parts)}")
    if controllers[0].cooldown is None:
        _plot(trainer, plan, per_batch, f"{prefix}/plan", lambda simulation: simulation.lrs(base))


def report_value_plan(trainer: Trainer, name: str, plan: Plan, per_batch: BatchSizes, note: str) -> None:
    entries, level = _describe_entries(plan, plan.data), f"values {_describe_range(plan.main)}"
    print_info(f"{name}: {_format_plan_line(plan, entries, level, per_batch)}{note}")
    _plot(trainer, plan, per_batch, f"{name}_plan", Simulation.values)


def _describe_entries(plan: Plan, data: Mapping[str, Any]) -> dict[str, str]:
    entries = {name: format_data(value) for name, value in data.items() if name not in _UNPRINTED}
    if "total" in entries and plan.main.pace:
        entries["total"] = f"{plan.main.real_total} {plan.main.clock.plural}"
    return entries


def _format_plan_line(plan: Plan, entries: dict[str, str], level: str, per_batch: BatchSizes) -> str:
    parts = [entries.pop("curve"), level, *(f"{name} {value}" for name, value in entries.items())]
    if any(timeline.follows_progress for timeline in plan.timelines.values()):
        parts.append("follows the run's progress, because optimization is manual")
    if counted := [clock.format(round(per_batch[clock])) for clock in (SAMPLE, TOKEN) if clock in plan.measured_clocks]:
        parts.append(f"{' and '.join(counted)} in the first batch")
    return ", ".join(parts)


def _describe_range(timeline: Timeline, base: float = 1.0) -> str:
    low, high = timeline.bounds()
    is_falling = not timeline.warmup.ticks and timeline.schedule.value(0, timeline.span) == high
    ends = dict.fromkeys(f"{base * value or 0:.3g}" for value in ((high, low) if is_falling else (low, high)))
    return " to ".join(ends)


def _describe_unscheduled(trainer: Trainer) -> Iterator[str]:
    for index, optimizer in enumerate(get_optimizers(trainer)):
        name, labels = f"optimizer {index} ({type(optimizer).__name__})", group_labels(optimizer)
        left = [labels[group] for group in unscheduled_groups(trainer, index)]
        if len(left) == len(labels) and not find_schedulers(trainer, optimizer):
            yield name
        elif 0 < len(left) < len(labels):
            more = f" and {len(left) - _MAX_NAMED_GROUPS} more" if len(left) > _MAX_NAMED_GROUPS else ""
            yield f"{', '.join(left[:_MAX_NAMED_GROUPS])}{more} of {name}"


def _plot(
    trainer: Trainer, plan: Plan, per_batch: BatchSizes, name: str, show: Callable[[Simulation], Preview | ValuePreview]
) -> None:
    # A simulation would draw the plan as it was made, and not as it has been stretched since.
    if not figure_loggers(trainer) or plan.main.pace:
        return
    if not all(per_batch.get(clock) for clock in plan.measured_clocks - {TIME}):
        return
    if plan.measured_clocks == {TIME}:  # the first batch takes much longer than later batches
        per_batch = _assumed_batch_size(plan) or per_batch
    updates, factories = planned_updates(plan, per_batch) or 0, plan.settings.factories
    is_long = updates > _MAX_SIMULATED_UPDATES and not plan.main.clock.is_measured
    if updates < 1 or (factories and (is_long or not all(map(_is_from_a_library, factories)))):
        return
    with suppress(ValueError):  # only the real run knows a length that the curve needs
        preview = show(Simulation(plan, per_batch, updates, _PLOTTED_POINTS))
        draw_and_log(trainer, name, "the plot of the schedule", preview.plot)


def _assumed_batch_size(plan: Plan) -> BatchSizes:
    """Return a made-up batch size, if any size gives the same curve: the plan has one unit, and no other limit."""
    clock, total = plan.main.end
    clocks = {each for line in plan.timelines.values() for each in (line.clock, line.warmup.clock)}
    ends_the_run = plan.run.max_steps is None and plan.run.max_epochs is None
    if clocks == {clock} and clock.is_measured and total and ends_the_run:
        return {clock: total / _MAX_SIMULATED_UPDATES}
    return {}


def _is_from_a_library(factory: Any) -> bool:
    """Return whether the factory is safe to call again for a plot. A user's own factory may not expect that."""
    module = getattr(getattr(factory, "func", factory), "__module__", "")
    return module.partition(".")[0] in ("torch", "transformers", "diffusers", "timm")


def remaining_shape(controller: LRController, done: int, points: int, per_batch: BatchSizes) -> ScheduleShape | None:
    """Return the schedule after `done` updates, or None if only the run itself can tell."""
    plan = controller.plan
    if not plan.measured_clocks <= per_batch.keys() and not done:
        per_batch = _assumed_batch_size(plan)
    updates = planned_updates(plan, per_batch) or (0 if controller.moves_with_ticks else 1)
    if controller.needs_metric or controller.cooldown or not updates or not plan.measured_clocks <= per_batch.keys():
        return None
    preview = Simulation(plan, per_batch, updates, points).lrs(controller.base_lr)
    first, peak = min(bisect_left(preview.steps, done), len(preview.steps) - 1), max(preview.lr)
    return ScheduleShape([lr / peak for lr in preview.lr[first:]], preview.momentum and preview.momentum[first:])


def lr_scalars(controller: LRController, prefix: str) -> dict[str, float]:
    """Return the scalars to log for the update that is about to be made."""
    optimizer, bases = controller.optimizer, base_lrs(controller.optimizer)
    top, lrs, momenta = bases.index(max(bases)), LR.read(optimizer), MOMENTUM.read(optimizer)
    values = {f"{prefix}/lr": lrs[top]}
    # Prodigy and D-Adaptation multiply the rate by their estimate `d`. Adafactor's `d` is a threshold.
    d = optimizer.param_groups[top].get("d")
    if d is not None and "Adafactor" not in type(real_optimizer(optimizer)).__name__:
        values[f"{prefix}/effective_lr"] = float(d) * lrs[top]
    if len(lrs) > 1:
        values |= {f"{prefix}/lr_{name}": lr for name, lr in zip(group_labels(optimizer), lrs, strict=True)}
    if len(momenta) == len(lrs) and (momenta[top] or controller.settings.momentum is not None):
        values[f"{prefix}/momentum"] = momenta[top]
    if controller.settings.weight_decay is not None:
        values[f"{prefix}/weight_decay"] = max(WEIGHT_DECAY.read(optimizer), default=0.0)
    return values
