"""What goes wrong on an accelerator, where a CPU can show the cause. `test_gpu.py` has the rest."""

import math
import re
import traceback
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from lightning_lrsched import LRGuardCallback, LRRangeTestCallback, LRScheduleCallback, ValueScheduleCallback, find_lr
from lightning_lrsched._patches import Patches
from lightning_lrsched._torch_internals import allow_nan_in_bce
from tests.guard.runs import Learner, Stream, at, explode, guarded, poison
from tests.helpers import Model, X, cosine, fit, loader, on_ranks
from tests.package import CSVLogger, LearningRateMonitor, pl
from tests.range_test.scenarios import SHORT


class Operations(TorchDispatchMode):
    """Names each operation on tensors for which `matches(name, arguments, output)` holds."""

    def __init__(self, matches):
        super().__init__()
        self.matches, self.found = matches, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        output = None
        try:
            output = function(*args, **kwargs or {})
            return output
        finally:
            if self.matches(function.__name__, args, output):
                self.found.append(function.__name__)


class Vae(pl.LightningModule):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.encoder = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 16))
        self.decoder = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 64), nn.Sigmoid())

    def training_step(self, batch, batch_idx):
        mean, log_variance = self.encoder(batch).chunk(2, 1)
        output = self.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
        return (nn.BCELoss(reduction="sum")(output, batch) + divergence) / len(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)


def digits():
    return DataLoader(torch.tensor(load_digits().data / 16, dtype=torch.float32), 32, shuffle=True)


@pytest.mark.parametrize("seed", range(3))
def test_the_range_check_of_bce_ends_a_sweep_as_divergence(seed):
    test = LRRangeTestCallback(1e-4, 1e4, num_steps=30, trial_steps=15, early_stop_threshold=None, stop_after=True)
    fit(Vae(seed), test, digits(), max_epochs=20)
    assert test.result.stop_reason in ("error", "non_finite")
    assert 1e-3 <= test.result.suggestion <= 0.1  # in a plain loop, these rates end within 10% of the best loss


def test_the_guard_survives_the_range_check_of_bce():
    _, rollbacks, _ = guarded(at(45, poison), model=Vae(), data=digits(), max_epochs=2)
    assert [event.cause for event in rollbacks] == ["not finite"]


@pytest.mark.parametrize("value", [math.nan, 2.0])
def test_it_drops_a_nan_batch_there_but_does_not_hide_a_target_out_of_range(value):
    data, guard = digits(), LRGuardCallback()
    data.dataset[7] = value
    with nullcontext() if math.isnan(value) else pytest.raises(RuntimeError, match="between 0 and 1"):
        guarded(model=Vae(), data=data, guard=guard)
    assert (guard.spikes, guard.rollbacks) == (int(math.isnan(value)), [])


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_on_cuda_nan_is_kept_from_the_kernel_of_bce_and_other_inputs_keep_their_bits(reduction):
    def has_nan(name, arguments, _):
        return name.startswith("binary_cross_entropy.") and bool(arguments[0].isnan().any())

    bce = partial(nn.functional.binary_cross_entropy, target=torch.tensor([1.0, 0.3]), reduction=reduction)
    with Patches() as patches, Operations(has_nan) as asserts:
        allow_nan_in_bce(patches, torch.device("cuda"))
        good, bad = bce(torch.tensor([0.2, 0.9])), bce(torch.tensor([math.nan, 0.9]))
    assert asserts.found == [] and bad.isnan().sum() == 1 and torch.equal(good, bce(torch.tensor([0.2, 0.9])))


class Head(nn.Module):
    def forward(self, logits, target):
        return nn.functional.binary_cross_entropy(logits.sigmoid(), target)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_module_with_bce_can_be_scripted_meanwhile_and_afterwards():
    with Patches() as patches:
        allow_nan_in_bce(patches, torch.device("cuda"))
        first = torch.jit.script(Head())
    for head in (first, torch.jit.script(Head())):
        assert float(head(torch.zeros(1), torch.ones(1))) == pytest.approx(math.log(2))


@pytest.mark.parametrize(
    "options", [{}, {"updates_per_point": 3}, {"loss_source": "validation"}, {"budget": 120, "num_steps": 20}]
)
def test_no_batch_of_a_test_runs_on_broken_weights(options):
    """Any assert of the user's, such as that of `torch.multinomial`, is safe then."""
    seen = []

    class BreaksAtAHighRate(Learner):
        def loss(self, batch):
            seen.append(all(weight.isfinite().all() for weight in self.parameters()))
            return super().loss(batch)

        def on_train_batch_end(self, *_):
            if self.trainer.optimizers[0].param_groups[0]["lr"] > 0.03:
                seen.append("broken")
                self.net[0].bias.data[0] = -math.inf  # behind the ReLU, so no loss shows it

    test = LRRangeTestCallback(**{"min_lr": 1e-4, "num_steps": 20, "stop_after": True, **options})
    fit(BreaksAtAHighRate(), test, Stream(300), Stream(2))
    assert set(seen) == {True, "broken"} and test.result.stop_reason == "non_finite"


def test_a_sweep_waits_for_the_device_once_an_update(monkeypatch):
    reads, tolist = [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: reads.append(None) or tolist(tensor))

    def waits(points):
        reads.clear()
        test = LRRangeTestCallback(max_lr=0.1, num_steps=points, trials=0, stop_after=True)
        with Operations(lambda name, *_: name.startswith("_local_scalar_dense")) as items:
            fit(Learner(torch.optim.SGD), test, Stream(100), accumulate_grad_batches=2)
        return len(reads) + len(items.found)

    assert waits(30) - waits(10) == 20


def is_called_by_us():
    """Whether the innermost caller outside torch and the standard library is this package."""
    files = [frame.filename for frame in traceback.extract_stack() if frame.filename != __file__]
    return "lightning_lrsched" in next(file for file in reversed(files) if re.search(r"lightning|tests", file))


def scheduled_and_logged(model, *callbacks, **options):
    """Train for 200 updates in two epochs, with every kind of schedule and with a logger at each step."""
    schedule = LRScheduleCallback(
        total="12.8k samples", warmup=5, end_lr=1e-4, momentum=(0.9, 0.8), cool_down_before_stop=5
    )
    callbacks = [schedule, ValueScheduleCallback("optimizer.eps", 1e-8, warmup=3, interval="batch"), *callbacks]
    fit(model, callbacks, Stream(100), max_epochs=2, logger=CSVLogger("."), log_every_n_steps=1, **options)


def test_whole_steps_of_a_schedule_read_no_tensor():
    with Operations(lambda name, *_: name.startswith("_local_scalar_dense") and is_called_by_us()) as reads:
        scheduled_and_logged(Learner())
        assert reads.found == []
        fit(Model(lr=torch.tensor(0.1)), LRScheduleCallback(lr_scheduler="CosineAnnealingLR"))
    assert len(reads.found) >= 10  # one of the waits that the manual lists


def _collectives_of_the_manual_clock():
    schedule, groups, gather = LRScheduleCallback(interval="manual", total=5), [], torch.distributed.all_gather
    torch.distributed.all_gather = lambda rows, own, group=None: (groups.append(group), gather(rows, own, group))
    fit(Model(), schedule, loader(12), strategy="ddp", devices=2)
    return [group is None for group in groups]


def test_ranks_compare_their_positions_on_the_host_and_only_their_plans_on_the_device():
    assert on_ranks(2, _collectives_of_the_manual_clock) == [[True] + [False] * 6] * 2


class Replayed(Learner):
    """As under CUDA graphs, each step writes its loss to one place, and takes back the last step's gradients."""

    def __init__(self, is_automatic, is_replayed=True):
        super().__init__()
        self.automatic_optimization, self.is_replayed = is_automatic, is_replayed

    def training_step(self, batch, batch_idx):
        for weight in self.parameters() if self.is_replayed else ():
            if weight.grad is not None and batch_idx % self.trainer.accumulate_grad_batches == 0:
                gradient, weight.grad = weight.grad, None
                gradient.untyped_storage().resize_(0)
        loss = self.loss(batch)
        if self.is_replayed:
            loss.data = STATIC_OUTPUT.copy_(loss.detach())
        self.log("loss", loss)
        if not self.automatic_optimization:
            self.zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss


STATIC_OUTPUT = torch.zeros(())


@pytest.mark.parametrize("monitor", [None, "loss"])
@pytest.mark.parametrize("is_automatic", [True, False])
def test_the_next_replay_of_a_graph_spoils_nothing_that_was_kept(is_automatic, monitor):
    def run(is_replayed):
        test = LRRangeTestCallback(**SHORT, at_epochs=[0, 1], monitor=monitor, updates_per_point=2)
        model, guard = Replayed(is_automatic, is_replayed), LRGuardCallback(monitor=monitor)
        window = {"accumulate_grad_batches": 2} if is_automatic else {}
        guarded(test, at(65, explode), model=model, guard=guard, steps=120, max_epochs=2, **window)
        return [result.losses for result in test.results], guard.rollbacks, model.net[0].weight.tolist()

    found = run(True)
    assert found == run(False) and len(found[1]) == 1


class CompiledStep(Model):
    """`steps` has the rate and the first beta of each update."""

    def __init__(self, optimizer):
        super().__init__(optimizer, 0.01)
        self.automatic_optimization, self.compiler, self.steps = False, CompileCounterWithBackend("aot_eager"), []
        torch.compiler.reset()

    def configure_optimizers(self):
        optimizer = self.make(self.parameters(), self.rate)
        self.step = torch.compile(lambda: optimizer.step(), backend=self.compiler)
        return optimizer

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(loss := self.loss(batch))
        group = self.trainer.optimizers[0].param_groups[0]
        self.steps.append((float(group["lr"]), float(group.get("betas", [0])[0])))
        self.step()
        return loss


def check_compilations(model, most):
    if torch.__version__ < "2.7":
        pytest.skip("This torch guards every key of a param group, and so recompiles for each rate that we record.")
    assert model.compiler.frame_count <= most


def train_compiled(optimizer, *callbacks, **options):
    torch.manual_seed(0)
    model = CompiledStep(optimizer)
    fit(model, callbacks, loader(12, 32), **options)
    return model


def test_a_compiled_step_takes_each_rate_without_a_recompilation():
    model = train_compiled(torch.optim.SGD, LRScheduleCallback(total=12))
    assert [lr for lr, _ in model.steps] == pytest.approx([0.01 * cosine(tick, 12) for tick in range(12)], rel=1e-12)

    torch.manual_seed(0)
    fit(eager := Model(lr=0.01), LRScheduleCallback(), loader(12, 32))
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    check_compilations(model, 3)


def test_lightnings_rate_monitor_keeps_each_of_those_rates():
    monitor = LearningRateMonitor("step")
    train_compiled(torch.optim.SGD, LRScheduleCallback(total=12), monitor, logger=CSVLogger("."), log_every_n_steps=1)
    assert list(map(float, monitor.lrs["lr-SGD"])) == pytest.approx([0.01 * cosine(tick, 12) for tick in range(12)])


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"momentum": (0.95, 0.85), "total": 12}, {"lr_scheduler": partial(OneCycleLR, max_lr=0.01), "total": 12}],
)
def test_and_each_beta(options):
    model = train_compiled(torch.optim.AdamW, LRScheduleCallback(**options))
    torch.manual_seed(0)
    fit(eager := Model(torch.optim.AdamW, 0.01), LRScheduleCallback(**options), loader(12, 32))
    assert [beta for _, beta in model.steps] == pytest.approx([betas[0] for betas in eager.values("betas")])
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    check_compilations(model, 4)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="this torch cannot be told to leave one function eager")
def test_a_range_test_uses_up_none_of_the_compilations():
    test = LRRangeTestCallback(**SHORT)
    with_it, without = (
        train_compiled(torch.optim.SGD, test, max_epochs=4),
        train_compiled(torch.optim.SGD, max_epochs=4),
    )
    assert test.result.trials and with_it.compiler.frame_count == without.compiler.frame_count == 1
    torch.testing.assert_close(with_it.state_dict(), without.state_dict(), rtol=0, atol=0)


class ReplacesItsStep(Model):
    def configure_optimizers(self):
        torch.compiler.reset()
        optimizer = super().configure_optimizers()
        optimizer.step = torch.compile(optimizer.step, backend="eager")
        return optimizer


@pytest.mark.slow
def test_a_wrapped_scheduler_and_apply_on_an_optimizer_whose_step_is_replaced(recwarn):
    model, test = ReplacesItsStep(), LRRangeTestCallback(**SHORT, apply=True)
    fit(model, [test, LRScheduleCallback(lr_scheduler="CosineAnnealingLR")])
    assert model.lrs == pytest.approx([test.result.suggestion * cosine(tick, 10) for tick in range(10)])
    assert [str(each.message) for each in recwarn if "lru_cache" in str(each.message)] == []


def test_a_compiled_module_keeps_its_float_rate():
    model = Model()
    model.net.compile(backend="eager")
    trainer = fit(model, LRScheduleCallback())
    assert type(trainer.optimizers[0].param_groups[0]["lr"]) is float


def makes_float64(name, arguments, output):
    is_in_place = name.split(".")[0].endswith("_")
    return not is_in_place and any(getattr(each, "dtype", None) == torch.float64 for each in tree_leaves(output))


ROWS = list(zip(X.double().numpy(), X[:, 0].tolist(), strict=True))


@pytest.mark.parametrize("rows", [ROWS, [{"input": x, "y": np.float64(y)} for x, y in ROWS]], ids=["tuples", "dicts"])
def test_find_lr_makes_float64_only_for_a_model_that_has_it(rows):
    find = partial(find_lr, data=rows, device="cpu", **SHORT, trainer_kwargs={"enable_progress_bar": False})
    model = nn.Linear(8, 1)
    with Operations(makes_float64) as doubles:
        single = find(model)
    assert doubles.found == []
    assert find(model.double()).losses[:10] == pytest.approx(single.losses[:10], rel=1e-4)


def test_the_callbacks_make_no_float64():
    callbacks = [LRRangeTestCallback(budget=80, apply=True), LRScheduleCallback(total="9k samples"), at(65, poison)]
    with Operations(makes_float64) as doubles:
        _, rollbacks, _ = guarded(*callbacks, val=Stream(2), steps=100)
    assert doubles.found == [] and len(rollbacks) == 1


def _unmatched():
    class ReducesWithoutWaiting(Learner):
        """As NCCL does. Once the loss explodes, rank 1 raises ahead of the collective."""

        def training_step(self, batch, batch_idx):
            self.high += self.trainer.optimizers[0].param_groups[0]["lr"] > 0.2
            if self.high > 1 and self.global_rank == 1:
                raise ValueError("out of range")
            torch.distributed.all_reduce(torch.ones(1), group=self.group, async_op=True)
            return self.loss(batch) + 1e6 * self.high

        def on_fit_start(self):
            self.high, self.group = 0, torch.distributed.new_group()

    fit(ReducesWithoutWaiting(), LRRangeTestCallback(**SHORT), Stream(100), strategy="ddp", devices=2)


def test_a_collective_that_one_rank_has_missed_ends_the_run_with_that_ranks_error():
    first, second = on_ranks(2, _unmatched)
    assert "never joined" in first and "ValueError: out of range" in first and "ValueError: out of range" in second
