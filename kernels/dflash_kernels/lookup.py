"""Finds what followed the longest, then latest, earlier occurrence of a text's ending."""

import torch
import triton
import triton.language as tl

from dflash_kernels.op import Op

MAX_MATCH = 32
_SPLITS, _BLOCK = 8, 1024


def reference(
    copies: torch.Tensor,  # out [requests, count]: it repeats on reaching the end of the text
    matches: torch.Tensor,  # out [requests]: tokens matched; with 0, `copies` holds -1
    drafting: torch.Tensor,  # [requests]: the req_idx, or -1
    history: torch.Tensor,  # [max_num_reqs, max length]
    lengths: torch.Tensor,  # [max_num_reqs]
) -> None:
    copies.fill_(-1)
    matches.zero_()
    for request, req_idx in enumerate(drafting.tolist()):
        text = history[req_idx, : lengths[req_idx] if req_idx >= 0 else 0]
        for size in range(1, min(MAX_MATCH, len(text) - 1) + 1):
            found = (text[:-1].unfold(0, size, 1) == text[-size:]).all(1).nonzero()
            if not len(found):
                break
            rest = text[int(found[-1]) + size :]
            copies[request] = rest[torch.arange(copies.shape[1], device=rest.device) % len(rest)]
            matches[request] = size


@triton.jit
def _search(
    best, drafting, history, stride, lengths, MAX_MATCH: tl.constexpr, BLOCK: tl.constexpr
):  # fmt: skip
    """Each program's best `match << 32 | end` among its share of the text."""
    request, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    req_idx = tl.load(drafting + request).to(tl.int64)
    length = tl.minimum(tl.load(lengths + req_idx, req_idx >= 0, 0), stride)
    text = history + req_idx * stride
    top = tl.zeros([BLOCK], tl.int64)
    for first in range(split * BLOCK, length, splits * BLOCK):
        end = first + tl.arange(0, BLOCK)
        alive = (end < length).to(tl.int32)
        size = tl.zeros([BLOCK], tl.int64)
        back = tl.full([], 1, tl.int32)
        while (back <= MAX_MATCH) & (tl.max(alive, 0) > 0):
            earlier = tl.load(text + end - back, (alive > 0) & (end >= back), -1)
            alive = (earlier == tl.load(text + length - back)).to(tl.int32)
            size += alive
            back += 1
        top = tl.maximum(top, size << 32 | end)
    tl.store(best + request * splits + split, tl.max(top, 0))


@triton.jit
def _copy(
    copies, matches, best, drafting, history, stride, lengths,
    COUNT: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    request = tl.program_id(0)
    req_idx = tl.load(drafting + request).to(tl.int64)
    top = tl.max(tl.load(best + request * SPLITS + tl.arange(0, SPLITS)), 0)
    size, end = top >> 32, top & 0x7FFFFFFF
    period = tl.maximum(tl.minimum(tl.load(lengths + req_idx, size > 0, 0), stride) - end, 1)
    step = tl.arange(0, BLOCK)
    tokens = tl.load(
        history + req_idx * stride + end + step % period, (step < COUNT) & (size > 0), -1
    )
    tl.store(copies + request * COUNT + step, tokens, step < COUNT)
    tl.store(matches + request, size)


def launch(
    copies: torch.Tensor,
    matches: torch.Tensor,
    drafting: torch.Tensor,
    history: torch.Tensor,
    lengths: torch.Tensor,
) -> None:
    requests, count = copies.shape
    best = torch.empty(requests, _SPLITS, dtype=torch.int64, device=copies.device)
    text = (drafting, history, history.stride(0), lengths)
    _search[requests, _SPLITS](best, *text, MAX_MATCH, _BLOCK)
    _copy[(requests,)](
        copies, matches, best, *text, count, _SPLITS, triton.next_power_of_2(count), num_warps=1
    )


lookup = Op(launch, reference)
