"""Keeping batches with a NaN loss out of the epoch's logged values, on which `EarlyStopping` and checkpoints act."""

from typing import Any

import torch
from torch import Tensor

from lightning_lrsched._lightning.flavour import Trainer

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
        """Undo what was added to a metric since the last call, if that has made its sums NaN or infinite."""
        for key, logged in self._metrics().items():
            metric = logged if logged.is_tensor else logged.value
            now = _state_of(metric)
            earlier = self._last_batch.get(key) or _empty_state(metric, now)
            if _is_alike(now, earlier):
                spoilt = [(~each.isfinite() & (each != earlier[name])).any() for name, each in now.items()]
                now = _choose(metric, torch.stack(spoilt).any(), earlier, now)
            self._last_batch[key] = {name: each.clone() for name, each in now.items()}

    def end_epoch(self) -> None:
        """Give a mean without any finite batch the value of the last epoch, in place of 0 / 0."""
        self.drop_nan_batches()
        for key, logged in self._metrics().items():
            state = self._last_batch[key]
            if key in self._last_epoch and "cumulated_batch_size" in state:
                state = _choose(logged, state["cumulated_batch_size"] == 0, self._last_epoch[key], state)
            self._last_epoch[key] = {name: each.clone() for name, each in state.items()}
        self._last_batch = {}


def _state_of(metric: Any) -> _State:
    values = {name: getattr(metric, name) for name in getattr(metric, "_defaults", ())}
    return {name: value for name, value in values.items() if isinstance(value, Tensor)}


def _empty_state(metric: Any, now: _State) -> _State:
    return {name: metric._defaults[name].to(each.device, non_blocking=True) for name, each in now.items()}


def _is_alike(now: _State, earlier: _State) -> bool:
    """Whether there are floating-point sums, on one device, whose shapes have stayed as they were."""
    devices = {each.device for each in (*now.values(), *earlier.values())}
    has_the_shapes = all(name in earlier and earlier[name].shape == each.shape for name, each in now.items())
    return len(devices) == 1 and has_the_shapes and any(each.is_floating_point() for each in now.values())


def _choose(metric: Any, condition: Tensor, first: _State, second: _State) -> _State:
    chosen = {name: first[name].to(each.dtype).where(condition, each) for name, each in second.items()}
    for name, each in chosen.items():
        setattr(metric, name, each)
    return chosen
