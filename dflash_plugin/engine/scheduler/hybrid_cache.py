"""Keeps a draft's cache from costing a hybrid target its prefix hits, or needless blocks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from vllm.v1.kv_cache_interface import KVCacheGroup, KVCacheLayerConfig

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.request import Request

_MAX_SPLIT = 3  # Each group costs the host some work in every step.


def stop_at_common_block(
    scheduler: Scheduler, request: Request, start: int, end: int, limit: int
) -> int:
    """The end of a prompt's chunk. vLLM would choose `end`, and the step has room up to `limit`.

    A prefix hit must end on a block boundary of every layer, and needs the state at that token. If
    the draft and the target store different amounts for a token, their blocks differ in size. vLLM
    ends a chunk at the prompt's last state block, which may be no boundary of the larger blocks. We
    end it at the last common one instead: both stops would need a state that vLLM has no room for.
    """
    if scheduler.mamba_partial_cache_hit:  # Hits may then end inside blocks.
        return end
    prompt_end = max(request.num_prompt_tokens, request.num_tokens - 1)
    if scheduler.mamba_has_prefill_checkpoint_blocks and end >= prompt_end:
        return end  # The last chunk's kernel leaves that state as it passes.
    boundary = (request.num_prompt_tokens - 1) // scheduler.block_size * scheduler.block_size
    if start < boundary:
        return min(boundary, end)
    state_block = scheduler.cache_config.mamba_block_size
    can_finish = start % state_block == 0 and end < request.num_tokens <= limit
    return request.num_tokens if can_finish and end % scheduler.block_size else end


def split_groups(
    layers: dict[str, KVCacheLayerConfig], groups: list[KVCacheGroup]
) -> list[KVCacheGroup]:
    """Every group takes as many blocks as the largest has layers, and a sliding draft has few.

    So the target's groups are cut down towards the draft's. The draft's own stays whole.
    """
    drafts = [g for g in groups if any(layers[name].is_draft for name in g.layer_names)]
    if not drafts:
        return groups
    least = max(len(group.layer_names) for group in drafts)
    size = max(len(group.layer_names) for group in groups)
    size //= max(n for n in range(1, _MAX_SPLIT + 1) if size % n == 0 and size // n >= least)
    return [part for group in groups for part in _cut(group, size)]


def _cut(group: KVCacheGroup, size: int) -> Iterator[KVCacheGroup]:
    specs = list(group.kv_cache_specs.items())
    for first in range(0, len(specs), size):
        yield replace(group, kv_cache_specs=dict(specs[first : first + size]))
