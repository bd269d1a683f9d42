"""Gives the target's rows their tree: positions by depth, and the rows that each may see."""

import torch
import triton
import triton.language as tl

from dflash_kernels.op import Op

_BLOCK_ROWS = 16


def reference(
    tree_mask: torch.Tensor,  # out [tokens, rows of a tree]: itself and its ancestors
    positions: torch.Tensor,  # out [tokens]
    backend_seq_lens: torch.Tensor,  # out [padded requests]: `seq_lens`, less each tree's context
    query_start_loc: torch.Tensor,  # [padded requests + 1]: padding has no rows
    seq_lens: torch.Tensor,  # [padded requests]
    idx_mapping: torch.Tensor,  # [requests]
    prefill_len: torch.Tensor,  # [max_num_reqs]: rows that start inside the prompt are a chain
    parents: torch.Tensor,  # [max_num_reqs, nodes]
) -> None:
    """A request with more rows than a tree has is left alone."""
    backend_seq_lens.copy_(seq_lens)
    for request, req_idx in enumerate(idx_mapping.tolist()):
        start, end = query_start_loc[request : request + 2].tolist()
        if end - start > tree_mask.shape[1]:
            continue
        if end - start > 1:
            backend_seq_lens[request] = end - start
        root = int(seq_lens[request]) - (end - start)
        links = parents[req_idx].tolist() if root >= prefill_len[req_idx] else range(end - start)
        tree_mask[start:end] = 0
        for row in range(end - start):
            if row:
                tree_mask[start + row] = tree_mask[start + links[row - 1]]
            tree_mask[start + row, row] = 1
        positions[start:end] = root + tree_mask[start:end].sum(1) - 1


@triton.jit
def _kernel(
    tree_mask,
    positions,
    backend_seq_lens,
    query_start_loc,
    seq_lens,
    idx_mapping,
    prefill_len,
    parents,
    TREE_LEN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    request, first = tl.program_id(0), tl.program_id(1) * BLOCK_ROWS
    start = tl.load(query_start_loc + request)
    count = tl.load(query_start_loc + request + 1) - start
    length = tl.load(seq_lens + request)
    tl.store(backend_seq_lens + request, tl.where((count > 1) & (count <= TREE_LEN), count, length))
    if (count > TREE_LEN) | (first >= count):
        return
    req_idx = tl.load(idx_mapping + request)
    root = length - count
    row, column = first + tl.arange(0, BLOCK_ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    seen = column <= row
    if root >= tl.load(prefill_len + req_idx):
        ancestor = tl.where(row < count, row, 0)
        seen = column == ancestor
        while tl.max(ancestor) > 0:
            ancestor = tl.load(parents + req_idx * (TREE_LEN - 1) + ancestor - 1, ancestor > 0, 0)
            seen |= column == ancestor
    depth = tl.sum(seen.to(tl.int32), 1)[:, None] - 1
    out = tree_mask + (start + row) * TREE_LEN + column
    tl.store(out, seen.to(tl.uint8), (row < count) & (column < TREE_LEN))
    tl.store(positions + start + row, root + depth, row < count)


def launch(
    tree_mask: torch.Tensor,
    positions: torch.Tensor,
    backend_seq_lens: torch.Tensor,
    query_start_loc: torch.Tensor,
    seq_lens: torch.Tensor,
    idx_mapping: torch.Tensor,
    prefill_len: torch.Tensor,
    parents: torch.Tensor,
) -> None:
    tree_len = tree_mask.shape[1]
    _kernel[len(seq_lens), triton.cdiv(tree_len, _BLOCK_ROWS)](
        tree_mask=tree_mask,
        positions=positions,
        backend_seq_lens=backend_seq_lens,
        query_start_loc=query_start_loc,
        seq_lens=seq_lens,
        idx_mapping=idx_mapping,
        prefill_len=prefill_len,
        parents=parents,
        TREE_LEN=tree_len,
        BLOCK_ROWS=_BLOCK_ROWS,
        BLOCK=triton.next_power_of_2(tree_len),
    )


lay_out_tree = Op(launch, reference)
