#!/usr/bin/env bash
# GLM-5.3 with Inco's DFlash2 draft.
# Hardware: 8 x 141 GB.
# Thinking: not stated in any source that we could read; if the log says that acceptance is near zero, try the other mode.
# Flags: vLLM's recipe for this model, on H200s.
# Full: recipes/glm-5.3.sh --speculative-config '{"speculator_options": {"preset": "full"}}'
# Recommended draft: recipes/glm-5.3.sh --speculative-config '{"method": "mtp", "num_speculative_tokens": 5, "speculator_options": {"preset": "full"}}'
# Run: never with this family: the CPU platform has no sparse attention. The tests build its config
#   at GLM-5's sizes, and start it with a tiny DeepSeek-V3.
set -euo pipefail
exec dflash-plugin launch --require-gpu --draft="${DRAFT:-incoai/GLM-5.3-DFlash2}" \
    --speculative-config '{"num_speculative_tokens": 7}' \
    -- "${TARGET:-zai-org/GLM-5.3}" --tensor-parallel-size 8 \
    --tokenizer-mode glm5_next --kv-cache-dtype fp8 --max-model-len 262144 \
    --enable-auto-tool-choice --tool-call-parser glm47 --reasoning-parser glm47 "$@"
