#!/usr/bin/env bash
# Kimi-K2.5 with z-lab's draft on two nodes of H100s, with one pipeline rank on each.
# Run it on both, with the first node's address as MASTER_ADDR, and NODE_RANK=1 on the second.
# The first node serves the API. Give both the same further flags.
# Hardware: 16 x 80 GB.
# Thinking: not stated in any source that we could read; if the log says that acceptance is near zero, try the other mode.
# Flags: as kimi-k2.5-tp.sh; the parallel layout is ours, on vLLM's own executor.
# Full: recipes/kimi-k2.5-two-nodes.sh --speculative-config '{"speculator_options": {"preset": "full"}}'
# Recommended draft: none here, as vLLM runs EAGLE-3 on this model only without a pipeline.
# Run: not on a GPU. The tests start it on the CPU with a tiny model of its family.
set -euo pipefail
node=(--nnodes 2 --node-rank "${NODE_RANK:-0}")
node+=(--master-addr "${MASTER_ADDR:?set it to the address of the first node}")
if [[ ${NODE_RANK:-0} != 0 ]]; then node+=(--headless); fi
exec dflash-plugin launch --require-gpu --draft="${DRAFT:-z-lab/Kimi-K2.5-DFlash}" \
    --speculative-config '{"num_speculative_tokens": 7}' \
    -- "${TARGET:-moonshotai/Kimi-K2.5}" --tensor-parallel-size 8 \
    --pipeline-parallel-size 2 --distributed-executor-backend mp "${node[@]}" \
    --trust-remote-code --enable-auto-tool-choice --tool-call-parser kimi_k2 --reasoning-parser kimi_k2 "$@"
