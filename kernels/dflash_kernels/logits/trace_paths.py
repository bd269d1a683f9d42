"""Gives each row of logits the tokens of its own path, for the processors that read a history."""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from dflash_kernels.op import HostOp


def reference(
    paths: np.ndarray,  # out [rows, nodes]: the first `depths` of each row
    depths: np.ndarray,  # out [rows]
    expanded_idx_mapping: np.ndarray,  # [rows]
    expanded_local_pos: np.ndarray,  # [rows]: the row within its tree
    tokens: np.ndarray,  # [max_num_reqs, nodes]: the target reads -1, an unused node, as 0
    parents: np.ndarray,  # [max_num_reqs, nodes]
) -> None:
    for row, req_idx in enumerate(expanded_idx_mapping):
        node = expanded_local_pos[row] - 1
        depths[row] = 0
        if node >= 0:
            parent = row - node - 1 + parents[req_idx, node]
            for depth in range(depths[parent]):
                paths[row, depth] = paths[parent, depth]
            paths[row, depths[parent]] = max(tokens[req_idx, node], 0)
            depths[row] = depths[parent] + 1


@triton.jit
def _kernel(
    paths,
    depths,
    expanded_idx_mapping,
    expanded_local_pos,
    tokens,
    parents,
    NODES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0)
    node = tl.load(expanded_local_pos + row).to(tl.int32)
    nodes = 1 + tl.arange(0, BLOCK)
    places = tl.load(expanded_idx_mapping + row) * NODES + nodes - 1
    links = tl.load(parents + places, nodes <= node, 0)
    on_path = nodes < 0
    while node > 0:
        on_path |= nodes == node
        node = tl.sum(tl.where(nodes == node, links, 0), 0)
    depth = tl.cumsum(on_path.to(tl.int32), 0)
    token = tl.maximum(tl.load(tokens + places, on_path, 0), 0)
    tl.store(paths + row * NODES + depth - 1, token, on_path)
    tl.store(depths + row, tl.max(depth, 0))


def launch(paths: torch.Tensor, **others: Any) -> None:
    rows, nodes = paths.shape
    _kernel[(rows,)](
        paths=paths, **others, NODES=nodes, BLOCK=triton.next_power_of_2(nodes), num_warps=1
    )


trace_paths = HostOp(launch, reference)
