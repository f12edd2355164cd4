"""Scalars, figures and text, as each logger can take them."""

import io
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from lightning_lrsched._lightning.flavour import (
    CometLogger,
    Logger,
    MLFlowLogger,
    TensorBoardLogger,
    WandbLogger,
    rank_zero_warn,
)
from lightning_lrsched._reporting.figures import Picture

_LONGEST_FOR_MLFLOW = 150  # of its 250 characters, which the logger's own prefix needs some of


def shows_figures(logger: Logger) -> bool:
    """Whether `log_figure` does anything for this logger."""
    return isinstance(logger, (TensorBoardLogger, WandbLogger, MLFlowLogger, CometLogger))


def log_scalars(logger: Logger, values: Mapping[str, float], step: int) -> None:
    """Log values under names of the form `prefix/name`, in which `name` may be a user's text."""
    names = _for_mlflow(values) if isinstance(logger, MLFlowLogger) else values
    logger.log_metrics(dict(zip(names, values.values(), strict=True)), step=step)


def _for_mlflow(names: Iterable[str]) -> list[str]:
    """It takes few characters, and stores each name as a path, so that `enc` and `enc/bias` cannot both exist."""
    taken: dict[str, str] = {}
    for index, (prefix, _, name) in enumerate(name.partition("/") for name in names):
        safe = f"{prefix}/{re.sub(r'[^A-Za-z0-9_. -]', '_', name)[:_LONGEST_FOR_MLFLOW]}"
        while safe.lower() in taken:
            safe = f"{safe}_{index}"
        taken[safe.lower()] = safe
    return list(taken.values())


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
