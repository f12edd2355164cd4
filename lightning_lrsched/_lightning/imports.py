"""Import Lightning's names for the rest of the package.

Lightning ships as two packages, `lightning.pytorch` and `pytorch_lightning`, whose classes do not mix. Each class
here is the union of both, for `isinstance` and for annotations. To build or call something, use `from_package_of`.
"""

import operator
import pkgutil
import sys
from contextlib import suppress
from functools import cache, reduce
from importlib import import_module
from typing import TYPE_CHECKING, Any

# ruff: noqa: F401
from lightning_utilities.core import overrides, rank_zero
from lightning_utilities.core.imports import compare_version
from lightning_utilities.core.rank_zero import rank_zero_info, rank_zero_warn

from lightning_lrsched._snapshot.walk import AlwaysSaved, DataSource, NeverSaved

_NEW, _OLD = "lightning.pytorch", "pytorch_lightning"
OLDEST_VERSION = "2.5.0"


def _usable_packages() -> list[str]:
    """Leave out a package that is missing, broken or too old, so that the other one can still be used."""
    log, has_chosen = rank_zero.log, _NEW in sys.modules or _OLD in sys.modules
    usable: list[str] = []
    for name in (_OLD, _NEW):
        with suppress(Exception):
            import_module(name)
            if compare_version(name.partition(".")[0], operator.ge, OLDEST_VERSION, use_base_version=True):
                usable.insert(0, name)
    if has_chosen:  # both print through the logger of the one that was imported last, which has to stay the user's
        rank_zero.log = log
    return usable or [import_module(_NEW).__name__]


PACKAGES = _usable_packages()


@cache
def from_package(package: str, path: str) -> Any:
    """Import a path such as `"callbacks.Timer"` from one of the two packages."""
    return pkgutil.resolve_name(f"{package}.{path}")


def _union(path: str) -> Any:
    return reduce(operator.or_, (from_package(package, path) for package in PACKAGES))


def package_of(*kinds: type) -> str:
    """Return the package of the first class that derives from one of Lightning's, or else the default package."""
    modules = (base.__module__ for kind in kinds for base in kind.__mro__)
    return next((name for module in modules for name in PACKAGES if module.startswith(f"{name}.")), PACKAGES[0])


def from_package_of(obj: object, path: str) -> Any:
    """Import a path from the package that `obj` belongs to."""
    return from_package(package_of(type(obj)), path)


def is_overridden(hook: str, module: "LightningModule") -> bool:
    return overrides.is_overridden(hook, module, from_package_of(module, "LightningModule"))


if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
    from lightning.pytorch import Callback as PortableCallback
    from lightning.pytorch.callbacks import (
        BackboneFinetuning,
        BaseFinetuning,
        Checkpoint,
        EarlyStopping,
        GradientAccumulationScheduler,
        ModelCheckpoint,
        StochasticWeightAveraging,
        Timer,
    )
    from lightning.pytorch.loggers import CometLogger, Logger, MLFlowLogger, TensorBoardLogger, WandbLogger
    from lightning.pytorch.utilities import CombinedLoader
else:
    Callback = _union("Callback")
    LightningDataModule = _union("LightningDataModule")
    LightningModule = _union("LightningModule")
    Trainer = _union("Trainer")
    BackboneFinetuning = _union("callbacks.BackboneFinetuning")
    BaseFinetuning = _union("callbacks.BaseFinetuning")
    Checkpoint = _union("callbacks.Checkpoint")
    EarlyStopping = _union("callbacks.EarlyStopping")
    ModelCheckpoint = _union("callbacks.ModelCheckpoint")
    GradientAccumulationScheduler = _union("callbacks.GradientAccumulationScheduler")
    StochasticWeightAveraging = _union("callbacks.StochasticWeightAveraging")
    Timer = _union("callbacks.Timer")
    CometLogger = _union("loggers.CometLogger")
    Logger = _union("loggers.Logger")
    MLFlowLogger = _union("loggers.MLFlowLogger")
    TensorBoardLogger = _union("loggers.TensorBoardLogger")
    WandbLogger = _union("loggers.WandbLogger")
    CombinedLoader = _union("utilities.CombinedLoader")

    class PortableCallback(*(from_package(package, "Callback") for package in PACKAGES)):
        """A callback that the Trainer and the LightningCLI of either package accept."""


for _package in PACKAGES:
    AlwaysSaved.register(from_package(_package, "Callback"))
    DataSource.register(from_package(_package, "LightningDataModule"))
    for _path in ("Trainer", "strategies.Strategy", "loggers.Logger", "profilers.Profiler", "loops.loop._Loop"):
        NeverSaved.register(from_package(_package, _path))
