"""Telling of rollbacks: the warnings, the scalars and the figure."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_lrsched._guard.detector import COLLAPSE, NOT_FINITE, Failure
from lightning_lrsched._guard.history import Values
from lightning_lrsched._guard.record import Rollback
from lightning_lrsched._lightning.flavour import Trainer, rank_zero_warn
from lightning_lrsched._lightning.logged import logging_step
from lightning_lrsched._reporting import figures, loggers

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PREFIX = "lr_guard"
_MOST_POINTS = 4000


def in_words(failure: Failure, step: int) -> str:
    """What the guard has seen."""
    if failure.cause == NOT_FINITE:
        return f"At step {step}, the loss or the weights are no longer finite"
    if failure.cause == COLLAPSE and not failure.rise:
        return f"At step {step}, the loss has burst, and is stuck near {failure.level:.3g}, where it began"
    return f"At step {step}, the loss has risen from {failure.best:.3g} to {failure.level:.3g} and stayed up"


def tell_of(trainer: Trainer, failure: Failure, rollbacks: Sequence[Rollback], most: int, spare: str | None) -> None:
    """Warn of the last rollback, and log it."""
    event = rollbacks[-1]
    rate = f"multiplied the rate by {event.factor:.3g}, to a base of {event.lr:.3g}"
    rank_zero_warn(
        f"{in_words(failure, event.step)}. The guard has gone back to the state of step {event.to_step}, and"
        f" {'left the rate as it is' if event.factor == 1 else rate}. Training goes on with the next batches. This is"
        f" rollback {len(rollbacks)} of at most {most}.{about_the_spare(spare)}"
    )
    scale = math.prod(each.factor for each in rollbacks)
    for logger in trainer.loggers:
        with loggers.warn_on_failure("the rollback to a logger"):
            values = {f"{PREFIX}/rollbacks": float(len(rollbacks)), f"{PREFIX}/lr_scale": scale}
            loggers.log_scalars(logger, values, logging_step(trainer))


def about_the_spare(path: str | None) -> str:
    """A sentence to add, if there is one."""
    return (
        ""
        if path is None
        else f" The latest checkpoint may be a broken one; {path!r} has a good state, until a sound one is saved."
    )


class Trace:
    """(step, loss, rate) over the whole fit. A long one keeps the highest loss of each stretch."""

    def __init__(self) -> None:
        self._parts: list[Values] = []
        self._points, self._waiting, self._stride = 0, np.empty((0, 3)), 1

    def add(self, rows: Values, first_step: int, last_step: int) -> None:
        """The updates between these steps."""
        steps = np.linspace(first_step, last_step, len(rows) + 1)[1:]
        waiting = np.concatenate([self._waiting, np.column_stack([steps, rows[:, 1:]])])
        ready, self._waiting = np.split(waiting, [len(waiting) // self._stride * self._stride])
        if len(ready):
            self._parts.append(_highest(ready, self._stride))
            self._points += len(self._parts[-1])
        if self._points > _MOST_POINTS:
            joined = np.concatenate(self._parts)
            self._parts = [_highest(joined[len(joined) % 2 :], 2)]
            self._points, self._stride = len(joined) // 2, 2 * self._stride

    def draw(self, rollbacks: Sequence[Rollback]) -> "Figure":
        """The loss and the rate, with the updates that each rollback has undone."""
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
        """To the loggers that show figures."""
        if rollbacks:
            loggers.show(trainer, f"{PREFIX}/run", "the figure of the rollbacks", lambda: self.draw(rollbacks))


def _highest(rows: Values, stride: int) -> Values:
    highest: Values = rows.reshape(-1, stride, 3).max(axis=1)
    return highest
