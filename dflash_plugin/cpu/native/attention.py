"""Paged attention that reads the cache where it lies, a tile of keys at a time."""

from typing import Annotated, Any

import numpy as np
import torch

from dflash_kernels.fp8 import FP8, Scales
from dflash_plugin.cpu.native.lang import (
    Floats,
    Ints,
    Rows,
    Vector,
    as_float32,
    exp,
    fma,
    fold,
    heap_floats,
    helper,
    lane_max,
    lane_sum,
    load,
    prefetch_at,
    release,
    splat,
    stack_floats,
    stack_ints,
    where_at_least,
)
from dflash_plugin.cpu.native.launch import Kernel, Size, Stride
from dflash_plugin.cpu.native.rows import LANES, NEG_INF, copy, fill, round_up, share
from dflash_plugin.cpu.replay import tape

TILE = 32  # Keys, widened to float32 once for all the rows of a chunk.
CHUNK = 32  # Query tokens.
MAX_LINES = 8 * CHUNK  # A line is one head of one query token.
SPAN = 64  # Value channels held in registers.
_DEFAULTS: dict[str, Any] = dict(
    positions=None, tree_mask=None, sinks=None, lse=None, window=0, softcap=0.0, causal=True
)
AHEAD = 32  # Keys. Blocks are scattered, so the processor cannot foresee the reads.
PLACES = TILE + AHEAD
SOFTMAX_SIZE = 3 * MAX_LINES  # Each line's maximum, denominator and last decay.
LINE = 32  # 16-bit elements in a cache line.


@helper
def _find(
    places: Ints,
    kv_blocks: Ints,
    first: int,
    end: int,
    kv_block_size: int,
    kv_block_stride: int,
    token_stride: int,
) -> None:
    """Where keys `first` to `end` lie in the cache, without a division for each."""
    kv_block, offset = divmod(first, kv_block_size)
    for key in range(end - first):
        places[key] = kv_blocks[kv_block] * kv_block_stride + offset * token_stride
        kv_block, offset = (
            (kv_block + 1, 0) if offset + 1 == kv_block_size else (kv_block, offset + 1)
        )


@helper
def _eight_scores(query: Floats, keys: Floats, size: int) -> Vector:
    query, keys = as_float32(query), as_float32(keys)
    a = b = c = d = e = f = g = h = splat(0.0, LANES)
    for i in range(0, size, LANES):
        q = load(query, i, LANES)
        a, b = fma(q, load(keys, i, LANES), a), fma(q, load(keys, size + i, LANES), b)
        c = fma(q, load(keys, 2 * size + i, LANES), c)
        d = fma(q, load(keys, 3 * size + i, LANES), d)
        e = fma(q, load(keys, 4 * size + i, LANES), e)
        f = fma(q, load(keys, 5 * size + i, LANES), f)
        g = fma(q, load(keys, 6 * size + i, LANES), g)
        h = fma(q, load(keys, 7 * size + i, LANES), h)
    left = fold(fold(a, b, 1), fold(c, d, 1), 2)
    return fold(left, fold(fold(e, f, 1), fold(g, h, 1), 2), 4)


@helper
def _absorb(
    mixed: Floats,
    softmax: Floats,
    scores: Floats,
    values: Floats,
    reaches: Ints,
    lines: int,
    size: int,
) -> None:
    """Add a tile to each line's running softmax.

    Each stage runs over all lines before the next, so that their latencies overlap.
    """
    mixed, softmax = as_float32(mixed), as_float32(softmax)
    scores, values = as_float32(scores), as_float32(values)
    tops, totals, decays = softmax, softmax + MAX_LINES, softmax + 2 * MAX_LINES
    for line in range(lines):
        top = max(tops[line], lane_max(load(scores, line * TILE, TILE)))
        decays[line], tops[line] = tops[line] - top, top
    for line in range(0, lines, LANES):
        decays[line] = exp(load(decays, line, LANES))
    for line in range(lines):
        weights = scores[line * TILE] = exp(load(scores, line * TILE, TILE) - tops[line])
        totals[line] = totals[line] * decays[line] + lane_sum(weights)
    for line in range(lines):
        for first in range(0, size, SPAN):
            total, channels = load(mixed, line * size + first, SPAN) * decays[line], values + first
            for key in range(reaches[line]):
                total = fma(load(channels, key * size, SPAN), scores[line * TILE + key], total)
            mixed[line * size + first] = total


@helper
def scale_of(scales: Floats, index: int) -> np.float32:
    return scales[index] if scales else np.float32(1)


@Kernel
def _attend(
    thread: int,
    threads: int,
    out: Floats,
    query: Floats,
    cache: Floats,
    block_table: Ints,
    starts: Ints,
    seq_lens: Ints,
    positions: Ints,
    tree_mask: Ints,
    sinks: Floats,
    requests: int,
    tokens: Annotated[Rows, Size("query", 0)],
    heads: Annotated[int, Size("query", 1)],
    key_size: Annotated[int, Size("query", 2)],
    value_size: Annotated[int, Size("out", 2)],
    value_offset: int,
    group: int,
    query_stride: Annotated[int, Stride("query", 0)],
    query_head_stride: Annotated[int, Stride("query", 1)],
    kv_block_size: Annotated[int, Size("cache", 2)],
    kv_block_stride: Annotated[int, Stride("cache", 0)],
    head_stride: Annotated[int, Stride("cache", 1)],
    token_stride: Annotated[int, Stride("cache", 2)],
    table_stride: Annotated[int, Stride("block_table", 0)],
    tree_len: Annotated[int, Size("tree_mask", 1)],
    window: int,
    causal: int,
    scale: float,
    softcap: float,
    lse: Floats,
    query_scales: Floats,
    key_scales: Floats,
    value_scales: Floats,
    query_scales_stride: Annotated[int, Stride("query_scales", 0)],
    key_scales_stride: Annotated[int, Stride("key_scales", 0)],
    value_scales_stride: Annotated[int, Stride("value_scales", 0)],
) -> None:
    key_pad, value_pad = round_up(key_size, LANES), round_up(value_size, SPAN)
    most = min(group, MAX_LINES // CHUNK)  # Heads at a time.
    keys = heap_floats(TILE * key_pad)
    values = heap_floats(TILE * value_pad)
    queries = heap_floats(CHUNK * most * key_pad)
    mixed = heap_floats(CHUNK * most * value_pad)
    scores = heap_floats(CHUNK * most * TILE)
    softmax = stack_floats(SOFTMAX_SIZE)
    bias = stack_floats(TILE)
    reaches = stack_ints(MAX_LINES)
    places = stack_ints(PLACES)
    fill(softmax, 2 * MAX_LINES, SOFTMAX_SIZE, 0.0)
    fill(keys, 0, TILE * key_pad, 0.0)
    fill(values, 0, TILE * value_pad, 0.0)
    turn = thread  # Threads take turns at the shares of the heads, which may be uneven.
    for request in range(requests):
        start = starts[request]
        if start >= tokens:
            break
        count = starts[request + 1] - start
        if count == 0 or (tree_mask and count > tree_len):
            continue
        length = seq_lens[request]
        context = length - count
        for first_row in range(0, count, CHUNK):
            rows = min(CHUNK, count - first_row)
            turn = (turn + 1) % threads
            head, last_head = heads * turn // threads, heads * (turn + 1) // threads
            end = min(length, context + first_row + rows) if causal else length
            oldest = max(context + (0 if tree_mask else first_row) - window + 1, 0) if window else 0
            while head < last_head:
                together = min(last_head - head, group - head % group, most)
                for line in range(rows * together):
                    token, q = start + first_row + line // together, queries + line * key_pad
                    fill(q, key_size, key_pad, 0.0)
                    copy(
                        q,
                        query
                        + (token * query_stride + (head + line % together) * query_head_stride),
                        key_size,
                    )
                    fill(mixed, line * value_pad, (line + 1) * value_pad, 0.0)
                    softmax[line] = max(sinks[head + line % together], -1e30) if sinks else -1e30
                    softmax[MAX_LINES + line] = 1.0 if sinks else 0.0

                kv_head = head // group
                score_scale = scale * scale_of(key_scales, kv_head * key_scales_stride)
                score_scale *= scale_of(query_scales, kv_head * query_scales_stride)
                value_scale = scale_of(value_scales, kv_head * value_scales_stride)
                cached = cache + kv_head * head_stride
                kv_blocks = block_table + request * table_stride
                for first in range(oldest - oldest % TILE, end, TILE):
                    present = min(TILE, end - first)
                    found_keys = min(TILE + AHEAD, end - first)
                    _find(
                        places=places,
                        kv_blocks=kv_blocks,
                        first=first,
                        end=first + found_keys,
                        kv_block_size=kv_block_size,
                        kv_block_stride=kv_block_stride,
                        token_stride=token_stride,
                    )
                    # A block before the window may have been reused, so it is not read. The tile
                    # may still hold another request's NaN there, which no zero weight would hide.
                    skipped = max(oldest - first, 0)
                    fill(values, 0, skipped * value_pad, 0.0)
                    for key in range(skipped, present):
                        entry = cached + places[key]
                        ahead = cached + places[min(key + AHEAD, found_keys - 1)]
                        for i in range(0, max(key_size, value_offset + value_size), LINE):
                            prefetch_at(ahead + i)
                        copy(keys + key * key_pad, entry, key_size)
                        copy(values + key * value_pad, entry + value_offset, value_size)
                    for row in range(rows):
                        token = start + first_row + row
                        position = positions[token] if tree_mask else context + first_row + row
                        is_open = first + TILE <= (
                            context if tree_mask else position if causal else end
                        )
                        if window and (
                            position - first >= window or first + TILE - position > window
                        ):
                            is_open = False
                        reach = present
                        if not is_open:
                            reach = 0
                            for key in range(TILE):
                                index = first + key
                                seen = key < present and (
                                    not causal or index <= context + first_row + row
                                )
                                if seen and tree_mask and index >= context:
                                    seen = tree_mask[token * tree_len + index - context] != 0
                                    index = positions[start + index - context]
                                seen = seen and (not window or abs(position - index) < window)
                                bias[key], reach = (0.0, key + 1) if seen else (NEG_INF, reach)
                        for line in range(row * together, (row + 1) * together):
                            q, reaches[line] = queries + line * key_pad, reach
                            for key in range(0, TILE, LANES):
                                found = splat(0.0, LANES)
                                if key < reach:
                                    found = _eight_scores(q, keys + key * key_pad, key_pad)
                                    found = found * score_scale
                                if softcap:
                                    doubled = exp(found * (2 / softcap))
                                    found = (doubled - 1.0) / (doubled + 1.0) * softcap
                                if not is_open:  # Adding -inf alone would keep a stale NaN.
                                    mask = load(bias, key, LANES)
                                    found = where_at_least(mask, 0.0, found) + mask
                                scores[line * TILE + key] = found
                    _absorb(mixed, softmax, scores, values, reaches, rows * together, value_pad)

                for line in range(rows * together):
                    result = mixed + line * value_pad
                    factor = value_scale / max(softmax[MAX_LINES + line], 1e-30)
                    for i in range(0, value_pad, LANES):
                        result[i] = load(result, i, LANES) * factor
                    row = (start + first_row + line // together) * heads + head + line % together
                    copy(out + row * value_size, result, value_size)
                    if lse:
                        lse[row] = softmax[line] + np.log(softmax[MAX_LINES + line])
                head += together
    release(keys)
    release(values)
    release(queries)
    release(mixed)
    release(scores)


def count_requests(starts: torch.Tensor, seq_lens: torch.Tensor) -> int:
    """One tape serves any number of requests: the buffer behind `starts` marks their end."""
    if not tape.is_recording():
        return seq_lens.shape[0]
    return starts.untyped_storage().nbytes() // starts.itemsize - int(starts.storage_offset()) - 1


def paged_attention(
    query: torch.Tensor,
    cache: torch.Tensor,
    starts: torch.Tensor,
    seq_lens: torch.Tensor,
    scales: Scales | None = None,
    **others: Any,
) -> None:
    """As `tree_attention`, with the mask optional. `lse` [tokens, heads] is a further output."""
    query_scales, key_scales, value_scales = scales or (None, None, None)
    _attend(
        query=query,
        cache=cache,
        starts=starts,
        seq_lens=seq_lens,
        requests=count_requests(starts, seq_lens),
        group=query.shape[1] // cache.shape[1],
        query_scales=query_scales if query.dtype == FP8 else None,
        key_scales=key_scales,
        value_scales=value_scales,
        **_DEFAULTS | {"value_offset": query.shape[2]} | others,
    )


def tree_attention(
    query_start_loc: torch.Tensor, max_rows: int, tiling: object = None, **others: Any
) -> None:
    """`max_rows` and `tiling` are for a GPU."""
    paged_attention(starts=query_start_loc, **others)


@Kernel
def _write(
    thread: int,
    threads: int,
    cache: Floats,
    key: Floats,
    value: Floats,
    slot_mapping: Ints,
    tokens: Rows,
    heads: Annotated[int, Size("key", 1)],
    key_size: Annotated[int, Size("key", 2)],
    value_size: Annotated[int, Size("value", 2)],
    key_stride: Annotated[int, Stride("key", 0)],
    key_head_stride: Annotated[int, Stride("key", 1)],
    value_stride: Annotated[int, Stride("value", 0)],
    value_head_stride: Annotated[int, Stride("value", 1)],
    kv_block_size: Annotated[int, Size("cache", 2)],
    kv_block_stride: Annotated[int, Stride("cache", 0)],
    head_stride: Annotated[int, Stride("cache", 1)],
    token_stride: Annotated[int, Stride("cache", 2)],
) -> None:
    for token in share(tokens, thread, threads):
        slot = slot_mapping[token]
        for head in range(heads if slot >= 0 else 0):
            kv_block, offset = divmod(slot, kv_block_size)
            entry = cache + (
                kv_block * kv_block_stride + head * head_stride + offset * token_stride
            )
            copy(entry, key + (token * key_stride + head * key_head_stride), key_size)
            copy(
                entry + key_size,
                value + (token * value_stride + head * value_head_stride),
                value_size,
            )


def write_cache(
    cache: torch.Tensor, key: torch.Tensor, value: torch.Tensor, slot_mapping: torch.Tensor
) -> None:
    """A slot of -1 writes nothing."""
    if cache.itemsize == 1:  # Bytes are copied four at a time.
        cache, key, value = (x.view(torch.float32) for x in (cache, key, value))
    _write(
        cache=cache,
        key=key,
        value=value,
        slot_mapping=slot_mapping,
        tokens=min(key.shape[0], slot_mapping.shape[0]),
        serial_rows=64,
    )
