"""Lower the learning rate when a metric stops improving."""

from dataclasses import dataclass, replace
from functools import partial

from lightning_lrsched._arguments import Count, as_bool, as_choice, as_float, as_int, as_str
from lightning_lrsched.schedules.base import convert_fields


@dataclass(frozen=True)
class Plateau:
    """Multiply whatever curve is running by `factor` each time that `monitor` stops improving.

    >>> from lightning_lrsched import LRScheduleCallback
    >>> callback = LRScheduleCallback("constant", warmup=100, plateau=Plateau("val_loss", patience=2, factor=0.5))

    Args:
        monitor: The logged metric to watch.
        mode: Whether lower (`"min"`) or higher (`"max"`) is better.
        patience: The number of checks without improvement that are allowed before a drop.
        factor: What a drop multiplies the rate by.
        threshold: The least change that counts as an improvement.
        threshold_mode: Whether the threshold is a share of the best value (`"rel"`) or an amount (`"abs"`).
        cooldown: The checks after a drop that do not count against the patience.
        min_lr: The rate below which drops do not push a group. The curve itself may still go lower.
        restore_best: At each drop, go back to the weights and the optimizer's state of the best check.
    """

    monitor: str
    mode: str = "min"
    patience: Count = 10
    factor: float = 0.1
    threshold: float = 1e-4
    threshold_mode: str = "rel"
    cooldown: Count = 0
    min_lr: float = 0.0
    restore_best: bool = False

    def __post_init__(self) -> None:
        count = partial(as_int, low=0)
        convert_fields(self, monitor=as_str, mode=partial(as_choice, choices=["min", "max"]), restore_best=as_bool)
        convert_fields(self, threshold=as_float, threshold_mode=partial(as_choice, choices=["rel", "abs"]))
        convert_fields(self, patience=count, cooldown=count, factor=as_float, min_lr=as_float)
        if not 0 < self.factor < 1:
            raise ValueError(f"`Plateau.factor` must lie between 0 and 1, such as 0.5, got {self.factor}.")


@dataclass(frozen=True)
class PlateauState:
    """The progress of a `Plateau`. `scale` is the product of its drops so far."""

    scale: float = 1.0
    best: float | None = None
    bad_checks: int = 0
    cooldown_left: int = 0


def step_plateau(plateau: Plateau, state: PlateauState, metric: float) -> PlateauState:
    """Return the state after one more value of the metric, by the rule of torch's `ReduceLROnPlateau`."""
    sign = 1 if plateau.mode == "min" else -1
    if state.best is None:
        improved = sign * metric < float("inf")
    else:
        # torch multiplies by the signed best, which lets a negative metric get worse and count as better.
        margin = plateau.threshold * (abs(state.best) if plateau.threshold_mode == "rel" else 1)
        improved = sign * metric < sign * state.best - margin
    state = replace(state, best=metric, bad_checks=0) if improved else replace(state, bad_checks=state.bad_checks + 1)
    if state.cooldown_left:
        return replace(state, bad_checks=0, cooldown_left=state.cooldown_left - 1)
    if state.bad_checks > plateau.patience:
        return replace(state, scale=state.scale * plateau.factor, bad_checks=0, cooldown_left=plateau.cooldown)
    return state
