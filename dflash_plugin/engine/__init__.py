"""The adapter to vLLM. `runner.py` has the step; `upstream.py`, all use of its internals."""
