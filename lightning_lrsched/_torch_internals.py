"""Wrap the parts of torch's private API that several modules need."""

import math
import threading
import traceback
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.utils.data.dataloader import _BaseDataLoaderIter

from lightning_lrsched._patches import Patches

LoaderIterator = _BaseDataLoaderIter

_KERNELS: Any = torch._C._nn  # every alias of a function in `nn.functional` ends up here
_TORCH_BCE = _KERNELS.binary_cross_entropy
_BCE_LOCK = threading.Lock()
_BCE_USERS: list[Patches] = []  # fits may overlap in threads


def gradient_hooks(tensor: torch.Tensor) -> list[dict[int, Any] | None]:
    """Return the tables of a tensor's backward hooks, which are None until the first hook is registered."""
    return [tensor._backward_hooks, tensor._post_accumulate_grad_hooks]


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's part of a `DTensor`, or any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def tensor_version(tensor: torch.Tensor) -> int | None:
    """Return the number of in-place writes. Writes through `.data` or numpy are not counted."""
    return None if tensor.is_inference() else tensor._version


def stored_values(tensor: torch.Tensor) -> torch.Tensor:
    """Return the values that this rank stores of a tensor, which may be sparse, for writing in place."""
    local = local_shard(tensor)
    return local._values() if local.is_sparse else local


def persistent_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the module's own buffers that a checkpoint holds. The others are caches, as a rule."""
    left_out = getattr(module, "_non_persistent_buffers_set", ())
    return {name: buffer for name, buffer in module.named_buffers(recurse=False) if name not in left_out}


def allow_nan_in_bce(patches: Patches, device: torch.device) -> None:
    """On CUDA, make binary cross-entropy return NaN for an input of NaN, until `patches` are undone.

    torch's range check is a device-side assert there, which the process does not survive. Checking the weights is not
    enough, since finite weights can overflow in the forward pass. On other devices the check raises an ordinary error.
    """
    if device.type != "cuda":
        return
    with _BCE_LOCK:
        if hasattr(torch.jit, "script"):  # torch 2.16 has no TorchScript
            import_module("torch.jit._builtins")._register_builtin(_bce_with_nan, "aten::binary_cross_entropy")
        _BCE_USERS.append(patches)
        _KERNELS.binary_cross_entropy = _bce_with_nan
    patches.callback(_restore_bce, patches)


def _restore_bce(patches: Patches) -> None:
    with _BCE_LOCK:
        _BCE_USERS.remove(patches)
        if not _BCE_USERS:
            _KERNELS.binary_cross_entropy = _TORCH_BCE


def is_bce_of_nan(error: BaseException) -> bool:
    """Return whether NaN has made binary cross-entropy's range check raise this error."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    if frame.f_code is not torch.nn.functional.binary_cross_entropy.__code__:
        return False
    return any(bool(frame.f_locals[name].isnan().any()) for name in ("input", "target"))


def _bce_with_nan(predicted: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():  # compiled code has no such check
        return _TORCH_BCE(predicted, target, *args, **kwargs)
    bad_predictions, bad_targets = predicted.isnan(), target.isnan()
    loss = _TORCH_BCE(predicted.masked_fill(bad_predictions, 0.5), target.masked_fill(bad_targets, 0), *args, **kwargs)
    is_bad = bad_predictions | bad_targets
    return loss.masked_fill(is_bad if loss.ndim else is_bad.any(), math.nan)
