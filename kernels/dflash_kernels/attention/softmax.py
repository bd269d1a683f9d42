"""The running softmax over blocks of a paged cache, which the attention kernels share.

A head's channels are held as a tuple of tiles, CHANNELS wide. Where a product's result is wider
than it is high, Triton shares it among the warps by channel, and each then computes all the scores.
"""

import math

import triton
import triton.language as tl

from dflash_kernels.fp8 import widen

LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def load_heads(starts, exists, SIZE: tl.constexpr, CHANNELS: tl.constexpr):
    """Those that do not exist are zero, since a stale slot may hold NaN."""
    tiles = ()
    for first in tl.static_range(0, SIZE, CHANNELS):
        channel = first + tl.arange(0, CHANNELS)[None, :]
        tile = tl.load(starts[:, None] + channel, exists[:, None] & (channel < SIZE), 0)
        tiles += (tile,)
    return tiles


@triton.jit
def store_heads(starts, exists, tiles, factor, SIZE: tl.constexpr, CHANNELS: tl.constexpr):
    for first in tl.static_range(0, SIZE, CHANNELS):
        channel = first + tl.arange(0, CHANNELS)[None, :]
        result = tiles[first // CHANNELS] * factor[:, None]
        tl.store(starts[:, None] + channel, result, exists[:, None] & (channel < SIZE))


@triton.jit
def widen_heads(tiles, dtype: tl.constexpr, SM: tl.constexpr):
    widened = ()
    for nth in tl.static_range(len(tiles)):
        widened += (widen(tiles[nth], dtype, SM),)
    return widened


@triton.jit
def zero_heads(ROWS: tl.constexpr, SIZE: tl.constexpr, CHANNELS: tl.constexpr):
    tiles = ()
    for _ in tl.static_range(0, SIZE, CHANNELS):
        tiles += (tl.zeros([ROWS, CHANNELS], tl.float32),)
    return tiles


@triton.jit
def load_block(
    cache,
    kv_block_stride,
    token_stride,
    kv_blocks,
    index,
    exists,
    KV_BLOCK_SIZE: tl.constexpr,
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """Keys and values."""
    kv_block = tl.load(kv_blocks + index // KV_BLOCK_SIZE, exists, 0).to(tl.int64)
    starts = cache + (kv_block * kv_block_stride + index % KV_BLOCK_SIZE * token_stride)
    keys = load_heads(starts, exists, SIZE, CHANNELS)
    return keys, load_heads(starts + SIZE, exists, SIZE, CHANNELS)


@triton.jit
def scale_scores(scores, scale, SOFTCAP: tl.constexpr):
    """For a softmax in base 2."""
    if SOFTCAP > 0:
        scores = SOFTCAP * LOG2_E * (2 * tl.sigmoid(scores * (2 * scale / SOFTCAP)) - 1)
    else:
        scores *= scale * LOG2_E
    return scores


@triton.jit
def accumulate(
    top, total, mixed, q, keys, values, seen, scale, SOFTCAP: tl.constexpr, SM: tl.constexpr
):
    """One step of the running softmax."""
    dtype: tl.constexpr = q[0].dtype
    scores = tl.zeros([q[0].shape[0], keys[0].shape[0]], tl.float32)
    for nth in tl.static_range(len(q)):
        key = widen(keys[nth], dtype, SM)
        scores = tl.dot(q[nth], tl.trans(key), scores, "ieee")
    scores = tl.where(seen, scale_scores(scores, scale, SOFTCAP), -float("inf"))
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights = tl.exp2(scores - new_top[:, None])
    decay = tl.exp2(top - new_top)
    total = total * decay + tl.sum(weights, 1)
    weights, new_mixed = weights.to(dtype), ()
    for nth in tl.static_range(len(q)):
        value = widen(values[nth], dtype, SM)
        new_mixed += (tl.dot(weights, value, mixed[nth] * decay[:, None], "ieee"),)
    return new_top, total, new_mixed
