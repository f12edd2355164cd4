"""The guard's warnings, scalars and figure."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_lrsched._guard.detector import COLLAPSE, NOT_FINITE, Failure
from lightning_lrsched._guard.history import Values
from lightning_lrsched._guard.record import Record, Rollback
from lightning_lrsched._lightning.flavour import Trainer, rank_zero_warn
from lightning_lrsched._lightning.logged import logging_step
from lightning_lrsched._reporting import figures, loggers
from lightning_lrsched._reporting.console import say

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PREFIX = "lr_guard"
_MOST_POINTS, _MOST_STEPS = 4000, 20


def in_words(failure: Failure, step: int) -> str:
    """Describe the failure, as the beginning of a sentence."""
    if failure.cause == NOT_FINITE:
        return f"At step {step}, the loss or the weights are no longer finite"
    if failure.cause == COLLAPSE and not failure.rise:
        return f"At step {step}, the loss has shot up and is now stuck near {failure.level:.3g}, where it began"
    return f"At step {step}, the loss has risen from {failure.best:.3g} to {failure.level:.3g} and stayed up"


def warn_of_a_rollback(trainer: Trainer, failure: Failure, record: Record, most: int) -> None:
    """Warn of the last rollback, and log it."""
    event = record.rollbacks[-1]
    rate = f"multiplied the rate by {event.factor:.3g}, to a base of {event.lr:.3g}"
    rank_zero_warn(
        f"{in_words(failure, event.step)}. The guard has gone back to the state of step {event.to_step}, and"
        f" {'left the rate as it is' if event.factor == 1 else rate}. Training goes on with the next batches. This is"
        f" rollback {len(record.rollbacks)} of at most {most}."
    )
    log_the_rate(trainer, record)


def log_the_rate(trainer: Trainer, record: Record) -> None:
    """Log the number of rollbacks, and the product of the cuts."""
    _log(trainer, rollbacks=len(record.rollbacks), lr_scale=record.lr_scale)


def log_the_spikes(trainer: Trainer, record: Record) -> None:
    """Log the number of spikes so far."""
    _log(trainer, spikes=len(record.spike_steps))


def _log(trainer: Trainer, **values: float) -> None:
    for logger in trainer.loggers:
        with loggers.warn_on_failure("the guard's counts to a logger"):
            scalars = {f"{PREFIX}/{name}": float(value) for name, value in values.items()}
            loggers.log_scalars(logger, scalars, logging_step(trainer))


def list_the_spikes(steps: Sequence[int]) -> None:
    """Print one line with the steps of a fit's spikes, if it had any."""
    if steps:
        what = "1 bad gradient, at step" if len(steps) == 1 else f"{len(steps)} bad gradients, at steps"
        rest = f" and {len(steps) - _MOST_STEPS} more" if len(steps) > _MOST_STEPS else ""
        say(f"{PREFIX}: scaled down or dropped {what} {', '.join(map(str, steps[:_MOST_STEPS]))}{rest}.")


class Trace:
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
        if self._points > _MOST_POINTS:
            joined = np.concatenate(self._parts)
            self._parts = [_highest(joined[len(joined) % 2 :], 2)]
            self._points, self._stride = len(joined) // 2, 2 * self._stride

    def draw(self, rollbacks: Sequence[Rollback]) -> "Figure":
        """Draw the loss and the rate, with the updates that each rollback has undone."""
        steps, losses, rates = np.concatenate([*self._parts, self._waiting]).T
        ax = figures.new_axes()
        is_finite = np.isfinite(losses)
        ax.plot(steps, np.where(is_finite, losses, np.nan), color=figures.BLUE, linewidth=0.7, label="loss")
        is_kept = is_finite.copy()
        for index, event in enumerate(rollbacks):
            is_kept &= (steps <= event.to_step) | (steps > event.step)
            ax.axvspan(
                event.to_step, event.step, color=figures.RED, alpha=0.12, lw=0, label=None if index else "undone"
            )
            ax.axvline(event.step, color=figures.RED, linewidth=0.8)
            text, style = f"{event.cause}, ×{event.factor:.2g} ", {"ha": "right", "va": "top", "rotation": 90}  # noqa: RUF001
            ax.text(event.step, 0.99, text, style, transform=ax.get_xaxis_transform(), size=7, color=figures.RED)
        if is_kept.any():  # or an explosion would flatten the rest
            low, high = losses[is_kept].min(), losses[is_kept].max()
            height = (high - low) or abs(high) or 1.0
            ax.set_ylim(low - height / 20, min(high + height, losses[is_finite].max()) + height / 20)
        right: Any = ax.twinx()
        right.plot(steps, rates, color=figures.ORANGE, linewidth=1.2, label="rate")
        right.set(ylabel="learning rate", yscale="log" if (rates > 0).any() else "linear")
        right.set_ylim(
            bottom=max(right.get_ylim()[0], max(rates, default=0) * math.prod(e.factor for e in rollbacks) / 100)
        )
        right.spines["top"].set_visible(False)
        ax.set(xlabel="step", ylabel="loss")
        figures.figure_of(ax).legend(loc="upper center", ncols=3, frameon=False)
        return figures.figure_of(ax)

    def log(self, trainer: Trainer, rollbacks: Sequence[Rollback]) -> None:
        """Send the figure to the loggers that show figures, if the fit had a rollback."""
        if rollbacks:
            loggers.show(trainer, f"{PREFIX}/run", "the figure of the rollbacks", lambda: self.draw(rollbacks))


def _highest(rows: Values, stride: int) -> Values:
    highest: Values = rows.reshape(-1, stride, 3).max(axis=1)
    return highest
