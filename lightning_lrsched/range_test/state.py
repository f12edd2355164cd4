"""Hold the state of `LRRangeTestCallback`, and convert it to and from a checkpoint."""

import math
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lightning_lrsched._arguments import check_fields, check_version
from lightning_lrsched._optim.carryover import BaseLRChange
from lightning_lrsched.range_test.apply import AppliedLR
from lightning_lrsched.range_test.hyperparameters import ModuleLRs
from lightning_lrsched.range_test.result import RangeTestResult

STATE_VERSION = 3  # no release wrote version 2


@dataclass
class RangeTestState:
    """Holds the results of a run's tests, and the changes that `apply` has made.

    Attributes:
        module_lrs: The values that were written to the module.
        applied: An `AppliedLR` for each tested optimizer that has groups that no `LRScheduleCallback` schedules.
        built_at: The largest base rate of those groups, as `configure_optimizers` built them.
    """

    results: list[RangeTestResult] = field(default_factory=list)
    module_lrs: ModuleLRs = field(default_factory=dict)
    applied: dict[int, AppliedLR] = field(default_factory=dict)
    built_at: dict[int, float] = field(default_factory=dict)

    def applied_lrs(self) -> list[float]:
        # A result of release 0.2 does not say whether it was applied.
        return [result.suggestion for result in self.results if result.suggestion and result.applied is not False]

    def state_dict(self) -> dict[str, Any]:
        changes = {index: each.change for index, each in self.applied.items() if each.change.current}
        applied = {index: {"built_at": each.built_at, "applied": each.current} for index, each in changes.items()}
        results = [result.to_json() for result in self.results]
        return {"version": STATE_VERSION, "results": results, "module_rates": self.module_lrs, "applied": applied}

    def load_state_dict(self, data: Mapping[str, Any]) -> None:
        """Load the state of this or an earlier release. Raise an error that names a damaged field."""
        what = "The checkpoint's `LRRangeTestCallback` state"
        check_version(what, data, STATE_VERSION)
        data = {**data, "applied": {}} if data["version"] == 1 else data
        check_fields(what, data, {"results": list, "module_rates": dict, "applied": dict})
        checks = {
            "results": all(isinstance(text, str) for text in data["results"]),
            "module_rates": all(map(_are_lrs, data["module_rates"].values())),
            "applied": all(
                _are_lrs(each) and each.keys() == {"built_at", "applied"} for each in data["applied"].values()
            ),
        }
        for name, is_valid in checks.items():
            if not is_valid:
                raise ValueError(f"{what} is damaged: its `{name}` is {reprlib.repr(data[name])}.")
        self.results = list(map(RangeTestResult.from_json, data["results"]))
        self.module_lrs = data["module_rates"]
        changes = {index: BaseLRChange(each["built_at"], each["applied"]) for index, each in data["applied"].items()}
        self.applied = {index: AppliedLR(change) for index, change in changes.items()}


def _are_lrs(values: Any) -> bool:
    return isinstance(values, dict) and all(
        isinstance(lr, (int, float)) and 0 <= lr < math.inf for lr in values.values()
    )
