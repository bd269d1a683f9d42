#!/usr/bin/env bash
# gpt-oss-20b with z-lab's draft.
# Hardware: 1 x 80 GB.
# Thinking: not stated in any source that we could read; if the log says that acceptance is near zero, try the other mode.
# Flags: vLLM's recipe for this model, which uses EAGLE-3; the draft is from z-lab's README.
# Full: recipes/gpt-oss-20b.sh --speculative-config '{"speculator_options": {"preset": "full"}}'
# Recommended draft: recipes/gpt-oss-20b.sh --speculative-config '{"method": "eagle3", "model": "RedHatAI/gpt-oss-20b-speculator.eagle3", "num_speculative_tokens": 3, "speculator_options": {"preset": "full"}}'
# Run: never with this family: the CPU platform has no such experts. The tests build its config at
#   the published sizes, and start it with a tiny model that has a sliding window, and other parsers.
set -euo pipefail
exec dflash-plugin launch --require-gpu --draft="${DRAFT:-z-lab/gpt-oss-20b-DFlash}" \
    --speculative-config '{"num_speculative_tokens": 7}' \
    -- "${TARGET:-openai/gpt-oss-20b}" \
    --enable-auto-tool-choice --tool-call-parser openai --reasoning-parser openai_gptoss "$@"
