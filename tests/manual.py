"""Read the manual's pages, and run their code."""

import re
import runpy

from torch import nn
from torch.utils.data import DataLoader

from tests.helpers import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def readers_names():
    """The objects that the manual takes to be the reader's own."""
    example = runpy.run_path(str(ROOT / "examples/digits.py"))
    return {
        "__name__": "manual",
        "model": example["Classifier"](lr=1e-3),
        "backbone": nn.Sequential(nn.Linear(64, 128), nn.ReLU()),
        "loader": DataLoader(example["digits"]()[0], 32, shuffle=True),
    }


def rates_before_and_after(imported, used):
    """Run the two programs of the section of `moving-over.md` that imports this name, and yield the rates of each."""
    module, *code = blocks(DOCS / "moving-over.md")
    before = next(index for index, block in enumerate(code) if f"import {imported}" in block)
    for program in code[before : before + 2]:
        used.clear()
        exec(module + program, readers_names())
        yield list(used)
