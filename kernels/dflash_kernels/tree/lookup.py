"""Finds what followed earlier occurrences of a text's ending.

The longest occurrence ranks first, then the latest. Each way of continuing is the best of those
whose next token no better way has. A way never holds an id outside the vocabulary: it repeats on
reaching one, as it does at the end of the text.
"""

from itertools import takewhile

import torch
import triton
import triton.language as tl

from dflash_kernels.op import Op

MAX_MATCH = 32
_SPLITS, _BLOCK = 8, 1024


def reference(
    copies: torch.Tensor,  # out [ways, requests, count]
    matches: torch.Tensor,  # out [ways, requests]: tokens matched; with 0, `copies` holds -1
    drafting: torch.Tensor,  # [requests]: the req_idx, or -1
    history: torch.Tensor,  # [max_num_reqs, max length]
    lengths: torch.Tensor,  # [max_num_reqs]
    vocab_size: int,
) -> None:
    copies.fill_(-1)
    matches.zero_()
    steps = torch.arange(copies.shape[2], device=copies.device)
    for request, req_idx in enumerate(drafting.tolist()):
        text = history[req_idx, : lengths[req_idx] if req_idx >= 0 else 0]
        tokens, best = text.tolist(), {}  # By next token, the match's size and end.
        for size in range(1, min(MAX_MATCH, len(text) - 1) + 1):
            found = (text[:-1].unfold(0, size, 1) == text[-size:]).all(1).nonzero()
            for start in found.flatten().tolist():
                if 0 <= tokens[start + size] < vocab_size:
                    best[tokens[start + size]] = (size, start + size)
        for way, (size, end) in enumerate(sorted(best.values(), reverse=True)[: len(copies)]):
            usable = list(takewhile(lambda token: 0 <= token < vocab_size, tokens[end:]))
            copies[way, request] = text[end + steps % len(usable)]
            matches[way, request] = size


@triton.jit
def _search(
    best,
    drafting,
    history,
    stride,
    lengths,
    vocab_size,
    MAX_MATCH: tl.constexpr,
    WAYS: tl.constexpr,
    BLOCK_WAYS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Each program's best ways within its share of the text, as `match << 32 | end`."""
    request, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    req_idx = tl.load(drafting + request).to(tl.int64)
    length = tl.minimum(tl.load(lengths + req_idx, req_idx >= 0, 0), stride)
    text = history + req_idx * stride
    ways = tl.arange(0, BLOCK_WAYS)
    keys, taken = tl.zeros([BLOCK_WAYS], tl.int64), tl.full([BLOCK_WAYS], -1, tl.int32)
    for way in range(WAYS):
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
        keys = tl.where(ways == way, key, keys)
        taken = tl.where(ways == way, tl.load(text + (key & 0x7FFFFFFF), key > 0, -1), taken)
    tl.store(best + (request * splits + split) * BLOCK_WAYS + ways, keys)


@triton.jit
def _copy(
    copies,
    matches,
    best,
    drafting,
    history,
    stride,
    lengths,
    vocab_size,
    COUNT: tl.constexpr,
    WAYS: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    request, requests = tl.program_id(0), tl.num_programs(0)
    req_idx = tl.load(drafting + request).to(tl.int64)
    text = history + req_idx * stride
    length = tl.minimum(tl.load(lengths + req_idx, req_idx >= 0, 0), stride)
    keys = tl.load(best + request * KEYS + tl.arange(0, KEYS))
    following = tl.load(text + (keys & 0x7FFFFFFF), keys > 0, -1)
    step = tl.arange(0, BLOCK)
    for way in range(WAYS):
        top = tl.max(keys, 0)
        size, end = top >> 32, top & 0x7FFFFFFF
        ahead = tl.load(text + end + step, end + step < length, -1)
        is_usable = (ahead >= 0) & (ahead < vocab_size)
        period = tl.maximum(tl.min(tl.where(is_usable, BLOCK, step), 0), 1)
        tokens = tl.load(text + end + step % period, (step < COUNT) & (size > 0), -1)
        tl.store(copies + (way * requests + request) * COUNT + step, tokens, step < COUNT)
        tl.store(matches + way * requests + request, size)
        keys = tl.where(following == tl.load(text + end, size > 0, -1), 0, keys)


def launch(
    copies: torch.Tensor,
    matches: torch.Tensor,
    drafting: torch.Tensor,
    history: torch.Tensor,
    lengths: torch.Tensor,
    vocab_size: int,
) -> None:
    ways, requests, count = copies.shape
    block_ways = triton.next_power_of_2(ways)
    keys = _SPLITS * block_ways
    best = torch.empty(requests, keys, dtype=torch.int64, device=copies.device)
    text = (drafting, history, history.stride(0), lengths, vocab_size)
    _search[requests, _SPLITS](best, *text, MAX_MATCH, ways, block_ways, _BLOCK)
    _copy[(requests,)](
        copies, matches, best, *text, count, ways, keys, triton.next_power_of_2(count), num_warps=1
    )


lookup = Op(launch, reference)
