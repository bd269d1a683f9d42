"""Runs first in each process that a test starts.

Python's default pace of garbage collection takes a quarter of the time of importing vLLM.
"""

import gc

gc.set_threshold(200_000)
