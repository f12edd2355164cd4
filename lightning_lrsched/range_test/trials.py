"""Run the trials that the search asks for: short trials first, and then longer trials if there is a budget."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from statistics import fmean
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from lightning_lrsched._lightning.callback import ScheduleShape, lr_schedules
from lightning_lrsched._lightning.imports import Trainer
from lightning_lrsched._lightning.schedulers import find_schedulers, upcoming_shape
from lightning_lrsched._lightning.trainer import get_optimizers
from lightning_lrsched._torch_internals import local_shard
from lightning_lrsched.range_test.curve import DivergenceDetector
from lightning_lrsched.range_test.report import ProgressDisplay
from lightning_lrsched.range_test.result import Stage, Trial
from lightning_lrsched.range_test.runner import Criterion, PointSpec, Runner, RunOutcome
from lightning_lrsched.range_test.search import DEFAULT_TRIALS, RoundPlan, Search, SearchContext, short_round
from lightning_lrsched.range_test.settings import MAX_TRIALS
from lightning_lrsched.range_test.trial_round import DEFAULT_TRIAL_STEPS, TrialResult, last_quarter, trial_shape
from lightning_lrsched.schedules.base import FALLS
from lightning_lrsched.schedules.clocks import BatchSizes

_MAX_POINTS = 100  # in one trial, because each point waits for the device
_SHAPE_POINTS = 4000
_USUAL_WARMUP = 0.05
_SAMPLED_WEIGHTS = 50_000

_Updates = Sequence[tuple[float, float | None]]  # the rate and the momentum of each update


class TrialSchedule(NamedTuple):
    """Holds the schedule of a budget's trials, with its name for the console."""

    name: str
    shape: ScheduleShape

    def updates(self, peak: float, count: int) -> _Updates:
        shares, momenta = self.shape
        places = [update * len(shares) // count for update in range(count)]
        return [(peak * shares[place], momenta[place] if momenta else None) for place in places]


def choose_trial_schedule(
    trainer: Trainer, optimizer: Optimizer, batch_sizes: BatchSizes, trains_afterwards: bool
) -> TrialSchedule:
    """Return the run's schedule, or a warmup and a cosine if it is unknown or the rate is for a later run."""
    index = get_optimizers(trainer).index(optimizer)
    is_scheduled = lr_schedules(trainer, index) or find_schedulers(trainer, optimizer)
    if trains_afterwards and not is_scheduled:
        return TrialSchedule("a constant rate, as the run has no schedule", ScheduleShape([1.0]))
    with suppress(Exception):  # a scheduler may need arguments or groups that only the real run has
        if (shape := upcoming_shape(trainer, optimizer, _SHAPE_POINTS, batch_sizes)) and max(shape.lr_shares) > 0:
            return TrialSchedule("the run's schedule", shape)
    rise = round(_USUAL_WARMUP * _SHAPE_POINTS)
    fall = [FALLS["cosine"](index / (_SHAPE_POINTS - rise)) for index in range(_SHAPE_POINTS - rise)]
    return TrialSchedule("a 5% warmup and a cosine", ScheduleShape([index / rise for index in range(rise)] + fall))


def has_no_decay(trainer: Trainer, optimizer: Optimizer, batch_sizes: BatchSizes) -> bool:
    """Return whether the run will end near its peak rate. Another library's scheduler is taken to lower the rate."""
    if find_schedulers(trainer, optimizer):
        return False
    return choose_trial_schedule(trainer, optimizer, batch_sizes, trains_afterwards=True).shape.lr_shares[-1] > 0.5


class TrialRunner:
    """Runs trials from the snapshot. Create it before the sweep changes the weights.

    Attributes:
        done: Each finished trial, with its value as it was measured, so a score keeps its sign.
        stages: The length and the judged value of each round.
    """

    def __init__(self, runner: Runner, sweep_criterion: Criterion, display: ProgressDisplay) -> None:
        self._runner, self._settings, self._display = runner, runner.settings, display
        self._sweep_criterion = sweep_criterion
        self._movement = WeightMovement(runner.tested_weights)
        self.done: list[Trial] = []
        self.stages: list[Stage] = []

    def run(self, search: Search, context: SearchContext, schedule: TrialSchedule | None, extra_updates: int) -> None:
        """Run the rounds.

        Args:
            schedule: The schedule of a budget's trials. None without a budget.
            extra_updates: The updates with which the sweep went past its planned end. The trials pay for them.
        """
        settings, left = self._settings, self._runner.updates_left()
        # A second round is worthwhile only if its trials are at least as long as those of the first round.
        pays_for_two_rounds = left >= 2 * DEFAULT_TRIALS * DEFAULT_TRIAL_STEPS
        if schedule is None or (settings.trials is None and settings.trial_steps is None and pays_for_two_rounds):
            if settings.trial_steps is None:
                left = min(left, settings.max_trials * DEFAULT_TRIAL_STEPS - extra_updates)
            if context.run_length and search.suggestion:  # a sweep without an answer needs all its trials
                left = min(left, context.run_length / 2)
            plan = short_round(settings.max_trials, settings.trial_steps, left)
            self._run_round(search, plan, self._sweep_criterion, _short_trial_updates)
        if schedule is not None:
            self._run_long_round(search, context, schedule)

    def _run_long_round(self, search: Search, context: SearchContext, schedule: TrialSchedule) -> None:
        runner, settings, criterion = self._runner, self._settings, self._sweep_criterion
        if runner.validation.is_usable:
            criterion = Criterion(
                settings.monitor, settings.sign, runner.validation.affordable_batches(runner.updates_left())
            )
        untrained, overhead = context.sweep.start, 0.0  # the overhead is the cost of one validation, in updates
        if criterion.val_batches:
            before = runner.budget.used
            outcome = self._run(iter([PointSpec((), validates=True)]), criterion, "Validating")
            if outcome.is_cut_short:
                return
            overhead = max(runner.ranks.all_gather((runner.budget.used - before) / runner.budget.used_per_update))
            if outcome.diverged:  # the untrained model has no finite value
                criterion = self._sweep_criterion
                overhead = overhead if settings.validates_sweep else 0.0
            else:
                untrained = outcome.losses[0]
        length = settings.trial_steps or search.long_trial_length(settings.trials, runner.updates_left(), overhead)
        search.start_round(untrained, follows_the_schedule=True)
        self._run_round(search, RoundPlan(settings.trials or MAX_TRIALS, length), criterion, schedule.updates, overhead)

    def _run_round(
        self,
        search: Search,
        plan: RoundPlan,
        criterion: Criterion,
        shape: Callable[[float, int], _Updates],
        overhead: float = 0.0,
    ) -> None:
        count, cost = 0, plan.length + overhead - 1e-6  # rounding must not cost the last trial
        while count < plan.trials and cost <= self._runner.updates_left() and (lr := search.ask()):
            if (trial := self._run_trial(lr, shape(lr, plan.length), criterion)) is None:
                break
            search.tell(trial)
            count += 1
        if count:
            mode = "min" if criterion.sign > 0 else "max"
            self.stages.append(Stage(count, plan.length, self._runner.name_of(criterion), mode))

    def _run_trial(self, lr: float, updates: _Updates, criterion: Criterion) -> TrialResult | None:
        """Run one trial, and return its result, or None if the budget has cut it short."""
        outcome = self._run(self._points(updates, criterion), criterion, f"Trial at {lr:.2g}")
        if outcome.is_cut_short:
            return None
        self._runner.feedback.end_trial()
        losses = outcome.losses
        if outcome.diverged:
            loss = math.inf
        elif criterion.val_batches:
            loss = losses[-1]
            # These are compared with the sweep, so keep only the sweep's kind of loss.
            losses = losses[-1:] if self._settings.validates_sweep else losses[:-1]
        else:
            loss = fmean(last_quarter(losses))
        norms = self._runner.ranks.all_gather(self._movement.norms())
        self.done.append(Trial(lr, criterion.sign * loss, self._runner.counter.count))
        distance, late_distance = relative_distances(norms, [rate / lr for rate, _ in updates])
        return TrialResult(lr, len(updates), loss, losses, distance, late_distance)

    def _points(self, updates: _Updates, criterion: Criterion) -> Iterator[PointSpec]:
        """Yield a trial's points. They follow the counter of updates, because one batch may make several updates."""
        size, is_past_the_middle = math.ceil(len(updates) / _MAX_POINTS), False
        while (done := self._runner.counter.count) < len(updates):
            if done >= len(updates) // 2 and not is_past_the_middle:
                is_past_the_middle = True
                self._movement.mark_middle()
            yield PointSpec(updates[done : done + size])
        if criterion.val_batches:
            yield PointSpec((), validates=True)

    def _run(self, points: Iterator[PointSpec], criterion: Criterion, title: str) -> RunOutcome:
        runner, settings = self._runner, self._settings
        divergence = DivergenceDetector(None, settings.min_points, settings.smoother(), runner.has_other_optimizers)
        sign = 1 if criterion.val_batches else criterion.sign  # the points before a validation are training losses
        return runner.run(points, criterion, divergence, self._display.start(title, sign))


def _short_trial_updates(peak: float, count: int) -> _Updates:
    return [(peak * share, None) for share in trial_shape(count)]


class WeightMovement:
    """Measures how far a trial moves a sample of this rank's weights. Create it before the weights change."""

    def __init__(self, weights: Callable[[], Iterable[torch.Tensor]]) -> None:
        self._weights = weights
        self._start = self._middle = self._sample()

    def _sample(self) -> list[torch.Tensor]:
        """Sample each trainable tensor with the same odd stride, so that the sample does not keep to one column."""
        weights = [each for each in self._weights() if each.requires_grad]
        shards = [local_shard(each).detach() for each in weights if not torch.nn.parameter.is_lazy(each)]
        shards = [each for each in shards if each.is_floating_point() and each.layout == torch.strided]
        stride = sum(each.numel() for each in shards) // _SAMPLED_WEIGHTS | 1
        return [each.reshape(-1)[::stride].to("cpu", torch.float32, copy=True) for each in shards]

    def mark_middle(self) -> None:
        """Call this when half of a trial's updates are made."""
        self._middle = self._sample()

    def norms(self) -> tuple[float, float, float]:
        """Return the norm of the weights at the start, and their distance from the start and from the middle."""
        now = self._sample()
        return _norm(self._start), _distance(self._start, now), _distance(self._middle, now)


def _norm(tensors: Iterable[torch.Tensor]) -> float:
    return math.hypot(*(float(each.norm()) for each in tensors))


def _distance(before: list[torch.Tensor], after: list[torch.Tensor]) -> float:
    """Return the distance between two samples, or 0 if weights were added or reshaped in between."""
    is_alike = [each.shape for each in before] == [each.shape for each in after]
    return _norm(new - old for old, new in zip(before, after, strict=True)) if is_alike else 0.0


def relative_distances(ranks: list[tuple[float, float, float]], shares: list[float]) -> tuple[float, float]:
    """Return the `distance` and the `late_distance` of a trial.

    Args:
        ranks: Each rank's `norms`.
        shares: The rate of each of the trial's updates, as a share of its peak.
    """
    size, whole, late = (math.hypot(*norms) for norms in zip(*ranks, strict=True))
    if not (size > 0 and math.isfinite(whole + late)):
        return 0.0, 0.0
    second_half = shares[len(shares) // 2 :]
    return whole / size, late / size * len(second_half) / (sum(second_half) or math.inf)
