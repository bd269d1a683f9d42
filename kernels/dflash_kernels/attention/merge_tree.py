"""Turns a backend's causal attention into a tree's, for ordinary attention and for MLA.

The backend's own kernel reads the context. Its mask is fixed, so `lay_out_tree` gives it a length
at which the last row sees the root, each earlier row sees one key fewer, and no row sees a node.
This kernel attends to what each row has missed, and weighs the two results by their log-sum-exp.
After a context that is shorter than the tree there is no such length, and it attends to every key.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from dflash_kernels import device, fp8
from dflash_kernels.attention.softmax import LOG2_E, scale_scores
from dflash_kernels.fp8 import Scales, widen
from dflash_kernels.limits import MIN_TREE_ROWS
from dflash_kernels.op import Op

_SCORES_PER_PROGRAM = 4096


def reference(
    out: torch.Tensor,  # [tokens, heads, value size]: the backend's result, and then the tree's
    lse: torch.Tensor,  # [tokens, heads]: the backend's, which counts any sink
    query: torch.Tensor,  # [tokens, heads, key size]
    query_rotary: torch.Tensor | None,  # [tokens, heads, size]: for the channels after those
    cache: torch.Tensor,  # [blocks, KV heads, block size, channels], with the new rows in it
    value_offset: int,  # A value's first channel. A key's is 0.
    block_table: torch.Tensor,  # [requests, blocks]
    query_start_loc: torch.Tensor,  # [requests + 1]
    seq_lens: torch.Tensor,  # [requests]: the true ones
    tree_mask: torch.Tensor,  # [tokens, rows of a tree]
    sinks: torch.Tensor | None,  # [heads]
    scales: Scales | None,  # For a cache in fp8
    scale: float,
    softcap: float,  # 0 for none
    lse_base: float,
    max_rows: int,  # No tree has more rows than this.
) -> None:
    """A request with too few or too many rows for a tree is left alone."""
    group = query.shape[1] // cache.shape[1]
    query_scale, key_scale, value_scale = scales or (None, None, None)
    parts = [part for part in (query, query_rotary) if part is not None]
    queries = torch.cat([fp8.dequantize(part, query_scale) for part in parts], -1).double()
    for request, length in enumerate(seq_lens.tolist()):
        start, end = query_start_loc[request : request + 2].tolist()
        count, rows = end - start, slice(start, end)
        if not MIN_TREE_ROWS <= count <= min(tree_mask.shape[1], length):
            continue
        index = torch.arange(length, device=out.device)
        entries = cache[block_table[request, index // cache.shape[2]], :, index % cache.shape[2]]
        keys = fp8.dequantize(entries[..., : queries.shape[2]], key_scale)
        values = fp8.dequantize(entries[..., value_offset:][..., : out.shape[2]], value_scale)
        keys, values = (each.double().repeat_interleave(group, 1) for each in (keys, values))
        scores = torch.einsum("qhd,khd->qhk", queries[rows], keys) * scale
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        seen = torch.ones_like(scores[:, 0], dtype=torch.bool)
        seen[:, -count:] = tree_mask[rows, :count]

        num_read = length - 2 * count + 2 + index[:count, None]  # By the backend, for each row.
        if num_read[0] > 0:
            seen &= index >= num_read
            earlier, earlier_score = out[rows].float(), lse[rows, :, None] * math.log(lse_base)
        else:
            earlier = torch.zeros_like(scores[..., :1])
            earlier_score = earlier + (-torch.inf if sinks is None else sinks[:, None])
        scores = scores.masked_fill(~seen[:, None], -torch.inf)
        weights = torch.cat([earlier_score, scores], -1).softmax(-1)
        missed = torch.einsum("qhk,khd->qhd", weights[..., 1:], values)
        out[rows] = weights[..., :1] * earlier + missed


@triton.jit
def _load_channels(starts, exists, channel, dtype, SIZE: tl.constexpr, SM: tl.constexpr):
    stored = tl.load(starts[:, None] + channel, exists[:, None] & (channel < SIZE), 0)
    return widen(stored, dtype, SM)


@triton.jit
def _add_scores(
    scores,
    queries,
    real,
    keys,
    exists,
    dtype,
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    SM: tl.constexpr,
):
    """A few channels at a time, so that several programs fit on a multiprocessor."""
    for first in tl.range(0, SIZE, CHANNELS, num_stages=2):
        channel = first + tl.arange(0, CHANNELS)[None, :]
        query = _load_channels(queries, real, channel, dtype, SIZE, SM)
        key = _load_channels(keys, exists, channel, dtype, SIZE, SM)
        scores = tl.dot(query, tl.trans(key), scores, "ieee")
    return scores


# A backend's log-sum-exp may have a stride that follows the batch's size.
@triton.jit(do_not_specialize=["lse_stride", "lse_head_stride"])
def _kernel(
    out,
    out_stride,
    out_head_stride,
    lse,
    lse_stride,
    lse_head_stride,
    query,
    query_strides,
    query_rotary,
    rotary_strides,
    cache,
    cache_strides,
    block_table,
    table_stride,
    query_start_loc,
    seq_lens,
    tree_mask,
    sinks,
    query_scales,
    query_scales_stride,
    key_scales,
    key_scales_stride,
    value_scales,
    value_scales_stride,
    scale,
    log2_of_base,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    ROTARY_SIZE: tl.constexpr,
    VALUE_OFFSET: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KV_BLOCK_SIZE: tl.constexpr,
    MIN_ROWS: tl.constexpr,
    TREE_LEN: tl.constexpr,
    SOFTCAP: tl.constexpr,
    SM: tl.constexpr,
    WIDEN: tl.constexpr,
    BLOCK_LINES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    first_line, kv_head, request = (
        tl.program_id(0) * BLOCK_LINES,
        tl.program_id(1),
        tl.program_id(2),
    )
    start = tl.load(query_start_loc + request)
    count = tl.load(query_start_loc + request + 1) - start
    length = tl.load(seq_lens + request)
    if (count < MIN_ROWS) | (count > TREE_LEN) | (count > length) | (first_line >= count * GROUP):
        return

    dtype: tl.constexpr = tl.float32 if WIDEN else out.dtype.element_ty
    line = first_line + tl.arange(0, BLOCK_LINES)  # A row, times a query head.
    row, head, real = line // GROUP, kv_head * GROUP + line % GROUP, line < count * GROUP
    token, context = (start + row).to(tl.int64), length - count
    was_read = context + 1 >= count
    num_read = tl.where(was_read, context + 2 - count + row, 0)

    # One block holds every key that these rows have missed.
    index = tl.where(was_read, context + 2 - count + first_line // GROUP, 0)
    index += tl.arange(0, BLOCK_KEYS)
    exists = index < context + tl.minimum((first_line + BLOCK_LINES - 1) // GROUP + 1, count)
    kv_block = tl.load(block_table + request * table_stride + index // KV_BLOCK_SIZE, exists, 0)
    entries = cache + kv_head.to(tl.int64) * cache_strides[1]
    entries += kv_block.to(tl.int64) * cache_strides[0] + index % KV_BLOCK_SIZE * cache_strides[2]

    scores = tl.zeros([BLOCK_LINES, BLOCK_KEYS], tl.float32)
    queries = query + token * query_strides[0] + head * query_strides[1]
    scores = _add_scores(scores, queries, real, entries, exists, dtype, KEY_SIZE, CHANNELS, SM)
    if ROTARY_SIZE:
        rotaries = query_rotary + token * rotary_strides[0] + head * rotary_strides[1]
        scores = _add_scores(
            scores, rotaries, real, entries + KEY_SIZE, exists, dtype, ROTARY_SIZE, CHANNELS, SM
        )
    value_scale = 1.0
    if key_scales is not None:
        scale *= tl.load(key_scales + kv_head * key_scales_stride)
        value_scale = tl.load(value_scales + kv_head * value_scales_stride)
    if query.dtype.element_ty == tl.uint8:
        scale *= tl.load(query_scales + kv_head * query_scales_stride)
    is_new = real[:, None] & (exists & (index >= context))[None, :]
    flags = tree_mask + token[:, None] * TREE_LEN + (index - context)[None, :]
    seen = (tl.load(flags, is_new, 0) != 0) | (index < context)[None, :]
    seen &= index[None, :] >= num_read[:, None]
    scores = tl.where(seen, scale_scores(scores, scale, SOFTCAP), -float("inf"))

    earlier = tl.load(lse + token * lse_stride + head * lse_head_stride, real & was_read, -1e30)
    earlier = earlier.to(tl.float32) * log2_of_base
    if sinks is not None:
        sink = tl.load(sinks + head, real, 0).to(tl.float32) * LOG2_E
        earlier = tl.where(was_read, earlier, sink)
    top = tl.maximum(earlier, tl.max(scores, 1))
    weights, kept = tl.exp2(scores - top[:, None]), tl.exp2(earlier - top)
    total = tl.maximum(kept + tl.sum(weights, 1), 1e-30)
    weights = weights.to(dtype)

    results = out + token * out_stride + head * out_head_stride
    for first in tl.range(0, VALUE_SIZE, CHANNELS, num_stages=2):
        channel = first + tl.arange(0, CHANNELS)[None, :]
        value = _load_channels(entries + VALUE_OFFSET, exists, channel, dtype, VALUE_SIZE, SM)
        result = _load_channels(results, real & was_read, channel, tl.float32, VALUE_SIZE, SM)
        result = result * kept[:, None] + tl.dot(weights, value, None, "ieee") * value_scale
        tl.debug_barrier()  # The load and the store may give a channel to different threads.
        inside = real[:, None] & (channel < VALUE_SIZE)
        tl.store(results[:, None] + channel, result / total[:, None], inside)


def launch(
    out: torch.Tensor,
    lse: torch.Tensor,
    query: torch.Tensor,
    query_rotary: torch.Tensor | None,
    cache: torch.Tensor,
    value_offset: int,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    tree_mask: torch.Tensor,
    scales: Scales | None,
    softcap: float,
    lse_base: float,
    max_rows: int,
    **others: Any,
) -> None:
    _, heads, value_size = out.shape
    _, kv_heads, kv_block_size, _ = cache.shape
    tree_len, group = tree_mask.shape[1], heads // kv_heads
    rotary = query[..., :0] if query_rotary is None else query_rotary
    block_keys = max(triton.next_power_of_2(2 * tree_len), 16)
    block_lines = min(max(_SCORES_PER_PROGRAM // block_keys, 16), 64)
    _kernel[triton.cdiv(max_rows * group, block_lines), kv_heads, len(seq_lens)](
        out=out,
        out_stride=out.stride(0),
        out_head_stride=out.stride(1),
        lse=lse,
        lse_stride=lse.stride(0),
        lse_head_stride=lse.stride(1),
        query=fp8.as_bytes(query),
        query_strides=query.stride()[:2],
        query_rotary=fp8.as_bytes(rotary),
        rotary_strides=rotary.stride()[:2],
        cache=fp8.as_bytes(cache),
        cache_strides=cache.stride()[:3],
        block_table=block_table,
        table_stride=block_table.stride(0),
        **others,
        seq_lens=seq_lens,
        tree_mask=tree_mask,
        **fp8.scale_arguments(scales),
        log2_of_base=math.log2(lse_base),
        GROUP=group,
        KEY_SIZE=query.shape[2],
        ROTARY_SIZE=rotary.shape[2],
        VALUE_OFFSET=value_offset,
        VALUE_SIZE=value_size,
        KV_BLOCK_SIZE=kv_block_size,
        MIN_ROWS=MIN_TREE_ROWS,
        TREE_LEN=tree_len,
        SOFTCAP=softcap,
        SM=device.limits(out.device).architecture,
        WIDEN=triton.knobs.runtime.interpret and out.dtype == torch.bfloat16,  # It has no such dot.
        BLOCK_LINES=block_lines,
        BLOCK_KEYS=block_keys,
        CHANNELS=block_lines,
    )


merge_tree = Op(launch, reference)
