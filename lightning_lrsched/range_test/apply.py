"""Make the suggestion the peak of whatever schedule runs, and keep it in force."""

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from lightning_lrsched._lightning.callback import unscheduled_groups
from lightning_lrsched._lightning.imports import Trainer, rank_zero_warn
from lightning_lrsched._lightning.schedulers import LRForecast, find_schedulers, forecast_lrs, needs_lr_scales
from lightning_lrsched._lightning.trainer import get_optimizers
from lightning_lrsched._optim.base_lr import apply_lr_scales, base_lrs, pop_override, rescale_lrs
from lightning_lrsched._optim.carryover import BaseLRChange, remember_filled_tensors, remember_originals
from lightning_lrsched._optim.groups import LR, group_indices, real_optimizer, select_groups
from lightning_lrsched._optim.schedulers import OwnScheduler
from lightning_lrsched._optim.selector import require_lr
from lightning_lrsched.range_test.hyperparameters import ModuleLRs, scaled_module_lrs, set_module_lrs

_SHAPE_TOLERANCE = 0.01  # rounding may move the step at which a forecast stops


class Applied(NamedTuple):
    """Holds the factor on the module's own rate, the values that were written to the module, and each new peak."""

    factor: float
    module_lrs: ModuleLRs
    peaks: list[float]


def apply_suggestion(trainer: Trainer, tested: Sequence[Optimizer], lr: float, names: Sequence[str]) -> Applied:
    """Rescale the groups, their schedulers, and the module's attributes and hyperparameters with these `names`."""
    forecasts = [forecast_lrs(trainer, optimizer) for optimizer in tested]
    old_peaks = [max(forecast.peaks) for forecast in forecasts]
    if not all(old_peaks):
        raise ValueError("`apply=True` rescales the optimizer's rates, and they are all 0. Give it any rate above 0.")
    results = []
    for index, (optimizer, old_peak) in enumerate(zip(tested, old_peaks, strict=True)):
        # A scheduler may read the module's rate, which the first optimizer has changed.
        before = forecast_lrs(trainer, optimizer) if index else forecasts[0]
        results.append(
            _apply_to_optimizer(trainer, optimizer, before, lr * (old_peak / max(old_peaks)), () if index else names)
        )
    return results[0]._replace(peaks=[peak for each in results for peak in each.peaks])


def _apply_to_optimizer(
    trainer: Trainer, optimizer: Optimizer, before: LRForecast, lr: float, names: Sequence[str]
) -> Applied:
    schedulers, old = find_schedulers(trainer, optimizer), max(before.peaks)
    rescale_lrs(optimizer, schedulers, old, lr)
    if needs_lr_scales(trainer, optimizer):
        apply_lr_scales(optimizer)
    factor = lr / old * pop_override(optimizer)
    module_lrs = scaled_module_lrs(trainer.lightning_module, names, factor) if names else {}
    after = forecast_lrs(trainer, optimizer)
    set_module_lrs(trainer.lightning_module, module_lrs)
    if any(module_lrs.values()) and forecast_lrs(trainer, optimizer).peaks != after.peaks:
        # The scheduler reads the module's rate, which now carries the factor. Only the present rates still need it.
        present = LR.read(optimizer)
        rescale_lrs(optimizer, schedulers, lr, old)
        LR.write(optimizer, present)
        after = forecast_lrs(trainer, optimizer)
    is_scaled = math.isclose(after.area, before.area * lr / old, rel_tol=_SHAPE_TOLERANCE)
    has_end_lr = any(isinstance(each, OwnScheduler) for each in schedulers)  # an end rate is rightly not rescaled
    has_peak = math.isclose(max(after.peaks), lr, rel_tol=1e-3)
    if not ((is_scaled or has_end_lr) and has_peak):
        effect = "change its shape" if has_peak else f"peak at {max(after.peaks):.3g}, not {lr:.3g}"
        rank_zero_warn(
            f"The scheduler keeps rates of its own that `apply=True` cannot rescale: it will {effect}."
            " Build it with the suggested rate, or use one of `LRScheduleCallback`'s curves."
        )
    return Applied(factor, module_lrs, after.peaks)


class AppliedLR:
    """Keeps a suggestion in force on the groups of one optimizer that no `LRScheduleCallback` schedules.

    It carries the suggestion over to an optimizer that is built again, and warns when other code overwrites it.

    Attributes:
        change: The base rate as built and as applied. `change.current` is 0 until a suggestion has been applied.
    """

    def __init__(self, change: BaseLRChange) -> None:
        self.change = change
        self._optimizer: Callable[[], Optimizer | None] = lambda: None  # a weak reference
        self._optimizer_type: type | None = None
        self._groups: list[int] | None = None  # None stands for all groups
        self._expected: list[float] | None = None
        self._highest_other_lr: float | None = None
        self._has_trained_at_applied_lr = False

    def is_for(self, optimizer: Optimizer) -> bool:
        return self._optimizer() is optimizer

    def attach(self, trainer: Trainer, unscheduled: Optimizer, is_restored: bool = False) -> None:
        """Follow the optimizer of a fit that starts, its replacement, or a `GroupSubset` of either."""
        optimizer, schedulers = real_optimizer(unscheduled), find_schedulers(trainer, unscheduled)
        self._groups = None if unscheduled is optimizer else group_indices(unscheduled)
        is_known, is_same_type = self.is_for(optimizer), self._optimizer_type in (None, type(optimizer))
        self._optimizer, self._optimizer_type = weakref.ref(optimizer), type(optimizer)
        if not self.change.current:
            if not (is_restored or (is_known and schedulers)):  # in those cases the rate is no longer as built
                self.change.built_at = max(base_lrs(unscheduled))
            return
        # Apply again only to an optimizer that is back at the rate it was built with. On an optimizer that is not new,
        # a scheduler or the user may have set that rate on purpose. But `setup` has reset a rate that is a tensor.
        has_tensors = any(isinstance(group["lr"], Tensor) for group in unscheduled.param_groups)
        may_be_as_built = not (is_known or is_restored) or (not schedulers and (is_restored or has_tensors))
        if may_be_as_built and is_same_type and self.change.is_missing_from(unscheduled):
            self.before_change(trainer, optimizer)
            if self._groups is None and needs_lr_scales(trainer, optimizer):
                apply_lr_scales(optimizer)
            self.change.apply_to(unscheduled, schedulers)
        self._expect_present_lrs(trainer, unscheduled)
        self._has_trained_at_applied_lr = is_restored

    def before_change(self, trainer: Trainer, optimizer: Optimizer) -> None:
        """Record the original rates, so that a later fit can start from them."""
        if not find_schedulers(trainer, unscheduled := select_groups(optimizer, self._groups)):
            remember_originals(unscheduled)

    def after_change(self, trainer: Trainer, optimizer: Optimizer) -> None:
        """Take the optimizer's base rate as the applied rate."""
        self.change.current = max(base_lrs(unscheduled := select_groups(optimizer, self._groups)))
        self._optimizer = weakref.ref(optimizer)
        self._expect_present_lrs(trainer, unscheduled)

    def _expect_present_lrs(self, trainer: Trainer, unscheduled: Optimizer) -> None:
        self._highest_other_lr, self._has_trained_at_applied_lr = None, False
        self._expected = None if find_schedulers(trainer, unscheduled) else LR.read(unscheduled)
        LR.write(unscheduled, self._expected or ())  # so that a tensor need not be read to know that it is unchanged

    def before_update(self, trainer: Trainer, optimizer: Optimizer, module_has_lr: bool) -> None:
        """Warn once if the rate is no longer the applied one, and nothing accounts for that.

        If the module's own `lr` holds the suggestion, the module may well compute other rates from it. Then only the
        highest rate of the whole run can tell.
        """
        if self._expected is None or not self.is_for(optimizer):
            return
        unscheduled = select_groups(optimizer, self._groups)
        if (found := LR.find_difference(unscheduled, self._expected)) is None:
            self._has_trained_at_applied_lr = True
        elif find_schedulers(trainer, unscheduled):
            self._expected = None
        elif module_has_lr:
            self._highest_other_lr = max(self._highest_other_lr or 0.0, *LR.read(unscheduled))
        else:
            self._expected = None
            _warn_about_overwrite(f"the rate of {found.group} to {found.theirs:.6g}", found.ours)

    def on_train_end(self) -> None:
        """Warn if the module's own rates have peaked where they would have without the suggestion."""
        highest, self._highest_other_lr = self._highest_other_lr, None
        if (
            highest is not None
            and not self._has_trained_at_applied_lr
            and math.isclose(highest, self.change.built_at, rel_tol=1e-6)
        ):
            _warn_about_overwrite(f"the rate back to {highest:.6g}", self.change.current)

    def close(self) -> None:
        if (optimizer := self._optimizer()) is not None:
            remember_filled_tensors(select_groups(optimizer, self._groups))


def find_unscheduled_groups(trainer: Trainer, indices: Iterable[int]) -> dict[int, Optimizer]:
    """Return the groups that no `LRScheduleCallback` schedules, for each of these optimizers that has any."""
    found, optimizers = {}, get_optimizers(trainer)
    for index in indices:
        if groups := unscheduled_groups(trainer, index):
            are_all = len(groups) == len(optimizers[index].param_groups)
            found[index] = select_groups(require_lr(optimizers[index]), None if are_all else groups)
    return found


def _warn_about_overwrite(what: str, applied_lr: float) -> None:
    rank_zero_warn(
        f"Something else has set {what}, where `apply=True` had {applied_lr:.6g}. If it computes the rate from a value"
        " of its own, the suggestion is lost: keep that value in the module's `lr` or `learning_rate`, or use"
        " `LRScheduleCallback`."
    )
