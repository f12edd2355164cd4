"""DDP needs nothing more: the ranks share one curve and one suggestion, and the schedule counts each update once."""

import argparse

import lightning.pytorch as pl
from digits import Classifier

from lightning_lrsched import LRRangeTestCallback, LRScheduleCallback

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    pl.seed_everything(0)
    range_test = LRRangeTestCallback(apply=True)
    callbacks = [range_test, LRScheduleCallback("cosine", warmup="5%")]
    epochs = parser.parse_args().epochs
    trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=epochs, callbacks=callbacks)
    trainer.fit(Classifier())
    print(f"Rank {trainer.global_rank} trained at {range_test.result.suggestion}")
