"""Keeping an applied suggestion in force where no schedule of ours does."""

import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch.optim import Optimizer

from lightning_lrsched._core.rates import RATE, Rates, leftovers
from lightning_lrsched._lightning.engines import optimizers_of
from lightning_lrsched._lightning.flavour import Trainer, rank_zero_warn
from lightning_lrsched._lightning.trainer import schedulers_of, unscheduled_groups
from lightning_lrsched.range_test.peaks import may_lack_scales


class Upkeep:
    """Carries the suggestion over to an optimizer that is built again, and notices when it is overwritten.

    Attributes:
        built_at: The largest base that the tested optimizer was built with.
        applied: Its largest base after the latest suggestion, or None before the first.
    """

    _optimizer: Callable[[], Optimizer | None] | None = None
    _kind: type | None = None
    _chosen: list[int] | None = None  # the groups that it is for, if a schedule moves others
    _expected: list[float] | None = None
    _highest_of_others: float | None = None
    _has_held = False  # whether an update has used the applied rate

    def __init__(self, built_at: float = 0.0, applied: float | None = None) -> None:
        self.built_at, self.applied = built_at, applied

    def __reduce__(self) -> tuple[Any, ...]:
        return Upkeep, (self.built_at, self.applied)

    def knows(self, optimizer: Optimizer) -> bool:
        """Whether it is the one that was seen last."""
        return self._optimizer is not None and self._optimizer() is optimizer

    def meet(self, trainer: Trainer, rates: Rates, is_restored: bool = False) -> None:
        """Take in the optimizer of a fit that starts, or one that has replaced it."""
        self._chosen = None if rates.optimizer is rates.whole else rates.indices
        schedulers = [scheduler for scheduler, _ in schedulers_of(trainer, rates.optimizer)]
        is_known, kind, self._kind = self.knows(rates.whole), self._kind, type(rates.whole)
        if self.applied is None:
            self._optimizer = weakref.ref(rates.whole)
            self.built_at = self.built_at if is_restored or (is_known and schedulers) else max(rates.bases())
            return
        # A scheduler may have brought the rate to that value, or the user. A tensor is reset when a fit starts.
        may_be_as_built = not (is_known or is_restored) or (not schedulers and (is_restored or rates.are_tensors))
        is_as_built = math.isclose(max(rates.bases()), self.built_at, rel_tol=1e-6) and kind in (None, self._kind)
        if may_be_as_built and is_as_built and self.built_at:
            self.before_applying(trainer, rates)
            if self._chosen is None and may_lack_scales(trainer, rates):
                rates.put_scales_into_rates()
            rates.rescale(schedulers, max(rates.bases()), self.applied)
        self._watch(trainer, rates)
        self._has_held = is_restored

    def before_applying(self, trainer: Trainer, rates: Rates) -> None:
        """Keep what the groups were given, for a later fit that starts afresh."""
        rates = Rates(rates.whole).only(self._chosen)
        if not schedulers_of(trainer, rates.optimizer):
            rates.keep_what_was_given()

    def after_applying(self, trainer: Trainer, rates: Rates) -> None:
        """These rates carry the suggestion."""
        rates = Rates(rates.whole).only(self._chosen)
        self.applied = max(rates.bases())
        self._watch(trainer, rates)

    def _watch(self, trainer: Trainer, rates: Rates) -> None:
        self._optimizer, self._highest_of_others, self._has_held = weakref.ref(rates.whole), None, False
        self._expected = None if schedulers_of(trainer, rates.optimizer) else rates.read(RATE)
        rates.write(RATE, self._expected or ())  # so that a tensor need not be read to know that it is unchanged

    def before_update(self, trainer: Trainer, optimizer: Optimizer, module_knows: bool) -> None:
        """Warn once if the rate is no longer the applied one, and nothing accounts for that.

        A module whose own `lr` carries the suggestion may well compute its rates from it, so only their peak can tell.
        """
        if self._expected is None or not self.knows(optimizer):
            return
        rates = Rates(optimizer).only(self._chosen)
        if (found := rates.differs(self._expected)) is None:
            self._has_held = True
        elif schedulers_of(trainer, rates.optimizer):
            self._expected = None
        elif module_knows:
            self._highest_of_others = max(self._highest_of_others or 0.0, *rates.read(RATE))
        else:
            self._expected = None
            _tell_of_a_writer(f"the rate of {found.group} to {found.theirs:.6g}", found.ours)

    def after_training(self) -> None:
        """Warn if the module's own rates have peaked where they would have without the suggestion."""
        highest, self._highest_of_others = self._highest_of_others, None
        if highest is None or self.applied is None or self._has_held:
            return
        if math.isclose(highest, self.built_at, rel_tol=1e-6):
            _tell_of_a_writer(f"the rate back to {highest:.6g}", self.applied)

    def release(self) -> None:
        """The fit is over."""
        if self._optimizer is not None and (optimizer := self._optimizer()) is not None:
            leftovers.release(Rates(optimizer).only(self._chosen))


class Upkeeps:
    """One for each tested optimizer that needs one."""

    def __init__(self) -> None:
        self.by_index: dict[int, Upkeep] = {}
        self._built_at: dict[int, float] = {}  # each one's largest base before a checkpoint is loaded into it

    def at_fit_start(self, trainer: Trainer, tested: Mapping[int, Rates], is_first_fit: bool) -> None:
        """Take in the optimizers as they were built."""
        for index, rates in _unscheduled(trainer, tested).items():
            self._built_at[index] = max(rates.bases())
            if trainer.ckpt_path is None:
                if is_first_fit:
                    leftovers.forget_earlier_fits(rates)
                self.by_index.setdefault(index, Upkeep()).meet(trainer, rates)

    def resume(self, trainer: Trainer, tested: Mapping[int, Rates], applies: bool, has_applied: bool) -> None:
        """Take them in as a checkpoint has filled them."""
        unscheduled = _unscheduled(trainer, tested)
        self.by_index = {index: upkeep for index, upkeep in self.by_index.items() if index in unscheduled}
        for index, rates in unscheduled.items():
            if index not in self.by_index and applies:  # the test is still to come, or the state is of version 1
                self.by_index[index] = Upkeep(
                    self._built_at.get(index, 0.0), max(rates.bases()) if has_applied else None
                )
            if index in self.by_index:
                self.by_index[index].meet(trainer, rates, is_restored=True)

    def meet_new_optimizers(self, trainer: Trainer) -> None:
        """Those that have replaced others in mid-run."""
        for index, upkeep in self.by_index.items():
            if index < len(trainer.optimizers) and not upkeep.knows(optimizers_of(trainer)[index]):
                for rates in _unscheduled(trainer, {index: Rates(optimizers_of(trainer)[index])}).values():
                    upkeep.meet(trainer, rates)

    def follow_a_cut(self, trainer: Trainer) -> None:
        """The guard may have lowered the applied rates."""
        for index, upkeep in self.by_index.items():
            if index < len(trainer.optimizers) and upkeep.applied is not None:
                upkeep.after_applying(trainer, Rates(optimizers_of(trainer)[index]))

    def state(self) -> dict[int, dict[str, float]]:
        """Plain data."""
        kept = self.by_index.items()
        return {index: {"built_at": each.built_at, "applied": each.applied} for index, each in kept if each.applied}

    def load(self, state: Mapping[int, Mapping[str, float]]) -> None:
        """Go on from it."""
        self.by_index = {index: Upkeep(**rates) for index, rates in state.items()}


def _unscheduled(trainer: Trainer, tested: Mapping[int, Rates]) -> dict[int, Rates]:
    """Each optimizer's groups that no schedule of ours moves, if it has any."""
    left = {index: unscheduled_groups(trainer, index) for index in tested}
    return {
        index: rates.only(None if len(left[index]) == rates.count else left[index])
        for index, rates in tested.items()
        if left[index]
    }


def _tell_of_a_writer(what: str, ours: float) -> None:
    rank_zero_warn(
        f"Something else has set {what}, where `apply=True` had {ours:.6g}. If it computes the rate from a value of its"
        " own, the suggestion is lost: keep that value in the module's `lr` or `learning_rate`, or use"
        " `LRScheduleCallback`."
    )
