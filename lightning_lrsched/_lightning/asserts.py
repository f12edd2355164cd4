"""Keeping NaN from the range check of BCE. On a CUDA device that is an assert, which the process does not survive."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_lrsched._restore.patches import Patches


def let_nan_through_bce(patches: Patches) -> None:
    """Until `patches` are undone, NaN gives a loss of NaN, as in other losses. Every other input keeps its bits.

    Watching the weights is not enough: finite ones can overflow on their way through the model.
    """
    kernels = torch._C._nn  # where every alias of the function ends
    patches.set(vars(kernels), "binary_cross_entropy", partial(_bce, kernels.binary_cross_entropy))


def _bce(kernel: Any, predicted: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():  # compiled code has no such check
        return kernel(predicted, target, *args, **kwargs)
    bad_predictions, bad_targets = predicted.isnan(), target.isnan()
    loss = kernel(predicted.masked_fill(bad_predictions, 0.5), target.masked_fill(bad_targets, 0), *args, **kwargs)
    is_bad = bad_predictions | bad_targets
    return loss.masked_fill(is_bad if loss.ndim else is_bad.any(), math.nan)
