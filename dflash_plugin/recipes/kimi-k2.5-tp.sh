#!/usr/bin/env bash
# Kimi-K2.5 with z-lab's draft, tensor parallel.
# Hardware: 8 x 141 GB.
# Thinking: not stated in any source that we could read; if the log says that acceptance is near zero, try the other mode.
# Flags: vLLM's recipe for this model, which uses EAGLE-3; the draft is from z-lab's README.
# Full: recipes/kimi-k2.5-tp.sh --speculative-config '{"speculator_options": {"preset": "full"}}'
# Recommended draft: recipes/kimi-k2.5-tp.sh --speculative-config '{"method": "eagle3", "model": "lightseekorg/kimi-k2.5-eagle3-mla", "num_speculative_tokens": 3, "speculator_options": {"preset": "full"}}'
# Run: not on a GPU. The tests start it on the CPU with a tiny model of its family.
set -euo pipefail
exec dflash-plugin launch --require-gpu --draft="${DRAFT:-z-lab/Kimi-K2.5-DFlash}" \
    --speculative-config '{"num_speculative_tokens": 7}' \
    -- "${TARGET:-moonshotai/Kimi-K2.5}" --tensor-parallel-size 8 \
    --trust-remote-code --enable-auto-tool-choice --tool-call-parser kimi_k2 --reasoning-parser kimi_k2 "$@"
