"""What outlasts a fit, and so goes into checkpoints."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from lightning_lrsched._arguments import check_fields, check_version
from lightning_lrsched._guard.history import History
from lightning_lrsched._restore.kinds import Machinery

STATE_VERSION = 1

_NUMBER, _NOTHING = (int, float), type(None)
_ROLLBACK = {"step": int, "to_step": int, "cause": str, "factor": _NUMBER, "lr": _NUMBER}
_HISTORY = {"rows": list, "start": (*_NUMBER, _NOTHING), "age": int, "not_finite": int}
_STATE = {"rollbacks": list, "history": _HISTORY, "bases": dict, "sieves": bool, "spare": (str, _NOTHING)}
_STATE |= {"spare_step": int}


@dataclass(frozen=True)
class Rollback:
    """One event.

    Attributes:
        step: The Trainer's `global_step` when the guard acted.
        to_step: That of the state to which it went back.
        cause: What it saw: not finite, explosion, jump or collapse.
        factor: What it multiplied the rate by.
        lr: The largest base rate afterwards.
    """

    step: int
    to_step: int
    cause: str
    factor: float
    lr: float


@Machinery.register
@dataclass
class Record:
    """All that the guard knows of a run.

    Attributes:
        bases: For each optimizer that was cut, its largest base before the first cut and after the last.
        sieves: Whether gradients that are not finite are dropped.
        spare: The file with a good state, if checkpoints have been saved in doubt.
        spare_step: The step of that state.
    """

    rollbacks: list[Rollback] = field(default_factory=list)
    history: History = field(default_factory=History)
    bases: dict[int, list[float]] = field(default_factory=dict)
    sieves: bool = False
    spare: str | None = None
    spare_step: int = 0

    def as_data(self) -> dict[str, Any]:
        """Plain data."""
        own = {"rollbacks": list(map(asdict, self.rollbacks)), "history": self.history.as_data()}
        return {"version": STATE_VERSION, **vars(self), **own, "bases": dict(self.bases)}

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "Record":
        """The reverse. It raises unless the data can be read whole."""
        what = "The checkpoint's `LRGuardCallback` state"
        check_version(what, data, STATE_VERSION)
        check_fields(what, data, _STATE)
        events = {str(index): event for index, event in enumerate(data["rollbacks"])}
        check_fields(what, events, dict.fromkeys(events, _ROLLBACK), "rollbacks.")
        rollbacks = [Rollback(**event) for event in events.values()]
        rest = dict(data["bases"]), data["sieves"], data["spare"], data["spare_step"]
        return cls(rollbacks, History.from_data(data["history"]), *rest)
