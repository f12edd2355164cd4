"""The figure of a range test."""

import math
from itertools import cycle
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lightning_lrsched._reporting import figures
from lightning_lrsched.range_test.stages import Staged
from lightning_lrsched.range_test.suggest.curve import finite_part, trend

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_STAGE_STYLES = (("o", figures.ORANGE), ("s", figures.PURPLE), ("D", "black"))
_SIGNS = {"min": 1, "max": -1}


class Swept(NamedTuple):
    """The sweep's curve."""

    lrs: list[float]
    losses: list[float]
    judged_by: str
    monitor_mode: str


def _label(rate: float, _position: int | None = None) -> str:
    """Plain text, because the first use of mathtext costs more than the rest of the figure."""
    exponent = math.log10(rate)
    return (
        f"10{str(round(exponent)).translate(_SUPERSCRIPTS)}" if math.isclose(exponent, round(exponent)) else f"{rate:g}"
    )


def draw(
    swept: Swept, stages: Staged, suggestion: float | None, good_range: tuple[float, float] | None, ax: "Axes | None"
) -> "Figure":
    """Draw on `ax`, or on a new figure. Trials that were judged by another value than the sweep get the right axis."""
    ax = ax or figures.new_axes()
    alike = [trial.loss for stage, trials in stages if stage.judged_by == swept.judged_by for trial in trials]
    others = [(stage, trials) for stage, trials in stages if stage.judged_by != swept.judged_by]
    worst = {swept.judged_by: _draw_sweep(ax, swept, alike)}
    right: Any = ax.twinx() if others else ax
    if others:
        worst[others[0][0].judged_by] = _fit_to_trials(right, others)
    _draw_answer(ax, suggestion, good_range)
    failed = []
    for (stage, trials), (marker, colour) in zip(stages, cycle(_STAGE_STYLES)):
        sign = _SIGNS[stage.monitor_mode]
        shown = sorted(trial for trial in trials if sign * trial.loss < worst.get(stage.judged_by, math.inf))
        failed += [trial.lr for trial in trials if trial not in shown]
        label = f"trials of {stage.updates} updates{f', by {stage.judged_by}' if others else ''}"
        if shown:
            peaks, ends, _ = zip(*shown, strict=True)
            axes = ax if stage.judged_by == swept.judged_by else right
            axes.plot(peaks, ends, marker=marker, color=colour, mec="white", ms=7, linewidth=0.8, label=label)
    if failed:
        edge, height = ax.get_xaxis_transform(), 0.97 if swept.monitor_mode == "min" else 0.03
        ax.plot(
            failed, [height] * len(failed), "x", color=figures.RED, mew=1.8, transform=edge, label="diverged trials"
        )
    _draw_frame(ax, swept, has_suggestion=suggestion is not None)
    handles = [handle for axes in dict.fromkeys([ax, right]) for handle in axes.get_legend_handles_labels()[0]]
    corner = "lower left" if swept.monitor_mode == "min" else "upper left"
    for text in right.legend(handles=handles, loc=corner, fontsize=8.5, framealpha=0.85, edgecolor="none").get_texts():
        text.set_parse_math(False)
    return figures.figure_of(ax)


def _draw_sweep(ax: "Axes", swept: Swept, trial_values: list[float]) -> float:
    """Returns the worst value that fits, as a loss."""
    rates, values = finite_part(swept.lrs, swept.losses)
    ax.plot(rates, values, color=figures.GREY, linewidth=0.7, alpha=0.7, label="sweep")
    ax.plot(rates, trend(values), color=figures.BLUE, linewidth=1.8, label="sweep, centred median")
    if not len(values):
        return math.inf
    # A diverged loss is orders of magnitude too high, and would flatten the part that matters.
    sign = _SIGNS[swept.monitor_mode]
    opening = sign * values[: max(len(values) // 5, 1)]
    scores = [sign * value for value in trial_values if math.isfinite(value)]
    best, start = min([float(np.quantile(sign * values, 0.01)), *scores]), float(np.median(opening))
    height = max(start - best, 3 * float(np.median(np.abs(opening - start))))
    if height <= 0:
        return math.inf
    ax.set_ylim(*sorted((sign * (best - 0.08 * height), sign * (start + 0.6 * height))))
    return start + 0.6 * height


def _fit_to_trials(ax: "Axes", stages: Staged) -> float:
    """Returns the worst value that fits, as a loss."""
    ax.set_ylabel(_capitalised(stages[0][0].judged_by), parse_math=False)
    ax.spines["top"].set_visible(False)
    sign = _SIGNS[stages[0][0].monitor_mode]
    losses = [sign * trial.loss for _, trials in stages for trial in trials if math.isfinite(trial.loss)]
    return min(losses) + 20 * (float(np.median(losses)) - min(losses)) + abs(min(losses)) + 1e-12 if losses else 0.0


def _draw_answer(ax: "Axes", suggestion: float | None, good_range: tuple[float, float] | None) -> None:
    if suggestion is not None:
        ax.axvline(suggestion, color=figures.GREEN, linewidth=1.5, label=f"suggestion: {suggestion:.3g}")
    if good_range is not None:
        low, high = good_range
        label = f"good range: {low:.2g} to {high:.2g}"
        ax.axvspan(low, high, color=figures.GREEN, alpha=0.13, linewidth=0, label=label)


def _draw_frame(ax: "Axes", swept: Swept, has_suggestion: bool) -> None:
    from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

    ax.set_xscale("log")
    is_narrow = len(swept.lrs) > 0 and swept.lrs[-1] < 100 * swept.lrs[0]
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if is_narrow else (1,), numticks=12))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda rate, _: f"{rate:g}") if is_narrow else FuncFormatter(_label))
    ax.xaxis.set_minor_locator(NullLocator())
    ax.margins(x=0.02)
    ax.set_xlabel("Learning rate")
    ax.set_ylabel(_capitalised(swept.judged_by), parse_math=False)
    # A fixed height spares the pass over every tick label that places a title by itself.
    ax.set_title(f"Learning-rate range test{'' if has_suggestion else ': no suggestion'}", fontsize=11, y=1.0)


def _capitalised(name: str) -> str:
    """A user's own name stays as it is."""
    return name.capitalize() if name in ("loss", "training loss", "validation loss") else name
