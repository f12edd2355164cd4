"""The arguments of `LRRangeTestCallback`, checked."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from lightning_lrsched._arguments import choice, flag, listed, number, positive, whole
from lightning_lrsched.range_test.curve import Smoother
from lightning_lrsched.range_test.rules import RULES
from lightning_lrsched.schedules import Span
from lightning_lrsched.schedules.durations import DurationLike, parse_duration, positive_duration
from lightning_lrsched.schedules.run import Run

MOST_POINTS = 1_000_000
MOST_TRIALS = 100


def _optional(read: Callable[[str, Any], Any]) -> Callable[[str, Any], Any]:
    return lambda name, value: None if value is None else read(name, value)


def _one_of(*choices: str, **aliases: str) -> Callable[[str, Any], str]:
    return partial(choice, choices=choices, aliases=aliases)


def _method(name: str, value: Any) -> Any:
    return value if callable(value) else choice(name, value, ["auto", *RULES], {"steepest": "steep", "min": "minimum"})


def _threshold(name: str, value: Any) -> float | str | None:
    word = str(value).strip().lower()
    if word in ("none", "off", "false"):  # YAML reads `off` as False
        return None
    return choice(name, value, ["auto"]) if word.isalpha() else number(name, value, low=1)


_count = partial(whole, low=0)
_READERS: dict[str, Callable[[str, Any], Any]] = {
    "min_lr": positive,
    "max_lr": positive,
    "num_steps": positive_duration,
    "mode": _one_of("exponential", "linear", "power", exp="exponential"),
    "method": _method,
    "trials": partial(whole, low=0, high=MOST_TRIALS),
    "apply": flag,
    "stop_after": flag,
    "on_failure": _one_of("warn", "error", warning="warn", **{"raise": "error"}),
    "optimizer_idx": _count,
    "power": positive,
    "updates_per_point": partial(whole, high=MOST_POINTS),
    "trial_steps": _optional(partial(whole, low=4, high=MOST_POINTS)),
    "momentum": _optional(partial(number, high=1)),
    "loss_source": _one_of("training", "validation", train="training", val="validation"),
    "val_batches": whole,
    "smoothing": _one_of("debiased", "plain"),
    "smoothing_weight": _optional(partial(positive, high=1)),
    "early_stop_threshold": _threshold,
    "min_points": _count,
    "skip_start": _count,
    "skip_end": _count,
    "at_epochs": lambda name, epochs: sorted({_count(name, epoch) for epoch in listed(epochs)}),
}


@dataclass
class Settings:
    """See `LRRangeTestCallback` for what each one means."""

    min_lr: float
    max_lr: float
    num_steps: DurationLike
    mode: str
    method: str | Callable[..., float | None]
    trials: int
    apply: bool
    stop_after: bool
    on_failure: str
    monitor: str | None
    optimizer_idx: int
    power: float
    updates_per_point: int
    trial_steps: int | None
    dataloader: Any
    momentum: float | None
    loss_source: str
    val_batches: int
    smoothing: str
    smoothing_weight: float | None
    early_stop_threshold: float | str | None
    min_points: int
    skip_start: int
    skip_end: int
    at_epochs: Sequence[int]
    checkpoint_dir: str | os.PathLike[str] | None

    def __post_init__(self) -> None:
        for name, read in _READERS.items():
            setattr(self, name, read(name, getattr(self, name)))
        if self.min_lr >= self.max_lr:
            raise ValueError(f"`min_lr` must be below `max_lr`, got {self.min_lr:g} and {self.max_lr:g}.")
        if self.dataloader is not None and not isinstance(self.dataloader, Iterable):
            raise ValueError(f"`dataloader` takes a loader, got {self.dataloader!r}. Wrap a dataset in `DataLoader`.")
        if not self.at_epochs:
            raise ValueError("`at_epochs` is empty, so the test would never run. Write `at_epochs=[0]`.")
        if parse_duration(self.num_steps).unit in ("tick", "step"):
            self.points(Run())

    def points(self, run: Run) -> int:
        """The points of the sweep. A duration with a unit counts the updates of all points together."""
        amount, unit = parse_duration(self.num_steps)
        if not run.accumulation:  # by hand, an update a batch is the best guess
            run = Run(run.batches_per_epoch, run.max_epochs, run.max_steps)
        if unit == "share" and run.length("step") is None:
            raise ValueError(f"`num_steps={self.num_steps!r}` needs a run of known length. Write a number of points.")
        updates = Span(run.length("step"), run=run).count(self.num_steps)
        points = int(amount) if unit == "tick" else -(-updates // self.updates_per_point)
        if not 2 <= points <= MOST_POINTS:
            raise ValueError(
                f"`num_steps={self.num_steps!r}` is {points} point(s), but a sweep has from 2 to {MOST_POINTS:,}."
                " 100 is usual."
            )
        return points

    def smoother(self) -> Smoother:
        """A fresh running average."""
        debiased = self.smoothing == "debiased"
        return Smoother(self.smoothing_weight or (0.02 if debiased else 0.05), debiased)
