"""Noticing an update that goes around the optimizer's `step`, as SAM's does."""

import inspect
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_lrsched._core.rates import Rates
from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched._lightning.run_length import step_tracker
from lightning_lrsched._restore.patches import Patches
from lightning_lrsched._restore.torch_private import local_shard, version_of


def runs_step_hooks(optimizer: Optimizer) -> bool:
    """False for wrappers that never call `Optimizer.__init__`."""
    return hasattr(optimizer, "_optimizer_step_post_hooks") and getattr(type(optimizer).step, "hooked", False)


def was_skipped(optimizer: Optimizer) -> bool:
    """Whether a fused optimizer has skipped inside its own step."""
    return bool(getattr(optimizer, "found_inf", 0))


class Detours:
    """Watches one optimizer. A batch makes one such update at most.

    An optimizer inside the optimizer tells exactly. Failing that, there are two signs:

    - A call of one of the optimizer's own methods that returns nothing. Once `step` has been used, only those with
      "step" in their name count.
    - Until `step` is used, weights that were written after the backward pass, if there is no other optimizer.

    A helper or a clamp gives those signs too, so they count only where the gradients are cleared after them.
    """

    def __init__(self, trainer: Trainer, rates: Rates, sees_gradients: bool) -> None:
        self._sees_gradients = sees_gradients
        self._rates, self._patches, self._until_a_step = rates, Patches(), Patches()
        self._is_automatic = trainer.lightning_module.automatic_optimization
        self._steps = step_tracker(trainer)
        self._steps_before_batch = self._steps.completed
        self._was_seen = self._was_called = self._is_in_doubt = False
        self._trusts_signs = self._is_automatic
        self._versions: list[int | None] | None = None
        self._weights: list[torch.Tensor] = []
        held = chain(*(item if isinstance(item, (list, tuple)) else [item] for item in vars(rates.optimizer).values()))
        inner = [value for value in held if isinstance(value, Optimizer) and runs_step_hooks(value)]
        for each in inner:
            self._patches.enter_context(each.register_step_post_hook(self._note_inner_step))
        if not inner:
            self._watch_own_methods(trainer)
            if len(trainer.optimizers) == 1:
                self._weights = list(chain(*rates.parameter_lists()))

    def _watch_own_methods(self, trainer: Trainer) -> None:
        optimizer = self._rates.optimizer
        wrappers = [each for each in trainer.strategy._lightning_optimizers if each.optimizer is optimizer]
        for holder in (optimizer, *wrappers):
            for name in _own_methods(type(optimizer)):
                patches = self._patches if "step" in name else self._until_a_step
                patches.set(vars(holder), name, self._noting(getattr(holder, name)))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _note_inner_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._was_seen = self._was_seen or (self._has_gradient(Rates(optimizer)) and not was_skipped(optimizer))

    def _has_gradient(self, rates: Rates) -> bool:
        return not self._sees_gradients or rates.has_gradient()

    def _noting(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            had_gradient, returned = self._has_gradient(self._rates), method(*args, **kwargs)
            if had_gradient and returned is None and not was_skipped(self._rates.optimizer):
                self._was_called = True
            return returned

        return call

    def _read_versions(self) -> list[int | None]:
        return list(map(version_of, self._weights))

    @property
    def _has_a_sign(self) -> bool:
        return self._was_called or (self._versions is not None and self._versions != self._read_versions())

    @property
    def _gradients_are_cleared(self) -> bool:
        gradients = (weight.grad for weight in chain(*self._rates.parameter_lists()))
        return not any(grad is not None and (grad.is_sparse or local_shard(grad).any()) for grad in gradients)

    def note_backward(self) -> bool:
        """Returns whether it has only now become clear that the last batch made an update."""
        if self._versions is None:
            self._versions = self._read_versions()
        was_in_doubt, self._is_in_doubt = self._is_in_doubt, False
        if was_in_doubt and self._gradients_are_cleared:  # the module clears them at the start of its step
            self._trusts_signs = True
            return True
        return False

    def made_an_update(self) -> bool:
        """Whether this batch has."""
        if self._is_automatic and self._steps.completed == self._steps_before_batch:
            return False
        return self._was_seen or (self._has_a_sign and (self._trusts_signs or self._gradients_are_cleared))

    def end_batch(self, has_stepped: bool) -> None:
        """`has_stepped` is whether the batch has used `step`."""
        if has_stepped:
            self._until_a_step.close()
            self._weights, self._versions = [], None
        self._is_in_doubt = not (has_stepped or self._trusts_signs) and self._has_a_sign and not self.made_an_update()
        self._was_seen = self._was_called = False
        self._versions, self._steps_before_batch = None, self._steps.completed

    def close(self) -> None:
        """Stop watching."""
        self.end_batch(has_stepped=True)
        self._patches.close()


def _own_methods(kind: type) -> set[str]:
    """Those that a class adds to torch's, but for the two with which schedule-free optimizers switch their mode."""
    added = [vars(base) for base in kind.__mro__ if not base.__module__.startswith("torch.")]
    names = {name for members in added for name, member in members.items() if inspect.isfunction(member)}
    return {name for name in names - {"train", "eval"} if name[0] != "_" and not hasattr(Optimizer, name)}
