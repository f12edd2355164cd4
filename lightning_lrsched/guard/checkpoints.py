"""Make sure that each checkpoint either has good weights, or also holds an earlier state that has.

A signal's handler, such as SLURM's, may save while each rank is at another place in the step. So with several ranks a
save starts no rollback, and only sharded ranks, which have to save together anyway, communicate.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from lightning_lrsched._lightning.distributed import all_gather_floats
from lightning_lrsched._lightning.imports import rank_zero_warn
from lightning_lrsched._sandbox.training_state import export_training_state
from lightning_lrsched.guard.detector import EXPLOSIVE_GROWTH, ends_above_start
from lightning_lrsched.guard.points import rank_file
from lightning_lrsched.guard.run import GuardRun
from lightning_lrsched.guard.state import history_to_dict

_SUSPECT_NORM_RATIO = 2.0  # between the weights' norm now and at the last good point, in either direction


class _Assessment(NamedTuple):
    is_nonfinite: bool = False
    has_exploded: bool = False
    may_be_failing: bool = False


def wrap_save_checkpoint(run: GuardRun) -> None:
    """Wrap the Trainer's `save_checkpoint`, since no hook gets the path or runs when only the weights are saved."""
    run.patches.set(vars(run.trainer), "save_checkpoint", partial(_save_checkpoint, run, run.trainer.save_checkpoint))


def _save_checkpoint(
    run: GuardRun, save: Callable[..., None], filepath: Any, weights_only: bool | None = None, *args: Any, **kwargs: Any
) -> None:
    trainer = run.trainer
    is_between_steps = str(trainer.lightning_module._current_fx_name).startswith(("on_train_", "on_validation_"))
    if run.is_active() and trainer.world_size == 1 and is_between_steps and not run.is_checking:
        run.check(check_weights=True)
    is_nonfinite, has_exploded, may_be_failing = _assess(run)
    # A checkpoint of the weights alone has no room for a second state.
    substitute = run.points.latest if is_nonfinite or (weights_only and has_exploded) else None
    has_two_states = may_be_failing and not weights_only and substitute is None
    tensors = _add_good_state(run) if has_two_states else None
    try:
        with nullcontext() if substitute is None else run.points.temporarily(substitute):
            save(filepath, weights_only, *args, **kwargs)
    finally:
        if has_two_states:
            run.state.good = None
    if tensors is not None:
        torch.save(tensors, rank_file(trainer, trainer.strategy.broadcast(filepath)))


def prepare_checkpoint_after_error(run: GuardRun) -> None:
    """Prepare for the checkpoints that other callbacks may save after an error, without the other ranks."""
    with suppress(Exception):  # the device may be gone, and the user has to see the first error
        if (good := run.points.latest) is not None and not run.health.measure().is_finite:
            run.recorder.pop_updates()
            run.points.roll_back_to(good)
            rank_zero_warn(f"The weights were not finite. The guard has restored those of step {good.step}.")
        elif not run.adapter.is_sharded and _assess(run).may_be_failing:
            _add_good_state(run)


def _assess(run: GuardRun) -> _Assessment:
    if not run.is_active() or (good := run.points.latest) is None:
        return _Assessment()
    health = run.health.measure()
    own = [not health.is_finite, health.norm, ends_above_start(run.current_state().history), run.ends_high()]
    if run.adapter.is_sharded:
        nonfinite, norms, above_start, high = all_gather_floats(run.trainer, own)
    else:  # every rank has the same values, and a point's norm is over all ranks
        nonfinite, norms, above_start, high = ([value] * run.trainer.world_size for value in own)
    norm = math.hypot(*norms)
    has_changed = norm > _SUSPECT_NORM_RATIO * good.weight_norm or good.weight_norm > _SUSPECT_NORM_RATIO * norm
    has_exploded = any(above_start) and norm > EXPLOSIVE_GROWTH * good.weight_norm
    return _Assessment(any(nonfinite), has_exploded, any(high) or has_changed)


def _add_good_state(run: GuardRun) -> dict[str, Any] | None:
    """Put the latest good point into the guard's state. Return this rank's tensors if they need a file of their own."""
    adapter, point = run.adapter, run.points.latest
    if point is None or not (adapter.is_sharded or run.trainer.is_global_zero):
        return None
    with run.points.temporarily(point):
        tensors = export_training_state(run.trainer)
    run.state.good = {"step": point.step, "history": history_to_dict(point.history), "ranks": [tensors]}
    if adapter.is_sharded:
        run.state.good["ranks"] = None if adapter.saves_folder else run.ranks.to_rank_zero(tensors)
    return tensors if adapter.saves_folder else None
