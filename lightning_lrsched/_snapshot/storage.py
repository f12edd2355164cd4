"""Keep copies of tensors in host memory or in a file, and never on the accelerator."""

import os
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from typing_extensions import override

# Takes a tensor and whether it is known to have changed, and writes the saved contents into the tensor.
Loader = Callable[[torch.Tensor, bool], None]

Folder = str | os.PathLike[str]

_CHUNK_BYTES = 2**22  # read from the file at a time
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class MemoryStore:
    """Keeps one copy of each tensor in host memory."""

    def save(self, tensor: torch.Tensor) -> Loader:
        """Keep the tensor's contents, and no reference to the tensor."""
        copy = tensor.to("cpu", copy=True)
        return lambda target, has_changed: _copy_if_changed(target, copy, has_changed)

    def close(self) -> None:
        """Free the copies."""


class FolderStore(MemoryStore):
    """Keeps the copies in one file without a name, which is gone when the process is, even after `kill -9`."""

    def __init__(self, folder: Folder) -> None:
        self._folder = Path(folder).expanduser()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        except OSError as error:
            raise self._with_advice(error) from error

    def _with_advice(self, error: OSError) -> OSError:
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
            raise self._with_advice(error) from error

        def load(target: torch.Tensor, has_changed: bool) -> None:
            self._file.seek(offset)
            size = _CHUNK_BYTES // target.itemsize
            for part in torch.split(target.view(-1), size) if target.is_contiguous() else [target]:
                host = torch.empty(part.shape, dtype=part.dtype, device="cpu")
                self._file.readinto(_bytes_of(host))
                _copy_if_changed(part, host, has_changed)

        return load

    @override
    def close(self) -> None:
        self._file.raw.close()  # below the buffer, whose flush would fail again on a full disk


def _copy_if_changed(target: torch.Tensor, saved: torch.Tensor, has_changed: bool) -> None:
    """Copy `saved` into `target`. Host memory is compared first, because it may be read-only or a mapped file."""
    if not has_changed and target.is_cpu:
        if _is_plain(target):
            has_changed = not torch.equal(_bits_of(target), _bits_of(saved))
        else:  # a sparse or quantized tensor changes only through operations that raise its version
            has_changed = target.layout == torch.strided and not target.is_quantized
        if not has_changed:
            return
    target.copy_(saved)


def is_dense(tensor: torch.Tensor) -> bool:
    """Return whether the tensor is an ordinary strided tensor, and of no subclass."""
    return type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested


def has_memory(tensor: torch.Tensor) -> bool:
    """Return False once FSDP has freed a tensor's memory, or a CUDA graph's next replay has taken it back."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return True
    try:
        return tensor.is_meta or not tensor.numel() or tensor.untyped_storage().data_ptr() != 0
    except RuntimeError:
        return False


def _is_plain(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and not (tensor.is_quantized or tensor.is_conj() or tensor.is_neg())


def _bits_of(tensor: torch.Tensor) -> torch.Tensor:
    """View the tensor as integers, for which NaN equals itself and -0.0 does not equal 0.0."""
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.view(_INTEGERS[real.itemsize])


def _bytes_of(tensor: torch.Tensor) -> Any:
    return tensor.view(-1).view(torch.uint8).numpy()


_ASSUMED_FREE_BYTES = 2**32  # on systems other than Linux
# Each limit, with the file or the field that holds how much of it is in use.
_CGROUP_LIMITS = {"memory.max": "memory.current", "memory/memory.limit_in_bytes": "memory/memory.usage_in_bytes"}
_PROCESS_LIMITS = {"Max address space": "VmSize:", "Max data size": "VmData:"}


def free_memory() -> float:
    """Return the bytes that are left on the machine, under the limit of its container or job, and under `ulimit`."""
    if sys.platform != "linux":
        return _ASSUMED_FREE_BYTES
    left = [1024 * _read_number(Path("/proc/meminfo"), "MemAvailable:")]
    for limit, used in _PROCESS_LIMITS.items():
        in_use = 1024 * _read_number(Path("/proc/self/status"), used, 0)
        left.append(_read_number(Path("/proc/self/limits"), limit) - in_use)
    for group in {line.split(":", 2)[2].lstrip("/") for line in _read_text(Path("/proc/self/cgroup")).splitlines()}:
        for folder in (Path(group), *Path(group).parents):
            for limit, used in _CGROUP_LIMITS.items():
                root = Path("/sys/fs/cgroup", Path(limit).parent, folder)
                cache = _read_number(root / "memory.stat", "inactive_file", 0)  # which the kernel gives up when asked
                in_use = _read_number(root / Path(used).name, default=0) - cache
                left.append(_read_number(root / Path(limit).name) - in_use)
    return min(left)


def _read_text(path: Path) -> str:
    return path.read_text() if path.exists() else ""


def _read_number(path: Path, label: str = "", default: float = float("inf")) -> float:
    found = re.search(rf"^{label}\s*(\d+)", _read_text(path), re.MULTILINE)
    return int(found[1]) if found else default
