"""A module with no scheduler code, under LightningCLI. It writes the rates that it used to `used.json`."""

import json
import sys
from pathlib import Path

import torch

from lightning_lrsched.cli import LRSchedCLI
from tests.helpers import Model, loader
from tests.package import LightningCLI

DEFAULTS = {"max_epochs": 2, "accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


class App(Model):
    def __init__(self, lr: float = 1.0):
        super().__init__(torch.optim.Adam, lr)
        self.save_hyperparameters()

    def train_dataloader(self):
        return loader(5, 64, shuffle=True)

    def val_dataloader(self):
        return loader(1)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", 1.0)

    def on_train_end(self):
        Path("used.json").write_text(json.dumps(self.lrs))


def main(arguments, short=False, model=App):
    return (LRSchedCLI if short else LightningCLI)(
        model, trainer_defaults=DEFAULTS, seed_everything_default=0, args=arguments
    )


if __name__ == "__main__":
    main(None, short=any(argument.startswith("--lr_") for argument in sys.argv))
