#!/usr/bin/env bash
# Trains the bundled draft: bundled-draft.sh --out DIR [FLAG...]. Run it again to resume.
# Hardware: any Linux machine with 12 GB of memory; 50 minutes on two cores.
# Data: none but the target's own. It writes the prompts and answers them.
# Run: yes, on the CPU.
set -euo pipefail
exec dflash-plugin distill HuggingFaceTB/SmolLM2-135M-Instruct \
    --num-prompts 1664 --output-len 160 --max-num-seqs 384 --steps 1500 \
    --draft-config '{"target_layer_ids": [-1, 4, 14, 22, 28], "num_attention_heads": 6,
                     "intermediate_size": 352, "selector_rank": 2}' "$@"
