"""Noticing that a run has failed, and taking it back to a good state."""
