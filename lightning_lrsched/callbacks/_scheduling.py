"""What the two scheduling callbacks share: their state between fits, and the hooks that hand events on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Generic, Literal, TypeVar

from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_lrsched._arguments import Count, imported
from lightning_lrsched._core.reach import OptimizerIndex
from lightning_lrsched._core.settings import Settings
from lightning_lrsched._fit import report
from lightning_lrsched._fit.fit import Fit
from lightning_lrsched._fit.state import Remains
from lightning_lrsched._lightning.flavour import CallbackOfBoth, LightningModule, Trainer
from lightning_lrsched._lightning.logged import logging_step
from lightning_lrsched._lightning.shelf import TrainerLink
from lightning_lrsched._lightning.trainer import (
    attributes_to_copy,
    call_on_error,
    cancel_calls_on_error,
    let_go_of_the_module,
    remind_the_schedulers,
    require_lightning_trainer,
)
from lightning_lrsched._reporting.loggers import log_scalars

# With `str`, so that the command line leaves spelling to us, and its errors name the nearest choice.
Interval = Literal["step", "batch", "epoch", "manual"] | str
Optimizers = Count | Sequence[Count] | str
TokenCounter = Callable[[Any], int]

F = TypeVar("F", bound=Fit)


def read_counter(value: TokenCounter | str | None) -> TokenCounter | None:
    """The argument `count_tokens`."""
    counter: TokenCounter | None = imported("count_tokens", value) if isinstance(value, str) else value
    if counter is not None and not callable(counter):
        raise ValueError(f"`count_tokens` takes a function from a batch to its number of tokens, got {value!r}.")
    return counter


class SchedulingCallback(CallbackOfBoth, ABC, Generic[F]):
    """Builds a new `Fit` for each fit, from its arguments and a state, so that nothing else carries over."""

    optimizer_idx: OptimizerIndex
    _settings: Settings
    _count_tokens: TokenCounter | None = None
    _fit: F | None = None  # while one runs
    _ended = Remains()
    _link: TrainerLink | None = None  # to the Trainer that `_ended` and `_loaded` belong to
    _loaded: Mapping[str, Any] = MappingProxyType({})  # the state that the coming fit goes on from
    _to_log: Mapping[str, float] = MappingProxyType({})
    _stage: str | None = None
    _has_announced = False
    _early_ticks = 0

    @abstractmethod
    def _check_state(self, state: Mapping[str, Any]) -> None:
        """Raise unless it can be read whole."""

    @abstractmethod
    def _start_fit(self, trainer: Trainer, saved: Mapping[str, Any] | None) -> F:
        """The fit that goes on from `saved`."""

    def __getstate__(self) -> dict[str, Any]:
        state = attributes_to_copy(self)
        for name in ("_fit", "_stage", "_to_log", "_configured_lrs"):
            state.pop(name, None)
        ended = self._fit.remains() if self._fit else self._ended
        if ended.state:  # without the wrapped schedulers, which hold the optimizer
            state["_ended"] = ended._replace(state=self.state_dict(), schedulers=())
        return state

    @property
    def interval(self) -> str:
        """What a tick is."""
        return self._settings.timing.interval

    def step(self) -> None:
        """Make one tick of the `"manual"` clock."""
        if not (self._fit or self._stage or (self._link and self._link.trainer)):
            raise RuntimeError(
                "No Trainer runs this callback, so it has no optimizer to move. Under Fabric or in a loop of your own,"
                " use `lightning_lrsched.make_scheduler(optimizer, ...)`. Under a Trainer, `step()` is for"
                " `interval='manual'`, once `fit` has been called."
            )
        if "manual" not in (self.interval, self._settings.momentum_timing.interval):
            raise RuntimeError(f"This callback ticks by itself, once a {self.interval}. Pass `interval='manual'`.")
        if self._fit:
            self._fit.step()
        elif self._link and (ended := self._link.kept):
            ended.step()
            self._ended = ended.remains()
        else:
            self._early_ticks += 1

    def _after_a_restore(self, trainer: Trainer, by_the_guard: bool) -> None:
        self._write_again()

    def _write_again(self) -> None:
        if self._fit:
            self._fit.write_again()

    @override
    def state_dict(self) -> dict[str, Any]:
        if self._loaded and not self._fit:
            return dict(self._loaded)
        fit = self._fit or (self._link and self._link.kept)
        return fit.state() if fit else dict(self._ended.state or {})

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._check_state(state_dict)
        if self._stage is None:  # by hand, for whichever Trainer comes next
            self._link, self._ended = None, Remains()
        if self._stage in (None, "fit"):  # `test` and `validate` load a checkpoint too, but nothing goes on from it
            self._loaded = state_dict

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._stage == "fit":  # whether or not it holds a state of ours
            self._ended, self._link, self._loaded = Remains(), TrainerLink(trainer, self._link), {}

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require_lightning_trainer(trainer)
        self._stage = stage
        if stage == "fit":
            call_on_error(trainer, lambda: self._leave(trainer))
            if self._link and not self._link.leads_to(trainer):
                self._ended, self._link, self._loaded, self._early_ticks = Remains(), None, {}, 0
            # Taken now, before the module builds its optimizer again or a checkpoint is loaded into it.
            self._loaded, self._link = self.state_dict(), TrainerLink(trainer, self._link)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop()  # Lightning's Tuner starts over after running out of memory
        remind_the_schedulers(trainer)
        # Not sooner: on a resume, the optimizer and the counters are only restored by now.
        fit = self._fit = self._start_fit(trainer, self._loaded or None)
        self._ended, self._loaded, self._to_log, self._has_announced = Remains(), {}, {}, False
        ticks, self._early_ticks = self._early_ticks, 0
        for _ in range(ticks):
            fit.step()

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit:
            self._fit.before_epoch()

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._fit:
            self._fit.before_batch(batch)

    @override
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._fit:
            self._fit.before_backward()

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if not (fit := self._fit):
            return
        stepping = optimizer if fit.cruise and fit.cruise.before_update(optimizer) else fit.before_update(optimizer)
        if stepping is not None and trainer.loggers and report.is_due(trainer):
            self._to_log = {**self._to_log, **fit.values_in_use(stepping)}

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not (fit := self._fit):
            return
        if not self._has_announced:  # only now, because a range test in the first batch may have moved the peak
            self._has_announced = True
            fit.announce(fit.position.consumption.of_the_first(batch))
        is_unannounced = not fit.cruise and fit.position.updates.took_a_detour
        if is_unannounced and trainer.loggers and report.is_due(trainer):
            self._to_log = fit.values_in_use(None)
        if self._to_log:
            for logger in trainer.loggers:
                log_scalars(logger, self._to_log, logging_step(trainer))
            self._to_log = {}
        if not (fit.cruise and fit.cruise.after_batch(batch)):
            fit.after_batch(batch)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit:
            self._fit.after_epoch()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit:
            self._fit.after_training()
        self._stop()

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._leave(trainer)

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._leave(trainer)

    def _leave(self, trainer: Trainer) -> None:
        cancel_calls_on_error(trainer)
        self._stage = None
        self._stop()
        let_go_of_the_module(vars(self))

    def _stop(self) -> None:
        fit, self._fit = self._fit, None
        if fit:
            fit.close()
            self._ended = fit.remains()
            if self._link:
                self._link.keep(fit)
