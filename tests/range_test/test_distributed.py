"""Real gloo processes on loopback."""

import os

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.fsdp import fully_shard

from lightning_lrsched import LRRangeTestCallback
from tests.helpers import fit, loader, on_ranks
from tests.package import strategies
from tests.range_test.scenarios import CALLS, SHORT, Gan, Net, Scenario, differences
from tests.range_test.test_sweep import Scripted


class Hooked(Net):
    def on_fit_start(self):
        self.trainer.model.register_comm_hook(None, default_hooks.fp16_compress_hook)


class SometimesUnused(Net):
    def __init__(self):
        super().__init__()
        self.late = torch.nn.Parameter(torch.ones(()))

    def step(self, batch, batch_idx):
        return self.loss(batch) * (self.late if batch_idx else 1)


class Sharded(Net):
    def configure_model(self):
        for part in (self.net[0], self.net):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


class BornSharded(Sharded):
    def configure_model(self):
        self.net.to("meta")
        super().configure_model()
        self.net.to_empty(device="cpu")
        self.net[1].reset_running_stats()
        for parameter in self.net.parameters():
            parameter.data.to_local().normal_(0, 0.3)


def raising(base):
    class RaisesOnOneRank(base):
        """As a range check does once the loss explodes."""

        def step(self, batch, batch_idx):
            loss = self.loss(batch)
            if CALLS[-1] > 0.2 and self.global_rank == 1 and len(CALLS) < SHORT["num_steps"] + 1:
                if CALLS[-2] > 0.2:
                    raise ValueError("out of range")
                return loss + 1e6
            return loss

    return RaisesOnOneRank


def setup(model=Net, ranks=2, strategy=None, test=None, accumulation=1, **arguments):
    def trainer():
        chosen = strategy(ranks) if strategy else strategies.DDPStrategy(**arguments)
        return {"strategy": chosen, "devices": ranks, "accumulate_grad_batches": accumulation, "max_epochs": 3}

    return ranks, Scenario(
        model, lambda: loader(8 * ranks * accumulation, shuffle=True), trainer=trainer, test=test or {}
    )


def fsdp2(ranks):
    return strategies.ModelParallelStrategy(ranks, 1, save_distributed_checkpoint=False)


SETUPS = {
    "three ranks, twice": setup(ranks=3, test={"at_epochs": [0, 1]}),
    "static graph": setup(static_graph=True),
    "a communication hook": setup(Hooked),
    "unused parameters": setup(SometimesUnused, find_unused_parameters=True),
    "bucket views and accumulation": setup(gradient_as_bucket_view=True, accumulation=2),
    "a GAN": setup(Gan, test={"monitor": "d_loss"}, find_unused_parameters=True),
    "validation loss": setup(test={"loss_source": "validation"}),
    "a budget": setup(test={"budget": 80}),
    "an error on one rank": setup(raising(Net), ranks=3),
    "FSDP2": setup(Sharded, strategy=fsdp2, test={"checkpoint_dir": "scratch"}),
    "FSDP2, a budget": setup(Sharded, strategy=fsdp2, test={"budget": 80}),
    "FSDP2, uneven shards born on the meta device": setup(BornSharded, ranks=3, strategy=fsdp2),
    "FSDP2, an error on one rank": setup(raising(Sharded), strategy=fsdp2),
}


def _differences(name):
    changed, result = differences(SETUPS[name][1])
    return changed, result.to_json(), len(result.trials), result.error


@pytest.mark.parametrize("name", SETUPS)
def test_ranks_agree_and_keep_no_trace(name):
    if "FSDP2" in name and not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this torch cannot run FSDP2 on a CPU")
    first, *others = on_ranks(SETUPS[name][0], _differences, name)
    assert first[0] == [], first
    assert all(other == first for other in others)
    assert first[2:] == (2, "ValueError: out of range" if "error" in name else None)


class OneRankDiverges(Scripted):
    def value(self, lr, batch, batch_idx):
        return 1e6 if self.global_rank == 1 and lr > 0.005 else self.global_rank - lr


def _one_rank_diverges():
    folder = f"scratch{os.environ['LOCAL_RANK']}"
    callback = LRRangeTestCallback(num_steps=17, checkpoint_dir=folder)
    fit(OneRankDiverges(), callback, strategy="ddp", devices=2)
    return callback.result, os.listdir(folder)


def test_both_stop_when_only_one_diverges():
    first, second = on_ranks(2, _one_rank_diverges)
    result, files = first
    assert first == second and files == []
    assert result.stop_reason == "diverged" and result.lrs[-1] == pytest.approx(0.1)
    assert result.losses[:10] == pytest.approx([0.5 - lr for lr in result.lrs[:10]])


@pytest.mark.parametrize("stop_after", [False, True])
@pytest.mark.slow
def test_the_result_comes_back_from_spawned_processes(stop_after):
    callback = LRRangeTestCallback(**SHORT, stop_after=stop_after, apply=True)
    fit(Net(), callback, loader(16, 32), strategy="ddp_spawn", devices=2)
    assert callback.result == type(callback.result).load("lr_range_test/result.json")
    assert len(callback.result.lrs) >= 10
