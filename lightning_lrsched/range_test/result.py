"""Define the result of a range test, and convert it to and from JSON."""

import json
import math
import os
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import fsspec

from lightning_lrsched._arguments import (
    as_bool,
    as_choice,
    as_float,
    as_int,
    as_positive,
    as_str,
    check_version,
    optional,
)
from lightning_lrsched._reporting import RenderedFigure
from lightning_lrsched.range_test.figure import draw_result

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

FORMAT_VERSION = 3


class Trial(NamedTuple):
    """Describes a short run: its peak rate, the judged value (infinite if the run diverged) and its length."""

    lr: float
    loss: float
    updates: int


class Stage(NamedTuple):
    """Describes a round of `trials` trials of `updates` updates each, and the value that they were judged by."""

    trials: int
    updates: int
    judged_by: str
    monitor_mode: str


@dataclass(frozen=True)
class RangeTestResult:
    """Holds the outcome of one range test. In a notebook it shows its figure.

    >>> result = RangeTestResult(0.01, lrs=[0.001, 0.01, 0.1], losses=[2.0, 1.0, 9.0], smoothed=[2.0, 1.5, 4.0])
    >>> RangeTestResult.from_json(result.to_json()) == result
    True

    Attributes:
        suggestion: The suggested peak rate, or None if the curve allows none.
        good_range: The lowest and highest rate between which the best one should lie.
        stop_reason: Why the sweep ended: "completed", "diverged", "non_finite", "error" or "max_time".
        error: The text of the module's error, where one counted as divergence.
        warning: Why there is no suggestion, or what casts doubt on it.
        method: The rule that made the suggestion.
        lrs: The rate of each point, for the group with the largest base.
        losses: The raw value of each point.
        smoothed: The running average of `losses`, which the customary rules read.
        rules: Every rule's answer, by name.
        trials: The trials, in the order in which they ran.
        updates: The updates that the whole test made.
        epoch: The epoch at whose start the test ran.
        optimizer_idx: The optimizer that was tested, or a list of several.
        judged_by: The name of the value in `losses`.
        monitor_mode: "max" if a higher value is better, and otherwise "min".
        stages: The trials' lengths and judged values, in the order in which they ran.
        cost: The updates, plus a third of an update for each validation batch of the training batch's size.
        extrapolation: How many times longer the run is than the trials that the suggestion rests on, if that is known.
        advice: The larger budget that would be likely to change the suggestion, in a sentence.
        configured_lr: The peak rate that the run would have had without the test. None in a result of release 0.2.
        reliable: False if the test cannot tell good rates from bad. `warning` then says why.
        applied: Whether the suggestion has replaced the configured rate. None in a result of release 0.2.
    """

    suggestion: float | None
    good_range: tuple[float, float] | None = None
    stop_reason: str = "completed"
    error: str | None = None
    warning: str | None = None
    method: str = "auto"
    lrs: list[float] = field(default_factory=list, repr=False)
    losses: list[float] = field(default_factory=list, repr=False)
    smoothed: list[float] = field(default_factory=list, repr=False)
    rules: dict[str, float | None] = field(default_factory=dict, repr=False)
    trials: list[Trial] = field(default_factory=list, repr=False)
    updates: int = 0
    epoch: int = 0
    optimizer_idx: int | list[int] = 0
    judged_by: str = field(default="loss", repr=False)
    monitor_mode: str = field(default="min", repr=False)
    stages: Sequence[Stage] = field(default=(), repr=False)
    cost: float | None = field(default=None, repr=False)
    extrapolation: float | None = None
    advice: str | None = None
    configured_lr: float | None = None
    reliable: bool = True
    applied: bool | None = field(default=None, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"trials": list(map(tuple, self.trials)), "stages": list(map(tuple, self.stages))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        trials, stages = map(Trial._make, state["trials"]), map(Stage._make, state.get("stages", ()))
        vars(self).update(_with_reliable(state), trials=list(trials), stages=tuple(stages))

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draw the sweep and the trials, with the configured rate and the suggestion, and return the figure."""
        return draw_result(self, trials_by_stage(self), ax)

    def _repr_png_(self) -> bytes:
        return RenderedFigure(self.plot()).png

    def to_json(self) -> str:
        """Return strict JSON, in which a loss that is not finite is the text "nan", "inf" or "-inf"."""
        record = {"version": FORMAT_VERSION, **asdict(self)}
        record |= {name: list(map(_to_strict_json, record[name])) for name in ("losses", "smoothed")}
        record["trials"] = [trial._asdict() | {"loss": _to_strict_json(trial.loss)} for trial in self.trials]
        record["stages"] = [stage._asdict() for stage in self.stages]
        lines = [f"  {json.dumps(name)}: {json.dumps(value, allow_nan=False)}" for name, value in record.items()]
        return "{\n" + ",\n".join(lines) + "\n}\n"

    @classmethod
    def from_json(cls, text: str | bytes) -> "RangeTestResult":
        """Read what `to_json` wrote, in this release or an earlier one."""
        try:
            record = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"The range test result is not valid JSON; it may be truncated: {error}.") from error
        check_version("The range test result", record, FORMAT_VERSION)
        values = {}
        for name, read in _READERS[record["version"]].items():
            try:
                values[name] = read(name, record[name])
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                found = f"its `{name}` is {reprlib.repr(record[name])}" if name in record else f"it has no `{name}`"
                raise ValueError(f"The range test result is damaged or incomplete: {found}.") from error
        if not len(values["lrs"]) == len(values["losses"]) == len(values["smoothed"]):
            raise ValueError("The range test result is damaged: `lrs`, `losses` and `smoothed` differ in length.")
        if sum(stage.trials for stage in values.get("stages", ())) > len(values["trials"]):
            raise ValueError("The range test result is damaged: its `stages` hold more than its `trials`.")
        return cls(**_with_reliable(values))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "RangeTestResult":
        """Read a `result.json` from a local path or an fsspec URL."""
        filesystem, inner_path = fsspec.core.url_to_fs(os.fspath(path))
        return cls.from_json(filesystem.cat_file(inner_path))


def trials_by_stage(result: RangeTestResult) -> list[tuple[Stage, list[Trial]]]:
    """Return each stage with its trials. A result of version 1 has no stages, and was judged like its sweep."""
    left = iter(result.trials)
    staged = [(stage, list(islice(left, stage.trials))) for stage in result.stages]
    if rest := list(left):
        updates = max(trial.updates for trial in rest)
        staged.append((Stage(len(rest), updates, result.judged_by, result.monitor_mode), rest))
    return staged


def _with_reliable(values: dict[str, Any]) -> dict[str, Any]:
    """Add `reliable` to a result from before version 3. It is true if there is a suggestion and no warning."""
    return {"reliable": values["suggestion"] is not None and values["warning"] is None} | values


def _to_strict_json(value: float) -> Any:
    return value if math.isfinite(value) else str(value)


def _as_range(name: str, value: Any) -> tuple[float, float]:
    low, high = value
    return as_positive(name, low, high=as_positive(name, high)), float(high)


_as_count = partial(as_int, low=0)
_as_mode = partial(as_choice, choices=("min", "max"))
# For each version of the format, this holds the function that checks and converts each field.
_READERS: dict[int, dict[str, Callable[[str, Any], Any]]] = {}
_READERS[1] = {
    "suggestion": optional(as_positive),
    "good_range": optional(_as_range),
    "stop_reason": as_str,
    "error": optional(as_str),
    "warning": optional(as_str),
    "method": as_str,
    "lrs": lambda name, rates: [as_positive(name, rate) for rate in rates],
    **dict.fromkeys(("losses", "smoothed"), lambda name, losses: [float(loss) for loss in losses]),
    "rules": lambda name, rules: {rule: optional(as_positive)(name, rate) for rule, rate in rules.items()},
    "trials": lambda name, trials: [
        Trial(as_positive(name, trial["lr"]), float(trial["loss"]), _as_count(name, trial["updates"]))
        for trial in trials
    ],
    **dict.fromkeys(("updates", "epoch", "optimizer_idx"), _as_count),
}
_READERS[2] = _READERS[1] | {
    "judged_by": as_str,
    "monitor_mode": _as_mode,
    "stages": lambda name, stages: tuple(
        Stage(
            as_int(name, stage["trials"]),
            as_int(name, stage["updates"]),
            as_str(name, stage["judged_by"]),
            _as_mode(name, stage["monitor_mode"]),
        )
        for stage in stages
    ),
    **dict.fromkeys(("cost", "extrapolation"), optional(as_float)),
    "advice": optional(as_str),
    "optimizer_idx": lambda name, at: (
        [_as_count(name, each) for each in at] if isinstance(at, list) else _as_count(name, at)
    ),
}
_READERS[3] = _READERS[2] | {"configured_lr": optional(as_float), "reliable": as_bool, "applied": optional(as_bool)}
