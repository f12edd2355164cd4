"""What the callbacks ask of a Trainer through its public API."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, TypeVar, runtime_checkable

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_lrsched._core.batches import tokens_in
from lightning_lrsched._core.rates import Rates
from lightning_lrsched._core.rates.schedulers import with_nested
from lightning_lrsched._core.reach import Reach
from lightning_lrsched._lightning.engines import optimizers_of
from lightning_lrsched._lightning.flavour import (
    OLDEST_VERSION,
    PACKAGES,
    Callback,
    CallbackOfBoth,
    LightningModule,
    Trainer,
)
from lightning_lrsched._lightning.set_aside import active_configs, configs_of
from lightning_lrsched._restore.patches import do_nothing
from lightning_lrsched.schedules.clocks import Clock
from lightning_lrsched.schedules.durations import Duration

T = TypeVar("T")
_NOT_THE_USERS = tuple(f"{package}." for package in (*PACKAGES, "lightning_lrsched"))


@runtime_checkable
class _MovesRates(Protocol):
    """`LRScheduleCallback`, as the range test sees it without importing it."""

    interval: str
    _reach: Reach
    _stops_at: Duration | None

    def _write_again(self) -> None:
        """Write the rates anew, after the bases have changed."""

    def _schedulers_at(self, index: int) -> list[Any]:
        """The wrapped schedulers of one optimizer."""

    def _values_ahead(
        self, points: int, per_batch: Mapping[Clock, float]
    ) -> tuple[list[float], list[float] | None] | None:
        """Over the rest of the run: the rate as a share of its peak, and the momentum if that moves."""


@runtime_checkable
class _FindsRates(Protocol):
    """`LRRangeTestCallback`, as a schedule sees it without importing it."""

    _module_rates: Any
    _results: list[Any]


def tell_of_a_restore(trainer: Trainer, by_the_guard: bool) -> None:
    """Let our callbacks take in that the run has gone back to an earlier state, perhaps with lower rates."""
    for callback in callbacks_of(trainer, CallbackOfBoth):
        getattr(callback, "_after_a_restore", do_nothing)(trainer, by_the_guard)


def require_lightning_trainer(trainer: Any) -> None:
    """Refuse one from a package that is too old."""
    if not isinstance(trainer, Trainer):
        raise TypeError(
            f"This Trainer is from `{type(trainer).__module__}`, but lightning_lrsched needs one from `lightning` or"
            f" `pytorch-lightning` {OLDEST_VERSION} or newer. Upgrade that package."
        )


def callbacks_of(trainer: Trainer, kind: type[T]) -> list[T]:
    """The Trainer's callbacks of one class."""
    return [callback for callback in vars(trainer)["callbacks"] if isinstance(callback, kind)]


def is_dry_run(trainer: Trainer) -> bool:
    """Whether `fast_dev_run` is on."""
    return bool(vars(trainer)["fast_dev_run"])


def our_schedules(trainer: Trainer, index: int | None = None) -> list[_MovesRates]:
    """Each `LRScheduleCallback`, or those that move one optimizer."""
    found = callbacks_of(trainer, _MovesRates)  # type: ignore[type-abstract]
    return [each for each in found if index is None or index in each._reach.found_in(optimizers_of(trainer))]


def unscheduled_groups(trainer: Trainer, index: int) -> list[int]:
    """Those of one optimizer that no `LRScheduleCallback` moves."""
    found = [each._reach.found_in(optimizers_of(trainer)).get(index, ()) for each in our_schedules(trainer)]
    return sorted(set(Rates(optimizers_of(trainer)[index]).indices).difference(*found))


def scheduled_stop(trainer: Trainer) -> Duration | None:
    """The `total` at which a schedule stops the run, which is then the run's length for the other callbacks."""
    return next((each._stops_at for each in our_schedules(trainer) if each._stops_at), None)


def applied_suggestions(trainer: Trainer) -> list[float]:
    """Return the suggestions that this run's range tests have applied."""
    tests = callbacks_of(trainer, _FindsRates)  # type: ignore[type-abstract]
    results = [result for test in tests for result in test._results]
    return [result.suggestion for result in results if result.suggestion and result.applied is not False]


def token_counter(trainer: Trainer) -> Callable[[Any], int]:
    """A `count_tokens` that one of our callbacks was given holds for the others too."""
    given = (getattr(each, "_count_tokens", None) for each in callbacks_of(trainer, CallbackOfBoth))
    return next(filter(None, given), tokens_in)


def schedulers_of(trainer: Trainer, optimizer: Optimizer | None = None) -> list[tuple[Any, str]]:
    """(scheduler, its interval) of those from `configure_optimizers`, and those that the module or a callback steps."""
    found: list[tuple[Any, str]] = [(config.scheduler, config.interval) for config in active_configs(trainer)]
    returned = with_nested(scheduler for scheduler, _ in found)
    held = {id(each): each for each in vars(trainer.lightning_module).values() if isinstance(each, LRScheduler)}
    phases = [inner for each in held.values() for inner in with_nested([each]) if inner is not each]
    found += [(each, "step") for each in held.values() if each not in (*returned, *phases)]
    if optimizer is not None:
        found = [(scheduler, interval) for scheduler, interval in found if scheduler.optimizer is optimizer]
    indices = [index for index, each in enumerate(optimizers_of(trainer)) if optimizer is None or each is optimizer]
    for callback in our_schedules(trainer):
        found += [(scheduler, callback.interval) for index in indices for scheduler in callback._schedulers_at(index)]
    return found


def remind_the_schedulers(trainer: Trainer) -> None:
    """Of an applied suggestion and of the guard's cuts, which a resume has brought back only to the optimizers."""
    for optimizer in optimizers_of(trainer):
        if configs := configs_of(trainer, optimizer):
            Rates(optimizer).remind([config.scheduler for config in configs])


def initial_hparams(module: object) -> Any:
    """The copy of the hyperparameters that is handed to loggers."""
    return getattr(module, "_hparams_initial", {})


def logs_hparams(trainer: Trainer) -> bool:
    """Return whether Lightning hands the module's hyperparameters to the loggers."""
    return trainer.lightning_module._log_hyperparams and getattr(trainer, "enable_autolog_hparams", True)


def has_a_users_hook(holder: object, names: Iterable[str]) -> bool:
    """Whether any of these hooks of a module or callback is neither Lightning's nor ours."""
    hooks = filter(None, (getattr(holder, name, None) for name in names))
    return any(not str(getattr(hook, "__module__", "")).startswith(_NOT_THE_USERS) for hook in hooks)


def call_on_error(trainer: Trainer, clean_up: Callable[[], None]) -> None:
    """Call `clean_up` if the Trainer's coming loop raises. Call this from `setup`.

    `on_exception` is not enough: Lightning skips it for all later callbacks if one of them raises in it.
    """
    run_stage = trainer._run_stage

    def run() -> Any:
        cancel_calls_on_error(trainer)
        try:
            return run_stage()
        except BaseException:
            clean_up()
            raise

    vars(trainer)["_run_stage"] = run


def cancel_calls_on_error(trainer: Trainer) -> None:
    """Undo `call_on_error` for a loop that has not started."""
    vars(trainer).pop("_run_stage", None)


def let_go_of_the_module(attributes: dict[str, Any]) -> None:
    """Lightning gives each callback two methods of the module whenever a run starts, and never takes them back."""
    for name in ("log", "log_dict"):
        if isinstance(getattr(attributes.get(name), "__self__", None), LightningModule):
            del attributes[name]


def attributes_to_copy(callback: Callback) -> dict[str, Any]:
    """A copy may be made in mid-run, while some of its hooks are switched off."""
    found = {name: value for name, value in vars(callback).items() if value is not do_nothing}
    let_go_of_the_module(found)
    return found
