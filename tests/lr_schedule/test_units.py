"""Curves in samples, tokens and time."""

import json
import math
import os
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from itertools import accumulate
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader

from lightning_lrsched import LRRangeTestCallback, LRScheduleCallback, ValueScheduleCallback, make_scheduler
from lightning_lrsched.schedules import Chain, Linear, Milestones, StepDecay, WarmupStableDecay
from tests.composer_rates import RESUMED_AT, SHAPES
from tests.helpers import (
    FIXTURES,
    Model,
    console,
    cosine,
    every_step,
    fit,
    loader,
    no_warning,
    on_ranks,
    one_warning,
    rates,
)
from tests.measured import At, Batches, Reader, Time, texts
from tests.package import pl

TOTALS = {"tokens": 700, "samples": 100, "s": 50}


@pytest.fixture(autouse=True)
def stopped_time(request):
    """Not for tests that wait for other processes, which stop their own."""
    with nullcontext() if "on_ranks" in request.function.__code__.co_names else Time.stopped():
        yield


def warmed(used, total, warmup=0):
    return used / warmup if used < warmup else cosine(used - warmup, total - warmup)


def in_unit(unit, **options):
    return LRScheduleCallback(total=f"{TOTALS[unit]} {unit}", warmup=f"{TOTALS[unit] // 10} {unit}", end=0, **options)


def formula(unit, amounts):
    return pytest.approx([warmed(used, TOTALS[unit], TOTALS[unit] // 10) for used in amounts])


class Grows(Reader):
    def train_dataloader(self):
        return texts(6, rows=2**self.current_epoch, seed=self.current_epoch)


@pytest.mark.parametrize("unit", TOTALS)
def test_the_formula_holds_while_batch_size_and_accumulation_change(unit):
    model, windows = Grows(), pl.callbacks.GradientAccumulationScheduler({0: 1, 1: 4, 3: 2})
    trainer = pl.Trainer(
        max_epochs=4,
        callbacks=[in_unit(unit), windows],
        reload_dataloaders_every_n_epochs=1,
        logger=False,
        enable_checkpointing=False,
    )
    with no_warning():
        trainer.fit(model)
    assert len(model.lrs) == 6 + 2 + 2 + 3 and model.lrs == formula(unit, model.used_before(unit))


@pytest.mark.parametrize("unit", TOTALS)
@pytest.mark.parametrize("is_saved_first", [False, True])
def test_a_resume_with_another_batch_size_and_accumulation(unit, is_saved_first):
    first, saver = Reader(), At(5, lambda trainer: trainer.save_checkpoint("5.ckpt"), "on_train_batch_end")
    fit(first, [saver, in_unit(unit)][:: 1 if is_saved_first else -1], texts(8))
    second = Reader()
    with no_warning():
        fit(
            second,
            in_unit(unit),
            texts(12, rows=4, seed=1),
            ckpt_path="5.ckpt",
            max_epochs=2,
            accumulate_grad_batches=2,
        )
    assert len(second.lrs) > 6 and second.lrs == formula(unit, second.used_before(unit, first.before[5][unit]))


@pytest.mark.parametrize(
    ("name", "arguments"),
    {
        "cosine in tokens": {"total": "600tok", "warmup": "60tok", "end": 0.1},
        "linear in samples": {"schedule": "linear", "total": "100sp", "warmup": "10sp"},
        "a share of tokens": {"total": "600tok", "warmup": 0.25},
        "drops in tokens": {"schedule": Milestones(["100tok", "400tok"], 0.5), "total": "600tok"},
    }.items(),
)
def test_composer_has_the_same_rates_one_update_later_and_stops_at_the_same_update(name, arguments):
    batches = [{"input_ids": torch.ones(shape)} for shape in SHAPES]
    schedule = partial(LRScheduleCallback, stop_at_total=True, **arguments)
    first = rates([schedule(), every_step()], Batches(batches[:RESUMED_AT]), Reader())
    resume = {"max_epochs": 2, "ckpt_path": f"ckpt/step={RESUMED_AT}.ckpt"}
    second = rates(schedule(), Batches(batches[RESUMED_AT:]), Reader(), **resume)
    composers = json.loads((FIXTURES / "composer.json").read_text())[name]
    assert [first[0], *first, *second[:-1]] == pytest.approx(composers, rel=1e-12)


def ranks_at_work(unit, ckpt_path=None, **options):
    rank = int(os.environ["LOCAL_RANK"])
    model = Reader(seconds=lambda batch_idx: 1.0 + rank)
    with Time.stopped(), no_warning():
        data = texts(8, rows=2 + rank, seed=rank)
        fit(model, in_unit(unit), data, ckpt_path=ckpt_path, max_epochs=2, strategy="ddp", devices=2, **options)
    return model.lrs, model.used_before(unit)


@pytest.mark.parametrize("unit", TOTALS)
def test_from_one_process_to_two(unit):
    first = Reader()
    with Time.stopped():
        fit(first, [in_unit(unit), every_step()], texts(8))
    work = partial(ranks_at_work, accumulate_grad_batches=2)
    (lrs, used), (other_lrs, other_used) = on_ranks(2, work, unit, "ckpt/step=4.ckpt")
    both = used if unit == "s" else np.add(used, other_used)
    assert len(lrs) == 6 and lrs == other_lrs and lrs == formula(unit, [first.before[4][unit] + each for each in both])


def collectives_of(total=None, warmup=None, of_a_value=None):
    model, calls, reduce = Reader(), [], dist.all_reduce
    model.weight = 0.0
    callbacks = [LRScheduleCallback(total=total, warmup=warmup), ValueScheduleCallback("weight", 1, warmup=of_a_value)]
    with mock.patch.object(dist, "all_reduce", lambda x, *a, **k: calls.append(x.numel()) or reduce(x, *a, **k)):
        fit(model, callbacks if total else [], texts(12), strategy="ddp", devices=2, accumulate_grad_batches=3)
    return calls


def collectives_by_unit():
    return collectives_of(), collectives_of(4, 1, 2), collectives_of("1k tokens", "2 s", "10 samples")


def test_an_update_costs_one_small_collective_and_only_with_such_a_unit():
    for bare, in_steps, measured in on_ranks(2, collectives_by_unit):
        assert in_steps == bare and sorted(measured) == sorted(bare + [4] * 4)


def test_counting_reads_no_data():
    """A tensor on the meta device has none to read."""
    data = Batches({"input_ids": torch.empty(2, 5, device="meta")} for _ in range(4))
    model = Reader()
    model.transfer_batch_to_device = lambda batch, *_: batch
    assert rates(LRScheduleCallback("linear", total="40 tokens"), data, model) == [1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize(
    ("arguments", "rate"),
    [
        ({"warmup": 3, "total": "400 tokens"}, lambda t, n, at: t / 3 if t < 3 else cosine(n - at[3], 400 - at[3])),
        ({"warmup": "25%", "total": "400 tokens"}, lambda t, n, at: warmed(n, 400, 100)),
        ({"warmup": "4 s", "total": "400 tokens"}, lambda t, n, at: t / 4 if t < 4 else cosine(n - at[4], 400 - at[4])),
        ({"warmup": "6 samples"}, lambda t, n, at: warmed(t, 20, 3)),
        ({"schedule": "inverse_sqrt", "warmup": "50 tokens"}, lambda t, n, at: min(n / 50, math.sqrt(50 / max(n, 1)))),
        ({"schedule": Milestones(["100 tokens", "0.2k tokens"], 0.5)}, lambda t, n, at: 0.5 ** min(n // 100, 2)),
        ({"schedule": StepDecay("6 s", 0.5)}, lambda t, n, at: 0.5 ** (t // 6)),
        ({"schedule": Milestones([5], 0.5), "total": "1k tokens"}, lambda t, n, at: 0.5 ** (t >= 5)),
        (
            {"schedule": WarmupStableDecay(cooldown="200 tokens"), "total": "400 tokens"},
            lambda t, n, at: min((400 - n) / 200, 1),
        ),
        ({"schedule": WarmupStableDecay(cooldown="5 s")}, lambda t, n, at: min((20 - t) / 5, 1)),
        ({"schedule": WarmupStableDecay(cooldown=5), "total": "40 samples"}, lambda t, n, at: min((20 - t) / 5, 1)),
        ({"schedule": Chain(["constant", "linear"], ["10 samples"])}, lambda t, n, at: min((20 - t) / 15, 1)),
        ({"total": "400 tokens", "frequency": 3}, lambda t, n, at: cosine(at[t - t % 3], 400)),
        ({"total": "400 tokens", "interval": "epoch"}, lambda t, n, at: cosine(at[t - t % 10], 400)),
        ({"lr_scheduler": "CosineAnnealingLR", "total": "400 tokens"}, lambda t, n, at: cosine(n, 400)),
        (
            {"lr_scheduler": transformers.get_cosine_schedule_with_warmup, "total": "400 tokens", "warmup": "10%"},
            lambda t, n, at: warmed(n, 400, 40),
        ),
        ({"lr_scheduler": "CosineAnnealingLR", "warmup": "6 samples"}, lambda t, n, at: warmed(t, 20, 3)),
        (
            {"lr_scheduler": "StepLR", "lr_scheduler_kwargs": {"step_size": 4}, "warmup": "6 samples"},
            lambda t, n, at: t / 3 if t < 3 else 0.1 ** ((t - 3) // 4),
        ),
    ],
)
def test_units_mix_and_resume(arguments, rate):
    data = Batches(texts(10).batches[:1] * 3 + texts(7, seed=1).batches)
    whole, resumed = Reader(), Reader()
    with no_warning():
        fit(whole, [LRScheduleCallback(**arguments), every_step()], data, max_epochs=2)
        fit(resumed, LRScheduleCallback(**arguments), data, max_epochs=2, ckpt_path="ckpt/step=10.ckpt")
    tokens = whole.used_before("tokens")
    is_stretched = arguments.get("lr_scheduler") == "CosineAnnealingLR" and "total" not in arguments
    tolerance = math.pi / 2 / 10_000 if is_stretched else 1e-12  # one of the scheduler's own steps
    assert whole.lrs == pytest.approx([rate(t, n, tokens) for t, n in enumerate(tokens)], abs=tolerance)
    assert resumed.lrs == pytest.approx(whole.lrs[10:])


def test_momentum_and_weight_decay_follow_the_unit():
    model = Reader(momentum=0.5, weight_decay=0.1)
    schedule = LRScheduleCallback(
        momentum=Linear(0.5, 0.9), momentum_total="10 s", weight_decay="linear", total="40 sp"
    )
    fit(model, schedule, texts(10))
    assert model.values("momentum") == pytest.approx([0.5 + 0.04 * t for t in range(10)])
    assert model.values("weight_decay") == pytest.approx([0.1 * (1 - t / 20) for t in range(10)])


def until_the_time_is_up(*callbacks, seconds=100, schedule="linear", pace=1.0, warmup="10%", **options):
    model = Reader(seconds=lambda batch_idx: pace * (0.5 + batch_idx % 2))
    with Time.stopped(), no_warning():
        callbacks = [*callbacks, LRScheduleCallback(schedule, warmup=warmup)]
        fit(model, callbacks, texts(8), max_epochs=None, max_time={"seconds": seconds}, **options)
    return model.lrs, model.used_before("s")


def test_a_run_with_only_max_time_ends_with_its_curve():
    lrs, seconds = until_the_time_is_up()
    assert lrs == pytest.approx([min(s / 10, (100 - s) / 90) for s in seconds]) and lrs[-1] < 0.02


def timed_ranks():
    pace = 1.0 + int(os.environ["LOCAL_RANK"]) / 3
    return until_the_time_is_up(pace=pace, strategy="ddp", devices=2)


def test_all_ranks_follow_rank_zeros_time():
    (lrs, seconds), (other_lrs, _) = on_ranks(2, timed_ranks)
    assert lrs == other_lrs == pytest.approx([min(s / 10, (100 - s) / 90) for s in seconds]) and lrs[-1] < 0.02


def test_max_time_across_a_resume():
    whole, _ = until_the_time_is_up(every_step(), seconds=30)
    Time.now += 5000  # in the queue
    assert until_the_time_is_up(seconds=30, ckpt_path="ckpt/step=16.ckpt")[0] == pytest.approx(whole[16:])


def test_time_in_validation_counts():
    class Validates(Reader):
        def validation_step(self, batch, batch_idx):
            Time.now += 3

    model = Validates()
    fit(model, LRScheduleCallback("linear"), texts(5), texts(1), max_epochs=None, max_time={"seconds": 101})
    assert len(model.lrs) < 70 and model.lrs[-1] < 0.02


@pytest.mark.parametrize("order", [1, -1])
def test_the_curve_gets_the_time_that_a_range_test_leaves(order):
    test = LRRangeTestCallback(num_steps=20, max_lr=1e-3, method=lambda *_: 1.0, early_stop_threshold=None)
    model, callbacks = Reader(), [test, LRScheduleCallback("linear", warmup="25%")][::order]
    fit(model, callbacks, texts(8), max_epochs=None, max_time={"seconds": 100})
    assert model.lrs == pytest.approx([min(s / 20, (80 - s) / 60) for s in range(80)])


def test_the_three_units_in_one_run_with_a_share_as_the_budget():
    class Learns(Reader):
        def training_step(self, batch, batch_idx):
            return (super().training_step(batch, batch_idx) * 1e3 + 1).log()

    test, model = LRRangeTestCallback(apply=True, budget="25%"), Learns(seconds=lambda _: 0.25)
    with console() as lines:
        fit(
            model,
            [test, LRScheduleCallback("wsd", warmup="500 tokens")],
            texts(8),
            max_epochs=None,
            max_time="00:00:03:00",
        )
    assert any("at most 45 s" in line for line in lines) and 60 < test.result.updates <= 180
    assert len(model.lrs) == 720 - test.result.updates
    assert max(model.lrs) == pytest.approx(test.result.suggestion) and model.lrs[-1] < 0.02 * max(model.lrs)


@pytest.mark.parametrize("limit", [{"max_steps": 10}, {"max_epochs": 1}])
def test_beside_another_limit_max_time_is_a_mere_limit(limit):
    with one_warning("`max_time` has stopped the run"):
        lrs = rates(LRScheduleCallback("linear"), texts(10), Reader(), max_time={"seconds": 5}, **limit)
    assert lrs == pytest.approx([1, 0.9, 0.8, 0.7, 0.6])


def test_lowering_max_steps_in_mid_epoch_still_ends_the_decay():
    lower = At(10, lambda trainer: setattr(trainer.fit_loop.epoch_loop, "max_steps", 20))
    with one_warning("`max_steps` was 100 and is 20"):
        lrs = rates([lower, LRScheduleCallback("linear")], loader(100), max_steps=100)
    assert lrs == pytest.approx([1 - t / 100 for t in range(10)] + [0.9 * (1 - t / 10) for t in range(10)])


def test_stop_at_total():
    model, schedule = Reader(), partial(LRScheduleCallback, total="200 tokens", stop_at_total=True)
    with no_warning():
        trainer = fit(model, schedule(), texts(5), max_epochs=-1)
    assert model.before[-1]["tokens"] < 200 <= model.total["tokens"]
    trainer.save_checkpoint("end.ckpt")
    with one_warning("already finished the schedule's `total`"):
        assert rates(schedule(), texts(5), Reader(), max_epochs=-1, ckpt_path="end.ckpt") == []


def test_the_stop_does_not_wait_for_a_curve_that_moves_seldom():
    schedule = LRScheduleCallback(total="14 samples", interval="epoch", stop_at_total=True)
    assert len(rates(schedule, texts(5), Reader(), max_epochs=-1)) == 7


def test_data_that_ends_before_the_stop_is_told():
    with one_warning("data has ended after 20 samples of the 100 samples"):
        fit(Reader(), LRScheduleCallback(total="100 images", stop_at_total=True), texts(10))


@pytest.mark.parametrize("total", [500, "1k samples", "50 epochs"])
def test_a_total_that_stops_the_run_is_its_length_for_a_value_and_a_budget(total):
    model, value = Model(lr=0.1), ValueScheduleCallback("weight", "linear", total="50%")
    model.weight, seen, test = 0.0, [], LRRangeTestCallback(budget="50%")
    callbacks = [test, value, LRScheduleCallback(total=total, stop_at_total=True)]
    fit(model, [*callbacks, At(125, lambda _: seen.append(model.weight))], loader(10, 2), max_epochs=-1)
    assert len(model.lrs) == 500 and 125 < test.result.updates <= 250 and seen == [0.5]


def test_a_second_fit_goes_on_without_the_time_between():
    model = Reader()
    trainer = fit(model, LRScheduleCallback("linear", total="10 s"), texts(4))
    Time.now += 100
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, texts(4))
    assert model.lrs == pytest.approx([1 - t / 10 for t in range(8)])


@dataclass
class Fields:
    labels: torch.Tensor
    input_ids: torch.Tensor


IDS, LABELS = torch.ones(2, 5).long(), torch.zeros(2)


class Ignores(Model):
    def training_step(self, batch, batch_idx):
        return self.net(torch.ones(8)).sum()


@pytest.mark.parametrize(
    "batch",
    [
        IDS,
        [IDS, LABELS],
        (torch.tensor(3), ["a", "b"], IDS),
        {"text": ["a", "b"], "x": IDS},
        [LABELS, {"mask": LABELS, "input_ids": IDS}],
        transformers.BatchEncoding({"labels": LABELS, "input_ids": IDS}),
        Fields(LABELS, IDS),
        {"input_ids": [[1, 2, 3], [1, 2, 3, 4, 5, 6, 7]]},
        [IDS.numpy()],
    ],
    ids=range(9),
)
@pytest.mark.parametrize("total", ["40 tokens", "8 samples"])
def test_what_a_batch_holds(batch, total):
    data = DataLoader([0] * 4, batch_size=None, collate_fn=lambda _: batch)
    with no_warning():
        assert rates(LRScheduleCallback("linear", total=total), data, Ignores()) == [1, 0.75, 0.5, 0.25]


def unpadded(batch):
    return (batch["input_ids"] > 0).sum() // 2


@pytest.mark.parametrize("counter", [unpadded, f"{__name__}.unpadded"])
def test_count_tokens_holds_for_the_trainers_other_schedules(counter):
    model, value = Reader(), ValueScheduleCallback("weight", "linear", total="100 tokens")
    model.weight = 0.0
    fit(model, [value, LRScheduleCallback("linear", total="100 tokens", count_tokens=counter)], texts(6))
    assert model.lrs == pytest.approx([1 - n / 200 for n in model.used_before("tokens")])
    assert model.weight == pytest.approx(1 - model.total["tokens"] / 200)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "holds no tensor.*count_tokens="),
        ({"count_tokens": lambda batch: -1}, "count_tokens.*0 or more"),
        ({"count_tokens": lambda batch: None}, "count_tokens.*None"),
        ({"count_tokens": lambda batch: torch.ones(3)}, "count_tokens"),
        ({"schedule": Milestones(["5 tokens", "5 s"])}, "need one unit"),
        ({"schedule": "cosine_restarts"}, "cycles=3"),
        ({"warmup": "2k tokens"}, "2k tokens, longer than the 1k tokens"),
        (
            {"lr_scheduler": partial(transformers.get_cosine_schedule_with_warmup, num_warmup_steps=5)},
            "num_warmup_steps",
        ),
    ],
)
def test_errors_before_the_first_update(arguments, message):
    model = Ignores()
    with pytest.raises(ValueError, match=message):
        fit(model, LRScheduleCallback(total="1k tokens", **arguments), DataLoader(["some", "text"]))
    assert model.lrs == []


def test_a_run_that_has_not_counted_cannot_go_on_in_tokens_without_a_restart():
    fit(Reader(), [LRScheduleCallback("constant"), every_step()], texts(4))
    resume = {"data": texts(4), "max_epochs": 2, "ckpt_path": "ckpt/step=4.ckpt"}
    with pytest.raises(ValueError, match=r"has not counted.*restart=True"):
        fit(Reader(), LRScheduleCallback(total="100 tokens"), **resume)
    model = Reader()
    fit(model, LRScheduleCallback(total="100 tokens", restart=True), **resume)
    assert model.lrs == pytest.approx([cosine(n, 100) for n in model.used_before("tokens")])


def test_batches_whose_first_tensor_is_no_row_of_samples_are_told():
    data = DataLoader([torch.ones(3, 4, 4)] * 8, 2, collate_fn=lambda images: (images, torch.zeros(2)))
    with one_warning("for 3 samples.*`batch_size` is 2"):
        fit(Ignores(), LRScheduleCallback(total="100 samples"), data)


def test_a_step_that_fetches_its_own_batches():
    class Fetches(Model):
        def training_step(self, dataloader_iter):
            return sum(self.loss(next(dataloader_iter)[0]) for _ in range(2))

    with one_warning("has fetched 2 batches"):
        assert rates(LRScheduleCallback("linear", total="64 samples"), loader(8), Fetches()) == [1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"warmup": "1M tokens"}, "ended inside `warmup='1M tokens'`"),
        ({"warmup": 50, "total": "20 tokens"}, "ended inside `warmup=50`"),
        ({"total": "20 tokens"}, "at rate 0.*stop_at_total"),
        ({"total": "1k tokens", "frequency": 50}, "`frequency=50` is more than the run's 10 steps"),
    ],
)
def test_a_plan_that_does_not_fit_the_run_is_told(arguments, message):
    with one_warning(message):
        fit(Reader(), LRScheduleCallback(**arguments), texts(10))


def test_the_plan_and_the_counts_are_logged():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    model, logger = Reader(), pl.loggers.TensorBoardLogger("logs")
    with console() as lines:
        schedule = LRScheduleCallback(total="2B", warmup=timedelta(minutes=90))
        fit(model, schedule, texts(3), logger=logger, log_every_n_steps=1, max_steps=3)
    first = model.before[1]["tokens"]
    assert any(f"total 2B tokens, warmup 1.5 h, interval step, {first} tokens in the first" in line for line in lines)
    events = EventAccumulator(logger.log_dir).Reload()
    assert [event.value for event in events.Scalars("lr_schedule/tokens")] == model.used_before("tokens")
    assert [event.value for event in events.Scalars("lr_schedule/seconds")] == [0, 1, 2]
    assert "lr_schedule/plan" in events.Tags()["images"]


@pytest.mark.parametrize(
    ("arguments", "size", "column", "step"),
    [
        ({"total": "320 samples"}, {"batch_size": 16, "accumulate_grad_batches": 2}, "samples", 32),
        ({"total": "1B tokens"}, {"tokens_per_batch": 1e8}, "tokens", 10**8),
        ({"total": "1 h"}, {"steps": 10, "seconds_per_batch": 360}, "seconds", 360),
        ({}, {"max_time": "00:01:00:00", "seconds_per_batch": 360}, "seconds", 360),
        ({}, {"max_time": {"hours": 1}, "seconds_per_batch": 360}, "seconds", 360),
        ({"total": "80 samples", "stop_at_total": True}, {"steps": 99, "batch_size": 8}, "samples", 8),
    ],
)
def test_preview(arguments, size, column, step):
    preview = LRScheduleCallback(warmup="20%", **arguments).preview(**size)
    assert preview.lr == pytest.approx([warmed(t, 10, 2) for t in range(10)])
    assert getattr(preview, column) == list(accumulate([0] + [step] * 9)) and column in preview.table()
    assert preview.plot().axes[0].get_xlabel() == column.capitalize()


def test_what_cannot_count_says_what_it_needs():
    with pytest.raises(ValueError, match="needs `tokens_per_batch`"):
        LRScheduleCallback(total="2B tokens").preview(100, batch_size=8)
    for arguments in ({"total": "2B tokens"}, {"total": 100, "warmup": "1 min"}):
        with pytest.raises(ValueError, match="sees no batches"):
            make_scheduler(torch.optim.SGD([torch.zeros(1)], lr=1), **arguments)
    with pytest.raises(ValueError, match="total='2B tokens'"):
        LRScheduleCallback(interval="tokens")
