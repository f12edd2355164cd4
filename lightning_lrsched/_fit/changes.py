"""Saying what a resume, or another size of the run, has done to a plan."""

from collections.abc import Mapping
from typing import NamedTuple

from lightning_lrsched._core.plan import Plan
from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched.schedules.run import Run


def in_words_of_a_resume(changes: Mapping[str, str], is_refitted: bool, trainer: Trainer) -> str:
    """The warning for a plan that differs from the saved one."""
    if is_refitted and "total" in changes:  # both figures are in epochs of the first run's size
        changes = {**changes, "total": "the run has another length"}
    return (
        f"The schedule differs from the {'checkpoint' if trainer.ckpt_path else 'last fit'}'s:"
        f" {'; '.join(changes.values())}. It keeps its position and follows the new curve."
    )


class Resize(NamedTuple):
    """The run and the total that a plan had before it met a run of another size."""

    old: Run
    old_total: int | None
    is_refitted: bool

    def effect(self, plan: Plan, has_a_curve: bool, changes: Mapping[str, str]) -> str | None:
        """What has become of the schedule. None if it is as good as it was."""
        rate, new = plan.rate, plan.expected
        if rate.clock.is_measured or rate.extent[0].is_measured:
            return "The rest of the schedule is fitted to the run." if self.is_refitted else None
        before, now = ((rate.clock.length(run) or 0) - rate.origin[rate.clock.name] for run in (self.old, new))
        total, unit = rate.real_total, rate.clock.plural
        is_shorter = self.old.epoch_size != new.epoch_size and 0 < now < before
        if is_shorter and self.is_refitted and rate.ticks >= now:
            return f"The run has ended after {now} of the {before} planned {unit}, with its schedule unfinished."
        if rate.has_end:
            falls_short = (self.old_total or 0) <= before and now < (total or 0)
        else:
            falls_short = has_a_curve and not rate.uses_epochs
        if is_shorter and falls_short:
            return (
                f"The run has {now} {unit} and not {before}. The schedule has a length that is counted in {unit}, so it"
                " will not come as far as planned. One in epochs, or a share, would follow the run."
            )
        if not self.is_refitted:
            return None
        text = "The rest of the schedule is fitted to the run"
        text += "." if changes else ", and goes on from its present rate."
        if "total" in changes:
            return f"{text} Its total is {total} {unit}."
        return text if total == self.old_total else f"{text} Its total was {self.old_total} {unit}, is {total} {unit}."
