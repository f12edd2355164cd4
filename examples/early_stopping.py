"""Train with no known length: a constant rate until validation stalls, and then a short decay."""

import argparse

import lightning.pytorch as pl
from digits import Classifier
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from lightning_lrsched import LRScheduleCallback


def train(lr: float, seed: int, cooldown: str | None) -> float:
    """Return the validation loss of the best checkpoint."""
    pl.seed_everything(seed)
    schedule = LRScheduleCallback("constant", warmup="1 epoch", cool_down_before_stop=cooldown)
    best = ModelCheckpoint(monitor="val_loss")
    callbacks = [schedule, EarlyStopping("val_loss", patience=3), best]
    pl.Trainer(max_epochs=-1, callbacks=callbacks, devices=1, log_every_n_steps=5).fit(Classifier(lr=lr))
    return float(best.best_model_score)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lr", type=float, default=0.02)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    plain, cooled = (train(arguments.lr, arguments.seed, cooldown) for cooldown in (None, "10%"))

    print(f"Validation loss with a plain stop: {plain:.4f}")
    print(f"Validation loss with a cooldown: {cooled:.4f}")
