"""`LRRangeTestCallback` and `find_lr`. Start reading in `callback.py`, then `run.py` and `procedure.py`."""
