"""Write to the console and to the loggers, and draw figures.

matplotlib is imported on first use, and pyplot never, so that no backend is chosen.
"""

import io
import posixpath
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, lru_cache
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import numpy as np
from lightning_utilities.core.rank_zero import rank_zero_only
from tqdm import tqdm

from lightning_lrsched._lightning.imports import (
    CometLogger,
    Logger,
    MLFlowLogger,
    TensorBoardLogger,
    Trainer,
    WandbLogger,
    rank_zero_info,
    rank_zero_warn,
)
from lightning_lrsched._lightning.trainer import logging_step

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_MLFLOW_NAME = 150  # of its 250 characters, since the logger adds a prefix of its own

# Okabe and Ito's palette, which stays distinct under colour blindness.
BLUE, ORANGE, GREEN, RED, PURPLE, GREY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#8C8C8C"


def print_info(line: str) -> None:
    """Print on rank zero, clear of the progress bar."""
    with tqdm.external_write_mode():
        rank_zero_info(line)


@rank_zero_only
def warn_each_time(text: str) -> None:
    """Warn, also if the same text has been shown before. Python would hide it as a repeat in a loop over seeds."""
    warnings.warn_explicit(text, UserWarning, __file__, 0, module=__name__)


class WarnOnce:
    """Gives one warning for each cause. Faults that follow from the same mistake share a cause."""

    def __init__(self, prefix: str = "", is_silent: bool = False) -> None:
        self._prefix, self._is_silent = prefix, is_silent
        self.causes: set[str] = set()

    def __call__(self, cause: str, text: str, on_any_rank: bool = False) -> None:
        if cause not in self.causes and not self._is_silent:
            self.causes.add(cause)
            if on_any_rank or getattr(rank_zero_only, "rank", 0) == 0:
                warnings.warn(f"{self._prefix}{text}", stacklevel=2)


def new_axes(height: float = 4.0) -> "Axes":
    """Return axes on a new figure. The margins are fixed, because an automatic layout draws everything twice."""
    from matplotlib.figure import Figure

    return style_axes(Figure(figsize=(6.4, height), dpi=150).add_axes((0.125, 0.52 / height, 0.77, 1 - 0.88 / height)))


def style_axes(axes: "Axes") -> "Axes":
    """Give the axes a light grid and an open frame, and return them."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#EBEBEB", linewidth=0.6)
    axes.set_axisbelow(True)
    return axes


def figure_of(axes: "Axes") -> "Figure":
    """Return the whole figure, also for axes in a subfigure."""
    figure: Any = axes.figure
    root: Figure = figure.figure
    return root


class RenderedFigure:
    """Draws a figure once, for all the loggers and files that need it."""

    def __init__(self, figure: "Figure") -> None:
        from matplotlib.backends.backend_agg import FigureCanvasAgg

        canvas: Any = FigureCanvasAgg(figure)
        canvas.draw()
        self._rgba = np.array(canvas.buffer_rgba())
        self.pixels = self._rgba[..., :3]

    @cached_property
    def png(self) -> bytes:
        from matplotlib.image import imsave

        file = io.BytesIO()
        imsave(file, self._rgba, format="png", dpi=150, pil_kwargs={"compress_level": 1})
        return file.getvalue()


def figure_loggers(trainer: Trainer) -> list[Logger]:
    """Return the loggers that can show a figure, on rank zero."""
    kinds = TensorBoardLogger, WandbLogger, MLFlowLogger, CometLogger
    return [logger for logger in trainer.loggers if isinstance(logger, kinds) and trainer.is_global_zero]


def draw_and_log(trainer: Trainer, name: str, what: str, draw: Callable[[], "Figure"]) -> None:
    """Log a figure. It is drawn only if a logger can show it."""
    if found := figure_loggers(trainer):
        with warn_on_failure(what):
            figure = RenderedFigure(draw())
            for logger in found:
                log_figure(logger, name, figure, logging_step(trainer))


def log_scalars(logger: Logger, values: Mapping[str, float], step: int) -> None:
    """Log values under names of the form `prefix/name`, in which `name` may be a user's text."""
    names = _mlflow_names(tuple(values)) if isinstance(logger, MLFlowLogger) else values
    logger.log_metrics(dict(zip(names, values.values(), strict=True)), step=step)


@lru_cache(maxsize=16)
def _mlflow_names(names: tuple[str, ...]) -> list[str]:
    """MLflow stores each name as a path, so `enc` and `enc/bias` cannot both exist. The later one is changed."""
    chosen, files, folders = [], set[str](), set[str]()
    for index, (prefix, _, given) in enumerate(name.partition("/") for name in names):
        name = re.sub(r"[^\w. /-]", "_", given, flags=re.ASCII)[:_MAX_MLFLOW_NAME]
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


def log_figure(logger: Logger, name: str, figure: RenderedFigure, step: int) -> None:
    if isinstance(logger, TensorBoardLogger):
        logger.experiment.add_image(name, figure.pixels, step, dataformats="HWC")
    elif isinstance(logger, WandbLogger):
        logger.log_image(name, [figure.pixels], step=step)
    elif isinstance(logger, CometLogger):
        logger.experiment.log_image(io.BytesIO(figure.png), name=name, step=step)
    elif isinstance(logger, MLFlowLogger):
        folder, _, stem = name.rpartition("/")
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, f"{stem}.png")
            file.write_bytes(figure.png)
            logger.experiment.log_artifact(logger.run_id, str(file), folder)


@contextmanager
def warn_on_failure(what: str) -> Iterator[None]:
    """Turn an error into a warning, since a report that cannot be written must not end the run."""
    try:
        yield
    except Exception as error:
        rank_zero_warn(f"Could not write {what}: {type(error).__name__}: {error}. Training goes on.")
