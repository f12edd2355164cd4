"""Train with no known length: a constant rate until validation stalls, and then a short decay."""

import argparse
from statistics import mean

import lightning.pytorch as pl
from digits import Classifier
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from lightning_lrsched import LRScheduleCallback


def train(lr: float, seed: int, cooldown: str | None) -> tuple[float, float]:
    """Return the validation loss at the end, and that of the best checkpoint."""
    pl.seed_everything(seed)
    schedule = LRScheduleCallback("constant", warmup="1 epoch", cool_down_before_stop=cooldown)
    best = ModelCheckpoint(monitor="val_loss")
    callbacks = [schedule, EarlyStopping("val_loss", patience=3), best]
    trainer = pl.Trainer(max_epochs=-1, callbacks=callbacks, devices=1, log_every_n_steps=5)
    trainer.fit(Classifier(lr=lr))
    return float(trainer.callback_metrics["val_loss"]), float(best.best_model_score)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    runs = {
        name: [train(arguments.lr, seed, cooldown) for seed in range(arguments.seeds)]
        for name, cooldown in {"a plain stop": None, "a cooldown": "10%"}.items()
    }

    for name, losses in runs.items():
        last, best = map(mean, zip(*losses, strict=True))
        print(f"Validation loss with {name}: {last:.4f} at the end, {best:.4f} at the best checkpoint")
