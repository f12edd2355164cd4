"""Where a Trainer keeps the state that a batch changes, and what a walk must know of Lightning's classes."""

from typing import Any

from lightning_lrsched._lightning.flavour import Trainer, in_each
from lightning_lrsched._restore.kinds import Data, Machinery, State

for _role, _paths in {
    State: ["Callback"],
    Data: ["LightningDataModule"],
    Machinery: ["Trainer", "strategies.Strategy", "loggers.Logger", "profilers.Profiler", "loops.loop._Loop"],
}.items():
    for _path in _paths:
        for _kind in in_each(_path):
            _role.register(_kind)


def loop_state(trainer: Trainer) -> tuple[list[Any], list[Any]]:
    """What a batch changes in the Trainer: (objects to save with all that they hold, objects to save alone)."""
    loop = trainer.fit_loop.epoch_loop
    progress = [loop.batch_progress, loop.automatic_optimization.optim_progress]
    deep = [*progress, loop.manual_optimization.optim_step_progress, loop._results, trainer._logger_connector]
    deep += [trainer.state, trainer.precision_plugin, getattr(trainer.strategy, "_model_averager", None)]
    deep += [getattr(trainer.strategy.model, "_comm_hooks", None)]
    return deep, [trainer, loop, loop.manual_optimization, *trainer.strategy._lightning_optimizers]
