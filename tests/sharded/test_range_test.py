"""After a range test, the same losses to the bit as without it."""

import math

import pytest
from torch import nn
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from lightning_lrsched import LRGuardCallback, LRRangeTestCallback, LRScheduleCallback
from lightning_lrsched._snapshot.storage import MemoryStore
from lightning_lrsched.guard import points
from tests.guard.runs import Stream
from tests.helpers import cosine, every_step, our_warnings
from tests.package import pl
from tests.range_test.scenarios import SHORT
from tests.sharded.engines import FIVE, Student, cases, on_two, rank, real_rates, strategy_of, train, zero
from tests.sharded.test_schedule import FP16, OPTIMIZER, PEAK

TWICE = SHORT | {"at_epochs": [0, 1]}


def compare(engine, test, make=dict, **options):
    """(whether the losses are the same, our warnings, the results). `make` gives options that a fit uses up."""
    callback, options = LRRangeTestCallback(**test), {"max_epochs": 2, **options}
    without = train(engine, [LRScheduleCallback(warmup=2)], val=Stream(2), **options, **make())
    with our_warnings() as texts:
        found = train(engine, [callback, LRScheduleCallback(warmup=2)], val=Stream(2), **options, **make())
    assert all(len(result.lrs) >= 10 for result in callback.results)
    traces = [text for text in texts if "restore" in text]
    return found == without, traces, [result.to_json() for result in callback.results]


def _no_trace(engine):
    return [
        compare(engine, TWICE),
        compare(engine, TWICE | {"checkpoint_dir": "scratch"}, batches=7, accumulate_grad_batches=3),
        compare(engine, SHORT | {"budget": 80}),
    ]


@cases(*FIVE, smoke=["ZeRO 3"])
def test_no_trace_with_accumulation_a_folder_or_a_budget(engine):
    first, second = on_two(_no_trace, engine)
    assert first == second
    assert [(is_same, traces, len(results)) for is_same, traces, results in first] == [
        (True, [], 2),
        (True, [], 2),
        (True, [], 1),
    ]


def _variant(engine):
    def make():
        if "fp16" in engine:
            return {"strategy": zero(int(engine[5]), config={"fp16": FP16 | {"loss_scale_window": 3}})}
        if "config" in engine:
            return {"strategy": zero(3, config=OPTIMIZER | {"wall_clock_breakdown": True, "gradient_clipping": 0.1})}
        if "scaler" in engine:
            plugin = pl.plugins.FSDPPrecision("32-true")
            plugin.scaler = ShardedGradScaler("cpu", 2.0**120, growth_interval=2)  # it grows until it overflows
            return {"plugins": [plugin]}
        return {}

    return compare(engine, TWICE | {"max_lr": 1e4}, make, batches=9, accumulate_grad_batches=2)


@cases(
    *("FSDP1, flat", "FSDP1, gradients only", "FSDP1, bf16", "FSDP1, a scaler", "ZeRO 0", "ZeRO 0, bf16"),
    *("ZeRO 1, bf16", "ZeRO 2, bf16", "ZeRO 3, bf16", "ZeRO 2, fp16", "ZeRO 3, fp16"),
    *("ZeRO 2, offload", "ZeRO 3, offload", "ZeRO 3, its own config"),
)
def test_no_trace_in_other_set_ups(engine):
    first, second = on_two(_variant, engine)
    assert first == second and first[:2] == (True, [])


class RaisesAtAHighRate(Student):
    """As a range check does once the loss explodes. `is_halfway` has all ranks raise inside the model."""

    def __init__(self, engine, is_halfway):
        super().__init__(engine)
        self.high, self.is_halfway = 0, is_halfway
        self.net[1][1].register_forward_hook(lambda *_: self.check(is_halfway))

    def check(self, raises):
        if raises and self.high > 1:
            raise ValueError("out of range")

    def training_step(self, batch, batch_idx):
        self.high += self.trainer.optimizers[0].param_groups[0]["lr"] > 0.2
        loss = self.loss(batch)
        self.check(rank() == 1)
        return loss + 1e6 * self.high


def _raising(engine):
    make = [lambda: {"model": RaisesAtAHighRate(engine, False)}, lambda: {"model": RaisesAtAHighRate(engine, True)}]
    return [compare(engine, TWICE | {"trials": 0}, each) for each in make]


@cases("FSDP1", "FSDP1, flat", "ZeRO 2", "ZeRO 3")
def test_an_error_from_too_high_a_rate_leaves_no_trace(engine):
    first, second = on_two(_raising, engine)
    assert first == second
    for is_same, _, results in first:
        assert is_same and all("ValueError: out of range" in result for result in results)


def _suggestion(engine):
    test = LRRangeTestCallback(stop_after=True)
    train(engine, [test], 300, Student(engine, is_noisy=False))
    return test.result.lrs, test.result.losses, test.result.suggestion


@cases("FSDP1", "ZeRO 1", "ZeRO 3")
def test_the_sweep_and_the_suggestion_are_those_of_ddp(engine):
    (lrs, losses, suggestion), _ = on_two(_suggestion, engine)
    (ddp_lrs, ddp_losses, ddp_suggestion), _ = on_two(_suggestion, "DDP")
    calm = sum(lr < 0.1 for lr in ddp_lrs)
    assert lrs[:calm] == ddp_lrs[:calm] and losses[:calm] == pytest.approx(ddp_losses[:calm], rel=1e-3)
    assert suggestion == pytest.approx(ddp_suggestion, rel=0.05)


def _applied(engine, config):
    def run(*callbacks, **options):
        test = LRRangeTestCallback(**SHORT, apply=True, method=lambda *_: 0.005)
        schedule = [] if config else [LRScheduleCallback()]
        strategy = zero(2, config=config) if config else strategy_of(engine)
        with real_rates() as rates, our_warnings() as texts:
            train(engine, [test, *schedule, *callbacks], strategy=strategy, max_epochs=2, **options)
        assert not [text for text in texts if "apply" in text], texts
        return rates

    return run(every_step())[-16:], run(ckpt_path="ckpt/step=2.ckpt")


@cases(*FIVE)
def test_apply_holds_across_a_resume(engine):
    expected = [0.005 * cosine(tick, 16) for tick in range(16)]
    assert on_two(_applied, engine, None) == [(pytest.approx(expected), pytest.approx(expected[2:]))] * 2


def _without_us(engine, config):
    with real_rates() as rates:
        train(engine, [], strategy=zero(2, config=config), max_epochs=2)
    return rates


@cases("ZeRO 2")
@pytest.mark.parametrize(
    "scheduler",
    [
        {"type": "WarmupLR", "params": {"warmup_max_lr": PEAK, "warmup_num_steps": 4}},
        {"type": "WarmupCosineLR", "params": {"total_num_steps": 16, "warmup_num_steps": 4}},
    ],
)
def test_apply_rescales_deepspeeds_own_scheduler(engine, scheduler):
    config = OPTIMIZER | {"scheduler": scheduler}
    plain, _ = on_two(_without_us, engine, config)
    expected = [rate / max(plain) * 0.005 for rate in plain]
    assert on_two(_applied, engine, config) == [(pytest.approx(expected), pytest.approx(expected[2:]))] * 2


class Wide(Student):
    def __init__(self, engine):
        super().__init__(engine)
        layers = [nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(4)]
        self.net = nn.Sequential(nn.Linear(8, 256), *layers, nn.Linear(256, 4))


def _stored(engine):
    """The bytes of the checkpoint before the first update, of one with Adam's state, and of a state of the guard."""
    sizes, save = [], MemoryStore.save

    def counting(store, tensor):
        sizes.append((store, tensor.nbytes))
        return save(store, tensor)

    MemoryStore.save, points._TIME_SHARE = counting, math.inf
    train(engine, [LRRangeTestCallback(**TWICE)], 2, Wide(engine), max_epochs=2)
    train(engine, [LRGuardCallback()], 25, Wide(engine))
    first, later, *guards = (sum(size for each, size in sizes if each is store) for store in dict(sizes))
    return first, later, max(guards)


BYTES = {
    "FSDP1": [4 / 2, 16 / 2, 12 / 2],
    "FSDP2": [4 / 2, 16 / 2, 12 / 2],
    "ZeRO 3, bf16": [6 / 2, 14 / 2, 14 / 2],
    "ZeRO 1, bf16": [2 + 4 / 2, 2 + 12 / 2, 2 + 12 / 2],
    "ZeRO 2, bf16": [2 + 4 / 2, 2 + 12 / 2, 2 + 12 / 2],
}


@cases(*BYTES)
def test_each_of_two_ranks_holds_half_of_what_is_sharded(engine):
    """For each weight: itself, ZeRO's master copy, later two moments, and in a test FSDP's last gradient."""
    weights = sum(weight.numel() for weight in Wide(engine).parameters())
    for sizes in on_two(_stored, engine):
        assert [size / weights for size in sizes] == pytest.approx(BYTES[engine], rel=0.05)
