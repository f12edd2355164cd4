"""Names each private attribute of Lightning or torch that the package relies on, so that a move shows up by name."""

from operator import attrgetter

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from lightning_lrsched._lightning.run_length import batch_tracker
from lightning_lrsched._lightning.trainer import adapter_for
from tests.helpers import Model, fit, loader
from tests.lr_schedule.test_clocks import ByHand
from tests.lr_schedule.test_run_length import every_epoch
from tests.package import Callback

ON_THE_TRAINER = [
    *(f"fit_loop.{name}" for name in ("_combined_loader._iterator.iterators", "epoch_progress.current.processed")),
    *(f"fit_loop._data_fetcher.{name}" for name in ("fetched", "done", "batches")),
    *(
        f"fit_loop.epoch_loop.{name}"
        for name in (
            "_batches_that_stepped",
            "_build_kwargs",
            "_results",
            "automatic_optimization.optim_progress",
            "automatic_optimization.run",
            "batch_progress.current.ready",
            "batch_progress.is_last_batch",
            "batch_progress.total.processed",
            "manual_optimization.optim_step_progress",
            "manual_optimization.run",
            "val_loop._combined_loader",
            "val_loop._data_source.instance",
            "val_loop._results",
        )
    ),
    *(
        f"_logger_connector.{name}"
        for name in ("_first_loop_iter", "on_batch_end", "on_batch_start", "should_update_logs")
    ),
    "lightning_module._on_before_batch_transfer",
    "strategy._lightning_optimizers",
    "train_dataloader._iterator",
]


def test_the_trainers_attributes():
    missing = list(ON_THE_TRAINER)

    class Looks(Callback):
        def on_train_batch_start(self, trainer, *_):
            for path in ON_THE_TRAINER:
                holder, _, name = path.rpartition(".")
                if hasattr(attrgetter(holder)(trainer), name):
                    missing.remove(path)

    fit(Model(), Looks(), loader(1))
    assert missing == []


@pytest.mark.parametrize("model", [Model, ByHand])
def test_the_trackers_follow_the_trainer_through_epochs_and_a_resume(model):
    seen = []

    class Compares(Callback):
        def on_fit_start(self, trainer, module):
            self.steps, self.batches = adapter_for(trainer).step_tracker(), batch_tracker(trainer)

        def on_train_batch_end(self, trainer, *_):
            seen.append(self.batches.processed)
            assert self.steps.completed == trainer.global_step > 0

    fit(model(), [Compares(), every_epoch()], loader(2), max_epochs=2)
    fit(model(), Compares(), loader(2), max_epochs=2, ckpt_path="ckpt/epoch=0.ckpt")
    assert seen == [1, 2, 3, 4, 3, 4]


@pytest.mark.parametrize(
    ("holder", "name"),
    [
        (DistributedDataParallel, "_build_params_for_reducer"),
        (DistributedDataParallel, "_build_debug_param_to_name_mapping"),
        (DistributedDataParallel, "_ddp_init_helper"),
        (torch.distributed.Reducer, "_remove_autograd_hooks"),
        (torch.distributed.Reducer, "_set_static_graph"),
        (torch.distributed, "_register_comm_hook"),
        (torch.Tensor, "_backward_hooks"),
        (torch.Tensor, "_post_accumulate_grad_hooks"),
        (torch.Tensor, "_version"),
        (iter(loader(1)), "_num_yielded"),
        (torch.nn.Identity(), "_forward_hooks"),
        (torch.nn.Identity(), "_forward_pre_hooks"),
        (torch.nn.Identity(), "_state_dict_pre_hooks"),
        (torch.optim.SGD([torch.zeros(1)]), "_optimizer_step_post_hooks"),
        (torch.optim.SGD.step, "hooked"),
    ],
)
def test_torchs_attributes(holder, name):
    assert hasattr(holder, name)
