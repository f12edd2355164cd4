"""`LRScheduleCallback`: its arguments, and the hooks that hand the Trainer's events on."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any, Literal

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from typing_extensions import override

from lightning_lrsched._arguments import Count, text, whole
from lightning_lrsched._core.factories import read_factories
from lightning_lrsched._core.rates import MOMENTUM, RATE, AsBuilt, leftovers
from lightning_lrsched._core.settings import read_settings
from lightning_lrsched._fit import report
from lightning_lrsched._fit.fit import Fit
from lightning_lrsched._fit.state import Remains, check_state
from lightning_lrsched._lightning.flavour import CallbackOfBoth, LightningModule, Trainer
from lightning_lrsched._lightning.logged import logging_step
from lightning_lrsched._lightning.shelf import TrainerLink
from lightning_lrsched._lightning.trainer import (
    attributes_to_copy,
    callbacks_of,
    let_go_of_the_module,
    require_lightning_trainer,
    skip_idle_hooks,
)
from lightning_lrsched._reporting.loggers import log_scalars
from lightning_lrsched._reporting.preview import USUAL_POINTS, Preview, preview_from_the_start
from lightning_lrsched._restore.patches import Patches
from lightning_lrsched.schedules import Schedule
from lightning_lrsched.schedules.clocks import STEP
from lightning_lrsched.schedules.durations import DurationLike
from lightning_lrsched.schedules.plateau import Plateau
from lightning_lrsched.schedules.run import Run

# With `str`, so that the command line leaves spelling to us, and its errors name the nearest choice.
Interval = Literal["step", "batch", "epoch", "manual"] | str
SchedulerFactory = str | Callable[[Optimizer], LRScheduler]


class LRScheduleCallback(CallbackOfBoth):
    """Move an optimizer's rate, momentum and weight decay, with no code in the module.

    A group's rate is its base rate, times the curve, times the plateau scale. A duration is a whole number of ticks,
    or has a unit: "500 steps", "80 batches", "0.5 epochs", "10%".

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
        lr_scheduler: Another library's scheduler in place of `schedule`: an import path, a function of the optimizer,
            or a list of those.
        lr_scheduler_kwargs: Its arguments. Lengths such as `T_max` can be left out.
        optimizer_idx: The optimizer's index in `trainer.optimizers`.
        warmup_start: Where the warmup starts, as a share of the peak.
        warmup_shape: How the warmup rises: linear or cosine.
        momentum_interval: The clock of a momentum curve. By default `interval`.
        momentum_total: The length of a momentum curve. By default `total` on the same clock, or else the whole run.
        monitor: The metric for a wrapped `ReduceLROnPlateau`. With `plateau`, that one's metric serves both.
        restart: On resuming a checkpoint of another plan, start the new curve from its beginning.
        replace_scheduler: Set aside the scheduler that `configure_optimizers` returns for this optimizer, and start
            from the rates that the optimizer was built with.
    """

    _fit: Fit | None = None  # while one runs
    _ended = Remains()
    _link: TrainerLink | None = None  # to the Trainer that `_ended` and `_loaded` belong to
    _loaded: Mapping[str, Any] = MappingProxyType({})  # the state that the coming fit goes on from
    _to_log: Mapping[str, float] = MappingProxyType({})
    _as_built = AsBuilt()
    _noting: Patches | None = None
    _stage: str | None = None
    _has_announced = False
    _early_ticks = 0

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
        lr_scheduler: SchedulerFactory | Sequence[SchedulerFactory] | None = None,
        lr_scheduler_kwargs: Mapping[str, Any] | None = None,
        optimizer_idx: Count = 0,
        warmup_start: float | str = 0.0,
        warmup_shape: Literal["linear", "cosine"] | str = "linear",
        momentum_interval: Interval | None = None,
        momentum_total: DurationLike | None = None,
        monitor: str = "val_loss",
        restart: bool = False,
        replace_scheduler: bool = False,
    ) -> None:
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
        )
        self.optimizer_idx = whole("optimizer_idx", optimizer_idx, low=0)
        self._monitor = self._settings.plateau.monitor if self._settings.plateau else text("monitor", monitor)
        self._prefix = f"lr_schedule_{self.optimizer_idx}" if self.optimizer_idx else "lr_schedule"

    def __getstate__(self) -> dict[str, Any]:
        state = attributes_to_copy(self)
        for name in ("_fit", "_stage", "_to_log", "_as_built", "_noting"):
            state.pop(name, None)
        if self._fit or self._ended.lr:  # without the wrapped schedulers, which hold the optimizer
            state["_ended"] = Remains(self.state_dict(), self.last_lr, self.last_momentum)
        return state

    @property
    def interval(self) -> str:
        """What a tick is."""
        return self._settings.timing.interval

    @property
    def last_lr(self) -> list[float]:
        """Each group's rate for the next update. Empty before training starts."""
        return self._fit.driver.rates.read(RATE) if self._fit else list(self._ended.lr)

    @property
    def last_momentum(self) -> list[float]:
        """Each group's momentum for the next update. Empty before training starts, and without a momentum."""
        return self._fit.driver.rates.read(MOMENTUM) if self._fit else list(self._ended.momentum)

    @property
    def schedulers(self) -> list[Any]:
        """The wrapped schedulers. Empty before training starts."""
        wrapped = self._fit and self._fit.driver.wrapped
        return list(wrapped.schedulers if wrapped else self._ended.schedulers)

    def step(self) -> None:
        """Make one tick of the `"manual"` clock."""
        if not (self._fit or self._stage or (self._link and self._link.trainer)):
            raise RuntimeError(
                "No Trainer runs this callback, so it has no optimizer to move. Under Fabric or in a loop of your own,"
                " use `lightning_lrsched.make_scheduler(optimizer, ...)`. Under a Trainer, `step()` is for"
                " `interval='manual'`, once `fit` has been called."
            )
        if "manual" not in (self.interval, self._settings.momentum_timing.interval):
            raise RuntimeError(f"This callback ticks by itself, once a {self.interval}. Pass `interval='manual'`.")
        if self._fit:
            self._fit.step()
        elif self._link and (ended := self._link.kept):
            ended.step()
            self._ended = ended.remains()
        else:
            self._early_ticks += 1

    def preview(
        self,
        steps: int | None = None,
        *,
        epochs: int | None = None,
        batches_per_epoch: int | None = None,
        accumulate_grad_batches: int = 1,
        points: int = USUAL_POINTS,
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
        """
        sizes = {"batches_per_epoch": batches_per_epoch, "epochs": epochs, "steps": steps}
        per_epoch, epochs, steps = (None if size is None else whole(name, size) for name, size in sizes.items())
        run = Run(per_epoch, epochs, steps, ((0, whole("accumulate_grad_batches", accumulate_grad_batches)),))
        updates = STEP.length(run)
        if updates is None or (self.interval == "epoch" and per_epoch is None):
            raise ValueError("Give `preview` the run's size: `steps`, or `epochs` with `batches_per_epoch`.")
        return preview_from_the_start(self._settings, run, updates, whole("points", points))

    def _values_ahead(self, points: int) -> tuple[list[float], list[float] | None] | None:
        """For the range test's trials."""
        fit = self._fit
        return None if fit is None else report.values_ahead(fit.driver, fit.position.updates.count, points)

    @cached_property  # Lightning asks for it on every hook
    @override
    def state_key(self) -> str:
        return self._generate_state_key(optimizer_idx=self.optimizer_idx)

    @override
    def state_dict(self) -> dict[str, Any]:
        if self._loaded and not self._fit:
            return dict(self._loaded)
        fit = self._fit or (self._link and self._link.kept)
        return fit.state() if fit else dict(self._ended.state or {})

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_state(state_dict)
        if self._stage is None:  # by hand, for whichever Trainer comes next
            self._link, self._ended = None, Remains()
        if self._stage in (None, "fit"):  # `test` and `validate` load a checkpoint too, but nothing goes on from it
            self._loaded = state_dict

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        state = checkpoint.get("callbacks", {}).get(self.state_key)
        if state and self._fit and self._fit.watch and self._fit.watch.is_due:
            state["watch"]["carried"] = self._fit.watch.peek(trainer)

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._stage == "fit":  # whether or not it holds a state of ours
            self._ended, self._link, self._loaded = Remains(), TrainerLink(trainer, self._link), {}

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require_lightning_trainer(trainer)
        self._stage = stage
        if sum(other.optimizer_idx == self.optimizer_idx for other in callbacks_of(trainer, LRScheduleCallback)) > 1:
            raise ValueError(
                f"Two schedule callbacks would write the rate of optimizer {self.optimizer_idx}."
                " Keep one, or give each its own `optimizer_idx`."
            )
        if stage == "fit":
            if self._link and not self._link.leads_to(trainer):
                self._ended, self._link, self._loaded, self._early_ticks = Remains(), None, {}, 0
            # Taken now, before the module builds its optimizer again or a checkpoint is loaded into it.
            self._loaded, self._link = self.state_dict(), TrainerLink(trainer, self._link)
            leftovers.reset_tensors()
            if self._settings.replace_scheduler:
                self._as_built, self._noting = AsBuilt(), Patches()
                self._noting.enter_context(self._as_built.noting())

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop()  # Lightning's Tuner starts over after running out of memory
        # Not sooner: on a resume, the optimizer and the counters are only restored by now.
        self._fit = Fit(
            trainer, self._settings, self.optimizer_idx, self._monitor, self._loaded or None, self._as_built
        )
        self._ended, self._loaded, self._to_log, self._has_announced = Remains(), {}, {}, False
        skip_idle_hooks(self._fit.patches, trainer, self)
        ticks, self._early_ticks = self._early_ticks, 0
        for _ in range(ticks):
            self._fit.step()

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit:
            self._fit.before_epoch()

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._fit:
            self._fit.before_batch()

    @override
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._fit:
            self._fit.before_backward()

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self._fit and self._fit.before_update(optimizer) and report.is_due(trainer):
            self._to_log = report.values_in_use(self._fit.driver, self._prefix)

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not self._fit:
            return
        if not self._has_announced:  # only now, because a range test in the first batch may have moved the peak
            self._has_announced = True
            report.announce(trainer, self._fit.driver, self._prefix)
        if self._fit.position.updates.took_a_detour and report.is_due(trainer):  # which no hook has announced
            self._to_log = report.values_in_use(self._fit.driver, self._prefix)
        if self._to_log:
            for logger in trainer.loggers:
                log_scalars(logger, self._to_log, logging_step(trainer))
            self._to_log = {}
        self._fit.after_batch()

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit:
            self._fit.after_validation()

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit:
            self._fit.after_epoch()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit:
            self._fit.after_training()
        self._stop()

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._leave()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._leave()

    def _leave(self) -> None:
        self._stage = None
        self._stop()
        if self._noting:
            self._noting.close()
        let_go_of_the_module(vars(self))

    def _stop(self) -> None:
        fit, self._fit = self._fit, None
        if fit:
            fit.close()
            self._ended = fit.remains()
            if self._link:
                self._link.keep(fit)
