"""Each block of docs/recipes.md, as it is written."""

import re
from pathlib import Path

import pytest
from lightning.pytorch import seed_everything
from torch import nn

from tests.helpers import ROOT, loader, no_warning
from tests.integrations.test_forecasting import time_series
from tests.integrations.test_other_loops import tiny_bert
from tests.test_examples import RECIPES, blocks

pytestmark = pytest.mark.integrations

TITLED = re.findall(r"^#+ ([^\n]+)\n(?:(?!^#).)*?^```python\n(.*?)^```", RECIPES.read_text("utf-8"), re.S | re.M)


@pytest.mark.parametrize(("title", "code"), TITLED, ids=[title for title, _ in TITLED])
def test_a_recipe_trains_at_a_rate_that_moves(title, code, used, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setenv("WANDB_MODE", "disabled")
    from digits import Classifier

    seed_everything(0)
    Path("trainer.yaml").write_text(*blocks(RECIPES, "yaml"))
    given = {"model": Classifier(), "net": nn.Linear(8, 2), "loader": loader(16, 32), "data": time_series()}
    given["bert"], given["rows"] = tiny_bert()
    with no_warning():
        exec(compile(code, title, "exec"), given | {"__name__": "docs"})
    assert len(used) >= 40 and len(set(used)) > 10 and len(TITLED) == len(blocks(RECIPES, "python"))
