"""Making DDP and FSDP2 forget the passes that they have seen."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from lightning_lrsched._lightning.flavour import Trainer


def reducer_resetter(trainer: Trainer, trainable: set[int]) -> Callable[[], None]:
    """A function that gives DDP a reducer which has seen no iteration. It needs no word with other ranks.

    The reducer orders its buckets by its first iteration, and with three ranks that order changes the sums.
    `trainable` holds the ids of the parameters that needed a gradient when the wrapper was built.
    """
    ddp: Any = trainer.strategy.model
    if not isinstance(ddp, DistributedDataParallel):
        return lambda: None
    holders: list[Any] = [ddp, trainer.strategy]
    flags = [{name: value for name, value in vars(holder).items() if isinstance(value, bool)} for holder in holders]

    def reset(ddp: Any = ddp) -> None:
        for holder, values in zip(holders, flags, strict=True):
            vars(holder).update(values)
        ddp._has_rebuilt_buckets = ddp._static_graph_delay_allreduce_enqueued = False
        ddp.reducer._remove_autograd_hooks()
        ddp.reducer = ddp.logger = None  # frees the buckets before new ones are made
        toggled = [p for p in ddp.parameters() if p.requires_grad != (id(p) in trainable)]
        for parameter in toggled:
            parameter.requires_grad_(not parameter.requires_grad)
        parameters, sparse = ddp._build_params_for_reducer()
        names = ddp._build_debug_param_to_name_mapping(parameters)
        ddp._ddp_init_helper(parameters, sparse, names, ddp.static_graph)
        for parameter in toggled:
            parameter.requires_grad_(not parameter.requires_grad)
        if ddp.static_graph:
            ddp.reducer._set_static_graph()
            ddp.logger._set_static_graph()
        for hook, state in ddp._comm_hooks:
            dist._register_comm_hook(ddp.reducer, state, hook)  # type: ignore[attr-defined]

    return reset


def reshard(root: torch.nn.Module, was_cut_short: bool = False) -> None:
    """FSDP2 may have swapped its parameters for gathered ones. It also has to forget a pass that ended halfway."""
    for module in root.modules():
        if hasattr(type(module), "reshard") and hasattr(type(module), "unshard"):
            sharded: Any = module
            if was_cut_short and hasattr(type(module), "reset_iter_state") and sharded._get_fsdp_state()._is_root:
                sharded.reset_iter_state()
            sharded.reshard()


def sharding_hook_tables(root: torch.nn.Module) -> list[Any]:
    """Tables that FSDP2 fills once, in its first forward pass. Emptying them again would break checkpoints."""
    modules = list(root.modules())
    if not any(hasattr(module, "_get_fsdp_state") for module in modules):
        return []
    return [table for module in modules for table in (module._state_dict_pre_hooks, module._load_state_dict_pre_hooks)]
