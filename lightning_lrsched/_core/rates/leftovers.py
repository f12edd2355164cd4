"""What passes from one fit or optimizer to the next: nothing by accident, and the bases where a run goes on."""

import inspect
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakSet

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from lightning_lrsched._core.rates.keys import (
    BASE,
    GIVEN_DEFAULT,
    HAD_DECAY,
    KNOBS,
    MOMENTUM,
    OUR_PREFIX,
    RATE,
    RAW,
    SCALE,
    SCHEDULERS_KEYS,
    Group,
)
from lightning_lrsched._core.rates.owner import Rates
from lightning_lrsched._restore.walk import walk

# (given, left) of each tensor that a fit has filled. A user's tensor outlives its optimizer, and so our keys.
_LEFT_IN_TENSORS: Any = WeakIdKeyDictionary()
_SET_BY_HAND: WeakSet[Optimizer] = WeakSet()
_GIVEN_KEYS = {knob.given for knob in KNOBS}
_UNRECORDED_KEYS = {HAD_DECAY, *(knob.written for knob in KNOBS)}


def release(rates: Rates) -> None:
    """The fit is over. The groups keep their last values, for checkpoints and for anyone who looks."""
    rates.give_back_default()
    for group in rates.optimizer.param_groups:
        for knob in KNOBS:
            if knob.given in group and isinstance(held := knob.held(group), Tensor):
                _LEFT_IN_TENSORS[held] = group[knob.given], group.pop(knob.written, float(held))


def reset_tensors(module: Any) -> None:
    """Put back the rates that earlier fits have moved in this module's tensors, before it computes others from them."""
    if not _LEFT_IN_TENSORS:
        return
    variables: list[Any] = []
    with suppress(TypeError, ValueError):  # it is no plain function
        variables += inspect.getclosurevars(module.configure_optimizers)[:2]
    for tensor in [each for each, *_ in walk([module, *variables]) if isinstance(each, Tensor)]:
        given, left = _LEFT_IN_TENSORS.get(tensor, (None, None))
        if left is not None and RATE.holds({"lr": tensor}, left):
            RATE.put({"lr": tensor}, given)
            _LEFT_IN_TENSORS[tensor] = given, given


def clear_copied_keys(rates: Rates, first_new: int) -> None:
    """Remove the keys of ours and of schedulers from new groups, which have them if they were copied from another."""
    for group in rates.optimizer.param_groups[first_new:]:
        for key in list(group):
            if key.startswith(OUR_PREFIX) or (key in SCHEDULERS_KEYS and key not in rates.defaults):
                del group[key]


def forget_earlier_fits(rates: Rates) -> None:
    """Put back what an earlier fit was given, wherever the user has not set another value since."""
    for group in rates.optimizer.param_groups:
        if GIVEN_DEFAULT in group:
            rates.defaults["lr"] = group[GIVEN_DEFAULT]
        if group.get(BASE) is not None:
            group.setdefault(RATE.given, group[BASE])  # version 1 stored no more
        for knob in KNOBS:
            held, given, left = knob.held(group), group.get(knob.given), group.get(knob.written)
            if isinstance(held, Tensor):
                given, left = _LEFT_IN_TENSORS.pop(held, (given, left))
            if given is not None and held is not None and (left is None or knob.holds(group, left)):
                knob.put(group, given)
        stale = SCHEDULERS_KEYS - rates.defaults.keys() if RAW in group else set()
        for key in [key for key in group if key in stale or (key.startswith(OUR_PREFIX) and key != HAD_DECAY)]:
            del group[key]


def hand_to_a_scheduler(rates: Rates) -> None:
    """The same, and make those rates the ones that a torch scheduler starts from."""
    was_moved = any(RATE.given in group or BASE in group for group in rates.optimizer.param_groups)
    forget_earlier_fits(rates)
    if was_moved:
        for group in rates.optimizer.param_groups:
            group["initial_lr"] = float(group["lr"])


def records(rates: Rates) -> list[Group]:
    """Each group's bases as plain data, for an optimizer that comes without them."""
    return [_record(group, rates.defaults) for group in rates.optimizer.param_groups]


def _record(group: Group, defaults: Mapping[str, Any]) -> Group:
    keys = [key for key in group if key.startswith(OUR_PREFIX) or (key in SCHEDULERS_KEYS and key not in defaults)]
    record = {key: None if group[key] is None else float(group[key]) for key in keys if key not in _UNRECORDED_KEYS}
    if MOMENTUM.given in group and MOMENTUM.written not in group:  # a wrapped scheduler moves it
        record["momentum"] = MOMENTUM.read(group)
    return record


def set_by_hand(rates: Rates) -> None:
    """The user has chosen this optimizer's rates, so it inherits none, even if they are those of the last fit."""
    _SET_BY_HAND.add(rates.whole)


def inherit(rates: Rates, earlier: Sequence[Group], is_restored: bool) -> bool:
    """Take the earlier bases if this is that optimizer, restored or built again alike. Returns whether it is.

    Any other optimizer keeps its own rates as its bases, and takes only what wrapped schedulers have made of them.
    """
    pairs = list(zip(rates.optimizer.param_groups, earlier, strict=False))
    is_built_alike = rates.whole not in _SET_BY_HAND and all(_is_built_like(*pair) for pair in pairs)
    is_same = bool(pairs) and (is_restored or is_built_alike)
    for group, record in pairs:
        if not is_same:
            if RAW in record and record[BASE]:
                group[RAW] = float(group["lr"]) * record[RAW] / record[BASE]
            continue
        group.update(
            {key: record[key] for key in record.keys() - {"momentum"} if is_restored or key not in _GIVEN_KEYS}
        )
        group.setdefault(RATE.given, RATE.read(group))
        if "momentum" in record and MOMENTUM.held(group) is not None:
            group.setdefault(MOMENTUM.given, MOMENTUM.read(group))
            MOMENTUM.put(group, record["momentum"])
    return is_same


def _is_built_like(group: Group, record: Group) -> bool:
    """At the same rate, or at the applied one, which `apply` has handed to the module."""
    known = [record[key] for key in (RATE.given, BASE) if record.get(key) is not None]
    known += [record[BASE] / record[SCALE]] if record.get(SCALE) else []
    return any(math.isclose(float(group["lr"]), rate, rel_tol=1e-6) for rate in known)
