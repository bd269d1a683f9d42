PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --python $(BIN)/python --compile-bytecode

.PHONY: setup demo test soak gpu-check

setup: .venv/ready

# The authors' package is the tests' oracle. Its own pins conflict with vLLM's.
.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(INSTALL) --editable '.[test]'
	$(INSTALL) --no-deps dflash==0.1.0
	$(BIN)/python -m dflash_plugin.cpu.native.ahead
	touch $@

demo: setup
	$(BIN)/dflash-plugin demo

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

soak: setup
	$(BIN)/python -m benchmarks.soak

gpu-check: setup
	$(BIN)/python -m benchmarks.gpu_check
