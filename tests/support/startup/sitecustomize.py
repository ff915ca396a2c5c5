"""Speeds up each process that the tests start. Python imports this file, since conftest.py puts it on PYTHONPATH."""

import atexit
import gc

gc.set_threshold(100_000)  # At the default of 700, looking for cycles takes an eighth of the time.
atexit.register(gc.freeze)  # The last search would go through every object of torch and JAX.
