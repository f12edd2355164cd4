"""Save and restore tensors, with their storage, flags and gradients."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter

from lightning_lrsched._snapshot.storage import MemoryStore, has_memory, is_dense
from lightning_lrsched._torch_internals import gradient_hooks, local_shard, tensor_version

Undo = Callable[[], Any]
_LAZY = (UninitializedParameter, UninitializedBuffer)

# Larger arrays in a data source or a mapped file are assumed to be read-only data.
MAX_DATA_ARRAY_BYTES, _MAX_DATA_BYTES = 2**20, 2**24  # for one array, and for all arrays together


class CopyLimit:
    """Decides which arrays are small enough to copy."""

    def __init__(self) -> None:
        self._data_bytes = 0

    def allows(self, size: int, in_data: bool, borrowed_at: int | None = None) -> bool:
        """Return whether to copy an array. `borrowed_at` is its address, if its memory may be a mapped file."""
        if size > MAX_DATA_ARRAY_BYTES and borrowed_at and any(borrowed_at in place for place in self._mapped_files):
            return False
        if in_data:
            if size > MAX_DATA_ARRAY_BYTES or self._data_bytes + size > _MAX_DATA_BYTES:
                return False
            self._data_bytes += size
        return True

    @cached_property
    def _mapped_files(self) -> list[range]:
        """Return the addresses of mapped files. Only Linux lists them; elsewhere their arrays are copied."""
        ranges = []
        with suppress(OSError):
            for line in Path("/proc/self/maps").read_bytes().splitlines():
                addresses, rights, *_, path = line.split(maxsplit=5)
                is_shared_memory = path.startswith(b"/dev/shm/torch_") or path.endswith(b"(deleted)")
                if path.startswith(b"/") and not is_shared_memory and not rights.startswith(b"rw-p"):
                    ranges.append(range(*(int(address, 16) for address in addresses.split(b"-"))))
        return ranges


class TensorSnapshot:
    """Saves the tensors of one `Snapshot`, which describes the arguments."""

    def __init__(self, store: MemoryStore | None, limit: CopyLimit, contents_only: bool) -> None:
        self._store, self._limit, self._contents_only = store, limit, contents_only
        self._to_store: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._with_gradients: list[tuple[torch.Tensor, torch.Tensor]] = []
        # Storages are restored first, since a gradient is only accepted once its tensor has the old dtype again.
        self.undo_storages: list[Undo] = []
        self.undo: list[Undo] = []
        self.devices: set[torch.device] = set()

    def save(self, tensor: torch.Tensor, in_data: bool, is_trained: bool = False) -> bool:
        """Save the tensor, and return False if its contents are too large to copy."""
        self.devices.add(tensor.device)
        local = local_shard(tensor)
        if not (isinstance(tensor, _LAZY) or has_memory(local)):
            return True
        # `.data` is a view that autograd does not watch, and it outlives an assignment to `tensor.data`.
        contents = local.data
        if local is tensor and (is_dense(contents) or isinstance(tensor, _LAZY)):
            self.undo_storages.append(partial(_restore_storage, tensor, type(tensor), contents))
        if isinstance(tensor, _LAZY):
            self.undo.append(partial(setattr, tensor, "grad", None))
            return True
        if tensor.is_leaf and not (tensor.is_inference() or self._contents_only):
            hooks = [set(table or ()) for table in gradient_hooks(tensor)]
            self.undo.append(partial(_reset_autograd, tensor, tensor.requires_grad, hooks))
            self._save_gradient(tensor, in_data)
        if self._store is None or contents.is_meta:
            return True
        may_be_mapped = _is_borrowed(contents) and not (tensor.requires_grad or is_trained)
        size = contents.numel() * contents.itemsize
        if not self._limit.allows(size, in_data, contents.data_ptr() if may_be_mapped else None):
            return False
        self._to_store.append((tensor, contents))
        return True

    def store_contents(self, scratch: Sequence[torch.Tensor]) -> None:
        """After the last `save`, store each piece of memory once. The memory of `scratch` comes back as zeros."""
        self._store_gradients()
        self.undo += [each.zero_ for each in scratch]
        layouts, widest = set(), {_storage(each): _span(each) for each in scratch}
        # The largest first, because DeepSpeed or FSDP keeps its weights as views of a flat buffer.
        for tensor, contents in sorted(self._to_store, key=lambda pair: -pair[1].numel()):
            if is_dense(contents):
                stored = widest.get(_storage(contents), range(0))
                is_covered = _lies_within(contents, stored) and local_shard(tensor) is tensor
                if is_covered or _layout(contents) in layouts:
                    continue
                layouts.add(_layout(contents))
                if contents.is_contiguous():
                    widest.setdefault(_storage(contents), _span(contents))
            self._save_contents(tensor, contents)

    def _save_contents(self, tensor: torch.Tensor, contents: torch.Tensor) -> None:
        assert self._store is not None
        if is_dense(contents):
            contents = contents[tuple(slice(None if stride else 1) for stride in contents.stride())]  # undo `expand`
        elif contents.layout != torch.strided:
            contents = tensor  # a sparse tensor's `.data` would get new indices and leave the tensor's as they are
        load, version, is_inference = self._store.save(contents), tensor_version(tensor), tensor.is_inference()
        # A new version spares the comparison, but may stem from other memory that the tensor pointed at meanwhile.
        is_borrowed = _is_borrowed(contents)

        def undo() -> None:
            if not has_memory(contents):
                return
            with torch.inference_mode(is_inference), torch.no_grad():
                load(contents, not is_borrowed and tensor_version(tensor) != version)
                # FSDP2 may move a shard into padded or pinned memory in its first forward pass.
                if (shard := local_shard(tensor)) is not tensor and shard.data_ptr() != contents.data_ptr():
                    shard.data.copy_(contents)

        self.undo.append(undo)

    def _save_gradient(self, tensor: torch.Tensor, in_data: bool) -> None:
        grad = tensor.grad if tensor.grad is None or has_memory(tensor.grad) else None
        can_rebuild = grad is not None and is_dense(local_shard(grad)) and _is_gradient_for(grad, tensor)
        if grad is not None and can_rebuild and self._store is not None:
            self._with_gradients.append((tensor, grad))
            return
        if grad is not None:
            self.save(grad, in_data)
        self.undo.append(partial(_set_gradient, tensor, grad))

    def _store_gradients(self) -> None:
        """Store the gradients without keeping them alive, which would cost the device a second set."""
        owners: dict[Any, torch.Tensor] = {}
        for tensor, grad in sorted(self._with_gradients, key=lambda pair: -pair[1].numel()):
            owner = owners.setdefault((_storage(grad), grad.dtype), tensor) if is_dense(grad) else tensor
            whole = owner.grad
            if owner is not tensor and whole is not None and whole.is_contiguous() and _lies_within(grad, _span(whole)):
                offset = int(grad.storage_offset() - whole.storage_offset())
                self.undo.append(partial(_view_gradient, tensor, owner, grad.stride(), offset))
            else:
                self._store_gradient(tensor, grad)
        self._with_gradients = []

    def _store_gradient(self, tensor: torch.Tensor, grad: torch.Tensor) -> None:
        assert self._store is not None
        original, load = weakref.ref(grad), self._store.save(local_shard(grad).data)

        def undo() -> None:
            kept = original()
            if kept is None or not has_memory(kept) or not _is_gradient_for(kept, tensor):
                tensor.grad = None
                kept = torch.empty_like(tensor)
            load(local_shard(kept).data, True)
            _set_gradient(tensor, kept)

        self.undo.append(undo)


def _is_borrowed(tensor: torch.Tensor) -> bool:
    """Return whether the tensor's memory belongs to numpy, a buffer or a file."""
    return is_dense(tensor) and not tensor.untyped_storage().resizable()


def _is_gradient_for(grad: torch.Tensor, tensor: torch.Tensor) -> bool:
    same = (grad.shape, grad.dtype, grad.device) == (tensor.shape, tensor.dtype, tensor.device)
    return same and not grad.requires_grad and getattr(grad, "placements", None) == getattr(tensor, "placements", None)


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.dtype, tensor.data_ptr(), tensor.shape, tensor.stride()


def _storage(tensor: torch.Tensor) -> tuple[torch.device, int]:
    return tensor.device, tensor.untyped_storage().data_ptr()


def _span(tensor: torch.Tensor) -> range:
    """Return the addresses from the tensor's first element to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize)


def _lies_within(tensor: torch.Tensor, addresses: range) -> bool:
    span = _span(tensor)
    return addresses.start <= span.start and span.stop <= addresses.stop


def _view_gradient(tensor: torch.Tensor, owner: torch.Tensor, stride: tuple[int, ...], offset: int) -> None:
    assert owner.grad is not None
    tensor.grad = owner.grad.as_strided(tensor.shape, stride, owner.grad.storage_offset() + offset)


def _restore_storage(tensor: torch.Tensor, kind: type, contents: torch.Tensor) -> None:
    """Undo a move, a cast, a resize, or the initialization of a lazy parameter."""
    if issubclass(kind, _LAZY):
        if type(tensor) is not kind:
            tensor.grad = None
            tensor.data, tensor.__class__ = contents, kind
    elif has_memory(contents) and _layout(tensor.data) != _layout(contents):
        tensor.data = contents


def _set_gradient(tensor: torch.Tensor, grad: torch.Tensor | None) -> None:
    if tensor.grad is not grad:
        tensor.grad = grad


def _reset_autograd(tensor: torch.Tensor, requires_grad: bool, hooks: list[set[int]]) -> None:
    if not tensor.is_leaf:  # a buffer that was updated in place from a value with a graph
        tensor.detach_()
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad_(requires_grad)
    for table, kept in zip(gradient_hooks(tensor), hooks, strict=True):
        if table:
            for key in set(table) - kept:
                del table[key]
