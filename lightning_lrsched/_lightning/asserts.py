"""Keeping NaN from the range check of BCE. On a CUDA device that is an assert, which the process does not survive."""

import math
import threading
import traceback
from typing import Any

import torch
from torch import Tensor

from lightning_lrsched._restore.patches import Patches
from lightning_lrsched._restore.torch_private import KERNELS, script_as

_KERNEL = KERNELS.binary_cross_entropy
_LOCK = threading.Lock()
_USERS: list[Patches] = []  # of the fits that need the replacement now, which may overlap in threads


def let_nan_through_bce(patches: Patches, device: torch.device) -> None:
    """Until `patches` are undone, NaN gives a loss of NaN, as in other losses. Every other input keeps its bits.

    Watching the weights is not enough: finite ones can overflow on their way through the model.
    """
    if device.type != "cuda":  # elsewhere the check raises an ordinary error
        return
    with _LOCK:
        script_as(_bce, "aten::binary_cross_entropy")
        _USERS.append(patches)
        KERNELS.binary_cross_entropy = _bce
    patches.callback(_release, patches)


def is_bce_of_nan(error: BaseException) -> bool:
    """Return whether it is the error of that range check on a CPU, and NaN has caused it."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    if frame.f_code is not torch.nn.functional.binary_cross_entropy.__code__:
        return False
    return any(bool(frame.f_locals[name].isnan().any()) for name in ("input", "target"))


def _release(patches: Patches) -> None:
    with _LOCK:
        _USERS.remove(patches)
        if not _USERS:
            KERNELS.binary_cross_entropy = _KERNEL


def _bce(predicted: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():  # compiled code has no such check
        return _KERNEL(predicted, target, *args, **kwargs)
    bad_predictions, bad_targets = predicted.isnan(), target.isnan()
    loss = _KERNEL(predicted.masked_fill(bad_predictions, 0.5), target.masked_fill(bad_targets, 0), *args, **kwargs)
    is_bad = bad_predictions | bad_targets
    return loss.masked_fill(is_bad if loss.ndim else is_bad.any(), math.nan)
