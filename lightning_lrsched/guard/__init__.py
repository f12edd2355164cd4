"""`LRGuardCallback`. Start reading in `callback.py`, then `run.py`, `monitor.py` and `rollback.py`."""
