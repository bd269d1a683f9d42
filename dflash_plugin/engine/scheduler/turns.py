"""Streaming input on a recurrent target: whether a turn's state can serve the next turn."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.request import Request


def has_exact_state(scheduler: Scheduler, request: Request) -> bool:
    """For a request whose turn has just stopped.

    Only a turn that ends on its first token has verified nothing. Even then, a step may be running
    ahead, or rows of padding may have moved the state to the next block.
    """
    if request.num_output_tokens > 1 or request.num_in_flight_tokens:
        return False
    cache = scheduler.cache_config
    if not cache.enable_prefix_caching:
        return True
    place = (request.num_computed_tokens - 1) % cache.mamba_block_size
    return place + scheduler.num_spec_tokens < cache.mamba_block_size
