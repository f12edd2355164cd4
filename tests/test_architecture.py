"""The import direction of docs/architecture.md."""

import ast
import sys

import pytest

import lightning_lrsched
from tests.helpers import ROOT, python

PACKAGE = ROOT / "lightning_lrsched"
SOURCES = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in sorted(PACKAGE.rglob("*.py"))}
LAYERS = [
    ["_arguments"],
    ["schedules"],
    ["_groups", "_compat", "_plot"],
    ["_updates", "_trainer", "_loggers"],
    ["scheduling", "range_test"],
    ["_plain_module"],
    ["find", "cli"],
    ["__init__"],
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}
NUMPY_ONLY = [f"range_test.{name}" for name in ("curve", "rules", "reading", "search", "divergence")]


def imports(name):
    for node in ast.walk(ast.parse(SOURCES[name].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("name", SOURCES)
def test_imports_point_down_and_private_ones_are_in_one_module(name):
    part = name.partition(".")[0]
    for imported in imports(name):
        top, *rest = imported.split(".")
        if top == "lightning_lrsched":
            assert rest[0] == part or LEVEL[rest[0]] < LEVEL[part], imported
            assert name not in NUMPY_ONLY or ".".join(rest[:2]) in NUMPY_ONLY, imported
        elif top not in sys.stdlib_module_names:
            assert part not in ("schedules", "_arguments") and (name not in NUMPY_ONLY or top == "numpy"), imported
            assert name == "_compat" or not any(piece.startswith("_") for piece in rest), imported


def test_importing_loads_no_more_than_lightning_has():
    script = (
        "import sys, lightning; before = set(sys.modules); import lightning_lrsched;"
        "print([name for name in set(sys.modules) - before if name.startswith(('matplotlib', 'jsonargparse'))])"
    )
    assert python("-c", script).strip().endswith("[]")


def test_the_public_names():
    assert lightning_lrsched.__all__ == [
        "LRRangeTestCallback",
        "LRScheduleCallback",
        "Plateau",
        "RangeTestResult",
        "find_lr",
    ]
    for module in (lightning_lrsched, lightning_lrsched.schedules):
        assert [name for name in module.__all__ if ">>>" not in getattr(module, name).__doc__] == []
