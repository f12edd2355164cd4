"""Counting the updates that one optimizer really makes."""

from typing import Any

import torch
from torch.optim import Optimizer

from lightning_lrsched import _compat


class UpdateCounter:
    """Unlike `global_step`, this leaves out other optimizers, steps that a scaler skips and steps with no gradient."""

    def __init__(self, optimizer: Optimizer, count: int = 0) -> None:
        self.optimizer, self.count = optimizer, count
        self._in_step = self._saw_gradient = False
        self._hooks = []
        if _compat.runs_step_hooks(optimizer):
            self._hooks = [
                optimizer.register_step_pre_hook(self._enter),
                optimizer.register_step_post_hook(self._leave),
            ]

    def note_attempt(self, optimizer: Optimizer) -> None:
        """Call from `on_before_optimizer_step`, which is all that a wrapper such as Lookahead lets through."""
        if optimizer is self.optimizer:
            self._saw_gradient = self._has_gradient()
            if not self._hooks:
                self.count += self._saw_gradient

    def close(self) -> None:
        """Stop counting."""
        for hook in self._hooks:
            hook.remove()

    def _has_gradient(self) -> bool:
        return any(p.grad is not None for group in self.optimizer.param_groups for p in group["params"])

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
