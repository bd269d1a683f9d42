#!/usr/bin/env bash
# DeepSeek-V4-Flash with Red Hat's draft, which reads all four residual streams.
# To serve with lookup alone, add --speculative-config '{"model": null}'.
# Hardware: 4 x 141 GB.
# Thinking: not stated in any source that we could read; if the log says that acceptance is near zero, try the other mode.
# Flags: vLLM's recipe for this model.
# Full: recipes/deepseek-v4-flash.sh --speculative-config '{"speculator_options": {"preset": "full"}}'
# Recommended draft: recipes/deepseek-v4-flash.sh --speculative-config '{"method": "mtp", "num_speculative_tokens": 2, "speculator_options": {"preset": "full"}}'
# Run: never with this family: the CPU platform has no sparse attention. The tests start it
#   with a tiny DeepSeek-V3.
set -euo pipefail
exec dflash-plugin launch --require-gpu --draft="${DRAFT:-RedHatAI/DeepSeek-V4-Flash-speculator.dflash}" \
    --speculative-config '{"num_speculative_tokens": 7}' \
    -- "${TARGET:-deepseek-ai/DeepSeek-V4-Flash}" --tensor-parallel-size 4 \
    --trust-remote-code --kv-cache-dtype fp8 --block-size 256 --tokenizer-mode deepseek_v4 \
    --enable-auto-tool-choice --tool-call-parser deepseek_v4 --reasoning-parser deepseek_v4 "$@"
