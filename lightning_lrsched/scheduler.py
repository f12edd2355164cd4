"""The callback's curves as a torch scheduler."""

import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from typing_extensions import override

from lightning_lrsched._arguments import check_fields, check_sizes, check_version, optional, whole
from lightning_lrsched._core import futile
from lightning_lrsched._core.driver import Driver
from lightning_lrsched._core.plan import Plan
from lightning_lrsched._core.rates import DECAY, MOMENTUM, RATE, Rates, leftovers
from lightning_lrsched._core.resume import START, differences
from lightning_lrsched._core.settings import Settings, read_settings
from lightning_lrsched._core.stepping import SteppingCheck
from lightning_lrsched.schedules import Schedule, Span
from lightning_lrsched.schedules.clocks import Clock
from lightning_lrsched.schedules.doubts import doubt_about
from lightning_lrsched.schedules.durations import DurationLike, parse_duration, positive_duration
from lightning_lrsched.schedules.run import Run, UnknownLengthError

STATE_VERSION = 1


def make_scheduler(
    optimizer: Optimizer,
    schedule: Schedule | str | Callable[[float], float] = "cosine",
    *,
    total: DurationLike | None,
    warmup: DurationLike = 0,
    end: float | str | None = None,
    lr: float | None = None,
    steps_per_epoch: int | None = None,
    frequency: int = 1,
    momentum: float | tuple[float, float] | Schedule | str | None = None,
    weight_decay: Schedule | str | None = None,
    warmup_start: float | str = 0.0,
    warmup_shape: str = "linear",
    momentum_total: DurationLike | None = None,
    end_lr: float | None = None,
    warmup_start_lr: float | None = None,
) -> LRScheduler:
    """A torch scheduler with the values of `LRScheduleCallback`. Call its `step()` after each update.

    The arguments that are not listed here mean what they do in the callback.

    >>> import torch
    >>> optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    >>> scheduler = make_scheduler(optimizer, "linear", total=4, warmup="50%")
    >>> for _ in range(4):
    ...     print(scheduler.get_last_lr())
    ...     optimizer.step()
    ...     scheduler.step()
    [0.0]
    [0.05]
    [0.1]
    [0.05]

    Args:
        optimizer: Its rates are the bases, unless `lr` is given.
        total: The updates of warmup and curve together. None for a curve without an end, such as inverse_sqrt.
        steps_per_epoch: The updates in an epoch, for durations in epochs and for cosine_restarts.
    """
    check_sizes(locals())
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"`make_scheduler` takes the optimizer first, got {optimizer!r}.")
    settings = read_settings(
        schedule,
        lr=lr,
        warmup=warmup,
        end=end,
        frequency=frequency,
        momentum=momentum,
        weight_decay=weight_decay,
        warmup_start=warmup_start,
        warmup_shape=warmup_shape,
        momentum_total=momentum_total,
        end_lr=end_lr,
        warmup_start_lr=warmup_start_lr,
    )
    per_epoch = optional(whole)("steps_per_epoch", steps_per_epoch)
    if total is not None and parse_duration(positive_duration("total", total)).unit == "share":
        raise ValueError(f"`total={total!r}` is a share, but of nothing. Write the updates, such as `total=1000`.")
    if total is not None and (clock := parse_duration(total).measured_on):
        raise _cannot_count({clock})
    try:
        run = Run(per_epoch, max_steps=None if total is None else Span(None, run=Run(per_epoch)).count(total))
        plan = Plan(settings, run, START)
        for timeline in plan.timelines.values():
            timeline.check()
    except UnknownLengthError as error:  # whose text speaks of a Trainer
        missing = [name for name, size in (("total", total), ("steps_per_epoch", per_epoch)) if size is None]
        other = f", or write {error.other_curve}" if error.other_curve else ""
        raise ValueError(
            f"This schedule depends on the length of the run or of an epoch. Pass `{'=` or `'.join(missing)}=`{other}."
        ) from error
    if plan.measures:
        raise _cannot_count(plan.measures)
    return _Scheduler(optimizer, settings, run)


def _cannot_count(clocks: set[Clock]) -> ValueError:
    return ValueError(
        f"A scheduler sees no batches, so it cannot count {' or '.join(sorted(clock.plural for clock in clocks))}."
        " Write the durations in steps, or use `LRScheduleCallback`."
    )


class _Scheduler(LRScheduler):
    """Drives a stand-in for the optimizer, and copies its values. So `base_lrs` are the bases, as torch has it."""

    _driver: Driver | None = None
    _has_told_of_a_writer = False

    def __init__(self, optimizer: Optimizer, settings: Settings, run: Run) -> None:
        self._settings, self._run, rates = settings, run, Rates.of([optimizer], 0)
        self.cycle_momentum = settings.momentum is not None  # as torch's schedulers call it
        if self.cycle_momentum:
            rates.require_momentum()
        leftovers.hand_to_a_scheduler(rates)
        self._given = rates.bases()
        bases = rates.with_scales(self._given)
        if bases != self._given:
            rates.part_tensors()
        if settings.lr is not None:
            bases = [base / max(bases) * settings.lr if any(bases) else settings.lr for base in bases]
        super().__init__(optimizer)
        self.base_lrs = list(bases)
        self._last_lr = self.get_lr()
        driver = self._drive(bases)
        doubts = [*futile.of_the_optimizer(driver, rates), *futile.of_the_frequency(driver, run.max_steps)]
        doubts += [*futile.of_shares_that_look_like_values(driver, rates), *futile.of_absolute_rates(driver)]
        for text in filter(None, [*dict(doubts).values(), doubt_about(settings.schedule, max(bases))]):
            warnings.warn(text, stacklevel=1)
        self._stepping = SteppingCheck(self)

    def _stop_counting_updates(self) -> None:
        """Expect no more steps, because `replace_scheduler=True` has set this scheduler aside."""
        self._stepping.close()

    def _after_rescaling(self) -> None:
        """Write the rates anew, since `end_lr` and `warmup_start_lr` must not follow the bases."""
        has_absolute_rates = self._settings.end_lr or self._settings.warmup_start_lr
        # Other rates in the groups mean that another scheduler is in charge of them.
        if has_absolute_rates and self._last_lr == Rates(self.optimizer).read(RATE):
            self._last_lr = self.get_lr()

    def _drive(self, bases: list[float]) -> Driver:
        driver = self._driver
        if driver is None or driver.rates.own_bases() != bases or driver.plan.rate.ticks > self.last_epoch:
            plan = Plan(self._settings, self._run, START)
            driver = self._driver = Driver(plan, Rates.stand_in(bases), None, set_lr=False)
        driver.simulate(max(self.last_epoch, 0))
        return driver

    @override
    def step(self, epoch: int | None = None) -> None:
        rates = Rates(self.optimizer)
        leftovers.clear_copied_keys(rates, len(self.base_lrs))
        is_watching = self._step_count > 1 and epoch is None and not self._has_told_of_a_writer
        if is_watching and not rates.are_tensors and (found := rates.foreign_write()):
            self._has_told_of_a_writer = True
            warnings.warn(f"{found} The scheduler overwrites it at each step. Remove the other writer.", stacklevel=1)
        super().step(epoch)
        if self._step_count > 1:  # only now, because a `SequentialLR` builds all its phases first
            rates.claim_as_given(self._given)
            self._stepping.note_step()
        self._tell_of_a_dead_end()

    @override
    def get_lr(self) -> list[float | Tensor]:
        """The rates at `last_epoch`. This also puts them in force, with the momentum and the weight decay."""
        rates, bases = Rates(self.optimizer), list(map(float, self.base_lrs))
        if rates.count > len(bases):
            present = rates.bases()
            bases += [base * bases[0] / present[0] if present[0] else base for base in present[len(bases) :]]
        self.base_lrs, stand_in = list(bases), self._drive(bases).rates
        values = stand_in.read(RATE)
        rates.write(RATE, values)
        if self.cycle_momentum:
            rates.claim(MOMENTUM)
            rates.write(MOMENTUM, stand_in.read(MOMENTUM))
        if self._settings.weight_decay is not None:
            rates.claim(DECAY)
            rates.multiply_decays(stand_in.read(DECAY)[0])
        return list(values)

    def _tell_of_a_dead_end(self) -> None:
        total = self._run.max_steps
        if total and self.last_epoch == total + max(total // 3, 2) and not any(self._last_lr):
            warnings.warn(
                f"The scheduler has been stepped {self.last_epoch} times, and its rate has been 0 since `total`, which"
                f" is {total}. Step it once for each update, and make `total` the number of updates.",
                stacklevel=1,
            )

    @property
    def _plan(self) -> dict[str, Any]:
        assert self._driver is not None
        return self._driver.plan.data

    @override
    def state_dict(self) -> dict[str, Any]:
        position = {"last_epoch": self.last_epoch, "base_lrs": list(self.base_lrs)}
        return {"version": STATE_VERSION, **position, "plan": self._plan}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        what = "The state for `make_scheduler`'s scheduler"
        check_version(what, state_dict, STATE_VERSION)
        check_fields(what, state_dict, {"last_epoch": int, "base_lrs": list, "plan": dict})
        if changes := differences(state_dict["plan"], self._plan):
            warnings.warn(
                f"The schedule differs from the saved one: {'; '.join(changes.values())}. It keeps its position and"
                " follows the new curve.",
                stacklevel=1,
            )
        if "lr" not in changes or self._settings.lr is None:
            self.base_lrs = state_dict["base_lrs"][: Rates(self.optimizer).count]
        self.last_epoch = state_dict["last_epoch"]
        self._step_count = self.last_epoch + 1
        self._last_lr = self.get_lr()
