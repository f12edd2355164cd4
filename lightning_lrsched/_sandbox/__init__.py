"""Save and restore the state of a live Trainer, for the range test, the guard and `restore_best`."""
