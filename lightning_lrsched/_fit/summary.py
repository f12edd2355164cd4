"""A plan in one line."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lightning_lrsched._core.plan import Plan
from lightning_lrsched._core.rates import Rates
from lightning_lrsched._core.timeline import Timeline
from lightning_lrsched._fit.post import Post
from lightning_lrsched._lightning.engines import optimizers_of
from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched._lightning.trainer import schedulers_of, unscheduled_groups
from lightning_lrsched._reporting.preview import PerBatch
from lightning_lrsched.schedules.clocks import CLOCKS, OF_BATCHES
from lightning_lrsched.schedules.description import in_words

_UNSPOKEN = ("lr", "scheduler settings", "curve values")
_NAMED_GROUPS = 8


def of_rates(trainer: Trainer, posts: Sequence[Post], per_batch: PerBatch) -> str:
    """With the real values of momentum and weight decay, and with what nothing schedules."""
    plan = posts[0].driver.plan
    words = _words(plan, posts[0].driver.as_data())
    if "momentum" in plan.timelines and plan.timelines["momentum"].has_a_curve:
        words["momentum"] = f"{_values(plan.timelines['momentum'])} ({words['momentum']})"
    if "weight decay" in plan.timelines:
        decay = max(base for post in posts for base in post.rates.base_decays())
        words["weight decay"] = (
            f"{_values(plan.timelines['weight decay'], decay)} ({decay:.3g} times {words['weight decay']})"
        )
    bases = [f"{post.rates.largest_base:.3g}" for post in posts]
    if len(posts) > 1:
        bases = [f"{base} for {type(post.rates.whole).__name__}" for base, post in zip(bases, posts, strict=True)]
    line = _line(plan, words, f"base lr {' and '.join(bases)}", per_batch)
    notes = [*dict.fromkeys(filter(None, (_of_the_scales(post.rates) for post in posts)))]
    if left := list(_unscheduled(trainer)):
        notes.append(f"nothing schedules {' or '.join(left)}")
    return "; ".join([line, *notes])


def of_a_value(plan: Plan, per_batch: PerBatch) -> str:
    """With the values that it runs between."""
    return _line(plan, _words(plan, plan.data), f"values {_values(plan.rate)}", per_batch)


def of_a_cooldown(posts: Sequence[Post]) -> str:
    """For the group with the largest base."""
    post = max(posts, key=lambda post: post.rates.largest_base)
    cooldown, base = post.driver.rate.cooldown, post.rates.largest_base
    assert cooldown is not None
    top, bottom = (share * (base or 1) for share in cooldown.falls[post.rates.own_bases().index(base)])
    then = ", and then the run stops" if cooldown.stop else ""
    return f"cooling down from {top:.3g} to {bottom:.3g} over {CLOCKS[cooldown.clock].in_words(cooldown.ticks)}{then}"


def _words(plan: Plan, data: Mapping[str, Any]) -> dict[str, str]:
    words = {name: in_words(value) for name, value in data.items() if name not in _UNSPOKEN}
    if "total" in words and plan.rate.pace:
        words["total"] = f"{plan.rate.real_total} {plan.rate.clock.plural}"
    return words


def _line(plan: Plan, words: dict[str, str], level: str, per_batch: PerBatch) -> str:
    parts = [words.pop("curve"), level, *(f"{name} {value}" for name, value in words.items())]
    if any(timeline.follows_progress for timeline in plan.timelines.values()):
        parts.append("follows the run's progress, because optimization is manual")
    if counted := [clock.in_words(round(per_batch[clock])) for clock in OF_BATCHES if clock in plan.measures]:
        parts.append(f"{' and '.join(counted)} in the first batch")
    return ", ".join(parts)


def _values(timeline: Timeline, base: float = 1.0) -> str:
    low, high = timeline.bounds()
    is_falling = not timeline.warmup.ticks and timeline.schedule.value(0, timeline.span) == high
    ends = dict.fromkeys(f"{base * value or 0:.3g}" for value in ((high, low) if is_falling else (low, high)))
    return " to ".join(ends)


def _of_the_scales(rates: Rates) -> str | None:
    if rates.took_scales is None:
        return None
    if rates.took_scales:
        return "`lr_scale` multiplies the groups' one rate"
    return "the groups' rates are taken to hold their `lr_scale` already"


def _unscheduled(trainer: Trainer) -> Iterator[str]:
    for index, optimizer in enumerate(optimizers_of(trainer)):
        name, labels = f"optimizer {index} ({type(optimizer).__name__})", Rates(optimizer).names
        left = [labels[group] for group in unscheduled_groups(trainer, index)]
        if len(left) == len(labels) and not schedulers_of(trainer, optimizer):
            yield name
        elif 0 < len(left) < len(labels):
            more = f" and {len(left) - _NAMED_GROUPS} more" if len(left) > _NAMED_GROUPS else ""
            yield f"{', '.join(left[:_NAMED_GROUPS])}{more} of {name}"
