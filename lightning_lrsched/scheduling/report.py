"""What the scheduling callback tells the console and the loggers."""

from contextlib import suppress
from typing import Any

from lightning.pytorch import Trainer

from lightning_lrsched import _compat, _groups, _loggers
from lightning_lrsched._plot import Picture
from lightning_lrsched._trainer import say
from lightning_lrsched.scheduling.driver import Driver
from lightning_lrsched.scheduling.preview import simulate

_PLOTTED_POINTS = 500
_LONGEST_REPLAY = 100_000


def announce(trainer: Trainer, driver: Driver, prefix: str) -> None:
    """Print the plan, and plot it to the loggers that show figures."""
    say(f"{prefix}: {driver.summary()}")
    plan = driver.plan
    loggers = [logger for logger in trainer.loggers if _loggers.shows_figures(logger)]
    whole_run = plan.run.length("step")
    if whole_run is None or plan.rate.clock == "manual":
        by_epoch = plan.rate.clock == "epoch"
        updates = plan.run.ticks(plan.rate.total, "epoch", "batch") if by_epoch else plan.rate.total
    else:
        updates = whole_run - plan.origin["step"]
    if not loggers or not trainer.is_global_zero or not updates or updates < 1:
        return
    if driver.wrapped and (updates > _LONGEST_REPLAY or not all(map(_is_from_a_library, plan.settings.factories))):
        return
    with suppress(ValueError):  # the stand-in run has no plot for a length that only the real one knows
        preview = simulate(plan.settings, plan.run, plan.origin, driver.largest_base, updates, _PLOTTED_POINTS)
        with _loggers.warn_on_failure("the plot of the schedule"):
            picture = Picture(preview.plot())
            for logger in loggers:
                _loggers.log_figure(logger, f"{prefix}/plan", picture, _compat.logging_step(trainer))


def _is_from_a_library(factory: Any) -> bool:
    """A plot needs a second scheduler, and a user's own factory may not expect a second call."""
    module = getattr(getattr(factory, "func", factory), "__module__", "")
    return module.partition(".")[0] in ("torch", "transformers", "diffusers", "timm")


def values_in_use(driver: Driver, prefix: str) -> dict[str, float]:
    """The scalars to log for the update that is about to be made."""
    groups = driver.optimizer.param_groups
    names = [str(group.get("name", "")) for group in groups]
    if "" in names or len(set(names)) < len(names):
        names = [f"group_{index}" for index in range(len(groups))]
    top = max(groups, key=_groups.base_rate)
    values = {f"{prefix}/lr": float(top["lr"])}
    if len(groups) > 1:
        values |= {f"{prefix}/lr_{name}": float(group["lr"]) for name, group in zip(names, groups, strict=True)}
    if (momentum := _groups.momentum(top)) or (momentum is not None and driver.settings.momentum is not None):
        values[f"{prefix}/momentum"] = momentum
    if driver.settings.weight_decay is not None:
        values[f"{prefix}/weight_decay"] = max(float(group.get("weight_decay") or 0) for group in groups)
    return values
