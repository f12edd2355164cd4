from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from lightning_lrsched import LRGuardCallback, LRRangeTestCallback, LRScheduleCallback, find_lr
from tests.guard.runs import States, assert_same, at, guarded, poison
from tests.helpers import Model, X, Y, fit
from tests.package import Callback, MixedPrecision
from tests.range_test.scenarios import SCENARIOS, SHORT, differences
from tests.scheduling.test_clocks import Overflows, ticks

pytestmark = pytest.mark.gpu
CUDA = {"accelerator": "cuda", "devices": 1}


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
@pytest.mark.parametrize("folder", [None, "scratch"])
def test_no_trace_with_dropout_on_the_cuda_generator(precision, folder):
    scenario = replace(
        SCENARIOS["plain"], trainer=lambda: CUDA | {"precision": precision}, test={"checkpoint_dir": folder}
    )
    assert differences(scenario)[0] == []


def test_fp16_with_a_fused_optimizer():
    scaler = MixedPrecision("16-mixed", "cuda", torch.amp.GradScaler("cuda", init_scale=4))
    assert ticks(Overflows(torch.optim.Adam, 0.01, fused=True), plugins=[scaler], **CUDA) == 8


def test_nothing_extra_on_the_device():
    def peak(*callbacks):
        model = Model(torch.optim.Adam, 1e-3)
        model.net = nn.Sequential(nn.Linear(8, 4096), nn.Linear(4096, 4096), nn.Linear(4096, 2))
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        fit(model, callbacks, **CUDA)
        return torch.cuda.max_memory_allocated() - before

    peak()  # cuBLAS allocates its workspace once
    assert peak(LRRangeTestCallback(**SHORT)) <= 1.01 * peak()


def test_scheduling_never_waits_for_the_device():
    class Forbids(Callback):
        def __init__(self, mode):
            self.mode = mode

        def on_train_batch_end(self, trainer, *_):
            torch.cuda.set_sync_debug_mode(self.mode if trainer.global_step > 1 else "default")

    schedule = LRScheduleCallback(momentum=(0.9, 0.8))
    fit(Model(), [Forbids("error"), schedule, Forbids("default")], **CUDA)
    assert schedule.last_lr == [0]


@pytest.mark.parametrize(("home", "device"), [("cpu", None), ("cuda", "cpu"), ("cuda", None)])
def test_find_lr_returns_the_model_to_its_device(home, device):
    model, seen = nn.Linear(8, 2).to(home), set()
    model.register_forward_hook(lambda module, inputs, output: seen.add(output.device.type))
    find_lr(model, TensorDataset(X, Y), device=device, trials=0)
    assert seen == {device or "cuda"} and model.weight.device.type == home


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
@pytest.mark.parametrize("folder", [None, "scratch"])
def test_the_guard_goes_back_to_the_exact_state(precision, folder):
    states, guard = States(), LRGuardCallback(checkpoint_dir=folder)
    _, [event], _ = guarded(at(65, poison), states, guard=guard, precision=precision, **CUDA)
    assert_same(states.by_step[event.step], states.by_step[event.to_step])
