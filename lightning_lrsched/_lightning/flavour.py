"""Lightning's names, for the rest of the package.

Lightning ships as two packages whose classes do not mix. A class here is the union of both, for `isinstance` and for
annotations. Whatever is built or called has to come from the package of the object at hand: see `own`.
"""

# ruff: noqa: F401
import operator
import pkgutil
import sys
from contextlib import suppress
from functools import cache, reduce
from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_utilities.core import overrides, rank_zero
from lightning_utilities.core.imports import compare_version
from lightning_utilities.core.rank_zero import rank_zero_info, rank_zero_warn

NEW, OLD = "lightning.pytorch", "pytorch_lightning"
OLDEST_VERSION = "2.5.0"


def _usable_packages() -> list[str]:
    """One that is missing, broken or too old must not stop those who use the other."""
    log, has_chosen = rank_zero.log, NEW in sys.modules or OLD in sys.modules
    usable: list[str] = []
    for name in (OLD, NEW):
        with suppress(Exception):
            import_module(name)
            if compare_version(name.partition(".")[0], operator.ge, OLDEST_VERSION, use_base_version=True):
                usable.insert(0, name)
    if has_chosen:  # both print through the logger of the one that was imported last, which has to stay the user's
        rank_zero.log = log
    return usable or [import_module(NEW).__name__]


PACKAGES = _usable_packages()


@cache
def name_in(package: str, path: str) -> Any:
    """What `path`, such as `"callbacks.Timer"`, names in one package."""
    return pkgutil.resolve_name(f"{package}.{path}")


def in_each(path: str) -> list[Any]:
    """The same in each package."""
    return [name_in(package, path) for package in PACKAGES]


def either(path: str) -> Any:
    """The union of each package's class."""
    return reduce(operator.or_, in_each(path))


def package_of(*kinds: type) -> str:
    """The package of the first class that derives from one of Lightning's. Without any, the usual one."""
    modules = (base.__module__ for kind in kinds for base in kind.__mro__)
    return next((name for module in modules for name in PACKAGES if module.startswith(f"{name}.")), PACKAGES[0])


@cache
def _own(kind: type, path: str) -> Any:
    return name_in(package_of(kind), path)


def own(obj: object, path: str) -> Any:
    """What `path` names in the package that `obj` is from."""
    kind: type = type(obj)
    return _own(kind, path)


def is_overridden(hook: str, module: "LightningModule") -> bool:
    """Whether the module has its own version of a hook."""
    return overrides.is_overridden(hook, module, own(module, "LightningModule"))


if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
    from lightning.pytorch import Callback as CallbackOfBoth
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
    Callback = either("Callback")
    LightningDataModule = either("LightningDataModule")
    LightningModule = either("LightningModule")
    Trainer = either("Trainer")
    BackboneFinetuning = either("callbacks.BackboneFinetuning")
    BaseFinetuning = either("callbacks.BaseFinetuning")
    Checkpoint = either("callbacks.Checkpoint")
    EarlyStopping = either("callbacks.EarlyStopping")
    ModelCheckpoint = either("callbacks.ModelCheckpoint")
    GradientAccumulationScheduler = either("callbacks.GradientAccumulationScheduler")
    StochasticWeightAveraging = either("callbacks.StochasticWeightAveraging")
    Timer = either("callbacks.Timer")
    CometLogger = either("loggers.CometLogger")
    Logger = either("loggers.Logger")
    MLFlowLogger = either("loggers.MLFlowLogger")
    TensorBoardLogger = either("loggers.TensorBoardLogger")
    WandbLogger = either("loggers.WandbLogger")
    CombinedLoader = either("utilities.CombinedLoader")

    class CallbackOfBoth(*in_each("Callback")):
        """The base of our callbacks, which each Trainer and each LightningCLI takes for its own."""
