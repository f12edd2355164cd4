"""A healthy run has the same bits as one without the guard."""

import math

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_lrsched import LRGuardCallback, LRRangeTestCallback, LRScheduleCallback, ValueScheduleCallback
from lightning_lrsched.guard import detector
from lightning_lrsched.guard import run as guard_run
from lightning_lrsched.schedules import CosineRestarts, Linear
from tests.guard.runs import TEACHER, Learner, LongGan, Stream, assert_same, at, explode, fp16, guarded, mislabel
from tests.helpers import console, fit, loader, no_warning
from tests.range_test.scenarios import SCENARIOS, trace


@pytest.mark.parametrize("name", [name for name in SCENARIOS if not SCENARIOS[name].test and "workers" not in name])
def test_no_trace_in_any_set_up(name):
    guard = LRGuardCallback()
    (without, steps), (found, guarded_steps) = trace(SCENARIOS[name]), trace(SCENARIOS[name], guard)
    found["callbacks"].pop(guard.state_key)
    assert (found, guarded_steps, guard.rollbacks) == (without, steps, [])


class Unfreezes(Learner):
    def on_fit_start(self):
        self.net[0].requires_grad_(False)

    def on_train_batch_start(self, batch, batch_idx):
        self.net[0].requires_grad_(self.global_step >= 150)


class Negative(Learner):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) - 1


class Overflows(Learner):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (math.inf if batch_idx % 50 == 7 else 1)


class Penalised(Learner):
    weight = 0.0

    def training_step(self, batch, batch_idx):
        return self.loss(batch) + self.weight


class PopsItsBatch(Learner):
    def on_after_batch_transfer(self, batch, _):
        return list(batch)

    def training_step(self, batch, batch_idx):
        y, x = batch.pop(), batch.pop()
        return self.loss((nn.functional.dropout(x, 0.05), y))


HARDER = mislabel(lambda index: 0.9 * (index >= 150))
HEALTHY = {
    "warm restarts": lambda: (Learner(lr=0.3), [LRScheduleCallback(CosineRestarts(3))], None, {}),
    "an unfreezing": lambda: (Unfreezes(lr=0.1), [], None, {}),
    "a negative loss": lambda: (Negative(), [], None, {}),
    "fp16 with skipped updates": lambda: (Overflows(), [], None, fp16()),
    "random labels early on": lambda: (Learner(), [], mislabel(lambda index: index >= 64), {}),
    "a slow curriculum": lambda: (Learner(), [], mislabel(lambda index: min(index / 300, 1)), {}),
    "a curriculum in stages": lambda: (Learner(), [], mislabel(lambda index: index // 100 * 0.3), {}),
    "harder data, a step that changes its batch": lambda: (PopsItsBatch(norm=nn.BatchNorm1d), [], HARDER, {}),
    "harder data, accumulation and a schedule": lambda: (
        Learner(lr=0.05),
        [LRScheduleCallback(total="1e6 samples")],
        HARDER,
        {"accumulate_grad_batches": 2},
    ),
    "a term that grows": lambda: (Penalised(), [ValueScheduleCallback("weight", Linear(0, 5))], None, {}),
    "a range test": lambda: (Learner(), [LRRangeTestCallback(1e-3, 1e6, 30, trials=0)], None, {}),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_no_rollback_and_the_same_bits(name):
    def run(*guard):
        model, callbacks, spoil, options = HEALTHY[name]()
        with no_warning():
            fit(model, [*callbacks, *guard], Stream(400, spoil), **options)
        return model.state_dict(), model.lrs, torch.get_rng_state()

    guard = LRGuardCallback()
    assert_same(run(guard), run())
    assert guard.rollbacks == []


@pytest.mark.parametrize("seed", range(4))
def test_fine_tuning_a_good_model_on_small_batches(seed):
    def easy(batches, size):
        x = torch.randn(batches, size, 8, generator=torch.Generator().manual_seed(seed + size))
        return DataLoader(list(zip(x, (x @ TEACHER).argmax(2), strict=True)), None)

    model = Learner(lr=0.1)
    fit(model, [], easy(200, 256))
    model.rate = 1e-4
    assert guarded(model=model, data=easy(250, 4))[1:] == ([], [])


def test_under_large_updates_it_is_the_old_weights_that_clear_harder_data(monkeypatch):
    def rollbacks():
        return guarded(model=Learner(), data=Stream(300, HARDER))[1]

    monkeypatch.setattr(detector, "LARGE_UPDATE", 0.0)
    assert rollbacks() == []
    monkeypatch.setattr(guard_run, "try_both_weights", lambda *_: None)
    assert rollbacks()


def test_a_gan_is_watched_for_nan_alone():
    def run(*guard):
        torch.manual_seed(0)
        model = LongGan()
        fit(model, guard, loader(200))
        return model.state_dict()

    guard = LRGuardCallback()
    with no_warning(), console() as lines:
        assert_same(run(guard), run())
    assert guard.rollbacks == [] and sum("only NaN and inf count" in line for line in lines) == 1


@pytest.mark.parametrize("how", ["reset_baseline", "detect_jumps", "monitor"])
def test_the_ways_to_keep_it_from_judging_a_rise(how):
    class Logs(Learner):
        def training_step(self, batch, batch_idx):
            self.log("constant", 1.0)
            return self.loss(batch)

    def leap(trainer):
        explode(trainer)
        if how == "reset_baseline":
            guard.reset_baseline()

    guard = LRGuardCallback(detect_jumps=how != "detect_jumps", monitor="constant" if how == "monitor" else None)
    assert guarded(at(95, leap), model=Logs(), guard=guard)[1:] == ([], [])


def test_a_loss_that_leaps_by_itself_is_no_failure():
    leap = at(95, lambda trainer: setattr(trainer.lightning_module, "weight", 1000))
    assert guarded(leap, model=Penalised(), steps=300)[1:] == ([], [])


def test_buffers_that_are_meant_to_be_infinite():
    class Masked(Learner):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 15:
                self.register_buffer("late_mask", torch.tensor([0, -math.inf]))
                self.lowest_seen.fill_(math.inf)

    model = Masked()
    model.register_buffer("lowest_seen", torch.tensor(0.0))
    model.forbidden = nn.Parameter(torch.tensor(-math.inf))
    assert guarded(model=model, steps=60)[1:] == ([], [])


def test_the_host_reads_the_losses_once_a_window():
    reads = []

    class Counts(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            reads.extend([function] * (function.__name__ in ("item", "tolist", "__bool__", "__float__")))
            return function(*args, **(kwargs or {}))

    def count(*guard):
        reads.clear()
        with Counts():
            fit(Learner(torch.optim.SGD), guard, Stream(400))
        return len(reads)

    assert 0 < count(LRGuardCallback()) - count() <= 2 * (400 / 20 + 100 / 20) + 4
