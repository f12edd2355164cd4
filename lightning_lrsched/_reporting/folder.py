"""A folder for one run's reports, which no other run has."""

import os
import posixpath
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import quote

import fsspec

from lightning_lrsched._lightning.flavour import CometLogger, MLFlowLogger, Trainer, WandbLogger
from lightning_lrsched._lightning.shelf import shelf


def place_of_reports(trainer: Trainer, name: str) -> str:
    """Where the folder belongs. Every rank has to call this."""
    root, logger = str(trainer.log_dir or trainer.default_root_dir), trainer.logger
    if not (trainer.is_global_zero and isinstance(logger, (WandbLogger, MLFlowLogger, CometLogger))):
        return posixpath.join(root, name)
    if isinstance(logger, MLFlowLogger):  # which would read a folder in its file store as a broken experiment
        root, store = str(trainer.default_root_dir), logger.save_dir and Path(logger.save_dir).resolve()
        root = os.fspath(store.parent) if store and Path(root).resolve().is_relative_to(store) else root
    # These loggers' runs share one `log_dir`.
    return posixpath.join(root, name, *([quote(str(logger.version), safe="")] if logger.version else []))


def own_folder(trainer: Trainer, place: str, file: str, earlier: bytes | None) -> str:
    """The run's folder, which lacks `file`: `place`, or if another run has that, the first free `place-v<n>`.

    Args:
        earlier: A file that this run has written before, by which a resumed run knows its folder.
    """
    folder: str | None = shelf(trainer).get(place)
    filesystem, _ = fsspec.core.url_to_fs(place)
    if folder is None or filesystem.exists(posixpath.join(folder, file)):
        candidates = (f"{place}-v{version}" if version else place for version in count())
        folder = shelf(trainer)[place] = next(path for path in candidates if _claim(filesystem, path, file, earlier))
    return folder


def _claim(filesystem: Any, path: str, file: str, earlier: bytes | None) -> bool:
    if not filesystem.exists(path):
        try:
            filesystem.makedirs(path, exist_ok=False)
        except FileExistsError:
            if not filesystem.exists(path):  # or else a run beside this one was quicker
                raise
            return False
    held = filesystem.ls(path, detail=False) if filesystem.exists(path) else []  # a bucket has no empty folders
    if earlier is None or filesystem.exists(posixpath.join(path, file)):
        return not held
    return not held or any(filesystem.cat_file(name) == earlier for name in held if name.endswith(".json"))
