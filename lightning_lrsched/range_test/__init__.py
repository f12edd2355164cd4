"""Find a learning rate with a range test. Start reading in `callback.py`, then `run.py` and `procedure.py`."""
