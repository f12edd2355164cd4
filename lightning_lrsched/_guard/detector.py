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
_AT_THE_TOP = 0.99
_LEAST = 0.1  # of the best level itself, for a run that has little noise and has made little progress
_STRAYS = 0.1  # the share of the losses that may reach the best level, while the loss counts as up
_RECOVERING = 0.25  # of the rise, from the first half of a long stretch to the second
_EXPLODED = 10.0  # times the starting level, or the progress
_BURST, _BURST_LOSSES, _STALLED = 0.5, 3, 0.05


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


class Failure(NamedTuple):
    """What the losses show.

    Attributes:
        moment: The last one at which the loss was well.
        rising_rate: The rate then, if it had been rising to new heights, as in a warmup.
        best, level: The loss before, and now.
        is_sudden: Whether the loss stopped being finite with no rise before, as at a bad batch.
    """

    cause: str
    moment: int
    rising_rate: float | None = None
    best: float = math.nan
    level: float = math.nan
    is_sudden: bool = False

    @property
    def rise(self) -> float:
        """NaN if the loss is not finite."""
        return self.level - self.best


def judge(history: History) -> Failure | None:
    """The failure that the finite losses show, if any."""
    if history.start is None or len(history.losses) < 2 * _BRIEF:
        return None
    rules = _RULES if _may_breach(history, history.start) else []
    breaches = filter(None, (_breach(history, history.start, rule) for rule in rules))
    return _explosion(history, history.start) or next(breaches, None) or _burnout(history, history.start)


def is_raised(history: History) -> bool:
    """Whether the latest losses are up, so that a failure may have begun."""
    return history.start is not None and _breach(history, history.start, _RAISED) is not None


def ends_high(history: History) -> bool:
    """Whether the very last one is."""
    return history.start is not None and _breach(history, history.start, _OUTLIER) is not None


def as_not_finite(history: History, now: int) -> Failure:
    """The failure of a run whose loss or weights have stopped being finite."""
    losses, start = history.losses, history.start
    if start is None or not len(losses) or losses[-1] <= start + _scale(history, start):
        return Failure(NOT_FINITE, int(history.moments[-1]) if len(losses) else now, is_sudden=True)
    return _traced_back(history, NOT_FINITE, float(np.min(_levels(losses, _BRIEF))), start)._replace(level=math.nan)


def spread(losses: Values) -> float:
    """The standard deviation of their noise. Neither a trend nor an outlier is in it."""
    return 1.05 * float(np.median(np.abs(np.diff(losses)))) if len(losses) > 1 else 0.0


def _scale(history: History, start: float) -> float:
    return max(abs(start), start - float(history.losses.min()))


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
    if len(history.losses) <= WINDOW:
        return False
    level, share = np.median(history.losses[-WINDOW:]), min(rule.share for rule in _RULES)
    bests = _best_levels(history, len(history.losses) - WINDOW)
    return (
        any(level - best > max(share * (start - best), _LEAST * abs(best)) for best, *_ in bests)
        or history.age <= YOUNG + _RULES[-1].updates
    )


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
        then = spread(losses[max(end - 2 * WINDOW, 0) : min(max(end, WINDOW), len(losses) - count)])
        noise = min(then, spread(latest)) if count > 1 else then
        error = 1.25 * noise * math.sqrt(1 / length + 1 / count)
        if rise > max(_ERRORS * error, rule.spreads * noise) and np.mean(latest <= best) <= _STRAYS:
            return _traced_back(history, rule.cause, best, level)
    return None


def _explosion(history: History, start: float) -> Failure | None:
    losses = history.losses
    level = float(losses[-2 * _BRIEF :].min())
    if level <= start + _EXPLODED * _scale(history, start):
        return None
    best = min(start, float(_levels(losses, _BRIEF).min()))
    return _traced_back(history, EXPLOSION, best, start)._replace(level=level)


def _burnout(history: History, start: float) -> Failure | None:
    """A burst of high losses has killed the units before the run had made any progress that it could lose."""
    earlier, latest = np.split(history.losses, [-2 * WINDOW])
    if history.age > YOUNG or not len(earlier):
        return None
    high = np.flatnonzero(earlier > start + max(_BURST * abs(start), 8 * spread(latest)))
    has_stalled = _levels(latest, WINDOW, WINDOW).min() >= start - _STALLED * abs(start)
    if len(high) < _BURST_LOSSES or not has_stalled or np.mean(latest < start - _BURST * abs(start)) > _STRAYS:
        return None
    return _at(history, max(int(high[0]) - 1, 0), COLLAPSE, start, start)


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
