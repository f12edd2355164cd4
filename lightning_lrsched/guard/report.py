"""The guard's warnings, scalars and figure."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_lrsched._lightning.imports import Trainer, rank_zero_warn
from lightning_lrsched._lightning.trainer import logging_step
from lightning_lrsched._reporting import (
    BLUE,
    ORANGE,
    RED,
    draw_and_log,
    figure_of,
    log_scalars,
    new_axes,
    print_info,
    warn_on_failure,
)
from lightning_lrsched.guard.detector import COLLAPSE, NOT_FINITE, Failure, Values
from lightning_lrsched.guard.state import GuardState, Rollback

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LOG_PREFIX = "lr_guard"
_MAX_POINTS, _MAX_STEPS = 4000, 20


def describe_failure(failure: Failure, step: int) -> str:
    """Describe the failure, as the beginning of a sentence."""
    if failure.cause == NOT_FINITE:
        return f"At step {step}, the loss or the weights are no longer finite"
    if failure.cause == COLLAPSE and not failure.rise:
        return f"At step {step}, the loss has shot up and is now stuck near {failure.level:.3g}, where it began"
    return f"At step {step}, the loss has risen from {failure.best:.3g} to {failure.level:.3g} and stayed up"


def warn_of_rollback(trainer: Trainer, failure: Failure, state: GuardState, most: int) -> None:
    """Warn of the last rollback, and log it."""
    event = state.rollbacks[-1]
    rate = f"multiplied the rate by {event.factor:.3g}, to a base of {event.lr:.3g}"
    rank_zero_warn(
        f"{describe_failure(failure, event.step)}. The guard has gone back to the state of step {event.to_step}, and"
        f" {'left the rate as it is' if event.factor == 1 else rate}. Training goes on with the next batches. This is"
        f" rollback {len(state.rollbacks)} of at most {most}."
    )
    log_lr_scale(trainer, state)


def log_lr_scale(trainer: Trainer, state: GuardState) -> None:
    """Log the number of rollbacks, and the product of the cuts."""
    _log(trainer, rollbacks=len(state.rollbacks), lr_scale=state.lr_scale)


def log_spikes(trainer: Trainer, state: GuardState) -> None:
    _log(trainer, spikes=len(state.spike_steps))


def _log(trainer: Trainer, **values: float) -> None:
    for logger in trainer.loggers:
        with warn_on_failure("the guard's counts to a logger"):
            scalars = {f"{LOG_PREFIX}/{name}": float(value) for name, value in values.items()}
            log_scalars(logger, scalars, logging_step(trainer))


def print_spikes(steps: Sequence[int]) -> None:
    """Print one line with the steps of a fit's spikes, if it had any."""
    if steps:
        what = "1 bad gradient, at step" if len(steps) == 1 else f"{len(steps)} bad gradients, at steps"
        rest = f" and {len(steps) - _MAX_STEPS} more" if len(steps) > _MAX_STEPS else ""
        print_info(f"{LOG_PREFIX}: scaled down or dropped {what} {', '.join(map(str, steps[:_MAX_STEPS]))}{rest}.")


class LossCurve:
    """Keeps the step, loss and rate of a whole fit for the figure. Of a long fit, it keeps each stretch's highest."""

    def __init__(self) -> None:
        self._parts: list[Values] = []
        self._points, self._waiting, self._stride = 0, np.empty((0, 3)), 1

    def add(self, rows: Values, first_step: int, last_step: int) -> None:
        """Add the history's rows for the updates between these steps."""
        steps = np.linspace(first_step, last_step, len(rows) + 1)[1:]
        waiting = np.concatenate([self._waiting, np.column_stack([steps, rows[:, 1:3]])])
        ready, self._waiting = np.split(waiting, [len(waiting) // self._stride * self._stride])
        if len(ready):
            self._parts.append(_highest(ready, self._stride))
            self._points += len(self._parts[-1])
        if self._points > _MAX_POINTS:
            joined = np.concatenate(self._parts)
            self._parts = [_highest(joined[len(joined) % 2 :], 2)]
            self._points, self._stride = len(joined) // 2, 2 * self._stride

    def draw(self, rollbacks: Sequence[Rollback]) -> "Figure":
        """Draw the loss and the rate, with the updates that each rollback has undone."""
        steps, losses, rates = np.concatenate([*self._parts, self._waiting]).T
        ax = new_axes()
        is_finite = np.isfinite(losses)
        ax.plot(steps, np.where(is_finite, losses, np.nan), color=BLUE, linewidth=0.7, label="loss")
        is_kept = is_finite.copy()
        for index, event in enumerate(rollbacks):
            is_kept &= (steps <= event.to_step) | (steps > event.step)
            ax.axvspan(event.to_step, event.step, color=RED, alpha=0.12, lw=0, label=None if index else "undone")
            ax.axvline(event.step, color=RED, linewidth=0.8)
            text, style = f"{event.cause}, ×{event.factor:.2g} ", {"ha": "right", "va": "top", "rotation": 90}  # noqa: RUF001
            ax.text(event.step, 0.99, text, style, transform=ax.get_xaxis_transform(), size=7, color=RED)
        if is_kept.any():  # or an explosion would flatten the rest
            low, high = losses[is_kept].min(), losses[is_kept].max()
            height = (high - low) or abs(high) or 1.0
            ax.set_ylim(low - height / 20, min(high + height, losses[is_finite].max()) + height / 20)
        right: Any = ax.twinx()
        right.plot(steps, rates, color=ORANGE, linewidth=1.2, label="rate")
        right.set(ylabel="learning rate", yscale="log" if (rates > 0).any() else "linear")
        right.set_ylim(
            bottom=max(right.get_ylim()[0], max(rates, default=0) * math.prod(e.factor for e in rollbacks) / 100)
        )
        right.spines["top"].set_visible(False)
        ax.set(xlabel="step", ylabel="loss")
        figure_of(ax).legend(loc="upper center", ncols=3, frameon=False)
        return figure_of(ax)

    def log(self, trainer: Trainer, rollbacks: Sequence[Rollback]) -> None:
        """Send the figure to the loggers that show figures, if the fit had a rollback."""
        if rollbacks:
            draw_and_log(trainer, f"{LOG_PREFIX}/run", "the figure of the rollbacks", lambda: self.draw(rollbacks))


def _highest(rows: Values, stride: int) -> Values:
    highest: Values = rows.reshape(-1, stride, 3).max(axis=1)
    return highest
