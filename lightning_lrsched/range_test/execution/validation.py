"""Judging the present weights on validation data, and what that costs."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch

from lightning_lrsched._lightning.logged import validation_values
from lightning_lrsched._lightning.loops import OwnValidation
from lightning_lrsched._lightning.ranks import Ranks
from lightning_lrsched.range_test.budget import FORWARD_SHARE, BudgetSpent, Meter
from lightning_lrsched.range_test.doubt import names_a_score
from lightning_lrsched.range_test.execution.data import batch_size, can_rewind, in_mixed_order
from lightning_lrsched.range_test.execution.sandbox import Sandbox

_PLAIN_LOSS = re.compile(r"val(id(ation)?)?[\W_]loss|loss[\W_]val(id(ation)?)?|loss", re.IGNORECASE)


class NoValueError(ValueError):
    """Validation has given nothing to judge by."""


class Validation:
    """Runs the module's own `validation_step`.

    Attributes:
        key: The logged name that was read last, or None for what the step returns.
        dearest_batch: While this is finite, all ranks agree before each batch that it counts as no more updates.
        used_by_batches: What their steps have used of the budget, in its unit.
        logged: The names that the last validation has logged.
        problem: Why it cannot judge the trials of a budget, if that was found.
    """

    def __init__(self, sandbox: Sandbox, ranks: Ranks, meter: Meter, monitor: str | None, training_rows: int) -> None:
        self._sandbox, self._ranks, self._meter = sandbox, ranks, meter
        self._monitor, self._training_rows = monitor, training_rows
        self._returned: list[tuple[torch.Tensor, int]] = []
        self.key, self.dearest_batch = monitor, math.inf
        self.used_by_batches = self._used_before = 0.0
        self.logged: list[str] = []
        self.problem: str | None = None
        self._mixed: list[Any] = []
        self._has_chosen = monitor is not None

    def start_afresh(self) -> None:
        """Call after each restore."""
        self._loop = OwnValidation(self._sandbox.patches, self._sandbox.trainer)

    def available_batches(self) -> float:
        """Those of the longest loader. None are available from a stream that the run would then find used up."""
        loaders = self._loop.loaders()
        return max((count for _, count in loaders), default=0) if all(can_rewind(each) for each, _ in loaders) else 0

    def before_batch(self, batch: Any) -> None:
        """Pay for it, or stop."""
        cost = FORWARD_SHARE * (1 if batch is None else batch_size(batch) / self._training_rows)
        is_over = cost > self.dearest_batch or not self._meter.has_room(cost)
        # The ranks' loaders may differ in length, so they cannot meet at every batch of a long validation.
        if (self._sandbox.trainer.world_size == 1 or self.dearest_batch < math.inf) and self._ranks.check(is_over):
            raise BudgetSpent
        self._used_before = self._meter.used
        self._meter.note_validation(cost)

    def after_batch(self, outputs: Any, batch: Any) -> None:
        """Keep the loss that the step has returned."""
        self._meter.note_validated()
        self.used_by_batches += self._meter.used - self._used_before
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            self._returned.append((loss.detach().reshape(()).clone(), batch_size(batch)))

    def measure(self, batches: int) -> float:
        """The value on the same `batches` of each loader every time, averaged over the ranks."""
        trainer = self._sandbox.trainer
        self._returned.clear()
        self._loop.run(batches, lambda loaders: self._stand_ins(loaders, batches))
        self._meter.note_validated()
        logged = validation_values(trainer)
        self.logged = sorted(logged)
        if not self._has_chosen:
            if _is_a_logged_score(self._returned, logged):
                self._returned.clear()
            self.key, self._has_chosen = _name_of_the_loss(list(logged), bool(self._returned)), True
        found = self._returned if self.key is None else [(logged[self.key], 1)] if self.key in logged else []
        if self._ranks.check(not found):
            raise NoValueError(
                f"`loss_source='validation'` needs a validation loader, and a `validation_step` that returns its loss"
                f" or logs {self._monitor or 'val_loss'!r}. The logged metrics are {sorted(trainer.callback_metrics)}:"
                " name one with `monitor=`."
            )
        return self._ranks.mean(torch.stack([value for value, _ in found]).tolist(), [rows for _, rows in found])

    def _stand_ins(self, loaders: list[Any], batches: int) -> list[Any]:
        """A part of a loader has to be a fair sample of it."""
        if not self._mixed:
            self._mixed = list(map(in_mixed_order, loaders))
        pairs = zip(loaders, self._mixed, strict=True)
        return [mixed if mixed is not None and len(mixed) > batches else loader for loader, mixed in pairs]


def _is_a_logged_score(returned: list[tuple[torch.Tensor, int]], logged: dict[str, torch.Tensor]) -> bool:
    """Lightning ignores what `validation_step` returns, so some return their accuracy."""
    mean = sum(float(value) * rows for value, rows in returned) / max(sum(rows for _, rows in returned), 1)
    scores = [float(value) for name, value in logged.items() if names_a_score(name)]
    return any(math.isclose(mean, score, rel_tol=1e-4) for score in scores)


def _name_of_the_loss(names: list[str], has_returned: bool) -> str | None:
    """A name such as `val_loss` or `val/loss`, then what the step returns, then the only logged loss."""
    bare = {name.partition("/dataloader_idx_")[0].removesuffix("_epoch"): name for name in sorted(names, reverse=True)}
    if "val_loss" in names:
        return "val_loss"
    if plain := [name for name in names if _PLAIN_LOSS.fullmatch(name)]:
        return max(plain, key=len)
    losses = [name for stem, name in bare.items() if "loss" in stem.lower()]
    return losses[0] if len(losses) == 1 and not has_returned else None
