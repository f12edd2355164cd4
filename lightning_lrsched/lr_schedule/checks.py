"""Before training, warn of arguments that look like mistakes, and refuse ranks that disagree."""

import json
import math
import re
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

from torch.optim import Optimizer, Rprop

from lightning_lrsched._arguments import as_tuple, to_builtin
from lightning_lrsched._lightning.callback import applied_lrs
from lightning_lrsched._lightning.distributed import all_gather_floats
from lightning_lrsched._lightning.imports import Trainer, from_package_of
from lightning_lrsched._lightning.trainer import is_fast_dev_run
from lightning_lrsched._optim.base_lr import base_lrs, original_base_lrs, peak_lrs
from lightning_lrsched._optim.groups import original_weight_decays, real_optimizer
from lightning_lrsched._optim.schedulers import flatten_schedulers, lr_attributes
from lightning_lrsched._patches import ignore_warnings
from lightning_lrsched._reporting import WarnOnce
from lightning_lrsched.lr_schedule.controller import LRController
from lightning_lrsched.lr_schedule.factories import LENGTH_ARGUMENTS
from lightning_lrsched.lr_schedule.plan import Plan
from lightning_lrsched.lr_schedule.settings import Settings
from lightning_lrsched.schedules.base import Schedule, Span
from lightning_lrsched.schedules.clocks import MANUAL
from lightning_lrsched.schedules.description import describe
from lightning_lrsched.schedules.names import first_parameter_name
from lightning_lrsched.schedules.shapes import Function, Milestones, StepDecay

_SMALLEST_USUAL_SHARE = 1e-3
_LOWEST_USUAL_MULTIPLIER = 0.5
_MANY_STEPS_PER_EPOCH = 10
_NEGLIGIBLE_SHARE = 1e-12  # nobody means the rate to fall this low by the middle of the run
_COUNT_PARAMETER = re.compile(
    r"((cur|current|global|last|num|n)_)?(step|epoch|iter|iteration|it|batch|update)s?(_idx|_num)?"
)
_PROGRESS_PARAMETER = re.compile(r"p|pct|\w*(progress|frac|fraction|percent)\w*")
_TOO_SMALL = 0.05  # nobody means a whole curve to stay this low, or to move this little


def check_plan(trainer: Trainer, warn: WarnOnce, plan: Plan, base: float | None = None) -> None:
    """Raise if the plan does not fit the run, and check its curves. `base` is given if the main curve is a rate's."""
    for timeline in () if is_fast_dev_run(trainer) else plan.timelines.values():
        timeline.check()
    if plan.uses_run_length and _max_epochs_is_default(trainer):
        warn(
            "stand-in",
            "The schedule is stretched over 1000 epochs, Lightning's stand-in for an unset `max_epochs`."
            " Set `max_epochs` or `max_steps` on the Trainer, or `total=` on the callback.",
        )
    for timeline in plan.timelines.values():
        check_curve(warn, timeline.schedule, base if timeline is plan.main else None)


def _max_epochs_is_default(trainer: Trainer) -> bool:
    """Return whether `max_epochs` was left unset. Only its identity tells Lightning's default from a user's 1000."""
    if trainer.max_epochs != 1000:
        return False
    with ignore_warnings():
        _, stand_in = from_package_of(trainer, "loops.utilities._parse_loop_limits")(None, -1, None, None, trainer)
    return trainer.max_epochs is stand_in


def check_curve(warn: WarnOnce, schedule: Schedule, base: float | None) -> None:
    """Warn of a curve that seems to hold absolute rates. `base` is None for a curve of another value."""
    if isinstance(schedule, Function):
        _check_function(warn, schedule, base)
        return
    with suppress(ValueError):  # the values depend on the run
        if base not in (None, 1) and 0 < (high := schedule._bounds(Span(1000))[1]) < _TOO_SMALL:
            warn(
                "function",
                f"The values of {describe(schedule)} multiply the base rate of {base:.3g}, and are never more than"
                f" {high:.3g}. If they are the rates themselves, pass `lr=1`.",
            )
    for part in getattr(schedule, "_parts", ()):
        check_curve(warn, part, None)  # a phase may well be low or flat


def _check_function(warn: WarnOnce, schedule: Function, base: float | None) -> None:
    values, name = schedule.values(8), first_parameter_name(schedule.function)
    low, high = min(values), max(values)
    is_tiny = base is not None and high < _TOO_SMALL
    hardly_moves = _changes_beyond_one(schedule.function, high) if high == low else high - low < _TOO_SMALL * high
    is_suspect = base is not None and hardly_moves and not _PROGRESS_PARAMETER.fullmatch(name)
    if _COUNT_PARAMETER.fullmatch(name) or (is_tiny and values[-1] > values[0]) or is_suspect:
        warn(
            "function",
            f"The function `{describe(schedule.function)}` gets the run's progress, from 0 to 1, and not a count of"
            f" steps or epochs. Its values lie between {low:.3g} and {high:.3g}. Write it for the progress, as in"
            " `lambda p: 1 - p`, or pass `lr_scheduler=lambda optimizer: LambdaLR(optimizer, function)`.",
        )
    elif is_tiny and base != 1:
        warn(
            "function",
            f"The function `{describe(schedule.function)}` gets the run's progress and returns a multiple of the base"
            f" rate, but never more than {high:.3g}. If it returns the rate itself, pass `lr=1`.",
        )


def _changes_beyond_one(function: Callable[[float], float], value: float) -> bool:
    """Return whether a function that is flat from 0 to 1 has another value at a count of steps."""
    with suppress(Exception):  # a function of the progress may well fail here
        return bool(function(10_000) != value)
    return False


def check_optimizer(warn: WarnOnce, controller: LRController, real: Optimizer, another_has_decay: bool = False) -> None:
    """Warn of an optimizer on which the schedule has no effect. The controller may hold a dummy in place of `real`."""
    if controller.settings.weight_decay is not None and not (any(original_weight_decays(real)) or another_has_decay):
        warn("decay", "No group has a weight decay for `weight_decay=` to multiply. Set one on the optimizer.")
    in_schedulers = [
        lr for owner, name in lr_attributes(controller.schedulers) for lr in as_tuple(getattr(owner, name))
    ]
    if not any(
        isinstance(lr, Real) and lr for lr in (*base_lrs(controller.optimizer), *map(to_builtin, in_schedulers))
    ):
        warn(
            "zero",
            "The optimizer's rate is 0, and the schedule multiplies it, so nothing will be learnt."
            " Build the optimizer with the peak rate, or pass `lr=`.",
        )
    if isinstance(real_optimizer(real), Rprop) and (controller.moves_with_ticks or controller.needs_metric):
        warn(
            "rprop",
            "Rprop reads the rate at its first update only, so the schedule has no effect after it, and a warmup"
            " leaves its steps tiny. Train Rprop without a schedule, or use another optimizer.",
        )


def check_shares(warn: WarnOnce, controller: LRController, real: Optimizer) -> None:
    """Warn of each multiplier that seems to have been written as an absolute value."""
    base, decay = controller.base_lr / controller.settings.optimizer_share, max(original_weight_decays(real))
    for name, share in controller.settings.plain_shares:
        if 0 < share < min(base, _SMALLEST_USUAL_SHARE) and base != 1:
            warn(
                name,
                f"`{name}={share:g}` is a share of the peak rate, and so stands for a rate of {share * base:.3g}. For a"
                f" rate of {share:g}, write `{name}_lr={share:g}`. To keep the share, write"
                f" `{name}='{100 * share:g}%'`.",
            )
    if decay not in (0, 1) and (curve := controller.plan.timelines.get("weight decay")) is not None:
        first, (low, high) = curve.schedule.value(0, curve.span), curve.bounds()
        if 0 < high < _LOWEST_USUAL_MULTIPLIER or math.isclose(first, decay):
            warn(
                "decay",
                f"`weight_decay=` multiplies the optimizer's decay of {decay:g}, which gives {low * decay:.3g} to"
                f" {high * decay:.3g}. For the absolute values {low:g} to {high:g}, use"
                " `ValueScheduleCallback('optimizer.weight_decay', curve)`.",
            )


def check_absolute_lrs(warn: WarnOnce, controller: LRController) -> None:
    settings = controller.settings
    peak = controller.peak_lr / settings.optimizer_share
    for name, lr in {"end_lr": settings.end_lr, "warmup_start_lr": settings.warmup_start_lr}.items():
        if lr is not None and lr > peak * (1 + 1e-6) and peak:
            warn(
                name,
                f"`{name}={lr:g}` is above the peak rate, so the schedule uses the peak, {peak:.3g}, in its place.",
            )


def check_frequency(warn: WarnOnce, controller: LRController, run_length: int | None) -> None:
    timing = controller.settings.timing
    if controller.moves_with_ticks and run_length is not None and timing.frequency > run_length:
        warn(
            "zero",
            f"`frequency={timing.frequency}` is more than the run's {timing.clock.format(run_length)},"
            " so the schedule will never move from its first value. Lower `frequency`.",
        )


def check_scheduler_arguments(warn: WarnOnce, controller: LRController) -> None:
    lr, external = controller.settings.lr, controller.external
    if lr is not None and external and external.own_peak is not None:
        warn(
            "lr",
            f"`lr={lr:g}` does not set the peak, because the scheduler has a `max_lr` of its own,"
            f" {external.own_peak:g}. Leave one of the two out.",
        )
    if (argument := _argument_in_epochs(controller.plan, controller.schedulers)) is not None:
        warn(
            "interval",
            f"The scheduler's {argument} seems to count epochs, but `LRScheduleCallback` steps it many times in an"
            " epoch. Pass `interval='epoch'`, or give the length in steps.",
        )


def _argument_in_epochs(plan: Plan, schedulers: Sequence[Any]) -> str | None:
    """Return an argument that only makes sense in epochs, if the schedule is stepped much more often."""
    timing, epochs, steps = plan.settings.timing, plan.run.max_epochs, plan.settings.timing.clock.length(plan.run)
    if not epochs or not steps or timing.total or steps < _MANY_STEPS_PER_EPOCH * epochs * timing.frequency:
        return None
    curve = plan.settings.schedule  # an int is a duration without a unit
    if isinstance(curve, Milestones) and curve.at and all(isinstance(at, int) and at <= epochs for at in curve.at):
        return f"last milestone, {max(curve.at)},"
    if isinstance(curve, StepDecay) and _decays_by_epoch(curve.factor, curve.every, steps, epochs):
        return f"`every={curve.every}`"
    for values in map(vars, flatten_schedulers(schedulers)):
        if name := next((name for name in LENGTH_ARGUMENTS if values.get(name) == epochs), None):
            return f"`{name}={epochs}`"
        if isinstance(drops := values.get("milestones"), Counter) and drops and max(drops) <= epochs:
            return f"last milestone, {max(drops)},"
        gamma, every = values.get("gamma", 1), values.get("step_size", 1)
        if drops is None and _decays_by_epoch(gamma, every, steps, epochs):
            return f"`step_size={every}`" if "step_size" in values else f"`gamma={gamma:g}`"
    return None


def _decays_by_epoch(factor: Any, every: Any, steps: int, epochs: int) -> bool:
    """Return whether a step decay reaches 0 by mid-run if `every` counts steps, but not if it counts epochs."""
    if not (isinstance(factor, float) and isinstance(every, int) and 0 < factor < 1 and 0 < every <= epochs):
        return False
    return factor ** (steps // 2 // every) < _NEGLIGIBLE_SHARE <= factor ** (epochs // every)


def check_configured_lr(
    trainer: Trainer, warn: WarnOnce, settings: Settings, optimizer: Optimizer, lr: float, saved: Mapping[str, Any]
) -> None:
    """On a resume, warn if the module now builds the optimizer at another rate `lr`, which the checkpoint overrides."""
    original, base = max(original_base_lrs(optimizer)), max(base_lrs(optimizer))
    # Version 1 of the state has no groups, and so does not say what the module had asked for.
    if not (saved["groups"] and original and base) or settings.lr or saved["lr"]:
        return
    earlier = saved.get("configured_lr") or (lr if settings.replace_scheduler else original)
    # A module that is rebuilt after `apply` has the suggestion, and the guard may have lowered the base since.
    applied = [peak * base / max(peak_lrs(optimizer)) for peak in applied_lrs(trainer)]
    if not any(math.isclose(lr, earlier * each / original, rel_tol=1e-6) for each in (original, base, *applied)):
        warn(
            "base",
            f"The optimizer is now built with a rate of {lr:.3g}, but the checkpoint's base rate of {base:.3g} wins"
            f" on a resume. To go on at the new rate, pass `lr={lr:.3g}` to `LRScheduleCallback`.",
        )


def require_same_plan(
    trainer: Trainer, plan: Plan, data: Mapping[str, Any], base: float = 0.0, watches_metric: bool = False
) -> None:
    """Raise on every rank unless all have the same plan, and the same extra `data`."""
    if trainer.world_size == 1:
        return
    # A float32 holds 24 bits exactly.
    checksum = zlib.crc32(json.dumps({**plan.data, **data}, sort_keys=True).encode()) % 2**24
    numbers = [plan.expected.batches_per_epoch or 0, base, checksum]
    for timeline in plan.timelines.values():
        numbers += [timeline.total or 0 if timeline.has_end else 0, timeline.warmup.ticks]
        numbers += timeline.bounds() if timeline.has_end else [0, 0]
    lengths, bases, *others = all_gather_floats(trainer, numbers)
    is_planned_alike = all(len(set(values)) == 1 for values in others)
    by_epoch = any(timeline.uses_epochs for timeline in plan.timelines.values())
    by_epoch = by_epoch or (watches_metric and trainer.check_val_every_n_epoch is not None)
    if len(set(lengths)) > 1 and (by_epoch or not is_planned_alike):
        raise ValueError(
            f"The ranks' loaders have {', '.join(f'{length:.0f}' for length in lengths)} batches, so a schedule that"
            " depends on epochs would give them different rates. Give them equal lengths, for example with"
            " `limit_train_batches`, or set `max_steps` and count the schedule in steps alone."
        )
    if len(set(bases)) > 1 or not is_planned_alike:
        rates = f" or groups, with the largest base rates {_format_list(bases)}" if any(bases) else ""
        raise ValueError(
            f"The ranks have planned different schedules{rates}."
            " Build the optimizer and the callback with the same arguments on every rank."
        )


def ranks_may_drift(plan: Plan) -> bool:
    """Return whether the ranks can count differently. Without `max_steps`, uneven epochs stop Lightning itself."""
    timelines = plan.timelines.values()
    by_epoch = plan.run.max_steps is not None and any(timeline.uses_epochs for timeline in timelines)
    return by_epoch or any(timeline.timing.clock is MANUAL for timeline in timelines)


def require_same_position(trainer: Trainer, plan: Plan, value: float, group: Any) -> None:
    """Raise on every rank unless all are about to use the same values."""
    positions = [tick for line in plan.timelines.values() for tick in (line.position, line.warmup_position)]
    rates, *others = all_gather_floats(trainer, [value, *positions], group)
    if any(len(set(values)) > 1 for values in (rates, *others)):
        raise RuntimeError(
            f"The ranks have come to different places in the schedule, with the values {_format_list(rates)}, and their"
            " replicas would drift apart. Call `step()` on every rank alike, and give their epochs equal lengths."
        )


def _format_list(rates: list[float]) -> str:
    return ", ".join(f"{rate:.3g}" for rate in rates)
