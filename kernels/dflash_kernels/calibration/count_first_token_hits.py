"""Counts how often the draft's first token was the text's next one, and notes the new ones."""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from dflash_kernels.op import HostOp


def reference(
    counts: np.ndarray,  # in and out [2]: hits, and predictions that the text has decided
    last_predicted_ids: np.ndarray,  # in and out [max_num_reqs]
    predicted_at: np.ndarray,  # in and out [max_num_reqs]: the position that each is for
    predicted_ids: np.ndarray,  # [requests], with any stride
    draft_idx_mapping: np.ndarray,  # [requests]: the req_idx, or -1
    all_token_ids: np.ndarray,  # [max_num_reqs, max length]
    total_len: np.ndarray,  # [max_num_reqs]
) -> None:
    for request, req_idx in enumerate(draft_idx_mapping):
        if req_idx < 0:
            continue
        position = predicted_at[req_idx]
        if position < min(total_len[req_idx], all_token_ids.shape[1]):
            counts[1] += 1
            if all_token_ids[req_idx, position] == last_predicted_ids[req_idx]:
                counts[0] += 1
        last_predicted_ids[req_idx] = predicted_ids[request]
        predicted_at[req_idx] = total_len[req_idx]


@triton.jit(do_not_specialize=["requests"])
def _kernel(
    counts,
    last_predicted_ids,
    predicted_at,
    predicted_ids,
    predicted_stride,
    draft_idx_mapping,
    all_token_ids,
    max_length,
    total_len,
    requests,
    BLOCK: tl.constexpr,
):
    request = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    req_idx = tl.load(draft_idx_mapping + request, request < requests, -1)
    drafts = req_idx >= 0
    length = tl.load(total_len + req_idx, drafts, 0)
    position = tl.load(predicted_at + req_idx, drafts, 0)
    is_known = position < tl.minimum(length, max_length)
    truth = tl.load(all_token_ids + req_idx * max_length + position, is_known, 0)
    is_hit = is_known & (truth == tl.load(last_predicted_ids + req_idx, is_known, 0))
    tl.atomic_add(counts, tl.sum(is_hit.to(tl.int64), 0), sem="relaxed")
    tl.atomic_add(counts + 1, tl.sum(is_known.to(tl.int64), 0), sem="relaxed")
    tl.store(
        last_predicted_ids + req_idx,
        tl.load(predicted_ids + request * predicted_stride, drafts, 0),
        drafts,
    )
    tl.store(predicted_at + req_idx, length, drafts)


def launch(
    predicted_ids: torch.Tensor,
    draft_idx_mapping: torch.Tensor,
    all_token_ids: torch.Tensor,
    **others: Any,
) -> None:
    _kernel[(triton.cdiv(len(draft_idx_mapping), 32),)](
        **others,
        predicted_ids=predicted_ids,
        predicted_stride=predicted_ids.stride(0),
        draft_idx_mapping=draft_idx_mapping,
        all_token_ids=all_token_ids,
        max_length=all_token_ids.stride(0),
        requests=len(draft_idx_mapping),
        BLOCK=32,
        num_warps=1,
    )


count_first_token_hits = HostOp(launch, reference)
