import os

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

os.environ.update(OMP_NUM_THREADS="1", MASTER_ADDR="127.0.0.1")
torch.set_num_threads(1)


def pytest_addoption(parser):
    packages = ["lightning.pytorch", "pytorch_lightning"]
    parser.addoption("--lightning", choices=packages, default=packages[0], help="the package that the tests train with")


def pytest_configure(config):
    os.environ["TESTED_LIGHTNING"] = config.getoption("--lightning")


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    environment = dict(os.environ)
    yield
    os.environ.clear()  # Lightning leaves its seed and ranks there
    os.environ.update(environment)


@pytest.fixture
def used():
    """The first group's rate at every update in this process, those of a range test included."""
    rates = []
    with register_optimizer_step_pre_hook(lambda optimizer, *_: rates.append(optimizer.param_groups[0]["lr"])):
        yield rates


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        kind = marker.args[0] if marker.args else "cuda"
        if not getattr(torch, kind).is_available():
            pytest.skip(f"no {kind.upper()} device")
