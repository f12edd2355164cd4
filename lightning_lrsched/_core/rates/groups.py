"""Reading and writing the values in an optimizer's groups, and noticing another writer."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from lightning_lrsched._core.rates.keys import BASE, DECAY, KNOBS, MOMENTUM, OUR_PREFIX, RATE, SETTINGS, Group, Knob
from lightning_lrsched._core.rates.selection import Selection


class ForeignWrite(NamedTuple):
    """A value of ours that something else has changed."""

    group: str
    key: str
    ours: float
    theirs: float

    def __str__(self) -> str:
        where = f"`{self.key}` of {self.group}"
        return f"Something else has set {where} to {self.theirs:.6g}, where the schedule had {self.ours:.6g}."


class Groups:
    """One optimizer's groups. What is known of them is kept in them, so the callbacks meet there.

    Attributes:
        optimizer: It, or a selection of its groups.
        whole: The real optimizer in either case.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.whole = optimizer.whole if isinstance(optimizer, Selection) else optimizer
        self._seen, self._seen_count = optimizer.param_groups, len(optimizer.param_groups)

    @property
    def _groups(self) -> list[Group]:
        return self.optimizer.param_groups  # never cached: loading a checkpoint replaces them

    @property
    def defaults(self) -> dict[str, Any]:
        """What a new group gets. Some wrappers have none."""
        return getattr(self.optimizer, "defaults", {})

    @property
    def count(self) -> int:
        """The number of groups."""
        return len(self.optimizer.param_groups)

    @property
    def indices(self) -> list[int]:
        """The groups' places in the real optimizer."""
        places = list(range(self.count))
        return self.optimizer.indices if isinstance(self.optimizer, Selection) else places

    def have_changed(self) -> bool:
        """Whether a group was added, or `load_state_dict` has replaced them, since the last call."""
        groups = self.optimizer.param_groups
        if groups is self._seen and len(groups) == self._seen_count:
            return False
        self._seen, self._seen_count = groups, len(groups)
        return True

    @property
    def exist(self) -> bool:
        """Whether every group has a rate."""
        return bool(self._groups) and all(group.get("lr") is not None for group in self._groups)

    @property
    def are_tensors(self) -> bool:
        """Whether any rate is one."""
        return any(isinstance(group["lr"], Tensor) for group in self._groups)

    @property
    def names(self) -> list[str]:
        """The groups' own names if they tell them apart, or else their numbers."""
        names = [str(group.get("name", "")) for group in self._groups]
        is_clear = "" not in names and len(set(names)) == len(names)
        return names if is_clear else [f"group_{index}" for index in self.indices]

    def parameter_lists(self) -> list[list[Tensor]]:
        """Each group's parameters."""
        return [group["params"] for group in self._groups]

    def has_gradient(self) -> bool:
        """Whether any parameter has one."""
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    return True
        return False

    def holders_of(self, key: str) -> list[Group]:
        """The groups that have a key, for a value that is none of the rates."""
        return [group for group in self._groups if key in group]

    @property
    def keys(self) -> list[str]:
        """Those of any group, without ours."""
        return sorted({key for group in self._groups for key in group if not key.startswith(OUR_PREFIX)})

    def for_a_snapshot(self) -> object:
        """What has to be saved to undo any write."""
        return self._groups

    def learnt(self) -> list[tuple[Group, Group]]:
        """Each group, with a copy of its entries that are no settings. Prodigy keeps its estimates there."""
        return [
            (group, {key: value for key, value in group.items() if not (key in SETTINGS or key.startswith(OUR_PREFIX))})
            for group in self._groups
        ]

    @contextmanager
    def kept_through_a_load(self) -> Iterator[None]:
        """The settings stay as they are, though `load_state_dict` is called inside."""
        groups = self._groups
        try:
            yield
        finally:
            for group, (_, entries) in zip(groups, self.learnt(), strict=True):
                group.update(entries)
            self.optimizer.param_groups = groups

    def rate_of(self, index: int) -> float | Tensor:
        """One group's. It is a tensor if reading it would wait for a device."""
        rate = self.optimizer.param_groups[index]["lr"]
        return rate if type(rate) is float else rate.detach().clone() if isinstance(rate, Tensor) else float(rate)

    @property
    def is_one_cycle(self) -> bool:
        """Whether a `OneCycleLR` has left its peak in the groups."""
        return "max_lr" in self._groups[0]

    @property
    def has_initial_lr(self) -> bool:
        """Whether a scheduler has noted the rates that it found in the groups."""
        return "initial_lr" in self._groups[0]

    def read(self, knob: Knob) -> list[float]:
        """The values of the groups that have one."""
        return [value for value in map(knob.read, self._groups) if value is not None]

    def write(self, knob: Knob, values: Iterable[float | None]) -> None:
        """Give each group its value. None leaves a group alone."""
        for group, value in zip(self.optimizer.param_groups, values, strict=False):
            if value is not None:
                knob.put(group, value)
                if knob.written in group:
                    group[knob.written] = value

    def write_multiples(self, factor: float) -> float:
        """Give each of our groups its base times `factor`, and return the highest. The usual tick, in one loop."""
        highest, written = 0.0, RATE.written
        for group in self.optimizer.param_groups:
            if (base := group[BASE]) is not None:
                group[written] = rate = base * factor
                if type(group["lr"]) is float:
                    group["lr"] = rate
                else:
                    RATE.put(group, rate)
                if rate > highest:
                    highest = rate
        return highest

    def claim(self, knob: Knob) -> None:
        """Keep the values that the groups were given, and watch them for other writers from now on."""
        for group in self._groups:
            value = knob.read(group)
            if value is not None and (knob is not RATE or group.get(BASE, value) is not None):
                group.setdefault(knob.given, value)
                group[knob.written] = value

    def claim_as_given(self, rates: Iterable[float]) -> None:
        """`claim` the rate, where a schedule has already moved it from these values."""
        for group, rate in zip(self._groups, rates, strict=False):
            group.setdefault(RATE.given, rate)
        self.claim(RATE)

    def stop_moving(self, knob: Knob) -> None:
        """Give back a value that the curve of an earlier run has moved."""
        for group in self._groups:
            is_moved = group.pop(knob.written, None) is not None or knob is DECAY  # version 1 marked no writes
            if is_moved and (given := group.pop(knob.given, None)) is not None and knob.held(group) is not None:
                knob.put(group, given)

    def foreign_write(self) -> ForeignWrite | None:
        """The first claimed value that is not the one that was written last. Call it before writing."""
        groups = self.optimizer.param_groups
        for knob in KNOBS:
            key, written = knob.key, knob.written
            if written not in groups[0]:
                continue
            for group in groups:
                if written in group and group[written] is not (group[key] if key in group else knob.held(group)):
                    break
            else:  # each group still holds the very float that it was given
                continue
            if found := self.differs([group.get(written) for group in groups], knob):
                return found
        return None

    def are_untouched(self) -> bool:
        """A quick sign that there is no new group and no other writer, for a schedule that claims the rate alone."""
        groups, written = self.optimizer.param_groups, RATE.written
        for group in groups:
            if group.get(written) is not group["lr"]:
                return False
        return groups is self._seen and len(groups) == self._seen_count

    def is_usual_update(self) -> bool:
        """Whether the groups are the same as at the last `have_changed`, and a parameter has a gradient."""
        groups = self.optimizer.param_groups
        for group in groups if groups is self._seen and len(groups) == self._seen_count else ():
            for parameter in group["params"]:
                if parameter.grad is not None:
                    return True
        return False

    def differs(self, expected: Iterable[float | None], knob: Knob = RATE) -> ForeignWrite | None:
        """The first group whose value is not the expected one. None expects nothing."""
        for place, (group, value) in enumerate(zip(self._groups, expected, strict=False)):
            if value is not None and value is not group.get(knob.key) and not knob.holds(group, value):
                index = self.indices[place]
                name = f"group {index} ({group['name']!r})" if "name" in group else f"group {index}"
                return ForeignWrite(name, knob.key, value, knob.read(group) or 0.0)
        return None

    def require_momentum(self) -> None:
        """Raise unless every group has a momentum."""
        if any(MOMENTUM.held(group) is None for group in self._groups):
            raise ValueError(
                f"{type(self.whole).__name__} has neither `momentum` nor `betas`, so there is no momentum to set."
                " Leave `momentum` out, or use SGD, RMSprop or one of the Adam family."
            )

    @property
    def has_fixed_steps(self) -> bool:
        """Whether the optimizer is of a kind whose updates have one size, however small the gradient is."""
        optimizer = getattr(self.whole, "optim", self.whole)  # as in `ZeroRedundancyOptimizer`
        names = " ".join(kind.__name__ for kind in type(optimizer).__mro__)
        return any(word in names for word in ("Lion", "Muon", "Scion", "Sign", "Tiger"))

    def adapted_step_size(self, index: int) -> float | None:
        """Return the `d` by which Prodigy and D-Adaptation multiply a group's rate. Adafactor's `d` is a threshold."""
        d = self._groups[index].get("d")
        return None if d is None or "Adafactor" in type(self.whole).__name__ else float(d)

    def heavy_ball(self) -> float:
        """Momentum that sums gradients. Adam's and dampened momentum average them, which does not enlarge the step."""
        summing = [group for group in self._groups if not group.get("betas")]
        return max(((MOMENTUM.read(group) or 0) * (1 - group.get("dampening", 0)) for group in summing), default=0.0)
