"""Run each range test of one fit when it is due, and then apply and report its result."""

import math
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import dropwhile
from typing import Any

from torch.optim import Optimizer

from lightning_lrsched._lightning.callback import notify_lr_change
from lightning_lrsched._lightning.distributed import all_gather_floats
from lightning_lrsched._lightning.imports import Callback, Trainer, rank_zero_warn
from lightning_lrsched._lightning.run_length import get_run_size
from lightning_lrsched._lightning.schedulers import forecast_lrs
from lightning_lrsched._lightning.trainer import (
    adapter_for,
    find_callbacks,
    get_optimizers,
    has_user_hook,
    is_fast_dev_run,
)
from lightning_lrsched._lightning.usage import pause_training_time
from lightning_lrsched._optim.base_lr import base_lrs
from lightning_lrsched._optim.carryover import BaseLRChange, make_bases_the_originals
from lightning_lrsched._reporting import print_info, warn_each_time
from lightning_lrsched.range_test.apply import AppliedLR, apply_suggestion, find_unscheduled_groups
from lightning_lrsched.range_test.budget import BudgetTooSmallError, upcoming_run_size
from lightning_lrsched.range_test.cli_hint import is_set_by_one_rate, repeat_hint
from lightning_lrsched.range_test.hparams_log import HparamsLog
from lightning_lrsched.range_test.hyperparameters import (
    LRSources,
    ModuleLRs,
    hparams_named_like_lr,
    scaled_module_lrs,
    set_module_lrs,
    sync_datamodule_hparams,
)
from lightning_lrsched.range_test.other_callbacks import CallbackObserver, silent_gradient_callbacks
from lightning_lrsched.range_test.procedure import run_test
from lightning_lrsched.range_test.reliability import TOO_LITTLE_TIME, explain_silent_callbacks
from lightning_lrsched.range_test.report import (
    LOG_PREFIX,
    describe_outcome,
    describe_trials,
    publish_result,
    warn_about_result,
)
from lightning_lrsched.range_test.result import RangeTestResult
from lightning_lrsched.range_test.settings import Settings
from lightning_lrsched.range_test.state import RangeTestState
from lightning_lrsched.range_test.sweep import check_budget


class StopFit(BaseException):
    """Ends the fit loop before its first update, for `stop_after=True`."""


class RangeTestRun:
    """Does the work of one `LRRangeTestCallback` in one fit.

    Args:
        all_runs: Returns the runs of all the Trainer's range tests, in the order of their optimizers.
        on_state_change: Is called whenever the state has changed.
    """

    def __init__(
        self,
        trainer: Trainer,
        callback: Callback,
        settings: Settings,
        state: RangeTestState,
        hparams_log: HparamsLog | None,
        all_runs: Callable[[], list["RangeTestRun"]],
        on_state_change: Callable[[], None],
        writes_reports: bool,
    ) -> None:
        self._trainer, self._callback = trainer, callback
        self.settings, self.state, self.hparams_log = settings, state, hparams_log
        self._all_runs, self._on_state_change = all_runs, on_state_change
        self._writes_reports = writes_reports
        self._is_epoch_start = False
        self._observer: CallbackObserver | None = None
        tested = self._tested_optimizers()
        if (run := upcoming_run_size(trainer, len(tested), sizes=None)) is not None:
            check_budget(settings, run, trainer.accumulate_grad_batches)
        self._has_warned_about_missed_epochs = self._check_epochs()
        if trainer.ckpt_path is not None:
            self._resume_applied_lrs(find_unscheduled_groups(trainer, tested))
        set_module_lrs(trainer.lightning_module, state.module_lrs)
        if state.results:
            on_state_change()

    def _tested_optimizers(self) -> dict[int, Optimizer]:
        return self.settings.selector.optimizers(get_optimizers(self._trainer))

    def _resume_applied_lrs(self, unscheduled: Mapping[int, Optimizer]) -> None:
        """Attach the applied rates from a checkpoint to the restored optimizers."""
        state = self.state
        state.applied = {index: each for index, each in state.applied.items() if index in unscheduled}
        for index, groups in unscheduled.items():
            if index not in state.applied and self.settings.apply:
                # Either the test has not run yet, or the checkpoint is of version 1, which lacks this entry.
                current = max(base_lrs(groups)) if state.applied_lrs() else 0.0
                state.applied[index] = AppliedLR(BaseLRChange(state.built_at.get(index, 0.0), current))
            if index in state.applied:
                state.applied[index].attach(self._trainer, groups, is_restored=True)

    def _pending_epochs(self) -> list[int]:
        done = {result.epoch for result in self.state.results}
        return [] if is_fast_dev_run(self._trainer) else [epoch for epoch in self.settings.epochs if epoch not in done]

    def _next_epoch_start(self) -> int:
        """Return the first epoch whose start is still to come, or is now."""
        return self._trainer.current_epoch or int(self._trainer.global_step > 0)

    def _check_epochs(self) -> bool:
        """Warn about epochs in `at_epochs` that this run cannot reach, and return whether there are any."""
        trainer, run = self._trainer, get_run_size(self._trainer)
        pending, end = self._pending_epochs(), run.max_epochs or math.inf
        reachable = [epoch for epoch in pending if self._next_epoch_start() <= epoch < end]
        needs_equal_loaders = trainer.world_size > 1 and any(epoch > 0 for epoch in reachable)
        if needs_equal_loaders and len(set(all_gather_floats(trainer, [run.batches_per_epoch or 0])[0])) > 1:
            raise ValueError(
                "The ranks' loaders differ in length, so they would reach `at_epochs` at different times."
                " Give them equal lengths, for example with `limit_train_batches`."
            )
        if self.settings.stop_after and not reachable and not is_fast_dev_run(trainer):
            rank_zero_warn(
                "`stop_after=True` has no effect, and this run trains on: it was resumed after the test, or it ends"
                " before the epochs in `at_epochs`."
            )
            return True
        missed = sorted(set(pending).difference(reachable[:1] if self.settings.stop_after else reachable))
        _warn_about_missed_epochs(missed, "will not run", "this run starts after that, or ends before it")
        return bool(missed)

    def is_due(self) -> bool:
        epoch = self._trainer.current_epoch
        return epoch >= self._next_epoch_start() and epoch in self._pending_epochs()

    def on_epoch_start(self) -> None:
        self._is_epoch_start = True
        if self.is_due():
            if self._observer is not None:
                self._observer.close()
            self._observer = CallbackObserver(self._trainer, self.settings.callback_entries)

    def on_batch_start(self, batch: Any, batch_idx: int) -> None:
        trainer = self._trainer
        for index, applied in self.state.applied.items():  # the module may have replaced an optimizer
            if index < len(trainer.optimizers) and not applied.is_for(get_optimizers(trainer)[index]):
                for groups in find_unscheduled_groups(trainer, [index]).values():
                    applied.attach(trainer, groups)
        # The test runs no sooner, since the step may need what the module's start hooks make.
        is_first_batch = self._is_epoch_start or batch_idx == 0
        self._is_epoch_start = False
        observer = self._observer if self._observer and self._observer.is_active else None
        if not (is_first_batch and self.is_due()):
            if self.hparams_log is not None and observer is None:  # an observer may still take the rate back
                self.hparams_log.release()
        elif observer is not None and self._has_later_batch_start_hook():
            observer.before_step = partial(self._test_and_maybe_stop, batch)
        else:
            self._test_and_maybe_stop(batch)

    def _has_later_batch_start_hook(self) -> bool:
        """Return whether a later callback may still prepare something for the step."""
        _, *later = dropwhile(lambda each: each is not self._callback, find_callbacks(self._trainer, Callback))
        return any(has_user_hook(each, ["on_train_batch_start"]) for each in later)

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        for applied in self.state.applied.values():
            if (stepping := adapter_for(self._trainer).stepping_optimizer(optimizer)) is not None:
                applied.before_update(self._trainer, stepping, module_has_lr=any(self.state.module_lrs.values()))

    def on_lr_change(self) -> None:
        for index, applied in self.state.applied.items():
            if index < len(self._trainer.optimizers) and applied.change.current:
                applied.after_change(self._trainer, get_optimizers(self._trainer)[index])

    def on_train_end(self) -> None:
        if not self._has_warned_about_missed_epochs:
            _warn_about_missed_epochs(self._pending_epochs(), "did not run", "the run ended sooner")
        for applied in self.state.applied.values():
            applied.on_train_end()

    def close(self, has_failed: bool) -> None:
        if self._observer is not None:
            self._observer.close()

    def _test_and_maybe_stop(self, batch: Any) -> None:
        with pause_training_time(self._trainer):
            self.test(batch)
        if self.settings.stop_after:
            for other in self._all_runs():  # the later callbacks will not get their hook
                if other.is_due():
                    other.test(batch)
            raise StopFit

    def _suffix(self) -> str:
        """Return the suffix of this test's files and tags, such as "_optimizer1" or "_epoch10", or else ""."""
        suffix = "" if self._all_runs()[0] is self else f"_optimizer{'_'.join(map(str, self._tested_optimizers()))}"
        epoch = self._trainer.current_epoch
        return suffix if epoch == self.settings.epochs[0] else f"{suffix}_epoch{epoch}"

    def _print(self, line: str) -> None:
        print_info(f"{LOG_PREFIX}{self._suffix()}: {line}")

    def _publish(self, path: str | None = None) -> str | None:
        return publish_result(self._trainer, self.state.results, self._suffix(), path) if self._writes_reports else None

    def test(self, batch: Any) -> None:
        """Run the test before the fit trains on `batch`, and then apply and report the result."""
        trainer, settings, state = self._trainer, self.settings, self.state
        try:
            result, sources = run_test(trainer, settings, batch, self._print)
        except BudgetTooSmallError as error:
            self._handle_too_small_budget(error)
            return
        if self._observer is not None and (names := self._observer.changing_callbacks()) is not None:
            result = self._mark_unreliable(result, names)
        state.results.append(result)
        path = self._publish()
        earlier_module_lrs = state.module_lrs
        overwritten: ModuleLRs = {}
        peaks: list[float] = []
        hint = None
        if result.applied:
            overwritten = scaled_module_lrs(trainer.lightning_module, sources.names, factor=1)
            peaks, hint = self._apply(result.suggestion, sources)
        silent = silent_gradient_callbacks(trainer, settings.callback_entries)
        for line in [*describe_trials(result), describe_outcome(result, peaks, silent, path, hint), result.advice]:
            if line:
                self._print(line)
        self._finish_test(result)
        if result.applied and not hint:
            self._check_hyperparameters(result, sources)
        if self._observer is not None and result.reliable:
            self._observer.on_change = partial(self._withdraw_result, sources, earlier_module_lrs, overwritten, path)

    def _finish_test(self, result: RangeTestResult) -> None:
        self._on_state_change()
        if result.suggestion is None and self.settings.on_failure == "error":
            raise RuntimeError(result.warning) from None
        warn_about_result(result, bool(self.settings.apply))

    def _handle_too_small_budget(self, error: BudgetTooSmallError) -> None:
        """Handle a test that has run out of time or budget: raise, or warn and train on at the configured rate."""
        trainer, settings = self._trainer, self.settings
        if settings.budget is None:  # the limit was a share of `max_time`
            lr = max(max(forecast_lrs(trainer, optimizer).peaks) for optimizer in self._tested_optimizers().values())
            result = RangeTestResult(
                suggestion=None,
                stop_reason="max_time",
                warning=TOO_LITTLE_TIME,
                epoch=trainer.current_epoch,
                configured_lr=lr,
                reliable=False,
                applied=False,
            )
            self.state.results.append(result)
            self._finish_test(result)
        elif trainer.global_step == 0 or settings.stop_after or settings.on_failure == "error":
            raise error
        else:
            self._has_warned_about_missed_epochs = True
            rank_zero_warn(f"{error} Training keeps the configured rate.")

    def _mark_unreliable(self, result: RangeTestResult, names: list[str]) -> RangeTestResult:
        """Return the result marked as unreliable, because the named callbacks change the task and were silent."""
        applied = self.settings.should_apply(result.suggestion, reliable=False)
        return replace(result, warning=explain_silent_callbacks(names), advice=None, reliable=False, applied=applied)

    def _withdraw_result(
        self,
        sources: LRSources,
        earlier_module_lrs: ModuleLRs,
        overwritten: ModuleLRs,
        path: str | None,
        names: list[str],
    ) -> None:
        """Mark the latest result as unreliable and undo `apply=True`. No update has been made since the test.

        Args:
            earlier_module_lrs: The values that earlier tests had written to the module.
            overwritten: The module's values before this test changed them.
        """
        original = self.state.results[-1]
        self.state.results[-1] = result = self._mark_unreliable(original, names)
        if original.applied and not result.applied:
            self._apply(result.configured_lr, sources)
            self.state.module_lrs = earlier_module_lrs
            set_module_lrs(self._trainer.lightning_module, overwritten)
            sync_datamodule_hparams(self._trainer, sources.names)
        self._publish(path)
        self._finish_test(result)

    def _apply(self, lr: float | None, sources: LRSources) -> tuple[list[float], str | None]:
        """Make `lr` the run's peak rate. Return each group's peak, and a line on how to repeat the run."""
        assert lr is not None
        trainer, state, tested = self._trainer, self.state, self._tested_optimizers()
        # One hyperparameter cannot follow two optimizers, so it follows the optimizer that was tested first.
        others = [run.state.module_lrs for run in self._all_runs() if run is not self and run.settings.apply]
        taken = {name for module_lrs in others for values in module_lrs.values() for name in values}
        names = [name for name in sources.names if name not in taken]
        tracked = [(applied, tested[index]) for index, applied in state.applied.items() if index in tested]
        for applied, optimizer in tracked:
            applied.before_change(trainer, optimizer)
        is_one_rate = is_set_by_one_rate(trainer, tested)
        factor, state.module_lrs, peaks = apply_suggestion(trainer, list(tested.values()), lr, names)
        for applied, optimizer in tracked:
            applied.after_change(trainer, optimizer)
        notify_lr_change(trainer)
        sync_datamodule_hparams(trainer, names)
        for log in filter(None, (run.hparams_log for run in self._all_runs())):
            log.log_changes()
        if self.settings.stop_after:  # the suggestion is for the next fit
            for optimizer in tested.values():
                make_bases_the_originals(optimizer)
        base = max(max(base_lrs(optimizer)) for optimizer in tested.values())
        hint = repeat_hint(trainer, self._callback, names, factor if is_one_rate else None, base)
        return peaks, (hint if trainer.current_epoch == 0 else None)  # no flag can repeat a change in mid-run

    def _check_hyperparameters(self, result: RangeTestResult, sources: LRSources) -> None:
        """Warn if a module that is rebuilt from its hyperparameters would lack the applied rate."""
        module, changed = self._trainer.lightning_module, list(self.state.module_lrs.get("hparam", {}))
        if sources.are_shared and changed:
            warn_each_time(
                f"`{changed[0]}` now holds the applied rate, but another optimizer is built from it too, and trains at"
                " another rate in this run. A module from `load_from_checkpoint` would give the applied rate to both."
                " Give each optimizer a hyperparameter of its own, or test them together with `optimizer_idx='all'`."
            )
        elif module.hparams and not (sources.are_complete and changed):
            applied = {name for run in self._all_runs() for name in run.state.module_lrs.get("hparam", {})}
            unused = " or ".join(f"`{name}`" for name in hparams_named_like_lr(module) if name not in applied)
            report = warn_each_time if unused or sources.names else self._print
            hint = f" Changing {unused} would not help." if unused else ""
            report(
                "The module's hyperparameters do not set the whole of the applied rate."
                f"{hint} A resume keeps the rate, but a module from"
                " `load_from_checkpoint` lacks it: in `configure_optimizers`, set the optimizer's `lr`, or the"
                f" scheduler's `max_lr`, so that the peak is {result.suggestion:.3g}."
            )


def _warn_about_missed_epochs(epochs: list[int], what: str, cause: str) -> None:
    if epochs:
        rank_zero_warn(
            f"The range test {what} at epoch {reprlib.repr(epochs)[1:-1]}: {cause}. In `at_epochs`, name an epoch"
            " whose start the run reaches. The first is 0."
        )
