"""Notice when a callback that the range test silences changes the batches or the gradients of the real run.

Calling such a callback inside the test could write files or logs. So its real calls are observed, up to the first
optimizer step, which is early enough to take an applied rate back.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch.optim import Optimizer
from typing_extensions import override

from lightning_lrsched._lightning.flavour import Callback, CallbackOfBoth, LightningModule, Trainer
from lightning_lrsched._lightning.ranks import gather
from lightning_lrsched._lightning.trainer import callbacks_of, has_a_users_hook
from lightning_lrsched._restore.kinds import Machinery
from lightning_lrsched._restore.torch_private import local_shard
from lightning_lrsched.range_test.kept_callbacks import taking_part

_HOOKS = ("on_train_batch_start", "on_before_backward", "on_after_backward", "on_before_optimizer_step")


class _Marker(CallbackOfBoth):
    """Reports the tensors that the callback before or after it can change in each hook."""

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


@Machinery.register
class SilencedCallbacks:
    """Observes the user's silenced callbacks during the next update. Every rank has to make one.

    Args:
        kept: The entries of `with_callbacks`.

    Attributes:
        before_the_step: Called once, after all callbacks have run their next `on_train_batch_start`.
        on_change: Called on every rank if a change is seen later, with the names from `changers`.
        is_active: Whether it is still observing.
    """

    def __init__(self, trainer: Trainer, kept: Sequence[Any]) -> None:
        self._trainer = trainer
        self._marker_ids: set[int] = set()
        self.on_change: Callable[[list[str]], None] | None = None
        self.before_the_step: Callable[[], None] | None = None
        self._before: list[torch.Tensor] = []
        self._changers: list[str] = []
        self._batches = 0
        heard = set(map(id, taking_part(trainer, kept)))
        callbacks = callbacks_of(trainer, Callback)
        suspects = {id(each) for each in callbacks if id(each) not in heard and has_a_users_hook(each, _HOOKS)}
        self.is_active = self._on_any_rank(bool(suspects))
        if self.is_active:
            marked = [
                each for one in callbacks for each in (self._between_markers(one) if id(one) in suspects else [one])
            ]
            vars(trainer)["callbacks"] = [*marked, _Marker(self._decide)]
            self._marker_ids = set(map(id, vars(trainer)["callbacks"])) - set(map(id, callbacks))

    def _between_markers(self, callback: Callback) -> list[Callback]:
        def before(hook: str, read: Callable[[], list[torch.Tensor]]) -> None:
            self._before = read() if has_a_users_hook(callback, [hook]) else []

        def after(hook: str, read: Callable[[], list[torch.Tensor]]) -> None:
            if has_a_users_hook(callback, [hook]) and not _are_equal(self._before, read()):
                self._changers.append(type(callback).__name__)
            self._before = []

        return [_Marker(before), callback, _Marker(after)]

    def _on_any_rank(self, value: bool) -> bool:
        return any(gather(self._trainer, [value])[0]) if self._trainer.world_size > 1 else value

    def changers(self) -> list[str] | None:
        """Return the names of this rank's callbacks that have changed something so far, or None if no rank has one."""
        return (
            list(dict.fromkeys(self._changers)) if self.is_active and self._on_any_rank(bool(self._changers)) else None
        )

    def _decide(self, hook: str, _read: Any) -> None:
        """Run after all other callbacks, before the training step and before the optimizer's step."""
        if not self.is_active or hook not in ("on_train_batch_start", "on_before_optimizer_step"):
            return
        if (call := self.before_the_step) is not None:
            self.before_the_step = None
            call()
        self._batches += hook == "on_train_batch_start"
        names = self.changers()
        # A module that steps its raw optimizer never calls the optimizer's hook.
        if (
            names is not None
            or hook == "on_before_optimizer_step"
            or self._batches > self._trainer.accumulate_grad_batches
        ):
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
    """A value that was NaN before counts as unchanged."""
    return len(before) == len(after) and all(
        old.shape == new.shape and bool(((old == new.to(old.device)) | (old != old)).all())
        for old, new in zip(before, after, strict=True)
    )
