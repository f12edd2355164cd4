"""A group's `lr_scale`, in which timm keeps its layer-wise decay."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from lightning_lrsched._arguments import number
from lightning_lrsched._core.rates.keys import Group

LR_SCALE = "lr_scale"


def scale_of(group: Group) -> float:
    """1 for a group without one."""
    return 1.0 if group.get(LR_SCALE) is None else number(LR_SCALE, group[LR_SCALE])


def are_missing(groups: Sequence[Group], rates: Sequence[float]) -> bool:
    """Whether the groups have scales that `rates` do not hold. Rates that differ hold them already."""
    has_one_rate = all(math.isclose(rate, rates[0], rel_tol=1e-6) for rate in rates)
    return has_one_rate and any(scale_of(group) != 1 for group in groups)


@contextmanager
def hidden(groups: Sequence[Group]) -> Iterator[None]:
    """timm's schedulers would multiply by them a second time."""
    taken = [(group, group.pop(LR_SCALE)) for group in groups if LR_SCALE in group]
    try:
        yield
    finally:
        for group, scale in taken:
            group[LR_SCALE] = scale
