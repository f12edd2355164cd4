"""Real gloo processes on loopback."""

import os
import signal
from pathlib import Path

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.fsdp import fully_shard

from lightning_lrsched import LRGuardCallback, LRScheduleCallback
from tests.guard.runs import Learner, Stream, at, explode, guarded, held_out_loss, kill, mislabel, nan_at, poison
from tests.helpers import fit, on_ranks, python
from tests.package import ModelCheckpoint, strategies
from tests.range_test.scenarios import digest
from tests.range_test.test_distributed import fsdp2


class Sharded(Learner):
    def configure_model(self):
        for part in (self.net[0], self.net):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


def rank():
    return int(os.environ["LOCAL_RANK"])


def _run(fault, is_sharded):
    faults = {"nan": poison, "explosion": explode, "collapse": kill}
    is_hit = fault in faults and (rank() == 1 or is_sharded)
    callbacks = [at(65, faults[fault] if is_hit else lambda _: None), LRScheduleCallback("constant")]
    model, rollbacks, _ = guarded(
        *callbacks,
        ModelCheckpoint("ckpt", every_n_train_steps=22),
        model=Sharded() if is_sharded else Learner(),
        data=Stream(220, seed=rank()),
        val=Stream(1),
        val_check_interval=55,
        strategy=fsdp2(2) if is_sharded else strategies.DDPStrategy(),
        devices=2,
    )
    weights = [each.full_tensor() if is_sharded else each for each in model.state_dict().values()]
    return rollbacks, model.lrs, digest(weights), float(model.trainer.callback_metrics["val_loss"])


@pytest.mark.parametrize(
    ("fault", "is_sharded"),
    [("nan", False), ("explosion", False), ("collapse", False), ("explosion", True)],
)
def test_all_ranks_go_back_together_and_stay_equal(fault, is_sharded):
    if is_sharded and not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this torch cannot run FSDP2 on a CPU")
    first, second = on_ranks(2, _run, fault, is_sharded)
    assert first == second, first
    assert len(first[0]) == 1 and first[1][-1] == 0.01 and first[3] < 0.4 and len(list(Path("ckpt").iterdir())) == 1


def _power_sgd(fault):
    class Compressed(Learner):
        def on_train_start(self):
            state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
            self.trainer.strategy.model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)

    data = Stream(200, nan_at(lambda index: index == 65 and fault == "a nan batch"), rank())
    faults = [at(65, poison)] * (fault == "nan weights")
    options = {"strategy": strategies.DDPStrategy(), "devices": 2}
    model, rollbacks, _ = guarded(*faults, model=Compressed(), data=data, **options)
    return len(rollbacks), held_out_loss(model) < 0.4


@pytest.mark.parametrize(("fault", "rollbacks"), [("nan weights", 1), ("a nan batch", 0)])
def test_the_errors_that_power_sgd_carries_lose_their_nan(fault, rollbacks):
    assert on_ranks(2, _power_sgd, fault) == [(rollbacks, True)] * 2


def _saves_in_doubt():
    data, saver = (
        Stream(200, mislabel(lambda index: index >= 64), rank()),
        ModelCheckpoint("ckpt", every_n_train_steps=3),
    )
    model, *told = guarded(saver, data=data, strategy=strategies.DDPStrategy(), devices=2)
    return len(model.lrs), told


def test_the_ranks_stay_in_step_though_only_the_first_adds_a_good_state_to_checkpoints():
    assert on_ranks(2, _saves_in_doubt) == [(200, [[], []])] * 2


def _signalled():
    class Signalled(Learner):
        """Each rank gets the signal at another place, as under SLURM."""

        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 25 and rank() == 0:
                signal.raise_signal(signal.SIGUSR2)

        def training_step(self, batch, batch_idx):
            if batch_idx == 25 and rank() == 1:
                signal.raise_signal(signal.SIGUSR2)
            return self.loss(batch)

    model = Signalled()
    signal.signal(signal.SIGUSR2, lambda *_: model.trainer.save_checkpoint("signal.ckpt"))
    guarded(model=model, steps=50, strategy=strategies.DDPStrategy(), devices=2)
    return len(model.lrs), Path("signal.ckpt").exists()


def test_a_signals_handler_can_save_a_checkpoint():
    assert on_ranks(2, _signalled) == [(50, True)] * 2


def _harder_data(is_sharded):
    def run(*guard):
        model, data = Sharded() if is_sharded else Learner(), Stream(200, mislabel(lambda t: t >= 80), rank())
        fit(model, guard, data, strategy=fsdp2(3) if is_sharded else strategies.DDPStrategy(), devices=3)
        return digest(model.state_dict())

    guard = LRGuardCallback()
    return run(guard) == run(), guard.rollbacks


@pytest.mark.slow
@pytest.mark.parametrize("is_sharded", [False, True])
def test_trying_the_old_weights_leaves_no_trace_on_three_ranks(is_sharded):
    if is_sharded and not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this torch cannot run FSDP2 on a CPU")
    assert on_ranks(3, _harder_data, is_sharded) == [(True, [])] * 3


SPAWNS = """
from tests.guard.runs import Learner, guarded, poison

class Breaks(Learner):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == 25:
            poison(self.trainer)

if __name__ == "__main__":
    _, rollbacks, _ = guarded(model=Breaks(), steps=40, strategy="ddp_spawn", devices=2)
    print("Steps", [event.step for event in rollbacks])
"""


@pytest.mark.slow
def test_the_process_that_spawns_the_ranks_gets_the_list():
    Path("spawns.py").write_text(SPAWNS)
    assert "Steps [30]" in python("spawns.py")
