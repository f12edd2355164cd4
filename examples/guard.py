"""Train at a rate that is far too high, without the guard and with it."""

import argparse

import lightning.pytorch as pl
from digits import Classifier

from lightning_lrsched import LRGuardCallback, LRScheduleCallback


def train(lr: float, *callbacks: pl.Callback) -> float:
    """The validation accuracy."""
    pl.seed_everything(0)
    schedule = LRScheduleCallback("cosine", warmup="10%")
    trainer = pl.Trainer(max_epochs=20, callbacks=[schedule, *callbacks], devices=1, log_every_n_steps=5)
    trainer.fit(Classifier(lr=lr))
    return float(trainer.callback_metrics["val_accuracy"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lr", type=float, default=1.0)
    lr, guard = parser.parse_args().lr, LRGuardCallback()
    without, guarded = train(lr), train(lr, guard)

    print(f"Accuracy without the guard: {without:.1%}")
    print(f"Accuracy with the guard: {guarded:.1%}")
    for event in guard.rollbacks:
        print(f"Back from step {event.step} to {event.to_step} ({event.cause}), with a peak rate of {event.lr:.3g}")
    print("See the figure with: tensorboard --logdir lightning_logs")
