"""The clocks of a module that steps a schedule or its optimizers itself."""

from lightning_lrsched.schedules.clocks.base import Clock
from lightning_lrsched.schedules.run import Run


class _Calls(Clock):
    name, plural = "manual", "ticks"

    def why_unknown(self, run: Run) -> str:
        return "only your code knows how often it calls `step()`"


class _GlobalSteps(Clock):
    """The steps of all optimizers together: what `max_steps` limits under manual optimization."""

    name, plural = "global_step", "global steps"

    def length(self, run: Run) -> int | None:
        return run.max_steps


MANUAL, GLOBAL_STEP = _Calls(), _GlobalSteps()
