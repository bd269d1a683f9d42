"""Follows the target's own samples down the tree, for as long as a child carries them."""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from dflash_kernels.matches.branches import DRAFT, NUM_SOURCES, OWN_TEXT
from dflash_kernels.op import HostOp

_DRAFT, _OWN_TEXT, _NUM_SOURCES = map(tl.constexpr, (DRAFT, OWN_TEXT, NUM_SOURCES))


def reference(
    sampled: np.ndarray,  # out [requests, rows of a tree]: -1 past the last
    num_sampled: np.ndarray,  # out [requests]
    paths: np.ndarray,  # out [max_num_reqs, rows of a tree]: the accepted rows; past them, i is i
    num_ngram_accepted: np.ndarray,  # out [max_num_reqs, lookup's sources]: accepted nodes
    depths: np.ndarray,  # out [max_num_reqs]: the most nodes that could have been accepted
    samples: np.ndarray,  # [rows]: the target's token after each row
    positions: np.ndarray,  # [rows]
    cu_num_logits: np.ndarray,  # [requests + 1]
    idx_mapping: np.ndarray,  # [requests]
    prefill_len: np.ndarray,  # [max_num_reqs]: drafts after a root inside the prompt are padding
    tokens: np.ndarray,  # [max_num_reqs, nodes]
    parents: np.ndarray,  # [max_num_reqs, nodes]
    sources: np.ndarray,  # [max_num_reqs, nodes]
) -> None:
    sampled[:] = -1
    for request, req_idx in enumerate(idx_mapping):
        start = cu_num_logits[request]
        is_decoding = positions[start] >= prefill_len[req_idx]
        nodes = cu_num_logits[request + 1] - start - 1 if is_decoding else 0
        for row in range(paths.shape[1]):
            paths[req_idx, row] = row
        sampled[request, 0] = samples[start]
        num_ngram_accepted[req_idx] = 0
        depths[req_idx] = depth = 0
        for node in range(nodes):
            if tokens[req_idx, node] >= 0:
                node_depth = positions[start + node + 1] - positions[start]
                depths[req_idx] = max(depths[req_idx], node_depth)
            is_child = parents[req_idx, node] == paths[req_idx, depth]
            if is_child and tokens[req_idx, node] == sampled[request, depth]:
                depth += 1
                paths[req_idx, depth] = node + 1
                sampled[request, depth] = samples[start + node + 1]
                if sources[req_idx, node] != DRAFT:
                    num_ngram_accepted[req_idx, sources[req_idx, node] - OWN_TEXT] += 1
        num_sampled[request] = depth + 1


@triton.jit
def _kernel(
    sampled,
    num_sampled,
    paths,
    num_ngram_accepted,
    depths,
    samples,
    positions,
    cu_num_logits,
    idx_mapping,
    prefill_len,
    tokens,
    parents,
    sources,
    TREE_LEN: tl.constexpr,
    BLOCK: tl.constexpr,
):
    request = tl.program_id(0)
    req_idx, start = tl.load(idx_mapping + request), tl.load(cu_num_logits + request)
    count = tl.load(cu_num_logits + request + 1) - start
    rows = tl.arange(0, BLOCK)
    is_node = (rows > 0) & (rows < count)
    root = tl.load(positions + start)
    is_node &= root >= tl.load(prefill_len + req_idx)
    parent = tl.load(parents + req_idx * (TREE_LEN - 1) + rows - 1, is_node, 0)
    token = tl.load(tokens + req_idx * (TREE_LEN - 1) + rows - 1, is_node, -1)
    node_depths = tl.where(token >= 0, tl.load(positions + start + rows, is_node, 0) - root, 0)
    tl.store(depths + req_idx, tl.max(node_depths, 0))
    chosen = is_node & (token == tl.load(samples + start + parent, is_node, 0))
    path, row, length = rows, tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    while row < BLOCK:
        path = tl.where(rows == length, row, path)
        length += 1
        row = tl.min(tl.where(chosen & (parent == row), rows, BLOCK), 0)
    sample = tl.load(samples + start + path, rows < length, -1)
    tl.store(sampled + request * TREE_LEN + rows, sample, rows < TREE_LEN)
    tl.store(paths + req_idx * TREE_LEN + rows, path, rows < TREE_LEN)
    tl.store(num_sampled + request, length)
    is_accepted = (rows > 0) & (rows < length)
    source = tl.load(sources + req_idx * (TREE_LEN - 1) + path - 1, is_accepted, _DRAFT)
    for index in tl.static_range(_NUM_SOURCES):
        accepted = tl.sum((source == _OWN_TEXT + index).to(tl.int32), 0)
        tl.store(num_ngram_accepted + req_idx * _NUM_SOURCES + index, accepted)


def launch(sampled: torch.Tensor, **others: Any) -> None:
    requests, tree_len = sampled.shape
    _kernel[(requests,)](
        sampled=sampled,
        **others,
        TREE_LEN=tree_len,
        BLOCK=triton.next_power_of_2(tree_len),
        num_warps=1,
    )


walk_tree = HostOp(launch, reference)
