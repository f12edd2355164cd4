"""What every clock is."""

import math
from fractions import Fraction

from lightning_lrsched.schedules.run import Run


class Clock:
    """A clock whose ticks only the real run can tell. Subclasses override what they can foresee.

    Attributes:
        name: Its key in the counts of a run, and its name in `interval=`.
        plural: What its ticks are called.
        spellings: The words for it in a duration. With none, it is no unit.
        is_coarse: Whether it ticks so seldom that a warmup has to rise on another clock.
        is_measured: Whether its count is taken from the real batches, and is no `interval`.
    """

    name: str
    plural: str
    spellings: tuple[str, ...] = ()
    is_coarse = is_measured = False

    def __reduce__(self) -> str:
        return self.name.upper()  # clocks are compared by identity, so a copy is the clock itself

    def length(self, run: Run) -> int | None:
        """The ticks of the whole run."""
        return None

    def convert(self, amount: Fraction, source: "Clock", run: Run) -> Fraction | None:
        """`amount` on `source` as an exact amount on this clock, from the start of the run."""
        return amount if source is self else None

    def ticks(self, amount: Fraction | int | None, source: "Clock", run: Run) -> int | None:
        """The same in whole ticks, rounded up."""
        exact = None if amount is None else self.convert(Fraction(amount), source, run)
        return None if exact is None else math.ceil(exact)

    def count_at(self, amount: int, source: "Clock", run: Run) -> int:
        """The ticks that it has finished when `source` is at `amount`, or 0 if that cannot be told."""
        return math.floor(self.convert(Fraction(amount), source, run) or 0)

    def extra(self, run: Run) -> int:
        """How many more ticks it has made than epochs of the present size would explain."""
        return 0

    def foresee(self, updates: int, run: Run) -> int:
        """Its count after so many updates, in a preview."""
        return updates

    def in_words(self, ticks: int) -> str:
        """So many of its ticks, for people."""
        return f"{ticks} {self.plural}"

    def why_unknown(self, run: Run) -> str:
        """The reason why a length on this clock is missing."""
        if run.max_time is not None:
            return "the Trainer's only limit is `max_time`"
        if run.max_epochs is None and run.max_steps is None:
            return "the Trainer has neither `max_epochs` nor `max_steps`"
        if run.batches_per_epoch is None:
            return "the training loader has no length, and `max_steps` or `limit_train_batches` does not make up for it"
        return "under manual optimization only the module knows how many updates it makes"
