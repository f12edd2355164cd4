"""Draw a range test: the sweep, a panel for each round of trials, and the outcome as the title."""

import math
import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_lrsched._reporting import BLUE, GREEN, GREY, ORANGE, RED, figure_of, style_axes
from lightning_lrsched.range_test.curve import finite_part, trend

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from lightning_lrsched.range_test.result import RangeTestResult, Stage, Trial

_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_SIGNS = {"min": 1, "max": -1}
# In inches. They are fixed, because an automatic layout draws everything twice.
_SWEEP_WIDTH, _TRIALS_WIDTH, _GAP, _HEIGHT, _BELOW, _ABOVE = 4.2, 2.3, 0.8, 2.7, 0.95, 1.0


def draw_result(result: "RangeTestResult", stages: "list[tuple[Stage, list[Trial]]]", ax: "Axes | None") -> "Figure":
    """Draw a `RangeTestResult` on a new figure, or on `ax`, where the last round of trials is an inset."""
    if ax is None:
        ax, *panels = _new_panels(len(stages))
        _write_outcome(figure_of(ax), result)
        ax.set_title("Sweep", fontsize=10, y=1.0)  # a fixed height spares a pass over every tick label
        add_legend: Any = figure_of(ax).legend
        place = {"loc": "lower center", "ncols": 5}
    else:
        stages, bottom = stages[-1:], 0.1 if result.monitor_mode == "min" else 0.5
        panels = [ax.inset_axes((0.17, bottom, 0.3, 0.34)) for _ in stages]
        ax.set_title(_outcome(result), fontsize=10)
        add_legend, place = ax.legend, {"loc": "upper left", "ncols": 2}
    _draw_sweep(ax, result)
    _mark_rates(ax, result)
    _label_axes(ax, result.judged_by)
    handles = ax.get_legend_handles_labels()[0]
    for panel, (stage, trials) in zip(panels, stages, strict=True):
        _draw_trials(panel, stage, trials, result)
        _mark_rates(panel, result)
        _label_axes(panel, stage.judged_by)
    ax.set_xlabel("Learning rate")
    add_legend(handles=handles, fontsize=8.5, frameon=False, **place)
    return figure_of(ax)


def _new_panels(rounds: int) -> list["Axes"]:
    from matplotlib.figure import Figure

    widths = [_SWEEP_WIDTH if rounds else _SWEEP_WIDTH + _GAP + _TRIALS_WIDTH, *[_TRIALS_WIDTH] * rounds]
    width, height = sum(widths) + _GAP * len(widths) + 0.2, _BELOW + _HEIGHT + _ABOVE
    figure, panels = Figure(figsize=(width, height), dpi=150), []
    for index, own in enumerate(widths):
        left = sum(widths[:index]) + _GAP * (index + 1)
        panels.append(style_axes(figure.add_axes((left / width, _BELOW / height, own / width, _HEIGHT / height))))
        panels[-1].set_xlabel("Peak learning rate")
    return panels


def _outcome(result: "RangeTestResult") -> str:
    configured = f"{result.configured_lr:.3g}" if result.configured_lr else None
    if result.suggestion is None:
        return f"No suggestion: the rate stays at {configured}" if configured else "No suggestion"
    suggestion, caveat = f"{result.suggestion:.3g}", "" if result.reliable else ", though it is unreliable"
    if result.applied:
        return f"Applied a learning rate of {suggestion} (was {configured}){caveat}"
    if not result.reliable:
        return f"The suggestion of {suggestion} is unreliable" + (
            f": the rate stays at {configured}" if configured else ""
        )
    return f"Suggested learning rate: {suggestion}" + (f" (configured: {configured})" if configured else "")


def _write_outcome(figure: "Figure", result: "RangeTestResult") -> None:
    width, height = figure.get_size_inches()
    colour = "black" if result.reliable else RED
    figure.text(0.5, 1 - 0.12 / height, _outcome(result), ha="center", va="top", size=12, weight="bold", color=colour)
    cause = (result.warning or "").partition(". ")[0].removeprefix("The range test has no suggestion: ")
    trials = f" and {len(result.trials)} trials" if result.trials else ""
    detail = cause[:1].upper() + cause[1:].rstrip(".") or f"From a sweep{trials}, in {result.updates} updates"
    lines = "\n".join(textwrap.wrap(f"{detail}.", round(13 * width), max_lines=2))
    figure.text(0.5, 1 - 0.38 / height, lines, ha="center", va="top", size=9, parse_math=False)


def _draw_sweep(ax: "Axes", result: "RangeTestResult") -> None:
    _set_x_range(ax, [*result.lrs, result.configured_lr, result.suggestion, *(trial.lr for trial in result.trials)])
    rates, values = finite_part(result.lrs, result.losses)
    ax.plot(rates, values, color=GREY, linewidth=0.7, alpha=0.7)
    ax.plot(rates, trend(values), color=BLUE, linewidth=1.8, label="sweep, centred median")
    if not len(values):
        return
    # A diverged loss is orders of magnitude too high, and would flatten the part that matters.
    sign = _SIGNS[result.monitor_mode]
    opening = sign * values[: max(len(values) // 5, 1)]
    best, start = float(np.quantile(sign * values, 0.01)), float(np.median(opening))
    height = max(start - best, 3 * float(np.median(np.abs(opening - start))))
    if height > 0:
        ax.set_ylim(*sorted((sign * (best - 0.08 * height), sign * (start + 0.6 * height))))


def _draw_trials(ax: "Axes", stage: "Stage", trials: "list[Trial]", result: "RangeTestResult") -> None:
    """Draw a round of trials. A trial that diverged, or would flatten the others, is a cross at the edge."""
    _set_x_range(ax, [result.suggestion, *(trial.lr for trial in trials)])
    sign = _SIGNS[stage.monitor_mode]
    losses = sorted(sign * trial.loss for trial in trials if math.isfinite(trial.loss))
    worst = losses[0] + 20 * (losses[len(losses) // 2] - losses[0]) + abs(losses[0]) if losses else -math.inf
    shown = sorted(trial for trial in trials if sign * trial.loss <= worst)
    failed = [trial.lr for trial in trials if trial not in shown]
    ax.plot([each.lr for each in shown], [each.loss for each in shown], "o-", color=ORANGE, mec="white", ms=8)
    edge = [0.96 if sign > 0 else 0.04] * len(failed)
    ax.plot(failed, edge, "x", color=RED, mew=2, ms=7, transform=ax.get_xaxis_transform())
    ax.margins(y=0.12)
    ax.set_title(f"Trials of {stage.updates} updates", fontsize=10, y=1.0)


def _set_x_range(ax: "Axes", rates: list[float | None]) -> None:
    known = list(filter(None, rates)) or [1.0]
    ax.set_xscale("log")
    ax.set_xlim(min(known) / 1.6, max(known) * 1.6)


def _mark_rates(ax: "Axes", result: "RangeTestResult") -> None:
    if result.configured_lr:
        label = f"configured: {result.configured_lr:.3g}"
        ax.axvline(result.configured_lr, color="black", linestyle="--", linewidth=1.2, label=label)
    colour = GREEN if result.reliable else RED
    if result.suggestion is not None:
        label = f"{'suggestion' if result.reliable else 'unreliable suggestion'}: {result.suggestion:.3g}"
        ax.axvline(result.suggestion, color=colour, linewidth=1.8, label=label)
    if result.good_range is not None and result.reliable:
        low, high = result.good_range
        ax.axvspan(low, high, color=GREEN, alpha=0.1, linewidth=0, label=f"good range: {low:.2g} to {high:.2g}")


def _label_axes(ax: "Axes", judged_by: str) -> None:
    from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

    low, high = ax.get_xlim()
    is_narrow = high < 100 * low
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 3) if is_narrow else (1,), numticks=12))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda rate, _: f"{rate:g}" if is_narrow else _power_of_ten(rate)))
    ax.xaxis.set_minor_locator(NullLocator())
    ax.tick_params(labelsize=8.5)
    is_our_name = judged_by in ("loss", "training loss", "validation loss")
    ax.set_ylabel(judged_by.capitalize() if is_our_name else judged_by, parse_math=False)


def _power_of_ten(rate: float) -> str:
    """Return plain text, because the first use of mathtext costs more than the rest of the figure."""
    return f"10{str(round(math.log10(rate))).translate(_SUPERSCRIPTS)}"
