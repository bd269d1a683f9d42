#!/usr/bin/env bash
# Qwen3-8B with z-lab's draft.
# Hardware: 1 x 40 GB.
# Hardware: 1 x 24 GB, with --max-model-len 8192 --max-num-batched-tokens 2048 --max-num-seqs 16 --gpu-memory-utilization 0.95
# Thinking: off, as the draft was trained; the flag below makes that the default.
# Flags: z-lab's README; the parsers are Qwen's.
# Full: recipes/qwen3-8b.sh --speculative-config '{"speculator_options": {"preset": "full"}}'
# Recommended draft: none, as vLLM's recipes name no draft for this model.
# Run: not on a GPU. The tests start it on the CPU with a tiny model of its family.
set -euo pipefail
exec dflash-plugin launch --require-gpu --draft="${DRAFT:-z-lab/Qwen3-8B-DFlash-b16}" \
    --speculative-config '{"num_speculative_tokens": 15}' \
    -- "${TARGET:-Qwen/Qwen3-8B}" \
    --max-num-batched-tokens 32768 \
    --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3 \
    --default-chat-template-kwargs '{"enable_thinking": false}' "$@"
