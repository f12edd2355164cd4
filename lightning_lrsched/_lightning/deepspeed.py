"""Adapt to DeepSpeed, whose engine accumulates, scales and steps, and wraps the optimizer that holds the rates."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_lrsched._lightning.strategies import SnapshotContents, StrategyAdapter
from lightning_lrsched._patches import Patches
from lightning_lrsched._snapshot.walk import walk

# These options go on with an update in another process or thread, while the next batch runs.
_BACKGROUND = {"zenflow": "ZenFlow", "reflow": "Reflow", "super_offload": "SuperOffload"}
_OFFLOADS = ("offload_optimizer", "offload_param")
# The wrappers' attributes, which differ between stages and versions.
_SHARDED_GRADIENTS = ("grad_partitions_flat_buffer", "grad_partitions_flat_buffers")
_GRADIENTS = (*_SHARDED_GRADIENTS, "averaged_gradients", "all_grad_tensors", "accumulated_grads_in_cpu")
_SCALE = ("cur_scale", "cur_iter", "cur_hysteresis", "last_overflow_iter")  # the wrapper's own, in DeepSpeed 0.16
_COUNTERS = ("global_steps", "global_samples", "skipped_steps")


class _StepTracker:
    """Counts the engine's steps. Lightning's own count falls behind where an epoch ends inside a window."""

    def __init__(self, engine: Any, global_step: int) -> None:
        self._engine, self._earlier = (
            engine,
            max(global_step - engine.global_steps, 0),
        )  # a further fit has a new engine

    @property
    def completed(self) -> int:
        return int(self._earlier + self._engine.global_steps)


class DeepSpeedAdapter(StrategyAdapter):
    """Serves `DeepSpeedStrategy`, at any stage of ZeRO or without it."""

    is_sharded = carries_windows = steps_optimizer = saves_folder = True

    @property
    def _engine(self) -> Any:
        return self._strategy.model

    @property
    def _wrapper(self) -> Any:
        return self._engine.optimizer

    @property
    @override
    def unrestorable_part(self) -> str | None:
        zero = self._strategy.config.get("zero_optimization")
        sections = [zero, *(zero.get(name) or {} for name in _OFFLOADS)] if isinstance(zero, dict) else []
        if any(section.get("device") == "nvme" for section in sections):
            return "DeepSpeed's NVMe offload"
        used = (name for key, name in _BACKGROUND.items() for each in sections if each.get(key) not in (None, False))
        return next((f"DeepSpeed's {name}" for name in used), None)

    @property
    @override
    def optimizers(self) -> list[Optimizer]:
        return [each if isinstance(each, Optimizer) else each.optimizer for each in self._strategy.optimizers]

    @override
    def stepping_optimizer(self, optimizer: Optimizer) -> Optimizer | None:
        return self.optimizers[0] if self._engine.is_gradient_accumulation_boundary() else None

    @override
    def step_tracker(self) -> Any:
        return _StepTracker(self._engine, self._trainer.global_step)

    @property
    @override
    def update_count(self) -> int | None:
        return None if self._torch_scaler else int(self._engine.global_steps - self._engine.skipped_steps)

    @property
    def _torch_scaler(self) -> Any:
        """The scaler of `torch_autocast` without ZeRO. The engine does not count the updates that it skips."""
        return getattr(self._engine, "torch_autocast_z0_gradscaler", None)

    @property
    @override
    def batches_in_open_window(self) -> int:
        return int(self._engine.micro_steps % self._engine.gradient_accumulation_steps())

    @property
    def _scaler(self) -> Any:
        return getattr(self._wrapper, "loss_scaler", None) or getattr(self._wrapper, "loss_scale_config", None)

    @property
    @override
    def has_scaler(self) -> bool:
        return bool(self._engine.fp16_enabled() or self._torch_scaler)

    @property
    @override
    def scaler_is_at_minimum(self) -> bool:
        scaler = self._scaler
        is_fatal = getattr(scaler, "raise_error_at_min_scale", False)
        return is_fatal and self._wrapper.overflow and scaler.cur_scale <= scaler.min_scale

    @override
    def scaler_state(self) -> dict[str, Any]:
        if self._torch_scaler:
            return dict(self._torch_scaler.state_dict())
        held = vars(self._scaler or self._wrapper)
        return {name: held[name] for name in _SCALE if name in held}

    @override
    def load_scaler_state(self, state: dict[str, Any]) -> None:
        if self._torch_scaler:
            self._torch_scaler.load_state_dict(state)
        else:
            vars(self._scaler or self._wrapper).update(state)
            self._wrapper.overflow = False

    @override
    def shards(self, weights: Iterable[Tensor]) -> list[Tensor]:
        return [getattr(weight, "ds_tensor", weight) for weight in weights]

    @override
    def trained_tensors(self, optimizer: Optimizer) -> list[Tensor]:
        # Stage 3 puts them into the groups only while it steps.
        return list(getattr(self._wrapper, "fp32_partitioned_groups_flat", None) or super().trained_tensors(optimizer))

    def _tensors_in(self, names: Iterable[str]) -> list[Tensor]:
        found = walk([getattr(self._wrapper, name, None) for name in names])
        return [obj for obj, *_ in found if isinstance(obj, Tensor)]

    @override
    def snapshot_contents(self) -> SnapshotContents:
        buckets = [getattr(bucket, "buffer", None) for bucket in getattr(self._wrapper, "ipg_buckets", {}).values()]
        scratch = [bucket for bucket in buckets if isinstance(bucket, Tensor)]
        scratch += [] if self.batches_in_open_window else self._tensors_in(_SHARDED_GRADIENTS)
        return SnapshotContents([self._engine], [self._engine.monitor], scratch)

    @property
    def _persistent(self) -> list[Any]:
        """The small weights that stage 3 keeps gathered between updates, and that a module may read in its hooks."""
        return list(getattr(self._wrapper, "persistent_parameters", ()))

    @override
    def extra_training_state(self) -> list[Any]:
        return [*self._persistent, *filter(None, [getattr(self._wrapper, "backup_optimizer", None)])]

    @override
    def excluded_from_training_state(self) -> list[Any]:
        return [self._wrapper, *(getattr(weight, "_hp_mapping", None) for weight in self._engine.parameters())]

    @override
    def reshard(self, was_interrupted: bool = False) -> None:
        if not self._strategy.zero_stage_3:
            return
        gathered = [(weight, weight.data) for weight in self._persistent if weight.ds_status.name == "AVAILABLE"]
        self._wrapper.empty_partition_cache()
        for weight, values in gathered:
            weight.data, weight.ds_status = values, type(weight.ds_status).AVAILABLE

    @override
    def release_gathered_weights(self) -> None:
        if self._strategy.zero_stage_3:
            self._wrapper.empty_partition_cache()

    @override
    def after_restore(self) -> None:
        for weight in self._persistent:
            weight.ds_status = type(weight.ds_status)["AVAILABLE" if weight.numel() else "NOT_AVAILABLE"]
        if self._strategy.zero_stage_3:  # ZeRO++ gathers from a second copy, until the next update
            self._wrapper.invalidate_secondary_tensor()
        if hasattr(self._wrapper, "_hp_optimizer_states_linked"):  # its views of the optimizer's state
            self._wrapper._hp_optimizer_states_linked = False

    @override
    def drop_gradients(self, weights: Iterable[Tensor]) -> None:
        # Not by the weights: under offload the master copies keep their gradients for good.
        self._wrapper.zero_grad()
        for gradient in self._tensors_in(_GRADIENTS):
            gradient.zero_()

    @override
    def silence(self, patches: Patches) -> None:
        patches.set(vars(self._engine.monitor), "enabled", False)

    @override
    def keeping_counters(self) -> AbstractContextManager[Any]:
        patches = Patches()
        for name in _COUNTERS:
            patches.set(vars(self._engine), name, getattr(self._engine, name))
        return patches
