"""`ValueScheduleCallback`: its arguments."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from numbers import Real
from typing import Any

from typing_extensions import override

from lightning_lrsched._arguments import Count, check_sizes, number, plain
from lightning_lrsched._core.rates import DECAY, MOMENTUM
from lightning_lrsched._core.reach import Reach, read_optimizer_idx
from lightning_lrsched._core.settings import Settings, Timing, read_timing
from lightning_lrsched._core.values import key_in_groups, read_target
from lightning_lrsched._fit.state import check_value_state
from lightning_lrsched._fit.value_fit import ValueFit, write_saved_value
from lightning_lrsched._lightning.engines import optimizers_of
from lightning_lrsched._lightning.flavour import LightningModule, Trainer
from lightning_lrsched._lightning.trainer import callbacks_of, scheduled_stop, token_counter
from lightning_lrsched._reporting.preview import USUAL_POINTS, Rehearsal, Size, ValuePreview
from lightning_lrsched.callbacks._scheduling import Interval, Optimizers, SchedulingCallback, read_counter
from lightning_lrsched.callbacks.schedule import LRScheduleCallback
from lightning_lrsched.schedules import Constant, Function, Schedule
from lightning_lrsched.schedules.durations import DurationLike, parse_duration
from lightning_lrsched.schedules.names import as_schedule
from lightning_lrsched.schedules.shapes import SignedFunction

_MOMENTUM_KEYS = (MOMENTUM.key, "betas.0")


class ValueScheduleCallback(SchedulingCallback[ValueFit]):
    """Move any number of the module or the optimizer, on the curves and clocks of `LRScheduleCallback`.

    The curve's values are absolute, and are written before the batch that uses them.

    >>> from lightning_lrsched.schedules import Linear
    >>> callback = ValueScheduleCallback("kl_weight", Linear(0, 1), total="50%")
    >>> callback.preview(4).values
    [0.0, 0.5, 1.0, 1.0]

    Args:
        target: A dotted path from the module, such as kl_weight, loss.temperature or hparams.beta, or optimizer.<key>
            for a key of the optimizer's groups. A tensor is filled in place.
        schedule: A curve from `lightning_lrsched.schedules`, its name, a function of the progress, or a number.
        warmup: How long the value rises from 0 before the curve starts.
        total: The length of warmup and curve together. By default the whole run.
        interval: What a tick is: an update (step), a batch, an epoch, or a call of `step()` (manual).
        frequency: The value moves on every n-th tick.
        optimizer_idx: The optimizer whose updates are counted and whose groups are meant: an index, a list, or all.
        count_tokens: A function from a batch to its number of tokens, or its import path. By default that of the
            Trainer's other schedules.
    """

    def __init__(
        self,
        target: str,
        schedule: Schedule | float | str | Callable[[float], float],
        *,
        warmup: DurationLike = 0,
        total: DurationLike | None = None,
        interval: Interval = "step",
        frequency: Count = 1,
        optimizer_idx: Optimizers = 0,
        count_tokens: str | Callable[[Any], int] | None = None,
    ) -> None:
        check_sizes(locals())
        self.target, timing = read_target(target), read_timing(interval, frequency, total, warmup)
        self._settings = _settings_of(_read_curve(schedule), timing)
        self.optimizer_idx = read_optimizer_idx("optimizer_idx", optimizer_idx)
        self._count_tokens = read_counter(count_tokens)

    @property
    def last_value(self) -> float | None:
        """The value for the next batch. None before training starts."""
        return self._fit.target.last if self._fit else self._ended.value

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
    ) -> ValuePreview:
        """The values that a run of this size would use. The arguments are those of `LRScheduleCallback.preview`.

        >>> ValueScheduleCallback("beta", 1.0, warmup="64 samples").preview(3, batch_size=32)
        steps  samples  values
            0        0       0
            1       32     0.5
            2       64       1
        """
        check_sizes(locals())
        run = Size(steps, epochs, batches_per_epoch, accumulate_grad_batches, max_time)
        rehearsal = Rehearsal.from_arguments(
            self._settings, run, points, batch_size, tokens_per_batch, seconds_per_batch
        )
        rehearsal.warn_of_doubts(None)
        return rehearsal.values()

    @cached_property  # Lightning asks for it on every hook
    @override
    def state_key(self) -> str:
        of_groups = {"optimizer_idx": self.optimizer_idx} if key_in_groups(self.target) else {}
        return self._generate_state_key(target=self.target, **of_groups)

    @override
    def _check_state(self, state: Mapping[str, Any]) -> None:
        check_value_state(state)

    @override
    def _start_fit(self, trainer: Trainer, saved: Mapping[str, Any] | None) -> ValueFit:
        self._require_to_be_the_only_writer(trainer)
        counter = self._count_tokens or token_counter(trainer)
        return ValueFit(trainer, self.target, self._settings_under(trainer), Reach(self.optimizer_idx), counter, saved)

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(trainer, pl_module, checkpoint)
        state = checkpoint.get("callbacks", {}).get(self.state_key)
        if state and self._stage != "fit" and key_in_groups(self.target) is None:
            self._check_state(state)
            value = write_saved_value(pl_module, self.target, self._settings_under(trainer), state)
            self._ended = self._ended._replace(value=value)

    def _settings_under(self, trainer: Trainer) -> Settings:
        """Return the settings, with a share taken of the `total` at which a schedule stops the run."""
        settings, own = self._settings, parse_duration(self._settings.timing.total or "100%")
        if own.unit == "share" and (stop := scheduled_stop(trainer)):
            total = str(stop._replace(amount=stop.amount * own.amount))
            settings = _settings_of(settings.schedule, replace(settings.timing, total=total))
        return settings

    def _require_to_be_the_only_writer(self, trainer: Trainer) -> None:
        key, own = key_in_groups(self.target), Reach(self.optimizer_idx).found_in(optimizers_of(trainer)).keys()
        for other in callbacks_of(trainer, ValueScheduleCallback):
            shared = own & Reach(other.optimizer_idx).found_in(optimizers_of(trainer)).keys()
            if other is not self and other.target == self.target and (shared or key is None):
                raise ValueError(f"Two callbacks would write {self.target!r}. Keep one, with a `Chain` of both curves.")
        for schedule in callbacks_of(trainer, LRScheduleCallback):
            settings = schedule._settings
            argument = "momentum" if key in _MOMENTUM_KEYS else "weight_decay" if key == DECAY.key else None
            if (
                argument
                and getattr(settings, argument)
                and own & schedule._reach.found_in(optimizers_of(trainer)).keys()
            ):
                raise ValueError(
                    f"Both `ValueScheduleCallback` and `LRScheduleCallback({argument}=...)` would write"
                    f" {self.target!r}. Keep one of them."
                )


def _settings_of(curve: Schedule, timing: Timing) -> Settings:
    return Settings(curve, timing, momentum_timing=Timing(timing.interval, timing.frequency, timing.total))


def _read_curve(schedule: Any) -> Schedule:
    is_a_number = isinstance(plain(schedule), Real) or (isinstance(schedule, str) and schedule.strip()[:1].isdigit())
    if is_a_number and str(schedule).strip().lower() != "1cycle":
        return Constant(number("schedule", schedule))
    curve = as_schedule(schedule)
    if curve._depends_on_base:
        raise ValueError(
            "`ExponentialGrowth` is for a rate. For another value, write `Exponential(start=..., end=...)`."
        )
    return SignedFunction(curve.function) if isinstance(curve, Function) else curve
