"""Count the updates that optimizers really make.

`global_step` cannot serve: it includes other optimizers, steps that a gradient scaler skips and steps with no gradient.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_lrsched._lightning.imports import Trainer, is_overridden
from lightning_lrsched._lightning.strategies import StrategyAdapter
from lightning_lrsched._lightning.trainer import adapter_for
from lightning_lrsched._optim.groups import get_parameters, has_gradient
from lightning_lrsched._patches import Patches
from lightning_lrsched._torch_internals import local_shard, tensor_version


def runs_step_hooks(optimizer: Optimizer) -> bool:
    """Return False for a wrapper that never calls `Optimizer.__init__`."""
    return hasattr(optimizer, "_optimizer_step_post_hooks") and getattr(type(optimizer).step, "hooked", False)


def _was_skipped(optimizer: Optimizer) -> bool:
    """Return whether a fused optimizer has skipped the update inside its own step."""
    return bool(getattr(optimizer, "found_inf", 0))


class UpdateCounter(ABC):
    """Counts updates. Its owner passes Lightning's hooks on to it."""

    @property
    @abstractmethod
    def count(self) -> int: ...

    def made_custom_step(self) -> bool:
        """Return whether this batch has made an update without the optimizer's `step`."""
        return False

    def on_before_backward(self) -> bool:
        """Return True if it has only now become clear that the last batch made an update."""
        return False

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:  # noqa: B027
        pass

    def on_batch_end(self) -> int:
        """Return the number of updates so far, including any that this batch has made."""
        return self.count

    def close(self) -> None:  # noqa: B027
        pass


def count_updates(trainer: Trainer, optimizers: Sequence[Optimizer], start: int = 0) -> UpdateCounter:
    """Return a counter for the joint updates of these optimizers."""
    if (adapter := adapter_for(trainer)).update_count is not None:
        return _StrategyCounter(adapter, start)
    if len(optimizers) == 1:
        return _OptimizerCounter(trainer, optimizers[0], start)
    return _JointCounter([_OptimizerCounter(trainer, optimizer, 0) for optimizer in optimizers], start)


class _StrategyCounter(UpdateCounter):
    def __init__(self, adapter: StrategyAdapter, start: int) -> None:
        self._adapter, self._offset = adapter, start - (adapter.update_count or 0)

    @property
    def count(self) -> int:
        return self._offset + (self._adapter.update_count or 0)


class _OptimizerCounter(UpdateCounter):
    def __init__(self, trainer: Trainer, optimizer: Optimizer, start: int) -> None:
        module, adapter = trainer.lightning_module, adapter_for(trainer)
        self._optimizer, self._hooks = optimizer, Patches()
        self._count = self._count_before_batch = start
        self._in_step = self._is_real_step = self._has_had_gradients = self._ran_backward = False
        self._steps, self._last_counted_step = adapter.step_tracker(), -1
        self._sees_gradients = adapter.shows_all_gradients
        self._is_automatic, self._is_only_optimizer = module.automatic_optimization, len(trainer.optimizers) == 1
        module_steps_it = not self._is_automatic or is_overridden("optimizer_step", module)
        # Lightning's hook comes before each step, but the module or a scaler may then leave the step out.
        self._uses_torch_hooks = (module_steps_it or adapter.has_scaler) and runs_step_hooks(optimizer)
        if self._uses_torch_hooks:
            self._hooks.enter_context(optimizer.register_step_pre_hook(self._before_step))
            self._hooks.enter_context(optimizer.register_step_post_hook(self._after_step))
        self._custom_steps = _CustomStepDetector(trainer, optimizer) if module_steps_it else None

    @property
    def count(self) -> int:
        return self._count + 1 if self._custom_steps and self.made_custom_step() else self._count

    def made_custom_step(self) -> bool:
        detector = self._custom_steps
        return detector is not None and self._count == self._count_before_batch and detector.saw_update()

    def on_before_backward(self) -> bool:
        self._ran_backward = True
        if self._custom_steps is None or not self._custom_steps.on_before_backward():
            return False
        self._count, self._count_before_batch = self._count + 1, self._count_before_batch + 1
        return True

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        if optimizer is self._optimizer:
            self._is_real_step, global_step = self._will_update(), self._steps.completed
            # LBFGS runs this hook several times in one `global_step`.
            if self._is_real_step and not self._uses_torch_hooks and global_step != self._last_counted_step:
                self._count, self._last_counted_step = self._count + 1, global_step

    def on_batch_end(self) -> int:
        if self._custom_steps is not None:
            has_stepped, self._count = self._count > self._count_before_batch, self.count
            self._count_before_batch = self._count
            self._custom_steps.on_batch_end(has_stepped)
        return self._count

    def close(self) -> None:
        self._hooks.close()
        if self._custom_steps is not None:
            self._custom_steps.close()

    def _will_update(self) -> bool:
        """Return whether a step would update anything. Some strategies hide gradients, and some methods need none."""
        ran_backward, self._ran_backward = self._ran_backward, False
        if not self._sees_gradients:  # all ranks have to count alike
            return ran_backward or not self._is_automatic
        if has_gradient(self._optimizer):
            self._has_had_gradients = True
            return True
        return not self._has_had_gradients and (ran_backward if self._is_automatic else self._is_only_optimizer)

    # Hidden from the compiler, which would otherwise recompile a compiled step for each new count.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_step(self, *_: Any) -> None:
        self._in_step = True

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        # A subclass that calls `super().step()` runs the hooks twice.
        if self._in_step and (self._is_real_step or self._will_update()) and not _was_skipped(optimizer):
            self._count += 1
        self._in_step = self._is_real_step = False


class _JointCounter(UpdateCounter):
    """In each batch, counts the updates of whichever optimizer has made the most."""

    def __init__(self, counters: list[UpdateCounter], start: int) -> None:
        self._counters, self._count, self._before = counters, start, [0] * len(counters)

    @property
    def count(self) -> int:
        return self._count + max(each.count - old for each, old in zip(self._counters, self._before, strict=True))

    def made_custom_step(self) -> bool:
        return any(each.made_custom_step() for each in self._counters)

    def on_before_backward(self) -> bool:
        return sum(each.on_before_backward() for each in self._counters) > 0

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        for each in self._counters:
            each.on_before_optimizer_step(optimizer)

    def on_batch_end(self) -> int:
        self._count = self.count
        self._before = [each.on_batch_end() for each in self._counters]
        return self._count

    def close(self) -> None:
        for each in self._counters:
            each.close()


class _CustomStepDetector:
    """Notices an update that goes around the optimizer's `step`, as SAM's does. It finds one in a batch at most.

    If the optimizer wraps another optimizer, the inner one's `step` tells exactly. Otherwise there are two signs:

    - A call of one of the optimizer's own methods that returns nothing. Once `step` has been used, only methods with
      "step" in their name count.
    - A write to the weights after the backward pass, until `step` is used and if there is no other optimizer.

    A helper method or a clamp gives those signs too, so they count only if the gradients are cleared afterwards.
    """

    def __init__(self, trainer: Trainer, optimizer: Optimizer) -> None:
        adapter = adapter_for(trainer)
        self._optimizer, self._sees_gradients = optimizer, adapter.shows_all_gradients
        self._patches, self._patches_until_a_step = Patches(), Patches()
        self._is_automatic = self._trusts_signs = trainer.lightning_module.automatic_optimization
        self._steps = adapter.step_tracker()
        self._steps_before_batch = self._steps.completed
        self._saw_inner_step = self._saw_call = self._is_undecided = False
        self._versions: list[int | None] | None = None
        held = chain(*(item if isinstance(item, (list, tuple)) else [item] for item in vars(optimizer).values()))
        inner = [value for value in held if isinstance(value, Optimizer) and runs_step_hooks(value)]
        for each in inner:
            self._patches.enter_context(each.register_step_post_hook(self._after_inner_step))
        self._weights = get_parameters(optimizer) if not inner and len(trainer.optimizers) == 1 else []
        wrappers = [each for each in trainer.strategy._lightning_optimizers if each.optimizer is optimizer]
        for holder in () if inner else (optimizer, *wrappers):
            for name in _own_methods(type(optimizer)):
                patches = self._patches if "step" in name else self._patches_until_a_step
                patches.set(vars(holder), name, partial(self._call_method, getattr(holder, name)))

    def _has_gradient(self, optimizer: Optimizer) -> bool:
        return not self._sees_gradients or has_gradient(optimizer)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_inner_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._saw_inner_step |= self._has_gradient(optimizer) and not _was_skipped(optimizer)

    def _call_method(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        had_gradient, returned = self._has_gradient(self._optimizer), method(*args, **kwargs)
        self._saw_call |= had_gradient and returned is None and not _was_skipped(self._optimizer)
        return returned

    def _saw_sign(self) -> bool:
        return self._saw_call or self._versions not in (None, list(map(tensor_version, self._weights)))

    def _gradients_are_cleared(self) -> bool:
        gradients = (weight.grad for weight in get_parameters(self._optimizer))
        return not any(grad is not None and (grad.is_sparse or local_shard(grad).any()) for grad in gradients)

    def on_before_backward(self) -> bool:
        if self._versions is None:
            self._versions = list(map(tensor_version, self._weights))
        was_undecided, self._is_undecided = self._is_undecided, False
        if was_undecided and self._gradients_are_cleared():  # the module clears them at the start of its step
            self._trusts_signs = True
            return True
        return False

    def saw_update(self) -> bool:
        if self._is_automatic and self._steps.completed == self._steps_before_batch:
            return False
        return self._saw_inner_step or (self._saw_sign() and (self._trusts_signs or self._gradients_are_cleared()))

    def on_batch_end(self, has_used_step: bool) -> None:
        if has_used_step:
            self._patches_until_a_step.close()
            self._weights, self._versions = [], None
        self._is_undecided = not (has_used_step or self._trusts_signs) and self._saw_sign() and not self.saw_update()
        self._saw_inner_step = self._saw_call = False
        self._versions, self._steps_before_batch = None, self._steps.completed

    def close(self) -> None:
        self.on_batch_end(has_used_step=True)
        self._patches.close()


def _own_methods(kind: type) -> set[str]:
    """Return the public methods that a class adds to torch's, except a schedule-free optimizer's `train` and `eval`."""
    added = [vars(base) for base in kind.__mro__ if not base.__module__.startswith("torch.")]
    names = {name for members in added for name, member in members.items() if inspect.isfunction(member)}
    return {name for name in names - {"train", "eval"} if name[0] != "_" and not hasattr(Optimizer, name)}
