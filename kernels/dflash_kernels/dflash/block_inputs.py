"""Expands each request into the rows of its draft block: the anchor, then masks."""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from dflash_kernels.op import HostOp


def reference(
    ids: np.ndarray,  # out [padded requests, block]
    positions: np.ndarray,  # out [padded requests, block]
    slot_mapping: np.ndarray,  # out [padded requests, block]: -1 outside its own KV blocks
    draft_seq_lens: np.ndarray,  # out [padded requests]: context and block
    draft_idx_mapping: np.ndarray,  # out [padded requests]: the req_idx, or -1
    seq_lens: np.ndarray,  # [requests]: the target's, with this step's rows
    idx_mapping: np.ndarray,  # [requests]
    num_sampled: np.ndarray,  # [requests]: 0 in the middle of a prompt
    num_rejected: np.ndarray,  # [requests]
    anchors: np.ndarray,  # [max_num_reqs]: the latest token
    num_kv_blocks: np.ndarray,  # [max_num_reqs]: the table is stale beyond this count
    block_table: np.ndarray,  # [requests, KV blocks]
    kv_block_size: int,
    kv_block_stride: int,
    max_position: int,
    max_length: int,
    mask_id: int,
) -> None:
    ids[:] = mask_id
    positions[:] = 0
    slot_mapping[:] = -1
    draft_seq_lens[:] = 0
    draft_idx_mapping[:] = -1
    for request, req_idx in enumerate(idx_mapping):
        context = seq_lens[request] - num_rejected[request]
        draft_seq_lens[request] = min(context + ids.shape[1], max_length)
        writable = 0
        if num_sampled[request] > 0:
            draft_idx_mapping[request] = req_idx
            ids[request, 0] = anchors[req_idx]
            writable = min(num_kv_blocks[req_idx] * kv_block_size, max_length)
        for row in range(ids.shape[1]):
            position = context + row
            positions[request, row] = min(position, max_position)
            kv_block = block_table[request, position // kv_block_size] if position < writable else 0
            if kv_block > 0:
                offset = position % kv_block_size
                slot_mapping[request, row] = int(kv_block) * kv_block_stride + offset


@triton.jit(do_not_specialize=["requests"])
def _kernel(
    ids,
    positions,
    slot_mapping,
    draft_seq_lens,
    draft_idx_mapping,
    seq_lens,
    idx_mapping,
    num_sampled,
    num_rejected,
    anchors,
    num_kv_blocks,
    block_table,
    table_stride,
    kv_block_size,
    kv_block_stride,
    max_position,
    max_length,
    mask_id,
    requests,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    request = tl.program_id(0)
    real = request < requests
    req_idx = tl.load(idx_mapping + request, real, 0)
    context = tl.load(seq_lens + request, real, 0) - tl.load(num_rejected + request, real, 0)
    drafts = tl.load(num_sampled + request, real, 0) > 0
    limit = tl.minimum(tl.load(num_kv_blocks + req_idx, drafts, 0) * kv_block_size, max_length)
    row = tl.arange(0, BLOCK)
    inside, position = row < ROWS, context + row
    entry = block_table + request * table_stride + position // kv_block_size
    kv_block = tl.load(entry, inside & (position < limit), 0).to(tl.int64)
    out = request * ROWS + row
    anchor = tl.load(anchors + req_idx, drafts, mask_id)
    tl.store(ids + out, tl.where(row == 0, anchor, mask_id), inside)
    tl.store(positions + out, tl.where(real, tl.minimum(position, max_position), 0), inside)
    tl.store(
        slot_mapping + out,
        tl.where(kv_block > 0, kv_block * kv_block_stride + position % kv_block_size, -1),
        inside,
    )
    tl.store(draft_seq_lens + request, tl.where(real, tl.minimum(context + ROWS, max_length), 0))
    tl.store(draft_idx_mapping + request, tl.where(drafts, req_idx, -1))


def launch(
    ids: torch.Tensor, idx_mapping: torch.Tensor, block_table: torch.Tensor, **others: Any
) -> None:
    padded, rows = ids.shape
    _kernel[(padded,)](
        ids=ids,
        **others,
        idx_mapping=idx_mapping,
        block_table=block_table,
        table_stride=block_table.stride(0),
        requests=len(idx_mapping),
        ROWS=rows,
        BLOCK=triton.next_power_of_2(rows),
        num_warps=1,
    )


block_inputs = HostOp(launch, reference)
