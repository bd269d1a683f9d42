"""Paged attention in which a request's new rows see the cache and their own ancestors."""

import torch
import triton
import triton.language as tl

from dflash_kernels.op import Op

_BLOCK_KEYS = 64
_PROGRAMS = 256  # The context is split until about this many run: twice a large GPU's SMs.
_MAX_SPLITS = 32


def reference(
    out: torch.Tensor,  # [tokens, heads, head size], contiguous
    query: torch.Tensor,  # [tokens, heads, head size]
    cache: torch.Tensor,  # [pages, KV heads, page size, 2 * head size], with the new rows in it
    page_table: torch.Tensor,  # [requests, pages]
    starts: torch.Tensor,  # [requests + 1]
    seq_lens: torch.Tensor,  # [requests]
    positions: torch.Tensor,  # [tokens]: windows are measured with these, not by slot
    visible: torch.Tensor,  # [tokens, rows of a tree]
    sinks: torch.Tensor | None,  # [heads]
    scale: float,
    window: int,  # 0 for none
    softcap: float,  # 0 for none
) -> None:
    """A request with more rows than a tree has is left alone."""
    group = query.shape[1] // cache.shape[1]
    for request, length in enumerate(seq_lens.tolist()):
        start, end = starts[request : request + 2].tolist()
        if not 0 < end - start <= min(visible.shape[1], length):
            continue
        index = torch.arange(length, device=out.device)
        entries = cache[page_table[request, index // cache.shape[2]], :, index % cache.shape[2]]
        keys, values = entries.float().repeat_interleave(group, 1).chunk(2, -1)
        scores = torch.einsum("qhd,khd->hqk", query[start:end].float(), keys) * scale
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        seen = torch.ones_like(scores[0], dtype=torch.bool)
        seen[:, start - end :] = visible[start:end, : end - start]
        if window:
            index[start - end :] = positions[start:end]
            seen &= positions[start:end, None] - index < window
        scores = scores.masked_fill(~seen, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand_as(scores[..., :1])], -1)
        out[start:end] = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :length], values)


@triton.jit
def _attend(
    partials, totals, query, query_stride, cache, page_stride, head_stride, token_stride,
    page_table, table_stride, starts, seq_lens, positions, visible, scale, splits,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    WIDTH: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, WIDEN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_KEYS: tl.constexpr, BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    """One split of the keys: its normalised output, and the log of its softmax's denominator."""
    request, kv_head = tl.program_id(2), tl.program_id(1)
    tile, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    start = tl.load(starts + request)
    count = tl.load(starts + request + 1) - start
    if (count > WIDTH) | (tile * BLOCK_ROWS >= count * GROUP):
        return
    length = tl.load(seq_lens + request)
    context = tl.maximum(length - count, 0)
    line = tile * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    token, head, real = start + line // GROUP, kv_head * GROUP + line % GROUP, line < count * GROUP
    channel = tl.arange(0, BLOCK_SIZE)[None, :]
    place = query + (token.to(tl.int64) * query_stride + head * SIZE)[:, None] + channel
    q = tl.load(place, real[:, None] & (channel < SIZE), 0.0)
    position = tl.load(positions + token, real, 0)[:, None]

    oldest = tl.maximum(context - WINDOW + 1, 0) if WINDOW else 0
    span = tl.cdiv(tl.cdiv(length - oldest, splits), BLOCK_KEYS) * BLOCK_KEYS
    begin = oldest + split * span
    top = tl.full([BLOCK_ROWS], -1e30, tl.float32)
    total = tl.zeros([BLOCK_ROWS], tl.float32)
    mixed = tl.zeros([BLOCK_ROWS, BLOCK_SIZE], tl.float32)
    for first in range(begin, tl.minimum(begin + span, length), BLOCK_KEYS):
        index = first + tl.arange(0, BLOCK_KEYS)
        cached = index < length
        page = tl.load(page_table + request * table_stride + index // PAGE, cached, 0).to(tl.int64)
        entry = (
            page * page_stride + kv_head.to(tl.int64) * head_stride + index % PAGE * token_stride
        )
        loaded = cached[:, None] & (channel < SIZE)
        keys = tl.load(cache + entry[:, None] + channel, loaded, 0.0)
        values = tl.load(cache + entry[:, None] + SIZE + channel, loaded, 0.0)
        if WIDEN:
            scores = tl.dot(q.to(tl.float32), tl.trans(keys.to(tl.float32))) * scale
            values = values.to(tl.float32)
        else:
            scores = tl.dot(q, tl.trans(keys), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)
        is_new = cached & (index >= context)
        if first + BLOCK_KEYS > context:
            flags = visible + token[:, None] * WIDTH + (index - context)[None, :]
            seen = (tl.load(flags, real[:, None] & is_new[None, :], 1) != 0) & cached[None, :]
            scores = tl.where(seen, scores, -float("inf"))
        if WINDOW:
            index = tl.where(is_new, tl.load(positions + start + index - context, is_new, 0), index)
            scores = tl.where(position - index[None, :] < WINDOW, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        total, top = total * decay + tl.sum(weights, 1), new_top
        mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None], "ieee")

    total = tl.maximum(total, 1e-30)
    row = (token.to(tl.int64) * HEADS + head) * splits + split
    tl.store(totals + row, top + tl.log(total), real)
    place = partials + row[:, None] * SIZE + channel
    tl.store(place, mixed / total[:, None], real[:, None] & (channel < SIZE))


@triton.jit
def _merge(
    out, partials, totals, starts, sinks, splits,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, BLOCK_SPLITS: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    HEADS: tl.constexpr, BLOCK_HEADS: tl.constexpr,
):  # fmt: skip
    request, local = tl.program_id(2), tl.program_id(0)
    start = tl.load(starts + request)
    count = tl.load(starts + request + 1) - start
    if (count > WIDTH) | (local >= count):
        return
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    row = (start + local).to(tl.int64) * HEADS + head
    split, channel = tl.arange(0, BLOCK_SPLITS)[None, :], tl.arange(0, BLOCK_SIZE)
    used = (head < HEADS) & (split < splits)
    logs = tl.load(totals + row * splits + split, used, -1e30)
    top = tl.max(logs, 1)[:, None]
    weights = tl.where(split < splits, tl.exp(logs - top), 0.0)
    total = tl.sum(weights, 1)[:, None]
    if sinks is not None:
        total += tl.exp(tl.load(sinks + head, head < HEADS, 0.0).to(tl.float32) - top)
    place = partials + (row * splits + split)[:, :, None] * SIZE + channel[None, None, :]
    parts = tl.load(place, used[:, :, None] & (channel < SIZE)[None, None, :], 0.0)
    mixed = tl.sum(parts * weights[:, :, None], 1) / total
    tl.store(out + row * SIZE + channel[None, :], mixed, (head < HEADS) & (channel < SIZE)[None, :])


def launch(
    out: torch.Tensor,
    query: torch.Tensor,
    cache: torch.Tensor,
    page_table: torch.Tensor,
    starts: torch.Tensor,
    seq_lens: torch.Tensor,
    positions: torch.Tensor,
    visible: torch.Tensor,
    sinks: torch.Tensor | None,
    scale: float,
    window: int,
    softcap: float,
) -> None:
    (tokens, heads, size), requests, width = query.shape, len(seq_lens), visible.shape[1]
    _, kv_heads, page_size, _ = cache.shape
    group, block_size = heads // kv_heads, max(16, triton.next_power_of_2(size))
    block_rows = min(64, max(16, triton.next_power_of_2(width * group)))
    block_keys = _BLOCK_KEYS if block_size * cache.itemsize <= 256 else _BLOCK_KEYS // 2
    tiles = triton.cdiv(width * group, block_rows)
    # Splitting depends on shapes alone, as a graph needs. A batch with a long prompt in it has
    # work enough, and would need scratch for all its rows.
    splits = 1 if tokens > requests * width else _PROGRAMS // (tiles * kv_heads * requests)
    interpreted = triton.knobs.runtime.interpret  # It runs programs in turn, and lacks bfloat16.
    splits = max(1, min(splits, 2 if interpreted else _MAX_SPLITS))
    partials = query.new_empty((tokens, heads, splits, size), dtype=torch.float32)
    totals = query.new_empty((tokens, heads, splits), dtype=torch.float32)
    _attend[tiles * splits, kv_heads, requests](
        partials, totals, query, query.stride(0), cache, *cache.stride()[:3],
        page_table, page_table.stride(0), starts, seq_lens, positions, visible, scale, splits,
        heads, group, size, page_size, width, window, softcap, interpreted,
        block_rows, block_keys, block_size, num_stages=2,
    )  # fmt: skip
    block_splits = triton.next_power_of_2(splits)
    block_heads = min(triton.next_power_of_2(heads), _MAX_SPLITS // block_splits)
    _merge[width, triton.cdiv(heads, block_heads), requests](
        out, partials, totals, starts, sinks, splits, size, width, block_splits, block_size,
        heads, block_heads,
    )  # fmt: skip


tree_attention = Op(launch, reference)
