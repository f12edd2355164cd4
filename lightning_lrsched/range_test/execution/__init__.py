"""Making the test's updates in a live Trainer, and undoing them."""
