#!/usr/bin/env bash
# SmolLM2-135M with the bundled draft.
# Hardware: any Linux machine with 6 GB of memory.
# Thinking: the model has no thinking mode, and no tools.
# Flags: ours. On the CPU, the preset below is the default.
# Full: recipes/cpu.sh --speculative-config '{"speculator_options": {"preset": "full"}}'
# Run: yes, on the CPU.
set -euo pipefail
exec dflash-plugin launch --draft="${DRAFT:-$(dflash-plugin demo --print-draft)}" \
    --speculative-config '{"num_speculative_tokens": 7}' \
    -- "${TARGET:-HuggingFaceTB/SmolLM2-135M-Instruct}" "$@"
