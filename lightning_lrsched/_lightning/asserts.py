"""Keeping NaN from the range check of BCE. On a CUDA device that is an assert, which the process does not survive."""

import math
from typing import Any

import torch
from torch import Tensor

from lightning_lrsched._restore.patches import Patches
from lightning_lrsched._restore.torch_private import KERNELS, script_as

_KERNEL = KERNELS.binary_cross_entropy


def let_nan_through_bce(patches: Patches) -> None:
    """Until `patches` are undone, NaN gives a loss of NaN, as in other losses. Every other input keeps its bits.

    Watching the weights is not enough: finite ones can overflow on their way through the model.
    """
    script_as(_bce, "aten::binary_cross_entropy")
    patches.set(vars(KERNELS), "binary_cross_entropy", _bce)


def _bce(predicted: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():  # compiled code has no such check
        return _KERNEL(predicted, target, *args, **kwargs)
    bad_predictions, bad_targets = predicted.isnan(), target.isnan()
    loss = _KERNEL(predicted.masked_fill(bad_predictions, 0.5), target.masked_fill(bad_targets, 0), *args, **kwargs)
    is_bad = bad_predictions | bad_targets
    return loss.masked_fill(is_bad if loss.ndim else is_bad.any(), math.nan)
