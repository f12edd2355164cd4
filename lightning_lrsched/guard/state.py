"""Define the guard's settings, and its state, which outlasts a fit and goes into checkpoints."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from lightning_lrsched._arguments import check_fields, check_version
from lightning_lrsched._optim.selector import GroupSelector
from lightning_lrsched._snapshot.storage import Folder
from lightning_lrsched._snapshot.walk import NeverSaved
from lightning_lrsched.guard.detector import COLUMNS, History

STATE_VERSION = 2

_DESCRIPTION = "The checkpoint's `LRGuardCallback` state"
# The fields of each version of the stored state, with their types.
_NUMBER, _NONE = (int, float), type(None)
_ROLLBACK = {"step": int, "to_step": int, "cause": str, "factor": _NUMBER, "lr": _NUMBER}
_HISTORY = {"rows": list, "start": (*_NUMBER, _NONE), "age": int, "not_finite": int}
_COMMON = {"rollbacks": list, "history": _HISTORY, "bases": dict}
_VERSION_1 = _COMMON | {"sieves": bool, "spare": (str, _NONE), "spare_step": int}
_VERSION_2 = _COMMON | {"lr_scale": _NUMBER, "spike_steps": list, "norm_levels": dict, "ignored_rise": _NUMBER}
_VERSION_2 |= {"history": _HISTORY | {"start_norm": _NUMBER}, "good": (dict, _NONE)}


@dataclass(frozen=True)
class Settings:
    """Holds the arguments of `LRGuardCallback`, checked and converted."""

    factor: float
    max_rollbacks: int
    monitor: str | None
    checkpoint_dir: Folder | None
    selector: GroupSelector
    detect_jumps: bool
    spike_threshold: float | None


@dataclass(frozen=True)
class Rollback:
    """Describes one return to an earlier state.

    Attributes:
        step: The Trainer's `global_step` when the guard acted.
        to_step: The `global_step` of the state that the guard restored.
        cause: What the guard saw: "not finite", "explosion", "jump" or "collapse".
        factor: What the guard multiplied the learning rate by.
        lr: The largest base learning rate afterwards.
    """

    step: int
    to_step: int
    cause: str
    factor: float
    lr: float


@NeverSaved.register
@dataclass
class GuardState:
    """Holds what the guard knows of a run. The fields are the keys of the callback's `state_dict`.

    Attributes:
        bases: For each optimizer's index, its largest base lr before the first cut and after the last cut.
        lr_scale: The product of the cuts that are in force.
        spike_steps: The `global_step` before each update whose gradient was scaled down or dropped.
        norm_levels: The spike filter's recent gradient norms.
        ignored_rise: Rises of the loss up to this size are no failures, because cuts did not change them.
        good: In a checkpoint that may be broken, an earlier state to go back to. See `checkpoints.py`.
    """

    rollbacks: list[Rollback] = field(default_factory=list)
    history: History = field(default_factory=History)
    bases: dict[int, list[float]] = field(default_factory=dict)
    lr_scale: float = 1.0
    spike_steps: list[int] = field(default_factory=list)
    norm_levels: dict[str, list[float]] = field(default_factory=dict)
    ignored_rise: float = 0.0
    good: dict[str, Any] | None = None

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {
            "version": STATE_VERSION,
            "rollbacks": list(map(asdict, self.rollbacks)),
            "history": history_to_dict(self.history),
            "bases": dict(self.bases),
            "spike_steps": list(self.spike_steps),
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "GuardState":
        """Read the state of this or an earlier release, or raise if a field is missing or wrong."""
        check_version(_DESCRIPTION, data, STATE_VERSION)
        check_fields(_DESCRIPTION, data, _VERSION_1 if data["version"] == 1 else _VERSION_2)
        events = {str(index): event for index, event in enumerate(data["rollbacks"])}
        check_fields(_DESCRIPTION, events, dict.fromkeys(events, _ROLLBACK), "rollbacks.")
        data = _from_version_1(data) if data["version"] == 1 else data
        state = cls(**{name: data[name] for name in _VERSION_2})
        state.rollbacks = [Rollback(**event) for event in events.values()]
        state.history = history_from_dict(data["history"])
        state.bases, state.spike_steps = dict(state.bases), list(state.spike_steps)
        return state


def history_to_dict(history: History) -> dict[str, Any]:
    return vars(history) | {"rows": history.rows.tolist()}


def history_from_dict(data: Mapping[str, Any]) -> History:
    rows = np.reshape(np.array(data["rows"], float), (-1, COLUMNS))
    return History(rows, data["start"], data["age"], data["not_finite"], data["start_norm"])


def _from_version_1(data: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a state of version 1, which kept the good state in a second file."""
    file = data["spare"]
    # Version 1 did not measure updates. They count as large if a failure was suspected, so that there is a file.
    rows = [[*row, 0.0, float(file is not None), 1.0] for row in data["history"]["rows"]]
    return GuardState().to_dict() | {
        "history": {**data["history"], "rows": rows, "start_norm": 0.0},
        "bases": data["bases"],
        "lr_scale": float(np.prod([event["factor"] for event in data["rollbacks"]])),
        "good": None if file is None else {"step": data["spare_step"], "file": file},
    }
