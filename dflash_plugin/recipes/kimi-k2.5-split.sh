#!/usr/bin/env bash
# Kimi-K2.5 with z-lab's draft, split by NIXL into a prefill side and a decode side.
# Run it on one node with ROLE=prefill and on another with ROLE=decode, with the same further flags.
# On each, VLLM_NIXL_SIDE_CHANNEL_HOST is that node's own address. Put a router for vLLM's split before them.
# Hardware: 8 x 141 GB.
# Thinking: not stated in any source that we could read; if the log says that acceptance is near zero, try the other mode.
# Flags: vLLM's recipe for this model's split, without those for NVLink racks. The length is ours,
#   and so is prefill_context_kv_only. The hardware is for each side.
# Full: recipes/kimi-k2.5-split.sh --speculative-config '{"speculator_options": {"preset": "full"}}'
# Recommended draft: recipes/kimi-k2.5-split.sh --speculative-config '{"method": "eagle3", "model": "lightseekorg/kimi-k2.5-eagle3-mla", "num_speculative_tokens": 3, "speculator_options": {"preset": "full"}}'
# Run: not on a GPU. The tests start both sides on the CPU with a tiny model of its family, and
#   send requests through NIXL.
set -euo pipefail
export VLLM_NIXL_SIDE_CHANNEL_HOST="${VLLM_NIXL_SIDE_CHANNEL_HOST:?set it to the address of this node}"
case ${ROLE:-} in
prefill) role=kv_producer context_only=true side=(--max-num-batched-tokens 16384) ;;
decode) role=kv_consumer context_only=false side=(--compilation-config '{"cudagraph_mode": "FULL_DECODE_ONLY"}') ;;
*) echo "ROLE is '${ROLE:-}'; set it to prefill or decode." >&2 && exit 2 ;;
esac
exec dflash-plugin launch --require-gpu --draft="${DRAFT:-z-lab/Kimi-K2.5-DFlash}" \
    --speculative-config "{\"num_speculative_tokens\": 7, \"prefill_context_kv_only\": $context_only}" \
    -- "${TARGET:-moonshotai/Kimi-K2.5}" --data-parallel-size 8 --enable-expert-parallel \
    --kv-transfer-config "{\"kv_connector\": \"NixlConnector\", \"kv_role\": \"$role\"}" \
    --block-size 64 --max-model-len 131072 "${side[@]}" \
    --trust-remote-code --enable-auto-tool-choice --tool-call-parser kimi_k2 --reasoning-parser kimi_k2 "$@"
