"""A schedule's values, worked out without a Trainer."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from lightning_lrsched._core.driver import Driver
from lightning_lrsched._core.plan import Plan
from lightning_lrsched._core.rates import DECAY, MOMENTUM, RATE, Rates
from lightning_lrsched._core.settings import Settings
from lightning_lrsched._core.timeline import Counts
from lightning_lrsched._lightning.flavour import rank_zero_warn
from lightning_lrsched._reporting import figures
from lightning_lrsched.schedules.clocks import CLOCKS
from lightning_lrsched.schedules.doubts import doubt_about
from lightning_lrsched.schedules.run import Run

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

USUAL_POINTS = 100_000


@dataclass(frozen=True, repr=False)
class Preview:
    """The values that a run would use. It prints as a table.

    Attributes:
        steps: The updates, counted from 0. A very long run is sampled evenly.
        lr: The rate of each.
        momentum: Their momentum, if the callback moves it.
        weight_decay: The multiplier of their weight decay, if the callback moves it.
    """

    steps: list[int]
    lr: list[float]
    momentum: list[float] | None
    weight_decay: list[float] | None

    def table(self, rows: int = 11) -> str:
        """Evenly spaced updates as aligned text."""
        columns = {name: values for name, values in vars(self).items() if values is not None}
        lines = [list(columns)]
        for row in _spread(len(self.steps), rows):
            lines.append([f"{values[row]:{'d' if name == 'steps' else '.6g'}}" for name, values in columns.items()])
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)

    def __repr__(self) -> str:
        return self.table()

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draw the rate, and on a second axis the other values. Returns the figure."""
        ax = ax or figures.new_axes(height=3.2)
        lines = ax.plot(self.steps, self.lr, color=figures.BLUE, label="learning rate")
        ax.set(xlabel="Update", ylabel="Learning rate", ylim=(0, None))
        ax.margins(x=0)
        others = {"momentum": self.momentum, "weight decay multiplier": self.weight_decay}
        if shown := {name: values for name, values in others.items() if values is not None}:
            right = ax.twinx()
            right.spines["top"].set_visible(False)
            for (name, values), color in zip(shown.items(), (figures.ORANGE, figures.GREEN), strict=False):
                lines += right.plot(self.steps, values, color=color, linestyle="--", label=name)
            right.legend(handles=lines, frameon=False, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
        return figures.figure_of(ax)


def _spread(count: int, most: int) -> list[int]:
    """At most `most` of the indices below `count`, evenly spaced, with both ends."""
    most = min(count, most)
    return [index * (count - 1) // max(most - 1, 1) for index in range(most)]


def preview_from_the_start(settings: Settings, run: Run, updates: int, points: int) -> Preview:
    """What `LRScheduleCallback.preview` returns, with the warnings that go with it."""
    base = settings.lr or 1.0
    if doubt := doubt_about(settings.schedule, base):
        rank_zero_warn(doubt)
    if updates > points == USUAL_POINTS:
        rank_zero_warn(
            f"The preview lists {points:,} of the {updates:,} updates, evenly spaced, so `lr[i]` is the rate of"
            f" update `steps[i]`. Pass `points={updates}` for all of them, or a smaller number to silence this."
        )
    return simulate(settings, run, dict.fromkeys(CLOCKS, 0), base, updates, points)


def simulate(settings: Settings, run: Run, origin: Counts, base: float, updates: int, points: int) -> Preview:
    """Drive a stand-in optimizer through `updates` updates."""
    run = run.as_automatic()
    stand_in = Rates.stand_in([base])
    driver = Driver(Plan(settings, run, origin), stand_in, None, set_lr=False)
    driver.plan.rate.check()
    steps, rows = [origin["step"] + index for index in _spread(updates, points)], []
    for step in steps:
        driver.simulate(step)
        rows.append([stand_in.read(knob)[0] for knob in (RATE, MOMENTUM, DECAY)])
    rates, momenta, decays = map(list, zip(*rows, strict=True))
    moves_momentum = settings.momentum is not None or len(set(momenta)) > 1
    return Preview(steps, rates, momenta if moves_momentum else None, decays if settings.weight_decay else None)
