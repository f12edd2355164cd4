"""Noticing that a run has other weights or optimizers than before."""

from torch import nn

from lightning_lrsched._core.rates import Rates
from lightning_lrsched._lightning.engines import engine_of
from lightning_lrsched._lightning.flavour import Trainer


class Layout:
    """Records which weights and optimizers a run has.

    Attributes:
        ids: The ids of the weights and of the optimizers' state.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._module, self._engine = trainer.lightning_module, engine_of(trainer)
        self._optimizers = list(map(Rates, self._engine.optimizers))
        # A reference to each state keeps a later optimizer's state from getting the same id.
        self._states = [getattr(optimizer, "state", optimizer) for optimizer in self._engine.optimizers]
        self.ids = [*map(id, self._module.parameters()), *map(id, self._states)]

    @property
    def has_lazy_weights(self) -> bool:
        """Whether some weights wait for their first batch."""
        return any(map(nn.parameter.is_lazy, (*self._module.parameters(), *self._module.buffers())))

    def may_have_changed(self) -> bool:
        """Whether an optimizer or a group was added or replaced. This is cheap enough for every batch."""
        present = self._engine.optimizers
        for rates, optimizer in zip(self._optimizers, present, strict=False):
            if rates.optimizer is not optimizer or rates.have_changed():
                return True
        return len(present) != len(self._optimizers)

    def count_unfrozen(self) -> int:
        """Count the weights that an optimizer trains."""
        return sum(
            weight.requires_grad for rates in self._optimizers for of in rates.parameter_lists() for weight in of
        )
