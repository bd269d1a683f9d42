#!/usr/bin/env bash
# DeepSeek-V3 with lookup, as no DFlash draft is published. With one of your own, set DRAFT to its folder.
# Hardware: 8 x 141 GB.
# Thinking: the model has no thinking mode.
# Flags: vLLM's recipe for this model; the tools' are ours. If the model's chat template leaves out
#   tools, add --chat-template with vLLM's examples/tool_chat_template_deepseekv3.jinja.
# Full: recipes/deepseek-v3.sh --speculative-config '{"speculator_options": {"preset": "full"}}'
# Recommended draft: recipes/deepseek-v3.sh --speculative-config '{"method": "mtp", "num_speculative_tokens": 1, "speculator_options": {"preset": "full"}}'
# Run: not on a GPU. The tests start it on the CPU with a tiny model of its family.
set -euo pipefail
exec dflash-plugin launch --require-gpu --draft="${DRAFT:-}" \
    --speculative-config '{"num_speculative_tokens": 7}' \
    -- "${TARGET:-deepseek-ai/DeepSeek-V3}" --tensor-parallel-size 8 \
    --enable-expert-parallel --enable-auto-tool-choice --tool-call-parser deepseek_v3 "$@"
