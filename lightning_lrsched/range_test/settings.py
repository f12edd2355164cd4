"""The arguments of `LRRangeTestCallback`, checked."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import partial
from typing import Any, Literal

from torch.optim import Optimizer

from lightning_lrsched._arguments import (
    Count,
    check_sizes,
    choice,
    flag,
    imported,
    is_path,
    listed,
    number,
    optional,
    plain,
    positive,
    text,
    whole,
)
from lightning_lrsched._core.rates import Rates
from lightning_lrsched._core.reach import Reach, read_optimizer_idx
from lightning_lrsched._lightning.flavour import Callback
from lightning_lrsched.range_test.budget import read_budget
from lightning_lrsched.range_test.kept_callbacks import read_entries
from lightning_lrsched.range_test.rules import RULES
from lightning_lrsched.range_test.sizes import Sizes
from lightning_lrsched.range_test.suggest.curve import Smoother
from lightning_lrsched.range_test.suggest.search import USUAL_TRIALS
from lightning_lrsched.schedules import Span
from lightning_lrsched.schedules.clocks import STEP, TIME
from lightning_lrsched.schedules.durations import DurationLike, parse_duration, positive_duration
from lightning_lrsched.schedules.run import Run

MOST_POINTS = 1_000_000
MOST_TRIALS = 100
_USUAL_MAX_LR, _HIGHEST_LR = 10.0, 1000.0  # without a `max_lr`: where the sweep ends, and how far `auto` may go on
_USUAL_WEIGHT = {"debiased": 0.02, "plain": 0.05}  # fastai's and torch-lr-finder's


def _one_of(*choices: str, **aliases: str) -> Callable[[str, Any], str]:
    return partial(choice, choices=choices, aliases=aliases)


def _method(name: str, value: Any) -> Any:
    value = imported(name, value) if is_path(value) else value
    return value if callable(value) else choice(name, value, ["auto", *RULES], {"steepest": "steep", "min": "minimum"})


def _threshold(name: str, value: Any) -> float | str | None:
    word = str(plain(value)).strip().lower()
    if word in ("none", "off", "false"):  # YAML reads `off` as False
        return None
    return (
        choice(name, word, ["auto"], {"on": "auto", "true": "auto"}) if word.isalpha() else number(name, value, low=1)
    )


def _apply(name: str, value: Any) -> bool | str:
    if str(plain(value)).strip().lower() == "always":
        return "always"
    try:
        return flag(name, value)
    except ValueError:
        raise ValueError(f"`{name}` must be true or false, or 'always', got {value!r}.") from None


def _epochs(name: str, value: Any) -> list[int]:
    return sorted({_count(name, epoch) for epoch in listed(value)})


def _option(default: Any, read: Callable[[str, Any], Any]) -> Any:
    return field(default=default, metadata={"read": read})


_Named = str | type[Callback] | Callback
_count = partial(whole, low=0)


@dataclass
class Settings:
    """What `LRRangeTestCallback` and `find_lr` take. The callback's docstring says what each option means."""

    min_lr: float = _option(1e-7, positive)
    max_lr: float | None = _option(None, optional(positive))
    num_steps: DurationLike = _option(100, positive_duration)
    _: KW_ONLY
    mode: Literal["exponential", "linear", "power"] | str = _option(
        "exponential", _one_of("exponential", "linear", "power", exp="exponential")
    )
    method: str | Callable[..., float | None] = _option("auto", _method)
    trials: Count | None = _option(None, optional(partial(whole, low=0, high=MOST_TRIALS)))
    budget: DurationLike | None = _option(None, optional(read_budget))
    apply: bool | Literal["always"] | str = _option(False, _apply)
    stop_after: bool = _option(False, flag)
    on_failure: Literal["warn", "error"] | str = _option(
        "warn", _one_of("warn", "error", warning="warn", **{"raise": "error"})
    )
    monitor: str | None = _option(None, optional(text))
    monitor_mode: Literal["min", "max"] | str = _option(
        "min", _one_of("min", "max", minimize="min", minimise="min", maximize="max", maximise="max")
    )
    optimizer_idx: Count | Sequence[Count] | str = _option(0, read_optimizer_idx)
    power: float = _option(5.0, positive)
    updates_per_point: Count = _option(1, partial(whole, high=MOST_POINTS))
    trial_steps: Count | None = _option(None, optional(partial(whole, low=4, high=MOST_POINTS)))
    dataloader: Any = None
    momentum: float | None = _option(None, optional(partial(number, high=1)))
    loss_source: Literal["training", "validation"] | str = _option(
        "training", _one_of("training", "validation", train="training", val="validation")
    )
    val_batches: Count = _option(8, _count)
    smoothing: Literal["debiased", "plain"] | str = _option("debiased", _one_of("debiased", "plain"))
    smoothing_weight: float | None = _option(None, optional(partial(positive, high=1)))
    early_stop_threshold: float | bool | str | None = _option("auto", _threshold)
    min_points: Count = _option(5, _count)
    skip_start: Count = _option(0, _count)
    skip_end: Count = _option(0, _count)
    at_epochs: Count | Sequence[Count] = _option(0, _epochs)
    checkpoint_dir: str | os.PathLike[str] | None = None
    with_callbacks: Sequence[_Named] | _Named | None = _option(None, read_entries)

    def __post_init__(self) -> None:
        check_sizes(vars(self) | {"dataloader": None})
        for option in fields(self):
            if "read" in option.metadata:
                setattr(self, option.name, option.metadata["read"](option.name, getattr(self, option.name)))
        if self.min_lr >= self.last_lr:
            raise ValueError(f"`min_lr` must be below `max_lr`, got {self.min_lr:g} and {self.last_lr:g}.")
        if self.dataloader is not None and not isinstance(self.dataloader, Iterable):
            raise ValueError(f"`dataloader` takes a loader, got {self.dataloader!r}. Wrap a dataset in `DataLoader`.")
        if self.monitor_mode == "max" and self.monitor is None:
            raise ValueError("`monitor_mode='max'` is for a score. Name it, as in `monitor='val_acc'`.")
        if self.validates and not self.val_batches:
            raise ValueError("`loss_source='validation'` needs `val_batches` of 1 or more.")
        if not self.at_epochs:
            raise ValueError("`at_epochs` is empty, so the test would never run. Write `at_epochs=[0]`.")
        if parse_duration(self.num_steps).measured_on is TIME:
            raise ValueError(
                f"`num_steps={self.num_steps!r}` is a time. To limit the test's time, pass it as `budget`."
            )
        if parse_duration(self.num_steps).unit in ("tick", "step"):
            self.points(Run())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"version": 2}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Until version 2, `max_lr=10` and `trials=5` were the defaults, and meant what None means now."""
        vars(self).update(state)
        if vars(self).pop("version", 1) == 1:
            self.max_lr = None if self.max_lr == _USUAL_MAX_LR else self.max_lr
            self.trials = None if self.trials == USUAL_TRIALS else self.trials

    @property
    def epochs(self) -> tuple[int, ...]:
        """The epochs at whose start the test runs, in order."""
        return listed(self.at_epochs)

    @property
    def reach(self) -> Reach:
        """The optimizers that it tests."""
        return Reach(read_optimizer_idx("optimizer_idx", self.optimizer_idx))

    def tested(self, optimizers: Sequence[Optimizer]) -> dict[int, Rates]:
        """Their rates, by index."""
        return {index: Rates.of(optimizers, index) for index in self.reach.indices(len(optimizers))}

    @property
    def callback_entries(self) -> tuple[Any, ...]:
        """The entries of `with_callbacks`."""
        return listed(self.with_callbacks or ())

    def is_default(self, name: str) -> bool:
        """Whether the user has left that option to the test. By value, since a saved config spells out every one."""
        return bool(getattr(self, name) == getattr(Settings, name))

    def applies(self, suggestion: float | None, reliable: bool) -> bool:
        """Return whether a result is to replace the configured rate."""
        return suggestion is not None and (self.apply == "always" or (bool(self.apply) and reliable))

    @property
    def searches(self) -> bool:
        """Whether trials follow the sweep."""
        return self.method == "auto" and self.trials != 0

    @property
    def most_trials(self) -> int:
        """The trials of a round without a budget."""
        return USUAL_TRIALS if self.trials is None else self.trials

    @property
    def validates(self) -> bool:
        """Whether the sweep is judged on validation data."""
        return self.loss_source == "validation"

    @property
    def sign(self) -> int:
        """The factor that makes the monitored value a loss."""
        return 1 if self.monitor_mode == "min" else -1

    @property
    def last_lr(self) -> float:
        """The rate at which the sweep is planned to end."""
        return self.max_lr or _USUAL_MAX_LR

    @property
    def highest_lr(self) -> float:
        """The highest rate that the test may try or suggest."""
        is_open = self.searches and self.mode == "exponential" and self.max_lr is None
        return _HIGHEST_LR if is_open else self.last_lr

    def points(self, run: Run, sizes: Sizes | None = None) -> int:
        """The points of the sweep. A duration with a unit counts the updates of all points together."""
        amount, unit = length = parse_duration(self.num_steps)
        run = run.as_automatic()
        if unit == "share" and STEP.length(run) is None:
            raise ValueError(f"`num_steps={self.num_steps!r}` needs a run of known length. Write a number of points.")
        given = self.num_steps
        if length.measured_on and sizes:  # by the size of the first batch
            given = f"{math.ceil(amount / sizes.first(length.measured_on))} batches"
        updates = Span(STEP.length(run), run=run).count(given)
        points = int(amount) if unit == "tick" else -(-updates // self.updates_per_point)
        if not 2 <= points <= MOST_POINTS:
            raise ValueError(
                f"`num_steps={self.num_steps!r}` is {points} point(s), but a sweep has from 2 to {MOST_POINTS:,}."
                " 100 is usual."
            )
        return points

    def smoother(self) -> Smoother:
        """A fresh running average."""
        debiased = self.smoothing == "debiased"
        return Smoother(self.smoothing_weight or _USUAL_WEIGHT[self.smoothing], debiased)
