"""What differs between strategies: who makes the updates, and where the state is kept."""

from torch.optim import Optimizer

from lightning_lrsched._lightning.engines.base import Engine
from lightning_lrsched._lightning.engines.fsdp1 import Fsdp1
from lightning_lrsched._lightning.engines.zero import Zero
from lightning_lrsched._lightning.flavour import Trainer

__all__ = ["Engine", "engine_of", "optimizers_of", "require_restorable"]


class _Fsdp2(Engine):
    is_sharded = True


class _Unknown(Engine):
    @property
    def obstacle(self) -> str:
        return type(self._strategy).__name__


# By name, since Lightning's two packages each have their own. The nearest base class decides.
_BY_STRATEGY: dict[str, type[Engine]] = {
    "SingleDeviceStrategy": Engine,
    "DDPStrategy": Engine,
    "ModelParallelStrategy": _Fsdp2,
    "FSDPStrategy": Fsdp1,
    "DeepSpeedStrategy": Zero,
    "SingleDeviceXLAStrategy": _Unknown,
    "XLAStrategy": _Unknown,
}


_KINDS: dict[type, type[Engine]] = {}  # not `functools.cache`, of which a compiled step warns


def _kind_for(strategy: type) -> type[Engine]:
    names = (base.__name__ for base in strategy.__mro__ if "lightning" in base.__module__)
    return next((_BY_STRATEGY[name] for name in names if name in _BY_STRATEGY), _Unknown)


def engine_of(trainer: Trainer) -> Engine:
    """It holds no state, and is cheap to make."""
    kind: type = type(trainer.strategy)
    return (_KINDS.get(kind) or _KINDS.setdefault(kind, _kind_for(kind)))(trainer)


def optimizers_of(trainer: Trainer) -> list[Optimizer]:
    """`trainer.optimizers`, without an engine's wrappers."""
    return engine_of(trainer).optimizers


def require_restorable(trainer: Trainer, who: str, cure: str) -> None:
    """Refuse a set-up that keeps state where a snapshot cannot put it back."""
    if (obstacle := engine_of(trainer).obstacle) is not None:
        raise ValueError(
            f"{who} cannot restore the state of {obstacle}. It works on one device, and under DDP, FSDP and DeepSpeed"
            f" with the state on the devices or in host memory. {cure}"
        )
