"""One optimizer's part of a rate schedule."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from lightning_lrsched._core import resume
from lightning_lrsched._core.driver import Driver
from lightning_lrsched._core.rates import Rates, leftovers, replaced
from lightning_lrsched._core.rates.schedulers import is_deepspeeds
from lightning_lrsched._core.settings import Settings
from lightning_lrsched._core.timeline import Counts
from lightning_lrsched._fit.rate_checks import RateChecks
from lightning_lrsched._lightning.engines import optimizers_of
from lightning_lrsched._lightning.flavour import BackboneFinetuning, StochasticWeightAveraging, Trainer
from lightning_lrsched._lightning.look_ahead import peaks_of_replaced
from lightning_lrsched._lightning.set_aside import configs_of, set_aside
from lightning_lrsched._lightning.trainer import applied_suggestions, callbacks_of
from lightning_lrsched._restore.patches import Patches
from lightning_lrsched.schedules.run import Run


class Post:
    """Takes the optimizer over, and drives its chosen groups.

    Attributes:
        share: Its largest base over that of all the schedule's optimizers, which `lr=` keeps.
    """

    driver: Driver

    def __init__(
        self,
        trainer: Trainer,
        index: int,
        groups: Sequence[int | str] | None,
        settings: Settings,
        checks: RateChecks,
        patches: Patches,
    ) -> None:
        self._trainer, self.index, self._groups, self._settings = trainer, index, groups, settings
        self._checks, self._patches = checks, patches
        self._is_restored = trainer.ckpt_path is not None
        self.rates, self.share = self._find_rates(), 1.0

    def _find_rates(self) -> Rates:
        return Rates.of(optimizers_of(self._trainer), self.index).only(self._groups)

    def take_over(self, saved: Mapping[str, Any] | None) -> None:
        """Become the only writer, and know the bases of a run that starts here."""
        self._set_scheduler_aside(self._is_restored, has_bases=bool(saved))
        if not saved and not self._is_restored:
            resume.take_as_built(self.rates)

    @property
    def _lr(self) -> float | None:
        return self._settings.lr and self._settings.lr * self.share

    def state_of_a_latecomer(self, other: Mapping[str, Any]) -> dict[str, Any]:
        """For an optimizer that a resume has added to the schedule: another's place on the curve, and no more."""
        plan = {**other["plan"], "lr": self._lr} if self._lr else other["plan"]
        cooldown = other["cooldown"] and {**other["cooldown"], "falls": other["cooldown"]["falls"][:1]}
        return {**other, "plan": plan, "cooldown": cooldown, "lr": None, "wrapped": None, "groups": []}

    def check_configured_lr(self, configured: float, saved: Mapping[str, Any]) -> None:
        """On a resume, warn if the module now builds the optimizer at another rate, which the checkpoint overrides."""
        original, base = max(self.rates.bases_as_given()), max(self.rates.bases())
        # Version 1 of the state has no groups, and so does not say what the module had asked for.
        if not (saved["groups"] and original and base) or self._settings.lr or saved["lr"]:
            return
        earlier = saved.get("configured_lr") or (configured if self._settings.replace_scheduler else original)
        # A module that is rebuilt after `apply` has the suggestion, and the guard may have lowered the base since.
        applied = [peak * base / max(self.rates.peaks()) for peak in applied_suggestions(self._trainer)]
        expected = [earlier * rate / original for rate in (original, base, *applied)]
        if not any(math.isclose(configured, rate, rel_tol=1e-6) for rate in expected):
            self._checks.tell_of_a_changed_rate(configured, base)

    def start(self, run: Run, counts: Counts, saved: Mapping[str, Any] | None) -> dict[str, str]:
        """Make the driver. Returns how its plan differs from the saved one."""
        settings = replace(self._settings, lr=self._lr, optimizer_share=self.share)
        changes: dict[str, str] = {}
        if saved:
            self.driver, changes = resume.go_on(settings, self.rates, run, counts, saved, self._is_restored)
        else:
            self.driver = resume.start_afresh(settings, self.rates, run, counts)
        self._groups_seen = self.rates.count
        return changes

    def _set_scheduler_aside(self, is_restored: bool = False, has_bases: bool = False) -> None:
        rates = Rates(self.rates.whole)
        configs = configs_of(self._trainer, rates.optimizer)
        if not configs:
            return
        name = type(configs[0].scheduler).__name__
        if not self._settings.replace_scheduler:
            origin = "DeepSpeed's config" if is_deepspeeds(configs[0].scheduler) else "`configure_optimizers`"
            raise ValueError(
                f"Both `LRScheduleCallback` and the {name} from {origin} would write the rate."
                " Keep only the optimizer there, or pass `replace_scheduler=True` to set that scheduler aside. It can"
                " also go in `lr_scheduler=`."
            )
        schedulers = [config.scheduler for config in configs]
        if not (is_restored and self.rates.is_scheduled):
            replaced.put_back_momentum(rates, schedulers)
        if not (is_restored and has_bases):
            replaced.start_from_peaks(rates, schedulers[-1], partial(self._find_peaks, rates, configs), is_restored)
        # SWA takes the scheduler's place later, and complains of any interval but the epoch.
        by_epoch = self._settings.timing.clock.is_coarse or callbacks_of(self._trainer, StochasticWeightAveraging)
        for config in configs:
            set_aside(self._patches, self._trainer, config, "epoch" if by_epoch else "step")

    def _find_peaks(self, rates: Rates, configs: Sequence[Any]) -> list[float]:
        peaks = peaks_of_replaced(self._trainer, rates, [(config.scheduler, config.interval) for config in configs])
        if peaks is None:
            peaks = replaced.guess_peaks(rates)
            if self._settings.lr is None:
                self._checks.tell_of_a_guessed_peak(type(configs[0].scheduler).__name__, max(peaks))
        return peaks

    def follow(self, counts: Counts) -> None:
        """Take in other writers and new groups, and move to the position."""
        self.check_the_groups()
        self.driver.follow(counts)

    def check_the_groups(self) -> None:
        """Warn of another writer, and give each new group a base."""
        if has_new_groups := self.rates.count != self._groups_seen:
            leftovers.clear_copied_keys(self.rates, self._groups_seen)
        if found := self.rates.foreign_write():
            self._checks.tell_of_a_foreign_write(found)
        if has_new_groups:
            self._adopt_new_groups()

    def _adopt_new_groups(self) -> None:
        module: Any = self._trainer.lightning_module
        ramped = module.backbone.parameters() if callbacks_of(self._trainer, BackboneFinetuning) else []
        self.rates.adopt_new_groups(set(map(id, ramped)))
        self._checks.of_new_groups(self.driver, self._groups_seen)
        self._groups_seen = self.rates.count

    def take_new_optimizer(self, counts: Counts) -> None:
        """Go on with the one that has come into this place."""
        self.rates = self._find_rates()
        if not self.rates.count:
            raise ValueError(f"The optimizer that has replaced ours has none of `groups={list(self._groups or ())}`.")
        self._set_scheduler_aside()
        self.driver, self._groups_seen = resume.hand_over(self.driver, self.rates), self.rates.count
        self._checks.of_the_optimizer(self.driver)
        self.driver.follow(counts)

    def release(self) -> None:
        """The fit is over."""
        leftovers.release(self.rates)

    def state(self) -> dict[str, Any]:
        """Plain data."""
        return resume.driver_state(self.driver) | {"index": self.index, "share": self.share}
