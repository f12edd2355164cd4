"""Notice when the network makes its own data or targets, as in reinforcement learning, BYOL or a GAN.

The loss of such a job does not measure its progress, so no loss curve can show which rate is good.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_lrsched._patches import Patches
from lightning_lrsched._torch_internals import local_shard

_FIRST_STEPS = 10  # enough for each of several optimizers to have had its turn
_MIN_COSINE_OF_COPIES = 0.9

FULL_RUNS_ADVICE = "Only full runs at a few rates, compared by the task's own score, can settle it."


class FeedbackDetector:
    """Watches the calls of the module's layers during the test. A compiled module is not watched.

    Attributes:
        loader_runs_the_network: Whether a trainable layer was called while a batch was fetched.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._phase: Literal["fetch", "step"] | None = None
        self.loader_runs_the_network = False
        self._target_network: str | None = None
        self._called: set[nn.Module] = set()
        self._first_layer: nn.Module | None = None
        self._input_sums: list[list[torch.Tensor | None]] = []  # the first layer's calls in each batch of this run
        self._trial_checksums: list[list[str]] = []
        self._trained: set[nn.Module] = set()
        self._optimizers_by_loss: list[set[int]] = []
        self._steps = 0

    def watch(self, patches: Patches) -> None:
        """Watch a run from the snapshot, until `patches` are undone."""
        self._input_sums = []
        if _is_compiled(self._module):  # a hook would make it compile a second time
            return
        for layer in self._module.modules():
            if list(layer.parameters(recurse=False)) and not isinstance(layer, torch.jit.ScriptModule):
                patches.callback(layer.register_forward_pre_hook(lambda *call: self._on_call(*call)).remove)

    @contextmanager
    def phase(self, phase: Literal["fetch", "step"]) -> Iterator[None]:
        """Mark the code that fetches a batch, or that trains on it."""
        if phase == "step":
            self._input_sums.append([])
        self._phase = phase
        try:
            yield
        finally:
            self._phase = None

    def _on_call(self, layer: nn.Module, arguments: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling() or self._phase is None:
            return
        if self._phase == "fetch":
            self.loader_runs_the_network |= _is_trainable(layer)
            return
        self._called.add(layer)
        if self._first_layer is None and _is_trainable(layer):
            self._first_layer = layer
        if layer is self._first_layer and arguments and _is_plain_tensor(arguments[0]):
            calls = self._input_sums[-1]
            # Later calls are only counted, since a decoder may be fed its own predictions.
            is_data = not calls and not arguments[0].requires_grad
            calls.append(arguments[0].sum(dtype=torch.float32) if is_data else None)

    def before_backward(self) -> None:
        """Note that a new loss is about to give its gradients."""
        if self._steps < _FIRST_STEPS:
            self._optimizers_by_loss.append(set())

    def before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Note which layers have gradients, and look for a target network while the weights have hardly moved."""
        self._steps += 1
        if self._steps > _FIRST_STEPS:
            return
        if self._optimizers_by_loss:
            self._optimizers_by_loss[-1].add(id(optimizer))
        for layer in self._called:
            if any(weight.grad is not None for weight in layer.parameters(recurse=False)):
                self._trained.add(layer)
        if self._steps == _FIRST_STEPS:
            self._target_network = self._find_target_network()

    def _find_target_network(self) -> str | None:
        """Return the name of a submodule that is called but not trained, and is a copy of a trained submodule."""
        trained: dict[tuple[torch.Size, ...], nn.Module] = {}
        frozen = []
        for name, part in self._module.named_modules():
            if list(part.children()) and not self._called.isdisjoint(part.modules()):
                shapes = tuple(weight.shape for weight in part.parameters() if not is_lazy(weight))
                if self._trained.isdisjoint(part.modules()):
                    frozen.append((name, part, shapes))
                else:
                    trained.setdefault(shapes, part)
        alike = [(name, part, trained[shapes]) for name, part, shapes in frozen if shapes in trained]
        return next((name for name, *pair in alike if "target" in name.lower() or _are_copies(*pair)), None)

    def _has_opposed_losses(self) -> bool:
        """Return whether two optimizers step on different losses, as those of a GAN do."""
        stepped = list(filter(None, self._optimizers_by_loss))
        return any(one.isdisjoint(other) for one in stepped for other in stepped)

    def end_trial(self) -> None:
        """Keep a checksum of the inputs of each batch of the trial that has just ended."""
        firsts = [calls[0] if calls else None for calls in self._input_sums]
        sums = [None if first is None else first.item() for first in firsts]
        self._trial_checksums.append(
            [f"{total} {len(calls)}" for total, calls in zip(sums, self._input_sums, strict=True)]
        )

    def _inputs_depend_on_the_weights(self) -> bool:
        """Return whether two trials began with the same inputs and later had different ones, from the same loader."""
        first, *others = self._trial_checksums or [[]]
        # A trial's last batch may have ended in an error.
        pairs = [list(zip(first[:-1], other[:-1], strict=False)) for other in others if other[:1] == first[:1]]
        return any(one != other for batches in pairs for one, other in batches)

    def explain(self) -> str | None:
        """Return a warning if this rank has seen that the network makes its own data or targets."""
        if self._target_network:
            return (
                f"The training step calls `{self._target_network}`, a frozen copy of the network, as DQN and BYOL do to"
                f" get their targets. A lower loss against such a copy does not mean a better rate. {FULL_RUNS_ADVICE}"
            )
        if self._has_opposed_losses():
            return (
                "The optimizers step on different losses, as those of a GAN do, so a lower loss for one of them does"
                f" not mean a better rate. {FULL_RUNS_ADVICE}"
            )
        if self._inputs_depend_on_the_weights():
            return (
                "The network's inputs depend on its weights, as in reinforcement learning, so a lower loss does not"
                f" mean a better rate. {FULL_RUNS_ADVICE}"
            )
        return None


def _is_trainable(layer: nn.Module) -> bool:
    return any(weight.requires_grad for weight in layer.parameters(recurse=False))


def _are_copies(one: nn.Module, other: nn.Module) -> bool:
    """Compare the two modules' largest weights. A target network lags, so only their directions have to agree."""
    first, second = (local_shard(max(part.parameters(), key=torch.numel).detach()).flatten() for part in (one, other))
    return float(torch.cosine_similarity(first.float(), second.float().to(first.device), dim=0)) > _MIN_COSINE_OF_COPIES


def _is_compiled(module: torch.nn.Module) -> bool:
    """Return whether `torch.compile` has wrapped the module, one of its parts, or its `training_step`."""
    functions = [getattr(module, "training_step", None), *(part.forward for part in module.modules())]
    is_in_place = any(part._compiled_call_impl is not None for part in module.modules())
    return is_in_place or any(hasattr(function, "_torchdynamo_orig_callable") for function in functions)


def _is_plain_tensor(value: Any) -> bool:
    """Return whether the value is a dense, real tensor, and no stand-in of `vmap` or of a sharded model."""
    is_dense = type(value) is torch.Tensor and value.layout == torch.strided and not value.is_nested
    return is_dense and not value.is_complex() and not torch._C._functorch.is_functorch_wrapped_tensor(value)
