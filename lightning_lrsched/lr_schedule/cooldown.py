"""Start a cooldown on demand or before a stop, and stop the Trainer when the schedule is finished."""

import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from lightning_lrsched._lightning.distributed import default_store
from lightning_lrsched._lightning.imports import EarlyStopping, ModelCheckpoint, Trainer
from lightning_lrsched._lightning.run_length import batches_done, has_reached_limit, position_in_run
from lightning_lrsched._lightning.trainer import find_callbacks
from lightning_lrsched._optim.base_lr import our_base_lrs
from lightning_lrsched._patches import Patches
from lightning_lrsched._reporting import print_info
from lightning_lrsched.lr_schedule.base import ScheduleRun
from lightning_lrsched.lr_schedule.controller import Cooldown, LRController
from lightning_lrsched.lr_schedule.diagnostics import warn_of_cut_cooldown
from lightning_lrsched.schedules.clocks import BATCH, CLOCKS, EPOCH, GLOBAL_STEP, STEP, TIME, Clock, UnknownLengthError
from lightning_lrsched.schedules.durations import DurationLike, parse_duration

SWA_WARNING = (
    "`StochasticWeightAveraging` has taken over the rate, so `cool_down` and `stop_at_total` have no effect"
    " from here on. Start it later, or leave them out."
)
_HIGH_SHARE_AT_STOP = 0.2  # a stop this far above the end, as a share of the peak, gets a hint
_CONFIRMATION_POLLS = 30  # of 0.1 s each, since another rank may reach its call later


class CooldownRequest(NamedTuple):
    """The arguments of `cool_down`."""

    duration: DurationLike
    stop: bool


class CooldownManager:
    """Decides when the controllers of one run start to cool down, and when that run stops.

    Attributes:
        request: A cooldown that waits for the present update to end.
        may_stop: Whether the schedule may ever stop the Trainer.
        unconfirmed_call: The store's key and the `global_step` of a call of `cool_down` that all ranks must have made.
    """

    def __init__(
        self, run: ScheduleRun, controllers: Mapping[int, LRController], prefix: str, saved_request: Any
    ) -> None:
        self._run, self._controllers, self._trainer, self._prefix = run, controllers, run.trainer, prefix
        self.request = CooldownRequest(*saved_request) if saved_request else None
        self.may_stop = run.settings.stop_at_total or self.cooldown is not None
        self.unconfirmed_call: tuple[str, int] | None = None
        if self.cooldown is not None:
            run.progress.measure(CLOCKS[self.cooldown.clock])

    @property
    def _controller(self) -> LRController:
        return next(iter(self._controllers.values()))

    @property
    def cooldown(self) -> Cooldown | None:
        return self._controller.cooldown

    @property
    def is_finished(self) -> bool:
        """Whether the schedule wants the Trainer to stop."""
        if self.request is not None:
            return False
        if (cooldown := self.cooldown) is not None:
            return cooldown.stop and cooldown.progress == 1
        return self._run.settings.stop_at_total and self._run.plan.main.has_reached_total(self._run.progress.counts)

    def stop_if_finished(self) -> None:
        """Keep a resumed run from training on past the end of its schedule."""
        if self.is_finished:
            self._trainer.should_stop = True
            what = "its cooldown" if self.cooldown else "the schedule's `total`"
            self._run.warn(
                "finished",
                f"The run has already finished {what}, so it stops at once. To train on, resume an earlier checkpoint,"
                " or give the callback a new curve with `restart=True`.",
            )

    def add_request(self, request: CooldownRequest) -> bool:
        """Queue the request and return True, unless it repeats the running cooldown, as a requeued job does."""
        run, trainer = self._run, self._trainer
        if not run.is_active:
            run.warn("cooldown", SWA_WARNING)
            return False
        if self.cooldown and parse_duration(self.cooldown.duration) == parse_duration(request.duration):
            self.request = None
            for cooldown in filter(None, (each.cooldown for each in self._controllers.values())):
                cooldown.stop = request.stop
            return False
        clock, _ = self._count_ticks(request.duration)
        if trainer.world_size > 1:  # through the store, since a lone rank would wait for ever in a collective
            key = f"lightning_lrsched/cool_down/{trainer.global_step}/{request.duration}"
            default_store().add(key, 1)
            self.unconfirmed_call = key, trainer.global_step
        run.progress.measure(clock, at_once=batches_done(trainer) > run.first_batch)
        self.request = request
        return True

    def confirm_call(self) -> None:
        """Once an update has brought the ranks together, raise unless all of them have called `cool_down`."""
        assert self.unconfirmed_call is not None
        key, step = self.unconfirmed_call
        if self._trainer.global_step <= step + len(self._trainer.optimizers):
            return
        for _ in range(_CONFIRMATION_POLLS):
            if default_store().add(key, 0) % self._trainer.world_size == 0:
                self.unconfirmed_call = None
                return
            time.sleep(0.1)
        raise RuntimeError(
            "`cool_down` was not called on every rank alike, so their replicas would drift apart. Call it on all"
            " ranks, and log a metric that decides it with `sync_dist=True`."
        )

    def _count_ticks(self, duration: DurationLike) -> tuple[Clock, int]:
        """Return the clock and ticks of a cooldown. It moves on every update, even if the curve moves by epoch."""
        main, run = self._run.plan.main, self._run.plan.expected
        amount, unit = parse_duration(duration)
        clock = CLOCKS.get(unit, main.timing.clock)
        if unit == "share":
            clock, total = main.end
            if main.timing.total is None and not main.follows_progress:
                clocks = (main.timing.clock, STEP, BATCH, EPOCH, GLOBAL_STEP, TIME)
                clock = next((each for each in clocks if each.length(run)), main.timing.clock)
                total = clock.length(run)
            if total is None:
                raise UnknownLengthError(
                    f"`cool_down({duration!r})` is a share of the run, but {clock.why_unknown(run)}."
                    " Write a length, such as '500 steps' or '10 min'."
                )
            amount *= total
        if clock is not EPOCH:
            return clock, math.ceil(amount)
        return BATCH, math.ceil(amount * (run.batches_per_epoch or self._estimate_epoch_length(duration)))

    def _estimate_epoch_length(self, duration: DurationLike) -> int:
        """Return the batches in an epoch of a loader without a length."""
        epochs, batches, _ = position_in_run(self._trainer)
        batches = round((batches_done(self._trainer) - batches) / epochs) if epochs else batches
        if not batches:
            raise UnknownLengthError(f"`cool_down({duration!r})` needs an epoch's length, and the loader has none.")
        if not (epochs or self._trainer.is_last_batch):
            self._run.warn(
                "epoch",
                f"`cool_down` needs an epoch's length, and the loader has none, so it takes the {batches} batches so"
                " far. Give the cooldown in steps, tokens or time.",
            )
        return batches

    def start_if_between_updates(self) -> None:
        run, request, counts = self._run, self.request, self._run.progress.counts
        if request is None or run.progress.window_is_open or not run.progress.is_up_to_date:
            return
        self.request, self.may_stop = None, True
        clock, ticks = self._count_ticks(request.duration)
        run.progress.measure(clock)
        # Under `cool_down_before_stop`, the fall speeds up to finish before the run's limits.
        ends = self._run_ends() if run.settings.cool_down_before_stop else {}
        deadlines = {name: [counts[name], end] for name, end in ends.items() if end > counts[name]}
        if (own := deadlines.pop(clock.name, None)) is not None:
            ticks = min(ticks, own[1] - own[0])
        for controller in self._controllers.values():
            controller.start_cooldown(Cooldown(*request, clock.name, counts[clock.name], ticks, deadlines=deadlines))
        self._report_start(max(self._controllers.values(), key=lambda each: each.base_lr))

    def _report_start(self, controller: LRController) -> None:
        """Print the new cooldown. Warn if it starts at rate 0, or if the run is too short for it."""
        cooldown, base, warn = controller.cooldown, controller.base_lr, self._run.warn
        assert cooldown is not None
        clock = CLOCKS[cooldown.clock]
        length = clock.length(controller.plan.expected)
        top, bottom = (share * (base or 1) for share in cooldown.falls[our_base_lrs(controller.optimizer).index(base)])
        then = ", and then the run stops" if cooldown.stop else ""
        print_info(
            f"{self._prefix}: cooling down from {top:.3g} to {bottom:.3g} over {clock.format(cooldown.ticks)}{then}"
        )
        if not any(start for start, _ in cooldown.falls):
            warn(
                "zero",
                "`cool_down` has begun at rate 0, so nothing will be learnt. Call it after the warmup has begun and"
                " before the curve ends. To branch from a checkpoint, pass `ckpt_path` to `fit`.",
            )
        elif length is not None and cooldown.start + cooldown.ticks > length:
            warn_of_cut_cooldown(warn, f"will end {clock.format(max(length - cooldown.start, 0))} into", cooldown)

    def _run_ends(self) -> dict[str, int]:
        """Return the count at which the run ends, for each clock on which that is known."""
        plan = self._run.plan
        ends = {clock.name: clock.length(plan.expected) for clock in (STEP, BATCH, GLOBAL_STEP)}
        clock, total = plan.main.end
        if plan.settings.stop_at_total and total is not None:
            end = plan.origin[clock.name] + (plan.main.real_total or 0 if plan.main.pace else total)
            ends[clock.name] = min(end, ends.get(clock.name) or end)
        return {name: end for name, end in ends.items() if end is not None}

    def _is_above_end(self, margin: float = 0.0) -> bool:
        """Return whether the rate is above a cooldown's end by more than this share of the peak."""
        first = self._controller
        return first.highest_lr > first.cooldown_end_lr(first.base_lr) * (1 + 1e-9) + margin * first.peak_lr

    def request_before_stop(self) -> CooldownRequest | None:
        """Return the cooldown that has to begin or go on if the run is stopped now."""
        run = self._run
        duration, updates = run.settings.cool_down_before_stop, run.progress.updates.count
        if duration is None or not run.is_active or not updates:
            return None
        if self.request is not None:
            return self.request._replace(stop=True)
        if self.cooldown is not None:
            return CooldownRequest(self.cooldown.duration, stop=True) if self.cooldown.progress < 1 else None
        has_room = all(run.progress.counts[name] < end for name, end in self._run_ends().items())
        if not (has_room and self._is_above_end()):
            return None
        amount, unit = parse_duration(duration)
        return CooldownRequest(f"{math.ceil(amount * updates)} steps" if unit == "share" else duration, stop=True)

    @property
    def has_cooled_before_stop(self) -> bool:
        return bool(self._run.settings.cool_down_before_stop and self.cooldown and self.cooldown.progress == 1)

    @property
    def ends_the_run(self) -> bool:
        """Whether this schedule itself stops the Trainer, so that no other schedule may postpone the stop."""
        return self.is_finished and not self.has_cooled_before_stop

    def on_train_end(self) -> None:
        """Suggest `cool_down_before_stop` if a stop has cut the run off at a high rate."""
        is_plain_stop = self._trainer.should_stop and not (self.cooldown or self._run.settings.cool_down_before_stop)
        is_high = is_plain_stop and not self.is_finished and self._is_above_end(_HIGH_SHARE_AT_STOP)
        if is_high and can_postpone_stop(self._trainer):
            lr = max(controller.highest_lr for controller in self._controllers.values())
            print_info(
                f"{self._prefix}: the run was stopped while the rate was still {lr:.3g}. With"
                " `cool_down_before_stop='10%'` it would decay first, which often lowers the validation loss."
            )


def intercept_stops(patches: Patches, trainer: Trainer, on_stop: Callable[[], None]) -> None:
    """Call `on_stop` whenever Lightning is about to act on `should_stop`, which `on_stop` may then clear.

    A hook could not do this, because `EarlyStopping` and the module's own hooks run after all other callbacks.
    """

    def call_and_check(method: Callable[..., None], *args: Any) -> None:
        method(*args)
        if is_stopping(trainer):
            on_stop()

    fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    methods = {fit_loop: ("on_advance_start", "on_advance_end"), epoch_loop: ("advance", "on_advance_end")}
    for loop, names in methods.items():
        for name in names:
            patches.set(vars(loop), name, partial(call_and_check, getattr(loop, name)))


def is_stopping(trainer: Trainer) -> bool:
    """Return whether a stop has been asked for, and neither `min_epochs` nor `min_steps` holds it back."""
    return trainer.should_stop and trainer.fit_loop._can_stop_early


def can_postpone_stop(trainer: Trainer) -> bool:
    """Return False if the Trainer has reached a limit, or if `EarlyStopping` has found that the run has diverged."""
    has_diverged = any(_sees_divergence(each, trainer) for each in find_callbacks(trainer, EarlyStopping))
    return not (has_diverged or has_reached_limit(trainer))


def _sees_divergence(stopping: EarlyStopping, trainer: Trainer) -> bool:
    if (logged := trainer.callback_metrics.get(stopping.monitor)) is None:
        return False
    value, limit, sign = float(logged), stopping.divergence_threshold, 1 if stopping.mode == "min" else -1
    return (stopping.check_finite and not math.isfinite(value)) or (limit is not None and sign * value > sign * limit)


def save_periodic_checkpoints(trainer: Trainer) -> None:
    """Save the final weights with each `ModelCheckpoint` that would otherwise wait for a later step, epoch or time."""
    for each in find_callbacks(trainer, ModelCheckpoint):
        is_periodic = each._every_n_epochs > 1 or each._every_n_train_steps > 0 or each._train_time_interval
        if is_periodic and not each._should_skip_saving_checkpoint(trainer):
            candidates = each._monitor_candidates(trainer)
            candidates["epoch"] = candidates["epoch"] - 1  # Lightning has counted the last epoch as finished by now
            each._save_topk_checkpoint(trainer, candidates)
            each._save_last_checkpoint(trainer, candidates)
