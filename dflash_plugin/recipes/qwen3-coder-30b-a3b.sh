#!/usr/bin/env bash
# Qwen3-Coder-30B-A3B with z-lab's draft.
# Hardware: 1 x 80 GB.
# Thinking: the model has no thinking mode.
# Flags: z-lab's README; the parser is Qwen's; the length is ours, to fit the GPU.
# Full: recipes/qwen3-coder-30b-a3b.sh --speculative-config '{"speculator_options": {"preset": "full"}}'
# Recommended draft: none, as vLLM's recipes name no draft for this model.
# Run: not on a GPU. The tests start it on the CPU with a tiny model of its family.
set -euo pipefail
exec dflash-plugin launch --require-gpu --draft="${DRAFT:-z-lab/Qwen3-Coder-30B-A3B-DFlash}" \
    --speculative-config '{"num_speculative_tokens": 15}' \
    -- "${TARGET:-Qwen/Qwen3-Coder-30B-A3B-Instruct}" \
    --max-num-batched-tokens 32768 --max-model-len 32768 \
    --enable-auto-tool-choice --tool-call-parser qwen3_coder "$@"
