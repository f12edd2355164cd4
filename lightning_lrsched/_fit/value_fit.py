"""The schedule of one value in one fit."""

from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer
from typing_extensions import override

from lightning_lrsched._core import resume
from lightning_lrsched._core.plan import Plan
from lightning_lrsched._core.rates import Rates
from lightning_lrsched._core.reach import Reach
from lightning_lrsched._core.settings import Settings
from lightning_lrsched._core.values import key_in_groups, kind_of
from lightning_lrsched._fit import agreement, report
from lightning_lrsched._fit.checks import Checks
from lightning_lrsched._fit.fit import Fit
from lightning_lrsched._fit.state import VALUE_STATE_VERSION, Remains
from lightning_lrsched._lightning.engines import optimizers_of
from lightning_lrsched._lightning.flavour import LightningModule, Trainer
from lightning_lrsched._lightning.odometer import Counter
from lightning_lrsched._reporting.preview import PerBatch
from lightning_lrsched.schedules.run import Run


def write_saved_value(module: LightningModule, path: str, settings: Settings, saved: Mapping[str, Any]) -> float:
    """Give the module the curve's value at the saved position, and return that value."""
    run, counts = (
        Run(**saved["expected"]),
        saved["counts"] | {"step": saved["updates"], "manual": saved["manual_ticks"]},
    )
    plan = resume.lay_again(settings, run, counts, saved)
    resume.catch_up(plan, run, counts, saved, is_changed=False)
    kind_of(path)(path, module, []).write(plan.rate)
    return plan.rate.factor()


class ValueFit(Fit):
    """It writes the value after each tick, and so before the batch that uses it."""

    def __init__(
        self,
        trainer: Trainer,
        path: str,
        settings: Settings,
        reach: Reach,
        count_tokens: Counter,
        saved: Mapping[str, Any] | None,
    ) -> None:
        self._path, self._settings = path, settings
        indices = list(reach.resolve(optimizers_of(trainer)))
        self._name = f"{reach.prefix('value_schedule', indices[0] if key_in_groups(path) else 0)}/{path}"
        super().__init__(trainer, indices, count_tokens, saved)

    @override
    def _start(self, run: Run, saved: Mapping[str, Any] | None) -> None:
        counts = self.position.counts
        self.checks = Checks(self.trainer, counts, subject=f"`{self._path}`: ")
        self._find_target()
        if saved:
            plan = resume.lay_again(self._settings, run, counts, saved)
            self._changes = resume.differences(saved["plan"], plan.data)
            resume.catch_up(plan, run, counts, saved, is_changed=bool(self._changes))
        else:
            plan = Plan(self._settings, run, resume.START)
        self.plans = [plan]
        self._measure_what_the_plan_needs()
        self.checks.of_the_plan(plan)
        self.checks.of_the_precision(plan.rate, self.target.tensor_types())
        if self.trainer.world_size > 1:
            agreement.require_one_plan(self.trainer, plan, {"target": self._path})
        self._move()

    def _find_target(self) -> None:
        optimizers = list(map(Rates, self._optimizers.values()))
        self.target = kind_of(self._path)(self._path, self.trainer.lightning_module, optimizers)

    @override
    def _move(self) -> None:
        if (theirs := self.target.overwritten_with()) is not None:
            self.checks.tell_of_another_value(theirs, self._value_to_compare)
        self.plan.move_to(self.position.read())
        self.target.write(self.plan.rate)

    @override
    def write_again(self) -> None:
        self.target.write(self.plan.rate)

    @property
    @override
    def _value_to_compare(self) -> float:
        return self.target.last or 0.0

    @override
    def _take_optimizer(self, index: int) -> None:
        self._find_target()
        self.target.write(self.plan.rate)

    @override
    def _groups_have_changed(self) -> bool:
        if have_changed := self.target.has_new_places():  # their values are their own, and no other writer's
            self.target.last = None
        return have_changed

    @override
    def after_training(self) -> None:
        self.checks.of_the_progress(self.plan, self.position.read(), self._value_to_compare)

    @override
    def announce(self, first_batch: PerBatch) -> None:
        name, attributes = self._path.removeprefix("hparams."), vars(self.trainer.lightning_module)
        note = f"; the module's attribute `{name}` stays as it is" if name != self._path and name in attributes else ""
        report.announce_value(self.trainer, self.plan, self._name, first_batch, note)

    @override
    def values_in_use(self, optimizer: Optimizer | None) -> dict[str, float]:
        return {self._name: self._value_to_compare}

    @override
    def remains(self) -> Remains:
        return Remains(self.state(), value=self.target.last)

    @override
    def state(self) -> dict[str, Any]:
        return {"version": VALUE_STATE_VERSION, **super().state(), **resume.plan_state(self.plan)}
