"""Gives each row of logits the tokens of its own path, for the processors that read a history."""

import torch
import triton
import triton.language as tl

from dflash_kernels.op import Op


def reference(
    paths: torch.Tensor,  # out [rows, nodes]: the first `depths` of each row
    depths: torch.Tensor,  # out [rows]
    expanded_idx_mapping: torch.Tensor,  # [rows]
    expanded_local_pos: torch.Tensor,  # [rows]: the row within its tree
    tokens: torch.Tensor,  # [max_num_reqs, nodes]: the target reads -1, an unused node, as 0
    parents: torch.Tensor,  # [max_num_reqs, nodes]
) -> None:
    for row, node in enumerate(expanded_local_pos.tolist()):
        req_idx, upwards = expanded_idx_mapping[row], []
        while node:
            upwards.append(max(int(tokens[req_idx, node - 1]), 0))
            node = int(parents[req_idx, node - 1])
        depths[row] = len(upwards)
        paths[row, : len(upwards)] = torch.tensor(upwards[::-1])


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


def launch(
    paths: torch.Tensor,
    depths: torch.Tensor,
    expanded_idx_mapping: torch.Tensor,
    expanded_local_pos: torch.Tensor,
    tokens: torch.Tensor,
    parents: torch.Tensor,
) -> None:
    rows, nodes = paths.shape
    _kernel[(rows,)](
        paths=paths,
        depths=depths,
        expanded_idx_mapping=expanded_idx_mapping,
        expanded_local_pos=expanded_local_pos,
        tokens=tokens,
        parents=parents,
        NODES=nodes,
        BLOCK=triton.next_power_of_2(nodes),
        num_warps=1,
    )


trace_paths = Op(launch, reference)
