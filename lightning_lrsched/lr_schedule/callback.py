"""`LRScheduleCallback` takes the arguments, and starts an `LRScheduleRun` for each fit.

Its base class, in `base.py`, passes the hooks of each batch on to that run.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from typing_extensions import override

from lightning_lrsched._arguments import Count, as_bool, check_sizes, optional
from lightning_lrsched._lightning.callback import LRScheduleInfo, ScheduleShape
from lightning_lrsched._lightning.distributed import on_any_rank
from lightning_lrsched._lightning.imports import LightningModule, Trainer, rank_zero_warn
from lightning_lrsched._lightning.trainer import find_callbacks, get_optimizers, require_restorable
from lightning_lrsched._optim.base_lr import original_base_lrs
from lightning_lrsched._optim.carryover import restore_filled_tensors
from lightning_lrsched._optim.groups import has_lr, select_groups
from lightning_lrsched._optim.selector import OptimizerIndexLike, as_groups, as_optimizer_idx
from lightning_lrsched._reporting import WarnOnce
from lightning_lrsched.lr_schedule.base import Interval, ScheduleCallback
from lightning_lrsched.lr_schedule.checks import check_curve
from lightning_lrsched.lr_schedule.cooldown import (
    CooldownRequest,
    can_postpone_stop,
    intercept_stops,
    is_stopping,
    save_periodic_checkpoints,
)
from lightning_lrsched.lr_schedule.factories import scheduler_entries
from lightning_lrsched.lr_schedule.preview import Preview, Simulation
from lightning_lrsched.lr_schedule.report import remaining_shape
from lightning_lrsched.lr_schedule.run import LRScheduleRun
from lightning_lrsched.lr_schedule.settings import DEFAULT_MONITOR, read_settings
from lightning_lrsched.lr_schedule.state import check_state
from lightning_lrsched.schedules.base import Schedule
from lightning_lrsched.schedules.clocks import MANUAL, BatchSizes
from lightning_lrsched.schedules.durations import DurationLike, as_positive_duration, parse_duration
from lightning_lrsched.schedules.plateau import Plateau

# jsonargparse needs `list` and `tuple` to save a list, and `Any` to accept a config without `T_max` and the like.
Schedulers = list[str] | tuple[dict[str, Any], ...] | str | Callable[[Optimizer], LRScheduler] | Any


class LRScheduleCallback(ScheduleCallback[LRScheduleRun, Preview]):
    """Move an optimizer's rate, momentum and weight decay, with no code in the module.

    Return only the optimizer from `configure_optimizers`. The callback works out the run's length from the Trainer.
    Each group's rate is its base rate, which is normally the peak, times the curve's value.

    The schedule advances in ticks, and by default a tick is one optimizer update. A duration, such as `warmup`, is a
    whole number of ticks or has a unit: "500 steps", "0.5 epochs", "10%", "50k samples", "2B tokens", "90 min".

    >>> from lightning.pytorch import Trainer
    >>> callback = LRScheduleCallback("linear", lr=0.1, warmup="50%")
    >>> callback.preview(4).lr
    [0.0, 0.05, 0.1, 0.05]
    >>> trainer = Trainer(max_epochs=20, callbacks=[callback], logger=False)

    Args:
        schedule: A curve from `lightning_lrsched.schedules`, a function of the progress, or a name: cosine (the
            default), constant, linear, half_cosine, exponential, exponential_growth, polynomial, triangular,
            trapezoid, one_cycle, cosine_restarts, wsd or inverse_sqrt.
        lr: The largest base rate. Groups keep their ratios. By default the optimizer's rates are the bases.
        warmup: How long the rate rises before the curve starts.
        end: The final rate as a share of the peak. For exponential_growth it is an absolute rate.
        total: The length of warmup and curve together. By default the whole run.
        interval: What a tick is: an update (step), a batch, an epoch, or a call of `step()` (manual).
        frequency: The schedule moves on every n-th tick.
        momentum: A number, a curve of absolute values, or a pair that mirrors the rate: the first value where the rate
            is lowest, the second at its peak.
        weight_decay: A curve that multiplies each group's weight decay.
        plateau: A `Plateau`, which lowers the rate when a metric stops improving.
        lr_scheduler: Another library's scheduler in place of `schedule`: an import path, a mapping with `class_path`
            and `init_args`, a function of the optimizer, or a list of several.
        lr_scheduler_kwargs: The arguments of that scheduler. Lengths such as `T_max` can be left out.
        optimizer_idx: The optimizer's index in `trainer.optimizers`, a list of indices, or all. Several optimizers
            keep the ratios of their rates.
        warmup_start: Where the warmup starts, as a share of the peak.
        warmup_shape: How the warmup rises: linear or cosine.
        momentum_interval: The clock of a momentum curve. By default `interval`.
        momentum_total: The length of a momentum curve. By default `total` on the same clock, or else the whole run.
        monitor: The metric for a wrapped `ReduceLROnPlateau` without a `monitor` of its own. With `plateau`, both
            watch the plateau's metric.
        restart: When a checkpoint has another schedule than this callback, start the new curve at its beginning.
        replace_scheduler: Set aside the scheduler that `configure_optimizers` returns for this optimizer, and peak
            where that scheduler would have.
        groups: The groups to move, by index or by their `name` key. By default all.
        count_tokens: A function from a batch to its number of tokens, or its import path. By default they are the
            elements of the batch's `input_ids`, or else of its first tensor. Our other callbacks in the Trainer use
            this function too, unless they have their own.
        stop_at_total: Stop the Trainer once `total` is used up.
        cool_down_for: As training starts or resumes, let the rate decay for this long, and then stop.
        cool_down_before_stop: When `EarlyStopping` or other code sets `trainer.should_stop`, first let the rate decay
            for this long. "10%" means a tenth of the updates made so far.
        end_lr: The final rate of the largest group as an absolute value, in place of `end`.
        warmup_start_lr: The first rate of the largest group's warmup as an absolute value, in place of `warmup_start`.
    """

    _request: CooldownRequest | None = None  # a `cool_down` that waits for training to start
    _configured_lrs: dict[int, float]
    _schedulers: list[Any]

    def __init__(
        self,
        schedule: Schedule | str | Callable[[float], float] | None = None,
        *,
        lr: float | None = None,
        warmup: DurationLike = 0,
        end: float | str | None = None,
        total: DurationLike | None = None,
        interval: Interval = "step",
        frequency: Count = 1,
        momentum: float | tuple[float, float] | Schedule | str | None = None,
        weight_decay: Schedule | str | None = None,
        plateau: Plateau | None = None,
        lr_scheduler: Schedulers | None = None,
        lr_scheduler_kwargs: Mapping[str, Any] | None = None,
        optimizer_idx: OptimizerIndexLike = 0,
        warmup_start: float | str = 0.0,
        warmup_shape: Literal["linear", "cosine"] | str = "linear",
        momentum_interval: Interval | None = None,
        momentum_total: DurationLike | None = None,
        monitor: str = DEFAULT_MONITOR,
        restart: bool = False,
        replace_scheduler: bool = False,
        groups: Sequence[int | str] | int | str | None = None,
        count_tokens: str | Callable[[Any], int] | None = None,
        stop_at_total: bool = False,
        cool_down_for: DurationLike | None = None,
        cool_down_before_stop: DurationLike | None = None,
        end_lr: float | None = None,
        warmup_start_lr: float | None = None,
    ) -> None:
        check_sizes(locals())
        lr_scheduler, groups = scheduler_entries(lr_scheduler), optional(as_groups)("groups", groups)
        self.optimizer_idx = optimizer_idx = as_optimizer_idx("optimizer_idx", optimizer_idx)
        self._set_arguments(locals())
        self._settings = read_settings(self._arguments)
        self._count_tokens = self._settings.count_tokens
        self._configured_lrs = {}
        self._reset()

    @override
    def _reset(self) -> None:
        super()._reset()
        self._schedulers = []

    @property
    def last_lr(self) -> list[float]:
        """The rate of each scheduled group for the next update.

        It is empty before training starts, and in the process that has spawned the ranks.
        """
        return list(self._values().get("lr", ()))

    @property
    def last_momentum(self) -> list[float]:
        """The momentum of each scheduled group that has one, for the next update."""
        return list(self._values().get("momentum", ()))

    @property
    def schedulers(self) -> list[Any]:
        """The schedulers that `lr_scheduler=` has built. It is empty before training starts."""
        return list(_schedulers_of(self._run) if self._run else self._schedulers)

    def cool_down(self, duration: DurationLike, stop: bool = True) -> None:
        """Fall in a straight line from the present rate to the curve's end, or to 0 if it has none.

        Call this on all ranks. A call outside a fit takes effect in the next fit, so a cooldown can branch from a
        checkpoint. A second call with the same duration, also after a resume, continues the cooldown that has begun.

        >>> callback = LRScheduleCallback("constant", warmup=100)
        >>> callback.cool_down("500 steps")  # and then `trainer.fit(model, ckpt_path=...)`

        Args:
            duration: How long the fall takes. A percentage refers to `total`, or else to the whole run.
            stop: Whether the Trainer stops when the fall ends.
        """
        check_sizes(locals())
        request = CooldownRequest(as_positive_duration("duration", duration), as_bool("stop", stop))
        if self._run:
            self._run.cool_down(request)
        else:
            self._request = request

    @override
    def _preview(self, simulation: Simulation) -> Preview:
        check_curve(WarnOnce(), self._settings.schedule, self._settings.lr or 1.0)
        return simulation.lrs(self._settings.lr or 1.0)

    @override
    def _lr_schedule_info(self) -> LRScheduleInfo:
        timing, run, stop_at = self._settings.timing, self._run, None
        if self._settings.stop_at_total and timing.total is not None and timing.clock is not MANUAL:
            stop_at = parse_duration(timing.total)
            stop_at = stop_at._replace(unit=timing.interval) if stop_at.unit == "tick" else stop_at

        def upcoming_shape(points: int, per_batch: BatchSizes) -> ScheduleShape | None:
            return remaining_shape(run.controller, run.progress.updates.count, points, per_batch) if run else None

        schedulers = {index: controller.schedulers for index, controller in run.controllers.items()} if run else {}
        return LRScheduleInfo(self._selector, timing.interval, stop_at, schedulers, upcoming_shape)

    @cached_property  # Lightning asks for it on every hook
    @override
    def state_key(self) -> str:
        groups = {} if self._selector.groups is None else {"groups": list(self._selector.groups)}
        return self._generate_state_key(optimizer_idx=self.optimizer_idx, **groups)

    @override
    def _check_state(self, state: Mapping[str, Any]) -> None:
        check_state(state)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"cooldown_request": self._request and tuple(self._request)}

    @override
    def _load_pickled_state(self, state: Mapping[str, Any]) -> None:
        super()._load_pickled_state(state)
        self._request = state["cooldown_request"] and CooldownRequest(*state["cooldown_request"])

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Add the epoch's metric and a coming cooldown, which `state_dict` cannot know without the Trainer."""
        run, state = self._run, checkpoint.get("callbacks", {}).get(self.state_key)
        if not (run and state):
            return
        if run.metric and run.metric.is_due:
            state["watch"]["carried"] = run.metric.peek(trainer)
        # `ModelCheckpoint` saves in the very hook in which `EarlyStopping` has asked for the stop.
        is_about_to_cool = is_stopping(trainer) and not run.cooldowns.cooldown and can_postpone_stop(trainer)
        if is_about_to_cool and (request := run.cooldowns.request_before_stop()):
            state["request"] = list(request)

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(trainer, pl_module, checkpoint)
        states = checkpoint.get("callbacks", {})
        if self._stage != "fit" or self._selector.groups is not None or self.state_key in states:
            return
        # `optimizer_idx` is part of the key, so a resume with more or fewer optimizers has to look for its state.
        unclaimed = states.keys() - {other.state_key for other in find_callbacks(trainer, LRScheduleCallback)}
        prefix = self._generate_state_key(optimizer_idx=0).removesuffix("0}")
        candidates = [states[key] for key in unclaimed if str(key).startswith(prefix) and "groups" not in key]
        matches = [state for state in candidates if self._shares_an_optimizer_with(state)]
        if len(matches) == 1:
            self.load_state_dict(matches[0])

    def _shares_an_optimizer_with(self, state: Mapping[str, Any]) -> bool:
        saved = {part["index"] for part in (state, *state.get("others", ())) if "index" in part}
        return not saved.isdisjoint(self._selector.indices(max(saved, default=0) + 1))

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit":
            if self._settings.plateau is not None and self._settings.plateau.restore_best:
                require_restorable(trainer, "`restore_best=True`", "Leave it out.")
            restore_filled_tensors(pl_module)

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        optimizers = get_optimizers(trainer)  # a checkpoint's rates are loaded into them after this hook
        found = {
            index: select_groups(optimizers[index], self._selector.groups) for index in self._selector.find(optimizers)
        }
        self._configured_lrs = {index: max(original_base_lrs(each)) for index, each in found.items() if has_lr(each)}

    @override
    def _start_run(self, trainer: Trainer) -> LRScheduleRun:
        optimizers = get_optimizers(trainer)
        own = self._selector.resolve(optimizers)
        for other in find_callbacks(trainer, LRScheduleCallback):
            for index, groups in other._selector.find(optimizers).items() if other is not self else ():
                if shared := sorted(set(groups).intersection(own.get(index, ()))):
                    raise ValueError(
                        f"Two schedule callbacks would write the rate of group {shared[0]} of optimizer {index}."
                        " Keep one, or give each its own `optimizer_idx` or its own `groups`."
                    )
        return LRScheduleRun(trainer, self._settings, self._saved_state(), self._configured_lrs)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        run, request, self._request = self._run, self._request, None
        assert run is not None
        if request is not None:
            run.cool_down(request)
        elif self._settings.cool_down_for is not None:
            run.cool_down(CooldownRequest(self._settings.cool_down_for, stop=True))
        run.cooldowns.stop_if_finished()
        cooling = [each for each in find_callbacks(trainer, LRScheduleCallback) if each._settings.cool_down_before_stop]
        if cooling and cooling[0] is self:  # the first callback postpones stops for all
            intercept_stops(run.patches, trainer, partial(self._postpone_stop, trainer, run))

    @staticmethod
    def _postpone_stop(trainer: Trainer, own: LRScheduleRun) -> None:
        """Clear `should_stop` until each of the Trainer's schedules has finished its `cool_down_before_stop`."""
        runs = [each._run for each in find_callbacks(trainer, LRScheduleCallback) if each._run]
        requests = {run: request for run in runs if (request := run.cooldowns.request_before_stop())}
        needs_cooldown = requests and not any(run.cooldowns.ends_the_run for run in runs)
        if needs_cooldown and not on_any_rank(trainer, not can_postpone_stop(trainer)):  # ranks' timers can differ
            for run, request in requests.items():
                run.cool_down(request)
            trainer.should_stop = False
        elif own.cooldowns.has_cooled_before_stop and trainer.check_val_every_n_epoch != 1:
            # Lightning validates before it stops, but only in the epochs that this option selects.
            own.patches.set(vars(trainer), "check_val_every_n_epoch", None)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run:
            self._run.on_validation_end()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        has_cooled_down = self._run and self._run.has_trained and self._run.cooldowns.has_cooled_before_stop
        super().on_train_end(trainer, pl_module)
        if has_cooled_down:
            save_periodic_checkpoints(trainer)

    @override
    def _keep_state(self, trainer: Trainer, run: LRScheduleRun) -> None:
        super()._keep_state(trainer, run)
        self._schedulers = _schedulers_of(run)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and (self._request or (self._settings.cool_down_for and self._finished_run is None)):
            self._request = None
            rank_zero_warn(
                "The cooldown never began, because the run had reached the Trainer's limit. Raise `max_steps`,"
                " `max_epochs` or `max_time` by at least its length, and ask for it again."
            )
        super().teardown(trainer, pl_module, stage)


def _schedulers_of(run: LRScheduleRun) -> list[Any]:
    return [scheduler for controller in run.controllers.values() for scheduler in controller.schedulers]
