"""After a fit with all four callbacks, torch and Lightning are as they were."""

import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch.optim.lr_scheduler import OneCycleLR

from lightning_lrsched import LRGuardCallback, LRRangeTestCallback, LRScheduleCallback, ValueScheduleCallback
from lightning_lrsched._patches import Patches
from lightning_lrsched._torch_internals import allow_nan_in_bce
from tests.helpers import QUIET, Model, fit, loader
from tests.measured import At
from tests.package import PACKAGES, CSVLogger, pl


class Scheduled(Model):
    def __init__(self, lr=0.1):
        super().__init__(ratios=(1, 1))
        self.save_hyperparameters()

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": OneCycleLR(optimizer, self.hparams.lr, 10), "interval": "step"}]


def functions_of_the_libraries():
    modules = [each for name, each in list(sys.modules.items()) if name.startswith(("torch", *PACKAGES))]
    tables = [torch._C._nn, *modules]
    tables += [kind for module in modules for kind in list(vars(module).values()) if issubclass(type(kind), type)]
    return {(id(table), name): each for table in tables for name, each in list(vars(table).items()) if callable(each)}


def functions_of_the_instances(trainer):
    loops = trainer.fit_loop, trainer.fit_loop.epoch_loop
    holders = trainer, *loops, trainer.strategy, *trainer.loggers, *trainer.callbacks[1:]
    return [name for holder in holders for name in vars(holder) if callable(getattr(type(holder), name, None))]


def train(other=None, name="run"):
    callbacks = [
        other or pl.Callback(),
        LRRangeTestCallback(num_steps=3, method=lambda *_: 0.05, apply=True),
        *(LRScheduleCallback(groups=[index], replace_scheduler=True, cool_down_before_stop=2) for index in (0, 1)),
        ValueScheduleCallback("optimizer.weight_decay", 0.01),
        LRGuardCallback(),
    ]
    options = QUIET | {"logger": CSVLogger(name), "enable_checkpointing": False, "accelerator": "cpu"}
    trainer = pl.Trainer(callbacks=callbacks, max_epochs=1, **options)
    with pytest.raises(KeyError) if isinstance(other, Raises) else nullcontext():
        trainer.fit(Scheduled(), loader())
    assert trainer.callbacks == callbacks
    return [trainer]


class Raises(At):
    def __init__(self, updates, hook, raises_again=False):
        super().__init__(updates, self.fail, hook)
        if raises_again:
            self.on_exception = self.fail

    def fail(self, *_):
        raise KeyError


def overlapping():
    """The fit that starts first also ends first."""
    has_begun, both_run, has_ended = threading.Event(), threading.Barrier(2), threading.Event()

    def first():
        trainers = train(At(2, lambda _: (has_begun.set(), both_run.wait(60))), "first")
        has_ended.set()
        return trainers

    def second():
        has_begun.wait(60)
        return train(At(2, lambda _: (both_run.wait(60), has_ended.wait(60))), "second")

    with ThreadPoolExecutor(2) as pool:
        return [trainer for job in [pool.submit(first), pool.submit(second)] for trainer in job.result()]


ENDINGS = {
    "ends well": train,
    "raises before training": lambda: train(Raises(0, "on_fit_start")),
    "raises": lambda: train(Raises(3, "on_train_batch_end")),
    "raises, and so does on_exception": lambda: train(Raises(3, "on_train_batch_end", raises_again=True)),
    "raises twice in the first update": lambda: train(Raises(0, "on_after_backward", raises_again=True)),
    "overlaps another in a thread": overlapping,
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_nothing_is_left_patched(ending):
    fit(Scheduled(), [])  # torch wraps an optimizer class's `step` when its first instance is built
    before, filters = functions_of_the_libraries(), [each for each in warnings.filters if each[2] is Warning]
    trainers = ENDINGS[ending]()
    after = functions_of_the_libraries()
    assert [key for key in before.keys() & after.keys() if after[key] is not before[key]] == []
    assert [each for each in warnings.filters if each[2] is Warning] == filters
    for trainer in trainers:
        assert functions_of_the_instances(trainer) == []
        assert [type(config.scheduler) for config in trainer.lr_scheduler_configs] == [OneCycleLR]


def test_on_a_cpu_nothing_is_patched_for_the_process_during_a_fit_either():
    fit(Scheduled(), [])
    before, during = functions_of_the_libraries(), {}
    train(At(3, lambda _: during.update(functions_of_the_libraries())))
    assert during and [key for key in before.keys() & during.keys() if during[key] is not before[key]] == []


def test_bce_is_put_back_by_the_last_of_two_overlapping_fits_on_cuda():
    kernel, first, second = torch._C._nn.binary_cross_entropy, Patches(), Patches()
    with second:
        with first:
            for patches in (first, second):
                allow_nan_in_bce(patches, torch.device("cuda"))
        assert torch.nn.functional.binary_cross_entropy(torch.tensor([torch.nan]), torch.ones(1)).isnan()
    assert torch._C._nn.binary_cross_entropy is kernel


def test_a_users_code_may_call_the_hooks_of_every_callback():
    class Relays(Model):
        def on_before_zero_grad(self, optimizer):
            for callback in self.trainer.callbacks:
                callback.on_after_backward(self.trainer, self)
                callback.on_before_zero_grad(self.trainer, self, optimizer)

    test = LRRangeTestCallback(num_steps=3, method=lambda *_: 0.05)
    ours = [test, LRScheduleCallback("constant"), ValueScheduleCallback("optimizer.momentum", 0.5), LRGuardCallback()]
    fit(model := Relays(), ours)
    assert model.lrs == [1] * 10
