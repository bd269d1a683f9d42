"""Finds what followed a text's ending in earlier answers of the same scope.

For each size of n-gram, it gives the newest occurrences that a longer size has not given.
"""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from dflash_kernels.matches.history import (
    CONTEXT,
    MATCHES_PER_SIZE,
    NUM_MATCHES,
    TAG_BITS,
    TOKEN_MASK,
    WAYS,
    HistoryState,
    find_entry,
)
from dflash_kernels.matches.lookup import MAX_MATCH
from dflash_kernels.op import HostOp


def _count_matched(history: HistoryState, position: int, oldest: int, ending: np.ndarray) -> int:
    size, capacity = 0, len(history.token_ids)
    while size < min(MAX_MATCH, position - oldest) and ending[size] >= 0:
        if history.token_ids[(position - 1 - size) % capacity] != ending[size]:
            break
        size += 1
    return size


def reference(
    ngram_token_ids: np.ndarray,  # out [NUM_MATCHES, requests, count]: -1 past an answer's end
    match_lens: np.ndarray,  # out [NUM_MATCHES, requests]: 0 for no match
    history: HistoryState,
    draft_idx_mapping: np.ndarray,  # [requests]: the req_idx, or -1
    all_token_ids: np.ndarray,  # [max_num_reqs, max length]
    total_len: np.ndarray,  # [max_num_reqs]
) -> None:
    ngram_token_ids[:] = -1
    match_lens[:] = 0
    capacity, end = len(history.token_ids), history.newest[1]
    oldest = max(end - capacity, 0)
    for request, req_idx in enumerate(draft_idx_mapping):
        scope = history.req_scopes[req_idx] if req_idx >= 0 else 0
        if not scope:
            continue
        text = all_token_ids[req_idx, : total_len[req_idx]]
        ending, found = np.full(MAX_MATCH, -1), np.zeros(NUM_MATCHES, np.int64)
        for back in range(min(MAX_MATCH, len(text))):
            ending[back] = text[-1 - back]
        for table in range(len(history.entries)):
            bucket, _, way = find_entry(history, table, scope, ending)
            position = bucket[way] >> TAG_BITS if way >= 0 else 0
            for match in range(table * MATCHES_PER_SIZE, (table + 1) * MATCHES_PER_SIZE):
                if position <= oldest:
                    break
                if history.scopes[position % capacity] == scope and position not in found:
                    found[match] = position
                    match_lens[match, request] = _count_matched(history, position, oldest, ending)
                link = history.links[table, position % capacity]
                position = position - link if link else 0
        for match in np.flatnonzero(match_lens[:, request]):
            for step in range(min(ngram_token_ids.shape[2], end - found[match])):
                token = history.token_ids[(found[match] + step) % capacity]
                if token < 0:
                    break
                ngram_token_ids[match, request, step] = token


# Its outputs are rows of larger tensors, so their alignment changes with the batch.
@triton.jit(do_not_specialize_on_alignment=["ngram_token_ids", "match_lens"])
def _kernel(
    ngram_token_ids,
    match_lens,
    token_ids,
    scopes,
    links,
    entries,
    newest,
    multipliers,
    req_scopes,
    draft_idx_mapping,
    all_token_ids,
    total_len,
    stride,
    capacity,
    buckets,
    COUNT: tl.constexpr,
    MATCHES: tl.constexpr,
    PER_SIZE: tl.constexpr,
    MAX_MATCH: tl.constexpr,
    CONTEXT: tl.constexpr,
    WAYS: tl.constexpr,
    TAG_BITS: tl.constexpr,
    TOKEN_MASK: tl.constexpr,
    BLOCK_MATCHES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    request, requests = tl.program_id(0), tl.num_programs(0)
    req_idx = tl.load(draft_idx_mapping + request).to(tl.int64)
    length = tl.minimum(tl.load(total_len + req_idx, req_idx >= 0, 0), stride)
    scope = tl.load(req_scopes + req_idx, req_idx >= 0, 0)
    last = all_token_ids + req_idx * stride + length - 1
    end = tl.load(newest + 1)
    oldest = tl.maximum(end - capacity, 0)

    match = tl.arange(0, BLOCK_MATCHES)
    exists, table = match < MATCHES, (match // PER_SIZE).to(tl.int64)
    back = tl.arange(0, CONTEXT)[None, :]
    ngram = tl.load(last - back, back < length, -1).to(tl.int64) & TOKEN_MASK
    weights = tl.load(multipliers + table[:, None] * CONTEXT + back, exists[:, None], 0)
    key = (scope >> 1) + tl.sum(ngram * weights, 1)
    bucket = entries + (table * buckets + key % buckets) * WAYS
    held = tl.load(bucket[:, None] + tl.arange(0, WAYS)[None, :], exists[:, None] & (scope != 0), 0)
    has_tag = (held ^ (key // buckets)[:, None]) & ((1 << TAG_BITS) - 1) == 0
    position = tl.max(tl.where(has_tag, held >> TAG_BITS, 0), 1)
    for hop in tl.static_range(PER_SIZE - 1):
        goes_on = (match % PER_SIZE > hop) & (position > oldest)
        link = tl.load(links + table * capacity + position % capacity, goes_on, 0)
        position = tl.where(goes_on & (link == 0), 0, position - link)

    is_found = position > oldest
    is_found &= tl.load(scopes + position % capacity, is_found, 0) == scope
    is_repeat = (position[:, None] == position[None, :]) & (match[None, :] < match[:, None])
    is_found &= tl.max(is_repeat.to(tl.int32), 1) == 0
    distance = tl.arange(0, MAX_MATCH)[None, :]
    earlier = position[:, None] - 1 - distance
    stored = tl.load(token_ids + earlier % capacity, is_found[:, None] & (earlier >= oldest), -1)
    agrees = (stored >= 0) & (stored == tl.load(last - distance, distance < length, -1))
    size = tl.min(tl.where(agrees, MAX_MATCH, distance), 1)
    tl.store(match_lens + match * requests + request, size, exists)

    room = tl.where(size > 0, tl.minimum(end - position, COUNT), 0)
    for first in range(0, COUNT, BLOCK):
        step = first + tl.arange(0, BLOCK)[None, :]
        ahead = tl.load(token_ids + (position[:, None] + step) % capacity, step < room[:, None], -1)
        room = tl.minimum(room, tl.min(tl.where(ahead < 0, step, COUNT), 1))
        places = ngram_token_ids + (match[:, None] * requests + request) * COUNT + step
        tl.store(
            places, tl.where(step < room[:, None], ahead, -1), exists[:, None] & (step < COUNT)
        )


def launch(ngram_token_ids: torch.Tensor, history: HistoryState, **others: Any) -> None:
    _, requests, count = ngram_token_ids.shape
    _kernel[(requests,)](
        ngram_token_ids=ngram_token_ids,
        **others,
        **history._asdict(),
        **history.sizes(),
        stride=others["all_token_ids"].stride(0),
        COUNT=count,
        MATCHES=NUM_MATCHES,
        PER_SIZE=MATCHES_PER_SIZE,
        MAX_MATCH=MAX_MATCH,
        CONTEXT=CONTEXT,
        WAYS=WAYS,
        TAG_BITS=TAG_BITS,
        TOKEN_MASK=TOKEN_MASK,
        BLOCK_MATCHES=triton.next_power_of_2(NUM_MATCHES),
        BLOCK=32,
        num_warps=8,
    )


search_history = HostOp(launch, reference)
