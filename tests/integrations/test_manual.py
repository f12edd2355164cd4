"""Each block of the guide to other libraries, as it is written."""

from pathlib import Path

import pytest
from lightning.pytorch import seed_everything
from torch import nn

from tests.helpers import no_warning
from tests.integrations.test_forecasting import time_series
from tests.integrations.test_other_loops import tiny_bert
from tests.manual import DOCS, blocks, readers_names

pytestmark = pytest.mark.integrations

PAGE = DOCS / "guides/other-libraries.md"


@pytest.mark.parametrize("code", blocks(PAGE), ids=range(len(blocks(PAGE))))
def test_a_block_trains_at_a_rate_that_moves(code, used, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    seed_everything(0)
    Path("trainer.yaml").write_text(*blocks(PAGE, "yaml"))
    names = readers_names() | {"net": nn.Linear(64, 10), "data": time_series()}
    names["bert"], names["rows"] = tiny_bert()
    with no_warning():
        exec(code, names)
    assert len(used) >= 40 and len(set(used)) > 10
