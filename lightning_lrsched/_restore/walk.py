"""A bounded walk over the objects that hold a training run's state."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lightning_lrsched._restore.kinds import CONTAINERS, VALUES, Data, attributes, is_opaque, role_of, slot_values

# The walk looks inside containers up to these sizes, and saves the list of items up to 500 times that.
WIDEST, WIDEST_IN_DATA = 10_000, 256
_WIDEST_FIRST = 256  # the items of a wider container are records, which wait until all else has been saved
# For the state, and again for the data sources: a few seconds' work.
MOST_OBJECTS, MOST_ITEMS = 500_000, 10_000_000


class Found(NamedTuple):
    """An object that the walk has come to.

    Attributes:
        in_data: Whether it is only reached through a data source.
        is_saved: False for an opaque object, and for one past the limits.
        is_entered: False for those too, and for a container whose items are too many to look into.
    """

    obj: Any
    in_data: bool
    is_saved: bool
    is_entered: bool


def parts_of(obj: Any, widest: float) -> list[Any]:
    """What an object holds directly."""
    if isinstance(obj, MethodType):
        return [obj.__self__]
    parts = [*attributes(obj).values(), *slot_values(obj).values()]
    if isinstance(obj, CONTAINERS) and len(obj) <= widest:
        parts += dict.values(obj) if isinstance(obj, dict) else obj
    if isinstance(obj, partial):
        parts += [obj.func, obj.args, obj.keywords]
    if isinstance(obj, nn.Module):
        parts += [*obj.children(), *obj.parameters(recurse=False), *obj.buffers(recurse=False)]
    if isinstance(obj, Optimizer):
        parts += [value for state in obj.state.values() for value in [state, *parts_of(state, WIDEST)]]
    return parts


def walk(state: Iterable[Any], data: Iterable[Any] = (), skip: Iterable[int] = ()) -> Iterator[Found]:
    """Each object once: the state, nearest first, then the data sources, and last the records of wide containers."""
    seen, objects, items = set(skip), Counter[bool](), Counter[bool]()
    near, sources, records = deque(state), deque(data), deque[Any]()
    datasets: set[int] = set()
    while queue := near or sources or records:
        obj, in_data = queue.popleft(), queue is sources
        kind: Any = type(obj)
        if kind in VALUES or id(obj) in seen:
            continue
        role = role_of(kind)
        if not in_data and (role is Data or id(obj) in datasets):
            sources.append(obj)
            continue
        seen.add(id(obj))
        widest, is_container = WIDEST_IN_DATA if in_data else WIDEST, role is None and issubclass(kind, CONTAINERS)
        size = len(obj) if is_container else 0
        # Each module has a dozen empty tables of hooks, which cost nothing to save.
        costs = role is None and (size > 0 or not is_container)
        is_too_much = size > 500 * widest or items[in_data] + size > MOST_ITEMS or objects[in_data] >= MOST_OBJECTS
        if (costs and is_too_much) or is_opaque(obj):
            yield Found(obj, in_data, False, False)
            continue
        objects[in_data] += costs
        items[in_data] += size
        yield Found(obj, in_data, True, size <= widest)
        if isinstance(obj, DataLoader):  # a sampler's indices are state however many there are
            datasets.add(id(obj.dataset))
            near.extend([obj.sampler, obj.batch_sampler])
        (sources if in_data else records if size > _WIDEST_FIRST else near).extend(parts_of(obj, widest))
