"""The guard during one fit: when it checks the run, and what it decides. All ranks take each decision together."""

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
from lightning_lrsched._reporting import WarnOnce, print_info
from lightning_lrsched._snapshot.walk import NeverSaved
from lightning_lrsched._torch_internals import allow_nan_in_bce, is_bce_of_nan
from lightning_lrsched.guard.detector import (
    EXPLOSION,
    EXPLOSIVE_GROWTH,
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
from lightning_lrsched.guard.monitor import Update, UpdateMonitor, history_rows, merge_ranks
from lightning_lrsched.guard.points import RollbackPoints, load_point
from lightning_lrsched.guard.probe import Probe, try_both_weights
from lightning_lrsched.guard.report import LOG_PREFIX, LossCurve, log_spikes, print_spikes
from lightning_lrsched.guard.rollback import Recovery
from lightning_lrsched.guard.state import GuardState, Settings
from lightning_lrsched.guard.weights import Health, HealthCheck

_EARLY = 5 * WINDOW  # updates after the start or a rollback, in which the checks come twice as often
_PATIENCE = 5 * WINDOW  # updates in which a run with small updates may recover from an abrupt rise by itself


class _RankReport(NamedTuple):
    """What each rank sends to the others at a check."""

    updates: list[Update]
    can_afford_point: bool
    wants_new_baseline: bool
    unfrozen: int
    has_separate_losses: bool


@NeverSaved.register
class GuardRun:
    """Checks the losses every 20 updates, and the weights when there is cause to.

    Args:
        has_hooks: Tells whether the callback's hooks are on, which they are not inside a range test.

    Attributes:
        wants_new_baseline: Set this to stop judging the run by its earlier losses.
    """

    def __init__(self, trainer: Trainer, settings: Settings, state: GuardState, has_hooks: Callable[[], bool]) -> None:
        self._trainer, self._settings, self.state = trainer, settings, state
        self._has_hooks = has_hooks
        self.patches, self.ranks, self._adapter = Patches(), RankGroup(trainer), adapter_for(trainer)
        self.monitor, self.health = UpdateMonitor(trainer, settings, state, self.is_on), HealthCheck(trainer)
        self.points = RollbackPoints(trainer, self.ranks, state, self.monitor, settings.checkpoint_dir)
        self._recovery = Recovery(trainer, settings, state, self.points)
        self.epoch_means, self._curve, self._warn = EpochMeans(trainer), LossCurve(), WarnOnce()
        self._layout: _Layout | None = None
        self._probe: Probe | None = None
        self._earlier_rollbacks, self._earlier_spikes = len(state.rollbacks), len(state.spike_steps)
        self._read_at = self._update_began_at = trainer.global_step
        self._updates = self._since_rollback = self._since_point = self._dropped_in_a_row = 0
        self._unfrozen, self._weight_norm = -1, math.nan
        self._is_between_updates = True
        self._has_had_a_batch = self._has_had_a_loss = self._has_separate_losses = self._was_edited = False
        self.is_checking = self.wants_new_baseline = False
        if trainer.world_size == 1 and trainer.lightning_module.automatic_optimization:
            step = partial(self._step_or_retry, trainer.strategy.training_step)
            self.patches.set(vars(trainer.strategy), "training_step", step)
        allow_nan_in_bce(self.patches, trainer.strategy.root_device)

    def is_on(self) -> bool:
        """Whether the guard is active, which it is not before the first batch or inside a sandbox."""
        return self._layout is not None and self._has_hooks()

    def before_batch(self, batch: Any, batch_idx: int) -> None:
        """Take in new optimizers and weights, and go on with a probe."""
        if self._layout is None or self._layout.may_have_changed():
            self._attach_to_model()
        if self._is_between_updates:
            if self._probe is not None:
                self._continue_the_probe(self._probe, batch, batch_idx)
            self._update_began_at = self._trainer.global_step
            self.monitor.before_update()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before_step(self, announced: Optimizer) -> None:
        """Note the learning rate, and filter the gradient."""
        if (optimizer := self._adapter.stepping_optimizer(announced)) is not None:
            cuts = self._recovery.cuts
            if optimizer is cuts.first:
                self.monitor.rate = cuts.present_lr()
            self.monitor.before_step(optimizer)

    def after_batch(self, outputs: Any) -> None:
        """Check the run, if that is due."""
        self.epoch_means.drop_nan_batches()
        self._is_between_updates = self.monitor.after_batch(outputs, self._update_began_at)
        self._has_had_a_batch = True
        if self._is_between_updates:
            self._updates += 1
            self._since_rollback += 1
            self._since_point += 1
            is_due = self._since_rollback % (WINDOW // 2 if self._since_rollback <= _EARLY else WINDOW) == 0
            follows_an_edit = self.monitor.has_seen_an_edit and self._trainer.world_size == 1
            if is_due or follows_an_edit or self._adapter.scaler_is_at_minimum:
                self.check(reads_the_weights=False)

    def _attach_to_model(self) -> None:
        earlier, layout = self._layout, _Layout(self._trainer)
        if earlier is None and not self._has_had_a_batch and layout.has_lazy_weights:
            return
        self._recovery.cuts.attach_to_optimizers()
        self.monitor.attach_to_model()
        self._layout = layout
        if earlier is None:
            self._unfrozen = layout.count_unfrozen()
            self._take_the_first_point()
        elif any(self.ranks.all_gather(layout.ids != earlier.ids)):
            self._retake_the_points()

    def _take_the_first_point(self) -> None:
        """Start from the present state, or from the good state that a checkpoint in doubt has brought."""
        good, self.state.good = self.state.good, None
        if good is not None:
            with self.points.temporarily():
                if (history := load_point(self._trainer, self.ranks, good)) is not None:
                    self.state.history = history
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
        updates, can_afford_a_point = self._read_updates()
        looks_healthy = not self._may_be_failing()
        is_confirmed = self.points.unconfirmed is None or self._since_point >= WINDOW // 2
        wants_a_point = can_afford_a_point and is_confirmed and not reads_the_weights
        bad = [each for each in updates if not math.isfinite(sum(each.losses) + each.gradient_norm)]
        if reads_the_weights or wants_a_point or bad or self._was_edited or not looks_healthy:
            health = self._check_health()
            if not health.has_finite_weights:
                broken = nonfinite_failure(self.state.history, batches_done(self._trainer))
                # Without the filter, a bad batch reaches the weights, and no lower rate would have kept it out.
                is_a_bad_batch = bad and math.isfinite(bad[0].weight_norm) and broken.is_abrupt
                self._roll_back(broken, cuts_the_rate=not is_a_bad_batch or self._settings.spike_threshold is not None)
                return
            if (bad or not health.has_finite_buffers) and self.points.latest is not None:
                self.points.latest.state.repair()
        if self._probe is None and (failure := self._find_failure(is_final)) is not None:
            self._diagnose(failure, is_final)
        elif looks_healthy and self._was_edited and not self._has_norm_exploded():
            self._was_edited = False
            self.points.start_over(self._weight_norm)  # an older point would undo the edit
        elif looks_healthy and is_confirmed and self._recent_rise() is None:
            # No point is taken during any rise, since a probe needs a point from before the rise.
            self.points.confirm()
            if wants_a_point:
                self.points.take(self._weight_norm, began)
                self._since_point = 0

    def _read_updates(self) -> tuple[list[Update], bool]:
        """Add all ranks' updates to the state. Return them, and whether all ranks can afford another point."""
        assert self._layout is not None
        own = _RankReport(
            self.monitor.take(),
            self.points.is_due(),
            self.wants_new_baseline,
            self._layout.count_unfrozen(),
            self.monitor.has_separate_losses,
        )
        reports: list[_RankReport] = self.ranks.all_gather(own)
        updates, has_separate_losses = (
            merge_ranks([each.updates for each in reports]),
            any(each.has_separate_losses for each in reports),
        )
        if has_separate_losses and self._judges_rises() and self._settings.monitor is None:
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
            self._has_had_a_loss = True
            self._curve.add(rows, self._read_at, self._trainer.global_step)
            self._recovery.cuts.check(max(update.rate for update in updates))
        elif self._updates >= WINDOW and not self._has_had_a_loss:
            self.monitor.source.check_monitor()
        self._read_at = self._trainer.global_step
        return updates, all(each.can_afford_point for each in reports)

    def _extend_history(self, updates: list[Update], unfrozen: int) -> None:
        """Add the updates. After an edit of the weights or an unfreezing, the earlier losses no longer count."""
        edits = [index for index, update in enumerate(updates) if update.is_edit] or [0] * (unfrozen > self._unfrozen)
        split, self._unfrozen = max(edits, default=0), unfrozen
        self.state.history = self.state.history.extended(history_rows(updates[:split]))
        if edits and not self._may_be_failing():  # an edit does not excuse a rise that came before it
            self.points.restart_histories(0.0)
            self._was_edited = True
        self.state.history = self.state.history.extended(history_rows(updates[split:]))

    def _count_spikes(self, updates: list[Update]) -> None:
        for update in updates:  # a scaler's overflows are no spikes, and end once it has found its scale
            is_dropped = update.is_spike and not math.isfinite(update.gradient_norm)
            self._dropped_in_a_row = self._dropped_in_a_row + 1 if is_dropped else 0
        if steps := [update.step for update in updates if update.is_spike]:
            self.state.spike_steps += steps
            log_spikes(self._trainer, self.state)

    def _check_health(self) -> Health:
        health = Health.of_all(self.ranks.all_gather(self.health.run()))
        self._weight_norm = health.norm
        return health

    def _judges_rises(self) -> bool:
        return self._settings.detect_jumps and (self._settings.monitor is not None or not self._has_separate_losses)

    def _has_norm_exploded(self) -> bool:
        """Whether the weights' norm is ten times that of the last good point, as of the last check of the weights."""
        good = self.points.latest
        return good is not None and self._weight_norm > EXPLOSIVE_GROWTH * good.weight_norm > 0

    def _may_be_failing(self) -> bool:
        """Whether a failure may have begun, so that the present state must not count as good."""
        is_suspect = (rise := self._recent_rise()) and (rise.is_suspect or self._has_norm_exploded())
        return bool(self._probe or self.state.history.not_finite or is_suspect)

    def _recent_rise(self) -> Failure | None:
        return recent_rise(self.state.history) if self._judges_rises() else None

    def _find_failure(self, is_final: bool) -> Failure | None:
        history, has_exploded = self.state.history, self._has_norm_exploded()
        is_stuck = max(history.not_finite, self._dropped_in_a_row) >= WINDOW or self._adapter.scaler_is_at_minimum
        if is_stuck or history.not_finite:
            failure = nonfinite_failure(history, batches_done(self._trainer))
            if is_stuck or failure.has_large_updates or (has_exploded and history.not_finite > 1):
                return failure
        return find_failure(history, is_urgent=is_final or has_exploded) if self._judges_rises() else None

    def _diagnose(self, failure: Failure, is_final: bool) -> None:
        """Roll back, accept the rise as the new level, wait, or start a probe to find out which is right."""
        is_finite, has_exploded = failure.cause != NOT_FINITE, self._has_norm_exploded()
        is_ignored = 0 < failure.rise <= self.state.ignored_rise
        # A probe needs a loss that the earlier weights can beat, and DeepSpeed would raise before it ended.
        needs_no_probe = (
            failure.rise == 0 or self._adapter.scaler_is_at_minimum or (failure.has_large_updates and not is_finite)
        )
        is_recent = (self.state.history.batches > failure.onset).sum() < _PATIENCE
        may_recover = is_finite and is_recent and not failure.has_large_updates and failure.cause != EXPLOSION
        if is_finite and (is_ignored or not (failure.is_suspect or has_exploded)):
            self._recovery.accept(failure)
        elif has_exploded or needs_no_probe:
            self._roll_back(failure)
        elif may_recover or (is_final and failure.cause != EXPLOSION):
            return
        elif not (is_final or takes_dataloader_iter(self._trainer)) and (point := self.points.before(failure.onset)):
            self._probe = Probe(failure, point, self.state.history)
        else:
            self._conclude(failure, is_the_data=not failure.has_large_updates)

    def _continue_the_probe(self, probe: Probe, batch: Any, batch_idx: int) -> None:
        self.points.drop_unconfirmed()
        losses = try_both_weights(self._trainer, self.ranks, probe.point, self._settings, batch, batch_idx)
        if (is_the_data := False if losses is None else probe.blames_the_data(*losses)) is not None:
            self._read_updates()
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
        count, self._dropped_in_a_row = self.state.history.not_finite, 0
        cure = "Look for NaN in the data, and for a loss that divides by 0, or takes the root or logarithm of 0."
        if count >= WINDOW * (self._settings.max_rollbacks + 1):
            raise RuntimeError(f"The last {count} losses were not finite, though the weights are. {cure}")
        self._warn("skips", f"The guard has skipped {WINDOW} updates in a row, whose gradients were not finite. {cure}")
        if self.points.latest is not None:
            self.points.latest.state.restore_scaler()  # each skip has halved its scale

    def _roll_back(self, failure: Failure, cuts_the_rate: bool = True) -> None:
        self._probe, self._since_rollback, self._dropped_in_a_row, self._was_edited = None, 0, 0, False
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
            rollbacks = len(self.state.rollbacks)
            if self.is_on():
                self.check(reads_the_weights=True)
                if self._has_norm_exploded() and len(self.state.rollbacks) == rollbacks:
                    self._roll_back(nonfinite_failure(self.state.history, batches_done(self._trainer)))
            if len(self.state.rollbacks) == rollbacks:
                raise
        return step(*args, **kwargs)

    def current_state(self) -> GuardState:
        """Return the state with this rank's unread updates in it. This needs no other rank."""
        state, updates = self.state, self.monitor.unread()
        return replace(
            state,
            history=state.history.extended(history_rows(updates)),
            spike_steps=state.spike_steps + [update.step for update in updates if update.is_spike],
            norm_levels=self.monitor.spikes.as_data(),
        )

    def ends_high(self) -> bool:
        """Whether this rank's latest losses are up or not finite. This needs no other rank."""
        history = self.current_state().history
        is_high = self._judges_rises() and ends_high(history)
        return bool(self._probe or history.not_finite or is_high)

    def on_train_end(self) -> None:
        """Make the last check, and warn of a failure that came too late to be judged."""
        self.check(reads_the_weights=True, is_final=True)
        if self._judges_rises() and (rise := late_collapse(self.state.history)) is not None:
            self._warn(
                "late",
                f"The loss has risen from {rise.best:.3g} to {rise.level:.3g} in the last updates, too late for the"
                " guard to tell why. The model may be broken.",
            )

    def on_lr_change(self) -> None:
        """Do nothing, since the guard reads the rate anew at each update."""

    def close(self, has_failed: bool) -> None:
        """Report on the fit, and let go of everything."""
        self.patches.close()
        self.monitor.close()
        self.points.drop_after(-math.inf)
        with suppress(RuntimeError):  # the device may be gone, and the user has to see the first error
            vars(self.state).update(vars(self.current_state()))
        self._curve.log(self._trainer, self.state.rollbacks[self._earlier_rollbacks :])
        print_spikes(self.state.spike_steps[self._earlier_spikes :])
        if not has_failed:
            self.ranks.close()


class _Layout:
    """Records which weights and optimizers a run has.

    Attributes:
        ids: The ids of the weights and of the optimizers' state.
    """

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
        """Whether an optimizer or a group was added or replaced. This is cheap enough for every batch."""
        present = self._adapter.optimizers
        for watcher, optimizer in zip(self._watchers, present, strict=False):
            if watcher.optimizer is not optimizer or watcher.has_changed():
                return True
        return len(present) != len(self._watchers)

    def count_unfrozen(self) -> int:
        return sum(weight.requires_grad for watcher in self._watchers for weight in get_parameters(watcher.optimizer))
