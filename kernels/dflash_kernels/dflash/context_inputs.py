"""Finds which of the target's rows become draft context, and where in the cache they go."""

import torch
import triton
import triton.language as tl

from dflash_kernels.op import Op

_BLOCK = 256


def reference(
    rows: torch.Tensor,  # out [tokens]: the target row that holds each context token
    positions: torch.Tensor,  # out [tokens]
    slot_mapping: torch.Tensor,  # out [tokens]: -1 for a rejected row, and for the null page
    query_start_loc: torch.Tensor,  # [requests + 1]: the target's first row of each request
    seq_lens: torch.Tensor,  # [requests]: the target's, with this step's rows
    idx_mapping: torch.Tensor,  # [requests]: each request's req_idx
    num_sampled: torch.Tensor,  # [requests]
    num_rejected: torch.Tensor,  # [requests]
    paths: torch.Tensor,  # [max_num_reqs, rows of a tree]: the accepted rows, if any were
    block_table: torch.Tensor,  # [requests, pages]
    kv_block_size: int,
    kv_block_stride: int,  # Slots from one page to the next.
    max_position: int,
) -> None:
    for request, req_idx in enumerate(idx_mapping.tolist()):
        start, end = query_start_loc[request : request + 2].tolist()
        local = torch.arange(end - start, device=rows.device)
        position = seq_lens[request] - (end - start) + local
        kv_block = block_table[
            request, (position // kv_block_size).clamp(max=block_table.shape[1] - 1)
        ]
        kept = (local < end - start - num_rejected[request]) & (kv_block > 0)
        slot_mapping[start:end] = torch.where(
            kept, kv_block.long() * kv_block_stride + position % kv_block_size, -1
        )
        positions[start:end] = position.clamp(max=max_position)
        rows[start:end] = start + local
        if (accepted := int(num_sampled[request])) > 1:
            rows[start : start + accepted] = start + paths[req_idx, :accepted]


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
    rows: torch.Tensor,
    positions: torch.Tensor,
    slot_mapping: torch.Tensor,
    query_start_loc: torch.Tensor,
    seq_lens: torch.Tensor,
    idx_mapping: torch.Tensor,
    num_sampled: torch.Tensor,
    num_rejected: torch.Tensor,
    paths: torch.Tensor,
    block_table: torch.Tensor,
    kv_block_size: int,
    kv_block_stride: int,
    max_position: int,
) -> None:
    _kernel[(len(idx_mapping),)](
        rows=rows,
        positions=positions,
        slot_mapping=slot_mapping,
        query_start_loc=query_start_loc,
        seq_lens=seq_lens,
        idx_mapping=idx_mapping,
        num_sampled=num_sampled,
        num_rejected=num_rejected,
        paths=paths,
        paths_stride=paths.stride(0),
        block_table=block_table,
        table_stride=block_table.stride(0),
        kv_block_size=kv_block_size,
        kv_block_stride=kv_block_stride,
        max_position=max_position,
        BLOCK=_BLOCK,
    )


context_inputs = Op(launch, reference)
