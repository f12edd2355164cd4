"""`LRScheduleCallback` and `make_scheduler`. Start reading in `callback.py`, then `run.py` and `controller.py`."""
