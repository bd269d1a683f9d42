"""Finds a text's place in the answer that its client has predicted, and what follows there.

The cursor is the last place that a long match confirmed. The longest match wins, but one soon
after the cursor counts as longer, since an edit leaves the text there. Ties go to the first match
from the cursor on.
"""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from dflash_kernels.matches.lookup import MAX_MATCH
from dflash_kernels.op import HostOp

_NEAR, _NEAR_BONUS = 64, 4
_CONFIRMS = 8
_BLOCK = 1024


def reference(
    ngram_token_ids: np.ndarray,  # out [requests, count]: -1 past the prediction's end
    match_lens: np.ndarray,  # out [requests]: 0 for no match
    cursors: np.ndarray,  # in and out [max_num_reqs]: from the prediction's start
    spans: np.ndarray,  # [max_num_reqs, 2]: a prediction's start, and its length or 0
    predicted_ids: np.ndarray,  # The MAX_MATCH tokens before a start are the end of its prompt.
    draft_idx_mapping: np.ndarray,  # [requests]: the req_idx, or -1
    all_token_ids: np.ndarray,  # [max_num_reqs, max length]
    total_len: np.ndarray,  # [max_num_reqs]
) -> None:
    ngram_token_ids[:] = -1
    match_lens[:] = 0
    for request, req_idx in enumerate(draft_idx_mapping):
        if req_idx < 0:
            continue
        text, (start, length) = all_token_ids[req_idx, : total_len[req_idx]], spans[req_idx]
        best_score, best_place = 0, 0
        for ahead in range(length):
            place, size = (cursors[req_idx] + ahead) % length, 0
            while size < min(MAX_MATCH, len(text)):
                if predicted_ids[start + place - 1 - size] != text[-1 - size]:
                    break
                size += 1
            score = size + (_NEAR_BONUS if ahead < _NEAR else 0)
            if size and score > best_score:
                best_score, best_place, match_lens[request] = score, place, size
                if size == MAX_MATCH:  # No later match can be better.
                    break
        if best_score:
            for step in range(min(ngram_token_ids.shape[1], length - best_place)):
                ngram_token_ids[request, step] = predicted_ids[start + best_place + step]
        if match_lens[request] >= _CONFIRMS:
            cursors[req_idx] = best_place


@triton.jit
def _kernel(
    ngram_token_ids,
    match_lens,
    cursors,
    spans,
    predicted_ids,
    draft_idx_mapping,
    all_token_ids,
    total_len,
    stride,
    COUNT: tl.constexpr,
    MAX_MATCH: tl.constexpr,
    NEAR: tl.constexpr,
    NEAR_BONUS: tl.constexpr,
    CONFIRMS: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    request = tl.program_id(0)
    req_idx = tl.load(draft_idx_mapping + request).to(tl.int64)
    text_len = tl.minimum(tl.load(total_len + req_idx, req_idx >= 0, 0), stride)
    last = all_token_ids + req_idx * stride + text_len - 1
    predicted_ids += tl.load(spans + 2 * req_idx, req_idx >= 0, 0)
    length = tl.load(spans + 2 * req_idx + 1, req_idx >= 0, 0)
    cursor = tl.load(cursors + req_idx, req_idx >= 0, 0)

    best, first = tl.zeros([], tl.int64), tl.zeros([], tl.int32)  # score << 32 | length - ahead
    while (first < length) & (best >> 32 < MAX_MATCH):
        ahead = first + tl.arange(0, BLOCK)
        before = predicted_ids + (cursor + ahead) % length - 1
        alive, size = (ahead < length).to(tl.int32), tl.zeros([BLOCK], tl.int64)
        back = tl.zeros([], tl.int32)
        while (back < tl.minimum(text_len, MAX_MATCH)) & (tl.max(alive, 0) > 0):
            alive &= (tl.load(before - back, alive > 0, -1) == tl.load(last - back)).to(tl.int32)
            size += alive
            back += 1
        score = size + tl.where(ahead < NEAR, NEAR_BONUS, 0)
        best = tl.maximum(best, tl.max(tl.where(size > 0, score << 32 | length - ahead, 0), 0))
        first += BLOCK

    offset = length - (best & 0x7FFFFFFF)
    match_len = tl.where(best > 0, (best >> 32) - tl.where(offset < NEAR, NEAR_BONUS, 0), 0)
    place, step = (cursor + offset) % tl.maximum(length, 1), tl.arange(0, BLOCK_COUNT)
    tokens = tl.load(predicted_ids + place + step, (best > 0) & (place + step < length), -1)
    tl.store(ngram_token_ids + request * COUNT + step, tokens, step < COUNT)
    tl.store(match_lens + request, match_len)
    tl.debug_barrier()  # Every warp has read the cursor.
    tl.store(cursors + req_idx, place, match_len >= CONFIRMS)


def launch(ngram_token_ids: torch.Tensor, **others: Any) -> None:
    requests, count = ngram_token_ids.shape
    _kernel[(requests,)](
        ngram_token_ids=ngram_token_ids,
        **others,
        stride=others["all_token_ids"].stride(0),
        COUNT=count,
        MAX_MATCH=MAX_MATCH,
        NEAR=_NEAR,
        NEAR_BONUS=_NEAR_BONUS,
        CONFIRMS=_CONFIRMS,
        BLOCK_COUNT=triton.next_power_of_2(count),
        BLOCK=_BLOCK,
    )


search_prediction = HostOp(launch, reference)
