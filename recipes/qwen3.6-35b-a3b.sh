#!/usr/bin/env bash
# Qwen3.6-35B-A3B with z-lab's draft.
# Hardware (estimated from the weights): two 80 GB GPUs.
# Thinking: not stated in any source that we could read; if the acceptance alarm sounds, try the other mode.
# Flags: z-lab's README; the batch limit is ours: without one_state, each draft token holds a recurrent state.
# Run: not on a GPU. The tests start it on the CPU with a tiny model of its family.
source "$(dirname "$0")/common.sh"
serve gpu Qwen/Qwen3.6-35B-A3B z-lab/Qwen3.6-35B-A3B-DFlash 15 2 \
    --max-num-batched-tokens 32768 --max-num-seqs 32 "$@"
