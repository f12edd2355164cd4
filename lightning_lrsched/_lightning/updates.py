"""Counting the updates that one optimizer really makes."""

import inspect
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.optim import Optimizer

from lightning_lrsched._core.rates import Rates
from lightning_lrsched._lightning.run_length import step_tracker
from lightning_lrsched._restore.patches import Patches
from lightning_lrsched._restore.torch_private import version_of


def has_scaler(trainer: Trainer) -> bool:
    """Whether a gradient scaler may skip updates."""
    return getattr(trainer.precision_plugin, "scaler", None) is not None


def _runs_step_hooks(optimizer: Optimizer) -> bool:
    """False for wrappers that never call `Optimizer.__init__`."""
    return hasattr(optimizer, "_optimizer_step_post_hooks") and getattr(type(optimizer).step, "hooked", False)


class UpdateCounter:
    """Unlike `global_step`, this leaves out other optimizers, steps that a scaler skips and steps with no gradient."""

    def __init__(self, trainer: Trainer, optimizer: Optimizer, count: int = 0) -> None:
        self.optimizer, self._rates = optimizer, Rates(optimizer)
        self._count = self._count_before_batch = count
        self._in_step = self._has_material = self._shows_gradients = self._ran_backward = False
        self._steps, self._last_attempt = step_tracker(trainer), -1
        self._hooks = Patches()
        module = trainer.lightning_module
        self._is_automatic, self._is_alone = module.automatic_optimization, len(trainer.optimizers) == 1
        is_module_driven = not self._is_automatic or is_overridden("optimizer_step", module)
        # torch's hooks cost more than the rest of a tick, so they are kept for when Lightning's do not tell enough.
        self._is_hooked = (is_module_driven or has_scaler(trainer)) and _runs_step_hooks(optimizer)
        if self._is_hooked:
            self._hooks.enter_context(optimizer.register_step_pre_hook(self._enter))
            self._hooks.enter_context(optimizer.register_step_post_hook(self._leave))
        self._detours = _Detours(trainer, self._rates) if is_module_driven else None

    @property
    def count(self) -> int:
        """The updates so far."""
        return self._count + 1 if self._detours is not None and self.took_a_detour else self._count

    @property
    def took_a_detour(self) -> bool:
        """Whether this batch has made an update without the optimizer's `step`."""
        return self._detours is not None and self._count == self._count_before_batch and self._detours.made_an_update()

    def note_backward(self) -> None:
        """Call from `on_before_backward`."""
        self._ran_backward = True
        if self._detours is not None:
            self._detours.note_backward()

    def note_attempt(self, optimizer: Optimizer) -> None:
        """Call from `on_before_optimizer_step`, which LBFGS runs several times in one `global_step`."""
        if optimizer is self.optimizer:
            self._has_material, global_step = self._look_for_material(), self._steps.completed
            if self._has_material and not self._is_hooked and global_step != self._last_attempt:
                self._count, self._last_attempt = self._count + 1, global_step

    def end_batch(self) -> int:
        """Call after each batch. Returns the count."""
        if self._detours is not None:
            has_stepped, self._count = self._count > self._count_before_batch, self.count
            self._count_before_batch = self._count
            self._detours.end_batch(has_stepped)
        return self._count

    def close(self) -> None:
        """Stop counting."""
        self._hooks.close()
        if self._detours is not None:
            self._detours.close()

    def _look_for_material(self) -> bool:
        """Whether a step has anything to go by. Some engines never show a gradient, and some methods need none."""
        ran_backward, self._ran_backward = self._ran_backward, False
        if self._rates.has_gradient():
            self._shows_gradients = True
            return True
        return not self._shows_gradients and (ran_backward if self._is_automatic else self._is_alone)

    # Hidden from the compiler, which would otherwise recompile a compiled step for each new count.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _enter(self, *_: Any) -> None:
        self._in_step = True

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _leave(self, optimizer: Optimizer, *_: Any) -> None:
        # A subclass that calls `super().step()` runs the hooks twice. A fused optimizer skips inside its own step.
        if self._in_step and (self._has_material or self._look_for_material()) and not _was_skipped(optimizer):
            self._count += 1
        self._in_step = self._has_material = False


def _was_skipped(optimizer: Optimizer) -> bool:
    return bool(getattr(optimizer, "found_inf", 0))


class _Detours:
    """Notices an update that goes around the optimizer's `step`, as SAM's does. A batch makes one at most.

    An optimizer inside the optimizer tells exactly. Failing that, and only until `step` is seen to be used, a call of
    one of the optimizer's own methods counts, and so do weights that were written after the backward pass.
    """

    def __init__(self, trainer: Trainer, rates: Rates) -> None:
        self._rates, self._patches, self._was_seen = rates, Patches(), False
        self._versions: list[int | None] | None = None
        self._weights: list[torch.Tensor] = []
        optimizer = rates.optimizer
        held = chain(*(value if isinstance(value, (list, tuple)) else [value] for value in vars(optimizer).values()))
        inner = [value for value in held if isinstance(value, Optimizer) and _runs_step_hooks(value)]
        self._is_guessing = not inner
        for each in inner:
            self._patches.enter_context(each.register_step_post_hook(self._note))
        if self._is_guessing:
            others = [Rates(other) for other in trainer.optimizers if other is not optimizer]
            shared = {id(weight) for other in others for weight in chain(*other.parameter_lists())}
            self._weights = [weight for weight in chain(*rates.parameter_lists()) if id(weight) not in shared]
            wrappers = [each for each in trainer.strategy._lightning_optimizers if each.optimizer is optimizer]
            for holder in (optimizer, *wrappers):
                for name in _own_methods(type(optimizer)):
                    self._patches.set(vars(holder), name, self._noting(getattr(holder, name)))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _note(self, optimizer: Optimizer, *_: Any) -> None:
        self._was_seen = self._was_seen or (Rates(optimizer).has_gradient() and not _was_skipped(optimizer))

    def _noting(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            self._note(self._rates.optimizer)
            return method(*args, **kwargs)

        return call

    def _read_versions(self) -> list[int | None]:
        return list(map(version_of, self._weights))

    def note_backward(self) -> None:
        if self._versions is None:
            self._versions = self._read_versions()

    def made_an_update(self) -> bool:
        return self._was_seen or (self._versions is not None and self._versions != self._read_versions())

    def end_batch(self, has_stepped: bool) -> None:
        self._was_seen, self._versions = False, None
        if has_stepped and self._is_guessing:
            self.close()

    def close(self) -> None:
        self._patches.close()
        self._weights, self._versions = [], None


def _own_methods(kind: type) -> set[str]:
    """Those that a class adds to torch's, but for the two with which schedule-free optimizers switch their mode."""
    added = [vars(base) for base in kind.__mro__ if not base.__module__.startswith("torch.")]
    names = {name for members in added for name, member in members.items() if inspect.isfunction(member)}
    return {name for name in names - {"train", "eval"} if name[0] != "_" and not hasattr(Optimizer, name)}
