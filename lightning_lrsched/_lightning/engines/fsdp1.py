"""`FSDPStrategy`: each weight is a view of a flat shard, and may be empty on this rank."""

from typing import Any

from typing_extensions import override

from lightning_lrsched._lightning.engines.base import Engine, Holdings


class Fsdp1(Engine):
    """torch's `FullyShardedDataParallel`."""

    is_sharded, shows_all_gradients = True, False

    def _units(self) -> list[Any]:
        from torch.distributed.fsdp import FullyShardedDataParallel

        # Asking for the roots makes FSDP finish its set-up, which a restore must not undo.
        FullyShardedDataParallel.fsdp_modules(self._strategy.model, root_only=True)
        return FullyShardedDataParallel.fsdp_modules(self._strategy.model)

    @override
    def holdings(self) -> Holdings:
        units, scaler = self._units(), getattr(self._trainer.precision_plugin, "scaler", None)
        helpers = [scaler, *(helper for unit in units for helper in (unit._handle, unit._exec_order_data))]
        # By their attributes, since a walk leaves the objects of `torch.distributed` alone.
        return Holdings([self._strategy.model, *(vars(helper) for helper in helpers if helper is not None)])

    @override
    def settle(self, was_cut_short: bool = False) -> None:
        for unit in self._units():
            if (handle := unit._handle) is None:
                continue
            if was_cut_short:
                handle._training_state = type(handle._training_state).IDLE
                for hook in vars(handle.flat_param).pop("_post_backward_hook_state", ())[-1:]:
                    hook.remove()
            # After a validation the root keeps its gathered weights, and would train on them whatever the shards hold.
            handle.reshard(free_unsharded_flat_param=handle.uses_sharded_strategy)
            handle._prefetched = False
