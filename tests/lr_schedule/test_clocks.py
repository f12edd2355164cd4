import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR
from transformers import get_cosine_schedule_with_warmup

from lightning_lrsched import LRScheduleCallback
from tests.helpers import QUIET, Model, Unsized, cosine, fit, loader, on_ranks, our_warnings, rates
from tests.package import GradientAccumulationScheduler, MixedPrecision, Trainer
from tests.schedules.test_curves import theirs


class Ticks:
    """A scheduler with nothing but `step`."""

    def __init__(self, optimizer):
        self.count = 0

    def step(self):
        self.count += 1


def ticks(model=None, data=None, interval="step", frequency=1, **options):
    callback = LRScheduleCallback(lr_scheduler=Ticks, interval=interval, frequency=frequency)
    fit(model or Model(), callback, data, **options)
    return callback.schedulers[0].count


def falling(total, positions):
    return pytest.approx([1 - min(position / total, 1) for position in positions])


@pytest.mark.parametrize(("interval", "expected"), [("step", 6), ("batch", 20), ("epoch", 2), ("manual", 0)])
def test_the_four_clocks(interval, expected):
    assert ticks(interval=interval, max_epochs=2, accumulate_grad_batches=4) == expected


@pytest.mark.parametrize(
    ("interval", "total", "positions"),
    [("step", 6, range(6)), ("batch", 20, [0, 4, 8, 10, 14, 18]), ("epoch", 2, [0, 0, 0, 1, 1, 1])],
)
def test_no_rate_changes_inside_a_window(interval, total, positions):
    used = rates(LRScheduleCallback("linear", interval=interval), max_epochs=2, accumulate_grad_batches=4)
    assert used == falling(total, positions)


def test_warmup_and_cosine_equal_transformers_with_a_short_last_window():
    used = rates(LRScheduleCallback(warmup="20%"), max_epochs=5, accumulate_grad_batches=4)
    assert used == pytest.approx(theirs(lambda o: get_cosine_schedule_with_warmup(o, 3, 15), 15), abs=1e-12)


def test_frequency_makes_a_staircase_across_epochs():
    used = rates(LRScheduleCallback("linear", frequency=3), loader(4), max_epochs=2)
    assert used == falling(8, [0, 0, 0, 3, 3, 3, 6, 6])
    assert ticks(data=loader(4), frequency=3, max_epochs=2) == 2


@pytest.mark.parametrize(("limit", "total"), [({}, 9), ({"limit_train_batches": 5}, 6), ({"max_steps": 4}, 4)])
def test_the_total_is_the_run(limit, total):
    used = rates(LRScheduleCallback("linear"), max_epochs=3, accumulate_grad_batches=4, **limit)
    assert used == falling(total, range(total))


def test_changing_accumulation():
    used = rates([LRScheduleCallback("linear"), GradientAccumulationScheduler({1: 4, 2: 5})], max_epochs=3)
    assert used == falling(15, range(15))


def test_a_loader_without_a_length():
    assert rates(LRScheduleCallback("linear"), Unsized(8), max_steps=35) == falling(35, range(35))
    assert rates(LRScheduleCallback("linear", interval="epoch"), Unsized(2), max_epochs=2) == [1, 1, 0.5, 0.5]
    assert rates(LRScheduleCallback("constant", warmup=2), Unsized(4)) == [0, 0.5, 1, 1]
    with pytest.raises(ValueError, match=r"no length.*`total=`"):
        rates(LRScheduleCallback(), Unsized(8))


def test_past_its_end_a_curve_holds():
    assert rates(LRScheduleCallback("linear", end=0.5, total=10), loader(15))[9:] == [0.55, *[0.5] * 5]


def test_three_spellings_of_one_warmup():
    curves = [rates(LRScheduleCallback(warmup=w), loader(20, 1), max_epochs=10) for w in ("10%", 20, "1 epoch")]
    assert curves[0] == curves[1] == curves[2]
    assert curves[0][19:22] == pytest.approx([0.95, 1, cosine(1, 180)])


@pytest.mark.parametrize("warmup", [0, 1, 3, 10])
def test_the_handover_skips_and_repeats_nothing(warmup):
    expected = [t / warmup if t < warmup else cosine(t - warmup, 10 - warmup) for t in range(10)]
    assert rates(LRScheduleCallback(warmup=warmup)) == pytest.approx(expected)


def test_warmup_options():
    used = rates(LRScheduleCallback("constant", warmup=3, warmup_start=0.2, warmup_shape="cosine"), loader(4))
    assert used == pytest.approx([0.2, 0.4, 0.8, 1])


@pytest.mark.parametrize(
    ("warmup", "expected"),
    [
        (1, [0, 0.25, 0.5, 0.75, *[1] * 4, *[0.5] * 4]),
        ("2 steps", [0, 0.5, *[1] * 6, *[0.5] * 4]),
        ("10%", [0, 0.5, *[1] * 6, *[0.5] * 4]),
    ],
)
def test_by_epoch_the_warmup_still_rises_on_every_update(warmup, expected):
    assert rates(LRScheduleCallback("linear", interval="epoch", warmup=warmup), loader(4), max_epochs=3) == expected


def test_an_epoch_that_max_steps_cuts_short_is_no_tick():
    assert ticks(interval="epoch", max_steps=15) == 1


def test_the_manual_clock():
    callback = LRScheduleCallback("linear", interval="manual", total=4)

    class Stepper(Model):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx % 2:
                callback.step()

    assert rates(callback, loader(6), Stepper()) == [1, 1, 0.75, 0.75, 0.5, 0.5]
    assert callback.last_lr == [0.25]
    with pytest.raises(RuntimeError, match="interval='manual'"):
        LRScheduleCallback().step()


def test_a_step_that_returns_none_is_no_tick():
    class Skips(Model):
        def training_step(self, batch, batch_idx):
            return None if batch_idx in (0, 5) else self.loss(batch)

    assert ticks(Skips()) == 8


def test_one_lbfgs_step_is_one_tick():
    assert ticks(Model(torch.optim.LBFGS, 0.1, max_iter=3)) == 10


def test_an_optimizer_that_calls_its_parents_step_ticks_once():
    class Child(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    torch.optim.SGD([torch.zeros(1)])  # makes torch hook the parent's step too
    assert ticks(Model(Child)) == 10


def test_a_wrapper_that_runs_no_hooks_still_ticks():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            self.inner, self.param_groups, self.state, self.defaults = inner, inner.param_groups, inner.state, {}

        def step(self, closure=None):
            return self.inner.step(closure)

        def zero_grad(self):
            self.inner.zero_grad()

    class Wrapped(Model):
        def configure_optimizers(self):
            return Wrapper(super().configure_optimizers())

    assert rates(LRScheduleCallback("linear"), model=Wrapped()) == falling(10, range(10))


class Overflows(Model):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (float("inf") if batch_idx in (0, 3) else 1)


@pytest.mark.filterwarnings("error:.*optimizer.step")
@pytest.mark.parametrize("fused", [False, True])
def test_updates_that_a_scaler_skips_are_no_ticks(fused):
    callback = LRScheduleCallback(lr_scheduler=lambda optimizer: LambdaLR(optimizer, lambda t: 1 / (1 + t)))
    scaler = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4))
    used = rates(callback, model=Overflows(torch.optim.Adam, 0.01, fused=fused), plugins=[scaler])
    assert callback.schedulers[0].last_epoch == 8
    assert used == pytest.approx([0.01 / (1 + t) for t in range(8)])


class ByHand(Model):
    """The first optimizer steps on every batch, the second on every third."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.second = []

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        first, second = self.optimizers()
        first.step()
        if batch_idx % 3 == 0:
            self.second.append(second.param_groups[0]["lr"])
            second.step()

    def configure_optimizers(self):
        return self.watched(torch.optim.SGD(self.net[0].parameters(), 1)), torch.optim.SGD(self.net[2].parameters(), 1)


def test_by_hand_each_optimizer_has_its_own_clock():
    callbacks = [LRScheduleCallback(lr_scheduler=Ticks, optimizer_idx=index) for index in (0, 1)]
    fit(ByHand(), callbacks, loader(12))
    assert [callback.schedulers[0].count for callback in callbacks] == [12, 4]


@pytest.mark.parametrize(
    "limit", [{}, {"max_steps": 16}, {"max_steps": 16, "max_epochs": 5}, {"max_steps": 99, "max_epochs": 1}]
)
def test_by_hand_curves_finish_with_the_run(limit):
    model, callbacks = ByHand(), [LRScheduleCallback(optimizer_idx=index) for index in (0, 1)]
    fit(model, callbacks, loader(12), **limit)
    assert model.second == pytest.approx([cosine(batch, 12) for batch in (0, 3, 6, 9)])
    assert [callback.last_lr for callback in callbacks] == [[0], [0]]


def test_by_hand_a_total_and_a_warmup_in_steps_count_own_updates():
    model = ByHand()
    fit(model, LRScheduleCallback("linear", total=4, optimizer_idx=1), loader(12))
    assert model.second == [1, 0.75, 0.5, 0.25]
    model = ByHand()
    fit(model, LRScheduleCallback("linear", warmup=2, optimizer_idx=1), loader(12))
    assert model.second == [0, 0.5, 0.75, 0.375]


def _rates_on_two_ranks():
    return rates(LRScheduleCallback("linear"), loader(8), strategy="ddp", devices=2, max_epochs=2)


def test_processes_do_not_multiply_the_ticks():
    assert on_ranks(2, _rates_on_two_ranks) == [falling(8, range(8))] * 2


class StopsAtOnce(Model):
    def on_train_batch_end(self, *_):
        self.trainer.should_stop = True


@pytest.mark.parametrize(("max_epochs", "count"), [(None, 1), (1000, 0)])
def test_the_stand_in_of_1000_epochs_gets_a_warning(max_epochs, count):
    with our_warnings() as caught:
        fit(StopsAtOnce(), LRScheduleCallback(), max_epochs=max_epochs)
    assert sum("stand-in" in text for text in caught) == count


def test_a_loader_reloaded_at_another_length_gets_one_warning():
    class Grows(Model):
        def train_dataloader(self):
            return loader(2 + self.current_epoch)

    trainer = Trainer(**QUIET, max_epochs=3, reload_dataloaders_every_n_epochs=1, callbacks=[LRScheduleCallback()])
    with our_warnings() as caught:
        trainer.fit(Grows())
    assert len(caught) == 1 and "an epoch had 2 updates and now has 3" in caught[0]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"schedule": "linear", "total": "2 epochs"}, [1 - t / 8 for t in range(8)]),
        ({"schedule": "constant", "warmup": "1 epoch"}, [0, 0.25, 0.5, 0.75, 1, 1, 1, 1]),
    ],
)
def test_by_hand_epochs_keep_their_length_when_max_steps_ends_the_run(arguments, expected):
    assert rates(LRScheduleCallback(**arguments), loader(4), ByHand(), max_steps=12, max_epochs=30) == expected


def test_by_hand_a_warmup_longer_than_the_run_is_an_error():
    with pytest.raises(ValueError, match="longer than"):
        fit(ByHand(), LRScheduleCallback(warmup=100))
