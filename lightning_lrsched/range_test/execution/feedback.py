"""Notice when the data or the targets come from the network itself, as in reinforcement learning or BYOL.

The loss of such a job does not measure its progress, so no loss curve can show which rate is good.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from lightning_lrsched._restore.patches import Patches
from lightning_lrsched._restore.torch_private import is_compiled, is_plain_tensor

_FIRST_STEPS = 10  # enough for each of several optimizers to have had its turn


class FeedbackDetector:
    """Watches the calls of the module's layers during the test. A compiled module is not watched.

    Attributes:
        loader_runs_the_network: Whether a trainable layer was called while a batch was fetched.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._phase: Literal["fetch", "step"] | None = None
        self.loader_runs_the_network = False
        self._called: set[nn.Module] = set()
        self._first_layer: nn.Module | None = None
        self._input_sums: list[list[torch.Tensor]] = []  # of the first layer's calls, for each batch of this run
        self._trials: list[list[str]] = []
        self._trained: set[nn.Module] = set()
        self._steps = 0

    def watch(self, patches: Patches) -> None:
        """Watch a run from the checkpoint, until `patches` are undone."""
        self._input_sums = []
        if is_compiled(self._module):  # a hook would make it compile a second time
            return
        for layer in self._module.modules():
            if list(layer.parameters(recurse=False)) and not isinstance(layer, torch.jit.ScriptModule):
                patches.callback(layer.register_forward_pre_hook(lambda *call: self._on_call(*call)).remove)

    def fetching(self) -> AbstractContextManager[None]:
        """Return the context in which a batch is fetched."""
        return self._in_phase("fetch")

    def training(self) -> AbstractContextManager[None]:
        """Return the context in which a batch is trained on."""
        self._input_sums.append([])
        return self._in_phase("step")

    @contextmanager
    def _in_phase(self, phase: Literal["fetch", "step"]) -> Iterator[None]:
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
        # An input with a gradient is an activation, and not data.
        if (
            layer is self._first_layer
            and arguments
            and is_plain_tensor(arguments[0])
            and not arguments[0].requires_grad
        ):
            self._input_sums[-1].append(arguments[0].sum(dtype=torch.float32))

    def before_optimizer_step(self) -> None:
        """Note which layers have gradients."""
        self._steps += 1
        for layer in self._called if self._steps <= _FIRST_STEPS else ():
            if any(weight.grad is not None for weight in layer.parameters(recurse=False)):
                self._trained.add(layer)

    @property
    def target_network(self) -> str | None:
        """The name of a part that is called but not trained, and has the same shapes as a trained part."""
        trained: set[tuple[torch.Size, ...]] = set()
        untrained: dict[tuple[torch.Size, ...], str] = {}
        for name, part in self._module.named_modules():
            # The layers of a stack have numbers for names. They are alike, and the first ones may be frozen.
            is_in_a_stack = any(piece.isdigit() for piece in name.split("."))
            if list(part.children()) and not is_in_a_stack and not self._called.isdisjoint(part.modules()):
                shapes = tuple(weight.shape for weight in part.parameters() if not is_lazy(weight))
                if self._trained.isdisjoint(part.modules()):
                    untrained.setdefault(shapes, name)
                else:
                    trained.add(shapes)
        return next((name for shapes, name in untrained.items() if shapes in trained), None)

    def end_trial(self) -> None:
        """Keep a checksum of the inputs of each of its batches."""
        self._trials.append([str(torch.stack(sums).tolist()) if sums else "" for sums in self._input_sums])

    @property
    def inputs_depend_on_the_weights(self) -> bool:
        """Whether two trials began with the same inputs and later had others, though all else was the same."""
        first, *others = self._trials or [[]]
        # A trial's last batch may have ended in an error.
        pairs = [list(zip(first[:-1], other[:-1], strict=False)) for other in others if other[:1] == first[:1]]
        return any(one != other for batches in pairs for one, other in batches)


def _is_trainable(layer: nn.Module) -> bool:
    return any(weight.requires_grad for weight in layer.parameters(recurse=False))
