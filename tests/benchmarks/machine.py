"""Check a machine with the `gpu` tests and the performance benchmark: python -m tests.benchmarks.machine [name ...]"""

import argparse
import os
import platform
import subprocess
import sys
from collections import Counter
from importlib.metadata import version

import torch

from tests.benchmarks.performance import BENCHMARKS, choose


def devices():
    names = Counter(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
    return ", ".join(f"{count} x {name}" for name, count in names.items())


def passes(*arguments):
    """Each in a process of its own, since an assert on the device ends all use of it."""
    return subprocess.run([sys.executable, "-m", *arguments]).returncode == 0


def main():
    names = choose(argparse.ArgumentParser(description=__doc__), BENCHMARKS)
    print(f"Device: {devices() or ('MPS' if torch.mps.is_available() else 'no CUDA device')}")
    print(f"Host: {platform.system()} on {platform.machine()}, {os.cpu_count()} cores")
    print(
        f"Python {platform.python_version()}, torch {torch.__version__}, Lightning {version('lightning')}", flush=True
    )
    has_a_device = torch.cuda.is_available() or torch.mps.is_available()
    tests_pass = has_a_device and passes("pytest", "-m", "gpu", "-q", "-rs")
    failed = [name for name in names if not passes("tests.benchmarks.performance", name)]
    verdict = "passed" if tests_pass else "FAILED" if has_a_device else "not run, for want of a device"
    print(f"The gpu tests: {verdict}. Benchmarks that failed: {', '.join(failed) or 'none'}.")
    return 0 if tests_pass and not failed else 1


if __name__ == "__main__":
    sys.exit(main())
