"""The ways in which one phase goes from one value to another."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_lrsched._arguments import choice

# The share of a fall that is left at progress q.
FALLS: dict[str, Callable[[float], float]] = {
    "linear": lambda q: 1 - q,
    "cosine": lambda q: (1 + math.cos(math.pi * q)) / 2,
    "half_cosine": lambda q: 1 - math.sin(math.pi * q / 2),
    "sqrt": lambda q: 1 - math.sqrt(q),
}
_SPELLINGS = {"cos": "cosine", "half_cos": "half_cosine", "1-sqrt": "sqrt"}


def easing(*names: str) -> Callable[[str, Any], str]:
    """A reader for an argument that takes one of `names`."""
    return partial(choice, choices=names, aliases={word: name for word, name in _SPELLINGS.items() if name in names})


def mix(zero: float, one: float, weight: float) -> float:
    """The value `weight` of the way from `zero` to `one`, exact at both ends."""
    return one if weight == 1 else zero + (one - zero) * weight
