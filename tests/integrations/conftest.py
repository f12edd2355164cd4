"""Tests of heavy outside libraries. They import them inside each test, so that the other tests run without."""

import pytest
from torch.optim.optimizer import register_optimizer_step_pre_hook


@pytest.fixture
def used():
    """The first group's rate at every update in this process, those of a range test included."""
    rates = []
    with register_optimizer_step_pre_hook(lambda optimizer, *_: rates.append(optimizer.param_groups[0]["lr"])):
        yield rates
