"""Check the arguments of the schedule callbacks and of `make_scheduler`."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lightning_lrsched._arguments import (
    as_bool,
    as_choice,
    as_float,
    as_int,
    as_multiplier,
    as_positive,
    as_str,
    as_tuple,
    import_object,
    is_import_path,
    optional,
    to_builtin,
)
from lightning_lrsched._optim.selector import GroupSelector
from lightning_lrsched.lr_schedule.factories import Factory, read_factories
from lightning_lrsched.schedules.base import Schedule, easing_choice
from lightning_lrsched.schedules.clocks import BATCH, CLOCKS, EPOCH, STEP, Clock
from lightning_lrsched.schedules.description import describe
from lightning_lrsched.schedules.durations import DurationLike, as_duration, as_positive_duration, parse_duration
from lightning_lrsched.schedules.names import as_schedule, has_end_option
from lightning_lrsched.schedules.plateau import Plateau
from lightning_lrsched.schedules.shapes import Constant, ExponentialGrowth

DEFAULT_MONITOR = "val_loss"


@dataclass(frozen=True)
class Timing:
    """The arguments that say when a curve moves, with durations as the user wrote them."""

    interval: str = "step"
    frequency: int = 1
    total: DurationLike | None = None
    warmup: DurationLike = 0
    warmup_start: float = 0.0
    warmup_shape: str = "linear"

    @property
    def clock(self) -> Clock:
        return CLOCKS[self.interval]


@dataclass(frozen=True)
class Settings:
    """The checked arguments. `LRScheduleCallback` describes those that are not listed here.

    Attributes:
        momentum_timing: The timing of a momentum curve, if it differs from the rate's.
        factories: The functions that build the schedulers of `lr_scheduler=`.
        optimizer_share: This optimizer's largest base rate, divided by the largest of all scheduled optimizers.
        cooldown_end: The argument `end`, for a curve that has no end of its own.
        plain_shares: The name and value of `end` and `warmup_start`, if written as a plain number and not as "1%".
    """

    schedule: Schedule
    timing: Timing
    selector: GroupSelector
    count_tokens: Callable[[Any], int] | None = None
    lr: float | None = None
    end_lr: float | None = None
    warmup_start_lr: float | None = None
    momentum: Schedule | tuple[float, float] | None = None
    momentum_timing: Timing | None = None
    weight_decay: Schedule | None = None
    plateau: Plateau | None = None
    monitor: str = DEFAULT_MONITOR
    factories: Sequence[Factory] = ()
    restart: bool = False
    replace_scheduler: bool = False
    stop_at_total: bool = False
    cool_down_for: DurationLike | None = None
    cool_down_before_stop: DurationLike | None = None
    optimizer_share: float = 1.0
    cooldown_end: float = 0.0
    plain_shares: Sequence[tuple[str, float]] = ()

    def other_curves(self) -> dict[str, tuple[Schedule, Timing]]:
        """Return the curve and the timing of the momentum and of the weight decay, where these follow a curve."""
        timing = Timing(self.timing.interval, self.timing.frequency, self.timing.total)
        curves = {
            "momentum": (self.momentum, self.momentum_timing or timing),
            "weight decay": (self.weight_decay, timing),
        }
        return {name: (curve, timing) for name, (curve, timing) in curves.items() if isinstance(curve, Schedule)}


def read_settings(given: Mapping[str, Any]) -> Settings:
    """Check the arguments of `LRScheduleCallback`, or the subset that `make_scheduler` takes."""

    def read(name: str, convert: Callable[[str, Any], Any]) -> Any:
        return optional(convert)(name, given.get(name))

    factories = read_factories(given.get("lr_scheduler", ()), given.get("lr_scheduler_kwargs"))
    timing = read_timing(given)
    _check_conflicts(given, timing)
    end, end_lr, warmup_start_lr = given["end"], read("end_lr", as_float), read("warmup_start_lr", as_float)
    cooldowns = {name: read(name, as_positive_duration) for name in ("cool_down_for", "cool_down_before_stop")}
    flags = {name: as_bool(name, given.get(name, False)) for name in ("restart", "replace_scheduler", "stop_at_total")}
    schedule = "cosine" if given["schedule"] is None else given["schedule"]
    curve = Constant() if factories else as_schedule(schedule, end, end_lr=end_lr)
    if isinstance(curve, ExponentialGrowth):  # this curve has taken `end` or `end_lr` as its own `end_lr`
        end = end_lr = None
    for name, value in {"end": optional(as_multiplier)("end", end), "end_lr": end_lr}.items():
        if not (value is None or has_end_option(curve) or any(cooldowns.values()) or curve == Constant(value)):
            text = f"{describe(curve)} has no end value, so `{name}={value:g}` has no effect outside a cooldown."
            warnings.warn(text, stacklevel=1)
    if warmup_start_lr is not None and not parse_duration(timing.warmup).amount:
        warnings.warn(f"`warmup_start_lr={warmup_start_lr:g}` has no effect without a `warmup`.", stacklevel=1)
    momentum, plateau = read("momentum", _as_momentum), read("plateau", _as_plateau)
    shares = {"end": end, "warmup_start": given["warmup_start"]}
    return Settings(
        schedule=curve,
        timing=timing,
        selector=GroupSelector(given.get("optimizer_idx", 0), given.get("groups")),
        count_tokens=read("count_tokens", as_token_counter),
        lr=read("lr", as_positive),
        end_lr=end_lr,
        warmup_start_lr=warmup_start_lr,
        momentum=momentum,
        momentum_timing=_read_momentum_timing(given, momentum, timing),
        weight_decay=read("weight_decay", _as_weight_decay),
        plateau=plateau,
        monitor=plateau.monitor if plateau else as_str("monitor", given.get("monitor", DEFAULT_MONITOR)),
        factories=factories,
        cooldown_end=0.0 if has_end_option(curve) else as_multiplier("end", end or 0),
        plain_shares=[(key, as_multiplier(key, each)) for key, each in shares.items() if each and "%" not in str(each)],
        **cooldowns,
        **flags,
    )


def _check_conflicts(given: Mapping[str, Any], timing: Timing) -> None:
    for name in ("schedule", "end", "end_lr"):
        if given.get("lr_scheduler") and given[name] is not None:
            raise ValueError(
                f"`{name}` and `lr_scheduler` would both shape the rate."
                " Give one of them. `warmup` and `plateau` work with either."
            )
    for name, share in {"end": given["end"], "warmup_start": timing.warmup_start or None}.items():
        if share is not None and given[f"{name}_lr"] is not None:
            raise ValueError(
                f"`{name}` is a share of the peak rate, and `{name}_lr` is the same setting as an absolute rate."
                " Give one of them."
            )
    if as_bool("stop_at_total", given.get("stop_at_total", False)) and timing.total is None:
        raise ValueError("`stop_at_total=True` needs a `total`, such as `total='2B tokens'`.")


def read_timing(given: Mapping[str, Any]) -> Timing:
    return Timing(
        _as_interval("interval", given.get("interval", "step")),
        as_int("frequency", given["frequency"]),
        optional(as_positive_duration)("total", given["total"]),
        as_duration("warmup", 0 if given["warmup"] is None else given["warmup"]),
        as_multiplier("warmup_start", given.get("warmup_start", 0.0)),
        easing_choice("linear", "cosine")("warmup_shape", given.get("warmup_shape", "linear")),
    )


def _read_momentum_timing(given: Mapping[str, Any], momentum: Any, timing: Timing) -> Timing | None:
    """Return the timing of a momentum curve, or None if it is the same as the rate's."""
    interval, total = given.get("momentum_interval"), given["momentum_total"]
    if not isinstance(momentum, Schedule) and (interval, total) != (None, None):
        raise ValueError(
            "`momentum_interval` and `momentum_total` need a curve, such as `momentum=Linear(0.85, 0.95)`."
            " A pair mirrors the rate, so it has the rate's clock."
        )
    shared = Timing(timing.interval, timing.frequency, timing.total)
    interval = _as_interval("momentum_interval", interval or timing.interval)
    own = shared if interval == timing.interval else Timing(interval)
    own = own if total is None else replace(own, total=as_positive_duration("momentum_total", total))
    return None if own == shared else own


def _as_interval(name: str, interval: Any) -> str:
    words = {word: clock for clock in CLOCKS.values() for word in (clock.name, clock.plural, *clock.spellings)}
    if (meant := words.get(str(interval).strip().lower())) and meant.is_measured:
        raise ValueError(f"`{name}={interval!r}` is no interval. Give a duration that unit: `total='2B tokens'`.")
    spellings = {word: clock.name for word, clock in words.items() if clock in (STEP, BATCH, EPOCH)}
    return as_choice(name, interval, ["step", "batch", "epoch", "manual"], spellings)


def as_token_counter(name: str, value: Any) -> Any:
    counter = import_object(name, value) if isinstance(value, str) else value
    if counter is not None and not callable(counter):
        raise ValueError(f"`{name}` takes a function from a batch to its number of tokens, got {value!r}.")
    return counter


def _as_momentum(name: str, momentum: Any) -> Schedule | tuple[float, float]:
    """Return a curve of absolute values, or a pair that mirrors the rate."""
    momentum = to_builtin(momentum)
    if isinstance(momentum, Schedule) or callable(momentum) or is_import_path(momentum):
        return as_schedule(momentum, name=name)
    given = as_tuple(momentum)
    if len(given) > 2 or not given or str(given[0]).strip().replace("_", "").isalpha():
        raise ValueError(
            "`momentum` takes a number, a pair such as `(0.95, 0.85)` that mirrors the rate, or a curve of absolute"
            f" values such as `Linear(start=0.85, end=0.95)`, got {momentum!r}."
        )
    values = [as_float("momentum", value, high=1) for value in given]
    return Constant(values[0]) if len(values) == 1 else (values[0], values[1])


def _as_weight_decay(name: str, weight_decay: Any) -> Schedule:
    if isinstance(to_builtin(weight_decay), (int, float)):
        raise ValueError(
            f"`weight_decay` takes a curve that multiplies the optimizer's decay, such as 'cosine', got {weight_decay}."
            " Set the decay itself on the optimizer."
        )
    return as_schedule(weight_decay, name=name)


def _as_plateau(name: str, plateau: Any) -> Plateau:
    """Accept a `Plateau`, or its arguments as a configuration file gives them."""
    if isinstance(plateau := to_builtin(plateau), Mapping):
        options = {as_choice("plateau key", key, Plateau.__dataclass_fields__): plateau[key] for key in plateau}
        if "monitor" not in options:
            raise ValueError(f"`plateau` needs a `monitor`, such as `{{'monitor': 'val_loss'}}`, got {dict(plateau)}.")
        return Plateau(**options)
    if not isinstance(plateau, Plateau):
        raise ValueError(f"`plateau` takes a `Plateau`, such as `Plateau('val_loss', patience=3)`, got {plateau!r}.")
    return plateau
