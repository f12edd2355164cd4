"""Refuse a run whose ranks would not all have the same values at every update."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

from lightning_lrsched._lightning.distributed import all_gather_floats
from lightning_lrsched._lightning.imports import Trainer
from lightning_lrsched.lr_schedule.plan import Plan
from lightning_lrsched.schedules.clocks import MANUAL


def require_same_plan(
    trainer: Trainer, plan: Plan, data: Mapping[str, Any], base: float = 0.0, watches_metric: bool = False
) -> None:
    """Raise on every rank unless all have the same plan, and the same `data` beside it."""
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
        rates = f" or groups, with the largest base rates {_listed(bases)}" if any(bases) else ""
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
            f"The ranks have come to different places in the schedule, with the values {_listed(rates)}, and their"
            " replicas would drift apart. Call `step()` on every rank alike, and give their epochs equal lengths."
        )


def _listed(rates: list[float]) -> str:
    return ", ".join(f"{rate:.3g}" for rate in rates)
