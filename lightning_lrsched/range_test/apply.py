"""Making the suggestion the peak of whatever schedule runs."""

import math
import re
from collections.abc import MutableMapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

from lightning_lrsched._core.rates import RATE, Rates
from lightning_lrsched._lightning.flavour import LightningModule, Trainer, rank_zero_warn
from lightning_lrsched._lightning.trainer import initial_hparams, schedulers_of
from lightning_lrsched.range_test.peaks import Outlook, look_ahead, may_lack_scales

RATE_NAMES = ("lr", "learning_rate")
_SAME_SHAPE = 0.01  # rounding may move the step at which a look ahead stops


class Applied(NamedTuple):
    """The factor on the module's own rate, the values that it was given, and each group's new peak."""

    factor: float
    module_rates: dict[str, dict[str, float]]
    peaks: list[float]


def apply_suggestion(trainer: Trainer, tested: Sequence[Rates], suggestion: float, scales_module: bool) -> Applied:
    """Rescale the groups, their schedulers and, if asked, the module's own `lr` or `learning_rate`."""
    outlooks = [look_ahead(trainer, rates) for rates in tested]
    tops = [max(outlook.peaks) for outlook in outlooks]
    if not all(tops):
        raise ValueError("`apply=True` rescales the optimizer's rates, and they are all 0. Give it any rate above 0.")
    done = []
    for index, (rates, top) in enumerate(zip(tested, tops, strict=True)):
        # Looked at again after the first, because a scheduler may read the module's rate.
        before = look_ahead(trainer, rates) if index else outlooks[0]
        done.append(_apply(trainer, rates, before, suggestion * (top / max(tops)), scales_module and not index))
    return done[0]._replace(peaks=[peak for each in done for peak in each.peaks])


def _apply(trainer: Trainer, rates: Rates, before: Outlook, suggestion: float, scales_module: bool) -> Applied:
    schedulers, peak = [scheduler for scheduler, _ in schedulers_of(trainer, rates.optimizer)], max(before.peaks)
    rates.rescale(schedulers, peak, suggestion)
    if may_lack_scales(trainer, rates):
        rates.put_scales_into_rates()
    factor = suggestion / peak * rates.pop_override()
    module_rates = _scaled_module_rates(trainer.lightning_module, factor) if scales_module else {}
    after = look_ahead(trainer, rates)
    set_module_rates(trainer.lightning_module, module_rates)
    if any(module_rates.values()) and look_ahead(trainer, rates).peaks != after.peaks:
        # The scheduler reads the module's rate, which now carries the factor. Only the present rates still need it.
        present = rates.read(RATE)
        rates.rescale(schedulers, suggestion, peak)
        rates.write(RATE, present)
        after = look_ahead(trainer, rates)
    keeps_its_shape = math.isclose(after.area, before.area * suggestion / peak, rel_tol=_SAME_SHAPE)
    has_its_peak = math.isclose(max(after.peaks), suggestion, rel_tol=1e-3)
    if not (keeps_its_shape and has_its_peak):
        effect = "change its shape" if has_its_peak else f"peak at {max(after.peaks):.3g}, not {suggestion:.3g}"
        rank_zero_warn(
            f"The scheduler keeps rates of its own that `apply=True` cannot rescale: it will {effect}."
            " Build it with the suggested rate, or use one of `LRScheduleCallback`'s curves."
        )
    return Applied(factor, module_rates, after.peaks)


def _holders(module: LightningModule) -> dict[str, MutableMapping[str, Any]]:
    return {"attribute": vars(module), "hparam": module.hparams, "initial_hparam": initial_hparams(module)}


def _scaled_module_rates(module: LightningModule, factor: float) -> dict[str, dict[str, float]]:
    """The new values of the module's `lr` or `learning_rate`, by where they are kept."""
    return {
        place: {name: tidy(float(holder[name]) * factor) for name in RATE_NAMES if _is_a_rate(holder.get(name))}
        for place, holder in _holders(module).items()
    }


def _is_a_rate(value: Any) -> bool:
    """PyYAML reads `1e-3` as text. A placeholder such as -1 is no rate."""
    is_number = isinstance(value, Real) or (isinstance(value, str) and re.fullmatch(r"\d*\.?\d+([eE]-?\d+)?", value))
    return bool(is_number) and 0 <= float(value) < math.inf


def set_module_rates(module: LightningModule, rates: dict[str, dict[str, float]]) -> None:
    """Write what was applied, so that a module rebuilt from its hparams has the applied rates."""
    for place, holder in _holders(module).items():
        holder.update({name: value for name, value in rates.get(place, {}).items() if name in holder})


def has_other_rates(module: LightningModule, rates: dict[str, dict[str, float]]) -> bool:
    """Whether the user has changed one of the values that were applied."""
    holders = _holders(module)
    return any(holders[place].get(name, rate) != rate for place in rates for name, rate in rates[place].items())


def tidy(rate: float) -> float:
    """Without the rounding error of a division and a multiplication."""
    return float(f"{rate:.14g}")
