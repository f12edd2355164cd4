"""Scalars, figures and text, as each logger can take them."""

import io
import posixpath
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from lightning_lrsched._lightning.flavour import (
    CometLogger,
    Logger,
    MLFlowLogger,
    TensorBoardLogger,
    Trainer,
    WandbLogger,
    rank_zero_warn,
)
from lightning_lrsched._lightning.logged import logging_step
from lightning_lrsched._reporting.figures import Picture

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LONGEST_FOR_MLFLOW = 150  # of its 250 characters, which the logger's own prefix needs some of


def viewers(trainer: Trainer) -> list[Logger]:
    """The loggers for which `log_figure` does anything on this rank."""
    kinds = TensorBoardLogger, WandbLogger, MLFlowLogger, CometLogger
    return [logger for logger in trainer.loggers if isinstance(logger, kinds) and trainer.is_global_zero]


def show(trainer: Trainer, name: str, what: str, draw: Callable[[], "Figure"]) -> None:
    """Draw a figure once for all of those, if there are any."""
    if found := viewers(trainer):
        with warn_on_failure(what):
            picture = Picture(draw())
            for logger in found:
                log_figure(logger, name, picture, logging_step(trainer))


def log_scalars(logger: Logger, values: Mapping[str, float], step: int) -> None:
    """Log values under names of the form `prefix/name`, in which `name` may be a user's text."""
    names = _for_mlflow(tuple(values)) if isinstance(logger, MLFlowLogger) else values
    logger.log_metrics(dict(zip(names, values.values(), strict=True)), step=step)


@lru_cache(maxsize=16)
def _for_mlflow(names: tuple[str, ...]) -> list[str]:
    """It stores each name as a path, so `enc` and `enc/bias` cannot both exist. The earlier of two keeps its name."""
    chosen, files, folders = [], set[str](), set[str]()
    for index, (prefix, _, given) in enumerate(name.partition("/") for name in names):
        name = re.sub(r"[^\w. /-]", "_", given, flags=re.ASCII)[:_LONGEST_FOR_MLFLOW]
        if name != posixpath.normpath(name) or not files.isdisjoint(_folders_of(name)):
            name = name.replace("/", "_")
        while name in files or name in folders:
            name = f"{name}_{index}"
        files.add(name)
        folders.update(_folders_of(name))
        chosen.append(f"{prefix}/{name}")
    return chosen


def _folders_of(name: str) -> list[str]:
    return list(map(str, PurePosixPath(name).parents))


def log_figure(logger: Logger, name: str, picture: Picture, step: int) -> None:
    """Log a figure in the logger's own way."""
    if isinstance(logger, TensorBoardLogger):
        logger.experiment.add_image(name, picture.pixels, step, dataformats="HWC")
    elif isinstance(logger, WandbLogger):
        logger.log_image(name, [picture.pixels], step=step)
    elif isinstance(logger, CometLogger):
        logger.experiment.log_image(io.BytesIO(picture.png), name=name, step=step)
    elif isinstance(logger, MLFlowLogger):
        folder, _, stem = name.rpartition("/")
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, f"{stem}.png")
            file.write_bytes(picture.png)
            logger.experiment.log_artifact(logger.run_id, str(file), folder)


def log_details(logger: Logger, text: tuple[str, str], curves: Mapping[str, Iterable[float]], step: int) -> None:
    """TensorBoard only: other loggers share one step axis with training, where a sweep's points do not belong."""
    if isinstance(logger, TensorBoardLogger):
        name, body = text
        # Indented, so that Markdown and HTML in an error's text stay text.
        logger.experiment.add_text(name, "\n".join(f"    {line}" for line in body.splitlines()), step)
        for name, values in curves.items():
            for index, value in enumerate(values):
                logger.experiment.add_scalar(name, value, index)
        logger.experiment.flush()


@contextmanager
def warn_on_failure(what: str) -> Iterator[None]:
    """A report that cannot be written must not cost the user the run."""
    try:
        yield
    except Exception as error:
        rank_zero_warn(f"Could not write {what}: {type(error).__name__}: {error}. Training goes on.")
