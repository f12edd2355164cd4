"""The trials of a range test, as its result lists them."""

from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple


class Trial(NamedTuple):
    """A short run from the checkpoint: its peak rate, the judged value (infinite if it diverged) and its length."""

    lr: float
    loss: float
    updates: int


class Stage(NamedTuple):
    """The next `trials` trials, all of `updates` updates, and the value that they were judged by."""

    trials: int
    updates: int
    judged_by: str
    monitor_mode: str


Staged = list[tuple[Stage, list[Trial]]]


def by_stage(trials: Iterable[Trial], stages: Iterable[Stage], judged_by: str, monitor_mode: str) -> Staged:
    """Each stage with its trials. Those of a version 1 result have none, and were judged like the sweep."""
    left = iter(trials)
    staged = [(stage, list(islice(left, stage.trials))) for stage in stages]
    if rest := list(left):
        staged.append((Stage(len(rest), max(trial.updates for trial in rest), judged_by, monitor_mode), rest))
    return staged
