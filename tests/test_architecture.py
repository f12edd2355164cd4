"""Rules for the whole package. `lint-imports` checks the layers, from the contracts in pyproject.toml."""

import inspect
import re
import sys
from importlib.metadata import requires

import grimp
import pytest

import lightning_lrsched
from tests.helpers import python


def test_the_declared_libraries_are_those_that_are_imported():
    graph = grimp.build_graph("lightning_lrsched", include_external_packages=True, cache_dir=None)
    imported = {name.partition(".")[0] for name in graph.modules} - {*sys.stdlib_module_names, "lightning_lrsched"}
    declared = {re.match(r"[\w-]+", line)[0] for line in requires("lightning-lrsched") if "extra ==" not in line}
    assert {name.replace("_", "-") for name in imported} == declared - {
        "pytorch-lightning"
    }  # which is imported by its name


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
