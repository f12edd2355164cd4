"""What a range test tells the console, the loggers and the log folder."""

import posixpath
from functools import cache

import fsspec

from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched._lightning.logged import logging_step
from lightning_lrsched._reporting import loggers
from lightning_lrsched._reporting.figures import Picture
from lightning_lrsched.range_test.result import RangeTestResult

PREFIX = "lr_range_test"


def headline(result: RangeTestResult) -> str:
    """The outcome in one line."""
    trials = f" and {len(result.trials)} trials" if result.trials else ""
    cost = f"{len(result.lrs)} points{trials}, {result.updates} updates"
    if result.suggestion is None:
        return f"no suggestion ({cost})"
    good = f", good from {result.good_range[0]:.2g} to {result.good_range[1]:.2g}" if result.good_range else ""
    return f"suggested lr {result.suggestion:.3g}{good} ({result.method}; {cost})"


def summary(result: RangeTestResult) -> str:
    """The outcome in full."""
    lines = [headline(result), f"the sweep ended at {result.lrs[-1]:.3g}: {result.stop_reason}"]
    lines += [text for text in (result.error, result.warning) if text]
    lines += ["", *(f"{name:<12}{'-' if lr is None else format(lr, '.3g')}" for name, lr in result.rules.items())]
    if result.trials:
        lines.append("")
    lines += [f"trial at {trial.lr:<10.3g}loss {trial.loss:.4g}" for trial in sorted(result.trials)]
    return "\n".join(lines)


def write_files(result: RangeTestResult, folder: str, suffix: str, picture: Picture) -> None:
    """`result.json` and `curve.png`, in a local folder or at an fsspec URL."""
    filesystem, path = fsspec.core.url_to_fs(folder)
    filesystem.makedirs(path, exist_ok=True)
    filesystem.pipe_file(posixpath.join(path, f"result{suffix}.json"), result.to_json().encode())
    filesystem.pipe_file(posixpath.join(path, f"curve{suffix}.png"), picture.png)


def publish(trainer: Trainer, result: RangeTestResult, suffix: str) -> None:
    """Write the files and log the result. Every rank has to call this."""
    folder = str(trainer.log_dir or trainer.default_root_dir)
    if not trainer.is_global_zero:
        return
    picture, step = cache(lambda: Picture(result.plot())), logging_step(trainer)
    with loggers.warn_on_failure(f"the range test's report to {folder!r}"):
        write_files(result, posixpath.join(folder, PREFIX), suffix, picture())
    curves = {f"{PREFIX}/sweep_loss{suffix}": result.losses, f"{PREFIX}/sweep_lr{suffix}": result.lrs}
    for logger in trainer.loggers:
        with loggers.warn_on_failure(f"the range test's result to {type(logger).__name__}"):
            if result.suggestion is not None:
                logger.log_metrics({f"{PREFIX}/suggested_lr{suffix}": result.suggestion}, step=step)
            loggers.log_figure(logger, f"{PREFIX}/curve{suffix}", picture(), step)
            loggers.log_details(logger, (f"{PREFIX}/summary{suffix}", summary(result)), curves, step)
