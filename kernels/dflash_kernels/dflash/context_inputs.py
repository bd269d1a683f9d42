"""Finds which of the target's rows become draft context, and where in the cache they go."""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from dflash_kernels.op import HostOp

_BLOCK = 256


def reference(
    rows: np.ndarray,  # out [tokens]: the target row that holds each context token
    positions: np.ndarray,  # out [tokens]
    slot_mapping: np.ndarray,  # out [tokens]: -1 for a rejected row, and for the null KV block
    query_start_loc: np.ndarray,  # [requests + 1]: the target's first row of each request
    seq_lens: np.ndarray,  # [requests]: the target's, with this step's rows
    idx_mapping: np.ndarray,  # [requests]: each request's req_idx
    num_sampled: np.ndarray,  # [requests]
    num_rejected: np.ndarray,  # [requests]
    paths: np.ndarray,  # [max_num_reqs, rows of a tree]: the accepted rows, if any were
    block_table: np.ndarray,  # [requests, KV blocks]
    kv_block_size: int,
    kv_block_stride: int,  # Slots from one KV block to the next.
    max_position: int,
) -> None:
    for request, req_idx in enumerate(idx_mapping):
        start = query_start_loc[request]
        query_len = query_start_loc[request + 1] - start
        for row in range(query_len):
            position = seq_lens[request] - query_len + row
            is_kept = row < query_len - num_rejected[request]
            kv_block = int(block_table[request, position // kv_block_size]) if is_kept else 0
            slot = kv_block * kv_block_stride + position % kv_block_size
            slot_mapping[start + row] = slot if kv_block > 0 else -1
            positions[start + row] = min(position, max_position)
            is_on_path = num_sampled[request] > max(row, 1)
            rows[start + row] = start + (paths[req_idx, row] if is_on_path else row)


@triton.jit
def _kernel(
    rows,
    positions,
    slot_mapping,
    query_start_loc,
    seq_lens,
    idx_mapping,
    num_sampled,
    num_rejected,
    paths,
    paths_stride,
    block_table,
    table_stride,
    kv_block_size,
    kv_block_stride,
    max_position,
    BLOCK: tl.constexpr,
):
    request = tl.program_id(0)
    start = tl.load(query_start_loc + request)
    count = tl.load(query_start_loc + request + 1) - start
    first_position = tl.load(seq_lens + request) - count
    kept_count = count - tl.load(num_rejected + request)
    accepted = tl.load(num_sampled + request)
    path = paths + tl.load(idx_mapping + request) * paths_stride
    for chunk in range(0, count, BLOCK):
        local = chunk + tl.arange(0, BLOCK)
        inside, position = local < count, first_position + local
        entry = block_table + request * table_stride + position // kv_block_size
        kv_block = tl.load(entry, local < kept_count, 0).to(tl.int64)
        slot = tl.where(kv_block > 0, kv_block * kv_block_stride + position % kv_block_size, -1)
        on_path = (local < accepted) & (accepted > 1)
        row = tl.where(on_path, tl.load(path + local, on_path, 0), local)
        tl.store(slot_mapping + start + local, slot, inside)
        tl.store(positions + start + local, tl.minimum(position, max_position), inside)
        tl.store(rows + start + local, start + row, inside)


def launch(
    idx_mapping: torch.Tensor, paths: torch.Tensor, block_table: torch.Tensor, **others: Any
) -> None:
    _kernel[(len(idx_mapping),)](
        **others,
        idx_mapping=idx_mapping,
        paths=paths,
        paths_stride=paths.stride(0),
        block_table=block_table,
        table_stride=block_table.stride(0),
        BLOCK=_BLOCK,
    )


context_inputs = HostOp(launch, reference)
