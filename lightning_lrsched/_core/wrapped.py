"""Driving other people's schedulers."""

import hashlib
import inspect
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import CyclicLR, ReduceLROnPlateau

from lightning_lrsched._arguments import listed
from lightning_lrsched._core.factories import LENGTHS, Factory, build
from lightning_lrsched._core.plan import Plan
from lightning_lrsched._core.rates import Loan, Rates
from lightning_lrsched._core.rates.schedulers import (
    cycle_momentum,
    is_deepspeeds,
    rate_attributes,
    required_step_argument,
    with_nested,
)
from lightning_lrsched._restore.patches import ignoring_warnings

_MANY_STEPS = 10  # in an epoch
_NEGLIGIBLE = 1e-12  # of the base rate, half way through the run
# Their `step(epoch)` gives the rate at any position.
_WITH_A_FORMULA = {
    *(lr_scheduler.ConstantLR, lr_scheduler.CosineAnnealingLR, CyclicLR, lr_scheduler.ExponentialLR),
    *(lr_scheduler.LambdaLR, lr_scheduler.LinearLR, lr_scheduler.MultiStepLR, lr_scheduler.OneCycleLR),
    *(lr_scheduler.PolynomialLR, lr_scheduler.StepLR),
}


class WrappedSchedulers:
    """Schedulers that are built, stepped and stored here, over groups that are lent to them."""

    def __init__(
        self, factories: Sequence[Factory], rates: Rates, lengths: Mapping[str, int], saved: Mapping[str, Any] | None
    ) -> None:
        self.moves = self.checks = 0
        bases = [base for base in rates.own_bases() if base is not None]
        self._built_at: list[float] = (saved["built_at"][: len(bases)] if saved else []) or bases
        # A run from before state version 3 has left `lr_scale` to timm's schedulers, and goes on like that.
        self._hides_scales = saved is None or saved.get("hides_scales", False)
        self.loan = Loan(rates, len(self._built_at), self._hides_scales)
        with self.loan.building(self._built_at), _with_the_step_of_its_class(rates.optimizer):
            max_lr = self._built_at if len(self._built_at) > 1 else self._built_at[0]
            # A scheduler whose `monitor` is None is stepped on the callback's metric.
            values = {**lengths, "max_lr": max_lr, "monitor": None}
            self.schedulers = [build(factory, rates.optimizer, values) for factory in factories]
            # OneCycleLR keeps its peak in the groups, and CyclicLR in itself.
            peaks = [max(s.max_lrs) for s in with_nested(self.schedulers) if isinstance(s, CyclicLR)]
            peak = float(max(peaks or rates.bases()))
            self.own_peak = None if math.isclose(peak, max(self._built_at), rel_tol=1e-6) else peak
        self._clocked = [(s, *_protocol(s)) for s in self.schedulers if not _needs_metric(s)]
        settings = [_settings(scheduler) for scheduler in self.schedulers]
        # By name, since their order differs between versions of torch. Format version 1 took them as they came.
        self.fingerprint = _digest(lengths, [sorted(each, key=lambda setting: setting[:2]) for each in settings])
        if saved is not None and saved["fingerprint"] == _digest(lengths, settings):
            self.fingerprint = saved["fingerprint"]
        if saved is not None:
            self._resume(saved)

    def _resume(self, saved: Mapping[str, Any]) -> None:
        """Load the schedulers if they are the same ones. If not, they start afresh and catch up with the position."""
        if self.loan.found_rates and saved["fingerprint"] == self.fingerprint and None not in saved["states"]:
            for scheduler, state in zip(self.schedulers, saved["states"], strict=True):
                scheduler.load_state_dict(state)
            self.loan.bring_back()
            self.moves, self.checks = saved["moves"], saved["checks"]
        else:  # drops on a metric cannot be replayed
            self.loan.bring_back_bases(self.schedulers, with_rates=self.loan.found_rates and not self._clocked)

    @property
    def needs_metric(self) -> bool:
        """Whether one of them steps on a metric and not on the clock."""
        return len(self._clocked) < len(self.schedulers)

    @property
    def monitors(self) -> set[str]:
        """The metrics that the schedulers name themselves, as LightningCLI's `ReduceLROnPlateau` does."""
        named = [getattr(scheduler, "monitor", None) for scheduler in filter(_needs_metric, self.schedulers)]
        return {name for name in named if isinstance(name, str)}

    def argument_in_epochs(self, plan: Plan) -> str | None:
        """Return an argument that only makes sense in epochs, if the schedulers are stepped much more often."""
        timing, epochs, steps = plan.settings.timing, plan.run.max_epochs, plan.settings.timing.clock.length(plan.run)
        if not epochs or not steps or timing.total or steps < _MANY_STEPS * epochs * timing.frequency:
            return None
        for held in map(vars, with_nested(self.schedulers)):
            if name := next((name for name in LENGTHS if held.get(name) == epochs), None):
                return f"`{name}={epochs}`"
            if isinstance(drops := held.get("milestones"), Counter) and drops and max(drops) <= epochs:
                return f"last milestone, {max(drops)},"
            gamma, every = held.get("gamma", 1), held.get("step_size", 1)
            is_steady = drops is None and isinstance(gamma, float) and isinstance(every, int) and 0 < every <= epochs
            if (
                is_steady
                and 0 < gamma < 1
                and gamma ** (steps // 2 // every) < _NEGLIGIBLE <= gamma ** (epochs // every)
            ):
                return f"`step_size={every}`" if "step_size" in held else f"`gamma={gamma:g}`"
        return None

    @property
    def follows_the_clock(self) -> bool:
        """Whether one of them does."""
        return bool(self._clocked)

    @property
    def has_rates_of_its_own(self) -> bool:
        """Whether one of them holds a rate above 0."""
        held = (getattr(scheduler, name) for scheduler, name in rate_attributes(self.schedulers))
        return any(isinstance(rate, (Real, Tensor)) and float(rate) > 0 for rates in held for rate in listed(rates))

    @property
    def lowest_rate(self) -> float:
        """Where a cosine of torch's or timm's ends. 0 for other schedulers."""
        last = with_nested(self.schedulers)[-1]
        return float(getattr(last, "eta_min", 0) or getattr(last, "lr_min", 0))

    @property
    def moves_momentum(self) -> bool:
        """Whether one of them cycles the momentum."""
        return cycle_momentum(self.schedulers)

    def move_to(self, moves: int) -> None:
        """Step until the schedulers have made this many steps."""
        if moves <= self.moves:
            return
        if self.moves:
            self._step_until(moves)
            return
        # torch's check of the call order misreads a catch-up, and a first update that a scaler skipped.
        with ignoring_warnings(r".*`optimizer\.step\(\)`"):
            self._step_until(moves)

    @property
    def can_leap(self) -> bool:
        """Whether there is one, and it can be told its position."""
        (first, *others) = self.schedulers
        if others or type(first) not in _WITH_A_FORMULA:
            return False
        # Single steps pass by a place that is no whole number, and the formula does not.
        places = [*getattr(first, "milestones", ()), getattr(first, "step_size", 0), getattr(first, "total_iters", 0)]
        return all(place % 1 == 0 for place in places) and "epoch" in inspect.signature(first.step).parameters

    def leap_to(self, moves: int) -> None:
        """For a stand-in run alone: the last digits may differ from those of single steps, and torch warns of it."""
        if moves > self.moves:
            with self.loan.stepping():
                self.schedulers[0].step(moves)
            self.moves = moves

    def _step_until(self, moves: int) -> None:
        with self.loan.stepping():
            while self.moves < moves:
                self.moves += 1
                for scheduler, method, takes_position in self._clocked:
                    if takes_position:
                        getattr(scheduler, method)(self.moves)
                    else:
                        scheduler.step()

    def check(self, metric: float, frequency: int) -> None:
        """Hand every `frequency`-th value of the metric to the schedulers that want one."""
        self.checks += 1
        if self.checks % frequency == 0:
            with self.loan.stepping():
                for scheduler in filter(_needs_metric, self.schedulers):
                    if hasattr(scheduler, "step_update"):  # timm's
                        scheduler.step(self.checks, metric)
                    else:
                        scheduler.step(metric)

    def state(self) -> dict[str, Any]:
        """Plain data only, so that checkpoints load with `weights_only=True`."""
        states = [_storable_state(scheduler) for scheduler in self.schedulers]
        counts = {"moves": self.moves, "checks": self.checks, "hides_scales": self._hides_scales}
        return {"built_at": list(self._built_at), "fingerprint": self.fingerprint, "states": states, **counts}


@contextmanager
def _with_the_step_of_its_class(optimizer: Optimizer) -> Iterator[None]:
    """torch's schedulers cannot be built after `optimizer.step = torch.compile(optimizer.step)`."""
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


def _protocol(scheduler: Any) -> tuple[str, bool]:
    """(method, whether it is told the position). timm's keep no count, and ignore the method of the other clock."""
    if hasattr(scheduler, "step_update"):
        return "step" if getattr(scheduler, "t_in_epochs", True) else "step_update", True
    return "step", required_step_argument(scheduler) is not None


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
    if is_deepspeeds(scheduler) or not (hasattr(scheduler, "state_dict") and hasattr(scheduler, "load_state_dict")):
        return None
    try:
        return _plain(scheduler.state_dict())
    except (NotImplementedError, TypeError):
        return None


def _digest(lengths: Mapping[str, int], settings: list[Any]) -> str:
    return hashlib.sha256(repr([sorted(lengths.items()), settings]).encode()).hexdigest()[:8]


def _settings(scheduler: Any) -> list[Any]:
    """What tells a freshly built scheduler from one with other arguments."""
    described = []
    for inner in with_nested([scheduler]):
        # Without the bookkeeping, which differs between versions of torch.
        settings = {name: value for name, value in vars(inner).items() if name[0] != "_" and name != "verbose"}
        for function in settings.get("lr_lambdas", []):
            settings |= getattr(function, "keywords", {})  # where transformers keeps its arguments
        for name, value in settings.items():
            items = value if isinstance(value, (list, tuple)) else [value]
            if all(isinstance(item, (int, float, str, Counter)) for item in items):
                described.append((type(inner).__name__, name, value))
    return described
