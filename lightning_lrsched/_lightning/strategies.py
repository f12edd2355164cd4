"""Hide what differs between strategies: who makes the updates, and where the state is kept."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_lrsched._lightning.imports import Trainer
from lightning_lrsched._optim.groups import get_parameters
from lightning_lrsched._patches import Patches
from lightning_lrsched._snapshot.walk import NeverSaved, instance_dict, slot_values


class SnapshotContents(NamedTuple):
    """What a snapshot has to know of a strategy. The fields are arguments of `Snapshot`."""

    state: Sequence[Any] = ()
    skip: Sequence[Any] = ()
    scratch: Sequence[Tensor] = ()


@NeverSaved.register
class StrategyAdapter:
    """Serves one device and DDP, and also FSDP2, which a module may apply under any strategy.

    No method communicates with other ranks, so each still works after a rank has failed.

    Attributes:
        is_sharded: Whether each rank holds a part of the state, so that all must save and load it together.
        carries_windows: Whether an accumulation window goes on into the next epoch.
        shows_all_gradients: Whether each rank can see if an optimizer has any gradient.
        steps_optimizer: Whether the strategy calls `step` itself, some time after `on_before_optimizer_step`.
    """

    is_sharded = carries_windows = steps_optimizer = False
    shows_all_gradients = True

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._strategy: Any = trainer.strategy

    @property
    def unrestorable_part(self) -> str | None:
        """The name of whatever keeps state where a snapshot cannot restore it, if anything does."""
        known = ("SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy", "FSDPStrategy")
        if not is_strategy(self._trainer, *known):
            return type(self._strategy).__name__
        return "XLA" if self._strategy.root_device.type == "xla" else None

    @property
    def optimizers(self) -> list[Optimizer]:
        """The optimizers that hold the learning rates, without the wrappers of the strategy."""
        found: list[Optimizer] = self._strategy.optimizers
        return found

    def stepping_optimizer(self, optimizer: Optimizer) -> Optimizer | None:
        """Return the optimizer that this `on_before_optimizer_step` stands for, or None if no update follows."""
        return optimizer

    def step_tracker(self) -> Any:
        """Return an object whose `completed` is `global_step`, which itself takes seven calls to read."""
        loop = self._trainer.fit_loop.epoch_loop
        if self._trainer.lightning_module.automatic_optimization:
            return loop.automatic_optimization.optim_progress.optimizer.step.total
        return loop.manual_optimization.optim_step_progress.total

    @property
    def update_count(self) -> int | None:
        """The strategy's own count of updates, if it keeps one."""
        return None

    @property
    def batches_in_open_window(self) -> int:
        """The batches of an accumulation window that is carried over from the last epoch."""
        return 0

    @property
    def has_scaler(self) -> bool:
        return getattr(self._trainer.precision_plugin, "scaler", None) is not None

    @property
    def scaler_is_at_minimum(self) -> bool:
        """Whether one more skipped update would end the run with an error."""
        return False

    def unscaled(self, norm: Tensor, optimizer: Optimizer) -> Tensor:
        """Take the scaler's factor out of a gradient's norm, if Lightning has left that to the optimizer."""
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        is_scaled = scaler is not None and getattr(optimizer, "_step_supports_amp_scaling", False)
        return norm / scaler.scale(torch.ones_like(norm)) if scaler and is_scaled else norm

    def scaler_state(self) -> dict[str, Any]:
        return self._trainer.precision_plugin.state_dict()

    def load_scaler_state(self, state: dict[str, Any]) -> None:
        self._trainer.precision_plugin.load_state_dict(state)

    def shards(self, weights: Iterable[Tensor]) -> list[Tensor]:
        """Return the tensors that hold the values of these parameters."""
        return list(weights)

    def trained_tensors(self, optimizer: Optimizer) -> list[Tensor]:
        """Return the tensors that the optimizer updates."""
        return get_parameters(optimizer)

    def snapshot_contents(self) -> SnapshotContents:
        """Return what a batch changes besides the module and `trainer.optimizers`."""
        modules = list(self._trainer.lightning_module.modules())
        if not any(hasattr(module, "_get_fsdp_state") for module in modules):
            return SnapshotContents()
        # FSDP2 fills these tables once, in its first forward pass. Emptying them again would break checkpoints.
        tables = [table for each in modules for table in (each._state_dict_pre_hooks, each._load_state_dict_pre_hooks)]
        return SnapshotContents(skip=tables)

    def extra_training_state(self) -> list[Any]:
        """Return the further tensors and optimizers that belong in a `TrainingState`."""
        return []

    def communication_state(self) -> list[dict[Any, Any]]:
        """Return the tables in which DDP's communication hooks, such as PowerSGD, carry tensors between updates."""
        states = [state for _, state in getattr(self._strategy.model, "_comm_hooks", ())]
        values = [value for state in states for value in (*instance_dict(state).values(), *slot_values(state).values())]
        return [value for value in values if isinstance(value, dict)]

    @property
    def saves_folder(self) -> bool:
        """Whether a checkpoint is a folder, into which each rank writes."""
        is_sharded_fsdp1 = getattr(self._strategy, "_state_dict_type", None) == "sharded"
        return is_sharded_fsdp1 or getattr(self._strategy, "_save_distributed_checkpoint", False)

    def excluded_from_training_state(self) -> list[Any]:
        """Return the objects that are attached to the weights, but lead to gradients and counters."""
        return []

    def expose_shards(self) -> None:
        """Make the module's parameters the sharded ones, before they are read. This is safe at any time."""
        _reshard_fsdp2(self._trainer.lightning_module)

    def reshard(self, was_interrupted: bool = False) -> None:
        """Free gathered weights, and forget an interrupted pass, before a snapshot is taken or restored."""
        _reshard_fsdp2(self._trainer.lightning_module, was_interrupted)

    def release_gathered_weights(self) -> None:
        """Make the next forward pass gather every weight from the shards, which are about to change."""
        self.reshard()

    def after_restore(self) -> None:
        """Bring the strategy's own records in line with the restored tensors."""

    def drop_gradients(self, weights: Iterable[Tensor]) -> None:
        """Clear the gradients, including those of an unfinished accumulation window."""
        for weight in weights:
            weight.grad = None

    def silence(self, patches: Patches) -> None:
        """Keep the strategy from logging."""

    def keeping_counters(self) -> AbstractContextManager[Any]:
        """Return a context in which loading a checkpoint leaves the strategy's counters as they are."""
        return nullcontext()


class FSDP2Adapter(StrategyAdapter):
    """Serves `ModelParallelStrategy`."""

    is_sharded = True


class FSDP1Adapter(StrategyAdapter):
    """Serves `FSDPStrategy`, where each weight is a view of a flat shard and may be empty on this rank."""

    is_sharded, shows_all_gradients = True, False

    def _units(self) -> list[Any]:
        from torch.distributed.fsdp import FullyShardedDataParallel

        # Asking for the roots makes FSDP finish its set-up, which a restore must not undo.
        FullyShardedDataParallel.fsdp_modules(self._strategy.model, root_only=True)
        return FullyShardedDataParallel.fsdp_modules(self._strategy.model)

    @override
    def snapshot_contents(self) -> SnapshotContents:
        units, scaler = self._units(), getattr(self._trainer.precision_plugin, "scaler", None)
        helpers = [scaler, *(helper for unit in units for helper in (unit._handle, unit._exec_order_data))]
        # `vars`, since a snapshot leaves the objects of `torch.distributed` alone.
        return SnapshotContents([self._strategy.model, *(vars(helper) for helper in helpers if helper is not None)])

    @override
    def reshard(self, was_interrupted: bool = False) -> None:
        for unit in self._units():
            if (handle := unit._handle) is None:
                continue
            if was_interrupted:
                handle._training_state = type(handle._training_state).IDLE
                for hook in vars(handle.flat_param).pop("_post_backward_hook_state", ())[-1:]:
                    hook.remove()
            # After a validation the root keeps its gathered weights, and would train on them whatever the shards hold.
            handle.reshard(free_unsharded_flat_param=handle.uses_sharded_strategy)
            handle._prefetched = False


def is_strategy(trainer: Trainer, *names: str) -> bool:
    """Return whether the Trainer's strategy is one of these classes of Lightning's, or derives from one."""
    return any(kind.__name__ in names and "lightning" in kind.__module__ for kind in type(trainer.strategy).__mro__)


def _reshard_fsdp2(root: torch.nn.Module, was_interrupted: bool = False) -> None:
    """FSDP2 may have swapped its parameters for gathered ones. It also has to forget a pass that ended halfway."""
    for module in root.modules():
        if hasattr(type(module), "reshard") and hasattr(type(module), "unshard"):
            sharded: Any = module
            if was_interrupted and hasattr(type(module), "reset_iter_state") and sharded._get_fsdp_state()._is_root:
                sharded.reset_iter_state()
            sharded.reshard()
