"""Short flags for LightningCLI. The callbacks work with a stock `LightningCLI` too."""

import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from typing_extensions import override

from lightning_lrsched._arguments import flag, signature_of
from lightning_lrsched._lightning.cli import LightningArgumentParser, LightningCLI, expand_values, on_top_of
from lightning_lrsched._lightning.flavour import Trainer, package_of
from lightning_lrsched.callbacks.guard import LRGuardCallback
from lightning_lrsched.callbacks.range_test import LRRangeTestCallback
from lightning_lrsched.callbacks.schedule import LRScheduleCallback

__all__ = ["LRSchedCLI"]

_CALLBACKS = {"lr_range_test": LRRangeTestCallback, "lr_schedule": LRScheduleCallback, "lr_guard": LRGuardCallback}


def _expanded(callback: type, value: Any) -> Any:
    """Return the full form of `true`, `false` or the name of a curve. Any other value stays as it is."""
    if not isinstance(value, (bool, str)):
        return value
    path = f"lightning_lrsched.{callback.__name__}"
    with suppress(ValueError):
        return {"class_path": path} if flag("value", value) else None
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
        self.__class__ = on_top_of(package_of(*given), kind)
        super().__init__(*args, **kwargs)

    @override
    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_core_arguments_to_parser(parser)
        for key, callback in _CALLBACKS.items():
            parser.add_subclass_arguments(callback, key, required=False)
            expand_values(parser, key, partial(_expanded, callback))

    @override
    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        config = self.config_init.get(str(self.subcommand), self.config_init)
        given = kwargs.get("callbacks", config.get("trainer.callbacks")) or []
        ours = [config[key] for key in _CALLBACKS if config.get(key) is not None]
        callbacks = [*(given if isinstance(given, list) else [given]), *ours]
        return super().instantiate_trainer(**{**kwargs, "callbacks": callbacks})
