#!/usr/bin/env bash
# DeepSeek-V4-Flash with Red Hat's draft. vLLM hands out the mean of this model's four residual
# streams. The draft is reported to read all four, and if so it is refused with that reason.
# Hardware (estimated from the weights): four 141 GB GPUs.
# Thinking: not stated in any source that we could read; if the acceptance alarm sounds, try the other mode.
# Flags: vLLM's recipe for this model.
# Run: never. Only its arguments are tested; the CPU platform has no sparse attention.
source "$(dirname "$0")/common.sh"
serve gpu deepseek-ai/DeepSeek-V4-Flash RedHatAI/DeepSeek-V4-Flash-speculator.dflash 7 4 \
    --trust-remote-code --kv-cache-dtype fp8 --block-size 256 "$@"
