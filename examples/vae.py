"""A VAE on the digits, with and without KL annealing. The module only has an attribute, `kl_weight`."""

import argparse

import lightning.pytorch as pl
import torch
from digits import digits
from torch import nn
from torch.utils.data import DataLoader

from lightning_lrsched import LRScheduleCallback, ValueScheduleCallback
from lightning_lrsched.schedules import Linear

LATENTS = 16


class Vae(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.kl_weight = 1.0
        self.encoder = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 2 * LATENTS))
        self.decoder = nn.Sequential(nn.Linear(LATENTS, 128), nn.ReLU(), nn.Linear(128, 64))

    def losses(self, images):
        """The reconstruction loss of an image, and the KL divergence of each latent."""
        mean, log_variance = self.encoder(images).chunk(2, dim=1)
        logits = self.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        reconstruction = nn.functional.binary_cross_entropy_with_logits(logits, images, reduction="sum") / len(images)
        return reconstruction, (mean.square() + log_variance.exp() - 1 - log_variance).mean(0) / 2

    def training_step(self, batch, batch_idx):
        reconstruction, kl = self.losses(batch[0])
        return reconstruction + self.kl_weight * kl.sum()

    def validation_step(self, batch, batch_idx):
        reconstruction, kl = self.losses(batch[0])
        self.log_dict({"val_loss": reconstruction + kl.sum(), "val_kl": kl.sum()})

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=40)
    epochs, (training, validation) = parser.parse_args().epochs, digits()
    annealing = ValueScheduleCallback("kl_weight", Linear(0, 1), total="50%")
    for name, callbacks in {"Without annealing": [], "With annealing": [annealing]}.items():
        pl.seed_everything(0)
        trainer = pl.Trainer(max_epochs=epochs, devices=1, callbacks=[LRScheduleCallback(warmup="5%"), *callbacks])
        trainer.fit(Vae(), DataLoader(training, 32, shuffle=True), DataLoader(validation, len(validation)))
        metrics = trainer.callback_metrics
        print(f"{name}: negative ELBO {metrics['val_loss']:.2f}, of which KL {metrics['val_kl']:.2f}")
