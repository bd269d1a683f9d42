#!/usr/bin/env bash
# Kimi-K3 with LightSeek's DFlash2 draft, which has MLA.
# Hardware: 8 x 288 GB.
# Thinking: not stated in any source that we could read; if the log says that acceptance is near zero, try the other mode.
# Flags: vLLM's recipe for this model, which uses DSpark. The length is ours. The batch limit is
#   there because each draft token holds a recurrent state. With --use-replayssm a request holds
#   one, and the limit can be raised; we have not run that.
# Full: recipes/kimi-k3.sh --speculative-config '{"speculator_options": {"preset": "full"}}'
# Recommended draft: recipes/kimi-k3.sh --speculative-config '{"method": "dspark", "model": "RedHatAI/Kimi-K3-speculator.dspark", "num_speculative_tokens": 8, "draft_sample_method": "probabilistic", "rejection_sample_method": "block", "speculator_options": {"preset": "full"}}'
# Run: never with this family: the CPU platform has no Kimi Delta Attention. The tests start it
#   with a tiny DeepSeek-V3 and an MLA draft.
set -euo pipefail
exec dflash-plugin launch --require-gpu --draft="${DRAFT:-lightseekorg/kimi-k3-dflash2}" \
    --speculative-config '{"num_speculative_tokens": 7}' \
    -- "${TARGET:-moonshotai/Kimi-K3}" --tensor-parallel-size 8 \
    --max-num-seqs 32 --max-model-len 262144 \
    --trust-remote-code --enable-auto-tool-choice --tool-call-parser kimi_k3 --reasoning-parser kimi_k3 "$@"
