"""Read and write the hyperparameters in an optimizer's param groups, and notice when other code has changed them."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer
from torch.utils.weak import WeakIdKeyDictionary
from typing_extensions import override

Group = dict[str, Any]

# Our keys in a param group. They travel in the optimizer's checkpoint, so they are a stored format.
KEY_PREFIX = "lrsched_"
# The rate that a schedule multiplies. `lr` and `initial_lr` cannot serve: a warmup and SWA overwrite them.
BASE = "lrsched_base_lr"  # None for a group that other code schedules
PEAK = "lrsched_peak"  # the curve's highest value, as a multiple of the base
RAW = "lrsched_raw_lr"  # the rate that an external scheduler wrote, before our warmup and plateau drops
OVERRIDE = "lrsched_override"  # the factor by which `lr=` has multiplied the module's rate
ORIGINAL_DEFAULT = "lrsched_given_default"  # `defaults["lr"]` before a suggestion rescaled it
SCALE = "lrsched_scale"  # the `lr_scale` that the base has been multiplied by
SEPARATE = "lrsched_apart"  # marks all groups of an optimizer whose groups do not follow one schedule
RESCALED = "lrsched_rescaled"  # the factor on the rates of a scheduler that does not save its rates
HAD_DECAY = "lrsched_had_decay"  # the weight decay before `ValueScheduleCallback` first wrote it
SCHEDULER_KEYS = ("initial_lr", "max_lr", "min_lr", RAW)

_ALMOST_ZERO = 1e-30
_LAST_FILL: Any = WeakIdKeyDictionary()  # each tensor's version and value after we last filled it
_OUR_TENSORS: Any = WeakIdKeyDictionary()  # the tensors that we have put in place of a float rate


class Overwrite(NamedTuple):
    """A value of ours that other code has changed."""

    group: str
    key: str
    ours: float
    theirs: float

    def __str__(self) -> str:
        where = f"`{self.key}` of {self.group}"
        return f"Something else has set {where} to {self.theirs:.6g}, where the schedule had {self.ours:.6g}."


class Hyperparameter:
    """A number in a param group. A tensor is filled in place, so that a compiled step keeps seeing it.

    Attributes:
        original_key: The group's key for the value that it had before a schedule changed it.
        written_key: The group's key for the value that we wrote last.
    """

    def __init__(self, key: str, original_key: str) -> None:
        self.key, self.original_key, self.written_key = key, original_key, f"lrsched_written_{key}"

    def raw(self, group: Group) -> Any:
        """Return the float or tensor, or None if the optimizer has no such number."""
        return group.get(self.key)

    def get(self, group: Group) -> float | None:
        value = self.raw(group)
        return None if value is None else float(value)

    def set(self, group: Group, value: float) -> None:
        old = group.get(self.key)
        if type(old) is not float and isinstance(old, Tensor):  # the first test is ten times cheaper
            _fill(old, value)
        else:
            group[self.key] = value

    def equals(self, group: Group, value: float) -> bool:
        """Return whether the group has this value, within the precision of its type."""
        present = self.raw(group)
        if not isinstance(present, Tensor):
            return present is not None and math.isclose(present, value, rel_tol=1e-12, abs_tol=_ALMOST_ZERO)
        if _LAST_FILL.get(present) == (present._version, value):  # spares a wait for the device
            return True
        limits = torch.finfo(present.dtype)
        return math.isclose(float(present), value, rel_tol=4 * limits.eps, abs_tol=max(limits.tiny, 2 * _ALMOST_ZERO))

    def read(self, optimizer: Optimizer) -> list[float]:
        """Return the value of each group that has one."""
        return [value for value in map(self.get, optimizer.param_groups) if value is not None]

    def write(self, optimizer: Optimizer, values: Iterable[float | None]) -> None:
        """Give each group its value. None leaves a group alone."""
        for group, value in zip(optimizer.param_groups, values, strict=False):
            if value is not None:
                self.set(group, value)
                if self.written_key in group:
                    group[self.written_key] = value

    def track(self, optimizer: Optimizer) -> None:
        """Record the groups' original values, and let `find_overwrite` watch them from now on."""
        for group in optimizer.param_groups:
            value = self.get(group)
            if value is not None and (self is not LR or group.get(BASE, value) is not None):
                group.setdefault(self.original_key, value)
                group[self.written_key] = value

    def untrack(self, optimizer: Optimizer) -> None:
        """Restore the original value wherever the curve of an earlier run has changed it."""
        for group in optimizer.param_groups:
            # Version 1 of the state did not record writes.
            was_written = group.pop(self.written_key, None) is not None or self is WEIGHT_DECAY
            original = group.pop(self.original_key, None) if was_written else None
            if original is not None and self.raw(group) is not None:
                self.set(group, original)

    def find_difference(self, optimizer: Optimizer, expected: Iterable[float | None]) -> Overwrite | None:
        """Return the first group whose value is not the expected one. None matches any value."""
        for place, (group, value) in enumerate(zip(optimizer.param_groups, expected, strict=False)):
            if value is not None and value is not group.get(self.key) and not self.equals(group, value):
                index = group_indices(optimizer)[place]
                name = f"group {index} ({group['name']!r})" if "name" in group else f"group {index}"
                return Overwrite(name, self.key, value, self.get(group) or 0.0)
        return None


class _Momentum(Hyperparameter):
    """Stands for `momentum`, or for the first of `betas`."""

    @override
    def raw(self, group: Group) -> Any:
        return betas[0] if (betas := group.get("betas")) else group.get("momentum")

    @override
    def set(self, group: Group, value: float) -> None:
        if not (betas := group.get("betas")):
            # RMSprop ("centered" is its key) only makes a momentum buffer if its first update has a momentum above 0.
            Hyperparameter.set(self, group, max(value, _ALMOST_ZERO) if "centered" in group else value)
        elif type(betas[0]) is not float and isinstance(betas[0], Tensor):
            _fill(betas[0], value)
        else:
            group["betas"] = (value, *betas[1:])


def _fill(tensor: Tensor, value: float) -> None:
    tensor.fill_(value)
    _LAST_FILL[tensor] = tensor._version, value


LR = Hyperparameter("lr", "lrsched_given_lr")
MOMENTUM = _Momentum("momentum", "lrsched_given_momentum")
WEIGHT_DECAY = Hyperparameter("weight_decay", "lrsched_base_weight_decay")
HYPERPARAMETERS = (LR, MOMENTUM, WEIGHT_DECAY)


def find_overwrite(optimizer: Optimizer) -> Overwrite | None:
    """Return the first tracked value that is not the one that we wrote last."""
    groups = optimizer.param_groups
    for each in HYPERPARAMETERS:
        key, written = each.key, each.written_key
        for group in groups if written in groups[0] else ():
            # As a rule the group still holds the very float object that we gave it.
            if written in group and group[written] is not (group[key] if key in group else each.raw(group)):
                if found := each.find_difference(optimizer, [other.get(written) for other in groups]):
                    return found
                break
    return None


def original_weight_decays(optimizer: Optimizer) -> list[float]:
    return [group.get(WEIGHT_DECAY.original_key, 0.0) for group in optimizer.param_groups]


def scale_weight_decays(optimizer: Optimizer, factor: float) -> None:
    """Give each group that has a weight decay this multiple of its original one."""
    WEIGHT_DECAY.write(optimizer, [decay * factor if decay else None for decay in original_weight_decays(optimizer)])


def has_lr(optimizer: Optimizer) -> bool:
    return bool(optimizer.param_groups) and all(group.get("lr") is not None for group in optimizer.param_groups)


def require_momentum(optimizer: Optimizer) -> None:
    if any(MOMENTUM.raw(group) is None for group in optimizer.param_groups):
        raise ValueError(
            f"{type(real_optimizer(optimizer)).__name__} has neither `momentum` nor `betas`, so there is no momentum to"
            " set. Leave `momentum` out, or use SGD, RMSprop or one of the Adam family."
        )


def get_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def has_gradient(optimizer: Optimizer) -> bool:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None:
                return True
    return False


def get_defaults(optimizer: Optimizer) -> dict[str, Any]:
    return getattr(optimizer, "defaults", {})  # some wrappers have none


def unshare_lr_tensors(optimizer: Optimizer) -> None:
    """Give each group an lr tensor of its own, so that the groups can have different rates."""
    holders = Counter(id(group["lr"]) for group in real_optimizer(optimizer).param_groups)
    for group in optimizer.param_groups:
        if isinstance(group["lr"], Tensor) and holders[id(group["lr"])] > 1:
            group["lr"] = group["lr"].clone()


def use_tensors_if_compiled(optimizer: Optimizer, with_momentum: bool) -> None:
    """Replace floats by host tensors. A compiled step is compiled again for each new float, and at last gives up."""
    weights = optimizer.param_groups[0]["params"]
    # The compiler marks the weights of an optimizer that it has traced. The weights of a module get another mark.
    if not weights or getattr(weights[0], "_dynamo_static_input_type", None) != "guarded":
        return
    real, as_tensor = real_optimizer(optimizer), partial(torch.as_tensor, dtype=torch.float64, device="cpu")
    for group in optimizer.param_groups if type(real).step.__module__.startswith("torch.optim.") else ():
        if group.get("foreach") and not group.get("capturable", True):  # Adam refuses tensors there
            continue
        if not isinstance(lr := group["lr"], Tensor) or lr in _OUR_TENSORS:
            # A new tensor each time, since `LearningRateMonitor` keeps those that it has seen.
            group["lr"] = as_tensor(float(lr))
            _OUR_TENSORS[group["lr"]] = None
        if with_momentum and isinstance(real, (Adam, AdamW)):
            group["betas"] = tuple(beta if isinstance(beta, Tensor) else as_tensor(beta) for beta in group["betas"])


class GroupWatcher:
    """Notices when a group is added to an optimizer, or `load_state_dict` replaces its groups."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._groups, self._count = optimizer.param_groups, len(optimizer.param_groups)

    def has_changed(self) -> bool:
        """Return whether that has happened since the last call."""
        groups = self.optimizer.param_groups
        if groups is self._groups and len(groups) == self._count:
            return False
        self._groups, self._count = groups, len(groups)
        return True


class GroupSubset(Optimizer):
    """Some groups of an optimizer, as an optimizer of their own. It holds the real groups, so writes reach them."""

    def __init__(self, whole: Optimizer, chosen: Collection[int | str]) -> None:
        self.whole, self._chosen, self.defaults = whole, chosen, dict(get_defaults(whole))
        self.state, self._watcher = defaultdict(dict), GroupWatcher(whole)
        self._select()

    def _select(self) -> None:
        self.indices = find_groups(self.whole, self._chosen)
        self._groups = [self.whole.param_groups[index] for index in self.indices]

    @property
    def param_groups(self) -> list[Group]:  # type: ignore[override]
        if self._watcher.has_changed():
            self._select()
        return self._groups

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        return GroupSubset, (self.whole, self._chosen)


def select_groups(optimizer: Optimizer, chosen: Collection[int | str] | None) -> Optimizer:
    return optimizer if chosen is None else GroupSubset(optimizer, chosen)


def real_optimizer(optimizer: Optimizer) -> Optimizer:
    return optimizer.whole if isinstance(optimizer, GroupSubset) else optimizer


def group_indices(optimizer: Optimizer) -> list[int]:
    """Return the indices of the groups in the real optimizer."""
    count = len(optimizer.param_groups)
    return optimizer.indices if isinstance(optimizer, GroupSubset) else list(range(count))


def group_labels(optimizer: Optimizer) -> list[str]:
    """Return the groups' names if those tell them apart, and otherwise `group_0`, `group_1` and so on."""
    names = [str(group.get("name", "")) for group in optimizer.param_groups]
    are_distinct = "" not in names and len(set(names)) == len(names)
    return names if are_distinct else [f"group_{index}" for index in group_indices(optimizer)]


def find_groups(optimizer: Optimizer, chosen: Collection[int | str] | None) -> list[int]:
    """Return the indices of the groups that are chosen by index or by name. The command line gives an index as text."""
    groups = optimizer.param_groups
    if chosen is None:
        return list(range(len(groups)))
    names = {str(group["name"]) for group in groups if "name" in group}.intersection(chosen)
    indices = set(map(str, chosen)) - names
    return [index for index, group in enumerate(groups) if str(group.get("name")) in names or str(index) in indices]
