#!/usr/bin/env bash
# Qwen3-8B with z-lab's draft.
# Hardware (estimated from the weights): one 24 GB GPU or larger.
# Thinking: off, as the draft was trained; the flag below makes that the default.
# Flags: z-lab's README.
# Run: not on a GPU. The tests start it on the CPU with a tiny model of its family.
source "$(dirname "$0")/common.sh"
serve gpu Qwen/Qwen3-8B z-lab/Qwen3-8B-DFlash-b16 15 1 \
    --max-num-batched-tokens 32768 \
    --default-chat-template-kwargs '{"enable_thinking": false}' "$@"
