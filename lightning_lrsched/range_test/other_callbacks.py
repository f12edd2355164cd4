"""Decide which other callbacks take part in a test, and notice when a silent one changes the task.

Calling a silent callback inside the test could write files or logs. So its real calls are observed, up to the first
optimizer step, which is early enough to take an applied rate back.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch.optim import Optimizer
from typing_extensions import override

from lightning_lrsched._arguments import as_tuple, import_object, is_import_path
from lightning_lrsched._lightning.distributed import on_any_rank
from lightning_lrsched._lightning.imports import Callback, Checkpoint, LightningModule, PortableCallback, Trainer
from lightning_lrsched._lightning.trainer import find_callbacks, has_user_hook
from lightning_lrsched._sandbox.sandbox import GRADIENT_HOOKS
from lightning_lrsched._snapshot.walk import NeverSaved
from lightning_lrsched._torch_internals import local_shard

_OBSERVED_HOOKS = ("on_train_batch_start", "on_before_backward", "on_after_backward", "on_before_optimizer_step")


def as_callback_entries(name: str, value: Any) -> tuple[Any, ...]:
    """Convert `with_callbacks` to a tuple of classes, names of classes, and instances."""
    items = [
        import_object(name, item) if is_import_path(item) else item for item in as_tuple(() if value is None else value)
    ]
    for item in items:
        if not (isinstance(item, (str, Callback)) or (isinstance(item, type) and issubclass(item, Callback))):
            raise ValueError(f"`{name}` takes callbacks, their classes or their import paths, got {item!r}.")
    return tuple(item.strip() if isinstance(item, str) else item for item in items)


def _matches_class(callback: Callback, item: Any) -> bool:
    if isinstance(item, str):
        return any(kind.__name__ == item for kind in type(callback).__mro__)
    return isinstance(callback, item if isinstance(item, type) else type(item))


def find_kept_callbacks(trainer: Trainer, entries: Sequence[Any]) -> list[Callback]:
    """Return the Trainer's callbacks that `with_callbacks` names."""
    found = [callback for item in entries for callback in _callbacks_for_entry(trainer, item)]
    for callback in found:
        if isinstance(callback, (Checkpoint, PortableCallback)):
            raise ValueError(
                f"`with_callbacks` names {type(callback).__name__}, which must stay silent in the test: it would"
                f" {'save its weights' if isinstance(callback, Checkpoint) else 'set its rates'}. Leave it out."
            )
    return found


def _callbacks_for_entry(trainer: Trainer, item: Any) -> list[Callback]:
    name = item if isinstance(item, str) else getattr(item, "__name__", type(item).__name__)
    alike = [callback for callback in find_callbacks(trainer, Callback) if _matches_class(callback, item)]
    if not alike:
        present = [type(callback).__name__ for callback in find_callbacks(trainer, Callback)]
        raise ValueError(f"`with_callbacks` names {name}, but the Trainer has only {present}. Add it there too.")
    if any(callback is item for callback in alike):
        return [item]
    # A configuration file builds the same entry twice, and a library may have copied one of the two.
    if len(alike) > 1 and isinstance(item, Callback):
        raise ValueError(
            f"The {name} in `with_callbacks` is none of the Trainer's {len(alike)}. Pass the same object, or the class"
            " for all of them."
        )
    return alike


def missing_callbacks(callbacks: Sequence[Callback], entries: Sequence[Any]) -> list[Callback]:
    """Return the instances that a Trainer needs beside `callbacks`, to have all that `with_callbacks` names."""
    missing = [item for item in entries if not any(_matches_class(callback, item) for callback in callbacks)]
    try:
        return [item() if isinstance(item, type) else item for item in missing if not isinstance(item, str)]
    except TypeError as error:
        raise ValueError(f"Cannot build a class of `with_callbacks`: {error}. Pass an instance of it.") from error


def _silent_callbacks(trainer: Trainer, entries: Sequence[Any], hooks: Sequence[str]) -> list[Callback]:
    """Return the user's callbacks that have one of these hooks and that `with_callbacks` does not name."""
    kept = set(map(id, find_kept_callbacks(trainer, entries)))
    return [each for each in find_callbacks(trainer, Callback) if id(each) not in kept and has_user_hook(each, hooks)]


def silent_gradient_callbacks(trainer: Trainer, entries: Sequence[Any]) -> list[str]:
    """Return the names of the user's callbacks that work on gradients or the optimizer, and stay silent."""
    return list(dict.fromkeys(type(each).__name__ for each in _silent_callbacks(trainer, entries, GRADIENT_HOOKS)))


class _Marker(PortableCallback):
    """Stands next to an observed callback, and reports the tensors that the callback can change in each hook."""

    def __init__(self, report: Callable[[str, Callable[[], list[torch.Tensor]]], None]) -> None:
        self._report = report

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._report("on_train_batch_start", lambda: _cloned_tensors(batch))

    @override
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor) -> None:
        self._report("on_before_backward", lambda: _cloned_tensors(loss))

    @override
    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._report("on_after_backward", lambda: _gradient_norms(pl_module))

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self._report("on_before_optimizer_step", lambda: _gradient_norms(pl_module))


@NeverSaved.register
class CallbackObserver:
    """Observes the user's silenced callbacks during the next update. Every rank has to create an observer.

    Args:
        entries: The entries of `with_callbacks`.

    Attributes:
        before_step: Is called once, after all callbacks have run their next `on_train_batch_start`.
        on_change: Is called on every rank if a change is seen later, with the names from `changing_callbacks`.
        is_active: Whether the observer's markers are still among the Trainer's callbacks.
    """

    def __init__(self, trainer: Trainer, entries: Sequence[Any]) -> None:
        self._trainer = trainer
        self.on_change: Callable[[list[str]], None] | None = None
        self.before_step: Callable[[], None] | None = None
        self._before: list[torch.Tensor] = []
        self._changing_callbacks: list[str] = []
        self._batches = 0
        observed = set(map(id, _silent_callbacks(trainer, entries, _OBSERVED_HOOKS)))
        self.is_active = on_any_rank(trainer, bool(observed))
        if self.is_active:
            originals = find_callbacks(trainer, Callback)
            callbacks: list[Callback] = []
            for callback in originals:
                callbacks += self._between_markers(callback) if id(callback) in observed else [callback]
            vars(trainer)["callbacks"] = [*callbacks, _Marker(self._after_all_callbacks)]
            self._marker_ids = {id(each) for each in vars(trainer)["callbacks"]} - set(map(id, originals))

    def _between_markers(self, callback: Callback) -> list[Callback]:
        def before(hook: str, read: Callable[[], list[torch.Tensor]]) -> None:
            self._before = read() if has_user_hook(callback, [hook]) else []

        def after(hook: str, read: Callable[[], list[torch.Tensor]]) -> None:
            if has_user_hook(callback, [hook]) and not _are_equal(self._before, read()):
                self._changing_callbacks.append(type(callback).__name__)
            self._before = []

        return [_Marker(before), callback, _Marker(after)]

    def changing_callbacks(self) -> list[str] | None:
        """Return the names of this rank's callbacks that have changed a tensor so far, or None if no rank has any."""
        if self.is_active and on_any_rank(self._trainer, bool(self._changing_callbacks)):
            return list(dict.fromkeys(self._changing_callbacks))
        return None

    def _after_all_callbacks(self, hook: str, _read: Any) -> None:
        """Report a change, and stop observing at the first change or the first optimizer step."""
        if not self.is_active or hook not in ("on_train_batch_start", "on_before_optimizer_step"):
            return
        if (call := self.before_step) is not None:
            self.before_step = None
            call()
        self._batches += hook == "on_train_batch_start"
        names = self.changing_callbacks()
        # A module that steps its raw optimizer never calls the optimizer's hook.
        has_missed_the_step = self._batches > self._trainer.accumulate_grad_batches
        if names is not None or hook == "on_before_optimizer_step" or has_missed_the_step:
            self.close()
        if names is not None and self.on_change is not None:
            self.on_change(names)

    def close(self) -> None:
        """Stop observing, and take the markers out of the Trainer's callbacks."""
        if self.is_active:
            self.is_active = False
            callbacks = vars(self._trainer)["callbacks"]
            vars(self._trainer)["callbacks"] = [each for each in callbacks if id(each) not in self._marker_ids]


def _cloned_tensors(data: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    apply_to_collection(
        data, torch.Tensor, lambda tensor: found.append(local_shard(tensor).detach()), allow_frozen=True
    )
    return [tensor.clone() for tensor in found if tensor.layout == torch.strided and not tensor.is_nested]


def _gradient_norms(module: LightningModule) -> list[torch.Tensor]:
    gradients = [local_shard(weight.grad).detach() for weight in module.parameters() if weight.grad is not None]
    return [gradient.norm() for gradient in gradients]


def _are_equal(before: list[torch.Tensor], after: list[torch.Tensor]) -> bool:
    """Compare the tensors. A value that was NaN before counts as unchanged."""
    return len(before) == len(after) and all(
        old.shape == new.shape and bool(((old == new.to(old.device)) | (old != old)).all())
        for old, new in zip(before, after, strict=True)
    )
