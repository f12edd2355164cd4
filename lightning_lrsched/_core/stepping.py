"""Noticing that a scheduler is not stepped once for each update."""

import warnings
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_lrsched._core.rates import Rates

_WATCHED_UPDATES = 20
_IN_A_ROW = 3  # one or two are normal: a gradient scaler skips updates, and a subclass may run the hooks twice


class SteppingCheck:
    """Counts a scheduler's steps between its optimizer's first updates, and warns once if they are not one each."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._is_done = scheduler, False
        self._steps: list[int] = []  # after each update
        optimizer = getattr(scheduler.optimizer, "optimizer", scheduler.optimizer)  # Accelerate and Fabric wrap it
        hooks = getattr(optimizer, "_optimizer_step_post_hooks", None)
        for hook in list((hooks or {}).values()):
            if isinstance(earlier := getattr(hook, "__self__", None), SteppingCheck):
                earlier.close()  # the new scheduler may take the place of that one
        self._hook = None if hooks is None else optimizer.register_step_post_hook(self._note_update)

    def note_step(self) -> None:
        """Count one step of the scheduler."""
        if self._steps:
            self._steps[-1] += 1
        if self._is_done:
            self.close()  # not in the hook itself, while torch iterates over its hooks

    def close(self) -> None:
        """Stop counting."""
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _note_update(self, optimizer: Optimizer, *_: Any) -> None:
        rates = Rates(optimizer)
        if self._is_done or not self._expects_a_step(rates):
            return
        # Another rate means that another scheduler has taken over.
        if len(self._steps) == _WATCHED_UPDATES or rates.differs(self._scheduler.get_last_lr()):
            self._is_done = True
            return
        latest = self._steps[-_IN_A_ROW:]
        self._steps.append(0)
        if len(latest) == _IN_A_ROW and not any(self._steps):
            self._warn(
                f"The optimizer has made {_IN_A_ROW + 1} updates without a step of the scheduler, whose `total` counts"
                " updates. In `configure_optimizers`, return it as `{'scheduler': scheduler, 'interval': 'step'}`."
                " Elsewhere, call its `step()` after each update."
            )
        elif len(latest) == _IN_A_ROW and min(latest) > 1:
            self._warn(
                f"The scheduler is stepped {min(latest)} times for each update, but its `total` counts updates, so the"
                " curve will end early. Leave it out of `accelerator.prepare`, which steps it once for each process,"
                " and call its `step()` once after each update."
            )

    def _expects_a_step(self, rates: Rates) -> bool:
        """Return False for a scheduler that a range test has silenced, and for a phase that has not begun."""
        scheduler = self._scheduler
        # DeepSpeed steps the optimizer once for each group, with the others taken out or emptied.
        is_whole = rates.count >= len(scheduler.base_lrs) and all(rates.parameter_lists())
        return is_whole and scheduler.last_epoch >= 0 and "step" not in vars(scheduler)

    def _warn(self, text: str) -> None:
        self._is_done = True
        warnings.warn(text, stacklevel=1)
