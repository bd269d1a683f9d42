"""Ranks time their steps differently, so one of them decides. They talk on the host alone."""

from typing import NamedTuple

import torch
from vllm.distributed import get_dp_group
from vllm.v1.worker.dp_utils import should_skip_dp_coordination


class Vote(NamedTuple):
    """One data-parallel rank's step. An idle rank's is all zeros."""

    is_busy: int = 0
    speculating: int = 0  # Requests.
    decoding: int = 0
    prompt_rows: int = 0
    width: int = 0
    runs_draft: int = 0


def agree_across_data_ranks(own: Vote) -> Vote:
    """Ranks that share experts run at the pace of the busiest, and on a graph only at one width.

    So the rank with the most requests to speculate for decides. Call wherever vLLM's ranks meet:
    once in each step that has rows, dummy steps included.
    """
    group = get_dp_group()
    if should_skip_dp_coordination():
        return own
    table = torch.zeros(group.world_size, len(own), dtype=torch.int32, device="cpu")
    table.numpy()[group.rank_in_group] = own
    votes = [Vote(*row) for row in group.cpu_all_reduce_(table).tolist()]
    leader = max(votes, key=lambda vote: (vote.is_busy, vote.speculating))
    return Vote(
        is_busy=leader.is_busy,
        speculating=leader.speculating,
        decoding=max(vote.decoding for vote in votes),
        prompt_rows=max(vote.prompt_rows for vote in votes),
        width=leader.width,
        runs_draft=leader.runs_draft,
    )
