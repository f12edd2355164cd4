"""Groups, momentum and weight decay, and life beside Lightning's other callbacks."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.optim.lr_scheduler import StepLR

from lightning_lrsched import LRScheduleCallback
from lightning_lrsched.schedules import Linear
from tests.helpers import Model, cosine, fit, loader, rates
from tests.package import BackboneFinetuning, BaseFinetuning, StochasticWeightAveraging


def test_groups_keep_their_ratio():
    callback = LRScheduleCallback(end=0.1)
    assert callback.last_lr == callback.last_momentum == callback.schedulers == []
    fit(Model(lr=1e-3, ratios=(1, 0.1)), callback)
    assert callback.last_lr == pytest.approx([1e-4, 1e-5])


def test_lr_sets_the_largest_base():
    callback = LRScheduleCallback("constant", lr="5e-2")
    fit(Model(ratios=(0.1, 1)), callback)
    assert callback.last_lr == pytest.approx([0.005, 0.05])


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.RMSprop, torch.optim.Adam])
def test_momentum_mirrors_the_rate(optimizer):
    model, callback = Model(optimizer, 0.01), LRScheduleCallback("triangular", momentum=(0.95, 0.85))
    fit(model, callback, loader(4))
    if optimizer is torch.optim.Adam:
        assert model.values("betas") == [pytest.approx((beta, 0.999)) for beta in (0.95, 0.9, 0.85, 0.9)]
    else:
        assert model.values("momentum") == pytest.approx([0.95, 0.9, 0.85, 0.9])
    assert callback.last_momentum == pytest.approx([0.95])


def test_momentum_by_epoch_while_the_rate_moves_by_batch():
    model = Model(torch.optim.RMSprop, 0.01)
    callback = LRScheduleCallback("linear", interval="batch", momentum=Linear(0, 0.9), momentum_interval="epoch")
    fit(model, callback, loader(2), max_epochs=3)
    assert model.values("momentum") == pytest.approx([0, 0, 0.3, 0.3, 0.6, 0.6])
    assert model.lrs == pytest.approx([0.01 * (1 - t / 6) for t in range(6)])


def test_groups_without_decay_stay_without():
    class Decayed(Model):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            optimizer.param_groups[0]["weight_decay"] = 0.2
            return optimizer

    model = Decayed(ratios=(1, 1))
    fit(model, LRScheduleCallback(weight_decay="linear", warmup=2), loader(4))
    assert model.values("weight_decay") == pytest.approx([0.2, 0.15, 0.1, 0.05])
    assert model.values("weight_decay", group=1) == [0] * 4


def test_a_tensor_rate_is_filled_in_place_and_causes_no_recompilation():
    rate, compilations = torch.tensor(0.5), CompileCounter()

    class Compiled(Model):
        def __init__(self):
            super().__init__()
            self.automatic_optimization, self.seen = False, []

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), rate)
            self.step = torch.compile(lambda: optimizer.step(), backend=compilations)
            return optimizer

        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch))
            self.step()
            self.seen.append((float(rate), compilations.frame_count))

    model = Compiled()
    fit(model, LRScheduleCallback("linear", total=8), loader(8))
    assert [lr for lr, _ in model.seen] == pytest.approx([0.5 * (1 - t / 8) for t in range(8)])
    assert model.seen[1][1] == model.seen[-1][1] > 0


class TwoParts(Model):
    def __init__(self):
        super().__init__()
        self.backbone = self.net[0]

    def configure_optimizers(self):
        return self.watched(torch.optim.SGD(self.net[2].parameters(), 1.0))


class Unfreeze(BaseFinetuning):
    def __init__(self, epoch):
        super().__init__()
        self.epoch = epoch

    def freeze_before_training(self, module):
        self.freeze(module.backbone)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == self.epoch:
            self.unfreeze_and_add_param_group(module.backbone, optimizer)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("epoch", [0, 1])
@pytest.mark.parametrize("wrapped", [False, True])
def test_an_added_group_keeps_its_ratio(order, epoch, wrapped):
    model = TwoParts()
    callback = LRScheduleCallback(warmup=2, lr_scheduler=(lambda o: StepLR(o, 1, 0.9)) if wrapped else None)
    fit(model, [callback, Unfreeze(epoch)][::order], loader(4), max_epochs=3)
    assert model.lrs[:4] == pytest.approx([0, 0.5, 1, 0.9 if wrapped else cosine(1, 10)])
    assert model.values(group=1) == pytest.approx([lr / 10 for lr in model.lrs[4 * epoch :]])


def test_a_group_added_at_rate_zero_takes_its_ratio_to_the_base():
    class Adds(TwoParts):
        def on_train_epoch_start(self):
            self.trainer.optimizers[0].add_param_group({"params": self.backbone.parameters(), "lr": 0.25})

    model = Adds()
    fit(model, LRScheduleCallback("constant", warmup=2), loader(3))
    assert model.values(group=1) == [0, 0.125, 0.25]


def test_the_group_that_backbone_finetuning_ramps_is_left_to_it():
    model = TwoParts()
    fit(model, [LRScheduleCallback(), BackboneFinetuning(1, backbone_initial_lr=0.01)], loader(2), max_epochs=3)
    assert model.values(group=1) == [0.01, 0.01, 0.02, 0.02]
    assert model.lrs == pytest.approx([cosine(t, 6) for t in range(6)])


def test_swa_takes_over():
    model = Model()
    model.net.insert(1, nn.BatchNorm1d(16))
    swa = StochasticWeightAveraging(0.05, swa_epoch_start=3, annealing_epochs=1, device=None)
    used = rates([LRScheduleCallback("linear"), swa], loader(2), model, max_epochs=5)
    assert used[:4] == pytest.approx([1, 0.9, 0.8, 0.7])
    assert used[6:10] == pytest.approx([0.05] * 4)
