"""Keep batches with a NaN loss out of the epoch's logged values, on which `EarlyStopping` and checkpoints act."""

from typing import Any

import torch
from torch import Tensor

from lightning_lrsched._lightning.imports import Trainer

_State = dict[str, Tensor]


class EpochMeans:
    """Follows the sums behind each value that training logs with `on_epoch=True`, without waiting for the device."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._last_batch: dict[str, _State] = {}
        self._last_epoch: dict[str, _State] = {}

    def _metrics(self) -> dict[str, Any]:
        results = self._trainer.fit_loop.epoch_loop._results
        return {key: each for key, each in results.items() if each.meta.on_epoch and not each.has_reset}

    def drop_nan_batches(self) -> None:
        """Undo what was added to a metric since the last call, if that has made the metric's sums NaN or infinite."""
        for key, logged in self._metrics().items():
            metric = logged if logged.is_tensor else logged.value
            now = _state_of(metric)
            if not any(each.is_floating_point() for each in now.values()):
                continue
            earlier = self._last_batch.get(key) or _empty_state(metric, now)
            if _are_compatible(now, earlier):
                became_nonfinite = [(~each.isfinite() & (each != earlier[name])).any() for name, each in now.items()]
                _overwrite_if(now, earlier, torch.stack(became_nonfinite).any())
            self._last_batch[key] = {name: each.clone() for name, each in now.items()}

    def end_epoch(self) -> None:
        """Give a mean without any finite batch the value of the last epoch, in place of 0 / 0."""
        self.drop_nan_batches()
        self._last_batch = {}
        for key, logged in self._metrics().items():
            if "cumulated_batch_size" in (state := _state_of(logged)):
                if _are_compatible(state, self._last_epoch.get(key, {})):
                    _overwrite_if(state, self._last_epoch[key], state["cumulated_batch_size"] == 0)
                self._last_epoch[key] = {name: each.clone() for name, each in state.items()}


def _state_of(metric: Any) -> _State:
    values = {name: getattr(metric, name) for name in getattr(metric, "_defaults", ())}
    return {name: value.data for name, value in values.items() if isinstance(value, Tensor)}


def _empty_state(metric: Any, now: _State) -> _State:
    defaults = {name: each for name, each in metric._defaults.items() if name in now and isinstance(each, Tensor)}
    return {name: each.to(now[name].device, non_blocking=True) for name, each in defaults.items()}


def _are_compatible(now: _State, earlier: _State) -> bool:
    """Return whether both states have the same shapes, and are on one device."""
    devices = {each.device for each in (*now.values(), *earlier.values())}
    have_same_shapes = all(name in earlier and earlier[name].shape == each.shape for name, each in now.items())
    return len(devices) == 1 and have_same_shapes


def _overwrite_if(state: _State, other: _State, condition: Tensor) -> None:
    """Copy `other` into `state` if the condition holds, in place, since a `MetricCollection` shares its tensors."""
    for name, each in state.items():
        each.copy_(other[name].to(each.dtype).where(condition, each))
