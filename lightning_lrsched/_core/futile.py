"""Warnings of a schedule that cannot have its effect, under a Trainer or without one."""

import math
from collections.abc import Iterator

from torch.optim import Rprop

from lightning_lrsched._core.driver import Driver
from lightning_lrsched._core.rates import Rates

_SMALLEST_USUAL_SHARE = 1e-3
_LOWEST_USUAL_MULTIPLIER = 0.5


def of_the_optimizer(driver: Driver, real: Rates) -> Iterator[tuple[str, str]]:
    """(cause, text) for an optimizer on which the schedule has no hold. The driver may move a stand-in for `real`."""
    if driver.settings.weight_decay is not None and not any(real.base_decays()):
        yield "decay", "No group has a weight decay for `weight_decay=` to multiply. Set one on the optimizer."
    if not any(driver.rates.bases()) and not (driver.wrapped and driver.wrapped.has_rates_of_its_own):
        yield (
            "zero",
            "The optimizer's rate is 0, and the schedule multiplies it, so nothing will be learnt."
            " Build the optimizer with the peak rate, or pass `lr=`.",
        )
    if isinstance(real.whole, Rprop) and (driver.moves or driver.needs_metric):
        yield (
            "deaf",
            "Rprop reads the rate at its first update only, so the schedule has no effect after it, and a warmup"
            " leaves its steps tiny. Train Rprop without a schedule, or use another optimizer.",
        )


def of_shares_that_look_like_values(driver: Driver, real: Rates) -> Iterator[tuple[str, str]]:
    """Yield (cause, text) for each multiplier that seems to have been written as an absolute value."""
    base, decay = driver.rates.largest_base / driver.settings.optimizer_share, max(real.base_decays(), default=0.0)
    for name, share in driver.settings.bare_shares:
        if 0 < share < min(base, _SMALLEST_USUAL_SHARE) and base != 1:
            yield (
                name,
                f"`{name}={share:g}` is a share of the peak rate, and so stands for a rate of {share * base:.3g}. For a"
                f" rate of {share:g}, write `{name}_lr={share:g}`. To keep the share, write"
                f" `{name}='{100 * share:g}%'`.",
            )
    if decay and (curve := driver.plan.timelines.get("weight decay")) is not None:
        first, (low, high) = curve.schedule.value(0, curve.span), curve.bounds()
        if decay != 1 and (0 < high < _LOWEST_USUAL_MULTIPLIER or math.isclose(first, decay)):
            yield (
                "decay",
                f"`weight_decay=` multiplies the optimizer's decay of {decay:g}, which gives {low * decay:.3g} to"
                f" {high * decay:.3g}. For the absolute values {low:g} to {high:g}, use"
                " `ValueScheduleCallback('optimizer.weight_decay', curve)`.",
            )


def of_absolute_rates(driver: Driver) -> Iterator[tuple[str, str]]:
    """Yield (cause, text) for `end_lr` or `warmup_start_lr` above the peak rate."""
    settings = driver.settings
    peak = driver.rate.peak / settings.optimizer_share
    for name, rate in {"end_lr": settings.end_lr, "warmup_start_lr": settings.warmup_start_lr}.items():
        if rate is not None and rate > peak * (1 + 1e-6) and peak:
            yield (
                name,
                f"`{name}={rate:g}` is above the peak rate, so the schedule uses the peak, {peak:.3g}, in its place.",
            )


def of_the_frequency(driver: Driver, length: int | None) -> Iterator[tuple[str, str]]:
    """The same for a run of `length` ticks."""
    rate = driver.plan.rate
    if driver.moves and length is not None and rate.timing.frequency > length:
        yield (
            "zero",
            f"`frequency={rate.timing.frequency}` is more than the run's {rate.timing.clock.in_words(length)},"
            " so the schedule will never move from its first value. Lower `frequency`.",
        )
