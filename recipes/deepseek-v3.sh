#!/usr/bin/env bash
# DeepSeek-V3 with a draft of your own, as none is published: DRAFT=folder recipes/deepseek-v3.sh
# Hardware (estimated from the weights): eight 141 GB GPUs.
# Thinking: the model has no thinking mode.
# Flags: ours.
# Run: not on a GPU. The tests start it on the CPU with a tiny model of its family.
source "$(dirname "$0")/common.sh"
serve gpu deepseek-ai/DeepSeek-V3 '' 7 8 \
    --enable-expert-parallel "$@"
