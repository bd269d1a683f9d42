"""Gives the target's rows their tree: positions by depth, and the rows that each may see."""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from dflash_kernels.limits import MIN_TREE_ROWS
from dflash_kernels.op import HostOp

_BLOCK_ROWS = 16


def reference(
    tree_mask: np.ndarray,  # out [tokens, rows of a tree]: itself and its ancestors
    positions: np.ndarray,  # out [tokens]
    backend_seq_lens: np.ndarray,  # out [padded requests]: `seq_lens`, less each tree's context
    split_seq_lens: np.ndarray,  # out [padded requests]: with no tree's nodes, for `merge_tree`
    query_start_loc: np.ndarray,  # [padded requests + 1]: padding has no rows
    seq_lens: np.ndarray,  # [padded requests]
    idx_mapping: np.ndarray,  # [requests]
    prefill_len: np.ndarray,  # [max_num_reqs]: rows that start inside the prompt are a chain
    parents: np.ndarray,  # [max_num_reqs, nodes]
) -> None:
    """A request with more rows than a tree has is left alone."""
    tree_len = tree_mask.shape[1]
    for request, seq_len in enumerate(seq_lens):
        start = query_start_loc[request]
        query_len = query_start_loc[request + 1] - start
        is_tree = MIN_TREE_ROWS <= query_len <= tree_len
        backend_seq_lens[request] = query_len if is_tree else seq_len
        # A backend is never given fewer keys than rows.
        split_seq_lens[request] = max(seq_len - query_len + 1, query_len) if is_tree else seq_len
        if not 0 < query_len <= tree_len:
            continue
        req_idx, root = idx_mapping[request], seq_len - query_len
        tree_mask[start : start + query_len] = 0
        for row in range(query_len):
            ancestor, depth = row, 0
            while ancestor > 0:
                tree_mask[start + row, ancestor] = 1
                is_chain = root < prefill_len[req_idx]
                ancestor = ancestor - 1 if is_chain else parents[req_idx, ancestor - 1]
                depth += 1
            tree_mask[start + row, 0] = 1
            positions[start + row] = root + depth


@triton.jit
def _kernel(
    tree_mask,
    positions,
    backend_seq_lens,
    split_seq_lens,
    query_start_loc,
    seq_lens,
    idx_mapping,
    prefill_len,
    parents,
    MIN_ROWS: tl.constexpr,
    TREE_LEN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    request, first = tl.program_id(0), tl.program_id(1) * BLOCK_ROWS
    start = tl.load(query_start_loc + request)
    count = tl.load(query_start_loc + request + 1) - start
    length = tl.load(seq_lens + request)
    is_tree = (count >= MIN_ROWS) & (count <= TREE_LEN)
    tl.store(backend_seq_lens + request, tl.where(is_tree, count, length))
    with_root = tl.maximum(length - count + 1, count)
    tl.store(split_seq_lens + request, tl.where(is_tree, with_root, length))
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


def launch(tree_mask: torch.Tensor, seq_lens: torch.Tensor, **others: Any) -> None:
    tree_len = tree_mask.shape[1]
    _kernel[len(seq_lens), triton.cdiv(tree_len, _BLOCK_ROWS)](
        tree_mask=tree_mask,
        **others,
        seq_lens=seq_lens,
        MIN_ROWS=MIN_TREE_ROWS,
        TREE_LEN=tree_len,
        BLOCK_ROWS=_BLOCK_ROWS,
        BLOCK=triton.next_power_of_2(tree_len),
    )


lay_out_tree = HostOp(launch, reference)
