"""A run in which Lightning steps torch's optimizers itself."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_lrsched._core.rates import Rates
from lightning_lrsched._lightning.engines.wrappers import reshard, sharding_hook_tables
from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched._restore.kinds import Machinery, attributes, slot_values
from lightning_lrsched._restore.patches import Patches
from lightning_lrsched._restore.torch_private import unscales_in_its_step


class Holdings(NamedTuple):
    """What a batch changes in an engine, as the arguments of `Snapshot`."""

    state: Sequence[Any] = ()
    skip: Sequence[Any] = ()
    scratch: Sequence[Tensor] = ()


@Machinery.register
class Engine:
    """That of one device and of DDP. It knows FSDP2 too, which a module may apply under any strategy.

    No method needs a word with other ranks, so each also works after one of them has failed.

    Attributes:
        is_sharded: Whether each rank holds a part of the state, so that all must save and load it together.
        carries_windows: Whether an accumulation window goes on into the next epoch.
        shows_all_gradients: Whether each rank sees if an optimizer has any gradient.
        steps_the_optimizer: Whether the engine calls `step` itself, some time after `on_before_optimizer_step`.
    """

    is_sharded = carries_windows = steps_the_optimizer = False
    shows_all_gradients = True

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._strategy: Any = trainer.strategy

    @property
    def obstacle(self) -> str | None:
        """The name of what keeps state where a snapshot cannot put it back."""
        return "XLA" if self._strategy.root_device.type == "xla" else None

    @property
    def optimizers(self) -> list[Optimizer]:
        """Those that hold the rates."""
        found: list[Optimizer] = self._strategy.optimizers
        return found

    def about_to_step(self, optimizer: Optimizer) -> Optimizer | None:
        """Which of them `on_before_optimizer_step` stands for. None if no update follows."""
        return optimizer

    def step_tracker(self) -> Any:
        """Its `completed` counts the steps, skipped ones too. `global_step` takes seven calls to read."""
        loop = self._trainer.fit_loop.epoch_loop
        if self._trainer.lightning_module.automatic_optimization:
            return loop.automatic_optimization.optim_progress.optimizer.step.total
        return loop.manual_optimization.optim_step_progress.total

    @property
    def updates_made(self) -> int | None:
        """None unless it keeps a count of its own."""
        return None

    @property
    def carried_batches(self) -> int:
        """Those of an open window, where windows are carried."""
        return 0

    @property
    def has_scaler(self) -> bool:
        """Whether a gradient scaler may skip updates."""
        return getattr(self._trainer.precision_plugin, "scaler", None) is not None

    @property
    def scaler_is_spent(self) -> bool:
        """Whether one more skipped update would end the run with an error."""
        return False

    def unscaled(self, norm: Tensor, optimizer: Optimizer) -> Tensor:
        """Take the scaler's factor out of a gradient's norm, if Lightning has left that to the optimizer."""
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        return norm / scaler.scale(torch.ones_like(norm)) if scaler and unscales_in_its_step(optimizer) else norm

    def scaler_state(self) -> dict[str, Any]:
        """A copy. It is empty without a scaler."""
        return self._trainer.precision_plugin.state_dict()

    def load_scaler_state(self, state: dict[str, Any]) -> None:
        """Put such a copy back."""
        self._trainer.precision_plugin.load_state_dict(state)

    @property
    def hides_gradients(self) -> bool:
        """Whether the optimizers have theirs only inside `step`."""
        return False

    def shards(self, weights: Iterable[Tensor]) -> list[Tensor]:
        """Where the values of a module's parameters are kept."""
        return list(weights)

    def trained(self, optimizer: Optimizer) -> list[Tensor]:
        """The tensors that it updates."""
        return list(chain.from_iterable(Rates(optimizer).parameter_lists()))

    def holdings(self) -> Holdings:
        """Beside the module and `trainer.optimizers`."""
        return Holdings(skip=sharding_hook_tables(self._trainer.lightning_module))

    def learnt(self) -> list[Any]:
        """The tensors and optimizers of a learnt state, beside the shards and what is trained."""
        return []

    def communication_state(self) -> list[dict[Any, Any]]:
        """Return the tables in which DDP's communication hooks, such as PowerSGD, carry tensors between updates."""
        states = [state for _, state in getattr(self._strategy.model, "_comm_hooks", ())]
        values = [value for state in states for value in (*attributes(state).values(), *slot_values(state).values())]
        return [value for value in values if isinstance(value, dict)]

    @property
    def saves_a_folder(self) -> bool:
        """Whether a checkpoint is a folder, into which each rank writes."""
        is_sharded_fsdp1 = getattr(self._strategy, "_state_dict_type", None) == "sharded"
        return is_sharded_fsdp1 or getattr(self._strategy, "_save_distributed_checkpoint", False)

    def not_learnt(self) -> list[Any]:
        """What it has attached to the weights, and that leads on to its gradients and counters."""
        return []

    def show_shards(self) -> None:
        """Before the weights are read. This is safe at any time."""
        reshard(self._trainer.lightning_module)

    def settle(self, was_cut_short: bool = False) -> None:
        """Before a snapshot is taken or restored: let go of gathered weights, and of a pass that ended halfway."""
        reshard(self._trainer.lightning_module, was_cut_short)

    def release_gathered_weights(self) -> None:
        """Make the next forward pass gather every weight from the shards, which are about to change."""
        self.settle()

    def after_a_restore(self) -> None:
        """Bring its records in line with the tensors."""

    def drop_gradients(self, weights: Iterable[Tensor]) -> None:
        """Those of an unfinished window too."""
        for weight in weights:
            weight.grad = None

    def silence(self, patches: Patches) -> None:
        """Keep it from logging."""

    def counting_through_a_load(self) -> AbstractContextManager[Any]:
        """Its counters stay as they are, though a checkpoint is loaded inside."""
        return nullcontext()
