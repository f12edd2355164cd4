"""Implement `LRGuardCallback`. Start reading in `callback.py`, then `run.py`, `updates.py` and `rollback.py`."""
