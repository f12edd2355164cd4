"""An optimizer's rates, and the bases that they are multiples of."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from lightning_lrsched._core.rates import scales
from lightning_lrsched._core.rates.groups import Groups
from lightning_lrsched._core.rates.keys import (
    APART,
    BASE,
    DECAY,
    GIVEN_DEFAULT,
    KNOBS,
    OVERRIDE,
    PEAK,
    RATE,
    RAW,
    RESCALED,
    SCALE,
    Group,
)
from lightning_lrsched._core.rates.schedulers import is_deepspeeds, is_from_make_scheduler, rate_attributes
from lightning_lrsched._core.rates.selection import Chosen, Selection

_RATE_KEYS = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr", BASE, RAW, RATE.written)


def optimizer_at(optimizers: Sequence[Optimizer], index: int) -> Optimizer:
    """The one that `optimizer_idx` names."""
    if index >= len(optimizers):
        raise ValueError(
            f"`optimizer_idx={index}`, but `configure_optimizers` returned {len(optimizers)} optimizer(s)."
            " The first one has index 0."
        )
    return optimizers[index]


class Rates(Groups):
    """The groups with their bases: which rate is each one's peak, and how `lr=` or a suggestion rescales them."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self._given_default: Any = None
        self._has_lr = False

    @classmethod
    def of(cls, optimizers: Sequence[Optimizer], index: int) -> "Rates":
        """Those of the optimizer that a callback is to move."""
        rates = cls(optimizer_at(optimizers, index))
        if not rates.exist:
            raise ValueError(
                f"{type(rates.optimizer).__name__} has no learning rate to move (`lr=None`). Build it with a number,"
                " such as `lr=1e-3`. Adafactor then also needs `relative_step=False`."
            )
        return rates

    def only(self, chosen: Chosen | None) -> "Rates":
        """Those of some groups."""
        return self if chosen is None else Rates(Selection(self.optimizer, chosen))

    @classmethod
    def stand_in(cls, bases: Sequence[float]) -> "Rates":
        """Those of an optimizer that trains nothing. Its weight decay is 1, and so shows a curve's multiplier."""
        groups = [{"params": [torch.zeros(1)], "lr": base} for base in bases]
        return cls(SGD(groups, lr=bases[0], momentum=0.9, weight_decay=1.0))

    def bases(self) -> list[float]:
        """The rate that each group's schedule is a multiple of, whoever schedules it."""
        return [self._base_of(group) for group in self._groups]

    def _base_of(self, group: Group) -> float:
        if "max_lr" in group and "initial_lr" in group:  # OneCycleLR
            return float(group["max_lr"])
        if group.get(BASE) is not None:
            return float(group[BASE])
        if "initial_lr" in group or group is self._leader_of(group):
            return float(group["initial_lr" if "initial_lr" in group else "lr"])
        return self._base_of_newcomer(group)

    def _leader_of(self, group: Group) -> Group:
        """The group whose schedule it follows."""
        return group if APART in self._groups[0] else self._groups[0]

    def _base_of_newcomer(self, group: Group) -> float:
        """A group that no schedule knows keeps its ratio to the first group's present rate, if it was given a rate."""
        first = self._leader_of(group)
        scale = scales.scale_of(group) if SCALE in first else 1.0
        if group is first:
            return float(group["lr"])
        if first.get(SCALE) and scales.LR_SCALE in group and math.isclose(float(group["lr"]), first[RATE.given]):
            return self._base_of(first) / float(first[SCALE]) * scale  # it has the one rate that the others were given
        if group["lr"] is first["lr"]:
            return self._base_of(first)
        if not isinstance(group["lr"], Tensor) and group["lr"] is self.defaults.get("lr", ...):
            return float(group["lr"]) * scale
        rate, first_rate, first_base = float(group["lr"]), float(first["lr"]), self._base_of(first)
        return rate if first_rate in (0, first_base) else rate / first_rate * first_base

    def bases_under(self, schedulers: Sequence[Any]) -> list[float]:
        """`bases`, beside schedulers that may keep the bases in themselves alone, as DeepSpeed's do."""
        held = (vars(each).get(name) for each in filter(is_deepspeeds, schedulers) for name in ("max_lrs", "org_lrs"))
        return list(next(filter(None, held), None) or self.bases())

    def own_bases(self) -> list[float | None]:
        """The bases of our schedule. None for a group that it leaves to others."""
        return [group[BASE] for group in self.optimizer.param_groups]

    @property
    def largest_base(self) -> float:
        """The base of the group whose rate is reported."""
        return max(base for base in self.own_bases() if base is not None)

    def bases_as_given(self) -> list[float]:
        """Return the bases that the module has asked for, whatever has been made of them since."""
        return [float(group.get(RATE.given) or self._base_of(group)) for group in self._groups]

    @property
    def largest_given(self) -> float:
        """The largest of those bases, with its `lr_scale`."""
        return max(self.with_scales(self.bases_as_given()))

    @property
    def is_scheduled(self) -> bool:
        """Whether the groups have the bases of a schedule of ours."""
        return BASE in self._groups[0]

    def set_bases_to_present_rates(self) -> None:
        """For a run that starts here. A rate of 0 is what a scheduler has left, if the group knows of another."""
        for group in self._groups:
            group[BASE] = float(group["lr"] or group.get("initial_lr", 0))
        self._put_scales_into_bases()

    def _put_scales_into_bases(self) -> None:
        everyone = self.whole.param_groups
        given = [group.get(RATE.given) or group.get(BASE) or group["lr"] for group in everyone]
        if scales.are_missing(everyone, list(map(float, given))):
            self.part_tensors()
            for group in self._groups:
                group.setdefault(RATE.given, group[BASE])
                group[SCALE] = scales.scale_of(group)
                group.update({key: group[key] * group[SCALE] for key in (BASE, RAW) if key in group})

    def part_tensors(self) -> None:
        """Groups that share one tensor cannot have different rates."""
        holders = Counter(id(group["lr"]) for group in self.whole.param_groups)
        for group in self._groups:
            if isinstance(group["lr"], Tensor) and holders[id(group["lr"])] > 1:
                group["lr"] = group["lr"].clone()

    def with_scales(self, rates: Sequence[float]) -> list[float]:
        """The groups' `rates`, times their `lr_scale` if they lack the ratios of those."""
        found = list(map(scales.scale_of, self._groups))
        are_missing = scales.are_missing(self._groups, rates) and len(set(found)) > 1
        return [rate * scale if are_missing else rate for rate, scale in zip(rates, found, strict=True)]

    @property
    def lack_scales(self) -> bool:
        """Whether the present rates do."""
        return self.with_scales(present := self.read(RATE)) != present

    def put_scales_into_rates(self) -> None:
        """Where no schedule does."""
        if self.lack_scales:
            scaled = self.with_scales(self.read(RATE))
            self.part_tensors()
            self.write(RATE, scaled)

    @property
    def took_scales(self) -> bool | None:
        """Whether a schedule has multiplied the bases by `lr_scale`. None if no group has one."""
        return SCALE in self._groups[0] if any(scales.scale_of(group) != 1 for group in self._groups) else None

    def take_over(self, has_lr: bool) -> None:
        """Give every group a base, and claim its rate."""
        self._given_default, self._has_lr = self.defaults.get("lr"), has_lr
        if self.optimizer is not self.whole:
            self.part_tensors()
            for group in self.whole.param_groups:
                group[APART] = 1.0
        if not self.is_scheduled:
            for group, base in zip(self._groups, self.bases(), strict=True):
                group[BASE] = base
            self._put_scales_into_bases()
        for group in self._groups:
            if group.get(BASE) is not None:
                group.setdefault(RATE.given, self._without_override(group[BASE]))
        self.align_default()
        self.adopt_new_groups()

    def _without_override(self, base: float) -> float:
        return base / float(self._groups[0].get(OVERRIDE, 1.0))

    def align_default(self) -> None:
        """Let the optimizer's default rate follow the bases. Schedulers read it, and a new group gets it."""
        default, first = self._given_default, self._groups[0]
        if default is None or any(group["lr"] is default and isinstance(default, Tensor) for group in self._groups):
            return
        first = next((group for group in self._groups if group.get(SCALE, 1) and group.get(BASE) is not None), first)
        given = [float(group.get(RATE.given) or 0) for group in (first, *self._groups)]
        if not given[0] or (self._has_lr and not any(math.isclose(rate, default, rel_tol=1e-6) for rate in given)):
            aligned = max(group.get(BASE) or 0.0 for group in self._groups)
        else:
            aligned = float(default) * (first[BASE] / (first.get(SCALE) or 1.0) / given[0])
        # Always a new object, by which a group that was added without a rate is known.
        self.defaults["lr"] = aligned * 1.0

    def keep_what_was_given(self) -> None:
        """Before a rescaling where no schedule runs, so that a later fit can undo it."""
        self.claim(RATE)
        if isinstance(default := self.defaults.get("lr"), float):
            self._groups[0].setdefault(GIVEN_DEFAULT, default)

    def take_bases_as_given(self) -> None:
        """Let a later fit start from the present bases."""
        self._groups[0].pop(GIVEN_DEFAULT, None)
        for group, base in zip(self._groups, self.bases(), strict=True):
            if RATE.given in group:
                group[RATE.given] = base

    def give_back_default(self) -> None:
        """Undo `align_default`."""
        if self._given_default is not None:
            self.defaults["lr"] = self._given_default

    def adopt_new_groups(self, left_alone: Collection[int] = ()) -> None:
        """Give a base to groups that were added in mid-run, unless they hold a parameter whose id is `left_alone`."""
        for group in self._groups:
            if BASE not in group:
                is_ours = not any(id(parameter) in left_alone for parameter in group["params"])
                group[BASE] = self._base_of_newcomer(group) if is_ours else None
                group[RATE.given] = group[BASE] and self._without_override(group[BASE])
        for knob in KNOBS:
            if knob is RATE or knob.written in self._groups[0]:
                self.claim(knob)

    def set_largest_base(self, lr: float, schedulers: Sequence[Any]) -> None:
        """Take `lr=`."""
        ours, old = [group for group in self._groups if group[BASE] is not None], self.largest_base
        if old == 0:
            for group in ours:
                group[BASE] = lr
        else:
            for group in ours if APART in ours[0] else ours[:1]:
                group[OVERRIDE] = group.get(OVERRIDE, 1.0) * lr / old
            self.rescale(schedulers, old, lr, ours)

    @property
    def is_overridden(self) -> bool:
        """Whether `lr=` has set the bases, and no suggestion has been applied since."""
        return OVERRIDE in self._groups[0]

    def pop_override(self) -> float:
        """What `lr=` has multiplied the module's largest rate by. An applied suggestion takes its place."""
        bases = self.bases()
        override = self._leader_of(self._groups[bases.index(max(bases))]).get(OVERRIDE, 1.0)
        for group in self._groups:
            group.pop(OVERRIDE, None)
        return float(override)

    def peaks(self) -> list[float]:
        """Each group's highest rate, by its base and our own curve."""
        return [self._base_of(group) * self._leader_of(group).get(PEAK, 1.0) for group in self._groups]

    def are_stepped(self) -> list[bool]:
        """Whether a scheduler of this optimizer moves each group."""
        return [APART not in self._groups[0] or RAW in group for group in self._groups]

    def note_peak(self, peak: float) -> None:
        """Keep the highest value of our curve, as a multiple of the base."""
        for group in self._groups:
            self._leader_of(group)[PEAK] = peak

    def base_decays(self) -> list[float]:
        """The weight decay that each group had before a curve moved it."""
        return [group.get(DECAY.given, 0.0) for group in self._groups]

    def multiply_decays(self, multiplier: float) -> None:
        """Give each group that has a weight decay this multiple of it."""
        self.write(DECAY, [base * multiplier if base else None for base in self.base_decays()])

    def rescale(self, schedulers: Sequence[Any], old: float, new: float, groups: Iterable[Group] | None = None) -> None:
        """Multiply every rate by `new / old`: in the groups, and in the copies that schedulers keep."""
        done: dict[int, tuple[Any, Any]] = {}  # groups often share one tensor, or the default rate

        def scaled(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(scaled, value))
            if id(value) not in done and isinstance(value, (Real, Tensor)) and not isinstance(value, bool):
                product = float(value) / old * new
                done[id(value)] = value, value.fill_(product) if isinstance(value, Tensor) else product
            return done.get(id(value), (None, value))[1]

        for group in self._groups if groups is None else groups:
            group.update({key: scaled(group[key]) for key in _RATE_KEYS if key in group})
        if groups is None and "lr" in self.defaults:
            self.defaults["lr"] = scaled(self.defaults["lr"])
        for scheduler, name in rate_attributes(schedulers):
            setattr(scheduler, name, scaled(getattr(scheduler, name)))
        for scheduler in filter(is_from_make_scheduler, schedulers):
            scheduler._after_rescaling()
        for scheduler in filter(is_deepspeeds, schedulers):
            self._groups[0][RESCALED] = vars(scheduler)[RESCALED] = vars(scheduler).get(RESCALED, 1.0) / old * new

    def remind(self, schedulers: Sequence[Any]) -> None:
        """After a resume, rescale again those that have come back with the rates that they were built with."""
        for scheduler in filter(is_deepspeeds, schedulers):
            held, wanted = (each.get(RESCALED, 1.0) for each in (vars(scheduler), self._groups[0]))
            if held != wanted:
                self.rescale([scheduler], held, wanted, groups=())
