#!/usr/bin/env bash
# Qwen3.8-27B on one GPU, with a DFlash2 draft.
# Hardware: 1 x 80 GB.
# Thinking: not stated in any source that we could read; if the log says that acceptance is near zero, try the other mode.
# Flags: vLLM's recipe for this model, as for one RTX PRO 6000; the length is ours, to fit 80 GB.
# Full: recipes/qwen3.8-27b-one-card.sh --speculative-config '{"speculator_options": {"preset": "full"}}'
# Recommended draft: recipes/qwen3.8-27b-one-card.sh --speculative-config '{"method": "mtp", "num_speculative_tokens": 3, "speculator_options": {"preset": "full"}}'
# Run: not on a GPU. The tests start it on the CPU with a tiny model of its family.
set -euo pipefail
exec dflash-plugin launch --require-gpu --draft="${DRAFT:-incoai/Qwen3.8-27B-DFlash2}" \
    --speculative-config '{"num_speculative_tokens": 7}' \
    -- "${TARGET:-Qwen/Qwen3.8-27B}" --max-num-seqs 8 --max-model-len 98304 \
    --enable-auto-tool-choice --tool-call-parser qwen3_coder --reasoning-parser qwen3 "$@"
