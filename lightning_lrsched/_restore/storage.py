"""Where a snapshot keeps the contents of tensors: in host memory, or in a file. Never on the accelerator."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from typing_extensions import override

# Writes what was saved into a tensor. Unless told that it has changed, it leaves equal host memory untouched.
Loader = Callable[[torch.Tensor, bool], None]

_CHUNK = 2**22  # bytes read from the file at a time
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class MemoryStore:
    """One copy of each tensor in host memory."""

    def save(self, tensor: torch.Tensor) -> Loader:
        """Keep the tensor's contents, and no reference to the tensor."""
        copy = tensor.to("cpu", copy=True)
        return lambda target, has_changed: _put(target, copy, has_changed)

    def close(self) -> None:
        """Give up what is kept."""


class FolderStore(MemoryStore):
    """One file that has no name, so that it is gone when the process is, even after `kill -9`."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder).expanduser()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        except OSError as error:
            raise self._explained(error) from error

    def _explained(self, error: OSError) -> OSError:
        return OSError(
            error.errno,
            f"Cannot write a checkpoint to `checkpoint_dir` {str(self._folder)!r}: {error.strerror}."
            " Name another folder, or leave it out to use host memory",
        )

    @override
    def save(self, tensor: torch.Tensor) -> Loader:
        if not _is_plain(tensor) or tensor.numel() < 2:
            return super().save(tensor)
        try:
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(_bytes_of(tensor.cpu().contiguous()))
            self._file.flush()
        except OSError as error:
            raise self._explained(error) from error

        def load(target: torch.Tensor, has_changed: bool) -> None:
            self._file.seek(offset)
            for part in torch.split(target.view(-1), _CHUNK // target.itemsize) if target.is_contiguous() else [target]:
                host = torch.empty(part.shape, dtype=part.dtype, device="cpu")
                self._file.readinto(_bytes_of(host))
                _put(part, host, has_changed)

        return load

    @override
    def close(self) -> None:
        self._file.raw.close()  # below the buffer, whose flush would fail again on a full disk


def _put(target: torch.Tensor, saved: torch.Tensor, has_changed: bool) -> None:
    """Host memory may be a file's, or read-only. A device's is neither, and comparing would cost as much as writing."""
    if not has_changed and target.is_cpu:
        if _is_plain(target):
            has_changed = not torch.equal(_bits_of(target), _bits_of(saved))
        else:  # a sparse or quantized tensor changes only through operations that say so
            has_changed = target.layout == torch.strided and not target.is_quantized
        if not has_changed:
            return
    target.copy_(saved)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it is an ordinary strided tensor, and of no subclass."""
    return type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested


def has_memory(tensor: torch.Tensor) -> bool:
    """False once FSDP has freed a tensor's memory, or a CUDA graph's next replay has taken it back."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return True
    try:
        return tensor.is_meta or not tensor.numel() or tensor.untyped_storage().data_ptr() != 0
    except RuntimeError:
        return False


def _is_plain(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and not (tensor.is_quantized or tensor.is_conj() or tensor.is_neg())


def _bits_of(tensor: torch.Tensor) -> torch.Tensor:
    """As integers, for which NaN equals itself and -0.0 does not equal 0.0."""
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.view(_INTEGERS[real.itemsize])


def _bytes_of(tensor: torch.Tensor) -> Any:
    return tensor.view(-1).view(torch.uint8).numpy()
