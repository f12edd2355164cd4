"""What is refused, and what the other ranks do when one of them fails."""

import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch

from lightning_lrsched import LRGuardCallback, LRRangeTestCallback, LRScheduleCallback, Plateau
from tests.guard.runs import Learner, Stream
from tests.helpers import KILLED, Model, fit, on_ranks
from tests.package import strategies
from tests.range_test.scenarios import SHORT
from tests.sharded.engines import Student, cases, on_two, rank, strategy_of, train, zero

RESTORING = [
    LRRangeTestCallback,
    LRGuardCallback,
    lambda: LRScheduleCallback("constant", plateau=Plateau("val_loss", restore_best=True)),
]


class Untouched(Model):
    def configure_optimizers(self):
        raise AssertionError("the refusal has come too late")


class OfItsOwn(strategies.ParallelStrategy):
    root_device = torch.device("cpu")

    def barrier(self, name=None):
        pass

    def broadcast(self, obj, src=0):
        return obj

    def reduce(self, tensor, *args, **kwargs):
        return tensor

    def model_to_device(self):
        pass


class OnXla(strategies.SingleDeviceStrategy):
    """torch_xla is not needed to name its device."""

    def setup_environment(self):
        self._root_device = torch.device("xla")


@pytest.mark.parametrize("make", RESTORING)
@pytest.mark.parametrize(("strategy", "name"), [(OfItsOwn, "OfItsOwn"), (OnXla, "XLA")])
def test_an_unknown_strategy_and_xla_are_refused_by_name(make, strategy, name):
    with pytest.raises(ValueError, match=f"cannot restore the state of {name}"):
        fit(Untouched(), make(), strategy=strategy())


def _refused(engine):
    nvme = {"device": "nvme", "nvme_path": "nvme"}
    for make in RESTORING:
        for options, name in [
            ({"offload_optimizer": nvme}, "NVMe offload"),
            ({"offload_param": nvme}, "NVMe offload"),
            ({"zenflow": {}}, "ZenFlow"),
        ]:
            with pytest.raises(ValueError, match=f"cannot restore the state of DeepSpeed's {name}"):
                train(engine, [make()], model=Untouched(), strategy=zero(3, **options))
    return Path("nvme").exists()


@cases("ZeRO 3")
def test_state_that_deepspeed_keeps_out_of_reach_is_refused_by_name(engine):
    assert on_two(_refused, engine) == [False, False]


class Fails(Student):
    """On rank 1, in the sweep. Rank 0 then waits in the engine's own collective, unless that is DDP."""

    def __init__(self, engine, fail):
        super().__init__(engine)
        self.fail = fail

    def training_step(self, batch, batch_idx):
        if batch_idx == 3 and rank() == 1:
            self.fail()
        return self.loss(batch)


def _divide():
    return 1 / 0


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


def _hang():
    while not Path("rank0.pt").exists():
        time.sleep(0.1)
    _die()


def _failing(engine, fail):
    strategy = strategy_of(engine, timeout=timedelta(seconds=15))
    train(engine, [LRRangeTestCallback(**SHORT)], model=Fails(engine, fail), strategy=strategy)


ENGINES = ("DDP", "FSDP1", "FSDP2", "ZeRO 2", "ZeRO 3")


@cases(*ENGINES)
def test_when_one_rank_raises_each_shows_its_error(engine):
    for text in on_two(_failing, engine, _divide, may_fail=True):
        assert "ZeroDivisionError: division by zero" in text and "in _divide" in text


@cases(*ENGINES)
def test_when_one_rank_is_killed_the_other_ends(engine):
    first, second = on_two(_failing, engine, _die, may_fail=True)
    assert second == KILLED and "by peer" in first.splitlines()[-1]


@pytest.mark.slow
def test_a_rank_that_hangs_is_given_up_after_the_strategys_timeout():
    first, _ = on_two(_failing, "DDP", _hang, may_fail=True)
    assert "Timed out waiting 15000ms" in first


def _without_an_interface(make):
    class Unplugged(Learner):
        def setup(self, stage):  # the strategy's own group, which NCCL would carry, is up by now
            os.environ["GLOO_SOCKET_IFNAME"] = "missing0"

    fit(Unplugged(), make(), Stream(4), strategy="ddp", devices=2)


@pytest.mark.parametrize("make", [LRRangeTestCallback, LRGuardCallback])
def test_a_side_group_that_cannot_connect_names_the_cure(make):
    for text in on_ranks(2, _without_an_interface, make):
        assert "set `GLOO_SOCKET_IFNAME` on each node" in text
