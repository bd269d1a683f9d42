"""The draft pass's kernels. `dflash_kernels` has the specification of each, under the same name."""

import torch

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
from dflash_plugin.cpu.native.launch import Kernel
from dflash_plugin.cpu.native.layers import normalise, rotate_head
from dflash_plugin.cpu.native.rows import (
    copy,
    share,
)

Tensor = torch.Tensor


@helper
def cache_entry(layer: Ints, slot: int, like: Floats) -> Floats:
    """Where `slot` starts in the layer that this row of a `PagedCaches` table describes."""
    return pointer_at(layer[0], like) + (slot // layer[2] * layer[5] + slot % layer[2] * layer[7])


@Kernel
def _context_inputs(
    rows: Ints,
    positions: Ints,
    slot_mapping: Ints,
    query_start_loc: Ints,
    seq_lens: Ints,
    idx_mapping: Ints,
    num_sampled: Ints,
    num_rejected: Ints,
    paths: Ints,
    block_table: Ints,
    kv_block_size: int,
    kv_block_stride: int,
    max_position: int,
    requests: int,
    paths_stride: int,
    table_stride: int,
) -> None:
    for request in range(requests):
        start, count = (
            query_start_loc[request],
            query_start_loc[request + 1] - query_start_loc[request],
        )
        for i in range(count):
            position, kv_block = seq_lens[request] - count + i, 0
            if i < count - num_rejected[request]:
                kv_block = block_table[request * table_stride + position // kv_block_size]
            slot_mapping[start + i] = (
                kv_block * kv_block_stride + position % kv_block_size if kv_block > 0 else -1
            )
            positions[start + i] = min(position, max_position)
            on_path = 0 < i < num_sampled[request]
            rows[start + i] = start + (
                paths[idx_mapping[request] * paths_stride + i] if on_path else i
            )


def context_inputs(
    rows: Tensor,
    positions: Tensor,
    slot_mapping: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    idx_mapping: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    paths: Tensor,
    block_table: Tensor,
    kv_block_size: int,
    kv_block_stride: int,
    max_position: int,
) -> None:
    _context_inputs(
        rows=rows,
        positions=positions,
        slot_mapping=slot_mapping,
        query_start_loc=query_start_loc,
        seq_lens=seq_lens,
        idx_mapping=idx_mapping,
        num_sampled=num_sampled,
        num_rejected=num_rejected,
        paths=paths,
        block_table=block_table,
        kv_block_size=kv_block_size,
        kv_block_stride=kv_block_stride,
        max_position=max_position,
        requests=idx_mapping.shape[0],
        paths_stride=paths.stride(0),
        table_stride=block_table.stride(0),
    )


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
    tokens: Rows,
    layers: int,
    heads: int,
    size: int,
    rotary: int,
    slot_mapping_stride: int,
) -> None:
    values = heap_floats(size)
    for row in share(tokens * layers, thread, threads):
        token, layer = row // layers, row % layers
        slot = slot_mapping[table[layer * 8 + 1] * slot_mapping_stride + token] if table else 0
        for head in range(heads if slot >= 0 else 0):
            key = kv + (row * 2 * heads + head) * size
            key_out, value_out = key, key + heads * size
            if table:
                key_out = cache_entry(table + layer * 8, slot, kv) + head * table[layer * 8 + 6]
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


def store_context(
    kv: Tensor,
    key_norms: Tensor,
    cos_sin: Tensor,
    positions: Tensor,
    slot_mapping: Tensor,
    caches: PagedCaches | None,
    eps: float,
    value_scale: float,
    neox: bool,
) -> None:
    tokens, layers, _, heads, size = kv.shape
    _store_context(
        kv=kv,
        key_norms=key_norms,
        cos_sin=cos_sin,
        positions=positions,
        slot_mapping=slot_mapping,
        table=None if caches is None else caches.table,
        eps=eps,
        value_scale=value_scale,
        neox=neox,
        tokens=tokens,
        layers=layers,
        heads=heads,
        size=size,
        rotary=cos_sin.shape[1],
        slot_mapping_stride=slot_mapping.stride(0),
        serial_rows=32,
    )


@Kernel
def _block_inputs(
    ids: Ints,
    positions: Ints,
    slot_mapping: Ints,
    draft_seq_lens: Ints,
    draft_idx_mapping: Ints,
    seq_lens: Ints,
    idx_mapping: Ints,
    num_sampled: Ints,
    num_rejected: Ints,
    anchors: Ints,
    num_kv_blocks: Ints,
    block_table: Ints,
    kv_block_size: int,
    kv_block_stride: int,
    max_position: int,
    max_length: int,
    mask_id: int,
    padded: int,
    rows: int,
    requests: int,
    table_stride: int,
) -> None:
    for request in range(padded):
        is_real = request < requests
        context = seq_lens[request] - num_rejected[request] if is_real else 0
        req_idx = draft_idx_mapping[request] = (
            idx_mapping[request] if is_real and num_sampled[request] > 0 else -1
        )
        limit = min(num_kv_blocks[req_idx] * kv_block_size, max_length) if req_idx >= 0 else 0
        draft_seq_lens[request] = min(context + rows, max_length) if is_real else 0
        for i in range(rows):
            row, position = request * rows + i, context + i
            kv_block = (
                block_table[request * table_stride + position // kv_block_size]
                if position < limit
                else 0
            )
            ids[row] = anchors[req_idx] if i == 0 and req_idx >= 0 else mask_id
            positions[row] = min(position, max_position) if is_real else 0
            slot_mapping[row] = (
                kv_block * kv_block_stride + position % kv_block_size if kv_block > 0 else -1
            )


def block_inputs(
    ids: Tensor,
    positions: Tensor,
    slot_mapping: Tensor,
    draft_seq_lens: Tensor,
    draft_idx_mapping: Tensor,
    seq_lens: Tensor,
    idx_mapping: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    anchors: Tensor,
    num_kv_blocks: Tensor,
    block_table: Tensor,
    kv_block_size: int,
    kv_block_stride: int,
    max_position: int,
    max_length: int,
    mask_id: int,
) -> None:
    _block_inputs(
        ids=ids,
        positions=positions,
        slot_mapping=slot_mapping,
        draft_seq_lens=draft_seq_lens,
        draft_idx_mapping=draft_idx_mapping,
        seq_lens=seq_lens,
        idx_mapping=idx_mapping,
        num_sampled=num_sampled,
        num_rejected=num_rejected,
        anchors=anchors,
        num_kv_blocks=num_kv_blocks,
        block_table=block_table,
        kv_block_size=kv_block_size,
        kv_block_stride=kv_block_stride,
        max_position=max_position,
        max_length=max_length,
        mask_id=mask_id,
        padded=ids.shape[0],
        rows=ids.shape[1],
        requests=idx_mapping.shape[0],
        table_stride=block_table.stride(0),
    )
