"""Paged attention in which a request's new rows see the cache and their own ancestors.

The batch's work is a line of blocks: each request's context, then one block for its new rows.
Every program takes an equal stretch of that line. It finds its stretch from the lengths on the
device, so a graph splits a long request as well as an eager launch does, in any batch. A request
that lies within one stretch is finished there; a second kernel merges the parts of the others.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from dflash_kernels import device, fp8
from dflash_kernels.attention.softmax import (
    LOG2_E,
    accumulate,
    load_block,
    load_heads,
    store_heads,
    widen_heads,
    zero_heads,
)
from dflash_kernels.attention.tilings import Tiling, list_tilings
from dflash_kernels.fp8 import Scales
from dflash_kernels.op import Op

_BLOCK_REQUESTS = 256


def reference(
    out: torch.Tensor,  # [tokens, heads, head size], contiguous
    query: torch.Tensor,  # [tokens, heads, head size]
    cache: torch.Tensor,  # [blocks, KV heads, block size, 2 * head size], with the new rows in it
    block_table: torch.Tensor,  # [requests, blocks]
    query_start_loc: torch.Tensor,  # [requests + 1]
    seq_lens: torch.Tensor,  # [requests]
    positions: torch.Tensor,  # [tokens]: windows are measured with these, not by slot
    tree_mask: torch.Tensor,  # [tokens, rows of a tree]
    sinks: torch.Tensor | None,  # [heads]
    scales: Scales | None,  # For a cache in fp8
    scale: float,
    window: int,  # 0 for none
    softcap: float,  # 0 for none
    max_rows: int,  # No tree has more rows than this.
    tiling: Tiling | None = None,  # None takes the usual one.
) -> None:
    """A request with more rows than a tree has is left alone."""
    group = query.shape[1] // cache.shape[1]
    query_scale, key_scale, value_scale = scales or (None, None, None)
    for request, length in enumerate(seq_lens.tolist()):
        start, end = query_start_loc[request : request + 2].tolist()
        if not 0 < end - start <= min(tree_mask.shape[1], length):
            continue
        index = torch.arange(length, device=out.device)
        entries = cache[block_table[request, index // cache.shape[2]], :, index % cache.shape[2]]
        keys, values = entries.chunk(2, -1)
        keys = fp8.dequantize(keys, key_scale).repeat_interleave(group, 1)
        values = fp8.dequantize(values, value_scale).repeat_interleave(group, 1)
        queries = fp8.dequantize(query[start:end], query_scale)
        scores = torch.einsum("qhd,khd->hqk", queries.double(), keys.double()) * scale
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        seen = torch.ones_like(scores[0], dtype=torch.bool)
        seen[:, start - end :] = tree_mask[start:end, : end - start]
        if window:
            index[start - end :] = positions[start:end]
            seen &= positions[start:end, None] - index < window
        scores = scores.masked_fill(~seen, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand_as(scores[..., :1])], -1)
        weights = scores.softmax(-1)[..., :length]
        out[start:end] = torch.einsum("hqk,khd->qhd", weights, values.double())


@triton.jit
def _count_blocks(count, length, TREE_LEN: tl.constexpr, WINDOW: tl.constexpr, KEYS: tl.constexpr):
    """A request's part of the line. Padding and long prompts have none."""
    context = length - count
    if WINDOW:
        context = tl.minimum(context, WINDOW - 1)
    is_tree = (count > 0) & (count <= TREE_LEN) & (count <= length)
    return tl.where(is_tree, tl.cdiv(context, KEYS) + 1, 0)


@triton.jit
def _count_each(query_start_loc, seq_lens, some, requests, TREE_LEN, WINDOW, KEYS):
    exists = some < requests
    counts = tl.load(query_start_loc + some + 1, exists, 0)
    counts -= tl.load(query_start_loc + some, exists, 0)
    return _count_blocks(counts, tl.load(seq_lens + some, exists, 0), TREE_LEN, WINDOW, KEYS)


@triton.jit(do_not_specialize=["requests"])
def _attend(
    out,
    partials,
    totals,
    spans,
    query,
    query_stride,
    cache,
    kv_block_stride,
    head_stride,
    token_stride,
    block_table,
    table_stride,
    query_start_loc,
    seq_lens,
    positions,
    tree_mask,
    sinks,
    scale,
    requests,
    query_scales,
    query_scales_stride,
    key_scales,
    key_scales_stride,
    value_scales,
    value_scales_stride,
    SM: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    KV_BLOCK_SIZE: tl.constexpr,
    TREE_LEN: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WIDEN: tl.constexpr,
    LEAST_BLOCKS: tl.constexpr,
    BLOCK_REQUESTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_NEW: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    tile, kv_head, program = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    dtype: tl.constexpr = tl.float32 if WIDEN else out.dtype.element_ty
    cache += kv_head.to(tl.int64) * head_stride
    if key_scales is not None:
        scale *= tl.load(key_scales + kv_head * key_scales_stride)
    if query.dtype.element_ty == tl.uint8:
        scale *= tl.load(query_scales + kv_head * query_scales_stride)

    # The stretch [begin, end) of the line, and the requests that it meets.
    line_blocks = 0
    for first in tl.range(0, requests, BLOCK_REQUESTS, num_stages=1):
        some = first + tl.arange(0, BLOCK_REQUESTS)
        blocks = _count_each(
            query_start_loc, seq_lens, some, requests, TREE_LEN, WINDOW, BLOCK_KEYS
        )
        line_blocks += tl.sum(blocks, 0)
    stretch = tl.maximum(tl.cdiv(line_blocks, tl.num_programs(2)), LEAST_BLOCKS)
    begin, end = program * stretch, (program + 1) * stretch
    first_request, end_request, passed = 0, 0, 0
    offset = 0  # Where the request starts on the line.
    for first in tl.range(0, requests, BLOCK_REQUESTS, num_stages=1):
        some = first + tl.arange(0, BLOCK_REQUESTS)
        blocks = _count_each(
            query_start_loc, seq_lens, some, requests, TREE_LEN, WINDOW, BLOCK_KEYS
        )
        ends = passed + tl.cumsum(blocks, 0)
        is_met = (blocks > 0) & (ends - blocks < end)
        first_request += tl.sum((ends <= begin).to(tl.int32), 0)
        end_request = tl.maximum(end_request, tl.max(tl.where(is_met, some + 1, 0), 0))
        offset = tl.maximum(offset, tl.max(tl.where(ends <= begin, ends, 0), 0))
        passed += tl.sum(blocks, 0)

    # What is hoisted out of these loops would fill the registers.
    for request in tl.range(first_request, end_request, disable_licm=True):
        start = tl.load(query_start_loc + request)
        count = tl.load(query_start_loc + request + 1) - start
        length = tl.load(seq_lens + request)
        own_blocks = _count_blocks(count, length, TREE_LEN, WINDOW, BLOCK_KEYS)
        if (own_blocks > 0) & (tile * BLOCK_ROWS < count * GROUP):
            has_start, has_end = offset >= begin, offset + own_blocks <= end
            line = tile * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)  # A row, times a query head.
            row, head, real = line // GROUP, kv_head * GROUP + line % GROUP, line < count * GROUP
            root = start.to(tl.int64)
            queries = query + root * query_stride + (row * query_stride + head * SIZE)
            q = widen_heads(load_heads(queries, real, SIZE, CHANNELS), dtype, SM)
            kv_blocks = block_table + request * table_stride
            context, oldest = length - count, 0
            if WINDOW:
                oldest = tl.maximum(context - WINDOW + 1, 0)
                horizon = tl.load(positions + start + row, real, 0).to(tl.int32)[:, None] - WINDOW

            top = tl.full([BLOCK_ROWS], -1e30, tl.float32)
            total = tl.zeros([BLOCK_ROWS], tl.float32)
            mixed = zero_heads(BLOCK_ROWS, SIZE, CHANNELS)
            if sinks is not None:
                top = tl.where(has_start, tl.load(sinks + head).to(tl.float32) * LOG2_E, top)
                total = tl.where(has_start, 1.0, total)

            low = oldest + tl.maximum(begin - offset, 0) * BLOCK_KEYS
            high = tl.minimum(oldest + (end - offset) * BLOCK_KEYS, context)
            for first in tl.range(low, high, BLOCK_KEYS, disable_licm=True):
                index = first + tl.arange(0, BLOCK_KEYS)
                keys, values = load_block(
                    cache=cache,
                    kv_block_stride=kv_block_stride,
                    token_stride=token_stride,
                    kv_blocks=kv_blocks,
                    index=index,
                    exists=index < context,
                    KV_BLOCK_SIZE=KV_BLOCK_SIZE,
                    SIZE=SIZE,
                    CHANNELS=CHANNELS,
                )
                seen = index[None, :] < context
                if WINDOW:
                    seen = seen & (index[None, :] > horizon)
                top, total, mixed = accumulate(
                    top, total, mixed, q, keys, values, seen, scale, SOFTCAP, SM
                )

            for first in tl.range(
                0, tl.where(has_end, count, 0), BLOCK_NEW, num_stages=1, disable_licm=True
            ):
                new = first + tl.arange(0, BLOCK_NEW)
                keys, values = load_block(
                    cache=cache,
                    kv_block_stride=kv_block_stride,
                    token_stride=token_stride,
                    kv_blocks=kv_blocks,
                    index=context + new,
                    exists=new < count,
                    KV_BLOCK_SIZE=KV_BLOCK_SIZE,
                    SIZE=SIZE,
                    CHANNELS=CHANNELS,
                )
                flags = tree_mask + root * TREE_LEN + (row[:, None] * TREE_LEN + new[None, :])
                is_visible = tl.load(flags, real[:, None] & (new < TREE_LEN)[None, :], 0) != 0
                if WINDOW:
                    is_visible &= tl.load(positions + root + new, new < count, 0)[None, :] > horizon
                top, total, mixed = accumulate(
                    top, total, mixed, q, keys, values, is_visible, scale, SOFTCAP, SM
                )

            total = tl.maximum(total, 1e-30)
            factor = 1 / total
            if value_scales is not None:
                factor *= tl.load(value_scales + kv_head * value_scales_stride)
            if has_start & has_end:
                heads = tl.num_programs(1) * GROUP
                results = out + root * heads * SIZE + (row * heads + head) * SIZE
                store_heads(results, real, mixed, factor, SIZE, CHANNELS)
            else:  # A stretch has at most two parts: one that it continues, and one that it opens.
                part = 2 * program + has_start.to(tl.int32)
                slot = (part * tl.num_programs(1) + kv_head) * (TREE_LEN * GROUP) + line
                tl.store(totals + slot, top + tl.log2(total), real)
                store_heads(partials + slot * SIZE, real, mixed, factor, SIZE, CHANNELS)
            if has_start & (tile == 0) & (kv_head == 0):
                tl.store(spans + 2 * request, program)
                tl.store(
                    spans + 2 * request + 1, (offset + own_blocks - 1) // stretch - program + 1
                )
        offset += own_blocks


@triton.jit
def _merge(
    out,
    partials,
    totals,
    spans,
    query_start_loc,
    seq_lens,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    TREE_LEN: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    tile, kv_head, request = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    start = tl.load(query_start_loc + request)
    count = tl.load(query_start_loc + request + 1) - start
    first_program, parts = tl.load(spans + 2 * request), tl.load(spans + 2 * request + 1)
    is_tree = _count_blocks(count, tl.load(seq_lens + request), TREE_LEN, 0, 1) > 0
    if (not is_tree) | (parts == 1) | (tile * BLOCK_ROWS >= count * GROUP):
        return

    line = tile * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    real, channel = line < count * GROUP, tl.arange(0, BLOCK_SIZE)[None, :]
    top = tl.full([BLOCK_ROWS, 1], -1e30, tl.float32)
    total = tl.zeros([BLOCK_ROWS, 1], tl.float32)
    mixed = tl.zeros([BLOCK_ROWS, BLOCK_SIZE], tl.float32)
    for first in range(0, parts, BLOCK_PARTS):
        for step in tl.static_range(BLOCK_PARTS):  # Unrolled, so that the loads overlap.
            nth = first + step
            part = 2 * (first_program + nth) + tl.where(nth == 0, 1, 0)
            slot = (part * tl.num_programs(1) + kv_head) * (TREE_LEN * GROUP) + line
            used = real & (nth < parts)
            log_total = tl.load(totals + slot, used, -float("inf"))
            result = tl.load(partials + slot * SIZE + channel, used & (channel < SIZE), 0.0)
            new_top = tl.maximum(top, log_total)
            weight, decay = tl.exp2(log_total - new_top), tl.exp2(top - new_top)
            mixed = mixed * decay + result.to(tl.float32) * weight
            total = total * decay + weight
            top = new_top

    token = (start + line // GROUP).to(tl.int64)
    place = ((token * tl.num_programs(1) + kv_head) * GROUP + line % GROUP) * SIZE
    tl.store(out + place + channel, mixed / tl.maximum(total, 1e-30), real & (channel < SIZE))


def launch(
    out: torch.Tensor,
    query: torch.Tensor,
    cache: torch.Tensor,
    block_table: torch.Tensor,
    query_start_loc: torch.Tensor,
    seq_lens: torch.Tensor,
    tree_mask: torch.Tensor,
    scales: Scales | None,
    window: int,
    softcap: float,
    max_rows: int,
    tiling: Tiling | None = None,
    **others: Any,
) -> None:
    _, heads, size = query.shape
    _, kv_heads, kv_block_size, _ = cache.shape
    requests, tree_len, group = len(seq_lens), tree_mask.shape[1], heads // kv_heads
    lines = max_rows * group
    block_size = max(16, triton.next_power_of_2(size))
    limits = device.limits(out.device)
    tiling = tiling or list_tilings(lines, size * out.itemsize, limits)[0]
    tiles = triton.cdiv(lines, tiling.rows)
    resident = limits.multiprocessors * tiling.programs_per_multiprocessor
    programs = max(resident // (tiles * kv_heads), 2)

    partials = out.new_empty((2 * programs, kv_heads, tree_len * group, size))
    totals = out.new_empty(partials.shape[:3], dtype=torch.float32)
    spans = seq_lens.new_empty((requests, 2))  # Each one's first program, and how many it has.
    sizes = {"GROUP": group, "SIZE": size, "TREE_LEN": tree_len}
    query, cache = fp8.as_bytes(query), fp8.as_bytes(cache)
    _attend[tiles, kv_heads, programs](
        out=out,
        partials=partials,
        totals=totals,
        spans=spans,
        query=query,
        query_stride=query.stride(0),
        cache=cache,
        kv_block_stride=cache.stride(0),
        head_stride=cache.stride(1),
        token_stride=cache.stride(2),
        block_table=block_table,
        table_stride=block_table.stride(0),
        query_start_loc=query_start_loc,
        seq_lens=seq_lens,
        **others,
        tree_mask=tree_mask,
        requests=requests,
        **fp8.scale_arguments(scales),
        **sizes,
        SM=limits.architecture,
        KV_BLOCK_SIZE=kv_block_size,
        WINDOW=window,
        SOFTCAP=softcap,
        WIDEN=triton.knobs.runtime.interpret and out.dtype == torch.bfloat16,  # It has no such dot.
        LEAST_BLOCKS=tiling.least_blocks,
        BLOCK_REQUESTS=_BLOCK_REQUESTS,
        BLOCK_ROWS=tiling.rows,
        BLOCK_KEYS=tiling.keys,
        BLOCK_NEW=min(32, tiling.keys),
        CHANNELS=min(block_size, tiling.channels),
        num_warps=tiling.warps,
        num_stages=tiling.num_stages,
    )
    _merge[triton.cdiv(lines, tiling.merge_rows), kv_heads, requests](
        out=out,
        partials=partials,
        totals=totals,
        spans=spans,
        query_start_loc=query_start_loc,
        seq_lens=seq_lens,
        **sizes,
        BLOCK_PARTS=tiling.merge_parts,
        BLOCK_ROWS=tiling.merge_rows,
        BLOCK_SIZE=block_size,
        maxnreg=128,  # Left to itself, the compiler may spill so that more programs fit.
    )


tree_attention = Op(launch, reference)
