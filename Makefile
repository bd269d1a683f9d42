PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --python $(BIN)/python --compile-bytecode

.PHONY: setup demo bench test soak gpu-check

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

# The first row of the README's speeds. Its six servers need 16 GB together.
bench: setup
	$(BIN)/dflash-plugin bench HuggingFaceTB/SmolLM2-135M-Instruct dflash_plugin/bundled_draft \
	  --dataset-path benchmarks/prompts --interleave --repeats 1 \
	  --serve-args='--kv-cache-memory-bytes 268435456' \
	  --add 'built-in={"num_speculative_tokens": 3}' \
	  --add 'plain DFlash={"num_speculative_tokens": 5, "speculator_options": {"preset": "plain"}}' \
	  --add 'no draft={"model": null, "num_speculative_tokens": 15}'

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

soak: setup
	$(BIN)/python -m benchmarks.soak

gpu-check: setup
	$(BIN)/python -m benchmarks.gpu_check
