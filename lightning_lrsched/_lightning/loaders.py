"""The fit loop's loaders, and the iterators that it draws from."""

from collections.abc import Iterator
from typing import Any

from lightning_lrsched._lightning.flavour import CombinedLoader, Trainer, own


def training_loaders(trainer: Trainer) -> CombinedLoader:
    """The training loaders, with the samplers that Lightning has put in."""
    assert trainer.fit_loop._combined_loader is not None
    return trainer.fit_loop._combined_loader


def validation_sources(trainer: Trainer) -> list[Any]:
    """The objects that validation batches come from."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    return [loop._data_source.instance, getattr(loop._combined_loader, "flattened", None)]


def batches_fetched(trainer: Trainer) -> int:
    """The batches that the fit loop has drawn in this epoch, the one in hand included."""
    assert trainer.fit_loop._data_fetcher is not None
    return trainer.fit_loop._data_fetcher.fetched


def live_iterators(loaders: CombinedLoader) -> list[Iterator[Any]]:
    """The list from which the fit loop draws: one iterator for each loader, or none outside a fit."""
    return [] if loaders._iterator is None else loaders._iterator.iterators


def prepare_loaders(trainer: Trainer, given: Any) -> CombinedLoader:
    """Loaders that Lightning has not seen, made ready as it would: with a distributed sampler and seeded workers."""
    combine, states = own(trainer, "utilities.CombinedLoader"), own(trainer, "trainer.states")
    prepare = own(trainer, "trainer.connectors.data_connector._process_dataloader")
    loaders = given if isinstance(given, CombinedLoader) else combine(given, "max_size_cycle")
    stage = states.TrainerFn.FITTING, states.RunningStage.TRAINING
    return with_sources(loaders, [prepare(trainer, *stage, loader) for loader in loaders.flattened])


def with_sources(loaders: CombinedLoader, sources: list[Any]) -> CombinedLoader:
    """The same structure over other iterables."""
    other: CombinedLoader = object.__new__(own(loaders, "utilities.CombinedLoader"))
    vars(other).update(vars(loaders), _iterator=None)
    other.flattened = sources
    return other
