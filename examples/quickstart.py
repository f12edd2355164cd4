"""Find a rate, train with warmup and cosine at that rate, and see both in TensorBoard."""

import lightning.pytorch as pl
from digits import Classifier

from lightning_lrsched import LRRangeTestCallback, LRScheduleCallback

if __name__ == "__main__":
    pl.seed_everything(0)
    range_test = LRRangeTestCallback(apply=True)
    schedule = LRScheduleCallback("cosine", warmup="5%")
    trainer = pl.Trainer(max_epochs=20, callbacks=[range_test, schedule], devices=1, log_every_n_steps=5)
    trainer.fit(Classifier(lr=1e-6))

    print(f"Suggested rate: {range_test.result.suggestion:.3g} (the module asked for 1e-06)")
    print(f"Validation accuracy: {trainer.callback_metrics['val_accuracy']:.1%}")
    print("See the curve and the schedule with: tensorboard --logdir lightning_logs")
