"""Decide from the recent losses whether the loss has risen, and whether the updates can be the cause.

A rise is measured from the best level so far, as a share of the progress that the run had made. That needs neither a
unit nor a sign. The more of its progress a run has lost, the sooner the rise counts.

Many healthy runs have such rises, since their targets or their data move. What sets a blow-up apart is that it comes
with large updates, or all at once.
"""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Values = NDArray[np.float64]

COLUMNS = 6
_HORIZON = 1000
_FIRST = 3  # losses that tell the starting level


NOT_FINITE, EXPLOSION, JUMP, COLLAPSE = "not finite", "explosion", "jump", "collapse"

WINDOW = 20
EARLY_UPDATES = 200  # updates. So early, a run may pass its best level within a few updates
_BRIEF = 5
_DURATIONS = (WINDOW, 2 * WINDOW, 4 * WINDOW, 8 * WINDOW)
_LOST = 16.0  # a rise counts once its duration times the share of the progress that it has lost is this much
_COOLED = 0.9  # a loss at less than this share of the rate is no standard, as before a warm restart
_ERRORS = 4.5  # standard errors, because the best level is the lowest of some hundred noisy levels
_LEAST = 0.1  # of the best level itself, for a run that has little noise and has made little progress
_LEAST_PROGRESS = 3.0  # times the noise, for a run that was good from the start
_STRAYS = 0.1  # the share of the losses that may reach the best level, while the loss counts as up
_RECOVERING = 0.5  # of the rise, from the first half of a long stretch to the second
_STEADY = 0.2  # the noise of a model that predicts a constant, as a share of its loss
_LEAP = 0.6  # of the starting level, from one update to the next
_MOST = 0.8  # of the progress
EXPLOSIVE_GROWTH = 10.0  # a growth of the loss, the gradient or the weights that is an explosion
LARGE_UPDATE = 0.06  # of the weights' norm, on average over 10 updates. Healthy rises were seen with up to 0.04
_LARGE_IN_A_WARMUP, _LARGE_IN_A_DRIFT = 0.04, 0.18


@dataclass(frozen=True)
class History:
    """The last thousand updates with a finite loss that led to the present weights.

    Attributes:
        rows: The batch count, loss, learning rate, gradient norm, change and weight norm of each update.
        start: The level of the loss when the run began.
        age: The number of updates with a finite loss since the run began.
        not_finite: The number of losses since the last finite loss.
        start_norm: The weight norm of the run's first update, or 0 until that is known.
    """

    rows: Values = field(default_factory=partial(np.empty, (0, COLUMNS)))
    start: float | None = None
    age: int = 0
    not_finite: int = 0
    start_norm: float = 0.0

    @property
    def batches(self) -> Values:
        """The number of batches that the run had finished after each update."""
        return self.rows[:, 0]

    @property
    def losses(self) -> Values:
        return self.rows[:, 1]

    @property
    def rates(self) -> Values:
        return self.rows[:, 2]

    @property
    def gradient_norms(self) -> Values:
        """The norm of each update's gradient, before the spike filter."""
        return self.rows[:, 3]

    def update_sizes(self, largest_norm: float) -> Values:
        """Return how far each update moved the weights, as a share of their norm, or of `largest_norm` if less."""
        norms = np.minimum(self.rows[:, 5], largest_norm or np.inf)
        sizes: Values = np.divide(self.rows[:, 4], norms, out=np.zeros(len(norms)), where=norms > 0)
        return np.nan_to_num(sizes, nan=1e6).clip(max=1e6)

    def extended(self, rows: Values) -> "History":
        """Return this history with more rows, whose losses need not be finite."""
        finite = np.flatnonzero(np.isfinite(rows[:, 1]))
        not_finite = len(rows) - 1 - int(finite[-1]) if len(finite) else self.not_finite + len(rows)
        joined, start = np.concatenate([self.rows, rows[finite]]), self.start
        if start is None and len(joined) >= _FIRST:  # the first may be a bad batch, and the others already too high
            start = float(min(joined[0, 1], np.median(joined[:_FIRST, 1])))
        start_norm = self.start_norm or (float(joined[0, 5]) if len(joined) else 0.0)
        return History(joined[-_HORIZON:], start, self.age + len(finite), not_finite, start_norm)

    def restarted(self, shift: float | None = 0.0) -> "History":
        """Return an empty history, for a run whose losses have changed by `shift`, or by an unknown amount if None."""
        start = None if shift is None or self.start is None else self.start + shift
        return History(self.rows[:0], start, self.age, start_norm=self.start_norm)


class Failure(NamedTuple):
    """A rise of the loss, or a loss that is not finite.

    Attributes:
        cause: The kind of failure, as `Rollback.cause` reports it.
        onset: The batch count at which the loss was last low.
        warmup_rate: The learning rate at the onset, if it was rising to new heights then.
        best: The level of the loss before the onset.
        level: The level of the loss now.
        update_size: The largest mean size of 10 updates in a row, from just before the onset on.
        has_large_updates: Whether that size is enough to have caused the rise.
        is_abrupt: Whether the run lost most of its progress at once. For a loss that is not finite, whether no rise
            came before.
    """

    cause: str
    onset: int
    warmup_rate: float | None = None
    best: float = math.nan
    level: float = math.nan
    update_size: float = 0.0
    has_large_updates: bool = False
    is_abrupt: bool = False

    @property
    def rise(self) -> float:
        """The rise of the loss, or NaN if the loss is not finite."""
        return self.level - self.best

    @property
    def is_suspect(self) -> bool:
        """Whether the updates may be the cause. A gradual rise under small updates is a moving target."""
        return self.has_large_updates or self.is_abrupt


def find_failure(history: History, is_urgent: bool = False) -> Failure | None:
    """Return the rise that has lasted long enough to count, if any. If urgent, 3 losses can show an explosion."""
    if history.start is None or len(history.losses) < (_BRIEF if is_urgent else 2 * _BRIEF):
        return None
    rises = filter(None, (_rise(history, count, _LOST / count) for count in _DURATIONS))
    explosion = _explosion(history, history.start, 3 if is_urgent else 2 * _BRIEF)
    return explosion or next(rises, None) or _early_collapse(history, history.start)


def recent_rise(history: History) -> Failure | None:
    """Return the rise that the last 10 losses show, if any: it may be the beginning of a failure."""
    return _rise(history, 2 * _BRIEF, _LOST / _DURATIONS[-1])


def ends_high(history: History) -> bool:
    """Whether the last losses show a suspect rise, or the very last loss has lost half of the progress."""
    return bool(((rise := recent_rise(history)) and rise.is_suspect) or _rise(history, 1, 0.5))


def late_collapse(history: History) -> Failure | None:
    """Return a suspect rise that has cost most of the progress, but is too recent to be judged."""
    rise = _rise(history, 2 * _BRIEF, _MOST)
    if rise is None or not rise.has_large_updates or rise.rise < abs(rise.best) / 2:
        return None
    return rise if (history.batches > rise.onset).sum() <= 3 * WINDOW else None


def ends_above_the_start(history: History) -> bool:
    """Whether the last finite loss is well above the level at which the run began."""
    losses, start = history.losses, history.start
    return start is not None and len(losses) > 0 and bool(losses[-1] > start + _scale(history, start))


def nonfinite_failure(history: History, batches: int) -> Failure:
    """Describe the failure of a run whose loss or weights have stopped being finite, after so many batches."""
    losses, start = history.losses, history.start
    if start is None or not ends_above_the_start(history):
        return Failure(NOT_FINITE, int(history.batches[-1]) if len(losses) else batches, is_abrupt=True)
    failure = _traced_back(history, NOT_FINITE, float(_levels(losses, _BRIEF).min()), start)
    return failure._replace(level=math.nan, is_abrupt=False)


def estimate_noise(losses: Values) -> float:
    """Estimate the standard deviation of the losses' noise, in a way that ignores trends and outliers."""
    return 1.05 * float(np.median(np.abs(np.diff(losses)))) if len(losses) > 1 else 0.0


def _scale(history: History, start: float) -> float:
    return max(abs(start), start - float(history.losses.min()))


def _levels(values: Values, length: int, stride: int = 1) -> Values:
    """Return the median of each stretch of `length` values."""
    levels: Values = np.median(sliding_window_view(values, min(length, len(values)))[::stride], axis=1)
    return levels


def _best_levels(history: History, end: int) -> list[tuple[float, int, int]]:
    """Return the level, end and length of the lowest stretch before `end`, for each length that counts."""
    rates = history.rates[:end]
    is_cooled = rates < _COOLED * np.minimum(np.maximum.accumulate(rates), history.rates[end:].max())
    losses, found = np.where(is_cooled, np.inf, history.losses[:end]), []
    for length in (WINDOW, _BRIEF) if history.age - len(history.losses) + end <= EARLY_UPDATES else (WINDOW,):
        if end >= length:
            levels = _levels(losses, length, stride := length // 4)
            found.append((float(levels.min()), int(levels.argmin()) * stride + length, length))
    return found


def _rise(history: History, count: int, share: float) -> Failure | None:
    """Return the rise, if the last `count` losses have lost this share of the progress and are not falling again."""
    losses, start = history.losses, history.start
    if start is None or len(losses) <= count:
        return None
    earlier, latest = np.split(losses, [-count])
    level = float(_levels(latest, WINDOW, WINDOW).min())
    fall = np.median(latest[: count // 2]) - np.median(latest[count // 2 :]) if count > 2 * WINDOW else 0.0
    for best, end, length in _best_levels(history, len(earlier)):
        then = earlier[max(end - 2 * WINDOW, 0) : max(end, WINDOW)]
        spread = min(estimate_noise(then), estimate_noise(latest)) if count > 1 else estimate_noise(then)
        error = 1.25 * spread * math.sqrt(1 / length + 1 / count)  # of the difference of two medians
        progress = max(start - best, _LEAST_PROGRESS * spread)
        least = max(share * progress, _LEAST * abs(best), fall / _RECOVERING, _ERRORS * error)
        if level - best > least and np.mean(latest <= best) <= _STRAYS:
            now = float(np.median(latest[-WINDOW:]))
            return _traced_back(history, COLLAPSE if abs(now - start) <= (start - best) / 4 else JUMP, best, now)
    return None


def _explosion(history: History, start: float, count: int) -> Failure | None:
    level = float(history.losses[-count:].min())
    if level <= start + EXPLOSIVE_GROWTH * _scale(history, start):
        return None
    best = min(start, float(_levels(history.losses, _BRIEF).min()))
    return _traced_back(history, EXPLOSION, best, max(start, best + _scale(history, start)))._replace(level=level)


def _early_collapse(history: History, start: float) -> Failure | None:
    """Return a burst of high losses that has killed the units before the run had any progress to lose."""
    earlier, latest = np.split(history.losses, [-2 * WINDOW])
    if not len(earlier) or not len(history.losses) == history.age <= EARLY_UPDATES:
        return None
    level = float(_levels(latest, WINDOW, WINDOW).min())
    is_steady = estimate_noise(latest) <= _STEADY * abs(level) and np.mean(latest < start - abs(start) / 2) <= _STRAYS
    if level < start - _LEAST / 2 * abs(start) or not (is_steady or level > start):
        return None
    high = np.flatnonzero(
        earlier > level + max(abs(start) / 2, 6 * estimate_noise(latest), 2 * (np.sort(latest)[-2] - level))
    )
    bursts = high[:-1][np.diff(high) < WINDOW]  # a high loss that stands alone is a bad batch
    if not len(bursts):
        return None
    failure = _failure_at(history, max(int(bursts[0]) - 1, 0), COLLAPSE, start, start)
    return failure if failure.has_large_updates else None


def _traced_back(history: History, cause: str, best: float, level: float) -> Failure:
    """Date the onset to the last stretch that was still near the best level."""
    levels = _levels(history.losses, _BRIEF)
    lowest = min(int(levels.argmin()) + _BRIEF // 2, len(history.losses) - 1)
    if (
        history.age <= EARLY_UPDATES and _warmup_rate(history, lowest) is not None
    ):  # the damage comes well before the rise
        return _failure_at(history, lowest, cause, best, level)
    near = np.flatnonzero(levels <= max(best + (level - best) / 4, levels.min()))
    return _failure_at(history, int(near[-1]), cause, best, level)


def _warmup_rate(history: History, index: int) -> float | None:
    rates = history.rates[: max(index, 1) + 1]
    return float(rates[-1]) if rates[-WINDOW:][0] < rates[-1] >= 0.99 * rates.max() else None


def _failure_at(history: History, onset: int, cause: str, best: float, level: float) -> Failure:
    assert history.start is not None
    first, warmup_rate = max(onset - 2 * _BRIEF, 0), _warmup_rate(history, onset)
    large, largest_norm = LARGE_UPDATE, math.inf
    if level <= history.start + (history.start - best) / 4:
        large = LARGE_UPDATE if warmup_rate is None else _LARGE_IN_A_WARMUP
        largest_norm = 2 * history.start_norm  # too high a rate inflates the weights, which hides how large it is
    elif cause == JUMP and np.diff(history.losses[first:]).max() < _LEAP * _scale(history, history.start):
        large = _LARGE_IN_A_DRIFT  # a moving target takes the loss past its starting level without a leap
    sizes = history.update_sizes(largest_norm)[first:]
    size = float(sliding_window_view(sizes, min(2 * _BRIEF, len(sizes))).mean(axis=1).max())
    is_abrupt = _is_abrupt(history, onset, cause, best, level)
    return Failure(cause, int(history.batches[onset]), warmup_rate, best, level, size, size >= large, is_abrupt)


def _is_abrupt(history: History, onset: int, cause: str, best: float, level: float) -> bool:
    """Whether most of the progress is lost, after a burst of the gradient or a sudden turn to constant predictions."""
    assert history.start is not None
    if onset < WINDOW or level - best < _MOST * (history.start - best):
        return False
    losses, norms = history.losses[onset:], history.gradient_norms
    usual, burst = norms[:onset][-5 * WINDOW :].max(), _levels(norms[onset : onset + WINDOW], _BRIEF).max()
    is_constant = cause == COLLAPSE and estimate_noise(losses) <= _STEADY * min(abs(level), level - best)
    is_sudden = _levels(losses[:WINDOW], _BRIEF).max() >= level - (level - best) / 4
    return bool(burst > EXPLOSIVE_GROWTH * usual > 0 or (is_constant and is_sudden))
