"""What the examples share: scikit-learn's digits, which need no download, and a small classifier for them."""

import lightning.pytorch as pl
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics.classification import MulticlassAccuracy


def digits() -> list[torch.utils.data.Dataset]:
    """(training, validation)."""
    images, labels = load_digits(return_X_y=True)
    dataset = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
    return random_split(dataset, [0.8, 0.2], torch.Generator().manual_seed(0))


class Classifier(pl.LightningModule):
    """There is no scheduler code in here, and the default rate is far too low."""

    def __init__(self, lr: float = 1e-6, batch_size: int = 32):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
        self.accuracy = MulticlassAccuracy(10, average="micro")

    def training_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        self.accuracy.update(logits, batch[1])
        self.log("val_loss", nn.functional.cross_entropy(logits, batch[1]), sync_dist=True)
        self.log("val_accuracy", self.accuracy, prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)

    def train_dataloader(self):
        return DataLoader(digits()[0], self.hparams.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(digits()[1], 256)
