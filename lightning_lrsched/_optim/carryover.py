"""Decide which base rates pass on to a later fit, or to an optimizer that is built again.

A new run starts from the rates that the module asks for. A run that goes on keeps its base rates, also on a new
optimizer, as long as that optimizer is built at the same rates as the old one.
"""

import inspect
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from lightning_lrsched._optim.base_lr import base_lrs, rescale_lrs
from lightning_lrsched._optim.groups import (
    BASE,
    HAD_DECAY,
    HYPERPARAMETERS,
    KEY_PREFIX,
    LR,
    MOMENTUM,
    ORIGINAL_DEFAULT,
    RAW,
    SCALE,
    SCHEDULER_KEYS,
    Group,
    get_defaults,
    real_optimizer,
)
from lightning_lrsched._snapshot.walk import walk

# The original and the last value of each tensor that a fit has filled. A user's tensor outlives the group's keys.
_FILLED_TENSORS: Any = WeakIdKeyDictionary()
_SET_BY_USER: WeakSet[Optimizer] = WeakSet()
_ORIGINAL_KEYS = {each.original_key for each in HYPERPARAMETERS}
_UNSAVED_KEYS = {HAD_DECAY, *(each.written_key for each in HYPERPARAMETERS)}


def _our_keys(optimizer: Optimizer, group: Group) -> list[str]:
    """Return the keys that we or a scheduler have added to the group."""
    scheduler_keys = SCHEDULER_KEYS - get_defaults(optimizer).keys()
    return [key for key in group if key.startswith(KEY_PREFIX) or key in scheduler_keys]


def clear_copied_keys(optimizer: Optimizer, first_new: int) -> None:
    """Clean the groups from this index on, which have another group's keys if they were added as a copy of it."""
    for group in optimizer.param_groups[first_new:]:
        for key in _our_keys(optimizer, group):
            del group[key]


def remember_originals(optimizer: Optimizer) -> None:
    """Record the rates before they are rescaled without a schedule of ours, so that a later fit can undo that."""
    LR.track(optimizer)
    if isinstance(default := get_defaults(optimizer).get("lr"), float):
        optimizer.param_groups[0].setdefault(ORIGINAL_DEFAULT, default)


def make_bases_the_originals(optimizer: Optimizer) -> None:
    """Let a later fit start from the present base rates."""
    optimizer.param_groups[0].pop(ORIGINAL_DEFAULT, None)
    for group, base in zip(optimizer.param_groups, base_lrs(optimizer), strict=True):
        if LR.original_key in group:
            group[LR.original_key] = base


def remember_filled_tensors(optimizer: Optimizer) -> None:
    """Call this at the end of a fit. The tensors keep their last values until the next fit starts."""
    for group in optimizer.param_groups:
        for each in HYPERPARAMETERS:
            if each.original_key in group and isinstance(tensor := each.raw(group), Tensor):
                _FILLED_TENSORS[tensor] = group[each.original_key], group.pop(each.written_key, float(tensor))


def restore_filled_tensors(module: Any) -> None:
    """Restore the module's lr tensors, before its `configure_optimizers` computes other rates from them."""
    if not _FILLED_TENSORS:
        return
    variables: list[Any] = []
    with suppress(TypeError, ValueError):  # it is no plain function
        variables += inspect.getclosurevars(module.configure_optimizers)[:2]
    for tensor in [each for each, *_ in walk([module, *variables]) if isinstance(each, Tensor)]:
        original, last = _FILLED_TENSORS.get(tensor, (None, None))
        if last is not None and LR.equals({"lr": tensor}, last):
            LR.set({"lr": tensor}, original)
            _FILLED_TENSORS[tensor] = original, original


def restore_originals(optimizer: Optimizer) -> None:
    """Undo what an earlier fit has done to the groups, except where the user has set another value since."""
    for group in optimizer.param_groups:
        if ORIGINAL_DEFAULT in group:
            optimizer.defaults["lr"] = group[ORIGINAL_DEFAULT]
        if group.get(BASE) is not None:
            group.setdefault(LR.original_key, group[BASE])  # version 1 of the state stored no more
        for each in HYPERPARAMETERS:
            value, original, last = each.raw(group), group.get(each.original_key), group.get(each.written_key)
            if isinstance(value, Tensor):
                original, last = _FILLED_TENSORS.pop(value, (original, last))
            if original is not None and value is not None and (last is None or each.equals(group, last)):
                each.set(group, original)
        had_our_scheduler = RAW in group
        for key in _our_keys(optimizer, group):
            if key != HAD_DECAY and (had_our_scheduler or key not in SCHEDULER_KEYS):
                del group[key]


def mark_as_set_by_user(optimizer: Optimizer) -> None:
    """Keep this optimizer from inheriting base rates, even if it is built at the same rates as the last one."""
    _SET_BY_USER.add(real_optimizer(optimizer))


def _is_built_at(lr: float, *earlier_lrs: float | None) -> bool:
    return any(earlier is not None and math.isclose(lr, earlier, rel_tol=1e-6) for earlier in earlier_lrs)


@dataclass
class BaseLRChange:
    """A suggestion or a cut that has changed an optimizer's largest base rate from `built_at` to `current`."""

    built_at: float
    current: float

    def is_missing_from(self, optimizer: Optimizer) -> bool:
        return bool(self.built_at) and _is_built_at(max(base_lrs(optimizer)), self.built_at)

    def apply_to(self, optimizer: Optimizer, schedulers: Sequence[Any]) -> None:
        rescale_lrs(optimizer, schedulers, max(base_lrs(optimizer)), self.current)


def save_bases(optimizer: Optimizer) -> list[Group]:
    """Return each group's base rate and our other keys as plain data, for `inherit_bases`."""
    records = []
    for group in optimizer.param_groups:
        keys = [key for key in _our_keys(optimizer, group) if key not in _UNSAVED_KEYS]
        records.append({key: None if group[key] is None else float(group[key]) for key in keys})
        if MOMENTUM.original_key in group and MOMENTUM.written_key not in group:  # an external scheduler cycles it
            records[-1]["momentum"] = MOMENTUM.get(group)
    return records


def inherit_bases(optimizer: Optimizer, records: Sequence[Group], is_restored: bool) -> bool:
    """Load the saved base rates if the optimizer comes from a checkpoint or is built alike. Return whether it is.

    Any other optimizer keeps its own rates as its bases, and takes only the factor of the external schedulers.
    """
    pairs = list(zip(optimizer.param_groups, records, strict=False))
    # `apply` may have written the base rate to the module, which then builds its optimizer at that rate.
    is_built_alike = real_optimizer(optimizer) not in _SET_BY_USER and all(
        _is_built_at(float(group["lr"]), old.get(LR.original_key), old.get(BASE), _without_scale(old))
        for group, old in pairs
    )
    inherits = bool(pairs) and (is_restored or is_built_alike)
    for group, old in pairs:
        if not inherits:
            if RAW in old and old[BASE]:
                group[RAW] = float(group["lr"]) * old[RAW] / old[BASE]
            continue
        group.update({key: old[key] for key in old.keys() - {"momentum"} if is_restored or key not in _ORIGINAL_KEYS})
        group.setdefault(LR.original_key, LR.get(group))
        if "momentum" in old and MOMENTUM.raw(group) is not None:
            group.setdefault(MOMENTUM.original_key, MOMENTUM.get(group))
            MOMENTUM.set(group, old["momentum"])
    return inherits


def _without_scale(record: Group) -> float | None:
    return record[BASE] / record[SCALE] if record.get(SCALE) else None
