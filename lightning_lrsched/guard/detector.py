"""Decide from the recent losses whether the loss has risen, and whether the updates can be the cause.

A "level" is the median of several losses in a row. A rise is measured from the best level so far, as a share of the
progress from the starting level to the best level, so the unit and the sign of the loss do not matter. If the loss
fell from 2.5 to 0.5, a rise to 2.1 has lost 80% of the progress. The larger that share, the sooner the rise counts.

Many healthy runs have such rises, since their targets or their data move. A blow-up differs in that it comes with
large updates, or all at once.
"""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Values = NDArray[np.float64]

NOT_FINITE, EXPLOSION, JUMP, COLLAPSE = "not finite", "explosion", "jump", "collapse"

COLUMNS = 6  # of `History.rows`
_MAX_ROWS = 1000

# Numbers of updates.
WINDOW = 20  # between two checks, and behind a level
HALF_WINDOW, _SHORT_WINDOW = 10, 5
EARLY_UPDATES = 200  # so early in a run, the best level may last only a short window
_START_LOSSES = 3  # behind the starting level
_DURATIONS = (WINDOW, 2 * WINDOW, 4 * WINDOW, 8 * WINDOW)

# When a rise counts.
_DURATION_TIMES_SHARE = 16.0  # such as 20 updates with 80% of the progress lost, or 80 updates with 20%
_STANDARD_ERRORS = 4.5  # so many, because the best level is the lowest of some hundred noisy levels
_MIN_RELATIVE_RISE = 0.1  # of the best level, for a run that has little noise and has made little progress
_MIN_PROGRESS = 3.0  # times the noise, for a run that was good from the start
_MAX_LOW_LOSSES = 0.1  # the share of the losses that may still reach the best level
_MAX_RECOVERY = 0.5  # the share of a long rise by which the loss may fall from its first half to its second
_MIN_LR_RATIO = 0.9  # losses at a lower share of the present lr, as before a warm restart, set no best level

# When the updates can have caused a rise.
EXPLOSIVE_GROWTH = 10.0  # of the loss, the gradient or the weights
LARGE_UPDATE = 0.06  # of the weights' norm, on average over 10 updates. Healthy rises were seen with up to 0.04
_LARGE_UPDATE_IN_WARMUP, _LARGE_UPDATE_IN_DRIFT = 0.04, 0.18
_LEAP = 0.6  # of the starting level, from one update to the next. A rise without a leap is a drift
_MOST_OF_PROGRESS = 0.8
_CONSTANT_MODEL_NOISE = 0.2  # the noise of a model that predicts a constant, as a share of its loss


@dataclass(frozen=True)
class History:
    """Holds the last 1,000 updates with a finite loss that led to the present weights.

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
        """Return how far each update moved the weights, as a share of their norm capped at `largest_norm`."""
        norms = np.minimum(self.rows[:, 5], largest_norm or np.inf)
        sizes: Values = np.divide(self.rows[:, 4], norms, out=np.zeros(len(norms)), where=norms > 0)
        return np.nan_to_num(sizes, nan=1e6).clip(max=1e6)

    def extended(self, rows: Values) -> "History":
        """Return this history with more rows, whose losses need not be finite."""
        finite = np.flatnonzero(np.isfinite(rows[:, 1]))
        not_finite = len(rows) - 1 - int(finite[-1]) if len(finite) else self.not_finite + len(rows)
        joined, start = np.concatenate([self.rows, rows[finite]]), self.start
        if start is None and len(joined) >= _START_LOSSES:
            # The first loss may be a bad batch's, and the next losses may already be too high.
            start = float(min(joined[0, 1], np.median(joined[:_START_LOSSES, 1])))
        start_norm = self.start_norm or (float(joined[0, 5]) if len(joined) else 0.0)
        return History(joined[-_MAX_ROWS:], start, self.age + len(finite), not_finite, start_norm)

    def restarted(self, shift: float | None = 0.0) -> "History":
        """Return an empty history, for a run whose losses have changed by `shift`, or by an unknown amount if None."""
        start = None if shift is None or self.start is None else self.start + shift
        return History(self.rows[:0], start, self.age, start_norm=self.start_norm)


class Failure(NamedTuple):
    """Describes a rise of the loss, or a loss that is not finite.

    Attributes:
        cause: The kind of failure, as `Rollback.cause` reports it.
        onset: The batch count at which the loss was last low.
        warmup_rate: The learning rate at the onset, if the run was warming up then.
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
    if history.start is None or len(history.losses) < (_SHORT_WINDOW if is_urgent else HALF_WINDOW):
        return None
    rises = filter(None, (_rise(history, count, _DURATION_TIMES_SHARE / count) for count in _DURATIONS))
    explosion = _explosion(history, history.start, 3 if is_urgent else HALF_WINDOW)
    return explosion or next(rises, None) or _early_collapse(history, history.start)


def recent_rise(history: History) -> Failure | None:
    """Return the rise that the last 10 losses show, if any. A failure may begin with such a rise."""
    return _rise(history, HALF_WINDOW, _DURATION_TIMES_SHARE / _DURATIONS[-1])


def ends_high(history: History) -> bool:
    """Return whether the last losses show a suspect rise, or the very last loss has lost half of the progress."""
    rise = recent_rise(history)
    return (rise is not None and rise.is_suspect) or _rise(history, 1, 0.5) is not None


def late_collapse(history: History) -> Failure | None:
    """Return a suspect rise that has cost most of the progress, but is too recent to be judged."""
    rise = _rise(history, HALF_WINDOW, _MOST_OF_PROGRESS)
    if rise is None or not rise.has_large_updates or rise.rise < abs(rise.best) / 2:
        return None
    return rise if (history.batches > rise.onset).sum() <= 3 * WINDOW else None


def ends_above_start(history: History) -> bool:
    """Return whether the last finite loss is well above the level at which the run began."""
    losses, start = history.losses, history.start
    return start is not None and len(losses) > 0 and bool(losses[-1] > start + _loss_range(history, start))


def nonfinite_failure(history: History, batches: int) -> Failure:
    """Describe the failure of a run whose loss or weights have stopped being finite after `batches` batches."""
    losses, start = history.losses, history.start
    if start is None or not ends_above_start(history):
        return Failure(NOT_FINITE, int(history.batches[-1]) if len(losses) else batches, is_abrupt=True)
    failure = _failure_with_onset(history, NOT_FINITE, float(_levels(losses, _SHORT_WINDOW).min()), start)
    return failure._replace(level=math.nan, is_abrupt=False)


def estimate_noise(losses: Values) -> float:
    """Estimate the standard deviation of the losses' noise, in a way that ignores trends and outliers."""
    return 1.05 * float(np.median(np.abs(np.diff(losses)))) if len(losses) > 1 else 0.0


def _loss_range(history: History, start: float) -> float:
    """Return the size of the starting level or of the progress, whichever is larger."""
    return max(abs(start), start - float(history.losses.min()))


def _levels(values: Values, length: int, stride: int = 1) -> Values:
    """Return the median of each stretch of `length` values."""
    levels: Values = np.median(sliding_window_view(values, min(length, len(values)))[::stride], axis=1)
    return levels


def _best_levels(history: History, end: int) -> list[tuple[float, int, int]]:
    """Return the level, end and length of the lowest stretch before `end`, for each length of window."""
    rates = history.rates[:end]
    has_lower_lr = rates < _MIN_LR_RATIO * np.minimum(np.maximum.accumulate(rates), history.rates[end:].max())
    losses, found = np.where(has_lower_lr, np.inf, history.losses[:end]), []
    is_early = history.age - len(history.losses) + end <= EARLY_UPDATES
    for length in (WINDOW, _SHORT_WINDOW) if is_early else (WINDOW,):
        if end >= length:
            stride = length // 4
            levels = _levels(losses, length, stride)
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
        near_best = earlier[max(end - 2 * WINDOW, 0) : max(end, WINDOW)]
        noise = min(estimate_noise(near_best), estimate_noise(latest)) if count > 1 else estimate_noise(near_best)
        error = 1.25 * noise * math.sqrt(1 / length + 1 / count)  # of the difference of two medians
        progress = max(start - best, _MIN_PROGRESS * noise)
        threshold = max(
            share * progress, _MIN_RELATIVE_RISE * abs(best), fall / _MAX_RECOVERY, _STANDARD_ERRORS * error
        )
        if level - best > threshold and np.mean(latest <= best) <= _MAX_LOW_LOSSES:
            now = float(np.median(latest[-WINDOW:]))
            cause = COLLAPSE if abs(now - start) <= (start - best) / 4 else JUMP
            return _failure_with_onset(history, cause, best, now)
    return None


def _explosion(history: History, start: float, count: int) -> Failure | None:
    """Return an explosion, if the last `count` losses are all far above the starting level."""
    level = float(history.losses[-count:].min())
    if level <= start + EXPLOSIVE_GROWTH * _loss_range(history, start):
        return None
    best = min(start, float(_levels(history.losses, _SHORT_WINDOW).min()))
    capped_level = max(start, best + _loss_range(history, start))  # the true level would date the onset too late
    return _failure_with_onset(history, EXPLOSION, best, capped_level)._replace(level=level)


def _early_collapse(history: History, start: float) -> Failure | None:
    """Return a collapse, if a burst of high losses has killed the units before the run had any progress to lose."""
    earlier, latest = np.split(history.losses, [-2 * WINDOW])
    if not len(earlier) or not len(history.losses) == history.age <= EARLY_UPDATES:
        return None
    level = float(_levels(latest, WINDOW, WINDOW).min())
    noise, low_share = estimate_noise(latest), np.mean(latest < start - abs(start) / 2)
    is_constant = noise <= _CONSTANT_MODEL_NOISE * abs(level) and low_share <= _MAX_LOW_LOSSES
    if level < start - _MIN_RELATIVE_RISE / 2 * abs(start) or not (is_constant or level > start):
        return None
    margin = max(abs(start) / 2, 6 * noise, 2 * (np.sort(latest)[-2] - level))
    high = np.flatnonzero(earlier > level + margin)
    bursts = high[:-1][np.diff(high) < WINDOW]  # a high loss that stands alone is a bad batch
    if not len(bursts):
        return None
    failure = _failure_at(history, max(int(bursts[0]) - 1, 0), COLLAPSE, start, start)
    return failure if failure.has_large_updates else None


def _failure_with_onset(history: History, cause: str, best: float, level: float) -> Failure:
    """Describe a failure whose onset is the last stretch of losses that was still near the best level."""
    levels = _levels(history.losses, _SHORT_WINDOW)
    lowest = min(int(levels.argmin()) + _SHORT_WINDOW // 2, len(history.losses) - 1)
    # In a warmup, the damage comes well before the rise.
    if history.age <= EARLY_UPDATES and _warmup_rate(history, lowest) is not None:
        return _failure_at(history, lowest, cause, best, level)
    near = np.flatnonzero(levels <= max(best + (level - best) / 4, levels.min()))
    return _failure_at(history, int(near[-1]), cause, best, level)


def _warmup_rate(history: History, index: int) -> float | None:
    """Return the lr of this update, if the lr was rising and at its highest so far."""
    rates = history.rates[: max(index, 1) + 1]
    return float(rates[-1]) if rates[-WINDOW:][0] < rates[-1] >= 0.99 * rates.max() else None


def _failure_at(history: History, onset: int, cause: str, best: float, level: float) -> Failure:
    """Describe a failure that began at the row `onset`, and judge the size of the updates around that row."""
    assert history.start is not None
    first, warmup_rate = max(onset - HALF_WINDOW, 0), _warmup_rate(history, onset)
    large, largest_norm = LARGE_UPDATE, math.inf
    if level <= history.start + (history.start - best) / 4:
        large = LARGE_UPDATE if warmup_rate is None else _LARGE_UPDATE_IN_WARMUP
        largest_norm = 2 * history.start_norm  # too high an lr inflates the weights, so updates look small
    elif cause == JUMP and np.diff(history.losses[first:]).max() < _LEAP * _loss_range(history, history.start):
        large = _LARGE_UPDATE_IN_DRIFT  # a moving target takes the loss past its starting level without a leap
    sizes = history.update_sizes(largest_norm)[first:]
    size = float(sliding_window_view(sizes, min(HALF_WINDOW, len(sizes))).mean(axis=1).max())
    is_abrupt = _is_abrupt(history, onset, cause, best, level)
    return Failure(cause, int(history.batches[onset]), warmup_rate, best, level, size, size >= large, is_abrupt)


def _is_abrupt(history: History, onset: int, cause: str, best: float, level: float) -> bool:
    """Return whether most of the progress was lost in a burst of the gradient, or a sudden turn to constant output."""
    assert history.start is not None
    if onset < WINDOW or level - best < _MOST_OF_PROGRESS * (history.start - best):
        return False
    losses, norms = history.losses[onset:], history.gradient_norms
    usual, burst = norms[:onset][-5 * WINDOW :].max(), _levels(norms[onset : onset + WINDOW], _SHORT_WINDOW).max()
    is_constant = cause == COLLAPSE and estimate_noise(losses) <= _CONSTANT_MODEL_NOISE * min(abs(level), level - best)
    is_sudden = _levels(losses[:WINDOW], _SHORT_WINDOW).max() >= level - (level - best) / 4
    return bool(burst > EXPLOSIVE_GROWTH * usual > 0 or (is_constant and is_sudden))
