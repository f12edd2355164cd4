"""The life cycle that all four callbacks share, and the context in which the callbacks of one Trainer meet."""

import inspect
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, TypeVar
from weakref import WeakValueDictionary

from typing_extensions import override

from lightning_lrsched import _old_pickles
from lightning_lrsched._arguments import check_version, copy_containers
from lightning_lrsched._lightning.distributed import call_in_parent
from lightning_lrsched._lightning.imports import OLDEST_VERSION, LightningModule, PortableCallback, Trainer
from lightning_lrsched._lightning.trainer import find_callbacks, get_optimizers, scheduler_configs
from lightning_lrsched._optim.base_lr import rescale_resumed_schedulers
from lightning_lrsched._optim.selector import GroupSelector
from lightning_lrsched._patches import Patches, do_nothing, ignore_warnings
from lightning_lrsched._snapshot.walk import NeverSaved
from lightning_lrsched.schedules.clocks import BatchSizes
from lightning_lrsched.schedules.durations import Duration

PICKLE_VERSION = 1
_NOT_ARGUMENTS = ("self", "__class__")  # `locals()` has these too

_RunT = TypeVar("_RunT", bound="CallbackRun")
# A spawned process finds the original of its callback here, by the id that the copy has kept.
_CALLBACKS_BY_ID: "WeakValueDictionary[str, BaseCallback[Any]]" = WeakValueDictionary()


class CallbackRun(Protocol):
    """The work of one callback from `on_train_start` to the end of that fit."""

    def on_train_end(self) -> None: ...

    def on_lr_change(self) -> None:
        """Called after another callback has changed the base rates or restored an earlier state."""

    def close(self, has_failed: bool) -> None: ...


class LRScheduleInfo(NamedTuple):
    """What the other callbacks may know of an `LRScheduleCallback`.

    Attributes:
        stop_at: The `total` at which the schedule stops the run, if it does.
        schedulers: The schedulers from `lr_scheduler=`, by the index of their optimizer.
        upcoming_shape: Takes a number of points and the size of a batch, and returns the rest of the schedule.
    """

    selector: GroupSelector
    interval: str
    stop_at: Duration | None
    schedulers: Mapping[int, Sequence[Any]]
    upcoming_shape: Callable[[int, BatchSizes], "ScheduleShape | None"]


class ScheduleShape(NamedTuple):
    """The rate as a share of its peak, and the momentum if that changes, at evenly spaced points of a run."""

    lr_shares: list[float]
    momenta: list[float] | None = None


class BaseCallback(PortableCallback, ABC, Generic[_RunT]):
    """Starts a new run object for each fit, and cleans up after the fit however it ends.

    Between fits a callback holds only its arguments and its state, because libraries copy and pickle callbacks.
    Subclasses annotate each attribute of theirs in the class body, which keeps the attribute out of pickles.
    """

    _arguments: dict[str, Any]
    _id: str
    _cleanup: Patches  # closed when the Trainer's call ends
    _stage: str | None = None
    _trainer_id: str | None = None  # of the Trainer that the state belongs to
    _run: _RunT | None = None
    _count_tokens: Callable[[Any], int] | None = None

    def _set_arguments(self, arguments: Mapping[str, Any]) -> None:
        """Keep the arguments for pickling. Call this first in `__init__`."""
        self._arguments = copy_containers({name: arguments[name] for name in arguments if name not in _NOT_ARGUMENTS})
        self._id, self._cleanup = uuid.uuid4().hex, Patches()
        _CALLBACKS_BY_ID[self._id] = self

    @abstractmethod
    def _reset(self) -> None:
        """Forget the state of the last run."""

    @abstractmethod
    def _start_run(self, trainer: Trainer) -> _RunT: ...

    def _keep_state(self, trainer: Trainer, run: _RunT) -> None:
        """Keep the state of a run that has been closed."""

    def _lr_schedule_info(self) -> LRScheduleInfo | None:
        return None

    def _applied_lrs(self) -> list[float]:
        """Return the suggestions that this callback has applied in this run."""
        return []

    def _on_best_weights_restored(self) -> None:
        """Called after `Plateau(restore_best=True)` has gone back to earlier weights."""

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not isinstance(trainer, Trainer):
            raise TypeError(
                f"This Trainer is from `{type(trainer).__module__}`, but lightning_lrsched needs one from `lightning`"
                f" or `pytorch-lightning` {OLDEST_VERSION} or newer. Upgrade that package."
            )
        self._stage = stage
        _call_on_error(trainer, partial(self._clean_up, trainer, has_failed=True))
        if stage == "fit":
            if self._trainer_id not in (None, get_context(trainer).id):
                self._reset()
            self._trainer_id = get_context(trainer).id

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._stage == "fit":  # `load_state_dict` follows only if the checkpoint has a state for this callback
            self._reset()

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self is _our_callbacks(trainer)[0]:
            get_context(trainer).trainable_ids = {id(each) for each in pl_module.parameters() if each.requires_grad}

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The run starts no sooner, because a resume restores the optimizers and the counters only just before.
        self._close_run(trainer)  # Lightning's Tuner starts over after running out of memory
        for optimizer in get_optimizers(trainer):
            rescale_resumed_schedulers(optimizer, [each.scheduler for each in scheduler_configs(trainer, optimizer)])
        self._run = self._start_run(trainer)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run:
            self._run.on_train_end()
        self._close_run(trainer)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._clean_up(trainer, has_failed=False)

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._clean_up(trainer, has_failed=True)

    def _close_run(self, trainer: Trainer, has_failed: bool = False) -> None:
        if (run := self._run) is not None:
            try:
                run.close(has_failed)
            finally:
                self._run = None
            self._keep_state(trainer, run)

    def _clean_up(self, trainer: Trainer, has_failed: bool) -> None:
        vars(trainer).pop("_run_stage", None)
        self._stage = None
        with self._cleanup:
            self._close_run(trainer, has_failed)
        release_module(vars(self))

    def _send_state_to_parent(self, trainer: Trainer, state: dict[str, Any]) -> None:
        """Under `ddp_spawn` or `ddp_fork`, load this state into the original callback when the fit ends."""
        call_in_parent(trainer, self._id, _load_state, self._id, state)

    def _package_classes(self) -> list[Any]:
        return [kind for kind in type(self).__mro__ if kind.__module__.startswith("lightning_lrsched.")]

    def __getstate__(self) -> dict[str, Any]:
        ours = {"state_key"}.union(*map(inspect.get_annotations, self._package_classes()))
        # A range test has replaced the hooks by `do_nothing` for as long as it runs.
        others = {name: value for name, value in vars(self).items() if name not in ours and value is not do_nothing}
        release_module(others)
        return {
            "version": PICKLE_VERSION,
            "arguments": self._arguments,
            "state_dict": self.state_dict(),
            "ids": (self._id, self._trainer_id),
            "attributes": others,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        kind = self._package_classes()[0]
        state = _old_pickles.upgrade_callback(kind.__name__, state) if "_settings" in state else state
        check_version(f"The pickled `{kind.__name__}`", state, PICKLE_VERSION)
        with ignore_warnings():  # the original has given them
            kind.__init__(self, **state["arguments"])
        vars(self).update(state["attributes"])
        self._load_pickled_state(state)
        original_id, self._trainer_id = state["ids"]
        if original_id and _CALLBACKS_BY_ID.setdefault(original_id, self) is self:
            self._id = original_id

    def _load_pickled_state(self, state: Mapping[str, Any]) -> None:
        if state["state_dict"]:
            self.load_state_dict(state["state_dict"])


def _load_state(callback_id: str, state: dict[str, Any]) -> None:
    if (callback := _CALLBACKS_BY_ID.get(callback_id)) is not None:
        callback.load_state_dict(state)


def _call_on_error(trainer: Trainer, clean_up: Callable[[], None]) -> None:
    """Wrap the Trainer's coming loop. Lightning skips `on_exception` of all later callbacks if one raises in it."""
    run_stage = trainer._run_stage

    def run() -> Any:
        vars(trainer).pop("_run_stage", None)
        try:
            return run_stage()
        except BaseException:
            clean_up()
            raise

    vars(trainer)["_run_stage"] = run


def release_module(attributes: dict[str, Any]) -> None:
    """Remove the module's `log` and `log_dict`, which Lightning gives to each callback and never takes back."""
    for name in ("log", "log_dict"):
        if isinstance(getattr(attributes.get(name), "__self__", None), LightningModule):
            del attributes[name]


@NeverSaved.register
@dataclass
class TrainerContext:
    """What our callbacks share for as long as one Trainer lives.

    Attributes:
        trainable_ids: The ids of the parameters that needed a gradient when the fit began.
        usage_counter: The `UsageCounter` of the running fit, if a schedule needs one.
        finished_runs: Each schedule's last run, which takes a call of `step()` between two fits.
        report_folders: The folder that the range tests of this Trainer have claimed, for each place of reports.
    """

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    trainable_ids: set[int] = field(default_factory=set)
    usage_counter: Any = None
    finished_runs: dict[str, CallbackRun] = field(default_factory=dict)
    report_folders: dict[str, str] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (self.id,)  # a copy of the Trainer keeps only the id, and so counts as the same Trainer


def get_context(trainer: Trainer) -> TrainerContext:
    found = vars(trainer).get("_lrsched_context")
    if not isinstance(found, TrainerContext):
        found = vars(trainer)["_lrsched_context"] = TrainerContext(found) if found else TrainerContext()
    return found


def _our_callbacks(trainer: Trainer) -> list[BaseCallback[Any]]:
    return find_callbacks(trainer, BaseCallback)  # type: ignore[type-abstract]


def lr_schedules(trainer: Trainer, index: int | None = None) -> list[LRScheduleInfo]:
    """Describe each `LRScheduleCallback` of the Trainer, or those that schedule the optimizer with this index."""
    found = filter(None, (callback._lr_schedule_info() for callback in _our_callbacks(trainer)))
    return [each for each in found if index is None or index in each.selector.find(get_optimizers(trainer))]


def unscheduled_groups(trainer: Trainer, index: int) -> list[int]:
    """Return the groups of one optimizer that no `LRScheduleCallback` schedules."""
    optimizers = get_optimizers(trainer)
    scheduled = [each.selector.find(optimizers).get(index, ()) for each in lr_schedules(trainer)]
    return sorted(set(range(len(optimizers[index].param_groups))).difference(*scheduled))


def scheduled_stop(trainer: Trainer) -> Duration | None:
    """Return the `total` at which a schedule stops the run. The other callbacks take it as the run's length."""
    return next(filter(None, (each.stop_at for each in lr_schedules(trainer))), None)


def shared_token_counter(trainer: Trainer) -> Callable[[Any], int] | None:
    """Return the first `count_tokens` that one of our callbacks was given. It serves the others too."""
    return next(filter(None, (callback._count_tokens for callback in _our_callbacks(trainer))), None)


def applied_lrs(trainer: Trainer) -> list[float]:
    return [lr for callback in _our_callbacks(trainer) for lr in callback._applied_lrs()]


def notify_lr_change(trainer: Trainer) -> None:
    for callback in _our_callbacks(trainer):
        if callback._run:
            callback._run.on_lr_change()


def notify_best_weights_restored(trainer: Trainer) -> None:
    notify_lr_change(trainer)
    for callback in _our_callbacks(trainer):
        callback._on_best_weights_restored()
