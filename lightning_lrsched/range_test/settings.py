"""Check the arguments of `LRRangeTestCallback`."""

import math
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from fractions import Fraction
from functools import partial
from typing import Any, Literal

from lightning_lrsched._arguments import (
    Count,
    as_bool,
    as_choice,
    as_float,
    as_int,
    as_positive,
    as_str,
    as_tuple,
    check_sizes,
    import_object,
    is_import_path,
    optional,
    to_builtin,
)
from lightning_lrsched._lightning.imports import Callback
from lightning_lrsched._optim.selector import GroupSelector, as_optimizer_idx
from lightning_lrsched.range_test.budget import BatchMeasurer, as_budget
from lightning_lrsched.range_test.curve import Smoother
from lightning_lrsched.range_test.other_callbacks import as_callback_entries
from lightning_lrsched.range_test.rules import RULES
from lightning_lrsched.range_test.search import DEFAULT_TRIALS
from lightning_lrsched.schedules.base import Span
from lightning_lrsched.schedules.clocks import STEP, TIME, RunSize
from lightning_lrsched.schedules.durations import DurationLike, as_positive_duration, parse_duration

_MAX_POINTS = 1_000_000
MAX_TRIALS = 100
_DEFAULT_MAX_LR = 10.0
_HIGHEST_LR = 1000.0  # without a `max_lr`, `auto` may go on up to this rate while the loss has not risen
_SCORE_WORDS = re.compile(
    r"acc|accuracy|top\d|f1|auc|auroc|m?ap|m?iou|precision|recall|bleu|rouge\w*|psnr|ssim|r2|reward|spearman|pearson"
)
_LOSS_WORDS = re.compile(r"loss|err|error|nll|mse|rmse|mae|perplexity|ppl|wer|cer|neg|negative|minus")
_DEFAULT_SMOOTHING_WEIGHT = {"debiased": 0.02, "plain": 0.05}  # fastai's and torch-lr-finder's


def _one_of(*choices: str, **aliases: str) -> Callable[[str, Any], str]:
    return partial(as_choice, choices=choices, aliases=aliases)


def _as_method(name: str, value: Any) -> Any:
    value = import_object(name, value) if is_import_path(value) else value
    if callable(value):
        return value
    return as_choice(name, value, ["auto", *RULES], {"steepest": "steep", "min": "minimum"})


def _as_threshold(name: str, value: Any) -> float | str | None:
    word = str(to_builtin(value)).strip().lower()
    if word in ("none", "off", "false"):  # YAML reads `off` as False
        return None
    if word.isalpha():
        return as_choice(name, word, ["auto"], {"on": "auto", "true": "auto"})
    return as_float(name, value, low=1)


def _as_apply(name: str, value: Any) -> bool | str:
    if str(to_builtin(value)).strip().lower() == "always":
        return "always"
    try:
        return as_bool(name, value)
    except ValueError:
        raise ValueError(f"`{name}` must be true or false, or 'always', got {value!r}.") from None


def _as_epochs(name: str, value: Any) -> list[int]:
    return sorted({_as_count(name, epoch) for epoch in as_tuple(value)})


def _option(default: Any, read: Callable[[str, Any], Any]) -> Any:
    """Declare a field with the function that checks and converts its value."""
    return field(default=default, metadata={"read": read})


_CallbackEntry = str | type[Callback] | Callback
_as_count = partial(as_int, low=0)


@dataclass
class Settings:
    """Holds the arguments of `LRRangeTestCallback`, whose docstring says what each one means."""

    min_lr: float = _option(1e-7, as_positive)
    max_lr: float | None = _option(None, optional(as_positive))
    num_steps: DurationLike = _option(100, as_positive_duration)
    _: KW_ONLY
    mode: Literal["exponential", "linear", "power"] | str = _option(
        "exponential", _one_of("exponential", "linear", "power", exp="exponential")
    )
    method: str | Callable[..., float | None] = _option("auto", _as_method)
    trials: Count | None = _option(None, optional(partial(as_int, low=0, high=MAX_TRIALS)))
    budget: DurationLike | None = _option(None, optional(as_budget))
    apply: bool | Literal["always"] | str = _option(False, _as_apply)
    stop_after: bool = _option(False, as_bool)
    on_failure: Literal["warn", "error"] | str = _option(
        "warn", _one_of("warn", "error", warning="warn", **{"raise": "error"})
    )
    monitor: str | None = _option(None, optional(as_str))
    monitor_mode: Literal["min", "max"] | str = _option(
        "min", _one_of("min", "max", minimize="min", minimise="min", maximize="max", maximise="max")
    )
    optimizer_idx: Count | Sequence[Count] | str = _option(0, as_optimizer_idx)
    power: float = _option(5.0, as_positive)
    updates_per_point: Count = _option(1, partial(as_int, high=_MAX_POINTS))
    trial_steps: Count | None = _option(None, optional(partial(as_int, low=4, high=_MAX_POINTS)))
    dataloader: Any = None
    momentum: float | None = _option(None, optional(partial(as_float, high=1)))
    loss_source: Literal["training", "validation"] | str = _option(
        "training", _one_of("training", "validation", train="training", val="validation")
    )
    val_batches: Count = _option(8, _as_count)
    smoothing: Literal["debiased", "plain"] | str = _option("debiased", _one_of("debiased", "plain"))
    smoothing_weight: float | None = _option(None, optional(partial(as_positive, high=1)))
    early_stop_threshold: float | bool | str | None = _option("auto", _as_threshold)
    min_points: Count = _option(5, _as_count)
    skip_start: Count = _option(0, _as_count)
    skip_end: Count = _option(0, _as_count)
    at_epochs: Count | Sequence[Count] = _option(0, _as_epochs)
    checkpoint_dir: str | os.PathLike[str] | None = None
    with_callbacks: Sequence[_CallbackEntry] | _CallbackEntry | None = _option(None, as_callback_entries)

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
        if self.validates_sweep and not self.val_batches:
            raise ValueError("`loss_source='validation'` needs `val_batches` of 1 or more.")
        if not self.at_epochs:
            raise ValueError("`at_epochs` is empty, so the test would never run. Write `at_epochs=[0]`.")
        if parse_duration(self.num_steps).measured_clock is TIME:
            raise ValueError(
                f"`num_steps={self.num_steps!r}` is a time. To limit the test's time, pass it as `budget`."
            )
        if parse_duration(self.num_steps).unit in ("tick", "step"):
            self.points(RunSize())  # raises for too few or too many points

    @property
    def epochs(self) -> tuple[int, ...]:
        """The epochs at whose start the test runs, in order."""
        return as_tuple(self.at_epochs)

    @property
    def selector(self) -> GroupSelector:
        return GroupSelector(as_optimizer_idx("optimizer_idx", self.optimizer_idx))

    @property
    def callback_entries(self) -> tuple[Any, ...]:
        return as_tuple(self.with_callbacks or ())

    def is_default(self, name: str) -> bool:
        """Return whether the option has its default value. A saved config spells out every default."""
        return bool(getattr(self, name) == getattr(Settings, name))

    def should_apply(self, suggestion: float | None, reliable: bool) -> bool:
        """Return whether a result is to replace the configured rate."""
        return suggestion is not None and (self.apply == "always" or (bool(self.apply) and reliable))

    @property
    def runs_trials(self) -> bool:
        """Whether trials follow the sweep."""
        return self.method == "auto" and self.trials != 0

    @property
    def max_trials(self) -> int:
        """The number of trials in a round without a budget."""
        return DEFAULT_TRIALS if self.trials is None else self.trials

    @property
    def validates_sweep(self) -> bool:
        """Whether the sweep is judged on validation data."""
        return self.loss_source == "validation"

    @property
    def sign(self) -> int:
        """The factor that makes the monitored value a loss."""
        return 1 if self.monitor_mode == "min" else -1

    @property
    def last_lr(self) -> float:
        """The rate at which the sweep is planned to end."""
        return self.max_lr or _DEFAULT_MAX_LR

    @property
    def highest_lr(self) -> float:
        """The highest rate that the test may try or suggest."""
        may_extend = self.runs_trials and self.mode == "exponential" and self.max_lr is None
        return _HIGHEST_LR if may_extend else self.last_lr

    def points(self, run: RunSize, sizes: BatchMeasurer | None = None) -> int:
        """Return the points of the sweep. A duration with a unit counts the updates of all points together."""
        amount, unit = length = parse_duration(self.num_steps)
        run = run.as_automatic()
        if unit == "share" and STEP.length(run) is None:
            raise ValueError(f"`num_steps={self.num_steps!r}` needs a run of known length. Write a number of points.")
        given = self.num_steps
        if length.measured_clock and sizes:  # by the size of the first batch
            given = f"{math.ceil(amount / sizes.first(length.measured_clock))} batches"
        updates = Span(STEP.length(run), run=run).count(given)
        points = int(amount) if unit == "tick" else math.ceil(Fraction(updates, self.updates_per_point))
        if not 2 <= points <= _MAX_POINTS:
            raise ValueError(
                f"`num_steps={self.num_steps!r}` is {points} point(s), but a sweep has from 2 to {_MAX_POINTS:,}."
                " 100 is usual."
            )
        return points

    def smoother(self) -> Smoother:
        debiased = self.smoothing == "debiased"
        return Smoother(self.smoothing_weight or _DEFAULT_SMOOTHING_WEIGHT[self.smoothing], debiased)


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+\d?", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name).lower())


def is_score_name(name: str) -> bool:
    """Return whether a metric's name, such as `val_acc`, suggests that a higher value is better."""
    return any(map(_SCORE_WORDS.fullmatch, _words(name))) and not any(map(_LOSS_WORDS.fullmatch, _words(name)))


def check_monitor_mode(settings: Settings) -> str | None:
    """Return a warning if the monitor's name says that `monitor_mode` is the wrong way round."""
    words = _words(settings.monitor or "")
    is_loss, is_score = (any(map(kind.fullmatch, words)) for kind in (_LOSS_WORDS, _SCORE_WORDS))
    if settings.monitor_mode == "min" and is_score_name(settings.monitor or ""):
        return f"`monitor={settings.monitor!r}` is read as a loss. If higher is better, set `monitor_mode='max'`."
    if settings.monitor_mode == "max" and is_loss and not is_score and not {"neg", "negative", "minus"} & set(words):
        return f"`monitor={settings.monitor!r}` is read as a score. If lower is better, set `monitor_mode='min'`."
    return None
