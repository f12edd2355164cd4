"""Batches for the test, taken so that the run that follows still gets every one of its own."""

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
from lightning_utilities.core.apply_func import apply_to_collection
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, SequentialSampler

from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched._lightning.loaders import (
    batches_fetched,
    live_iterators,
    prepare_loaders,
    training_loaders,
    with_sources,
)
from lightning_lrsched._lightning.run_length import batches_per_epoch
from lightning_lrsched._restore.kinds import attributes, is_stream
from lightning_lrsched._restore.torch_private import worker_iterator
from lightning_lrsched._restore.walk import walk

MOST_BORROWED = 256


def can_rewind(loader: Any) -> bool:
    """Whether a snapshot can undo a pass over the loader: no generator, file or queue feeds it."""
    sources = [loader]
    if isinstance(loader, DataLoader):
        is_iterable = isinstance(loader.dataset, IterableDataset)
        sources = [loader.dataset] if is_iterable else [loader.sampler, loader.batch_sampler]
        # A subclass may keep one iterator for all epochs, as timm's does.
        sources += [value for value in vars(loader).values() if is_stream(value)]
    if isinstance(loader, Iterator):
        return False
    for source in list(sources):
        for method in (getattr(type(source), name, None) for name in ("__iter__", "__next__")):
            if inspect.isfunction(method):
                used = inspect.getclosurevars(method)
                sources += [*used.nonlocals.values(), *used.globals.values()]
    reached = [obj for obj, *_ in walk([], sources)]
    own_workers = {id(worker_iterator(obj)) for obj in [loader, *reached] if isinstance(obj, DataLoader)}
    return not any(is_stream(obj) for obj in reached if id(obj) not in own_workers)


def in_mixed_order(loader: Any) -> Any:
    """A copy with its rows in a fixed random order, as they may be sorted. None unless it reads them in turn."""
    batches = loader.batch_sampler if isinstance(loader, DataLoader) else None
    if type(batches) is not BatchSampler or not isinstance(batches.sampler, (SequentialSampler, DistributedSampler)):
        return None
    rows = np.random.default_rng(0).permutation(list(batches.sampler)).tolist()
    mixed = copy.copy(loader)
    # Not by attribute, which a DataLoader forbids. The copy starts workers of its own.
    vars(mixed).update(batch_sampler=BatchSampler(rows, batches.batch_size, batches.drop_last), _iterator=None)
    return mixed


class _Loan:
    """Borrows batches from an iterator that cannot be rewound. Iterating gives them all again, in order."""

    def __init__(self, source: Iterator[Any], most: int) -> None:
        self.source, self._most = source, most
        self.batches: deque[Any] = deque()
        self.draws_globally = False

    def __iter__(self) -> Iterator[Any]:
        yield from list(self.batches)
        generators = _global_generators()
        for batch in itertools.islice(self.source, self._most - len(self.batches)):
            self.draws_globally = self.draws_globally or generators != _global_generators()
            self.batches.append(copied(batch))  # the source may fill the same buffer again
            yield self.batches[-1]
            generators = _global_generators()


def _global_generators() -> tuple[Any, ...]:
    _, keys, place, *_ = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), np.asarray(keys).tobytes(), place, random.getstate()


class _Repayment(Iterator[Any]):
    """The borrowed batches, each let go once it is used, and then the rest of their source."""

    def __init__(self, loan: _Loan) -> None:
        self.loan = loan

    def __next__(self) -> Any:
        return self.loan.batches.popleft() if self.loan.batches else next(self.loan.source)


def batches_owed_by_resumable_streams(trainer: Trainer) -> int:
    """The borrowed batches that are still to be trained on, though their loader's `state_dict` has passed them."""
    loaders = training_loaders(trainer)
    pairs = zip(loaders.flattened, live_iterators(loaders), strict=False)
    owed = [len(live.loan.batches) for of, live in pairs if isinstance(live, _Repayment) and hasattr(of, "state_dict")]
    return max(owed, default=0)


class Feed:
    """An endless stream of training batches, which starts over each time that the snapshot is restored.

    Attributes:
        sources: The loaders that the snapshot has to save.
        borrowed: The ids of all that one-shot loaders hold. They have really moved on, and must not be put back.
        epoch: The batches in one pass, if that is known.
    """

    def __init__(self, trainer: Trainer, other_loader: Any) -> None:
        self._live: list[Iterator[Any]] | None = None
        if other_loader is None:
            loaders, self.epoch = training_loaders(trainer), batches_per_epoch(trainer)
            self._live = live_iterators(loaders)
        else:
            loaders, self.epoch = prepare_loaders(trainer, other_loader), None
        self.sources = [loader for loader in loaders.flattened if can_rewind(loader)]
        rewindable = set(map(id, self.sources))
        # The next epoch starts new iterators, so a batch borrowed from it could not be handed back.
        most = MOST_BORROWED if self.epoch is None else min(MOST_BORROWED, self.epoch - batches_fetched(trainer))
        self._loans = {
            index: _Loan(_lazily(loader) if self._live is None else self._live[index], most)
            for index, loader in enumerate(loaders.flattened)
            if id(loader) not in rewindable
        }
        lent = [loaders.flattened[index] for index in self._loans]
        protected = [
            id(trainer.lightning_module),
            id(vars(trainer).get("datamodule")),
            *map(id, trainer.lightning_module.modules()),
        ]
        self.borrowed = {id(obj) for obj, *_ in walk([], lent, skip=protected)}
        self.borrowed |= {id(self._live), *map(id, self._live or ())}
        stand_ins = [self._loans.get(index, loader) for index, loader in enumerate(loaders.flattened)]
        self._loaders = with_sources(loaders, stand_ins)

    def batches(self) -> Generator[Any, None, None]:
        """Copies, because a step may change its batch in place, and the loader may hand the same one out again."""
        while True:
            count = 0
            for batch, _, _ in itertools.islice(with_sources(self._loaders, self._loaders.flattened), self.epoch):
                if batch is not None:
                    count += 1
                    yield copied(batch)
            if not count:
                raise ValueError("The loader has no batches for the range test. Pass it one with `dataloader=`.")

    @property
    def repeats_after(self) -> int | None:
        """The batches after which borrowed ones come round again, if their source has more."""
        is_full = any(len(loan.batches) == MOST_BORROWED for loan in self._loans.values())
        return MOST_BORROWED if is_full else None

    @property
    def has_changed_the_draws(self) -> bool:
        """Whether batches of the real run were made with global random numbers, out of their turn."""
        return self._live is not None and any(loan.draws_globally for loan in self._loans.values())

    def hand_back(self) -> None:
        """Return what was borrowed to the front of the fit loop's iterators."""
        for index, loan in self._loans.items():
            if self._live is not None:
                self._live[index] = _Repayment(loan)


def _lazily(loader: Iterable[Any]) -> Iterator[Any]:
    """`iter(loader)` may draw random numbers, so it waits until the snapshot is taken."""
    yield from loader


def copied(batch: Any) -> Any:
    """Not `deepcopy` for tensors: it copies the whole storage behind a view."""
    if isinstance(batch, torch.Tensor):
        return batch.clone()
    if isinstance(batch, np.ndarray):
        return batch.copy()
    if attributes(batch) and not isinstance(batch, (Mapping, Sequence)) and not is_dataclass(batch):
        return copy.deepcopy(batch)
    return apply_to_collection(batch, (torch.Tensor, np.ndarray), copied, allow_frozen=True)


class BatchIterator(Iterator[tuple[Any, int, int]]):
    """What a `training_step(self, dataloader_iter)` receives."""

    done = False

    def __init__(self, batches: Iterator[Any], length: int | None) -> None:
        self._batches, self.length = batches, length
        self.fetched, self.batch = 0, None

    def __next__(self) -> tuple[Any, int, int]:
        self.batch, index = next(self._batches), self.fetched % (self.length or self.fetched + 1)
        self.fetched += 1
        return self.batch, index, 0


def batch_size(batch: Any) -> int:
    """The length of the batch's first tensor, or 1."""
    sizes: list[int] = []
    apply_to_collection(batch, torch.Tensor, lambda tensor: sizes.extend(tensor.shape[:1]), allow_frozen=True)
    return max(sizes[0], 1) if sizes else 1
