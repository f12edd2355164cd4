"""Counting the updates that one optimizer really makes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_lrsched._core.rates import Rates
from lightning_lrsched._lightning.detours import Detours, runs_step_hooks, was_skipped
from lightning_lrsched._lightning.engines import Engine, engine_of
from lightning_lrsched._lightning.flavour import Trainer, is_overridden
from lightning_lrsched._lightning.run_length import step_tracker
from lightning_lrsched._restore.patches import Patches


def lightning_steps(trainer: Trainer, optimizer: Optimizer) -> bool:
    """Whether it is one of those that Lightning steps. They change only when `trainer.optimizers` is assigned."""
    return any(wrapper.optimizer is optimizer for wrapper in trainer.strategy._lightning_optimizers)


class UpdateCounter:
    """Unlike `global_step`, this leaves out other optimizers, steps that a scaler skips and steps with no gradient.

    Attributes:
        counted: `count`, but for an update of this batch that has gone around `step`.
    """

    def __init__(self, trainer: Trainer, optimizer: Optimizer, count: int = 0) -> None:
        self.optimizer, self._rates = optimizer, Rates(optimizer)
        self.counted = self._count_before_batch = count
        self._in_step = self._has_material = self._shows_gradients = self._ran_backward = False
        self._steps, self._last_attempt = step_tracker(trainer), -1
        self._hooks = Patches()
        module, engine = trainer.lightning_module, engine_of(trainer)
        self._sees_gradients = engine.shows_all_gradients
        self._is_automatic, self._is_alone = module.automatic_optimization, len(trainer.optimizers) == 1
        is_module_driven = not self._is_automatic or is_overridden("optimizer_step", module)
        # torch's hooks cost more than the rest of a tick, so they are kept for when Lightning's do not tell enough.
        self._is_hooked = (is_module_driven or engine.has_scaler) and runs_step_hooks(optimizer)
        if self._is_hooked:
            self._hooks.enter_context(optimizer.register_step_pre_hook(self._enter))
            self._hooks.enter_context(optimizer.register_step_post_hook(self._leave))
        self._detours = Detours(trainer, self._rates, self._sees_gradients) if is_module_driven else None

    @property
    def count(self) -> int:
        """The updates so far."""
        return self.counted + 1 if self._detours is not None and self.took_a_detour else self.counted

    @property
    def took_a_detour(self) -> bool:
        """Whether this batch has made an update without the optimizer's `step`."""
        return self._detours is not None and self.counted == self._count_before_batch and self._detours.made_an_update()

    def note_backward(self) -> bool:
        """Call from `on_before_backward`. Returns whether that has shown an update of the last batch."""
        self._ran_backward = True
        if self._detours is None or not self._detours.note_backward():
            return False
        self.counted, self._count_before_batch = self.counted + 1, self._count_before_batch + 1
        return True

    def note_attempt(self, optimizer: Optimizer) -> None:
        """Call from `on_before_optimizer_step`, which LBFGS runs several times in one `global_step`."""
        if optimizer is self.optimizer:
            self._has_material, global_step = self._look_for_material(), self._steps.completed
            if self._has_material and not self._is_hooked and global_step != self._last_attempt:
                self.counted, self._last_attempt = self.counted + 1, global_step

    @property
    def is_usual(self) -> bool:
        """Whether a gradient at `on_before_optimizer_step` is all that it needs to know."""
        return self._shows_gradients and not self._is_hooked and self._detours is None

    def note_usual_attempt(self, rates: Rates) -> bool:
        """`note_attempt` for such a one, in fewer calls. False if it has not counted an update."""
        if (global_step := self._steps.completed) == self._last_attempt or not rates.is_usual_update():
            return False
        self.counted, self._last_attempt = self.counted + 1, global_step
        return True

    def end_batch(self) -> int:
        """Call after each batch. Returns the count."""
        if self._detours is not None:
            has_stepped, self.counted = self.counted > self._count_before_batch, self.count
            self._count_before_batch = self.counted
            self._detours.end_batch(has_stepped)
        return self.counted

    def close(self) -> None:
        """Stop counting."""
        self._hooks.close()
        if self._detours is not None:
            self._detours.close()

    def _look_for_material(self) -> bool:
        """Whether a step has anything to go by. Some engines never show a gradient, and some methods need none."""
        ran_backward, self._ran_backward = self._ran_backward, False
        if not self._sees_gradients:  # all ranks have to count alike
            return ran_backward or not self._is_automatic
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
        # A subclass that calls `super().step()` runs the hooks twice.
        if self._in_step and (self._has_material or self._look_for_material()) and not was_skipped(optimizer):
            self.counted += 1
        self._in_step = self._has_material = False


class JointCounter:
    """The updates of several optimizers as one count: in each batch, those of whichever has made most."""

    def __init__(self, counters: list[UpdateCounter], count: int) -> None:
        self._counters, self._count, self._before = counters, count, [0] * len(counters)

    @property
    def count(self) -> int:
        """The updates so far."""
        return self._count + max(each.count - old for each, old in zip(self._counters, self._before, strict=True))

    @property
    def took_a_detour(self) -> bool:
        """Whether one of them has in this batch."""
        return any(each.took_a_detour for each in self._counters)

    def note_backward(self) -> bool:
        """As in `UpdateCounter`."""
        shown = [each.note_backward() for each in self._counters]
        return any(shown)

    def note_attempt(self, optimizer: Optimizer) -> None:
        """As in `UpdateCounter`."""
        for each in self._counters:
            each.note_attempt(optimizer)

    def end_batch(self) -> int:
        """Call after each batch. Returns the count."""
        self._count = self.count
        self._before = [each.end_batch() for each in self._counters]
        return self._count

    def close(self) -> None:
        """Stop counting."""
        for each in self._counters:
            each.close()


class EngineCounter:
    """The updates of an engine that counts them itself."""

    took_a_detour = False

    def __init__(self, engine: Engine, count: int) -> None:
        self._engine, self._earlier = engine, 0
        self._earlier = count - self.count

    @property
    def count(self) -> int:
        """The updates so far."""
        return self._earlier + (self._engine.updates_made or 0)

    def note_backward(self) -> bool:
        """No update shows late."""
        return False

    def note_attempt(self, optimizer: Optimizer) -> None:
        """The engine has seen it."""

    def end_batch(self) -> int:
        """Returns the count."""
        return self.count

    def close(self) -> None:
        """It holds nothing."""


Updates = UpdateCounter | JointCounter | EngineCounter


def count_updates(trainer: Trainer, optimizers: Sequence[Optimizer], count: int = 0) -> Updates:
    """A counter for these optimizers together, which starts at `count`."""
    if (engine := engine_of(trainer)).updates_made is not None:
        return EngineCounter(engine, count)
    if len(optimizers) == 1:
        return UpdateCounter(trainer, optimizers[0], count)
    return JointCounter([UpdateCounter(trainer, optimizer) for optimizer in optimizers], count)
