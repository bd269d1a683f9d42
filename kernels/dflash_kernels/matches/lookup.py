"""Finds what followed earlier occurrences of a text's ending.

The longest match ranks first, then the latest. Each branch continues the best match whose next
token no better branch has. A branch never holds an id outside the vocabulary: it starts over at
such an id, as it does at the end of the text.
"""

import numpy as np
import torch
import triton
import triton.language as tl

from dflash_kernels.op import HostOp

MAX_MATCH = 32
MAX_OWN_MATCHES = 4  # When lookup proposes alone.
_SPLITS, _BLOCK = 8, 1024


def _rank_matches(text: np.ndarray, match_lens: np.ndarray, vocab_size: int) -> np.ndarray:
    """Fills in `match_lens`, best first, and returns where each of those matches ends."""
    ends = np.zeros(len(match_lens), np.int64)
    for end in range(len(text) - 1, 0, -1):
        if match_lens[-1] == MAX_MATCH:  # No earlier match can be better.
            break
        if text[end - 1] != text[-1] or not 0 <= text[end] < vocab_size:
            continue
        size = 1
        while size < min(MAX_MATCH, end) and text[end - 1 - size] == text[-1 - size]:
            size += 1
        rank = len(ends) - 1  # Of the match that this one would replace.
        for branch in range(len(ends)):
            if match_lens[branch] and text[ends[branch]] == text[end]:
                rank = branch
        if size > match_lens[rank]:
            while rank > 0 and size > match_lens[rank - 1]:
                match_lens[rank] = match_lens[rank - 1]
                ends[rank] = ends[rank - 1]
                rank -= 1
            match_lens[rank] = size
            ends[rank] = end
    return ends


def reference(
    ngram_token_ids: np.ndarray,  # out [branches, requests, count]
    match_lens: np.ndarray,  # out [branches, requests]: 0 for no match
    draft_idx_mapping: np.ndarray,  # [requests]: the req_idx, or -1
    all_token_ids: np.ndarray,  # [max_num_reqs, max length]
    total_len: np.ndarray,  # [max_num_reqs]
    vocab_size: int,
) -> None:
    ngram_token_ids[:] = -1
    match_lens[:] = 0
    for request, req_idx in enumerate(draft_idx_mapping):
        if req_idx < 0:
            continue
        text = all_token_ids[req_idx, : total_len[req_idx]]
        ends = _rank_matches(text, match_lens[:, request], vocab_size)
        for branch in np.flatnonzero(ends):
            following = text[ends[branch] :][: ngram_token_ids.shape[2]]
            period = 1
            while period < len(following) and 0 <= following[period] < vocab_size:
                period += 1
            for step in range(ngram_token_ids.shape[2]):
                ngram_token_ids[branch, request, step] = following[step % period]


@triton.jit
def _search(
    best,
    draft_idx_mapping,
    all_token_ids,
    stride,
    total_len,
    vocab_size,
    MAX_MATCH: tl.constexpr,
    NUM_BRANCHES: tl.constexpr,
    BLOCK_BRANCHES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Each program's best branches within its share of the text, as `match << 32 | end`."""
    request, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    req_idx = tl.load(draft_idx_mapping + request).to(tl.int64)
    length = tl.minimum(tl.load(total_len + req_idx, req_idx >= 0, 0), stride)
    text = all_token_ids + req_idx * stride
    branches = tl.arange(0, BLOCK_BRANCHES)
    keys, taken = tl.zeros([BLOCK_BRANCHES], tl.int64), tl.full([BLOCK_BRANCHES], -1, tl.int32)
    for branch in range(NUM_BRANCHES):
        top = tl.zeros([BLOCK], tl.int64)
        for first in range(split * BLOCK, length, splits * BLOCK):
            end = first + tl.arange(0, BLOCK)
            following = tl.load(text + end, end < length, -1)
            is_taken = tl.max((following[:, None] == taken[None, :]).to(tl.int32), 1)
            alive = tl.where((following >= 0) & (following < vocab_size), 1 - is_taken, 0)
            size = tl.zeros([BLOCK], tl.int64)
            back = tl.full([], 1, tl.int32)
            while (back <= MAX_MATCH) & (tl.max(alive, 0) > 0):
                earlier = tl.load(text + end - back, (alive > 0) & (end >= back), -1)
                alive = (earlier == tl.load(text + length - back)).to(tl.int32)
                size += alive
                back += 1
            top = tl.maximum(top, tl.where(size > 0, size << 32 | end, 0))
        key = tl.max(top, 0)
        keys = tl.where(branches == branch, key, keys)
        taken = tl.where(branches == branch, tl.load(text + (key & 0x7FFFFFFF), key > 0, -1), taken)
    tl.store(best + (request * splits + split) * BLOCK_BRANCHES + branches, keys)


# Its outputs are rows of larger tensors, so their alignment changes with the batch.
@triton.jit(do_not_specialize_on_alignment=["ngram_token_ids", "match_lens"])
def _continue_matches(
    ngram_token_ids,
    match_lens,
    best,
    draft_idx_mapping,
    all_token_ids,
    stride,
    total_len,
    vocab_size,
    COUNT: tl.constexpr,
    NUM_BRANCHES: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    request, requests = tl.program_id(0), tl.num_programs(0)
    req_idx = tl.load(draft_idx_mapping + request).to(tl.int64)
    text = all_token_ids + req_idx * stride
    length = tl.minimum(tl.load(total_len + req_idx, req_idx >= 0, 0), stride)
    keys = tl.load(best + request * KEYS + tl.arange(0, KEYS))
    following = tl.load(text + (keys & 0x7FFFFFFF), keys > 0, -1)
    step = tl.arange(0, BLOCK)
    for branch in range(NUM_BRANCHES):
        top = tl.max(keys, 0)
        size, end = top >> 32, top & 0x7FFFFFFF
        ahead = tl.load(text + end + step, end + step < length, -1)
        is_usable = (ahead >= 0) & (ahead < vocab_size)
        period = tl.maximum(tl.min(tl.where(is_usable, BLOCK, step), 0), 1)
        tokens = tl.load(text + end + step % period, (step < COUNT) & (size > 0), -1)
        tl.store(
            ngram_token_ids + (branch * requests + request) * COUNT + step, tokens, step < COUNT
        )
        tl.store(match_lens + branch * requests + request, size)
        keys = tl.where(following == tl.load(text + end, size > 0, -1), 0, keys)


def launch(
    ngram_token_ids: torch.Tensor,
    match_lens: torch.Tensor,
    draft_idx_mapping: torch.Tensor,
    all_token_ids: torch.Tensor,
    total_len: torch.Tensor,
    vocab_size: int,
) -> None:
    num_branches, requests, count = ngram_token_ids.shape
    block_branches = triton.next_power_of_2(num_branches)
    keys = _SPLITS * block_branches
    best = torch.empty(requests, keys, dtype=torch.int64, device=ngram_token_ids.device)
    text = (draft_idx_mapping, all_token_ids, all_token_ids.stride(0), total_len, vocab_size)
    _search[requests, _SPLITS](best, *text, MAX_MATCH, num_branches, block_branches, _BLOCK)
    _continue_matches[(requests,)](
        ngram_token_ids,
        match_lens,
        best,
        *text,
        count,
        num_branches,
        keys,
        triton.next_power_of_2(count),
        num_warps=1,
    )


lookup = HostOp(launch, reference)
