#!/usr/bin/env bash
# Qwen3.8-27B with a DFlash2 draft.
# Hardware (estimated from the weights): two 80 GB GPUs.
# Thinking: not stated in any source that we could read; if the acceptance alarm sounds, try the other mode.
# Flags: vLLM's recipe for this model; the batch limit is ours: without one_state, each draft token holds a recurrent state.
# Run: not on a GPU. The tests start it on the CPU with a tiny model of its family.
source "$(dirname "$0")/common.sh"
serve gpu Qwen/Qwen3.8-27B incoai/Qwen3.8-27B-DFlash2 7 2 \
    --reasoning-parser qwen3 --max-num-seqs 32 "$@"
