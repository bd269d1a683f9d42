PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --compile-bytecode

# The tested releases of vLLM. `.venv` has the newer.
RECORDS := $(sort $(basename $(notdir $(wildcard dflash_plugin/porting/records/*.json))))
NEWER_VLLM := $(lastword $(RECORDS))
OLDER_VLLM := $(firstword $(RECORDS))
OLDER := .venv-$(OLDER_VLLM)
PROMETHEUS := $(CURDIR)/.venv/prometheus
APT := apt-get -qq -o Dir::State::lists=$(PROMETHEUS)/lists -o Dir::Cache=$(PROMETHEUS)
PYTEST := -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: setup demo bench lint test test-all records soak gpu-check

setup: .venv/ready

# The authors' package is the tests' oracle. Its own pins conflict with vLLM's.
define install
	$(INSTALL) --python $(1)/bin/python --editable '.[test]' vllm==$(2)
	$(INSTALL) --python $(1)/bin/python --no-deps dflash==0.1.0
	$(1)/bin/python -m dflash_plugin.cpu.native.ahead
	touch $(1)/ready
endef

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(call install,.venv,$(NEWER_VLLM))

$(OLDER)/ready: .venv/ready
	$(PYTHON) -m venv --without-pip $(OLDER)
	$(call install,$(OLDER),$(OLDER_VLLM))

# Debian's, unpacked with no root. Where this fails, its tests use one on the PATH, or are skipped.
$(PROMETHEUS)/usr: | .venv/ready
	mkdir -p $(PROMETHEUS)/lists/partial
	-cd $(PROMETHEUS) && $(APT) update && $(APT) download prometheus && dpkg --extract *.deb .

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

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint $(OLDER)/ready $(PROMETHEUS)/usr
	$(BIN)/python $(PYTEST) -m 'not slow'
	$(OLDER)/bin/python $(PYTEST) -m 'not slow and not newer_only' \
	  tests/engine tests/porting tests/recipes/test_recipes.py tests/cpu/test_native_options.py

test-all: lint $(OLDER)/ready $(PROMETHEUS)/usr
	$(BIN)/python $(PYTEST)
	$(OLDER)/bin/python $(PYTEST)

# After a change to what the plugin uses of vLLM.
records: $(OLDER)/ready
	$(BIN)/python -m dflash_plugin.porting --record
	$(OLDER)/bin/python -m dflash_plugin.porting --record

soak: setup
	$(BIN)/python -m tests.soak

gpu-check: setup
	$(BIN)/python -m benchmarks.gpu_check
