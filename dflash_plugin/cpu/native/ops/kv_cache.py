"""The kernels that write to paged caches. `dflash_kernels` has the specification of each."""

from typing import Annotated, Any

from dflash_kernels.paged import PagedCaches
from dflash_plugin.cpu.native.lang import (
    Floats,
    Ints,
    Rows,
    heap_floats,
    helper,
    pointer_at,
    release,
)
from dflash_plugin.cpu.native.launch import Kernel, Size, Stride
from dflash_plugin.cpu.native.layers import normalise, rotate_head
from dflash_plugin.cpu.native.rows import copy, share


@helper
def _cache_entry(layer: Ints, slot: int, like: Floats) -> Floats:
    """Where `slot` starts in the layer that this row of a `PagedCaches` table describes."""
    return pointer_at(layer[0], like) + (slot // layer[2] * layer[5] + slot % layer[2] * layer[7])


@Kernel
def _store_context(
    thread: int,
    threads: int,
    kv: Floats,
    key_norms: Floats,
    cos_sin: Floats,
    positions: Ints,
    slot_mapping: Ints,
    table: Ints,
    eps: float,
    value_scale: float,
    neox: int,
    tokens: Annotated[Rows, Size("kv", 0)],
    layers: Annotated[int, Size("kv", 1)],
    heads: Annotated[int, Size("kv", 3)],
    size: Annotated[int, Size("kv", 4)],
    rotary: Annotated[int, Size("cos_sin", 1)],
    slot_mapping_stride: Annotated[int, Stride("slot_mapping", 0)],
) -> None:
    values = heap_floats(size)
    for row in share(tokens * layers, thread, threads):
        token, layer = row // layers, row % layers
        slot = slot_mapping[table[layer * 8 + 1] * slot_mapping_stride + token] if table else 0
        for head in range(heads if slot >= 0 else 0):
            key = kv + (row * 2 * heads + head) * size
            key_out, value_out = key, key + heads * size
            if table:
                key_out = _cache_entry(table + layer * 8, slot, kv) + head * table[layer * 8 + 6]
                value_out = key_out + size
            copy(values, key, size)
            normalise(values, values, key_norms + layer * size, size, eps)
            rotate_head(values, cos_sin + positions[token] * rotary, rotary // 2, neox)
            copy(key_out, values, size)
            copy(values, key + heads * size, size)
            for i in range(size):
                values[i] *= value_scale
            copy(value_out, values, size)
    release(values)


def store_context(caches: PagedCaches | None, **others: Any) -> None:
    _store_context(table=None if caches is None else caches.table, **others, serial_rows=32)


@Kernel
def _move_path(
    thread: int,
    threads: int,
    table: Ints,
    like: Floats,
    slot_mapping: Ints,
    query_start_loc: Ints,
    idx_mapping: Ints,
    num_sampled: Ints,
    paths: Ints,
    layers: Annotated[int, Size("table", 0)],
    requests: Annotated[int, Size("idx_mapping", 0)],
    slot_mapping_stride: Annotated[int, Stride("slot_mapping", 0)],
    tree_len: Annotated[int, Stride("paths", 0)],
) -> None:
    for index in share(layers, thread, threads):
        layer = table + index * 8
        for request in range(requests):
            own = slot_mapping + (layer[1] * slot_mapping_stride + query_start_loc[request])
            for depth in range(1, num_sampled[request]):
                row = paths[idx_mapping[request] * tree_len + depth]
                to = _cache_entry(layer, own[depth], like)
                source = _cache_entry(layer, own[row], like)
                for head in range(layer[3] if row != depth else 0):
                    copy(to + head * layer[6], source + head * layer[6], layer[4])


def move_path(caches: PagedCaches, **others: Any) -> None:
    _move_path(table=caches.table, like=caches.tensors[0], **others)
