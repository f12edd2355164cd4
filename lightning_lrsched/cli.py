"""Short flags for LightningCLI. The callbacks work with a stock `LightningCLI` too."""

from typing import Any

from typing_extensions import override

from lightning_lrsched._arguments import signature_of
from lightning_lrsched._lightning.cli import LightningArgumentParser, LightningCLI, on_top_of
from lightning_lrsched._lightning.flavour import Trainer, package_of
from lightning_lrsched.callbacks.guard import LRGuardCallback
from lightning_lrsched.callbacks.range_test import LRRangeTestCallback
from lightning_lrsched.callbacks.schedule import LRScheduleCallback

__all__ = ["LRSchedCLI"]

_CALLBACKS = {"lr_range_test": LRRangeTestCallback, "lr_schedule": LRScheduleCallback, "lr_guard": LRGuardCallback}


class LRSchedCLI(LightningCLI):
    """A `LightningCLI` with `--lr_schedule.*`, `--lr_range_test.*` and `--lr_guard.*`.

    Each callback is off until it gets a flag. It runs in the Lightning package of `trainer_class`, `model_class` or
    `datamodule_class`.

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

    @override
    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        config = self.config_init.get(str(self.subcommand), self.config_init)
        given = kwargs.get("callbacks", config.get("trainer.callbacks")) or []
        ours = [config[key] for key in _CALLBACKS if config.get(key) is not None]
        callbacks = [*(given if isinstance(given, list) else [given]), *ours]
        return super().instantiate_trainer(**{**kwargs, "callbacks": callbacks})
