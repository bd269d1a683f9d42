#!/usr/bin/env bash
# SmolLM2-135M with the bundled draft.
# Hardware: any Linux machine with 6 GB of memory.
# Thinking: the model has no thinking mode.
# Flags: ours.
# Run: yes, on the CPU.
source "$(dirname "$0")/common.sh"
serve cpu HuggingFaceTB/SmolLM2-135M-Instruct "$(dflash-plugin demo --print-draft)" 7 1 "$@"
