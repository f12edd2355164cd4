"""Telling the user, once for each cause, of a schedule that does not go as they can have meant."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from lightning_lrsched._core.plan import Plan
from lightning_lrsched._core.timeline import Counts, Timeline
from lightning_lrsched._lightning.flavour import Trainer, rank_zero_warn
from lightning_lrsched._lightning.run_length import max_epochs_is_stand_in, ran_out_of_time
from lightning_lrsched._lightning.trainer import is_dry_run
from lightning_lrsched.schedules.clocks import EPOCH, MANUAL
from lightning_lrsched.schedules.doubts import doubt_about

NEARLY_DONE = 0.95  # of a curve: a cosine has under 1% of its peak left here
_FEWEST_LEVELS = 16  # of a tensor's type, between a curve's lowest and highest value


class Checks:
    """The warnings of one fit. Faults that one cause brings about together share a key, and so a warning.

    Args:
        subject: What each text starts with.
    """

    def __init__(self, trainer: Trainer, counts: Counts, subject: str = "") -> None:
        self._trainer, self._told, self._subject = trainer, set[str](), subject
        self._is_silent = is_dry_run(trainer)
        self._first_batch = counts["batch"]

    def tell(self, cause: str, text: str) -> None:
        """Warn, unless this cause has been told."""
        if cause not in self._told and not self._is_silent:
            self._told.add(cause)
            rank_zero_warn(f"{self._subject}{text}")

    @contextmanager
    def silent(self, is_silent: bool) -> Iterator[None]:
        """If asked, nothing is told inside."""
        was_silent, self._is_silent = self._is_silent, self._is_silent or is_silent
        try:
            yield
        finally:
            self._is_silent = was_silent

    def _tell_of_a_writer(self, what: str, cure: str) -> None:
        if "foreign" not in self._told:
            self._told.add("foreign")
            text = (
                f"{what} That value holds until the schedule next writes its own. Remove the other writer, or {cure}."
            )
            warnings.warn(text, stacklevel=1)  # on any rank, since only that one may have been written to

    def tell_of_another_value(self, theirs: float, ours: float) -> None:
        """Warn of the first one."""
        what = f"{self._subject}Something else has set it to {theirs:.6g}, where the schedule had {ours:.6g}."
        self._tell_of_a_writer(what, "the callback")

    def tell_of_an_optimizer_that_is_not_stepped(self, index: int) -> None:
        """Warn of one that was put into the Trainer's list in place."""
        self.tell(
            "in place",
            f"`trainer.optimizers[{index}]` was replaced in place. Lightning goes on stepping the old optimizer, so the"
            " schedule stays with that one. Assign the whole list, as in `trainer.optimizers = [optimizer]`.",
        )

    def of_the_plan(self, plan: Plan, base: float | None = None) -> None:
        """Raise if it does not fit, and warn of all that can be foreseen. `base` is that of a rate."""
        if not is_dry_run(self._trainer):
            for timeline in plan.timelines.values():
                timeline.check()
        if plan.uses_run_length and max_epochs_is_stand_in(self._trainer):
            self.tell(
                "stand-in",
                "The schedule is stretched over 1000 epochs, Lightning's stand-in for an unset `max_epochs`."
                " Set `max_epochs` or `max_steps` on the Trainer, or `total=` on the callback.",
            )
        for timeline in plan.timelines.values():
            if doubt := doubt_about(timeline.schedule, base if timeline is plan.rate else None):
                self.tell("function", doubt)

    def of_the_precision(self, line: Timeline, types: Iterable[torch.dtype]) -> None:
        """Warn of a tensor that would make a few stairs of the curve."""
        low, high = line.bounds()
        for dtype in types:
            if 0 < high - low < _FEWEST_LEVELS * torch.finfo(dtype).eps * max(abs(low), abs(high)):
                self.tell(
                    "precision",
                    f"A tensor of {dtype} holds only a few values between {low:g} and {high:g}. Keep it as a float.",
                )

    def of_the_progress(self, plan: Plan, counts: Counts, value: float) -> None:
        """At the end of a value's run, warn of a curve that it did not get through."""
        line = plan.rate
        if counts["batch"] == self._first_batch or not line.moves:
            return
        if ran_out_of_time(self._trainer):
            if not line.warm or (line.has_end and line.position < NEARLY_DONE * (line.total or 0)):
                self._tell_of_the_time_limit(f"{value:.3g}")
        elif not self._trainer.should_stop and not line.ticks and not line.risen:
            self._tell_of_a_dead_clock(line, counts)
        elif not self._trainer.should_stop:
            self._of_the_warmup(line)

    def _of_the_warmup(self, line: Timeline) -> None:
        """Only one in another unit than the total's can turn out too long."""
        is_foreseen = line.real_total is not None and not line.measures
        if not line.warm and (line.is_over or (line.timing.total is None and not is_foreseen)):
            self.tell("short", f"The run ended inside `warmup={line.timing.warmup!r}`. Write a shorter one.")

    def _tell_of_the_time_limit(self, value: str) -> None:
        self.tell(
            "short",
            f"`max_time` has stopped the run before the schedule's end, at {value}. Resume it from a checkpoint, or"
            " choose `max_epochs`, `max_steps` or `total` to fit into the time. With none of them, the schedule ends"
            " when the time does.",
        )

    def _tell_of_a_dead_clock(self, timeline: Timeline, counts: Counts) -> None:
        cure = "Check that the optimizer is stepped, or choose another `interval` or a lower `frequency`"
        if timeline.clock.is_measured and not counts[timeline.clock.name] and counts["step"]:
            cure = "Check that the batches hold tokens, and what `count_tokens` returns"
        elif timeline.timing.clock is MANUAL:
            cure = "Under `interval='manual'` your code has to call the callback's `step()`"
        elif timeline.timing.clock is EPOCH:
            cure = "It moves once an epoch: for a run this short, choose `interval='step'`"
        self.tell(
            "zero",
            f"The schedule's clock has not ticked in {counts['batch']} batches, so it is still at its first value"
            f"{'' if timeline.factor() else ', 0'}. {cure}.",
        )
