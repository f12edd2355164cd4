"""Taking an optimizer's groups over from a scheduler that `replace_scheduler=True` has set aside."""

from collections.abc import Callable, Sequence
from typing import Any

from lightning_lrsched._core.rates.keys import MOMENTUM, RATE
from lightning_lrsched._core.rates.loan import Loan
from lightning_lrsched._core.rates.owner import Rates
from lightning_lrsched._core.rates.schedulers import cycle_momentum


def put_back_momentum(rates: Rates, schedulers: Sequence[Any]) -> None:
    """Give the groups the optimizer's own momentum again, if one of the schedulers cycles it."""
    for group in rates.optimizer.param_groups if cycle_momentum(schedulers) else ():
        if (momentum := group.get(MOMENTUM.given, MOMENTUM.read(rates.defaults))) is not None:
            MOMENTUM.put(group, momentum)


def guess_peaks(rates: Rates) -> list[float]:
    """Return the present rates, raised to the optimizer's default rate if a warmup seems to have lowered them."""
    present = rates.read(RATE)
    peak = max(float(rates.defaults.get("lr") or 0), *present)
    return [peak * rate / max(present) if any(present) else peak for rate in present]


def start_from_peaks(rates: Rates, scheduler: Any, find_peaks: Callable[[], list[float]], is_restored: bool) -> None:
    """Set each group to the scheduler's peak rate, and remove the scheduler's keys from it."""
    groups = rates.optimizer.param_groups
    if rates.is_scheduled and not rates.has_initial_lr:  # an earlier fit has set this very scheduler aside
        return
    has_run = not is_restored and getattr(scheduler, "last_epoch", 0) > 0 and hasattr(scheduler, "get_last_lr")
    # A rate that is not the scheduler's last was set by the user, on an optimizer that the module keeps.
    if not (has_run and rates.differs(map(float, scheduler.get_last_lr()))):
        for group, peak in zip(groups, find_peaks(), strict=False):
            RATE.put(group, peak)
    Loan(rates, 0).clear()
