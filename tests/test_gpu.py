import math
import warnings
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from lightning_lrsched import LRGuardCallback, LRRangeTestCallback, LRScheduleCallback, find_lr
from tests.guard.runs import Learner, Scaled, States, Stream, assert_same, at, guarded, held_out_loss, poison
from tests.helpers import Model, X, Y, cosine, fit, one_warning
from tests.lr_schedule.test_clocks import Overflows, ticks
from tests.package import MixedPrecision
from tests.range_test.scenarios import SCENARIOS, SHORT, differences
from tests.test_accelerators import Vae, digits, is_called_by_us, scheduled_and_logged, train_compiled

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


@pytest.mark.parametrize("is_guarded", [False, True])
def test_whole_steps_wait_for_the_device_only_at_the_guards_checks(is_guarded):
    model, steps = Learner(), set()
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda text, *_: (
            "synchroniz" in str(text) and is_called_by_us() and steps.add(model.global_step)
        )
        torch.cuda.set_sync_debug_mode("warn")
        try:
            scheduled_and_logged(model, *[LRGuardCallback()] * is_guarded, **CUDA)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    later = {step for step in steps if step > 1}
    assert all(step % 10 == 0 for step in later) and bool(later) == is_guarded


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


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize(("precision", "count"), [("32-true", 2), ("16-mixed", 1)])
def test_a_spike_and_a_nan_gradient_cost_no_rollback(precision, count, is_fused):
    guard, model = LRGuardCallback(), Scaled({30: 1e3, 75: math.nan}, fused=is_fused)
    scaler = MixedPrecision(
        "16-mixed", "cuda", torch.amp.GradScaler(init_scale=1.0)
    )  # so that the spike fits into fp16
    options = {"plugins": [scaler]} if precision == "16-mixed" else {}
    assert guarded(model=model, guard=guard, **options, **CUDA)[1:] == ([], [])
    assert guard.spikes == count and held_out_loss(model.cpu()) < 0.3


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_find_lr_on_another_device_leaves_the_current_one():
    torch.cuda.set_device(0)
    find_lr(nn.Linear(8, 2), TensorDataset(X, Y), device="cuda:1", trials=0)
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("seed", range(5))
def test_the_process_survives_a_sweep_and_a_blow_up_with_bce(seed):
    test = LRRangeTestCallback(1e-4, 1e4, num_steps=30, trial_steps=15, early_stop_threshold=None)
    _, rollbacks, _ = guarded(test, at(45, poison), model=Vae(seed), data=digits(), max_epochs=2, **CUDA)
    assert not math.isfinite(test.result.losses[-1]) and [event.cause for event in rollbacks] == ["not finite"]


def test_cuda_graphs_give_the_eager_curve_and_rollback():
    def run(is_compiled):
        torch.compiler.reset()
        torch.manual_seed(0)
        model, test = Learner(), LRRangeTestCallback(1e-4, 1e-2, num_steps=12, trials=0, updates_per_point=2)
        if is_compiled:
            model.net.compile(mode="reduce-overhead")
        _, rollbacks, _ = guarded(test, at(65, poison), model=model, data=Stream(120), **CUDA)
        return test.result.losses, rollbacks

    (losses, rollbacks), (eager_losses, eager_rollbacks) = run(True), run(False)
    assert losses == pytest.approx(eager_losses, rel=1e-2)
    assert [event.step for event in rollbacks] == [event.step for event in eager_rollbacks] != []


def test_a_compiled_step_on_the_device_stays_compiled():
    model = train_compiled(torch.optim.AdamW, LRScheduleCallback(total=12), **CUDA)
    assert [lr for lr, _ in model.steps] == pytest.approx([0.01 * cosine(tick, 12) for tick in range(12)])
    assert model.compiler.frame_count <= 4


class Recurrent(Model):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(lr=0.01)
        self.lstm = nn.LSTM(8, 8, 2, dropout=0.5)

    def loss(self, batch):
        return super().loss([self.lstm(batch[0])[0], batch[1]])


@pytest.mark.parametrize("make", [lambda: LRRangeTestCallback(**SHORT), LRGuardCallback])
def test_an_rnn_with_dropout_keeps_its_bits(make):
    fit(plain := Recurrent(), [], max_epochs=5, **CUDA)
    fit(other := Recurrent(), make(), max_epochs=5, **CUDA)
    assert_same(other.state_dict(), plain.state_dict())


def test_a_test_in_mid_run_says_that_it_changes_the_dropout_of_cudnn():
    with one_warning("cuDNN keeps the random state"):
        fit(Recurrent(), LRRangeTestCallback(num_steps=5, method=lambda *_: 0.1, at_epochs=1), max_epochs=2, **CUDA)
