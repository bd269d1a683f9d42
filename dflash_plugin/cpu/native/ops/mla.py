"""The merge of a tree into MLA. `dflash_kernels` has its specification."""

import math
from typing import Annotated, Any

import numpy as np

from dflash_kernels.fp8 import FP8, Scales
from dflash_plugin.cpu.native.lang import Floats, Ints, fma, heap_floats, helper, load, release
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
    query_latent: Floats,
    query_rotary: Floats,
    cache: Floats,
    block_table: Ints,
    query_start_loc: Ints,
    seq_lens: Ints,
    tree_mask: Ints,
    query_scale: Floats,
    key_scale: Floats,
    scale: float,
    log_of_base: float,
    requests: Annotated[int, Size("seq_lens", 0)],
    tree_len: Annotated[int, Size("tree_mask", 1)],
    heads: Annotated[int, Size("out", 1)],
    rank: Annotated[int, Size("out", 2)],
    rotary: Annotated[int, Size("query_rotary", 2)],
    kv_block_size: Annotated[int, Size("cache", 1)],
    table_stride: Annotated[int, Stride("block_table", 0)],
    out_stride: Annotated[int, Stride("out", 0)],
    out_head_stride: Annotated[int, Stride("out", 1)],
    lse_stride: Annotated[int, Stride("lse", 0)],
    lse_head_stride: Annotated[int, Stride("lse", 1)],
    latent_stride: Annotated[int, Stride("query_latent", 0)],
    latent_head_stride: Annotated[int, Stride("query_latent", 1)],
    rotary_stride: Annotated[int, Stride("query_rotary", 0)],
    rotary_head_stride: Annotated[int, Stride("query_rotary", 1)],
    kv_block_stride: Annotated[int, Stride("cache", 0)],
    token_stride: Annotated[int, Stride("cache", 1)],
) -> None:
    value_scale = key_scale[0] if key_scale else np.float32(1)
    scale *= value_scale * (query_scale[0] if query_scale else np.float32(1))
    size = rank + rotary
    padded = round_up(size, LANES)
    query = heap_floats(padded)
    key = heap_floats(padded)
    mixed = heap_floats(padded)
    fill(key, 0, padded, 0.0)
    for request in range(requests):
        start = query_start_loc[request]
        count = query_start_loc[request + 1] - start
        context = seq_lens[request] - count
        if count < 2 or count > tree_len or context < 0:
            continue
        kv_blocks = block_table + request * table_stride
        for line in range(thread, count * heads, threads):
            row, head = divmod(line, heads)
            token = start + row
            copy(query, query_latent + (token * latent_stride + head * latent_head_stride), rank)
            own_rotary = query_rotary + (token * rotary_stride + head * rotary_head_stride)
            copy(query + rank, own_rotary, rotary)
            result = out + (token * out_stride + head * out_head_stride)

            num_read = 0
            log_total = NEG_INF
            fill(mixed, 0, padded, 0.0)
            if context + 1 >= count:
                num_read = context + 2 - count + row
                log_total = lse[token * lse_stride + head * lse_head_stride] * log_of_base
                copy(mixed, result, rank)
            for index in range(num_read, context + row + 1):
                if index >= context and not tree_mask[token * tree_len + index - context]:
                    continue
                kv_block, offset = kv_blocks[index // kv_block_size], index % kv_block_size
                place = kv_block * kv_block_stride + offset * token_stride
                copy(key, cache + place, size)
                score = dot(query, key, size) * scale
                new_total = np.logaddexp(log_total, score)
                weight = np.exp(score - new_total) * value_scale
                _blend(mixed, np.exp(log_total - new_total), key, weight, rank)
                log_total = new_total
            copy(result, mixed, rank)
    release(query)
    release(key)
    release(mixed)


def merge_mla(scales: Scales | None, lse_base: float, **others: Any) -> None:
    query_scale = scales.query if scales and others["query_latent"].dtype == FP8 else None
    key_scale = scales.key if scales else None
    _merge(query_scale=query_scale, key_scale=key_scale, log_of_base=math.log(lse_base), **others)
