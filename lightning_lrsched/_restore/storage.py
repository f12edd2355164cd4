"""Where a snapshot keeps the contents of tensors: in host memory, or in a file. Never on the accelerator."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


class MemoryStore:
    """One copy of each tensor in host memory."""

    def save(self, tensor: torch.Tensor) -> Callable[[], Any]:
        """Keep the tensor's contents. Returns the function that writes them back into it."""
        copy = tensor.to("cpu", copy=True)
        return lambda: tensor.copy_(copy)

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
            f"Cannot write the range test's checkpoint to `checkpoint_dir` {str(self._folder)!r}: {error.strerror}."
            " Name another folder, or leave it out to use host memory",
        )

    def save(self, tensor: torch.Tensor) -> Callable[[], Any]:
        is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        if not is_plain or tensor.is_quantized or tensor.is_conj() or tensor.numel() < 2:
            return super().save(tensor)
        try:
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(_bytes_of(tensor.cpu().contiguous()))
            self._file.flush()
        except OSError as error:
            raise self._explained(error) from error

        def load() -> None:
            is_direct = tensor.is_cpu and tensor.is_contiguous()
            host = tensor if is_direct else torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            self._file.seek(offset)
            self._file.readinto(_bytes_of(host))
            if not is_direct:
                tensor.copy_(host)

        return load

    def close(self) -> None:
        self._file.raw.close()  # below the buffer, whose flush would fail again on a full disk


def _bytes_of(tensor: torch.Tensor) -> Any:
    return tensor.view(-1).view(torch.uint8).numpy()
