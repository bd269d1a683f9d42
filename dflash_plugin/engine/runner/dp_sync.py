"""Ranks time their steps differently, so one of them decides. They talk on the host alone."""

from typing import NamedTuple

import torch
from vllm.distributed import get_dp_group
from vllm.v1.worker.dp_utils import should_skip_dp_coordination


class DPProposal(NamedTuple):
    """One data-parallel rank's step. An idle rank's is all zeros."""

    is_busy: int = 0
    speculating: int = 0  # Requests.
    decoding: int = 0
    num_prefill_tokens: int = 0
    draft_len: int = 0
    runs_draft: int = 0


def agree_across_data_ranks(own: DPProposal) -> DPProposal:
    """Ranks that share experts run at the pace of the busiest, and on a graph only at one width.

    So the rank with the most requests to speculate for decides. Call wherever vLLM's ranks meet:
    once in each step that has rows, dummy steps included.
    """
    group = get_dp_group()
    if should_skip_dp_coordination():
        return own
    table = torch.zeros(group.world_size, len(own), dtype=torch.int32, device="cpu")
    table.numpy()[group.rank_in_group] = own
    proposed = [DPProposal(*row) for row in group.cpu_all_reduce_(table).tolist()]
    leader = max(proposed, key=lambda agreed: (agreed.is_busy, agreed.speculating))
    return DPProposal(
        is_busy=leader.is_busy,
        speculating=leader.speculating,
        decoding=max(agreed.decoding for agreed in proposed),
        num_prefill_tokens=max(agreed.num_prefill_tokens for agreed in proposed),
        draft_len=leader.draft_len,
        runs_draft=leader.runs_draft,
    )
