"""Analyze a round of trials of one length. A "decade" is log10 of a rate, and a trial runs at 10 ** (quarter / 4)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightning_lrsched.range_test.curve import SIGNIFICANT, SweepAnalysis

DEFAULT_TRIAL_STEPS = 50
MIN_TRIALS = 3  # the fewest trials that can bracket a rate
_WARMUP_SHARE, _DECAY_SHARE = 0.15, 0.25  # of a short trial
_MIN_PAIRS = 4  # the fewest batches on which a trial is compared with the sweep one by one
_UNTRAINED_RATIO = 10  # at a rate this many times below a trial's, the sweep stands for the untrained model
_CLEAR_DIFFERENCE = 2.0  # in standard errors
_CLEAN_SWEEP_RATIO = 10  # a sweep is clean if the loss falls by this many times the noise
_SMALL_DISTANCE = 0.05  # as a multiple of the weights' norm


class TrialResult(NamedTuple):
    """Describes one finished trial.

    Attributes:
        loss: The value by which the trial is judged. Lower is better, and a trial that diverged has infinity.
        losses: The losses along the way, measured as in the sweep and on the same batches.
        distance: How far the weights ended from their start, as a multiple of their norm at the start.
        late_distance: The distance of the second half of the trial, scaled up to what the peak rate would have given.
    """

    lr: float
    updates: int
    loss: float
    losses: Sequence[float] = ()
    distance: float = 0.0
    late_distance: float = 0.0

    @property
    def quarter(self) -> int:
        """The rate in quarter decades."""
        return round(4 * math.log10(self.lr))


def trial_shape(updates: int) -> list[float]:
    """Return each update's share of the peak rate: a warmup, a long hold that exposes instability, and a decay."""
    rise, fall = math.ceil(_WARMUP_SHARE * updates), math.ceil(_DECAY_SHARE * updates)
    return [min((index + 1) / rise, 1.0, (updates - index) / fall) for index in range(updates)]


def last_quarter(losses: Sequence[float]) -> Sequence[float]:
    """Return the losses of a trial's last quarter. All trials see the same batches, so their noise cancels."""
    return losses[-math.ceil(_DECAY_SHARE * len(losses)) :]


def _in_standard_errors(differences: Sequence[float], error: float | None = None) -> float:
    error = float(np.std(differences)) / math.sqrt(len(differences)) if error is None else error
    return float(np.mean(differences)) / max(error, 1e-200)


class TrialRound:
    """Compares trials of one length, and keeps them in the order of their rates.

    Args:
        untrained: The untrained model's score on the value that the trials are judged by.
    """

    def __init__(self, trials: Sequence[TrialResult], sweep: SweepAnalysis, untrained: float) -> None:
        self.trials, self._sweep = sorted(trials), sweep
        self.updates = trials[0].updates
        self.best = min(self.trials, key=lambda trial: trial.loss)
        self._best_index = self.trials.index(self.best)
        self._fall = untrained - self.best.loss
        self._is_judged_like_the_sweep = untrained == sweep.start
        self._decades = np.array([trial.quarter for trial in self.trials]) / 4

    def _improvement(self, trial: TrialResult) -> float:
        """Return how far the trial's loss fell below the untrained model's, in standard errors."""
        count = max(len(last_quarter(trial.losses)), min(len(trial.losses) // 2, 2 * _MIN_PAIRS))
        sweep, ending = self._sweep, trial.losses[-count:]
        if not math.isfinite(trial.loss):
            return -math.inf
        # A comparison on the same batches has far less noise.
        swept = sweep.by_update[trial.updates - len(ending) : trial.updates]
        pairs = [
            before - after
            for (lr, before), after in zip(swept, ending, strict=False)
            if lr * _UNTRAINED_RATIO < trial.lr
        ]
        if len(pairs) >= _MIN_PAIRS and len(trial.losses) == trial.updates:
            return _in_standard_errors(pairs)
        error = sweep.noise * math.sqrt(len(trial.losses) / trial.updates / len(ending) + sweep.start_variance)
        return _in_standard_errors([sweep.start - loss for loss in ending], error)

    def is_harmful(self, trial: TrialResult) -> bool:
        """Return whether the trial ended clearly worse than it began."""
        return self._improvement(trial) < -_CLEAR_DIFFERENCE

    @property
    def loss_has_fallen(self) -> bool:
        """Whether any trial has lowered the sweep's kind of loss by more than noise."""
        return max(map(self._improvement, self.trials)) > SIGNIFICANT

    @property
    def has_learnt(self) -> bool:
        """Whether the best trial has improved the judged value too, and without ruining the loss."""
        if not (self._fall > 0 and self.loss_has_fallen) or self.is_harmful(self.best):
            return False
        # A value that is no loss can favour a rate at which most of a lower rate's progress is lost.
        falls = [self._loss_fall(trial) for trial in self.trials[: self._best_index + 1] if math.isfinite(trial.loss)]
        return self._is_judged_like_the_sweep or falls[-1] >= max(falls) / 2

    def _loss_fall(self, trial: TrialResult) -> float:
        return self._sweep.start - float(np.mean(last_quarter(trial.losses)))

    @property
    def is_on_a_plateau(self) -> bool:
        """Whether the weights could move far at no cost. That is not so in a model that is already trained."""
        return any(trial.distance > _SMALL_DISTANCE and not self.is_harmful(trial) for trial in self.trials)

    @property
    def predicts_a_constant(self) -> bool:
        """Whether a decade of rates ends at one loss just below the start, as a constant prediction does."""
        ending = np.array(last_quarter(self.best.losses))
        alike = [
            trial.quarter
            for trial in self.trials
            if len(trial.losses) == len(self.best.losses) and math.isfinite(trial.loss)
            if _in_standard_errors(last_quarter(trial.losses) - ending) < _CLEAR_DIFFERENCE
        ]
        return max(alike) - min(alike) >= 4 and self.hardly_fell

    @property
    def hardly_fell(self) -> bool:
        """Whether the best trial's loss ended within the noise of a single batch from where it began."""
        return self._loss_fall(self.best) < _CLEAR_DIFFERENCE * self._sweep.noise

    @property
    def unbracketed_side(self) -> int:
        """-1 if no trial lies below the best, 1 if none lies above it, and 0 if it is bracketed."""
        return -1 if self.best is self.trials[0] else 1 if self.best is self.trials[-1] else 0

    def lost_share(self, decades: np.ndarray | float) -> np.ndarray:
        """Return the share of the best trial's improvement that is lost at a rate, interpolated between the trials."""
        shares = np.minimum([(trial.loss - self.best.loss) / self._fall for trial in self.trials], 1)
        return np.asarray(np.interp(decades, self._decades, shares))

    @property
    def _vertex(self) -> float:
        """The lowest point of the parabola through the best trial and its neighbours, in decades."""
        if self.unbracketed_side:
            return self.best.quarter / 4
        places = self._decades[self._best_index - 1 :][:3]
        slopes, middles = np.diff(self.lost_share(places)) / np.diff(places), (places[1:] + places[:-1]) / 2
        return float(np.interp(0, slopes, middles))

    @property
    def best_decade(self) -> float:
        """The vertex, capped at the floor of a clean sweep that has reached a lower loss than any trial."""
        sweep = self._sweep
        is_clean = sweep.problem is None and not sweep.never_rose and _CLEAN_SWEEP_RATIO * sweep.noise < self._fall
        is_capped = is_clean and self._is_judged_like_the_sweep and self._fall < sweep.fall
        return min(self._vertex, sweep.floor) if is_capped else self._vertex

    def next_quarter(self, lowest: int, highest: int) -> int | None:
        """Return the rate of the next trial in quarter decades, or None if no useful rate is left.

        Trials go outward until the best trial has a worse neighbour on each side, and then fill the gaps beside it.
        """
        first, last, best = self.trials[0], self.trials[-1], self.best.quarter
        candidates = []
        if not self.loss_has_fallen:  # the order of the trials is noise, so go by how far the weights moved
            if self.is_harmful(first) or first.distance > 1:
                quarters_too_high = round(4 * math.log10(max(first.distance, 1)))
                candidates.append(first.quarter - min(max(quarters_too_high, 4), 8))
            elif not self.is_harmful(last):
                candidates.append(last.quarter + (2 if last.distance > _SMALL_DISTANCE else 4))
        stride = 2 if len(self.trials) < 3 else 4
        if self.best is first:
            candidates.append(best - stride)
        if self.best is last:
            candidates.append(best + stride)
        candidates = [min(max(quarter, lowest), highest) for quarter in candidates]
        neighbours = self.trials[max(self._best_index - 1, 0) : self._best_index + 2]
        gaps = [trial.quarter - best for trial in sorted(neighbours, key=lambda trial: trial.loss)]
        wide_gaps = [gap for gap in gaps if abs(gap) > 2]
        candidates += [best + gap // 2 for gap in wide_gaps + gaps]
        candidates += [best - 2, best + 2]
        known = {trial.quarter for trial in self.trials}
        return next((quarter for quarter in candidates if quarter not in known and lowest <= quarter <= highest), None)
