"""Lightning's own strategies over NCCL, on two devices, or on one where there is no other."""

import math
from importlib.util import find_spec

import pytest
import torch
from torch import nn

from lightning_lrsched import LRScheduleCallback
from tests.helpers import Model, cosine, fit, loader, on_ranks
from tests.lr_schedule.test_clocks import Overflows
from tests.measured import At
from tests.package import MixedPrecision, strategies
from tests.sharded.engines import rank, zero
from tests.sharded.test_guard import bad_batches, guarded, times
from tests.sharded.test_range_test import TWICE, compare
from tests.sharded.test_schedule import PEAK, curve, rates_of

pytestmark = pytest.mark.gpu


def on_devices(engine, devices):
    makers = {
        "DDP": strategies.DDPStrategy,
        "FSDP1": lambda: strategies.FSDPStrategy(auto_wrap_policy={nn.Sequential}),
        "FSDP2": lambda: strategies.ModelParallelStrategy(devices, 1, save_distributed_checkpoint=False),
        "ZeRO": lambda: zero(int(engine[5]), strategies.DeepSpeedStrategy),
    }
    return {"strategy": makers[engine.split()[0]](), "accelerator": "cuda", "devices": devices}


def _all_three(engine, devices):
    rates = rates_of(engine, LRScheduleCallback(warmup=2), **on_devices(engine, devices))
    is_same, traces, _ = compare(engine, TWICE, lambda: on_devices(engine, devices))
    fault = At(65, times(math.nan, ranks=[devices - 1]), "on_train_batch_end")
    return rates, is_same and not traces, guarded(engine, fault, val_check_interval=35, **on_devices(engine, devices))


@pytest.mark.parametrize("engine", ["DDP", "FSDP1", "FSDP2", "ZeRO 1", "ZeRO 2", "ZeRO 3", "ZeRO 3, bf16"])
def test_the_schedule_the_range_test_and_the_guard(engine):
    if "ZeRO" in engine and not find_spec("deepspeed"):
        pytest.skip("DeepSpeed is not installed")
    devices = min(torch.cuda.device_count(), 2)
    found = on_ranks(devices, _all_three, engine, devices, start="spawn")  # the server may hold a CPU's DeepSpeed
    assert not any(isinstance(each, str) for each in found), found
    for rates, has_no_trace, run in found:
        assert rates == pytest.approx(curve(8, 2)) and has_no_trace
        assert len(run["rollbacks"]) == 1 and run["is_exact"] and run["rate"] == PEAK / 2
        assert run["loss"] == found[0][2]["loss"] < 0.4


def _overflows_on_one_rank(devices):
    schedule, model = LRScheduleCallback(total=10), Overflows() if rank() == devices - 1 else Model()
    scaler = MixedPrecision("16-mixed", "cuda", torch.amp.GradScaler("cuda", init_scale=4))
    fit(model, schedule, loader(10 * devices), plugins=[scaler], **on_devices("DDP", devices))
    return model.lrs


def test_an_update_that_one_ranks_overflow_skips_is_no_tick_on_any():
    devices = min(torch.cuda.device_count(), 2)
    found = on_ranks(devices, _overflows_on_one_rank, devices, start="spawn")
    assert found == [pytest.approx([cosine(tick, 10) for tick in range(8)])] * devices


def _in_fp16(engine, devices):
    def options():
        precision = {} if "ZeRO" in engine else {"precision": "16-mixed"}  # `train` gives DeepSpeed its own plugin
        return on_devices(engine.removesuffix(", fp16"), devices) | (precision if "fp16" in engine else {})

    fault = At(65, times(math.nan, ranks=[devices - 1]), "on_train_batch_end")
    name = engine if "ZeRO" in engine else engine.removesuffix(", fp16")
    return bad_batches(name, options), guarded(name, fault, **options())["rollbacks"]


@pytest.mark.parametrize("engine", ["DDP", "FSDP1", "FSDP2", "ZeRO 2", "DDP, fp16", "FSDP1, fp16", "ZeRO 2, fp16"])
def test_spikes_and_a_rollback_also_in_fp16_and_across_a_resume(engine):
    if "ZeRO" in engine and not find_spec("deepspeed"):
        pytest.skip("DeepSpeed is not installed")
    devices = min(torch.cuda.device_count(), 2)
    found = on_ranks(devices, _in_fp16, engine, devices, start="spawn")
    assert not any(isinstance(each, str) for each in found), found
    for runs, rollbacks in found:
        for spikes, *told, loss in runs:  # under a scaler, a spike that overflows is the scaler's to skip
            assert spikes <= 2 if "fp16" in engine else spikes == 3
            assert told == [[], PEAK, []] and loss < 0.4
        assert len(rollbacks) == 1
