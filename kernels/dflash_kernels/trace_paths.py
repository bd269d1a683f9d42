"""Gives each row of logits the tokens of its own path, for the processors that read a history."""

import torch
import triton
import triton.language as tl

from dflash_kernels.op import Op


def reference(
    paths: torch.Tensor,  # out [rows, nodes]: the first `depths` of each row
    depths: torch.Tensor,  # out [rows]
    input_ids: torch.Tensor,  # [rows]
    expanded_idx_mapping: torch.Tensor,  # [rows]
    expanded_local_pos: torch.Tensor,  # [rows]: the row within its tree
    parents: torch.Tensor,  # [max_num_reqs, nodes]
) -> None:
    for row, node in enumerate(expanded_local_pos.tolist()):
        root, tokens = row - node, []
        while node:
            tokens.append(int(input_ids[root + node]))
            node = int(parents[expanded_idx_mapping[row], node - 1])
        depths[row] = len(tokens)
        paths[row, : len(tokens)] = torch.tensor(tokens[::-1])


@triton.jit
def _kernel(
    paths,
    depths,
    input_ids,
    expanded_idx_mapping,
    expanded_local_pos,
    parents,
    NODES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0)
    node = tl.load(expanded_local_pos + row).to(tl.int32)
    root = row - node
    nodes = 1 + tl.arange(0, BLOCK)
    links = tl.load(
        parents + tl.load(expanded_idx_mapping + row) * NODES + nodes - 1, nodes <= node, 0
    )
    on_path = nodes < 0
    while node > 0:
        on_path |= nodes == node
        node = tl.sum(tl.where(nodes == node, links, 0), 0)
    depth = tl.cumsum(on_path.to(tl.int32), 0)
    tl.store(paths + row * NODES + depth - 1, tl.load(input_ids + root + nodes, on_path), on_path)
    tl.store(depths + row, tl.max(depth, 0))


def launch(
    paths: torch.Tensor,
    depths: torch.Tensor,
    input_ids: torch.Tensor,
    expanded_idx_mapping: torch.Tensor,
    expanded_local_pos: torch.Tensor,
    parents: torch.Tensor,
) -> None:
    rows, nodes = paths.shape
    _kernel[(rows,)](
        paths=paths,
        depths=depths,
        input_ids=input_ids,
        expanded_idx_mapping=expanded_idx_mapping,
        expanded_local_pos=expanded_local_pos,
        parents=parents,
        NODES=nodes,
        BLOCK=triton.next_power_of_2(nodes),
        num_warps=1,
    )


trace_paths = Op(launch, reference)
