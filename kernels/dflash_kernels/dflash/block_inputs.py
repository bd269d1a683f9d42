"""Expands each request into the rows of its draft block: the anchor, then masks."""

import torch
import triton
import triton.language as tl

from dflash_kernels.op import Op


def reference(
    ids: torch.Tensor,  # out [padded requests, block]
    positions: torch.Tensor,  # out [padded requests, block]
    slots: torch.Tensor,  # out [padded requests, block]: -1 outside the request's own pages
    lengths: torch.Tensor,  # out [padded requests]: context and block
    drafting: torch.Tensor,  # out [padded requests]: the req_idx, or -1 if nothing is drafted
    seq_lens: torch.Tensor,  # [requests]: the target's, with this step's rows
    idx_mapping: torch.Tensor,  # [requests]
    num_sampled: torch.Tensor,  # [requests]: 0 in the middle of a prompt
    num_rejected: torch.Tensor,  # [requests]
    anchors: torch.Tensor,  # [max_num_reqs]: the latest token
    owned_pages: torch.Tensor,  # [max_num_reqs]: the table is stale beyond this count
    page_table: torch.Tensor,  # [requests, pages]
    page_size: int,
    page_stride: int,
    max_position: int,
    max_length: int,
    mask_id: int,
) -> None:
    ids.fill_(mask_id)
    positions.zero_()
    slots.fill_(-1)
    lengths.zero_()
    drafting.fill_(-1)
    for request, req_idx in enumerate(idx_mapping.tolist()):
        context = int(seq_lens[request] - num_rejected[request])
        position = context + torch.arange(ids.shape[1], device=ids.device)
        positions[request] = position.clamp(max=max_position)
        lengths[request] = min(context + ids.shape[1], max_length)
        if num_sampled[request] == 0:
            continue
        drafting[request], ids[request, 0] = req_idx, anchors[req_idx]
        owned = position[position < min(int(owned_pages[req_idx]) * page_size, max_length)]
        page = page_table[request, owned // page_size].long()
        slot = torch.where(page > 0, page * page_stride + owned % page_size, -1)
        slots[request, : len(owned)] = slot


@triton.jit(do_not_specialize=["requests"])
def _kernel(
    ids,
    positions,
    slots,
    lengths,
    drafting,
    seq_lens,
    idx_mapping,
    num_sampled,
    num_rejected,
    anchors,
    owned_pages,
    page_table,
    table_stride,
    page_size,
    page_stride,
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
    limit = tl.minimum(tl.load(owned_pages + req_idx, drafts, 0) * page_size, max_length)
    row = tl.arange(0, BLOCK)
    inside, position = row < ROWS, context + row
    entry = page_table + request * table_stride + position // page_size
    page = tl.load(entry, inside & (position < limit), 0).to(tl.int64)
    out = request * ROWS + row
    anchor = tl.load(anchors + req_idx, drafts, mask_id)
    tl.store(ids + out, tl.where(row == 0, anchor, mask_id), inside)
    tl.store(positions + out, tl.where(real, tl.minimum(position, max_position), 0), inside)
    tl.store(slots + out, tl.where(page > 0, page * page_stride + position % page_size, -1), inside)
    tl.store(lengths + request, tl.where(real, tl.minimum(context + ROWS, max_length), 0))
    tl.store(drafting + request, tl.where(drafts, req_idx, -1))


def launch(
    ids: torch.Tensor,
    positions: torch.Tensor,
    slots: torch.Tensor,
    lengths: torch.Tensor,
    drafting: torch.Tensor,
    seq_lens: torch.Tensor,
    idx_mapping: torch.Tensor,
    num_sampled: torch.Tensor,
    num_rejected: torch.Tensor,
    anchors: torch.Tensor,
    owned_pages: torch.Tensor,
    page_table: torch.Tensor,
    page_size: int,
    page_stride: int,
    max_position: int,
    max_length: int,
    mask_id: int,
) -> None:
    padded, rows = ids.shape
    _kernel[(padded,)](
        ids=ids,
        positions=positions,
        slots=slots,
        lengths=lengths,
        drafting=drafting,
        seq_lens=seq_lens,
        idx_mapping=idx_mapping,
        num_sampled=num_sampled,
        num_rejected=num_rejected,
        anchors=anchors,
        owned_pages=owned_pages,
        page_table=page_table,
        table_stride=page_table.stride(0),
        page_size=page_size,
        page_stride=page_stride,
        max_position=max_position,
        max_length=max_length,
        mask_id=mask_id,
        requests=len(idx_mapping),
        ROWS=rows,
        BLOCK=triton.next_power_of_2(rows),
        num_warps=1,
    )


block_inputs = Op(launch, reference)
