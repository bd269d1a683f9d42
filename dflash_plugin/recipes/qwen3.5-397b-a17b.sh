#!/usr/bin/env bash
# Qwen3.5-397B-A17B with Red Hat's draft, in the speculators layout.
# Hardware: 8 x 141 GB.
# Thinking: not stated in any source that we could read; if the log says that acceptance is near zero, try the other mode.
# Flags: vLLM's recipe for this model.
# Full: recipes/qwen3.5-397b-a17b.sh --speculative-config '{"speculator_options": {"preset": "full"}}'
# Recommended draft: recipes/qwen3.5-397b-a17b.sh --speculative-config '{"method": "mtp", "num_speculative_tokens": 3, "speculator_options": {"preset": "full"}}'
# Run: not on a GPU. The tests start it on the CPU with a tiny model of its family.
set -euo pipefail
export VLLM_USE_DEEP_GEMM=0 VLLM_DEEP_GEMM_WARMUP=skip
exec dflash-plugin launch --require-gpu --draft="${DRAFT:-RedHatAI/Qwen3.5-397B-A17B-speculator.dflash}" \
    --speculative-config '{"num_speculative_tokens": 7}' \
    -- "${TARGET:-Qwen/Qwen3.5-397B-A17B}" --tensor-parallel-size 8 \
    --trust-remote-code --enable-auto-tool-choice --tool-call-parser qwen3_coder --reasoning-parser qwen3 "$@"
