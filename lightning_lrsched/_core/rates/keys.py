"""What an optimizer's group holds. Our own keys travel in the optimizer's checkpoint, so they are a stored format."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from typing_extensions import override

Group = dict[str, Any]

OUR_PREFIX = "lrsched_"
# A key of ours, because a warmup writes 0 to `lr` and SWA overwrites `initial_lr`.
BASE = "lrsched_base_lr"  # None for a group that something else moves
PEAK = "lrsched_peak"  # the curve's highest value, as a multiple of the base
RAW = "lrsched_raw_lr"  # what a wrapped scheduler wrote, before warmup and plateau
OVERRIDE = "lrsched_override"  # the base over the rate that the module asked for
GIVEN_DEFAULT = "lrsched_given_default"  # the optimizer's default rate, before a suggestion rescaled it
SCALE = "lrsched_scale"  # the `lr_scale` that the base has been multiplied by
APART = "lrsched_apart"  # on all groups of an optimizer whose groups do not follow one schedule
RESCALED = "lrsched_rescaled"  # the factor on the rates of a scheduler that does not save them
HAD_DECAY = "lrsched_had_decay"  # the decay before a schedule of absolute values took it over. It outlasts a fit
SCHEDULERS_KEYS = ("initial_lr", "max_lr", "min_lr", RAW)
# What others decide for an optimizer, and so stays as it is when the run goes back to an earlier state.
SETTINGS = {
    "params",
    "lr",
    "swa_lr",
    "momentum",
    "base_momentum",
    "max_momentum",
    "betas",
    "weight_decay",
    *SCHEDULERS_KEYS,
}

_ALMOST_ZERO = 1e-30
_FILLED: Any = WeakIdKeyDictionary()  # (version, value) after our last fill


def _fill(tensor: Tensor, value: float) -> None:
    tensor.fill_(value)
    _FILLED[tensor] = tensor._version, value


class Knob:
    """One number of a group that can be moved. A tensor is filled in place, so that compiled steps keep seeing it.

    Attributes:
        given: The key under which a group keeps the value that it had before a schedule moved it.
        written: The key under which it keeps the schedule's last value, so that another writer can be noticed.
    """

    def __init__(self, key: str, given: str) -> None:
        self.key, self.given, self.written = key, given, f"lrsched_written_{key}"

    def held(self, group: Group) -> Any:
        """The float or tensor, or None if the optimizer has no such number."""
        return group.get(self.key)

    def read(self, group: Group) -> float | None:
        """The same as a float."""
        held = self.held(group)
        return None if held is None else float(held)

    def holds(self, group: Group, value: float) -> bool:
        """Whether it has that value, as nearly as its type can."""
        held = self.held(group)
        if not isinstance(held, Tensor):
            return held is not None and math.isclose(held, value, rel_tol=1e-12, abs_tol=_ALMOST_ZERO)
        if _FILLED.get(held) == (held._version, value):  # spares a wait for the device
            return True
        limits = torch.finfo(held.dtype)
        return math.isclose(float(held), value, rel_tol=4 * limits.eps, abs_tol=max(limits.tiny, 2 * _ALMOST_ZERO))

    def put(self, group: Group, value: float) -> None:
        """Set it."""
        held = group.get(self.key)
        if type(held) is not float and isinstance(held, Tensor):  # the first test is ten times cheaper
            _fill(held, value)
        else:
            group[self.key] = value


class _Momentum(Knob):
    """`momentum`, or the first of `betas`."""

    @override
    def held(self, group: Group) -> Any:
        return betas[0] if (betas := group.get("betas")) else group.get("momentum")

    @override
    def put(self, group: Group, value: float) -> None:
        if not (betas := group.get("betas")):
            # RMSprop ("centered" is its key) only makes a momentum buffer if its first update has a momentum above 0.
            super().put(group, max(value, _ALMOST_ZERO) if "centered" in group else value)
        elif type(betas[0]) is not float and isinstance(betas[0], Tensor):
            _fill(betas[0], value)
        else:
            group["betas"] = (value, *betas[1:])


RATE = Knob("lr", given="lrsched_given_lr")
MOMENTUM = _Momentum("momentum", given="lrsched_given_momentum")
DECAY = Knob("weight_decay", given="lrsched_base_weight_decay")
KNOBS = (RATE, MOMENTUM, DECAY)
