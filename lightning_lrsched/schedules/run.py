"""The size of a training run, and conversions between its clocks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise

PLURALS = {"step": "steps", "batch": "batches", "epoch": "epochs", "manual": "ticks", "global_step": "global steps"}


class UnknownLengthError(ValueError):
    """A curve or a duration needs a length that the run does not give."""


@dataclass(frozen=True)
class Run:
    """What is known of a run before it starts. None stands for unknown or unlimited.

    Attributes:
        accumulation: (first epoch, batches in an update) in order. Empty under manual optimization.
        extra_steps: How many more updates a resumed run has made than its present epochs would explain.
        extra_batches: The same for batches.
    """

    batches_per_epoch: int | None = None
    max_epochs: int | None = None
    max_steps: int | None = None
    accumulation: tuple[tuple[int, int], ...] = ((0, 1),)
    extra_steps: int = 0
    extra_batches: int = 0

    def length(self, clock: str) -> int | None:
        """The ticks that `clock` makes in the whole run."""
        if clock == "global_step":
            return self.max_steps
        if self.max_steps is not None and not self.accumulation:
            return None
        extra = {"step": self.extra_steps, "batch": self.extra_batches}.get(clock, 0)
        limits = []
        if (by_epochs := self.ticks(self.max_epochs, "epoch", clock)) is not None:
            limits.append(by_epochs + extra)
        if self.max_steps is not None:
            by_steps = self.ticks(self.max_steps - self.extra_steps, "step", clock)
            limits += [] if by_steps is None else [by_steps + extra]
        return min(limits, default=None)

    def ticks(self, amount: Fraction | int | None, source: str, target: str) -> int | None:
        """`amount` on one clock as whole ticks of another, from the start of the run."""
        exact = None if amount is None else self.convert(Fraction(amount), source, target)
        return None if exact is None else math.ceil(exact)

    def convert(self, amount: Fraction, source: str, target: str) -> Fraction | None:
        """`amount` on one clock as an exact amount on another, from the start of the run."""
        clocks, per_epoch = {source, target}, self.batches_per_epoch
        if source == target:
            return amount
        if not clocks <= {"step", "batch", "epoch"} or ("step" in clocks and not self.accumulation):
            return None
        if per_epoch is None:
            if "epoch" in clocks or len(self.accumulation) > 1:
                return None
            window = self.accumulation[0][1]
            return amount * window if source == "step" else amount / window
        passed = Fraction(0)
        for epochs, window in self._stretches():
            size = {"epoch": 1, "batch": per_epoch, "step": -(-per_epoch // window)}
            whole = amount // size[source] if epochs is None else min(amount // size[source], epochs)
            passed, amount = passed + whole * size[target], amount - whole * size[source]
            if whole != epochs:
                break
        if "epoch" in clocks:
            return passed + amount * size[target] / size[source]
        return passed + (amount * window if source == "step" else amount / window)

    def _stretches(self) -> Iterator[tuple[int | None, int]]:
        """(number of epochs, accumulation) for each stretch of the run. The last one has no end."""
        changes = self.accumulation or ((0, 1),)
        for (first, window), (following, _) in pairwise(changes):
            yield following - first, window
        yield None, changes[-1][1]

    def why_unknown(self, clock: str) -> str:
        """The reason why a length on `clock` is missing."""
        if clock == "manual":
            return "only your code knows how often it calls `step()`"
        if self.max_epochs is None and self.max_steps is None:
            return "the Trainer has neither `max_epochs` nor `max_steps`"
        if self.batches_per_epoch is None:
            return "the training loader has no length, and `max_steps` or `limit_train_batches` does not make up for it"
        return "under manual optimization only the module knows how many updates it makes"
