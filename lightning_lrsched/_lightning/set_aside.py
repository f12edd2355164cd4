"""Taking the scheduler of `configure_optimizers` out of a fit."""

from typing import Any

from torch.optim import Optimizer

from lightning_lrsched._core.rates import RATE, Rates
from lightning_lrsched._core.rates.schedulers import is_from_make_scheduler, with_nested
from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched._restore.patches import Patches, do_nothing


class StandIn:
    """Keeps the scheduler's place, because the module may step it, and a checkpoint lists schedulers by position."""

    step = step_update = staticmethod(do_nothing)

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_scheduler"), name)

    def get_last_lr(self) -> list[float]:
        """The rates in force, for a module that logs them."""
        return Rates(self._scheduler.optimizer).read(RATE)


def active_configs(trainer: Trainer) -> list[Any]:
    """Lightning's records of the schedulers that have not been set aside."""
    return [config for config in trainer.lr_scheduler_configs if not isinstance(config.scheduler, StandIn)]


def configs_of(trainer: Trainer, optimizer: Optimizer) -> list[Any]:
    """Those of them that move this optimizer."""
    return [config for config in active_configs(trainer) if config.scheduler.optimizer is optimizer]


def set_aside(patches: Patches, trainer: Trainer, config: Any, interval: str) -> None:
    """Until `patches` are undone. `LearningRateMonitor` logs at the config's `interval`."""
    scheduler, attributes = config.scheduler, vars(trainer.lightning_module)
    stand_in = StandIn(scheduler)
    changes = {"scheduler": stand_in, "interval": interval, "frequency": 1, "reduce_on_plateau": False}
    for name, value in changes.items():
        patches.set(vars(config), name, value)
    for each in filter(is_from_make_scheduler, with_nested([scheduler])):
        each._stop_counting_updates()
    for name in [name for name, value in attributes.items() if value is scheduler]:
        patches.set(attributes, name, stand_in)
