"""Wrap a plain `nn.Module` and a loss function as a LightningModule, for `find_lr`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer
from torch.utils.data import default_collate
from typing_extensions import override

from lightning_lrsched._lightning.imports import PACKAGES, LightningModule, from_package

if TYPE_CHECKING:
    _Module = LightningModule
else:
    _Module = nn.Module  # each subclass adds one package's LightningModule

_TARGET_KEYS = ("labels", "label", "targets", "target", "y")


def default_loss(output: Tensor, target: Tensor) -> Tensor:
    """Return the mean squared error for float targets, and the cross-entropy for class indices."""
    is_one_value = output.numel() == target.numel()
    if target.is_floating_point() and is_one_value:
        return functional.mse_loss(output, target.reshape(output.shape).to(output.dtype))
    if not target.is_floating_point() and not is_one_value:
        if output.shape[:-1].numel() == target.numel() and (output.shape[:1] + output.shape[2:]) != target.shape:
            output, target = output.flatten(0, -2), target.flatten()  # the classes come last, as for a sequence
        return functional.cross_entropy(output, target.long())
    raise ValueError(
        f"No default loss fits an output of shape {tuple(output.shape)} and a {target.dtype} target of shape"
        f" {tuple(target.shape)}. Pass `loss_fn=`."
    )


def _is_text(value: Any) -> bool:
    """Return whether the value is a text, or a batch of texts."""
    return any(isinstance(item, str) for item in (value[:1] if isinstance(value, (list, tuple)) else [value]))


class PlainModule(_Module):
    """Feeds tuples as (*inputs, target), and dicts by the names that `forward` accepts."""

    def __init__(self, model: nn.Module, loss_fn: Callable[[Any, Any], Tensor] | None) -> None:
        super().__init__()
        self.model, self._loss_fn = model, loss_fn
        # Look behind torch.compile's and PEFT's wrappers, whose `forward` takes anything.
        inner: Any = next(iter(model.children())) if type(model).__name__ == "OptimizedModule" else model
        inner = inner.get_base_model() if hasattr(inner, "get_base_model") else inner
        parameters = inspect.signature(inner.forward).parameters.values()
        self._forward_arguments = [p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self._has_doubles = any(each.dtype == torch.float64 for each in (*model.parameters(), *model.buffers()))

    def _split_row(self, row: Mapping[str, Any]) -> tuple[dict[str, Any], str | None]:
        """Return the model's inputs, and the key of the target."""
        target = next((key for key in _TARGET_KEYS if key in row), None)
        inputs = {key: value for key, value in row.items() if key in self._forward_arguments and key != target}
        others = [key for key, value in row.items() if key != target and not _is_text(value)]
        if not inputs and (self._forward_arguments or not others) and len(others) != 1:
            raise ValueError(
                f"None of the batch's keys {list(row)} is an argument of `forward` ({self._forward_arguments})."
                " Rename them, or wrap the model in a LightningModule that passes the batch as it expects."
            )
        return inputs or {key: row[key] for key in others}, target

    def _value_to_float32(self, value: Any) -> Any:
        """Convert Python's and numpy's floats. They would become float64, which MPS and a float32 model refuse."""
        is_double = isinstance(value, float) or (isinstance(value, np.ndarray) and value.dtype == np.float64)
        return np.asarray(value, np.float64 if self._has_doubles else np.float32) if is_double else value

    def batch_to_float32(self, batch: Any, dataloader_idx: int) -> Any:
        """Convert the float64 tensors of a batch to float32, unless the model computes in float64."""
        if self._has_doubles or self.trainer.precision == "64-true":
            return batch
        return apply_to_collection(
            batch, Tensor, lambda each: each.float() if each.dtype == torch.float64 else each, allow_frozen=True
        )

    def collate(self, rows: Sequence[Any]) -> Any:
        """Stack rows, without the spare columns, which may be text or ragged."""
        if not isinstance(rows[0], Mapping):
            return default_collate(apply_to_collection(list(rows), (float, np.ndarray), self._value_to_float32))
        inputs, target = self._split_row(rows[0])
        try:
            keys = [*inputs, *([target] if target else [])]
            return {
                key: torch.stack([torch.as_tensor(self._value_to_float32(row[key])) for row in rows]) for key in keys
            }
        except RuntimeError as error:
            raise ValueError(
                f"Cannot stack the rows: {error}. Pad them, or pass a loader that collates them."
            ) from error

    @override
    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        if isinstance(batch, Mapping):
            output, target = self._call_by_name(batch)
        elif isinstance(batch, (tuple, list)) and len(batch) == 2 and isinstance(batch[0], Mapping):
            output, target = self._call_by_name({**batch[0], "labels": batch[1]})
        elif isinstance(batch, (tuple, list)) and len(batch) > 1:
            labels = {"labels": batch[-1]} if "labels" in self._forward_arguments[len(batch) - 1 :] else {}
            output, target = self.model(*batch[:-1], **labels), batch[-1]
        else:
            output, target = self.model(batch[0] if isinstance(batch, (tuple, list)) else batch), None
        own_loss = output.get("loss") if isinstance(output, Mapping) else None
        if self._loss_fn is None and own_loss is not None:
            loss: Tensor = own_loss
            return loss
        output = output["logits"] if isinstance(output, Mapping) and "logits" in output else output
        if self._loss_fn is not None:
            return self._loss_fn(output, target)
        if isinstance(output, Tensor) and output.ndim == 0:  # `forward` returns its own loss
            return output
        if not isinstance(output, Tensor):
            raise ValueError(f"No default loss fits an output that is a {type(output).__name__}. Pass `loss_fn=`.")
        if target is None:
            raise ValueError(
                f"The batch has no target: give (inputs, target), or a dict with one of {_TARGET_KEYS}."
                " For a loss that needs none, pass `loss_fn=`."
            )
        return default_loss(output, target)

    def _call_by_name(self, batch: Mapping[str, Any]) -> tuple[Any, Any]:
        inputs, key = self._split_row(batch)
        target = None if key is None else batch[key]
        if self._forward_arguments and not inputs.keys() & set(self._forward_arguments):
            return self.model(*inputs.values()), target
        if key is not None and (name := next((n for n in (key, "labels") if n in self._forward_arguments), None)):
            inputs[name] = target
        return self.model(**inputs), target

    @override
    def configure_optimizers(self) -> Optimizer:
        return torch.optim.AdamW([parameter for parameter in self.parameters() if parameter.requires_grad])


class _LightningPlainModule(PlainModule, from_package(PACKAGES[0], "LightningModule")):  # type: ignore[misc]
    pass


class _PytorchLightningPlainModule(PlainModule, from_package(PACKAGES[-1], "LightningModule")):  # type: ignore[misc]
    pass


def as_lightning_module(model: nn.Module, loss_fn: Callable[[Any, Any], Tensor] | None, package: str) -> PlainModule:
    return (_LightningPlainModule if package == PACKAGES[0] else _PytorchLightningPlainModule)(model, loss_fn)
