"""Warnings of a schedule that cannot have its effect, under a Trainer or without one."""

from collections.abc import Iterator

from torch.optim import Rprop

from lightning_lrsched._core.driver import Driver
from lightning_lrsched._core.rates import Rates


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


def of_the_frequency(driver: Driver, length: int | None) -> Iterator[tuple[str, str]]:
    """The same for a run of `length` ticks."""
    rate = driver.plan.rate
    if driver.moves and length is not None and rate.timing.frequency > length:
        yield (
            "zero",
            f"`frequency={rate.timing.frequency}` is more than the run's {rate.timing.clock.in_words(length)},"
            " so the schedule will never move from its first value. Lower `frequency`.",
        )
