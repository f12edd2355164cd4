"""How much host memory this process can still take."""

import re
import sys
from pathlib import Path

_ASSUMED = 2**32  # bytes, on systems other than Linux
# Each limit, with the file or the field that holds how much of it is in use.
_CONTAINER = {"memory.max": "memory.current", "memory/memory.limit_in_bytes": "memory/memory.usage_in_bytes"}
_PROCESS = {"Max address space": "VmSize:", "Max data size": "VmData:"}


def free_memory() -> float:
    """Return the bytes that are left on the machine, under the limit of its container or job, and under `ulimit`."""
    if sys.platform != "linux":
        return _ASSUMED
    left = [1024 * _number(Path("/proc/meminfo"), "MemAvailable:")]
    for limit, used in _PROCESS.items():
        left.append(_number(Path("/proc/self/limits"), limit) - 1024 * _number(Path("/proc/self/status"), used, 0))
    for group in {line.split(":", 2)[2].lstrip("/") for line in _text(Path("/proc/self/cgroup")).splitlines()}:
        for folder in (Path(group), *Path(group).parents):
            for limit, used in _CONTAINER.items():
                root = Path("/sys/fs/cgroup", Path(limit).parent, folder)
                cache = _number(root / "memory.stat", "inactive_file", 0)  # which the kernel gives up when asked
                left.append(_number(root / Path(limit).name) - _number(root / Path(used).name, default=0) + cache)
    return min(left)


def _text(path: Path) -> str:
    return path.read_text() if path.exists() else ""


def _number(path: Path, label: str = "", default: float = float("inf")) -> float:
    found = re.search(rf"^{label}\s*(\d+)", _text(path), re.MULTILINE)
    return int(found[1]) if found else default
