"""What the package needs of torch's private API."""

import inspect
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from lightning_lrsched._restore.patches import Patches

LoaderIterator = _BaseDataLoaderIter
KERNELS: Any = torch._C._nn  # where every alias of a function in `nn.functional` ends


def gradient_hooks(tensor: torch.Tensor) -> list[dict[int, Any] | None]:
    """The tables of a tensor's backward hooks, which are None until the first one is registered."""
    return [tensor._backward_hooks, tensor._post_accumulate_grad_hooks]


def is_compiled(module: torch.nn.Module) -> bool:
    """Return whether `torch.compile` has wrapped the module, one of its parts, or its `training_step`."""
    functions = [getattr(module, "training_step", None), *(part.forward for part in module.modules())]
    is_in_place = any(part._compiled_call_impl is not None for part in module.modules())
    return is_in_place or any(hasattr(function, "_torchdynamo_orig_callable") for function in functions)


def is_plain_tensor(value: Any) -> bool:
    """Return whether it is a dense, real tensor, and no stand-in of `vmap` or of a sharded model."""
    is_dense = type(value) is torch.Tensor and value.layout == torch.strided and not value.is_nested
    return is_dense and not value.is_complex() and not torch._C._functorch.is_functorch_wrapped_tensor(value)


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a `DTensor`, or the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def worker_iterator(loader: DataLoader[Any]) -> Any:
    """The iterator that holds a loader's persistent workers."""
    return loader._iterator


def detach_workers(patches: Patches, loader: DataLoader[Any]) -> None:
    """Make `iter(loader)` start workers of its own, and leave the persistent ones where they are."""
    patches.set(vars(loader), "persistent_workers", False)
    patches.set(vars(loader), "_iterator", None)


def step_eagerly(patches: Patches, optimizer: torch.optim.Optimizer) -> None:
    """A step is compiled eight times at most, and each restore, with its new state, would use up one of those."""
    types = import_module("torch._dynamo.types")
    if hasattr(types, "FrameExecStrategy"):  # since torch 2.7
        code, actions = inspect.unwrap(type(optimizer).step).__code__, types.FrameAction
        choose = partial(torch._C._dynamo.eval_frame.set_code_exec_strategy, code)
        patches.callback(choose, types.FrameExecStrategy(actions.DEFAULT, actions.DEFAULT))
        choose(types.FrameExecStrategy(actions.SKIP, actions.SKIP))


def version_of(tensor: torch.Tensor) -> int | None:
    """The count of writes in place. Those through `.data` or numpy are not in it."""
    return None if tensor.is_inference() else tensor._version


def batches_yielded(iterator: LoaderIterator) -> int:
    """How far a loader's iterator has come in this pass."""
    return iterator._num_yielded


def hook_tables(obj: Any) -> list[Any]:
    """The tables of a module's forward hooks, or of a tensor's backward hooks."""
    if isinstance(obj, torch.Tensor):
        return [table for table in gradient_hooks(obj) if table]
    return [obj._forward_pre_hooks, obj._forward_hooks] if isinstance(obj, torch.nn.Module) else []


def stored_values(tensor: torch.Tensor) -> torch.Tensor:
    """The numbers that this rank holds of a tensor, which may be sparse, for writing in place."""
    local = local_shard(tensor)
    return local._values() if local.is_sparse else local


def norms_at_once(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Compute each tensor's norm in one call, which on a GPU is one kernel."""
    return list(torch._foreach_norm(tensors))


def multiply_all(tensors: list[torch.Tensor], factor: torch.Tensor) -> None:
    """Multiply each tensor in place, with one call for each device."""
    for device in {tensor.device for tensor in tensors}:
        torch._foreach_mul_([tensor for tensor in tensors if tensor.device == device], factor.to(device))


def unscales_in_its_step(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the optimizer takes gradients that are still scaled, as fused optimizers do."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def buffer_table(module: torch.nn.Module) -> Any:
    """Where a module binds its own buffers."""
    return module._buffers


def lasting_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Those of them that a checkpoint holds. The others are caches, as a rule."""
    passing = getattr(module, "_non_persistent_buffers_set", ())
    return {name: buffer for name, buffer in module.named_buffers(recurse=False) if name not in passing}


def script_as(function: Any, operator: str) -> None:
    """Have TorchScript compile calls of a function, which must live for good, as calls of that operator."""
    if hasattr(torch.jit, "script"):  # which torch 2.16 lacks
        import_module("torch.jit._builtins")._register_builtin(function, operator)


def choose_cuda_device(index: int) -> None:
    """Unlike `set_device`, this takes no memory on a device that is not in use."""
    torch.cuda._maybe_exchange_device(index)
