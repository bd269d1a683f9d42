#!/usr/bin/env bash
# Gemma 4 31B with Red Hat's draft, for text alone.
# To take images, add --no-language-model-only. Their attention is two-sided, so it then verifies chains.
# Hardware: 2 x 80 GB.
# Thinking: not stated in any source that we could read; if the log says that acceptance is near zero, try the other mode.
# Flags: vLLM's recipe for this model, with its text-only flag; the two GPUs are ours, for the full length.
#   For tools, that recipe also gives --chat-template, with vLLM's examples/tool_chat_template_gemma4.jinja.
# Full: recipes/gemma-4-31b.sh --speculative-config '{"speculator_options": {"preset": "full"}}'
# Recommended draft: recipes/gemma-4-31b.sh --speculative-config '{"method": "mtp", "model": "google/gemma-4-31B-it-assistant", "num_speculative_tokens": 4, "speculator_options": {"preset": "full"}}'
# Run: never with this family. The tests build its config at the published sizes, and start it with
#   a tiny model that has a sliding window.
set -euo pipefail
exec dflash-plugin launch --require-gpu --draft="${DRAFT:-RedHatAI/gemma-4-31B-it-speculator.dflash}" \
    --speculative-config '{"num_speculative_tokens": 7}' \
    -- "${TARGET:-google/gemma-4-31B-it}" --tensor-parallel-size 2 --language-model-only \
    --enable-auto-tool-choice --tool-call-parser gemma4 --reasoning-parser gemma4 "$@"
