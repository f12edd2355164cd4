"""Measure the present weights on validation data, and count what that costs."""

import copy
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SequentialSampler

from lightning_lrsched._lightning.distributed import RankGroup
from lightning_lrsched._lightning.imports import Trainer, from_package_of
from lightning_lrsched._lightning.trainer import is_logged_in_validation
from lightning_lrsched._lightning.usage import batch_size
from lightning_lrsched._patches import Patches
from lightning_lrsched._sandbox.replay import can_rewind, replace_loaders
from lightning_lrsched._sandbox.sandbox import Sandbox
from lightning_lrsched.range_test.budget import FORWARD_SHARE, Budget, BudgetSpent
from lightning_lrsched.range_test.settings import names_a_score

_PLAIN_LOSS = re.compile(r"val(id(ation)?)?[\W_]loss|loss[\W_]val(id(ation)?)?|loss", re.IGNORECASE)


class NoValueError(ValueError):
    """Validation has given nothing to judge by."""


class Validation:
    """Runs the module's own `validation_step`.

    Attributes:
        key: The logged name that is read, or None for what the step returns.
        max_batch_cost: The most updates that one batch may count as. While it is finite, the ranks vote on each batch.
        used_by_batches: What the validation steps have used of the budget, in its unit.
        logged: The names that the last validation has logged.
        problem: Why validation cannot judge the trials of a budget, if that was found.
    """

    def __init__(
        self, sandbox: Sandbox, ranks: RankGroup, budget: Budget, monitor: str | None, training_rows: int
    ) -> None:
        self._sandbox, self._ranks, self._budget = sandbox, ranks, budget
        self._monitor, self._training_rows = monitor, training_rows
        self._returned: list[tuple[torch.Tensor, int]] = []
        self.key, self.max_batch_cost = monitor, math.inf
        self.used_by_batches = self._used_before = 0.0
        self.logged: list[str] = []
        self.problem: str | None = None
        self._shuffled: list[Any] = []
        self._has_chosen = monitor is not None

    def on_restore(self) -> None:
        self._loop = _ValidationLoop(self._sandbox.patches, self._sandbox.trainer)

    def available_batches(self) -> float:
        """Return the longest loader's batches, or 0 if the run would find a validation stream used up."""
        loaders = self._loop.loaders()
        return max((count for _, count in loaders), default=0) if all(can_rewind(each) for each, _ in loaders) else 0

    def before_batch(self, batch: Any) -> None:
        """Charge the batch to the budget, or raise `BudgetSpent`."""
        cost = FORWARD_SHARE * (1 if batch is None else batch_size(batch) / self._training_rows)
        is_over = cost > self.max_batch_cost or not self._budget.has_room(cost)
        # The ranks' loaders may differ in length, so they cannot meet at every batch of a long validation.
        if (self._sandbox.trainer.world_size == 1 or self.max_batch_cost < math.inf) and self._ranks.any(is_over):
            raise BudgetSpent
        self._used_before = self._budget.used
        self._budget.note_validation(cost)

    def after_batch(self, outputs: Any, batch: Any) -> None:
        """Keep the loss that the step has returned."""
        self._budget.note_validated()
        self.used_by_batches += self._budget.used - self._used_before
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            self._returned.append((loss.detach().reshape(()).clone(), batch_size(batch)))

    def measure(self, batches: int) -> float:
        """Return the value on the same `batches` of each loader every time, averaged over the ranks."""
        trainer = self._sandbox.trainer
        self._returned.clear()
        self._loop.run(batches, lambda loaders: self._sampled_loaders(loaders, batches))
        self._budget.note_validated()
        logged = {key: each for key, each in trainer.callback_metrics.items() if is_logged_in_validation(trainer, key)}
        self.logged = sorted(logged)
        if not self._has_chosen:
            if _is_a_logged_score(self._returned, logged):
                self._returned.clear()
            self.key, self._has_chosen = _name_of_the_loss(list(logged), bool(self._returned)), True
        found = self._returned if self.key is None else [(logged[self.key], 1)] if self.key in logged else []
        if self._ranks.any(not found):
            raise NoValueError(
                f"`loss_source='validation'` needs a validation loader, and a `validation_step` that returns its loss"
                f" or logs {self._monitor or 'val_loss'!r}. The logged metrics are {sorted(trainer.callback_metrics)}:"
                " name one with `monitor=`."
            )
        return self._ranks.mean(torch.stack([value for value, _ in found]).tolist(), [rows for _, rows in found])

    def _sampled_loaders(self, loaders: list[Any], batches: int) -> list[Any]:
        """Shuffle a loader of which only a part is used, since its rows may be sorted."""
        if not self._shuffled:
            self._shuffled = list(map(_shuffled, loaders))
        pairs = zip(loaders, self._shuffled, strict=True)
        return [shuffled if shuffled is not None and len(shuffled) > batches else loader for loader, shuffled in pairs]


def _is_a_logged_score(returned: list[tuple[torch.Tensor, int]], logged: dict[str, torch.Tensor]) -> bool:
    """Lightning ignores what `validation_step` returns, so some return their accuracy."""
    mean = sum(float(value) * rows for value, rows in returned) / max(sum(rows for _, rows in returned), 1)
    scores = [float(value) for name, value in logged.items() if names_a_score(name)]
    return any(math.isclose(mean, score, rel_tol=1e-4) for score in scores)


def _name_of_the_loss(names: list[str], has_returned: bool) -> str | None:
    """Prefer a name such as `val_loss` or `val/loss`, then what the step returns (None), then the only logged loss."""
    bare = {name.partition("/dataloader_idx_")[0].removesuffix("_epoch"): name for name in sorted(names, reverse=True)}
    if "val_loss" in names:
        return "val_loss"
    if plain := [name for name in names if _PLAIN_LOSS.fullmatch(name)]:
        return max(plain, key=len)
    losses = [name for stem, name in bare.items() if "loss" in stem.lower()]
    return losses[0] if len(losses) == 1 and not has_returned else None


def set_optimizer_mode(trainer: Trainer, mode: Literal["train", "eval"]) -> None:
    """Switch a schedule-free optimizer, since the callback that usually does so is silent now."""
    for optimizer in trainer.optimizers:
        if all(callable(getattr(optimizer, name, None)) for name in ("train", "eval")):
            getattr(optimizer, mode)()


class _ValidationLoop:
    """A validation loop that shares nothing with the Trainer's, and takes its place until `patches` are undone."""

    def __init__(self, patches: Patches, trainer: Trainer) -> None:
        self._patches, self._trainer = patches, trainer
        kind, states = (
            from_package_of(trainer, "loops.evaluation_loop._EvaluationLoop"),
            from_package_of(trainer, "trainer.states"),
        )
        stage = states.TrainerFn.FITTING, states.RunningStage.VALIDATING
        self._loop = kind(trainer, *stage, False, inference_mode=False)
        self._loop._data_source = trainer.fit_loop.epoch_loop.val_loop._data_source

    def loaders(self) -> list[tuple[Any, float]]:
        """Return each loader, with the number of its batches that the run validates on."""
        if not self._trainer.enable_validation:
            return []
        self._loop.setup_data()
        return list(zip(getattr(self._loop._combined_loader, "flattened", ()), self._loop.max_batches, strict=True))

    def run(self, batches: int, sample: Callable[[list[Any]], list[Any]]) -> None:
        """Validate on the first `batches` of the loaders that `sample` returns for the real ones."""
        trainer, connector = self._trainer, self._trainer._logger_connector
        first_iteration = connector._first_loop_iter
        epoch_loop: Any = trainer.fit_loop.epoch_loop
        self._patches.set(vars(epoch_loop), "val_loop", self._loop)
        self._patches.set(vars(trainer), "limit_val_batches", batches)
        trainer.validating = True
        self._loop.setup_data()
        if (loaders := self._loop._combined_loader) is not None:
            self._loop._combined_loader = replace_loaders(loaders, sample(loaders.flattened))
        set_optimizer_mode(trainer, "eval")
        self._loop.run()
        set_optimizer_mode(trainer, "train")
        trainer.training, connector._first_loop_iter = True, first_iteration


def _shuffled(loader: Any) -> Any:
    """Return a copy with its rows in a fixed random order, or None unless the loader reads its rows in turn."""
    batches = loader.batch_sampler if isinstance(loader, DataLoader) else None
    if type(batches) is not BatchSampler or not isinstance(batches.sampler, (SequentialSampler, DistributedSampler)):
        return None
    rows = np.random.default_rng(0).permutation(list(batches.sampler)).tolist()
    shuffled = copy.copy(loader)
    # Not by attribute, which a DataLoader forbids. The copy starts workers of its own.
    vars(shuffled).update(batch_sampler=BatchSampler(rows, batches.batch_size, batches.drop_last), _iterator=None)
    return shuffled
