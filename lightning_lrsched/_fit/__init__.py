"""One schedule's life in one `Trainer.fit`."""
