"""The arguments of the scheduling callbacks and `make_scheduler`, checked."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lightning_lrsched._arguments import choice, flag, is_path, level, listed, number, optional, plain, positive, whole
from lightning_lrsched.schedules import Schedule
from lightning_lrsched.schedules.clocks import CLOCKS, INTERVALS, Clock
from lightning_lrsched.schedules.durations import DurationLike, duration, parse_duration, positive_duration
from lightning_lrsched.schedules.easing import easing
from lightning_lrsched.schedules.names import as_schedule, has_an_end, warn_of_an_unused_end
from lightning_lrsched.schedules.plateau import Plateau
from lightning_lrsched.schedules.shapes import Constant, ExponentialGrowth


@dataclass(frozen=True)
class Timing:
    """When a curve moves, as the user wrote it."""

    interval: str = "step"
    frequency: int = 1
    total: DurationLike | None = None
    warmup: DurationLike = 0
    warmup_start: float = 0.0
    warmup_shape: str = "linear"

    @property
    def clock(self) -> Clock:
        """The interval's clock."""
        return CLOCKS[self.interval]


@dataclass(frozen=True)
class Settings:
    """Everything that decides the values which a callback writes.

    Attributes:
        optimizer_share: This optimizer's largest base over that of all the schedule's optimizers.
        cooldown_end_factor: The argument `end`, for a curve that has no end of its own.
        bare_shares: The name and value of `end` and `warmup_start`, where they were written without a percent sign.
    """

    schedule: Schedule
    timing: Timing
    momentum_timing: Timing
    lr: float | None = None
    momentum: Schedule | tuple[float, float] | None = None
    weight_decay: Schedule | None = None
    plateau: Plateau | None = None
    factories: Sequence[Callable[..., Any]] = ()
    restart: bool = False
    replace_scheduler: bool = False
    stop_at_total: bool = False
    end_lr: float | None = None
    warmup_start_lr: float | None = None
    optimizer_share: float = 1.0
    cool_down_before_stop: DurationLike | None = None
    cooldown_end_factor: float = 0.0
    bare_shares: Sequence[tuple[str, float]] = ()

    def other_curves(self) -> dict[str, tuple[Schedule, Timing]]:
        """The curve of each value beside the rate, by the name of its target."""
        curves = {
            "momentum": (self.momentum, self.momentum_timing),
            "weight decay": (self.weight_decay, replace(self.timing, warmup=0)),
        }
        return {name: (curve, timing) for name, (curve, timing) in curves.items() if isinstance(curve, Schedule)}


def read_settings(
    schedule: Any,
    *,
    lr: Any,
    warmup: Any,
    end: Any,
    frequency: Any,
    momentum: Any,
    weight_decay: Any,
    warmup_start: Any,
    warmup_shape: Any,
    momentum_total: Any,
    end_lr: Any,
    warmup_start_lr: Any,
    total: Any = None,
    interval: Any = "step",
    momentum_interval: Any = None,
    plateau: Any = None,
    factories: Sequence[Callable[..., Any]] = (),
    restart: Any = False,
    replace_scheduler: Any = False,
    stop_at_total: Any = False,
    cool_down_before_stop: Any = None,
    cool_down_for: Any = None,
) -> Settings:
    """The arguments as the user has typed them. Those with a default only make sense under a Trainer."""
    for name, value in {"schedule": schedule, "end": end, "end_lr": end_lr}.items():
        if factories and value is not None:
            raise ValueError(
                f"`{name}` and `lr_scheduler` would both shape the rate."
                " Give one of them. `warmup` and `plateau` work with either."
            )
    timing = read_timing(interval, frequency, total, warmup, warmup_start, warmup_shape)
    end_lr, start_lr = optional(number)("end_lr", end_lr), optional(number)("warmup_start_lr", warmup_start_lr)
    for name, share, rate in (("end", end, end_lr), ("warmup_start", timing.warmup_start or None, start_lr)):
        if share is not None and rate is not None:
            raise ValueError(
                f"`{name}` is a share of the peak rate, and `{name}_lr` is the same setting as an absolute rate."
                " Give one of them."
            )
    if start_lr is not None and not parse_duration(timing.warmup).amount:
        warnings.warn(f"`warmup_start_lr={start_lr:g}` has no effect without a `warmup`.", stacklevel=1)
    before_stop = optional(positive_duration)("cool_down_before_stop", cool_down_before_stop)
    curve = Constant() if factories else as_schedule("cosine" if schedule is None else schedule, end, end_lr=end_lr)
    if not (has_an_end(curve) or before_stop or cool_down_for):
        warn_of_an_unused_end(curve, optional(level)("end", end), end_lr)
    if isinstance(curve, ExponentialGrowth):  # it has taken either one as its own `end_lr`
        end = end_lr = None
    shares = {"end": end, "warmup_start": warmup_start}
    if flag("stop_at_total", stop_at_total) and total is None:
        raise ValueError("`stop_at_total=True` needs a `total`, such as `total='2B tokens'`.")
    momentum_curve = _read_momentum(momentum)
    if not isinstance(momentum_curve, Schedule) and (momentum_interval, momentum_total) != (None, None):
        raise ValueError(
            "`momentum_interval` and `momentum_total` need a curve, such as `momentum=Linear(0.85, 0.95)`."
            " A pair mirrors the rate, so it has the rate's clock."
        )
    own_interval = _read_interval("momentum_interval", momentum_interval or timing.interval)
    frequency, total = (timing.frequency, timing.total) if own_interval == timing.interval else (1, None)
    total = total if momentum_total is None else positive_duration("momentum_total", momentum_total)
    return Settings(
        schedule=curve,
        timing=timing,
        lr=None if lr is None else positive("lr", lr),
        momentum=momentum_curve,
        momentum_timing=Timing(own_interval, frequency, total),
        weight_decay=_read_weight_decay(weight_decay),
        plateau=_read_plateau(plateau),
        factories=factories,
        restart=flag("restart", restart),
        replace_scheduler=flag("replace_scheduler", replace_scheduler),
        stop_at_total=flag("stop_at_total", stop_at_total),
        end_lr=end_lr,
        warmup_start_lr=start_lr,
        cool_down_before_stop=before_stop,
        cooldown_end_factor=0.0 if has_an_end(curve) else level("end", end or 0),
        bare_shares=[(name, level(name, share)) for name, share in shares.items() if share and "%" not in str(share)],
    )


def read_timing(
    interval: Any, frequency: Any, total: Any, warmup: Any, warmup_start: Any = 0.0, warmup_shape: Any = "linear"
) -> Timing:
    """The arguments that say when a curve moves."""
    return Timing(
        _read_interval("interval", interval),
        whole("frequency", frequency),
        None if total is None else positive_duration("total", total),
        duration("warmup", 0 if warmup is None else warmup),
        level("warmup_start", warmup_start),
        easing("linear", "cosine")("warmup_shape", warmup_shape),
    )


def _read_interval(name: str, interval: Any) -> str:
    """The name of a clock."""
    words = {word: clock for clock in CLOCKS.values() for word in (clock.name, clock.plural, *clock.spellings)}
    if (meant := words.get(str(interval).strip().lower())) and meant.is_measured:
        raise ValueError(f"`{name}={interval!r}` is no interval. Give a duration that unit: `total='2B tokens'`.")
    spellings = {word: clock.name for word, clock in words.items() if clock in INTERVALS and clock.spellings}
    return choice(name, interval, [clock.name for clock in INTERVALS], spellings)


def _read_momentum(momentum: Any) -> Schedule | tuple[float, float] | None:
    """A curve of absolute values, or a pair that mirrors the rate."""
    if (momentum := plain(momentum)) is None:
        return None
    if isinstance(momentum, Schedule) or callable(momentum) or is_path(momentum):
        return as_schedule(momentum, name="momentum")
    given = listed(momentum)
    if len(given) > 2 or not given or str(given[0]).strip().replace("_", "").isalpha():
        raise ValueError(
            "`momentum` takes a number, a pair such as `(0.95, 0.85)` that mirrors the rate, or a curve of absolute"
            f" values such as `Linear(start=0.85, end=0.95)`, got {momentum!r}."
        )
    values = [number("momentum", value, high=1) for value in given]
    return Constant(values[0]) if len(values) == 1 else (values[0], values[1])


def _read_weight_decay(weight_decay: Any) -> Schedule | None:
    """A curve that multiplies each group's decay."""
    if isinstance(plain(weight_decay), (int, float)):
        raise ValueError(
            f"`weight_decay` takes a curve that multiplies the optimizer's decay, such as 'cosine', got {weight_decay}."
            " Set the decay itself on the optimizer."
        )
    return None if weight_decay is None else as_schedule(weight_decay, name="weight_decay")


def _read_plateau(plateau: Any) -> Plateau | None:
    """A `Plateau`, or its arguments as a configuration file gives them."""
    if isinstance(plateau := plain(plateau), Mapping):
        options = {choice("plateau key", key, Plateau.__dataclass_fields__): plateau[key] for key in plateau}
        if "monitor" not in options:
            raise ValueError(f"`plateau` needs a `monitor`, such as `{{'monitor': 'val_loss'}}`, got {dict(plateau)}.")
        return Plateau(**options)
    if plateau is not None and not isinstance(plateau, Plateau):
        raise ValueError(f"`plateau` takes a `Plateau`, such as `Plateau('val_loss', patience=3)`, got {plateau!r}.")
    return plateau
