"""An optimizer's rates, and the bases that they are multiples of."""

from collections.abc import Collection, Iterable, Sequence
from numbers import Real
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_lrsched._core.rates.keys import BASE, BASE_DECAY, DECAY, MOMENTUM, OVERRIDE, PEAK, RAW, Group, Knob
from lightning_lrsched._core.rates.schedulers import rate_attributes

_RATE_KEYS = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr", BASE, RAW)


class Rates:
    """Reads and writes one optimizer's groups. What it knows is kept in them, so the two callbacks meet there."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer

    @classmethod
    def of(cls, optimizers: Sequence[Optimizer], index: int) -> "Rates":
        """Those of the optimizer that a callback is to move."""
        if index >= len(optimizers):
            raise ValueError(
                f"`optimizer_idx={index}`, but `configure_optimizers` returned {len(optimizers)} optimizer(s)."
                " The first one has index 0."
            )
        rates = cls(optimizers[index])
        if not rates.exist:
            raise ValueError(
                f"{type(rates.optimizer).__name__} has no learning rate to move (`lr=None`). Build it with a number,"
                " such as `lr=1e-3`. Adafactor then also needs `relative_step=False`."
            )
        return rates

    @property
    def _groups(self) -> list[Group]:
        return self.optimizer.param_groups  # never cached: loading a checkpoint replaces them

    @property
    def count(self) -> int:
        """The number of groups."""
        return len(self.optimizer.param_groups)

    @property
    def exist(self) -> bool:
        """Whether every group has a rate."""
        return bool(self._groups) and all(group.get("lr") is not None for group in self._groups)

    @property
    def names(self) -> list[str]:
        """The groups' own names if they tell them apart, or else their numbers."""
        names = [str(group.get("name", "")) for group in self._groups]
        is_clear = "" not in names and len(set(names)) == len(names)
        return names if is_clear else [f"group_{index}" for index in range(len(names))]

    def parameter_lists(self) -> list[list[Tensor]]:
        """Each group's parameters."""
        return [group["params"] for group in self._groups]

    def for_a_snapshot(self) -> object:
        """What has to be saved to undo any write."""
        return self._groups

    @property
    def is_one_cycle(self) -> bool:
        """Whether a `OneCycleLR` has left its peak in the groups."""
        return "max_lr" in self._groups[0]

    def read(self, knob: Knob) -> list[float]:
        """The values of the groups that have one."""
        return [value for value in map(knob.read, self._groups) if value is not None]

    def write(self, knob: Knob, values: Iterable[float | None]) -> None:
        """Give each group its value. None leaves a group alone."""
        for group, value in zip(self.optimizer.param_groups, values, strict=False):
            if value is not None:
                knob.put(group, value)

    def require_momentum(self) -> None:
        """Raise unless every group has a momentum."""
        if any(MOMENTUM.held(group) is None for group in self._groups):
            raise ValueError(
                f"{type(self.optimizer).__name__} has neither `momentum` nor `betas`, so there is no momentum to set."
                " Leave `momentum` out, or use SGD, RMSprop or one of the Adam family."
            )

    def heavy_ball(self) -> float:
        """Momentum that sums gradients. Adam's and dampened momentum average them, which does not enlarge the step."""
        summing = [group for group in self._groups if not group.get("betas")]
        return max(((MOMENTUM.read(group) or 0) * (1 - group.get("dampening", 0)) for group in summing), default=0.0)

    def bases(self) -> list[float]:
        """The rate that each group's schedule is a multiple of, whoever schedules it."""
        return [self._base_of(group) for group in self._groups]

    def _base_of(self, group: Group) -> float:
        if "max_lr" in group and "initial_lr" in group:  # OneCycleLR
            return float(group["max_lr"])
        if group.get(BASE) is not None:
            return float(group[BASE])
        if "initial_lr" in group or group is self._groups[0]:
            return float(group["initial_lr" if "initial_lr" in group else "lr"])
        return self._base_of_newcomer(group)

    def _base_of_newcomer(self, group: Group) -> float:
        """A group that no schedule knows keeps its ratio to the first group's present rate."""
        first = self._groups[0]
        rate, first_rate, first_base = float(group["lr"]), float(first["lr"]), self._base_of(first)
        return rate if first_rate in (0, first_base) else rate / first_rate * first_base

    def own_bases(self) -> list[float | None]:
        """The bases of our schedule. None for a group that it leaves to others."""
        return [group[BASE] for group in self.optimizer.param_groups]

    @property
    def largest_base(self) -> float:
        """The base of the group whose rate is reported."""
        return max(base for base in self.own_bases() if base is not None)

    @property
    def is_scheduled(self) -> bool:
        """Whether the groups have the bases of a schedule of ours."""
        return BASE in self._groups[0]

    def take_over(self) -> None:
        """Give every group a base."""
        if not self.is_scheduled:
            for group, base in zip(self._groups, self.bases(), strict=True):
                group[BASE] = base
        self.adopt_new_groups()

    def adopt_new_groups(self, left_alone: Collection[int] = ()) -> None:
        """Give a base to groups that were added in mid-run, unless they hold a parameter whose id is `left_alone`."""
        for group in self._groups:
            if BASE not in group:
                is_ours = not any(id(parameter) in left_alone for parameter in group["params"])
                group[BASE] = self._base_of_newcomer(group) if is_ours else None

    def set_largest_base(self, lr: float, schedulers: Iterable[Any]) -> None:
        """Take `lr=`."""
        ours, old = [group for group in self._groups if group[BASE] is not None], self.largest_base
        if old == 0:
            for group in ours:
                group[BASE] = lr
        else:
            ours[0][OVERRIDE] = ours[0].get(OVERRIDE, 1.0) * lr / old
            self.rescale(schedulers, old, lr, ours)

    def pop_override(self) -> float:
        """What `lr=` has multiplied the module's rate by. An applied suggestion takes its place."""
        return float(self._groups[0].pop(OVERRIDE, 1.0))

    @property
    def peak(self) -> float:
        """The highest value of our schedule, as a multiple of the base."""
        return float(self._groups[0].get(PEAK, 1.0))

    @peak.setter
    def peak(self, peak: float) -> None:
        self._groups[0][PEAK] = peak

    def base_decays(self) -> list[float]:
        """The weight decay that each group had before a curve moved it."""
        return [group.setdefault(BASE_DECAY, DECAY.read(group) or 0.0) for group in self._groups]

    def stop_moving_decay(self) -> None:
        """Give back the decay that the curve of an earlier run has moved."""
        self.write(DECAY, [group.pop(BASE_DECAY, 0) or None for group in self._groups])

    def rescale(self, schedulers: Iterable[Any], old: float, new: float, groups: Iterable[Group] | None = None) -> None:
        """Multiply every rate by `new / old`: in the groups, and in the copies that schedulers keep."""
        filled: set[int] = set()

        def scaled(value: Any) -> Any:
            if isinstance(value, Tensor):
                if id(value) not in filled:  # groups often share one tensor
                    filled.add(id(value))
                    value.fill_(float(value) / old * new)
                return value
            if type(value) in (list, tuple):
                return type(value)(map(scaled, value))
            return float(value) / old * new if isinstance(value, Real) and not isinstance(value, bool) else value

        for group in self._groups if groups is None else groups:
            group.update({key: scaled(group[key]) for key in _RATE_KEYS if key in group})
        for scheduler, name in rate_attributes(schedulers):
            setattr(scheduler, name, scaled(getattr(scheduler, name)))
