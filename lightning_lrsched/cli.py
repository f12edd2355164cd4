"""Short flags for LightningCLI. The callbacks work with a stock `LightningCLI` too."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typing_extensions import override

from lightning_lrsched._arguments import as_bool, signature_of
from lightning_lrsched._lightning.imports import PACKAGES, Trainer, from_package, package_of
from lightning_lrsched.guard.callback import LRGuardCallback
from lightning_lrsched.lr_schedule.callback import LRScheduleCallback
from lightning_lrsched.range_test.callback import LRRangeTestCallback

__all__ = ["LRSchedCLI"]

if TYPE_CHECKING:
    from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
else:
    LightningArgumentParser = from_package(PACKAGES[0], "cli.LightningArgumentParser")
    LightningCLI = from_package(PACKAGES[0], "cli.LightningCLI")


_CALLBACKS = {"lr_range_test": LRRangeTestCallback, "lr_schedule": LRScheduleCallback, "lr_guard": LRGuardCallback}


def _expand_short_flag(callback: type, value: Any) -> Any:
    """Return the full form of `true`, `false` or the name of a curve. Any other value stays as it is."""
    if not isinstance(value, (bool, str)):
        return value
    path = f"lightning_lrsched.{callback.__name__}"
    with suppress(ValueError):
        return {"class_path": path} if as_bool("value", value) else None
    word = str(value).strip()
    if word.lower() in ("none", "null"):
        return None
    is_a_name = bool(re.fullmatch(r"[\w -]+", word)) and not _names_a_subclass(callback, word)
    if callback is LRScheduleCallback and is_a_name and not Path(word).is_file():
        return {"class_path": path, "init_args": {"schedule": word}}
    return value


def _names_a_subclass(kind: type[Any], name: str) -> bool:
    return kind.__name__ == name or any(_names_a_subclass(each, name) for each in kind.__subclasses__())


class LRSchedCLI(LightningCLI):
    """A `LightningCLI` with `--lr_schedule.*`, `--lr_range_test.*` and `--lr_guard.*`.

    Each callback is off until it gets a flag, such as `--lr_guard=true` or `--lr_schedule=cosine`. It runs in the
    Lightning package of `trainer_class`, `model_class` or `datamodule_class`.

    >>> from lightning.pytorch.demos.boring_classes import BoringModel
    >>> cli = LRSchedCLI(BoringModel, run=False, args=["--lr_schedule.warmup=5%", "--seed_everything=0"])
    >>> type(cli.trainer.callbacks[0]).__name__
    'LRScheduleCallback'
    """

    @signature_of(LightningCLI)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = [value for value in (*args, *kwargs.values()) if isinstance(value, type)]
        kind: type = type(self)
        self.__class__ = _subclass_for_package(package_of(*given), kind)
        super().__init__(*args, **kwargs)

    @override
    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_core_arguments_to_parser(parser)
        for key, callback in _CALLBACKS.items():
            parser.add_subclass_arguments(callback, key, required=False)
            _expand_values(parser, key, partial(_expand_short_flag, callback))

    @override
    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        config = self.config_init.get(str(self.subcommand), self.config_init)
        given = kwargs.get("callbacks", config.get("trainer.callbacks")) or []
        ours = [config[key] for key in _CALLBACKS if config.get(key) is not None]
        callbacks = [*(given if isinstance(given, list) else [given]), *ours]
        return super().instantiate_trainer(**{**kwargs, "callbacks": callbacks})


def _expand_values(parser: Any, key: str, expand: Callable[[Any], Any]) -> None:
    """Pass each value of one argument through `expand` before it is checked, whether a flag or a file has given it."""
    action = next(each for each in parser._actions if each.dest == key)
    action._check_type_ = partial(_check_expanded, action._check_type_, expand)


def _check_expanded(check: Callable[..., Any], expand: Callable[[Any], Any], value: Any, **options: Any) -> Any:
    return check(expand(value), **options)


@cache
def _subclass_for_package(package: str, kind: type) -> Any:
    """Return a subclass of `kind` that inherits from the `LightningCLI` of this package."""
    base = from_package(package, "cli.LightningCLI")
    if issubclass(kind, base):
        return kind
    # A spawned process gets the CLI pickled, and could not find this class by its name.
    members = {"__module__": kind.__module__, "__reduce__": lambda cli: (_new_cli, (package, kind), vars(cli))}
    return type(kind.__name__, (kind, type(base.__name__, (base, LightningCLI), {})), members)


def _new_cli(package: str, kind: type) -> Any:
    """Return an instance whose attributes pickle has yet to set."""
    return object.__new__(_subclass_for_package(package, kind))
