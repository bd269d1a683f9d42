"""Expands each request into the rows of its draft block: the anchor, then masks."""

import torch
import triton
import triton.language as tl

from dflash_kernels.op import Op


def reference(
    ids: torch.Tensor,  # out [padded requests, block]
    positions: torch.Tensor,  # out [padded requests, block]
    slot_mapping: torch.Tensor,  # out [padded requests, block]: -1 outside the request's own pages
    draft_seq_lens: torch.Tensor,  # out [padded requests]: context and block
    draft_idx_mapping: torch.Tensor,  # out [padded requests]: the req_idx, or -1
    seq_lens: torch.Tensor,  # [requests]: the target's, with this step's rows
    idx_mapping: torch.Tensor,  # [requests]
    num_sampled: torch.Tensor,  # [requests]: 0 in the middle of a prompt
    num_rejected: torch.Tensor,  # [requests]
    anchors: torch.Tensor,  # [max_num_reqs]: the latest token
    num_kv_blocks: torch.Tensor,  # [max_num_reqs]: the table is stale beyond this count
    block_table: torch.Tensor,  # [requests, pages]
    kv_block_size: int,
    kv_block_stride: int,
    max_position: int,
    max_length: int,
    mask_id: int,
) -> None:
    ids.fill_(mask_id)
    positions.zero_()
    slot_mapping.fill_(-1)
    draft_seq_lens.zero_()
    draft_idx_mapping.fill_(-1)
    for request, req_idx in enumerate(idx_mapping.tolist()):
        context = int(seq_lens[request] - num_rejected[request])
        position = context + torch.arange(ids.shape[1], device=ids.device)
        positions[request] = position.clamp(max=max_position)
        draft_seq_lens[request] = min(context + ids.shape[1], max_length)
        if num_sampled[request] == 0:
            continue
        draft_idx_mapping[request], ids[request, 0] = req_idx, anchors[req_idx]
        owned = position[position < min(int(num_kv_blocks[req_idx]) * kv_block_size, max_length)]
        kv_block = block_table[request, owned // kv_block_size].long()
        slot = torch.where(kv_block > 0, kv_block * kv_block_stride + owned % kv_block_size, -1)
        slot_mapping[request, : len(owned)] = slot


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
    ids: torch.Tensor,
    positions: torch.Tensor,
    slot_mapping: torch.Tensor,
    draft_seq_lens: torch.Tensor,
    draft_idx_mapping: torch.Tensor,
    seq_lens: torch.Tensor,
    idx_mapping: torch.Tensor,
    num_sampled: torch.Tensor,
    num_rejected: torch.Tensor,
    anchors: torch.Tensor,
    num_kv_blocks: torch.Tensor,
    block_table: torch.Tensor,
    kv_block_size: int,
    kv_block_stride: int,
    max_position: int,
    max_length: int,
    mask_id: int,
) -> None:
    padded, rows = ids.shape
    _kernel[(padded,)](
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
        table_stride=block_table.stride(0),
        kv_block_size=kv_block_size,
        kv_block_stride=kv_block_stride,
        max_position=max_position,
        max_length=max_length,
        mask_id=mask_id,
        requests=len(idx_mapping),
        ROWS=rows,
        BLOCK=triton.next_power_of_2(rows),
        num_warps=1,
    )


block_inputs = Op(launch, reference)
