"""A Trainer in which updates can be made and undone."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from lightning_lrsched._lightning.asserts import let_nan_through_bce
from lightning_lrsched._lightning.engines import engine_of
from lightning_lrsched._lightning.engines.wrappers import reducer_resetter
from lightning_lrsched._lightning.flavour import Callback, Trainer, rank_zero_warn
from lightning_lrsched._lightning.loaders import validation_sources
from lightning_lrsched._lightning.run_length import batches_done
from lightning_lrsched._lightning.state import loop_state
from lightning_lrsched._lightning.trainer import callbacks_of
from lightning_lrsched._restore.patches import Patches
from lightning_lrsched._restore.snapshot import Snapshot
from lightning_lrsched._restore.storage import FolderStore, MemoryStore
from lightning_lrsched._restore.torch_private import step_eagerly
from lightning_lrsched._restore.walk import walk
from lightning_lrsched.range_test.execution.data import Feed, batch_size
from lightning_lrsched.range_test.execution.silence import silence


class Sandbox:
    """Holds the checkpoint. Between `rewind` and the next restore, callbacks, loggers and schedulers are silent."""

    def __init__(self, trainer: Trainer, feed: Feed, store: MemoryStore, trainable: set[int], batch: Any) -> None:
        self.trainer, self.feed, self.rows = trainer, feed, batch_size(batch)
        self._reset_reducer = reducer_resetter(trainer, trainable)
        self.patches = Patches()
        self._was_cut_short = self._is_dirty = False
        self._is_first_batch = batches_done(trainer) == 0
        self.engine = engine_of(trainer)
        self.engine.settle()
        (in_loops, alone), held = loop_state(trainer), self.engine.holdings()
        state = [trainer.lightning_module, *trainer.optimizers, *in_loops, *trainer.lr_scheduler_configs]
        in_hand = {id(obj) for obj, *_ in walk([batch])}  # its loader may fill the same buffer again
        self._snapshot = Snapshot(
            [*state, *held.state, *callbacks_of(trainer, Callback), batch],
            data=[*feed.sources, vars(trainer).get("datamodule"), *validation_sources(trainer)],
            alone=alone,
            skip=[*feed.borrowed - in_hand, *map(id, held.skip)],
            scratch=held.scratch,
            optimizers=self.engine.optimizers,
            store=store,
            frees_gradients=True,
        )

    def note_error(self) -> None:
        """A batch ended halfway, which leaves the wrappers of several processes expecting the rest of it."""
        self._was_cut_short = True

    def rewind(self, listener: Callback, kept: list[Callback]) -> None:
        """Go back to the checkpoint, with `listener` and `kept` as the only callbacks that hear anything."""
        self.restore(is_final=False)
        self._is_dirty = True
        silence(self.patches, self.trainer, self._snapshot.objects, listener, kept)
        self.engine.silence(self.patches)
        let_nan_through_bce(self.patches, self.trainer.strategy.root_device)
        for optimizer in self.engine.optimizers:
            step_eagerly(self.patches, optimizer)

    def restore(self, is_final: bool) -> None:
        """Put everything back as it was."""
        if not self._is_dirty:
            return
        self.patches.close()
        try:
            self.engine.settle(self._was_cut_short)
        finally:
            self._snapshot.restore()
        self.engine.after_a_restore()
        if self._was_cut_short or (is_final and self._is_first_batch):
            self._reset_reducer()
        self._was_cut_short = self._is_dirty = False

    def leave(self, kind: type[BaseException] | None, *_: Any) -> None:
        """The last restore. An engine that has lost a rank fails in it too, which must not hide the first error."""
        try:
            self.restore(is_final=True)
        except Exception as error:
            self._is_dirty = False  # a second attempt would fail alike
            if kind is None:
                raise
            rank_zero_warn(f"After the error that follows, the state could not be restored whole: {error}")

    def traces(self) -> list[str]:
        """After the last restore, a warning for each thing that is not as it was."""
        texts = []
        if names := self._snapshot.not_restored():
            texts.append(
                f"The range test could not restore {', '.join(names)}, so the run starts from what the test has left"
                " there. It cannot rewind an iterator or a file, and does not copy very large containers, a dataset's"
                " large arrays, or objects that hold a file or thread. If that matters, find the rate in a run of its"
                " own, with `stop_after=True`."
            )
        if self.feed.has_changed_the_draws:
            texts.append(
                "The range test has borrowed batches from a stream that draws from the global random generator, so a"
                " seeded run differs from one without the test. Give the stream a generator of its own."
            )
        if not self._is_first_batch and any(map(_has_cudnn_dropout, self.trainer.lightning_module.modules())):
            texts.append(
                "cuDNN keeps the random state of a recurrent layer's dropout where the range test cannot restore it, so"
                " from here on a seeded run draws other dropout masks than one without the test."
            )
        return texts


def _has_cudnn_dropout(layer: nn.Module) -> bool:
    has_dropout = isinstance(layer, nn.RNNBase) and layer.dropout > 0 and layer.num_layers > 1 and layer.training
    return has_dropout and any(weight.is_cuda for weight in layer.parameters())


@contextmanager
def sandboxed(
    trainer: Trainer, other_loader: Any, folder: str | os.PathLike[str] | None, trainable: set[int], batch: Any
) -> Iterator[Sandbox]:
    """Take the checkpoint, and restore it on the way out, whatever happens."""
    with ExitStack() as cleanup:
        store = MemoryStore() if folder is None else FolderStore(folder)
        cleanup.callback(store.close)
        feed = Feed(trainer, other_loader)
        cleanup.callback(feed.hand_back)
        sandbox = Sandbox(trainer, feed, store, trainable, batch)
        cleanup.push(sandbox.leave)  # finishes the job if Ctrl-C lands inside the restore below
        cleanup.push(sandbox.leave)
        yield sandbox
