"""The adapter to vLLM. `runner.py` has the step; `compat/`, all use of its internals."""
