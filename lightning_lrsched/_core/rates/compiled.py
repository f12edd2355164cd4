"""A compiled step is compiled again for each new float in its groups, and after eight of those it runs eagerly."""

from typing import Any

import torch
from torch.optim import Adam, AdamW, Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from lightning_lrsched._core.rates.groups import Groups

_OURS: Any = WeakIdKeyDictionary()  # the tensors that stand in for a float rate


def has_been_compiled(rates: Groups) -> bool:
    """The compiler marks the weights of an optimizer that it has traced. Those of a module get another mark."""
    for weight in rates.optimizer.param_groups[0]["params"]:
        return getattr(weight, "_dynamo_static_input_type", None) == "guarded"
    return False


def keep_in_tensors(rates: Groups, with_momentum: bool) -> None:
    """Where torch's own step takes a tensor. They stay on the host, and in the precision of a float."""
    if not _has_torchs_step(rates.whole):
        return
    for group in rates.optimizer.param_groups:
        if group.get("foreach") and not group.get("capturable", True):  # Adam refuses tensors there
            continue
        if not isinstance(rate := group["lr"], torch.Tensor) or rate in _OURS:
            # A new one each time, since `LearningRateMonitor` keeps those that it has seen.
            group["lr"] = _as_tensor(float(rate))
            _OURS[group["lr"]] = None
        if with_momentum and isinstance(rates.whole, (Adam, AdamW)):
            group["betas"] = tuple(map(_as_tensor, group["betas"]))


def _has_torchs_step(optimizer: Optimizer) -> bool:
    return type(optimizer).step.__module__.startswith("torch.optim.")


def _as_tensor(value: float | torch.Tensor) -> torch.Tensor:
    return value if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=torch.float64, device="cpu")
