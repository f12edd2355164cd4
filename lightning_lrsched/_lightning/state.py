"""Where a Trainer keeps the state that a batch changes, and what a walk must know of Lightning's classes."""

from typing import Any

from lightning_lrsched._lightning.flavour import PACKAGES, Trainer, name_in
from lightning_lrsched._restore.kinds import Data, Machinery, State

for _package in PACKAGES:
    State.register(name_in(_package, "Callback"))
    Data.register(name_in(_package, "LightningDataModule"))
    for _path in ("Trainer", "strategies.Strategy", "loggers.Logger", "profilers.Profiler", "loops.loop._Loop"):
        Machinery.register(name_in(_package, _path))


def loop_state(trainer: Trainer) -> tuple[list[Any], list[Any]]:
    """What a batch changes in the Trainer: (objects to save with all that they hold, objects to save alone)."""
    loop = trainer.fit_loop.epoch_loop
    progress = [loop.batch_progress, loop.automatic_optimization.optim_progress]
    deep = [*progress, loop.manual_optimization.optim_step_progress, loop._results, trainer._logger_connector]
    deep += [trainer.state, trainer.precision_plugin, getattr(trainer.strategy, "_model_averager", None)]
    deep += [getattr(trainer.strategy.model, "_comm_hooks", None)]
    return deep, [trainer, loop, loop.manual_optimization, *trainer.strategy._lightning_optimizers]
