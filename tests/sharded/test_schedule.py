"""The formula's rate on every rank at every update."""

import csv

import pytest
import torch
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.optim.lr_scheduler import CosineAnnealingLR

from lightning_lrsched import LRScheduleCallback, Plateau, ValueScheduleCallback
from lightning_lrsched.schedules import Linear
from tests.guard.runs import Stream, nan_at
from tests.helpers import cosine, every_step, our_warnings
from tests.package import CSVLogger, ModelCheckpoint
from tests.sharded.engines import FIVE, Student, cases, on_two, rank, real_rates, train, zero

PEAK = 0.02


def curve(total, warmup=0):
    rise = [PEAK * tick / warmup for tick in range(warmup)]
    return rise + [PEAK * cosine(tick, total - warmup) for tick in range(total - warmup)]


def rates_of(engine, schedule, *others, **options):
    with real_rates() as rates, our_warnings() as texts:
        train(engine, [schedule, *others], **options)
    assert texts == []
    return rates


def _clocks(engine):
    def run(*args, window=1, **options):
        return rates_of(engine, LRScheduleCallback(*args, **options), max_epochs=3, accumulate_grad_batches=window)

    tokens = {"total": f"{24 * 2 * 512} tokens", "count_tokens": lambda batch: batch[0].numel()}
    return {
        "steps": run(warmup=4),
        "accumulation": run(warmup=2, window=2),
        "wrapped": run(lr_scheduler=CosineAnnealingLR, window=2),
        "tokens": run(**tokens, window=4),
        "epochs": run(interval="epoch", window=4),
    }


@cases(*FIVE, "FSDP1, flat", "FSDP2", "ZeRO 0", "ZeRO 2, bf16", smoke=["FSDP2", "ZeRO 1"])
def test_each_clock(engine):
    by_epoch = [rate for rate in curve(3) for _ in range(2)]
    expected = [curve(24, 4), curve(12, 2), curve(12), curve(6), by_epoch]
    for found in on_two(_clocks, engine):
        for (name, rates), wanted in zip(found.items(), expected, strict=True):
            assert rates == pytest.approx(wanted), name


def _uneven(engine):
    def run(schedule, **limit):
        return rates_of(engine, schedule, batches=10, accumulate_grad_batches=4, **limit)

    return [
        run(LRScheduleCallback(warmup="1 epoch"), max_epochs=5),
        run(LRScheduleCallback(), max_steps=9),
        run(LRScheduleCallback(interval="batch"), max_epochs=4),
        run(LRScheduleCallback(interval="epoch"), max_epochs=2),
    ]


@cases("ZeRO 2", "ZeRO 3")
def test_deepspeed_carries_a_window_into_the_next_epoch(engine):
    """Of 10 batches, Lightning counts 2 steps. So `max_steps=9` ends after 44 batches, which are 11 updates."""
    expected = [curve(12, 2), curve(11), curve(10), [PEAK] * 2 + [PEAK / 2] * 3]
    for found in on_two(_uneven, engine):
        assert found == [pytest.approx(each) for each in expected]


def _resumed(engine, batches, step):
    options = {"batches": batches, "max_epochs": 3, "accumulate_grad_batches": 2}
    found = []
    for arguments in ({"warmup": 2, "momentum": (0.9, 0.8)}, {"lr_scheduler": CosineAnnealingLR}):
        folder = f"ckpt{len(found)}"
        whole = rates_of(engine, LRScheduleCallback(**arguments), every_step(folder), **options)
        rest = rates_of(engine, LRScheduleCallback(**arguments), ckpt_path=f"{folder}/step={step}.ckpt", **options)
        found.append((whole, rest))
    return found


@cases(*FIVE, "FSDP1, sharded files")
def test_a_resume_from_the_engines_own_checkpoint(engine):
    for (whole, rest), (wrapped, wrapped_rest) in on_two(_resumed, engine, 8, 6):
        assert whole == pytest.approx(curve(12, 2)) and wrapped == pytest.approx(curve(12))
        assert rest == whole[6:] and wrapped_rest == wrapped[6:]


@cases("ZeRO 2")
def test_a_resume_inside_a_carried_window(engine):
    """Step 4 is 9 batches in, when the engine has made 4 updates. It drops the ninth batch, and makes 6 more."""
    for (whole, rest), _ in on_two(_resumed, engine, 7, 4):
        assert whole == pytest.approx(curve(10, 2)) and rest == whole[4:]


def _losing_a_window(engine, limit):
    options = {"batches": 7, "accumulate_grad_batches": 3, **limit}
    saves = ModelCheckpoint("ckpt", "{epoch}", save_top_k=-1)
    whole, found = rates_of(engine, LRScheduleCallback(), saves, **options), []
    for epoch in range(3):
        with real_rates() as rates, our_warnings() as texts:
            train(engine, [LRScheduleCallback()], ckpt_path=f"ckpt/epoch={epoch}.ckpt", **options)
        found.append((rates, texts))
    return whole, found


@cases("ZeRO 2")
@pytest.mark.parametrize("limit", [{"max_epochs": 6}, {"max_steps": 14}])
def test_a_resume_that_loses_an_update_says_why_and_goes_on_from_its_rate(engine, limit):
    (whole, found), _ = on_two(_losing_a_window, engine, limit)
    assert any(texts for _, texts in found)
    for epoch, (rest, texts) in enumerate(found):
        done = 7 * (epoch + 1) // 3
        assert rest[0] == whole[done] and len(texts) == (len(rest) != len(whole) - done)
        assert all("lacks the accumulation window" in text and "restart" not in text for text in texts)


def _skipping(engine):
    data = Stream(12, nan_at(lambda index: index in (3, 7) and rank() == 1))
    model, strategy = Student(engine, is_noisy=False), zero(int(engine[5]), config={"fp16": FP16})
    return rates_of(engine, LRScheduleCallback(), model=model, data=data, strategy=strategy)


FP16 = {"enabled": True, "initial_scale_power": 6}


@cases("ZeRO 2, fp16", "ZeRO 3, fp16")
def test_an_update_that_deepspeed_skips_is_no_tick(engine):
    assert on_two(_skipping, engine) == [pytest.approx(curve(12)[:10])] * 2


AUTOCAST = {"torch_autocast": {"enabled": True, "dtype": "float16"}}


class Steep(Student):
    def loss(self, batch):
        return 1000 * super().loss(batch)


def _autocast(engine):
    model, strategy = Steep(engine, is_noisy=False), zero(0, config=AUTOCAST)
    return rates_of(engine, LRScheduleCallback(warmup=10, total=40), model=model, batches=40, strategy=strategy)


@cases("ZeRO 0")
def test_nor_is_one_that_torchs_scaler_skips_inside_deepspeed(engine):
    first, second = on_two(_autocast, engine)
    assert 20 < len(first) < 40 and first == second == pytest.approx(curve(40, 10)[: len(first)])


OPTIMIZER = {"optimizer": {"type": "AdamW", "params": {"lr": PEAK, "torch_adam": True}}}
WARMUP = {"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": PEAK, "warmup_num_steps": 4}}}


def _configured(engine):
    def run(config, **options):
        return rates_of(engine, LRScheduleCallback(warmup=2, **options), strategy=zero(int(engine[5]), config=config))

    with pytest.raises(ValueError, match=r"the WarmupLR from DeepSpeed's config .* `replace_scheduler=True`"):
        run(WARMUP)
    lower = {"optimizer": {"type": "AdamW", "params": {"lr": PEAK / 10, "torch_adam": True}}}
    return [run(OPTIMIZER), run(WARMUP, replace_scheduler=True), run(lower | WARMUP, replace_scheduler=True)]


@cases("ZeRO 1", "ZeRO 3")
def test_an_optimizer_or_a_scheduler_in_deepspeeds_config(engine):
    assert on_two(_configured, engine) == [[pytest.approx(curve(8, 2))] * 3] * 2


class TwoGroups(Student):
    def configure_optimizers(self):
        groups = [{"params": self.net[:2].parameters()}, {"params": self.net[2].parameters(), "lr": PEAK / 10}]
        return torch.optim.AdamW(groups, PEAK)


def _groups_and_logs(engine):
    logger, decay = CSVLogger("logs", version=0), ValueScheduleCallback("optimizer.weight_decay", Linear(0.1, 0.3))
    options = {"logger": logger, "log_every_n_steps": 1, "accumulate_grad_batches": 2}
    model = TwoGroups(engine)
    rates = rates_of(engine, LRScheduleCallback(), decay, model=model, **options)
    return rates, [group["weight_decay"] for group in model.trainer.optimizers[0].param_groups]


@cases("FSDP1", "ZeRO 2", "ZeRO 3")
def test_groups_values_and_one_logged_rate_an_update(engine):
    for rates, decays in on_two(_groups_and_logs, engine):
        assert rates == pytest.approx([rate * ratio for rate in curve(4) for ratio in (1, 0.1)])
        assert decays == pytest.approx([0.3, 0.3])
    with open("logs/lightning_logs/version_0/metrics.csv") as file:
        rows = [row for row in csv.DictReader(file) if row["lr_schedule/lr"]]
    assert [(int(row["step"]), float(row["lr_schedule/lr"])) for row in rows] == list(
        enumerate(map(pytest.approx, curve(4)))
    )


class OneLayerEach(Student):
    """Rank 0 holds nothing of the second optimizer, and so never has a gradient for it."""

    def __init__(self, engine):
        super().__init__(engine)
        self.automatic_optimization = False
        self.net.requires_grad_(True)

    def configure_model(self):
        self.net = FullyShardedDataParallel(self.net, device_id=torch.device("cpu"), use_orig_params=True)

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(loss := self.loss(batch))
        for optimizer in self.optimizers():
            optimizer.step()
        return loss

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), PEAK) for part in (self.net[0], self.net[2])]


def _by_hand(engine):
    return rates_of(engine, LRScheduleCallback(optimizer_idx=1, total=8, warmup=2), model=OneLayerEach(engine))[1::2]


@cases("FSDP1, frozen")
def test_a_rank_without_a_gradient_counts_the_update_too(engine):
    assert on_two(_by_hand, engine) == [pytest.approx(curve(8, 2))] * 2


class Worsens(Student):
    def validation_step(self, batch, batch_idx):
        self.seen.append(float(self.loss(batch)))
        self.log("val_loss", float(self.current_epoch))


def _best(engine, strategy=None):
    model, plateau = Worsens(engine, is_noisy=False), Plateau("val_loss", factor=1e-30, patience=0, restore_best=True)
    model.seen, val = [], torch.utils.data.DataLoader(list(Stream(1)) * 2, batch_size=None)
    losses = train(engine, [LRScheduleCallback("constant", plateau=plateau)], 8, model, strategy, val=val, max_epochs=3)
    return model.seen, losses


@cases("FSDP1", "ZeRO 1", "ZeRO 3")
def test_restore_best(engine):
    """After the drop the rate is as good as 0, so the third validation shows the restored weights."""
    for (best, worse, restored), _ in on_two(_best, engine):
        assert best == restored != worse


def _with_and_without_a_second_copy(engine):
    return _best(engine)[1], _best(engine, zero(3, zero_hpz_partition_size=2))[1]


@cases("ZeRO 3")
def test_a_restore_reaches_the_second_copy_of_zero_plus_plus(engine):
    for plain, with_a_copy in on_two(_with_and_without_a_second_copy, engine):
        assert with_a_copy == pytest.approx(plain)
