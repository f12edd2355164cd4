"""Whether a run has failed, as a pure function of its losses.

A rise is measured from the best level so far, as a share of the progress that the run had made. That needs neither a
unit nor a sign. The more of its progress a run has lost, the sooner it has failed.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lightning_lrsched._guard.history import History, Values

NOT_FINITE, EXPLOSION, JUMP, COLLAPSE = "not finite", "explosion", "jump", "collapse"

WINDOW = 20
YOUNG = 200  # updates. So early, a run may pass its best level within a few of them
_BRIEF = 5
_COOLED = 0.7  # a loss at less than this share of the rate is no standard, as after a warm restart
_ERRORS = 4.5  # standard errors, because the best level is the lowest of some hundred noisy ones
_AT_THE_TOP = 0.99  # of the highest rate so far
_LEAST = 0.1  # of the best level itself, for a run that has little noise and has made little progress
_STRAYS = 0.1  # the share of the losses that may reach the best level, while the loss counts as up
_RECOVERING = 0.25  # of the rise, from the first half of a long stretch to the second
_EXPLODED = 10.0  # times the starting level, or the progress
_SKEWED, _WOBBLES = 0.5, 8.0  # noise of this share of the loss has a long tail, and counts so many times
_BURST, _BURST_LOSSES = 0.5, 3  # so many losses close together, each above the starting level by this share of it
_STALLED, _STEADY = 0.05, 0.2  # a dead model's progress and noise at most, as shares of its loss


class Rule(NamedTuple):
    """The loss has stayed up: by this share of the progress, by so many times its noise, for so many updates."""

    cause: str
    share: float
    spreads: float
    updates: int


_RULES = [
    Rule(JUMP, 2.0, 3.0, WINDOW),
    Rule(COLLAPSE, 0.85, 0.0, 2 * WINDOW),
    Rule(JUMP, 0.5, 0.0, 5 * WINDOW),
    Rule(JUMP, 0.15, 4.0, 8 * WINDOW),
]
_RAISED, _OUTLIER = Rule(JUMP, 0.15, 0.0, 2 * _BRIEF), Rule(JUMP, 0.15, 4.0, 1)
_BAD_END = Rule(COLLAPSE, 0.85, 4.0, 2 * _BRIEF)


class Failure(NamedTuple):
    """What the losses show.

    Attributes:
        moment: The last one at which the loss was well.
        rising_rate: The rate then, if it had been rising to new heights, as in a warmup.
        best, level: The loss before, and now.
        is_sudden: Whether the loss stopped being finite with no rise before, as at a bad batch.
        is_plain: Whether there is no use in asking if the data is the cause.
    """

    cause: str
    moment: int
    rising_rate: float | None = None
    best: float = math.nan
    level: float = math.nan
    is_sudden: bool = False
    is_plain: bool = False

    @property
    def rise(self) -> float:
        """NaN if the loss is not finite."""
        return self.level - self.best


def judge(history: History, is_final: bool = False) -> Failure | None:
    """The failure that the finite losses show, if any. At the run's end, an explosion needs fewer of them."""
    if history.start is None or len(history.losses) < 2 * _BRIEF:
        return None
    rules = _RULES if _may_breach(history, history.start) else []
    breaches = filter(None, (_breach(history, history.start, rule) for rule in rules))
    explosion = _explosion(history, history.start, _BURST_LOSSES if is_final else 2 * _BRIEF)
    return explosion or next(breaches, None) or _burnout(history, history.start)


def is_raised(history: History) -> bool:
    """Whether the latest losses are up, so that a failure may have begun."""
    return history.start is not None and _breach(history, history.start, _RAISED) is not None


def ends_high(history: History) -> bool:
    """Whether the very last one is."""
    return history.start is not None and _breach(history, history.start, _OUTLIER) is not None


def bad_end(history: History) -> Failure | None:
    """A collapse that has only just come, for a run with no updates left to judge it by."""
    failure = None if history.start is None else _breach(history, history.start, _BAD_END)
    if failure is None or failure.rise < _BURST * abs(failure.best):
        return None
    return failure if (history.moments > failure.moment).sum() <= 3 * WINDOW else None


def ends_far_up(history: History) -> bool:
    """Whether the very last one is well above the level at which the run began."""
    losses, start = history.losses, history.start
    return start is not None and len(losses) > 0 and bool(losses[-1] > start + _scale(history, start))


def as_not_finite(history: History, now: int) -> Failure:
    """The failure of a run whose loss or weights have stopped being finite."""
    losses, start = history.losses, history.start
    if start is None or not ends_far_up(history):
        return Failure(NOT_FINITE, int(history.moments[-1]) if len(losses) else now, is_sudden=True, is_plain=True)
    failure = _traced_back(history, NOT_FINITE, float(_levels(losses, _BRIEF).min()), start)
    return failure._replace(level=math.nan, is_plain=True)


def spread(losses: Values) -> float:
    """The standard deviation of their noise. Neither a trend nor an outlier is in it."""
    return 1.05 * float(np.median(np.abs(np.diff(losses)))) if len(losses) > 1 else 0.0


def _scale(history: History, start: float) -> float:
    return max(abs(start), start - float(history.losses.min()))


def _least_progress(losses: Values, level: float) -> float:
    """A model that was good from the start has made none. Its losses are near 0, but for a few that are far higher."""
    wobble = float(np.quantile(np.abs(np.diff(losses)), 0.75)) if len(losses) > 1 else 0.0
    return _WOBBLES * wobble if wobble > _SKEWED * abs(level) else 0.0


def _levels(losses: Values, length: int, stride: int = 1) -> Values:
    """The median of each stretch."""
    levels: Values = np.median(sliding_window_view(losses, min(length, len(losses)))[::stride], axis=1)
    return levels


def _best_levels(history: History, end: int) -> list[tuple[float, int, int]]:
    """(level, end, length) of the lowest stretch before `end`, for each length that counts."""
    rates = history.rates[:end]
    is_cooled = rates < _COOLED * np.minimum(np.maximum.accumulate(rates), history.rates[end:].max())
    losses, found = np.where(is_cooled, np.inf, history.losses[:end]), []
    for length in (WINDOW, _BRIEF) if history.age - len(history.losses) + end <= YOUNG else (WINDOW,):
        if end >= length:
            levels = _levels(losses, length, stride := length // 4)
            found.append((float(levels.min()), int(levels.argmin()) * stride + length, length))
    return found


def _may_breach(history: History, start: float) -> bool:
    """A test that each rule implies, and that spares a healthy run the others."""
    if history.age <= YOUNG + _RULES[-1].updates or len(history.losses) <= WINDOW:  # brief levels may count
        return True
    level, share = np.median(history.losses[-WINDOW:]), min(rule.share for rule in _RULES)
    best = min((best for best, *_ in _best_levels(history, len(history.losses) - WINDOW)), default=math.inf)
    return bool(level - best > max(share * (start - best), _LEAST * abs(best)))


def _breach(history: History, start: float, rule: Rule) -> Failure | None:
    losses, count = history.losses, rule.updates
    if len(losses) <= count:
        return None
    latest = losses[-count:]
    level = float(_levels(latest, WINDOW, WINDOW).min())
    fall = np.median(latest[: count // 2]) - np.median(latest[count // 2 :]) if count > 2 * WINDOW else 0.0
    for best, end, length in _best_levels(history, len(losses) - count):
        rise = level - best
        if rise <= max(rule.share * (start - best), _LEAST * abs(best), fall / _RECOVERING):
            continue
        then = losses[max(end - 2 * WINDOW, 0) : min(max(end, WINDOW), len(losses) - count)]
        is_steady = count >= WINDOW and spread(latest) <= _STEADY * abs(level)
        if not is_steady and rise <= rule.share * _least_progress(then, best):
            continue
        noise = min(spread(then), spread(latest)) if count > 1 else spread(then)
        error = 1.25 * noise * math.sqrt(1 / length + 1 / count)
        if rise > max(_ERRORS * error, rule.spreads * noise) and np.mean(latest <= best) <= _STRAYS:
            return _traced_back(history, rule.cause, best, level)
    return None


def _explosion(history: History, start: float, count: int) -> Failure | None:
    losses = history.losses
    level = float(losses[-count:].min())
    if level <= (limit := start + _EXPLODED * _scale(history, start)):
        return None
    before = losses[: np.flatnonzero(losses <= limit).max(initial=0) + 1]
    has_a_scale = len(before) >= 2 * _BRIEF and limit > start
    is_plain = has_a_scale and level > start + _EXPLODED * (np.quantile(before, 0.9) - before.min())
    best = min(start, float(_levels(losses, _BRIEF).min()))
    return _traced_back(history, EXPLOSION, best, start)._replace(level=level, is_plain=bool(is_plain))


def _burnout(history: History, start: float) -> Failure | None:
    """A burst of high losses has killed the units before the run had made any progress that it could lose."""
    earlier, latest = np.split(history.losses, [-2 * WINDOW])
    if not len(earlier) or not len(history.losses) == history.age <= YOUNG:
        return None
    level = float(_levels(latest, WINDOW, WINDOW).min())
    is_steady = spread(latest) <= _STEADY * abs(level) and np.mean(latest < start - _BURST * abs(start)) <= _STRAYS
    if level < start - _STALLED * abs(start) or not is_steady:
        return None
    margin = max(_BURST * abs(start), 6 * spread(latest), 2 * (np.sort(latest)[-2] - level))
    high = np.flatnonzero(earlier > level + margin)
    bursts = high[: 1 - _BURST_LOSSES][high[_BURST_LOSSES - 1 :] - high[: 1 - _BURST_LOSSES] < WINDOW]
    if not len(bursts):
        return None
    return _at(history, max(int(bursts[0]) - 1, 0), COLLAPSE, start, start)._replace(is_plain=True)


def _traced_back(history: History, cause: str, best: float, level: float) -> Failure:
    """To the last stretch that was still near the best level."""
    levels = _levels(history.losses, _BRIEF)
    lowest = _at(history, min(int(levels.argmin()) + _BRIEF // 2, len(history.losses) - 1), cause, best, level)
    if history.age <= YOUNG and lowest.rising_rate is not None:  # in a short warmup, damage comes well before the rise
        return lowest
    near = np.flatnonzero(levels <= max(best + (level - best) / 4, levels.min()))
    return _at(history, int(near[-1]), cause, best, level)


def _at(history: History, index: int, cause: str, best: float, level: float) -> Failure:
    rates = history.rates[: max(index, 1) + 1]
    was_rising = rates[-WINDOW:][0] < rates[-1] >= _AT_THE_TOP * rates.max()
    return Failure(cause, int(history.moments[index]), float(rates[-1]) if was_rising else None, best, level)
