"""Measure the present weights on validation data, and count what that costs."""

import copy
import math
import re
import sys
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SequentialSampler

from lightning_lrsched._lightning.distributed import PeerError, RankGroup, Status
from lightning_lrsched._lightning.imports import Trainer, from_package_of, rank_zero_warn
from lightning_lrsched._lightning.trainer import is_logged_in_validation
from lightning_lrsched._lightning.usage import batch_size
from lightning_lrsched._sandbox.replay import can_rewind, replace_loaders
from lightning_lrsched._sandbox.sandbox import Sandbox
from lightning_lrsched.range_test.budget import VALIDATION_BATCH_COST, Budget, BudgetSpent
from lightning_lrsched.range_test.settings import Settings, is_score_name

_USUAL_LOSS_NAME = re.compile(r"val(id(ation)?)?[\W_]loss|loss[\W_]val(id(ation)?)?|loss", re.IGNORECASE)
_MAX_SHARE_OF_ONE_VALIDATION = 0.05  # of the budget
_TOO_COSTLY = f"one validation would take over {_MAX_SHARE_OF_ONE_VALIDATION:.0%} of the budget"
_SHARE_OF_ALL_VALIDATIONS = 0.12  # of the budget that is left for the long trials
_PLANNED_VALIDATIONS = 6  # for the untrained model and five trials


class _NoValueError(ValueError):
    """Validation has neither returned nor logged a value to compare rates by."""


class Validation:
    """Runs the module's own `validation_step`.

    Attributes:
        is_usable: Whether `probe` has found that validation can judge the trials of a budget.
        problem: The reason, if `probe` has found that validation cannot judge them.
    """

    def __init__(self, sandbox: Sandbox, ranks: RankGroup, budget: Budget, settings: Settings) -> None:
        self._sandbox, self._ranks, self._budget, self._settings = sandbox, ranks, budget, settings
        self.is_usable = False
        self.problem: str | None = None
        self._key = settings.monitor  # the logged name to read, or None for what the step returns
        self._has_chosen_key = settings.monitor is not None
        self._returned: list[tuple[torch.Tensor, int]] = []  # each batch's loss and size
        self._logged_names: list[str] = []
        self._shuffled: list[Any] = []
        self._available_batches = 0.0
        self._max_batch_cost = math.inf  # in updates, and finite only during the probe
        self._used_before_batch = self._used_by_last_batches = self._used_per_batch = 0.0  # in the budget's unit

    @property
    def name(self) -> str:
        """The name of the measured value, for the reports."""
        return self._key or "validation loss"

    def reset_loop(self) -> None:
        """Build a validation loop that shares nothing with the Trainer's loop."""
        trainer = self._sandbox.trainer
        loop_class = from_package_of(trainer, "loops.evaluation_loop._EvaluationLoop")
        states = from_package_of(trainer, "trainer.states")
        stage = states.TrainerFn.FITTING, states.RunningStage.VALIDATING
        self._loop = loop_class(trainer, *stage, verbose=False, inference_mode=False)
        self._loop._data_source = trainer.fit_loop.epoch_loop.val_loop._data_source

    def probe(self, updates_left: float) -> None:
        """Validate on one batch, to learn whether that gives a value and what it costs."""
        self.problem = self._find_problem(updates_left)
        self.is_usable = self.problem is None

    def _find_problem(self, updates_left: float) -> str | None:
        settings, budget = self._settings, self._budget
        self._available_batches = min(self._ranks.all_gather(self._count_batches()))
        if not self._available_batches:
            return "there is no validation loader that can be read twice"
        self.reset_loop()
        # A value that the user has named is measured at any price.
        max_share = _MAX_SHARE_OF_ONE_VALIDATION if settings.monitor is None else math.inf
        used_before = budget.used
        self._max_batch_cost = min(max_share * updates_left, sys.float_info.max)
        problem = self._try_one_batch()
        self._max_batch_cost = math.inf
        if problem is not None:
            self._sandbox.note_interruption()
            return problem
        self._used_per_batch, used = self._used_by_last_batches, budget.used - used_before
        batches = 1 if settings.is_default("val_batches") else min(settings.val_batches, self._available_batches)
        if self._ranks.any(used + (batches - 1) * self._used_per_batch > max_share * budget.limit):
            return _TOO_COSTLY
        budget.reserve(used - self._used_per_batch)
        return None

    def _count_batches(self) -> float:
        """Return the longest loader's batches, or 0 if the test would use up a stream that the run needs."""
        if not self._sandbox.trainer.enable_validation:
            return 0
        self._loop.setup_data()
        loaders = getattr(self._loop._combined_loader, "flattened", ())
        return max(self._loop.max_batches, default=0) if all(map(can_rewind, loaders)) else 0

    def _try_one_batch(self) -> str | None:
        try:
            return "the validation value is infinite" if math.isinf(self.measure(1)) else None
        except _NoValueError:
            wanted = repr(self._settings.monitor) if self._settings.monitor else "a loss"
            return f"validation logs {self._logged_names}, and not {wanted}"
        except BudgetSpent:
            return _TOO_COSTLY
        except Exception as error:  # the run's own validation may still work, with all its batches and callbacks
            if isinstance(error, PeerError):
                status, text = error.status, None
            else:
                status, text = self._ranks.report_error(Status.DIVERGED, error), f"{type(error).__name__}: {error}"
            if status is Status.FAILED:
                raise
            text = self._ranks.first_value(text)
        rank_zero_warn(
            f"The range test cannot judge its trials on validation data. On one batch, with callbacks silent,"
            f" validation raised {text}. Set `val_batches=0` to leave validation out."
        )
        return "validation has raised an error"

    def affordable_batches(self, updates_left: float) -> int:
        """Return the number of batches on which each long trial is validated."""
        batches: float = self._settings.val_batches
        if self._settings.is_default("val_batches"):
            batch_cost = max(self._ranks.all_gather(self._used_per_batch / self._budget.used_per_update))
            batches = _SHARE_OF_ALL_VALIDATIONS * updates_left / _PLANNED_VALIDATIONS / max(batch_cost, 1e-9)
        return max(math.floor(min(batches, self._available_batches)), 1)

    def before_batch(self, batch: Any) -> None:
        """Charge the batch to the budget, or raise `BudgetSpent`."""
        cost = VALIDATION_BATCH_COST * (1 if batch is None else batch_size(batch) / self._sandbox.batch_size)
        is_over = cost > self._max_batch_cost or not self._budget.has_room(cost)
        # The ranks' loaders may differ in length, so they cannot meet at every batch of a long validation.
        if (self._sandbox.trainer.world_size == 1 or self._max_batch_cost < math.inf) and self._ranks.any(is_over):
            raise BudgetSpent
        self._used_before_batch = self._budget.used
        self._budget.on_validation_batch_start(cost)

    def after_batch(self, outputs: Any, batch: Any) -> None:
        """Keep the loss that the step has returned."""
        self._budget.on_validation_progress()
        self._used_by_last_batches += self._budget.used - self._used_before_batch
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            self._returned.append((loss.detach().reshape(()).clone(), batch_size(batch)))

    def measure(self, batches: int) -> float:
        """Return the value on the same `batches` of each loader every time, averaged over the ranks."""
        trainer = self._sandbox.trainer
        self._returned.clear()
        self._used_by_last_batches = 0.0
        self._run_loop(batches)
        self._budget.on_validation_progress()
        logged = {key: each for key, each in trainer.callback_metrics.items() if is_logged_in_validation(trainer, key)}
        self._logged_names = sorted(logged)
        if not self._has_chosen_key:
            if _equals_a_logged_score(self._returned, logged):
                self._returned.clear()
            self._key, self._has_chosen_key = _choose_loss_name(list(logged), bool(self._returned)), True
        found = self._returned
        if self._key is not None:
            found = [(logged[self._key], 1)] if self._key in logged else []
        if self._ranks.any(not found):
            raise _NoValueError(
                f"`loss_source='validation'` needs a validation loader, and a `validation_step` that returns its loss"
                f" or logs {self._settings.monitor or 'val_loss'!r}. The logged metrics are"
                f" {sorted(trainer.callback_metrics)}: name one with `monitor=`."
            )
        return self._ranks.mean(torch.stack([value for value, _ in found]).tolist(), [rows for _, rows in found])

    def _run_loop(self, batches: int) -> None:
        """Run our loop in place of the Trainer's. The next restore puts the Trainer's loop back."""
        trainer, patches = self._sandbox.trainer, self._sandbox.patches
        first_iteration = trainer._logger_connector._first_loop_iter
        epoch_loop: Any = trainer.fit_loop.epoch_loop
        patches.set(vars(epoch_loop), "val_loop", self._loop)
        patches.set(vars(trainer), "limit_val_batches", batches)
        trainer.validating = True
        self._loop.setup_data()
        if (loaders := self._loop._combined_loader) is not None:
            self._loop._combined_loader = replace_loaders(loaders, self._sampled_loaders(loaders.flattened, batches))
        set_optimizer_mode(trainer, "eval")
        self._loop.run()
        set_optimizer_mode(trainer, "train")
        trainer.training = True
        trainer._logger_connector._first_loop_iter = first_iteration

    def _sampled_loaders(self, loaders: list[Any], batches: int) -> list[Any]:
        """Shuffle a loader of which only a part is used, since its rows may be sorted."""
        if not self._shuffled:
            self._shuffled = list(map(_shuffled, loaders))
        pairs = zip(loaders, self._shuffled, strict=True)
        return [shuffled if shuffled is not None and len(shuffled) > batches else loader for loader, shuffled in pairs]


def _equals_a_logged_score(returned: list[tuple[torch.Tensor, int]], logged: dict[str, torch.Tensor]) -> bool:
    """Return whether `validation_step` returns a score. Lightning ignores the value, so it may be an accuracy."""
    mean = sum(float(value) * rows for value, rows in returned) / max(sum(rows for _, rows in returned), 1)
    scores = [float(value) for name, value in logged.items() if is_score_name(name)]
    return any(math.isclose(mean, score, rel_tol=1e-4) for score in scores)


def _choose_loss_name(names: list[str], has_returned: bool) -> str | None:
    """Prefer a name such as `val_loss` or `val/loss`, then what the step returns (None), then the only logged loss."""
    bare = {name.partition("/dataloader_idx_")[0].removesuffix("_epoch"): name for name in sorted(names, reverse=True)}
    if "val_loss" in names:
        return "val_loss"
    if plain := [name for name in names if _USUAL_LOSS_NAME.fullmatch(name)]:
        return max(plain, key=len)
    losses = [name for stem, name in bare.items() if "loss" in stem.lower()]
    return losses[0] if len(losses) == 1 and not has_returned else None


def set_optimizer_mode(trainer: Trainer, mode: Literal["train", "eval"]) -> None:
    """Switch a schedule-free optimizer, since the callback that usually switches it is silent now."""
    for optimizer in trainer.optimizers:
        if all(callable(getattr(optimizer, name, None)) for name in ("train", "eval")):
            getattr(optimizer, mode)()


def _shuffled(loader: Any) -> Any:
    """Return a copy with its rows in a fixed random order, or None unless the loader reads its rows in turn."""
    batches = loader.batch_sampler if isinstance(loader, DataLoader) else None
    if type(batches) is not BatchSampler or not isinstance(batches.sampler, (SequentialSampler, DistributedSampler)):
        return None
    rows = np.random.default_rng(0).permutation(list(batches.sampler)).tolist()
    shuffled = copy.copy(loader)
    # A DataLoader forbids setting these attributes. The copy starts workers of its own.
    vars(shuffled).update(batch_sampler=BatchSampler(rows, batches.batch_size, batches.drop_last), _iterator=None)
    return shuffled
