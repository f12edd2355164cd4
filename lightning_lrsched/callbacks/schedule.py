"""`LRScheduleCallback`: its arguments, and what a user can ask of it."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any, Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from typing_extensions import override

from lightning_lrsched._arguments import Count, check_sizes, flag, text
from lightning_lrsched._core.cooldown import Request
from lightning_lrsched._core.factories import read_factories
from lightning_lrsched._core.rates import Rates, leftovers
from lightning_lrsched._core.reach import Reach, read_groups, read_optimizer_idx
from lightning_lrsched._core.settings import read_settings
from lightning_lrsched._fit import report
from lightning_lrsched._fit.rate_fit import DEFAULT_MONITOR, RateFit
from lightning_lrsched._fit.state import Remains, check_state
from lightning_lrsched._lightning import stops
from lightning_lrsched._lightning.engines import optimizers_of, require_restorable
from lightning_lrsched._lightning.flavour import LightningModule, Trainer, rank_zero_warn
from lightning_lrsched._lightning.trainer import callbacks_of, token_counter
from lightning_lrsched._reporting.preview import USUAL_POINTS, PerBatch, Preview, Rehearsal, Size
from lightning_lrsched.callbacks._scheduling import Interval, Optimizers, SchedulingCallback, read_counter
from lightning_lrsched.schedules import Schedule
from lightning_lrsched.schedules.clocks import MANUAL
from lightning_lrsched.schedules.durations import Duration, DurationLike, parse_duration, positive_duration
from lightning_lrsched.schedules.plateau import Plateau

# For jsonargparse: `list` and `tuple` let it save a list, and `Any` lets a config leave out `T_max` and the like.
Schedulers = list[str] | tuple[dict[str, Any], ...] | str | Callable[[Optimizer], LRScheduler] | Any


class LRScheduleCallback(SchedulingCallback[RateFit]):
    """Move an optimizer's rate, momentum and weight decay, with no code in the module.

    A group's rate is its base rate, times the curve, times the plateau scale. A duration is a whole number of ticks,
    or has a unit: "500 steps", "80 batches", "0.5 epochs", "10%", "50k samples", "2B tokens", "90 min".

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
        plateau: Drops of the rate when a metric stops improving.
        lr_scheduler: Another library's scheduler in place of `schedule`: an import path, a mapping with `class_path`
            and `init_args`, a function of the optimizer, or a list of those.
        lr_scheduler_kwargs: Its arguments. Lengths such as `T_max` can be left out.
        optimizer_idx: The optimizer's index in `trainer.optimizers`, a list of several, or all. They keep their ratios.
        warmup_start: Where the warmup starts, as a share of the peak.
        warmup_shape: How the warmup rises: linear or cosine.
        momentum_interval: The clock of a momentum curve. By default `interval`.
        momentum_total: The length of a momentum curve. By default `total` on the same clock, or else the whole run.
        monitor: The metric for a wrapped `ReduceLROnPlateau` that names none. With `plateau`, its metric serves both.
        restart: On resuming a checkpoint of another plan, start the new curve from its beginning.
        replace_scheduler: Set aside the scheduler that `configure_optimizers` returns for this optimizer, and peak
            where that scheduler would have.
        groups: The groups to move, by index or by their `name` key. By default all.
        count_tokens: A function from a batch to its number of tokens, or its import path. By default they are the
            elements of the batch's `input_ids`, or else of its first tensor.
        stop_at_total: Stop the Trainer once `total` is used up.
        cool_down_for: A duration with which to call `cool_down` as training starts or resumes.
        cool_down_before_stop: When `EarlyStopping` or other code sets `trainer.should_stop`, first let the rate decay
            for this long. A share, such as "10%", is one of the updates made so far.
        end_lr: The final rate of the largest group as an absolute value, in place of `end`.
        warmup_start_lr: The first rate of the largest group's warmup as an absolute value, in place of `warmup_start`.
    """

    _groups: tuple[int | str, ...] | None = None
    _cool_down_for: Request | None = None
    _request: Request | None = None  # of a `cool_down` that waits for training to start
    _configured_lrs: Mapping[int, float] = MappingProxyType({})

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
        optimizer_idx: Optimizers = 0,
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
        self._settings = read_settings(
            schedule,
            lr=lr,
            warmup=warmup,
            end=end,
            total=total,
            interval=interval,
            frequency=frequency,
            momentum=momentum,
            weight_decay=weight_decay,
            plateau=plateau,
            factories=read_factories(lr_scheduler, lr_scheduler_kwargs),
            warmup_start=warmup_start,
            warmup_shape=warmup_shape,
            momentum_interval=momentum_interval,
            momentum_total=momentum_total,
            restart=restart,
            replace_scheduler=replace_scheduler,
            stop_at_total=stop_at_total,
            cool_down_before_stop=cool_down_before_stop,
            cool_down_for=cool_down_for,
            end_lr=end_lr,
            warmup_start_lr=warmup_start_lr,
        )
        self.optimizer_idx, self._groups = read_optimizer_idx("optimizer_idx", optimizer_idx), read_groups(groups)
        self._monitor = self._settings.plateau.monitor if self._settings.plateau else text("monitor", monitor)
        self._count_tokens = read_counter(count_tokens)
        if cool_down_for is not None:
            self._cool_down_for = Request(positive_duration("cool_down_for", cool_down_for), stop=True)

    @property
    def _reach(self) -> Reach:
        return Reach(self.optimizer_idx, self._groups)

    @property
    def _present(self) -> Remains:
        return self._fit.present() if self._fit else self._ended

    @property
    def last_lr(self) -> list[float]:
        """The rate of each of its groups for the next update. Empty before training starts."""
        return list(self._present.lr)

    @property
    def last_momentum(self) -> list[float]:
        """Their momentum for the next update. Empty before training starts, and without a momentum."""
        return list(self._present.momentum)

    @property
    def schedulers(self) -> list[Any]:
        """The wrapped schedulers. Empty before training starts."""
        return list(self._present.schedulers)

    def cool_down(self, duration: DurationLike, stop: bool = True) -> None:
        """Fall in a straight line from the present rate to the curve's end, or to 0 if it has none.

        Call it on all ranks. Outside a fit it waits for the next one, and so can branch from a checkpoint. Asking
        again for the same duration, also after a resume, goes on with the cooldown that has begun.

        >>> callback = LRScheduleCallback("constant", warmup=100)
        >>> callback.cool_down("500 steps")  # and then `trainer.fit(model, ckpt_path=...)`

        Args:
            duration: How long the fall takes. A share is one of `total`, or of the run.
            stop: Whether the Trainer stops after it.
        """
        check_sizes(locals())
        request = Request(positive_duration("duration", duration), flag("stop", stop))
        if self._fit:
            self._fit.cool_down(request)
        else:
            self._request = request

    def preview(
        self,
        steps: int | None = None,
        *,
        epochs: int | None = None,
        batches_per_epoch: int | None = None,
        accumulate_grad_batches: int = 1,
        points: int = USUAL_POINTS,
        max_time: str | None = None,
        batch_size: float | None = None,
        tokens_per_batch: float | None = None,
        seconds_per_batch: float | None = None,
    ) -> Preview:
        """The values that a run of this size would use, with `lr` or else 1 as the base. No Trainer is needed.

        >>> LRScheduleCallback("linear", interval="epoch").preview(epochs=2, batches_per_epoch=2)
        steps   lr
            0    1
            1    1
            2  0.5
            3  0.5

        Args:
            steps: The run's `max_steps`.
            epochs: The run's `max_epochs`.
            batches_per_epoch: The length of the loader.
            accumulate_grad_batches: The batches in one update.
            points: The most updates to list. A longer run is sampled evenly, with a warning unless this is given.
            max_time: The run's `max_time`, where it has no other limit.
            batch_size: The samples in a batch, on all ranks together, for a schedule in samples.
            tokens_per_batch: The same for one in tokens.
            seconds_per_batch: The pace, for one in time.
        """
        check_sizes(locals())
        run = Size(steps, epochs, batches_per_epoch, accumulate_grad_batches, max_time)
        rehearsal = Rehearsal.from_arguments(
            self._settings, run, points, batch_size, tokens_per_batch, seconds_per_batch
        )
        base = self._settings.lr or 1.0
        rehearsal.warn_of_doubts(base)
        return rehearsal.rates(base)

    @property
    def _stops_at(self) -> Duration | None:
        """The total, if that ends the run."""
        timing = self._settings.timing
        if not self._settings.stop_at_total or timing.total is None or timing.clock is MANUAL:
            return None
        total = parse_duration(timing.total)
        return total._replace(unit=timing.interval) if total.unit == "tick" else total

    def _schedulers_at(self, index: int) -> list[Any]:
        """For the range test."""
        posts = [post for post in self._fit.posts if post.index == index] if self._fit else []
        return [each for post in posts if post.driver.wrapped for each in post.driver.wrapped.schedulers]

    def _values_ahead(self, points: int, per_batch: PerBatch) -> tuple[list[float], list[float] | None] | None:
        """For the range test's trials."""
        fit = self._fit
        return None if fit is None else report.values_ahead(fit.driver, fit.position.updates.count, points, per_batch)

    @cached_property  # Lightning asks for it on every hook
    @override
    def state_key(self) -> str:
        groups = {} if self._groups is None else {"groups": list(self._groups)}
        return self._generate_state_key(optimizer_idx=self.optimizer_idx, **groups)

    @override
    def _check_state(self, state: Mapping[str, Any]) -> None:
        check_state(state)

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        state = checkpoint.get("callbacks", {}).get(self.state_key)
        if state and self._fit and self._fit.watch and self._fit.watch.is_due:
            state["watch"]["carried"] = self._fit.watch.peek(trainer)
        # `ModelCheckpoint` saves in the very hook in which `EarlyStopping` has asked for the stop.
        if state and self._fit and stops.is_stopping(trainer) and not self._fit.cooldown:
            request = self._fit.cooldown_before_a_stop() if stops.can_postpone_stop(trainer) else None
            state["request"] = list(request) if request else state["request"]

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(trainer, pl_module, checkpoint)
        states = checkpoint.get("callbacks", {})
        if self._stage == "fit" and self._groups is None and self.state_key not in states:
            # `optimizer_idx` is part of the key, so a resume with more or fewer optimizers has to look for its state.
            taken = {other.state_key for other in callbacks_of(trainer, LRScheduleCallback)}
            stem = self._generate_state_key(optimizer_idx=0).removesuffix("0}")
            left = [states[key] for key in states.keys() - taken if str(key).startswith(stem) and "groups" not in key]
            left = [state for state in left if self._shares_an_optimizer_with(state)]
            if len(left) == 1:
                self.load_state_dict(left[0])

    def _shares_an_optimizer_with(self, state: Mapping[str, Any]) -> bool:
        theirs = {record["index"] for record in (state, *state.get("others", ())) if "index" in record}
        return not theirs.isdisjoint(self._reach.indices(max(theirs, default=0) + 1))

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit":
            if self._settings.plateau is not None and self._settings.plateau.restore_best:
                require_restorable(trainer, "`restore_best=True`", "Leave it out.")
            leftovers.reset_tensors(pl_module)

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        optimizers = optimizers_of(trainer)  # a checkpoint's rates are loaded into them after this hook
        found = {index: Rates(optimizers[index]).only(self._groups) for index in self._reach.found_in(optimizers)}
        self._configured_lrs = {index: max(rates.bases_as_given()) for index, rates in found.items() if rates.exist}

    @override
    def _start_fit(self, trainer: Trainer, saved: Mapping[str, Any] | None) -> RateFit:
        self._require_groups_of_its_own(trainer)
        counter = self._count_tokens or token_counter(trainer)
        return RateFit(trainer, self._settings, self._reach, self._monitor, counter, saved, self._configured_lrs)

    def _require_groups_of_its_own(self, trainer: Trainer) -> None:
        own = self._reach.resolve(optimizers_of(trainer))
        for other in callbacks_of(trainer, LRScheduleCallback):
            for index, groups in other._reach.found_in(optimizers_of(trainer)).items() if other is not self else ():
                if shared := sorted(set(groups).intersection(own.get(index, ()))):
                    raise ValueError(
                        f"Two schedule callbacks would write the rate of group {shared[0]} of optimizer {index}."
                        " Keep one, or give each its own `optimizer_idx` or its own `groups`."
                    )

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        assert self._fit is not None
        request, self._request = self._request or self._cool_down_for, None
        if request is not None:
            self._fit.cool_down(request)
        self._fit.before_training()
        cooling = [each for each in callbacks_of(trainer, LRScheduleCallback) if each._settings.cool_down_before_stop]
        if cooling[:1] == [self]:
            stops.intercept_stops(self._fit.patches, trainer, partial(self._postpone_stop, trainer))

    def _postpone_stop(self, trainer: Trainer) -> None:
        """Clear `should_stop` for as long as any of the Trainer's schedules has a cooldown to make before it."""
        fits = [each._fit for each in callbacks_of(trainer, LRScheduleCallback) if each._fit]
        requests = {fit: request for fit in fits if (request := fit.cooldown_before_a_stop())}
        if requests and not any(fit.ends_the_run for fit in fits) and stops.all_ranks_can_postpone_stop(trainer):
            for fit, request in requests.items():
                fit.cool_down(request)
            trainer.should_stop = False
        elif self._fit and self._has_cooled_down:
            stops.validate_at_the_stop(self._fit.patches, trainer)

    @property
    def _has_cooled_down(self) -> bool:
        cooldown = self._fit.cooldown if self._fit and self._settings.cool_down_before_stop else None
        return cooldown is not None and cooldown.progress == 1

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        has_trained = self._has_announced  # the plan is printed after the first batch
        has_cooled_down = has_trained and self._has_cooled_down
        super().on_train_end(trainer, pl_module)
        if has_cooled_down:
            stops.save_periodic_checkpoints(trainer)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit:
            self._fit.after_validation()

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        has_trained = self._ended.state is not None and not self._loaded
        if stage == "fit" and (self._request or (self._cool_down_for and not has_trained)):
            self._request = None
            rank_zero_warn(
                "The cooldown never began, because the run had reached the Trainer's limit. Raise `max_steps`,"
                " `max_epochs` or `max_time` by at least its length, and ask for it again."
            )
        super().teardown(trainer, pl_module, stage)
