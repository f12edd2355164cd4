"""Step and store the schedulers of other libraries, which `lr_scheduler=` names."""

import hashlib
import inspect
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import CyclicLR, ReduceLROnPlateau

from lightning_lrsched._optim.base_lr import DefaultLR, base_lrs, bases_include_lr_scales, our_base_lrs, rescale_lrs
from lightning_lrsched._optim.groups import BASE, LR, MOMENTUM, RAW, SCHEDULER_KEYS, Group
from lightning_lrsched._optim.schedulers import (
    any_cycles_momentum,
    clear_scheduler_keys,
    flatten_schedulers,
    is_from_deepspeed,
    required_step_argument,
    scheduler_view,
    stepping_schedulers,
)
from lightning_lrsched._patches import ignore_warnings
from lightning_lrsched.lr_schedule.factories import Factory, build_scheduler

# For these schedulers, `step(epoch)` gives the rate at any position.
_CLOSED_FORM_SCHEDULERS = {
    *(lr_scheduler.ConstantLR, lr_scheduler.CosineAnnealingLR, CyclicLR, lr_scheduler.ExponentialLR),
    *(lr_scheduler.LambdaLR, lr_scheduler.LinearLR, lr_scheduler.MultiStepLR, lr_scheduler.OneCycleLR),
    *(lr_scheduler.PolynomialLR, lr_scheduler.StepLR),
}


class ExternalSchedulers:
    """Builds, steps and stores the schedulers. Their output goes to each group's key `RAW`, and not to its `lr`.

    They see the groups that existed when they were first built. A later group follows the first group.

    Attributes:
        own_peak: The peak rate, if a `max_lr` of the user's has set it in place of the base rate.
        fingerprint: A hash of the schedulers' arguments, by which a resume recognizes the same schedulers.
    """

    def __init__(
        self,
        factories: Sequence[Factory],
        optimizer: Optimizer,
        default_lr: DefaultLR,
        lengths: Mapping[str, int],
        saved: Mapping[str, Any] | None,
    ) -> None:
        self._optimizer, self._steps, self._metrics_seen = optimizer, 0, 0
        bases = [base for base in our_base_lrs(optimizer) if base is not None]
        self._built_at: list[float] = (saved["built_at"][: len(bases)] if saved else []) or bases
        # A run that release 0.1 started has left `lr_scale` to timm's schedulers, and goes on like that.
        self._owns_lr_scales = saved is None or saved.get("hides_scales", False)
        in_bases = bases_include_lr_scales(optimizer)
        # The arguments of `scheduler_view`: the optimizer, its visible groups, and whether to hide `lr_scale`.
        self._view = optimizer, len(self._built_at), bool(in_bases or (self._owns_lr_scales and in_bases is not None))
        with scheduler_view(*self._view) as groups, _with_original_step(optimizer):
            old_groups = list(map(_lrs_and_momentum, groups))
            self._build(factories, default_lr, lengths)
            for group, old in zip(groups, old_groups, strict=True):
                if MOMENTUM.get(group) != old.get("momentum"):
                    group.setdefault(MOMENTUM.original_key, old.get("momentum"))
                group.setdefault(RAW, float(group["lr"]))
        self._stepped_by_ticks = [(each, *_step_method(each)) for each in self.schedulers if not _needs_metric(each)]
        self.moves_with_ticks = bool(self._stepped_by_ticks)
        self.needs_metric = any(map(_needs_metric, self.schedulers))
        self.cycles_momentum = any_cycles_momentum(self.schedulers)
        settings = list(map(_scheduler_settings, self.schedulers))
        # The order of the settings differs between versions of torch. Release 0.1 hashed them unsorted.
        self.fingerprint = _digest(lengths, [sorted(each, key=lambda setting: setting[:2]) for each in settings])
        if saved is not None:
            if saved["fingerprint"] == _digest(lengths, settings):
                self.fingerprint = saved["fingerprint"]
            self._resume(saved, old_groups)

    def _build(self, factories: Sequence[Factory], default_lr: DefaultLR, lengths: Mapping[str, int]) -> None:
        """Build the schedulers on groups that look as they did when the run began."""
        optimizer, bases = self._optimizer, self._built_at
        clear_scheduler_keys(optimizer)
        for group, base in zip(optimizer.param_groups, bases, strict=True):
            group[BASE] = base
            LR.set(group, base)
        default_lr.update()
        # A scheduler whose `monitor` is None is stepped on the callback's metric.
        values = {**lengths, "max_lr": bases if len(bases) > 1 else bases[0], "monitor": None}
        self.schedulers = [build_scheduler(factory, optimizer, values) for factory in factories]
        # OneCycleLR keeps its peak in the groups, and CyclicLR in itself.
        peaks = [max(each.max_lrs) for each in flatten_schedulers(self.schedulers) if isinstance(each, CyclicLR)]
        peak = float(max(peaks or base_lrs(optimizer)))
        self.own_peak = None if math.isclose(peak, max(bases), rel_tol=1e-6) else peak

    def _resume(self, saved: Mapping[str, Any], old_groups: list[Group]) -> None:
        """Load the saved states if the schedulers are unchanged. Otherwise `step_to` replays their steps."""
        groups, has_output = self._optimizer.param_groups[: len(old_groups)], RAW in old_groups[0]
        if has_output and saved["fingerprint"] == self.fingerprint and None not in saved["states"]:
            for scheduler, state in zip(self.schedulers, saved["states"], strict=True):
                scheduler.load_state_dict(state)
            for group, old in zip(groups, old_groups, strict=True):
                if "momentum" in old:
                    MOMENTUM.set(group, old.pop("momentum"))
                group.update(old)
            self._steps, self._metrics_seen = saved["moves"], saved["checks"]
            return
        if groups[0][BASE]:
            rescale_lrs(self._optimizer, self.schedulers, groups[0][BASE], old_groups[0][BASE], groups)
        if has_output and not self._stepped_by_ticks:  # drops on a metric cannot be replayed
            for group, old in zip(groups, old_groups, strict=True):
                group[RAW] = old[RAW]

    def lr_of(self, group: Group) -> float:
        """Return the schedulers' rate for a group, before our warmup and plateau scale."""
        first = self._optimizer.param_groups[0]
        lr: float = group[RAW] if RAW in group else group[BASE] * (first[RAW] / (first[BASE] or 1))
        return lr

    def lrs(self) -> list[float | None]:
        return [None if group[BASE] is None else self.lr_of(group) for group in self._optimizer.param_groups]

    @property
    def monitors(self) -> set[str]:
        """The metrics that the schedulers name themselves, as LightningCLI's `ReduceLROnPlateau` does."""
        named = [getattr(scheduler, "monitor", None) for scheduler in filter(_needs_metric, self.schedulers)]
        return {name for name in named if isinstance(name, str)}

    @property
    def lowest_lr(self) -> float:
        """The rate at which a cosine of torch's or timm's ends, or 0 for other schedulers."""
        last = flatten_schedulers(self.schedulers)[-1]
        return float(getattr(last, "eta_min", 0) or getattr(last, "lr_min", 0))

    def step_to(self, steps: int) -> None:
        if steps <= self._steps:
            return
        # torch's check of the call order misreads a catch-up, and a first update that a scaler skipped.
        quiet = nullcontext() if self._steps else ignore_warnings(r".*`optimizer\.step\(\)`")
        with quiet, stepping_schedulers(*self._view):
            while self._steps < steps:
                self._steps += 1
                for scheduler, method, takes_position in self._stepped_by_ticks:
                    getattr(scheduler, method)(*([self._steps] if takes_position else []))

    @property
    def can_jump(self) -> bool:
        """Whether there is only one scheduler, and it has a formula for its rate at any step."""
        first, *others = self.schedulers
        if others or type(first) not in _CLOSED_FORM_SCHEDULERS:
            return False
        # Single steps pass by a milestone that is no whole number, and the formula does not.
        places = [*getattr(first, "milestones", ()), getattr(first, "step_size", 0), getattr(first, "total_iters", 0)]
        return all(place % 1 == 0 for place in places) and "epoch" in inspect.signature(first.step).parameters

    def jump_to(self, steps: int) -> None:
        """Jump to a step. Only a preview does this, since single steps give slightly different rates."""
        if steps > self._steps:
            with ignore_warnings(), stepping_schedulers(*self._view):
                self.schedulers[0].step(steps)
            self._steps = steps

    def step_on_metric(self, metric: float, frequency: int) -> None:
        """Hand every `frequency`-th value of the metric to the schedulers that take one."""
        self._metrics_seen += 1
        if self._metrics_seen % frequency == 0:
            with stepping_schedulers(*self._view):
                for scheduler in filter(_needs_metric, self.schedulers):
                    is_from_timm = hasattr(scheduler, "step_update")
                    scheduler.step(*([self._metrics_seen] if is_from_timm else []), metric)

    def state_dict(self) -> dict[str, Any]:
        """Return plain data only, so that checkpoints load with `weights_only=True`."""
        states = list(map(_storable_state, self.schedulers))
        counts = {"moves": self._steps, "checks": self._metrics_seen, "hides_scales": self._owns_lr_scales}
        return {"built_at": list(self._built_at), "fingerprint": self.fingerprint, "states": states, **counts}


def _lrs_and_momentum(group: Group) -> Group:
    values = {key: group.get(key) for key in (BASE, *SCHEDULER_KEYS)} | {"momentum": MOMENTUM.raw(group)}
    return {key: float(value) for key, value in values.items() if value is not None}


@contextmanager
def _with_original_step(optimizer: Optimizer) -> Iterator[None]:
    """Hide a patched `optimizer.step`, such as a compiled step, on which torch's schedulers cannot be built."""
    own = vars(optimizer).pop("step", None)
    try:
        yield
    finally:
        if own is not None:
            vars(optimizer)["step"] = own


def _needs_metric(scheduler: Any) -> bool:
    # timm's plateau scheduler holds torch's.
    held = getattr(scheduler, "lr_scheduler", scheduler)
    return isinstance(held, ReduceLROnPlateau) or required_step_argument(scheduler) in ("metric", "metrics")


def _step_method(scheduler: Any) -> tuple[str, bool]:
    """Return the name of the scheduler's step method, and whether it takes the step's number, as timm's do."""
    if hasattr(scheduler, "step_update"):
        return "step" if getattr(scheduler, "t_in_epochs", True) else "step_update", True
    return "step", required_step_argument(scheduler) is not None


def _as_storable(value: Any) -> Any:
    """Return a copy that is made of builtins and tensors, or raise `TypeError`."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Tensor):
        return value.clone()
    if isinstance(value, Mapping):
        items = {_as_storable(key): _as_storable(item) for key, item in value.items()}
        return Counter(items) if isinstance(value, Counter) else items
    if type(value) in (list, tuple):
        return type(value)(map(_as_storable, value))
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise TypeError(type(value))


def _storable_state(scheduler: Any) -> Any:
    """Return the scheduler's state, or None if it cannot be stored and a resume has to replay the steps."""
    if is_from_deepspeed(scheduler) or not (hasattr(scheduler, "state_dict") and hasattr(scheduler, "load_state_dict")):
        return None
    try:
        return _as_storable(scheduler.state_dict())
    except (NotImplementedError, TypeError):
        return None


def _digest(lengths: Mapping[str, int], settings: list[Any]) -> str:
    return hashlib.sha256(repr([sorted(lengths.items()), settings]).encode()).hexdigest()[:8]


def _scheduler_settings(scheduler: Any) -> list[Any]:
    """Return the attributes of a freshly built scheduler that reflect its arguments."""
    described = []
    for inner in flatten_schedulers([scheduler]):
        # Without the bookkeeping, which differs between versions of torch.
        settings = {name: value for name, value in vars(inner).items() if name[0] != "_" and name != "verbose"}
        for function in settings.get("lr_lambdas", []):
            settings |= getattr(function, "keywords", {})  # where transformers keeps its arguments
        for name, value in settings.items():
            items = value if isinstance(value, (list, tuple)) else [value]
            if all(isinstance(item, (int, float, str, Counter)) for item in items):
                described.append((type(inner).__name__, name, value))
    return described
