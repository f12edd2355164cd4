"""Which of the Trainer's other callbacks take part in a test."""

from collections.abc import Sequence
from typing import Any

from lightning_lrsched._arguments import imported, is_path, listed
from lightning_lrsched._lightning.flavour import Callback, CallbackOfBoth, Checkpoint, Trainer
from lightning_lrsched._lightning.trainer import callbacks_of, has_a_users_hook

_GRADIENT_HOOKS = ("on_before_backward", "on_after_backward", "on_before_optimizer_step", "on_before_zero_grad")
_BATCH_HOOKS = ("on_train_batch_start", "on_train_batch_end", "on_validation_batch_start", "on_validation_batch_end")
KEPT_HOOKS = (*_BATCH_HOOKS, *_GRADIENT_HOOKS)


def read_entries(name: str, value: Any) -> tuple[Any, ...]:
    """Classes, their bare names, and instances."""
    items = [imported(name, item) if is_path(item) else item for item in listed(() if value is None else value)]
    for item in items:
        if not (isinstance(item, (str, Callback)) or (isinstance(item, type) and issubclass(item, Callback))):
            raise ValueError(f"`{name}` takes callbacks, their classes or their import paths, got {item!r}.")
    return tuple(item.strip() if isinstance(item, str) else item for item in items)


def _is_of_its_class(callback: Callback, item: Any) -> bool:
    if isinstance(item, str):
        return any(kind.__name__ == item for kind in type(callback).__mro__)
    return isinstance(callback, item if isinstance(item, type) else type(item))


def taking_part(trainer: Trainer, wanted: Sequence[Any]) -> list[Callback]:
    """The Trainer's callbacks that `with_callbacks` names."""
    found = [callback for item in wanted for callback in _matches(trainer, item)]
    for callback in found:
        if isinstance(callback, (Checkpoint, CallbackOfBoth)):
            raise ValueError(
                f"`with_callbacks` names {type(callback).__name__}, which must not hear the test: it would"
                f" {'save its weights' if isinstance(callback, Checkpoint) else 'set its rates'}. Leave it out."
            )
    return found


def _matches(trainer: Trainer, item: Any) -> list[Callback]:
    name = item if isinstance(item, str) else getattr(item, "__name__", type(item).__name__)
    alike = [callback for callback in callbacks_of(trainer, Callback) if _is_of_its_class(callback, item)]
    if not alike:
        present = [type(callback).__name__ for callback in callbacks_of(trainer, Callback)]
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


def not_among(callbacks: Sequence[Callback], wanted: Sequence[Any]) -> list[Callback]:
    """The instances that a Trainer needs beside `callbacks`, to have all that `with_callbacks` names."""
    missing = [item for item in wanted if not any(_is_of_its_class(callback, item) for callback in callbacks)]
    try:
        return [item() if isinstance(item, type) else item for item in missing if not isinstance(item, str)]
    except TypeError as error:
        raise ValueError(f"Cannot build a class of `with_callbacks`: {error}. Pass an instance of it.") from error


def left_out(trainer: Trainer, wanted: Sequence[Any]) -> list[str]:
    """The names of the user's callbacks that work on gradients or the optimizer, and stay silent."""
    kept = set(map(id, taking_part(trainer, wanted)))
    silent = [callback for callback in callbacks_of(trainer, Callback) if id(callback) not in kept]
    return list(
        dict.fromkeys(type(callback).__name__ for callback in silent if has_a_users_hook(callback, _GRADIENT_HOOKS))
    )
