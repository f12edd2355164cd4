"""The guard during one fit: when it checks the run, and what it decides. All ranks take each decision together."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_lrsched._guard import detector, report
from lightning_lrsched._guard.detector import EXPLOSION, NOT_FINITE, TENFOLD, WINDOW, Failure
from lightning_lrsched._guard.health import Health, HealthCheck
from lightning_lrsched._guard.layout import Layout
from lightning_lrsched._guard.points import RollbackPoints
from lightning_lrsched._guard.probe import Probe, try_both_weights
from lightning_lrsched._guard.record import Record
from lightning_lrsched._guard.rollback import Recovery
from lightning_lrsched._guard.settings import Settings
from lightning_lrsched._guard.stored_point import load_point
from lightning_lrsched._guard.updates import Update, UpdateMonitor, history_rows, merged
from lightning_lrsched._lightning.asserts import is_bce_of_nan, let_nan_through_bce
from lightning_lrsched._lightning.engines import engine_of
from lightning_lrsched._lightning.epoch_means import EpochMeans
from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched._lightning.loops import around_training_step, takes_iterator
from lightning_lrsched._lightning.ranks import Ranks
from lightning_lrsched._lightning.run_length import batches_done
from lightning_lrsched._reporting.console import Once, say
from lightning_lrsched._restore.kinds import Machinery
from lightning_lrsched._restore.patches import Patches

_EARLY = 5 * WINDOW  # updates after the start or a rollback, in which the checks come twice as often
_PATIENCE = 5 * WINDOW  # updates in which a run with small updates may recover from an abrupt rise by itself


@Machinery.register
class GuardRun:
    """Checks the losses every 20 updates, and the weights when there is cause to.

    Args:
        trainable: The ids of the parameters that needed a gradient when the fit began.
        has_hooks: Tells whether the callback's hooks are on, which they are not inside a range test.

    Attributes:
        wants_a_new_baseline: Set this to stop judging the run by its earlier losses.
    """

    def __init__(
        self, trainer: Trainer, settings: Settings, record: Record, trainable: set[int], has_hooks: Callable[[], bool]
    ) -> None:
        self._trainer, self._settings, self.record = trainer, settings, record
        self._trainable, self._has_hooks = trainable, has_hooks
        self.patches, self.ranks, self._engine = Patches(), Ranks(trainer), engine_of(trainer)
        self.monitor, self.health = UpdateMonitor(trainer, settings, record, self.is_on), HealthCheck(trainer)
        self.points = RollbackPoints(trainer, self.ranks, record, self.monitor, settings.checkpoint_dir)
        self._recovery = Recovery(trainer, settings, record, self.points)
        self.epoch_means, self._trace, self._once = EpochMeans(trainer), report.Trace(), Once()
        self._layout: Layout | None = None
        self._probe: Probe | None = None
        self._earlier_rollbacks, self._earlier_spikes = len(record.rollbacks), len(record.spike_steps)
        self._read_at = self._update_began_at = trainer.global_step
        self._updates = self._since_a_rollback = self._since_a_point = self._dropped_in_a_row = 0
        self._unfrozen, self._weight_norm = -1, math.nan
        self._is_between_updates = True
        self._has_had_a_batch = self._has_had_a_loss = self._has_rival_losses = self._was_edited = False
        self.is_checking = self.wants_a_new_baseline = False
        if trainer.world_size == 1 and trainer.lightning_module.automatic_optimization:
            around_training_step(self.patches, trainer, self._step_or_retry)
        let_nan_through_bce(self.patches, trainer.strategy.root_device)

    def is_on(self) -> bool:
        """Whether the guard is active, which it is not before the first batch or inside a sandbox."""
        return self._layout is not None and self._has_hooks()

    def before_batch(self, batch: Any, batch_idx: int) -> None:
        """Take in new optimizers and weights, and go on with a probe."""
        if self._layout is None or self._layout.may_have_changed():
            self._meet_the_model()
        if self._is_between_updates:
            if self._probe is not None:
                self._continue_the_probe(self._probe, batch, batch_idx)
            self._update_began_at = self._trainer.global_step
            self.monitor.before_update()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before_step(self, announced: Optimizer) -> None:
        """Note the learning rate, and filter the gradient."""
        if (optimizer := self._engine.about_to_step(announced)) is not None:
            cuts = self._recovery.cuts
            if optimizer is cuts.leader.optimizer:
                self.monitor.rate = cuts.leader.rate_of(cuts.group)
            self.monitor.before_step(optimizer)

    def after_batch(self, outputs: Any) -> None:
        """Check the run, if that is due."""
        self.epoch_means.drop_nan_batches()
        self._is_between_updates = self.monitor.after_batch(outputs, self._update_began_at)
        self._has_had_a_batch = True
        if self._is_between_updates:
            self._updates += 1
            self._since_a_rollback += 1
            self._since_a_point += 1
            is_due = self._since_a_rollback % (WINDOW // 2 if self._since_a_rollback <= _EARLY else WINDOW) == 0
            follows_an_edit = self.monitor.has_seen_an_edit and self._trainer.world_size == 1
            if is_due or follows_an_edit or self._engine.scaler_is_spent:
                self.check(reads_the_weights=False)

    def _meet_the_model(self) -> None:
        earlier, layout = self._layout, Layout(self._trainer)
        if earlier is None and not self._has_had_a_batch and layout.has_lazy_weights:
            return
        self._recovery.cuts.meet_the_optimizers()
        self.monitor.meet_the_model()
        self._layout = layout
        if earlier is None:
            self._unfrozen = layout.count_unfrozen()
            self._take_the_first_point()
        elif any(self.ranks.each(layout.ids != earlier.ids)):
            self._retake_the_points()

    def _take_the_first_point(self) -> None:
        """Start from the present state, or from the good state that a checkpoint in doubt has brought."""
        good, self.record.good = self.record.good, None
        if good is not None:
            with self.points.temporarily():
                if (history := load_point(self._trainer, self.ranks, good)) is not None:
                    self.record.history = history
                    self.points.start_over(self._check_health().norm, good["step"])
            if history is None:
                self.points.restart_histories(0.0)
        self._check_health()
        if not self.points.good:
            self.points.start_over(self._weight_norm)

    def _retake_the_points(self) -> None:
        """Include new weights or optimizers. If a failure may have begun, they are joined to the last good weights."""
        self.check(reads_the_weights=True)
        good, may_be_failing, self._probe = self.points.latest, self._may_be_failing(), None
        if good is None or not may_be_failing:
            self.points.start_over(self._weight_norm)
            return
        with self.points.temporarily(good):
            self.points.start_over(good.weight_norm, good.step)

    def check(self, reads_the_weights: bool, is_final: bool = False) -> None:
        """Read the latest updates, and act on them. Before validation or a checkpoint, read the weights too."""
        if self._layout is not None:
            self.is_checking = True
            try:
                self._check(reads_the_weights, is_final)
            finally:
                self.is_checking = False

    def _check(self, reads_the_weights: bool, is_final: bool) -> None:
        began = time.monotonic()
        updates, can_afford_a_point = self._read()
        looks_healthy = not self._may_be_failing()
        is_confirmed = self.points.unconfirmed is None or self._since_a_point >= WINDOW // 2
        wants_a_point = can_afford_a_point and is_confirmed and not reads_the_weights
        bad = [each for each in updates if not math.isfinite(sum(each.losses) + each.gradient_norm)]
        if reads_the_weights or wants_a_point or bad or self._was_edited or not looks_healthy:
            health = self._check_health()
            if not health.has_finite_weights:
                broken = detector.not_finite(self.record.history, batches_done(self._trainer))
                # Without the filter, a bad batch reaches the weights, and no lower rate would have kept it out.
                is_a_bad_batch = bad and math.isfinite(bad[0].weight_norm) and broken.is_abrupt
                self._roll_back(broken, cuts_the_rate=not is_a_bad_batch or self._settings.spike_threshold is not None)
                return
            if (bad or not health.has_finite_buffers) and self.points.latest is not None:
                self.points.latest.state.repair()
        if self._probe is None and (failure := self._find_failure(is_final)) is not None:
            self._judge(failure, is_final)
        elif looks_healthy and self._was_edited and not self._has_norm_exploded():
            self._was_edited = False
            self.points.start_over(self._weight_norm)  # an older point would undo the edit
        elif looks_healthy and is_confirmed and self._recent_rise() is None:
            # No point is taken during any rise, since a probe needs a point from before the rise.
            self.points.confirm()
            if wants_a_point:
                self.points.take(self._weight_norm, began)
                self._since_a_point = 0

    def _read(self) -> tuple[list[Update], bool]:
        """Add all ranks' updates to the record. Return them, and whether all ranks can afford another point."""
        record, step = self.record, self._trainer.global_step
        assert self._layout is not None
        flags = (
            self.points.is_due(),
            self.wants_a_new_baseline,
            self._layout.count_unfrozen(),
            self.monitor.has_rival_losses,
        )
        reads, are_due, resets, unfrozen, rivals = zip(*self.ranks.each((self.monitor.take(), *flags)), strict=True)
        updates = merged(reads)
        if any(rivals) and not self._has_rival_losses and self._judges_rises() and self._settings.monitor is None:
            say(f"{report.PREFIX}: the optimizers have losses of their own, as in a GAN, so only NaN and inf count.")
        self._has_rival_losses = any(rivals)
        edit = max((index for index, update in enumerate(updates) if update.is_edit), default=None)
        edit = 0 if edit is None and max(unfrozen) > self._unfrozen else edit
        record.history = record.history.extended(history_rows(updates[: edit or 0]))
        if edit is not None and not self._may_be_failing():  # an edit does not excuse a rise that came before it
            self.points.restart_histories(0.0)
            self._was_edited = True
        record.history = record.history.extended(history_rows(updates[edit or 0 :]))
        if any(resets):
            self.points.restart_histories(None)
            self._probe = None
        self.wants_a_new_baseline, self._unfrozen = False, max(unfrozen)
        for update in updates:  # a scaler's overflows are no spikes, and end once it has found its scale
            is_dropped = update.is_spike and not math.isfinite(update.gradient_norm)
            self._dropped_in_a_row = self._dropped_in_a_row + 1 if is_dropped else 0
        if spike_steps := [update.step for update in updates if update.is_spike]:
            record.spike_steps += spike_steps
            report.log_the_spikes(self._trainer, record)
        if len(rows := history_rows(updates)):
            self._has_had_a_loss = True
            self._trace.add(rows, self._read_at, step)
            self._recovery.cuts.check(max(update.rate for update in updates))
        elif self._updates >= WINDOW and not self._has_had_a_loss:
            self.monitor.source.check_the_monitor()
        self._read_at = step
        return updates, all(are_due)

    def _check_health(self) -> Health:
        health = Health.of_all(self.ranks.each(self.health.run()))
        self._weight_norm = health.norm
        return health

    def _judges_rises(self) -> bool:
        return self._settings.detect_jumps and (self._settings.monitor is not None or not self._has_rival_losses)

    def _has_norm_exploded(self) -> bool:
        """Whether the weights' norm is ten times that of the last good point, as of the last check of the weights."""
        good = self.points.latest
        return good is not None and self._weight_norm > TENFOLD * good.weight_norm > 0

    def _may_be_failing(self) -> bool:
        """Whether a failure may have begun, so that the present state must not count as good."""
        is_suspect = (rise := self._recent_rise()) and (rise.is_suspect or self._has_norm_exploded())
        return bool(self._probe or self.record.history.not_finite or is_suspect)

    def _recent_rise(self) -> Failure | None:
        return detector.recent_rise(self.record.history) if self._judges_rises() else None

    def _find_failure(self, is_final: bool) -> Failure | None:
        history, has_exploded = self.record.history, self._has_norm_exploded()
        is_stuck = max(history.not_finite, self._dropped_in_a_row) >= WINDOW or self._engine.scaler_is_spent
        if is_stuck or history.not_finite:
            failure = detector.not_finite(history, batches_done(self._trainer))
            if is_stuck or failure.has_large_updates or (has_exploded and history.not_finite > 1):
                return failure
        return detector.find_failure(history, is_urgent=is_final or has_exploded) if self._judges_rises() else None

    def _judge(self, failure: Failure, is_final: bool) -> None:
        """Decide whose doing a failure is, or start a probe to find out."""
        is_finite, has_exploded = failure.cause != NOT_FINITE, self._has_norm_exploded()
        is_ignored = 0 < failure.rise <= self.record.ignored_rise
        # A probe needs a loss that the earlier weights can beat, and DeepSpeed would raise before it ended.
        needs_no_probe = (
            failure.rise == 0 or self._engine.scaler_is_spent or (failure.has_large_updates and not is_finite)
        )
        is_recent = (self.record.history.batches > failure.onset).sum() < _PATIENCE
        may_recover = is_finite and is_recent and not failure.has_large_updates and failure.cause != EXPLOSION
        if is_finite and (is_ignored or not (failure.is_suspect or has_exploded)):
            self._recovery.accept(failure)
        elif has_exploded or needs_no_probe:
            self._roll_back(failure)
        elif may_recover or (is_final and failure.cause != EXPLOSION):
            return
        elif not (is_final or takes_iterator(self._trainer)) and (point := self.points.before(failure.onset)):
            self._probe = Probe(failure, point, self.record.history)
        else:
            self._conclude(failure, is_the_data=not failure.has_large_updates)

    def _continue_the_probe(self, probe: Probe, batch: Any, batch_idx: int) -> None:
        self.points.drop_unconfirmed()
        losses = try_both_weights(
            self._trainer, self.ranks, probe.point, self._settings, self._trainable, batch, batch_idx
        )
        if (is_the_data := False if losses is None else probe.blames_the_data(*losses)) is not None:
            self._read()
            self._conclude(probe.failure, is_the_data)

    def _conclude(self, failure: Failure, is_the_data: bool) -> None:
        self._probe = None
        if not is_the_data:
            self._roll_back(failure)
        elif failure.cause != NOT_FINITE:
            self._recovery.accept(failure)
        else:
            self._wait_for_finite_batches()

    def _wait_for_finite_batches(self) -> None:
        """Keep skipping updates, since neither a rollback nor a cut cures the data."""
        count, self._dropped_in_a_row = self.record.history.not_finite, 0
        cure = "Look for NaN in the data, and for a loss that divides by 0, or takes the root or logarithm of 0."
        if count >= WINDOW * (self._settings.max_rollbacks + 1):
            raise RuntimeError(f"The last {count} losses were not finite, though the weights are. {cure}")
        self._once.warn(f"The guard has skipped {WINDOW} updates in a row, whose gradients were not finite. {cure}")
        if self.points.latest is not None:
            self.points.latest.state.put_back_the_scaler()  # each skip has halved its scale

    def _roll_back(self, failure: Failure, cuts_the_rate: bool = True) -> None:
        self._probe, self._since_a_rollback, self._dropped_in_a_row, self._was_edited = None, 0, 0, False
        self._recovery.handle(failure, cuts_the_rate)
        self._check_health()

    def _step_or_retry(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Repeat a step after a rollback, if broken weights tripped a check in it before any loss showed them."""
        try:
            return step(*args, **kwargs)
        except (ValueError, RuntimeError, AssertionError, FloatingPointError) as error:
            if self.is_on() and is_bce_of_nan(error):  # other losses return NaN, and their update is dropped
                weights = self._trainer.lightning_module.parameters()
                return math.nan * sum(weight.sum() for weight in weights if weight.requires_grad)
            rollbacks = len(self.record.rollbacks)
            if self.is_on():
                self.check(reads_the_weights=True)
                if self._has_norm_exploded() and len(self.record.rollbacks) == rollbacks:
                    self._roll_back(detector.not_finite(self.record.history, batches_done(self._trainer)))
            if len(self.record.rollbacks) == rollbacks:
                raise
        return step(*args, **kwargs)

    def current_record(self) -> Record:
        """Return the record with this rank's unread updates in it. This needs no other rank."""
        record, updates = self.record, self.monitor.unread()
        return replace(
            record,
            history=record.history.extended(history_rows(updates)),
            spike_steps=record.spike_steps + [update.step for update in updates if update.is_spike],
            norm_levels=self.monitor.spikes.as_data(),
        )

    def ends_high(self) -> bool:
        """Whether this rank's latest losses are up or not finite. This needs no other rank."""
        history = self.current_record().history
        is_high = self._judges_rises() and detector.ends_high(history)
        return bool(self._probe or history.not_finite or is_high)

    def after_training(self) -> None:
        """Make the last check, and warn of a failure that came too late to be judged."""
        self.check(reads_the_weights=True, is_final=True)
        if self._judges_rises() and (rise := detector.late_collapse(self.record.history)) is not None:
            self._once.warn(
                f"The loss has risen from {rise.best:.3g} to {rise.level:.3g} in the last updates, too late for the"
                " guard to tell why. The model may be broken."
            )

    def close(self, has_failed: bool) -> None:
        """Report on the fit, and let go of everything."""
        self.patches.close()
        self.monitor.close()
        self.points.drop_after(-math.inf)
        with suppress(RuntimeError):  # the device may be gone, and the user has to see the first error
            vars(self.record).update(vars(self.current_record()))
        self._trace.log(self._trainer, self.record.rollbacks[self._earlier_rollbacks :])
        report.list_the_spikes(self.record.spike_steps[self._earlier_spikes :])
        if not has_failed:
            self.ranks.close()
