"""What a checkpoint needs of torch's private API."""

from typing import Any

import torch
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from lightning_lrsched._restore.patches import Patches

LoaderIterator = _BaseDataLoaderIter


def gradient_hooks(tensor: torch.Tensor) -> list[dict[int, Any] | None]:
    """The tables of a tensor's backward hooks, which are None until the first one is registered."""
    return [tensor._backward_hooks, tensor._post_accumulate_grad_hooks]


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
