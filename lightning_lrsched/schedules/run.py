"""The size of a training run."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise


class UnknownLengthError(ValueError):
    """A curve or a duration needs a length that the run does not give.

    Attributes:
        other_curve: One that would do without it.
    """

    other_curve: str | None = None


@dataclass(frozen=True)
class Run:
    """What is known of a run before it starts. None stands for unknown or unlimited.

    Attributes:
        accumulation: (first epoch, batches in an update) in order. Empty under manual optimization.
        extra_steps: How many more updates the run has made than epochs of the present size would explain.
        extra_batches: The same for batches.
        max_time: In ticks of time, and only where it is the run's one limit.
        carries_windows: Whether an accumulation window goes on into the next epoch, with no short update in between.
    """

    batches_per_epoch: int | None = None
    max_epochs: int | None = None
    max_steps: int | None = None
    accumulation: tuple[tuple[int, int], ...] = ((0, 1),)
    extra_steps: int = 0
    extra_batches: int = 0
    max_time: int | None = None
    carries_windows: bool = False

    @property
    def epoch_size(self) -> tuple[int | None, tuple[tuple[int, int], ...]]:
        """What the updates in an epoch depend on."""
        return self.batches_per_epoch, self.accumulation

    def differs_by_a_window(self, other: "Run") -> bool:
        """Whether a resume explains the difference, by having dropped the batches of a carried window."""
        limits = [(run.epoch_size, run.max_epochs, run.max_steps is None) for run in (self, other)]
        return (
            self.carries_windows and limits[0] == limits[1] and abs((self.max_steps or 0) - (other.max_steps or 0)) < 2
        )

    def as_automatic(self) -> "Run":
        """Under manual optimization, an update a batch is the best guess."""
        return self if self.accumulation else replace(self, accumulation=((0, 1),))

    def stretches(self) -> Iterator[tuple[int | None, int]]:
        """(number of epochs, accumulation) for each stretch of the run. The last one has no end."""
        changes = self.as_automatic().accumulation
        for (first, window), (following, _) in pairwise(changes):
            yield following - first, window
        yield None, changes[-1][1]
