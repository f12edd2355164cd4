"""A small task that learns, and ways to break it."""

import copy
import math

import torch
from torch import nn

from lightning_lrsched import LRGuardCallback
from tests.helpers import Model, fit, our_warnings
from tests.measured import At
from tests.package import MixedPrecision, pl
from tests.range_test.scenarios import Gan

TEACHER = torch.randn(8, 4, generator=torch.Generator().manual_seed(1))


class Stream:
    """Fresh rows for each batch. `spoil(index, x, y)` may change them in place. The index goes on over the epochs."""

    def __init__(self, batches, spoil=None, seed=0):
        self.batches, self.spoil, self.seed, self.index = batches, spoil, seed, 0

    def __len__(self):
        return self.batches

    def __iter__(self):
        for _ in range(self.batches):
            generator = torch.Generator().manual_seed(10**6 * self.seed + self.index)
            x = torch.randn(64, 8, generator=generator)
            y = (x @ TEACHER + 0.3 * torch.randn(64, 4, generator=generator)).argmax(1)
            if self.spoil:
                self.spoil(self.index, x, y)
            self.index += 1
            yield x, y


def mislabel(share_at):
    def spoil(index, x, y):
        count = round(share_at(index) * len(y))
        y[:count] = torch.randint(4, (count,), generator=torch.Generator().manual_seed(index))

    return spoil


def nan_at(is_bad):
    return lambda index, x, y: is_bad(index) and x[0].fill_(math.nan)


class Learner(Model):
    def __init__(self, optimizer=torch.optim.Adam, lr=0.02, norm=nn.Identity, **options):
        super().__init__(optimizer, lr, **options)
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(8, 16), nn.Sequential(norm(16), nn.ReLU()), nn.Linear(16, 4))

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))


class Scaled(Learner):
    """The loss of each batch is multiplied by what `factors` has for the batch's index in the run."""

    def __init__(self, factors, *arguments, **options):
        super().__init__(*arguments, **options)
        self.factors = factors

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * self.factors.get(self.trainer.fit_loop.epoch_loop.total_batch_idx, 1)


def fp16(**options):
    return {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", growth_interval=5, **options))]}


class LongGan(Gan):
    def configure_optimizers(self):
        optimizers, _ = super().configure_optimizers()
        return optimizers, [torch.optim.lr_scheduler.ConstantLR(optimizers[1], 1.0)]


def held_out_loss(model):
    with torch.no_grad():
        return float(torch.stack([model.eval().loss(batch) for batch in Stream(8, seed=9)]).mean())


def poison(trainer):
    for weight in trainer.lightning_module.parameters():
        weight.data.mul_(math.nan)


def explode(trainer):
    for weight in trainer.lightning_module.parameters():
        weight.data.mul_(-100)


def kill(trainer):
    """Every unit is off from now on, so the model predicts a constant."""
    trainer.lightning_module.net[0].bias.data.fill_(-100)
    trainer.lightning_module.net[2].bias.data.zero_()


def at(updates, action):
    """Straight after an update, ahead of `ModelCheckpoint`."""
    return At(updates, action, "on_train_batch_end")


class States(pl.Callback):
    """What the run has learnt, as each step finds it."""

    def __init__(self):
        self.by_step = {}

    def on_train_batch_start(self, trainer, module, *_):
        optimizers = [optimizer.state_dict()["state"] for optimizer in trainer.optimizers]
        scaler = trainer.precision_plugin.state_dict()
        self.by_step[trainer.global_step] = copy.deepcopy((module.state_dict(), optimizers, scaler))


def guarded(*callbacks, model=None, data=None, steps=200, guard=None, **options):
    """(the model, the rollbacks, our warnings)."""
    model, guard = model or Learner(), guard or LRGuardCallback()
    with our_warnings() as texts:
        fit(model, [*callbacks, guard], data or Stream(steps), **options)
    return model, guard.rollbacks, texts


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)
