"""Samples, tokens and time."""

from collections.abc import Callable
from typing import Any

from lightning_lrsched.schedules.clocks.base import Clock
from lightning_lrsched.schedules.run import Run

SECOND = 1_000_000  # ticks of the clock of time


class Measure(Clock):
    """A unit whose count is taken from the real batches.

    Attributes:
        amount_in: A function from a batch to its ticks. The counters of samples and tokens need torch, and so stand
            in `_core/batches.py`.
    """

    is_measured = True
    amount_in: Callable[[Any], int]

    def foresee(self, updates: int, run: Run) -> int:
        return 0  # a preview has to be told what a batch holds

    def in_words(self, ticks: int) -> str:
        for letter, size in (("T", 10**12), ("B", 10**9), ("M", 10**6), ("k", 10**3)):
            if ticks >= size and ticks % (size // 100) == 0:
                return f"{ticks / size:g}{letter} {self.plural}"
        return f"{ticks:,} {self.plural}"


class _Samples(Measure):
    name, plural, spellings = "sample", "samples", ("sample", "example", "examples", "image", "images", "sp")


class _Tokens(Measure):
    name, plural, spellings = "token", "tokens", ("token", "tok", "toks")


class _Time(Measure):
    """Rank zero's training time, without range tests."""

    name, plural = "time", "time"

    def length(self, run: Run) -> int | None:
        return run.max_time

    def in_words(self, ticks: int) -> str:
        seconds = ticks / SECOND
        word, size = ("h", 3600) if seconds >= 3600 else ("min", 60) if seconds >= 60 else ("s", 1)
        return f"{seconds / size:.4g} {word}"


class _Timer(_Time):
    """All time since training began: what `max_time` limits."""

    name = "timer"


SAMPLE, TOKEN, TIME, TIMER = _Samples(), _Tokens(), _Time(), _Timer()
