"""All ranks have the same rate at every update, or the run is refused."""

import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from lightning_lrsched._core.driver import Driver
from lightning_lrsched._core.plan import Plan
from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched._lightning.ranks import Signature, gather
from lightning_lrsched.schedules.clocks import MANUAL


def require_one_driver(trainer: Trainer, driver: Driver, watches_a_metric: bool) -> None:
    """Raise on every rank unless all have planned the same rates."""
    data = {"curve": driver.as_data()["curve"], "bases": driver.rates.own_bases()}
    require_one_plan(trainer, driver.plan, data, driver.rates.largest_base, watches_a_metric)


def require_one_plan(
    trainer: Trainer, plan: Plan, data: Mapping[str, Any], base: float = 0.0, watches_a_metric: bool = False
) -> None:
    """Raise on every rank unless all have the same plan, and the same `data` beside it."""
    # In the 24 bits that a float32 holds.
    checksum = zlib.crc32(json.dumps({**plan.data, **data}, sort_keys=True).encode()) % 2**24
    numbers = [plan.expected.batches_per_epoch or 0, base, checksum]
    for timeline in plan.timelines.values():
        numbers += [timeline.total or 0 if timeline.has_end else 0, timeline.warmup.ticks]
        numbers += timeline.bounds() if timeline.has_end else [0, 0]
    lengths, bases, *others = gather(trainer, numbers)
    is_planned_alike = all(len(set(values)) == 1 for values in others)
    by_epoch = any(timeline.uses_epochs for timeline in plan.timelines.values())
    by_epoch = by_epoch or (watches_a_metric and trainer.check_val_every_n_epoch is not None)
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


def may_drift_apart(plan: Plan) -> bool:
    """Whether a clock is in each rank's own hands. Without `max_steps`, uneven epochs stop Lightning itself."""
    timelines = plan.timelines.values()
    by_epoch = plan.run.max_steps is not None and any(timeline.uses_epochs for timeline in timelines)
    return by_epoch or any(timeline.timing.clock is MANUAL for timeline in timelines)


def require_one_position(trainer: Trainer, plan: Plan, value: float, group: Any) -> None:
    """Raise on every rank unless all are about to use the same values."""
    positions = [tick for line in plan.timelines.values() for tick in (line.position, line.risen)]
    rates, *others = gather(trainer, [value, *positions], group)
    if any(len(set(values)) > 1 for values in (rates, *others)):
        raise RuntimeError(
            f"The ranks have come to different places in the schedule, with the values {_listed(rates)}, and their"
            " replicas would drift apart. Call `step()` on every rank alike, and give their epochs equal lengths."
        )


class SignedCall(NamedTuple):
    """A call of `cool_down`, at a count of updates."""

    signature: Signature
    global_step: int


def sign_for_a_cooldown(trainer: Trainer, duration: object) -> SignedCall | None:
    """None where there are no other ranks."""
    if trainer.world_size == 1:
        return None
    return SignedCall(Signature(f"cool_down/{trainer.global_step}/{duration}"), trainer.global_step)


def has_checked(trainer: Trainer, call: SignedCall) -> bool:
    """Once the other ranks must have passed that place, raise unless they have all made the call."""
    if trainer.global_step <= call.global_step + len(trainer.optimizers):
        return False
    if not call.signature.is_from_all():
        raise RuntimeError(
            "`cool_down` was not called on every rank alike, so their replicas would drift apart. Call it on all"
            " ranks, and log a metric that decides it with `sync_dist=True`."
        )
    return True


def _listed(rates: list[float]) -> str:
    return ", ".join(f"{rate:.3g}" for rate in rates)
