"""Counting the updates that one optimizer really makes."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.optim import Optimizer

from lightning_lrsched._core.rates import Rates


def has_scaler(trainer: Trainer) -> bool:
    """Whether a gradient scaler may skip updates."""
    return getattr(trainer.precision_plugin, "scaler", None) is not None


class UpdateCounter:
    """Unlike `global_step`, this leaves out other optimizers, steps that a scaler skips and steps with no gradient."""

    def __init__(self, trainer: Trainer, optimizer: Optimizer, count: int = 0) -> None:
        self.optimizer, self.count = optimizer, count
        self._in_step = self._saw_gradient = False
        self._last_attempt = -1
        self._hooks = []
        # torch's hooks cost more than the rest of a tick, so they are kept for when Lightning's do not tell enough.
        module = trainer.lightning_module
        may_skip = has_scaler(trainer) or not module.automatic_optimization or is_overridden("optimizer_step", module)
        if may_skip and runs_step_hooks(optimizer):
            self._hooks = [
                optimizer.register_step_pre_hook(self._enter),
                optimizer.register_step_post_hook(self._leave),
            ]

    def note_attempt(self, optimizer: Optimizer, global_step: int) -> None:
        """Call from `on_before_optimizer_step`, which LBFGS runs several times in one `global_step`."""
        if optimizer is self.optimizer:
            self._saw_gradient = self._has_gradient()
            if self._saw_gradient and not self._hooks and global_step != self._last_attempt:
                self.count, self._last_attempt = self.count + 1, global_step

    def close(self) -> None:
        """Stop counting."""
        for hook in self._hooks:
            hook.remove()

    def _has_gradient(self) -> bool:
        lists = Rates(self.optimizer).parameter_lists()
        return any(parameter.grad is not None for parameters in lists for parameter in parameters)

    # Hidden from the compiler, which would otherwise recompile a compiled step for each new count.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _enter(self, *_: Any) -> None:
        self._in_step = True

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _leave(self, optimizer: Optimizer, *_: Any) -> None:
        # A subclass that calls `super().step()` runs the hooks twice. A fused optimizer skips inside its own step.
        if self._in_step and (self._saw_gradient or self._has_gradient()) and not getattr(optimizer, "found_inf", 0):
            self.count += 1
        self._in_step = self._saw_gradient = False


def runs_step_hooks(optimizer: Optimizer) -> bool:
    """False for wrappers that never call `Optimizer.__init__`."""
    return hasattr(optimizer, "_optimizer_step_post_hooks") and getattr(type(optimizer).step, "hooked", False)
