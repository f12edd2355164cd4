"""Analyze a round of trials of one length. Rates are in decades (log10), and trials lie on whole quarter decades."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightning_lrsched.range_test.curve import SIGNIFICANT, SweepAnalysis

DEFAULT_TRIAL_STEPS, MIN_TRIALS = 50, 3  # the updates in a short trial, and the trials that can bracket a rate
_RISE, _FALL = 0.15, 0.25  # shares of a short trial
_MIN_PAIRS, _UNMOVED = 4, 10  # at a rate this many times below a trial's, the sweep stands for the untrained model
_CLEAR = 2.0  # standard errors
_CLEAN_SWEEP = 10  # a fall of this many times the noise
_BARELY_MOVED = 0.05  # a distance


class TrialResult(NamedTuple):
    """One finished trial.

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
    """Return a quick rise, a long hold that tests whether the rate is stable, and a fall that lets the loss settle."""
    rise, fall = math.ceil(_RISE * updates), math.ceil(_FALL * updates)
    return [min((index + 1) / rise, 1.0, (updates - index) / fall) for index in range(updates)]


def last_quarter(losses: Sequence[float]) -> Sequence[float]:
    """Return the losses of a trial's last quarter. All trials see the same batches, so their noise cancels."""
    return losses[-math.ceil(_FALL * len(losses)) :]


def _in_standard_errors(differences: Sequence[float], error: float | None = None) -> float:
    error = float(np.std(differences)) / math.sqrt(len(differences)) if error is None else error
    return float(np.mean(differences)) / max(error, 1e-200)


class TrialRound:
    """Trials of one length, in the order of their rates.

    Args:
        untrained: The untrained model's score on the value that the trials are judged by.
    """

    def __init__(self, trials: Sequence[TrialResult], sweep: SweepAnalysis, untrained: float) -> None:
        self.trials, self._sweep = sorted(trials), sweep
        self.updates = trials[0].updates
        self.best = min(self.trials, key=lambda trial: trial.loss)
        self._best_index = self.trials.index(self.best)
        self.fall, self._is_judged_like_the_sweep = untrained - self.best.loss, untrained == sweep.start
        self.decades = np.array([trial.quarter for trial in self.trials]) / 4

    def gain(self, trial: TrialResult) -> float:
        """Return how far the trial's loss fell below the untrained model's, in standard errors."""
        count = max(len(last_quarter(trial.losses)), min(len(trial.losses) // 2, 2 * _MIN_PAIRS))
        sweep, ending = self._sweep, trial.losses[-count:]
        if not math.isfinite(trial.loss):
            return -math.inf
        # A comparison on the same batches has far less noise.
        swept = sweep.by_update[trial.updates - len(ending) : trial.updates]
        pairs = [before - after for (lr, before), after in zip(swept, ending, strict=False) if lr * _UNMOVED < trial.lr]
        if len(pairs) >= _MIN_PAIRS and len(trial.losses) == trial.updates:
            return _in_standard_errors(pairs)
        error = sweep.noise * math.sqrt(len(trial.losses) / trial.updates / len(ending) + sweep.start_variance)
        return _in_standard_errors([sweep.start - loss for loss in ending], error)

    def is_harmful(self, trial: TrialResult) -> bool:
        """Return whether the trial ended clearly worse than it began."""
        return self.gain(trial) < -_CLEAR

    @property
    def loss_has_fallen(self) -> bool:
        """Whether any trial has lowered the sweep's kind of loss by more than noise."""
        return max(map(self.gain, self.trials)) > SIGNIFICANT

    @property
    def has_learnt(self) -> bool:
        """Whether the best trial has improved the judged value too, and without ruining the loss."""
        if not (self.fall > 0 and self.loss_has_fallen) or self.is_harmful(self.best):
            return False
        # A value that is no loss can favour a rate at which most of a lower rate's progress is lost.
        falls = [self._loss_fall(trial) for trial in self.trials[: self._best_index + 1] if math.isfinite(trial.loss)]
        return self._is_judged_like_the_sweep or falls[-1] >= max(falls) / 2

    def _loss_fall(self, trial: TrialResult) -> float:
        return self._sweep.start - float(np.mean(last_quarter(trial.losses)))

    @property
    def is_on_a_plateau(self) -> bool:
        """Whether the weights could move far at no cost. They cannot in a model that is already trained."""
        return any(trial.distance > _BARELY_MOVED and not self.is_harmful(trial) for trial in self.trials)

    @property
    def is_level(self) -> bool:
        """Whether a decade of rates ends at one loss just below the start, as a constant prediction does."""
        ending = np.array(last_quarter(self.best.losses))
        alike = [
            trial.quarter
            for trial in self.trials
            if len(trial.losses) == len(self.best.losses) and math.isfinite(trial.loss)
            if _in_standard_errors(last_quarter(trial.losses) - ending) < _CLEAR
        ]
        return max(alike) - min(alike) >= 4 and self.hardly_fell

    @property
    def hardly_fell(self) -> bool:
        """Whether the best trial's loss ended within the noise of a single batch from where it began."""
        return self._loss_fall(self.best) < _CLEAR * self._sweep.noise

    @property
    def open_side(self) -> int:
        """-1 if no trial lies below the best, 1 if none lies above it, and 0 if it is bracketed."""
        return -1 if self.best is self.trials[0] else 1 if self.best is self.trials[-1] else 0

    def height(self, decades: np.ndarray | float) -> np.ndarray:
        """Return the share of the best trial's improvement that is lost at a rate, interpolated between the trials."""
        heights = np.minimum([(trial.loss - self.best.loss) / self.fall for trial in self.trials], 1)
        return np.asarray(np.interp(decades, self.decades, heights))

    @property
    def vertex(self) -> float:
        """The lowest point of the parabola through the best trial and its neighbours, in decades."""
        if self.open_side:
            return self.best.quarter / 4
        places = self.decades[self._best_index - 1 :][:3]
        slopes, middles = np.diff(self.height(places)) / np.diff(places), (places[1:] + places[:-1]) / 2
        return float(np.interp(0, slopes, middles))

    @property
    def best_decade(self) -> float:
        """The vertex, but no higher than where a clean sweep has turned upward, unless a trial got lower than that."""
        sweep = self._sweep
        is_clean = sweep.problem is None and not sweep.never_rose and _CLEAN_SWEEP * sweep.noise < self.fall
        is_capped = is_clean and self._is_judged_like_the_sweep and self.fall < sweep.fall
        return min(self.vertex, sweep.floor) if is_capped else self.vertex

    def next_quarter(self, lowest: int, highest: int) -> int | None:
        """Go outward until the best trial has a worse one on each side, and then into the gaps beside it."""
        first, last, best = self.trials[0], self.trials[-1], self.best.quarter
        wanted = []
        if not self.loss_has_fallen:  # the order of the trials is noise, so go by how far the weights moved
            if self.is_harmful(first) or first.distance > 1:
                wanted.append(first.quarter - min(max(round(4 * math.log10(max(first.distance, 1))), 4), 8))
            elif not self.is_harmful(last):
                wanted.append(last.quarter + (2 if last.distance > _BARELY_MOVED else 4))
        stride = 2 if len(self.trials) < 3 else 4
        wanted += [best - stride] * (self.best is first) + [best + stride] * (self.best is last)
        wanted = [min(max(quarter, lowest), highest) for quarter in wanted]
        neighbours = self.trials[max(self._best_index - 1, 0) : self._best_index + 2]
        gaps = [trial.quarter - best for trial in sorted(neighbours, key=lambda trial: trial.loss)]
        wanted += [best + gap // 2 for gap in [wide for wide in gaps if abs(wide) > 2] + gaps]
        wanted += [best - 2, best + 2]
        known = {trial.quarter for trial in self.trials}
        return next((quarter for quarter in wanted if quarter not in known and lowest <= quarter <= highest), None)
