"""The guard's checked arguments, and its state, which outlasts a fit and goes into checkpoints."""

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

_WHAT = "The checkpoint's `LRGuardCallback` state"
_NUMBER, _NOTHING = (int, float), type(None)
_ROLLBACK = {"step": int, "to_step": int, "cause": str, "factor": _NUMBER, "lr": _NUMBER}
_HISTORY = {"rows": list, "start": (*_NUMBER, _NOTHING), "age": int, "not_finite": int}
_COMMON = {"rollbacks": list, "history": _HISTORY, "bases": dict}
_VERSION_1 = _COMMON | {"sieves": bool, "spare": (str, _NOTHING), "spare_step": int}
_VERSION_2 = _COMMON | {"lr_scale": _NUMBER, "spike_steps": list, "norm_levels": dict, "ignored_rise": _NUMBER}
_VERSION_2 |= {"history": _HISTORY | {"start_norm": _NUMBER}, "good": (dict, _NOTHING)}


@dataclass(frozen=True)
class Settings:
    """The arguments of `LRGuardCallback`, checked and converted."""

    factor: float
    max_rollbacks: int
    monitor: str | None
    checkpoint_dir: Folder | None
    selector: GroupSelector
    detect_jumps: bool
    spike_threshold: float | None


@dataclass(frozen=True)
class Rollback:
    """One return to an earlier state.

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
    """All that the guard knows of a run.

    Attributes:
        bases: For each optimizer that was cut, its largest base rate before the first cut and after the last.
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

    def as_data(self) -> dict[str, Any]:
        return vars(self) | {
            "version": STATE_VERSION,
            "rollbacks": list(map(asdict, self.rollbacks)),
            "history": history_as_data(self.history),
            "bases": dict(self.bases),
            "spike_steps": list(self.spike_steps),
        }

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "GuardState":
        """Read the state of this or an earlier release, or raise if it cannot be read whole."""
        check_version(_WHAT, data, STATE_VERSION)
        check_fields(_WHAT, data, _VERSION_1 if data["version"] == 1 else _VERSION_2)
        events = {str(index): event for index, event in enumerate(data["rollbacks"])}
        check_fields(_WHAT, events, dict.fromkeys(events, _ROLLBACK), "rollbacks.")
        data = _from_version_1(data) if data["version"] == 1 else data
        state = cls(**{name: data[name] for name in _VERSION_2})
        state.rollbacks = [Rollback(**event) for event in events.values()]
        state.history = history_from_data(data["history"])
        state.bases, state.spike_steps = dict(state.bases), list(state.spike_steps)
        return state


def history_as_data(history: History) -> dict[str, Any]:
    return vars(history) | {"rows": history.rows.tolist()}


def history_from_data(data: Mapping[str, Any]) -> History:
    rows = np.reshape(np.array(data["rows"], float), (-1, COLUMNS))
    return History(rows, data["start"], data["age"], data["not_finite"], data["start_norm"])


def _from_version_1(data: Mapping[str, Any]) -> dict[str, Any]:
    """Version 1 kept the good state in a second file. It measured no updates, so they count as large if it has one."""
    file = data["spare"]
    rows = [[*row, 0.0, float(file is not None), 1.0] for row in data["history"]["rows"]]
    return GuardState().as_data() | {
        "history": {**data["history"], "rows": rows, "start_norm": 0.0},
        "bases": data["bases"],
        "lr_scale": float(np.prod([event["factor"] for event in data["rollbacks"]])),
        "good": None if file is None else {"step": data["spare_step"], "file": file},
    }
