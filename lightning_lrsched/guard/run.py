"""Check the run at intervals during one fit, and decide what to do. All ranks take each decision together.

A "point" is a saved state to roll back to. A "probe" tries a point's weights on the coming batches. An "edit" is a
change that the user's code makes to the weights between two updates, such as a reset or pruning.
"""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_lrsched._lightning.distributed import RankGroup
from lightning_lrsched._lightning.imports import Trainer
from lightning_lrsched._lightning.run_length import batches_done
from lightning_lrsched._lightning.trainer import adapter_for, takes_dataloader_iter
from lightning_lrsched._optim.groups import GroupWatcher, get_parameters
from lightning_lrsched._patches import Patches
from lightning_lrsched._reporting import WarnOnce, draw_and_log, print_info
from lightning_lrsched._snapshot.walk import NeverSaved
from lightning_lrsched._torch_internals import allow_nan_in_bce, is_bce_of_nan
from lightning_lrsched.guard.detector import (
    EXPLOSION,
    EXPLOSIVE_GROWTH,
    HALF_WINDOW,
    NOT_FINITE,
    WINDOW,
    Failure,
    ends_high,
    find_failure,
    late_collapse,
    nonfinite_failure,
    recent_rise,
)
from lightning_lrsched.guard.epoch_means import EpochMeans
from lightning_lrsched.guard.points import RollbackPoints, load_point
from lightning_lrsched.guard.probe import Probe, try_both_weights
from lightning_lrsched.guard.report import LOG_PREFIX, LossCurve, log_counts, print_spikes
from lightning_lrsched.guard.rollback import Recovery
from lightning_lrsched.guard.state import GuardState, Settings
from lightning_lrsched.guard.updates import Update, UpdateRecorder, history_rows, merge_ranks
from lightning_lrsched.guard.weights import Health, HealthCheck

_FREQUENT_CHECKS = 5 * WINDOW  # updates after the start or a rollback, in which the checks come twice as often
_PATIENCE = 5 * WINDOW  # updates in which a run with small updates may recover from an abrupt rise by itself


class _RankReport(NamedTuple):
    """Holds what each rank sends to the other ranks at a check."""

    updates: list[Update]
    is_point_due: bool
    wants_new_baseline: bool
    unfrozen: int
    has_separate_losses: bool


@NeverSaved.register
class GuardRun:
    """Checks the losses every 20 updates, and the weights when the losses look wrong or a point is due.

    Args:
        has_hooks: Returns False while a sandbox has silenced the callback's hooks, as in a range test.

    Attributes:
        wants_new_baseline: Set this to stop judging the run by its earlier losses.
    """

    def __init__(self, trainer: Trainer, settings: Settings, state: GuardState, has_hooks: Callable[[], bool]) -> None:
        self.trainer, self._settings, self.state = trainer, settings, state
        self._has_hooks = has_hooks
        self.patches, self.ranks, self.adapter = Patches(), RankGroup(trainer), adapter_for(trainer)
        self.recorder, self.health = UpdateRecorder(trainer, settings, state, self.is_active), HealthCheck(trainer)
        self.points = RollbackPoints(trainer, self.ranks, state, self.recorder, settings.checkpoint_dir)
        self._recovery = Recovery(trainer, settings, state, self.points)
        self.epoch_means, self._curve, self._warn = EpochMeans(trainer), LossCurve(), WarnOnce()
        self._structure: _ModelStructure | None = None
        self._probe: Probe | None = None
        self._earlier_rollbacks, self._earlier_spikes = len(state.rollbacks), len(state.spike_steps)
        self._last_read_step = trainer.global_step
        self._since_rollback = self._since_point = self._dropped_in_a_row = 0
        self._unfrozen, self._weight_norm = -1, math.nan
        self._is_between_updates = True
        self._has_seen_batch = self._has_seen_loss = self._has_separate_losses = self._was_edited = False
        self.is_checking = self.wants_new_baseline = False
        if trainer.world_size == 1 and trainer.lightning_module.automatic_optimization:
            step = partial(self._step_or_retry, trainer.strategy.training_step)
            self.patches.set(vars(trainer.strategy), "training_step", step)
        allow_nan_in_bce(self.patches, trainer.strategy.root_device)

    def is_active(self) -> bool:
        """Return whether the guard is active. It is inactive before the first batch and inside a sandbox."""
        return self._structure is not None and self._has_hooks()

    def before_batch(self, batch: Any, batch_idx: int) -> None:
        """Attach to any new optimizers and weights, and give the batch to a probe that is under way."""
        if self._structure is None or self._structure.may_have_changed():
            self._attach_to_model()
        if self._is_between_updates:
            if self._probe is not None:
                self._continue_probe(self._probe, batch, batch_idx)
            self.recorder.before_update()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before_step(self, announced: Optimizer) -> None:
        """Record the learning rate, and filter the gradient."""
        if (optimizer := self.adapter.stepping_optimizer(announced)) is not None:
            cuts = self._recovery.cuts
            if optimizer is cuts.optimizer:
                self.recorder.lr = cuts.current_lr()
            self.recorder.before_step(optimizer)

    def after_batch(self, outputs: Any) -> None:
        """Record the batch, and check the run if a check is due."""
        self.epoch_means.drop_nan_batches()
        self._is_between_updates = self.recorder.after_batch(outputs)
        self._has_seen_batch = True
        if self._is_between_updates:
            self._since_rollback += 1
            self._since_point += 1
            interval = HALF_WINDOW if self._since_rollback <= _FREQUENT_CHECKS else WINDOW
            follows_edit = self.recorder.has_seen_edit and self.trainer.world_size == 1
            if self._since_rollback % interval == 0 or follows_edit or self.adapter.scaler_is_at_minimum:
                self.check(check_weights=False)

    def _attach_to_model(self) -> None:
        earlier, structure = self._structure, _ModelStructure(self.trainer)
        if earlier is None and not self._has_seen_batch and structure.has_lazy_weights:
            return
        self._recovery.cuts.attach_to_optimizers()
        self.recorder.attach_to_model()
        self._structure = structure
        if earlier is None:
            self._unfrozen = structure.count_unfrozen()
            self._take_first_point()
        elif any(self.ranks.all_gather(structure.ids != earlier.ids)):
            self._retake_points()

    def _take_first_point(self) -> None:
        """Start from the present state, or from the good state in a checkpoint that may be broken."""
        good, self.state.good = self.state.good, None
        if good is not None:
            with self.points.temporarily():
                if (history := load_point(self.trainer, self.ranks, good)) is not None:
                    self.state.history = history
                    self.points.start_over(self._measure_health().norm, good["step"])
            if history is None:
                self.points.restart_histories(0.0)
        self._measure_health()
        if not self.points.good:
            self.points.start_over(self._weight_norm)

    def _retake_points(self) -> None:
        """Retake the points after weights or optimizers were added. If a failure may have begun, use good weights."""
        self.check(check_weights=True)
        good, may_be_failing = self.points.latest, self._may_be_failing()
        self._probe = None
        if good is None or not may_be_failing:
            self.points.start_over(self._weight_norm)
            return
        with self.points.temporarily(good):
            self.points.start_over(good.weight_norm, good.step)

    def check(self, check_weights: bool, is_final: bool = False) -> None:
        """Read the latest updates, and act on them. Pass `check_weights` before validation or a checkpoint."""
        if self._structure is not None:
            self.is_checking = True
            try:
                self._check(check_weights, is_final)
            finally:
                self.is_checking = False

    def _check(self, check_weights: bool, is_final: bool) -> None:
        began = time.monotonic()
        updates, is_point_due = self._read_updates()
        looks_healthy = not self._may_be_failing()
        can_confirm = self.points.unconfirmed is None or self._since_point >= HALF_WINDOW
        wants_point = is_point_due and can_confirm and not check_weights
        nonfinite = [each for each in updates if not math.isfinite(sum(each.losses) + each.gradient_norm)]
        if check_weights or wants_point or nonfinite or self._was_edited or not looks_healthy:
            health = self._measure_health()
            if not health.has_finite_weights:
                broken = self._nonfinite_failure()
                # Without the filter, a bad batch reaches the weights, and no lower rate would have kept it out.
                is_bad_batch = nonfinite and math.isfinite(nonfinite[0].weight_norm) and broken.is_abrupt
                self._roll_back(broken, lower_lr=not is_bad_batch or self._settings.spike_threshold is not None)
                return
            if (nonfinite or not health.has_finite_buffers) and self.points.latest is not None:
                self.points.latest.state.repair()
        if self._probe is None and (failure := self._find_failure(is_final)) is not None:
            self._diagnose(failure, is_final)
        elif looks_healthy and self._was_edited and not self._has_norm_exploded():
            self._was_edited = False
            self.points.start_over(self._weight_norm)  # an older point would undo the edit
        elif looks_healthy and can_confirm and self._recent_rise() is None:
            # No point is taken during any rise, since a probe needs a point from before the rise.
            self.points.confirm()
            if wants_point:
                self.points.take(self._weight_norm, began)
                self._since_point = 0

    def _read_updates(self) -> tuple[list[Update], bool]:
        """Add all ranks' updates to the state. Return the updates, and whether a point is due on all ranks."""
        assert self._structure is not None
        own = _RankReport(
            self.recorder.pop_updates(),
            self.points.is_due(),
            self.wants_new_baseline,
            self._structure.count_unfrozen(),
            self.recorder.has_separate_losses,
        )
        reports: list[_RankReport] = self.ranks.all_gather(own)
        updates = merge_ranks([each.updates for each in reports])
        has_separate_losses = any(each.has_separate_losses for each in reports)
        if has_separate_losses and self._detects_rises() and self._settings.monitor is None:
            print_info(
                f"{LOG_PREFIX}: the optimizers have losses of their own, as in a GAN, so only NaN and inf count."
            )
        self._has_separate_losses = has_separate_losses
        self._extend_history(updates, max(each.unfrozen for each in reports))
        if any(each.wants_new_baseline for each in reports):
            self.points.restart_histories(None)
            self._probe, self.wants_new_baseline = None, False
        self._count_spikes(updates)
        if len(rows := history_rows(updates)):
            self._has_seen_loss = True
            self._curve.add(rows, self._last_read_step, self.trainer.global_step)
            self._recovery.cuts.warn_if_overwritten(max(update.lr for update in updates))
        elif self._since_rollback >= WINDOW and not self._has_seen_loss:
            self.recorder.loss_source.check_monitor()
        self._last_read_step = self.trainer.global_step
        return updates, all(each.is_point_due for each in reports)

    def _extend_history(self, updates: list[Update], unfrozen: int) -> None:
        """Add the updates. After an edit of the weights or an unfreezing, the earlier losses no longer count."""
        edits = [index for index, update in enumerate(updates) if update.is_edit]
        has_changed, self._unfrozen = bool(edits) or unfrozen > self._unfrozen, unfrozen
        split = max(edits, default=0)
        self.state.history = self.state.history.extended(history_rows(updates[:split]))
        if has_changed and not self._may_be_failing():  # an edit does not excuse a rise that came before it
            self.points.restart_histories(0.0)
            self._was_edited = True
        self.state.history = self.state.history.extended(history_rows(updates[split:]))

    def _count_spikes(self, updates: list[Update]) -> None:
        for update in updates:  # a scaler's overflows do not count, since they end once it has found its scale
            is_dropped = update.is_spike and not math.isfinite(update.gradient_norm)
            self._dropped_in_a_row = self._dropped_in_a_row + 1 if is_dropped else 0
        if steps := [update.step for update in updates if update.is_spike]:
            self.state.spike_steps += steps
            log_counts(self.trainer, spikes=len(self.state.spike_steps))

    def _measure_health(self) -> Health:
        """Check the weights of all ranks, and keep their norm."""
        weights, buffers, norms = zip(*self.ranks.all_gather(self.health.measure()), strict=True)
        self._weight_norm = math.hypot(*norms)
        return Health(all(weights), all(buffers), self._weight_norm)

    def _detects_rises(self) -> bool:
        return self._settings.detect_jumps and (self._settings.monitor is not None or not self._has_separate_losses)

    def _has_norm_exploded(self) -> bool:
        """Return whether the last measured norm of the weights is ten times that of the last good point."""
        good = self.points.latest
        return good is not None and self._weight_norm > EXPLOSIVE_GROWTH * good.weight_norm > 0

    def _may_be_failing(self) -> bool:
        """Return whether a failure may have begun, so that the present state must not count as good."""
        rise = self._recent_rise()
        is_suspect = rise is not None and (rise.is_suspect or self._has_norm_exploded())
        return bool(self._probe or self.state.history.not_finite or is_suspect)

    def _recent_rise(self) -> Failure | None:
        return recent_rise(self.state.history) if self._detects_rises() else None

    def _nonfinite_failure(self) -> Failure:
        return nonfinite_failure(self.state.history, batches_done(self.trainer))

    def _find_failure(self, is_final: bool) -> Failure | None:
        history, has_exploded = self.state.history, self._has_norm_exploded()
        is_stuck = max(history.not_finite, self._dropped_in_a_row) >= WINDOW or self.adapter.scaler_is_at_minimum
        if is_stuck or history.not_finite:
            failure = self._nonfinite_failure()
            if is_stuck or failure.has_large_updates or (has_exploded and history.not_finite > 1):
                return failure
        return find_failure(history, is_urgent=is_final or has_exploded) if self._detects_rises() else None

    def _diagnose(self, failure: Failure, is_final: bool) -> None:
        """Roll back, accept the rise as the new level, wait, or start a probe to find out which is right."""
        is_finite, has_exploded = failure.cause != NOT_FINITE, self._has_norm_exploded()
        is_ignored = 0 < failure.rise <= self.state.ignored_rise
        # A probe needs a loss that the earlier weights can beat, and time: at its minimal scale, DeepSpeed raises.
        needs_no_probe = (
            failure.rise == 0 or self.adapter.scaler_is_at_minimum or (failure.has_large_updates and not is_finite)
        )
        is_recent = (self.state.history.batches > failure.onset).sum() < _PATIENCE
        may_recover = is_finite and is_recent and not failure.has_large_updates and failure.cause != EXPLOSION
        if is_finite and (is_ignored or not (failure.is_suspect or has_exploded)):
            self._recovery.accept(failure)
        elif has_exploded or needs_no_probe:
            self._roll_back(failure)
        elif may_recover or (is_final and failure.cause != EXPLOSION):
            return
        elif not (is_final or takes_dataloader_iter(self.trainer)) and (point := self.points.before(failure.onset)):
            self._probe = Probe(failure, point, self.state.history)
        else:
            self._conclude(failure, is_caused_by_data=not failure.has_large_updates)

    def _continue_probe(self, probe: Probe, batch: Any, batch_idx: int) -> None:
        self.points.drop_unconfirmed()
        losses = try_both_weights(self.trainer, self.ranks, probe.point, self._settings, batch, batch_idx)
        is_caused_by_data = False if losses is None else probe.is_caused_by_data(*losses)
        if is_caused_by_data is not None:
            self._read_updates()
            self._conclude(probe.failure, is_caused_by_data)

    def _conclude(self, failure: Failure, is_caused_by_data: bool) -> None:
        self._probe = None
        if not is_caused_by_data:
            self._roll_back(failure)
        elif failure.cause != NOT_FINITE:
            self._recovery.accept(failure)
        else:
            self._wait_for_finite_batches()

    def _wait_for_finite_batches(self) -> None:
        """Keep skipping updates, since neither a rollback nor a cut cures the data."""
        count, self._dropped_in_a_row = self.state.history.not_finite, 0
        advice = "Look for NaN in the data, and for a loss that divides by 0, or takes the root or logarithm of 0."
        if count >= WINDOW * (self._settings.max_rollbacks + 1):
            raise RuntimeError(f"The last {count} losses were not finite, though the weights are. {advice}")
        skipped = f"The guard has skipped {WINDOW} updates in a row, whose gradients were not finite."
        self._warn("skips", f"{skipped} {advice}")
        if self.points.latest is not None:
            self.points.latest.state.restore_scaler()  # each skip has halved its scale

    def _roll_back(self, failure: Failure, lower_lr: bool = True) -> None:
        self._probe, self._was_edited = None, False
        self._since_rollback = self._dropped_in_a_row = 0
        self._recovery.roll_back(failure, lower_lr)
        self._measure_health()

    def _step_or_retry(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run `training_step`. If it raises because the weights are broken, roll back and run it again."""
        try:
            return step(*args, **kwargs)
        except (ValueError, RuntimeError, AssertionError, FloatingPointError) as error:
            if self.is_active() and is_bce_of_nan(error):  # other losses return NaN, and their update is dropped
                weights = self.trainer.lightning_module.parameters()
                return math.nan * sum(weight.sum() for weight in weights if weight.requires_grad)
            rollbacks = len(self.state.rollbacks)
            if self.is_active():
                self.check(check_weights=True)
                if self._has_norm_exploded() and len(self.state.rollbacks) == rollbacks:
                    self._roll_back(self._nonfinite_failure())
            if len(self.state.rollbacks) == rollbacks:
                raise
        return step(*args, **kwargs)

    def current_state(self) -> GuardState:
        """Return the state with this rank's unread updates added, without communicating with other ranks."""
        state, updates = self.state, self.recorder.peek_updates()
        return replace(
            state,
            history=state.history.extended(history_rows(updates)),
            spike_steps=state.spike_steps + [update.step for update in updates if update.is_spike],
            norm_levels=self.recorder.spikes.to_dict(),
        )

    def ends_high(self) -> bool:
        """Return whether this rank's latest losses are up or not finite, without communicating with other ranks."""
        history = self.current_state().history
        is_high = self._detects_rises() and ends_high(history)
        return bool(self._probe or history.not_finite or is_high)

    def on_train_end(self) -> None:
        """Make the last check, and warn of a failure that came too late to be judged."""
        self.check(check_weights=True, is_final=True)
        if self._detects_rises() and (rise := late_collapse(self.state.history)) is not None:
            self._warn(
                "late",
                f"The loss has risen from {rise.best:.3g} to {rise.level:.3g} in the last updates, too late for the"
                " guard to tell why. The model may be broken.",
            )

    def on_lr_change(self) -> None:
        """Do nothing, since the guard reads the rate anew at each update."""

    def close(self, has_failed: bool) -> None:
        """Report on the fit, undo the patches, and free the points."""
        self.patches.close()
        self.recorder.close()
        self.points.drop_after(-math.inf)
        with suppress(RuntimeError):  # the device may be gone, and the user has to see the first error
            vars(self.state).update(vars(self.current_state()))
        if rollbacks := self.state.rollbacks[self._earlier_rollbacks :]:
            draw = partial(self._curve.draw, rollbacks)
            draw_and_log(self.trainer, f"{LOG_PREFIX}/run", "the figure of the rollbacks", draw)
        print_spikes(self.state.spike_steps[self._earlier_spikes :])
        if not has_failed:
            self.ranks.close()


class _ModelStructure:
    """Records which weights and optimizers a run has."""

    def __init__(self, trainer: Trainer) -> None:
        self._module, self._adapter = trainer.lightning_module, adapter_for(trainer)
        self._watchers = list(map(GroupWatcher, self._adapter.optimizers))
        # A reference to each state keeps a later optimizer's state from getting the same id.
        self._states = [getattr(optimizer, "state", optimizer) for optimizer in self._adapter.optimizers]
        self.ids = [*map(id, self._module.parameters()), *map(id, self._states)]

    @property
    def has_lazy_weights(self) -> bool:
        return any(map(nn.parameter.is_lazy, (*self._module.parameters(), *self._module.buffers())))

    def may_have_changed(self) -> bool:
        """Return whether an optimizer or a group was added or replaced. This is cheap enough for every batch."""
        present = self._adapter.optimizers
        for watcher, optimizer in zip(self._watchers, present, strict=False):
            if watcher.optimizer is not optimizer or watcher.has_changed():
                return True
        return len(present) != len(self._watchers)

    def count_unfrozen(self) -> int:
        return sum(weight.requires_grad for watcher in self._watchers for weight in get_parameters(watcher.optimizer))
