"""`LRRangeTestCallback`: its arguments, when it runs, and what becomes of its result."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from itertools import dropwhile
from typing import Any

from torch.optim import Optimizer
from typing_extensions import override

from lightning_lrsched._arguments import signature_of
from lightning_lrsched._core.rates import Rates, leftovers
from lightning_lrsched._lightning import courier
from lightning_lrsched._lightning.engines import engine_of, optimizers_of, require_restorable
from lightning_lrsched._lightning.flavour import Callback, CallbackOfBoth, LightningModule, Trainer, rank_zero_warn
from lightning_lrsched._lightning.loops import catch_in_fit_loop
from lightning_lrsched._lightning.odometer import apart_from_training
from lightning_lrsched._lightning.run_length import batches_done, measure_run
from lightning_lrsched._lightning.trainer import (
    attributes_to_copy,
    call_on_error,
    callbacks_of,
    cancel_calls_on_error,
    has_a_users_hook,
    is_dry_run,
    let_go_of_the_module,
    our_schedules,
    remind_the_schedulers,
    require_lightning_trainer,
)
from lightning_lrsched._lightning.weights import trainable_ids
from lightning_lrsched._reporting.console import say, warn_each_time
from lightning_lrsched._restore.patches import Patches
from lightning_lrsched.range_test import doubt, report
from lightning_lrsched.range_test.agenda import check_agenda, epochs_left, first_open_epoch, tell_of_a_miss
from lightning_lrsched.range_test.apply import apply_suggestion
from lightning_lrsched.range_test.budget import BudgetTooSmallError
from lightning_lrsched.range_test.execution.data import batches_owed_by_resumable_streams
from lightning_lrsched.range_test.execution.procedure import run_test
from lightning_lrsched.range_test.execution.sweep import require_enough
from lightning_lrsched.range_test.hparams_log import HparamsLog
from lightning_lrsched.range_test.hyperparameters import (
    ModuleRates,
    RateSources,
    align_the_datamodule,
    has_other_rates,
    named_like_a_rate,
    scaled,
    set_module_rates,
)
from lightning_lrsched.range_test.kept_callbacks import left_out, taking_part
from lightning_lrsched.range_test.override import is_set_by_one_rate, repeat_hint
from lightning_lrsched.range_test.peaks import look_ahead
from lightning_lrsched.range_test.result import RangeTestResult
from lightning_lrsched.range_test.settings import Settings
from lightning_lrsched.range_test.silenced import SilencedCallbacks
from lightning_lrsched.range_test.sizes import run_to_come
from lightning_lrsched.range_test.state import STATE_VERSION, applied_rates, check_state
from lightning_lrsched.range_test.upkeep import Upkeeps

_WITHOUT_A_RESTORE = (
    "Find the rate in such a run of its own, with `stop_after=True` and the same batches in an update. Then train with"
    " that rate, without this callback."
)


class _StopFit(BaseException):
    """Ends the fit loop before its first update."""


class LRRangeTestCallback(CallbackOfBoth):
    """Find a learning rate when `fit` starts: checkpoint, sweep the rate, restore everything, log a suggestion.

    >>> from lightning.pytorch import Trainer
    >>> callback = LRRangeTestCallback(apply=True)
    >>> trainer = Trainer(max_epochs=20, callbacks=[callback], logger=False)
    >>> callback.result is None  # until `trainer.fit(model)` has started
    True

    Args:
        min_lr: The first rate of the sweep.
        max_lr: The highest rate to try or suggest. By default the sweep ends at 10, and goes on to 1,000 at most if
            the loss is still falling there.
        num_steps: The points of the sweep, or a duration such as "1 epoch".
        mode: How the rate rises: exponential, linear or power.
        method: The rule that makes the suggestion: auto, valley, steep, minimum, slide, walk_back, or a function of
            (rates, smoothed losses) that returns a rate.
        trials: The most short runs with which auto refines the sweep's answer. 0 turns them off. By default 5, and
            with a budget as many more as it pays for.
        budget: The most that the whole test may cost: "25%" of the run, "2000 steps", "50M tokens" or "10 min". It buys
            longer trials, with the run's own schedule, judged on validation data.
        apply: Make the suggestion the peak rate of the run, if `result.reliable` is true. "always" applies any
            suggestion.
        stop_after: Return from `fit` after the test, with no update made.
        on_failure: What to do if there is no suggestion: warn, or error.
        monitor: A logged value to use as the loss, in place of what `training_step` returns.
        monitor_mode: min, or max if `monitor` is a score such as accuracy.
        optimizer_idx: The optimizer's index in `trainer.optimizers`, a list of several, or all. One test sweeps them
            together, at their ratio.
        power: The exponent of the power mode.
        updates_per_point: The updates made at each rate.
        trial_steps: The updates in a trial. By default 50, or what the budget pays for.
        dataloader: A loader for the test, in place of the training loader.
        momentum: A fixed momentum during the sweep.
        loss_source: Whose loss is recorded: training, or validation after each point.
        val_batches: The batches of each validation. With 0, a `budget` judges its trials by the training loss.
        smoothing: The running average: debiased, or plain (seeded with the first loss).
        smoothing_weight: The weight of a new loss in it. By default 0.02 if debiased and 0.05 if plain.
        early_stop_threshold: When the loss has diverged: auto, a multiple of the best loss such as 4, or None to stop
            only at NaN and infinity.
        min_points: The points before a loss can count as the best or stop the sweep.
        skip_start: The first points to leave out when the curve is read.
        skip_end: The last points to leave out when the curve is read.
        at_epochs: The epochs at whose start the test runs.
        checkpoint_dir: A local folder for the checkpoint, in place of host memory.
        with_callbacks: The Trainer's callbacks that keep their batch, backward and optimizer hooks during the test,
            such as mixup: classes, instances or import paths.
    """

    _has_told_of_a_miss = False
    # These three exist only while the Trainer runs.
    _patches: Patches | None = None
    _hparams_log: HparamsLog | None = None
    _silenced: SilencedCallbacks | None = None

    @signature_of(Settings)
    def __init__(self, *args: Any, **options: Any) -> None:
        try:
            self._settings = Settings(*args, **options)
        except TypeError as error:  # an unknown argument: name the class that the user called
            raise TypeError(str(error).replace("Settings.", f"{type(self).__name__}.")) from None
        self.optimizer_idx = self._settings.reach.optimizer_idx
        self._results: list[RangeTestResult] = []
        self._module_rates: ModuleRates = {}
        self._trainable: set[int] = set()
        self._epoch_has_started = False
        self._mailbox = courier.Mailbox()

    def __getstate__(self) -> dict[str, Any]:
        results = list(self.results)  # first, as it takes in those of a spawned process
        of_a_run = ("_patches", "_hparams_log", "_silenced")
        state = {name: value for name, value in attributes_to_copy(self).items() if name not in of_a_run}
        return state | {"_results": results, "_trainable": set()}

    @property
    def result(self) -> RangeTestResult | None:
        """The latest result, or None before the first test."""
        return self.results[-1] if self.results else None

    @property
    def results(self) -> list[RangeTestResult]:
        """The result of each test of this run, in order."""
        if (delivered := self._mailbox.collect()) is not None:
            self.load_state_dict(delivered)
        return self._results

    @cached_property  # which a pickle of an earlier release lacks
    def _upkeeps(self) -> Upkeeps:
        return Upkeeps()

    @property
    def _first_index(self) -> int:
        return self._settings.reach.indices(1)[0]

    @cached_property  # Lightning asks for it on every hook
    @override
    def state_key(self) -> str:
        return self._generate_state_key(optimizer_idx=self.optimizer_idx)

    @override
    def state_dict(self) -> dict[str, Any]:
        if not self.results:
            return {}
        results = [result.to_json() for result in self.results]
        applied = self._upkeeps.state()
        return {"version": STATE_VERSION, "results": results, "module_rates": self._module_rates, "applied": applied}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_state(state_dict)
        self._upkeeps.load(applied_rates(state_dict, self._first_index))
        self._results = [RangeTestResult.from_json(text) for text in state_dict["results"]]
        self._module_rates = state_dict["module_rates"]

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require_lightning_trainer(trainer)
        if stage == "fit" and not is_dry_run(trainer):
            require_restorable(trainer, "The range test", _WITHOUT_A_RESTORE)
            taking_part(trainer, self._settings.callback_entries)
            if batches_done(trainer) == 0:  # a checkpoint's state is loaded after this
                self._forget()
            if self._settings.apply:
                leftovers.reset_tensors(pl_module)
        self._patches = Patches()
        call_on_error(trainer, lambda: self._leave(trainer))
        if self._applying_tests(trainer)[:1] == [self] and pl_module.hparams and not is_dry_run(trainer):
            align_the_datamodule(trainer, self._applied_hparams(trainer))
            self._hparams_log = HparamsLog(self._patches, trainer, partial(self._applied_hparams, trainer))

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":  # whether or not it holds a state of ours
            self._forget()

    def _after_a_restore(self, trainer: Trainer, by_the_guard: bool) -> None:
        self._upkeeps.follow_a_cut(trainer)

    def _forget(self) -> None:
        self._mailbox.collect()
        self._results, self._module_rates, self._upkeeps = [], {}, Upkeeps()

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if (
            self._results
            and trainer.train_dataloader is not None
            and (owed := batches_owed_by_resumable_streams(trainer))
        ):
            rank_zero_warn(
                f"A resume from this checkpoint skips {owed} batches: the range test has borrowed them from a stream"
                " whose `state_dict` counts them as used. Give the test a `dataloader=` of its own."
            )

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._trainable = trainable_ids(pl_module)
        if self._settings.stop_after and self._patches is not None:
            catch_in_fit_loop(self._patches, trainer, _StopFit, lambda: self._close_progress_bar(trainer, pl_module))
        # Now, and not when training starts: a fit with nothing to do builds an optimizer too, which may be saved.
        if self._settings.apply:
            present = self._settings.reach.found_in(optimizers_of(trainer))
            self._start_upkeep(trainer, {index: Rates.of(optimizers_of(trainer), index) for index in present})

    def _start_upkeep(self, trainer: Trainer, tested: Mapping[int, Rates]) -> None:
        if trainer.ckpt_path is None and has_other_rates(trainer.lightning_module, self._module_rates):
            self._module_rates, self._upkeeps = {}, Upkeeps()
            for rates in tested.values():
                leftovers.set_by_hand(rates)
        self._upkeeps.at_fit_start(trainer, tested, is_first_fit=not self._results)

    @staticmethod
    def _close_progress_bar(trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.progress_bar_callback is not None:
            trainer.progress_bar_callback.on_train_end(trainer, pl_module)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        tested, run = self._settings.tested(optimizers_of(trainer)), measure_run(trainer)
        if (to_come := run_to_come(trainer, len(tested), sizes=None)) is not None:
            require_enough(self._settings, to_come, trainer.accumulate_grad_batches)
        self._epoch_has_started, left = False, epochs_left(trainer, self._settings, self._results)
        self._has_told_of_a_miss = check_agenda(trainer, self._settings, left, run)
        if trainer.ckpt_path is not None:
            remind_the_schedulers(trainer)
            has_applied = any(result.suggestion and result.applied is not False for result in self._results)
            self._upkeeps.resume(trainer, tested, bool(self._settings.apply), has_applied)
        set_module_rates(pl_module, self._module_rates)
        if self._results:
            self._send_to_the_parent(trainer)

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._epoch_has_started = True
        if self._is_due(trainer):
            if self._silenced is not None:
                self._silenced.close()
            self._silenced = SilencedCallbacks(trainer, self._settings.callback_entries)

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._upkeeps.meet_new_optimizers(trainer)
        # Not sooner: the step may need what the module's start hooks make, and the accumulation scheduler's factor.
        is_first, self._epoch_has_started = self._epoch_has_started or batch_idx == 0, False
        if not (is_first and self._is_due(trainer)):
            if self._hparams_log is not None and not (self._silenced and self._silenced.is_active):
                self._hparams_log.release()
        elif self._silenced is not None and self._silenced.is_active and self._precedes_a_users_hook(trainer):
            self._silenced.before_the_step = partial(self._run, trainer, batch)
        else:
            self._run(trainer, batch)

    def _precedes_a_users_hook(self, trainer: Trainer) -> bool:
        """Return whether a later callback may still prepare something for the step."""
        callbacks = callbacks_of(trainer, Callback)
        later = dropwhile(lambda each: each is not self, callbacks)
        return any(has_a_users_hook(each, ["on_train_batch_start"]) for each in later if each is not self)

    def _run(self, trainer: Trainer, batch: Any) -> None:
        with apart_from_training(trainer):
            self._test(trainer, batch)
        if self._settings.stop_after:
            for other in self._all_tests(trainer):
                if other._is_due(trainer):
                    other._test(trainer, batch)
            raise _StopFit

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        for upkeep in self._upkeeps.by_index.values():
            if (stepping := engine_of(trainer).about_to_step(optimizer)) is not None:
                upkeep.before_update(trainer, stepping, module_knows=any(self._module_rates.values()))

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._has_told_of_a_miss:
            tell_of_a_miss(epochs_left(trainer, self._settings, self._results), "did not run", "the run ended sooner")
        for upkeep in self._upkeeps.by_index.values():
            upkeep.after_training()

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._leave(trainer)

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._leave(trainer)

    def _leave(self, trainer: Trainer) -> None:
        cancel_calls_on_error(trainer)
        patches, silenced = (vars(self).pop(name, None) for name in ("_patches", "_silenced"))
        vars(self).pop("_hparams_log", None)
        for part in filter(None, (silenced, patches)):
            part.close()
        for upkeep in self._upkeeps.by_index.values():
            upkeep.release()
        for callback in (self, *self._settings.callback_entries):
            if isinstance(callback, Callback):
                let_go_of_the_module(vars(callback))

    @staticmethod
    def _all_tests(trainer: Trainer) -> list["LRRangeTestCallback"]:
        return sorted(callbacks_of(trainer, LRRangeTestCallback), key=lambda test: test._first_index)

    def _applying_tests(self, trainer: Trainer) -> list["LRRangeTestCallback"]:
        return [test for test in self._all_tests(trainer) if test._settings.apply]

    def _applied_hparams(self, trainer: Trainer) -> dict[str, float]:
        changed = [test._module_rates.get("hparam", {}) for test in self._applying_tests(trainer)]
        return {name: value for values in changed for name, value in values.items()}

    def _is_due(self, trainer: Trainer) -> bool:
        epoch = trainer.current_epoch
        return epoch >= first_open_epoch(trainer) and epoch in epochs_left(trainer, self._settings, self._results)

    def _test(self, trainer: Trainer, batch: Any) -> None:
        settings, suffix = self._settings, self._suffix(trainer)

        def tell(line: str) -> None:
            say(f"{report.PREFIX}{suffix}: {line}")

        try:
            result, sources = run_test(trainer, settings, self._trainable, batch, tell)
        except BudgetTooSmallError as error:
            self._go_without_a_test(trainer, error)
            return
        if self._silenced is not None and (names := self._silenced.changers()) is not None:
            result = self._as_unreliable(result, names)
        self._results.append(result)
        path = self._publish(trainer, suffix)
        before = self._module_rates, scaled(trainer.lightning_module, sources.names, 1) if result.applied else {}
        peaks, hint = self._apply(trainer, result.suggestion, sources) if result.applied else ([], None)
        line = report.outcome(result, peaks, left_out(trainer, settings.callback_entries), path, hint)
        for each in filter(None, [*report.trial_lines(result), line, result.advice]):
            tell(each)
        self._send_to_the_parent(trainer)
        if result.suggestion is None and settings.on_failure == "error":
            raise RuntimeError(result.warning)
        report.warn_of(result, bool(self._settings.apply))
        if result.applied and not hint:
            self._tell_what_to_set(trainer, sources, tell)
        if self._silenced is not None and result.reliable:
            self._silenced.on_change = partial(self._withdraw, trainer, sources, before, path)

    def _go_without_a_test(self, trainer: Trainer, error: BudgetTooSmallError) -> None:
        """Handle a test that has run out of time or budget: raise, or warn and train on at the configured rate."""
        settings = self._settings
        if settings.budget is None:
            peaks = [look_ahead(trainer, rates).peaks for rates in settings.tested(optimizers_of(trainer)).values()]
            known: dict[str, Any] = {
                "epoch": trainer.current_epoch,
                "configured_lr": max(map(max, peaks)),
                "warning": doubt.TOO_LITTLE_TIME,
            }
            self._results.append(RangeTestResult(None, stop_reason="max_time", reliable=False, applied=False, **known))
            self._send_to_the_parent(trainer)
            if settings.on_failure == "error":
                raise RuntimeError(doubt.TOO_LITTLE_TIME) from None
            report.warn_of(self._results[-1], bool(self._settings.apply))
        elif trainer.global_step == 0 or settings.stop_after or settings.on_failure == "error":
            raise error
        else:
            self._has_told_of_a_miss = True
            rank_zero_warn(f"{error} Training keeps the configured rate.")

    def _as_unreliable(self, result: RangeTestResult, names: list[str]) -> RangeTestResult:
        """Return the result of a test that has lacked callbacks which change the task."""
        applied = self._settings.applies(result.suggestion, reliable=False)
        return replace(result, warning=doubt.silenced_callbacks(names), advice=None, reliable=False, applied=applied)

    def _withdraw(
        self,
        trainer: Trainer,
        sources: RateSources,
        before: tuple[ModuleRates, ModuleRates],
        path: str | None,
        names: list[str],
    ) -> None:
        """Mark the latest result as unreliable and undo `apply=True`. No update has been made since the test.

        Args:
            before: What earlier tests had written to the module, and the values that this test has changed there.
        """
        first = self._results[-1]
        self._results[-1] = result = self._as_unreliable(first, names)
        if first.applied and not result.applied:
            self._apply(trainer, result.configured_lr, sources)
            self._module_rates = before[0]
            set_module_rates(trainer.lightning_module, before[1])
            align_the_datamodule(trainer, sources.names)
        self._publish(trainer, self._suffix(trainer), path)
        self._send_to_the_parent(trainer)
        report.warn_of(result, bool(self._settings.apply))

    def _tell_what_to_set(self, trainer: Trainer, sources: RateSources, tell: Callable[[str], None]) -> None:
        """Tell the user if a module that is rebuilt from its hyperparameters would lack the applied rate."""
        module, result = trainer.lightning_module, self._results[-1]
        assert result.suggestion is not None
        if sources.are_shared and (changed := list(self._module_rates.get("hparam", {}))):
            warn_each_time(report.shared_rate(changed))
        elif module.hparams and not (sources.are_complete and self._module_rates.get("hparam")):
            unused = [name for name in named_like_a_rate(module) if name not in self._applied_hparams(trainer)]
            (warn_each_time if unused or sources.names else tell)(report.what_to_set(result.suggestion, unused))

    def _send_to_the_parent(self, trainer: Trainer) -> None:
        """Send the results and the applied values to the process that has spawned this one, if there is one."""
        self._mailbox.send(trainer, self.state_dict())
        courier.update_callers_module(trainer, self.state_key, partial(set_module_rates, rates=self._module_rates))

    def _suffix(self, trainer: Trainer) -> str:
        """What sets this test's names apart from those of the run's first."""
        tested = "_".join(map(str, self._settings.tested(optimizers_of(trainer))))
        suffix = "" if self._all_tests(trainer)[0] is self else f"_optimizer{tested}"
        return suffix if trainer.current_epoch == self._settings.epochs[0] else f"{suffix}_epoch{trainer.current_epoch}"

    def _publish(self, trainer: Trainer, suffix: str, path: str | None = None) -> str | None:
        return report.publish(trainer, self._results, suffix, path)

    def _apply(self, trainer: Trainer, peak: float | None, sources: RateSources) -> tuple[list[float], str | None]:
        """Make `peak` the run's peak rate. Return each group's peak, and a line on how to repeat the run."""
        assert peak is not None
        tested = self._settings.tested(optimizers_of(trainer))
        kept_up = [(upkeep, tested[index]) for index, upkeep in self._upkeeps.by_index.items() if index in tested]
        # One value cannot follow two optimizers.
        others = [test._module_rates for test in self._applying_tests(trainer) if test is not self]
        taken = {name for rates in others for values in rates.values() for name in values}
        names = [name for name in sources.names if name not in taken]
        for upkeep, rates in kept_up:
            upkeep.before_applying(trainer, rates)
        is_one_rate = is_set_by_one_rate(trainer, tested)
        factor, self._module_rates, peaks = apply_suggestion(trainer, list(tested.values()), peak, names)
        for upkeep, rates in kept_up:
            upkeep.after_applying(trainer, rates)
        for schedule in our_schedules(trainer):
            schedule._write_again()  # `end_lr` and `warmup_start_lr` are not rescaled
        align_the_datamodule(trainer, names)
        if (log := self._applying_tests(trainer)[0]._hparams_log) is not None:
            log.log_changes()
        if self._settings.stop_after:  # so the suggestion is meant for the next fit
            for rates in tested.values():
                rates.take_bases_as_given()
        base = max(max(rates.bases()) for rates in tested.values())
        hint = repeat_hint(trainer, self, names, factor if is_one_rate else None, base)
        return peaks, None if trainer.current_epoch else hint
