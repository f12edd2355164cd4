"""FSDP and DeepSpeed themselves, on CPU ranks. Lightning refuses both there, and these subclasses get past that."""

import os
from contextlib import contextmanager
from importlib import import_module

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tests.guard.runs import Learner, Stream
from tests.helpers import fit, on_ranks
from tests.package import pl, strategies

FIVE = ["FSDP1", "FSDP1, frozen", "ZeRO 1", "ZeRO 2", "ZeRO 3"]
QUICK = ["DDP", "FSDP1, frozen"]


class CpuFsdp(strategies.FSDPStrategy):
    def _setup_model(self, model):
        options = {"mixed_precision": self.mixed_precision_config, "sharding_strategy": self.sharding_strategy}
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options, **self.kwargs)

    def lightning_module_state_dict(self):
        if self._state_dict_type == "sharded":
            return super().lightning_module_state_dict()
        return self.model.state_dict()  # offloading to the CPU, from the CPU, would keep views of freed memory


class CpuDeepSpeed(strategies.DeepSpeedStrategy):
    root_device = torch.device("cpu", 0)

    def setup_environment(self):
        strategies.DDPStrategy.setup_environment(self)

    def setup_distributed(self):
        import_module("deepspeed.ops").__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled
        # DeepSpeed asks for a processor with instructions for fp16. torch computes it on any.
        import_module("deepspeed.accelerator").get_accelerator().is_fp16_supported = lambda: True
        self.set_world_ranks()
        self._init_deepspeed_distributed()


def zero(stage, kind=CpuDeepSpeed, config=None, timeout=None, **options):
    """With small buckets. Stage 3 keeps the biases gathered, and not the matrices."""
    sizes = {"reduce_bucket_size": 200, "allgather_bucket_size": 200, "param_persistence_threshold": 20}
    config = {
        "train_micro_batch_size_per_gpu": 8,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {"stage": stage, **sizes, **options},
        **(config or {}),
    }
    return kind(config=config, **({"timeout": timeout} if timeout else {}))


def strategy_of(engine, **options):
    if engine.startswith("ZeRO"):
        offload = {"offload_optimizer": {"device": "cpu", "pin_memory": False}} if "offload" in engine else {}
        return zero(int(engine[5]), **offload, **options)
    if engine == "FSDP2":
        return strategies.ModelParallelStrategy(2, 1, save_distributed_checkpoint=False, **options)
    if engine == "DDP":
        return strategies.DDPStrategy(**options)
    # In one flat shard, the frozen layer is all that rank 0 holds.
    options |= {} if "frozen" in engine else {"auto_wrap_policy": {nn.Sequential}}
    options |= {"use_orig_params": False} if "flat" in engine else {}
    options |= {"sharding_strategy": "SHARD_GRAD_OP"} if "gradients only" in engine else {}
    return CpuFsdp(**options, **({"state_dict_type": "sharded"} if "sharded files" in engine else {}))


def cases(*engines, smoke=()):
    """Parametrize a test by engine. `.ci/run` includes the quick engines, and those in `smoke`."""

    def marks(engine):
        if engine in QUICK:
            return []
        kind = pytest.mark.integrations if engine.startswith("ZeRO") else pytest.mark.slow
        return [kind, pytest.mark.smoke] if engine in smoke else [kind]

    return pytest.mark.parametrize("engine", [pytest.param(engine, marks=marks(engine)) for engine in engines])


def require(engine):
    if engine.startswith("ZeRO"):
        os.environ["DS_ACCELERATOR"] = "cpu"
        import_module("deepspeed")  # so that the ranks start with it
    elif engine != "DDP" and not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this torch cannot run FSDP on a CPU")


def on_two(function, engine, *arguments, may_fail=False):
    """What each rank returns."""
    require(engine)
    found = on_ranks(2, function, engine, *arguments)
    assert may_fail or not any(isinstance(each, str) for each in found), "\n".join(map(str, found))
    return found


def rank():
    return int(os.environ.get("NODE_RANK") or os.environ["LOCAL_RANK"])


class Student(Learner):
    """With a batch norm and dropout. Its rates are read by `real_rates`."""

    def __init__(self, engine, lr=0.02, optimizer=torch.optim.Adam, is_noisy=True):
        norm = nn.LayerNorm if "FSDP1, bf16" in engine else nn.BatchNorm1d  # FSDP keeps a batch norm in float32
        super().__init__(optimizer, lr, norm if is_noisy else nn.Identity)
        self.engine = engine
        self.net[1].append(nn.Dropout(0.1 * is_noisy))
        self.net[0].requires_grad_("frozen" not in engine)

    def configure_model(self):
        for part in (self.net[0], self.net) if self.engine == "FSDP2" else ():
            fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        weights = self.trainer.model.parameters() if "flat" in self.engine else self.parameters()
        return self.make([weight for weight in weights if weight.requires_grad], self.rate)


class Losses(pl.Callback):
    """Those of the run. A test's batches do not reach it."""

    def __init__(self):
        self.values = []

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.values.append(float(outputs["loss"]))


@contextmanager
def real_rates():
    """The rate of each group at each update that an optimizer makes. ZeRO steps the groups one by one."""
    rates = []

    def note(optimizer, *_):
        rates.extend(float(group["lr"]) for group in optimizer.param_groups if group["params"])

    with register_optimizer_step_pre_hook(note):
        yield rates


def train(engine, callbacks, batches=8, model=None, strategy=None, data=None, **options):
    """The losses of a seeded fit, in which each rank has batches of its own."""
    pl.seed_everything(0)
    losses, data = Losses(), data or Stream(batches, seed=rank())
    if "bf16" in engine:
        options["precision"] = "bf16-true"
    if "fp16" in engine:
        options["plugins"] = [pl.plugins.DeepSpeedPrecision("16-true")]
    options = {"strategy": strategy or strategy_of(engine), "devices": 2, **options}
    fit(model or Student(engine), [losses, *callbacks], data, **options)
    return losses.values
