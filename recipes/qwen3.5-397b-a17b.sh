#!/usr/bin/env bash
# Qwen3.5-397B-A17B with Red Hat's draft, in the speculators layout.
# Hardware (estimated from the weights): eight 141 GB GPUs.
# Thinking: not stated in any source that we could read; if the acceptance alarm sounds, try the other mode.
# Flags: vLLM's recipe for this model.
# Run: not on a GPU. The tests start it on the CPU with a tiny model of its family.
source "$(dirname "$0")/common.sh"
export VLLM_USE_DEEP_GEMM=0 VLLM_DEEP_GEMM_WARMUP=skip
serve gpu Qwen/Qwen3.5-397B-A17B RedHatAI/Qwen3.5-397B-A17B-speculator.dflash 7 8 \
    --trust-remote-code "$@"
