"""Fitting the rest of a plan to a run that has turned out longer or shorter, without a jump."""

from typing import NamedTuple


class Pace(NamedTuple):
    """At real tick `start` the plan had `reached` this tick, and its next `planned` ticks take `real` ones."""

    start: float
    reached: float
    planned: float
    real: float

    @property
    def end(self) -> float:
        """The real tick at which those planned ticks are used up."""
        return self.start + self.real

    def position(self, ticks: float) -> float:
        """The plan's tick after so many real ones."""
        if not self.real:
            return self.reached + self.planned
        # Rounded, so that a drop which is due on a whole tick does not slip to the next.
        return round(self.reached + max(ticks - self.start, 0) * self.planned / self.real, 9)
