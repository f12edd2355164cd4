"""What an optimizer's group holds. Our own keys travel in the optimizer's checkpoint, so they are a stored format."""

from typing import Any

from torch import Tensor
from typing_extensions import override

Group = dict[str, Any]

# A key of ours, because a warmup writes 0 to `lr` and SWA overwrites `initial_lr`.
BASE = "lrsched_base_lr"  # None for a group that something else moves
BASE_DECAY = "lrsched_base_weight_decay"
PEAK = "lrsched_peak"  # the curve's highest value, as a multiple of the base
RAW = "lrsched_raw_lr"  # what a wrapped scheduler wrote, before warmup and plateau
OVERRIDE = "lrsched_override"  # the base over the rate that the module asked for
SCHEDULERS_KEYS = ("initial_lr", "max_lr", "min_lr", RAW)


class Knob:
    """One number of a group that can be moved. A tensor is filled in place, so that compiled steps keep seeing it."""

    def __init__(self, key: str) -> None:
        self.key = key

    def held(self, group: Group) -> Any:
        """The float or tensor, or None if the optimizer has no such number."""
        return group.get(self.key)

    def read(self, group: Group) -> float | None:
        """The same as a float."""
        held = self.held(group)
        return None if held is None else float(held)

    def put(self, group: Group, value: float) -> None:
        """Set it."""
        held = group.get(self.key)
        if type(held) is not float and isinstance(held, Tensor):  # the first test is ten times cheaper
            held.fill_(value)
        else:
            group[self.key] = value


class _Momentum(Knob):
    """`momentum`, or the first of `betas`."""

    @override
    def held(self, group: Group) -> Any:
        return group["betas"][0] if group.get("betas") else group.get("momentum")

    @override
    def put(self, group: Group, value: float) -> None:
        if not group.get("betas"):
            # RMSprop ("centered" is its key) only makes a momentum buffer if its first update has a momentum above 0.
            super().put(group, max(value, 1e-30) if "centered" in group else value)
        elif isinstance(group["betas"][0], Tensor):
            group["betas"][0].fill_(value)
        else:
            group["betas"] = (value, *group["betas"][1:])


RATE, MOMENTUM, DECAY = Knob("lr"), _Momentum("momentum"), Knob("weight_decay")
