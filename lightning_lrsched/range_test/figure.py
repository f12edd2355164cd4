"""The figure of a range test."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from lightning_lrsched._reporting import figures
from lightning_lrsched.range_test.suggest.curve import finite_part, trend

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def _label(rate: float, _position: int | None = None) -> str:
    """Plain text, because the first use of mathtext costs more than the rest of the figure."""
    exponent = math.log10(rate)
    return (
        f"10{str(round(exponent)).translate(_SUPERSCRIPTS)}" if math.isclose(exponent, round(exponent)) else f"{rate:g}"
    )


def draw(
    lrs: Sequence[float],
    raw_losses: Sequence[float],
    trials: Sequence[tuple[float, float, int]],
    suggestion: float | None,
    good_range: tuple[float, float] | None,
    ax: "Axes | None",
) -> "Figure":
    """Draw on `ax`, or on a new figure. A trial is (rate, loss, updates)."""
    from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

    ax = ax or figures.new_axes()
    rates, losses = finite_part(lrs, raw_losses)
    middle = trend(losses)
    ax.plot(rates, losses, color=figures.GREY, linewidth=0.7, alpha=0.7, label="sweep")
    ax.plot(rates, middle, color=figures.BLUE, linewidth=1.8, label="sweep, centred median")
    scores = [loss for _, loss, _ in trials if math.isfinite(loss)]
    top = math.inf
    if len(losses):
        # A diverged loss is orders of magnitude too high, and would flatten the part that matters.
        opening = losses[: max(len(losses) // 5, 1)]
        bottom, start = min([float(np.quantile(losses, 0.01)), *scores]), float(np.median(opening))
        height = max(start - bottom, 3 * float(np.median(np.abs(opening - start))))
        if height > 0:
            top = start + 0.6 * height
            ax.set_ylim(bottom - 0.08 * height, top)
    if shown := [trial for trial in trials if trial[1] <= top and math.isfinite(trial[1])]:
        peaks, ends, lengths = zip(*shown, strict=True)
        label = f"trials of {max(lengths)} updates"
        ax.plot(peaks, ends, "o", color=figures.ORANGE, mec="white", ms=7, label=label)
    if failed := [trial[0] for trial in trials if trial not in shown]:
        edge = ax.get_xaxis_transform()
        ax.plot(failed, [0.97] * len(failed), "x", color=figures.RED, mew=1.8, transform=edge, label="diverged trials")
    if suggestion is not None:
        ax.axvline(suggestion, color=figures.GREEN, linewidth=1.5, label=f"suggestion: {suggestion:.3g}")
    if good_range is not None:
        low, high = good_range
        ax.axvspan(
            low, high, color=figures.GREEN, alpha=0.13, linewidth=0, label=f"good range: {low:.2g} to {high:.2g}"
        )
    ax.set_xscale("log")
    is_narrow = len(lrs) > 0 and lrs[-1] < 100 * lrs[0]
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if is_narrow else (1,), numticks=12))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda rate, _: f"{rate:g}") if is_narrow else FuncFormatter(_label))
    ax.xaxis.set_minor_locator(NullLocator())
    ax.margins(x=0.02)
    ax.set(xlabel="Learning rate", ylabel="Loss")
    # A fixed height spares the pass over every tick label that places a title by itself.
    ax.set_title(f"Learning-rate range test{'' if suggestion else ': no suggestion'}", fontsize=11, y=1.0)
    ax.legend(loc="lower left", fontsize=8.5, framealpha=0.85, edgecolor="none")
    return figures.figure_of(ax)
