"""Log the guard's counts, and draw the figure of a fit that had a rollback."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_lrsched._lightning.imports import Trainer
from lightning_lrsched._lightning.trainer import logging_step
from lightning_lrsched._reporting import (
    BLUE,
    ORANGE,
    RED,
    figure_of,
    log_scalars,
    new_axes,
    print_info,
    warn_on_failure,
)
from lightning_lrsched.guard.detector import Values
from lightning_lrsched.guard.state import Rollback

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LOG_PREFIX = "lr_guard"
_MAX_POINTS, _MAX_PRINTED_STEPS = 4000, 20


def log_counts(trainer: Trainer, **values: float) -> None:
    scalars = {f"{LOG_PREFIX}/{name}": float(value) for name, value in values.items()}
    for logger in trainer.loggers:
        with warn_on_failure("the guard's counts to a logger"):
            log_scalars(logger, scalars, logging_step(trainer))


def print_spikes(steps: Sequence[int]) -> None:
    """Print one line with the steps of a fit's spikes, if it had any."""
    if steps:
        what = "1 bad gradient, at step" if len(steps) == 1 else f"{len(steps)} bad gradients, at steps"
        shown = steps[:_MAX_PRINTED_STEPS]
        rest = f" and {len(steps) - len(shown)} more" if len(steps) > len(shown) else ""
        print_info(f"{LOG_PREFIX}: scaled down or dropped {what} {', '.join(map(str, shown))}{rest}.")


class LossCurve:
    """Keeps the step, loss and lr of each update for the figure. A long fit keeps the maxima of groups of rows."""

    def __init__(self) -> None:
        self._rows, self._waiting, self._stride = np.empty((0, 3)), np.empty((0, 3)), 1

    def add(self, rows: Values, first_step: int, last_step: int) -> None:
        """Add the history's rows for the updates between these steps."""
        steps = np.linspace(first_step, last_step, len(rows) + 1)[1:]
        waiting = np.concatenate([self._waiting, np.column_stack([steps, rows[:, 1:3]])])
        ready, self._waiting = np.split(waiting, [len(waiting) // self._stride * self._stride])
        self._rows = np.concatenate([self._rows, _group_maxima(ready, self._stride)])
        if len(self._rows) > _MAX_POINTS:
            self._rows, self._stride = _group_maxima(self._rows[len(self._rows) % 2 :], 2), 2 * self._stride

    def draw(self, rollbacks: Sequence[Rollback]) -> "Figure":
        """Draw the loss and the rate, with the updates that each rollback has undone."""
        steps, losses, rates = np.concatenate([self._rows, self._waiting]).T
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
        if is_kept.any():  # the axis leaves out undone losses, or an explosion would flatten the rest
            low, high = losses[is_kept].min(), losses[is_kept].max()
            height = (high - low) or abs(high) or 1.0
            ax.set_ylim(low - height / 20, min(high + height, losses[is_finite].max()) + height / 20)
        right: Any = ax.twinx()
        right.plot(steps, rates, color=ORANGE, linewidth=1.2, label="rate")
        right.set(ylabel="learning rate", yscale="log" if (rates > 0).any() else "linear")
        lowest_of_interest = max(rates, default=0) * math.prod(event.factor for event in rollbacks) / 100
        right.set_ylim(bottom=max(right.get_ylim()[0], lowest_of_interest))
        right.spines["top"].set_visible(False)
        ax.set(xlabel="step", ylabel="loss")
        figure_of(ax).legend(loc="upper center", ncols=3, frameon=False)
        return figure_of(ax)


def _group_maxima(rows: Values, size: int) -> Values:
    maxima: Values = rows.reshape(-1, size, 3).max(axis=1)
    return maxima
