"""What a range test tells the console, the loggers and the log folder."""

import math
import posixpath
from collections.abc import Sequence
from functools import cache

import fsspec

from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched._lightning.logged import logging_step
from lightning_lrsched._reporting import loggers
from lightning_lrsched._reporting.console import warn_each_time
from lightning_lrsched._reporting.figures import Picture
from lightning_lrsched._reporting.folder import own_folder, place_of_reports
from lightning_lrsched.range_test.result import RangeTestResult, staged

PREFIX = "lr_range_test"


def plan(limit: str, schedule: str | None, judged_by: str) -> str:
    """What a budget is about to be spent on. Without a `schedule` there are no trials."""
    trials = f", then trials as long as the rest pays for, with {schedule}," if schedule else ""
    return f"at most {limit}: a sweep{trials} judged by {judged_by}"


def _good(good_range: tuple[float, float] | None) -> str:
    return f", good from {good_range[0]:.2g} to {good_range[1]:.2g}" if good_range else ""


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def best_so_far(suggestion: float, good_range: tuple[float, float], trials: int) -> str:
    """For a test that did not finish."""
    return (
        f"stopped after the sweep and {_counted(trials, 'trial')}; best rate so far {suggestion:.3g}{_good(good_range)}"
    )


def trial_lines(result: RangeTestResult) -> list[str]:
    """One line for each stage."""
    lines = []
    for stage, trials in staged(result):
        ends = [(lr, f"{value:.4g}" if math.isfinite(value) else "diverged") for lr, value, _ in sorted(trials)]
        listed = ", ".join(f"{value} at {lr:.2g}" for lr, value in ends)
        lines.append(f"{stage.judged_by} in trials of {stage.updates} updates: {listed}")
    return lines


def headline(result: RangeTestResult) -> str:
    """The outcome in one line."""
    trials = f" and {_counted(len(result.trials), 'trial')}" if result.trials else ""
    cost = f"{_counted(len(result.lrs), 'point')}{trials}, {_counted(result.updates, 'update')}"
    if result.suggestion is None:
        return f"no suggestion ({cost})"
    verdict = _good(result.good_range) if result.reliable else ", but unreliable"
    return f"suggested lr {result.suggestion:.3g}{verdict} ({result.method}; {cost})"


def outcome(result: RangeTestResult, peaks: list[float], silent: list[str], path: str | None, hint: str | None) -> str:
    """The headline, with what was applied, the callbacks that the test left out, and where the result is."""
    parts = [headline(result)]
    if peaks:
        rates = ", ".join(f"{peak:.3g}" for peak in peaks)
        parts.append(f"applied, peak rate{'s' * (len(peaks) > 1)} {rates}, was {result.configured_lr:.3g}")
    else:
        parts.append(f"not applied, the configured rate was {result.configured_lr:.3g}")
    if silent:
        parts.append(f"tested without {', '.join(silent)} (see `with_callbacks`)")
    if path:
        parts.append(f"saved to {path}")
    line = "; ".join(parts)
    return f"{line}\n{hint}" if hint else line


def warn_of(result: RangeTestResult, was_to_be_applied: bool) -> None:
    """Give the result's warning, if it has one, and say which rate the run trains at."""
    parts = [result.warning]
    if not result.applied and (was_to_be_applied or result.suggestion is None):
        parts.append(f"Training keeps the configured rate, {result.configured_lr:.3g}.")
        if result.suggestion is not None:
            parts.append(f"`apply='always'` would use the suggestion, {result.suggestion:.3g}.")
    if result.warning is not None:
        warn_each_time(" ".join(filter(None, parts)))


def what_to_set(lr: float, unused: list[str]) -> str:
    """Say that the applied rate is in no hyperparameter. `unused` are those that only look as if they set it."""
    names = f" Changing {' or '.join(f'`{name}`' for name in unused)} would not help." if unused else ""
    return (
        f"The module's hyperparameters do not set the whole of the applied rate.{names} A resume keeps the rate, but a"
        " module from `load_from_checkpoint` lacks it: in `configure_optimizers`, set the optimizer's `lr`, or the"
        f" scheduler's `max_lr`, so that the peak is {lr:.3g}."
    )


def shared_rate(names: list[str]) -> str:
    """Say that the changed hyperparameters also set the rate of an optimizer that was not tested."""
    return (
        f"`{names[0]}` now holds the applied rate, but another optimizer is built from it too, and trains at another"
        " rate in this run. A module from `load_from_checkpoint` would give the applied rate to both. Give each"
        " optimizer a hyperparameter of its own, or test them together with `optimizer_idx='all'`."
    )


def summary(result: RangeTestResult) -> str:
    """The outcome in full."""
    lines = [headline(result), f"the sweep ended at {result.lrs[-1]:.3g}: {result.stop_reason}"]
    lines += [f"configured lr {result.configured_lr:.3g}, {'replaced' if result.applied else 'kept'}"]
    lines += [text for text in (result.error, result.warning, result.advice) if text]
    lines += ["", *(f"{name:<12}{'-' if lr is None else format(lr, '.3g')}" for name, lr in result.rules.items())]
    lines += ["", *trial_lines(result)] if result.trials else []
    return "\n".join(lines)


def write_files(result: RangeTestResult, folder: str, suffix: str, picture: Picture) -> None:
    """`result.json` and `curve.png`, in a local folder or at an fsspec URL."""
    filesystem, path = fsspec.core.url_to_fs(folder)
    filesystem.makedirs(path, exist_ok=True)
    filesystem.pipe_file(posixpath.join(path, f"result{suffix}.json"), result.to_json().encode())
    filesystem.pipe_file(posixpath.join(path, f"curve{suffix}.png"), picture.png)


def publish(trainer: Trainer, results: Sequence[RangeTestResult], suffix: str, path: str | None = None) -> str | None:
    """Write and log the last of a run's results, and return its path if it was written here. All ranks call this.

    Args:
        path: That of an earlier version of this result, which is overwritten.
    """
    result, earlier = results[-1], results[0].to_json().encode() if len(results) > 1 else None
    place, file = place_of_reports(trainer, PREFIX), f"result{suffix}.json"
    if not trainer.is_global_zero:
        return None
    picture, step = cache(lambda: Picture(result.plot())), logging_step(trainer)
    with loggers.warn_on_failure(f"the range test's report to {place!r}"):
        drawn = picture()  # first, since a run beside this one would take a folder that stays empty for its own
        folder = posixpath.dirname(path) if path else own_folder(trainer, place, file, earlier)
        write_files(result, folder, suffix, drawn)
        path = posixpath.join(folder, file)
    curves = {f"{PREFIX}/sweep_loss{suffix}": result.losses, f"{PREFIX}/sweep_lr{suffix}": result.lrs}
    for logger in trainer.loggers:
        with loggers.warn_on_failure(f"the range test's result to {type(logger).__name__}"):
            if result.suggestion is not None:
                logger.log_metrics({f"{PREFIX}/suggested_lr{suffix}": result.suggestion}, step=step)
            loggers.log_figure(logger, f"{PREFIX}/curve{suffix}", picture(), step)
            loggers.log_details(logger, (f"{PREFIX}/summary{suffix}", summary(result)), curves, step)
    return path
