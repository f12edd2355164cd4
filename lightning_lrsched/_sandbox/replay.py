"""Supply batches for trial updates, in such a way that the real run still gets every batch of its own."""

import copy
import inspect
import itertools
import random
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch.utils.data import DataLoader, IterableDataset

from lightning_lrsched._lightning.imports import CombinedLoader, Trainer, from_package_of
from lightning_lrsched._lightning.run_length import batches_per_epoch
from lightning_lrsched._lightning.trainer import batches_fetched
from lightning_lrsched._snapshot.walk import instance_dict, is_stream, walk

_MAX_BUFFERED = 256


def can_rewind(loader: Any) -> bool:
    """Return whether a snapshot can undo a pass over the loader. It cannot if a generator or a file feeds it."""
    if isinstance(loader, Iterator):
        return False
    sources = [loader]
    if isinstance(loader, DataLoader):
        is_iterable = isinstance(loader.dataset, IterableDataset)
        sources = [loader.dataset] if is_iterable else [loader.sampler, loader.batch_sampler]
        # A subclass may keep one iterator for all epochs, as timm's does.
        sources += [value for value in vars(loader).values() if is_stream(value)]
    for source in list(sources):
        for method in (getattr(type(source), name, None) for name in ("__iter__", "__next__")):
            if inspect.isfunction(method):
                used = inspect.getclosurevars(method)
                sources += [*used.nonlocals.values(), *used.globals.values()]
    reached = [obj for obj, *_ in walk([], sources)]
    own_workers = {id(obj._iterator) for obj in [loader, *reached] if isinstance(obj, DataLoader)}
    return not any(is_stream(obj) for obj in reached if id(obj) not in own_workers)


class _ReplayBuffer:
    """Keeps the batches that are taken from an iterator that cannot be rewound. Each pass yields them again."""

    def __init__(self, source: Iterator[Any], max_batches: int) -> None:
        self.source, self._max_batches = source, max_batches
        self.batches: deque[Any] = deque()
        self.uses_global_rng = False

    def __iter__(self) -> Iterator[Any]:
        yield from list(self.batches)
        rng_state = _global_rng_state()
        for batch in itertools.islice(self.source, self._max_batches - len(self.batches)):
            self.uses_global_rng = self.uses_global_rng or rng_state != _global_rng_state()
            self.batches.append(copy_batch(batch))  # the source may fill the same buffer again
            yield self.batches[-1]
            rng_state = _global_rng_state()


def _global_rng_state() -> tuple[Any, ...]:
    _, keys, place, *_ = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), np.asarray(keys).tobytes(), place, random.getstate()


class _Replay(Iterator[Any]):
    """Gives the fit loop the buffered batches, and then the rest of their source."""

    def __init__(self, buffer: _ReplayBuffer) -> None:
        self.buffer = buffer

    def __next__(self) -> Any:
        return self.buffer.batches.popleft() if self.buffer.batches else next(self.buffer.source)


def batches_lost_on_resume(trainer: Trainer) -> int:
    """Count the buffered batches that the run has yet to use, though their loader's `state_dict` has passed them."""
    loaders = _training_loaders(trainer)
    pairs = zip(loaders.flattened, _live_iterators(loaders), strict=False)
    stateful = [live for loader, live in pairs if hasattr(loader, "state_dict")]
    return max((len(live.buffer.batches) for live in stateful if isinstance(live, _Replay)), default=0)


class BatchSource:
    """Supplies training batches without end, and starts over each time that the snapshot is restored.

    Attributes:
        sources: The loaders that the snapshot has to save.
        unrestorable_ids: The ids of the objects in loaders that cannot be rewound. A snapshot must not restore them.
        epoch: The number of batches in one pass, if known.
    """

    def __init__(self, trainer: Trainer, other_loader: Any) -> None:
        self._live: list[Iterator[Any]] | None = None
        if other_loader is None:
            loaders, self.epoch = _training_loaders(trainer), batches_per_epoch(trainer)
            self._live = _live_iterators(loaders)
        else:
            loaders, self.epoch = _prepare_loaders(trainer, other_loader), None
        self.sources = [loader for loader in loaders.flattened if can_rewind(loader)]
        rewindable = set(map(id, self.sources))
        # The next epoch starts new iterators, so a batch borrowed from it could not be handed back.
        max_batches = _MAX_BUFFERED if self.epoch is None else min(_MAX_BUFFERED, self.epoch - batches_fetched(trainer))
        self._buffers = {
            index: _ReplayBuffer(_lazily(loader) if self._live is None else self._live[index], max_batches)
            for index, loader in enumerate(loaders.flattened)
            if id(loader) not in rewindable
        }
        one_shot = [loaders.flattened[index] for index in self._buffers]
        still_restored = map(id, [vars(trainer).get("datamodule"), *trainer.lightning_module.modules()])
        self.unrestorable_ids = {id(obj) for obj, *_ in walk([], one_shot, skip=still_restored)}
        self.unrestorable_ids |= {id(self._live), *map(id, self._live or ())}
        stand_ins = [self._buffers.get(index, loader) for index, loader in enumerate(loaders.flattened)]
        self._loaders = replace_loaders(loaders, stand_ins)

    def batches(self) -> Generator[Any, None, None]:
        """Yield copies of the batches, because a step may change its batch, and a loader may reuse its buffer."""
        while True:
            count = 0
            for batch, _, _ in itertools.islice(replace_loaders(self._loaders, self._loaders.flattened), self.epoch):
                if batch is not None:
                    count += 1
                    yield copy_batch(batch)
            if not count:
                raise ValueError("The loader has no batches for the range test. Pass it one with `dataloader=`.")

    @property
    def repeats_after(self) -> int | None:
        """The number of batches after which buffered batches repeat, if their source has more."""
        is_full = any(len(buffer.batches) == _MAX_BUFFERED for buffer in self._buffers.values())
        return _MAX_BUFFERED if is_full else None

    @property
    def has_changed_random_draws(self) -> bool:
        """Whether batches of the real run have used the global random generators out of their turn."""
        return self._live is not None and any(buffer.uses_global_rng for buffer in self._buffers.values())

    def hand_back(self) -> None:
        """Put the buffered batches back at the front of the fit loop's iterators."""
        for index, buffer in self._buffers.items():
            if self._live is not None:
                self._live[index] = _Replay(buffer)


def _lazily(loader: Iterable[Any]) -> Iterator[Any]:
    """Put off `iter(loader)`, which may draw random numbers, until the snapshot is taken."""
    yield from loader


def copy_batch(batch: Any) -> Any:
    """Copy a batch. `deepcopy` would copy the whole storage behind a tensor that is a view."""
    if isinstance(batch, torch.Tensor):
        return batch.clone()
    if isinstance(batch, np.ndarray):
        return batch.copy()
    if instance_dict(batch) and not isinstance(batch, (Mapping, Sequence)) and not is_dataclass(batch):
        return copy.deepcopy(batch)
    return apply_to_collection(batch, (torch.Tensor, np.ndarray), copy_batch, allow_frozen=True)


def _training_loaders(trainer: Trainer) -> CombinedLoader:
    assert trainer.fit_loop._combined_loader is not None
    return trainer.fit_loop._combined_loader


def _live_iterators(loaders: CombinedLoader) -> list[Iterator[Any]]:
    """Return the list from which the fit loop draws, with one iterator for each loader."""
    return [] if loaders._iterator is None else loaders._iterator.iterators


def _prepare_loaders(trainer: Trainer, given: Any) -> CombinedLoader:
    """Give new loaders a distributed sampler and seeded workers, as Lightning would."""
    combine, states = from_package_of(trainer, "utilities.CombinedLoader"), from_package_of(trainer, "trainer.states")
    prepare = from_package_of(trainer, "trainer.connectors.data_connector._process_dataloader")
    loaders = given if isinstance(given, CombinedLoader) else combine(given, "max_size_cycle")
    stage = states.TrainerFn.FITTING, states.RunningStage.TRAINING
    return replace_loaders(loaders, [prepare(trainer, *stage, loader) for loader in loaders.flattened])


def replace_loaders(loaders: CombinedLoader, sources: list[Any]) -> CombinedLoader:
    """Return a `CombinedLoader` of the same structure over other iterables."""
    other: CombinedLoader = object.__new__(from_package_of(loaders, "utilities.CombinedLoader"))
    vars(other).update(vars(loaders), _iterator=None)
    other.flattened = sources
    return other
