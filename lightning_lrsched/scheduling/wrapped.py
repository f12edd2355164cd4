"""Driving other people's schedulers."""

import hashlib
import inspect
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_lrsched import _groups
from lightning_lrsched._groups import BASE, RAW
from lightning_lrsched.scheduling.factories import Factory, build


class WrappedSchedulers:
    """Schedulers over the groups that existed when they were first built. Later groups follow the first one.

    Each group keeps the schedulers' own output under `RAW`, because many of them compute a rate from the last one and
    must not see our warmup or plateau in it.
    """

    def __init__(
        self,
        factories: Sequence[Factory],
        optimizer: Optimizer,
        lengths: Mapping[str, int],
        saved: Mapping[str, Any] | None,
    ) -> None:
        self.optimizer = optimizer
        self.moves = self.checks = 0
        bases = [group[BASE] for group in optimizer.param_groups if group[BASE] is not None]
        self._built_at: list[float] = bases if saved is None else saved["built_at"][: len(bases)]
        with self._own_groups() as groups:
            restored = [_numbers(group) for group in groups]
            for group, base in zip(groups, self._built_at, strict=True):
                for key in ("initial_lr", "max_lr", "min_lr", RAW):
                    if key not in optimizer.defaults:
                        group.pop(key, None)
                group[BASE] = base
                _groups.write(group, "lr", base)
            values = {**lengths, "max_lr": self._built_at if len(groups) > 1 else self._built_at[0]}
            self.schedulers = [build(factory, optimizer, values) for factory in factories]
            self._clocked = [(s, *_protocol(s)) for s in self.schedulers if not _needs_metric(s)]
            settings = repr([sorted(lengths.items()), [_settings(s) for s in self.schedulers]])
            self.fingerprint = hashlib.sha256(settings.encode()).hexdigest()[:8]
            if saved is not None:
                self._resume(saved, groups, restored)
            for group in groups:
                group.setdefault(RAW, float(group["lr"]))

    def _resume(self, saved: Mapping[str, Any], groups: list[_groups.Group], restored: list[dict[str, Any]]) -> None:
        """Load the schedulers if they are the same ones. If not, they start afresh and catch up with the position."""
        has_rates = RAW in restored[0]
        if has_rates and saved["fingerprint"] == self.fingerprint and None not in saved["states"]:
            for scheduler, state in zip(self.schedulers, saved["states"], strict=True):
                scheduler.load_state_dict(state)
            for group, numbers in zip(groups, restored, strict=True):
                for key, value in numbers.items():
                    group.setdefault(key, value)
                    _groups.write(group, key, value)
            self.moves, self.checks = saved["moves"], saved["checks"]
            return
        if self._built_at[0]:
            _groups.rescale(groups, self.schedulers, self._built_at[0], restored[0][BASE])
        if has_rates and not self._clocked:  # drops on a metric cannot be replayed
            for group, numbers in zip(groups, restored, strict=True):
                group[RAW] = numbers[RAW]

    @property
    def needs_metric(self) -> bool:
        """Whether one of them steps on a metric and not on the clock."""
        return len(self._clocked) < len(self.schedulers)

    @property
    def moves_momentum(self) -> bool:
        """Whether one of them cycles the momentum, as `OneCycleLR` does by default."""
        return any(getattr(s, "cycle_momentum", False) for s in _groups.with_nested(self.schedulers))

    def move_to(self, moves: int) -> None:
        """Step until the schedulers have made this many steps."""
        if moves <= self.moves:
            return
        with self._stepping():
            while self.moves < moves:
                self.moves += 1
                for scheduler, method, takes_position in self._clocked:
                    getattr(scheduler, method)(*[self.moves][:takes_position])

    def check(self, metric: float, frequency: int) -> None:
        """Hand every `frequency`-th value of the metric to the schedulers that want one."""
        self.checks += 1
        if self.checks % frequency == 0:
            with self._stepping():
                for scheduler in filter(_needs_metric, self.schedulers):
                    scheduler.step(*([self.checks] if hasattr(scheduler, "step_update") else []), metric)

    def rate(self, group: _groups.Group) -> float:
        """The schedulers' rate for a group."""
        first = self.optimizer.param_groups[0]
        return float(group[RAW] if RAW in group else group[BASE] * first[RAW] / (first[BASE] or 1))

    def state(self) -> dict[str, Any]:
        """Plain data only, so that checkpoints load with `weights_only=True`."""
        states = [_storable_state(scheduler) for scheduler in self.schedulers]
        counts = {"moves": self.moves, "checks": self.checks}
        return {"built_at": list(self._built_at), "fingerprint": self.fingerprint, "states": states, **counts}

    @contextmanager
    def _own_groups(self) -> Iterator[list[_groups.Group]]:
        """torch's schedulers fail on a group that they were not built with."""
        groups = self.optimizer.param_groups
        later = groups[len(self._built_at) :]
        del groups[len(self._built_at) :]
        try:
            yield groups
        finally:
            groups += later

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        with self._own_groups() as groups:
            for group in groups:
                _groups.write(group, "lr", group[RAW])
            if self.moves:
                yield
            else:
                with warnings.catch_warnings():
                    # torch's check of the call order misreads a catch-up, and a first update that a scaler skipped.
                    warnings.filterwarnings("ignore", r".*`optimizer\.step\(\)`")
                    yield
            for group in groups:
                group[RAW] = float(group["lr"])


def _numbers(group: _groups.Group) -> dict[str, Any]:
    """A group's rates and momentum, as values that later writes do not change."""
    keys = {"lr", "initial_lr", "max_lr", "min_lr", "momentum", BASE, RAW} & group.keys()
    numbers: dict[str, Any] = {key: float(group[key]) for key in keys if group[key] is not None}
    return numbers | ({"betas": group["betas"]} if "betas" in group else {})


def _needs_metric(scheduler: Any) -> bool:
    # timm's plateau scheduler holds torch's.
    held = getattr(scheduler, "lr_scheduler", scheduler)
    return isinstance(held, ReduceLROnPlateau) or _first_required(scheduler) in ("metric", "metrics")


def _first_required(scheduler: Any) -> str | None:
    parameters = inspect.signature(scheduler.step).parameters.values()
    return next((p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD), None)


def _protocol(scheduler: Any) -> tuple[str, bool]:
    """(method, whether it is told the position). timm's keep no count, and ignore the method of the other clock."""
    if hasattr(scheduler, "step_update"):
        return "step" if getattr(scheduler, "t_in_epochs", True) else "step_update", True
    return "step", _first_required(scheduler) is not None


def _plain(value: Any) -> Any:
    """A copy made of builtins and tensors. Raises TypeError for anything else."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Tensor):
        return value.clone()
    if isinstance(value, Mapping):
        items = {_plain(key): _plain(item) for key, item in value.items()}
        return Counter(items) if isinstance(value, Counter) else items
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise TypeError(type(value))


def _storable_state(scheduler: Any) -> Any:
    """None for a scheduler that has to be replayed instead."""
    if not (hasattr(scheduler, "state_dict") and hasattr(scheduler, "load_state_dict")):
        return None
    try:
        return _plain(scheduler.state_dict())
    except TypeError:
        return None


def _settings(scheduler: Any) -> list[Any]:
    """What tells a freshly built scheduler from one with other arguments."""
    described = []
    for inner in _groups.with_nested([scheduler]):
        # Without the bookkeeping, which differs between versions of torch.
        settings = {name: value for name, value in vars(inner).items() if name[0] != "_" and name != "verbose"}
        for function in settings.get("lr_lambdas", []):
            settings |= getattr(function, "keywords", {})  # where transformers keeps its arguments
        for name, value in settings.items():
            items = value if isinstance(value, (list, tuple)) else [value]
            if all(isinstance(item, (int, float, str, Counter)) for item in items):
                described.append((type(inner).__name__, name, value))
    return described
