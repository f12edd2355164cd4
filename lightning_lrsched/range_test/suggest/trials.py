"""What trials of one length say. Rates are handled in decades, and trials lie on whole quarter decades."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightning_lrsched.range_test.suggest.reading import SIGNIFICANT, Reading, soft_minimum

_RISE, _FALL = 0.15, 0.25  # shares of a trial
_FEWEST_PAIRS, _UNMOVED = 4, 10  # at a rate this many times below a trial's, the sweep stands for the untrained model
_CLEAR = 2.0  # standard errors
_FLOOR_WIDTH = 0.01  # trials within about this share of the fall from the best count as its floor
_GOOD_HEIGHT, _GOOD_UPDATES = 0.05, 50  # and within this as good, or less in proportion for longer trials
_STIRRED, _REPLACED = 0.05, 1.0  # travels


class Tried(NamedTuple):
    """One finished trial.

    Attributes:
        loss: What it is judged by. Lower is better, and infinite if it diverged.
        losses: The sweep's kind of loss along the way. Where there is one for each update, the batches are the sweep's.
        travel: How far the weights ended from their start, as a multiple of their size there.
        is_sign_based: Whether an update moved all weights equally far, whatever the size of their gradients.
    """

    lr: float
    updates: int
    loss: float
    losses: Sequence[float] = ()
    travel: float = 0.0
    is_sign_based: bool = False

    @property
    def quarter(self) -> int:
        """Its rate in quarter decades."""
        return round(4 * math.log10(self.lr))


def trial_shape(updates: int) -> list[float]:
    """A quick rise, a long hold that tests whether the rate is stable, and a fall that lets the loss settle."""
    rise, fall = math.ceil(_RISE * updates), math.ceil(_FALL * updates)
    return [min((index + 1) / rise, 1.0, (updates - index) / fall) for index in range(updates)]


def late(losses: Sequence[float]) -> Sequence[float]:
    """Those of the fall. Every trial sees the same batches, so their noise cancels in a comparison."""
    return losses[-math.ceil(_FALL * len(losses)) :]


def _in_standard_errors(differences: Sequence[float], error: float | None = None) -> float:
    error = float(np.std(differences)) / math.sqrt(len(differences)) if error is None else error
    return float(np.mean(differences)) / max(error, 1e-200)


class Stage:
    """Trials of one length, in the order of their rates. `start` is what the untrained model is judged at."""

    def __init__(self, trials: Sequence[Tried], reading: Reading, start: float) -> None:
        self.trials, self._reading = sorted(trials), reading
        self.updates = trials[0].updates
        self.best = min(self.trials, key=lambda trial: trial.loss)
        self._best_index = self.trials.index(self.best)
        self.fall = start - self.best.loss
        self.decades = np.array([trial.quarter for trial in self.trials]) / 4

    def _around_the_best(self, below: int, above: int) -> list[Tried]:
        """The best trial, with up to this many neighbours on each side."""
        return self.trials[max(self._best_index - below, 0) : self._best_index + above + 1]

    def gain(self, trial: Tried) -> float:
        """How far its loss fell below the untrained model's, in standard errors: on the same batches, if possible."""
        count = max(len(late(trial.losses)), min(len(trial.losses) // 2, 2 * _FEWEST_PAIRS))
        reading, ending = self._reading, trial.losses[-count:]
        if not math.isfinite(trial.loss):
            return -math.inf
        swept = reading.by_update[trial.updates - len(ending) : trial.updates]
        pairs = [before - after for (lr, before), after in zip(swept, ending, strict=False) if lr * _UNMOVED < trial.lr]
        if len(pairs) >= _FEWEST_PAIRS and len(trial.losses) == trial.updates:
            return _in_standard_errors(pairs)
        error = reading.noise * math.sqrt(len(trial.losses) / trial.updates / len(ending) + reading.start_variance)
        return _in_standard_errors([reading.start - loss for loss in ending], error)

    def is_harmful(self, trial: Tried) -> bool:
        """Whether it ended clearly worse than it began."""
        return self.gain(trial) < -_CLEAR

    @property
    def has_taken_hold(self) -> bool:
        """Whether any trial's fall is more than noise."""
        return max(map(self.gain, self.trials)) > SIGNIFICANT

    @property
    def has_learnt(self) -> bool:
        """Whether the judged value has fallen too. It has not where all trials overfit."""
        return self.fall > 0 and self.has_taken_hold

    @property
    def is_on_a_plateau(self) -> bool:
        """Whether the weights could move far at no cost. They cannot in a model that is already trained."""
        return any(trial.travel > _STIRRED and not self.is_harmful(trial) for trial in self.trials)

    @property
    def highest_harmless(self) -> float:
        """In decades. If all trials did harm, the lowest."""
        return (
            max((trial.quarter for trial in self.trials if not self.is_harmful(trial)), default=self.trials[0].quarter)
            / 4
        )

    @property
    def travel_slope(self) -> float:
        """From 0 if trials around the best all take the weights equally far, to 1 if the way grows with the rate."""
        near = [trial for trial in self._around_the_best(0, 1) if trial.travel]
        if len(near) < 2:
            near = [trial for trial in self._around_the_best(1, 0) if trial.travel]
        if len(near) < 2:
            return 0.0
        return min(max(math.log(near[1].travel / near[0].travel) / math.log(near[1].lr / near[0].lr), 0), 1)

    @property
    def is_level(self) -> bool:
        """Whether a decade of rates ends at one loss just below the start, as a constant prediction does."""
        ending = np.array(late(self.best.losses))
        alike = [
            trial.quarter
            for trial in self.trials
            if len(trial.losses) == len(self.best.losses) and math.isfinite(trial.loss)
            if _in_standard_errors(late(trial.losses) - ending) < _CLEAR
        ]
        return max(alike) - min(alike) >= 4 and self._reading.start - ending.mean() < _CLEAR * self._reading.noise

    @property
    def open_side(self) -> int:
        """-1 if no trial lies below the best, 1 if none lies above it, and 0 if it is bracketed."""
        return -1 if self.best is self.trials[0] else 1 if self.best is self.trials[-1] else 0

    @property
    def is_below_a_cliff(self) -> bool:
        """Whether the next trial above the best did harm."""
        return self.best is not self.trials[-1] and self.is_harmful(self.trials[self._best_index + 1])

    def height(self, decades: np.ndarray | float) -> np.ndarray:
        """The loss above the best trial's, as a share of its fall, with straight lines between the trials."""
        heights = np.minimum([(trial.loss - self.best.loss) / self.fall for trial in self.trials], 1)
        return np.asarray(np.interp(decades, self.decades, heights))

    @property
    def soft_floor(self) -> float:
        """The middle of the lowest ground. It leans away from a steep edge."""
        places = np.linspace(self.decades[0], self.decades[-1], 201)
        return soft_minimum(places, self.height(places), _FLOOR_WIDTH)

    @property
    def vertex(self) -> float:
        """That of the parabola through the best trial and its neighbours."""
        if self.open_side:
            return self.best.quarter / 4
        places = self.decades[self._best_index - 1 :][:3]
        slopes, middles = np.diff(self.height(places)) / np.diff(places), (places[1:] + places[:-1]) / 2
        return float(np.interp(0, slopes, middles))

    @property
    def good(self) -> tuple[float, float]:
        """The lowest and the highest rate that ended about as well as the best."""
        places = np.union1d(np.linspace(self.decades[0], self.decades[-1], 201), self.decades)
        good = places[self.height(places) <= _GOOD_HEIGHT * min(_GOOD_UPDATES / self.updates, 1)]
        return float(good.min()), float(good.max())

    def next_rate(self, lowest: int, highest: int, fills_gaps: bool) -> float | None:
        """Outward until the best trial has a worse one on each side, and then into the gaps beside it."""
        first, last, best = self.trials[0], self.trials[-1], self.best.quarter
        wanted = []
        if not self.has_taken_hold:  # so the order of the trials is noise
            if self.is_harmful(first) or first.travel > _REPLACED:
                wanted.append(first.quarter - min(max(round(4 * math.log10(max(first.travel, 1))), 4), 8))
            elif not self.is_harmful(last):
                wanted.append(last.quarter + (2 if last.travel > _STIRRED else 4))
        stride = 2 if len(self.trials) < 3 else 4
        wanted += [best - stride] * (self.best is first) + [best + stride] * (self.best is last)
        wanted = [min(max(quarter, lowest), highest) for quarter in wanted]
        neighbours = sorted(self._around_the_best(1, 1), key=lambda trial: trial.loss)
        gaps = [trial.quarter - best for trial in neighbours]
        wanted += [best + gap // 2 for gap in [wide for wide in gaps if abs(wide) > 2] + gaps * fills_gaps]
        wanted += [best - 2, best + 2] * fills_gaps
        known = {trial.quarter for trial in self.trials}
        new = [quarter for quarter in wanted if quarter not in known and lowest <= quarter <= highest]
        return 10 ** (new[0] / 4) if new else None
