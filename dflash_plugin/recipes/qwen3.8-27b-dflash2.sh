#!/usr/bin/env bash
# Qwen3.8-27B with a DFlash2 draft.
# Hardware: 2 x 80 GB.
# Thinking: not stated in any source that we could read; if the log says that acceptance is near zero, try the other mode.
# Flags: vLLM's recipe for this model; the tools' parser is Qwen's.
#   The batch limit is ours: without one_state, each draft token holds a recurrent state.
# Full: recipes/qwen3.8-27b-dflash2.sh --speculative-config '{"speculator_options": {"preset": "full"}}'
# Recommended draft: recipes/qwen3.8-27b-dflash2.sh --speculative-config '{"method": "mtp", "num_speculative_tokens": 3, "speculator_options": {"preset": "full"}}'
# Run: not on a GPU. The tests start it on the CPU with a tiny model of its family.
set -euo pipefail
exec dflash-plugin launch --require-gpu --draft="${DRAFT:-incoai/Qwen3.8-27B-DFlash2}" \
    --speculative-config '{"num_speculative_tokens": 7}' \
    -- "${TARGET:-Qwen/Qwen3.8-27B}" --tensor-parallel-size 2 \
    --max-num-seqs 32 --enable-auto-tool-choice --tool-call-parser qwen3_coder --reasoning-parser qwen3 "$@"
