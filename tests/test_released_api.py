"""A program written against a release keeps working: its names, their paths, and their arguments."""

import json
import pkgutil
import re
from importlib.metadata import version

import pytest

from lightning_lrsched import LRRangeTestCallback, LRScheduleCallback, __version__
from tests.helpers import FIXTURES, ROOT
from tests.stored_runs import parameters_of

RELEASED = {
    f"{file.parent.name} {path}": entry
    for file in sorted(FIXTURES.glob("v*/api.json"))
    for path, entry in json.loads(file.read_text()).items()
}


@pytest.mark.parametrize("path", RELEASED)
def test_a_released_name_keeps_its_paths_and_arguments(path):
    found, released = pkgutil.resolve_name(path.split()[1]), RELEASED[path]
    if "defined_in" in released:  # the path that pickles and configs hold
        assert pkgutil.resolve_name(f"{released['defined_in']}:{found.__name__}") is found
    now = parameters_of(found)
    # The changelog has the upgrade step for these two defaults.
    changed = {"max_lr": "None", "trials": "None"} if found is LRRangeTestCallback else {}
    expected = [[name, kind, changed.get(name, default)] for name, kind, default in released["parameters"]]
    positional = [parameter for parameter in expected if parameter[1] == "POSITIONAL_OR_KEYWORD"]
    assert now[: len(positional)] == positional
    assert [parameter for parameter in expected if parameter not in now] == []


def test_the_released_members_and_state_keys():
    schedule, test = LRScheduleCallback(optimizer_idx=1), LRRangeTestCallback()
    assert (schedule.last_lr, schedule.last_momentum, schedule.schedulers) == ([], [], [])
    assert (schedule.interval, schedule.optimizer_idx) == ("step", 1)
    assert (test.result, test.results, test.optimizer_idx) == (None, [], 0)
    assert schedule.state_key == "LRScheduleCallback{'optimizer_idx': 1}"
    assert test.state_key == "LRRangeTestCallback{'optimizer_idx': 0}"


def test_the_version_is_the_installed_one_and_heads_the_changes():
    newest = re.search(r"^## (\d.+)", (ROOT / "docs/changes.md").read_text(encoding="utf-8"), re.M)[1]
    assert __version__ == version("lightning-lrsched") == newest
