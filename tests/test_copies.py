"""Libraries keep, copy and pickle their callbacks."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from torch.optim.lr_scheduler import StepLR

from lightning_lrsched import LRRangeTestCallback, LRScheduleCallback, Plateau
from tests.helpers import Model, cosine, fit, loader, no_warning, rates
from tests.lr_schedule.test_plateau import Stuck
from tests.measured import At
from tests.package import Callback
from tests.stored_objects import all_callbacks, train

COPIES = [copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))]
SCHEDULES = {
    "curve": {"warmup": 2, "momentum": (0.95, 0.85), "plateau": Plateau("val_loss")},
    "wrapped": {"lr_scheduler": StepLR, "lr_scheduler_kwargs": {"step_size": 2}},
}


def quarter(lrs, losses):
    return 0.25


def a_test():
    return LRRangeTestCallback(num_steps=3, method=quarter, apply=True)


class Large(Stuck):
    def __init__(self):
        super().__init__()
        self.net[0].ballast = torch.nn.Parameter(torch.zeros(100_000))
        self.unpicklable = lambda: None


class RecordsNames(pickle.Unpickler):
    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.ours = set()

    def find_class(self, module, name):
        if module.startswith("lightning_lrsched"):
            self.ours.add(name)
        return super().find_class(module, name)


def test_a_pickle_names_only_public_classes():
    callbacks, pickles = all_callbacks(), []
    pickles.append(pickle.dumps(callbacks))
    train(callbacks, At(50, lambda _: pickles.append(pickle.dumps(callbacks))))
    pickles.append(pickle.dumps(callbacks))
    for unpickler in map(RecordsNames, pickles):
        unpickler.load()
        assert unpickler.ours == {type(each).__name__ for each in callbacks.values()} | {"Linear", "Plateau"}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_callback_pickles_small_during_and_after_a_fit(name):
    callbacks, sizes = [a_test(), LRScheduleCallback(**SCHEDULES[name])], []

    def measure(*_):
        sizes.extend(len(pickle.dumps(callback)) for callback in callbacks)

    model = Large()
    model.on_train_batch_end = measure  # which also runs inside the range test
    fit(model, callbacks, loader(3), loader(1))
    measure()
    assert len(sizes) == 2 * (3 + 3 + 1) and max(sizes) < 5_000


@pytest.mark.parametrize("fails", [False, True])
def test_a_used_callback_keeps_no_trainer_module_or_optimizer_alive(fails):
    class Fails(Callback):
        def on_train_epoch_end(self, trainer, module):
            alive.extend(map(weakref.ref, (trainer, module, *trainer.optimizers)))
            assert not fails

    alive, test, schedule = [], a_test(), LRScheduleCallback("linear")
    try:
        fit(Model(), [test, schedule, Fails()], loader(4), max_epochs=1)
    except AssertionError:
        assert fails
    gc.collect()
    assert [each() for each in alive] == [None] * 3
    assert (schedule.last_lr, test.result.suggestion, schedule.state_dict()["updates"]) == ([0], 0.25, 4)


@pytest.mark.parametrize("duplicate", COPIES)
@pytest.mark.parametrize("moment", ["in the test", "in the run", "after it"])
def test_a_copy_of_a_used_callback_starts_a_new_run_afresh(duplicate, moment):
    callbacks, copies, model = [a_test(), LRScheduleCallback()], [], Model()

    def take(*_):
        if (callbacks[0].result is None) == (moment == "in the test"):
            copies.append(duplicate(callbacks))

    model.on_train_batch_end = take
    fit(model, callbacks, loader(3))
    if moment == "after it":
        test, schedule = (copies := [duplicate(callbacks)])[0]
        assert (test.results, schedule.last_lr) == (callbacks[0].results, [0])
    with no_warning():
        assert rates(copies[-1], loader(6)) == pytest.approx([0.25 * cosine(t, 6) for t in range(6)])


class Copyable(Model):
    def watched(self, optimizer):
        return optimizer

    def on_train_batch_start(self, *_):
        self.used.append([{"lr": self.optimizers().param_groups[0]["lr"]}])


def test_a_copy_of_the_whole_trainer_goes_on_with_its_plateau_drops():
    class Validates(Copyable):
        validation_step = Stuck.validation_step

    schedule = LRScheduleCallback("constant", plateau=Plateau("val_loss", patience=0, factor=0.5))
    trainer = copy.deepcopy(fit(Validates(), schedule, loader(1), loader(1), max_epochs=3))
    trainer.fit_loop.max_epochs = 4
    trainer.fit(model := Validates(), loader(1), loader(1))
    assert model.lrs == [0.25]


def test_a_tick_between_two_fits_counts():
    schedule, model = LRScheduleCallback("linear", interval="manual", total=4), Model()
    trainer = fit(model, schedule, loader(1), max_epochs=1)
    schedule.step()
    assert schedule.last_lr == [0.75]
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, loader(1))
    assert model.lrs == [1, 0.75]


@pytest.mark.parametrize("interval", ["manual", "step"])
def test_a_step_with_no_trainer_names_make_scheduler(interval):
    unused, used = (LRScheduleCallback("constant", interval=interval) for _ in range(2))
    trainer = fit(Model(), used, loader(1))
    for callback in (unused, copy.deepcopy(used)):
        with pytest.raises(RuntimeError, match="make_scheduler"):
            callback.step()
    assert trainer.global_step == 1


def test_an_instance_in_with_callbacks_does_not_bring_the_module_along():
    test = LRRangeTestCallback(num_steps=3, method=quarter, with_callbacks=[other := Callback()])
    fit(Large(), [test, other], loader(1))
    assert len(pickle.dumps(test)) < 5_000


def test_a_subclass_keeps_its_own_attributes():
    class Mine(LRScheduleCallback):
        def __init__(self):
            super().__init__()
            self.on_drop = None

    assert copy.deepcopy(Mine()).on_drop is None


def test_a_change_to_a_wrapped_scheduler_between_two_fits_counts():
    schedule = LRScheduleCallback(lr_scheduler=lambda optimizer: StepLR(optimizer, 1, 0.5))
    trainer = fit(model := Model(), schedule, loader(2))
    schedule.schedulers[0].gamma, trainer.fit_loop.max_epochs = 0.9, 2
    trainer.fit(model, loader(2))
    assert model.lrs == pytest.approx([1, 0.5, 0.25, 0.225])


def test_a_wrapped_scheduler_need_not_have_a_state():
    class Stateless(StepLR):
        def state_dict(self):
            raise NotImplementedError

    assert rates(LRScheduleCallback(lr_scheduler=lambda optimizer: Stateless(optimizer, 1, 0.5)), loader(2)) == [1, 0.5]
