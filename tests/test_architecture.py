"""The layout of docs/architecture.md."""

import ast
import inspect
import re
import sys
from graphlib import TopologicalSorter
from importlib.metadata import requires

import pytest

import lightning_lrsched
from lightning_lrsched.callbacks._scheduling import SchedulingCallback
from tests.helpers import ROOT, python

PACKAGE = ROOT / "lightning_lrsched"
SOURCES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(PACKAGE.rglob("*.py"))
}
# Read from the page's table, so that the two cannot drift apart.
ROWS = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/architecture.md").read_text(encoding="utf-8").split("\n## ")[0], re.M)
LEVEL = {part: level for level, row in enumerate(ROWS) for part in re.findall(r"`(\w+)/?`", row)}
MAY_IMPORT = {"_arguments": [], "schedules": [], "range_test.suggest": ["numpy"], "range_test.rules": ["numpy"]}
MAY_IMPORT |= {"_guard.detector": ["numpy"], "_guard.history": ["numpy"]}


def imports(name):
    """Also those inside functions and for types alone."""
    for node in ast.walk(ast.parse(SOURCES[name].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(name):
    paths = [path.removeprefix("lightning_lrsched.") for path in imports(name) if path.startswith("lightning_lrsched.")]
    return {path if path in SOURCES else path.rpartition(".")[0] for path in paths}


@pytest.mark.parametrize("name", SOURCES)
def test_imports_point_up_the_table(name):
    part = name.partition(".")[0]
    for other in own_imports(name):
        assert other.partition(".")[0] == part or LEVEL[other.partition(".")[0]] < LEVEL[part], other
        if name.startswith("range_test.suggest"):
            assert other.startswith("range_test.suggest"), other


@pytest.mark.parametrize("name", SOURCES)
def test_other_libraries_stay_in_their_places(name):
    allowed = next((libraries for part, libraries in MAY_IMPORT.items() if name.startswith(part)), None)
    for imported in imports(name):
        top, *rest = imported.split(".")
        if top not in (*sys.stdlib_module_names, "lightning_lrsched"):
            assert allowed is None or top in allowed, imported
            if top in ("lightning", "pytorch_lightning") or any(piece.startswith("_") for piece in rest):
                assert name.startswith("_lightning.") or (name, top) == ("_restore.torch_private", "torch"), imported


def test_every_library_that_is_imported_is_declared():
    declared = {re.match(r"[\w-]+", line)[0] for line in requires("lightning-lrsched") if "extra ==" not in line}
    imported = {path.partition(".")[0] for name in SOURCES for path in imports(name)} - set(sys.stdlib_module_names)
    assert {name.replace("_", "-") for name in imported} - declared == {"lightning-lrsched"}


def test_there_is_no_import_circle():
    order = TopologicalSorter({name: own_imports(name) for name in SOURCES}).static_order()
    assert set(order) == set(SOURCES)


def test_only_the_owner_of_rates_touches_an_optimizers_groups():
    users = [name for name, path in SOURCES.items() if "param_groups" in path.read_text()]
    assert users and all(name.startswith("_core.rates.") for name in users), users


def test_every_hook_is_marked_as_an_override():
    for callback in (
        SchedulingCallback,
        *SchedulingCallback.__subclasses__()[:2],
        lightning_lrsched.LRGuardCallback,
        lightning_lrsched.LRRangeTestCallback,
    ):
        hooks = [hook for name, hook in vars(callback).items() if hasattr(callback.__base__, name) and name[0] != "_"]
        assert hooks and all(getattr(hook, "func", hook).__override__ for hook in hooks)


@pytest.mark.slow
def test_importing_loads_no_more_than_lightning_has():
    script = (
        "import sys, lightning; before = set(sys.modules); import lightning_lrsched;"
        "print([name for name in set(sys.modules) - before if name.startswith(('matplotlib', 'jsonargparse'))])"
    )
    assert "[]" in python("-c", script).splitlines()


def test_every_argument_of_a_curve_is_described():
    for curve in (getattr(lightning_lrsched.schedules, name) for name in lightning_lrsched.schedules.__all__):
        if issubclass(curve, lightning_lrsched.schedules.Schedule):
            described = re.findall(r"^ +(\w+): ", curve.__doc__.partition("Args:")[2], re.M)
            assert described == list(inspect.signature(curve).parameters), curve


def test_the_public_names():
    assert lightning_lrsched.__all__ == [
        "LRGuardCallback",
        "LRRangeTestCallback",
        "LRScheduleCallback",
        "Plateau",
        "RangeTestResult",
        "ValueScheduleCallback",
        "find_lr",
        "make_scheduler",
    ]
    for module in (lightning_lrsched, lightning_lrsched.schedules):
        assert [name for name in module.__all__ if ">>>" not in getattr(module, name).__doc__] == []
