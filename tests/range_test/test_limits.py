"""After a range test everything is restored, or the user is told what was not."""

import gc
import io
import itertools
import multiprocessing
import os
import queue
import random
import sys
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as sched
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, TensorDataset

from lightning_lrsched import LRRangeTestCallback, find_lr
from lightning_lrsched._snapshot.snapshot import Snapshot
from lightning_lrsched._snapshot.storage import FolderStore, MemoryStore
from tests.helpers import Model, X, Y, fit, loader, no_warning, one_warning, python, rates
from tests.package import Callback, ModelCheckpoint
from tests.range_test.scenarios import SHORT, Net, Scenario, differences, digest
from tests.range_test.test_apply import FOUND, finder
from tests.range_test.test_sweep import Scripted, sweep

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which memory is a file's")


@pytest.mark.slow
def test_a_read_only_memory_map_is_never_written():
    """In a process of its own, since the failure is a segmentation fault."""
    script = """
import numpy as np, torch
from torch.utils.data import DataLoader, TensorDataset
from lightning_lrsched import LRRangeTestCallback, find_lr
from tests.helpers import Model, Y, fit

for rows, folder in [(512, None), (512, "scratch"), (100_000, None)]:
    np.save(f"{rows}{folder}.npy", np.random.rand(rows, 8).astype("float32"))
    mapped = lambda: torch.from_numpy(np.load(f"{rows}{folder}.npy", mmap_mode="r"))
    model, data = Model(), DataLoader(TensorDataset(mapped()[:512], Y), 8)
    model.table = torch.nn.Embedding.from_pretrained(mapped())
    fit(model, LRRangeTestCallback(num_steps=5, checkpoint_dir=folder), data, max_steps=2)
    find_lr(model, data, num_steps=5, trials=0, device="cpu", trainer_kwargs={"precision": "64-true"})
print("survived")
"""
    assert "survived" in python("-c", script)


@on_linux
@pytest.mark.parametrize("wrap", [torch.from_numpy, np.asarray, lambda mapped: mapped])
@pytest.mark.parametrize("rows", [100, 1_000_000])
def test_a_writable_memory_map_is_not_rewritten_and_a_large_one_not_copied(wrap, rows):
    copied = []

    class Counts(MemoryStore):
        def save(self, tensor):
            copied.append(tensor.nbytes)
            return super().save(tensor)

    np.save("table.npy", np.ones((rows, 8), "float32"))
    os.utime("table.npy", (0, 0))
    mapped, model = np.load("table.npy", mmap_mode="r+"), Model()
    model.table = wrap(mapped)
    with no_warning():
        fit(model, finder())
    tracemalloc.start()
    Snapshot([model], store=Counts()).restore()
    copied.append(tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()
    mapped.flush()
    assert sum(copied) < 2**20 and Path("table.npy").stat().st_mtime == 0


@pytest.mark.parametrize("store", [MemoryStore, lambda: FolderStore("scratch")])
def test_a_write_that_no_version_counter_sees_is_undone_to_the_bit(store):
    shared = np.array([0.0, np.nan, 1.0] * 400_000)
    tensors = [torch.from_numpy(shared), torch.zeros(3)]
    before = [tensor.clone() for tensor in tensors]
    snapshot = Snapshot([tensors], store=store())
    shared[-3] = -0.0
    tensors[1].data.add_(1)
    snapshot.restore()
    assert [tensor.numpy().tobytes() for tensor in tensors] == [tensor.numpy().tobytes() for tensor in before]


class Talks(sched.ExponentialLR):
    def __init__(self, optimizer, file):
        self.file = file
        super().__init__(optimizer, 0.5)


class TalksToo:
    """It is no `LRScheduler`, so the checkpoint leaves it alone."""

    def __init__(self, optimizer, file):
        self.optimizer, self.file = optimizer, file

    def step(self):
        self.optimizer.param_groups[0]["lr"] /= 2

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize("kind", [Talks, TalksToo])
@pytest.mark.parametrize("apply", [False, True])
@pytest.mark.parametrize("is_console", [False, True])
def test_a_scheduler_that_holds_a_file_moves_after_the_test(kind, apply, is_console):
    class Scheduled(Model):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [{"scheduler": kind(optimizer, sys.stderr if is_console else file), "interval": "step"}]

        def lr_scheduler_step(self, scheduler, metric):
            scheduler.step()

    with open("log", "w") as file, no_warning():
        used = rates(finder(apply=apply), loader(3), Scheduled())
    assert used == pytest.approx([(FOUND if apply else 1) / 2**t for t in range(3)])


class ManyRecords(Net):
    def __init__(self):
        super().__init__()
        self.tables = [[{"id": index} for index in range(9000)] for _ in range(25)]

    def step(self, batch, batch_idx):
        self.tables[-1][-1]["id"] += 1
        return self.loss(batch)

    def extra(self):
        return self.tables[-1][-1]


@pytest.mark.parametrize("limit", [None, 1000])
@pytest.mark.slow
def test_many_records_do_not_crowd_out_the_loaders_generator(limit, monkeypatch):
    no_doubt = {"max_lr": 1e4, "trials": 0}  # the two trials that fit so short a run would warn
    scenario = Scenario(ManyRecords, lambda: loader(8, shuffle=True, generator=torch.Generator()), test=no_doubt)
    if limit:
        monkeypatch.setattr("lightning_lrsched._snapshot.walk.MAX_OBJECTS", limit)
    with one_warning("could not restore a nested dict") if limit else no_warning():
        assert differences(scenario)[0] == (["attributes"] if limit else [])


class Counts:
    def __init__(self, file):
        self.file, self.count = file, 0


class Draws:
    def __init__(self, file):
        self.file, self.generator = file, torch.Generator()


def mapped_tensor(_):
    if sys.platform != "linux":
        pytest.skip("elsewhere it is copied and restored")
    np.save("table.npy", np.ones(2**20, "float32"))
    return torch.from_numpy(np.load("table.npy", mmap_mode="r+"))


def add_one(holder, key):
    holder[key] += 1


OUT_OF_REACH = {
    "generator": (lambda _: (index for index in range(999)), next),
    "cycle": (lambda _: itertools.cycle(loader()), next),
    "count": (lambda _: itertools.count(), next),
    "_SingleProcessDataLoaderIter": (lambda _: iter(loader(99)), next),
    "list_iterator": (lambda _: iter([0] * 99), next),
    "list of 20,000 items": (lambda _: [{"seen": 0} for _ in range(20_000)], lambda rows: add_one(rows[777], "seen")),
    "Counts": (Counts, lambda holder: add_one(vars(holder), "count")),
    "StringIO": (lambda _: io.StringIO("row\n" * 99), next),
    "Queue": (lambda _: queue.Queue(), lambda waiting: waiting.put(1)),
    "Synchronized": (lambda _: multiprocessing.Value("i"), lambda shared: setattr(shared, "value", shared.value + 1)),
    "Draws": (Draws, lambda holder: torch.rand(1, generator=holder.generator)),
    "Tensor": (mapped_tensor, lambda tensor: tensor.data.add_(1)),
    "TextIOWrapper": (lambda file: file, lambda file: file.write("row\n")),
}


@pytest.mark.parametrize("name", OUT_OF_REACH)
@pytest.mark.parametrize("is_used", [True, False])
def test_what_cannot_be_restored_is_named_if_the_test_has_changed_it(name, is_used):
    make, use = OUT_OF_REACH[name]

    class Uses(Model):
        def training_step(self, batch, batch_idx):
            if is_used:
                use(self.thing)
            return self.loss(batch)

    model = Uses()
    with (
        open("log", "w") as file,
        one_warning(rf"could not restore `Uses\.thing` \({name}\)") if is_used else no_warning(),
    ):
        model.thing = make(file)
        fit(model, finder())


@pytest.mark.parametrize("order", [lambda: np.arange(200_000), lambda: list(range(200_000))])
def test_a_datasets_large_order_that_is_shuffled_in_place_is_named(order):
    class Shuffles(IterableDataset):
        def __iter__(self):
            random.shuffle(self.order)
            return ((X[index % 512], Y[index % 512]) for index in self.order[:32])

    dataset = Shuffles()
    dataset.order = order()
    with one_warning(r"`Shuffles\.order`"):
        fit(Model(), finder(), DataLoader(dataset, 8))


class Shard(Dataset):
    rows = None

    def __init__(self, generator=None, table=None):
        self.generator, self.table = generator, table

    def __len__(self):
        return 1

    def __getitem__(self, index):
        self.rows = self.rows or [X[0]]
        return self.rows[0] + (0 if self.generator is None else torch.rand(8, generator=self.generator)), Y[0]


def test_of_many_shards_a_generator_is_named_and_a_file_that_opens_late_is_not():
    with one_warning(r"`ConcatDataset\.datasets`"):
        fit(Model(), finder(), DataLoader(ConcatDataset(Shard(torch.Generator()) for _ in range(300)), 100))
    with no_warning():
        fit(Model(), finder(), DataLoader(ConcatDataset(Shard() for _ in range(300)), 100))


@pytest.mark.parametrize("kind", [np.dtype([("a", "i1"), ("b", "f8")], align=True), "U9", object, "T"])
def test_a_large_table_of_records_or_text_that_is_only_read(kind):
    if kind == "T" and np.__version__ < "2":
        pytest.skip("no StringDType")
    table = np.zeros(200_000, kind) if isinstance(kind, np.dtype) else np.array(["a long path " * 3] * 200_000, kind)
    with no_warning():
        fit(Model(), finder(), DataLoader(Shard(table=table)))


def test_generators_that_are_spawned_in_the_step_are_the_same():
    class Spawns(Net):
        def __init__(self):
            super().__init__()
            self.seeds = np.random.SeedSequence(0)

        def step(self, batch, batch_idx):
            return self.loss(batch) * np.random.default_rng(self.seeds.spawn(1)[0]).random()

    assert differences(Scenario(Spawns))[0] == []


def test_a_one_shot_stream_that_draws_from_the_global_generator_is_told():
    with one_warning("global random generator"):
        fit(Model(), finder(), ((torch.randn(8, 8), Y[:8]) for _ in range(9)))
    own = torch.Generator()
    with no_warning():
        fit(Net(), finder(), ((torch.randn(8, 8, generator=own), Y[:8]) for _ in range(9)))


def test_a_checkpoint_that_would_skip_borrowed_batches_is_told():
    class Stream:
        def __init__(self):
            self.batches = iter(list(loader(9)))

        def __iter__(self):
            yield from self.batches

        def state_dict(self):
            return {"left": self.batches.__length_hint__()}

        def load_state_dict(self, state):
            pass

    for every, check in [(2, one_warning("skips 2 batches")), (8, no_warning())]:
        with check:
            fit(Model(), [finder(), ModelCheckpoint("ckpt", every_n_train_steps=every)], Stream())


def test_a_stream_that_fills_one_buffer_again_and_again():
    class Refills:
        def __init__(self):
            self.buffer, self.rows = torch.zeros(8, 8), iter(X.split(8))

        def __len__(self):
            return 16

        def __iter__(self):
            for rows in self.rows:
                yield self.buffer.copy_(rows), Y[:8]

    assert differences(Scenario(data=Refills))[0] == []


def test_a_validation_step_that_returns_the_same_buffer_each_time():
    class Reuses(Scripted):
        def validation_step(self, batch, batch_idx):
            return vars(self).setdefault("buffer", torch.zeros(())).fill_(batch_idx)

    assert sweep(Reuses(), num_steps=5, loss_source="validation", val_batches=3, val=loader(3)).losses == [1] * 5


@pytest.mark.parametrize("precision", ["bf16-true", "64-true"])
@pytest.mark.parametrize("make", [lambda: nn.Linear(8, 2), Model])
def test_find_lr_casts_a_model_with_gradients_back(precision, make):
    model = make()
    for parameter in model.parameters():
        parameter.grad = torch.rand_like(parameter)

    def state():
        return [digest([p, p.grad, p.dtype, p.grad.dtype, id(p.grad)]) for p in model.parameters()]

    before = state()
    find_lr(model, TensorDataset(X, Y), num_steps=5, trials=0, device="cpu", trainer_kwargs={"precision": precision})
    assert state() == before


GRADIENTS = []


@pytest.mark.parametrize("folder", [None, "scratch"])
def test_a_later_test_keeps_no_second_set_of_gradients_on_the_device(folder):
    class Notes(Model):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                GRADIENTS[:] = [weakref.ref(self.net[0].weight.grad.untyped_storage()), self.net[0].weight.grad.clone()]

        def on_before_optimizer_step(self, optimizer):
            if self.current_epoch == 1:
                gc.collect(0)
                assert GRADIENTS[0]() is None

    class Compares(Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if (trainer.current_epoch, batch_idx) == (1, 0):
                assert torch.equal(module.net[0].weight.grad, GRADIENTS[1])

    test = LRRangeTestCallback(**SHORT, at_epochs=1, checkpoint_dir=folder)
    fit(Notes(), [test, Compares()], max_epochs=2)
    assert test.result.epoch == 1


def test_apply_leaves_counts_and_factors_alone():
    class Stairs(sched.LRScheduler):
        def __init__(self, optimizer):
            self.steps_per_lr, self.num_lrs, self.scale_lr, self.hold_lr = 2, 3, 0.5, 2
            super().__init__(optimizer)

        def get_lr(self):
            stair = min(self.last_epoch * 2 // (self.steps_per_lr * self.hold_lr), self.num_lrs - 1)
            return [base * self.scale_lr**stair for base in self.base_lrs]

    class Scheduled(Model):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [{"scheduler": Stairs(optimizer), "interval": "step"}]

    with no_warning():
        assert rates(finder(), loader(8), Scheduled()) == pytest.approx([FOUND / 2 ** min(t // 2, 2) for t in range(8)])


def test_apply_tells_of_a_floor_that_it_cannot_rescale():
    class Floored(Model):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = sched.ExponentialLR(optimizer, 0.5)
            scheduler.get_lr = lambda: [max(optimizer.param_groups[0]["lr"] / 2, 0.1)]
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    with one_warning("will change its shape"):
        fit(Floored(), finder())


def test_apply_tells_of_a_module_that_writes_a_rate_of_its_own():
    class Writes(Model):
        def on_train_batch_start(self, *_):
            self.trainer.optimizers[0].param_groups[0]["lr"] = self.rate

    with one_warning(rf"group 0 to 1, where `apply=True` had {FOUND}"):
        fit(Writes(), finder())


@pytest.mark.parametrize("source", ["rate", "lr"])
def test_a_module_with_an_lr_that_warms_up_by_hand_is_told_only_if_it_uses_another_value(source):
    class WarmsUp(Model):
        def on_train_batch_start(self, batch, batch_idx):
            self.trainer.optimizers[0].param_groups[0]["lr"] = getattr(self, source) * min((batch_idx + 1) / 4, 1)

    model = WarmsUp()
    model.lr = 1.0
    with one_warning("set the rate back to 1") if source == "rate" else no_warning():
        fit(model, finder())


@pytest.mark.parametrize("make", [lambda o: sched.LambdaLR(o, lambda t: 0.5**t), lambda o: sched.StepLR(o, 1, 0.5)])
def test_apply_rescales_a_scheduler_that_the_module_holds_and_steps_itself(make):
    class Steps(Model):
        def configure_optimizers(self):
            self.scheduler = make(super().configure_optimizers())
            return self.scheduler.optimizer

        def on_train_batch_end(self, *_):
            self.scheduler.step()

    with no_warning():
        assert rates(finder(), loader(3), Steps()) == pytest.approx([FOUND, FOUND / 2, FOUND / 4])


def test_apply_leaves_a_placeholder_for_a_rate_alone():
    model = Model()
    model.learning_rate = -1
    fit(model, finder(), loader(1))
    assert model.learning_rate == -1
