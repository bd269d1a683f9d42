#!/usr/bin/env bash
# SmolLM2-135M with the bundled draft.
# Hardware: any Linux machine with 6 GB of memory.
# Thinking: the model has no thinking mode, and no tools.
# Flags: ours. On the CPU, the preset below is the default.
# Full: recipes/cpu.sh --speculative-config '{"speculator_options": {"preset": "full"}}'
# Run: yes, on the CPU.
source "$(dirname "$0")/common.sh"
serve cpu HuggingFaceTB/SmolLM2-135M-Instruct "$(dflash-plugin demo --print-draft)" 7 1 "$@"
