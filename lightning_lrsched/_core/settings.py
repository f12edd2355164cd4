"""The arguments of `LRScheduleCallback`, checked."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lightning_lrsched._arguments import choice, is_path, listed, number, plain
from lightning_lrsched.schedules import Schedule
from lightning_lrsched.schedules.clocks import CLOCKS, GLOBAL_STEP, Clock
from lightning_lrsched.schedules.durations import DurationLike
from lightning_lrsched.schedules.names import as_schedule
from lightning_lrsched.schedules.plateau import Plateau
from lightning_lrsched.schedules.shapes import Constant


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
    """Everything that decides the values which a callback writes."""

    schedule: Schedule
    timing: Timing
    lr: float | None
    momentum: Schedule | tuple[float, float] | None
    momentum_timing: Timing
    weight_decay: Schedule | None
    plateau: Plateau | None
    factories: Sequence[Callable[..., Any]]
    restart: bool

    def other_curves(self) -> dict[str, tuple[Schedule, Timing]]:
        """The curve of each value beside the rate, by the name of its target."""
        curves = {
            "momentum": (self.momentum, self.momentum_timing),
            "weight decay": (self.weight_decay, replace(self.timing, warmup=0)),
        }
        return {name: (curve, timing) for name, (curve, timing) in curves.items() if isinstance(curve, Schedule)}


def read_interval(name: str, interval: Any) -> str:
    """The name of a clock."""
    clocks = [clock for clock in CLOCKS.values() if clock is not GLOBAL_STEP]
    spellings = {word: clock.name for clock in clocks if clock.spellings for word in (clock.plural, *clock.spellings)}
    return choice(name, interval, [clock.name for clock in clocks], spellings)


def read_momentum(momentum: Any) -> Schedule | tuple[float, float] | None:
    """A curve of absolute values, or a pair that mirrors the rate."""
    if momentum is None:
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


def read_weight_decay(weight_decay: Any) -> Schedule | None:
    """A curve that multiplies each group's decay."""
    if isinstance(plain(weight_decay), (int, float)):
        raise ValueError(
            f"`weight_decay` takes a curve that multiplies the optimizer's decay, such as 'cosine', got {weight_decay}."
            " Set the decay itself on the optimizer."
        )
    return None if weight_decay is None else as_schedule(weight_decay, name="weight_decay")


def read_plateau(plateau: Any) -> Plateau | None:
    """A `Plateau`, or its arguments as a configuration file gives them."""
    if isinstance(plateau, Mapping):
        options = {choice("plateau key", key, Plateau.__dataclass_fields__): plateau[key] for key in plateau}
        if "monitor" not in options:
            raise ValueError(f"`plateau` needs a `monitor`, such as `{{'monitor': 'val_loss'}}`, got {dict(plateau)}.")
        return Plateau(**options)
    if plateau is not None and not isinstance(plateau, Plateau):
        raise ValueError(f"`plateau` takes a `Plateau`, such as `Plateau('val_loss', patience=3)`, got {plateau!r}.")
    return plateau
