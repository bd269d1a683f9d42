"""The merge of a tree into a backend's attention. `dflash_kernels` has its specification."""

import math
from typing import Annotated, Any

import numpy as np
import torch

from dflash_kernels.fp8 import FP8, Scales
from dflash_kernels.limits import MIN_TREE_ROWS
from dflash_plugin.cpu.native.attention import count_requests, scale_of
from dflash_plugin.cpu.native.lang import (
    Floats,
    Ints,
    Rows,
    fma,
    heap_floats,
    helper,
    load,
    release,
)
from dflash_plugin.cpu.native.launch import Kernel, Size, Stride
from dflash_plugin.cpu.native.rows import LANES, NEG_INF, copy, dot, fill, round_up


@helper
def _blend(mixed: Floats, kept: np.float32, added: Floats, weight: np.float32, size: int) -> None:
    for i in range(0, size, LANES):
        mixed[i] = fma(load(added, i, LANES), weight, load(mixed, i, LANES) * kept)


@Kernel
def _merge(
    thread: int,
    threads: int,
    out: Floats,
    lse: Floats,
    query_main: Floats,
    query_rotary: Floats,
    cache: Floats,
    block_table: Ints,
    query_start_loc: Ints,
    seq_lens: Ints,
    tree_mask: Ints,
    sinks: Floats,
    query_scales: Floats,
    key_scales: Floats,
    value_scales: Floats,
    value_offset: int,
    scale: float,
    softcap: float,
    log_of_base: float,
    requests: int,
    tokens: Annotated[Rows, Size("out", 0)],
    tree_len: Annotated[int, Size("tree_mask", 1)],
    heads: Annotated[int, Size("out", 1)],
    kv_heads: Annotated[int, Size("cache", 1)],
    value_size: Annotated[int, Size("out", 2)],
    main_size: Annotated[int, Size("query_main", 2)],
    rotary: Annotated[int, Size("query_rotary", 2)],
    kv_block_size: Annotated[int, Size("cache", 2)],
    table_stride: Annotated[int, Stride("block_table", 0)],
    out_stride: Annotated[int, Stride("out", 0)],
    out_head_stride: Annotated[int, Stride("out", 1)],
    lse_stride: Annotated[int, Stride("lse", 0)],
    lse_head_stride: Annotated[int, Stride("lse", 1)],
    query_stride: Annotated[int, Stride("query_main", 0)],
    query_head_stride: Annotated[int, Stride("query_main", 1)],
    rotary_stride: Annotated[int, Stride("query_rotary", 0)],
    rotary_head_stride: Annotated[int, Stride("query_rotary", 1)],
    kv_block_stride: Annotated[int, Stride("cache", 0)],
    head_stride: Annotated[int, Stride("cache", 1)],
    token_stride: Annotated[int, Stride("cache", 2)],
    query_scales_stride: Annotated[int, Stride("query_scales", 0)],
    key_scales_stride: Annotated[int, Stride("key_scales", 0)],
    value_scales_stride: Annotated[int, Stride("value_scales", 0)],
) -> None:
    size = main_size + rotary
    padded = round_up(max(size, value_size), LANES)
    query = heap_floats(padded)
    key = heap_floats(padded)
    value = heap_floats(padded)
    mixed = heap_floats(padded)
    fill(value, 0, padded, 0.0)
    for request in range(requests):
        start = query_start_loc[request]
        count = query_start_loc[request + 1] - start
        context = seq_lens[request] - count
        if count < MIN_TREE_ROWS or count > tree_len or context < 0 or start + count > tokens:
            continue
        kv_blocks = block_table + request * table_stride
        for line in range(thread, count * heads, threads):
            row, head = divmod(line, heads)
            token, kv_head = start + row, head * kv_heads // heads
            score_scale = scale * scale_of(key_scales, kv_head * key_scales_stride)
            score_scale *= scale_of(query_scales, kv_head * query_scales_stride)
            value_scale = scale_of(value_scales, kv_head * value_scales_stride)
            copy(query, query_main + (token * query_stride + head * query_head_stride), main_size)
            own_rotary = query_rotary + (token * rotary_stride + head * rotary_head_stride)
            copy(query + main_size, own_rotary, rotary)
            result = out + (token * out_stride + head * out_head_stride)

            num_read = 0
            log_total = np.float32(sinks[head]) if sinks else NEG_INF
            fill(mixed, 0, padded, 0.0)
            if context + 1 >= count:
                num_read = context + 2 - count + row
                log_total = lse[token * lse_stride + head * lse_head_stride] * log_of_base
                copy(mixed, result, value_size)
            for index in range(num_read, context + row + 1):
                if index >= context and not tree_mask[token * tree_len + index - context]:
                    continue
                kv_block, offset = kv_blocks[index // kv_block_size], index % kv_block_size
                place = kv_block * kv_block_stride + kv_head * head_stride + offset * token_stride
                copy(key, cache + place, size)
                copy(value, cache + (place + value_offset), value_size)
                score = dot(query, key, size) * score_scale
                if softcap:
                    score = softcap * np.tanh(score / softcap)
                new_total = np.logaddexp(log_total, score)
                weight = np.exp(score - new_total) * value_scale
                _blend(mixed, np.exp(log_total - new_total), value, weight, value_size)
                log_total = new_total
            copy(result, mixed, value_size)
    release(query)
    release(key)
    release(value)
    release(mixed)


def merge_tree(
    query: torch.Tensor,
    query_rotary: torch.Tensor | None,
    scales: Scales | None,
    lse_base: float,
    **others: Any,
) -> None:
    query_scales, key_scales, value_scales = scales or (None, None, None)
    _merge(
        query_main=query,
        query_rotary=query[..., :0] if query_rotary is None else query_rotary,
        query_scales=query_scales if query.dtype == FP8 else None,
        key_scales=key_scales,
        value_scales=value_scales,
        requests=count_requests(others["query_start_loc"], others["seq_lens"]),
        log_of_base=math.log(lse_base),
        **others,
    )
