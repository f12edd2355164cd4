"""Manual optimization: one schedule for each optimizer, and a range test on a logged loss."""

import argparse

import lightning.pytorch as pl
import torch
from digits import digits
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader

from lightning_lrsched import LRRangeTestCallback, LRScheduleCallback


class Gan(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.critic = nn.Sequential(nn.Linear(64, 128), nn.LeakyReLU(), nn.Linear(128, 1))
        self.generator = nn.Sequential(nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, 64), nn.Sigmoid())

    def training_step(self, batch, batch_idx):
        real = batch[0]
        fake = self.generator(torch.randn(len(real), 16, device=self.device))
        self.update(0, "d_loss", softplus(-self.critic(real)).mean() + softplus(self.critic(fake.detach())).mean())
        self.update(1, "g_loss", softplus(-self.critic(fake)).mean())

    def update(self, index, name, loss):
        optimizer = self.optimizers()[index]
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()
        self.log(name, loss, prog_bar=True)

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), 2e-4, betas=(0.5, 0.999)) for part in (self.critic, self.generator)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30)
    pl.seed_everything(0)
    # The result is unreliable, and a warning says so: the rate at which a critic learns fastest is only an upper limit.
    range_test = LRRangeTestCallback(monitor="d_loss", optimizer_idx=0)
    schedules = [LRScheduleCallback("linear", warmup="5%", optimizer_idx=index) for index in (0, 1)]
    trainer = pl.Trainer(max_epochs=parser.parse_args().epochs, devices=1, callbacks=[range_test, *schedules])
    trainer.fit(Gan(), DataLoader(digits()[0], 32, shuffle=True))
    print(f"The critic learns fastest at {range_test.result.suggestion}")
    print(f"Final rates: {[schedule.last_lr for schedule in schedules]}")
