"""Making the suggestion the peak of whatever schedule runs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from lightning_lrsched._core.rates import RATE, Rates
from lightning_lrsched._core.rates.schedulers import is_from_make_scheduler
from lightning_lrsched._lightning.flavour import Trainer, rank_zero_warn
from lightning_lrsched._lightning.look_ahead import Outlook
from lightning_lrsched._lightning.trainer import schedulers_of
from lightning_lrsched.range_test.hyperparameters import ModuleRates, scaled, set_module_rates
from lightning_lrsched.range_test.peaks import look_ahead, may_lack_scales

_SAME_SHAPE = 0.01  # rounding may move the step at which a look ahead stops


class Applied(NamedTuple):
    """The factor on the module's own rate, the values that it was given, and each group's new peak."""

    factor: float
    module_rates: ModuleRates
    peaks: list[float]


def apply_suggestion(trainer: Trainer, tested: Sequence[Rates], suggestion: float, names: Sequence[str]) -> Applied:
    """Rescale the groups, their schedulers and the module's attributes and hyperparameters with these `names`."""
    outlooks = [look_ahead(trainer, rates) for rates in tested]
    tops = [max(outlook.peaks) for outlook in outlooks]
    if not all(tops):
        raise ValueError("`apply=True` rescales the optimizer's rates, and they are all 0. Give it any rate above 0.")
    done = []
    for index, (rates, top) in enumerate(zip(tested, tops, strict=True)):
        # Looked at again after the first, because a scheduler may read the module's rate.
        before = look_ahead(trainer, rates) if index else outlooks[0]
        done.append(_apply(trainer, rates, before, suggestion * (top / max(tops)), () if index else names))
    return done[0]._replace(peaks=[peak for each in done for peak in each.peaks])


def _apply(trainer: Trainer, rates: Rates, before: Outlook, suggestion: float, names: Sequence[str]) -> Applied:
    schedulers, peak = [scheduler for scheduler, _ in schedulers_of(trainer, rates.optimizer)], max(before.peaks)
    rates.rescale(schedulers, peak, suggestion)
    if may_lack_scales(trainer, rates):
        rates.put_scales_into_rates()
    factor = suggestion / peak * rates.pop_override()
    module_rates = scaled(trainer.lightning_module, names, factor) if names else {}
    after = look_ahead(trainer, rates)
    set_module_rates(trainer.lightning_module, module_rates)
    if any(module_rates.values()) and look_ahead(trainer, rates).peaks != after.peaks:
        # The scheduler reads the module's rate, which now carries the factor. Only the present rates still need it.
        present = rates.read(RATE)
        rates.rescale(schedulers, suggestion, peak)
        rates.write(RATE, present)
        after = look_ahead(trainer, rates)
    is_scaled = math.isclose(after.area, before.area * suggestion / peak, rel_tol=_SAME_SHAPE)
    keeps_its_shape = is_scaled or any(map(is_from_make_scheduler, schedulers))  # its `end_lr` is not rescaled
    has_its_peak = math.isclose(max(after.peaks), suggestion, rel_tol=1e-3)
    if not (keeps_its_shape and has_its_peak):
        effect = "change its shape" if has_its_peak else f"peak at {max(after.peaks):.3g}, not {suggestion:.3g}"
        rank_zero_warn(
            f"The scheduler keeps rates of its own that `apply=True` cannot rescale: it will {effect}."
            " Build it with the suggested rate, or use one of `LRScheduleCallback`'s curves."
        )
    return Applied(factor, module_rates, after.peaks)
