"""Report a range test to the console, the loggers and the log folder."""

import math
import os
import posixpath
from collections.abc import Callable, Sequence
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import quote

import fsspec
from tqdm.auto import tqdm

from lightning_lrsched._lightning.callback import get_context
from lightning_lrsched._lightning.imports import (
    CometLogger,
    MLFlowLogger,
    TensorBoardLogger,
    Trainer,
    WandbLogger,
)
from lightning_lrsched._lightning.trainer import logging_step
from lightning_lrsched._reporting import RenderedFigure, log_figure, warn_each_time, warn_on_failure
from lightning_lrsched.range_test.result import RangeTestResult, trials_by_stage

LOG_PREFIX = "lr_range_test"


class ProgressDisplay:
    """Shows one progress bar for a whole test, beside the Trainer's own. `done` returns how much of `total` is done."""

    def __init__(self, trainer: Trainer, total: int, unit: str, done: Callable[[], float]) -> None:
        self._total, self._done = total, done
        self._bar, self._task = None, None  # tqdm's bar, or Rich's task
        # Rich's display owns the terminal while it runs, and would garble another bar.
        self._rich: Any = getattr(trainer.progress_bar_callback, "progress", None)
        if trainer.is_global_zero and self._rich is not None and self._rich.console.is_terminal:
            self._task = self._rich.add_task("Range test", total=total)
        elif trainer.is_global_zero and trainer.progress_bar_callback is not None:
            self._bar = tqdm(total=total, desc="Range test", unit=f" {unit}", leave=False, miniters=0)

    def start(self, title: str, sign: int) -> Callable[[float, float], None]:
        """Start a sweep or a trial, and return the function to call with each point's rate and loss."""
        best, is_first = math.inf, True

        def on_point(lr: float, loss: float) -> None:
            nonlocal best, is_first
            best, done = min(best, loss), min(int(self._done()), self._total)
            status = f"lr={lr:.2e}, loss={sign * loss:.4g}, best={sign * best:.4g}"
            if self._task is not None:
                self._rich.update(self._task, completed=done, description=f"{title}: {status}")
            elif self._bar is not None:
                self._bar.set_description_str(title, refresh=False)
                self._bar.set_postfix_str(status, refresh=is_first)
                self._bar.update(done - self._bar.n)
            is_first = False

        return on_point

    def close(self) -> None:
        if self._task is not None:
            self._rich.remove_task(self._task)
        elif self._bar is not None:
            self._bar.close()


def _describe_range(good_range: tuple[float, float] | None) -> str:
    return f", good from {good_range[0]:.2g} to {good_range[1]:.2g}" if good_range else ""


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def describe_best_so_far(suggestion: float, good_range: tuple[float, float], trials: int) -> str:
    best = f"best rate so far {suggestion:.3g}{_describe_range(good_range)}"
    return f"stopped after the sweep and {_counted(trials, 'trial')}; {best}"


def describe_trials(result: RangeTestResult) -> list[str]:
    """Return one line for each round of trials."""
    lines = []
    for stage, trials in trials_by_stage(result):
        ends = [(lr, f"{value:.4g}" if math.isfinite(value) else "diverged") for lr, value, _ in sorted(trials)]
        listed = ", ".join(f"{value} at {lr:.2g}" for lr, value in ends)
        lines.append(f"{stage.judged_by} in trials of {stage.updates} updates: {listed}")
    return lines


def _headline(result: RangeTestResult) -> str:
    trials = f" and {_counted(len(result.trials), 'trial')}" if result.trials else ""
    cost = f"{_counted(len(result.lrs), 'point')}{trials}, {_counted(result.updates, 'update')}"
    if result.suggestion is None:
        return f"no suggestion ({cost})"
    verdict = _describe_range(result.good_range) if result.reliable else ", but unreliable"
    return f"suggested lr {result.suggestion:.3g}{verdict} ({result.method}; {cost})"


def describe_outcome(
    result: RangeTestResult, peaks: list[float], silent: list[str], path: str | None, hint: str | None
) -> str:
    """Return the headline, with what was applied, the callbacks that the test left out, and where the result is."""
    parts = [_headline(result)]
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


def warn_about_result(result: RangeTestResult, was_to_be_applied: bool) -> None:
    """Give the result's warning, if it has one, and say which rate the run trains at."""
    parts = [result.warning]
    if not result.applied and (was_to_be_applied or result.suggestion is None):
        parts.append(f"Training keeps the configured rate, {result.configured_lr:.3g}.")
        if result.suggestion is not None:
            parts.append(f"`apply='always'` would use the suggestion, {result.suggestion:.3g}.")
    if result.warning is not None:
        warn_each_time(" ".join(filter(None, parts)))


def _summary(result: RangeTestResult) -> str:
    lines = [_headline(result), f"the sweep ended at {result.lrs[-1]:.3g}: {result.stop_reason}"]
    lines += [f"configured lr {result.configured_lr:.3g}, {'replaced' if result.applied else 'kept'}"]
    lines += [text for text in (result.error, result.warning, result.advice) if text]
    lines += ["", *(f"{name:<12}{'-' if lr is None else format(lr, '.3g')}" for name, lr in result.rules.items())]
    lines += ["", *describe_trials(result)] if result.trials else []
    return "\n".join(lines)


def write_files(result: RangeTestResult, folder: str, suffix: str, figure: RenderedFigure) -> None:
    """Write `result.json` and `curve.png` to a local folder or an fsspec URL."""
    filesystem, path = fsspec.core.url_to_fs(folder)
    filesystem.makedirs(path, exist_ok=True)
    filesystem.pipe_file(posixpath.join(path, f"result{suffix}.json"), result.to_json().encode())
    filesystem.pipe_file(posixpath.join(path, f"curve{suffix}.png"), figure.png)


def publish_result(
    trainer: Trainer, results: Sequence[RangeTestResult], suffix: str, path: str | None = None
) -> str | None:
    """Write and log the last of a run's results, and return its path if it was written here. All ranks call this.

    Args:
        path: The file of an earlier version of this result, which is overwritten.
    """
    result = results[-1]
    earlier = results[0].to_json().encode() if len(results) > 1 else None
    place, file = _report_path(trainer), f"result{suffix}.json"
    if not trainer.is_global_zero:
        return None
    figure = cache(lambda: RenderedFigure(result.plot()))  # drawn on first use, where a failure is only a warning
    step = logging_step(trainer)
    with warn_on_failure(f"the range test's report to {place!r}"):
        drawn = figure()  # first, since a parallel run could claim the folder for as long as it is empty
        folder = posixpath.dirname(path) if path else _claim_folder(trainer, place, file, earlier)
        write_files(result, folder, suffix, drawn)
        path = posixpath.join(folder, file)
    for logger in trainer.loggers:
        with warn_on_failure(f"the range test's result to {type(logger).__name__}"):
            if result.suggestion is not None:
                logger.log_metrics({f"{LOG_PREFIX}/suggested_lr{suffix}": result.suggestion}, step=step)
            log_figure(logger, f"{LOG_PREFIX}/curve{suffix}", figure(), step)
            if isinstance(logger, TensorBoardLogger):  # other loggers have one step axis, which is no place for a sweep
                _log_summary_and_sweep(logger.experiment, result, suffix, step)
    return path


def _log_summary_and_sweep(writer: Any, result: RangeTestResult, suffix: str, step: int) -> None:
    # The text is indented, so that Markdown and HTML in an error's message stay plain text.
    text = "\n".join(f"    {line}" for line in _summary(result).splitlines())
    writer.add_text(f"{LOG_PREFIX}/summary{suffix}", text, step)
    for index, (lr, loss) in enumerate(zip(result.lrs, result.losses, strict=True)):
        writer.add_scalar(f"{LOG_PREFIX}/sweep_loss{suffix}", loss, index)
        writer.add_scalar(f"{LOG_PREFIX}/sweep_lr{suffix}", lr, index)
    writer.flush()


def _report_path(trainer: Trainer) -> str:
    """Return the path at which the report folder belongs. Every rank has to call this."""
    root, logger = str(trainer.log_dir or trainer.default_root_dir), trainer.logger
    if not (trainer.is_global_zero and isinstance(logger, (WandbLogger, MLFlowLogger, CometLogger))):
        return posixpath.join(root, LOG_PREFIX)
    if isinstance(logger, MLFlowLogger):  # which would read a folder in its file store as a broken experiment
        root = str(trainer.default_root_dir)
        if logger.save_dir and Path(root).resolve().is_relative_to(store := Path(logger.save_dir).resolve()):
            root = os.fspath(store.parent)
    # These loggers' runs share one `log_dir`.
    return posixpath.join(root, LOG_PREFIX, *([quote(str(logger.version), safe="")] if logger.version else []))


def _claim_folder(trainer: Trainer, place: str, file: str, earlier: bytes | None) -> str:
    """Return a folder of this run that lacks `file`: `place`, or else the first free `place-v<n>`.

    Args:
        earlier: The content of this run's first result file, by which a resumed run recognizes its folder.
    """
    folder: str | None = get_context(trainer).report_folders.get(place)
    filesystem, _ = fsspec.core.url_to_fs(place)
    if folder is None or filesystem.exists(posixpath.join(folder, file)):
        candidates = (f"{place}-v{version}" if version else place for version in count())
        folder = get_context(trainer).report_folders[place] = next(
            path for path in candidates if _try_to_claim(filesystem, path, file, earlier)
        )
    return folder


def _try_to_claim(filesystem: Any, path: str, file: str, earlier: bytes | None) -> bool:
    """Create the folder if it is missing, and return whether it is empty or belongs to this run."""
    if not filesystem.exists(path):
        try:
            filesystem.makedirs(path, exist_ok=False)
        except FileExistsError:
            if not filesystem.exists(path):  # or else a parallel run was quicker
                raise
            return False
    held = filesystem.ls(path, detail=False) if filesystem.exists(path) else []  # a bucket has no empty folders
    if earlier is None or filesystem.exists(posixpath.join(path, file)):
        return not held
    return not held or any(filesystem.cat_file(name) == earlier for name in held if name.endswith(".json"))
