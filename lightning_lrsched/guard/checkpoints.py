"""See to it that each checkpoint is either good, or holds an earlier state that is."""

import math
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import torch

from lightning_lrsched._lightning.distributed import all_gather_floats
from lightning_lrsched._lightning.imports import Trainer, rank_zero_warn
from lightning_lrsched._lightning.trainer import adapter_for
from lightning_lrsched._snapshot.walk import NeverSaved
from lightning_lrsched.guard.detector import EXPLOSIVE_GROWTH, ends_above_the_start
from lightning_lrsched.guard.points import export_point, file_of_this_rank
from lightning_lrsched.guard.run import GuardRun

_GROWTH = 2.0  # of the weights' norm since the last good point, at which a checkpoint is in doubt


class _Assessment(NamedTuple):
    is_broken: bool = False  # the state is not finite
    has_exploded: bool = False
    is_in_doubt: bool = False  # a failure may have begun


@NeverSaved.register
class CheckpointSaver:
    """Wraps one Trainer's `save_checkpoint`, since no hook gets the path or runs when only the weights are saved.

    A signal's handler, such as SLURM's, finds each rank at another place in the step. So with several ranks a save
    starts no rollback, and only ranks that hold shards, which have to save together, exchange anything.
    """

    def __init__(self, trainer: Trainer, run: GuardRun) -> None:
        self._trainer, self._run, self._adapter, self._save = (
            trainer,
            run,
            adapter_for(trainer),
            trainer.save_checkpoint,
        )
        run.patches.set(vars(trainer), "save_checkpoint", self._save_checkpoint)

    def _save_checkpoint(self, filepath: Any, weights_only: bool | None = None, *args: Any, **kwargs: Any) -> None:
        trainer, run = self._trainer, self._run
        is_between_steps = str(trainer.lightning_module._current_fx_name).startswith(("on_train_", "on_validation_"))
        if run.is_on() and trainer.world_size == 1 and is_between_steps and not run.is_checking:
            run.check(reads_the_weights=True)
        is_broken, has_exploded, is_in_doubt = self._assess()
        # A checkpoint of the weights alone has no room for a second state.
        point = run.points.latest if is_broken or (weights_only and has_exploded) else None
        has_two_states = is_in_doubt and not weights_only and point is None
        tensors = self._add_the_good_state() if has_two_states else None
        try:
            with nullcontext() if point is None else run.points.temporarily(point):
                self._save(filepath, weights_only, *args, **kwargs)
        finally:
            run.state.good = None if has_two_states else run.state.good
        if tensors is not None:
            torch.save(tensors, file_of_this_rank(trainer, trainer.strategy.broadcast(filepath)))

    def _assess(self) -> _Assessment:
        run = self._run
        if not run.is_on() or (good := run.points.latest) is None:
            return _Assessment()
        health = run.health.run()
        figures = [
            not health.is_finite,
            health.norm,
            ends_above_the_start(run.current_state().history),
            run.ends_high(),
        ]
        if self._adapter.is_sharded:
            broken, norms, above, high = all_gather_floats(self._trainer, figures)
        else:  # every rank has these figures, and a point's norm is over all ranks
            broken, norms, above, high = ([figure] * self._trainer.world_size for figure in figures)
        norm = math.hypot(*norms)
        has_changed = norm > _GROWTH * good.weight_norm or good.weight_norm > _GROWTH * norm
        has_exploded = any(above) and norm > EXPLOSIVE_GROWTH * good.weight_norm
        return _Assessment(any(broken), has_exploded, any(high) or has_changed)

    def _add_the_good_state(self) -> dict[str, Any] | None:
        """Put the latest good point into the guard's state. Return this rank's tensors if they need a file."""
        run, adapter = self._run, self._adapter
        if run.points.latest is None or not (adapter.is_sharded or self._trainer.is_global_zero):
            return None
        run.state.good = good = export_point(self._trainer, run.points, run.points.latest)
        tensors: dict[str, Any] = good["ranks"][0]
        if adapter.is_sharded:
            good["ranks"] = None if adapter.saves_folder else run.ranks.to_rank_zero(tensors)
        return tensors if adapter.saves_folder else None

    def after_an_error(self) -> None:
        """Prepare for the checkpoints that other callbacks may now save. No other rank can be asked."""
        run = self._run
        with suppress(Exception):  # the device may be gone, and the user has to see the first error
            if (good := run.points.latest) is not None and not run.health.run().is_finite:
                run.monitor.take()
                run.points.go_back_to(good)
                rank_zero_warn(f"The weights were not finite. The guard has restored those of step {good.step}.")
            elif not self._adapter.is_sharded and self._assess().is_in_doubt:
                self._add_the_good_state()
