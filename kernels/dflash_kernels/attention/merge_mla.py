"""Turns causal MLA into a tree's.

The backend's own kernel reads the context. Its mask is fixed, so it is given a length at which
the last row sees the root, each earlier row sees one key fewer, and no row sees a node. This kernel
attends to what each row has missed, and weighs the two results by their log-sum-exp.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from dflash_kernels import device, fp8
from dflash_kernels.fp8 import Scales, widen
from dflash_kernels.op import Op

_LOG2_E = tl.constexpr(math.log2(math.e))


def shorten_lengths(out: torch.Tensor, seq_lens: torch.Tensor, tree_rows: torch.Tensor) -> None:
    """The lengths for the backend. `tree_rows` has a tree's rows, and any other's whole length.

    It is never given fewer keys than rows. Where that would show it a node, its result is not used.
    """
    with_root = seq_lens - tree_rows + 1
    torch.clamp(with_root, min=tree_rows, max=seq_lens, out=out)


def reference(
    out: torch.Tensor,  # [tokens, heads, rank]: the backend's result, and then the tree's
    lse: torch.Tensor,  # [tokens, heads]: the backend's
    query_latent: torch.Tensor,  # [tokens, heads, rank]
    query_rotary: torch.Tensor,  # [tokens, heads, rotary size]
    cache: torch.Tensor,  # [blocks, block size, rank + rotary size], with the new rows in it
    block_table: torch.Tensor,  # [requests, blocks]
    query_start_loc: torch.Tensor,  # [requests + 1]
    seq_lens: torch.Tensor,  # [requests]: the true ones
    tree_mask: torch.Tensor,  # [tokens, rows of a tree]
    scales: Scales | None,  # For a cache in fp8
    scale: float,
    lse_base: float,
    max_query_len: int,  # No request has more rows than this.
) -> None:
    """A request with one row, or with more than a tree has, is left alone."""
    query_scale, key_scale, _ = scales or (None, None, None)
    for request, length in enumerate(seq_lens.tolist()):
        start, end = query_start_loc[request : request + 2].tolist()
        count, rows = end - start, slice(start, end)
        if not 1 < count <= min(tree_mask.shape[1], length):
            continue
        index = torch.arange(length, device=out.device)
        kv_blocks = block_table[request, index // cache.shape[1]]
        keys = fp8.dequantize(cache[kv_blocks, index % cache.shape[1], None], key_scale)[
            :, 0
        ].double()
        parts = [fp8.dequantize(part[rows], query_scale) for part in (query_latent, query_rotary)]
        scores = torch.cat(parts, -1).double() @ keys.T * scale
        seen = torch.ones_like(scores[:, 0], dtype=torch.bool)
        seen[:, -count:] = tree_mask[rows, :count]

        num_read = length - 2 * count + 2 + index[:count, None]  # By the backend, for each row.
        if num_read[0] > 0:
            seen &= index >= num_read
            earlier, earlier_score = out[rows].float(), lse[rows, :, None] * math.log(lse_base)
        else:
            earlier = torch.zeros_like(scores[..., :1])
            earlier_score = torch.full_like(earlier, -torch.inf)
        scores = scores.masked_fill(~seen[:, None], -torch.inf)
        weights = torch.cat([earlier_score, scores], -1).softmax(-1)
        out[rows] = weights[..., :1] * earlier + weights[..., 1:] @ keys[:, : out.shape[2]]


@triton.jit
def _load_channels(rows, exists, dtype, SIZE: tl.constexpr, BLOCK: tl.constexpr, HAS_FP8):
    channel = tl.arange(0, BLOCK)[None, :]
    stored = tl.load(rows[:, None] + channel, exists[:, None] & (channel < SIZE), 0)
    return widen(stored, dtype, HAS_FP8).to(dtype)


@triton.jit
def _kernel(
    out,
    out_strides,
    lse,
    lse_strides,
    query_latent,
    latent_strides,
    query_rotary,
    rotary_strides,
    cache,
    cache_strides,
    block_table,
    table_stride,
    query_start_loc,
    seq_lens,
    tree_mask,
    query_scale,
    key_scale,
    scale,
    log2_of_base,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    ROTARY: tl.constexpr,
    KV_BLOCK_SIZE: tl.constexpr,
    TREE_LEN: tl.constexpr,
    HAS_FP8: tl.constexpr,
    WIDEN: tl.constexpr,
    BLOCK_LINES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_ROTARY: tl.constexpr,
):
    first_line, request = tl.program_id(0) * BLOCK_LINES, tl.program_id(1)
    start = tl.load(query_start_loc + request)
    count = tl.load(query_start_loc + request + 1) - start
    length = tl.load(seq_lens + request)
    if (count < 2) | (count > TREE_LEN) | (count > length) | (first_line >= count * HEADS):
        return

    dtype: tl.constexpr = tl.float32 if WIDEN else out.dtype.element_ty
    line = first_line + tl.arange(0, BLOCK_LINES)  # A row, times a head.
    row, head, real = line // HEADS, line % HEADS, line < count * HEADS
    token = (start + row).to(tl.int64)
    latent_rows = query_latent + token * latent_strides[0] + head * latent_strides[1]
    rotary_rows = query_rotary + token * rotary_strides[0] + head * rotary_strides[1]
    q_latent = _load_channels(latent_rows, real, dtype, RANK, BLOCK_RANK, HAS_FP8)
    q_rotary = _load_channels(rotary_rows, real, dtype, ROTARY, BLOCK_ROTARY, HAS_FP8)
    value_scale = 1.0
    if key_scale is not None:
        value_scale = tl.load(key_scale)
    if query_latent.dtype.element_ty == tl.uint8:
        scale *= tl.load(query_scale)
    scale *= value_scale * _LOG2_E

    # The running softmax, in base 2 and in the cache's units, starts from the backend's result.
    context = length - count
    was_read = real & (context + 1 >= count)
    num_read = tl.where(context + 1 >= count, context + 2 - count + row, 0)
    results = out + token * out_strides[0] + head * out_strides[1]
    top = tl.load(lse + token * lse_strides[0] + head * lse_strides[1], was_read, -1e30)
    top = top.to(tl.float32) * log2_of_base
    total = was_read.to(tl.float32)
    mixed = _load_channels(results, was_read, tl.float32, RANK, BLOCK_RANK, HAS_FP8) / value_scale

    end = context + tl.minimum(tl.max(row, 0) + 1, count)
    for first in tl.range(tl.min(num_read, 0), end, BLOCK_KEYS, num_stages=1):
        index = first + tl.arange(0, BLOCK_KEYS)
        exists = index < end
        kv_block = tl.load(
            block_table + request * table_stride + index // KV_BLOCK_SIZE, exists, 0
        ).to(tl.int64)
        entries = cache + kv_block * cache_strides[0] + index % KV_BLOCK_SIZE * cache_strides[1]
        latents = _load_channels(entries, exists, dtype, RANK, BLOCK_RANK, HAS_FP8)
        rotaries = _load_channels(entries + RANK, exists, dtype, ROTARY, BLOCK_ROTARY, HAS_FP8)
        scores = tl.dot(q_rotary, tl.trans(rotaries), input_precision="ieee")
        scores = tl.dot(q_latent, tl.trans(latents), scores, "ieee")

        is_new = real[:, None] & (exists & (index >= context))[None, :]
        flags = tree_mask + token[:, None] * TREE_LEN + (index - context)[None, :]
        seen = (tl.load(flags, is_new, 0) != 0) | (index < context)[None, :]
        seen &= index[None, :] >= num_read[:, None]
        scores = tl.where(seen, scores * scale, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp2(scores - new_top[:, None])
        decay = tl.exp2(top - new_top)
        mixed = tl.dot(weights.to(dtype), latents, mixed * decay[:, None], "ieee")
        total = total * decay + tl.sum(weights, 1)
        top = new_top

    channel = tl.arange(0, BLOCK_RANK)[None, :]
    mixed *= (value_scale / tl.maximum(total, 1e-30))[:, None]
    tl.store(results[:, None] + channel, mixed, real[:, None] & (channel < RANK))


def launch(
    out: torch.Tensor,
    lse: torch.Tensor,
    query_latent: torch.Tensor,
    query_rotary: torch.Tensor,
    cache: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    tree_mask: torch.Tensor,
    scales: Scales | None,
    lse_base: float,
    max_query_len: int,
    **others: Any,
) -> None:
    _, heads, rank = out.shape
    tree_len, rotary = tree_mask.shape[1], query_rotary.shape[2]
    architecture = device.limits(out.device).architecture
    block_lines, block_keys = (16, 16) if architecture else (64, 32)
    _kernel[triton.cdiv(min(max_query_len, tree_len) * heads, block_lines), len(seq_lens)](
        out=out,
        out_strides=out.stride()[:2],
        lse=lse,
        lse_strides=lse.stride(),
        query_latent=fp8.as_bytes(query_latent),
        latent_strides=query_latent.stride()[:2],
        query_rotary=fp8.as_bytes(query_rotary),
        rotary_strides=query_rotary.stride()[:2],
        cache=fp8.as_bytes(cache),
        cache_strides=cache.stride()[:2],
        block_table=block_table,
        table_stride=block_table.stride(0),
        **others,
        seq_lens=seq_lens,
        tree_mask=tree_mask,
        query_scale=None if scales is None else scales.query,
        key_scale=None if scales is None else scales.key,
        log2_of_base=math.log2(lse_base),
        HEADS=heads,
        RANK=rank,
        ROTARY=rotary,
        KV_BLOCK_SIZE=cache.shape[1],
        TREE_LEN=tree_len,
        HAS_FP8=architecture >= fp8.FIRST_ARCHITECTURE,
        WIDEN=triton.knobs.runtime.interpret,  # It has no dot in bfloat16.
        BLOCK_LINES=block_lines,
        BLOCK_KEYS=block_keys,
        BLOCK_RANK=max(16, triton.next_power_of_2(rank)),
        BLOCK_ROTARY=max(16, triton.next_power_of_2(rotary)),
        num_warps=8,
    )


merge_mla = Op(launch, reference)
