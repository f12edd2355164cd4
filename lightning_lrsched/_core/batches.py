"""The samples and tokens in a batch. They are read off its shapes, so nothing waits for a device."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from lightning_lrsched.schedules.clocks import SAMPLE, TOKEN, Clock, Measure

_DEEPEST, _WIDEST = 6, 32  # a batch may hold long lists of text, or objects that refer to each other


def counter_of(clock: Clock, count_tokens: Callable[[Any], int]) -> Callable[[Any], int]:
    """The function from a batch to its ticks on a measured clock."""
    assert isinstance(clock, Measure)
    return samples_in if clock is SAMPLE else count_tokens if clock is TOKEN else clock.amount_in


def tokens_in(batch: Any) -> int:
    """The elements of its `input_ids`, or else of its first tensor."""
    lead = _lead(batch)
    return lead.numel() if type(lead) is Tensor else _elements(lead)


def samples_in(batch: Any) -> int:
    """Their length."""
    lead = _lead(batch)
    return lead.shape[0] if type(lead) is Tensor else len(lead)


def has_one_length(batch: Any) -> bool:
    """Whether all its tensors agree on the number of samples."""
    return len({len(tensor) for tensor in _tensors(batch)}) <= 1


def _lead(batch: Any) -> Any:
    if type(batch) is Tensor and batch.ndim:
        return batch
    if (ids := _input_ids(batch)) is not None:
        return ids
    if type(batch) is list and batch and type(batch[0]) is Tensor and batch[0].ndim:  # the usual one, with no walk
        return batch[0]
    for tensor in _tensors(batch):
        return tensor
    raise ValueError(
        f"The schedule counts samples or tokens, but the batch, a {type(batch).__name__}, holds no tensor. Pass"
        " `count_tokens=`, a function from a batch to its size, and give the durations in tokens."
    )


def _parts(batch: Any) -> Iterable[Any]:
    if isinstance(batch, (list, tuple)):
        return batch[:_WIDEST]
    parts: Iterable[Any] = (batch if isinstance(batch, Mapping) else getattr(batch, "__dict__", {})).values()
    return parts or [getattr(batch, name, None) for name in getattr(batch, "__slots__", ())]


def _input_ids(batch: Any, depth: int = 0) -> Any:
    if type(batch) is not list:
        is_mapping = type(batch) is dict or isinstance(batch, Mapping)  # the first test is ten times cheaper
        if (found := batch.get("input_ids") if is_mapping else getattr(batch, "input_ids", None)) is not None:
            return found
    for part in _parts(batch) if depth < _DEEPEST else ():
        if type(part) is not Tensor and (found := _input_ids(part, depth + 1)) is not None:
            return found
    return None


def _tensors(batch: Any, depth: int = 0) -> Iterator[Any]:
    if isinstance(batch, (Tensor, np.ndarray)):
        if batch.ndim:
            yield batch
    elif depth < _DEEPEST:
        for part in _parts(batch):
            yield from _tensors(part, depth + 1)


def _elements(ids: Any) -> int:
    if isinstance(ids, (list, tuple)):
        return sum(map(_elements, ids))
    return ids.numel() if isinstance(ids, Tensor) else int(np.size(ids))
